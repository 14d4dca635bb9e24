/* common.glsl: memory access, reductions and maths for every shader. Define PARAMS as the push constants' struct first.
 *
 * Nothing here or elsewhere needs 8-, 16- or 64-bit types. Subgroups may have any size from 8 up. */
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "backend/vulkan/params.h"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 256;

layout(push_constant) uniform Push {
    PARAMS p;
    layout(offset = RF_VK_PUSH_BYTES - 4) uint first_z;
};

/* The host may divide a grid along z among several dispatches. */
#define GROUP_X gl_WorkGroupID.x
#define GROUP_Y gl_WorkGroupID.y
#define GROUP_Z (first_z + gl_WorkGroupID.z)
#define THREAD gl_LocalInvocationID.x

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Vec2s { vec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Vec4s { vec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Uvec2s { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Uvec4s { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Spans { rf_vk_span at[]; };

/* Recent lavapipe makes a load from an address that all threads share even in a branch that is not taken, where the
 * address may be 0. There, addresses are made to look as if they differed. */
layout(constant_id = 9) const bool HIDES_UNIFORM_ADDRESSES = false;

uvec2 per_thread(uvec2 address)
{
    return HIDES_UNIFORM_ADDRESSES ? uvec2(address.x | THREAD & first_z >> 31, address.y) : address;
}

#define F32(address) Floats(per_thread(address)).at
#define F32X2(address) Vec2s(per_thread(address)).at
#define F32X4(address) Vec4s(per_thread(address)).at
#define U32(address) Words(per_thread(address)).at
#define U32X2(address) Uvec2s(per_thread(address)).at
#define U32X4(address) Uvec4s(per_thread(address)).at

const float LOWEST = -3.0e38, LARGEST_HALF = 65504, LOG2_E = 1.44269504;

bool is_set(uvec2 address)
{
    return (address.x | address.y) != 0;
}

uvec2 advance(uvec2 address, uint bytes)
{
    uint low = address.x + bytes;
    return uvec2(low, address.y + uint(low < bytes));
}

uvec2 item_address(rf_vk_array array, uint index)
{
    if (array.items_per_chunk == 0)
        return advance(array.address, index * array.item_bytes);
    uvec2 chunk = U32X2(array.address)[index / array.items_per_chunk];
    return advance(chunk, index % array.items_per_chunk * array.item_bytes);
}

/* Four floats from `first` on, of a row that has n_cols and starts at element `row_start`. Those past its end are 0. */
vec4 load4(uvec2 address, uint row_start, uint first, uint n_cols)
{
    vec4 v = vec4(0);
    if (((address.x & 15) | (n_cols & 3)) == 0) {
        if (first < n_cols)
            v = F32X4(address)[(row_start + first) / 4];
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++)
            if (first + i < n_cols)
                v[i] = F32(address)[row_start + first + i];
    }
    return v;
}

void store4(uvec2 address, uint row_start, uint first, uint n_cols, vec4 v)
{
    if (((address.x & 15) | (n_cols & 3)) == 0) {
        if (first < n_cols)
            F32X4(address)[(row_start + first) / 4] = v;
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++)
            if (first + i < n_cols)
                F32(address)[row_start + first + i] = v[i];
    }
}

/* A compiler may assume that isnan is false. */
bool is_nan(float v)
{
    return (floatBitsToUint(v) & 0x7FFFFFFF) > 0x7F800000;
}

/* Some drivers' packHalf2x16 truncates, so this rounds first. */
uint pack_halves(vec2 v)
{
    vec2 power = uintBitsToFloat(floatBitsToUint(v) & 0xFF800000u), raised = fma(power, vec2(1.0 / 2048), v);
    return packHalf2x16(uintBitsToFloat(floatBitsToUint(raised) & 0xFFFFE000u));
}

/* Some GPUs convert integers slowly. With 0x4B above it, an unsigned byte is a float that is 2^23 too large. */
vec4 signed_bytes(uint bytes)
{
    uvec4 biased = uvec4(bytes ^ 0x80808080u) >> uvec4(0, 8, 16, 24) & 0xFF | 0x4B000000;
    precise vec4 values = uintBitsToFloat(biased) - (8388608 + 128);
    return values;
}

float sum_of(vec4 v)
{
    return (v.x + v.y) + (v.z + v.w);
}

float max_of(vec4 v)
{
    return max(max(v.x, v.y), max(v.z, v.w));
}

/* Reductions over each run of n_lanes adjacent threads, a power of two within a subgroup. */
float lanes_sum(float v, const uint n_lanes)
{
    [[unroll]] for (uint gap = 1; gap < n_lanes; gap *= 2)
        v += subgroupShuffleXor(v, gap);
    return v;
}

float lanes_max(float v, const uint n_lanes)
{
    [[unroll]] for (uint gap = 1; gap < n_lanes; gap *= 2)
        v = max(v, subgroupShuffleXor(v, gap));
    return v;
}

/* Reductions over the workgroup. Every thread must call them, and gets the result. */
shared float subgroup_results[32];

void share_result(float v)
{
    barrier();
    if (subgroupElect())
        subgroup_results[gl_SubgroupID] = v;
    barrier();
}

float group_sum(float v)
{
    share_result(subgroupAdd(v));
    float total = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++)
        total += subgroup_results[i];
    return total;
}

float group_max(float v)
{
    share_result(subgroupMax(v));
    float largest = subgroup_results[0];
    for (uint i = 1; i < gl_NumSubgroups; i++)
        largest = max(largest, subgroup_results[i]);
    return largest;
}

float rms_factor(float thread_squares, uint n, float eps)
{
    return inversesqrt(group_sum(thread_squares) / float(n) + eps);
}

#define sigmoid(x) (1 / (1 + exp(min(-(x), 80))))
#define silu(x) ((x) * sigmoid(x))
#define gelu_tanh(x) ((x) * sigmoid((x) * (1.5957691216 + 0.0713548163 * (x) * (x))))
