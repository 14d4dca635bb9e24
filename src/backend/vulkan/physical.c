#include "backend/vulkan/physical.h"

#include <string.h>

#include "base/macros.h"
#include "base/memory.h"
#include "os/gpus.h"
#include "os/machine.h"
#include "os/pages.h"

/* These are newer than the first headers of Vulkan 1.3, or are not in vulkan_core.h. */
#define COOPMAT_EXTENSION "VK_KHR_cooperative_matrix"
#define PORTABILITY_SUBSET_EXTENSION "VK_KHR_portability_subset"

enum { DRIVER_MESA_DOZEN = 23 };
enum { COOPMAT_PROPERTIES = 1000506001, COOPMAT_FEATURES = 1000506000 };
enum { COMPONENT_F16 = 0, COMPONENT_F32 = 1, SCOPE_SUBGROUP = 3 };

typedef struct {
    VkStructureType type;
    void *next;
    VkBool32 is_supported, is_robust;
} coopmat_features;

typedef struct {
    VkStructureType type;
    void *next;
    uint32_t m, n, k, a_type, b_type, c_type, result_type, saturates, scope;
} coopmat_shape;

typedef VkResult(VKAPI_PTR *list_coopmat_shapes)(VkPhysicalDevice, uint32_t *, coopmat_shape *);

static bool has_extension(const rf_vk_api *api, VkPhysicalDevice device, const char *name)
{
    uint32_t n = 0;
    api->vkEnumerateDeviceExtensionProperties(device, NULL, &n, NULL);
    VkExtensionProperties *extensions = rf_alloc(n, sizeof *extensions, &(rf_error){0});
    bool is_listed = extensions && api->vkEnumerateDeviceExtensionProperties(device, NULL, &n, extensions) >= 0;
    bool found = false;
    for (uint32_t i = 0; is_listed && i < n; i++)
        found |= strcmp(extensions[i].extensionName, name) == 0;
    free(extensions);
    return found;
}

/* Returns n if there is none. */
static uint32_t find_family(const VkQueueFamilyProperties *families, uint32_t n, VkQueueFlags with,
                            VkQueueFlags without)
{
    uint32_t i = 0;
    while (i < n && (families[i].queueFlags & (with | without)) != with)
        i++;
    return i;
}

/* Prefers a family without graphics, whose work runs beside a desktop's. */
static bool find_queue_families(const rf_vk_api *api, rf_vk_physical *device)
{
    VkQueueFamilyProperties families[16];
    uint32_t n = RF_COUNT(families);
    api->vkGetPhysicalDeviceQueueFamilyProperties(device->handle, &n, families);
    device->queue_family = find_family(families, n, VK_QUEUE_COMPUTE_BIT, VK_QUEUE_GRAPHICS_BIT);
    if (device->queue_family == n)
        device->queue_family = find_family(families, n, VK_QUEUE_COMPUTE_BIT, 0);
    device->copy_family = find_family(families, n, VK_QUEUE_TRANSFER_BIT, VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT);
    if (device->copy_family == n)
        device->copy_family = device->queue_family;
    return device->queue_family < n;
}

