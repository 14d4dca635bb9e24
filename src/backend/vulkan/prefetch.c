/* prefetch.c: uploads that run beside later operations, from host memory that has been imported into Vulkan.
 *
 * They go to the copy engine's queue. One timeline semaphore orders the two queues: the main queue signals an odd value
 * when a copy may start, and the copy signals the next. */
#include "backend/vulkan/device.h"
#include "base/size.h"

enum { N_COPIES = 4 }; /* that may be queued */

typedef struct {
    const char *host, *start; /* what was pinned, and the page where its buffer starts */
    rf_vk_buffer buffer;
} pinned_range;

struct rf_vk_prefetch {
    VkQueue queue;
    VkCommandPool pool;
    VkCommandBuffer copies[N_COPIES];
    VkSemaphore semaphore;
    uint64_t n_copies, n_awaited; /* copy i, counted from 1, signals 2 i */
    RF_ARRAY(pinned_range) pinned;
};

/* A value of 0 is neither awaited nor signalled. `commands` may be NULL. */
static bool submit(rf_vk *vk, VkQueue queue, uint64_t awaited, VkCommandBuffer commands, uint64_t signalled)
{
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    const VkSemaphore *semaphore = &vk->prefetch->semaphore;
    VkTimelineSemaphoreSubmitInfo values = {
        VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, NULL, awaited != 0, &awaited, signalled != 0, &signalled};
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO,      &values,
                         .waitSemaphoreCount = awaited != 0, .pWaitSemaphores = semaphore,
                         .pWaitDstStageMask = &stages,       .commandBufferCount = commands != NULL,
                         .pCommandBuffers = &commands,       .signalSemaphoreCount = signalled != 0,
                         .pSignalSemaphores = semaphore};
    return rf_vk_check(vk, vk->api.vkQueueSubmit(queue, 1, &info, VK_NULL_HANDLE), "moving data");
}

static void wait_on_host(rf_vk *vk, uint64_t copy)
{
    uint64_t value = 2 * copy;
    VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, &vk->prefetch->semaphore, &value};
    rf_vk_check(vk, vk->api.vkWaitSemaphores(vk->device, &info, UINT64_MAX), "moving data");
}

void rf_vk_await_prefetch(rf_vk *vk)
{
    struct rf_vk_prefetch *p = vk->prefetch;
    if (p && p->n_awaited < p->n_copies && submit(vk, rf_vk_flush(vk), 2 * p->n_copies, NULL, 0))
        p->n_awaited = p->n_copies;
}

void rf_vk_finish_prefetch(rf_vk *vk)
{
    if (!vk->prefetch || !vk->prefetch->n_copies)
        return;
    rf_vk_await_prefetch(vk);
    wait_on_host(vk, vk->prefetch->n_copies);
}

static const pinned_range *find_pinned(const struct rf_vk_prefetch *p, const char *host, size_t bytes)
{
    for (const pinned_range *range = p->pinned.items; range < RF_END(&p->pinned); range++) {
        uintptr_t offset = (uintptr_t)host - (uintptr_t)range->start;
        if (offset < range->buffer.bytes && bytes <= range->buffer.bytes - offset)
            return range;
    }
    return NULL;
}

static void prefetch(rf_backend *be, void *to, const void *host, size_t bytes)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_prefetch *p = vk->prefetch;
    const pinned_range *from = find_pinned(p, host, bytes);
    rf_vk_range target = rf_vk_range_at(vk, to);
    rf_vk_await_prefetch(vk);
    if (!from || !bytes || bytes > target.bytes) {
        be->upload(be, to, host, bytes);
        return;
    }
    if (p->n_copies >= N_COPIES)
        wait_on_host(vk, p->n_copies + 1 - N_COPIES);
    VkCommandBuffer commands = p->copies[p->n_copies % N_COPIES];
    if (!rf_vk_ok(vk) || !rf_vk_begin_commands(vk, commands))
        return;
    VkBufferCopy copy = {(const char *)host - from->start, target.offset, bytes};
    vk->api.vkCmdCopyBuffer(commands, from->buffer.buffer, target.buffer, 1, &copy);
    uint64_t start = 2 * p->n_copies + 1;
    if (rf_vk_check(vk, vk->api.vkEndCommandBuffer(commands), "moving data") &&
        submit(vk, rf_vk_flush(vk), 0, NULL, start) && submit(vk, p->queue, start, commands, start + 1))
        p->n_copies++;
}

