/* pack_segment.cuh: how each weight type's blocks in the model file become one segment of a tile. For pack.cu. */
#pragma once

#include "backend/cuda/tiles.cuh"

namespace
{

/* The file's blocks of one segment. */
struct source {
    rf_type type;
    const uint8_t *blocks; /* the larger block that holds it, or its own first block */
    int t, n_values;       /* which quarter of the tile it is, and how much of it lies inside the matrix */

    template <typename Block> __device__ const Block &as(int index = 0) const
    {
        return ((const Block *)blocks)[index];
    }
};

__device__ int nibble(const uint8_t *qs, int i)
{
    return rf_bit_field(qs[i % 16], i / 16, 4);
}

template <typename Block> __device__ int five_bits(const Block &block, int i)
{
    return nibble(block.qs, i) | rf_bit_field(block.qh[i / 8], i % 8, 1) << 4;
}

__device__ int k_nibble(const uint8_t *qs, int e)
{
    return rf_bit_field(qs[e / 64 * 32 + e % 32], e / 32 % 2, 4);
}

__device__ int k_two_bits(const uint8_t *qs, int e)
{
    return rf_bit_field(qs[e / 128 * 32 + e % 32], e / 32 % 4, 2);
}

template <typename Block> __device__ int k_high_bit(const Block &block, int e)
{
    return rf_bit_field(block.qh[e % 32], e / 32, 1);
}

/* The code of value i of a segment of a 4-bit float type. */
RF_DEVICE int fp4_code(const source &s, int i)
{
    if (s.type == RF_MXFP4)
        return nibble(s.as<rf_block_mxfp4>(i / RF_BLOCK).qs, i % RF_BLOCK);
    return rf_bit_field(s.as<rf_block_nvfp4>().qs[i / 16 * 8 + i % 8], i / 8 % 2, 4);
}

/* Value i of the segment, as an unsigned code. */
RF_DEVICE int code_of(const source &s, int i)
{
    int e = RF_SEGMENT_VALUES * s.t + i, block = i / RF_BLOCK, at = i % RF_BLOCK;
    switch (s.type) {
    case RF_Q4_0:
    case RF_IQ4_NL:
        return nibble(s.as<rf_block_q4_0>(block).qs, at);
    case RF_Q4_1:
        return nibble(s.as<rf_block_q4_1>(block).qs, at);
    case RF_Q5_0:
        return five_bits(s.as<rf_block_q5_0>(block), at);
    case RF_Q5_1:
        return five_bits(s.as<rf_block_q5_1>(block), at);
    case RF_Q8_0:
        return s.as<rf_block_q8_0>(block).qs[at] + 128;
    case RF_FP8:
        return s.as<rf_block_fp8>().qs[i];
    case RF_Q2_0:
        return rf_bit_field(s.as<rf_block_q2_0>().qs[i / 4], i % 4, 2);
    case RF_PQ2_0:
        return rf_bit_field(s.as<rf_block_pq2_0>().qs[e % 128 / 4], i % 4, 2);
    case RF_TQ2_0:
        return k_two_bits(s.as<rf_block_tq2_0>().qs, e);
    case RF_Q2_K:
        return k_two_bits(s.as<rf_block_q2_k>().qs, e);
    case RF_Q3_K:
        return k_two_bits(s.as<rf_block_q3_k>().qs, e) | k_high_bit(s.as<rf_block_q3_k>(), e) << 2;
    case RF_Q4_K:
        return k_nibble(s.as<rf_block_q4_k>().qs, e);
    case RF_Q5_K:
        return k_nibble(s.as<rf_block_q5_k>().qs, e) | k_high_bit(s.as<rf_block_q5_k>(), e) << 4;
    case RF_Q6_K:
        return rf_bit_field(s.as<rf_block_q6_k>().ql[e / 128 * 64 + e % 64], e / 64 % 2, 4) |
               k_two_bits(s.as<rf_block_q6_k>().qh, e) << 4;
    default:
        return nibble(s.as<rf_block_iq4_xs>().qs + e / RF_BLOCK * 16, at);
    }
}

/* ORs a field into zeroed words. The field may cross into the next word. */
__device__ void put(uint32_t *words, int bit, uint32_t field)
{
    uint64_t wide = (uint64_t)field << bit % 32;
    words[bit / 32] |= (uint32_t)wide;
    if (wide >> 32)
        words[bit / 32 + 1] |= wide >> 32;
}

__device__ void put_bytes(uint32_t *words, const void *bytes, int n)
{
#pragma unroll 1
    for (int i = 0; i < n; i++)
        put(words, 8 * i, ((const uint8_t *)bytes)[i]);
}

template <int UNROLL> RF_DEVICE void put_codes(uint32_t *words, const source &s, rf_tile_layout layout)
{
    int low = layout.low_bits, high = layout.high_bits;
#pragma unroll UNROLL
    for (int i = 0; i < RF_SEGMENT_VALUES; i++) {
        if (i % RF_BLOCK == 0 && i >= s.n_values)
            break;
        int code = code_of(s, i), in_quad = i % 2 * 16 + i / 2 % 2 * 4;
        if (low)
            put(words, rf_plane_place(low, i / 4) + in_quad, code & ((1 << low) - 1));
        else
            put(words, i * layout.n_words / 2, code);
        if (high)
            put(words + 2 * low, rf_plane_place(high, i / 4) + in_quad, code >> low);
    }
}

template <int UNROLL> RF_DEVICE void put_fp4(uint32_t *words, const source &s)
{
#pragma unroll UNROLL
    for (int i = 0; i < RF_SEGMENT_VALUES; i++) {
        if (i % RF_BLOCK == 0 && i >= s.n_values)
            break;
        uint32_t code = fp4_code(s, i);
        words[i / 8] |= (code & 7) << i % 8 * 4 | code >> 3 << rf_fp4_sign_place(i % 8);
    }
}

/* Pair p of a word has its sign bits at 15 - p and 31 - p. */
__device__ void put_signs(uint32_t *words, const source &s)
{
#pragma unroll 1
    for (int i = 0; i < RF_SEGMENT_VALUES; i++) {
        uint32_t is_negative = !rf_bit_field(s.as<rf_block_q1_0>().qs[s.t % 2 * 8 + i / 8], i % 8, 1);
        words[i / 32] |= is_negative << (i % 2 * 16 + 15 - i % 32 / 2);
    }
}

/* The byte whose base-3 fraction has these digits. */
__device__ uint32_t join_trits(int first, int second, int third, int fourth, int fifth)
{
    return RF_CEIL_DIV(((((first * 3 + second) * 3 + third) * 3 + fourth) * 3 + fifth) * 256, 243);
}

/* Also writes the segment's extra byte, after its words. */
__device__ __noinline__ void put_trits(uint32_t *words, const source &s)
{
    uint8_t all[RF_SUPERBLOCK];
    if (s.type == RF_TQ1_0)
        rf_tq1_0_codes(all, &s.as<rf_block_tq1_0>());
    else
        rf_ptq1_0_codes(all, &s.as<rf_block_ptq1_0>());
    const uint8_t *codes = all + RF_SEGMENT_VALUES * (s.type == RF_TQ1_0 ? s.t : s.t % 2);
#pragma unroll 1
    for (int byte = 0; byte < 12; byte++) {
        const uint8_t *c = codes + 2 * RF_TRITS_PER_BYTE * (byte / 4 * 2 + byte % 2) + byte / 2 % 2;
        put(words, 8 * byte, join_trits(c[0], c[2], c[4], c[6], c[8]));
    }
    const uint8_t *last = codes + 2 * RF_TRIT_PAIRS_IN_WORDS;
    words[3] = join_trits(last[0], last[2], last[1], last[3], 0);
}

/* IQ1_S in the form of IQ1_M: each index gets its own copy of the shift's sign. */
__device__ void put_iq1_s(uint32_t *words, const source &s)
{
    const rf_block_iq1_s &block = s.as<rf_block_iq1_s>();
    put_bytes(words, block.qs + 8 * s.t, 8);
    for (int c = 0; c < RF_SEGMENT_CHUNKS; c++) {
        uint32_t high = block.qh[2 * s.t + c / 4];
        put(words + 2, 4 * c, rf_bit_field(high, c % 4, 3) | high >> 15 << 3);
    }
}

__device__ void fill_words(uint32_t *words, const source &s, rf_tile_layout layout, int block_bytes)
{
    if (rf_is_float(s.type))
        return put_bytes(words, s.blocks, s.n_values * block_bytes);
    switch (s.type) {
    case RF_MXFP4:
    case RF_NVFP4:
        return put_fp4<1>(words, s);
    case RF_Q1_0:
        return put_signs(words, s);
    case RF_TQ1_0:
    case RF_PTQ1_0:
        return put_trits(words, s);
    case RF_IQ1_S:
        return put_iq1_s(words, s);
    case RF_IQ1_M:
        put_bytes(words, s.as<rf_block_iq1_m>().qs + 8 * s.t, 8);
        return put_bytes(words + 2, s.as<rf_block_iq1_m>().qh + 4 * s.t, 4);
    case RF_IQ2_XXS:
        return put_bytes(words, s.as<rf_block_iq2_xxs>().groups + 2 * s.t, 16);
    case RF_IQ2_XS:
        return put_bytes(words, s.as<rf_block_iq2_xs>().qs + 8 * s.t, 16);
    case RF_IQ2_S:
        put_bytes(words, s.as<rf_block_iq2_s>().qs + 8 * s.t, 8);
        return put_bytes(words + 2, s.as<rf_block_iq2_s>().signs + 8 * s.t, 8);
    case RF_IQ3_XXS:
        put_bytes(words, s.as<rf_block_iq3_xxs>().qs + 16 * s.t, 16);
        return put_bytes(words + 4, s.as<rf_block_iq3_xxs>().extra + 2 * s.t, 8);
    case RF_IQ3_S:
        put_bytes(words, s.as<rf_block_iq3_s>().qs + 16 * s.t, 16);
        return put_bytes(words + 4, s.as<rf_block_iq3_s>().signs + 8 * s.t, 8);
    case RF_Q4_1:
    case RF_Q5_1:
        for (int j = 0; j < s.n_values / RF_BLOCK; j++) /* d and m */
            put_bytes(words + layout.n_words - 2 + j, s.blocks + j * block_bytes, 4);
        [[fallthrough]];
    default:
        put_codes<1>(words, s, layout);
    }
}

__device__ uint32_t base_of(const source &s)
{
    switch (s.type) {
    case RF_Q2_K:
        return s.as<rf_block_q2_k>().d | (uint32_t)s.as<rf_block_q2_k>().dmin << 16;
    case RF_Q3_K:
        return s.as<rf_block_q3_k>().d;
    case RF_Q4_K:
    case RF_Q5_K: /* starts like Q4_K */
        return s.as<rf_block_q4_k>().d | (uint32_t)s.as<rf_block_q4_k>().dmin << 16;
    case RF_Q6_K:
        return s.as<rf_block_q6_k>().d;
    case RF_IQ1_M:
        return rf_iq1_m_d(&s.as<rf_block_iq1_m>());
    case RF_TQ1_0:
        return s.as<rf_block_tq1_0>().d;
    case RF_TQ2_0:
        return s.as<rf_block_tq2_0>().d;
    case RF_PTQ1_0:
        return s.as<rf_block_ptq1_0>().d;
    default:
        return s.as<uint16_t>();
    }
}

__device__ uint32_t nvfp4_scale(const source &s, int k)
{
    uint32_t scale = s.as<rf_block_nvfp4>().scales[k];
    return scale == 0x7F ? 0 : scale & 0x7F;
}

/* The j-th half of the segment's extra bits. In most types those belong to its j-th 32 values. */
__device__ uint32_t half_of_extra(const source &s, int j, int block_bytes)
{
    int group = 2 * s.t + j;
    switch (s.type) {
    case RF_Q2_K:
        return ((const uint16_t *)s.as<rf_block_q2_k>().scales)[group];
    case RF_Q3_K:
        return (rf_q3_k_scale(s.as<rf_block_q3_k>().scales, 2 * group) + 32) |
               (rf_q3_k_scale(s.as<rf_block_q3_k>().scales, 2 * group + 1) + 32) << 6;
    case RF_Q4_K:
    case RF_Q5_K:
        return rf_q4_k_scale(s.as<rf_block_q4_k>().scales, group) | rf_q4_k_min(s.as<rf_block_q4_k>().scales, group)
                                                                        << 6;
    case RF_Q6_K:
        return ((const uint16_t *)s.as<rf_block_q6_k>().scales)[group] ^ 0x8080;
    case RF_IQ4_XS:
        return rf_iq4_xs_scale(&s.as<rf_block_iq4_xs>(), group) + 32;
    case RF_IQ2_XS:
        return s.as<rf_block_iq2_xs>().scales[group];
    case RF_IQ2_S:
        return ((const uint16_t *)(j ? s.as<rf_block_iq2_s>().scales : s.as<rf_block_iq2_s>().qh))[s.t];
    case RF_IQ3_S: /* 16 high bits of indices, then two scales */
        return j ? s.as<rf_block_iq3_s>().scales[s.t] << 4 : ((const uint16_t *)s.as<rf_block_iq3_s>().qh)[s.t];
    case RF_IQ1_S: /* the same scale twice */
        return (s.as<rf_block_iq1_s>().qh[group] >> 12 & 7) * 9;
    case RF_IQ1_M:
        return rf_bit_field(s.as<rf_block_iq1_m>().scales[s.t], j, 6);
    case RF_MXFP4:
        return j * RF_BLOCK < s.n_values ? s.as<rf_block_mxfp4>(j).exponent : 0;
    case RF_NVFP4:
        return nvfp4_scale(s, 2 * j) | nvfp4_scale(s, 2 * j + 1) << 8;
    case RF_FP8:
        return s.as<uint16_t>(j);
    case RF_Q2_0:
        return s.as<uint8_t>(j);
    default:
        return j * RF_BLOCK < s.n_values ? *(const uint16_t *)(s.blocks + j * block_bytes) : 0;
    }
}

/* Each of a row's four lanes contributes its own fields. */
RF_DEVICE void write_header(uint32_t *out, const source &s, rf_tile_layout layout, int block_bytes,
                            const uint32_t *words)
{
    uint32_t header[5] = {};
    if (s.n_values && layout.base_bits)
        put(header, layout.has_two_bases ? s.t / 2 * 16 : 0, base_of(s));
    bool has_trits = s.type == RF_TQ1_0 || s.type == RF_PTQ1_0;
    if (s.n_values && has_trits)
        put(header, layout.base_bits + s.t * layout.extra_bits, words[layout.n_words]);
    for (int j = 0; j < 2 && s.n_values && layout.extra_bits && !has_trits; j++)
        put(header, layout.base_bits + (2 * s.t + j) * layout.extra_bits / 2, half_of_extra(s, j, block_bytes));
    for (int i = 0; i < layout.header_words(); i++) {
        uint32_t word = header[i] | __shfl_xor_sync(RF_ALL_LANES, header[i], 1);
        word |= __shfl_xor_sync(RF_ALL_LANES, word, 2);
        if (s.t == 0)
            out[i] = word;
    }
}

/* Packs the segment of this thread, one of a tile's 64. IS_UNROLLED is for MXFP4 or a type of integer codes that is
 * known when compiling; the words then stay in registers. */
template <bool IS_UNROLLED>
RF_DEVICE void pack_segment(uint32_t *tile, int row, const source &s, rf_tile_layout layout, int block_bytes)
{
    uint32_t words[RF_SEGMENT_VALUES];
    for (int i = 0; i < layout.n_words; i++)
        words[i] = 0;
    if (IS_UNROLLED && s.type == RF_MXFP4)
        put_fp4<RF_SEGMENT_VALUES>(words, s);
    else if (IS_UNROLLED)
        put_codes<RF_SEGMENT_VALUES>(words, s, layout);
    else if (s.n_values)
        fill_words(words, s, layout, block_bytes);
    for (int i = 0; i < layout.n_words; i++)
        tile[rf_word_place(row, s.t, i, layout.n_words)] = words[i];
    write_header(tile + layout.codes_bytes() / 4 + row * layout.header_words(), s, layout, block_bytes, words);
}

} // namespace
