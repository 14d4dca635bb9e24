#include "compress/signals/reranker.h"

#include <math.h>
#include <stdatomic.h>

#include "base/log.h"
#include "base/macros.h"
#include "compress/signals/language.h"
#include "model/encoder/encoder.h"

/* The models */

struct rf_reranker {
    rf_encoder *main;
    rf_encoder *multilingual; /* or NULL */
    bool quantise;            /* the CPU is faster with 8-bit weights */
    atomic_bool has_warned;   /* that the multilingual model is unusable */
};

static void warn_of_multilingual(rf_reranker *reranker, const rf_error *problem)
{
    if (!atomic_exchange(&reranker->has_warned, true))
        rf_warn("going on without the multilingual reranker: %s", problem->message);
}

bool rf_reranker_wants_multilingual(const char *folder)
{
    return rf_encoder_folder_is_bert(folder);
}

rf_reranker *rf_reranker_open(const char *folder, const char *multilingual_folder, rf_backend *be, rf_error *err)
{
    rf_reranker *reranker = rf_alloc(1, sizeof *reranker, err);
    if (!reranker)
        return NULL;
    reranker->quantise = !be->on_gpu;
    reranker->main = rf_encoder_open(folder, be, err);
    bool has_tokenizer = reranker->main && rf_encoder_tokenize(reranker->main, RF_STR(""), &(rf_tokens){0}, err);
    if (!has_tokenizer) {
        rf_reranker_close(reranker);
        return NULL;
    }
    if (multilingual_folder) {
        rf_error problem;
        reranker->multilingual = rf_encoder_open(multilingual_folder, be, &problem);
        if (!reranker->multilingual)
            warn_of_multilingual(reranker, &problem);
    }
    return reranker;
}

void rf_reranker_close(rf_reranker *reranker)
{
    if (!reranker)
        return;
    rf_encoder_close(reranker->main);
    rf_encoder_close(reranker->multilingual);
    free(reranker);
}

size_t rf_reranker_bytes(const rf_reranker *reranker, size_t shared_bytes)
{
    size_t n_bytes = rf_encoder_bytes(reranker->main, reranker->quantise) - shared_bytes;
    if (reranker->multilingual)
        n_bytes += rf_encoder_bytes(reranker->multilingual, reranker->quantise) - shared_bytes;
    return n_bytes;
}

uint64_t rf_reranker_signature(const rf_reranker *reranker)
{
    return rf_encoder_bytes(reranker->main, reranker->quantise);
}

bool rf_reranker_place(rf_reranker *reranker, rf_error *err)
{
    return rf_encoder_place(reranker->main, reranker->quantise, err);
}

void rf_reranker_park(rf_reranker *reranker)
{
    rf_encoder_park(reranker->main);
    if (reranker->multilingual)
        rf_encoder_park(reranker->multilingual);
}

static rf_encoder *choose_encoder(rf_reranker *reranker, rf_str text, rf_str question)
{
    if (!reranker->multilingual)
        return reranker->main;
    const rf_str inputs[] = {question, text};
    for (size_t i = 0; i < RF_COUNT(inputs); i++) {
        bool is_foreign;
        rf_error problem;
        if (!rf_language_is_foreign(reranker->main, reranker->multilingual, inputs[i], &is_foreign, &problem)) {
            warn_of_multilingual(reranker, &problem);
            break;
        }
        if (is_foreign)
            return reranker->multilingual;
    }
    return reranker->main;
}

/* Calibration */

/* Equal quantiles of the two default models' logits, on the same questions and paragraphs from XQuAD: in eleven
 * languages for the multilingual model, and in English for the other. The second point is the 99th percentile of
 * unrelated paragraphs, so that both models mistake one for evidence equally seldom. */
static const struct {
    float multilingual, english;
} QUANTILES[] = {{-10.5f, -11.4f}, {-3.6f, -10}, {0, 0.5f}, {2, 4.4f}, {10.6f, 9.3f}};

/* Interpolates between the quantiles, and extends the first and last segments. */
static float calibrate(float logit)
{
    size_t i = 1;
    while (i + 1 < RF_COUNT(QUANTILES) && logit > QUANTILES[i].multilingual)
        i++;
    float share = (logit - QUANTILES[i - 1].multilingual) / (QUANTILES[i].multilingual - QUANTILES[i - 1].multilingual);
    return QUANTILES[i - 1].english + share * (QUANTILES[i].english - QUANTILES[i - 1].english);
}

/* The default multilingual model is known by its family and size, so that a copy of it anywhere is calibrated too. */
static bool needs_calibration(const rf_encoder *encoder)
{
    enum { MINILM_HIDDEN_SIZE = 384 };
    return !rf_encoder_wordpiece(encoder) && rf_encoder_info_get(encoder).hidden_size == MINILM_HIDDEN_SIZE;
}

/* A pass */

struct rf_rerank_pass {
    rf_reranker *reranker;
    rf_encoder *encoder;
    float *logits;
    rf_tokens question, tokens;
    rf_encoder_text *passages;
    int n_passages, n_done;
    bool calibrates;
};

static bool check_readable(const rf_encoder *encoder, const rf_tokens *tokens, const char *what, rf_error *err)
{
    const rf_wordpiece *vocab = rf_encoder_wordpiece(encoder);
    if (!tokens->n || (vocab && rf_language_is_unreadable(vocab, tokens)))
        return rf_fail(err, RF_ERR_UNSUPPORTED, "its vocabulary does not know the words of the %s", what);
    return true;
}

static bool tokenize_units(rf_rerank_pass *pass, const rf_segments *segments, int first, int end, rf_error *err)
{
    return rf_encoder_tokenize(pass->encoder, rf_segments_text(segments, first, end), &pass->tokens, err);
}

