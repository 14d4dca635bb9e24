/* attention.cuh: code shared by the attention kernels. All are FlashAttention-2 (arXiv 2307.08691), one page at a time.
 *
 * A query is one head of one row. Queries that read the same KV head are numbered [row of the span][head of the GQA
 * group] and divided into slices (span_slice.cuh), so that one load of a page serves the whole group. The grid is (KV
 * head, slice, split). Split p takes those of the pages p, p + n_splits and so on that its slice can see, and
 * attention.cu merges the splits. No kernel reads a page that precedes the window of its span's first row. */
#pragma once

#include <limits.h>

#include "backend/cuda/kv_page.cuh"
#include "backend/cuda/span_slice.cuh"

constexpr int RF_PREFILL_QUERIES = 128; /* in a slice, which has a block for each part of a KV tile */

/* The initial running maximum of the scores. It is finite, so that inf - inf cannot occur. */
constexpr float RF_NO_SCORE = -1e30f;

struct rf_attention_job {
    rf_gpu_step step;
    rf_kv_pages kv;
    const float *q; /* [T H, q_stride]: each head starts with its query in f16 */
    int q_stride, n_heads, group;
    bool causal;
    int window;    /* INT_MAX for none */
    int max_pages; /* the most pages of any span */
    float scale;   /* the score scale times log2(e), for exp2 */

    int n_splits;
    float *out; /* [T H, n_splits, head_dim] */
    float *lse; /* [T H, n_splits]: log2 of each split's softmax denominator; NULL if `out` is final */

    /* Sparse attention, which uses one split. Slice b reads the page ids kept[b][first_kept[b]..] instead of its span's
     * page table. */
    int32_t *kept, *first_kept; /* [slices, max_pages] and [slices]; NULL when dense */

    const float *sinks; /* [H], or NULL */
    const float *gates; /* [T H, gate_stride], or NULL */
    int gate_stride;
};

static inline rf_attention_job rf_attention_job_of(const rf_gpu *gpu, rf_tensor q, const rf_attention *a)
{
    rf_attention_job job = {rf_gpu_step_for_group(gpu->step, a->kv.page_group), rf_kv_pages_of(a->kv), q.data,
                            q.n_cols / a->n_heads, a->n_heads};
    job.group = a->n_heads / job.kv.n_heads;
    job.causal = a->causal;
    job.window = a->window ? a->window : INT_MAX;
    job.sinks = a->sinks;
    job.gates = a->gated ? q.data + job.kv.head_dim : a->gates;
    job.gate_stride = a->gated ? job.q_stride : job.kv.head_dim;
    job.scale = (float)(a->scale ? M_LOG2E * a->scale : M_LOG2E / sqrt((double)job.kv.head_dim));
    job.n_splits = 1;
    for (const rf_batch_span *span = job.step.host_spans; span < job.step.host_spans + job.step.n_spans; span++)
        job.max_pages = RF_MAX(job.max_pages, RF_CEIL_DIV(span->position + span->n_rows, RF_PAGE_TOKENS));
    return job;
}

void rf_attend_decode(rf_gpu *gpu, const rf_attention_job &job);
void rf_attend_prefill(rf_gpu *gpu, const rf_attention_job &job, bool short_sums); /* attention_products.cuh */
void rf_attend_hopper(rf_gpu *gpu, const rf_attention_job &job);                   /* needs rf_gpu_has_wgmma */

/* The scratch that rf_choose_pages needs for this job; 0 if no span is long enough to benefit. */
size_t rf_sparse_bytes(const rf_attention_job &job);
size_t rf_sparse_workspace(const rf_max_shapes *max_shapes);

/* Makes the job sparse: keeps the pages whose weight is at least `threshold` times the largest. */
void rf_choose_pages(rf_gpu *gpu, rf_attention_job &job, char *scratch, float threshold);

static inline dim3 rf_attention_grid(const rf_attention_job &job, int slice_size, int blocks_per_slice = 1)
{
    return dim3(job.kv.n_heads * rf_count_slices(job.step, job.group, slice_size) * blocks_per_slice, job.n_splits);
}

/* A query attends to the tokens [first_visible, end_visible). */
struct rf_query {
    int index; /* among the step's T H */
    int first_visible, end_visible;
    bool present;
};

RF_DEVICE rf_query rf_query_of(const rf_attention_job &job, const rf_gpu_span &span, int row, int head, bool present)
{
    return {(span.first_row + row) * job.n_heads + head, max(span.position + row + 1 - job.window, 0),
            span.position + (job.causal ? row + 1 : span.n_rows), present};
}

