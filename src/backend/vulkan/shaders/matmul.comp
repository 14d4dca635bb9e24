/* matmul.comp: the matmul of more than 16 rows, or of their experts.
 *
 * Bound:  arithmetic, and the shared memory that feeds it.
 * Layout: a workgroup computes TILE_M rows by TILE_N outputs. Each step decodes STEP_GROUPS groups of the weights into
 *         shared memory as f16, beside the f16 input, and loads the next step's operands while it multiplies.
 *         With INTEGER_DOT, both are int8 codes and scales instead.
 * Sums:   f32, with COOPMAT in cooperative matrices. */
#version 450
#extension GL_GOOGLE_include_directive : require
#ifdef COOPMAT
#include "coopmat.glsl"
#endif
#ifdef INTEGER_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#define PARAMS rf_vk_matmul_params
#include "common.glsl"
#include "weights.glsl"

layout(constant_id = 4) const uint TILE_M = 64;
layout(constant_id = 5) const uint TILE_N = 64;
layout(constant_id = 6) const uint STEP_GROUPS = 1;

#ifdef INTEGER_DOT
#include "dot.glsl"
const uint TILE_VECTORS = 3; /* for a group */
#else
const uint TILE_VECTORS = 4;
#endif

const uint STEP_VECTORS = TILE_VECTORS * STEP_GROUPS, STRIDE = STEP_VECTORS | 1; /* odd, to avoid bank conflicts */
const uint X_LOADS = (TILE_M * STEP_VECTORS + THREADS - 1) / THREADS;
const uint W_LOADS = (TILE_N * STEP_GROUPS + THREADS - 1) / THREADS;

shared uvec4 x_tile[TILE_M * STRIDE], w_tile[TILE_N * STRIDE];
shared uint output_rows[TILE_M];
shared float output_scales[TILE_M];

uint matrix;

/* Finishes four outputs, from column n of the tile on. */
void emit(uint m, uint n, vec4 sums)
{
    uint row = output_rows[m], first = GROUP_Z * TILE_N + n;
    if (row == RF_VK_NONE)
        return;
    sums *= output_scales[m];
    if (is_set(p.bias))
        sums += p.scale * load4(p.bias, matrix * p.n_outputs, first, p.n_outputs);
    if (p.accumulates != 0)
        sums += load4(p.y, row * p.n_outputs, first, p.n_outputs);
    store4(p.y, row * p.n_outputs, first, p.n_outputs, sums);
}

#ifdef COOPMAT
layout(constant_id = 7) const uint SUBGROUPS_M = 2;
layout(constant_id = 8) const uint SUBGROUPS_N = 2;

const uint N_SUBGROUPS = SUBGROUPS_M * SUBGROUPS_N;
const uint OWN_M = TILE_M / SUBGROUPS_M / SIDE, OWN_N = TILE_N / SUBGROUPS_N / SIDE, SIDE_VECTORS = SIDE * SIDE / 4;

shared vec4 staged[N_SUBGROUPS * SIDE_VECTORS];
Sums sums[OWN_M * OWN_N];

#define FIRST_M (gl_SubgroupID % SUBGROUPS_M * OWN_M * SIDE)
#define FIRST_N (gl_SubgroupID / SUBGROUPS_M * OWN_N * SIDE)

void clear_sums()
{
    [[unroll]] for (uint i = 0; i < OWN_M * OWN_N; i++)
        sums[i] = Sums(0);
}

void multiply_tiles()
{
    [[unroll]] for (uint k = 0; k < STEP_VECTORS; k += SIDE / 8) {
        MatrixB w[OWN_N];
        [[unroll]] for (uint n = 0; n < OWN_N; n++)
            coopMatLoad(w[n], w_tile, (FIRST_N + n * SIDE) * STRIDE + k, STRIDE, BY_COLUMNS);
        [[unroll]] for (uint m = 0; m < OWN_M; m++) {
            MatrixA x;
            coopMatLoad(x, x_tile, (FIRST_M + m * SIDE) * STRIDE + k, STRIDE, BY_ROWS);
            [[unroll]] for (uint n = 0; n < OWN_N; n++)
                sums[m * OWN_N + n] = coopMatMulAdd(x, w[n], sums[m * OWN_N + n]);
        }
    }
}

