/* matmul_int8.cuh: code shared by the two dense int8 kernels. A block computes tiles of 128 activation rows by one part
 * of the weights, a panel at a time. It may read rows past the end of x, whose buffer has room for halves. */
#pragma once

#include "backend/cuda/int8.cuh"
#include "backend/cuda/matmul.cuh"

constexpr int RF_INT8_TILE_ROWS = 128;

struct rf_int8_stage {
    char x[RF_INT8_TILE_ROWS * RF_PANEL_BYTES], weights[RF_INT8_TILE_OUTPUTS * RF_PANEL_BYTES];
};

void rf_matmul_int8_hopper(rf_gpu *gpu, const rf_gpu_matmul &matmul, const rf_int8_weights &weights);

/* The first row (x) and the part (y) of the index-th tile. Tiles go through bands of rows, so that those that run at
 * once share most of their operands in L2. */
RF_DEVICE int2 rf_place_tile(int index, int tile_rows, int n_rows, int n_parts)
{
    constexpr int BAND_ROWS = 2048;
    int per_band = BAND_ROWS / tile_rows * n_parts, first_row = index / per_band * BAND_ROWS;
    int height = RF_CEIL_DIV(min(n_rows - first_row, BAND_ROWS), tile_rows);
    return {first_row + index % per_band % height * tile_rows, index % per_band / height};
}

RF_DEVICE void rf_add_quad(float *to, float4 value)
{
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y), "f"(value.z),
                 "f"(value.w));
#else
    float4 old = *(float4 *)to;
    *(float4 *)to = {old.x + value.x, old.y + value.y, old.z + value.z, old.w + value.w};
#endif
}

/* The epilogue of a warp's sums for 16 rows and 16 N outputs, which start `offset` outputs into a part. */
template <int N> struct rf_int8_epilogue {
    const rf_gpu_matmul &matmul;
    const rf_matmul_output *output;
    int col;
    float4 scales[N];

    RF_METHOD rf_int8_epilogue(const rf_gpu_matmul &matmul, const rf_int8_weights &weights, int part, int offset)
        : matmul(matmul)
    {
        offset += threadIdx.x % 4 * 4;
#pragma unroll
        for (int n = 0; n < N; n++)
            scales[n] = *(const float4 *)(weights.scales + part * RF_INT8_TILE_OUTPUTS + offset + 16 * n);
        part += weights.first_part;
        output = &rf_find_output(matmul, RF_INT8_TILE_OUTPUTS / RF_TILE_ROWS, part);
        col = part * RF_INT8_TILE_OUTPUTS + offset;
    }

    RF_METHOD void store(const int (&sums)[2 * N][4], int first_row) const
    {
        int row = first_row + threadIdx.x % 32 / 4, n_rows = matmul.x.n_rows;
        if (matmul.mode == RF_STORE_F16) {
            for_each_quad(sums, row, [&, out = (half *)output->out](int, size_t at, int, float4 y) {
                *(uint2 *)(out + at) = {rf_pack_f16(y.x, y.y), rf_pack_f16(y.z, y.w)};
            });
            return;
        }
        float scale = output->scale, *out = (float *)output->out;
        float factors[] = {matmul.x.scales[min(row, n_rows - 1)] * scale,
                           matmul.x.scales[min(row + 8, n_rows - 1)] * scale};
        const float *bias = output->bias;
        for_each_quad(sums, row, [&](int r, size_t at, int first_col, float4 y) {
            y = {y.x * factors[r], y.y * factors[r], y.z * factors[r], y.w * factors[r]};
            if (bias) {
                float4 b = *(const float4 *)(bias + first_col);
                y = {fmaf(b.x, scale, y.x), fmaf(b.y, scale, y.y), fmaf(b.z, scale, y.z), fmaf(b.w, scale, y.w)};
            }
            if (matmul.mode == RF_ADD)
                rf_add_quad(out + at, y);
            else
                *(float4 *)(out + at) = y;
        });
    }

    /* Calls write(r, index in the output, column, four scaled sums) for rows `row` + 8 r. */
    template <typename Write> RF_METHOD void for_each_quad(const int (&sums)[2 * N][4], int row, Write write) const
    {
        int pitch = output->pitch;
#pragma unroll
        for (int n = 0; n < N; n++)
#pragma unroll
            for (int r = 0; r < 2; r++)
                if (col + 16 * n < pitch && row + 8 * r < matmul.x.n_rows)
                    write(r, (size_t)(row + 8 * r) * pitch + col + 16 * n, col + 16 * n,
                          {sums[2 * n][2 * r] * scales[n].x, sums[2 * n][2 * r + 1] * scales[n].y,
                           sums[2 * n + 1][2 * r] * scales[n].z, sums[2 * n + 1][2 * r + 1] * scales[n].w});
    }
};
