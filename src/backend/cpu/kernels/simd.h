/* simd.h: vectors as wide as the target instruction set. Operators come from the compiler's vector extension, and this
 * header adds the few operations that it lacks. Only this header and dot.h use intrinsics. */
#pragma once

#include <string.h>

#include "backend/cpu/kernels.h"
#include "base/macros.h"
#include "format/half.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#define X86(name) _mm512_##name
typedef __m512i x86_int;
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#define X86(name) _mm256_##name
typedef __m256i x86_int;
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

/* FOR_ISA(rf_rows) is rf_rows_avx2 when compiling for AVX2. */
#define JOIN_NAME(name, isa) name##_##isa
#define EXPAND_NAME(name, isa) JOIN_NAME(name, isa)
#define FOR_ISA(name) EXPAND_NAME(name, RF_ISA)

/* Kernels are specialised by inlining: their constant arguments fold, their loops unroll, and their small arrays
 * become registers. */
#define INLINE static inline __attribute__((always_inline))
#if defined(RF_ROLLED)
#define UNROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

enum { STRIP_VECTORS = RF_STRIP / LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));

INLINE floats splat(float x)
{
    return x - (floats){0};
}

INLINE words splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

INLINE words load_words(const void *from)
{
    words x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE floats load(const void *from)
{
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, floats x)
{
    memcpy(to, &x, sizeof x);
}

INLINE ints lane_numbers(void)
{
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load_words(numbers);
}

/* A partial load and store: they access only the first n lanes. The other lanes load as zero. */
INLINE floats load_some(const float *from, int n)
{
    if (n >= LANES)
        return load(from);
    floats x = {0};
    if (n > 0)
        memcpy(&x, from, n * sizeof *from);
    return x;
}

INLINE void store_some(float *to, floats x, int n)
{
    if (n >= LANES)
        store(to, x);
    else if (n > 0)
        memcpy(to, &x, n * sizeof *to);
}

/* As rf_prefetch, without a loop, for a constant size. */
INLINE void prefetch_fixed(const uint8_t *from, int n_bytes)
{
    UNROLLED
    for (int at = 0; at < n_bytes; at += RF_CACHE_LINE)
        __builtin_prefetch(from + at);
}

/* Whether a matmul of `n_rows` prefetches its weights in streams. A kernel is compiled once for each answer, since a
 * branch in its loop would cost most of the gain. */
INLINE bool uses_streams(int n_rows)
{
    return n_rows <= RF_STREAMING_ROWS && !rf_cpu_prefetches_in_order;
}

INLINE void prefetch_weights(const uint8_t *from, int n_bytes, bool in_streams)
{
    if (!in_streams) {
        prefetch_fixed(from, n_bytes);
        return;
    }
    UNROLLED
    for (int at = 0; at < n_bytes; at += RF_STREAMS * RF_CACHE_LINE)
        rf_prefetch_streams(from + at);
}

INLINE floats to_floats(ints x)
{
    return __builtin_convertvector(x, floats);
}

/* `where` is the result of a comparison. */
INLINE floats choose(ints where, floats yes, floats no)
{
    return (floats)((where & (ints)yes) | (~where & (ints)no));
}

INLINE floats magnitude(floats x)
{
    return (floats)((words)x & 0x7FFFFFFF);
}

#if defined(__AVX2__)

INLINE floats mul_add(floats a, floats b, floats c)
{
    return X86(fmadd_ps)(a, b, c);
}

/* If b is NaN, so is the result. */
INLINE floats larger(floats a, floats b)
{
    return X86(max_ps)(a, b);
}

INLINE ints larger_ints(ints a, ints b)
{
    return (ints)X86(max_epi32)((x86_int)a, (x86_int)b);
}

#else

INLINE floats mul_add(floats a, floats b, floats c)
{
#if defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE floats larger(floats a, floats b)
{
    return choose(a > b, a, b);
}

INLINE ints larger_ints(ints a, ints b)
{
    return (ints)choose(a > b, (floats)a, (floats)b);
}

#endif

/* Conversions to and from LANES values of narrower types, and table look-ups. */

#if defined(__AVX512F__)

INLINE floats load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void store_f16(void *to, floats x)
{
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_u16(const void *from)
{
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE ints load_i8(const void *from)
{
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE void store_i8(void *to, ints x)
{
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE words gather(const uint32_t *table, words index)
{
    return (words)_mm512_i32gather_epi32((__m512i)index, table, 4);
}

INLINE words look_up_bytes(const int8_t table[16], words index)
{
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)index);
}

INLINE floats look_up_floats(const float table[8], words index)
{
    return _mm512_permutexvar_ps((__m512i)index, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

/* Lane i gets lane i ^ gap, for a power of two. */
INLINE floats exchange(floats x, int gap)
{
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ gap), x);
}

#elif defined(__AVX2__)

INLINE floats load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void store_f16(void *to, floats x)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_u16(const void *from)
{
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE ints load_i8(const void *from)
{
    return (ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}

INLINE void store_i8(void *to, ints x)
{
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE words gather(const uint32_t *table, words index)
{
    return (words)_mm256_i32gather_epi32((const int *)table, (__m256i)index, 4);
}

INLINE words look_up_bytes(const int8_t table[16], words index)
{
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(both, (__m256i)index);
}

INLINE floats look_up_floats(const float table[8], words index)
{
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}

INLINE floats exchange(floats x, int gap)
{
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ gap));
}

#else

INLINE words load_u16(const void *from)
{
    uint16_t x __attribute__((vector_size(2 * LANES)));
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, words);
}

INLINE floats load_f16(const void *from)
{
#if defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
#else
    words half = load_u16(from), rest = (half & 0x7FFF) << 13;
    floats size = choose((ints)rest >= 0x0F800000, (floats)(rest | 0x7F800000), (floats)rest * 0x1p112f);
    return (floats)((words)size | (half & 0x8000) << 16);
#endif
}

INLINE void store_f16(void *to, floats x)
{
    uint16_t halves[LANES];
    for (int i = 0; i < LANES; i++)
        halves[i] = rf_f16_from_f32(x[i]);
    memcpy(to, halves, sizeof halves);
}

INLINE ints load_i8(const void *from)
{
    const int8_t *x = from;
    return (ints){x[0], x[1], x[2], x[3]};
}

INLINE void store_i8(void *to, ints x)
{
    for (int i = 0; i < LANES; i++)
        ((int8_t *)to)[i] = (int8_t)x[i];
}

INLINE words gather(const uint32_t *table, words index)
{
    return (words){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

INLINE words look_up_bytes(const int8_t table[16], words index)
{
#if defined(__aarch64__)
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index);
#else
    bytes found = (bytes)index;
    for (int i = 0; i < 4 * LANES; i++)
        found[i] = (uint8_t)table[found[i]];
    return (words)found;
#endif
}

INLINE floats look_up_floats(const float table[8], words index)
{
    return (floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

INLINE floats exchange(floats x, int gap)
{
    return (floats){x[gap], x[1 ^ gap], x[2 ^ gap], x[3 ^ gap]};
}

#endif

/* Loads the first or the second BF16 value of each word. */
INLINE floats load_bf16(const void *from, int which)
{
    return (floats)(which ? load_words(from) & 0xFFFF0000 : load_words(from) << 16);
}

INLINE void store_i16(void *to, ints x)
{
    typedef int16_t short_vector __attribute__((vector_size(2 * LANES)));
    short_vector shorts = __builtin_convertvector(x, short_vector);
    memcpy(to, &shorts, sizeof shorts);
}

INLINE float load_f16_one(const void *from)
{
    uint16_t half;
    memcpy(&half, from, sizeof half);
#if defined(__AVX2__)
    return _cvtsh_ss(half);
#else
    return rf_f16_to_f32(half);
#endif
}

INLINE float sum_lanes(floats x)
{
    UNROLLED
    for (int gap = LANES / 2; gap > 0; gap /= 2)
        x += exchange(x, gap);
    return x[0];
}

INLINE float largest_lane(floats x)
{
    UNROLLED
    for (int gap = LANES / 2; gap > 0; gap /= 2)
        x = larger(x, exchange(x, gap));
    return x[0];
}

/* Adding this to a float of magnitude below 2^22 rounds it to an integer, which is then in the low bits. */
#define ROUNDER 0x1.8p23f

/* e^x for x <= 0, with a relative error under 3e-7. The result is clamped at e^-60, so that no product with it is
 * subnormal; some processors are a hundred times slower on subnormals. */
INLINE floats exp_negative(floats x)
{
    x = larger(splat(-60), x);
    floats rounded = mul_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    floats r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x)); /* x - n ln 2 */
    floats series = splat(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED
    for (size_t i = 0; i < RF_COUNT(terms); i++)
        series = mul_add(series, r, splat(terms[i]));
    return series * (floats)(((words)rounded << 23) + 0x3F800000);
}

INLINE floats sigmoid(floats x)
{
    floats e = exp_negative(-magnitude(x));
    return choose(x < 0, e, splat(1)) / (e + 1);
}
