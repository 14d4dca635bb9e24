#include "compress/fuse.h"

#include <math.h>

#include "base/macros.h"

enum { N_SIGNAL_FEATURES = RF_RERANKER_PASSAGE + 1, BRIEF_BYTES = 170, USUAL_BYTES = 500 };

/* Fitted as `riffle tune` fits them, and then drawn toward round, cautious values. */
const rf_features RF_DEFAULT_WEIGHTS = {{
    [RF_WORDS_UNIT] = 0.1f,
    [RF_WORDS_PASSAGE] = 0.15f,
    [RF_DRAFTER_UNIT] = 0.2f,
    [RF_DRAFTER_PASSAGE] = 0.65f,
    [RF_RERANKER_PASSAGE] = 0.6f,
    [RF_BREVITY] = 0.8f,
    [RF_LEAD] = 0.25f,
    [RF_NEIGHBOUR] = 0.25f,
    [RF_LINK] = 0.25f,
}};

static const rf_signal SIGNAL_OF[N_SIGNAL_FEATURES] = {RF_WORDS, RF_WORDS, RF_DRAFTER, RF_DRAFTER, RF_RERANKER};

/* A signal's peak is what its best passage reaches: for words the share of the question's terms, for the scoring model
 * the log of its attention per token over the median passage's, and for the reranker the logit.
 *
 * The reranker is the best judge of whether anything answers the question, so beside it the others need higher peaks.
 * The drafter attends to some passage for any question, so its peak must also be the reranker's. */
static const struct {
    float stands_out, stands_out_beside_reranker;
    float doubtful, sure; /* confidence goes from 0 to 1 between these */
} PEAKS[RF_N_SIGNALS] = {
    [RF_WORDS] = {0.3f, 1.0f, 0.2f, 1.1f},
    [RF_DRAFTER] = {2.2f, 4.0f, 2.0f, 4.0f},
    [RF_RERANKER] = {-3.0f, -3.0f, -8.0f, 2.0f},
};

/* A vague question's chance matches have low logits, but so has an answer that shares no word with its question. Such
 * an answer is far ahead of the second passage, or somewhat ahead and high in the drafter's standard scores too. */
static const float FAR_AHEAD_LOGITS = 4, AHEAD_LOGITS = 1.5f, HIGH_DRAFTER_SCORE = 1.5f, UNRELATED_LOGIT = -11;

const char *rf_feature_name(rf_feature feature)
{
    static const char *const names[RF_N_FEATURES] = {
        "words_unit", "words_passage", "drafter_unit", "drafter_passage", "reranker_passage", "brevity",
        "lead",       "neighbour",     "link"};
    return names[feature];
}

void rf_signal_results_free(rf_signal_results *results)
{
    rf_bm25_free(&results->words);
    rf_tokenized_text_free(&results->tokenized);
    rf_segments_free(&results->own_segments);
    free(results->shares);
    free(results->n_read);
    free(results->logits);
    *results = (rf_signal_results){0};
}

/* One call of rf_fuse. */
typedef struct {
    const rf_signal_results *results;
    const rf_fusion *fusion;
    const rf_segment *segments;
    const rf_unit_range *passages;
    int n_units, n_passages;
    rf_features *features;
    float *unit_values;           /* scratch, [units] */
    float *passage_values, *best; /* scratch, [passages] */
    float peaks[RF_N_SIGNALS];    /* see PEAKS */
    int most_attended;            /* the passage of the drafter's peak */
    double n_read_tokens;         /* by the drafter */
} fuser;

/* NaN stands for text that a signal did not read. It counts as a little below the mean of the rest. */
static void standardise(float *values, int n)
{
    static const float unread_score = -0.5f;
    double mean = 0, variance = 0, n_known = 0;
    for (int i = 0; i < n; i++)
        n_known += !isnan(values[i]);
    for (int i = 0; i < n; i++)
        mean += isnan(values[i]) ? 0 : values[i] / n_known;
    for (int i = 0; i < n; i++)
        variance += isnan(values[i]) ? 0 : (values[i] - mean) * (values[i] - mean) / n_known;
    for (int i = 0; i < n; i++)
        if (isnan(values[i]))
            values[i] = unread_score;
        else
            values[i] = variance > 1e-10 ? (float)((values[i] - mean) / sqrt(variance)) : 0;
}