void emit_sums()
{
    uint own = gl_SubgroupID * SIDE_VECTORS;
    [[unroll]] for (uint i = 0; i < OWN_M * OWN_N; i++) {
        coopMatStore(sums[i], staged, own, SIDE / 4, BY_ROWS);
        sync_subgroup();
        [[dont_unroll]] for (uint v = gl_SubgroupInvocationID; v < SIDE_VECTORS; v += LANES)
            emit(FIRST_M + i / OWN_N * SIDE + 4 * v / SIDE, FIRST_N + i % OWN_N * SIDE + 4 * v % SIDE, staged[own + v]);
        sync_subgroup();
    }
}
#else
/* A thread has four adjacent outputs of every M_THREADS-th row. */
const uint M_THREADS = THREADS / (TILE_N / 4), OWN_M = TILE_M / M_THREADS;
vec4 sums[OWN_M];

void clear_sums()
{
    [[unroll]] for (uint m = 0; m < OWN_M; m++)
        sums[m] = vec4(0);
}

#ifdef INTEGER_DOT
void multiply_tiles()
{
    [[dont_unroll]] for (uint k = 0; k < STEP_VECTORS; k += 3) {
        Group w[4];
        [[unroll]] for (uint n = 0; n < 4; n++) {
            uint at = (THREAD / M_THREADS * 4 + n) * STRIDE + k;
            w[n].codes[0] = w_tile[at], w[n].codes[1] = w_tile[at + 1];
            vec4 factors = uintBitsToFloat(w_tile[at + 2]);
            w[n].scale = factors.xy, w[n].offset = factors.zw;
        }
        [[unroll]] for (uint m = 0; m < OWN_M; m++) {
            uint at = (THREAD % M_THREADS + m * M_THREADS) * STRIDE + k;
            uvec4 x[3] = {x_tile[at], x_tile[at + 1], x_tile[at + 2]};
            [[unroll]] for (uint n = 0; n < 4; n++)
                sums[m][n] = add_dot(sums[m][n], w[n], x);
        }
    }
}
#else
void multiply_tiles()
{
    [[dont_unroll]] for (uint k = 0; k < STEP_VECTORS; k++) {
        uvec4 w[4];
        [[unroll]] for (uint n = 0; n < 4; n++)
            w[n] = w_tile[(THREAD / M_THREADS * 4 + n) * STRIDE + k];
        [[unroll]] for (uint m = 0; m < OWN_M; m++) {
            uvec4 x = x_tile[(THREAD % M_THREADS + m * M_THREADS) * STRIDE + k];
            [[unroll]] for (uint i = 0; i < 4; i++) {
                [[unroll]] for (uint n = 0; n < 4; n++) {
                    vec2 a = unpackHalf2x16(x[i]), b = unpackHalf2x16(w[n][i]);
                    sums[m][n] = fma(a.x, b.x, fma(a.y, b.y, sums[m][n]));
                }
            }
        }
    }
}
#endif

void emit_sums()
{
    [[unroll]] for (uint m = 0; m < OWN_M; m++)
        emit(THREAD % M_THREADS + m * M_THREADS, THREAD / M_THREADS * 4, sums[m]);
}
#endif

/* Values 4 i to 4 i + 3 of a group as f16, in the input's order. */
uvec2 group_halves(Group group, const uint i)
{
#ifdef COOPMAT
    if (HAS_CODES) { /* with 0x64 above it, an unsigned byte is an f16 that is 1024 too large */
        uint bytes = group.codes[i / 4][i % 4];
        uvec2 biased = uvec2(bytes, bytes >> 8) & 0x00FF00FF ^ 0x64806480;
        precise f16vec4 codes = f16vec4(unpackFloat2x16(biased.x), unpackFloat2x16(biased.y)) - 1152.0hf;
        f16vec4 values = fma(codes, f16vec4(group.scale[i / 4]), f16vec4(group.offset[i / 4]));
        return uvec2(packFloat2x16(values.xy), packFloat2x16(values.zw));
    }
#endif
    vec4 values = group_values(group, i);
    return uvec2(pack_halves(values.xz), pack_halves(values.yw));
}

