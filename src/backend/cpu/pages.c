/* pages.c: applies the norms and RoPE to queries and keys, and writes keys and values to the KV cache. Queries are left
 * Hadamard-rotated like the keys, and multiplied by the score scale. */
#include "backend/cpu/pages.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/strip.h"

enum {
    ROWS_PER_ITEM = RF_STRIP, /* threads then seldom write to the same strip of keys */
    ROWS_AHEAD = 3,           /* the prefetch distance */
};

rf_page_layout rf_page_layout_of(rf_kv_shape shape)
{
    rf_page_layout layout = {
        .n_blocks = RF_CEIL_DIV(shape.head_dim, RF_KV_BLOCK),
        .key_bytes = rf_kv_head_bytes(shape.k_type, RF_KV_BLOCK),
        .value_bytes = rf_kv_head_bytes(shape.v_type, RF_KV_BLOCK),
        .key_strip_bytes = rf_kv_head_bytes(shape.k_type, shape.head_dim) * RF_STRIP,
    };
    layout.head_bytes =
        RF_PAGE_TOKENS / RF_STRIP * layout.key_strip_bytes + RF_PAGE_TOKENS * layout.value_bytes * layout.n_blocks;
    return layout;
}

/* Attention reads one head from many pages. If the page stride were a large power of two, those reads would compete for
 * the same few cache sets, so each page is padded slightly. */
static size_t kv_page_bytes(rf_backend *be, rf_kv_shape shape)
{
    (void)be;
    size_t bytes = rf_page_layout_of(shape).head_bytes * shape.n_heads;
    return RF_ROUND_UP(bytes + bytes / 200, 256);
}

typedef struct {
    const rf_cpu *cpu;
    const rf_attention *a;
    rf_page_layout layout;
    rf_tensor q, k, v;
    int n_parts; /* the number of work items that a row's heads are divided into */
} store_job;

/* RoPE factors in the order of the head's values. For non-adjacent pairs, the first half serves both halves. */
typedef struct {
    float cosines[RF_MAX_HEAD_DIM], sines[RF_MAX_HEAD_DIM];
} angles;

static void find_angles(angles *out, rf_rope rope, const rf_batch_span *span, int position)
{
    float scale = rf_scale_or_one(rope.scale);
    for (int i = 0; i < rope.n_dims / 2; i++) {
        float sine, cosine;
        int rope_position = rf_rope_position(span, position, RF_ROPE_AXIS(rope, i));
        sincosf((float)(rope_position + rope.offset) * rope.frequencies[i], &sine, &cosine);
        sine *= scale;
        cosine *= scale;
        int first = rope.adjacent ? 2 * i : i;
        out->cosines[first] = cosine;
        out->sines[first] = -sine;
        if (rope.adjacent) {
            out->cosines[first + 1] = cosine;
            out->sines[first + 1] = sine;
        }
    }
}

static void prepare(const store_job *job, float *head, rf_norm norm, float factor, const angles *rope_angles)
{
    rf_kv_shape shape = job->a->kv.shape;
    if (norm.weight || factor != 1)
        job->cpu->isa->rows->normalise(head, shape.head_dim, norm, factor);
    job->cpu->isa->heads->rope(head, rope_angles->cosines, rope_angles->sines, job->a->rope);
    rf_kv_rotate(shape.k_type, head, shape.head_dim);
}

typedef union {
    uint16_t halves[RF_MAX_HEAD_DIM];
    uint8_t bytes[2 * RF_MAX_HEAD_DIM];
} encoded;

static void encode(const store_job *job, encoded *out, const float *head, rf_kv_type type)
{
    if (type == RF_KV_F16)
        job->cpu->isa->heads->to_f16(out->halves, head, job->a->kv.shape.head_dim);
    else
        rf_kv_encode(type, out->bytes, head, job->a->kv.shape.head_dim);
}

static void store_key(const store_job *job, const rf_batch_span *span, int head, int position, const float *key)
{
    rf_kv_shape shape = job->a->kv.shape;
    encoded code;
    encode(job, &code, key, shape.k_type);
    uint8_t *strip = rf_page_keys(&job->a->kv, &job->layout, span, head, position);
    if (shape.k_type == RF_KV_F16) {
        rf_strip_put(strip, position % RF_STRIP, code.bytes, (rf_fields){2 * shape.head_dim, 0, 2 * shape.head_dim, 0});
        return;
    }
    int n_bytes = (int)job->layout.key_bytes;
    for (int at = 0; at < job->layout.n_blocks * n_bytes; at += n_bytes)
        rf_strip_put(strip + at * RF_STRIP, position % RF_STRIP, code.bytes + at, (rf_fields){n_bytes, 0, 2, 0});
}