static bool has_coopmat_shape(const rf_vk_api *api, VkPhysicalDevice device)
{
    list_coopmat_shapes list = (list_coopmat_shapes)api->vkGetInstanceProcAddr(
        api->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    coopmat_shape shapes[128];
    uint32_t n = RF_COUNT(shapes);
    for (uint32_t i = 0; i < n; i++)
        shapes[i] = (coopmat_shape){.type = (VkStructureType)COOPMAT_PROPERTIES};
    if (!list || list(device, &n, shapes) < 0)
        return false;
    for (const coopmat_shape *s = shapes; s < shapes + n; s++) {
        bool is_square = s->m == 16 && s->n == 16 && s->k == 16;
        bool has_types = s->a_type == COMPONENT_F16 && s->b_type == COMPONENT_F16 && s->c_type == COMPONENT_F32 &&
                         s->result_type == COMPONENT_F32;
        if (is_square && has_types && s->scope == SCOPE_SUBGROUP && !s->saturates)
            return true;
    }
    return false;
}

/* The optional features are used only with Vulkan 1.3, which has integer dot products and subgroup size control. */
static void find_optional_features(const rf_vk_api *api, rf_vk_physical *device)
{
    bool has_coopmat = has_extension(api, device->handle, COOPMAT_EXTENSION);
    coopmat_features coopmat = {.type = (VkStructureType)COOPMAT_FEATURES};
    VkPhysicalDeviceVulkan13Features f13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                                            .pNext = has_coopmat ? &coopmat : NULL};
    VkPhysicalDeviceVulkan12Features f12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &f13};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &f12};
    api->vkGetPhysicalDeviceFeatures2(device->handle, &features);
    VkPhysicalDeviceVulkan13Properties p13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &p13};
    api->vkGetPhysicalDeviceProperties2(device->handle, &properties);

    device->has_integer_dot = f13.shaderIntegerDotProduct;
    device->has_fast_integer_dot = device->has_integer_dot && p13.integerDotProduct4x8BitPackedSignedAccelerated;
    device->max_allocation_bytes = RF_MIN(device->max_allocation_bytes, p13.maxBufferSize);
    bool sets_subgroup_size = f13.subgroupSizeControl && f13.computeFullSubgroups &&
                              (p13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT);
    bool has_lanes = p13.minSubgroupSize <= RF_VK_COOPMAT_LANES && RF_VK_COOPMAT_LANES <= p13.maxSubgroupSize &&
                     p13.maxComputeWorkgroupSubgroups >= RF_VK_COOPMAT_SUBGROUPS;
    /* AMD's own driver offers them even before RDNA 3, which brought both the matrix units and this dot product. */
    bool is_emulated =
        device->properties.vendorID == RF_VK_AMD && !p13.integerDotProduct4x8BitPackedMixedSignednessAccelerated;
    bool has_features = coopmat.is_supported && f12.shaderFloat16 && f12.vulkanMemoryModel;
    if (has_features && sets_subgroup_size && has_lanes && !is_emulated)
        device->has_coopmat = has_coopmat_shape(api, device->handle);
}

/* An import is rounded out to the alignment, so one larger than a page could take in memory that is not mapped. */
static size_t find_import_alignment(const rf_vk_api *api, VkPhysicalDevice device)
{
    if (!has_extension(api, device, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME))
        return 0;
    VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &host};
    api->vkGetPhysicalDeviceProperties2(device, &properties);
    VkPhysicalDeviceExternalBufferInfo info = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
                                               .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT,
                                               .handleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT};
    VkExternalBufferProperties buffer = {.sType = VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
    api->vkGetPhysicalDeviceExternalBufferProperties(device, &info, &buffer);
    bool imports = buffer.externalMemoryProperties.externalMemoryFeatures & VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT;
    return imports && host.minImportedHostPointerAlignment <= rf_page_bytes() ? host.minImportedHostPointerAlignment
                                                                              : 0;
}

/* Returns what the device lacks, or NULL. */
static const char *examine(const rf_vk_api *api, rf_vk_physical *device)
{
    if (device->properties.apiVersion < VK_API_VERSION_1_2)
        return "Vulkan 1.2";
    VkPhysicalDeviceVulkan12Properties p12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
    VkPhysicalDeviceVulkan11Properties p11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &p12};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &p11};
    api->vkGetPhysicalDeviceProperties2(device->handle, &properties);
    VkPhysicalDeviceVulkan12Features f12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &f12};
    api->vkGetPhysicalDeviceFeatures2(device->handle, &features);

    const VkPhysicalDeviceLimits *limits = &device->properties.limits;
    VkSubgroupFeatureFlags operations = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if (!f12.bufferDeviceAddress)
        return "buffer addresses";
    if (p11.subgroupSize < 8 || (p11.subgroupSupportedOperations & operations) != operations)
        return "subgroups of 8 or more with arithmetic and shuffles";
    if (limits->maxComputeSharedMemorySize < 32768 ||
        RF_MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]) < 256)
        return "workgroups of 256 with 32 KB of shared memory";
    if (!find_queue_families(api, device))
        return "a compute queue";

    memcpy(device->uuid, p11.deviceUUID, sizeof device->uuid);
    if (p11.deviceLUIDValid)
        memcpy(&device->luid, p11.deviceLUID, sizeof device->luid);
    device->is_layered = (int)p12.driverID == DRIVER_MESA_DOZEN;
    device->max_allocation_bytes =
        RF_MIN(p11.maxMemoryAllocationSize, UINT32_MAX); /* offsets in shaders have 32 bits */
    device->import_alignment = f12.timelineSemaphore ? find_import_alignment(api, device->handle) : 0;
    device->has_budget = has_extension(api, device->handle, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    device->is_portability_subset = has_extension(api, device->handle, PORTABILITY_SUBSET_EXTENSION);
    if (device->properties.apiVersion >= VK_API_VERSION_1_3)
        find_optional_features(api, device);
    device->max_allocation_bytes -= device->max_allocation_bytes % (2 * RF_MIB); /* the driver rounds sizes up */
    return NULL;
}

