/* For LeakSanitizer. The Vulkan loader unloads its drivers, and what their globals held would then look leaked. */
#include <dlfcn.h>

int dlclose(void *handle)
{
    (void)handle;
    return 0;
}
