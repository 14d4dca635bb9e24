/* codes.cuh: turns the codes of each kind of weight into halves, before any scale.
 *
 * An integer n becomes a half without a conversion instruction: placed in the low bits of 1024.0 it gives 1024 + n, and
 * four bits higher in 64.0 it gives 64 + n. One subtraction then centres two codes. A RAW code is placed in the low
 * bits of zero instead, and is not centred; see gemv_tile.cuh. */
#pragma once

#include "backend/cuda/chunk.cuh"
#include "backend/cuda/tiles.cuh"
#include "format/codebooks.h"

/* The codebooks, with a byte for each value. */
template <int N_ENTRIES, int N_WORDS> struct alignas(8) rf_grid {
    uint32_t entries[N_ENTRIES][N_WORDS];
};

template <int N_WORDS, int N_ENTRIES, int N_LEVELS>
static constexpr rf_grid<N_ENTRIES, N_WORDS> rf_build_grid(const int (&picks)[N_ENTRIES], const int (&levels)[N_LEVELS])
{
    rf_grid<N_ENTRIES, N_WORDS> grid = {};
    int n_bits = 4 / N_WORDS;
    for (int entry = 0; entry < N_ENTRIES; entry++)
        for (int i = 0; i < 4 * N_WORDS; i++)
            grid.entries[entry][i / 4] |= levels[picks[entry] >> i * n_bits & ((1 << n_bits) - 1)] << i % 4 * 8;
    return grid;
}

static __device__ const rf_grid<2048, 2> rf_iq1_grid = rf_build_grid<2>(RF_IQ1_GRID, {0, 8, 16});
static __device__ const rf_grid<256, 2> rf_iq2_xxs_grid = rf_build_grid<2>(RF_IQ2_XXS_GRID, RF_IQ2_LEVELS);
static __device__ const rf_grid<512, 2> rf_iq2_xs_grid = rf_build_grid<2>(RF_IQ2_XS_GRID, RF_IQ2_LEVELS);
static __device__ const rf_grid<1024, 2> rf_iq2_s_grid = rf_build_grid<2>(RF_IQ2_S_GRID, RF_IQ2_LEVELS);
static __device__ const rf_grid<256, 1> rf_iq3_xxs_grid = rf_build_grid<1>(RF_IQ3_XXS_GRID, RF_IQ3_XXS_LEVELS);
static __device__ const rf_grid<512, 1> rf_iq3_s_grid = rf_build_grid<1>(RF_IQ3_S_GRID, RF_IQ3_S_LEVELS);

