#include "backend/cuda/route.h"

#include "backend/cuda/decode.cuh"
#include "backend/cuda/top_experts.cuh"

namespace
{

constexpr int SCORED_EXPERTS = 4, SCORED_ROWS = 8, SCORING_WARPS = 2, CHOSEN_ROWS = 4, SORTING_BLOCKS = 16;

/* A chunk of an expert's router row, times the norm weight. An index past the last expert reads the shared gate. */
RF_DEVICE rf_floats read_router(const rf_gpu_weight &router, const rf_gpu_weight &gate, const float *norm_weight,
                                int expert, int chunk)
{
    bool routed = expert < router.shape.n_rows;
    rf_floats norm_weights = rf_load_norm_weight(norm_weight, router.shape.n_cols, chunk);
    rf_floats weights = rf_read_chunk(routed ? router : gate, routed ? expert : 0, chunk);
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++)
        weights.values[i] *= norm_weights.values[i];
    return weights;
}

/* Lane i gets the warp's sum of values[i], in 31 exchanges. */
RF_DEVICE float sum_across(float (&values)[32], int lane)
{
#pragma unroll
    for (int step = 16; step; step /= 2)
#pragma unroll
        for (int i = 0; i < 16; i++)
            if (i < step) {
                float kept = lane & step ? values[i + step] : values[i],
                      given = lane & step ? values[i] : values[i + step];
                values[i] = kept + __shfl_xor_sync(RF_ALL_LANES, given, step);
            }
    return values[0];
}

/* logits = [router; gate] norm(x). A block takes a few rows and a few experts, and its threads split the columns. */
__global__ void __launch_bounds__(32 * SCORING_WARPS)
    router_logits(rf_routes routes, rf_tensor x, const float *norm_weight, const __grid_constant__ rf_gpu_weight router,
                  const __grid_constant__ rf_gpu_weight gate, const float *bias, float scale)
{
    __shared__ float of_warps[SCORING_WARPS][32];
    rf_await_inputs();
    int first_row = blockIdx.x * SCORED_ROWS, first_expert = blockIdx.y * SCORED_EXPERTS;
    float sums[SCORED_ROWS * SCORED_EXPERTS] = {};
    for (int chunk = threadIdx.x; chunk * RF_CHUNK_VALUES < x.n_cols; chunk += blockDim.x) {
        rf_floats weights[SCORED_EXPERTS];
#pragma unroll
        for (int e = 0; e < SCORED_EXPERTS; e++)
            weights[e] = read_router(router, gate, norm_weight, first_expert + e, chunk);
#pragma unroll
        for (int r = 0; r < SCORED_ROWS; r++) {
            rf_floats row =
                rf_load_floats(x.data + (size_t)min(first_row + r, x.n_rows - 1) * x.n_cols, x.n_cols, chunk);
#pragma unroll
            for (int e = 0; e < SCORED_EXPERTS; e++)
#pragma unroll
                for (int i = 0; i < RF_CHUNK_VALUES; i++)
                    sums[r * SCORED_EXPERTS + e] =
                        fmaf(row.values[i], weights[e].values[i], sums[r * SCORED_EXPERTS + e]);
        }
    }
    int lane = threadIdx.x % 32, row = first_row + lane / SCORED_EXPERTS, expert = first_expert + lane % SCORED_EXPERTS;
    of_warps[threadIdx.x / 32][lane] = sum_across(sums, lane);
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++)
        sum += of_warps[warp][lane];
    if (threadIdx.x >= 32 || row >= x.n_rows || expert > router.shape.n_rows)
        return;
    float logit = sum * routes.inverse_rms[row];
    if (expert < router.shape.n_rows)
        logit = scale * (bias ? logit + bias[expert] : logit);
    routes.logits[(size_t)row * (router.shape.n_rows + 1) + expert] = logit;
}

/* A warp for each row. */
__global__ void select_experts(rf_routes routes, int n_rows, int n_experts, int n_used, bool unnormalised,
                               const float *expert_scales)
{
    rf_await_inputs();
    int lane = threadIdx.x % 32, row = blockIdx.x * CHOSEN_ROWS + threadIdx.x / 32;
    if (row >= n_rows)
        return;
    const float *logits = routes.logits + (size_t)row * (n_experts + 1);
    int expert = rf_top_experts(logits, n_experts, n_used);
    float weight = rf_expert_weight(logits, expert, n_experts, n_used, unnormalised, expert_scales);
    if (lane < n_used) {
        routes.experts[row * n_used + lane] = expert;
        routes.expert_weights[row * n_used + lane] = weight;
    }
}

/* Sorts the pairs by expert and divides them into groups, with a thread for each expert. Every block counts all the
 * pairs, and then places those of its own experts. The order of an expert's pairs is nondeterministic, but does not
 * affect their results. */
