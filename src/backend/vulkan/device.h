/* device.h: the state that the files of the Vulkan back end share: the device, its memory, its queues, its
 * pipelines and its error. Once there is an error, nothing more is recorded until `finish` has reported it. */
#pragma once

#include "backend/backend.h"
#include "backend/vulkan/params.h"
#include "backend/vulkan/physical.h"
#include "base/macros.h"
#include "base/memory.h"

/* Scratch buffers, which last for one operation unless the comment says otherwise. */
typedef enum {
    RF_VK_STEP_TABLES, /* for the step */
    RF_VK_INPUTS,      /* RF_MAX_PROJECTIONS of them: a matmul's input in each format that is needed */
    RF_VK_ROTATED = RF_VK_INPUTS + RF_MAX_PROJECTIONS,
    RF_VK_WIDE, /* an FFN's gate and up; attention's partial results; the delta net's operands */
    RF_VK_HIDDEN,
    RF_VK_SHARED_WIDE, /* the same two for a shared expert */
    RF_VK_SHARED_HIDDEN,
    RF_VK_EXPERT_OUTPUTS,
    RF_VK_SMALL, /* routes, token ids, candidates */
    RF_VK_N_SCRATCH,
} rf_vk_scratch_id;

/* The step between `begin` and `finish`. */
typedef struct {
    const rf_batch_span *host_spans;
    uint32_t n_spans, n_rows, longest_span, n_pages; /* n_pages is the most that any span has */
    rf_vk_address spans;                             /* [page groups, n_spans] */
    rf_vk_address rows;
} rf_vk_step;

/* A matmul's workgroup: see matmul.comp. The subgroups matter only with cooperative matrices. */
typedef struct {
    uint32_t rows, outputs, step_groups, subgroups_m, subgroups_n;
} rf_vk_tile;

typedef struct {
    rf_backend be;
    rf_vk_api api;
    rf_vk_physical physical; /* its optional features are those in use */
    VkDevice device;
    rf_error error; /* the first failure since `finish` */
    rf_vk_step step;
    bool was_checked; /* against the CPU, when it was opened */

    uint32_t gemv_rows, gemv_slices;     /* the most of each in a workgroup */
    uint32_t attend_batch;               /* see attend.comp */
    rf_vk_tile tiles[3];                 /* for more and more rows */
    double submit_flop, max_submit_flop; /* the work in one submission: see queue.c */

    struct rf_vk_memory *memory;
    struct rf_vk_queue *queue;
    struct rf_vk_prefetch *prefetch; /* NULL if the device cannot import host memory */
    struct rf_vk_pipelines *pipelines;
    struct rf_pool *pool; /* for copies and repacking on the host */
    void *codebooks;
} rf_vk;

static inline rf_vk *rf_vk_of(rf_backend *be)
{
    return (rf_vk *)be;
}

static inline bool rf_vk_ok(const rf_vk *vk)
{
    return vk->error.code == RF_OK;
}

/* Sets the sizes of workgroups, steps and submissions to suit a kind of device. */
void rf_vk_choose_sizes(rf_vk *vk, rf_vk_kind kind);

/* Like rf_vk_succeeded, but records the first failure in `vk`. */
bool rf_vk_check(rf_vk *vk, VkResult result, const char *doing);

/* Memory (memory.c). A pointer that the back end hands out is an allocation's number and an offset, since one
 * allocation may be several buffers. */

enum { RF_VK_MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT };

typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
    rf_vk_address address;
    void *mapped; /* for a host buffer */
    size_t bytes;
} rf_vk_buffer;

/* The part of a buffer from a pointer to the end of its chunk. */
typedef struct {
    VkBuffer buffer;
    size_t offset, bytes;
    rf_vk_address address;
} rf_vk_range;

bool rf_vk_open_memory(rf_vk *vk);
void rf_vk_close_memory(rf_vk *vk);
void rf_vk_add_memory(rf_backend *be); /* installs the table's entries, as do the other rf_vk_add functions */

/* Makes a buffer without memory, which both queues may use. */
VkResult rf_vk_create_buffer(rf_vk *vk, const VkBufferCreateInfo *info, rf_vk_buffer *buffer);

bool rf_vk_buffer_new(rf_vk *vk, rf_vk_buffer *buffer, size_t bytes, bool on_host, rf_error *err);
void rf_vk_buffer_free(rf_vk *vk, rf_vk_buffer *buffer); /* accepts {0} */

size_t rf_vk_allocated_bytes(const rf_vk *vk, size_t bytes); /* what an allocation of `bytes` takes */
rf_vk_range rf_vk_range_at(const rf_vk *vk, const void *pointer);
rf_vk_address rf_vk_address_of(const rf_vk *vk, const void *pointer); /* 0 for NULL */

/* The items of `item_bytes` from `pointer` on, which is in the first item if it came from `alloc_array`. `*offset` is
 * what to add to an item's address. */
rf_vk_array rf_vk_array_at(const rf_vk *vk, const void *pointer, size_t item_bytes, uint32_t *offset);

