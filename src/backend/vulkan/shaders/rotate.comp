/* rotate.comp: applies an rf_rotation to the source, or undoes one in place. A workgroup has one block of a row. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_cast_params
#include "common.glsl"
#include "source.glsl"

shared float values[4096];
#include "hadamard.glsl"

vec4 signs4(uint first)
{
    return 1 - 2 * vec4(uvec4(U32(p.signs)[first / 32] >> first % 32) >> uvec4(0, 1, 2, 3) & 1);
}

/* As rf_rotation_source. */
uint source_col(uint col)
{
    if (p.head_dim == 0)
        return col;
    uint head = col / p.head_dim, group_size = p.n_cols / p.head_dim / p.n_groups;
    return (head % group_size * p.n_groups + head / group_size) * p.head_dim + col % p.head_dim;
}

void main()
{
    float factor = norm_factor();
    uint start = GROUP_X * p.block_size;
    for (uint i = 4 * THREAD; i < p.block_size; i += 4 * THREADS) {
        uint col = source_col(start + i);
        vec4 x = source4(col) * norm_weights4(col) * factor;
        if (p.is_inverse == 0)
            x *= signs4(start + i);
        [[unroll]] for (uint k = 0; k < 4; k++)
            values[i + k] = x[k];
    }
    hadamard(p.block_size, p.block_size);
    for (uint i = 4 * THREAD; i < p.block_size; i += 4 * THREADS) {
        vec4 x = vec4(values[i], values[i + 1], values[i + 2], values[i + 3]);
        store4(p.y, GROUP_Z * p.n_cols, start + i, p.n_cols, p.is_inverse != 0 ? x * signs4(start + i) : x);
    }
}
