/* decode.cuh: dequantises the segments of a weight tile (tiles.cuh), to halves for the tensor cores or to exact floats.
 *
 * An integer n becomes a half without a conversion instruction: placed in the low bits of 1024.0 it gives 1024 + n, and
 * four bits higher in 64.0 it gives 64 + n. One subtraction then centres two codes, and one multiply-add scales
 * them. */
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

/* Converts eight unsigned bytes to halves and subtracts `centre`. */
RF_DEVICE rf_chunk rf_chunk_of_bytes(uint32_t first, uint32_t second, int centre)
{
    rf_chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunk.pairs[i] =
            rf_subtract(__byte_perm(i < 2 ? first : second, 0x64646464, i % 2 ? 0x4342 : 0x4140), 1024 + centre);
    return chunk;
}

/* Eight magnitudes, negated where `signs` has a bit set. The multiplication moves bit 2 i to 15 and bit 2 i + 1 to
 * 31. */
RF_DEVICE rf_chunk rf_chunk_of_magnitudes(uint32_t first, uint32_t second, uint32_t signs)
{
    rf_chunk chunk = rf_chunk_of_bytes(first, second, 0);
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunk.pairs[i] =
            rf_half2_from_bits(rf_half2_bits(chunk.pairs[i]) ^ (signs * (0x40008000u >> 2 * i) & 0x80008000));
    return chunk;
}

template <typename Grid> RF_DEVICE rf_chunk rf_chunk_of_iq2(const Grid &grid, int entry, uint32_t signs)
{
    uint2 magnitudes = __ldg((const uint2 *)grid.entries[entry]);
    return rf_chunk_of_magnitudes(magnitudes.x, magnitudes.y, signs);
}

template <typename Grid> RF_DEVICE rf_chunk rf_chunk_of_iq3(const Grid &grid, int first, int second, uint32_t signs)
{
    return rf_chunk_of_magnitudes(__ldg(grid.entries[first]), __ldg(grid.entries[second]), signs);
}

