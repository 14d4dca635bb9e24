/* api.h: the Vulkan loader, an instance, and the functions that riffle calls. */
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

/* Returns whether `result` is success. Otherwise sets `err` to "the GPU failed while DOING", with a remedy. */
bool rf_vk_succeeded(VkResult result, const char *doing, rf_error *err);

bool rf_vk_api_open(rf_vk_api *api, rf_error *err);
void rf_vk_api_close(rf_vk_api *api); /* accepts {0} */
