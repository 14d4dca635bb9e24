/* quantised.c: sums += x strip^T, for quantised weights and 8-bit activations. One loop serves every type and batch
 * size.
 *
 * Bound:  memory for a few rows, and the dot product instruction for many.
 * Layout: a group of weights is unpacked into registers once and multiplied by every row. The sums stay in L1.
 * Sums:   exact within a group; then f32, a group at a time. */
#include "backend/cpu/kernels/dot.h"
#include "backend/cpu/kernels/unpack.h"

enum {
    VECTORS = REGISTERS / 16,             /* vectors of the strip's rows that are unpacked at once */
    INTERLEAVED = DOT_WORDS == 1 ? 4 : 1, /* rows of input whose dot products overlap, to hide their latency */
};

typedef struct {
    int block_bytes, block_groups;
    int bits, zero; /* q is below 2^bits; zero is 0 or a power of two */
    int n_scales;   /* in a group: 1 or 2 */
    bool has_min;
} format;

/* The -128 sum(q) of one part of a group. */
INLINE int32_t offset_of(const rf_q8_group *x, int part, format f)
{
    return f.n_scales == 1 ? x->offset : part == 0 ? x->half_offset : x->offset - x->half_offset;
}

/* The initial accumulator that makes the dot product equal the sum of (q - zero) x. */
INLINE ints start_of(const rf_q8_group *x, int part, format f)
{
    if (f.zero == 0 || (DOT_CENTRES && f.bits == 8))
        return (ints){0};
    return (offset_of(x, part, f) + (ints){0}) >> (7 - __builtin_ctz(f.zero));
}

INLINE float total_of(const rf_q8_group *x, int part, format f)
{
    return f.n_scales == 1 ? x->total : x->scale * (float)offset_of(x, part, f) * (-1.0f / 128);
}

/* Adds one part of a group, which has one scale, to the sums of n_rows rows. */
INLINE void add_part(float *sums, const rf_q8_group *x, int n_rows, const unpacked *w, int part, format f)
{
    const int n_words = RF_GROUP / 4 / f.n_scales, dot_words = RF_MIN(DOT_WORDS, n_words);
    ints dots[INTERLEAVED][VECTORS];
    UNROLLED
    for (int i = 0; i < n_rows * VECTORS; i++)
        dots[i / VECTORS][i % VECTORS] = start_of(&x[i / VECTORS], part, f);
    UNROLLED
    for (int step = 0; step < n_words / dot_words; step++) {
        UNROLLED
        for (int i = 0; i < n_rows * VECTORS; i++) {
            int t = i / VECTORS, v = i % VECTORS, k = part * n_words + step * dot_words;
            dots[t][v] = dot(dots[t][v], &w[v].q[k], &x[t].q[4 * k], dot_words, f.bits);
        }
    }
    UNROLLED
    for (int t = 0; t < n_rows; t++) {
        floats scale = splat(x[t].scale), total = splat(total_of(&x[t], part, f));
        UNROLLED
        for (int v = 0; v < VECTORS; v++) {
            float *at = sums + t * RF_STRIP + v * LANES;
            floats sum = f.has_min ? mul_add(w[v].min[part], total, load(at)) : load(at);
            store(at, mul_add(to_floats(dots[t][v]), w[v].scale[part] * scale, sum));
        }
    }
}

INLINE void add_group(float *sums, const rf_q8_group *x, int n_rows, const unpacked *w, format f)
{
    add_part(sums, x, n_rows, w, 0, f);
    if (f.n_scales == 2)
        add_part(sums, x, n_rows, w, 1, f);
}

INLINE void unpack_rows(unpacked *w, const uint8_t *block, int first, int j, unpacker *unpack)
{
    UNROLLED
    for (int v = 0; v < VECTORS; v++)
        unpack(&w[v], (source){block, first + v * LANES}, j);
}

/* The single-row path. One row cannot amortise unpacking, which for the K-quants takes longer than the dot products.
 * Unrolling a block's groups makes their shifts constant and lets them share the decoding of scales. */
INLINE void multiply_one(float *sums, const rf_q8_group *x, const uint8_t *block, int n_groups, const uint8_t *ahead,
                         bool in_streams, unpacker *unpack, format f)
{
    const int n_rows = VECTORS * LANES, step_bytes = f.block_bytes * n_rows / f.block_groups;
    for (int g = 0; g < n_groups; g += f.block_groups, x += f.block_groups, block += f.block_bytes * RF_STRIP)
        for (int first = 0; first < RF_STRIP; first += n_rows, ahead += f.block_bytes * n_rows) {
            float row_sums[VECTORS * LANES];
            memcpy(row_sums, sums + first, sizeof row_sums);
            UNROLLED
            for (int j = 0; j < f.block_groups; j++) {
                unpacked w[VECTORS];
                /* stops the compiler from issuing a block's prefetches in one burst, which stalls */
                __asm__ volatile("");
                prefetch_weights(ahead + j * step_bytes, step_bytes, in_streams);
                unpack_rows(w, block, first, j, unpack);
                add_group(row_sums, x + j, 1, w, f);
            }
            memcpy(sums + first, row_sums, sizeof row_sums);
        }
}

