/* delta_rule.comp: the delta rule, a token at a time, and the update of the convolution's history.
 *
 * Bound:  memory in decoding, and the latency of one token's steps in prefill.
 * Layout: eight threads keep a column of S in registers. RUN tokens' operands are staged in shared memory at once.
 * Sums:   `precise`, so that unrolling cannot change them. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_delta_params
#include "common.glsl"
#include "delta.glsl"

const uint COLUMNS = THREADS / 8, KEY_VECTORS = PADDED_KEY / 4, OWN = KEY_VECTORS / 8, RUN = KEY_DIM > 128 ? 8 : 16;

shared vec4 queries[RUN * KEY_VECTORS], keys[RUN * KEY_VECTORS];
shared float values[RUN * COLUMNS], gates[2 * RUN];

/* This thread's part of a run's operands. The next run's are fetched while the current one is computed. */
const uint KEY_LOADS = (RUN * KEY_VECTORS + THREADS - 1) / THREADS, VALUE_LOADS = RUN * COLUMNS / THREADS;
vec4 next_queries[KEY_LOADS], next_keys[KEY_LOADS];
float next_values[VALUE_LOADS], next_gate;

/* Rows from `end` on repeat the last. */
void fetch(uint first_row, uint end)
{
    uint head = GROUP_Y, key_head = p.is_tiled != 0 ? head % p.n_key_heads : head / (p.n_value_heads / p.n_key_heads);
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint item = i * THREADS + THREAD, row = min(first_row + item / KEY_VECTORS, end - 1);
        uint at = row * (p.prepared_stride / 4) + key_head * KEY_VECTORS + item % KEY_VECTORS;
        next_queries[i] = F32X4(p.prepared)[at];
        next_keys[i] = F32X4(p.prepared)[at + p.n_key_heads * KEY_VECTORS];
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint item = i * THREADS + THREAD, row = min(first_row + item / COLUMNS, end - 1);
        uint column = min(GROUP_X * COLUMNS + item % COLUMNS, VALUE_DIM - 1);
        next_values[i] = F32(p.prepared)[row * p.prepared_stride + VALUES_AT + head * VALUE_DIM + column];
    }
    uint row = min(first_row + THREAD / 2 % RUN, end - 1);
    next_gate = F32(p.prepared)[row * p.prepared_stride + GATES_AT + 2 * head + THREAD % 2];
}

void stage()
{
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint item = i * THREADS + THREAD;
        if (item < RUN * KEY_VECTORS)
            queries[item] = next_queries[i], keys[item] = next_keys[i];
    }
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++)
        values[i * THREADS + THREAD] = next_values[i];
    if (THREAD < 2 * RUN)
        gates[THREAD] = next_gate;
}

/* The workgroups after the last head do this. */
void update_history(rf_vk_span span)
{
    uint n_threads = gl_NumWorkGroups.x * (gl_NumWorkGroups.y - p.n_value_heads) * THREADS;
    uint first = ((GROUP_Y - p.n_value_heads) * gl_NumWorkGroups.x + GROUP_X) * THREADS + THREAD;
    for (uint c = first; c < N_CHANNELS; c += n_threads) {
        float latest[CONV_KERNEL];
        [[unroll]] for (uint j = 0; j < N_PAST; j++)
            latest[j] = mixed_at(span, span.n_rows + j, c);
        [[unroll]] for (uint j = 0; j < N_PAST; j++)
            F32(history_of(span))[j * N_CHANNELS + c] = latest[j];
    }
}

float column_sum(vec4 parts)
{
    precise float sum = (parts.x + parts.y) + (parts.z + parts.w);
    return lanes_sum(sum, 8);
}

void main()
{
    rf_vk_span span = Spans(p.spans).at[GROUP_Z];
    if (GROUP_Y >= p.n_value_heads) {
        update_history(span);
        return;
    }
    uint end = span.first_row + span.n_rows, lane = THREAD % 8, column = GROUP_X * COLUMNS + THREAD / 8;
    uint index = GROUP_Y * VALUE_DIM + min(column, VALUE_DIM - 1);
    uvec2 state = advance(span.recurrent, p.state_offset);
    precise vec4 s[OWN];
    [[unroll]] for (uint i = 0; i < OWN; i++)
        s[i] = load4(state, index * KEY_DIM, 4 * (8 * i + lane), KEY_DIM);
    fetch(span.first_row, end);

    for (uint done = 0; done < span.n_rows; done += RUN) {
        uint n_rows = min(RUN, span.n_rows - done);
        barrier();
        stage();
        barrier();
        if (done + RUN < span.n_rows)
            fetch(span.first_row + done + RUN, end);
        for (uint t = 0; t < n_rows; t++) {
            vec4 k[OWN];
            precise vec4 predicted = vec4(0), result = vec4(0);
            [[unroll]] for (uint i = 0; i < OWN; i++) {
                k[i] = keys[t * KEY_VECTORS + 8 * i + lane];
                s[i] *= gates[2 * t];
                predicted = fma(s[i], k[i], predicted);
            }
            precise float delta = gates[2 * t + 1] * (values[t * COLUMNS + THREAD / 8] - column_sum(predicted));
            [[unroll]] for (uint i = 0; i < OWN; i++) {
                s[i] = fma(k[i], vec4(delta), s[i]);
                result = fma(s[i], queries[t * KEY_VECTORS + 8 * i + lane], result);
            }
            float y = column_sum(result);
            if (lane == 0 && column < VALUE_DIM && is_set(p.y))
                F32(p.y)[(span.first_row + done + t) * p.n_value_heads * VALUE_DIM + index] = y;
        }
    }
    if (p.keeps_state == 0 && column < VALUE_DIM) {
        [[unroll]] for (uint i = 0; i < OWN; i++)
            store4(state, index * KEY_DIM, 4 * (8 * i + lane), KEY_DIM, s[i]);
    }
}
