/* cast.comp: writes a matmul's input in the format that it reads. The workgroups along x share a row. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_cast_params
#include "common.glsl"
#include "source.glsl"

layout(constant_id = 1) const uint FORMAT = RF_VK_F32;

/* Eight adjacent threads have one group. */
void store_int8(uvec2 row, uint first, vec4 x)
{
    float largest = lanes_max(max_of(abs(x)), 8), scale = largest / 127;
    vec4 codes = roundEven(x * (largest > 1e-30 ? 127 / largest : 0));
    uvec4 bytes = (uvec4(ivec4(codes)) & 0xFF) << uvec4(0, 8, 16, 24);
    U32(row)[first / 32 * 12 + first / 4 % 8] = bytes.x | bytes.y | bytes.z | bytes.w;
    float own_sum = lanes_sum(sum_of(codes), 4), other_sum = subgroupShuffleXor(own_sum, 4);
    float total = lanes_sum(sum_of(x), 8);
    if (is_nan(total)) /* it must reach the output, and `max` may drop it */
        scale = total;
    if (first % 32 == 0)
        F32X4(row)[first / 32 * 3 + 2] = scale * vec4(1, own_sum, other_sum, own_sum + other_sum);
}

void main()
{
    uint start = 4 * (GROUP_X * THREADS + THREAD), stride = 4 * THREADS * gl_NumWorkGroups.x;
    vec4 weights = norm_weights4(start), values = source4(start); /* in flight during the norm's loads */
    float factor = norm_factor();
    if (FORMAT == RF_VK_F16) { /* the largest value becomes 256 */
        float largest = 0;
        for (uint first = 4 * THREAD; first < p.n_cols; first += 4 * THREADS)
            largest = max(largest, max_of(abs(source4(first) * norm_weights4(first))));
        largest = max(group_max(largest), 1e-30);
        if (THREAD == 0)
            F32(p.row_scales)[GROUP_Z] = factor * largest / 256;
        factor = 256 / largest;
    }
    uvec2 row = advance(p.y, 16 * GROUP_Z * p.y_stride);
    uint n_padded = (p.n_cols + RF_VK_INPUT_PADDING - 1) / RF_VK_INPUT_PADDING * RF_VK_INPUT_PADDING;
    for (uint first = start; first < n_padded; first += stride) {
        vec4 x = values * weights * factor;
        weights = norm_weights4(first + stride);
        values = source4(first + stride);
        if (FORMAT == RF_VK_F32)
            F32X4(row)[first / 4] = x;
        else if (FORMAT == RF_VK_F16)
            U32X2(row)[first / 4] = uvec2(pack_halves(x.xz), pack_halves(x.yw));
        else
            store_int8(row, first, x);
    }
}