__global__ void __launch_bounds__(RF_MAX_EXPERTS) sort_pairs(rf_routes routes, int n_pairs, int n_experts)
{
    __shared__ int counts[RF_MAX_EXPERTS], group_counts[RF_MAX_EXPERTS];
    int expert = threadIdx.x;
    counts[expert] = 0;
    rf_await_inputs();
    for (int i = threadIdx.x; blockIdx.x == 0 && i < routes.n_groups; i += blockDim.x)
        routes.groups[i] = {};
    __syncthreads();
#pragma unroll 8
    for (int pair = threadIdx.x; pair < n_pairs; pair += blockDim.x)
        atomicAdd(&counts[routes.experts[pair]], 1);
    __syncthreads();

    int first = 0, group = 0, count = counts[expert];
    group_counts[expert] = RF_CEIL_DIV(count, routes.group_rows);
    __syncthreads();
#pragma unroll 8
    for (int e = 0; e < (expert < n_experts ? expert : 0); e++)
        first += counts[e], group += group_counts[e];
    for (int done = 0; blockIdx.x == 0 && done < count; done += routes.group_rows)
        routes.groups[group++] = {expert, first + done, min(count - done, routes.group_rows)};
    __syncthreads();
    counts[expert] = first;
    __syncthreads();
#pragma unroll 1
    for (int start = threadIdx.x; start < n_pairs; start += 8 * blockDim.x) {
        int experts[8]; /* loaded together, ahead of the stores that would stall them */
#pragma unroll
        for (int i = 0; i < 8; i++)
            experts[i] = start + i * blockDim.x < n_pairs ? routes.experts[start + i * blockDim.x] : -1;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (experts[i] % SORTING_BLOCKS == (int)blockIdx.x)
                routes.order[atomicAdd(&counts[experts[i]], 1)] = start + i * blockDim.x;
    }
}

struct f16_rows {
    const uint16_t *data;
    const float *scales;
    int pitch;
    float ffn_scale;
};

/* Bound: memory. A block for each row. */
__global__ void combine(rf_tensor x, rf_routes routes, int n_experts, int n_used, f16_rows routed, f16_rows shared,
                        const float *down_bias, bool overwrite)
{
    rf_await_inputs();
    size_t row = blockIdx.x;
    for (int chunk = threadIdx.x; chunk * RF_CHUNK_VALUES < x.n_cols; chunk += blockDim.x) {
        rf_floats sum = overwrite ? rf_floats{} : rf_load_floats(x.data + row * x.n_cols, x.n_cols, chunk);
        auto add = [&](const f16_rows &from, size_t at, float weight) {
            rf_floats part = rf_to_floats(rf_load_halves(from.data + at * from.pitch, x.n_cols, chunk));
            weight *= from.scales[at] * from.ffn_scale;
#pragma unroll
            for (int i = 0; i < RF_CHUNK_VALUES; i++)
                sum.values[i] = fmaf(part.values[i], weight, sum.values[i]);
        };
        if (shared.data)
            add(shared, row, rf_sigmoid(routes.logits[row * (n_experts + 1) + n_experts]));
#pragma unroll 4
        for (int i = 0; i < n_used; i++)
            add(routed, row * n_used + i, routes.expert_weights[row * n_used + i]);
        for (int i = 0; down_bias && i < n_used; i++) {
            size_t pair = row * n_used + i;
            rf_floats bias = rf_load_floats(down_bias + (size_t)routes.experts[pair] * x.n_cols, x.n_cols, chunk);
            float weight = routes.expert_weights[pair] * routed.ffn_scale;
#pragma unroll
            for (int j = 0; j < RF_CHUNK_VALUES; j++)
                sum.values[j] = fmaf(bias.values[j], weight, sum.values[j]);
        }
        rf_store_floats(x.data + row * x.n_cols, x.n_cols, chunk, sum);
    }
}

f16_rows results_of(const rf_gpu_matmul *matmul)
{
    return {(const uint16_t *)matmul->outputs[0].out, matmul->x.scales, matmul->outputs[0].pitch,
            matmul->outputs[0].scale};
}

} // namespace

void rf_gpu_router_logits(rf_gpu *gpu, const rf_routes *routes, rf_tensor x, rf_norm norm, const rf_moe *moe)
{
    int n_experts = moe->router->n_rows;
    /* Without a shared expert, the router's first row takes the gate's place, and that logit is never read. */
    const rf_weight *gate = moe->shared_gate ? moe->shared_gate : moe->router;
    int n_logits = moe->shared_gate ? n_experts + 1 : n_experts;
    dim3 grid(RF_CEIL_DIV(x.n_rows, SCORED_ROWS), RF_CEIL_DIV(n_logits, SCORED_EXPERTS));
    rf_launch(gpu, router_logits, grid, 32 * SCORING_WARPS, 0, *routes, x, rf_router_norm(moe, norm).weight,
              *rf_gpu_weight_of(moe->router), *rf_gpu_weight_of(gate), moe->router_bias,
              rf_scale_or_one(moe->router_scale));
}

void rf_gpu_select_experts(rf_gpu *gpu, const rf_routes *routes, int n_rows, const rf_moe *moe)
{
    int n_experts = moe->router->n_rows;
    if (!moe->given.experts)
        rf_launch(gpu, select_experts, RF_CEIL_DIV(n_rows, CHOSEN_ROWS), 32 * CHOSEN_ROWS, 0, *routes, n_rows,
                  n_experts, moe->n_used, moe->unnormalised, moe->expert_scales);
    if (routes->n_groups)
        rf_launch(gpu, sort_pairs, SORTING_BLOCKS, RF_MAX_EXPERTS, 0, *routes, n_rows * moe->n_used, n_experts);
}

void rf_gpu_combine(rf_gpu *gpu, rf_tensor x, const rf_routes *routes, const rf_moe *moe, const rf_gpu_matmul *routed,
                    const rf_gpu_matmul *shared)
{
    rf_launch(gpu, combine, x.n_rows, 256, 0, x, *routes, moe->router->n_rows, moe->n_used, results_of(routed),
              shared ? results_of(shared) : f16_rows{}, moe->down_bias, moe->overwrite);
}