/* Grows a scratch buffer to at least `bytes`, discarding its contents. Returns NULL once there is an error. */
void *rf_vk_scratch(rf_vk *vk, rf_vk_scratch_id id, size_t bytes);

static inline rf_vk_address rf_vk_scratch_address(rf_vk *vk, rf_vk_scratch_id id, size_t bytes)
{
    return rf_vk_address_of(vk, rf_vk_scratch(vk, id, bytes));
}

/* Bump allocation: adds `bytes` to `*total_bytes`, and returns the offset of the new part. */
static inline size_t rf_vk_bump(size_t *total_bytes, size_t bytes)
{
    size_t offset = *total_bytes;
    *total_bytes += RF_ROUND_UP(bytes, 256);
    return offset;
}

/* The queue (queue.c) */

enum { RF_VK_STAGING_BYTES = 8 << 20 };
enum { RF_VK_FLOP_PER_BYTE = 30 }; /* the work that moving a byte counts as */

bool rf_vk_open_queue(rf_vk *vk);
void rf_vk_close_queue(rf_vk *vk);
void rf_vk_add_copies(rf_backend *be);

/* Dispatches may run at the same time, unless there is a barrier between them. Copies are always in order. */
void rf_vk_barrier(rf_vk *vk);

/* The command buffer for one dispatch of `flop` operations. NULL once there is an error. */
VkCommandBuffer rf_vk_record(rf_vk *vk, double flop);

/* Records an upload of up to RF_VK_STAGING_BYTES, and returns the host memory to fill before the next call to the back
 * end. NULL once there is an error. */
void *rf_vk_stage(rf_vk *vk, void *to, size_t bytes);

/* Both submit what has been recorded. The first returns the queue, and the second waits for all its work. */
VkQueue rf_vk_flush(rf_vk *vk);
void rf_vk_wait(rf_vk *vk);

bool rf_vk_create_commands(rf_vk *vk, uint32_t family, VkCommandPool *pool, VkCommandBuffer *commands, uint32_t n);
bool rf_vk_begin_commands(rf_vk *vk, VkCommandBuffer commands);

/* Prefetching (prefetch.c) */

bool rf_vk_open_prefetch(rf_vk *vk); /* installs its entries in the table, if the device can do it */
void rf_vk_close_prefetch(rf_vk *vk);
void rf_vk_await_prefetch(rf_vk *vk);  /* later commands wait for it */
void rf_vk_finish_prefetch(rf_vk *vk); /* so does the host */

/* Pipelines (pipelines.c) */

/* SPIR-V that the build embeds. It is empty if the build's compiler could not make it. */
typedef struct {
    const char *name;
    const uint32_t *words;
    size_t n_bytes;
    bool uses_coopmat;
} rf_vk_shader;

#define RF_VK_SHADER(name) extern const rf_vk_shader rf_vk_##name##_shader
extern const rf_vk_shader *const rf_vk_shaders[]; /* all of them, and then NULL */

/* A shader and its specialisation constants, of which the first is the workgroup's size. */
typedef struct {
    const rf_vk_shader *shader;
    uint32_t constants[9];
} rf_vk_kernel;

typedef struct {
    uint32_t x, y, z;
    double flop; /* roughly, if it can be large */
} rf_vk_grid;

/* `*were_saved` says whether this device, driver and build had saved pipelines. */
bool rf_vk_open_pipelines(rf_vk *vk, bool *were_saved);
void rf_vk_close_pipelines(rf_vk *vk);
void rf_vk_save_pipelines(rf_vk *vk); /* if there are new ones */
void rf_vk_keep_pipelines(rf_vk *vk); /* allows saving, which says that the device has passed its check */

/* Makes the pipeline on first use. A large grid is divided along z, so that submissions stay short. */
void rf_vk_dispatch(rf_vk *vk, rf_vk_kernel kernel, rf_vk_grid grid, const void *params, size_t params_bytes);

/* Operations */

void rf_vk_add_weights(rf_backend *be);
void rf_vk_add_linear(rf_backend *be);
void rf_vk_add_experts(rf_backend *be);
void rf_vk_add_attention(rf_backend *be);
void rf_vk_add_delta_net(rf_backend *be);
void rf_vk_add_rows(rf_backend *be);

bool rf_vk_load_codebooks(rf_vk *vk);

/* Dispatches norm.comp on `n_rows` rows, after a barrier. */
void rf_vk_norm(rf_vk *vk, const struct rf_vk_norm_params *params, uint32_t n_rows);

/* Each raises bytes[id] to what its operations need of that scratch buffer. */
void rf_vk_linear_scratch(const rf_vk *vk, const rf_max_shapes *max, size_t *bytes);
void rf_vk_experts_scratch(const rf_vk *vk, const rf_max_shapes *max, size_t *bytes);
void rf_vk_attention_scratch(const rf_max_shapes *max, size_t *bytes);
void rf_vk_delta_scratch(const rf_max_shapes *max, size_t *bytes);

/* Runs a small model's operations on `be` and on the CPU. If they differ, `err` names the first that does (check.c). */
bool rf_vk_agrees_with_cpu(rf_backend *be, rf_error *err);