/* Call this once the array of tokens has stopped moving. */
static void point_at_tokens(rf_rerank_pass *pass)
{
    const rf_token *next = pass->tokens.items;
    for (int p = 0; next && p < pass->n_passages; p++) {
        pass->passages[p].tokens = next;
        next += pass->passages[p].n_tokens;
    }
}

static bool tokenize_passages(rf_rerank_pass *pass, const rf_segments *segments, rf_error *err)
{
    for (int p = 0; p < pass->n_passages; p++) {
        rf_unit_range passage = segments->passages.items[p];
        int heading = rf_segments_heading(segments, passage);
        size_t start = pass->tokens.n;
        if (heading != RF_NO_UNIT && !tokenize_units(pass, segments, heading, heading + 1, err))
            return false;
        if (!tokenize_units(pass, segments, passage.first, passage.end, err))
            return false;
        pass->passages[p].n_tokens = (int)(pass->tokens.n - start);
    }
    point_at_tokens(pass);
    return check_readable(pass->encoder, &pass->tokens, "text", err);
}

rf_rerank_pass *rf_rerank_pass_new(rf_reranker *reranker, const rf_segments *segments, rf_str question, float *logits,
                                   rf_error *err)
{
    rf_rerank_pass *pass = rf_alloc(1, sizeof *pass, err);
    if (!pass)
        return NULL;
    rf_encoder *encoder = choose_encoder(reranker, rf_segments_text(segments, 0, (int)segments->units.n), question);
    *pass = (rf_rerank_pass){reranker, encoder, logits, .n_passages = (int)segments->passages.n,
                             .calibrates = needs_calibration(encoder)};
    pass->passages = rf_alloc(pass->n_passages, sizeof *pass->passages, err);
    if (!pass->passages || !rf_encoder_tokenize(encoder, question, &pass->question, err) ||
        !check_readable(encoder, &pass->question, "question", err) || !tokenize_passages(pass, segments, err)) {
        rf_rerank_pass_free(pass);
        return NULL;
    }
    return pass;
}

static bool tokenize_documents(rf_rerank_pass *pass, const rf_str *documents, rf_str query, rf_error *err)
{
    rf_buf all = {0};
    for (int p = 0; pass->reranker->multilingual && p < pass->n_passages; p++) {
        rf_buf_put(&all, documents[p]);
        rf_buf_putc(&all, '\n');
    }
    pass->encoder = choose_encoder(pass->reranker, rf_buf_str(&all), query);
    bool ok = rf_buf_check(&all, err) && rf_encoder_tokenize_markup(pass->encoder, query, &pass->question, err);
    rf_buf_free(&all);
    for (int p = 0; ok && p < pass->n_passages; p++) {
        size_t start = pass->tokens.n;
        ok = rf_encoder_tokenize_markup(pass->encoder, documents[p], &pass->tokens, err);
        pass->passages[p].n_tokens = (int)(pass->tokens.n - start);
    }
    point_at_tokens(pass);
    return ok;
}

rf_rerank_pass *rf_rerank_pass_of_documents(rf_reranker *reranker, const rf_str *documents, int n_documents,
                                            rf_str query, float *logits, rf_error *err)
{
    rf_rerank_pass *pass = rf_alloc(1, sizeof *pass, err);
    if (!pass)
        return NULL;
    *pass = (rf_rerank_pass){reranker, .logits = logits, .n_passages = n_documents};
    pass->passages = rf_alloc(n_documents, sizeof *pass->passages, err);
    if (pass->passages && tokenize_documents(pass, documents, query, err))
        return pass;
    rf_rerank_pass_free(pass);
    return NULL;
}

size_t rf_rerank_pass_pair_tokens(const rf_rerank_pass *pass, int passage)
{
    rf_encoder_text question = {pass->question.items, (int)pass->question.n};
    return rf_encoder_pair_tokens(pass->encoder, question, pass->passages[passage]);
}

int rf_rerank_pass_max_tokens(const rf_rerank_pass *pass)
{
    return rf_encoder_info_get(pass->encoder).max_tokens;
}

void rf_rerank_pass_free(rf_rerank_pass *pass)
{
    if (!pass)
        return;
    free(pass->passages);
    free(pass->question.items);
    free(pass->tokens.items);
    free(pass);
}

bool rf_rerank_pass_is_main(const rf_rerank_pass *pass)
{
    return pass->encoder == pass->reranker->main;
}

bool rf_rerank_pass_step(rf_rerank_pass *pass, double *share_done, rf_error *err)
{
    if (!rf_encoder_is_placed(pass->encoder) && !rf_encoder_place(pass->encoder, pass->reranker->quantise, err))
        return false;
    rf_encoder_text question = {pass->question.items, (int)pass->question.n};
    int n_read = rf_encoder_step(pass->encoder, question, pass->passages + pass->n_done,
                                 pass->n_passages - pass->n_done, pass->logits + pass->n_done, err);
    pass->n_done += n_read;
    *share_done = (double)pass->n_done / pass->n_passages;
    return n_read > 0;
}

bool rf_rerank_pass_finish(rf_rerank_pass *pass, rf_error *err)
{
    for (int i = 0; i < pass->n_passages; i++) {
        if (!isfinite(pass->logits[i]))
            return rf_fail(err, RF_ERR_DEVICE, "its scores are not finite; name another %s",
                           rf_rerank_pass_is_main(pass) ? "--reranker" : "--multilingual-reranker");
        if (pass->calibrates)
            pass->logits[i] = calibrate(pass->logits[i]);
    }
    return true;
}
