/* int8.cuh: the int8 form of a matmul's operands.
 *
 * A few channels of a model's activations are far larger than the rest, and would take the whole range of a scale. Two
 * steps even them out, leave the product as it was, and need no calibration data:
 *
 *   1. A column of the activations is multiplied by a factor, and that of the weights by its inverse (SmoothQuant,
 * arXiv 2211.10438). The factors come from the step's own rows.
 *   2. Each block of 256 columns of both gets a Walsh-Hadamard transform (QuaRot, arXiv 2404.00456). The factors' signs
 *      keep a constant block from becoming one large value.
 *
 * A matrix is stored as PANELS of 128 columns, [n_cols / 128][n_rows][128], so that a panel's rows load as a plain
 * copy. Within a row, UNIT u of 16 bytes is at u ^ (row % 8), which is the swizzle that wgmma and ldmatrix need. Unit 4
 * j + t of a block has chunks 2 j and 2 j + 1 of its segment t (tiles.cuh). */
#pragma once

#include "backend/cuda/chunk.cuh"
#include "backend/cuda/matmul.h"

constexpr int RF_PANEL_BYTES = 128;
constexpr float RF_INT8_MAX = 127;
constexpr float RF_INT8_UNIT = 32; /* an activation is its row's scale times its byte over this, so at most 4 scales */
constexpr float RF_HADAMARD_GAIN = 16; /* of the transform without its normalising factor */
constexpr float RF_MAX_DIVISOR = 16;

/* The integers near this float differ from it only in their low bits. */
constexpr float RF_INTEGER_BIAS = 0x1.8p23f;

/* Moves a factor of `divisor` from a column's activations to its weights. The weights' factors are at most 1, so that
 * they cannot overflow. The signs are a bent function of the column, whose own transform is flat. */
RF_DEVICE void rf_store_column_factors(const rf_f16_activations &x, int col, float divisor)
{
    float factor = fminf(fmaxf(divisor, 0.5f), RF_MAX_DIVISOR) / RF_MAX_DIVISOR;
    half of_weights = __float2half(__popc(col & col >> 1 & 0x55) % 2 ? -factor : factor);
    ((half *)x.column_factors)[col] = __float2half(1 / __half2float(of_weights));
    ((half *)x.column_factors)[x.pitch + col] = of_weights;
}

/* The byte offset of a unit, numbered along the whole row. */
RF_DEVICE size_t rf_unit_offset(int n_rows, int row, int unit)
{
    return ((size_t)(unit / 8) * n_rows + row) * RF_PANEL_BYTES + ((unit ^ row) & 7) * 16;
}

/* Both steps, for a block of activations of which each lane has one chunk. */
RF_DEVICE void rf_transform_chunks(rf_floats &x, const rf_f16_activations &out, int chunk)
{
    rf_floats factors = rf_to_floats(((const uint4 *)out.column_factors)[chunk]);
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++)
        x.values[i] *= factors.values[i];
    rf_butterflies(x, 32);
}

RF_DEVICE void rf_store_int8_chunk(const rf_f16_activations &out, int row, int chunk, const rf_floats &x, float factor)
{
    uint32_t pairs[RF_CHUNK_VALUES / 2];
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES / 2; i++)
        pairs[i] = __byte_perm(__float_as_uint(fmaf(x.values[2 * i], factor, RF_INTEGER_BIAS)),
                               __float_as_uint(fmaf(x.values[2 * i + 1], factor, RF_INTEGER_BIAS)), 0x40);
    int unit = chunk / 32 * 16 + chunk % 8 / 2 * 4 + chunk / 8 % 4;
    *(uint2 *)((char *)out.data + rf_unit_offset(out.n_rows, row, unit) +
               chunk % 2 * 8) = {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}

/* c += a b for a [16, 32] and b [32, 8]. The fragments are those of kernel.cuh, with four bytes for two halves. */
RF_DEVICE void rf_mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* A slice of a dense matmul's weights in int8. The outputs follow each other, each in PARTS of RF_INT8_TILE_OUTPUTS
 * rows. Row 4 t + 2 n + i of every 16 is stored as row 8 n + 2 t + i, so that a lane's sums are adjacent outputs. */
struct rf_int8_weights {
    char *panels;
    float *scales; /* of each row, over RF_INT8_UNIT */
    int first_part, n_parts;

    __host__ __device__ int n_rows() const
    {
        return n_parts * RF_INT8_TILE_OUTPUTS;
    }
};

void rf_requantise(rf_gpu *gpu, const rf_int8_weights &out, const rf_gpu_matmul &matmul);
