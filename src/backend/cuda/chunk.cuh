/* chunk.cuh: a chunk is eight adjacent values of a row, the unit that one thread of the matmul kernels handles. */
#pragma once

#include "backend/cuda/kernel.cuh"

#define RF_METHOD __device__ __forceinline__

constexpr int RF_CHUNK_VALUES = 8;

struct rf_floats {
    float values[RF_CHUNK_VALUES];
};

struct alignas(16) rf_chunk {
    half2 pairs[RF_CHUNK_VALUES / 2];

    RF_METHOD uint4 bits() const
    {
        return {rf_half2_bits(pairs[0]), rf_half2_bits(pairs[1]), rf_half2_bits(pairs[2]), rf_half2_bits(pairs[3])};
    }
};

/* The shuffled position of a chunk in a row of halves, chosen so that a row's four lanes read adjacent chunks. */
RF_DEVICE int rf_chunk_place(int chunk)
{
    return (chunk & ~31) + chunk % 8 * 4 + chunk / 8 % 4;
}

/* Prefetches at least 32 bytes into L2. */
RF_DEVICE void rf_prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* A chunk of a row at any alignment, with zeros past its end. */
RF_DEVICE rf_floats rf_load_floats(const float *row, int n_cols, int chunk)
{
    int col = chunk * RF_CHUNK_VALUES;
    if (col + RF_CHUNK_VALUES <= n_cols && (uintptr_t)row % sizeof(float4) == 0) {
        float4 a = *(const float4 *)(row + col), b = *(const float4 *)(row + col + 4);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    rf_floats floats;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++)
        floats.values[i] = col + i < n_cols ? row[col + i] : 0;
    return floats;
}

/* The same for a norm weight. A NULL weight reads as all ones. */
RF_DEVICE rf_floats rf_load_norm_weight(const float *norm_weight, int n_cols, int chunk)
{
    return norm_weight ? rf_load_floats(norm_weight, n_cols, chunk) : rf_floats{{1, 1, 1, 1, 1, 1, 1, 1}};
}

RF_DEVICE void rf_store_floats(float *row, int n_cols, int chunk, const rf_floats &floats)
{
    int col = chunk * RF_CHUNK_VALUES;
    const float *v = floats.values;
    if (col + RF_CHUNK_VALUES <= n_cols && (uintptr_t)row % sizeof(float4) == 0) {
        *(float4 *)(row + col) = {v[0], v[1], v[2], v[3]};
        *(float4 *)(row + col + 4) = {v[4], v[5], v[6], v[7]};
        return;
    }
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++)
        if (col + i < n_cols)
            row[col + i] = v[i];
}

/* A chunk of an aligned row of halves that is padded with zeros to whole chunks; zeros past its end. */
RF_DEVICE uint4 rf_load_halves(const uint16_t *row, int n_cols, int chunk)
{
    return chunk * RF_CHUNK_VALUES < n_cols ? ((const uint4 *)row)[chunk] : uint4{};
}

RF_DEVICE rf_floats rf_to_floats(uint4 halves)
{
    uint32_t words[] = {halves.x, halves.y, halves.z, halves.w};
    rf_floats floats;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++) {
        half2 pair = rf_half2_from_bits(words[i / 2]);
        floats.values[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    }
    return floats;
}

/* The Walsh-Hadamard transform, not normalised, of the chunks of each `n_lanes` adjacent lanes. */
RF_DEVICE void rf_butterflies(rf_floats &x, int n_lanes)
{
#pragma unroll
    for (int gap = 1; gap < RF_CHUNK_VALUES; gap *= 2)
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            if (!(i & gap)) {
                float sum = x.values[i] + x.values[i + gap];
                x.values[i + gap] = x.values[i] - x.values[i + gap];
                x.values[i] = sum;
            }
#pragma unroll
    for (int gap = 1; gap < n_lanes; gap *= 2) {
        float sign = threadIdx.x & gap ? -1 : 1;
#pragma unroll
        for (float &value : x.values)
            value = fmaf(value, sign, __shfl_xor_sync(RF_ALL_LANES, value, gap));
    }
}
