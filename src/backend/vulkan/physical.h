/* physical.h: the GPUs that Vulkan finds: what each can do, its free memory, and making a device of one. */
#pragma once

#include "backend/vulkan/api.h"

typedef enum { RF_VK_DISCRETE, RF_VK_INTEGRATED, RF_VK_SOFTWARE } rf_vk_kind; /* best first */

typedef struct {
    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties;
    const char *lacks; /* what riffle needs and it does not have, or NULL */
    rf_vk_kind kind;
    uint8_t uuid[VK_UUID_SIZE];
    uint64_t luid;                      /* Windows' number for the GPU, or 0 */
    bool is_layered;                    /* its driver translates to Direct3D 12 */
    uint32_t queue_family, copy_family; /* the same, unless it has a copy engine */
    size_t max_allocation_bytes;
    size_t import_alignment; /* of host memory, or 0 if it cannot import any */
    bool has_budget, is_portability_subset;
    bool has_integer_dot, has_fast_integer_dot;
    bool has_coopmat; /* of 16 by 16, in subgroups of RF_VK_COOPMAT_LANES */
} rf_vk_physical;

enum { RF_VK_MAX_DEVICES = 16, RF_VK_AMD = 0x1002, RF_VK_NVIDIA = 0x10DE };
enum { RF_VK_COOPMAT_LANES = 32, RF_VK_COOPMAT_SUBGROUPS = 4 }; /* the size of a subgroup, and those in a workgroup */

/* Returns their number. The usable ones come first, by kind, and otherwise in the loader's order. A GPU that has two
 * drivers is listed once. */
int rf_vk_find_devices(const rf_vk_api *api, rf_vk_physical devices[RF_VK_MAX_DEVICES]);

/* Enables the optional features that `physical` has, and loads the device's functions. */
bool rf_vk_create_device(rf_vk_api *api, const rf_vk_physical *physical, VkDevice *device, rf_error *err);

/* The memory that could still be allocated, given that this process has `held_bytes` there. */
size_t rf_vk_free_bytes(const rf_vk_api *api, const rf_vk_physical *physical, size_t held_bytes);

/* The memory types of a device, and the heap that weights go to first: its largest local one. */
uint32_t rf_vk_memory_types(const rf_vk_api *api, const rf_vk_physical *physical,
                            VkPhysicalDeviceMemoryProperties *memory);
