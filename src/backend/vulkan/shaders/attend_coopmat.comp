/* attend_coopmat.comp: flash attention for prefill, in cooperative matrices.
 *
 * Bound:  the cache's bandwidth, as each workgroup reads all its keys and values for only QUERIES queries.
 * Layout: a page at a time. Each of four subgroups scores a quarter of its tokens, and then sums a quarter of the head.
 *         Whole f16 pages are loaded straight into matrices, and others are decoded through shared memory. */
#version 450
#extension GL_GOOGLE_include_directive : require
#include "coopmat.glsl"
#define PARAMS rf_vk_attend_params
#include "common.glsl"
#include "attention.glsl"

layout(constant_id = 5) const uint SIDE = 16;

const uint SUBGROUPS = 4, LANES = THREADS / SUBGROUPS, SIDE_CHUNKS = SIDE / 8;
const uint QUERY_TILES = QUERIES / SIDE, DIM_TILES = PADDED_DIM / SIDE;
const uint OWN_DIM_TILES = (DIM_TILES + SUBGROUPS - 1) / SUBGROUPS;
const uint QUERY_THREADS = THREADS / QUERIES, OWN_VECTORS = PAGE_TOKENS / 4 / QUERY_THREADS; /* in the softmax */
const uint Q_STRIDE = CHUNKS + 1, SCORE_STRIDE = PAGE_TOKENS / 4 + 1, WEIGHT_STRIDE = PAGE_TOKENS / 4 + 2;

shared uvec4 queries[QUERIES * Q_STRIDE], staged[SUBGROUPS * SIDE * SIDE_CHUNKS];
shared vec4 scores[QUERIES * SCORE_STRIDE], rescales[QUERIES * SIDE / 4];
shared uvec2 weights[QUERIES * WEIGHT_STRIDE];

Task task;
Sums sums[QUERY_TILES * OWN_DIM_TILES];
float largest = LOWEST, total = 0; /* of query THREAD / QUERY_THREADS */

uvec4 pack_chunk(vec4 low, vec4 high)
{
    return uvec4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
}

/* Decodes a square of a plane into this subgroup's part of `staged`, and returns where that is. Tokens that the task
 * does not see may be NaN, so they become 0. */
uint stage(const uint type, uvec2 plane, uint page, uint first_token, uint first_chunk)
{
    uint own = gl_SubgroupID * SIDE * SIDE_CHUNKS;
    sync_subgroup();
    for (uint i = gl_SubgroupInvocationID; i < SIDE * SIDE_CHUNKS; i += LANES) {
        uint t = first_token + i / SIDE_CHUNKS;
        mat2x4 chunk = mat2x4(0);
        if (is_within(page * PAGE_TOKENS + t, task.tokens))
            chunk = load_chunk(type, plane, t, first_chunk + i % SIDE_CHUNKS);
        staged[own + i] = pack_chunk(chunk[0], chunk[1]);
    }
    sync_subgroup();
    return own;
}