/* One thread block's work in that grid. Later slices see the most pages, so they are scheduled first. */
struct rf_attention_work : rf_slice {
    int kv_head, first_page;
};

/* The slice's i-th query. Past the end, returns the last query with `present` unset, so idle lanes need no branch. */
RF_DEVICE rf_query rf_query_at(const rf_attention_job &job, const rf_attention_work &work, int i)
{
    int number = work.first + min(i, work.n - 1);
    return rf_query_of(job, work.span, number / job.group, work.kv_head * job.group + number % job.group, i < work.n);
}

RF_DEVICE rf_attention_work rf_find_work(const rf_attention_job &job, int slice_size, int blocks_per_slice = 1)
{
    int block = (gridDim.x - 1 - blockIdx.x) / blocks_per_slice;
    rf_attention_work work = {rf_find_slice(job.step, block / job.kv.n_heads, job.group, slice_size),
                              block % job.kv.n_heads, (int)blockIdx.y};
    if (job.window != INT_MAX) {
        int n_skipped = max(rf_query_at(job, work, 0).first_visible / RF_PAGE_TOKENS - work.first_page, 0);
        work.first_page += RF_ROUND_UP(n_skipped, job.n_splits);
    }
    return work;
}

/* Points the block at its list of kept pages. Call it after rf_await_inputs. The kept pages are at the end of the list
 * and include every page that needs a mask, so a kernel can treat them as the last pages of the span. */
RF_DEVICE void rf_use_sparse_pages(rf_attention_work &work, const rf_attention_job &job, int blocks_per_slice)
{
    size_t slice = blockIdx.x / blocks_per_slice;
    if (job.kept && work.n > 0) {
        work.span.pages = job.kept + slice * job.max_pages;
        work.first_page = job.first_kept[slice];
    }
}

/* The page after the last one that the slice sees. */
RF_DEVICE int rf_end_page(const rf_attention_job &job, const rf_attention_work &work)
{
    return work.n > 0 ? RF_CEIL_DIV(rf_query_at(job, work, work.n - 1).end_visible, RF_PAGE_TOKENS) : 0;
}

RF_DEVICE const char *rf_keys_of(const rf_attention_job &job, const rf_attention_work &work, int page)
{
    return rf_kv_tile(job.kv, work.span.pages[page], work.kv_head);
}

/* Values col + skip and col + skip + 1 of a query. `col` and `skip` are even. A constant `skip` costs no register. */
RF_DEVICE uint32_t rf_query_pair(const rf_attention_job &job, int index, int col, int skip)
{
    const uint32_t *pairs = (const uint32_t *)job.q + (size_t)index * job.q_stride + col / 2;
    return skip < job.kv.head_dim - col ? pairs[skip / 2] : 0;
}

RF_DEVICE float rf_exp2(float x)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* A query's sink as a term of its softmax denominator, whose other terms are divided by 2^max_score. */
RF_DEVICE float rf_sink_weight(const rf_attention_job &job, int index, float max_score)
{
    return job.sinks ? rf_exp2(fmaf(job.sinks[index % job.n_heads], (float)M_LOG2E, -max_score)) : 0;
}

/* A warp's sixteen queries and their online softmax. They are the rows of MMA fragments: a lane has rows g and g +
 * 8. */
struct rf_query_rows {
    rf_query query[2];
    float row_max[2] = {RF_NO_SCORE, RF_NO_SCORE}; /* of the scaled scores */
    float sum[2] = {};                             /* over this lane's columns */

