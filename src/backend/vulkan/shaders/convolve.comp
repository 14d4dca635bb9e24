/* convolve.comp: y += conv(x), for an rf_convolution. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_convolve_params
#include "common.glsl"

void main()
{
    uint t = GROUP_Z, c = GROUP_X * THREADS + THREAD;
    if (c >= p.n_cols)
        return;
    float sum = F32(p.y)[t * p.n_cols + c];
    for (uint j = 0; j < p.n_lags && j <= t; j++) {
        float varying_part = F32(p.kernels)[t * p.kernels_stride + j * p.n_groups + c / (p.n_cols / p.n_groups)];
        sum += (F32(p.base)[j * p.n_cols + c] + varying_part) * F32(p.x)[(t - j) * p.n_cols + c];
    }
    F32(p.y)[t * p.n_cols + c] = sum;
}
