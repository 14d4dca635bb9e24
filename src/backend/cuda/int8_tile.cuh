/* int8_tile.cuh: a warp converts a weight tile (tiles.cuh) to the int8 form (int8.cuh), in its registers. */
#pragma once

#include "backend/cuda/int8.cuh"
#include "backend/cuda/matmul.cuh"

/* A lane's segments of rows 2 g and 2 g + 1. Arithmetic is in f16, whose rounding is a twentieth of int8's. */
struct rf_rotated_tile {
    static constexpr int N_PAIRS = RF_SEGMENT_VALUES / 2;
    half2 pairs[2][N_PAIRS];

    /* What the transform multiplies values by. It lifts small weights clear of f16's subnormals, but NVFP4's values are
     * large until the matrix's own scale is applied. */
    static RF_METHOD float gain(const rf_gpu_weight &weight)
    {
        return weight.tile_type == RF_NVFP4 && weight.scales ? 1 : RF_HADAMARD_GAIN * RF_MAX_DIVISOR;
    }

    RF_METHOD void load(const rf_gpu_weight &weight, const uint8_t *tile, const rf_f16_activations &x, int tile_col)
    {
        uint32_t a[16][4];
        rf_load_fragments(a, weight, tile);
        int first_col = tile_col * RF_TILE_COLS + threadIdx.x % 4 * RF_SEGMENT_VALUES;
        const uint4 *factors = (const uint4 *)(x.column_factors + x.pitch + first_col);
#pragma unroll
        for (int c = 0; c < RF_SEGMENT_CHUNKS; c++) {
            uint4 chunk = factors[c];
            uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t &pair = a[2 * c + i / 4][i % 4];
                pair = rf_half2_bits(__hmul2_rn(rf_half2_from_bits(pair), rf_half2_from_bits(words[i / 2])));
            }
        }
        transform_across_lanes(a, gain(weight) / RF_HADAMARD_GAIN, threadIdx.x % 32);
        transform_registers(pairs[0]);
        transform_registers(pairs[1]);
    }

    /* The largest magnitudes of the two rows. A NaN counts as the largest. */
    RF_METHOD half2 largest() const
    {
        half2 of_row[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            half2 chains[2] = {};
#pragma unroll
            for (int i = 0; i < N_PAIRS; i++)
                chains[i % 2] = __hmax2_nan(chains[i % 2], __habs2(pairs[r][i]));
            of_row[r] = __hmax2_nan(chains[0], chains[1]);
        }
        half2 both = __hmax2_nan(__lows2half2(of_row[0], of_row[1]), __highs2half2(of_row[0], of_row[1]));
        both = __hmax2_nan(both, __shfl_xor_sync(RF_ALL_LANES, both, 1));
        return __hmax2_nan(both, __shfl_xor_sync(RF_ALL_LANES, both, 2));
    }

    /* The factor that takes `largest` to just under RF_INT8_MAX. */
    static RF_METHOD half factor_for(half largest)
    {
        return __hmin_nan(__float2half_rz(__fdividef(RF_INT8_MAX, __half2float(largest))), __float2half(32768));
    }

    /* Values [4 i, 4 i + 4) of row r, times `factor`, as bytes. The low byte of the half 1536 + n is n. */
    RF_METHOD uint32_t word(int r, int i, half factor) const
    {
        half2 times = __half2half2(factor), bias = __float2half2_rn(1536);
        return __byte_perm(rf_half2_bits(__hfma2(pairs[r][2 * i], times, bias)),
                           rf_half2_bits(__hfma2(pairs[r][2 * i + 1], times, bias)), 0x6420);
    }

    /* The transform acts on each bit of a column's index separately. An MMA's 16 columns differ in bits 0, 1, 6 and 7,
     * so a product with a matrix of signs does those. Its results land where their inputs were. */
    RF_METHOD void transform_across_lanes(const uint32_t (&a)[16][4], float magnitude, int lane)
    {
        auto entry = [&](int k, int n) { return __popc(k & n) % 2 ? -magnitude : magnitude; };
        asm volatile("" : "+r"(lane)); /* as in rf_load_fragments */
        uint32_t b[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int k = i % 2 * 8 + lane % 4 * 2, n = i / 2 * 8 + lane / 4;
            b[i / 2][i % 2] = rf_pack_f16(entry(k, n), entry(k + 1, n));
        }
#pragma unroll
        for (int i = 0; i < N_PAIRS; i += 2) {
#pragma unroll
            for (int n = 0; n < 2; n++) {
                uint32_t c[2] = {};
                rf_mma_f16(c, a[i / 2], b[n][0], b[n][1]);
                pairs[0][i + n] = rf_half2_from_bits(c[0]);
                pairs[1][i + n] = rf_half2_from_bits(c[1]);
            }
        }
    }

    /* Bits 2 to 5. */
    static RF_METHOD void transform_registers(half2 (&row)[N_PAIRS])
    {
#pragma unroll
        for (int gap = 2; gap < N_PAIRS; gap *= 2)
#pragma unroll
            for (int i = 0; i < N_PAIRS; i++)
                if (!(i & gap)) {
                    half2 sum = __hadd2(row[i], row[i | gap]);
                    row[i | gap] = __hsub2(row[i], row[i | gap]);
                    row[i] = sum;
                }
    }
};
