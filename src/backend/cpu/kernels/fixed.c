/* fixed.c: sums += x strip^T for F16 and BF16 weights, in 16-bit fixed point. VNNI multiplies those twice as fast as
 * f32. So do the BF16 instructions, but they round activations to 8 bits, whereas this keeps about 14.
 *
 * Bound:  as in quantised.c, which has the same layout. Weights keep their type and are rounded in registers.
 * Range:  both operands are scaled so that a block's L2 norm is at most RF_FIXED_BLOCK_NORM. Then no value overflows 16
 *         bits and, by Cauchy-Schwarz, no dot product overflows 32. Activations have a scale per block, weights per
 *         row.
 * Sums:   exact within a block; then f32, a block at a time. */
#include "backend/cpu/kernels/dot.h"

enum {
    VECTORS = REGISTERS / 16,
    INTERLEAVED = 4,
    PAIRS = RF_FIXED_BLOCK / 2,
    BLOCK_BYTES = 2 * RF_FIXED_BLOCK * RF_STRIP
};

/* Loads one column of a block, for the LANES rows that start at `row`. */
INLINE floats column_of(const uint8_t *fixed_block, int column, int row, rf_type type)
{
    if (type == RF_F16)
        return load_f16(fixed_block + 2 * (column * RF_STRIP + row));
    return load_bf16(fixed_block + 4 * (column / 2 * RF_STRIP + row), column % 2);
}

INLINE void measure_rows(rf_row_scales *scales, const uint8_t *strip, int n_fixed_blocks, rf_type type)
{
    for (int row = 0; row < RF_STRIP; row += LANES) {
        ints max_squares = {0}; /* compared as integers, so that a NaN wins */
        for (int i = 0; i < n_fixed_blocks; i++) {
            floats squares = {0};
            UNROLLED
            for (int column = 0; column < RF_FIXED_BLOCK; column++) {
                floats w = column_of(strip + (size_t)i * BLOCK_BYTES, column, row, type);
                squares = mul_add(w, w, squares);
            }
            max_squares = larger_ints(max_squares, (ints)magnitude(squares));
        }
        for (int lane = 0; lane < LANES; lane++)
            scales->back[row + lane] = fixed_scale(((floats)max_squares)[lane], &scales->to_fixed[row + lane]);
    }
}

static void measure(rf_row_scales *scales, const uint8_t *strip, int n_fixed_blocks, rf_type type)
{
    if (type == RF_F16)
        measure_rows(scales, strip, n_fixed_blocks, RF_F16);
    else
        measure_rows(scales, strip, n_fixed_blocks, RF_BF16);
}

INLINE void round_block(words *pairs, const uint8_t *fixed_block, int row, floats scale, rf_type type)
{
    UNROLLED
    for (int i = 0; i < PAIRS; i++) {
        words low = (words)mul_add(column_of(fixed_block, 2 * i, row, type), scale, splat(ROUNDER));
        words high = (words)mul_add(column_of(fixed_block, 2 * i + 1, row, type), scale, splat(ROUNDER));
        pairs[i] = (low & 0xFFFF) | high << 16;
    }
}

INLINE void add_block(float *sums, const rf_fixed_block *x, int n_rows, words w[VECTORS][PAIRS])
{
    ints dots[INTERLEAVED * VECTORS] = {{0}};
    UNROLLED
    for (int pair = 0; pair < PAIRS; pair++) {
        UNROLLED
        for (int i = 0; i < n_rows * VECTORS; i++)
            dots[i] = dot_shorts(dots[i], w[i % VECTORS][pair], &x[i / VECTORS].q[2 * pair]);
    }
    UNROLLED
    for (int t = 0; t < n_rows; t++) {
        floats scale = splat(x[t].scale);
        UNROLLED
        for (int v = 0; v < VECTORS; v++) {
            float *at = sums + t * RF_STRIP + v * LANES;
            store(at, mul_add(to_floats(dots[t * VECTORS + v]), scale, load(at)));
        }
    }
}

INLINE void multiply_blocks(rf_fixed_job job, rf_type type, bool in_streams)
{
    for (int i = 0; i < job.n_fixed_blocks;
         i++, job.x += job.n_rows, job.strip += BLOCK_BYTES, job.ahead += BLOCK_BYTES) {
        prefetch_weights(job.ahead, BLOCK_BYTES, in_streams);
        for (int first = 0; first < RF_STRIP; first += VECTORS * LANES) {
            words w[VECTORS][PAIRS];
            UNROLLED
            for (int v = 0; v < VECTORS; v++)
                round_block(w[v], job.strip, first + v * LANES, load(job.scales->to_fixed + first + v * LANES), type);
            int t = 0;
            for (; t + INTERLEAVED <= job.n_rows; t += INTERLEAVED)
                add_block(job.sums + t * RF_STRIP + first, job.x + t, INTERLEAVED, w);
            for (; t < job.n_rows; t++)
                add_block(job.sums + t * RF_STRIP + first, job.x + t, 1, w);
        }
    }
}

INLINE void multiply_type(const rf_fixed_job *job, rf_type type)
{
    if (uses_streams(job->n_rows))
        multiply_blocks(*job, type, true);
    else
        multiply_blocks(*job, type, false);
}

static void multiply(const rf_fixed_job *job, rf_type type)
{
    if (type == RF_F16)
        multiply_type(job, RF_F16);
    else
        multiply_type(job, RF_BF16);
}

static void scale_back(float *sums, int n_rows, const rf_row_scales *scales)
{
    for (int i = 0; i < n_rows * RF_STRIP; i += LANES)
        store(sums + i, load(sums + i) * load(scales->back + i % RF_STRIP));
}

const rf_fixed_kernels FOR_ISA(rf_fixed) = {measure, multiply, scale_back};
