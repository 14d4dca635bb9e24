/* attention.c: the Vulkan back end's attention. `attend` divides the pages among splits, and merges their results. */
#include <math.h>

#include "backend/vulkan/device.h"

RF_VK_SHADER(rope);
RF_VK_SHADER(attend);
RF_VK_SHADER(attend_coopmat);
RF_VK_SHADER(attend_merge);
RF_VK_SHADER(probe);

enum {
    HEAD_THREADS = 128,
    ATTEND_THREADS = 256,
    COOPMAT_QUERIES = 32,
    MAX_SPLITS = 64,
    WANTED_GROUPS = 256, /* about as many workgroups as fill a large GPU */
};

static const float LOG2_E = 1.44269504f;

static uint32_t plane_bytes(rf_kv_type type, int head_dim)
{
    return RF_VK_KV_PLANE_BYTES(type, head_dim);
}

static uint32_t pair_bytes(rf_kv_shape shape)
{
    return plane_bytes(shape.k_type, shape.head_dim) + plane_bytes(shape.v_type, shape.head_dim);
}

static size_t kv_page_bytes(rf_backend *be, rf_kv_shape shape)
{
    (void)be;
    return (size_t)shape.n_heads * pair_bytes(shape);
}

static rf_vk_address spans_of(const rf_vk *vk, const rf_kv *kv)
{
    return vk->step.spans + (size_t)kv->page_group * vk->step.n_spans * sizeof(struct rf_vk_span);
}

static void run_rope(rf_vk *vk, struct rf_vk_rope_params params, rf_tensor x, rf_norm norm, rf_kv_type type,
                     int head_dim)
{
    if (!x.n_cols || !params.n_heads)
        return;
    params.x = rf_vk_address_of(vk, x.data);
    params.head_stride = x.n_cols / params.n_heads;
    params.norm_weight = rf_vk_address_of(vk, norm.weight);
    params.eps = norm.eps;
    uint32_t n_threads = vk->step.n_rows <= RF_EXACT_ROWS ? RF_MIN(RF_ROUND_UP(head_dim, 64), 256) : 64;
    rf_vk_kernel kernel = {&rf_vk_rope_shader, {n_threads, head_dim, type}};
    rf_vk_dispatch(vk, kernel, (rf_vk_grid){params.n_heads, 1, .z = vk->step.n_rows}, &params, sizeof params);
}

/* k and v are only read, so they may be the same tensor. */
static void rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *a)
{
    rf_vk *vk = rf_vk_of(be);
    rf_kv_shape shape = a->kv.shape;
    struct rf_vk_rope_params keys = {
        .spans = spans_of(vk, &a->kv),
        .rows = vk->step.rows,
        .frequencies = rf_vk_address_of(vk, a->rope.frequencies),
        .pair_bytes = pair_bytes(shape),
        .n_heads = shape.n_heads,
        .is_stored = true,
        .n_rope_dims = a->rope.n_dims,
        .is_adjacent = a->rope.adjacent,
        .position_offset = a->rope.offset,
        .row_pairs = {(uint32_t)a->rope.row_pairs, a->rope.row_pairs >> 32},
        .col_pairs = {(uint32_t)a->rope.col_pairs, a->rope.col_pairs >> 32},
        .rope_scale = rf_scale_or_one(a->rope.scale),
    };
    keys.pages = rf_vk_array_at(vk, a->kv.base, a->kv.page_stride, &keys.page_offset);
    struct rf_vk_rope_params values = keys, queries = keys;
    values.page_offset += plane_bytes(shape.k_type, shape.head_dim);
    values.n_rope_dims = 0;
    queries.n_heads = a->n_heads;
    queries.is_stored = false;
    queries.scale_interval = a->position_scale.interval;
    queries.scale_beta = a->position_scale.beta;

    rf_vk_barrier(vk);
    run_rope(vk, queries, q, a->q_norm, shape.k_type, shape.head_dim);
    run_rope(vk, keys, k, a->k_norm, shape.k_type, shape.head_dim);
    run_rope(vk, values, v, a->v_norm, shape.v_type, shape.head_dim);
}

