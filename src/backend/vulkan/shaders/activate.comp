/* activate.comp: applies an rf_elementwise in place. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_activate_params
#include "common.glsl"

const uint GELU = 0, GELU_TANH = 1, SIGMOID = 2; /* rf_function */

/* The normal distribution, from the error function of Abramowitz and Stegun, 7.1.26. */
float phi(float x)
{
    float z = abs(x) * 0.70710678, t = 1 / (1 + 0.3275911 * z);
    float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    float tail = 0.5 * series * exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

void main()
{
    uint c = GROUP_X * THREADS + THREAD;
    if (c >= p.n_cols)
        return;
    float x = F32(p.x)[GROUP_Z * p.n_cols + c], y;
    if (p.function == GELU)
        y = x * phi(x);
    else if (p.function == GELU_TANH)
        y = gelu_tanh(x);
    else if (p.function == SIGMOID)
        y = sigmoid(x);
    else
        y = p.cap * (2 * sigmoid(2 * x / p.cap) - 1);
    if (is_set(p.times))
        y *= F32(p.times)[GROUP_Z * p.times_stride + c];
    F32(p.x)[GROUP_Z * p.n_cols + c] = is_nan(x) ? x : y;
}