static rf_vk_kind kind_of(VkPhysicalDeviceType type)
{
    if (type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU)
        return RF_VK_DISCRETE;
    return type == VK_PHYSICAL_DEVICE_TYPE_CPU ? RF_VK_SOFTWARE : RF_VK_INTEGRATED;
}

/* Lower is better. */
static int rank_of(const rf_vk_physical *device)
{
    return 2 * (device->lacks ? RF_VK_SOFTWARE + 1 : (int)device->kind) + device->is_layered;
}

/* MoltenVK gives one UUID to the two GPUs of some cards. */
static bool is_same_gpu(const rf_vk_physical *a, const rf_vk_physical *b)
{
    if (a->lacks || b->lacks || a->is_portability_subset)
        return false;
    return (a->luid && a->luid == b->luid) || memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

/* Otherwise a model would be split between a GPU and itself, with its memory counted twice. */
static int drop_duplicates(rf_vk_physical *devices, int n)
{
    int n_kept = 0;
    for (int i = 0; i < n; i++) {
        bool is_duplicate = false;
        for (int kept = 0; kept < n_kept; kept++)
            is_duplicate |= is_same_gpu(&devices[kept], &devices[i]);
        if (!is_duplicate)
            devices[n_kept++] = devices[i];
    }
    return n_kept;
}

int rf_vk_find_devices(const rf_vk_api *api, rf_vk_physical devices[RF_VK_MAX_DEVICES])
{
    VkPhysicalDevice handles[RF_VK_MAX_DEVICES];
    uint32_t n = RF_VK_MAX_DEVICES;
    if (!api->vkGetPhysicalDeviceProperties2 || api->vkEnumeratePhysicalDevices(api->instance, &n, handles) < 0)
        return 0;
    for (uint32_t i = 0; i < n; i++) {
        rf_vk_physical device = {.handle = handles[i]};
        api->vkGetPhysicalDeviceProperties(device.handle, &device.properties);
        device.kind = kind_of(device.properties.deviceType);
        device.lacks = examine(api, &device);
        uint32_t at = i;
        for (; at > 0 && rank_of(&devices[at - 1]) > rank_of(&device); at--)
            devices[at] = devices[at - 1];
        devices[at] = device;
    }
    return drop_duplicates(devices, (int)n);
}

bool rf_vk_create_device(rf_vk_api *api, const rf_vk_physical *physical, VkDevice *device, rf_error *err)
{
    VkBool32 has_coopmat = physical->has_coopmat;
    const char *extensions[4];
    uint32_t n_extensions = 0;
    if (has_coopmat)
        extensions[n_extensions++] = COOPMAT_EXTENSION;
    if (physical->import_alignment)
        extensions[n_extensions++] = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
    if (physical->has_budget)
        extensions[n_extensions++] = VK_EXT_MEMORY_BUDGET_EXTENSION_NAME;
    if (physical->is_portability_subset)
        extensions[n_extensions++] = PORTABILITY_SUBSET_EXTENSION;

    coopmat_features coopmat = {(VkStructureType)COOPMAT_FEATURES, .is_supported = true};
    VkPhysicalDeviceVulkan13Features f13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                                            .pNext = has_coopmat ? &coopmat : NULL, .subgroupSizeControl = has_coopmat,
                                            .computeFullSubgroups = has_coopmat,
                                            .shaderIntegerDotProduct = physical->has_integer_dot};
    VkPhysicalDeviceVulkan12Features f12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            .pNext = has_coopmat || physical->has_integer_dot ? &f13 : NULL,
                                            .shaderFloat16 = has_coopmat,
                                            .timelineSemaphore = physical->import_alignment != 0,
                                            .bufferDeviceAddress = true,
                                            .vulkanMemoryModel = has_coopmat};
    float priority = 1;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = physical->queue_family, .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceQueueCreateInfo queues[] = {queue, queue};
    queues[1].queueFamilyIndex = physical->copy_family;
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &f12,
                               .queueCreateInfoCount = 1 + (physical->copy_family != physical->queue_family),
                               .pQueueCreateInfos = queues,
                               .enabledExtensionCount = n_extensions,
                               .ppEnabledExtensionNames = extensions};
    VkDevice made;
    if (!rf_vk_succeeded(api->vkCreateDevice(physical->handle, &info, NULL, &made), "starting", err))
        return false;
    *device = made;
