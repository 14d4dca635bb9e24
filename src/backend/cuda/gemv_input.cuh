/* gemv_input.cuh: how the GEMV's activations are cast to f16.
 *
 * Each tile of a row has its own scale, and the norm's factor is applied to the results. So one warp casts a tile in
 * one pass, and the bits are the same whether it is a warp of the GEMV or of an earlier kernel. */
#pragma once

#include "backend/cuda/chunk.cuh"
#include "backend/cuda/gemv.h"

/* Division by a value that the host knows, in two instructions. The dividend times the value must be below 2^31. */
struct rf_divisor {
    int value;
    unsigned reciprocal;

    rf_divisor() = default;
    rf_divisor(int by) : value(by), reciprocal(by ? RF_CEIL_DIV(1u << 31, (unsigned)by) : 0)
    {
    }
};

RF_DEVICE int operator/(int dividend, rf_divisor divisor)
{
    return __umulhi(2 * dividend, divisor.reciprocal);
}

/* A batch of cast rows, with `n_interleaved` 0 in shared memory and 8 or 16 in global memory. In units of 16 bytes:
 *
 *   shared   [rows][tiles][8 chunks][4 segments], with padding that puts adjacent rows in different banks
 *   global   [tiles][8 chunks][n_interleaved rows][4 segments], because L1 serves a load one line at a time */
struct rf_gemv_input {
    float *scales, *squares; /* [tiles][RF_EXACT_ROWS] */
    uint4 *chunks;
    int row_stride, tile_stride, chunk_stride;

    static constexpr __host__ __device__ int bytes(int n_tiles, int n_rows, int n_interleaved)
    {
        int n_chunks = n_interleaved ? n_interleaved * 32 * n_tiles : n_rows * (32 * n_tiles + 4);
        return 2 * n_tiles * RF_EXACT_ROWS * sizeof(float) + n_chunks * sizeof(uint4);
    }

    RF_METHOD rf_gemv_input(void *memory, int n_tiles, int n_interleaved)
        : scales((float *)memory), squares(scales + n_tiles * RF_EXACT_ROWS),
          chunks((uint4 *)(squares + n_tiles * RF_EXACT_ROWS)), row_stride(n_interleaved ? 4 : 32 * n_tiles + 4),
          tile_stride(32 * max(n_interleaved, 1)), chunk_stride(4 * max(n_interleaved, 1))
    {
    }
};

/* A lane's chunk of a tile. */
struct rf_input_chunk {
    rf_floats x, norm_weight;
};

/* `expert_tiles` divides by the number of tiles of an expert's down matrix. */
RF_DEVICE rf_input_chunk rf_load_input(const rf_gemv &gemv, rf_divisor expert_tiles, int row, int tile)
{
    if (const rf_f16_activations &x = gemv.matmul.x; x.data) {
        float s = gemv.matmul.mode == RF_STORE_F16 ? 1 : x.scales[row];
        uint4 halves = ((const uint4 *)(x.data + row * x.pitch))[32 * tile + rf_chunk_place(threadIdx.x % 32)];
        return {rf_to_floats(halves), {{s, s, s, s, s, s, s, s}}};
    }
    const float *x = gemv.x.data + row * gemv.x.n_cols;
    int n_cols = gemv.x.n_cols;
    if (gemv.kind == RF_GEMV_COMBINED) { /* each expert's part starts a new tile */
        int slot = min(tile / expert_tiles, gemv.routes.n_used), part_cols = gemv.matmul.outputs[1].weight.shape.n_cols;
        x += slot * part_cols;
        n_cols = slot < gemv.routes.n_used ? part_cols : n_cols - slot * part_cols;
        tile -= slot * expert_tiles.value;
    }
    int chunk = 32 * tile + threadIdx.x % 32;
    return {rf_load_floats(x, n_cols, chunk), rf_load_norm_weight(gemv.norm.weight, n_cols, chunk)};
}

/* Brings the tile's largest value near 2^14. NaNs and infinities stay, so that the caller can detect them. */
RF_DEVICE void rf_cast_input(const rf_gemv_input &to, int row, int tile, rf_input_chunk chunk, bool has_norm)
{
    int lane = threadIdx.x % 32;
    float *x = chunk.x.values, squares = 0, largest = 0;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++) {
        squares = fmaf(x[i], x[i], squares);
        x[i] *= chunk.norm_weight.values[i];
        largest = fmaxf(largest, fabsf(x[i]));
    }
    unsigned exponent = min(max(__reduce_max_sync(RF_ALL_LANES, __float_as_uint(largest)) >> 23, 32u), 254u) - 14;
    float inverse = __uint_as_float((254 - exponent) << 23);
    rf_chunk halves;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES / 2; i++)
        halves.pairs[i] = __floats2half2_rn(x[2 * i] * inverse, x[2 * i + 1] * inverse);
    to.chunks[row * to.row_stride + tile * to.tile_stride + lane % 8 * to.chunk_stride + lane / 8] = halves.bits();
    if (has_norm)
        squares = rf_warp_sum(squares);
    if (lane == 0) {
        to.scales[tile * RF_EXACT_ROWS + row] = __uint_as_float(exponent << 23);
        to.squares[tile * RF_EXACT_ROWS + row] = squares;
    }
}

/* A warp computes the norm's factor for one row. */
RF_DEVICE float rf_input_factor(const rf_gemv &gemv, const rf_gemv_input &input, int n_tiles, int row)
{
    if (!gemv.norm.weight)
        return 1;
    float squares = 0;
#pragma unroll 1
    for (int tile = threadIdx.x % 32; tile < n_tiles; tile += 32)
        squares += input.squares[tile * RF_EXACT_ROWS + row];
    return rsqrtf(__fdividef(rf_warp_sum(squares), gemv.x.n_cols) + gemv.norm.eps);
}
