/* attention.cu: chooses an attention kernel, and merges the partial results of split-KV. */
#include "backend/cuda/attention.cuh"

namespace
{

constexpr int MAX_SPLITS = 128;
constexpr int MIN_PREFILL_PAGES = 4; /* per split; with fewer, merging costs more than splitting saves */
constexpr int MERGE_COLS = 128, MERGE_WARPS = 8;

RF_DEVICE void load_quad(float (&x)[4], const float *head, int col, int head_dim)
{
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 pair = col + i < head_dim ? *(const float2 *)(head + col + i) : float2{};
        x[i] = pair.x, x[i + 1] = pair.y;
    }
}

/* out = the mean of a query's splits, weighted by their softmax denominators and its sink, then unrotated and gated.
 *
 * Bound:  latency when decoding, which is why several warps share the splits.
 * Layout: a block for each query and 128 columns, four to a lane. With one split, `out` may be job.out.
 * Sums:   in an order that depends only on which tokens the query sees. */
__global__ void __launch_bounds__(32 * MERGE_WARPS) merge_splits(float *out, const rf_attention_job job)
{
    __shared__ float warp_sums[MERGE_WARPS][4][32];
    size_t query = blockIdx.x;
    int lane = threadIdx.x, warp = threadIdx.y, col = blockIdx.y * MERGE_COLS + 4 * lane, head_dim = job.kv.head_dim;
    int row = blockIdx.x / job.n_heads;
    rf_gpu_span span = job.step.spans[job.step.row_spans[row]];
    rf_query own = rf_query_of(job, span, row - span.first_row, 0, true);
    int first_page = own.first_visible / RF_PAGE_TOKENS, first_split = first_page % job.n_splits;
    int n_splits = min(job.n_splits, RF_CEIL_DIV(own.end_visible, RF_PAGE_TOKENS) - first_page);
    /* Only the splits that have a visible page have a result. */
    auto split_at = [&](int i) { return first_split + i - (first_split + i < job.n_splits ? 0 : job.n_splits); };
    rf_await_inputs();

    float gate[4], x[4] = {}, largest = RF_NO_SCORE, total = 0;
    load_quad(gate, job.gates + query * job.gate_stride, col, job.gates ? head_dim : 0);
    const float *lse = job.lse + query * job.n_splits;
    for (int i = lane; i < n_splits; i += 32)
        largest = fmaxf(largest, lse[split_at(i)]);
    largest = rf_warp_max(largest);
    for (int i = lane; i < n_splits; i += 32)
        total += rf_exp2(lse[split_at(i)] - largest);
    total = rf_warp_sum(total) + rf_sink_weight(job, blockIdx.x, largest);
#pragma unroll 4
    for (int nth = warp; nth < n_splits; nth += blockDim.y) {
        int split = split_at(nth);
        float values[4], weight = __fdividef(rf_exp2(lse[split] - largest), total);
        load_quad(values, job.out + (query * job.n_splits + split) * head_dim, col, head_dim);
        for (int i = 0; i < 4; i++)
            x[i] = fmaf(weight, values[i], x[i]);
    }
    for (int i = 0; i < 4; i++)
        warp_sums[warp][i][lane] = x[i];
    __syncthreads();
    if (warp)
        return;
    for (int other = 1; other < blockDim.y; other++)
        for (int i = 0; i < 4; i++)
            x[i] += warp_sums[other][i][lane];

    if (job.kv.v_type != RF_KV_F16) {
        rf_kv_hadamard(x, job.kv.rotation_size, RF_ALL_LANES);
        rf_kv_flip_signs(x, col);
    }
    for (int i = 0; i < 4; i++)
        if (col + i < head_dim)
            out[query * head_dim + col + i] = job.gates ? x[i] * rf_sigmoid(gate[i]) : x[i];
}

/* The most pages that a window overlaps. */
int window_pages(int window)
{
    return (window - 2) / RF_PAGE_TOKENS + 2;
}

/* Gives a single row two blocks per SM. The count must not depend on the step, or results would not be
 * batch-invariant. */
int decode_splits(const rf_gpu *gpu, int n_kv_heads, int window)
{
    int n_useful = RF_MIN(window_pages(window), MAX_SPLITS);
    return RF_MAX(1, RF_MIN(2 * gpu->n_sms / n_kv_heads, n_useful));
}

