/* kv_page.cuh: the layout of a KV cache page on the GPU, and how kernels read it. kv_store.cu writes it.
 *
 * A page is [head][keys | values]. Each of those KV tiles has 64 tokens of `padded_dim` values: head_dim, padded with
 * zeros to 64, 128, 256 or 512. An f16 KV tile has the layout of half_tile.cuh. A quantised one is the codes of all its
 * blocks of 32 values, then their f16 scales, both ordered [block of the head][token]. A chunk of eight values is
 * encoded as:
 *
 *   q8_0  two words; byte i is code i + 128. The tile has every block's first two chunks, then every block's last two.
 *   q4_0  a word; nibble i holds code 2 i, and nibble 4 + i code 2 i + 1.
 *   tq3   the low three bits of each nibble of a word. A block's fourth chunk is in the top bits of the other three.
 *
 * Shared memory is too small for tiles of 512 columns, so kernels read those in two parts of 256.
 *
 * Invariant: in the last page of a span, values past its end read as zero, because a weight of 0 times NaN is NaN. */
#pragma once

#include <type_traits>

#include "backend/cuda/half_tile.cuh"
#include "backend/kv_codec.h"

static_assert(RF_PAGE_TOKENS == RF_TILE_ROWS, "one head's keys in a page are one tile");

struct rf_kv_pages {
    char *base;
    size_t page_stride;
    rf_kv_type k_type, v_type;
    int n_heads, head_dim, padded_dim;
    int rotation_size;
    int k_bytes, v_bytes; /* of one KV tile */
};

/* The bytes in a block of 32 values, without its scale. */
static __host__ __device__ constexpr int rf_kv_code_bytes(rf_kv_type type)
{
    return type == RF_KV_F16 ? 64 : type == RF_KV_Q8_0 ? 32 : type == RF_KV_Q4_0 ? 16 : 12;
}

static inline int rf_kv_padded_dim(int head_dim)
{
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}

/* The parts in which a KV tile is read, and the size of one as an f16 tile. */
template <int HEAD_DIM, int MAX_COLS = 256> struct rf_kv_parts {
    static constexpr int COLS = RF_MIN(HEAD_DIM, MAX_COLS), COUNT = HEAD_DIM / COLS, BYTES = RF_TILE_ROWS * COLS * 2;
};

static inline rf_kv_pages rf_kv_pages_of(const rf_kv &kv)
{
    rf_kv_shape shape = kv.shape;
    int padded_dim = rf_kv_padded_dim(shape.head_dim);
    return {(char *)kv.base,
            kv.page_stride,
            shape.k_type,
            shape.v_type,
            shape.n_heads,
            shape.head_dim,
            padded_dim,
            rf_kv_rotation_size(shape.head_dim),
            RF_PAGE_TOKENS * (int)rf_kv_head_bytes(shape.k_type, padded_dim),
            RF_PAGE_TOKENS * (int)rf_kv_head_bytes(shape.v_type, padded_dim)};
}

/* Calls `use` with the padded head dimension as a compile-time constant. */
template <typename Use> static void rf_with_head_dim(const rf_kv_pages &kv, Use use)
{
    if (kv.padded_dim == 64)
        use(std::integral_constant<int, 64>());
    else if (kv.padded_dim == 128)
        use(std::integral_constant<int, 128>());
    else if (kv.padded_dim == 256)
        use(std::integral_constant<int, 256>());
    else
        use(std::integral_constant<int, 512>());
}

/* A head's keys. Its values follow, k_bytes later. */
RF_DEVICE char *rf_kv_tile(const rf_kv_pages &kv, int page_id, int head)
{
    return kv.base + page_id * kv.page_stride + head * (kv.k_bytes + kv.v_bytes);
}

