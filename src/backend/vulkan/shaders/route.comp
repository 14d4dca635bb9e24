/* route.comp: chooses a token's experts and their weights. Each expert counts how many come before it. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_experts_params
#include "common.glsl"

shared vec4 logits[1024 / 4];
shared uint chosen[16];

float logit_of(uint expert)
{
    return logits[expert / 4][expert % 4];
}

void main()
{
    uint n_vectors = (p.n_experts + 3) / 4;
    for (uint i = THREAD; i < n_vectors; i += THREADS) {
        vec4 v = load4(p.logits, GROUP_Z * p.n_experts, 4 * i, p.n_experts);
        [[unroll]] for (uint k = 0; k < 4; k++) /* the ranks must be distinct, even with NaN */
            v[k] = 4 * i + k < p.n_experts && !is_nan(v[k]) ? max(v[k], LOWEST) : LOWEST;
        logits[i] = v;
    }
    barrier();
    for (uint e = THREAD; e < p.n_experts; e += THREADS) {
        vec4 own = vec4(logit_of(e));
        uvec4 ahead = uvec4(0);
        for (uint i = 0; i < n_vectors; i++) {
            bvec4 wins_ties = lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(e));
            ahead += uvec4(mix(greaterThan(logits[i], own), greaterThanEqual(logits[i], own), wins_ties));
        }
        uint rank = ahead.x + ahead.y + ahead.z + ahead.w;
        if (rank < p.n_used)
            chosen[rank] = e;
    }
    barrier();
    if (THREAD >= p.n_used)
        return;
    float largest = logit_of(chosen[0]), total = 0;
    for (uint i = 0; i < (p.is_normalised != 0 ? p.n_used : p.n_experts); i++)
        total += exp(logit_of(p.is_normalised != 0 ? chosen[i] : i) - largest);
    uint expert = chosen[THREAD], route = GROUP_Z * p.n_used + THREAD;
    float weight = exp(logit_of(expert) - largest) / total;
    U32(p.routes)[route] = expert;
    F32(p.route_weights)[route] = is_set(p.expert_scales) ? weight * F32(p.expert_scales)[expert] : weight;
}
