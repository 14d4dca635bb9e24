/* mix_experts.comp: sums the outputs of a token's experts, each times its weight. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_experts_params
#include "common.glsl"

const uint BATCH = 8; /* loads in flight */

void main()
{
    uint first = 4 * (GROUP_X * THREADS + THREAD), start = GROUP_Z * p.n_cols;
    vec4 sum = p.accumulates != 0 ? load4(p.y, start, first, p.n_cols) : vec4(0);
    vec4 shared_out = vec4(0);
    float shared_logit = 0;
    if (is_set(p.shared_out)) {
        shared_out = load4(p.shared_out, start, first, p.n_cols);
        shared_logit = F32(p.shared_logits)[GROUP_Z];
    }
    for (uint done = 0; done < p.n_used; done += BATCH) {
        vec4 routed[BATCH];
        float weights[BATCH];
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            uint route = GROUP_Z * p.n_used + min(done + i, p.n_used - 1);
            routed[i] = load4(p.routed, route * p.n_cols, first, p.n_cols);
            weights[i] = F32(p.route_weights)[route];
        }
        [[unroll]] for (uint i = 0; i < BATCH; i++) /* a route whose weight is 0 may not have been computed */
            if (done + i < p.n_used && weights[i] != 0)
                sum += weights[i] * routed[i];
    }
    sum += sigmoid(shared_logit) * shared_out;
    store4(p.y, start, first, p.n_cols, sum);
}
