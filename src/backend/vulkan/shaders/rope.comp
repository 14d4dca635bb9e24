/* rope.comp: norms one head of q, k or v, applies RoPE and the KV cache's rotation, and writes it back or to a page. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_rope_params
#include "common.glsl"
#include "kv.glsl"

layout(constant_id = 2) const uint TYPE = 0;

shared float values[PADDED_DIM], scales[16];
#include "hadamard.glsl"

/* Vulkan's sin and cos are accurate only within one turn. The first two parts of 2 pi have few bits, so their products
 * are exact. */
float within_a_turn(float angle)
{
    precise float turns = roundEven(angle * 0.15915494);
    precise float rest = ((angle - turns * 6.28125) - turns * 0.0019378662109375) + turns * 2.5590313513e-06;
    return rest;
}

/* As RF_ROPE_AXIS. */
uint axis_of(uint i)
{
    if (i >= 64)
        return 0;
    uvec2 masks = i < 32 ? uvec2(p.row_pairs[0], p.col_pairs[0]) : uvec2(p.row_pairs[1], p.col_pairs[1]);
    return (masks.x >> i % 32 & 1) != 0 ? 1 : 2 * (masks.y >> i % 32 & 1);
}

void apply_rope()
{
    uint n_pairs = p.n_rope_dims / 2;
    for (uint i = THREAD; i < n_pairs; i += THREADS) {
        uint first = p.is_adjacent != 0 ? 2 * i : i, second = first + (p.is_adjacent != 0 ? 1 : n_pairs);
        int position = int(U32(p.rows)[4 * GROUP_Z + 1 + axis_of(i)] + p.position_offset);
        float angle = within_a_turn(float(position) * F32(p.frequencies)[i]);
        float x = values[first], y = values[second], c = p.rope_scale * cos(angle), s = p.rope_scale * sin(angle);
        values[first] = x * c - y * s;
        values[second] = y * c + x * s;
    }
}

/* Writes the codes of 32 values from word `at` of the plane, and returns their scale. */
float quantise_block(uvec2 plane, uint at, uint first)
{
    float extreme = 0, squares = 0, chosen_squares = 0;
    for (uint i = first; i < first + 32; i++) {
        extreme = abs(values[i]) > abs(extreme) ? values[i] : extreme;
        squares += values[i] * values[i];
    }
    float scale = TYPE == KV_Q8_0 ? abs(extreme) / 127 : TYPE == KV_Q4_0 ? extreme / -8 : sqrt(squares / 32);
    float inverse = abs(extreme) > 1e-30 ? 1 / scale : 0;
    const uint bits = TYPE == KV_Q8_0 ? 8 : TYPE == KV_Q4_0 ? 4 : 2;
    uint codes = 0, high_bits = 0;
    for (uint i = 0; i < 32; i++) {
        float x = values[first + i] * inverse;
        uint code = TYPE == KV_Q8_0 ? uint(int(roundEven(x))) : TYPE == KV_Q4_0 ? uint(min(15, roundEven(x) + 8)) : 0;
        if (TYPE == KV_TQ3) {
            [[unroll]] for (uint level = 0; level < 7; level++)
                code += uint(x > 0.5 * (tq3_level(level) + tq3_level(level + 1)));
            chosen_squares += tq3_level(code) * tq3_level(code);
            high_bits |= code >> 2 << i;
        }
        codes = codes >> bits | code << 32 - bits;
        if ((i + 1) * bits % 32 == 0)
            U32(plane)[at++] = codes;
    }
    if (TYPE != KV_TQ3)
        return scale;
    U32(plane)[at] = high_bits;
    return sqrt(squares / chosen_squares);
}

uint pack_finite(float a, float b)
{
    return pack_halves(clamp(vec2(a, b), -LARGEST_HALF, LARGEST_HALF));
}

void store(uvec2 plane, uint token)
{
    const uint n_words = RF_VK_KV_CODE_WORDS(TYPE, HEAD_DIM), n_blocks = HEAD_DIM / 32;
    if (TYPE == KV_F16) {
        for (uint i = THREAD; i < n_words; i += THREADS)
            U32(plane)[token * n_words + i] = pack_finite(values[2 * i], values[2 * i + 1]);
        return;
    }
    if (THREAD < n_blocks)
        scales[THREAD] = quantise_block(plane, (token * n_blocks + THREAD) * n_words / n_blocks, 32 * THREAD);
    barrier();
    if (2 * THREAD < n_blocks)
        U32(plane)[scales_at(TYPE, token) + THREAD] =
            pack_finite(scales[2 * THREAD], scales[min(2 * THREAD + 1, n_blocks - 1)]);
}

void main()
{
    uint span_index = U32(p.rows)[4 * GROUP_Z];
    if (span_index == RF_VK_NONE)
        return;
    rf_vk_span span = Spans(p.spans).at[span_index];
    uint position = span.position + GROUP_Z - span.first_row, start = (GROUP_Z * p.n_heads + GROUP_X) * p.head_stride;
    uint page_id = p.is_stored != 0 ? U32(span.pages)[position / PAGE_TOKENS] : 0;

    float squares = 0;
    for (uint d = THREAD; d < PADDED_DIM; d += THREADS) {
        float x = d < HEAD_DIM ? F32(p.x)[start + d] : 0;
        squares = fma(x, x, squares);
        values[d] = is_set(p.norm_weight) && d < HEAD_DIM ? x * F32(p.norm_weight)[d] : x;
    }
    float factor = is_set(p.norm_weight) ? rms_factor(squares, HEAD_DIM, p.eps) : 1;
    if (p.scale_interval != 0)
        factor *= 1 + p.scale_beta * log(float(1 + position / p.scale_interval));
    barrier();
    apply_rope();
    barrier();
    for (uint d = THREAD; d < HEAD_DIM; d += THREADS)
        values[d] *= TYPE == KV_F16 ? factor : factor * rotation_sign(d);
    hadamard(HEAD_DIM, TYPE == KV_F16 ? 1 : ROTATION_SIZE);

    if (p.is_stored != 0) {
        uvec2 page = item_address(p.pages, page_id);
        store(advance(page, p.page_offset + GROUP_X * p.pair_bytes), position % PAGE_TOKENS);
    } else {
        for (uint d = THREAD; d < HEAD_DIM; d += THREADS)
            F32(p.x)[start + d] = values[d];
    }
}