static struct rf_vk_attend_params attend_params(const rf_vk *vk, rf_tensor q, const rf_attention *a)
{
    struct rf_vk_attend_params params = {
        .spans = spans_of(vk, &a->kv),
        .q = rf_vk_address_of(vk, q.data),
        .n_kv_heads = a->kv.shape.n_heads,
        .group_size = a->n_heads / a->kv.shape.n_heads,
        .head_stride = q.n_cols / a->n_heads,
        .window = a->window,
        .is_causal = a->causal,
        .scale = LOG2_E * (a->scale ? a->scale : 1 / sqrtf((float)a->kv.shape.head_dim)),
    };
    params.pages = rf_vk_array_at(vk, a->kv.base, a->kv.page_stride, &params.page_offset);
    return params;
}

static rf_vk_kernel attention_kernel(const rf_vk_shader *shader, rf_kv_shape shape, uint32_t n_queries)
{
    return (rf_vk_kernel){shader, {ATTEND_THREADS, shape.head_dim, shape.k_type, shape.v_type, n_queries}};
}

static rf_vk_kernel choose_kernel(const rf_vk *vk, rf_kv_shape shape, uint32_t group_size)
{
    bool is_exact = vk->step.n_rows <= RF_EXACT_ROWS;
    if (is_exact || !vk->physical.has_coopmat) {
        rf_vk_kernel kernel = attention_kernel(&rf_vk_attend_shader, shape, is_exact && group_size <= 4 ? 4 : 8);
        kernel.constants[5] = vk->attend_batch;
        return kernel;
    }
    /* These tiles take under 32 KB of shared memory, or 40 KB with heads of 256. */
    bool has_room =
        shape.head_dim <= (vk->physical.properties.limits.maxComputeSharedMemorySize >= 41 << 10 ? 256 : 128);
    rf_vk_kernel kernel =
        attention_kernel(&rf_vk_attend_coopmat_shader, shape, has_room ? COOPMAT_QUERIES : COOPMAT_QUERIES / 2);
    kernel.constants[0] = RF_VK_COOPMAT_SUBGROUPS * RF_VK_COOPMAT_LANES;
    return kernel;
}

/* In a short step this depends only on the layer, which keeps results batch-invariant. */
static uint32_t most_splits(uint32_t n_rows, uint32_t n_kv_heads, uint32_t n_tiles)
{
    uint32_t n_groups = n_kv_heads * (n_rows <= RF_EXACT_ROWS ? 1 : n_tiles);
    return RF_MIN(RF_CEIL_DIV(WANTED_GROUPS, n_groups), MAX_SPLITS);
}

static size_t partial_bytes(size_t n_slots, int head_dim)
{
    return n_slots * sizeof(float) * RF_VK_PADDED_HEAD(head_dim);
}

static void merge(rf_vk *vk, rf_tensor out, const struct rf_vk_attend_params *from, const rf_attention *a)
{
    rf_kv_shape shape = a->kv.shape;
    struct rf_vk_merge_params params = {
        .rows = vk->step.rows,
        .partials = from->partials,
        .stats = from->stats,
        .y = rf_vk_address_of(vk, out.data),
        .sinks = rf_vk_address_of(vk, a->sinks),
        .gates = a->gated ? from->q + shape.head_dim * sizeof(float) : rf_vk_address_of(vk, a->gates),
        .n_heads = a->n_heads,
        .group_size = from->group_size,
        .n_splits = from->n_splits,
        .n_slots = from->n_slots,
        .slot_padding = from->slot_padding,
        .gate_stride = a->gated ? from->head_stride : (uint32_t)shape.head_dim,
    };
    bool is_short = vk->step.n_rows <= RF_EXACT_ROWS;
    uint32_t n_threads = is_short && shape.head_dim > HEAD_THREADS ? 2 * HEAD_THREADS : HEAD_THREADS;
    uint32_t batch = is_short ? 2 * vk->attend_batch : 2;
    rf_vk_kernel kernel = {&rf_vk_attend_merge_shader, {n_threads, shape.head_dim, shape.v_type, batch}};
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, kernel, (rf_vk_grid){a->n_heads, 1, .z = vk->step.n_rows}, &params, sizeof params);
}

