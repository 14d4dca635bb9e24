/* attend_merge.comp: joins one head's partial results, adds its sink, undoes the values' rotation, and gates it.
 * An empty split adds an exact 0, so the number of splits after the last page does not matter. At most 64 splits. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_merge_params
#include "common.glsl"
#include "kv.glsl"

layout(constant_id = 2) const uint V_TYPE = 0;
layout(constant_id = 3) const uint BATCH = 1; /* the splits that a thread loads at once; a power of two */

shared float values[HEAD_DIM], factors[64];
#include "hadamard.glsl"

void main()
{
    uint head = GROUP_X, span = U32(p.rows)[4 * GROUP_Z];
    if (span == RF_VK_NONE)
        return;
    uint slot = head / p.group_size * p.n_splits * p.n_slots + GROUP_Z * p.group_size + head % p.group_size;
    slot += span * p.slot_padding;
    vec2 stats = THREAD < p.n_splits ? F32X2(p.stats)[slot + THREAD * p.n_slots] : vec2(LOWEST, 0);
    float sink = is_set(p.sinks) ? LOG2_E * F32(p.sinks)[head] : LOWEST;
    float largest = max(group_max(stats.x), sink), factor = exp2(stats.x - largest);
    if (THREAD < 64)
        factors[THREAD] = factor;
    float total = group_sum(factor * stats.y) + exp2(sink - largest);

    for (uint d = THREAD; d < HEAD_DIM; d += THREADS) {
        precise float sum = 0;
        for (uint first = 0; first < p.n_splits; first += BATCH) {
            float parts[BATCH];
            [[unroll]] for (uint i = 0; i < BATCH; i++)
                parts[i] = F32(p.partials)[(slot + min(first + i, p.n_splits - 1) * p.n_slots) * PADDED_DIM + d];
            [[unroll]] for (uint i = 0; i < BATCH; i++)
                sum = fma(factors[first + i], parts[i], sum);
        }
        values[d] = sum / total;
    }
    hadamard(HEAD_DIM, V_TYPE == KV_F16 ? 1 : ROTATION_SIZE);
    uint index = GROUP_Z * p.n_heads + head;
    for (uint d = THREAD; d < HEAD_DIM; d += THREADS) {
        float y = V_TYPE == KV_F16 ? values[d] : values[d] * rotation_sign(d);
        if (is_set(p.gates))
            y *= sigmoid(F32(p.gates)[index * p.gate_stride + d]);
        F32(p.y)[index * HEAD_DIM + d] = y;
    }
}
