#include "model/embedding/embedder.h"

#include <math.h>
#include <stdatomic.h>
#include <utf8proc.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "model/forward.h"
#include "os/clock.h"

enum {
    STEP_MS = 200, /* a step aims for this, since chats wait for it */
    MIN_STEP_ROWS = 64,
    MAX_SEQUENCES = 16, /* in a language model's step */
};

struct rf_embedder {
    rf_backend *be;
    rf_embedding_settings settings;
    rf_embedder_info info;
    rf_token first_token, end_token; /* or RF_NO_TOKEN */
    _Atomic double ms_per_token;

    rf_encoder *encoder; /* either this is set, or the fields below */

    rf_model *model;
    rf_kv_pool_layout layout;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    float *states;                       /* [the back end's prefill_rows, D] */
    rf_seq *partial;                     /* an input that is read in several steps, or NULL */
    const rf_embedding_pass *partial_of; /* its pass */
};

/* Opening */

static bool open_encoder(rf_embedder *e, const char *path, int max_tokens, rf_error *err)
{
    e->encoder = rf_encoder_open_base(path, max_tokens, e->be, err);
    if (!e->encoder)
        return false;
    rf_encoder_info info = rf_encoder_info_get(e->encoder);
    e->info = (rf_embedder_info){info.hidden_size, info.n_vocab, info.max_tokens, .pooling = RF_POOLING_MEAN};
    e->first_token = info.cls;
    e->end_token = info.sep;
    return true;
}

static bool open_language_model(rf_embedder *e, const char *path, int max_tokens, rf_error *err)
{
    e->model = rf_model_open_base(path, err);
    if (!e->model) {
        if (err->code == RF_ERR_UNSUPPORTED)
            rf_error_prepend(err, "an embedding model must be a BERT, an XLM-R or a language model that riffle runs: ");
        return false;
    }
    const rf_model_config *c = &e->model->config;
    e->info =
        (rf_embedder_info){c->hidden_size, c->n_vocab, RF_MIN(max_tokens, c->n_context), .pooling = RF_POOLING_LAST};
    e->first_token = rf_tokenizer_bos(e->model->tokenizer);
    e->end_token = e->settings.end_token;
    return rf_kv_pool_layout_get(&e->layout, e->be, e->model, 0, RF_KV_F16, RF_KV_F16, err);
}

static bool open_model(rf_embedder *e, const char *path, rf_embedder_config config, rf_error *err)
{
    const rf_embedding_settings *settings = &e->settings;
    if (!rf_embedding_settings_read(&e->settings, path, err))
        return rf_fail_in(err, "%s", path);
    int max_tokens = RF_DEFAULT_EMBEDDING_CONTEXT;
    if (config.n_context)
        max_tokens = config.n_context;
    else if (settings->max_tokens)
        max_tokens = RF_MIN(max_tokens, settings->max_tokens);
    if (!(settings->is_encoder ? open_encoder : open_language_model)(e, path, max_tokens, err))
        return false;

    if (config.pooling != RF_POOLING_AUTO)
        e->info.pooling = config.pooling;
    else if (settings->pooling != RF_POOLING_AUTO)
        e->info.pooling = settings->pooling;
    else
        e->info.guesses_pooling = true;
    e->info.normalises = settings->normalises;
    e->info.has_end_token = e->end_token != RF_NO_TOKEN;
    e->info.on_gpu = e->be->on_gpu;
    return true;
}

rf_embedder *rf_embedder_open(const char *path, rf_embedder_config config, rf_backend *be, rf_error *err)
{
    rf_embedder *embedder = rf_alloc(1, sizeof *embedder, err);
    if (!embedder)
        return NULL;
    embedder->be = be;
    if (open_model(embedder, path, config, err))
        return embedder;
    rf_embedder_close(embedder);
    return NULL;
}

void rf_embedder_close(rf_embedder *embedder)
{
    if (!embedder)
        return;
    rf_encoder_close(embedder->encoder);
    rf_runner_free(embedder->runner);
    rf_kv_pool_free(embedder->kv_pool);
    rf_model_close(embedder->model);
    rf_buf_free(&embedder->settings.prompt);
    free(embedder->states);
    free(embedder);
}

