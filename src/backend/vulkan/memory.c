/* memory.c: the Vulkan back end's memory.
 *
 * An allocation is a list of chunks, each within the device's limit, and only an array has more than one. Drivers may
 * allow as few as 4,096 allocations, so small chunks share a block, which is freed with the last of them. */
#include <assert.h>

#include "backend/vulkan/device.h"
#include "base/size.h"

enum {
    OFFSET_BITS = 40,
    SMALL_BYTES = 1 << 20,
    SHARED_BLOCK_BYTES = 16 << 20,
};

typedef struct {
    rf_vk_buffer buffer;
    size_t used_bytes;
    int n_chunks;
} block;

typedef struct {
    block *block;
    size_t offset;
} chunk;

typedef struct {
    chunk *chunks; /* NULL if the number is free */
    size_t n_chunks, chunk_bytes;
    void *table; /* on the GPU: the chunks' addresses, if there are several */
} allocation;

struct rf_vk_memory {
    VkPhysicalDeviceMemoryProperties properties;
    uint32_t main_heap;
    RF_ARRAY(allocation) allocations;
    size_t first_free; /* no number below it is free */
    block *open_block; /* where small chunks go */
    size_t held_bytes, n_buffers;
    struct {
        void *pointer;
        size_t bytes;
    } scratch[RF_VK_N_SCRATCH];
};

/* Buffers */

/* How well a memory type suits a buffer, or 0 if it cannot be used. */
static int suitability(const rf_vk *vk, VkMemoryType type, bool on_host)
{
    const VkMemoryPropertyFlags local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                cached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    VkMemoryPropertyFlags flags = type.propertyFlags;
    if (flags & ~(local | cached | RF_VK_MAPPABLE))
        return 0;
    if (on_host)
        return (flags & RF_VK_MAPPABLE) != RF_VK_MAPPABLE ? 0 : 1 + !(flags & local) + 2 * !!(flags & cached);
    if (flags & local && type.heapIndex == vk->memory->main_heap)
        return flags & RF_VK_MAPPABLE ? 2 : 3;
    return vk->physical.kind != RF_VK_DISCRETE;
}

/* Tries the memory types from the most suitable down. */
static VkResult allocate_memory(rf_vk *vk, rf_vk_buffer *buffer, bool on_host)
{
    const VkPhysicalDeviceMemoryProperties *properties = &vk->memory->properties;
    VkMemoryRequirements needs;
    vk->api.vkGetBufferMemoryRequirements(vk->device, buffer->buffer, &needs);
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (int wanted = 4; wanted > 0; wanted--)
        for (uint32_t i = 0; i < properties->memoryTypeCount; i++) {
            VkMemoryType type = properties->memoryTypes[i];
            bool fits = needs.memoryTypeBits >> i & 1 && needs.size <= properties->memoryHeaps[type.heapIndex].size;
            if (!fits || suitability(vk, type, on_host) != wanted)
                continue;
            VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, on_host ? NULL : &flags, needs.size,
                                         i};
            VkDeviceMemory memory;
            result = vk->api.vkAllocateMemory(vk->device, &info, NULL, &memory);
            if (result == VK_SUCCESS)
                buffer->memory = memory;
            if (result != VK_ERROR_OUT_OF_DEVICE_MEMORY)
                return result;
        }
    return result;
}

VkResult rf_vk_create_buffer(rf_vk *vk, const VkBufferCreateInfo *info, rf_vk_buffer *buffer)
{
    if (vk->memory->n_buffers >= vk->physical.properties.limits.maxMemoryAllocationCount)
        return VK_ERROR_TOO_MANY_OBJECTS;
    const uint32_t families[] = {vk->physical.queue_family, vk->physical.copy_family};
    VkBufferCreateInfo shared = *info;
    if (families[0] != families[1]) {
        shared.sharingMode = VK_SHARING_MODE_CONCURRENT;
        shared.queueFamilyIndexCount = RF_COUNT(families);
        shared.pQueueFamilyIndices = families;
    }
    VkBuffer made;
    VkResult result = vk->api.vkCreateBuffer(vk->device, &shared, NULL, &made);
    if (result == VK_SUCCESS) {
        buffer->buffer = made;
        vk->memory->n_buffers++;
    }
    return result;
}

