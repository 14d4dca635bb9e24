/* mix_experts.comp: sums the outputs of a token's experts, each times its share. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_experts_params
#include "common.glsl"

void main()
{
    uint first = 4 * (GROUP_X * THREADS + THREAD), start = GROUP_Z * p.n_cols;
    vec4 sum = p.accumulates != 0 ? load4(p.y, start, first, p.n_cols) : vec4(0);
    if (is_set(p.shared_out))
        sum += sigmoid(F32(p.shared_logits)[GROUP_Z]) * load4(p.shared_out, start, first, p.n_cols);
    for (uint route = GROUP_Z * p.n_used; route < (GROUP_Z + 1) * p.n_used; route++) {
        float share = F32(p.shares)[route];
        vec4 routed = load4(p.routed, route * p.n_cols, first, p.n_cols);
        sum += share != 0 ? share * routed : vec4(0); /* such a route may not have been computed */
    }
    store4(p.y, start, first, p.n_cols, sum);
}