/* Vector v of a group in w_tile. */
uvec4 tile_vector(Group group, const uint v)
{
#ifdef INTEGER_DOT
    return v < 2 ? group.codes[v] : floatBitsToUint(vec4(group.scale, group.offset));
#else
    return uvec4(group_halves(group, 2 * v), group_halves(group, 2 * v + 1));
#endif
}

/* What this thread loads in each step. Rows past the end repeat the last one. */
uint x_starts[X_LOADS], w_rows[W_LOADS];
uvec2 w_tiles[W_LOADS];
uvec4 next_x[X_LOADS];
Group next_w[W_LOADS];

#define LOADS_X(i) (TILE_M * STEP_VECTORS % THREADS == 0 || THREAD + (i) * THREADS < TILE_M * STEP_VECTORS)
#define LOADS_W(i) (TILE_N * STEP_GROUPS % THREADS == 0 || THREAD + (i) * THREADS < TILE_N * STEP_GROUPS)

void load_step(uint step)
{
    [[unroll]] for (uint i = 0; i < X_LOADS; i++)
        if (LOADS_X(i))
            next_x[i] = U32X4(p.x)[x_starts[i] + step * STEP_VECTORS];
    [[unroll]] for (uint i = 0; i < W_LOADS; i++) {
        uint group = step * STEP_GROUPS + (THREAD + i * THREADS) / TILE_N;
        if (LOADS_W(i)) {
            open_unit(w_tiles[i], w_rows[i], group / UNIT_GROUPS);
            next_w[i] = load_group(group % UNIT_GROUPS);
        }
    }
}

void store_step()
{
    [[unroll]] for (uint i = 0; i < X_LOADS; i++) {
        uint item = THREAD + i * THREADS;
        if (LOADS_X(i))
            x_tile[item / STEP_VECTORS * STRIDE + item % STEP_VECTORS] = next_x[i];
    }
    [[unroll]] for (uint i = 0; i < W_LOADS; i++) {
        uint item = THREAD + i * THREADS, at = item % TILE_N * STRIDE + item / TILE_N * TILE_VECTORS;
        if (LOADS_W(i)) {
            [[unroll]] for (uint v = 0; v < TILE_VECTORS; v++)
                w_tile[at + v] = tile_vector(next_w[i], v);
        }
    }
}

void main()
{
    uvec4 batch = is_set(p.batches) ? U32X4(p.batches)[GROUP_X] : uvec4(0, GROUP_X * TILE_M, p.n_rows, 0);
    uint first = batch.y, end = batch.z;
    if (first >= end)
        return;
    matrix = batch.x;
    float scale = is_set(p.matrix_scales) ? p.scale * F32(p.matrix_scales)[matrix] : p.scale;
    for (uint m = THREAD; m < TILE_M; m += THREADS) {
        uint row = min(first + m, end - 1);
        if (is_set(p.batches))
            row = U32(p.routes)[row];
        output_rows[m] = first + m < end ? row : RF_VK_NONE;
        output_scales[m] = is_set(p.row_scales) ? scale * F32(p.row_scales)[row / p.routes_per_input] : scale;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < X_LOADS; i++) {
        uint item = THREAD + i * THREADS, m = min(item / STEP_VECTORS, min(TILE_M, end - first) - 1);
        x_starts[i] = output_rows[m] / p.routes_per_input * p.x_stride + item % STEP_VECTORS;
    }
    [[unroll]] for (uint i = 0; i < W_LOADS; i++) {
        w_rows[i] = min(GROUP_Z * TILE_N + (THREAD + i * THREADS) % TILE_N, p.n_outputs - 1);
        w_tiles[i] = tile_address(matrix, w_rows[i]);
    }

    clear_sums();
    uint n_steps = (p.n_cols + 32 * STEP_GROUPS - 1) / (32 * STEP_GROUPS);
    load_step(0);
    [[dont_unroll]] for (uint step = 0; step < n_steps; step++) {
        store_step();
        barrier();
        load_step(min(step + 1, n_steps - 1));
        multiply_tiles();
        barrier();
    }
    emit_sums();
}
