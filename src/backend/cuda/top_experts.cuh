/* top_experts.cuh: a warp chooses one row's experts from the router's logits. */
#pragma once

#include "backend/cuda/kernel.cuh"

/* A positive key with the same order as the floats. A NaN also gets a key, so only real experts are ever chosen. */
RF_DEVICE uint32_t rf_sort_key(float logit)
{
    uint32_t bits = __float_as_uint(logit + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

/* Lane l has the keys of experts N l to N l + N - 1. */
template <int N> RF_DEVICE int rf_top_experts_of(const float *logits, int n_experts, int n_used)
{
    int lane = threadIdx.x % 32, kept = 0;
    uint32_t keys[N];
#pragma unroll
    for (int j = 0; j < N; j++) {
        uint32_t key = rf_sort_key(logits[min(N * lane + j, n_experts - 1)]);
        keys[j] = N * lane + j < n_experts ? key : 0;
    }
#pragma unroll 1
    for (int i = 0; i < n_used; i++) {
        uint32_t best = 0, own = ~0u;
#pragma unroll
        for (uint32_t key : keys)
            best = max(best, key);
#pragma unroll
        for (int j = N - 1; j >= 0; j--)
            own = keys[j] == best ? N * lane + j : own;
        int expert = __reduce_min_sync(RF_ALL_LANES, best == __reduce_max_sync(RF_ALL_LANES, best) ? own : ~0u);
#pragma unroll
        for (int j = 0; j < N; j++)
            keys[j] = N * lane + j == expert ? 0 : keys[j];
        kept = lane == i ? expert : kept;
    }
    return kept;
}

/* Lane i gets the expert with the i-th largest logit, for i < n_used. Ties go to the lower index. */
RF_DEVICE int rf_top_experts(const float *logits, int n_experts, int n_used)
{
    return n_experts <= 256 ? rf_top_experts_of<8>(logits, n_experts, n_used)
                            : rf_top_experts_of<RF_MAX_EXPERTS / 32>(logits, n_experts, n_used);
}

/* The weight of this lane's `expert`, a result of rf_top_experts, in the row's sum. */
RF_DEVICE float rf_expert_weight(const float *logits, int expert, int n_experts, int n_used, bool unnormalised,
                                 const float *expert_scales)
{
    int lane = threadIdx.x % 32;
    float logit = logits[expert], largest = __shfl_sync(RF_ALL_LANES, logit, 0);
    float weight = lane < n_used ? expf(logit - largest) : 0, total = unnormalised ? 0 : weight;
    for (int e = lane; unnormalised && e < n_experts; e += 32)
        total += expf(logits[e] - largest);
    return __fdividef(weight, rf_warp_sum(total)) * (expert_scales ? expert_scales[expert] : 1);
}