void score(uvec2 keys, uint page)
{
    for (uint t = gl_SubgroupID * SIDE; t < PAGE_TOKENS; t += SUBGROUPS * SIDE) {
        Sums dots[QUERY_TILES];
        [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
            dots[m] = Sums(0);
        [[unroll]] for (uint c = 0; c < CHUNKS; c += SIDE_CHUNKS) {
            MatrixB key;
            if (K_TYPE == KV_F16) /* a NaN reaches only its own token's scores, which are masked */
                coopMatLoad(key, Uvec4s(keys).at, t * CHUNKS + c, CHUNKS, BY_COLUMNS);
            else
                coopMatLoad(key, staged, stage(K_TYPE, keys, page, t, c), SIDE_CHUNKS, BY_COLUMNS);
            [[unroll]] for (uint m = 0; m < QUERY_TILES; m++) {
                MatrixA query;
                coopMatLoad(query, queries, m * SIDE * Q_STRIDE + c, Q_STRIDE, BY_ROWS);
                dots[m] = coopMatMulAdd(query, key, dots[m]);
            }
        }
        [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
            coopMatStore(dots[m], scores, m * SIDE * SCORE_STRIDE + t / 4, SCORE_STRIDE, BY_ROWS);
    }
}

void update_softmax(uint page, uvec2 visible)
{
    uint q = THREAD / QUERY_THREADS, part = THREAD % QUERY_THREADS;
    vec4 own[OWN_VECTORS];
    float most = largest;
    [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++) {
        uint v = i * QUERY_THREADS + part;
        uvec4 offsets = page * PAGE_TOKENS + 4 * v + uvec4(0, 1, 2, 3) - visible.x;
        bvec4 is_seen = lessThan(offsets, uvec4(visible.y - visible.x));
        own[i] = mix(vec4(LOWEST), p.scale * scores[q * SCORE_STRIDE + v], is_seen);
        most = max(most, max_of(own[i]));
    }
    most = lanes_max(most, QUERY_THREADS);
    float rescale = exp2(largest - most), base = most == LOWEST ? 0 : most;
    largest = most;
    total *= rescale;
    [[unroll]] for (uint i = 0; i < OWN_VECTORS; i++) {
        vec4 weight = exp2(own[i] - base);
        total += sum_of(weight);
        weights[q * WEIGHT_STRIDE + i * QUERY_THREADS + part] = uvec2(pack_halves(weight.xy), pack_halves(weight.zw));
    }
    for (uint i = part; i < SIDE / 4; i += QUERY_THREADS)
        rescales[q * SIDE / 4 + i] = vec4(rescale);
}

#define OWN_DIM_TILE(n) ((n) * SUBGROUPS + gl_SubgroupID)
#define HAS_DIM_TILE(n) (DIM_TILES % SUBGROUPS == 0 || OWN_DIM_TILE(n) < DIM_TILES)

/* Adds the values of SIDE tokens from t on. */
void add_values(uvec2 values, uint page, uint t, const bool is_direct)
{
    MatrixA weight[QUERY_TILES];
    [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
        coopMatLoad(weight[m], weights, m * SIDE * WEIGHT_STRIDE + t / 4, WEIGHT_STRIDE, BY_ROWS);
    [[unroll]] for (uint n = 0; n < OWN_DIM_TILES; n++) {
        if (HAS_DIM_TILE(n)) {
            MatrixB value;
            uint c = OWN_DIM_TILE(n) * SIDE_CHUNKS;
            if (is_direct)
                coopMatLoad(value, Uvec4s(values).at, t * CHUNKS + c, CHUNKS, BY_ROWS);
            else
                coopMatLoad(value, staged, stage(V_TYPE, values, page, t, c), SIDE_CHUNKS, BY_ROWS);
            [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
                sums[m * OWN_DIM_TILES + n] = coopMatMulAdd(weight[m], value, sums[m * OWN_DIM_TILES + n]);
        }
    }
}

void add_page(uvec2 values, uint page)
{
    [[unroll]] for (uint m = 0; m < QUERY_TILES; m++) {
        Sums rescale;
        coopMatLoad(rescale, rescales, m * SIDE * SIDE / 4, SIDE / 4, BY_ROWS);
        [[unroll]] for (uint n = 0; n < OWN_DIM_TILES; n++)
            sums[m * OWN_DIM_TILES + n] = sums[m * OWN_DIM_TILES + n] * rescale;
    }
    if (V_TYPE == KV_F16 && page * PAGE_TOKENS >= task.tokens.x && (page + 1) * PAGE_TOKENS <= task.tokens.y) {
        [[unroll]] for (uint t = 0; t < PAGE_TOKENS; t += SIDE)
            add_values(values, page, t, true);
    } else {
        [[dont_unroll]] for (uint t = 0; t < PAGE_TOKENS; t += SIDE)
            add_values(values, page, t, false);
    }
}

void main()
{
    if (!find_task(task))
        return;
    for (uint i = THREAD; i < QUERIES * CHUNKS; i += THREADS) {
        uint query = query_of(task, i / CHUNKS), c = i % CHUNKS;
        queries[i / CHUNKS * Q_STRIDE + c] = pack_chunk(clamp(query4(query, 8 * c), -LARGEST_HALF, LARGEST_HALF),
                                                        clamp(query4(query, 8 * c + 4), -LARGEST_HALF, LARGEST_HALF));
    }
    [[unroll]] for (uint i = 0; i < QUERY_TILES * OWN_DIM_TILES; i++)
        sums[i] = Sums(0);
    uvec2 visible = visible_to_row(query_of(task, THREAD / QUERY_THREADS) / p.group_size);
    barrier();
    for (uint page = task.first_page; page * PAGE_TOKENS < task.tokens.y; page += p.n_splits) {
        uvec2 keys = keys_of_page(page);
        score(keys, page);
        barrier();
        update_softmax(page, visible);
        barrier();
        add_page(advance(keys, KEY_BYTES), page);
    }

    total = lanes_sum(total, QUERY_THREADS);
    if (THREAD % QUERY_THREADS == 0)
        F32X2(p.stats)[task.first_slot + THREAD / QUERY_THREADS] = vec2(largest, total);
    [[unroll]] for (uint i = 0; i < QUERY_TILES * OWN_DIM_TILES; i++) {
        uint slot = task.first_slot + i / OWN_DIM_TILES * SIDE, n = i % OWN_DIM_TILES;
        if (HAS_DIM_TILE(n))
            coopMatStore(sums[i], Vec4s(p.partials).at, (slot * PADDED_DIM + OWN_DIM_TILE(n) * SIDE) / 4,
                         PADDED_DIM / 4, BY_ROWS);
    }
}