int count_prefill_blocks(const rf_attention_job &job)
{
    int n_blocks = 0;
    for (const rf_batch_span *span = job.step.host_spans; span < job.step.host_spans + job.step.n_spans; span++)
        n_blocks += job.kv.n_heads * RF_CEIL_DIV(span->n_rows * job.group, RF_PREFILL_QUERIES);
    return n_blocks * RF_CEIL_DIV(job.kv.padded_dim, rf_kv_parts<RF_MAX_HEAD_DIM>::COLS);
}

/* A short step late in a long sequence has too few slices to fill the GPU. */
int prefill_splits(const rf_gpu *gpu, const rf_attention_job &job)
{
    int n_pages = RF_MIN(job.max_pages, window_pages(job.window));
    int n_useful = RF_MIN(n_pages / MIN_PREFILL_PAGES, MAX_SPLITS);
    return RF_MAX(1, RF_MIN(gpu->n_sms / count_prefill_blocks(job), n_useful));
}

/* The error of an f16 sum grows with the score, which can be huge unless the keys have a norm. A model's heads may be
 * twice as wide as the model. */
bool has_short_sums(const rf_gpu *gpu, rf_tensor out, const rf_attention *attention)
{
    return gpu->shared_bytes <= RF_CONSUMER_SHARED_BYTES && attention->k_norm.weight &&
           rf_gpu_approximates(gpu, {nullptr, out.n_rows, out.n_cols / 2});
}

} // namespace

size_t rf_cuda_attention_workspace(const rf_gpu *gpu, const rf_max_shapes *max_shapes)
{
    if (!max_shapes->n_heads)
        return 0;
    int fewest_kv_heads = max_shapes->n_heads / RF_MAX(max_shapes->gqa_group, 1);
    size_t decode = (size_t)RF_EXACT_ROWS * max_shapes->n_heads * decode_splits(gpu, fewest_kv_heads, INT_MAX);
    size_t n_slots = RF_MAX(decode, (size_t)gpu->n_sms * RF_PREFILL_QUERIES), bytes = 0;
    rf_gpu_bump(&bytes, RF_MAX(n_slots, (size_t)max_shapes->n_rows * max_shapes->n_heads) * sizeof(float));
    rf_gpu_bump(&bytes, n_slots * max_shapes->head_dim * sizeof(float));
    rf_gpu_bump(&bytes, gpu->be.approximations.sparse ? rf_sparse_workspace(max_shapes) : 0);
    return bytes;
}

void rf_cuda_attend(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (!rf_gpu_ok(gpu) || !gpu->step.n_rows)
        return;
    rf_attention_job job = rf_attention_job_of(gpu, q, attention);
    bool decoding = job.step.n_rows <= RF_EXACT_ROWS;
    int n_queries = job.step.n_rows * job.n_heads;
    job.n_splits = decoding ? decode_splits(gpu, job.kv.n_heads, job.window) : prefill_splits(gpu, job);
    bool merges = decoding || job.n_splits > 1 || job.kv.v_type != RF_KV_F16;
    /* With at most one block per SM, the rows that stay dense would determine the time, so sparsity gains nothing. */
    bool fills_gpu = !decoding && count_prefill_blocks(job) > gpu->n_sms;
    bool may_skip = be->approximations.sparse && job.causal && !attention->window && fills_gpu;

    size_t n_slots = (size_t)n_queries * job.n_splits, sparse_bytes = may_skip ? rf_sparse_bytes(job) : 0, bytes = 0;
    rf_gpu_bump(&bytes, merges ? n_slots * sizeof(float) : 0);
    size_t splits_at = rf_gpu_bump(&bytes, job.n_splits > 1 ? n_slots * job.kv.head_dim * sizeof(float) : 0);
    size_t sparse_at = rf_gpu_bump(&bytes, sparse_bytes);
    char *workspace = (char *)rf_gpu_workspace(gpu, bytes);
    if (!workspace)
        return;
    job.lse = merges ? (float *)workspace : NULL;
    job.out = job.n_splits > 1 ? (float *)(workspace + splits_at) : out.data;

    if (sparse_bytes)
        rf_choose_pages(gpu, job, workspace + sparse_at, (float)be->approximations.sparse);
    if (decoding)
        rf_attend_decode(gpu, job);
    else if (rf_gpu_has_wgmma(gpu))
        rf_attend_hopper(gpu, job);
    else
        rf_attend_prefill(gpu, job, has_short_sums(gpu, out, attention));
    if (merges)
        rf_launch(gpu, merge_splits, dim3(n_queries, RF_CEIL_DIV(job.kv.head_dim, MERGE_COLS)),
                  dim3(32, RF_MIN(job.n_splits, MERGE_WARPS)), 0, out.data, job);
}
