/* api.h: the Vulkan loader, an instance, and what its physical devices can do. */
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "base/error.h"

#define RF_VK_INSTANCE_FUNCTIONS(ROW)                \
    ROW(vkCreateDevice)                              \
    ROW(vkDestroyInstance)                           \
    ROW(vkEnumerateDeviceExtensionProperties)        \
    ROW(vkEnumeratePhysicalDevices)                  \
    ROW(vkGetDeviceProcAddr)                         \
    ROW(vkGetPhysicalDeviceExternalBufferProperties) \
    ROW(vkGetPhysicalDeviceFeatures2)                \
    ROW(vkGetPhysicalDeviceMemoryProperties2)        \
    ROW(vkGetPhysicalDeviceProperties)               \
    ROW(vkGetPhysicalDeviceProperties2)              \
    ROW(vkGetPhysicalDeviceQueueFamilyProperties)

#define RF_VK_DEVICE_FUNCTIONS(ROW)          \
    ROW(vkAllocateCommandBuffers)            \
    ROW(vkAllocateMemory)                    \
    ROW(vkBeginCommandBuffer)                \
    ROW(vkBindBufferMemory)                  \
    ROW(vkCmdBindPipeline)                   \
    ROW(vkCmdCopyBuffer)                     \
    ROW(vkCmdDispatch)                       \
    ROW(vkCmdFillBuffer)                     \
    ROW(vkCmdPipelineBarrier)                \
    ROW(vkCmdPushConstants)                  \
    ROW(vkCreateBuffer)                      \
    ROW(vkCreateCommandPool)                 \
    ROW(vkCreateComputePipelines)            \
    ROW(vkCreateFence)                       \
    ROW(vkCreatePipelineCache)               \
    ROW(vkCreatePipelineLayout)              \
    ROW(vkCreateSemaphore)                   \
    ROW(vkCreateShaderModule)                \
    ROW(vkDestroyBuffer)                     \
    ROW(vkDestroyCommandPool)                \
    ROW(vkDestroyDevice)                     \
    ROW(vkDestroyFence)                      \
    ROW(vkDestroyPipeline)                   \
    ROW(vkDestroyPipelineCache)              \
    ROW(vkDestroyPipelineLayout)             \
    ROW(vkDestroySemaphore)                  \
    ROW(vkDestroyShaderModule)               \
    ROW(vkDeviceWaitIdle)                    \
    ROW(vkEndCommandBuffer)                  \
    ROW(vkFreeMemory)                        \
    ROW(vkGetBufferDeviceAddress)            \
    ROW(vkGetBufferMemoryRequirements)       \
    ROW(vkGetDeviceQueue)                    \
    ROW(vkGetFenceStatus)                    \
    ROW(vkGetMemoryHostPointerPropertiesEXT) \
    ROW(vkGetPipelineCacheData)              \
    ROW(vkMapMemory)                         \
    ROW(vkQueueSubmit)                       \
    ROW(vkResetFences)                       \
    ROW(vkWaitForFences)                     \
    ROW(vkWaitSemaphores)

#define RF_VK_MEMBER(name) PFN_##name name;

typedef struct {
    VkInstance instance;
    PFN_vkGetInstanceProcAddr vkGetInstanceProcAddr;
    RF_VK_INSTANCE_FUNCTIONS(RF_VK_MEMBER)
    RF_VK_DEVICE_FUNCTIONS(RF_VK_MEMBER) /* set by rf_vk_create_device */
} rf_vk_api;

typedef enum { RF_VK_SEPARATE, RF_VK_INTEGRATED, RF_VK_SOFTWARE } rf_vk_kind; /* best first */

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

/* Returns whether `result` is success. Otherwise sets `err` to "the GPU failed while DOING", with a remedy. */
bool rf_vk_succeeded(VkResult result, const char *doing, rf_error *err);

bool rf_vk_api_open(rf_vk_api *api, rf_error *err);
void rf_vk_api_close(rf_vk_api *api); /* accepts {0} */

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
