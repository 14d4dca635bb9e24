/* The blocks of every weight type: decoding, multiplying on each instruction set, and encoding.
 *
 * Input: a byte each for the type, the rows, the columns and the batch, and then bytes that repeat to fill the matrix.
 */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"
#include "base/macros.h"
#include "base/random.h"
#include "format/blocks.h"
#include "format/half.h"
#include "fuzz.h"

enum { MAX_ISAS = 8, MAX_ROWS = 35, MAX_COLS = 768, MAX_BATCH = 18, MAX_SMALL_SCALE = 63 };

static rf_error err;
static float values[MAX_ROWS * MAX_COLS], x[MAX_BATCH * MAX_COLS];

static rf_type nth_type(unsigned n)
{
    for (unsigned id = 0;; id = (id + 1) % RF_TYPE_LIMIT)
        if (rf_type_get(id) && n-- == 0)
            return id;
}

/* Rounding these to 8 bits changes nothing: they are whole, each group has a 127, and no pair adds up to more. */
static void fill_activations(int n_batch, int n_cols, rf_random *random)
{
    bool is_extreme = rf_random_below(random, 4) == 0;
    for (int i = 0; i < n_batch * n_cols; i++) {
        int place = i % n_cols % RF_BLOCK;
        x[i] = (float)(is_extreme ? -63 - place % 2 : rf_random_below(random, 127) - 63);
        if (place < 2)
            x[i] = place ? -1 : 127;
    }
}

/* A bound on the terms of a row's values. In a type with a minimum, these may be much larger than their difference. */
static double largest_term(const rf_matrix *m, int row)
{
    static const size_t minimum_at[RF_TYPE_LIMIT] = {[RF_Q4_1] = offsetof(rf_block_q4_1, m),
                                                     [RF_Q5_1] = offsetof(rf_block_q5_1, m),
                                                     [RF_Q2_K] = offsetof(rf_block_q2_k, dmin),
                                                     [RF_Q4_K] = offsetof(rf_block_q4_k, dmin),
                                                     [RF_Q5_K] = offsetof(rf_block_q5_k, dmin)};
    double largest = 0;
    for (int i = row * m->n_cols; i < (row + 1) * m->n_cols; i++) {
        largest = fmax(largest, fabsf(values[i]));
        if (minimum_at[m->type] && i % rf_type_get(m->type)->block_values == 0) {
            uint16_t minimum;
            memcpy(&minimum, (const char *)m->data + rf_type_bytes(m->type, i) + minimum_at[m->type], sizeof minimum);
            largest = fmax(largest, MAX_SMALL_SCALE * fabsf(rf_f16_to_f32(minimum)));
        }
    }
    return largest;
}

/* The error that one weight may have, as a share of the largest term. */
static double precision_of(rf_type type)
{
    if (type == RF_FP8)
        return 0.005; /* it is rounded to Q8_0 */
    return type == RF_F16 || type == RF_BF16 ? 2e-4 : 2e-6;
}

/* Outside this range, a kernel's intermediate results may overflow or lose bits. */
static bool is_in_range(rf_type type, double largest)
{
    return largest == 0 || (type == RF_FP8 ? largest > 1e-4 && largest < 1e6 : largest > 1e-12 && largest < 1e12);
}

static void check_products(const rf_matrix *m, const float *out, int n_batch)
{
    bool takes_any_scale = m->type == RF_IQ1_M || m->type == RF_MXFP4; /* to their kernels, the largest is finite */
    for (int row = 0; row < m->n_rows; row++) {
        double largest = largest_term(m, row);
        for (int t = 0; t < n_batch; t += RF_MAX(n_batch - 1, 1)) {
            double want = 0, got = out[t * m->n_rows + row];
            for (int i = 0; i < m->n_cols; i++)
                want += (double)values[row * m->n_cols + i] * x[t * m->n_cols + i];
            if (!isfinite(want))
                assert(!isfinite(got) || takes_any_scale);
            else if (is_in_range(m->type, largest))
                assert(fabs(got - want) <= precision_of(m->type) * largest * 127 * m->n_cols);
        }
    }
}

