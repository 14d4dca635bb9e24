/* matmul.cuh: code shared by the GEMV and the tiled kernel, which both multiply directly from weight tiles. */
#pragma once

#include "backend/cuda/decode.cuh"
#include "backend/cuda/matmul.h"

/* A grid covers the outputs in order, each in parts of `part_rows` rows of tiles. Returns the number of parts. */
static inline int rf_count_parts(const rf_gpu_matmul *matmul, int part_rows)
{
    int n_parts = 0;
    for (int i = 0; i < matmul->n_outputs; i++)
        n_parts += RF_CEIL_DIV(matmul->outputs[i].weight.n_tile_rows, part_rows);
    return n_parts;
}

/* Returns the output that `part` belongs to, and makes `part` relative to that output's first part. */
RF_DEVICE const rf_matmul_output &rf_find_output(const rf_gpu_matmul &matmul, int part_rows, int &part)
{
    const rf_matmul_output *output = matmul.outputs;
    for (; part >= RF_CEIL_DIV(output->weight.n_tile_rows, part_rows); output++)
        part -= RF_CEIL_DIV(output->weight.n_tile_rows, part_rows);
    return *output;
}

RF_DEVICE float rf_matrix_scale(const rf_gpu_weight &weight, int matrix)
{
    return weight.scales ? __ldg(weight.scales + matrix) : 1;
}

/* The warp's index, in a form that the compiler knows to be warp-uniform. */
RF_DEVICE int rf_warp_index()
{
    return __shfl_sync(RF_ALL_LANES, threadIdx.x / 32, 0);
}

/* A warp prefetches a tile into L2. */
RF_DEVICE void rf_prefetch_tile(const uint8_t *tile, int bytes, int lane)
{
#pragma unroll 1
    for (int at = 64 * lane; at < bytes; at += 64 * 32)
        rf_prefetch(tile + at);
}

/* sums[i] += chunk c of a tile times the i-th group of eight activation rows. Lane 4 g + t reads row g of each group:
 * rows[i] points to the tile's columns in that row, plus t chunks. Its next chunk is `stride` later. */
template <int N>
RF_DEVICE void rf_multiply_chunk(float (&sums)[N][4], const uint4 *const (&rows)[N], int stride, int c, uint4 even,
                                 uint4 odd)
{
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint4 x = rows[i][stride * c];
        rf_mma_f16(sums[i], {even.x, odd.x, even.y, odd.y}, x.x, x.y);
        rf_mma_f16(sums[i], {even.z, odd.z, even.w, odd.w}, x.z, x.w);
    }
}

template <rf_type TYPE, int N>
RF_DEVICE void rf_multiply_tile(float (&sums)[N][4], const uint8_t *tile, const uint4 *const (&rows)[N], int lane,
                                int stride = 4)
{
    rf_decode_tile<TYPE>(tile, lane,
                         [&](int c, uint4 even, uint4 odd) { rf_multiply_chunk(sums, rows, stride, c, even, odd); });
}

/* A whole tile as the A fragments of rf_multiply_tile, so that the code that uses them is not repeated for each type.
 */
RF_DEVICE void rf_load_fragments(uint32_t (&a)[2 * RF_SEGMENT_CHUNKS][4], const rf_gpu_weight &weight,
                                 const uint8_t *tile)
{
    /* The empty asm stops the compiler from keeping every type's offsets in registers across the caller's loop. */
    int lane = threadIdx.x % 32;
    asm volatile("" : "+r"(lane));
    rf_with_type(weight.tile_type, [&](auto tag) {
        rf_decode_tile<decltype(tag)::type, true>(tile, lane, [&](int c, uint4 even, uint4 odd) {
            a[2 * c][0] = even.x, a[2 * c][1] = odd.x, a[2 * c][2] = even.y, a[2 * c][3] = odd.y;
            a[2 * c + 1][0] = even.z, a[2 * c + 1][1] = odd.z, a[2 * c + 1][2] = even.w, a[2 * c + 1][3] = odd.w;
        });
    });
}

/* The activation row whose products with weight rows 2 g and 2 g + 1 are sums[i / 2][i % 2] and [i % 2 + 2]. */
RF_DEVICE int rf_row_of_sums(int i, int lane)
{
    return i / 2 * 8 + lane % 4 * 2 + i % 2;
}

/* The epilogue for columns `col` (even) and `col` + 1 of an output row. `scale` is the scale of its activation row. */
RF_DEVICE void rf_store_pair(const rf_gpu_matmul &matmul, const rf_matmul_output &output, int row, float scale, int col,
                             float first, float second)
{
    size_t at = (size_t)row * output.pitch + col;
    if (matmul.mode == RF_STORE_F16) {
        *(half2 *)((half *)output.out + at) = __floats2half2_rn(first, second);
        return;
    }
    float *out = (float *)output.out + at, sums[] = {first, second};
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (col + i < output.weight.shape.n_rows) {
            float value = output.scale * fmaf(sums[i], scale, output.bias ? output.bias[col + i] : 0);
            if (matmul.mode == RF_ADD)
                atomicAdd(out + i, value); /* no other thread adds here; the atomic avoids waiting for a load */
            else
                out[i] = value;
        }
}
