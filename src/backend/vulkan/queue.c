/* queue.c: recording and submitting commands, and copies.
 *
 * Commands go into a ring of batches, each with its own staging memory. A batch is submitted when it has enough work,
 * so the GPU starts while the rest of a step is being recorded.
 *
 * A watchdog resets a GPU that spends too long on one submission: 2 s on Windows. GPUs differ a thousandfold in speed,
 * so batches start small, and grow only as far as they are seen to end within TARGET_MS. */
#include <assert.h>

#include "backend/vulkan/device.h"
#include "os/clock.h"
#include "os/pool.h"

enum {
    N_BATCHES = 8,
    FIRST_COMMANDS = 24, /* the most in a batch when the GPU is idle; each later batch may have twice as many */
    MOST_COMMANDS = 384,
    SPIN_MS = 20, /* a sleeping thread wakes too late for decoding */
    TARGET_MS = 100,
    RECEIPT_OFFSET = N_BATCHES * RF_VK_STAGING_BYTES,
};

static const double MIN_SUBMIT_FLOP = 1e10;

typedef struct {
    VkCommandBuffer commands;
    VkFence fence;
    bool is_pending;
    double flop, submitted_ms;
} batch;

struct rf_vk_queue {
    VkQueue handle;
    VkCommandPool pool;
    rf_vk_buffer staging; /* [N_BATCHES][RF_VK_STAGING_BYTES], and then a word: see `download` */
    batch batches[N_BATCHES];

    int current, n_commands, max_commands; /* the current batch is being recorded if it has commands */
    size_t staged_bytes;
    double flop;
    VkPipelineStageFlags last_stage;
    bool needs_barrier;
};

bool rf_vk_check(rf_vk *vk, VkResult result, const char *doing)
{
    bool is_first = rf_vk_ok(vk) || (result == VK_ERROR_DEVICE_LOST && !vk->be.is_lost);
    vk->be.is_lost |= result == VK_ERROR_DEVICE_LOST;
    return is_first ? rf_vk_succeeded(result, doing, &vk->error) : result == VK_SUCCESS;
}

bool rf_vk_create_commands(rf_vk *vk, uint32_t family, VkCommandPool *pool, VkCommandBuffer *commands, uint32_t n)
{
    VkCommandPoolCreateInfo pool_info = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                         VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, family};
    if (!rf_vk_check(vk, vk->api.vkCreateCommandPool(vk->device, &pool_info, NULL, pool), "starting"))
        return false;
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, *pool,
                                        VK_COMMAND_BUFFER_LEVEL_PRIMARY, n};
    return rf_vk_check(vk, vk->api.vkAllocateCommandBuffers(vk->device, &info, commands), "starting");
}

bool rf_vk_begin_commands(rf_vk *vk, VkCommandBuffer commands)
{
    VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                     .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    return rf_vk_check(vk, vk->api.vkBeginCommandBuffer(commands, &info), "starting a step");
}

/* The batch ran for at most the time since it was submitted, and for about as long as it was waited for, or longer. */
static void adapt_submit_flop(rf_vk *vk, const batch *b, double wait_start_ms)
{
    double now_ms = rf_now_ms(), waited_ms = now_ms - wait_start_ms;
    double flop = RF_MAX(vk->submit_flop, b->flop * TARGET_MS / RF_MAX(now_ms - b->submitted_ms, 1));
    if (waited_ms > 2 * TARGET_MS)
        flop = RF_MAX(b->flop * TARGET_MS / waited_ms, MIN_SUBMIT_FLOP);
    vk->submit_flop = RF_MIN(flop, vk->max_submit_flop);
}

static void wait_for(rf_vk *vk, batch *b)
{
    if (!b->is_pending)
        return;
    b->is_pending = false;
    double start_ms = rf_now_ms(), end_ms = start_ms + (vk->physical.kind == RF_VK_SOFTWARE ? 0 : SPIN_MS);
    VkResult result = vk->api.vkGetFenceStatus(vk->device, b->fence);
    while (result == VK_NOT_READY && rf_now_ms() < end_ms)
        result = vk->api.vkGetFenceStatus(vk->device, b->fence);
    if (result == VK_NOT_READY)
        result = vk->api.vkWaitForFences(vk->device, 1, &b->fence, true, UINT64_MAX);
    adapt_submit_flop(vk, b, start_ms);
    if (rf_vk_check(vk, result, "running a step"))
        rf_vk_check(vk, vk->api.vkResetFences(vk->device, 1, &b->fence), "running a step");
}