static void store_value(const store_job *job, const rf_batch_span *span, int head, int position, const float *raw_value)
{
    rf_kv_shape shape = job->a->kv.shape;
    encoded code;
    float value[RF_MAX_HEAD_DIM]; /* a copy, because the same floats may also be the key */
    memcpy(value, raw_value, shape.head_dim * sizeof(float));
    if (job->a->v_norm.weight)
        job->cpu->isa->rows->normalise(value, shape.head_dim, job->a->v_norm, 1);
    rf_kv_rotate(shape.v_type, value, shape.head_dim);
    encode(job, &code, value, shape.v_type);
    for (int block = 0; block < job->layout.n_blocks; block++)
        memcpy(rf_page_value(&job->a->kv, &job->layout, span, head, position, block),
               code.bytes + block * job->layout.value_bytes, job->layout.value_bytes);
}

/* The factor on the scores of the row at `position`. */
static float score_scale_at(const rf_attention *a, int position)
{
    float scale = a->scale ? a->scale : 1 / sqrtf((float)a->kv.shape.head_dim);
    if (!a->position_scale.interval)
        return scale;
    int n_intervals = position / a->position_scale.interval;
    return scale * (1 + a->position_scale.beta * logf((float)(1 + n_intervals)));
}

static void store_head(const store_job *job, const rf_batch_span *span, int row, int head, const angles *rope_angles)
{
    const rf_attention *a = job->a;
    int head_dim = a->kv.shape.head_dim, n_queries = a->n_heads / a->kv.shape.n_heads;
    int position = span->position + row - span->first_row;
    if (row + ROWS_AHEAD < job->q.n_rows) {
        size_t head_bytes = head_dim * sizeof(float);
        rf_prefetch(rf_query_at(job->q, a, row + ROWS_AHEAD, head * n_queries), n_queries * head_bytes << a->gated);
        if (job->k.n_cols) {
            rf_prefetch(rf_cpu_row(job->k, row + ROWS_AHEAD) + head * head_dim, head_bytes);
            rf_prefetch(rf_cpu_row(job->v, row + ROWS_AHEAD) + head * head_dim, head_bytes);
        }
    }
    float score_scale = score_scale_at(a, position);
    for (int h = head * n_queries; h < (head + 1) * n_queries; h++)
        prepare(job, rf_query_at(job->q, a, row, h), a->q_norm, score_scale, rope_angles);
    if (!job->k.n_cols)
        return;
    store_value(job, span, head, position, rf_cpu_row(job->v, row) + head * head_dim);
    float *key = rf_cpu_row(job->k, row) + head * head_dim;
    prepare(job, key, a->k_norm, 1, rope_angles);
    store_key(job, span, head, position, key);
}

static void store_rows(void *context, int item, int thread)
{
    const store_job *job = context;
    int part = item % job->n_parts, n_heads = job->a->kv.shape.n_heads;
    int first = item / job->n_parts * ROWS_PER_ITEM, end = RF_MIN(job->q.n_rows, first + ROWS_PER_ITEM);
    _Static_assert(sizeof(angles) * ROWS_PER_ITEM <= RF_SCRATCH_BYTES, "an item's angles fit the scratch");
    angles *rope_angles = rf_cpu_scratch(job->cpu, thread);
    const rf_batch_span *spans[ROWS_PER_ITEM], *span = job->cpu->spans;
    for (int row = first; row < end; row++) {
        while (row >= span->first_row + span->n_rows)
            span++;
        spans[row - first] = span;
        find_angles(&rope_angles[row - first], job->a->rope, span, span->position + row - span->first_row);
    }
    for (int head = part * n_heads / job->n_parts; head < (part + 1) * n_heads / job->n_parts; head++)
        for (int row = first; row < end; row++)
            store_head(job, spans[row - first], row, head, &rope_angles[row - first]);
}

static void rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *attention)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu || q.n_rows == 0)
        return;
    int n_blocks = RF_CEIL_DIV(q.n_rows, ROWS_PER_ITEM);
    store_job job = {cpu,
                     attention,
                     rf_page_layout_of(attention->kv.shape),
                     q,
                     k,
                     v,
                     .n_parts = RF_MIN(attention->kv.shape.n_heads, RF_CEIL_DIV(2 * cpu->n_threads, n_blocks))};
    rf_pool_run(cpu->pool, n_blocks * job.n_parts, store_rows, &job);
}

void rf_cpu_add_pages(rf_backend *be)
{
    be->kv_page_bytes = kv_page_bytes;
    be->rope_and_store = rope_and_store;
}
