/* norm.comp: every operation that norms a row and writes it as f32; see rf_vk_norm_params. y may be x. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_norm_params
#include "common.glsl"

/* Four columns of each operand. They are loaded together, so that their latencies overlap. */
struct Operands {
    vec4 x, y, weight, bias, gate;
};

uvec2 x_row, y_row;

Operands load_operands(uint first)
{
    Operands own = {load4(x_row, 0, first, p.n_cols), vec4(0), vec4(1), vec4(0), vec4(0)};
    if (p.accumulates != 0)
        own.y = load4(y_row, 0, first, p.n_cols);
    if (is_set(p.weight))
        own.weight = load4(p.weight, 0, first, p.n_cols);
    if (is_set(p.bias))
        own.bias = load4(p.bias, 0, first, p.n_cols);
    if (is_set(p.gate))
        own.gate = load4(p.gate, GROUP_Z * p.n_cols, first, p.n_cols);
    return own;
}

/* The sums of x - mean and of its square, over this thread's columns. `x` is its first four. */
vec2 own_sums(vec4 x, float mean)
{
    vec2 sums = vec2(0);
    for (uint first = 4 * THREAD; first < p.n_cols; first += 4 * THREADS) {
        x = mix(vec4(0), x - mean, lessThan(first + uvec4(0, 1, 2, 3), uvec4(p.n_cols)));
        sums += vec2(sum_of(x), sum_of(x * x));
        x = load4(x_row, 0, first + 4 * THREADS, p.n_cols);
    }
    return sums;
}

void main()
{
    x_row = advance(p.x, 4 * GROUP_Z * p.n_cols);
    y_row = advance(p.y, 4 * GROUP_Z * p.y_stride);
    Operands own = load_operands(4 * THREAD);
    float scale = is_set(p.scale) ? F32(p.scale)[0] : 1, mean = 0, factor = 1;
    if (p.subtracts_mean != 0)
        mean = group_sum(own_sums(own.x, 0).x) / float(p.n_cols);
    if (is_set(p.weight))
        factor = rms_factor(own_sums(own.x, mean).y, p.n_cols, p.eps);
    for (uint first = 4 * THREAD; first < p.n_cols; first += 4 * THREADS) {
        vec4 y = ((own.x - mean) * factor * own.weight + own.bias + own.y) * scale;
        if (is_set(p.gate))
            y *= silu(own.gate);
        own = load_operands(first + 4 * THREADS);
        store4(y_row, 0, first, p.n_cols, y);
    }
}
