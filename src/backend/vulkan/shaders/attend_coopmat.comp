/* attend_coopmat.comp: flash attention for prefill, in cooperative matrices.
 *
 * Bound:  the cache's bandwidth, as each workgroup reads all its keys and values for only QUERIES queries.
 * Layout: a page at a time. Each of four subgroups scores a quarter of its tokens, and then sums a quarter of the head.
 *         A thread has one chunk of each square of 16 tokens by 16 values. It fetches a page's values while the keys
 *         are in use, and the next page's keys while the values are, and decodes them through shared memory. */
#version 450
#extension GL_GOOGLE_include_directive : require
#include "coopmat.glsl"
#define PARAMS rf_vk_attend_params
#include "common.glsl"
#include "attention.glsl"

const uint SUBGROUPS = PAGE_TOKENS / SIDE, QUERY_TILES = QUERIES / SIDE, DIM_TILES = PADDED_DIM / SIDE;
const uint OWN_DIM_TILES = (DIM_TILES + SUBGROUPS - 1) / SUBGROUPS;
const uint QUERY_THREADS = THREADS / QUERIES, OWN_VECTORS = PAGE_TOKENS / 4 / QUERY_THREADS; /* in the softmax */
const uint Q_STRIDE = CHUNKS + 1, SCORE_STRIDE = PAGE_TOKENS / 4 + 1, WEIGHT_STRIDE = PAGE_TOKENS / 4 + 2;

/* Squares come in OWN_DIM_TILES batches of four: for keys along the head, and for values along the page. */
shared uvec4 queries[QUERIES * Q_STRIDE], staged[SUBGROUPS * 4 * LANES];
shared vec4 scores[QUERIES * SCORE_STRIDE], rescales[QUERIES * SIDE / 4];
shared uvec2 weights[QUERIES * WEIGHT_STRIDE];

Task task;
uvec4 fetched[4 * OWN_DIM_TILES];
Sums sums[QUERY_TILES * OWN_DIM_TILES];
float largest = LOWEST, total = 0; /* of query THREAD / QUERY_THREADS */

#define LANE gl_SubgroupInvocationID
#define STAGED_AT(i) ((4 * gl_SubgroupID + (i)) * LANES)
#define OWN_DIM_TILE(n) (gl_SubgroupID * OWN_DIM_TILES + (n))

uvec4 pack_chunk(vec4 low, vec4 high)
{
    return uvec4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
}

/* Tiles past the end of the head repeat the last, and their results are dropped. */
uvec4 fetch_square(const uint type, uvec2 plane, uint page, uint token_tile, uint dim_tile)
{
    uint token = readable(task, page, token_tile * SIDE + LANE / 2);
    return fetch_chunk(type, plane, token, 2 * min(dim_tile, DIM_TILES - 1) + LANE % 2);
}

void fetch_keys(uvec2 keys, uint page, const uint batch)
{
    [[unroll]] for (uint i = 0; i < 4; i++)
        fetched[4 * batch + i] = fetch_square(K_TYPE, keys, page, gl_SubgroupID, 4 * batch + i);
}

void fetch_values(uvec2 values, uint page, const uint batch)
{
    [[unroll]] for (uint i = 0; i < 4; i++)
        fetched[4 * batch + i] = fetch_square(V_TYPE, values, page, i, OWN_DIM_TILE(batch));
}

void stage(const uint type, const uint batch)
{
    sync_subgroup();
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 halves = fetched[4 * batch + i];
        if (type != KV_F16) {
            mat2x4 chunk = decode_chunk(type, halves);
            halves = pack_chunk(chunk[0], chunk[1]);
        }
        staged[STAGED_AT(i) + LANE] = halves;
    }
    sync_subgroup();
}