    /* Loads the 16 columns that start at first_col + 16 k, as an A fragment. */
    __device__ __forceinline__ void load(uint32_t (&a)[4], const rf_attention_job &job, int k, int first_col = 0) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = rf_query_pair(job, query[i % 2].index, first_col + threadIdx.x % 4 * 2, 16 * k + i / 2 * 8);
    }

    /* Calls hide(n, i) for each of a page's scores [8][4] whose token the query does not see. */
    template <typename Hide> __device__ __forceinline__ void mask(int page, Hide hide) const
    {
        if ((page + 1) * RF_PAGE_TOKENS <= query[0].end_visible && page * RF_PAGE_TOKENS >= query[1].first_visible)
            return;
        int first = page * RF_PAGE_TOKENS + threadIdx.x % 4 * 2;
#pragma unroll
        for (int n = 0; n < 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (8 * n + i % 2 < query[i / 2].first_visible - first ||
                    8 * n + i % 2 >= query[i / 2].end_visible - first)
                    hide(n, i);
    }

    /* Replaces a page's scores by softmax weights. Returns the correction factors for the earlier accumulators. */
    __device__ __forceinline__ float2 online_softmax(float (&scores)[8][4], int page, float scale)
    {
        mask(page, [&](int n, int i) { scores[n][i] = -INFINITY; });
        float correction[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float new_max = -INFINITY;
#pragma unroll
            for (int n = 0; n < 8; n++)
                new_max = fmaxf(new_max, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
            new_max = fmaxf(new_max, __shfl_xor_sync(RF_ALL_LANES, new_max, 1));
            new_max = fmaxf(new_max, __shfl_xor_sync(RF_ALL_LANES, new_max, 2));
            new_max = fmaxf(new_max * scale, row_max[r]);
            correction[r] = rf_exp2(row_max[r] - new_max);
            row_max[r] = new_max;
            sum[r] *= correction[r];
#pragma unroll
            for (int n = 0; n < 8; n++) {
                scores[n][2 * r] = rf_exp2(fmaf(scores[n][2 * r], scale, -new_max));
                scores[n][2 * r + 1] = rf_exp2(fmaf(scores[n][2 * r + 1], scale, -new_max));
                sum[r] += scores[n][2 * r] + scores[n][2 * r + 1];
            }
        }
        return {correction[0], correction[1]};
    }

    __device__ __forceinline__ float total(int r) const
    {
        float pair = sum[r] + __shfl_xor_sync(RF_ALL_LANES, sum[r], 1);
        return pair + __shfl_xor_sync(RF_ALL_LANES, pair, 2);
    }

    /* Normalises, gates and stores the weighted sums in `values`, which start at `first_col`. Gates are loaded in
     * batches, ahead of the stores that would stall them. */
    template <int N>
    __device__ __forceinline__ void store(float (&values)[N][4], const rf_attention_job &job, int first_col = 0) const
    {
        constexpr int BATCH = RF_MIN(N, 16);
        int col = first_col + threadIdx.x % 4 * 2, head_dim = job.kv.head_dim;
        bool gated = job.gates && !job.lse;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float denominator = total(r) + (job.lse ? 0 : rf_sink_weight(job, query[r].index, row_max[r]));
            float inverse = __fdividef(1, denominator);
            size_t slot = (size_t)query[r].index * job.n_splits + blockIdx.y;
            const float *gate = job.gates + (size_t)query[r].index * job.gate_stride + col;
            float *out = job.out + slot * head_dim + col;
            int n_cols = query[r].present ? head_dim - col : 0;
#pragma unroll
            for (int first = 0; first < N; first += BATCH) {
                float2 gates[BATCH];
#pragma unroll
                for (int n = first; n < first + BATCH; n++) /* sigmoid(inf) is 1 */
                    gates[n - first] = gated && 8 * n < n_cols ? *(float2 *)(gate + 8 * n) : float2{INFINITY, INFINITY};
#pragma unroll
                for (int n = first; n < first + BATCH; n++) {
                    float2 y = {values[n][2 * r] * inverse * rf_sigmoid(gates[n - first].x),
                                values[n][2 * r + 1] * inverse * rf_sigmoid(gates[n - first].y)};
                    rf_store_if(8 * n < n_cols, out + 8 * n, y);
                }
            }
            if (job.lse && query[r].present && col == 0)
                job.lse[slot] = row_max[r] + __log2f(denominator);
        }
    }
};

RF_DEVICE rf_query_rows rf_query_rows_at(const rf_attention_job &job, const rf_attention_work &work, int warp)
{
    int first = 16 * warp + threadIdx.x % 32 / 4;
    return {{rf_query_at(job, work, first), rf_query_at(job, work, first + 8)}};
}

/* Multiplies the rows of C fragments by the result of `online_softmax`. Late in a sequence that is usually 1. */
template <int N> RF_DEVICE void rf_rescale_rows(float (&values)[N][4], float2 correction)
{
    if (__all_sync(RF_ALL_LANES, correction.x == 1 && correction.y == 1))
        return;
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            values[n][i] *= i < 2 ? correction.x : correction.y;
}

/* Converts a page's softmax weights to the A fragments of P V. */
RF_DEVICE void rf_cast_weights(uint32_t (&weights)[4][4], const float (&scores)[8][4])
{
#pragma unroll
    for (int k = 0; k < 4; k++)
        rf_c_to_a(weights[k], scores[2 * k], scores[2 * k + 1]);
}