/* (bits & mask) | rest, in one instruction. */
RF_DEVICE uint32_t rf_mask_into(uint32_t bits, uint32_t mask, uint32_t rest)
{
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

RF_DEVICE half2 rf_subtract(uint32_t pair, int amount)
{
    return __hsub2(rf_half2_from_bits(pair), __float2half2_rn((float)amount));
}

/* __byte_perm, except that bit 3 of a selector's nibble fills the byte with its own top bit. */
RF_DEVICE uint32_t rf_permute(uint32_t low, uint32_t high, uint32_t selectors)
{
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

/* The same for a constant table. threadIdx.z is 0 in these kernels. It keeps `low` in a register, which the compiler
 * would otherwise fill again for every use. */
RF_DEVICE uint32_t rf_look_up(uint32_t low, uint32_t high, uint32_t selectors)
{
    return rf_permute(low | threadIdx.z, high, selectors);
}

/* Moves bit i of a nibble to bit `to` of byte i. */
RF_DEVICE uint32_t rf_spread(uint32_t bits, int nibble, int to)
{
    int in_place = to >= 4 ? nibble % 2 * 4 : 0; /* which saves a shift */
    return (bits >> (4 * nibble - in_place) & 15 << in_place) * (0x00204081u << (to - in_place)) & 0x01010101u << to;
}

/* Converts eight unsigned bytes to halves and subtracts `centre`. */
template <bool RAW = false> RF_DEVICE rf_chunk rf_chunk_of_bytes(uint32_t first, uint32_t second, int centre)
{
    rf_chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t pair = __byte_perm(i < 2 ? first : second, RAW ? 0 : 0x64646464, i % 2 ? 0x4342 : 0x4140);
        chunk.pairs[i] = RAW ? rf_half2_from_bits(pair) : rf_subtract(pair, 1024 + centre);
    }
    return chunk;
}

/* Eight magnitudes, negated where `signs` has a bit set. */
template <bool RAW> RF_DEVICE rf_chunk rf_chunk_of_magnitudes(uint2 magnitudes, uint32_t signs)
{
    rf_chunk chunk = rf_chunk_of_bytes(magnitudes.x, magnitudes.y, 0);
#pragma unroll
    for (int i = 0; i < 4; i++) /* the multiplication moves bit 2 i to 15 and bit 2 i + 1 to 31 */
        chunk.pairs[i] = rf_half2_from_bits(
            RAW ? __byte_perm(i < 2 ? magnitudes.x : magnitudes.y, rf_spread(signs, i / 2, 7), i % 2 ? 0x7362 : 0x5140)
                : rf_half2_bits(chunk.pairs[i]) ^ (signs * (0x40008000u >> 2 * i) & 0x80008000));
    return chunk;
}

template <typename Grid> RF_DEVICE uint2 rf_iq2_entry(const Grid &grid, unsigned entry)
{
    return __ldg((const uint2 *)grid.entries[entry]);
}

template <typename Grid> RF_DEVICE uint2 rf_iq3_entries(const Grid &grid, unsigned first, unsigned second)
{
    return {__ldg(grid.entries[first]), __ldg(grid.entries[second])};
}

/* The IQ4 levels that eight nibbles select. The first eight levels are negative and the rest positive, and all their
 * magnitudes are below 128. So a look-up in the wrong half of them gives 0. */
template <bool RAW> RF_DEVICE rf_chunk rf_chunk_of_iq4(uint32_t nibbles)
{
    constexpr int levels[16] = RF_IQ4_LEVELS;
    uint32_t table[4] = {}, bytes[2];
#pragma unroll
    for (int i = 0; i < 16; i++)
        table[i / 4] |= (uint32_t)(i < 8 ? -levels[i] : levels[i]) << i % 4 * 8;
#pragma unroll
    for (int i = 0; i < 2; i++)
        bytes[i] = 0x80808080 - rf_look_up(table[0], table[1], nibbles >> 16 * i) +
                   rf_look_up(table[2], table[3], (nibbles ^ 0x88888888) >> 16 * i);
    return rf_chunk_of_bytes<RAW>(bytes[0], bytes[1], 128);
}

/* Eight times an IQ1 entry's values, shifted by 1 or -1. */
RF_DEVICE rf_chunk rf_chunk_of_iq1(int low, int high)
{
    uint2 levels = __ldg((const uint2 *)rf_iq1_grid.entries[low | (high & 7) << 8]);
    uint32_t shift = high & 8 ? 0 : 0x02020202;
    return rf_chunk_of_bytes(levels.x + shift, levels.y + shift, 9);
}

/* Bytes 2 i and 2 i + 1 as the high bytes of two halves. */
RF_DEVICE uint32_t rf_high_bytes(uint32_t bytes, int i)
{
    return __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
}

/* As halves, the 4-bit floats differ only in their high byte, so one byte permutation looks up four magnitudes. */
RF_DEVICE rf_chunk rf_chunk_of_fp4(uint32_t word)
{
    rf_chunk chunk;
#pragma unroll
    for (int quad = 0; quad < 2; quad++) {
        uint32_t magnitudes = rf_look_up(0x3E3C3800, 0x46444240, (word & 0x77777777) >> 16 * quad);
        uint32_t bytes = rf_mask_into(word << (7 - rf_fp4_sign_place(4 * quad)), 0x80808080, magnitudes);
        chunk.pairs[2 * quad] = rf_half2_from_bits(rf_high_bytes(bytes, 0));
        chunk.pairs[2 * quad + 1] = rf_half2_from_bits(rf_high_bytes(bytes, 1));
    }
    return chunk;
}

/* E4M3 values over 256: the exponent moves down one bit, which keeps subnormals right too. */
RF_DEVICE rf_chunk rf_chunk_of_fp8(uint32_t first, uint32_t second)
{
    rf_chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t pair = rf_high_bytes(i < 2 ? first : second, i % 2);
        chunk.pairs[i] = rf_half2_from_bits(rf_mask_into(pair >> 1, 0x3F803F80, pair & 0x80008000));
    }
    return chunk;
}

/* A digit, minus 1, of the base-3 fractions in bytes 0 and 2. Each multiplication by 3 carries the next digit out of
 * the byte, into the bits that count 1 and 2 in the half 4.0. */
RF_DEVICE half2 rf_trit_pair(uint32_t fractions, int digit)
{
#pragma unroll
    for (int i = 0; i < RF_TRITS_PER_BYTE; i++)
        if (i <= digit)
            fractions = (fractions & 0x00FF00FF) * 3;
    return rf_subtract(rf_mask_into(fractions, 0x03000300, 0x44004400), 5);
}