static VkResult create_with_memory(rf_vk *vk, rf_vk_buffer *buffer, bool on_host)
{
    VkBufferCreateInfo info = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = buffer->bytes,
                               .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    if (!on_host)
        info.usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    VkResult result = rf_vk_create_buffer(vk, &info, buffer);
    if (result == VK_SUCCESS)
        result = allocate_memory(vk, buffer, on_host);
    if (result == VK_SUCCESS)
        result = vk->api.vkBindBufferMemory(vk->device, buffer->buffer, buffer->memory, 0);
    if (result != VK_SUCCESS)
        return result;
    if (on_host)
        return vk->api.vkMapMemory(vk->device, buffer->memory, 0, VK_WHOLE_SIZE, 0, &buffer->mapped);
    VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer->buffer};
    buffer->address = vk->api.vkGetBufferDeviceAddress(vk->device, &address);
    vk->memory->held_bytes += buffer->bytes;
    return VK_SUCCESS;
}

bool rf_vk_buffer_new(rf_vk *vk, rf_vk_buffer *buffer, size_t bytes, bool on_host, rf_error *err)
{
    *buffer = (rf_vk_buffer){.bytes = bytes};
    if (rf_vk_succeeded(create_with_memory(vk, buffer, on_host), "allocating", err))
        return true;
    rf_vk_buffer_free(vk, buffer);
    return false;
}

void rf_vk_buffer_free(rf_vk *vk, rf_vk_buffer *buffer)
{
    if (buffer->buffer) {
        vk->api.vkDestroyBuffer(vk->device, buffer->buffer, NULL);
        vk->api.vkFreeMemory(vk->device, buffer->memory, NULL);
        vk->memory->n_buffers--;
        vk->memory->held_bytes -= buffer->address ? buffer->bytes : 0;
    }
    *buffer = (rf_vk_buffer){0};
}

/* Chunks */

static void free_block_if_unused(rf_vk *vk, block *b)
{
    if (!b || b->n_chunks)
        return;
    b->used_bytes = 0;
    if (b == vk->memory->open_block)
        return;
    rf_vk_buffer_free(vk, &b->buffer);
    free(b);
}

static void replace_open_block(rf_vk *vk, block *next)
{
    block *previous = vk->memory->open_block;
    vk->memory->open_block = next;
    free_block_if_unused(vk, previous);
}

static bool new_chunk(rf_vk *vk, chunk *c, size_t bytes, rf_error *err)
{
    bytes = RF_ROUND_UP(bytes, 256);
    bool is_small = bytes <= SMALL_BYTES;
    block *b = vk->memory->open_block;
    if (!is_small || !b || b->used_bytes + bytes > b->buffer.bytes) {
        b = rf_alloc(1, sizeof *b, err);
        if (!b || !rf_vk_buffer_new(vk, &b->buffer, is_small ? SHARED_BLOCK_BYTES : bytes, false, err)) {
            free(b);
            return false;
        }
        if (is_small)
            replace_open_block(vk, b);
    }
    *c = (chunk){b, b->used_bytes};
    b->used_bytes += bytes;
    b->n_chunks++;
    return true;
}

size_t rf_vk_allocated_bytes(const rf_vk *vk, size_t bytes)
{
    size_t page_bytes = vk->physical.properties.vendorID == RF_VK_NVIDIA ? 2 * RF_MIB : 64 << 10;
    return RF_ROUND_UP(bytes, bytes <= SMALL_BYTES ? 256 : page_bytes);
}

/* Allocations */

static size_t number_of(const void *pointer)
{
    return ((uintptr_t)pointer >> OFFSET_BITS) - 1;
}

static size_t offset_of(const void *pointer)
{
    return (uintptr_t)pointer & (((uintptr_t)1 << OFFSET_BITS) - 1);
}

rf_vk_range rf_vk_range_at(const rf_vk *vk, const void *pointer)
{
    assert(number_of(pointer) < vk->memory->allocations.n);
    const allocation *a = &vk->memory->allocations.items[number_of(pointer)];
    size_t index = RF_MIN(offset_of(pointer) / a->chunk_bytes, a->n_chunks - 1);
    size_t within = offset_of(pointer) - index * a->chunk_bytes, offset = a->chunks[index].offset + within;
    assert(within <= a->chunk_bytes);
    const rf_vk_buffer *buffer = &a->chunks[index].block->buffer;
    return (rf_vk_range){buffer->buffer, offset, a->chunk_bytes - within, buffer->address + offset};
}

