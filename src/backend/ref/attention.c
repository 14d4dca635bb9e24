/* attention.c: the scalar back end's attention. A page is [token][head][key | value]. */
#include <stdlib.h>
#include <string.h>

#include "backend/kv_codec.h"
#include "backend/ref/ref.h"
#include "base/macros.h"

static size_t key_bytes(rf_kv_shape shape)
{
    return rf_kv_head_bytes(shape.k_type, shape.head_dim);
}

static size_t pair_bytes(rf_kv_shape shape)
{
    return key_bytes(shape) + rf_kv_head_bytes(shape.v_type, shape.head_dim);
}

static size_t kv_page_bytes(rf_backend *be, rf_kv_shape shape)
{
    (void)be;
    return RF_ROUND_UP(pair_bytes(shape) * shape.n_heads * RF_PAGE_TOKENS, 256);
}

static char *pair_at(const rf_kv *kv, const rf_batch_span *span, int position, int kv_head)
{
    size_t slot = (size_t)(position % RF_PAGE_TOKENS) * kv->shape.n_heads + kv_head;
    char *page = (char *)kv->base + rf_page_id(span, kv->page_group, position) * kv->page_stride;
    return page + slot * pair_bytes(kv->shape);
}

static float *query_at(rf_tensor q, const rf_attention *a, int row, int head)
{
    return rf_ref_row(q, row) + (size_t)head * (q.n_cols / a->n_heads);
}

static int kv_head_of(const rf_attention *a, int head)
{
    return head / (a->n_heads / a->kv.shape.n_heads);
}

/* Applies the norm, RoPE and the KV cache's rotation to one query or key head. */
static void prepare(float *head, rf_norm norm, const rf_attention *a, const rf_batch_span *span, int position)
{
    rf_ref_norm(head, head, a->kv.shape.head_dim, norm);
    float scale = rf_scale_or_one(a->rope.scale);
    for (int i = 0, half = a->rope.n_dims / 2; i < half; i++) {
        float *first = &head[a->rope.adjacent ? 2 * i : i], *second = first + (a->rope.adjacent ? 1 : half);
        int rope_position = rf_rope_position(span, position, RF_ROPE_AXIS(a->rope, i));
        float angle = (float)(rope_position + a->rope.offset) * a->rope.frequencies[i], x = *first, y = *second;
        *first = scale * (x * cosf(angle) - y * sinf(angle));
        *second = scale * (y * cosf(angle) + x * sinf(angle));
    }
    rf_kv_rotate(a->kv.shape.k_type, head, a->kv.shape.head_dim);
}

static void prepare_query(float *query, const rf_attention *a, const rf_batch_span *span, int position)
{
    prepare(query, a->q_norm, a, span, position);
    if (!a->position_scale.interval)
        return;
    int n_intervals = position / a->position_scale.interval;
    for (int d = 0; d < a->kv.shape.head_dim; d++)
        query[d] *= 1 + a->position_scale.beta * logf((float)(1 + n_intervals));
}

/* The value is read first, because `raw_value` may be `key`. */
static void store_pair(float *key, const float *raw_value, const rf_attention *a, const rf_batch_span *span,
                       int position, int kv_head)
{
    char *pair = pair_at(&a->kv, span, position, kv_head);
    rf_kv_shape shape = a->kv.shape;
    float value[RF_MAX_HEAD_DIM];
    rf_ref_norm(value, raw_value, shape.head_dim, a->v_norm);
    rf_kv_rotate(shape.v_type, value, shape.head_dim);
    prepare(key, a->k_norm, a, span, position);
    rf_kv_encode(shape.k_type, pair, key, shape.head_dim);
    rf_kv_encode(shape.v_type, pair + key_bytes(shape), value, shape.head_dim);
}

static void rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *a)
{
    const rf_ref *ref = (rf_ref *)be;
    int head_dim = a->kv.shape.head_dim;
    for (const rf_batch_span *span = ref->spans; span < ref->spans + ref->n_spans; span++)
        for (int i = 0; i < span->n_rows; i++) {
            int row = span->first_row + i, position = span->position + i;
            for (int h = 0; h < a->n_heads; h++)
                prepare_query(query_at(q, a, row, h), a, span, position);
            for (int h = 0; h < k.n_cols / head_dim; h++)
                store_pair(rf_ref_row(k, row) + h * head_dim, rf_ref_row(v, row) + h * head_dim, a, span, position, h);
        }
}

/* The tokens [first, end) that a row attends to. */
typedef struct {
    int first, end;
} token_range;

