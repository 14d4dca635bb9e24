/* expand.cu: tiles written out as plain rows: of halves for cuBLASLt, and of floats for the embedding. */
#include <assert.h>

#include "backend/cuda/decode.cuh"

namespace
{

constexpr int N_WARPS = 8;

/* Bound: memory, mostly the two bytes written for each weight. A warp for each tile. */
__global__ void __launch_bounds__(32 * N_WARPS)
    expand(uint4 *out, rf_card_weight weight, int first_tile_row, int n_tiles)
{
    rf_await_inputs();
    int lane = threadIdx.x % 32, index = blockIdx.x * N_WARPS + threadIdx.x / 32;
    if (index >= n_tiles)
        return;
    int tile_row = index / weight.n_tile_cols, tile_col = index % weight.n_tile_cols, pitch = weight.n_tile_cols * 32;
    const uint8_t *tile = rf_tile_at(weight, 0, first_tile_row + tile_row, tile_col);
    out += (size_t)(tile_row * RF_TILE_ROWS + lane / 4 * 2) * pitch + tile_col * 32 + lane % 4;
    rf_with_type(weight.shape.type, [&](auto tag) {
        rf_decode_tile<decltype(tag)::type>(tile, lane, [&](int c, uint4 even, uint4 odd) {
            out[4 * c] = even;
            out[4 * c + pitch] = odd;
        });
    });
}

/* A block for each token. */
__global__ void embed(rf_tensor out, const __grid_constant__ rf_card_weight table, const int32_t *ids)
{
    rf_await_inputs();
    float *row = out.data + (size_t)blockIdx.x * out.n_cols;
    for (int chunk = threadIdx.x; chunk * RF_CHUNK_VALUES < out.n_cols; chunk += blockDim.x)
        rf_store_floats(row, out.n_cols, chunk, rf_read_chunk(table, ids[blockIdx.x], chunk));
}

} // namespace

void rf_card_expand(rf_card *card, uint16_t *out, const rf_card_weight *weight, int first_tile_row, int n_tile_rows)
{
    int n_tiles = n_tile_rows * weight->n_tile_cols;
    rf_launch(card, expand, RF_CEIL_DIV(n_tiles, N_WARPS), 32 * N_WARPS, 0, (uint4 *)out, *weight, first_tile_row,
              n_tiles);
}

void rf_cuda_embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids)
{
    rf_card *card = rf_card_of(be);
    for (int t = 0; t < out.n_rows; t++)
        assert(ids[t] >= 0 && ids[t] < table->n_rows);
    auto card_ids = (int32_t *)rf_card_workspace(card, out.n_rows * sizeof *ids);
    rf_card_upload(card, card_ids, ids, out.n_rows * sizeof *ids);
    rf_launch(card, embed, out.n_rows, 256, 0, out, *rf_card_weight_of(table), card_ids);
}