static void submit(rf_vk *vk)
{
    struct rf_vk_queue *q = vk->queue;
    batch *b = &q->batches[q->current];
    if (!q->n_commands)
        return;
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &b->commands};
    b->flop = q->flop;
    b->submitted_ms = rf_now_ms();
    VkResult result = vk->api.vkEndCommandBuffer(b->commands);
    if (result == VK_SUCCESS)
        result = vk->api.vkQueueSubmit(q->handle, 1, &info, b->fence);
    b->is_pending = rf_vk_check(vk, result, "starting a step");
    q->current = (q->current + 1) % N_BATCHES;
    q->max_commands = RF_MIN(2 * q->max_commands, MOST_COMMANDS);
    q->n_commands = 0;
    q->staged_bytes = 0;
    q->flop = 0;
}

VkQueue rf_vk_flush(rf_vk *vk)
{
    submit(vk);
    return vk->queue->handle;
}

void rf_vk_wait(rf_vk *vk)
{
    struct rf_vk_queue *q = vk->queue;
    submit(vk);
    for (int i = 0; i < N_BATCHES; i++)
        wait_for(vk, &q->batches[(q->current + i) % N_BATCHES]);
    q->max_commands = FIRST_COMMANDS;
}

static VkAccessFlags writes_of(VkPipelineStageFlags stage)
{
    return stage == VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_WRITE_BIT : VK_ACCESS_SHADER_WRITE_BIT;
}

static VkAccessFlags accesses_of(VkPipelineStageFlags stage)
{
    if (stage == VK_PIPELINE_STAGE_HOST_BIT)
        return VK_ACCESS_HOST_READ_BIT;
    return writes_of(stage) |
           (stage == VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_READ_BIT : VK_ACCESS_SHADER_READ_BIT);
}

/* Each barrier names only the stages on either side of it. They form a chain, which covers the earlier commands. */
static void record_barrier(const rf_vk *vk, VkCommandBuffer commands, VkPipelineStageFlags to)
{
    VkPipelineStageFlags from = vk->queue->last_stage;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes_of(from), accesses_of(to)};
    vk->api.vkCmdPipelineBarrier(commands, from, to, 0, 1, &barrier, 0, NULL, 0, NULL);
}

/* The command buffer for one more command, which needs so much work and staging memory. */
static VkCommandBuffer next_command(rf_vk *vk, VkPipelineStageFlags stage, double flop, size_t staged_bytes)
{
    struct rf_vk_queue *q = vk->queue;
    if (q->n_commands >= q->max_commands || q->flop + flop > vk->submit_flop ||
        q->staged_bytes + staged_bytes > RF_VK_STAGING_BYTES)
        submit(vk);
    batch *b = &q->batches[q->current];
    wait_for(vk, b);
    if (rf_vk_ok(vk) && !q->n_commands)
        rf_vk_begin_commands(vk, b->commands);
    if (!rf_vk_ok(vk))
        return NULL;
    if (q->needs_barrier || stage != q->last_stage || stage == VK_PIPELINE_STAGE_TRANSFER_BIT)
        record_barrier(vk, b->commands, stage);
    q->needs_barrier = false;
    q->last_stage = stage;
    q->n_commands++;
    q->flop += flop;
    return b->commands;
}

void rf_vk_barrier(rf_vk *vk)
{
    vk->queue->needs_barrier = true;
}

VkCommandBuffer rf_vk_record(rf_vk *vk, double flop)
{
    return next_command(vk, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, flop, 0);
}

/* Copies */

/* Records a copy between the device and staging memory, which it returns. */
static char *copy_staged(rf_vk *vk, const char *device, size_t bytes, bool is_upload)
{
    struct rf_vk_queue *q = vk->queue;
    assert(bytes <= RF_VK_STAGING_BYTES);
    VkCommandBuffer commands = next_command(vk, VK_PIPELINE_STAGE_TRANSFER_BIT, 0, bytes);
    if (!commands)
        return NULL;
    size_t start = (size_t)q->current * RF_VK_STAGING_BYTES + rf_vk_bump(&q->staged_bytes, bytes);
    for (size_t done = 0, n; done < bytes; done += n) {
        rf_vk_range range = rf_vk_range_at(vk, device + done);
        n = RF_MIN(bytes - done, range.bytes);
        if (is_upload)
            vk->api.vkCmdCopyBuffer(commands, q->staging.buffer, range.buffer, 1,
                                    &(VkBufferCopy){start + done, range.offset, n});
        else
            vk->api.vkCmdCopyBuffer(commands, range.buffer, q->staging.buffer, 1,
                                    &(VkBufferCopy){range.offset, start + done, n});
    }
    if (!is_upload) {
        vk->api.vkCmdFillBuffer(commands, q->staging.buffer, RECEIPT_OFFSET, sizeof(uint32_t), true);
        record_barrier(vk, commands, VK_PIPELINE_STAGE_HOST_BIT);
    }
    return (char *)q->staging.mapped + start;
}

void *rf_vk_stage(rf_vk *vk, void *to, size_t bytes)
{
    return copy_staged(vk, to, bytes, true);
}

