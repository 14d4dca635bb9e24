#include "os/library.h"

#include <dlfcn.h>
#include <stdio.h>

void *rf_library_open(const char *name)
{
    void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
#ifdef __APPLE__ /* the system does not look in Homebrew's folders, for Apple silicon or for Intel */
    static const char *const folders[] = {"/opt/homebrew/lib", "/usr/local/lib", NULL};
    for (const char *const *folder = folders; *folder && !library; folder++) {
        char path[256];
        snprintf(path, sizeof path, "%s/%s", *folder, name);
        library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    }
#endif
    return library;
}

void *rf_library_find(void *library, const char *name)
{
    return dlsym(library, name);
}
