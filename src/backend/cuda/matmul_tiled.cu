/* matmul_tiled.cu: the matmul for many rows, directly from weight tiles. It serves experts, and whatever cuBLASLt does
 * not. */
#include "backend/cuda/matmul.cuh"

namespace
{

constexpr int N_WARPS = 8, N_BATCHES = RF_GROUP_ROWS / 8;
constexpr int PITCH = 32 + 4; /* chunks in a staged row; the padding keeps neighbouring rows in different banks */

struct staging {
    uint4 chunks[2][RF_GROUP_ROWS][PITCH];
    int rows[RF_GROUP_ROWS], x_rows[RF_GROUP_ROWS];
    float scales[RF_GROUP_ROWS];
};

/* Bound:  shared memory, all of which each warp reads for each tile; on GPUs other than Hopper, the tensor cores.
 * Layout: a block stages a group of activation rows, one tile's columns at a time. Each warp multiplies them by one row
 *         of tiles. */
__global__ void __launch_bounds__(32 * N_WARPS, 2)
    multiply_tiled(const __grid_constant__ rf_gpu_matmul matmul, int n_parts)
{
    extern __shared__ uint4 shared[];
    staging &staged = *(staging *)shared;
    const rf_f16_activations &x = matmul.x;
    const rf_routing &routing = matmul.routing;
    int lane = threadIdx.x % 32, warp = rf_warp_index();
    int part = blockIdx.x % n_parts, nth = blockIdx.x / n_parts;
    const rf_matmul_output &output = rf_find_output(matmul, N_WARPS, part);
    const rf_gpu_weight &weight = output.weight;
    rf_await_inputs();

    rf_expert_group group = {0, nth * RF_GROUP_ROWS, min(x.n_rows - nth * RF_GROUP_ROWS, RF_GROUP_ROWS)};
    if (routing.n_pairs)
        group = routing.groups[nth];
    if (group.n_pairs == 0)
        return;
    int tile_row = part * N_WARPS + warp;
    bool has_tiles = tile_row < weight.n_tile_rows;
    const uint8_t *tiles = rf_tile_at(weight, group.expert, tile_row, 0);
    if (threadIdx.x < RF_GROUP_ROWS) { /* slots past the last row repeat it */
        int at = group.first + min(threadIdx.x, group.n_pairs - 1), row = routing.n_pairs ? routing.order[at] : at;
        staged.rows[threadIdx.x] = row;
        staged.x_rows[threadIdx.x] = routing.n_pairs ? row / routing.pairs_per_row : row;
        if (matmul.mode != RF_STORE_F16)
            staged.scales[threadIdx.x] = x.scales[row];
    }
    __syncthreads();

    auto fetch = [&](int k) {
        if (has_tiles)
            rf_prefetch_tile(tiles + k * weight.tile_bytes, weight.tile_bytes, lane);
#pragma unroll
        for (int i = 0; i < RF_GROUP_ROWS / N_WARPS; i++) {
            int r = i * N_WARPS + warp;
            rf_copy_async(&staged.chunks[k % 2][r][lane],
                          (const uint4 *)(output.x + (size_t)staged.x_rows[r] * x.pitch) + 32 * k + lane);
        }
        rf_copy_commit();
    };
    float sums[N_BATCHES][4] = {};
    fetch(0);
#pragma unroll 1
    for (int k = 0; k < weight.n_tile_cols; k++) {
        rf_copy_wait<0>();
        __syncthreads();
        if (k + 1 < weight.n_tile_cols)
            fetch(k + 1);
        const uint4 *rows[N_BATCHES];
#pragma unroll
        for (int i = 0; i < N_BATCHES; i++)
            rows[i] = &staged.chunks[k % 2][8 * i + lane / 4][lane % 4];
        if (has_tiles)
            rf_with_type(weight.tile_type, [&](auto tag) {
                rf_multiply_tile<decltype(tag)::type>(sums, tiles + k * weight.tile_bytes, rows, lane);
            });
    }

    float matrix_scale = rf_matrix_scale(weight, group.expert);
#pragma unroll
    for (int i = 0; i < 2 * N_BATCHES; i++)
        if (int r = rf_row_of_sums(i, lane); has_tiles && r < group.n_pairs)
            rf_store_pair(matmul, output, staged.rows[r], staged.scales[r], tile_row * RF_TILE_ROWS + lane / 4 * 2,
                          sums[i / 2][i % 2] * matrix_scale, sums[i / 2][i % 2 + 2] * matrix_scale);
}

} // namespace

bool rf_gpu_tiled_fills(const rf_gpu *gpu, const rf_gpu_matmul *matmul)
{
    return 4 * rf_count_parts(matmul, N_WARPS) * RF_CEIL_DIV(matmul->x.n_rows, RF_GROUP_ROWS) >= 3 * gpu->n_sms;
}

void rf_gpu_matmul_tiled(rf_gpu *gpu, const rf_gpu_matmul *matmul)
{
    int n_parts = rf_count_parts(matmul, N_WARPS);
    int n_groups = matmul->routing.n_pairs ? matmul->routing.n_groups : RF_CEIL_DIV(matmul->x.n_rows, RF_GROUP_ROWS);
    rf_launch(gpu, multiply_tiled, n_parts * n_groups, 32 * N_WARPS, sizeof(staging), *matmul, n_parts);
}