const rf_embedder_info *rf_embedder_info_get(const rf_embedder *embedder)
{
    return &embedder->info;
}

/* Enough for the longest input, and a step's worth of short ones after it. */
static int count_pages(const rf_embedder *e)
{
    return RF_CEIL_DIV(e->info.max_tokens + e->be->prefill_rows, RF_PAGE_TOKENS) + MAX_SEQUENCES;
}

size_t rf_embedder_bytes(const rf_embedder *e)
{
    if (e->encoder)
        return rf_encoder_bytes(e->encoder, false);
    return rf_model_bytes(e->model, e->be, (rf_placement){0}) +
           rf_runner_bytes(e->model, e->be, e->be->prefill_rows, e->info.max_tokens) +
           count_pages(e) * e->layout.page_bytes + MAX_SEQUENCES * e->layout.state_bytes;
}

bool rf_embedder_place(rf_embedder *e, rf_error *err)
{
    if (e->encoder)
        return rf_encoder_place(e->encoder, false, err);
    if (!rf_model_place(e->model, e->be, (rf_placement){0}, err))
        return false;
    e->kv_pool = rf_kv_pool_new(e->be, &e->layout, count_pages(e), MAX_SEQUENCES, err);
    e->runner = rf_runner_new(e->model, err);
    e->states = rf_alloc((size_t)e->be->prefill_rows * e->info.n_dims, sizeof(float), err);
    if (!e->kv_pool || !e->runner || !e->states)
        return false;
    /* The activations are allocated now, so that other models plan with what is left. */
    size_t n_bytes = rf_runner_bytes(e->model, e->be, e->be->prefill_rows, e->info.max_tokens);
    return rf_runner_scratch(e->runner, n_bytes / sizeof(float), err) != NULL;
}

/* Tokenising */

static void put_text(const rf_embedder *e, rf_buf *out, rf_str text)
{
    if (!e->settings.lowercases) {
        rf_buf_put(out, text);
        return;
    }
    for (size_t at = 0; at < text.n;)
        rf_utf8_put(out, utf8proc_tolower(rf_utf8_next(text, &at)));
}

static bool tokenize(const rf_embedder *e, rf_str prompt, rf_str text, rf_tokens *out, rf_error *err)
{
    rf_buf joined = {0};
    put_text(e, &joined, prompt);
    put_text(e, &joined, text);
    bool ok = rf_buf_check(&joined, err);
    if (ok && e->encoder)
        ok = rf_encoder_tokenize_markup(e->encoder, rf_buf_str(&joined), out, err);
    else if (ok)
        ok = rf_tokenize(e->model->tokenizer, rf_buf_str(&joined), RF_MARKUP, out, err);
    rf_buf_free(&joined);
    return ok;
}

bool rf_embedder_tokenize_part(const rf_embedder *embedder, rf_str text, rf_tokens *out, rf_error *err)
{
    return tokenize(embedder, RF_STR(""), text, out, err);
}

bool rf_embedder_tokenize(const rf_embedder *e, rf_str text, rf_tokens *out, rf_error *err)
{
    if (e->first_token != RF_NO_TOKEN && !rf_array_push(out, e->first_token, err))
        return false;
    if (!tokenize(e, rf_buf_str(&e->settings.prompt), text, out, err))
        return false;
    return e->end_token == RF_NO_TOKEN || rf_array_push(out, e->end_token, err);
}

/* Pooling */

/* Folds the state of an input's token at `position` into the input's vector. */
static void pool_row(rf_pooling pooling, float *restrict vector, const float *restrict row, int position, int D)
{
    if (position == 0 || pooling == RF_POOLING_LAST)
        memcpy(vector, row, D * sizeof *row);
    else if (pooling == RF_POOLING_MEAN)
        for (int i = 0; i < D; i++)
            vector[i] += row[i];
    else if (pooling == RF_POOLING_MAX)
        for (int i = 0; i < D; i++)
            vector[i] = RF_MAX(vector[i], row[i]);
}