/* An import into another type would make the contents undefined, or need flushes. */
static uint32_t mappable_types(const rf_vk *vk)
{
    VkPhysicalDeviceMemoryProperties memory;
    rf_vk_memory_types(&vk->api, &vk->physical, &memory);
    uint32_t types = 0;
    for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
        if ((memory.memoryTypes[i].propertyFlags & RF_VK_MAPPABLE) == RF_VK_MAPPABLE)
            types |= 1u << i;
    return types;
}

static VkResult import(rf_vk *vk, pinned_range *range)
{
    const VkExternalMemoryHandleTypeFlagBits kind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
    VkMemoryHostPointerPropertiesEXT pointer = {.sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
    VkResult result = vk->api.vkGetMemoryHostPointerPropertiesEXT(vk->device, kind, range->start, &pointer);
    VkExternalMemoryBufferCreateInfo external = {VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, NULL, kind};
    VkBufferCreateInfo buffer = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, &external, .size = range->buffer.bytes,
                                 .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT};
    if (result == VK_SUCCESS)
        result = rf_vk_create_buffer(vk, &buffer, &range->buffer);
    if (result != VK_SUCCESS)
        return result;
    VkMemoryRequirements needs;
    vk->api.vkGetBufferMemoryRequirements(vk->device, range->buffer.buffer, &needs);
    uint32_t types = needs.memoryTypeBits & pointer.memoryTypeBits & mappable_types(vk);
    if (!types || needs.size > range->buffer.bytes)
        return VK_ERROR_INVALID_EXTERNAL_HANDLE;
    VkImportMemoryHostPointerInfoEXT source = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, NULL, kind,
                                               (void *)range->start};
    VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &source, range->buffer.bytes,
                                 __builtin_ctz(types)};
    VkDeviceMemory memory;
    result = vk->api.vkAllocateMemory(vk->device, &info, NULL, &memory);
    if (result != VK_SUCCESS)
        return result;
    range->buffer.memory = memory;
    return vk->api.vkBindBufferMemory(vk->device, range->buffer.buffer, memory, 0);
}

static bool pin(rf_backend *be, void *host, size_t bytes, rf_error *err)
{
    rf_vk *vk = rf_vk_of(be);
    size_t alignment = vk->physical.import_alignment, before = (uintptr_t)host % alignment;
    pinned_range range = {host, (char *)host - before, {.bytes = RF_ROUND_UP(before + bytes, alignment)}};
    bool fits = range.buffer.bytes <= vk->physical.max_allocation_bytes;
    VkResult result = fits ? import(vk, &range) : VK_ERROR_OUT_OF_DEVICE_MEMORY;
    if (result != VK_SUCCESS)
        rf_error_set(err, RF_ERR_MEMORY, "the GPU's driver cannot pin %s of host memory (Vulkan error %d)",
                     rf_size_describe(bytes).text, result);
    else if (rf_array_push(&vk->prefetch->pinned, range, err))
        return true;
    rf_vk_buffer_free(vk, &range.buffer);
    return false;
}

static void unpin(rf_backend *be, void *host)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_prefetch *p = vk->prefetch;
    rf_vk_finish_prefetch(vk);
    for (size_t i = 0; i < p->pinned.n; i++)
        if (p->pinned.items[i].host == host) {
            rf_vk_buffer_free(vk, &p->pinned.items[i].buffer);
            p->pinned.items[i] = p->pinned.items[--p->pinned.n];
            return;
        }
}

bool rf_vk_open_prefetch(rf_vk *vk)
{
    if (!vk->physical.import_alignment)
        return true;
    struct rf_vk_prefetch *p = vk->prefetch = rf_alloc(1, sizeof *p, &vk->error);
    if (!p)
        return false;
    vk->be.prefetch = prefetch;
    vk->be.pin = pin;
    vk->be.unpin = unpin;
    vk->api.vkGetDeviceQueue(vk->device, vk->physical.copy_family, 0, &p->queue);
    VkSemaphoreTypeCreateInfo timeline = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &timeline};
    return rf_vk_check(vk, vk->api.vkCreateSemaphore(vk->device, &semaphore, NULL, &p->semaphore), "starting") &&
           rf_vk_create_commands(vk, vk->physical.copy_family, &p->pool, p->copies, N_COPIES);
}

void rf_vk_close_prefetch(rf_vk *vk)
{
    struct rf_vk_prefetch *p = vk->prefetch;
    if (!p)
        return;
    for (size_t i = 0; i < p->pinned.n; i++)
        rf_vk_buffer_free(vk, &p->pinned.items[i].buffer);
    vk->api.vkDestroyCommandPool(vk->device, p->pool, NULL);
    vk->api.vkDestroySemaphore(vk->device, p->semaphore, NULL);
    free(p->pinned.items);
    free(p);
}
