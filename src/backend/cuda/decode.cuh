/* decode.cuh: dequantises the segments of a weight tile (tiles.cuh), to halves for the tensor cores or to exact floats.
 */
#pragma once

#include "backend/cuda/codes.cuh"

/* `Words` is any type that gives the segment's words by index: an array of registers, or a view of the tile. */
template <rf_type TYPE, typename Words> struct rf_gemv_segment {
    static constexpr rf_tile_layout layout = rf_layout_of(TYPE);
    static constexpr int LOW = layout.low_bits, HIGH = layout.high_bits;
    static constexpr int CENTRE = TYPE == RF_Q2_0 || TYPE == RF_PQ2_0 ? 1 : (1 << (LOW + HIGH)) / 2;

    Words words;
    uint32_t base, extra;
    uint32_t extra_end; /* the word in which `extra` ends, until align_header */

    /* Only loads, so that a caller need not wait for them here. */
    RF_METHOD void load_header(const uint8_t *tile, unsigned first_row, int row, unsigned t)
    {
        constexpr int N_WORDS = layout.header_words(), START = layout.codes_bytes();
        const uint32_t *header = (const uint32_t *)(tile + START) + first_row * N_WORDS;
        unsigned bit = layout.base_bits + t * layout.extra_bits;
        base = layout.base_bits ? __ldg(header + row * N_WORDS) : 0;
        extra = layout.extra_bits ? __ldg(header + bit / 32 + row * N_WORDS) : 0;
        extra_end = layout.extra_bits % 8 || layout.extra_bits == 24
                        ? __ldg(header + (bit + layout.extra_bits - 1) / 32 + row * N_WORDS)
                        : 0;
    }

    RF_METHOD void align_header(unsigned t)
    {
        if constexpr (layout.has_two_bases)
            base >>= t / 2 * 16;
        if constexpr (layout.extra_bits % 32 != 0)
            extra = __funnelshift_r(extra, extra_end, layout.base_bits + t * layout.extra_bits);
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

    template <bool RAW> RF_METHOD rf_chunk plane_codes(int c) const
    {
        rf_chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int quad = 2 * c + i / 2, lift = i % 2 * 4;
            uint32_t ones = 0x10001u << lift, pair = RAW ? 0 : lift ? 0x54005400 : 0x64006400;
            pair = rf_mask_into(plane(0, LOW, quad, 0), ones * ((1 << LOW) - 1), pair);
            if constexpr (HIGH > 0)
                pair = rf_mask_into(plane(2 * LOW, HIGH, quad, LOW), ones * ((1 << HIGH) - 1) << LOW, pair);
            chunk.pairs[i] = RAW ? rf_half2_from_bits(pair) : rf_subtract(pair, (1024 >> lift) + CENTRE);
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
    template <bool RAW = false> RF_METHOD rf_chunk codes(int c) const
    {
        if constexpr (LOW > 0)
            return plane_codes<RAW>(c);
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
            return rf_chunk_of_bytes<RAW>(words[2 * c], words[2 * c + 1], 128);
        else if constexpr (TYPE == RF_IQ4_NL || TYPE == RF_IQ4_XS)
            return rf_chunk_of_iq4<RAW>(words[c]);
        else
            return rf_chunk_of_magnitudes<RAW>(magnitudes(c), signs(c));
    }

    /* The three parts of chunk c in the IQ2 and IQ3 types: its codebook entries, its signs, and its scale's index. */
    RF_METHOD uint2 magnitudes(int c) const
    {
        if constexpr (TYPE == RF_IQ2_XXS)
            return rf_iq2_entry(rf_iq2_xxs_grid, byte(c / 4 * 2, c % 4));
        else if constexpr (TYPE == RF_IQ2_XS)
            return rf_iq2_entry(rf_iq2_xs_grid, field(0, c, 16) & 511);
        else if constexpr (TYPE == RF_IQ2_S)
            return rf_iq2_entry(rf_iq2_s_grid, byte(0, c) | rf_bit_field(extra, c, 2) << 8);
        else if constexpr (TYPE == RF_IQ3_XXS)
            return rf_iq3_entries(rf_iq3_xxs_grid, byte(0, 2 * c), byte(0, 2 * c + 1));
        else
            return rf_iq3_entries(rf_iq3_s_grid, nine_bits(2 * c), nine_bits(2 * c + 1));
    }

    RF_METHOD uint32_t signs(int c) const
    {
        if constexpr (TYPE == RF_IQ2_XXS)
            return even_signs(words[c / 4 * 2 + 1], c);
        else if constexpr (TYPE == RF_IQ2_XS)
            return even_signs(field(0, c, 16) >> 9, 0);
        else if constexpr (TYPE == RF_IQ3_XXS)
            return even_signs(words[4 + c / 4], c);
        else
            return field(TYPE == RF_IQ2_S ? 2 : 4, c, 8);
    }

    RF_METHOD int scale_index(int c) const
    {
        if constexpr (TYPE == RF_IQ2_XXS)
            return field(c / 4 * 2 + 1, 7, 4);
        else if constexpr (TYPE == RF_IQ3_XXS)
            return field(4 + c / 4, 7, 4);
        else
            return rf_bit_field(extra, TYPE == RF_IQ2_XS ? c / 2 : TYPE == RF_IQ2_S ? 4 + c / 2 : 4 + c / 4, 4);
    }

    /* What the base is multiplied by, besides 1 + 2 scale_index. */
    static constexpr float CODEBOOK_FACTOR = TYPE == RF_IQ3_S ? 1 : TYPE == RF_IQ3_XXS ? 0.25f : 0.125f;

    RF_METHOD uint32_t byte(int first, int i) const
    {
        return __byte_perm(words[first + i / 4], 0, 0x4440 + i % 4);
    }

    /* Byte i, with bit i of the header above it. */
    RF_METHOD uint32_t nine_bits(int i) const
    {
        return rf_permute(words[i / 4], rf_spread(extra, i / 4, 0), 0xCC40 + 0x11 * (i % 4));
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
        else
            return {d.x * CODEBOOK_FACTOR * (1 + 2 * scale_index(c))};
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
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

/* A lane's share of a tile, in registers. The types that are not quantised take several passes. */
template <rf_type TYPE> struct rf_held_tile {
    static constexpr int N_WORDS = rf_layout_of(TYPE).n_words, N_HELD = RF_MIN(N_WORDS, 16);
    static constexpr int N_PASSES = N_WORDS / N_HELD, N_CHUNKS = RF_SEGMENT_CHUNKS / N_PASSES;
    rf_gemv_segment<TYPE, uint32_t[N_HELD]> even, odd;

    RF_METHOD void load(const uint8_t *tile, unsigned lane, int pass = 0)
    {
        const uint4 *own = (const uint4 *)tile + (lane + pass * N_HELD * 16);
#pragma unroll
        for (int i = 0; i + 1 < N_HELD; i += 2) {
            uint4 v = rf_load_streaming(own + i * 16);
            even.words[i] = v.x, even.words[i + 1] = v.y, odd.words[i] = v.z, odd.words[i + 1] = v.w;
        }
        if constexpr (N_WORDS % 2) {
            uint2 v = __ldg((const uint2 *)tile + (N_WORDS - 1) * 32 + lane);
            even.words[N_WORDS - 1] = v.x, odd.words[N_WORDS - 1] = v.y;
        }
        even.load_header(tile, lane / 4 * 2, 0, lane % 4);
        odd.load_header(tile, lane / 4 * 2, 1, lane % 4);
    }

    RF_METHOD void align_headers(unsigned lane)
    {
        even.align_header(lane % 4);
        odd.align_header(lane % 4);
    }
};

/* A warp dequantises a tile: consume(c, even, odd) receives chunk c of the lane's two rows, as halves. With
 * UNROLLED, c is a constant for every type. */
template <rf_type TYPE, bool UNROLLED = false, typename Consume>
RF_DEVICE void rf_decode_tile(const uint8_t *tile, int lane, Consume consume)
{
#pragma unroll(UNROLLED ? rf_held_tile <TYPE>::N_PASSES : 1)
    for (int pass = 0; pass < rf_held_tile<TYPE>::N_PASSES; pass++) {
        rf_held_tile<TYPE> held;
        held.load(tile, lane, pass);
        held.align_headers(lane);
#pragma unroll
        for (int c = 0; c < held.N_CHUNKS; c++)
            consume(pass * held.N_CHUNKS + c, held.even.halves(c).bits(), held.odd.halves(c).bits());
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
        segment.load_header(tile, words.row, 0, words.t);
        segment.align_header(words.t);
        exact = segment.floats(chunk % RF_SEGMENT_CHUNKS);
    });
#pragma unroll
    for (float &value : exact.values)
        value *= weight.first_scale;
    return exact;
}