/* Takes `n_rows` states of the pass's next input, from `position` on. With its last, the input is done. */
static void pool(const rf_embedder *e, rf_embedding_pass *pass, const float *states, int position, int n_rows)
{
    rf_pooling pooling = e->info.pooling;
    int D = e->info.n_dims, n_tokens = pass->inputs[pass->n_done].n_tokens;
    float *vector = pass->vectors + (size_t)pass->n_done * D;
    if (pooling == RF_POOLING_NONE)
        memcpy(pass->vectors + (pass->n_tokens_done + position) * D, states, (size_t)n_rows * D * sizeof *states);
    else
        for (int t = 0; t < n_rows; t++)
            pool_row(pooling, vector, states + (size_t)t * D, position + t, D);
    if (position + n_rows < n_tokens)
        return;
    if (pooling == RF_POOLING_MEAN)
        for (int i = 0; i < D; i++)
            vector[i] /= (float)n_tokens;
    pass->n_done++;
    pass->n_tokens_done += n_tokens;
}

/* Steps. Both return the number of tokens that they have read, or 0 on failure. */

static int step_encoder(rf_embedder *e, rf_embedding_pass *pass, int max_rows, rf_error *err)
{
    const float *states;
    const rf_encoder_text *texts = pass->inputs + pass->n_done;
    int n_texts = rf_encoder_read(e->encoder, texts, pass->n_inputs - pass->n_done, max_rows, &states, err);
    int n_rows = 0;
    for (int i = 0; i < n_texts; i++) {
        pool(e, pass, states + (size_t)n_rows * e->info.n_dims, 0, texts[i].n_tokens);
        n_rows += texts[i].n_tokens;
    }
    return n_rows;
}

static int step_language_model(rf_embedder *e, rf_embedding_pass *pass, int max_rows, rf_error *err)
{
    if (e->partial_of != pass)
        rf_embedding_pass_stop(e, e->partial_of);
    rf_batch_item items[MAX_SEQUENCES];
    int n_items = 0, n_rows = 0;
    bool ok = true;
    for (int i = pass->n_done; i < pass->n_inputs && n_items < MAX_SEQUENCES && n_rows < max_rows; i++) {
        rf_seq *seq = e->partial ? e->partial : rf_seq_new(e->kv_pool, err);
        e->partial = NULL;
        ok = seq != NULL;
        if (!ok)
            break;
        rf_encoder_text input = pass->inputs[i];
        int n_tokens = RF_MIN(input.n_tokens - seq->n_tokens, max_rows - n_rows);
        float *hidden = e->states + (size_t)n_rows * e->info.n_dims;
        items[n_items++] = (rf_batch_item){seq, input.tokens + seq->n_tokens, n_tokens, .hidden = hidden};
        n_rows += n_tokens;
    }
    ok = ok && rf_forward(e->runner, items, n_items, NULL, err);

    for (const rf_batch_item *item = items; item < items + n_items; item++) {
        int input = pass->n_done;
        if (ok)
            pool(e, pass, item->hidden, item->seq->n_tokens - item->n_tokens, item->n_tokens);
        if (ok && pass->n_done == input)
            e->partial = item->seq;
        else
            rf_seq_free(item->seq);
    }
    e->partial_of = e->partial ? pass : NULL;
    return ok ? n_rows : 0;
}

double rf_embedder_cost_ms(const rf_embedder *embedder, size_t n_tokens)
{
    return embedder->ms_per_token * (double)n_tokens;
}

bool rf_embedding_pass_step(rf_embedder *e, rf_embedding_pass *pass, rf_error *err)
{
    double start_ms = rf_now_ms();
    double n_affordable = e->ms_per_token > 0 ? STEP_MS / e->ms_per_token : 0;
    int max_rows = (int)fmin(fmax(n_affordable, MIN_STEP_ROWS), e->be->prefill_rows);
    int n_rows = e->encoder ? step_encoder(e, pass, max_rows, err) : step_language_model(e, pass, max_rows, err);
    if (n_rows)
        e->ms_per_token = (rf_now_ms() - start_ms) / n_rows;
    return n_rows > 0;
}

bool rf_embedding_pass_is_mid_input(const rf_embedder *embedder, const rf_embedding_pass *pass)
{
    return embedder->partial_of == pass;
}

void rf_embedding_pass_stop(rf_embedder *embedder, const rf_embedding_pass *pass)
{
    if (embedder->partial_of != pass)
        return;
    rf_seq_free(embedder->partial);
    embedder->partial = NULL;
    embedder->partial_of = NULL;
}
