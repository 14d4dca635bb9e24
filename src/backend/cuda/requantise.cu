/* requantise.cu: converts a dense matmul's weights to int8 for one step, with a scale for each row. */
#include "backend/cuda/int8_tile.cuh"

namespace
{

constexpr int MAX_WARPS = 8, PART_TILES = RF_INT8_TILE_OUTPUTS / RF_TILE_ROWS;

RF_DEVICE void store_row(const rf_int8_weights &out, int row, int tile_col, const rf_rotated_tile &tile, int r,
                         half factor)
{
    int stored_row = (row & ~15) + (row & 2) * 4 + (row & 12) / 2 + (row & 1);
#pragma unroll
    for (int j = 0; j < 4; j++)
        *(uint4 *)(out.panels + rf_unit_offset(out.n_rows(), stored_row, 16 * tile_col + 4 * j + threadIdx.x % 4)) = {
            tile.word(r, 4 * j, factor), tile.word(r, 4 * j + 1, factor), tile.word(r, 4 * j + 2, factor),
            tile.word(r, 4 * j + 3, factor)};
}

/* Bound:  memory, mostly the bytes written.
 * Layout: a block for each row of tiles, whose warps take its tiles in turn. They go forward to find the rows' scales,
 *         and then backward to store, starting with the tile that is still in their registers. */
__global__ void __launch_bounds__(32 * MAX_WARPS, 2)
    requantise(rf_int8_weights out, const __grid_constant__ rf_gpu_matmul matmul)
{
    __shared__ half2 of_warps[MAX_WARPS][8];
    int lane = threadIdx.x % 32, warp = rf_warp_index(), n_warps = blockDim.x / 32;
    int part = out.first_part + blockIdx.x / PART_TILES, row = blockIdx.x * RF_TILE_ROWS + lane / 4 * 2;
    const rf_gpu_weight &weight = rf_find_output(matmul, PART_TILES, part).weight;
    int tile_row = part * PART_TILES + blockIdx.x % PART_TILES;
    rf_await_inputs();
    if (tile_row >= weight.n_tile_rows)
        return;

    const uint8_t *tiles = rf_tile_at(weight, 0, tile_row, 0);
    int last = (weight.n_tile_cols - 1 - warp) / n_warps;
    half2 largest = {};
    half factors[2] = {};
#pragma unroll 1
    for (int i = 0; i <= 2 * last; i++) {
        int tile_col = warp + (last - abs(last - i)) * n_warps;
        if (i < last)
            rf_prefetch_tile(tiles + (tile_col + n_warps) * weight.tile_bytes, weight.tile_bytes, lane);
        rf_rotated_tile tile;
        tile.load(weight, tiles + tile_col * weight.tile_bytes, matmul.x, tile_col);
        if (i <= last)
            largest = __hmax2_nan(largest, tile.largest());
        if (i == last) {
            of_warps[warp][lane / 4] = largest;
            __syncthreads();
            for (int other = 0; other < n_warps; other++)
                largest = __hmax2_nan(largest, of_warps[other][lane / 4]);
            factors[0] = rf_rotated_tile::factor_for(__low2half(largest));
            factors[1] = rf_rotated_tile::factor_for(__high2half(largest));
        }
        if (i >= last) {
            store_row(out, row, tile_col, tile, 0, factors[0]);
            store_row(out, row + 1, tile_col, tile, 1, factors[1]);
        }
    }
    float scale = weight.first_scale / (rf_rotated_tile::gain(weight) * RF_INT8_UNIT);
    if (warp == 0 && lane % 4 == 0)
        *(float2 *)(out.scales + row) = {scale / __half2float(factors[0]), scale / __half2float(factors[1])};
}

} // namespace

void rf_requantise(rf_gpu *gpu, const rf_int8_weights &out, const rf_gpu_matmul &matmul)
{
    int n_tiles = matmul.outputs[0].weight.n_tile_cols;
    int n_warps = RF_CEIL_DIV(n_tiles, RF_CEIL_DIV(n_tiles, MAX_WARPS));
    rf_launch(gpu, requantise, out.n_parts * PART_TILES, 32 * n_warps, 0, out, matmul);
}
