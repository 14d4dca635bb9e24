/* dequantise.cu: converts weight tiles to plain rows: halves for cuBLASLt, and floats for the embedding. */
#include <assert.h>

#include "backend/cuda/decode.cuh"
#include "backend/cuda/matmul.h"

namespace
{

constexpr int N_WARPS = 8;

/* Bound: memory, mostly the bytes written. A warp for each tile. */
__global__ void __launch_bounds__(32 * N_WARPS)
    dequantise(uint4 *out, rf_gpu_weight weight, int first_tile_row, int n_tiles)
{
    rf_await_inputs();
    int lane = threadIdx.x % 32, index = blockIdx.x * N_WARPS + threadIdx.x / 32;
    if (index >= n_tiles)
        return;
    int tile_row = index / weight.n_tile_cols, tile_col = index % weight.n_tile_cols, pitch = weight.n_tile_cols * 32;
    const uint8_t *tile = rf_tile_at(weight, 0, first_tile_row + tile_row, tile_col);
    size_t first = (size_t)(tile_row * RF_TILE_ROWS + lane / 4 * 2) * pitch + tile_col * 32 + lane % 4;
    rf_with_type(weight.tile_type, [&](auto tag) {
        rf_decode_tile<decltype(tag)::type>(tile, lane, [&](int c, uint4 even, uint4 odd) {
            out[first + 4 * c] = even;
            out[first + 4 * c + pitch] = odd;
        });
    });
}

/* A block for each token. */
__global__ void embed(rf_tensor out, const __grid_constant__ rf_gpu_weight table, const int32_t *ids, float scale)
{
    rf_await_inputs();
    float *row = out.data + (size_t)blockIdx.x * out.n_cols;
    for (int chunk = threadIdx.x; chunk * RF_CHUNK_VALUES < out.n_cols; chunk += blockDim.x) {
        rf_floats floats = rf_read_chunk(table, ids[blockIdx.x], chunk);
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            floats.values[i] *= scale;
        rf_store_floats(row, out.n_cols, chunk, floats);
    }
}

} // namespace

void rf_gpu_dequantise(rf_gpu *gpu, void *out, const rf_gpu_weight *weight, int first_tile_row, int n_tile_rows)
{
    int n_tiles = n_tile_rows * weight->n_tile_cols;
    rf_launch(gpu, dequantise, RF_CEIL_DIV(n_tiles, N_WARPS), 32 * N_WARPS, 0, (uint4 *)out, *weight, first_tile_row,
              n_tiles);
}

void rf_cuda_embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    rf_gpu *gpu = rf_gpu_of(be);
    for (int t = 0; t < out.n_rows; t++)
        assert(ids[t] >= 0 && ids[t] < table->n_rows);
    auto gpu_ids = (int32_t *)rf_gpu_workspace(gpu, out.n_rows * sizeof *ids);
    rf_gpu_upload(gpu, gpu_ids, ids, out.n_rows * sizeof *ids);
    rf_launch(gpu, embed, out.n_rows, 256, 0, out, *rf_gpu_weight_of(table), gpu_ids, scale);
    if (rf_is_rotated(table))
        rf_gpu_unrotate(gpu, out, table->rotation);
}