/* Prefetches one head's keys and values, using the block's first THREADS threads. */
template <int THREADS> RF_DEVICE void rf_kv_prefetch(const rf_kv_pages &kv, const char *keys)
{
    for (int at = 128 * threadIdx.x; at < kv.k_bytes + kv.v_bytes; at += 128 * THREADS)
        rf_prefetch(keys + at);
}

/* The two stages of the Hadamard rotation. Adjacent `lanes` each have N values of a head; this lane's start at
 * `first`. */

template <int N> RF_DEVICE void rf_kv_flip_signs(float (&x)[N], int first)
{
    unsigned signs = (unsigned)(RF_KV_SIGNS >> first % 64);
#pragma unroll
    for (int i = 0; i < N; i++)
        x[i] = signs >> i & 1 ? -x[i] : x[i];
}

template <int N> RF_DEVICE void rf_kv_hadamard(float (&x)[N], int size, unsigned lanes)
{
#pragma unroll
    for (int gap = 1; gap < N; gap *= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            if (!(i & gap)) {
                float a = x[i], b = x[i | gap];
                x[i] = a + b;
                x[i | gap] = a - b;
            }
    for (int gap = 1; gap * N < size; gap *= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            x[i] = __shfl_xor_sync(lanes, x[i], gap) + (threadIdx.x & gap ? -x[i] : x[i]);
    float scale = rsqrtf((float)size);
#pragma unroll
    for (int i = 0; i < N; i++)
        x[i] *= scale;
}

/* Each of these dequantises a chunk to eight halves. A small integer n in the low bits of 0x6400 is the half 1024 +
 * n. */

RF_DEVICE uint32_t rf_kv_scale_pair(uint32_t biased, float zero, half2 scale)
{
    return rf_half2_bits(__hmul2(__hsub2(rf_half2_from_bits(biased), __float2half2_rn(1024 + zero)), scale));
}

RF_DEVICE uint4 rf_kv_dequantise_q8_0(uint32_t low, uint32_t high, half2 scale)
{
    auto pair = [=](uint32_t word, int bytes) { return rf_kv_scale_pair(__byte_perm(word, 0x64, bytes), 128, scale); };
    return {pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)};
}

RF_DEVICE uint4 rf_kv_dequantise_q4_0(uint32_t word, half2 scale)
{
    auto pair = [=](int i) { return rf_kv_scale_pair((word >> 4 * i & 0x000F000F) | 0x64006400, 8, scale); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

/* A byte permutation is a table of eight entries, looked up by four nibbles at once. RF_TQ3_LEVELS as halves are
 * C04E BD60 BA0C B3D8 33D8 3A0C 3D60 404E: one table holds their low bytes and one their high bytes. */
RF_DEVICE uint4 rf_kv_dequantise_tq3(uint32_t word, half2 scale)
{
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t codes = word >> 16 * i & 0x7777;
        uint32_t low = __byte_perm(0xD80C604E, 0x4E600CD8, codes), high = __byte_perm(0xB3BABDC0, 0x403D3A33, codes);
        pairs[2 * i] = rf_half2_bits(__hmul2(rf_half2_from_bits(__byte_perm(low, high, 0x5140)), scale));
        pairs[2 * i + 1] = rf_half2_bits(__hmul2(rf_half2_from_bits(__byte_perm(low, high, 0x7362)), scale));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* A block's codes. Only q8_0 uses `second`. */
struct rf_kv_codes {
    uint4 first, second;
};

/* Dequantises the block's i-th chunk. */
template <rf_kv_type TYPE> RF_DEVICE uint4 rf_kv_dequantise(const rf_kv_codes &codes, int i, half2 scale)
{
    uint4 words = TYPE == RF_KV_Q8_0 && i >= 2 ? codes.second : codes.first;
    if (TYPE == RF_KV_Q8_0)
        return i % 2 ? rf_kv_dequantise_q8_0(words.z, words.w, scale) : rf_kv_dequantise_q8_0(words.x, words.y, scale);
    uint32_t word = i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w, top = 0x88888888;
    if (TYPE == RF_KV_Q4_0)
        return rf_kv_dequantise_q4_0(word, scale);
    return rf_kv_dequantise_tq3(i < 3 ? word : (words.x & top) >> 3 | (words.y & top) >> 2 | (words.z & top) >> 1,
                                scale);
}

/* Loads one part of a KV tile of any type into an f16 tile in shared memory, using the block's first THREADS threads.
 * For f16 the destination is written from `start` onwards; other types stay in registers until `finish`. The tile is
 * ready after `finish` and a barrier. */
template <int HEAD_DIM, int THREADS, typename parts = rf_kv_parts<HEAD_DIM>> struct rf_kv_reader {
    static constexpr int N_BLOCKS = RF_PAGE_TOKENS * parts::COLS / RF_KV_BLOCK, EACH = RF_CEIL_DIV(N_BLOCKS, THREADS);
    static constexpr int TILE_BLOCKS = N_BLOCKS * parts::COUNT;
    rf_kv_codes codes[EACH];
    half scales[EACH];

    template <rf_kv_type TYPE> __device__ __forceinline__ void fetch(const char *kv_tile, int part)
    {
        const uint32_t *words = (const uint32_t *)kv_tile + threadIdx.x * (TYPE == RF_KV_TQ3 ? 3 : 4);
        const half *scale = (const half *)(kv_tile + TILE_BLOCKS * rf_kv_code_bytes(TYPE)) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int at = part * N_BLOCKS + i * THREADS;
            if (TYPE == RF_KV_TQ3)
                codes[i].first = {words[3 * at], words[3 * at + 1], words[3 * at + 2]};
            else
                codes[i].first = ((const uint4 *)words)[at];
            if (TYPE == RF_KV_Q8_0)
                codes[i].second = ((const uint4 *)words)[TILE_BLOCKS + at];
            scales[i] = scale[at];
        }
    }

    /* 128 blocks make a panel. */
    template <rf_kv_type TYPE> __device__ __forceinline__ void dequantise(char *tile) const
    {
        unsigned first = rf_tile_offset(threadIdx.x % RF_PAGE_TOKENS, threadIdx.x / RF_PAGE_TOKENS * RF_KV_BLOCK);
#pragma unroll
        for (int i = 0; i < EACH; i++)
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++)
                *(uint4 *)(tile + (first ^ 16 * chunk) + i * THREADS * RF_KV_BLOCK * 2) =
                    rf_kv_dequantise<TYPE>(codes[i], chunk, __half2half2(scales[i]));
    }

    __device__ __forceinline__ void start(rf_kv_type type, char *tile, const char *kv_tile, int part)
    {
        *this = {}; /* tells the compiler that the previous tile's registers are free */
        if (type == RF_KV_F16) {
            rf_tile_copy<parts::BYTES, THREADS>(tile, kv_tile + part * parts::BYTES, threadIdx.x);
            rf_copy_commit();
        } else if (THREADS > N_BLOCKS && threadIdx.x >= N_BLOCKS) {
            return;
        } else if (type == RF_KV_Q8_0) {
            fetch<RF_KV_Q8_0>(kv_tile, part);
        } else if (type == RF_KV_Q4_0) {
            fetch<RF_KV_Q4_0>(kv_tile, part);
        } else {
            fetch<RF_KV_TQ3>(kv_tile, part);
        }
    }

    __device__ __forceinline__ void finish(rf_kv_type type, char *tile) const
    {
        if (type == RF_KV_F16)
            rf_copy_wait<0>();
        else if (THREADS > N_BLOCKS && threadIdx.x >= N_BLOCKS)
            return;
        else if (type == RF_KV_Q8_0)
            dequantise<RF_KV_Q8_0>(tile);
        else if (type == RF_KV_Q4_0)
            dequantise<RF_KV_Q4_0>(tile);
        else
            dequantise<RF_KV_TQ3>(tile);
    }
};
