/* probe.comp: one head's attention weights in one span, averaged over its probe rows. In the first pass a workgroup
 * finds the log of one row's softmax sum. In the second, AVERAGES, a thread has one token. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_attend_params
#include "common.glsl"
#include "attention.glsl"

layout(constant_id = 5) const bool AVERAGES = false;

shared vec4 query[2 * CHUNKS];

void load_query(uint row)
{
    barrier();
    for (uint i = THREAD; i < 2 * CHUNKS; i += THREADS)
        query[i] = p.scale * query4(row * p.group_size + p.head % p.group_size, 4 * i);
    barrier();
}

float score(uint token)
{
    uvec2 keys = keys_of_page(token / PAGE_TOKENS);
    vec4 dots = vec4(0);
    for (uint c = 0; c < CHUNKS; c++) {
        mat2x4 key = decode_chunk(K_TYPE, fetch_chunk(K_TYPE, keys, token % PAGE_TOKENS, c));
        dots = fma(key[0], query[2 * c], fma(key[1], query[2 * c + 1], dots));
    }
    return sum_of(dots);
}

void find_log_sum(uint first_row)
{
    load_query(first_row + GROUP_Z);
    uvec2 visible = visible_to_row(first_row + GROUP_Z);
    float largest = LOWEST, sum = 0;
    for (uint token = visible.x + THREAD; token < visible.y; token += THREADS) {
        float s = score(token), most = max(largest, s);
        sum = sum * exp2(largest - most) + exp2(s - most);
        largest = most;
    }
    float overall = group_max(largest);
    sum = group_sum(sum * exp2(largest - overall));
    if (THREAD == 0)
        F32(p.stats)[GROUP_Z] = overall + log2(sum);
}

void average(uint first_row)
{
    uint token = GROUP_Z * THREADS + THREAD;
    float sum = 0;
    for (uint i = 0; i < span.n_probe_rows; i++) {
        load_query(first_row + i);
        if (is_within(token, visible_to_row(first_row + i)))
            sum += exp2(score(token) - F32(p.stats)[i]);
    }
    if (token < span.position + span.n_rows)
        F32(p.y)[token] = sum / float(max(span.n_probe_rows, 1));
}

void main()
{
    span = Spans(p.spans).at[0];
    kv_head = p.head / p.group_size;
    if (AVERAGES)
        average(span.n_rows - span.n_probe_rows);
    else
        find_log_sum(span.n_rows - span.n_probe_rows);
}
