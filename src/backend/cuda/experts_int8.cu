/* experts_int8.cu: the int8 matmul of routed experts, on every GPU but Hopper. An expert has too few rows to repay a
 * trip of its weights through memory, so they are converted in registers, with a scale for each row of each tile. */
#include "backend/cuda/int8_tile.cuh"

namespace
{

constexpr int BLOCK_UNITS = RF_TILE_COLS / 16, N_WARPS = 4, THREADS = 32 * N_WARPS;
constexpr int ROWS = RF_INT8_GROUP_ROWS, BATCH_ROWS = 32, N_BATCHES = ROWS / BATCH_ROWS; /* two blocks fit in 99 KB */

/* sums += the tile times BATCH_ROWS staged rows. A tile's sums are below 2^22, so they can be added to a float's bits.
 */
RF_DEVICE void multiply_batch(float (&sums)[4][4], const uint32_t (&a)[8][4], const float (&scales)[2],
                              const uint4 (*rows)[BLOCK_UNITS], int lane)
{
    int c[4][4];
#pragma unroll
    for (int i = 0; i < 16; i++)
        c[i / 4][i % 4] = __float_as_int(RF_INTEGER_BIAS);
#pragma unroll
    for (int j = 0; j < 4; j++) {
        uint4 b[4];
#pragma unroll
        for (int n = 0; n < 4; n++)
            b[n] = rows[8 * n + lane / 4][j / 2 * 8 + (j % 2 * 4 ^ lane % 8)];
#pragma unroll
        for (int n = 0; n < 4; n++)
            rf_mma_int8(c[n], a[2 * j], b[n].x, b[n].y);
#pragma unroll
        for (int n = 0; n < 4; n++)
            rf_mma_int8(c[n], a[2 * j + 1], b[n].z, b[n].w);
    }
#pragma unroll
    for (int n = 0; n < 4; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[n][i] = fmaf(__int_as_float(c[n][i]) - RF_INTEGER_BIAS, scales[i / 2], sums[n][i]);
}

/* Bound:  the tensor cores and the conversion, about equally for 128 rows.
 * Layout: a block takes a group of rows, and each warp a row of tiles. A tile's columns of the rows load while the tile
 * is converted. Odd rows swap the halves of each 128 bytes, so that neighbours are in different banks. */
__global__ void __launch_bounds__(THREADS, 2)
    multiply_experts(const __grid_constant__ rf_gpu_matmul matmul, int n_parts)
{
    extern __shared__ uint4 staged[][BLOCK_UNITS];
    __shared__ uint32_t x_offsets[ROWS], pairs[ROWS];
    __shared__ float scale; /* what the epilogue needs is here, to free registers */
    __shared__ int tile_rows[N_WARPS];
    const rf_routing &routing = matmul.routing;
    int lane = threadIdx.x % 32, part = blockIdx.x % n_parts;
    const rf_matmul_output &output = rf_find_output(matmul, N_WARPS, part);
    const rf_gpu_weight &weight = output.weight;
    rf_await_inputs();

    rf_expert_group group = routing.groups[blockIdx.x / n_parts];
    if (group.n_pairs == 0)
        return;
    int tile_row = part * N_WARPS + rf_warp_index(); /* warps past the last row of tiles repeat it */
    const uint8_t *tiles = rf_tile_at(weight, group.expert, min(tile_row, weight.n_tile_rows - 1), 0);
    rf_prefetch_tile(tiles, weight.tile_bytes, lane);
    for (int r = threadIdx.x; r < group.n_pairs; r += THREADS) {
        pairs[r] = routing.order[group.first + r];
        x_offsets[r] = rf_unit_offset(0, pairs[r] / routing.pairs_per_row, 0);
    }
    if (lane == 0)
        tile_rows[threadIdx.x / 32] = tile_row;
    if (threadIdx.x == 0)
        scale = rf_matrix_scale(weight, group.expert) / (rf_rotated_tile::gain(weight) * RF_INT8_UNIT);

    int unit = threadIdx.x % BLOCK_UNITS;
    const char *panel = (const char *)matmul.x.data + rf_unit_offset(matmul.x.n_rows, 0, unit & 8);
    float sums[N_BATCHES][4][4] = {};
#pragma unroll 1
    for (int k = 0; k < weight.n_tile_cols; k++) {
        __syncthreads();
#pragma unroll 4
        for (int r = threadIdx.x / BLOCK_UNITS; r < group.n_pairs; r += THREADS / BLOCK_UNITS)
            rf_copy_async(&staged[r][unit ^ (threadIdx.x & BLOCK_UNITS) / 4], panel + (x_offsets[r] ^ unit % 8 * 16));
        rf_copy_commit();
        panel += (size_t)matmul.x.n_rows * RF_TILE_COLS;
        if (k + 1 < weight.n_tile_cols)
            rf_prefetch_tile(tiles + weight.tile_bytes, weight.tile_bytes, lane);

        rf_rotated_tile tile;
        tile.load(weight, tiles, matmul.x, k);
        tiles += weight.tile_bytes;
        half2 largest = tile.largest();
        half factors[] = {tile.factor_for(__low2half(largest)), tile.factor_for(__high2half(largest))};
        float scales[] = {__fdividef(1, __half2float(factors[0])), __fdividef(1, __half2float(factors[1]))};
        uint32_t a[8][4];
#pragma unroll
        for (int i = 0; i < 32; i++)
            a[i / 4][i % 4] = tile.word(i % 2, i / 2, factors[i % 2]);

        rf_copy_wait<0>();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N_BATCHES; i++)
            if (i * BATCH_ROWS < group.n_pairs)
                multiply_batch(sums[i], a, scales, staged + i * BATCH_ROWS, lane);
    }

    tile_row = tile_rows[threadIdx.x / 32];
    if (tile_row >= weight.n_tile_rows)
        return;
    half *out = (half *)output.out + tile_row * RF_TILE_ROWS + lane / 4 * 2;
#pragma unroll
    for (int i = 0; i < N_BATCHES; i++)
#pragma unroll
        for (int j = 0; j < 8; j++)
            if (int r = i * BATCH_ROWS + rf_row_of_sums(j, lane); r < group.n_pairs)
                *(half2 *)(out + (size_t)pairs[r] * output.pitch) =
                    __floats2half2_rn(sums[i][j / 2][j % 2] * scale, sums[i][j / 2][j % 2 + 2] * scale);
}

} // namespace

void rf_gpu_experts_int8(rf_gpu *gpu, const rf_gpu_matmul *matmul)
{
    int n_parts = rf_count_parts(matmul, N_WARPS);
    rf_launch(gpu, multiply_experts, n_parts * matmul->routing.n_groups, THREADS, ROWS * RF_TILE_COLS, *matmul,
              n_parts);
}