INLINE void multiply(float *sums, const rf_q8_group *x, int n_rows, const uint8_t *strip, int n_groups,
                     const uint8_t *ahead, bool in_streams, unpacker *unpack, format f)
{
    if (n_rows == 1 && f.block_groups > 1 && f.bits <= 6 && LANES > 4) {
        multiply_one(sums, x, strip, n_groups, ahead, in_streams, unpack, f);
        return;
    }
    const int group_bytes = f.block_bytes * RF_STRIP / f.block_groups;
    for (unsigned g = 0; g < (unsigned)n_groups; g++, x += n_rows, ahead += group_bytes) {
        const uint8_t *block = strip + (size_t)(g / f.block_groups) * f.block_bytes * RF_STRIP;
        prefetch_weights(ahead, group_bytes, in_streams);
        for (int first = 0; first < RF_STRIP; first += VECTORS * LANES) {
            unpacked w[VECTORS];
            unpack_rows(w, block, first, (int)(g % f.block_groups), unpack);
            int t = 0;
            for (; INTERLEAVED > 1 && t + INTERLEAVED <= n_rows; t += INTERLEAVED)
                add_group(sums + t * RF_STRIP + first, x + t, INTERLEAVED, w, f);
            for (; t < n_rows; t++)
                add_group(sums + t * RF_STRIP + first, x + t, 1, w, f);
        }
    }
}

/* id, name, groups in a block, bits, zero, scales in a group, has a min */
#define TYPES(X)                                      \
    X(RF_Q4_0, q4_0, 1, 4, 8, 1, false)               \
    X(RF_Q4_1, q4_1, 1, 4, 0, 1, true)                \
    X(RF_Q5_0, q5_0, 1, 5, 16, 1, false)              \
    X(RF_Q5_1, q5_1, 1, 5, 0, 1, true)                \
    X(RF_Q8_0, q8_0, 1, 8, 128, 1, false)             \
    X(RF_IQ4_NL, iq4_nl, 1, 8, 128, 1, false)         \
    X(RF_Q2_K, q2_k, 8, 2, 0, 2, true)                \
    X(RF_Q3_K, q3_k, 8, 3, 4, 2, false)               \
    X(RF_Q4_K, q4_k, 8, 4, 0, 1, true)                \
    X(RF_Q5_K, q5_k, 8, 5, 0, 1, true)                \
    X(RF_Q6_K, q6_k, 8, 6, 32, 2, false)              \
    X(RF_IQ4_XS, iq4_xs, 8, 8, 128, 1, false)         \
    X(RF_IQ2_XXS, iq2_xxs, 8, 7, GRID_ZERO, 1, false) \
    X(RF_IQ2_XS, iq2_xs, 8, 7, GRID_ZERO, 2, false)   \
    X(RF_IQ2_S, iq2_s, 8, 7, GRID_ZERO, 2, false)     \
    X(RF_IQ3_XXS, iq3_xxs, 8, 7, GRID_ZERO, 1, false) \
    X(RF_IQ3_S, iq3_s, 8, 7, GRID_ZERO, 1, false)     \
    X(RF_IQ1_S, iq1_s, 8, 5, SMALL_ZERO, 1, false)    \
    X(RF_IQ1_M, iq1_m, 8, 5, SMALL_ZERO, 2, false)    \
    X(RF_MXFP4, mxfp4, 1, 5, SMALL_ZERO, 1, false)    \
    X(RF_NVFP4, nvfp4, 2, 5, SMALL_ZERO, 2, false)    \
    X(RF_Q1_0, q1_0, 4, 2, 1, 1, false)               \
    X(RF_Q2_0, q2_0, 2, 2, 1, 1, false)               \
    X(RF_PQ2_0, pq2_0, 4, 2, 1, 1, false)

#define DEFINE(id, name, ...)                                                                                      \
    static void multiply_##name(float *sums, const rf_q8_group *x, int n_rows, const uint8_t *strip, int n_groups, \
                                const uint8_t *ahead)                                                              \
    {                                                                                                              \
        const format f = {sizeof(rf_block_##name), __VA_ARGS__};                                                   \
        if (uses_streams(n_rows))                                                                                  \
            multiply(sums, x, n_rows, strip, n_groups, ahead, true, name, f);                                      \
        else                                                                                                       \
            multiply(sums, x, n_rows, strip, n_groups, ahead, false, name, f);                                     \
    }
#define LIST(id, name, ...) [id] = multiply_##name,

TYPES(DEFINE)

rf_quantised_kernel *const FOR_ISA(rf_quantised)[RF_TYPE_LIMIT] = {TYPES(LIST)};