static void upload(rf_backend *be, void *to, const void *host, size_t bytes)
{
    rf_vk *vk = rf_vk_of(be);
    for (size_t done = 0; done < bytes; done += RF_VK_STAGING_BYTES) {
        size_t n = RF_MIN(bytes - done, RF_VK_STAGING_BYTES);
        char *staged = rf_vk_stage(vk, (char *)to + done, n);
        if (staged)
            rf_pool_copy(vk->pool, staged, (const char *)host + done, n);
    }
}

/* A wait may succeed on a lost device. So the GPU also sets a word, which shows that the bytes are not stale. */
static void download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    rf_vk *vk = rf_vk_of(be);
    uint32_t *receipt = (uint32_t *)((char *)vk->queue->staging.mapped + RECEIPT_OFFSET);
    for (size_t done = 0; done < bytes; done += RF_VK_STAGING_BYTES) {
        size_t n = RF_MIN(bytes - done, RF_VK_STAGING_BYTES);
        *receipt = false;
        const char *staged = copy_staged(vk, (const char *)from + done, n, false);
        rf_vk_wait(vk);
        if (rf_vk_ok(vk) && rf_vk_check(vk, *receipt ? VK_SUCCESS : VK_ERROR_DEVICE_LOST, "running a step"))
            rf_pool_copy(vk->pool, (char *)host + done, staged, n);
    }
}

static void copy(rf_backend *be, void *to, const void *from, size_t bytes)
{
    rf_vk *vk = rf_vk_of(be);
    for (size_t done = 0, n; done < bytes; done += n) {
        rf_vk_range target = rf_vk_range_at(vk, (char *)to + done);
        rf_vk_range source = rf_vk_range_at(vk, (const char *)from + done);
        n = RF_MIN(bytes - done, RF_MIN(target.bytes, source.bytes));
        VkCommandBuffer commands = next_command(vk, VK_PIPELINE_STAGE_TRANSFER_BIT, RF_VK_FLOP_PER_BYTE * (double)n, 0);
        if (commands)
            vk->api.vkCmdCopyBuffer(commands, source.buffer, target.buffer, 1,
                                    &(VkBufferCopy){source.offset, target.offset, n});
    }
}

/* A fill takes whole words, so any other bytes are uploaded. */
static void zero(rf_backend *be, void *to, size_t bytes)
{
    rf_vk *vk = rf_vk_of(be);
    for (size_t done = 0, n; done < bytes; done += n) {
        rf_vk_range range = rf_vk_range_at(vk, (char *)to + done);
        n = RF_MIN(bytes - done, range.bytes) / 4 * 4;
        if (!n || range.offset % 4) {
            n = 1;
            upload(be, (char *)to + done, "", n);
            continue;
        }
        VkCommandBuffer commands = next_command(vk, VK_PIPELINE_STAGE_TRANSFER_BIT, RF_VK_FLOP_PER_BYTE * (double)n, 0);
        if (commands)
            vk->api.vkCmdFillBuffer(commands, range.buffer, range.offset, n, 0);
    }
}

void rf_vk_add_copies(rf_backend *be)
{
    be->upload = upload;
    be->download = download;
    be->copy = copy;
    be->zero = zero;
}

bool rf_vk_open_queue(rf_vk *vk)
{
    struct rf_vk_queue *q = vk->queue = rf_alloc(1, sizeof *q, &vk->error);
    if (!q)
        return false;
    vk->submit_flop = MIN_SUBMIT_FLOP;
    q->max_commands = FIRST_COMMANDS;
    q->last_stage = VK_PIPELINE_STAGE_TRANSFER_BIT;
    vk->api.vkGetDeviceQueue(vk->device, vk->physical.queue_family, 0, &q->handle);
    VkCommandBuffer commands[N_BATCHES];
    if (!rf_vk_create_commands(vk, vk->physical.queue_family, &q->pool, commands, N_BATCHES))
        return false;
    for (int i = 0; i < N_BATCHES && rf_vk_ok(vk); i++) {
        VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
        q->batches[i].commands = commands[i];
        rf_vk_check(vk, vk->api.vkCreateFence(vk->device, &fence, NULL, &q->batches[i].fence), "starting");
    }
    return rf_vk_ok(vk) && rf_vk_buffer_new(vk, &q->staging, RECEIPT_OFFSET + sizeof(uint32_t), true, &vk->error);
}

void rf_vk_close_queue(rf_vk *vk)
{
    struct rf_vk_queue *q = vk->queue;
    if (!q)
        return;
    for (int i = 0; i < N_BATCHES; i++)
        vk->api.vkDestroyFence(vk->device, q->batches[i].fence, NULL);
    vk->api.vkDestroyCommandPool(vk->device, q->pool, NULL);
    rf_vk_buffer_free(vk, &q->staging);
    free(q);
}