/* `values` may be the scratch. */
static void set_by_unit(fuser *f, rf_feature feature, const float *values)
{
    memmove(f->unit_values, values, f->n_units * sizeof *values);
    standardise(f->unit_values, f->n_units);
    for (int i = 0; i < f->n_units; i++)
        f->features[i].of[feature] = f->unit_values[i];
}

static void set_by_passage(fuser *f, rf_feature feature, const float *values)
{
    for (int i = 0; i < f->n_units; i++)
        f->unit_values[i] = values[f->segments[i].passage];
    set_by_unit(f, feature, f->unit_values);
}

static int index_of_largest(const float *values, int n)
{
    int best = 0;
    for (int i = 1; i < n; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

static int compare_floats(const void *a, const void *b)
{
    float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

/* The log of the attention per token that the units [first, end) get, or NaN if they were not read. The token count is
 * padded, so that one stray symbol cannot score high. */
static float attention_density(const fuser *f, int first, int end)
{
    const rf_tokenized_text *tokenized = &f->results->tokenized;
    double share = 0, n_padding = 2;
    int n_read = 0;
    for (int unit = first; unit < end; unit++)
        n_read += f->results->n_read[unit];
    if (!n_read && tokenized->unit_ends[end - 1] > rf_tokenized_text_unit_start(tokenized, first))
        return NAN;
    for (int i = 0; i < f->fusion->n_rows; i++)
        for (int unit = first; unit < end; unit++)
            share += f->results->shares[(size_t)f->fusion->rows[i] * f->n_units + unit];
    return (float)log(share / f->fusion->n_rows * f->n_read_tokens / (n_read + n_padding) + 0.01);
}

/* The largest of the values that are not NaN, less their median. Reorders them. */
static float peak_over_median(float *values, int n)
{
    int n_known = 0;
    for (int i = 0; i < n; i++)
        if (!isnan(values[i]))
            values[n_known++] = values[i];
    qsort(values, n_known, sizeof *values, compare_floats);
    return values[n_known - 1] - values[n_known / 2];
}

static void set_drafter_features(fuser *f)
{
    for (int i = 0; i < f->n_units; i++)
        f->n_read_tokens += f->results->n_read[i];
    for (int i = 0; i < f->n_units; i++)
        f->unit_values[i] = attention_density(f, i, i + 1);
    set_by_unit(f, RF_DRAFTER_UNIT, f->unit_values);
    for (int p = 0; p < f->n_passages; p++)
        f->passage_values[p] = attention_density(f, f->passages[p].first, f->passages[p].end);
    set_by_passage(f, RF_DRAFTER_PASSAGE, f->passage_values);
    for (int p = 0; p < f->n_passages; p++)
        if (f->passage_values[p] > f->passage_values[f->most_attended] || isnan(f->passage_values[f->most_attended]))
            f->most_attended = p;
    f->peaks[RF_DRAFTER] = peak_over_median(f->passage_values, f->n_passages);
}

static void set_signal_features(fuser *f)
{
    const rf_signal_results *results = f->results;
    if (results->signals & RF_SIGNAL(RF_WORDS)) {
        set_by_unit(f, RF_WORDS_UNIT, results->words.units);
        set_by_passage(f, RF_WORDS_PASSAGE, results->words.passages);
        f->peaks[RF_WORDS] = results->words.coverage;
    }
    if (results->signals & RF_SIGNAL(RF_DRAFTER))
        set_drafter_features(f);
    if (results->signals & RF_SIGNAL(RF_RERANKER)) {
        set_by_passage(f, RF_RERANKER_PASSAGE, results->logits);
        f->peaks[RF_RERANKER] = results->logits[index_of_largest(results->logits, f->n_passages)];
    }
}

static float weighted_sum(const rf_features *features, const rf_features *weights, int n_features)
{
    float sum = 0;
    for (int k = 0; k < n_features; k++)
        sum += weights->of[k] * features->of[k];
    return sum;
}

static void score_by_signal(fuser *f, rf_unit *units)
{
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        for (int i = 0; i < f->n_units; i++) {
            f->unit_values[i] = 0;
            for (int k = 0; k < N_SIGNAL_FEATURES; k++)
                f->unit_values[i] += SIGNAL_OF[k] == signal ? RF_DEFAULT_WEIGHTS.of[k] * f->features[i].of[k] : 0;
        }
        standardise(f->unit_values, f->n_units);
        for (int i = 0; i < f->n_units; i++)
            units[i].by_signal[signal] = f->unit_values[i];
    }
}

/* The signals that are present take over the weight of those that are missing or not trusted. */
static void redistribute_weight(fuser *f)
{
    float scales[N_SIGNAL_FEATURES], whole = 0, present = 0;
    for (int k = 0; k < N_SIGNAL_FEATURES; k++) {
        bool found = f->results->signals & RF_SIGNAL(SIGNAL_OF[k]);
        float trust = SIGNAL_OF[k] == RF_DRAFTER ? f->fusion->trust : 1;
        scales[k] = found ? trust : 0;
        whole += RF_DEFAULT_WEIGHTS.of[k];
        present += RF_DEFAULT_WEIGHTS.of[k] * scales[k];
    }
    for (int i = 0; present > 0 && i < f->n_units; i++)
        for (int k = 0; k < N_SIGNAL_FEATURES; k++)
            f->features[i].of[k] *= scales[k] * whole / present;
}

static void set_position_features(fuser *f)
{
    for (int p = 0; p < f->n_passages; p++) {
        rf_unit_range passage = f->passages[p];
        size_t n_bytes = rf_segments_text(f->results->segments, passage.first, passage.end).n;
        f->best[p] = -INFINITY;
        for (int i = passage.first; i < passage.end; i++) {
            f->features[i].of[RF_BREVITY] = logf(USUAL_BYTES / (float)RF_MAX(n_bytes, BRIEF_BYTES));
            f->features[i].of[RF_LEAD] = i == passage.first || f->segments[i].needs == i - 1 ? 1 : 0;
            f->best[p] = fmaxf(f->best[p], weighted_sum(&f->features[i], &RF_DEFAULT_WEIGHTS, N_SIGNAL_FEATURES));
        }
    }
    for (int p = 0; p < f->n_passages && f->n_passages > 1; p++) {
        float before = p > 0 ? f->best[p - 1] : -INFINITY;
        float after = p + 1 < f->n_passages ? f->best[p + 1] : -INFINITY;
        f->passage_values[p] = fmaxf(before, after);
    }
    set_by_passage(f, RF_NEIGHBOUR, f->passage_values);
}

/* Overwrites `best`. */
static bool set_link_feature(fuser *f, rf_error *err)
{
    static const float strengths[] = {1, 0.7f, 0.4f}; /* of a link from the best passage, the second and the third */
    float *links = f->unit_values;
    memset(f->passage_values, 0, f->n_passages * sizeof(float));
    for (int rank = 0; rank < RF_MIN((int)RF_COUNT(strengths), f->n_passages); rank++) {
        int from = index_of_largest(f->best, f->n_passages);
        f->best[from] = -INFINITY;
        if (!rf_bm25_link(&f->results->words, from, links, err))
            return false;
        for (int p = 0; p < f->n_passages; p++)
            f->passage_values[p] = fmaxf(f->passage_values[p], strengths[rank] * links[p] * links[p]);
    }
    set_by_passage(f, RF_LINK, f->passage_values);
    return true;
}

static bool has_lone_peak(const fuser *f, const rf_unit *units)
{
    const float *logits = f->results->logits;
    int best = index_of_largest(logits, f->n_passages);
    float second = UNRELATED_LOGIT, by_drafter = 0;
    for (int p = 0; p < f->n_passages; p++)
        second = p == best ? second : fmaxf(second, logits[p]);
    for (int i = f->passages[best].first; i < f->passages[best].end; i++)
        by_drafter = fmaxf(by_drafter, units[i].by_signal[RF_DRAFTER]);
    return logits[best] - second >= (by_drafter >= HIGH_DRAFTER_SCORE ? AHEAD_LOGITS : FAR_AHEAD_LOGITS);
}

static void judge_peaks(const fuser *f, rf_scores *scores)
{
    bool has_reranker = f->results->signals & RF_SIGNAL(RF_RERANKER);
    scores->flat = !has_reranker || !has_lone_peak(f, scores->units);
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        if (!(f->results->signals & RF_SIGNAL(signal)))
            continue;
        float peak = f->peaks[signal];
        float needed = has_reranker ? PEAKS[signal].stands_out_beside_reranker : PEAKS[signal].stands_out;
        bool is_disputed = signal == RF_DRAFTER && has_reranker &&
                           f->most_attended != index_of_largest(f->results->logits, f->n_passages);
        if (peak >= needed && !is_disputed)
            scores->flat = false;
        float confidence = (peak - PEAKS[signal].doubtful) / (PEAKS[signal].sure - PEAKS[signal].doubtful);
        if (signal == RF_RERANKER || !has_reranker)
            scores->confidence = fmaxf(scores->confidence, fminf(confidence, 1));
    }
}

/* About four bytes of ASCII make a token, and three of anything else. */
static int estimate_tokens(rf_str text)
{
    size_t twelfths = 0;
    for (size_t i = 0; i < text.n; i++)
        twelfths += text.p[i] & 0x80 ? 4 : 3;
    return (int)RF_CEIL_DIV(twelfths, 12);
}

static void lay_out_units(const rf_signal_results *results, rf_scores *scores)
{
    const rf_tokenized_text *tokenized = &results->tokenized;
    for (int i = 0; i < scores->n_units; i++) {
        rf_segment segment = results->segments->units.items[i];
        rf_unit *unit = &scores->units[i];
        unit->span = rf_clean_source_span(&results->segments->clean, segment.span);
        unit->needs = segment.needs;
        unit->n_tokens = tokenized->unit_ends ? tokenized->unit_ends[i] - rf_tokenized_text_unit_start(tokenized, i)
                                              : estimate_tokens(rf_segments_text(results->segments, i, i + 1));
        scores->n_tokens += unit->n_tokens;
    }
}

static bool score_units(fuser *f, rf_scores *scores, rf_error *err)
{
    set_signal_features(f);
    score_by_signal(f, scores->units);
    redistribute_weight(f);
    set_position_features(f);
    if ((f->results->signals & RF_SIGNAL(RF_WORDS)) && !set_link_feature(f, err))
        return false;
    for (int i = 0; i < f->n_units; i++)
        f->unit_values[i] = weighted_sum(&f->features[i], &f->fusion->weights, RF_N_FEATURES);
    standardise(f->unit_values, f->n_units);
    for (int i = 0; i < f->n_units; i++)
        scores->units[i].score = f->unit_values[i];
    judge_peaks(f, scores);
    return true;
}

rf_scores *rf_fuse(const rf_signal_results *results, const rf_fusion *fusion, rf_features *features, rf_error *err)
{
    const rf_segments *segments = results->segments;
    fuser f = {results,
               fusion,
               segments->units.items,
               segments->passages.items,
               (int)segments->units.n,
               .n_passages = (int)segments->passages.n};
    rf_scores *scores = rf_alloc(1, sizeof *scores, err);
    if (!scores)
        return NULL;
    *scores = (rf_scores){results->text, .n_units = f.n_units, .signals = results->signals, .flat = true};
    memcpy(scores->problems, results->problems, sizeof scores->problems);

    rf_arena scratch = {0};
    scores->units = rf_alloc(f.n_units, sizeof *scores->units, err);
    f.features = rf_arena_alloc(&scratch, f.n_units, sizeof *f.features, err);
    f.unit_values = rf_arena_alloc(&scratch, f.n_units, sizeof(float), err);
    f.passage_values = rf_arena_alloc(&scratch, f.n_passages, sizeof(float), err);
    f.best = rf_arena_alloc(&scratch, f.n_passages, sizeof(float), err);
    bool ok = scores->units && f.features && f.unit_values && f.passage_values && f.best;
    if (ok && f.n_units)
        ok = score_units(&f, scores, err);
    if (ok)
        lay_out_units(results, scores);
    if (ok && features)
        memcpy(features, f.features, f.n_units * sizeof *features);
    rf_arena_free(&scratch);
    if (ok)
        return scores;
    rf_scores_free(scores);
    return NULL;
}

void rf_scores_free(rf_scores *scores)
{
    if (scores)
        free(scores->units);
    free(scores);
}
