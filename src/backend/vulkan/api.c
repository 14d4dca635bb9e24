#include "backend/vulkan/api.h"

#include "base/macros.h"
#include "os/library.h"

/* These are newer than the first headers of Vulkan 1.3. */
#define PORTABILITY_ENUMERATION_EXTENSION "VK_KHR_portability_enumeration"
enum { ENUMERATE_PORTABILITY_BIT = 1 };

bool rf_vk_succeeded(VkResult result, const char *doing, rf_error *err)
{
    switch (result) {
    case VK_SUCCESS:
        return true;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return rf_fail_memory(err);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
        return rf_fail(err, RF_ERR_MEMORY,
                       "the GPU ran out of memory while %s; close other programs that use it, or lower --context",
                       doing);
    case VK_ERROR_DEVICE_LOST:
        return rf_fail(err, RF_ERR_DEVICE,
                       "the GPU was lost while %s, as happens when its driver resets it; restart riffle, and if it "
                       "happens again, update the driver or use --device cpu",
                       doing);
    default:
        return rf_fail(err, RF_ERR_DEVICE,
                       "the GPU failed while %s, with Vulkan error %d; update its driver, or use --device cpu", doing,
                       result);
    }
}

/* The instance */

static PFN_vkGetInstanceProcAddr open_loader(void)
{
    static const char *const names[] = {"libvulkan.so.1", "vulkan-1.dll", "libvulkan.1.dylib", "libMoltenVK.dylib"};
    for (size_t i = 0; i < RF_COUNT(names); i++) {
        void *library = rf_library_open(names[i]);
        if (library)
            return (PFN_vkGetInstanceProcAddr)rf_library_find(library, "vkGetInstanceProcAddr");
    }
    return NULL;
}

static VkResult create_instance(rf_vk_api *api)
{
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)api->vkGetInstanceProcAddr(NULL, "vkCreateInstance");
    const char *portability = PORTABILITY_ENUMERATION_EXTENSION; /* MoltenVK is listed only with this */
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "riffle",
                                     .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .flags = ENUMERATE_PORTABILITY_BIT,
                                 .pApplicationInfo = &application, .enabledExtensionCount = 1,
                                 .ppEnabledExtensionNames = &portability};
    VkResult result = create(&info, NULL, &api->instance);
    if (result != VK_ERROR_EXTENSION_NOT_PRESENT)
        return result;
    info.flags = info.enabledExtensionCount = 0;
    return create(&info, NULL, &api->instance);
}

bool rf_vk_api_open(rf_vk_api *api, rf_error *err)
{
    *api = (rf_vk_api){.vkGetInstanceProcAddr = open_loader()};
    if (!api->vkGetInstanceProcAddr)
        return rf_fail(
            err, RF_ERR_UNSUPPORTED,
            "there is no Vulkan loader on this machine; install it and the GPU's driver, as docs/install.md says, "
            "or use --device cpu");
    VkResult result = create_instance(api);
    if (result != VK_SUCCESS)
        api->instance = NULL;
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "there is no Vulkan driver on this machine; install the GPU's (mesa-vulkan-drivers for AMD and "
                       "Intel on Debian and Ubuntu), or use --device cpu");
    if (!rf_vk_succeeded(result, "starting", err))
        return false;
#define LOAD(name) api->name = (PFN_##name)api->vkGetInstanceProcAddr(api->instance, #name);
    RF_VK_INSTANCE_FUNCTIONS(LOAD)
#undef LOAD
    return true;
}

void rf_vk_api_close(rf_vk_api *api)
{
    if (api->instance)
        api->vkDestroyInstance(api->instance, NULL);
    api->instance = NULL;
}