void score(uvec2 values, uint page)
{
    Sums dots[QUERY_TILES];
    [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
        dots[m] = Sums(0);
    [[unroll]] for (uint batch = 0; batch < OWN_DIM_TILES; batch++) {
        stage(K_TYPE, batch);
        fetch_values(values, page, batch);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (4 * batch + i < DIM_TILES) {
                MatrixB key;
                coopMatLoad(key, staged, STAGED_AT(i), 2, BY_COLUMNS);
                [[unroll]] for (uint m = 0; m < QUERY_TILES; m++) {
                    MatrixA query;
                    coopMatLoad(query, queries, m * SIDE * Q_STRIDE + 2 * (4 * batch + i), Q_STRIDE, BY_ROWS);
                    dots[m] = coopMatMulAdd(query, key, dots[m]);
                }
            }
        }
    }
    [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
        coopMatStore(dots[m], scores, m * SIDE * SCORE_STRIDE + gl_SubgroupID * SIDE / 4, SCORE_STRIDE, BY_ROWS);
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

void add_values(uvec2 next_keys, uint next_page)
{
    MatrixA weight[QUERY_TILES * 4];
    [[unroll]] for (uint m = 0; m < QUERY_TILES; m++) {
        Sums rescale;
        coopMatLoad(rescale, rescales, m * SIDE * SIDE / 4, SIDE / 4, BY_ROWS);
        [[unroll]] for (uint n = 0; n < OWN_DIM_TILES; n++)
            sums[m * OWN_DIM_TILES + n] = sums[m * OWN_DIM_TILES + n] * rescale;
        [[unroll]] for (uint i = 0; i < 4; i++)
            coopMatLoad(weight[4 * m + i], weights, m * SIDE * WEIGHT_STRIDE + i * SIDE / 4, WEIGHT_STRIDE, BY_ROWS);
    }
    [[unroll]] for (uint n = 0; n < OWN_DIM_TILES; n++) {
        stage(V_TYPE, n);
        fetch_keys(next_keys, next_page, n);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            MatrixB value;
            coopMatLoad(value, staged, STAGED_AT(i), 2, BY_ROWS);
            [[unroll]] for (uint m = 0; m < QUERY_TILES; m++)
                sums[m * OWN_DIM_TILES + n] = coopMatMulAdd(weight[4 * m + i], value, sums[m * OWN_DIM_TILES + n]);
        }
    }
}

void attend_to_pages()
{
    uvec2 keys = keys_of_page(task.first_page);
    [[unroll]] for (uint batch = 0; batch < OWN_DIM_TILES; batch++)
        fetch_keys(keys, task.first_page, batch);
    uvec2 visible = visible_to_row(query_of(task, THREAD / QUERY_THREADS) / p.group_size);
    [[dont_unroll]] for (uint page = task.first_page; has_page(task, page); page += p.n_splits) {
        uint next_page = has_page(task, page + p.n_splits) ? page + p.n_splits : page;
        uvec2 next_keys = keys_of_page(next_page);
        score(advance(keys, KEY_BYTES), page);
        barrier();
        update_softmax(page, visible);
        barrier();
        add_values(next_keys, next_page);
        keys = next_keys;
    }
}

void main()
{
    if (!find_task(task))
        return;
    for (uint i = THREAD; i < QUERIES * CHUNKS; i += THREADS) {
        uint query = query_of(task, i / CHUNKS), c = i % CHUNKS;
        vec4 low = query4(query, 8 * c), high = query4(query, 8 * c + 4);
        queries[i / CHUNKS * Q_STRIDE + c] =
            pack_chunk(clamp(low, -LARGEST_HALF, LARGEST_HALF), clamp(high, -LARGEST_HALF, LARGEST_HALF));
    }
    [[unroll]] for (uint i = 0; i < QUERY_TILES * OWN_DIM_TILES; i++)
        sums[i] = Sums(0);
    barrier();
    if (has_page(task, task.first_page))
        attend_to_pages();

    total = lanes_sum(total, QUERY_THREADS);
    if (THREAD % QUERY_THREADS == 0)
        F32X2(p.stats)[task.first_slot + THREAD / QUERY_THREADS] = vec2(largest, total);
    [[unroll]] for (uint i = 0; i < QUERY_TILES * OWN_DIM_TILES; i++) {
        uint slot = task.first_slot + i / OWN_DIM_TILES * SIDE, tile = OWN_DIM_TILE(i % OWN_DIM_TILES);
        if (tile < DIM_TILES)
            coopMatStore(sums[i], Vec4s(p.partials).at, (slot * PADDED_DIM + tile * SIDE) / 4, PADDED_DIM / 4, BY_ROWS);
    }
}
