/* kernels.h: the inner loops, compiled once for each instruction set, and their data layouts.
 *
 * A STRIP is 32 rows of a matrix, interleaved so that one vector contains the same field of several rows. The field at
 * offset o of a row is at offset 32 o of the strip: first row 0's, then row 1's, and so on. A field is four bytes,
 * except that each f16 is a field of two, and MXFP4's scale a field of one. So a strip is the same size as its rows,
 * and is read sequentially.
 *
 * Each vector lane accumulates one output, in column order, and no sum crosses lanes. That makes a result bit-identical
 * however many rows are computed with it. */
#pragma once

#include "backend/ops.h"

enum {
    RF_STRIP = 32,                   /* rows in a strip */
    RF_GROUP = 32,                   /* columns that share a scale; rows are padded to whole groups */
    RF_FIXED_BLOCK = 16,             /* columns that share a scale in 16-bit fixed point */
    RF_FIXED_BLOCK_NORM = 32760,     /* the maximum L2 norm of a fixed-point block */
    RF_CHUNK = 256,                  /* columns of float input that are stored contiguously */
    RF_CHUNK_STRIDE = RF_CHUNK + 16, /* not a power of two, so that rows fall into different cache sets */
    RF_STATE_COLUMNS = 64,           /* columns of a delta net state that are stored contiguously */
};

enum { RF_CACHE_LINE = 64 };

/* Starts fetching into the cache. The addresses need not be valid. */
static inline void rf_prefetch(const void *from, size_t n_bytes)
{
    for (size_t at = 0; at < n_bytes; at += RF_CACHE_LINE)
        __builtin_prefetch((const char *)from + at);
}

/* A matmul of up to RF_STREAMING_ROWS rows is bound by memory, and a Xeon core gets more bandwidth from several pages
 * at once than from one. So it prefetches each aligned window of RF_STREAMS pages as that many streams, a line from
 * each in turn. That is a fifth slower on Zen 5, so AMD's processors prefetch the window in order. */
extern bool rf_cpu_prefetches_in_order; /* set by rf_isa_get */

enum {
    RF_STREAMING_ROWS = 16,
    RF_STREAMS = 4,
    RF_STREAM_BYTES = 4096,
    RF_WINDOW_BYTES = RF_STREAMS * RF_STREAM_BYTES,
};

/* Prefetches the lines whose turn it is when the reader has come to `at`: as many as RF_STREAMS consecutive ones. */
static inline void rf_prefetch_streams(const uint8_t *at)
{
    size_t in_window = (uintptr_t)at % RF_WINDOW_BYTES;
    const uint8_t *line = at - in_window + in_window / RF_STREAMS;
#pragma GCC unroll 4
    for (int stream = 0; stream < RF_STREAMS; stream++)
        __builtin_prefetch(line + stream * RF_STREAM_BYTES);
}

/* One group of a row's activations, quantised to 8 bits: x = scale q. */
typedef struct {
    int8_t q[RF_GROUP];
    float scale;
    float total;         /* scale sum(q) */
    int32_t offset;      /* -128 sum(q), which cancels the zero point of unsigned weights */
    int32_t half_offset; /* the same for the first 16 values */
} rf_q8_group;

/* One block of a row's activations, quantised to 16 bits: x = scale q. */
typedef struct {
    int16_t q[RF_FIXED_BLOCK];
    float scale;
} rf_fixed_block;

/* A few dozen rows of a matmul's input, in the formats that its weights need. Unused formats may be NULL. */
typedef struct {
    int n_rows;
    rf_q8_group *groups;          /* [groups][n_rows] */
    rf_fixed_block *fixed_blocks; /* [blocks][n_rows] */
    float *floats;                /* [chunks][n_rows][RF_CHUNK_STRIDE] */
} rf_tile;

/* sums [n_rows][RF_STRIP] += x strip^T, over `n_groups` groups that start at a block boundary. The kernel also
 * prefetches as many bytes at `ahead` as it reads; that address need not be valid. */
typedef void rf_quantised_kernel(float *sums, const rf_q8_group *x, int n_rows, const uint8_t *strip, int n_groups,
                                 const uint8_t *ahead);

/* The same matmul for float input, up to RF_CHUNK columns. BF16 reads one extra column if `n_cols` is odd. */
typedef struct {
    float *sums; /* [n_rows][sums_stride] */
    int sums_stride;
    bool overwrite; /* overwrite the sums instead of adding to them */
    const float *x; /* [n_rows][RF_CHUNK_STRIDE] */
    int n_rows, n_cols;
    const uint8_t *strip, *ahead;
} rf_dense_job;

typedef void rf_dense_kernel(const rf_dense_job *job);

/* For each row of a strip, the factors that convert its weights to fixed point and back. */
typedef struct {
    float to_fixed[RF_STRIP], back[RF_STRIP];
} rf_row_scales;

typedef struct {
    float *sums; /* [n_rows][RF_STRIP] */
    const rf_fixed_block *x;
    int n_rows, n_fixed_blocks;
    const rf_row_scales *scales;
    const uint8_t *strip, *ahead;
} rf_fixed_job;

