/* ref.c: the scalar back end's memory, steps, and operations on single rows. */
#include "backend/ref/ref.h"

#include <assert.h>

#include "base/macros.h"
#include "base/memory.h"
#include "os/pages.h"

float *rf_ref_scratch(size_t n)
{
    float *scratch = calloc(n + 1, sizeof *scratch);
    assert(scratch);
    return scratch;
}

float rf_ref_dot(const float *a, const float *b, int n)
{
    double sum = 0;
    for (int i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return (float)sum;
}

void rf_ref_norm(float *out, const float *x, int n, rf_norm norm)
{
    float scale = 1 / sqrtf(rf_ref_dot(x, x, n) / (float)n + norm.eps);
    for (int i = 0; i < n; i++)
        out[i] = norm.weight ? x[i] * scale * norm.weight[i] : x[i];
}

void rf_ref_softmax(float *x, int n)
{
    float largest = -INFINITY;
    double sum = 0;
    for (int i = 0; i < n; i++)
        largest = fmaxf(largest, x[i]);
    for (int i = 0; i < n; i++) {
        x[i] = expf(x[i] - largest);
        sum += x[i];
    }
    for (int i = 0; i < n; i++)
        x[i] /= (float)sum;
}

static void add(rf_backend *be, rf_tensor x, rf_tensor y, rf_norm norm, const float *scale)
{
    (void)be;
    float *normed = rf_ref_scratch(y.n_cols);
    for (int t = 0; t < x.n_rows; t++) {
        float *row = rf_ref_row(x, t);
        rf_ref_norm(normed, rf_ref_row(y, t), y.n_cols, norm);
        for (int i = 0; i < x.n_cols; i++)
            row[i] = (row[i] + normed[i]) * (scale ? *scale : 1);
    }
    free(normed);
}

static void layer_norm(rf_backend *be, rf_tensor x, rf_norm norm, const float *bias)
{
    (void)be;
    for (int t = 0; t < x.n_rows; t++) {
        float *row = rf_ref_row(x, t);
        double sum = 0;
        for (int i = 0; i < x.n_cols; i++)
            sum += row[i];
        for (int i = 0; i < x.n_cols; i++)
            row[i] -= (float)(sum / x.n_cols);
        rf_ref_norm(row, row, x.n_cols, norm);
        for (int i = 0; i < x.n_cols; i++)
            row[i] += bias[i];
    }
}

static float apply(const rf_elementwise *f, float x)
{
    switch (f->function) {
    case RF_FN_GELU_TANH:
        return rf_ref_gelu_tanh(x);
    case RF_FN_SIGMOID:
        return rf_ref_sigmoid(x);
    case RF_FN_SOFTCAP:
        return f->cap * tanhf(x / f->cap);
    default:
        return x * (0.5f * (1 + erff(x * (float)M_SQRT1_2)));
    }
}

static void activate(rf_backend *be, rf_tensor x, const rf_elementwise *f)
{
    (void)be;
    for (int t = 0; t < x.n_rows; t++) {
        float *row = rf_ref_row(x, t);
        for (int i = 0; i < x.n_cols; i++)
            row[i] = apply(f, row[i]) * (f->times.data ? rf_ref_row(f->times, t)[f->first_col + i] : 1);
    }
}

static void *alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    (void)be;
    void *memory = rf_aligned_alloc(256, RF_ROUND_UP(bytes + 1, 256));
    if (!memory)
        (void)rf_fail_memory(err);
    return memory;
}

static void release(rf_backend *be, void *memory)
{
    (void)be;
    rf_aligned_free(memory);
}

static size_t available_bytes(rf_backend *be)
{
    (void)be;
    return RF_GIB;
}

static void copy(rf_backend *be, void *to, const void *from, size_t bytes)
{
    (void)be;
    memcpy(to, from, bytes);
}

static void zero(rf_backend *be, void *to, size_t bytes)
{
    (void)be;
    memset(to, 0, bytes);
}

static size_t workspace_bytes(rf_backend *be, const rf_max_shapes *max_shapes)
{
    (void)be, (void)max_shapes;
    return 0;
}

static void trim(rf_backend *be)
{
    (void)be;
}

static void begin(rf_backend *be, const rf_batch_span *spans, int n_spans)
{
    rf_ref *ref = (rf_ref *)be;
    ref->spans = spans;
    ref->n_spans = n_spans;
}

static bool finish(rf_backend *be, rf_error *err)
{
    (void)err;
    begin(be, NULL, 0);
    return true;
}

static void close_ref(rf_backend *be)
{
    free(be);
}

rf_backend *rf_ref_open(rf_error *err)
{
    rf_ref *ref = rf_alloc(1, sizeof *ref, err);
    if (!ref)
        return NULL;
    ref->table = (rf_backend){
        .name = "ref",
        .device = "scalar loops",
        .layout = "ref-1",
        .prefill_rows = 64,
        .close = close_ref,
        .alloc = alloc,
        .free = release,
        .available_bytes = available_bytes,
        .upload = copy,
        .download = copy,
        .copy = copy,
        .zero = zero,
        .workspace_bytes = workspace_bytes,
        .trim = trim,
        .begin = begin,
        .finish = finish,
        .add = add,
        .layer_norm = layer_norm,
        .activate = activate,
    };
    rf_ref_add_linear(&ref->table);
    rf_ref_add_attention(&ref->table);
    rf_ref_add_delta_net(&ref->table);
    rf_ref_add_drafting(&ref->table);
    return &ref->table;
}
