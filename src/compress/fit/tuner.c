#include "compress/fit/tuner.h"

#include <assert.h>
#include <math.h>

#include "base/macros.h"
#include "compress/scorer_internal.h"
#include "compress/select.h"

enum { N_FOLDS = 4, NO_FOLD = -1, N_DESCENT_STEPS = 200, USUAL_UNIT_TOKENS = 30 };

const double RF_TUNING_KEEPS[RF_N_TUNING_KEEPS] = {0.25, 0.10, 0.05};

typedef struct {
    rf_signal_results results;
    float *evidence;       /* [units]: each one's share of the case's evidence */
    rf_features *features; /* [units], under the profile being fitted */
    rf_scores *scores;     /* likewise */
} tuning_case;

struct rf_tuner {
    rf_scorer *scorer;
    rf_head_search search; /* empty if there is no drafter */
    rf_arena arena;
    RF_ARRAY(tuning_case *) cases;
};

rf_tuner *rf_tuner_new(rf_scorer *scorer, rf_error *err)
{
    rf_tuner *tuner = rf_alloc(1, sizeof *tuner, err);
    if (!tuner)
        return NULL;
    tuner->scorer = scorer;
    const rf_model *drafter = rf_scorer_drafter(scorer);
    if (drafter && (!rf_head_search_begin(&tuner->search, &drafter->config, err) ||
                    !rf_scoring_model_place(scorer->drafter, rf_heads_depth(&drafter->config),
                                            scorer->memory.window_bytes, err))) {
        rf_tuner_free(tuner);
        return NULL;
    }
    return tuner;
}

void rf_tuner_free(rf_tuner *tuner)
{
    if (!tuner)
        return;
    for (size_t i = 0; i < tuner->cases.n; i++) {
        rf_signal_results_free(&tuner->cases.items[i]->results);
        rf_scores_free(tuner->cases.items[i]->scores);
    }
    free(tuner->cases.items);
    rf_head_search_free(&tuner->search);
    rf_arena_free(&tuner->arena);
    free(tuner);
}

/* Scores the case again under another profile. */
static bool rescore(const rf_tuner *tuner, tuning_case *c, const rf_profile *profile, rf_error *err)
{
    int rows[RF_MAX_HEADS], n_rows = 0;
    for (size_t row = 0; row < tuner->search.heads.n; row++)
        for (int i = 0; i < profile->heads.n_heads; i++)
            if (memcmp(&tuner->search.heads.items[row], &profile->heads.heads[i], sizeof(rf_head)) == 0)
                rows[n_rows++] = (int)row;
    rf_fusion fusion = {profile->weights, rows, n_rows, rf_heads_trust(&profile->heads)};
    rf_scores_free(c->scores);
    c->scores = rf_fuse(&c->results, &fusion, c->features, err);
    return c->scores != NULL;
}

static void distribute_evidence(tuning_case *c, const rf_spans *evidence)
{
    size_t n_bytes = 0;
    for (size_t i = 0; i < evidence->n; i++)
        n_bytes += evidence->items[i].end - evidence->items[i].start;
    for (int unit = 0; unit < c->scores->n_units; unit++)
        for (size_t i = 0; i < evidence->n; i++) {
            rf_span span = c->scores->units[unit].span;
            size_t start = RF_MAX(span.start, evidence->items[i].start), end = RF_MIN(span.end, evidence->items[i].end);
            c->evidence[unit] += start < end ? (float)(end - start) / (float)n_bytes : 0;
        }
}

bool rf_tuner_add(rf_tuner *tuner, rf_str document, rf_str question, const rf_spans *evidence, rf_error *err)
{
    rf_score_job job = {rf_arena_copy(&tuner->arena, document, err), question, .signals = RF_ALL_SIGNALS};
    tuning_case *c = job.text.p ? rf_arena_alloc(&tuner->arena, 1, sizeof *c, err) : NULL;
    if (!c || !rf_array_push(&tuner->cases, c, err) ||
        !rf_scorer_run_signals(tuner->scorer, &job, rf_head_search_probe(&tuner->search), &c->results, err))
        return false;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const rf_error *problem = &c->results.problems[signal];
        if (problem->code && problem->code != RF_ERR_UNSUPPORTED)
            return rf_fail(err, problem->code, "the %s failed: %s", rf_signal_name(signal), problem->message);
    }
    size_t n_units = c->results.segments->units.n;
    c->evidence = rf_arena_alloc(&tuner->arena, n_units, sizeof *c->evidence, err);
    c->features = rf_arena_alloc(&tuner->arena, n_units, sizeof *c->features, err);
    if (!c->evidence || !c->features || !rescore(tuner, c, &tuner->scorer->profile, err))
        return false;
    distribute_evidence(c, evidence);
    return true;
}

static double score_of(const rf_features *features, const rf_features *weights)
{
    double score = 0;
    for (int k = 0; k < RF_N_FEATURES; k++)
        score += features->of[k] * weights->of[k];
    return fmin(score, 500); /* for exp */
}

