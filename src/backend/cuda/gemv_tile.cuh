/* gemv_tile.cuh: how the GEMV multiplies by one tile, in fewer instructions than rf_decode_tile takes.
 *
 * A code in the low bits of a half is the subnormal number code * 2^-24, so a mask and one multiply-add give a pair of
 * weights. The multiplier, 2^24 times the scale, would overflow. So each row of a tile has a UNIT, which brings its
 * scales to at most 128, and the halves are its weights divided by 2^16 units. The sums are multiplied by that. */
#pragma once

#include "backend/cuda/matmul.cuh"

/* The types whose scales are small integers times one f16, and those that have an f16 for each block. */
RF_ANYWHERE constexpr bool rf_has_codebook(rf_type type)
{
    return type == RF_IQ2_XXS || type == RF_IQ2_XS || type == RF_IQ2_S || type == RF_IQ3_XXS || type == RF_IQ3_S;
}

RF_ANYWHERE constexpr bool rf_has_integer_scales(rf_type type)
{
    return (type >= RF_Q3_K && type <= RF_Q6_K) || type == RF_IQ4_XS || rf_has_codebook(type);
}

RF_ANYWHERE constexpr bool rf_has_f16_scales(rf_type type)
{
    return type == RF_Q4_0 || type == RF_Q5_0 || type == RF_Q8_0 || type == RF_IQ4_NL || type == RF_Q2_0 ||
           type == RF_PQ2_0;
}

/* A segment's scales. Of four groups, pair i has groups i and i + 2; of two, the first pair has both. */
template <rf_type TYPE> struct rf_segment_scales {
    static constexpr rf_tile_layout layout = rf_layout_of(TYPE);
    static constexpr int N_PAIRS = TYPE == RF_Q3_K || TYPE == RF_Q6_K || TYPE == RF_IQ2_XS || TYPE == RF_IQ2_S ? 2 : 1;
    half2 scales[N_PAIRS], minimums; /* in units, and in 2^16 units */
    float unit;

    RF_DEVICE half2 both(float value)
    {
        return __float2half2_rn(value);
    }

    /* Fields i and i + 2 of the four 6-bit fields in `bits`, plus 1024 and 64. */
    RF_DEVICE half2 six_bit_pair(uint32_t bits, int i)
    {
        return rf_half2_from_bits(rf_mask_into(__byte_perm(bits, 0, 0x2110) >> 6 * i, 0x03F0003F, 0x54006400));
    }

    template <typename Segment> RF_METHOD void read_integers(const Segment &s)
    {
        float2 d = __half22float2(rf_half2_from_bits(s.base));
        unit = d.x;
#pragma unroll
        for (int i = 0; i < N_PAIRS; i++)
            if constexpr (layout.has_minimum) {
                scales[i] = __hsub2(six_bit_pair(s.extra, 0), __floats2half2_rn(1024, 64));
                float least = fmaf(fabsf(d.y), 0x1p-23f, 1e-30f); /* d is 0 in a block of equal values */
                unit = fabsf(unit) < least ? least : unit;
                float reciprocal;
                asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(unit));
                half2 counts = __hfma2(six_bit_pair(s.extra, 1), both(-0x1p-8f), __floats2half2_rn(4, 0.25f));
                minimums = __hmul2(counts, both(d.y * 0x1p-8f * reciprocal));
            } else if constexpr (TYPE == RF_Q3_K) {
                scales[i] = __hsub2(six_bit_pair(s.extra, i), __floats2half2_rn(1024 + 32, 64 + 32));
            } else if constexpr (TYPE == RF_Q6_K) {
                scales[i] = rf_subtract(rf_mask_into(s.extra >> 8 * i, 0x00FF00FF, 0x64006400), 1024 + 128);
            } else if constexpr (TYPE == RF_IQ4_XS) {
                scales[i] = rf_subtract(rf_mask_into(s.extra << 10, 63 << 16, s.extra & 63 | 0x64006400), 1024 + 32);
            } else {
                half2 indices = rf_half2_from_bits(s.scale_index(2 * i) | s.scale_index(2 * i + 4) << 16 | 0x64006400);
                scales[i] = __hfma2(indices, both(2), both(-2047));
                unit = d.x * Segment::CODEBOOK_FACTOR;
            }
    }

    template <typename Segment> RF_DEVICE half2 f16_scales(const Segment &s)
    {
        half2 pair = rf_half2_from_bits(TYPE == RF_PQ2_0 ? s.base : s.extra);
        return layout.low_bits == 2 ? __low2half2(pair) : pair;
    }

    /* Chunk c, from its RAW codes. The odd pairs of a bit plane are four bits higher. */
    template <typename Segment> RF_METHOD uint4 weights(const Segment &s, int c) const
    {
        constexpr int CENTRE = rf_has_codebook(TYPE) ? 0 : layout.low_bits ? Segment::CENTRE : 128;
        auto own = [&](half2 pair) { return c < 4 ? __low2half2(pair) : __high2half2(pair); };
        half2 scale = scales[c / 2 % N_PAIRS];
        half2 minimum = own(layout.has_minimum ? minimums : __hmul2(scale, both(-CENTRE * 0x1p-16f)));
        rf_chunk chunk = s.template codes<true>(c);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            half2 step = own(__hmul2(scale, both(layout.low_bits && i % 2 ? 16 : 256)));
            chunk.pairs[i] = CENTRE ? __hfma2(chunk.pairs[i], step, minimum) : __hmul2(chunk.pairs[i], step);
        }
        return chunk.bits();
    }
};