#define LOAD(name) api->name = (PFN_##name)api->vkGetDeviceProcAddr(made, #name);
    RF_VK_DEVICE_FUNCTIONS(LOAD)
#undef LOAD
    return true;
}

/* Memory */

uint32_t rf_vk_memory_types(const rf_vk_api *api, const rf_vk_physical *physical,
                            VkPhysicalDeviceMemoryProperties *memory)
{
    VkPhysicalDeviceMemoryProperties2 properties = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    api->vkGetPhysicalDeviceMemoryProperties2(physical->handle, &properties);
    *memory = properties.memoryProperties;
    uint32_t main_heap = 0;
    VkDeviceSize largest = 0;
    for (uint32_t i = 0; i < memory->memoryHeapCount; i++)
        if (memory->memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && memory->memoryHeaps[i].size > largest) {
            largest = memory->memoryHeaps[i].size;
            main_heap = i;
        }
    return main_heap;
}

/* An integrated GPU uses every heap. They are host memory, so the host's free memory bounds them too, with what AMD's
 * firmware has set aside. That may be most of the RAM. Where the system does not tell, it is the main heap. */
size_t rf_vk_free_bytes(const rf_vk_api *api, const rf_vk_physical *physical, size_t held_bytes)
{
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                                    .pNext = physical->has_budget ? &budget : NULL};
    api->vkGetPhysicalDeviceMemoryProperties2(physical->handle, &properties);
    VkPhysicalDeviceMemoryProperties memory;
    uint32_t main_heap = rf_vk_memory_types(api, physical, &memory);
    size_t main_bytes = 0, all_bytes = 0;
    for (uint32_t i = 0; i < memory.memoryHeapCount; i++) {
        size_t total_bytes = physical->has_budget ? budget.heapBudget[i] : memory.memoryHeaps[i].size;
        size_t free_bytes = total_bytes - RF_MIN(budget.heapUsage[i], total_bytes);
        all_bytes += free_bytes;
        if (i == main_heap)
            main_bytes = free_bytes;
    }
    if (!physical->has_budget) {
        main_bytes -= RF_MIN(held_bytes, main_bytes);
        all_bytes -= RF_MIN(held_bytes, all_bytes);
    }
    if (physical->kind == RF_VK_DISCRETE)
        return main_bytes;
    size_t reserved_bytes = 0;
    if (physical->properties.vendorID == RF_VK_AMD &&
        !rf_amd_free_vram_at("", physical->properties.deviceID, &reserved_bytes))
        reserved_bytes = main_bytes;
    size_t host_bytes = rf_machine_free_bytes();
    return RF_MIN(all_bytes, host_bytes + reserved_bytes);
}