rf_vk_address rf_vk_address_of(const rf_vk *vk, const void *pointer)
{
    return pointer ? rf_vk_range_at(vk, pointer).address : 0;
}

rf_vk_array rf_vk_array_at(const rf_vk *vk, const void *pointer, size_t item_bytes, uint32_t *offset)
{
    const allocation *a = &vk->memory->allocations.items[number_of(pointer)];
    *offset = a->table ? (uint32_t)offset_of(pointer) : 0;
    if (!a->table)
        return (rf_vk_array){rf_vk_address_of(vk, pointer), (uint32_t)item_bytes, 0};
    assert(a->chunk_bytes % item_bytes == 0 && *offset < item_bytes);
    return (rf_vk_array){rf_vk_address_of(vk, a->table), (uint32_t)item_bytes, (uint32_t)(a->chunk_bytes / item_bytes)};
}

/* The GPU must be idle. */
static void free_allocation(rf_vk *vk, size_t number)
{
    for (;;) {
        allocation a = vk->memory->allocations.items[number];
        vk->memory->allocations.items[number] = (allocation){0};
        vk->memory->first_free = RF_MIN(vk->memory->first_free, number);
        for (size_t i = 0; i < a.n_chunks; i++) {
            a.chunks[i].block->n_chunks--;
            free_block_if_unused(vk, a.chunks[i].block);
        }
        free(a.chunks);
        if (!a.table)
            return;
        number = number_of(a.table);
    }
}

static void release(rf_backend *be, void *memory)
{
    if (!memory)
        return;
    rf_vk_finish_prefetch(rf_vk_of(be));
    rf_vk_wait(rf_vk_of(be));
    free_allocation(rf_vk_of(be), number_of(memory));
}

static void *new_allocation(rf_vk *vk, size_t bytes, size_t n_chunks, size_t chunk_bytes, rf_error *err)
{
    struct rf_vk_memory *m = vk->memory;
    while (m->first_free < m->allocations.n && m->allocations.items[m->first_free].chunks)
        m->first_free++;
    size_t number = m->first_free;
    if (number == m->allocations.n && !rf_array_push(&m->allocations, (allocation){0}, err))
        return NULL;
    allocation *a = &m->allocations.items[number];
    *a = (allocation){rf_alloc(n_chunks, sizeof(chunk), err), .chunk_bytes = chunk_bytes};
    for (; a->chunks && a->n_chunks < n_chunks; a->n_chunks++)
        if (!new_chunk(vk, &a->chunks[a->n_chunks], RF_MIN(chunk_bytes, bytes - a->n_chunks * chunk_bytes), err))
            break;
    if (a->n_chunks == n_chunks)
        return (void *)((uintptr_t)(number + 1) << OFFSET_BITS); /* NOLINT(performance-no-int-to-ptr) */
    free_allocation(vk, number);
    return NULL;
}

static bool add_chunk_table(rf_vk *vk, char *memory, size_t n_chunks, size_t chunk_bytes, rf_error *err)
{
    size_t bytes = n_chunks * sizeof(rf_vk_address);
    void *table = new_allocation(vk, bytes, 1, bytes, err);
    vk->memory->allocations.items[number_of(memory)].table = table;
    rf_vk_address *addresses = table ? rf_vk_stage(vk, table, bytes) : NULL;
    for (size_t i = 0; addresses && i < n_chunks; i++)
        addresses[i] = rf_vk_address_of(vk, memory + i * chunk_bytes);
    if (table && !addresses)
        *err = vk->error;
    return addresses != NULL;
}

