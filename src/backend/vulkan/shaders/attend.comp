/* attend.comp: flash attention without cooperative matrices, for decoding on every device.
 *
 * Bound:  memory in decoding, where the heads that share a key head are in one workgroup.
 * Layout: a page at a time. Four threads score each token. Then a thread sums one chunk of every SLICES-th value.
 * Needs:  256 threads, and 4 or 8 QUERIES.
 * Sums:   a token that a query does not see adds an exact 0, so the tile's other queries do not change its result. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_attend_params
#include "common.glsl"
#include "attention.glsl"

layout(constant_id = 5) const uint MAX_BATCH = 1; /* the chunks that a thread fetches at once; a power of two */

const uint OWN_SCORES = QUERIES * PAGE_TOKENS / THREADS; /* score i is of query THREAD / 64 + 4 i */
const uint SLICES = CHUNKS <= 4 ? 64 : CHUNKS <= 8 ? 32 : CHUNKS <= 16 ? 16 : CHUNKS <= 32 ? 8 : 4;
const uint OWN_TOKENS = PAGE_TOKENS / SLICES, BATCH = OWN_TOKENS < MAX_BATCH ? OWN_TOKENS : MAX_BATCH;

shared vec4 queries[QUERIES * 2 * CHUNKS];
shared float parts[8 * THREADS], maxima[QUERIES * 8], weights[PAGE_TOKENS * QUERIES], rescales[QUERIES];

Task task;
float largest[OWN_SCORES], totals[OWN_SCORES];
mat2x4 sums[QUERIES];
uvec4 fetched[BATCH];

/* Chunks past the end of the head repeat the last, and are not used. */
void fetch_keys(uvec2 keys, uint page, uint first)
{
    uint token = readable(task, page, THREAD / 4);
    [[unroll]] for (uint i = 0; i < BATCH; i++)
        fetched[i] = fetch_chunk(K_TYPE, keys, token, min(4 * (first + i) + THREAD % 4, CHUNKS - 1));
}

void fetch_values(uvec2 values, uint page, uint first)
{
    [[unroll]] for (uint i = 0; i < BATCH; i++) {
        uint token = readable(task, page, (first + i) * SLICES + THREAD / CHUNKS % SLICES);
        fetched[i] = fetch_chunk(V_TYPE, values, token, THREAD % CHUNKS);
    }
}

/* The first batch has been fetched. */
void score(uvec2 keys, uint page)
{
    precise vec4 dots[QUERIES];
    [[unroll]] for (uint q = 0; q < QUERIES; q++)
        dots[q] = vec4(0);
    for (uint first = 0; 4 * first < CHUNKS; first += BATCH) {
        if (first > 0)
            fetch_keys(keys, page, first);
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            uint c = 4 * (first + i) + THREAD % 4;
            if (CHUNKS % (4 * BATCH) == 0 || c < CHUNKS) {
                mat2x4 key = decode_chunk(K_TYPE, fetched[i]);
                [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                    dots[q] = fma(key[0], queries[2 * q * CHUNKS + c], dots[q]);
                    dots[q] = fma(key[1], queries[(2 * q + 1) * CHUNKS + c], dots[q]);
                }
            }
        }
    }
    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        precise float total = (dots[q].x + dots[q].y) + (dots[q].z + dots[q].w);
        parts[q * THREADS + THREAD] = total;
    }
}

