/* delta.cuh: code shared by the chunked and the recurrent gated delta net.
 *
 * A state is S transposed, [Hv, dv, dk], followed by the last rows of `mixed`, [conv_kernel - 1, C], oldest first. */
#pragma once

#include "backend/cuda/half_tile.cuh"

struct rf_delta_job {
    rf_gpu_step step;
    rf_delta_net net;
    rf_delta_input in;
    float *out;
};

/* Returns false, having done nothing, if the chunked kernels do not support the step or the shape. */
bool rf_delta_chunked(rf_gpu *gpu, const rf_delta_job &job);

RF_DEVICE int rf_delta_key_head(const rf_delta_net &net, int value_head)
{
    return net.tiled ? value_head % net.n_key_heads : value_head / (net.n_value_heads / net.n_key_heads);
}

RF_DEVICE float *rf_delta_state(const rf_delta_net &net, const rf_gpu_span &span, int value_head)
{
    return (float *)((char *)span.recurrent + net.state_offset) + (size_t)value_head * net.value_dim * net.key_dim;
}

/* The row of `mixed` for the span's token t. For t in [1 - conv_kernel, -1] the row is in the state. */
RF_DEVICE float *rf_delta_mixed(const rf_delta_job &job, const rf_gpu_span &span, int t)
{
    size_t n_channels = job.in.mixed.n_cols;
    if (t >= 0)
        return job.in.mixed.data + (span.first_row + t) * n_channels;
    return rf_delta_state(job.net, span, job.net.n_value_heads) + (job.net.conv_kernel - 1 + t) * n_channels;
}

struct rf_delta_gates {
    float log_decay, beta;
};

/* A value head's constants. */
struct rf_delta_head {
    float decay, dt_bias;
};

RF_DEVICE rf_delta_head rf_delta_head_at(const rf_delta_net &net, int value_head)
{
    return {__ldg(net.decay + value_head), __ldg(net.dt_bias + value_head)};
}

RF_DEVICE float2 rf_delta_load_ab(const rf_delta_job &job, int row, int value_head)
{
    size_t at = (size_t)row * job.net.n_value_heads + value_head;
    return {job.in.a.data[at], job.in.b.data[at]};
}

RF_DEVICE rf_delta_gates rf_delta_gates_of(float2 ab, rf_delta_head head)
{
    float a = ab.x + head.dt_bias;
    return {head.decay * (a > 20 ? a : log1pf(expf(a))), rf_sigmoid(ab.y)};
}

/* The factor that L2-normalises a query or key, given its sum of squares. A query is also divided by sqrt(key_dim). */
RF_DEVICE float rf_delta_l2_factor(float squares, bool is_query, int key_dim)
{
    return rsqrtf((squares + 1e-6f) * (is_query ? key_dim : 1));
}

/* The RMSNorm factor of the output, without the norm weight. */
RF_DEVICE float rf_delta_norm_factor(float squares, const rf_delta_net &net)
{
    return net.norm.weight ? rsqrtf(__fdividef(squares, net.value_dim) + net.norm.eps) : 1;
}

RF_DEVICE float rf_delta_norm_weight(const rf_delta_net &net, int col)
{
    return net.norm.weight ? __ldg(net.norm.weight + col) : 1;
}
