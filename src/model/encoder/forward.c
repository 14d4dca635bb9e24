/* forward.c: an encoder's forward pass, over a batch of texts or of (question, passage) pairs. */
#include <assert.h>
#include <math.h>

#include "base/macros.h"
#include "model/encoder/internal.h"
#include "os/pages.h"

/* Building the batch */

static void append_token(rf_encoder *e, rf_batch_span *span, rf_token token, int token_type)
{
    int row = span->first_row + span->n_rows;
    e->ids[WORDS][row] = token;
    e->ids[POSITIONS][row] = e->family->first_position + span->n_rows;
    e->ids[TOKEN_TYPES][row] = token_type;
    span->n_rows++;
}

static void append_text(rf_encoder *e, rf_batch_span *span, rf_encoder_text text, int token_type)
{
    for (int i = 0; i < text.n_tokens; i++)
        append_token(e, span, text.tokens[i], token_type);
    append_token(e, span, e->sep, token_type);
}

static void append_pair(rf_encoder *e, rf_batch_span *span, rf_encoder_text question, rf_encoder_text passage)
{
    append_token(e, span, e->cls, 0);
    append_text(e, span, question, 0);
    if (!e->wordpiece)
        append_token(e, span, e->sep, 0);
    append_text(e, span, passage, e->wordpiece && e->n_embedding_rows[TOKEN_TYPES] > 1);
}

size_t rf_encoder_pair_tokens(const rf_encoder *e, rf_encoder_text question, rf_encoder_text passage)
{
    return (size_t)question.n_tokens + passage.n_tokens + (e->wordpiece ? 3 : 4);
}

/* The part of the batch that is used. */
typedef struct {
    int n_spans, n_rows, n_pages;
} batch;

/* An empty span with room for `n_rows`, or NULL if the batch is full. The first always fits. */
static rf_batch_span *add_span(rf_encoder *e, batch *b, int n_rows, int max_rows)
{
    int n_pages = RF_CEIL_DIV(n_rows, RF_PAGE_TOKENS);
    if (b->n_spans && (b->n_rows + n_rows > RF_MIN(max_rows, e->max_rows) || b->n_pages + n_pages > e->max_pages))
        return NULL;
    rf_batch_span *span = &e->spans[b->n_spans++];
    *span = (rf_batch_span){.first_row = b->n_rows, .pages = e->pages + b->n_pages};
    b->n_rows += n_rows;
    b->n_pages += n_pages;
    return span;
}

static bool add_pair(rf_encoder *e, batch *b, rf_encoder_text question, rf_encoder_text passage)
{
    int max_text = e->max_tokens - (int)rf_encoder_pair_tokens(e, (rf_encoder_text){0}, (rf_encoder_text){0});
    question.n_tokens = RF_MIN(question.n_tokens, RF_MAX(max_text / 2, max_text - passage.n_tokens));
    passage.n_tokens = RF_MIN(passage.n_tokens, max_text - question.n_tokens);
    rf_batch_span *span = add_span(e, b, (int)rf_encoder_pair_tokens(e, question, passage), e->max_rows);
    if (span)
        append_pair(e, span, question, passage);
    return span != NULL;
}

static bool add_text(rf_encoder *e, batch *b, rf_encoder_text text, int max_rows)
{
    assert(text.n_tokens > 0 && text.n_tokens <= e->max_tokens);
    rf_batch_span *span = add_span(e, b, text.n_tokens, max_rows);
    for (int i = 0; span && i < text.n_tokens; i++)
        append_token(e, span, text.tokens[i], 0);
    return span != NULL;
}

static void set_rows(rf_encoder_scratch *s, int n_rows)
{
    s->x.n_rows = s->q.n_rows = s->k.n_rows = s->v.n_rows = s->attn_out.n_rows = s->ffn_act.n_rows = n_rows;
}

/* The forward pass */

/* Reads the batch's rows of the word table from its file. They are then dropped from resident memory. */
static void upload_word_rows(rf_encoder *e, rf_tensor out)
{
    const rf_file_tensor *table = e->mapped_words;
    size_t D = e->hidden_size, row_bytes = rf_type_bytes(table->type, D);
    for (int t = 0; t < out.n_rows; t++)
        rf_type_get(table->type)->decode(e->word_rows + t * D, table->data + e->ids[WORDS][t] * row_bytes, D);
    rf_pages_evict(table->data, e->n_embedding_rows[WORDS] * row_bytes);
    e->be->upload(e->be, out.data, e->word_rows, out.n_rows * D * sizeof(float));
}