/* The IQ4 levels, plus 128, that the low four nibbles select. */
RF_DEVICE uint32_t rf_iq4_bytes(uint32_t nibbles)
{
    constexpr int levels[16] = RF_IQ4_LEVELS;
    uint32_t table[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        table[i / 4] |= (uint32_t)(levels[i] + 128) << i % 4 * 8;
    uint32_t low = __byte_perm(table[0], table[1], nibbles), high = __byte_perm(table[2], table[3], nibbles);
    return __byte_perm(low, high, rf_mask_into(nibbles >> 1, 0x4444, 0x3210));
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
        uint32_t magnitudes = __byte_perm(0x3E3C3800, 0x46444240, word >> 16 * quad);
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

/* `Words` is any type that gives the segment's words by index: an array of registers, or a view of the tile. */
template <rf_type TYPE, typename Words> struct rf_gemv_segment {
    static constexpr rf_tile_layout layout = rf_layout_of(TYPE);
    static constexpr int LOW = layout.low_bits, HIGH = layout.high_bits;
    static constexpr int CENTRE = TYPE == RF_Q2_0 || TYPE == RF_PQ2_0 ? 1 : (1 << (LOW + HIGH)) / 2;

    Words words;
    uint32_t base, extra;

    RF_METHOD void read_header(const uint8_t *tile, int row, int t)
    {
        constexpr int N_WORDS = layout.header_words(), START = layout.codes_bytes();
        const uint32_t *header = (const uint32_t *)(tile + START) + row * N_WORDS;
        int bit = layout.base_bits + t * layout.extra_bits;
        base = layout.base_bits ? __ldg(header) : 0;
        extra = layout.extra_bits ? __ldg(header + bit / 32) : 0;
        if constexpr (layout.has_two_bases)
            base >>= t / 2 * 16;
        if constexpr (layout.extra_bits == 8 || layout.extra_bits == 16)
            extra >>= bit % 32;
        else if constexpr (layout.extra_bits % 32 != 0)
            extra = __funnelshift_r(extra, __ldg(header + (bit + layout.extra_bits - 1) / 32), bit);
    }

    /* The index-th field of `n_bits`, counting from word `first`. */
    RF_METHOD int field(int first, int index, int n_bits) const
    {
        return rf_bit_field(words[first + index * n_bits / 32], index % (32 / n_bits), n_bits);
    }

    /* The word of a plane that holds `quad`, shifted so that the quad starts at bit `to`. */
    RF_METHOD uint32_t plane(int first, int n_bits, int quad, int to) const
    {
        int place = rf_plane_place(n_bits, quad), from = place % 32;
        uint32_t word = words[first + place / 32];
        return from > to ? word >> (from - to) : word << (to - from);
    }

    RF_METHOD rf_chunk plane_codes(int c) const
    {
        rf_chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int quad = 2 * c + i / 2, lift = i % 2 * 4;
            uint32_t ones = 0x10001u << lift, pair = lift ? 0x54005400 : 0x64006400;
            pair = rf_mask_into(plane(0, LOW, quad, 0), ones * ((1 << LOW) - 1), pair);
            if constexpr (HIGH > 0)
                pair = rf_mask_into(plane(2 * LOW, HIGH, quad, LOW), ones * ((1 << HIGH) - 1) << LOW, pair);
            chunk.pairs[i] = rf_subtract(pair, (1024 >> lift) + CENTRE);
        }
        return chunk;
    }

    /* Chunk c of Q1_0, with the values `magnitude` and -`magnitude`. */
    RF_METHOD rf_chunk signed_copies(int c, half2 magnitude) const
    {
        rf_chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; i++)
            chunk.pairs[i] =
                rf_half2_from_bits((words[c / 4] << (c % 4 * 4 + i) & 0x80008000) ^ rf_half2_bits(magnitude));
        return chunk;
    }

    RF_METHOD rf_chunk trits(int c) const
    {
        rf_chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int pair = 4 * c + i, byte_pair = pair / RF_TRITS_PER_BYTE;
            uint32_t fractions = pair < RF_TRIT_PAIRS_IN_WORDS ? words[byte_pair / 2] >> byte_pair % 2 * 8
                                                               : (extra & 255) * (9 << 16 | 1);
            chunk.pairs[i] = rf_trit_pair(fractions, pair % RF_TRITS_PER_BYTE);
        }
        return chunk;
    }

    /* Chunk c before scaling. The values have few bits, so they are exact. */
    RF_METHOD rf_chunk codes(int c) const
    {
        if constexpr (LOW > 0)
            return plane_codes(c);
        else if constexpr (TYPE == RF_Q1_0)
            return signed_copies(c, __float2half2_rn(1));
        else if constexpr (TYPE == RF_PTQ1_0)
            return trits(c);
        else if constexpr (TYPE == RF_MXFP4 || TYPE == RF_NVFP4)
            return rf_chunk_of_fp4(words[c]);
        else if constexpr (TYPE == RF_FP8)
            return rf_chunk_of_fp8(words[2 * c], words[2 * c + 1]);
        else if constexpr (TYPE == RF_IQ1_M)
            return rf_chunk_of_iq1(field(0, c, 8), field(2, c, 4));
        else if constexpr (TYPE == RF_Q8_0)
            return rf_chunk_of_bytes(words[2 * c], words[2 * c + 1], 128);
        else if constexpr (TYPE == RF_IQ4_NL || TYPE == RF_IQ4_XS)
            return rf_chunk_of_bytes(rf_iq4_bytes(words[c]), rf_iq4_bytes(words[c] >> 16), 128);
        else if constexpr (TYPE == RF_IQ2_XXS)
            return rf_chunk_of_iq2(rf_iq2_xxs_grid, field(c / 4 * 2, c % 4, 8), even_signs(words[c / 4 * 2 + 1], c));
        else if constexpr (TYPE == RF_IQ2_XS)
            return rf_chunk_of_iq2(rf_iq2_xs_grid, field(0, c, 16) & 511, even_signs(field(0, c, 16) >> 9, 0));
        else if constexpr (TYPE == RF_IQ2_S)
            return rf_chunk_of_iq2(rf_iq2_s_grid, index(c, 2), field(2, c, 8));
        else if constexpr (TYPE == RF_IQ3_XXS)
            return rf_chunk_of_iq3(rf_iq3_xxs_grid, index(2 * c, 0), index(2 * c + 1, 0),
                                   even_signs(words[4 + c / 4], c));
        else
            return rf_chunk_of_iq3(rf_iq3_s_grid, index(2 * c, 1), index(2 * c + 1, 1), field(4, c, 8));
    }

    /* The i-th codebook index: a low byte, with `n_high_bits` from the header above it. */
    RF_METHOD int index(int i, int n_high_bits) const
    {
        return field(0, i, 8) | rf_bit_field(extra, i, n_high_bits) << 8;
    }

    static RF_METHOD uint32_t even_signs(uint32_t sevens, int c)
    {
        uint32_t signs = rf_bit_field(sevens, c % 4, 7);
        return signs | (__popc(signs) & 1) << 7;
    }

    /* The scale of chunk c, and its minimum if the type has one. */
    RF_METHOD float2 scale(int c) const
    {
        float2 d = __half22float2(rf_half2_from_bits(base));
        int k = c / 2, j = c / 4; /* the chunk's group of 16, and of 32 */
        auto part = [&](int i, int n_bits) { return rf_bit_field(extra, i, n_bits); };
        if constexpr (TYPE == RF_Q4_1 || TYPE == RF_Q5_1)
            return __half22float2(rf_half2_from_bits(words[2 * (LOW + HIGH) + j]));
        else if constexpr (layout.has_two_bases)
            return {d.x};
        else if constexpr (TYPE == RF_Q2_0)
            return {__low2float(rf_half2_from_bits(extra))};
        else if constexpr (TYPE == RF_MXFP4)
            return {__uint_as_float((uint32_t)part(j, 8) << 23)};
        else if constexpr (TYPE == RF_NVFP4)
            return {256 * __low2float(rf_half2_from_bits(part(k, 8) << 7))};
        else if constexpr (TYPE == RF_FP8)
            return {256 * __uint_as_float(extra)};
        else if constexpr (TYPE == RF_IQ1_M)
            return {d.x / 8 * (1 + 2 * part(k, 3))};
        else if constexpr (layout.base_bits == 0)
            return {__low2float(rf_half2_from_bits(extra >> 16 * j))};
        else if constexpr (TYPE == RF_Q2_K)
            return {d.x * part(2 * k, 4), -d.y * part(2 * k + 1, 4)};
        else if constexpr (TYPE == RF_Q3_K)
            return {d.x * (part(k, 6) - 32)};
        else if constexpr (TYPE == RF_Q4_K || TYPE == RF_Q5_K)
            return {d.x * part(2 * j, 6), -d.y * part(2 * j + 1, 6)};
        else if constexpr (TYPE == RF_Q6_K)
            return {d.x * (part(k, 8) - 128)};
        else if constexpr (TYPE == RF_IQ4_XS)
            return {d.x * (part(j, 6) - 32)};
        else if constexpr (TYPE == RF_IQ2_XXS)
            return {d.x / 8 * (1 + 2 * field(2 * j + 1, 7, 4))};
        else if constexpr (TYPE == RF_IQ2_XS)
            return {d.x / 8 * (1 + 2 * part(k, 4))};
        else if constexpr (TYPE == RF_IQ2_S)
            return {d.x / 8 * (1 + 2 * part(4 + k, 4))};
        else if constexpr (TYPE == RF_IQ3_XXS)
            return {d.x / 4 * (1 + 2 * field(4 + j, 7, 4))};
        else
            return {d.x * (1 + 2 * part(4 + j, 4))};
    }

    /* Values 2 i and 2 i + 1 of a type that is not quantised. */
    RF_METHOD float2 float_pair(int i) const
    {
        if constexpr (TYPE == RF_F32)
            return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
        else if constexpr (TYPE == RF_BF16)
            return {__uint_as_float(words[i] << 16), __uint_as_float(words[i] & 0xFFFF0000)};
        else
            return __half22float2(rf_half2_from_bits(words[i]));
    }

    RF_METHOD rf_chunk halves(int c) const
    {
        rf_chunk chunk;
        if constexpr (rf_is_float(TYPE)) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                chunk.pairs[i] =
                    TYPE == RF_F16 ? rf_half2_from_bits(words[4 * c + i]) : __float22half2_rn(float_pair(4 * c + i));
        } else if constexpr (TYPE == RF_Q1_0) {
            chunk = signed_copies(c, __low2half2(rf_half2_from_bits(base)));
        } else {
            float2 s = scale(c);
            half2 step = __float2half2_rn(s.x), middle = __float2half2_rn(fmaf(s.x, CENTRE, s.y));
            chunk = codes(c);
#pragma unroll
            for (half2 &pair : chunk.pairs)
                pair = layout.has_minimum ? __hfma2(pair, step, middle) : __hmul2(pair, step);
        }
        return chunk;
    }

    RF_METHOD rf_floats floats(int c) const
    {
        rf_floats chunk;
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            if constexpr (rf_is_float(TYPE)) {
                float2 pair = float_pair(4 * c + i / 2);
                chunk.values[i] = i % 2 ? pair.y : pair.x;
            } else {
                float2 s = scale(c), pair = __half22float2(codes(c).pairs[i / 2]);
                float code = i % 2 ? pair.y : pair.x;
                chunk.values[i] = layout.has_minimum ? fmaf(code + CENTRE, s.x, s.y) : code * s.x;
            }
        return chunk;
    }
};

