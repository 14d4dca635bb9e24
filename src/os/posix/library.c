#include "os/library.h"

#include <dlfcn.h>

void *rf_library_open(const char *name)
{
    return dlopen(name, RTLD_LAZY | RTLD_LOCAL);
}

void *rf_library_find(void *library, const char *name)
{
    return dlsym(library, name);
}