static void attend(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *a)
{
    rf_vk *vk = rf_vk_of(be);
    const rf_vk_step *step = &vk->step;
    if (!step->n_rows)
        return;
    struct rf_vk_attend_params params = attend_params(vk, q, a);
    rf_vk_kernel kernel = choose_kernel(vk, a->kv.shape, params.group_size);
    uint32_t n_queries = kernel.constants[4], n_tiles = RF_CEIL_DIV(step->n_rows * params.group_size, n_queries);
    params.n_splits = RF_MIN(most_splits(step->n_rows, params.n_kv_heads, n_tiles), step->n_pages);
    params.slot_padding = kernel.shader->uses_coopmat ? n_queries : 0; /* that kernel writes whole tiles */
    params.n_slots = step->n_rows * params.group_size + step->n_spans * params.slot_padding;
    size_t n_slots = (size_t)params.n_kv_heads * params.n_splits * params.n_slots;
    size_t bytes = partial_bytes(n_slots, a->kv.shape.head_dim);
    params.partials = rf_vk_scratch_address(vk, RF_VK_WIDE, bytes + n_slots * 2 * sizeof(float));
    params.stats = params.partials + bytes;

    double n_seen = RF_MIN(step->n_pages * RF_PAGE_TOKENS, a->window ? (uint32_t)a->window : UINT32_MAX);
    double kv_bytes = n_seen / RF_PAGE_TOKENS * step->n_spans * (double)kv_page_bytes(be, a->kv.shape);
    rf_vk_grid grid = {params.n_kv_heads * params.n_splits, step->n_spans,
                       RF_CEIL_DIV(step->longest_span * params.group_size, n_queries),
                       4 * n_seen * step->n_rows * out.n_cols + RF_VK_FLOP_PER_BYTE * kv_bytes};
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, kernel, grid, &params, sizeof params);
    merge(vk, out, &params, a);
}

/* Each pass has a dispatch for each head and span, and they all run together. */
static void attention_probe(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *a, const int *heads)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_address stats = rf_vk_scratch_address(vk, RF_VK_SMALL, sizeof(float) * out.n_rows * vk->step.n_rows);
    for (int averages = 0; averages < 2; averages++) {
        rf_vk_kernel kernel = attention_kernel(&rf_vk_probe_shader, a->kv.shape, 1);
        kernel.constants[5] = averages;
        rf_vk_barrier(vk);
        for (int h = 0; h < out.n_rows; h++) {
            struct rf_vk_attend_params params = attend_params(vk, q, a);
            params.head = heads[h];
            params.y = rf_vk_address_of(vk, out.data + (size_t)h * out.n_cols);
            for (uint32_t i = 0; i < vk->step.n_spans; i++) {
                const rf_batch_span *span = &vk->step.host_spans[i];
                int n_tokens = span->position + span->n_rows;
                params.stats = stats + sizeof(float) * (h * vk->step.n_rows + span->first_row);
                rf_vk_grid grid = {1, 1, averages ? RF_CEIL_DIV(n_tokens, ATTEND_THREADS) : span->n_probe_rows,
                                   8.0 * n_tokens * span->n_probe_rows * a->kv.shape.head_dim};
                rf_vk_dispatch(vk, kernel, grid, &params, sizeof params);
                params.spans += sizeof(struct rf_vk_span);
                params.y += n_tokens * sizeof(float);
            }
        }
    }
}

/* A short step has the most splits. A long one has up to 2 WANTED_GROUPS tiles if it is split, and each of its spans,
 * taken to be at most RF_EXACT_ROWS, may add one. */
void rf_vk_attention_scratch(const rf_max_shapes *max, size_t *bytes)
{
    size_t n_short = (size_t)RF_EXACT_ROWS * (max->n_heads + WANTED_GROUPS * max->gqa_group);
    size_t n_long =
        (size_t)max->n_rows * max->n_heads + (2 * WANTED_GROUPS + RF_EXACT_ROWS * max->n_kv_heads) * COOPMAT_QUERIES;
    size_t n_slots = RF_MAX(n_short, n_long);
    bytes[RF_VK_WIDE] = RF_MAX(bytes[RF_VK_WIDE], partial_bytes(n_slots, max->head_dim) + n_slots * 2 * sizeof(float));
}

void rf_vk_add_attention(rf_backend *be)
{
    be->kv_page_bytes = kv_page_bytes;
    be->rope_and_store = rope_and_store;
    be->attend = attend;
    be->attention_probe = attention_probe;
}