/* Weights are read once, so they bypass L1 and leave it to the activations. */
RF_DEVICE uint4 rf_load_streaming(const uint4 *from)
{
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from));
    return v;
}

/* A warp dequantises a tile: consume(c, even, odd) receives chunk c of the lane's two rows, as halves. With
 * UNROLLED, c is a constant for every type. */
template <rf_type TYPE, bool UNROLLED = false, typename Consume>
RF_DEVICE void rf_decode_tile(const uint8_t *tile, int lane, Consume consume)
{
    constexpr int N_WORDS = rf_layout_of(TYPE).n_words, N_HELD = RF_MIN(N_WORDS, 16), N_PASSES = N_WORDS / N_HELD;
#pragma unroll(UNROLLED ? N_PASSES : 1)
    for (int pass = 0; pass < N_PASSES; pass++) {
        rf_gemv_segment<TYPE, uint32_t[N_HELD]> even, odd;
#pragma unroll
        for (int i = 0; i + 1 < N_HELD; i += 2) {
            uint4 v = rf_load_streaming((const uint4 *)tile + (pass * N_HELD + i) * 16 + lane);
            even.words[i] = v.x, even.words[i + 1] = v.y, odd.words[i] = v.z, odd.words[i + 1] = v.w;
        }
        if constexpr (N_WORDS % 2) {
            uint2 v = __ldg((const uint2 *)tile + (N_WORDS - 1) * 32 + lane);
            even.words[N_WORDS - 1] = v.x, odd.words[N_WORDS - 1] = v.y;
        }
        even.read_header(tile, lane / 4 * 2, lane % 4);
        odd.read_header(tile, lane / 4 * 2 + 1, lane % 4);
#pragma unroll
        for (int c = 0; c < RF_SEGMENT_CHUNKS / N_PASSES; c++)
            consume(pass * (RF_SEGMENT_CHUNKS / N_PASSES) + c, even.halves(c).bits(), odd.halves(c).bits());
    }
}

/* Eight columns of one row of the first matrix, dequantised exactly. Any single thread may call it, but it is slow. */
static __device__ __noinline__ __attribute__((unused)) rf_floats rf_read_chunk(const rf_gpu_weight &weight, int row,
                                                                               int chunk)
{
    struct stored_words {
        const uint32_t *tile;
        int row, t, n_words;

        RF_METHOD uint32_t operator[](int i) const
        {
            return __ldg(tile + rf_word_place(row, t, i, n_words));
        }
    };
    const uint8_t *tile = rf_tile_at(weight, 0, row / RF_TILE_ROWS, chunk / 32);
    stored_words words = {(const uint32_t *)tile, row % RF_TILE_ROWS, chunk / RF_SEGMENT_CHUNKS % 4};
    rf_floats exact;
    rf_with_type(weight.tile_type, [&](auto tag) {
        words.n_words = rf_layout_of(decltype(tag)::type).n_words;
        rf_gemv_segment<decltype(tag)::type, stored_words> segment = {words};
        segment.read_header(tile, words.row, words.t);
        exact = segment.floats(chunk % RF_SEGMENT_CHUNKS);
    });
#pragma unroll
    for (float &value : exact.values)
        value *= weight.first_scale;
    return exact;
}