static bool are_same(const float *a, const float *b, int n)
{
    for (int i = 0; i < n; i++)
        if (a[i] != b[i] && !(isnan(a[i]) && isnan(b[i])))
            return false;
    return true;
}

static void check_backend(rf_backend *be, const rf_matrix *m, int n_batch)
{
    static float out[MAX_BATCH * MAX_ROWS], alone[MAX_ROWS], embedded[MAX_COLS];
    rf_weight *weight = be->weight_load(be, m, &err);
    assert(weight);
    rf_projection batch = {{out, n_batch, m->n_rows}, {.weight = weight}},
                  single = {{alone, 1, m->n_rows}, {.weight = weight}};
    int32_t last = m->n_rows - 1;
    be->linear(be, &batch, 1, (rf_tensor){x, n_batch, m->n_cols}, (rf_norm){0});
    be->linear(be, &single, 1, (rf_tensor){x, 1, m->n_cols}, (rf_norm){0});
    be->embed(be, (rf_tensor){embedded, 1, m->n_cols}, weight, &last, 1);
    assert(be->finish(be, &err));
    check_products(m, out, n_batch);
    assert(are_same(alone, out, m->n_rows));
    assert(m->type == RF_FP8 || are_same(embedded, values + last * m->n_cols, m->n_cols));
    be->weight_free(be, weight);
}

/* `riffle convert` and the loader encode whatever a file decodes to. */
static void check_encoding(const rf_type_info *type, const float *block)
{
    float encoded[RF_SUPERBLOCK], again[RF_SUPERBLOCK], largest = 0;
    type->encode(encoded, block, type->block_values);
    type->decode(again, encoded, type->block_values);
    bool is_finite = true, stays_finite = true;
    for (int i = 0; i < type->block_values; i++) {
        largest = fmaxf(largest, fabsf(block[i]));
        is_finite &= isfinite(block[i]) != 0;
        stays_finite &= isfinite(again[i]) != 0;
    }
    assert(is_finite || !stays_finite || type->block_bytes < type->block_values); /* convert checks before those */
    for (int i = 0; is_finite && largest > 1e-2 && largest < 1e4 && i < type->block_values; i++)
        assert(fabsf(again[i] - block[i]) <= largest / 2);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    static rf_backend *backends[MAX_ISAS];
    for (int i = 0; rf_cpu_isa(i) && !backends[i]; i++)
        assert((backends[i] = rf_cpu_open(1, rf_cpu_isa(i), &err)));

    rf_str input = {(const char *)bytes, n_bytes};
    rf_matrix m = {nth_type(rf_fuzz_byte(&input)), .n_stack = 1};
    const rf_type_info *type = rf_type_get(m.type);
    m.n_rows = 1 + (int)rf_fuzz_byte(&input) % MAX_ROWS;
    m.n_cols = type->block_values * (1 + (int)rf_fuzz_byte(&input) % (MAX_COLS / type->block_values));
    rf_random random = {rf_fuzz_byte(&input)};
    int n_batch = 1 + rf_random_below(&random, MAX_BATCH), n_values = m.n_rows * m.n_cols;
    if (!input.n)
        return 0;

    size_t n_matrix_bytes = rf_type_bytes(m.type, n_values);
    char *unaligned = malloc(1 + n_matrix_bytes);
    assert(unaligned);
    for (size_t at = 0; at < n_matrix_bytes; at += input.n)
        memcpy(unaligned + 1 + at, input.p, RF_MIN(input.n, n_matrix_bytes - at));
    m.data = unaligned + 1;
    type->decode(values, m.data, n_values);
    fill_activations(n_batch, m.n_cols, &random);
    for (int i = 0; backends[i]; i++)
        check_backend(backends[i], &m, n_batch);
    for (unsigned id = 0; id < RF_TYPE_LIMIT; id++)
        if (rf_type_get(id) && rf_type_get(id)->encode && rf_type_get(id)->block_values <= n_values)
            check_encoding(rf_type_get(id), values);
    free(unaligned);
    return 0;
}
