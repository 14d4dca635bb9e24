#include "compress/signals/heads.h"

#include <math.h>

#include "base/macros.h"
#include "compress/signals/calibration_text.h"

enum {
    N_SAMPLE_ORDERS = 2,
    MIN_SLIDING_WINDOW =
        1024, /* in a shorter one, a question may not see the start of the text that it is asked about */
};

int rf_heads_in_layer(const rf_model_config *config, int layer)
{
    rf_layer_spec spec = rf_layer_spec_of(config, layer);
    bool sees_all = !spec.window || spec.window >= MIN_SLIDING_WINDOW;
    return spec.mixer == RF_MIXER_ATTENTION && sees_all ? spec.n_heads : 0;
}

int rf_heads_depth(const rf_model_config *config)
{
    int n_usual = RF_CEIL_DIV(2 * config->n_layers, 3), depth = 0;
    for (int layer = 0; layer < config->n_layers && (layer < n_usual || !depth); layer++)
        if (rf_heads_in_layer(config, layer))
            depth = layer + 1;
    return depth;
}

float rf_heads_trust(const rf_heads *heads)
{
    static const float by_chance = 0.2f, convincing = 0.6f;
    return fminf(fmaxf((heads->lift - by_chance) / (convincing - by_chance), 0), 1);
}

bool rf_head_search_begin(rf_head_search *search, const rf_model_config *config, rf_error *err)
{
    for (int layer = 0; layer < rf_heads_depth(config); layer++)
        for (int head = 0; head < rf_heads_in_layer(config, layer); head++)
            if (!rf_array_push(&search->heads, ((rf_head){layer, head}), err))
                return false;
    search->lifts = rf_alloc(search->heads.n, sizeof *search->lifts, err);
    return search->lifts != NULL;
}

void rf_head_search_clear(rf_head_search *search)
{
    for (size_t head = 0; head < search->heads.n; head++)
        search->lifts[head] = 0;
    search->n_cases = 0;
}

void rf_head_search_free(rf_head_search *search)
{
    free(search->heads.items);
    free(search->lifts);
    *search = (rf_head_search){0};
}

void rf_head_search_add(rf_head_search *search, const rf_tokenized_text *tokenized, const float *shares,
                        const float *evidence)
{
    int n_units = (int)tokenized->segments->units.n;
    for (size_t head = 0; head < search->heads.n; head++) {
        double share = 1e-9, n_tokens = 1e-9;
        for (int unit = 0; unit < n_units; unit++)
            if (evidence[unit] > 0) {
                share += shares[head * n_units + unit];
                n_tokens += tokenized->unit_ends[unit] - rf_tokenized_text_unit_start(tokenized, unit);
            }
        search->lifts[head] += log(share * (double)tokenized->tokens.n / n_tokens);
    }
    search->n_cases++;
}

rf_heads rf_head_search_best(const rf_head_search *search)
{
    rf_heads best = {0};
    double sum = 0;
    for (size_t i = 0; i < search->heads.n; i++) {
        int rank = 0;
        for (size_t j = 0; j < search->heads.n; j++)
            rank += search->lifts[j] > search->lifts[i] || (search->lifts[j] == search->lifts[i] && j < i);
        if (rank < RF_MAX_HEADS && best.n_heads < RF_MAX_HEADS) {
            best.heads[best.n_heads++] = search->heads.items[i];
            sum += search->lifts[i];
        }
    }
    best.lift = (float)(sum / RF_MAX(best.n_heads * search->n_cases, 1));
    return best;
}

/* Adds some of the questions, for one order of the notes. Thanks to the window cache, the notes are prefilled once. */
static bool add_sample_cases(rf_head_search *search, rf_scoring_model *drafter, int order, rf_error *err)
{
    rf_buf text = {0};
    rf_segments segments = {0};
    rf_tokenized_text tokenized = {0};
    rf_probe_job job = {&tokenized, .probe = rf_head_search_probe(search)};
    float *evidence = NULL;
    rf_calibration_text(&text, order, RF_CALIBRATION_NOTES);
    bool ok = rf_buf_check(&text, err) && rf_segments_make(&segments, rf_buf_str(&text), err) &&
              rf_tokenized_text_make(&tokenized, &segments, drafter->model->tokenizer, err);
    if (ok) {
        evidence = rf_alloc(segments.units.n, sizeof *evidence, err);
        job.shares = rf_alloc(search->heads.n * segments.units.n, sizeof(float), err);
        ok = evidence && job.shares;
    }
    for (int note = order; ok && note < RF_CALIBRATION_NOTES; note += N_SAMPLE_ORDERS) {
        for (int unit = 0; unit < (int)segments.units.n; unit++)
            evidence[unit] = rf_str_find(rf_segments_text(&segments, unit, unit + 1), rf_calibration_evidence(note),
                                         0) != RF_NOT_FOUND;
        job.question = rf_calibration_question(note);
        ok = rf_scoring_model_probe(drafter, &job, err);
        if (ok)
            rf_head_search_add(search, &tokenized, job.shares, evidence);
    }
    free(evidence);
    free(job.shares);
    rf_tokenized_text_free(&tokenized);
    rf_segments_free(&segments);
    rf_buf_free(&text);
    return ok;
}

bool rf_heads_find(rf_heads *heads, rf_scoring_model *drafter, rf_error *err)
{
    const rf_model_config *config = &drafter->model->config;
    rf_head_search search = {0};
    bool ok = rf_head_search_begin(&search, config, err) &&
              rf_scoring_model_place(drafter, rf_heads_depth(config), 128 * RF_MIB, err);
    for (int order = 0; ok && order < N_SAMPLE_ORDERS; order++)
        ok = add_sample_cases(&search, drafter, order, err);
    if (ok)
        *heads = rf_head_search_best(&search);
    rf_scoring_model_park(drafter);
    rf_head_search_free(&search);
    return ok;
}