static void *alloc_array(rf_backend *be, size_t n_items, size_t item_bytes, rf_error *err)
{
    rf_vk *vk = rf_vk_of(be);
    if (!n_items || !item_bytes)
        n_items = item_bytes = 1;
    size_t max_bytes = vk->physical.max_allocation_bytes, bytes = n_items * item_bytes;
    /* Some drivers would accept too much, and then move memory to the host or lose the device. */
    bool is_too_large = bytes > SHARED_BLOCK_BYTES && bytes > be->available_bytes(be);
    if (is_too_large || bytes >> OFFSET_BITS) {
        rf_vk_succeeded(VK_ERROR_OUT_OF_DEVICE_MEMORY, "allocating", err);
        return NULL;
    }
    if (item_bytes > max_bytes) {
        rf_error_set(err, RF_ERR_MEMORY,
                     "a buffer of %s is needed and the GPU's driver allows only %s in one piece; lower --context, or "
                     "use --device cpu",
                     rf_size_describe(item_bytes).text, rf_size_describe(max_bytes).text);
        return NULL;
    }
    size_t chunk_items = RF_MIN(n_items, RF_MAX(max_bytes / item_bytes, 1));
    size_t n_chunks = RF_CEIL_DIV(n_items, chunk_items), chunk_bytes = chunk_items * item_bytes;
    void *memory = new_allocation(vk, bytes, n_chunks, chunk_bytes, err);
    if (!memory || n_chunks == 1 || add_chunk_table(vk, memory, n_chunks, chunk_bytes, err))
        return memory;
    release(be, memory);
    return NULL;
}

static void *alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    return alloc_array(be, 1, bytes, err);
}

static size_t available_bytes(rf_backend *be)
{
    const rf_vk *vk = rf_vk_of(be);
    return rf_vk_free_bytes(&vk->api, &vk->physical, vk->memory->held_bytes);
}

/* Scratch */

static void free_scratch(rf_vk *vk, rf_vk_scratch_id id)
{
    release(&vk->be, vk->memory->scratch[id].pointer);
    vk->memory->scratch[id].pointer = NULL;
    vk->memory->scratch[id].bytes = 0;
}

void *rf_vk_scratch(rf_vk *vk, rf_vk_scratch_id id, size_t bytes)
{
    struct rf_vk_memory *m = vk->memory;
    if (rf_vk_ok(vk) && (bytes > m->scratch[id].bytes || !m->scratch[id].pointer)) {
        free_scratch(vk, id);
        bytes = rf_vk_allocated_bytes(vk, RF_MAX(bytes, SMALL_BYTES + 1)); /* in a block of its own, so it can grow */
        m->scratch[id].pointer = rf_vk_ok(vk) ? alloc(&vk->be, bytes, &vk->error) : NULL;
        m->scratch[id].bytes = bytes;
    }
    return rf_vk_ok(vk) ? m->scratch[id].pointer : NULL;
}

static size_t workspace_bytes(rf_backend *be, const rf_max_shapes *max_shapes)
{
    size_t bytes[RF_VK_N_SCRATCH] = {0}, total_bytes = SHARED_BLOCK_BYTES;
    rf_vk_linear_scratch(rf_vk_of(be), max_shapes, bytes);
    rf_vk_experts_scratch(rf_vk_of(be), max_shapes, bytes);
    rf_vk_attention_scratch(max_shapes, bytes);
    rf_vk_delta_scratch(max_shapes, bytes);
    for (int id = 0; id < RF_VK_N_SCRATCH; id++)
        total_bytes += rf_vk_allocated_bytes(rf_vk_of(be), RF_MAX(bytes[id], SMALL_BYTES + 1));
    return total_bytes;
}

static void trim(rf_backend *be)
{
    for (int id = RF_VK_STEP_TABLES + 1; id < RF_VK_N_SCRATCH; id++)
        free_scratch(rf_vk_of(be), id);
    rf_vk_save_pipelines(rf_vk_of(be));
}

bool rf_vk_open_memory(rf_vk *vk)
{
    vk->memory = rf_alloc(1, sizeof *vk->memory, &vk->error);
    if (vk->memory)
        vk->memory->main_heap = rf_vk_memory_types(&vk->api, &vk->physical, &vk->memory->properties);
    return vk->memory != NULL;
}

void rf_vk_close_memory(rf_vk *vk)
{
    if (!vk->memory)
        return;
    for (size_t number = 0; number < vk->memory->allocations.n; number++)
        free_allocation(vk, number);
    replace_open_block(vk, NULL);
    free(vk->memory->allocations.items);
    free(vk->memory);
}

void rf_vk_add_memory(rf_backend *be)
{
    be->alloc = alloc;
    be->alloc_array = alloc_array;
    be->free = release;
    be->available_bytes = available_bytes;
    be->workspace_bytes = workspace_bytes;
    be->trim = trim;
}
