/* gemv.comp: the matmul of up to 16 rows, or of their experts.
 *
 * Bound:  memory. Each weight is read once for every ROWS rows of the input.
 * Layout: a thread has one row of the weight, and every n_slices-th unit of it. Eight adjacent threads read 128
 *         adjacent bytes. The input is f32, or with INTEGER_DOT, int8.
 * Sums:   in an order that depends only on the weight's shape, and `precise`, so a row's result is batch-invariant. */
#version 450
#extension GL_GOOGLE_include_directive : require
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#define PARAMS rf_vk_matmul_params
#define UNIT_IN_REGISTERS
#include "common.glsl"
#include "weights.glsl"

layout(constant_id = 4) const uint ROWS = 1;

shared float slice_sums[ROWS * THREADS];

#ifdef INTEGER_DOT
#include "dot.glsl"

const uint INPUT_VECTORS = 3; /* in a group */

float add_group(float sum, Group w, uvec2 x, uint j)
{
    return add_dot(sum, w, uvec4[](U32X4(x)[3 * j], U32X4(x)[3 * j + 1], U32X4(x)[3 * j + 2]));
}
#else
const uint INPUT_VECTORS = 8;

float add_group(float sum, Group w, uvec2 x, uint j)
{
    precise vec4 sums = vec4(sum, 0, 0, 0);
    [[unroll]] for (uint i = 0; i < 8; i++)
        sums = fma(group_values(w, i), F32X4(x)[8 * j + i], sums);
    precise float total = (sums.x + sums.y) + (sums.z + sums.w);
    return total;
}
#endif

void main()
{
    uint tile_threads = RF_VK_TILE_ROWS * p.n_slices, n_tiles = THREADS / tile_threads;
    uint tile = THREAD / tile_threads, slice = THREAD % tile_threads / RF_VK_TILE_ROWS;
    uint n = (GROUP_Z * n_tiles + tile) * RF_VK_TILE_ROWS + THREAD % RF_VK_TILE_ROWS, first_row = GROUP_X * ROWS;
    if (is_set(p.batches) && F32(p.batches)[first_row] == 0)
        return;
    uint matrix = is_set(p.routes) ? U32(p.routes)[first_row] : 0;
    uint n_units = (p.n_cols + 32 * UNIT_GROUPS - 1) / (32 * UNIT_GROUPS);
    bool has_output = tile < n_tiles && n < p.n_outputs;

    float sums[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++)
        sums[r] = 0;
    if (has_output) {
        uvec2 weights = tile_address(matrix, n);
        uint first_input = first_row / p.routes_per_input;
        [[dont_unroll]] for (uint unit = slice; unit < n_units; unit += p.n_slices) {
            open_unit(weights, n, unit);
            uvec2 x = advance(p.x, 16 * (first_input * p.x_stride + unit * UNIT_GROUPS * INPUT_VECTORS));
            [[unroll]] for (uint j = 0; j < UNIT_GROUPS; j++) {
                Group group = load_group(j);
                [[unroll]] for (uint r = 0; r < ROWS; r++) /* the input has room for whole runs of ROWS rows */
                    sums[r] = add_group(sums[r], group, advance(x, 16 * r * p.x_stride), j);
            }
        }
    }
    [[unroll]] for (uint r = 0; r < ROWS; r++)
        slice_sums[r * THREADS + THREAD] = sums[r];
    barrier();

    for (uint r = slice; has_output && r < ROWS && first_row + r < p.n_rows; r += p.n_slices) {
        precise float total = 0;
        for (uint s = 0; s < p.n_slices; s++)
            total += slice_sums[r * THREADS + tile * tile_threads + s * RF_VK_TILE_ROWS + THREAD % RF_VK_TILE_ROWS];
        if (is_set(p.matrix_scales))
            total *= F32(p.matrix_scales)[matrix];
        if (is_set(p.bias))
            total += F32(p.bias)[matrix * p.n_outputs + n];
        uint at = (first_row + r) * p.n_outputs + n;
        total *= p.scale;
        if (p.accumulates != 0)
            total += F32(p.y)[at];
        F32(p.y)[at] = total;
    }
}
