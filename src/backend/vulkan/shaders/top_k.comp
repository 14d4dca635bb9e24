/* top_k.comp: the best entries of a row's log softmax. The first pass finds the best of each slice of the row and its
 * softmax sum, and the second, MERGES, the best of those. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_top_k_params
#include "common.glsl"

layout(constant_id = 1) const bool MERGES = false;

/* An entry is (id, key). Keys are unsigned and in the order of the logits, so infinities need no float comparison. */
const uvec2 NO_ENTRY = uvec2(RF_VK_NONE, 0);
const uint MINUS_INFINITY = 0xFF800000u;

uint key_of(float logit)
{
    uint bits = is_nan(logit) ? MINUS_INFINITY : floatBitsToUint(logit);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float logit_of(uint key)
{
    return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFF : ~key);
}

bool precedes(uvec2 a, uvec2 b)
{
    return a.y > b.y || (a.y == b.y && a.x < b.x);
}

uint first, end; /* this workgroup's entries */

uvec2 entry_at(uint i)
{
    if (MERGES)
        return U32X2(p.candidates)[GROUP_Z * end + i];
    return uvec2(i, key_of(F32(p.logits)[GROUP_Z * p.n_cols + i]));
}

/* The best of this thread's entries that come after `previous`. */
uvec2 next_own(uvec2 previous)
{
    uvec2 best = NO_ENTRY;
    for (uint at = first + THREAD; at < end; at += 8 * THREADS) {
        uvec2 entries[8]; /* so that several loads are in flight */
        [[unroll]] for (uint i = 0; i < 8; i++)
            entries[i] = entry_at(at + i * THREADS < end ? at + i * THREADS : at);
        [[unroll]] for (uint i = 0; i < 8; i++)
            if (precedes(previous, entries[i]) && precedes(entries[i], best))
                best = entries[i];
    }
    return best;
}

shared uvec2 subgroup_best[32];

uvec2 group_best(uvec2 own)
{
    uint key = subgroupMax(own.y), id = subgroupMin(own.y == key ? own.x : RF_VK_NONE);
    barrier();
    if (subgroupElect())
        subgroup_best[gl_SubgroupID] = uvec2(id, key);
    barrier();
    uvec2 best = NO_ENTRY;
    for (uint i = 0; i < gl_NumSubgroups; i++)
        if (precedes(subgroup_best[i], best))
            best = subgroup_best[i];
    return best;
}

/* The sum of exp(logit - largest) over this workgroup's part of the row. */
float softmax_sum(float largest)
{
    float sum = 0;
    if (MERGES) {
        for (uint s = THREAD; s < p.n_slices; s += THREADS) {
            vec2 slice = F32X2(p.sums)[GROUP_Z * p.n_slices + s];
            sum += slice.y * exp(slice.x - largest);
        }
    } else {
        for (uint i = first + THREAD; i < end; i += THREADS)
            sum += exp(logit_of(entry_at(i).y) - largest);
    }
    return group_sum(sum);
}

void main()
{
    first = GROUP_X * p.slice_cols;
    end = MERGES ? p.n_slices * p.n_best : min(first + p.slice_cols, p.n_cols);
    uint slice = GROUP_Z * p.n_slices + GROUP_X;
    uvec2 own = next_own(uvec2(0, RF_VK_NONE)), best = group_best(own);
    float largest = max(logit_of(best.y), LOWEST), sum = softmax_sum(largest);
    if (!MERGES && THREAD == 0)
        F32X2(p.sums)[slice] = vec2(largest, sum);
    for (uint i = 0; i < p.n_best; i++) {
        if (i > 0) {
            if (own == best)
                own = next_own(best);
            best = group_best(own);
        }
        if (MERGES && THREAD == 0) {
            U32(p.best)[2 * (GROUP_Z * p.n_best + i)] = best.x;
            F32(p.best)[2 * (GROUP_Z * p.n_best + i) + 1] = logit_of(best.y) - largest - log(sum);
        } else if (THREAD == 0) {
            U32X2(p.candidates)[slice * p.n_best + i] = best;
        }
    }
}
