/* embed.comp: y[t] = scale table[tokens[t]]. A thread decodes one group. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_matmul_params
#include "common.glsl"
#include "weights.glsl"

void main()
{
    uint index = GROUP_X * THREADS + THREAD, token = U32(p.routes)[GROUP_Z];
    if (32 * index >= p.n_cols)
        return;
    open_unit(tile_address(0, token), token, index / UNIT_GROUPS);
    Group group = load_group(index % UNIT_GROUPS);
    float scale = is_set(p.matrix_scales) ? p.scale * F32(p.matrix_scales)[0] : p.scale;
    vec4 values[8];
    [[unroll]] for (uint i = 0; i < 8; i++)
        values[i] = scale * group_values(group, i);
    [[dont_unroll]] for (uint i = 0; i < min(32, p.n_cols - 32 * index); i++)
        F32(p.y)[GROUP_Z * p.n_cols + 32 * index + i] = values[i / 4][i % 4];
}