static token_range visible_tokens(const rf_attention *a, const rf_batch_span *span, int i)
{
    int first = a->window ? RF_MAX(0, span->position + i + 1 - a->window) : 0;
    return (token_range){first, span->position + (a->causal ? i + 1 : span->n_rows)};
}

/* Sets weights[t] to the attention weight that one head of the span's i-th row gives to each visible token t. `sink` is
 * the score of one more token, which has no value; `weights` needs room for it too. */
static void attention_weights(float *weights, rf_tensor q, const rf_attention *a, const rf_batch_span *span, int i,
                              int head, const float *sink)
{
    int head_dim = a->kv.shape.head_dim;
    token_range visible = visible_tokens(a, span, i);
    float key[RF_MAX_HEAD_DIM];
    for (int t = visible.first; t < visible.end; t++) {
        rf_kv_decode(a->kv.shape.k_type, key, pair_at(&a->kv, span, t, kv_head_of(a, head)), head_dim);
        float dot = rf_ref_dot(query_at(q, a, span->first_row + i, head), key, head_dim);
        weights[t] = a->scale ? dot * a->scale : dot / sqrtf((float)head_dim);
    }
    if (sink)
        weights[visible.end++] = *sink;
    rf_ref_softmax(weights + visible.first, visible.end - visible.first);
}

/* The output gates of one head of a row, or NULL. */
static const float *gate_at(rf_tensor q, const rf_attention *a, int row, int head)
{
    if (a->gates)
        return a->gates + ((size_t)row * a->n_heads + head) * a->kv.shape.head_dim;
    return a->gated ? query_at(q, a, row, head) + a->kv.shape.head_dim : NULL;
}

static void attend_head(rf_tensor out, rf_tensor q, const rf_attention *a, const rf_batch_span *span, int i, int head)
{
    rf_kv_shape shape = a->kv.shape;
    token_range visible = visible_tokens(a, span, i);
    float *weights = rf_ref_scratch(visible.end + 1), value[RF_MAX_HEAD_DIM];
    double sums[RF_MAX_HEAD_DIM] = {0};
    attention_weights(weights, q, a, span, i, head, a->sinks ? &a->sinks[head] : NULL);
    for (int t = visible.first; t < visible.end; t++) {
        const char *pair = pair_at(&a->kv, span, t, kv_head_of(a, head));
        rf_kv_decode(shape.v_type, value, pair + key_bytes(shape), shape.head_dim);
        for (int d = 0; d < shape.head_dim; d++)
            sums[d] += (double)weights[t] * value[d];
    }
    free(weights);

    float *result = rf_ref_row(out, span->first_row + i) + head * shape.head_dim;
    const float *gate = gate_at(q, a, span->first_row + i, head);
    for (int d = 0; d < shape.head_dim; d++)
        result[d] = (float)sums[d];
    rf_kv_unrotate(shape.v_type, result, shape.head_dim);
    for (int d = 0; gate && d < shape.head_dim; d++)
        result[d] *= rf_ref_sigmoid(gate[d]);
}

static void attend(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *a)
{
    const rf_ref *ref = (rf_ref *)be;
    for (const rf_batch_span *span = ref->spans; span < ref->spans + ref->n_spans; span++)
        for (int i = 0; i < span->n_rows; i++)
            for (int head = 0; head < a->n_heads; head++)
                attend_head(out, q, a, span, i, head);
}

static void attention_probe(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *a, const int *heads)
{
    const rf_ref *ref = (rf_ref *)be;
    float *weights = rf_ref_scratch(out.n_cols);
    memset(out.data, 0, (size_t)out.n_rows * out.n_cols * sizeof(float));
    for (int h = 0; h < out.n_rows; h++) {
        float *probe_weights = rf_ref_row(out, h);
        for (const rf_batch_span *span = ref->spans; span < ref->spans + ref->n_spans; span++) {
            for (int i = span->n_rows - span->n_probe_rows; i < span->n_rows; i++) {
                token_range visible = visible_tokens(a, span, i);
                attention_weights(weights, q, a, span, i, heads[h], NULL);
                for (int t = visible.first; t < visible.end; t++)
                    probe_weights[t] += weights[t] / (float)span->n_probe_rows;
            }
            probe_weights += span->position + span->n_rows;
        }
    }
    free(weights);
}

void rf_ref_add_attention(rf_backend *be)
{
    be->kv_page_bytes = kv_page_bytes;
    be->rope_and_store = rope_and_store;
    be->attend = attend;
    be->attention_probe = attention_probe;
}
