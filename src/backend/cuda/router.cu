/* router.cu: the router's logits in a short step. */
#include "backend/cuda/decode.cuh"
#include "backend/cuda/gemv.h"

namespace
{

constexpr int MAX_WARPS = 16, BLOCK_ROWS = 4;

struct router_job {
    rf_gpu_weight router, gate;
    rf_tensor x;
    rf_norm norm;
    const float *bias;
    float scale;
    float *logits;
    int first_expert;
};

/* Routers are nearly always F32, which is read here without the call. */
RF_DEVICE rf_floats read_weights(const rf_gpu_weight &weight, int row, int chunk)
{
    if (weight.tile_type != RF_F32)
        return rf_read_chunk(weight, row, chunk);
    const float *tile = (const float *)rf_tile_at(weight, 0, row / RF_TILE_ROWS, chunk / 32);
    rf_floats floats;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i += 2) {
        int place = rf_word_place(row % RF_TILE_ROWS, chunk / RF_SEGMENT_CHUNKS % 4,
                                  chunk % RF_SEGMENT_CHUNKS * RF_CHUNK_VALUES + i, RF_SEGMENT_VALUES);
        float2 pair = __ldg((const float2 *)(tile + place));
        floats.values[i] = pair.x * weight.first_scale, floats.values[i + 1] = pair.y * weight.first_scale;
    }
    return floats;
}

/* It works in f32, because a rounding error that swaps two experts has a large effect on the result.
 *
 * Bound:  latency, so a thread reads its first weights before the input is ready.
 * Layout: a block for each expert and a few rows, whose threads split the columns. The last expert is the shared one.
 */
__global__ void __launch_bounds__(32 * MAX_WARPS, 1) score_expert(const __grid_constant__ router_job job)
{
    __shared__ float2 of_warps[BLOCK_ROWS][MAX_WARPS];
    int expert = job.first_expert + blockIdx.x, n_experts = job.router.shape.n_rows, n_cols = job.x.n_cols;
    int first_row = blockIdx.y * BLOCK_ROWS, n_rows = min(job.x.n_rows - first_row, BLOCK_ROWS);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    bool routed = expert < n_experts;
    float bias = routed && job.bias ? __ldg(job.bias + expert) : 0;
    float2 sums[BLOCK_ROWS] = {}; /* the product, and the squares */
#pragma unroll 1
    for (int first = 0; first * RF_CHUNK_VALUES < n_cols; first += blockDim.x) {
        int chunk = first + threadIdx.x;
        rf_floats norm_weights = rf_load_norm_weight(job.norm.weight, n_cols, chunk), weights = {};
        if (chunk * RF_CHUNK_VALUES < n_cols)
            weights = read_weights(routed ? job.router : job.gate, routed ? expert : 0, chunk);
        if (first == 0)
            rf_await_inputs();
        rf_floats rows[BLOCK_ROWS];
#pragma unroll
        for (int r = 0; r < BLOCK_ROWS; r++)
            rows[r] = r < n_rows ? rf_load_floats(job.x.data + (first_row + r) * n_cols, n_cols, chunk) : rf_floats{};
#pragma unroll
        for (int r = 0; r < BLOCK_ROWS; r++)
#pragma unroll
            for (int i = 0; i < RF_CHUNK_VALUES; i++) {
                float x = rows[r].values[i];
                sums[r] = {fmaf(x, weights.values[i] * norm_weights.values[i], sums[r].x), fmaf(x, x, sums[r].y)};
            }
    }
#pragma unroll
    for (int r = 0; r < BLOCK_ROWS; r++)
        if (r < n_rows)
            of_warps[r][warp] = {rf_warp_sum(sums[r].x), rf_warp_sum(sums[r].y)};
    __syncthreads();
    if (warp || lane >= n_rows)
        return;
    float2 sum = {};
#pragma unroll 8
    for (int w = 0; w < blockDim.x / 32; w++)
        sum.x += of_warps[lane][w].x, sum.y += of_warps[lane][w].y;
    float factor = job.norm.weight ? rsqrtf(__fdividef(sum.y, n_cols) + job.norm.eps) : 1;
    job.logits[(first_row + lane) * (n_experts + 1) + expert] = (routed ? job.scale : 1) * fmaf(sum.x, factor, bias);
}

} // namespace

void rf_gpu_short_router(rf_gpu *gpu, float *logits, rf_tensor x, rf_norm norm, const rf_moe *moe)
{
    router_job job = {*rf_gpu_weight_of(moe->router),     {},    x, rf_router_norm(moe, norm), moe->router_bias,
                      rf_scale_or_one(moe->router_scale), logits};
    if (moe->shared_gate)
        job.gate = *rf_gpu_weight_of(moe->shared_gate);
    job.first_expert = moe->given.experts ? moe->router->n_rows : 0;
    dim3 grid(moe->router->n_rows - job.first_expert + (moe->shared_gate != NULL), RF_CEIL_DIV(x.n_rows, BLOCK_ROWS));
    rf_launch(gpu, score_expert, grid, 32 * RF_MIN(job.router.n_tile_cols, MAX_WARPS), 0, job);
}