void update_softmax(uint page)
{
    uint t = THREAD % PAGE_TOKENS;
    precise float scores[OWN_SCORES];
    bool is_seen[OWN_SCORES];
    [[unroll]] for (uint i = 0; i < OWN_SCORES; i++) {
        uint q = THREAD / PAGE_TOKENS + 4 * i, at = q * THREADS + 4 * t;
        is_seen[i] = is_within(page * PAGE_TOKENS + t, visible_to_row(query_of(task, q) / p.group_size));
        scores[i] = is_seen[i] ? (parts[at] + parts[at + 1]) + (parts[at + 2] + parts[at + 3]) : LOWEST;
        float most = lanes_max(scores[i], 8);
        if (t % 8 == 0)
            maxima[8 * q + t / 8] = most;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_SCORES; i++) {
        uint q = THREAD / PAGE_TOKENS + 4 * i;
        float most = largest[i];
        [[unroll]] for (uint k = 0; k < 8; k++)
            most = max(most, maxima[8 * q + k]);
        float rescale = most == largest[i] ? 1 : exp2(largest[i] - most);
        float weight = is_seen[i] ? exp2(scores[i] - most) : 0;
        precise float total = fma(totals[i], rescale, weight);
        largest[i] = most;
        totals[i] = total;
        weights[t * QUERIES + q] = weight;
        if (t == 0)
            rescales[q] = rescale;
    }
}

/* The first batch has been fetched. */
void add_values(uvec2 values, uint page)
{
    if (THREAD >= SLICES * CHUNKS)
        return;
    [[unroll]] for (uint q = 0; q < QUERIES; q++)
        sums[q] *= rescales[q];
    for (uint first = 0; first < OWN_TOKENS; first += BATCH) {
        if (first > 0)
            fetch_values(values, page, first);
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            mat2x4 value = decode_chunk(V_TYPE, fetched[i]);
            [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                vec4 weight = vec4(weights[((first + i) * SLICES + THREAD / CHUNKS) * QUERIES + q]);
                precise vec4 low = fma(weight, value[0], sums[q][0]), high = fma(weight, value[1], sums[q][1]);
                sums[q] = mat2x4(low, high);
            }
        }
    }
}

void write_partials()
{
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_SCORES; i++) {
        float total = lanes_sum(totals[i], 8);
        if (THREAD % 8 == 0)
            maxima[(THREAD + i * THREADS) / 8] = total;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_SCORES; i++) {
        uint q = THREAD / PAGE_TOKENS + 4 * i;
        precise float total = 0;
        [[unroll]] for (uint k = 0; k < 8; k++)
            total += maxima[8 * q + k];
        if (THREAD % PAGE_TOKENS == 0 && q < task.n_queries)
            F32X2(p.stats)[task.first_slot + q] = vec2(largest[i], total);
    }
    [[dont_unroll]] for (uint q = 0; q < task.n_queries; q++) {
        barrier();
        [[unroll]] for (uint k = 0; k < 8; k++)
            parts[8 * THREAD + k] = sums[0][k / 4][k % 4];
        [[unroll]] for (uint k = 1; k < QUERIES; k++) /* so that no index is a variable */
            sums[k - 1] = sums[k];
        barrier();
        for (uint d = THREAD; d < PADDED_DIM; d += THREADS) {
            precise float sum = 0;
            for (uint slice = 0; slice < SLICES; slice++)
                sum += parts[slice * PADDED_DIM + d];
            F32(p.partials)[(task.first_slot + q) * PADDED_DIM + d] = sum;
        }
    }
}

void main()
{
    if (!find_task(task))
        return;
    for (uint i = THREAD; i < QUERIES * 2 * CHUNKS; i += THREADS)
        queries[i] = p.scale * query4(query_of(task, i / (2 * CHUNKS)), i % CHUNKS * 8 + i / CHUNKS % 2 * 4);
    [[unroll]] for (uint i = 0; i < OWN_SCORES; i++)
        largest[i] = LOWEST, totals[i] = 0;
    [[unroll]] for (uint q = 0; q < QUERIES; q++)
        sums[q] = mat2x4(0);
    barrier();
    for (uint page = task.first_page; has_page(task, page); page += p.n_splits) {
        uvec2 keys = keys_of_page(page), values = advance(keys, KEY_BYTES);
        fetch_keys(keys, page, 0);
        score(keys, page);
        fetch_values(values, page, 0);
        barrier();
        update_softmax(page);
        barrier();
        add_values(values, page);
    }
    write_partials();
}