/* With an f16 for each block, a row's unit is the power of two that brings the largest of them to between 64 and 128.
 * It is at least 2^-15. */
template <rf_type TYPE>
RF_DEVICE void rf_read_f16_scales(rf_segment_scales<TYPE> &even, rf_segment_scales<TYPE> &odd,
                                  const rf_held_tile<TYPE> &held)
{
    half2 a = even.f16_scales(held.even), b = odd.f16_scales(held.odd);
    half2 largest = __hmax2(__habs2(__lows2half2(a, b)), __habs2(__highs2half2(a, b)));
    largest = __hmax2(largest, __shfl_xor_sync(RF_ALL_LANES, largest, 1));
    largest = __hmax2(largest, __shfl_xor_sync(RF_ALL_LANES, largest, 2));
    uint32_t exponents = rf_half2_bits(__hmax2(largest, __float2half2_rn(0x1p-9f))) & 0x7C007C00;
    half2 factors = rf_half2_from_bits(0x90009000 - exponents);
    even.scales[0] = __hmul2(a, __low2half2(factors));
    odd.scales[0] = __hmul2(b, __high2half2(factors));
    even.unit = __low2float(rf_half2_from_bits(exponents)) * 0x1p-6f;
    odd.unit = __high2float(rf_half2_from_bits(exponents)) * 0x1p-6f;
}

/* As rf_multiply_tile, for a tile that is not of floats and is already loaded. Returns the factors by which the sums of
 * the lane's even and odd rows must still be multiplied. */
template <rf_type TYPE, int N>
RF_DEVICE float2 rf_multiply_held(float (&sums)[N][4], rf_held_tile<TYPE> &held, const uint4 *const (&rows)[N],
                                  int lane, int stride)
{
    held.align_headers(lane);
    if constexpr (rf_has_integer_scales(TYPE) || rf_has_f16_scales(TYPE)) {
        rf_segment_scales<TYPE> even, odd;
        if constexpr (rf_has_f16_scales(TYPE)) {
            rf_read_f16_scales(even, odd, held);
        } else {
            even.read_integers(held.even);
            odd.read_integers(held.odd);
        }
#pragma unroll
        for (int c = 0; c < RF_SEGMENT_CHUNKS; c++)
            rf_multiply_chunk(sums, rows, stride, c, even.weights(held.even, c), odd.weights(held.odd, c));
        return {even.unit * 0x1p16f, odd.unit * 0x1p16f};
    } else {
#pragma unroll
        for (int c = 0; c < RF_SEGMENT_CHUNKS; c++)
            rf_multiply_chunk(sums, rows, stride, c, held.even.halves(c).bits(), held.odd.halves(c).bits());
        return {1, 1};
    }
}
