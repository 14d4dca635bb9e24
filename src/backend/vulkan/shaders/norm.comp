/* norm.comp: every operation that norms a row and writes it as f32; see rf_vk_norm_params. y may be x. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_norm_params
#include "common.glsl"

void main()
{
    uint start = GROUP_Z * p.n_cols;
    float mean = 0, factor = 1;
    if (p.subtracts_mean != 0) {
        for (uint c = THREAD; c < p.n_cols; c += THREADS)
            mean += F32(p.x)[start + c];
        mean = group_sum(mean) / float(p.n_cols);
    }
    if (is_set(p.weight)) {
        float squares = 0;
        for (uint c = THREAD; c < p.n_cols; c += THREADS) {
            float x = F32(p.x)[start + c] - mean;
            squares = fma(x, x, squares);
        }
        factor = rms_factor(squares, p.n_cols, p.eps);
    }
    for (uint c = THREAD; c < p.n_cols; c += THREADS) {
        float y = (F32(p.x)[start + c] - mean) * factor;
        if (is_set(p.weight))
            y *= F32(p.weight)[c];
        if (is_set(p.bias))
            y += F32(p.bias)[c];
        if (p.accumulates != 0)
            y += F32(p.y)[GROUP_Z * p.y_stride + c];
        if (is_set(p.scale))
            y *= F32(p.scale)[0];
        if (is_set(p.gate)) {
            float gate = F32(p.gate)[start + c];
            y *= silu(gate);
        }
        F32(p.y)[GROUP_Z * p.y_stride + c] = y;
    }
}
