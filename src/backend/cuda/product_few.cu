/* product_few.cu: the product of a step of a few rows, which is all of decoding. */
#include "backend/cuda/product.cuh"

namespace
{

constexpr int MAX_WARPS = 8, WARPS_PER_SM = 24;

/* Bound:  memory: every weight is read once. Decoding takes about half of the instruction slots at that rate.
 * Layout: a block for each row of tiles and batch of 8 N activation rows (with experts: for each pair). Its warps take
 *         the row's tiles in turn. Each keeps some on their way into the cache, and asks for its first ones while the
 *         kernels before it still run.
 * Sums:   a row's are a column of the tensor core's, in an order that only the weights' shapes decide. */
template <int N>
__global__ void __launch_bounds__(32 * MAX_WARPS, WARPS_PER_SM / MAX_WARPS)
    multiply_few(const __grid_constant__ rf_product product, int n_batches, int ahead, int mode)
{
    __shared__ float4 of_warps[MAX_WARPS][N][32];
    const rf_halves &x = product.x;
    const rf_routing &routing = product.routing;
    int lane = threadIdx.x % 32, warp = __shfl_sync(RF_ALL_LANES, threadIdx.x / 32, 0), n_warps = blockDim.x / 32;
    int batch = blockIdx.x % n_batches, tile_row = blockIdx.x / n_batches;
    const rf_target &target = rf_find_target(product, 1, tile_row);
    int tile_bytes = target.weight.tile_bytes, n_tiles = target.weight.n_tile_cols;

    int first_row = batch * 8 * N, first_x_row = first_row, n_rows = min(x.n_rows - first_row, 8 * N), expert = 0;
    if (routing.n_pairs) {
        rf_await_inputs();
        first_row = batch, first_x_row = batch / routing.pairs_per_row, n_rows = 1, expert = routing.experts[batch];
    }
    const uint8_t *tiles = rf_tile_at(target.weight, expert, tile_row, 0);
    auto prefetch = [&](int k) {
        if (k < n_tiles && ahead)
            rf_prefetch_tile(tiles + k * tile_bytes, tile_bytes, lane, mode);
    };
    for (int i = 0; i < ahead; i++)
        prefetch(warp + i * n_warps);
    if (!routing.n_pairs)
        rf_await_inputs();

    float sums[N][4] = {};
    rf_with_type(target.weight.shape.type, [&](auto tag) {
#pragma unroll 1
        for (int k = warp; k < n_tiles; k += n_warps) {
            prefetch(k + ahead * n_warps);
            const uint4 *rows[N];
#pragma unroll
            for (int i = 0; i < N; i++) /* lanes past the last row repeat it */
                rows[i] = (const uint4 *)(x.data + (first_x_row + min(8 * i + lane / 4, n_rows - 1)) * x.pitch) +
                          32 * k + lane % 4;
            rf_multiply_tile<decltype(tag)::type>(sums, tiles + k * tile_bytes, rows, lane);
        }
    });

#pragma unroll
    for (int i = 0; i < N; i++)
        of_warps[warp][i][lane] = {sums[i][0], sums[i][2], sums[i][1], sums[i][3]};
    __syncthreads();
    for (int at = threadIdx.x; at < 8 * n_rows; at += blockDim.x) {
        int row = at / 8, g = at % 8;
        float2 sum = {};
        for (int w = 0; w < n_warps; w++) {
            float2 part = ((const float2 *)&of_warps[w][row / 8][4 * g + row % 8 / 2])[row % 2];
            sum.x += part.x, sum.y += part.y;
        }
        rf_put_pair(product, target, first_row + row, first_x_row + row, tile_row * RF_TILE_ROWS + 2 * g, sum.x, sum.y);
    }
}

/* Enough warps to fill the card, each with the same number of tiles as nearly as can be. */
int choose_warps(const rf_card *card, const rf_product *product)
{
    int n_blocks = rf_count_parts(product, 1), n_tiles = product->targets[0].weight.n_tile_cols;
    int wanted = RF_MIN(RF_MAX(card->n_sms * WARPS_PER_SM / n_blocks, card->tune[2] ? card->tune[2] : 4), MAX_WARPS);
    if (card->tune[3])
        wanted = card->tune[3];
    return RF_CEIL_DIV(n_tiles, RF_CEIL_DIV(n_tiles, wanted));
}

} // namespace

void rf_card_multiply_few(rf_card *card, const rf_product *product)
{
    int n_pairs = product->routing.n_pairs, n_rows = n_pairs ? 1 : product->x.n_rows;
    int n_batches = n_pairs ? n_pairs : RF_CEIL_DIV(n_rows, 16);
    rf_launch(card, n_rows <= 8 ? multiply_few<1> : multiply_few<2>, rf_count_parts(product, 1) * n_batches,
              32 * choose_warps(card, product), 0, *product, n_batches, card->tune[0], card->tune[1]);
}
