/* delta_prepare.comp: the delta net's convolution, norms and gates, for one head of q, k or v in one row. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_delta_params
#include "common.glsl"
#include "delta.glsl"

const uint OWN = ((PADDED_KEY > VALUE_DIM ? PADDED_KEY : VALUE_DIM) + THREADS - 1) / THREADS;

void write_gates(uint head, float a, float b, float decay)
{
    uint at = GROUP_Z * p.prepared_stride + GATES_AT + 2 * head;
    float e = exp(min(a, 20)), softplus = a > 20 ? a : e < 0.01 ? e * (1 - e * (0.5 - e / 3)) : log(1 + e);
    F32(p.prepared)[at] = exp(decay * softplus);
    F32(p.prepared)[at + 1] = sigmoid(b);
}

void main()
{
    uint span_index = U32(p.rows)[4 * GROUP_Z];
    if (span_index == RF_VK_NONE)
        return;
    rf_vk_span span = Spans(p.spans).at[span_index];
    uint n_keys = min(GROUP_X, 2 * p.n_key_heads), n_values = GROUP_X - n_keys; /* the heads before this one */
    bool is_value = GROUP_X >= 2 * p.n_key_heads;
    uint first_channel = n_keys * KEY_DIM + n_values * VALUE_DIM, dim = is_value ? VALUE_DIM : KEY_DIM;
    uint index = GROUP_Z * p.n_value_heads + n_values; /* these loads are in flight during the convolution's */
    vec4 gates = vec4(F32(p.a)[index], F32(p.dt_bias)[n_values], F32(p.b)[index], F32(p.decay)[n_values]);

    float own[OWN], squares = 0;
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        uint d = i * THREADS + THREAD, c = first_channel + min(d, dim - 1);
        float sum = 0;
        [[unroll]] for (uint j = 0; j < CONV_KERNEL; j++)
            sum = fma(F32(p.conv)[c * CONV_KERNEL + j], mixed_at(span, GROUP_Z - span.first_row + j, c), sum);
        own[i] = d < dim ? silu(sum) : 0;
        squares = fma(own[i], own[i], squares);
    }
    float factor = 1;
    if (!is_value)
        factor = inversesqrt((group_sum(squares) + 1e-6) * (GROUP_X < p.n_key_heads ? float(KEY_DIM) : 1));
    else if (THREAD == 0)
        write_gates(n_values, gates.x + gates.y, gates.z, gates.w);
    uint start = GROUP_Z * p.prepared_stride + n_keys * PADDED_KEY + n_values * VALUE_DIM;
    [[unroll]] for (uint i = 0; i < OWN; i++)
        if (i * THREADS + THREAD < (is_value ? VALUE_DIM : PADDED_KEY))
            F32(p.prepared)[start + i * THREADS + THREAD] = factor * own[i];
}