/* x = norm(word + position + token type) */
static void embed(rf_encoder *e)
{
    rf_backend *be = e->be;
    const rf_encoder_weights *w = &e->placed;
    const rf_encoder_scratch *s = &w->scratch;
    if (e->mapped_words)
        upload_word_rows(e, s->x);
    else
        be->embed(be, s->x, w->embeddings[WORDS], e->ids[WORDS], 1);
    for (int i = WORDS + 1; i < N_EMBEDDINGS; i++) {
        be->embed(be, s->q, w->embeddings[i], e->ids[i], 1);
        be->add(be, s->x, s->q, (rf_norm){0}, NULL);
    }
    be->layer_norm(be, s->x, w->embedding_norm.norm, w->embedding_norm.bias);
}

/* The classifier reads only each pair's first token, so the other rows are dropped after the last attention. */
static void keep_first_rows(rf_encoder *e, int n_pairs)
{
    rf_encoder_scratch *s = &e->placed.scratch;
    size_t D = e->hidden_size;
    for (int i = 1; i < n_pairs; i++) {
        size_t first = e->spans[i].first_row;
        e->be->copy(e->be, s->x.data + i * D, s->x.data + first * D, D * sizeof(float));
        e->be->copy(e->be, s->attn_out.data + i * D, s->attn_out.data + first * D, D * sizeof(float));
    }
    set_rows(s, n_pairs);
}

/* x = norm(x + W_out attend(W_q x, W_k x, W_v x));  x = norm(x + W_down gelu(W_up x))
 * If `n_classified` is not 0, only the first row of each of that many pairs is finished. */
static void run_layer(rf_encoder *e, const rf_encoder_layer *w, int n_classified)
{
    rf_backend *be = e->be;
    const rf_encoder_scratch *s = &e->placed.scratch;
    rf_attention attention = {.n_heads = e->n_heads, .causal = false, .kv = e->placed.kv};

    be->linear(be, (rf_projection[]){{s->q, w->q}, {s->k, w->k}, {s->v, w->v}}, 3, s->x, (rf_norm){0});
    be->rope_and_store(be, s->q, s->k, s->v, &attention);
    be->attend(be, s->attn_out, s->q, &attention);
    if (n_classified)
        keep_first_rows(e, n_classified);
    be->linear_add(be, s->x, s->attn_out, w->out);
    be->layer_norm(be, s->x, w->attention_norm.norm, w->attention_norm.bias);

    be->linear(be, &(rf_projection){s->ffn_act, w->up}, 1, s->x, (rf_norm){0});
    be->activate(be, s->ffn_act, &(rf_elementwise){.function = RF_FN_GELU});
    be->linear_add(be, s->x, s->ffn_act, w->down);
    be->layer_norm(be, s->x, w->ffn_norm.norm, w->ffn_norm.bias);
}

/* Begins a step, and leaves the hidden states in the scratch's x. */
static void run_batch(rf_encoder *e, batch b)
{
    set_rows(&e->placed.scratch, b.n_rows);
    e->be->begin(e->be, e->spans, b.n_spans);
    embed(e);
    for (int i = 0; i < e->n_layers; i++) {
        bool feeds_classifier = !e->is_base && i + 1 == e->n_layers;
        run_layer(e, &e->placed.layers[i], feeds_classifier ? b.n_spans : 0);
    }
}

/* logit = classifier . tanh(pooled) + bias */
static float classify(const rf_encoder *e, const float *pooled)
{
    float logit = e->classifier[e->hidden_size];
    for (int i = 0; i < e->hidden_size; i++)
        logit += e->classifier[i] * tanhf(pooled[i]);
    return logit;
}

int rf_encoder_step(rf_encoder *e, rf_encoder_text question, const rf_encoder_text *passages, int n_passages,
                    float *logits, rf_error *err)
{
    rf_backend *be = e->be;
    rf_encoder_scratch *s = &e->placed.scratch;
    batch b = {0};
    for (int i = 0; i < n_passages; i++)
        if (!add_pair(e, &b, question, passages[i]))
            break;
    run_batch(e, b);
    be->linear(be, &(rf_projection){s->q, e->placed.pooler}, 1, s->x, (rf_norm){0});
    be->download(be, e->outputs, s->q.data, (size_t)b.n_spans * e->hidden_size * sizeof(float));
    if (!be->finish(be, err))
        return 0;

    for (int pair = 0; pair < b.n_spans; pair++)
        logits[pair] = classify(e, e->outputs + (size_t)pair * e->hidden_size);
    return b.n_spans;
}

int rf_encoder_read(rf_encoder *e, const rf_encoder_text *texts, int n_texts, int max_rows, const float **states,
                    rf_error *err)
{
    batch b = {0};
    for (int i = 0; i < n_texts; i++)
        if (!add_text(e, &b, texts[i], max_rows))
            break;
    run_batch(e, b);
    e->be->download(e->be, e->outputs, e->placed.scratch.x.data, (size_t)b.n_rows * e->hidden_size * sizeof(float));
    *states = e->outputs;
    return e->be->finish(e->be, err) ? b.n_spans : 0;
}
