#include "os/library.h"

#include "os/windows/win32.h"

/* A bare name is looked for beside the program and in System32, never in the current folder. */
void *rf_library_open(const char *name)
{
    wchar_t *wide = rf_wide_new(rf_cstr(name));
    HMODULE library = wide ? LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) : NULL;
    free(wide);
    return library;
}

void *rf_library_find(void *library, const char *name)
{
    return (void *)GetProcAddress(library, name);
}