/* The same matmul for F16 and BF16 weights, in fixed point. `scale_back` converts the sums to true scale. */
typedef struct {
    void (*measure)(rf_row_scales *scales, const uint8_t *strip, int n_fixed_blocks, rf_type type);
    void (*multiply)(const rf_fixed_job *job, rf_type type);
    void (*scale_back)(float *sums, int n_rows, const rf_row_scales *scales);
} rf_fixed_kernels;

/* Loops over single rows, of any length unless stated. */
typedef struct {
    /* Puts norm(x) into a row of the tile. */
    void (*fill_row)(const rf_tile *tile, int row, const float *x, int n, rf_norm norm);

    /* Puts R norm(x) into a row of the tile. */
    void (*fill_rotated)(const rf_tile *tile, int row, const float *x, int n, rf_norm norm,
                         const rf_rotation *rotation);
    void (*unrotate)(float *x, int n, const rf_rotation *rotation); /* x = R^T x, for a rotation without P */

    /* Puts activation(gate) * up, both [n_rows][RF_STRIP], into a group of the tile. It is left in `gate` too. */
    void (*fill_gated)(const rf_tile *tile, int group, float *gate, const float *up, rf_activation activation);

    /* The matmul epilogue: out = scale (sums + bias), or out += that, for the first out.n_cols columns of a strip. The
     * bias may be NULL. */
    void (*epilogue)(rf_tensor out, size_t stride, const float *sums, const float *bias, float scale, bool add);

    float (*sum_squares)(const float *x, int n);
    void (*normalise)(float *x, int n, rf_norm norm, float factor);   /* x = factor norm(x) */
    void (*axpby)(float *x, float a, const float *y, float b, int n); /* x = a x + b y */
    void (*gate)(float *x, const float *by, int n, bool silu);        /* x *= sigmoid(by), or silu(by) */
    void (*layer_norm)(float *x, int n, rf_norm norm, const float *bias);
    void (*add)(float *x, const float *y, int n, rf_norm norm, float scale); /* x = scale (x + norm(y)) */

    /* x = function(x) * times, where `times` may be NULL. */
    void (*apply)(float *x, const float *times, int n, rf_function function, float cap);
} rf_row_kernels;

/* Online softmax state: the unnormalised weights are exp(score - max), and `sum` is their sum. */
typedef struct {
    float max, sum;
} rf_softmax;

/* Consecutive tokens for up to RF_STATE_COLUMNS columns of one delta net head. */
typedef struct {
    float *state; /* [key_dim][RF_STATE_COLUMNS] */
    int n_tokens, key_dim, n_cols;
    const float *q, *k, *v; /* consecutive tokens are `in_stride` apart */
    const float *decay, *beta;
    float *out;
    size_t in_stride, out_stride;
} rf_cpu_delta_job;

/* Loops over the heads of attention and of the delta net. */
typedef struct {
    /* Applies RoPE to a head: x = x cosines + partner(x) sines, over rope.n_dims values. */
    void (*rope)(float *head, const float *cosines, const float *sines, rf_rope rope);

    /* Converts to f16 as kv_codec.h defines it. Writes whole groups. */
    void (*to_f16)(uint16_t *out, const float *x, int n);

    /* Replaces the first `n_visible` scores by exp(score - max), and zeroes the rest. `n` is a multiple of RF_STRIP. */
    rf_softmax (*softmax)(float *scores, int n_visible, int n);

    /* Dequantise into an f32 strip, from one block of a strip of keys, or from `n` consecutive blocks of values. */
    void (*dequantise_keys)(float *out, const uint8_t *block, rf_kv_type type);
    void (*dequantise_values)(float *out, const uint8_t *blocks, int n, rf_kv_type type);

    /* In place, x = silu(causal convolution of each column), for x.n_rows tokens. `taps` is [x.n_cols][n_taps]. `past`
     * is the n_taps - 1 rows before x, and is updated. Rows of both x and past are `stride` apart. */
    void (*convolve)(rf_tensor x, size_t stride, float *past, const float *taps, int n_taps);

    void (*delta_rule)(const rf_cpu_delta_job *job);
} rf_head_kernels;

typedef struct {
    const char *name, *title;
    bool (*usable)(void);
    rf_quantised_kernel *const *quantised; /* by rf_type */
    rf_dense_kernel *const *dense;         /* by rf_type; NULL for the quantised ones */
    const rf_row_kernels *rows;
    const rf_head_kernels *heads;
    const rf_fixed_kernels *fixed; /* NULL where the float kernels are as fast */
} rf_isa;

/* The index-th instruction set that this processor supports, best first; NULL past the last. */
const rf_isa *rf_isa_get(int index);

/* The grids of codebooks.h with a byte for each value, four to a word. Filled by the first rf_isa_get. */
typedef struct {
    uint32_t iq2_xxs[256 * 2], iq2_xs[512 * 2], iq2_s[1024 * 2], iq3_xxs[256], iq3_s[512];
    uint32_t iq1[2048 * 2]; /* 8 value + 15 */
} rf_grids;

extern rf_grids rf_cpu_grids;