/* The loss is a softmax in which each unit of evidence competes with all that is not evidence, token for token. */
static void add_gradient(double *gradient, const tuning_case *c, const rf_features *weights)
{
    double negative_odds = 1e-30, negative_features[RF_N_FEATURES] = {0};
    for (int i = 0; i < c->scores->n_units; i++) {
        double odds = c->evidence[i] > 0 ? 0 : c->scores->units[i].n_tokens * exp(score_of(&c->features[i], weights));
        negative_odds += odds;
        for (int k = 0; k < RF_N_FEATURES; k++)
            negative_features[k] += odds * c->features[i].of[k];
    }
    for (int i = 0; i < c->scores->n_units; i++) {
        if (c->evidence[i] == 0)
            continue;
        double miss_probability =
            negative_odds / (negative_odds + USUAL_UNIT_TOKENS * exp(score_of(&c->features[i], weights)));
        for (int k = 0; k < RF_N_FEATURES; k++)
            gradient[k] +=
                c->evidence[i] * miss_probability * (negative_features[k] / negative_odds - c->features[i].of[k]);
    }
}

static bool in_fold(size_t index, int fold)
{
    return (int)(index % N_FOLDS) == fold;
}

/* Gradient descent with L2 regularisation toward the default weights. No weight falls to 0, because a signal that is
 * useless for these cases may be the only one that can read another text. */
static rf_features fit_weights(const rf_tuner *tuner, int held_out)
{
    static const double prior_cases = 6, step_size = 0.1;
    rf_features weights = RF_DEFAULT_WEIGHTS;
    for (int step = 0; step < N_DESCENT_STEPS; step++) {
        double gradient[RF_N_FEATURES] = {0};
        for (size_t i = 0; i < tuner->cases.n; i++)
            if (!in_fold(i, held_out))
                add_gradient(gradient, tuner->cases.items[i], &weights);
        for (int k = 0; k < RF_N_FEATURES; k++) {
            gradient[k] += prior_cases * (weights.of[k] - RF_DEFAULT_WEIGHTS.of[k]);
            double change = step_size * gradient[k] / ((double)tuner->cases.n + prior_cases);
            double least = RF_DEFAULT_WEIGHTS.of[k] / 10;
            weights.of[k] = (float)fmax(weights.of[k] - fmax(fmin(change, step_size), -step_size), least);
        }
    }
    return weights;
}

static bool fit(rf_tuner *tuner, int held_out, rf_profile *profile, rf_error *err)
{
    rf_head_search_clear(&tuner->search);
    for (size_t i = 0; i < tuner->cases.n; i++) {
        const tuning_case *c = tuner->cases.items[i];
        if (!in_fold(i, held_out) && (c->results.signals & RF_SIGNAL(RF_DRAFTER)))
            rf_head_search_add(&tuner->search, &c->results.tokenized, c->results.shares, c->evidence);
    }
    *profile = (rf_profile){rf_head_search_best(&tuner->search), RF_DEFAULT_WEIGHTS, .tuned = true};
    for (size_t i = 0; i < tuner->cases.n; i++)
        if (!rescore(tuner, tuner->cases.items[i], profile, err))
            return false;
    profile->weights = fit_weights(tuner, held_out);
    return true;
}

/* Adds 1 to hits[k] if the case keeps its evidence at RF_TUNING_KEEPS[k]. */
static bool test(const rf_tuner *tuner, tuning_case *c, const rf_profile *profile, double *hits, rf_error *err)
{
    rf_spans kept = {0};
    bool ok = rescore(tuner, c, profile, err);
    for (int k = 0; ok && k < RF_N_TUNING_KEEPS; k++) {
        ok = rf_select(c->scores, (int)(RF_TUNING_KEEPS[k] * c->scores->n_tokens), NULL, &kept, err);
        double share = 0;
        size_t span = 0;
        for (int i = 0; i < c->scores->n_units; i++)
            share += rf_unit_kept(&c->scores->units[i], &kept, &span) ? c->evidence[i] : 0;
        hits[k] += share >= 0.9;
    }
    free(kept.items);
    return ok;
}

bool rf_tuner_finish(rf_tuner *tuner, rf_fit_result *tuning, rf_error *err)
{
    const rf_scorer *scorer = tuner->scorer;
    *tuning = (rf_fit_result){0};
    assert(tuner->cases.n >= RF_MIN_TUNING_CASES);
    for (int fold = 0; fold < N_FOLDS; fold++) {
        if (!fit(tuner, fold, &tuning->profile, err))
            return false;
        for (size_t i = fold; i < tuner->cases.n; i += N_FOLDS)
            if (!test(tuner, tuner->cases.items[i], &scorer->profile, tuning->before, err) ||
                !test(tuner, tuner->cases.items[i], &tuning->profile, tuning->after, err))
                return false;
    }
    double improvement = 0;
    for (int k = 0; k < RF_N_TUNING_KEEPS; k++) {
        improvement += tuning->after[k] - tuning->before[k];
        tuning->before[k] /= (double)tuner->cases.n;
        tuning->after[k] /= (double)tuner->cases.n;
    }
    const rf_model *drafter = rf_scorer_drafter(scorer);
    if (!fit(tuner, NO_FOLD, &tuning->profile, err))
        return false;
    if (improvement < 0)
        return true;
    return rf_profile_save(&tuning->profile, scorer->cache_dir, drafter, err) &&
           rf_profile_path(&tuning->saved, scorer->cache_dir, drafter, err);
}
