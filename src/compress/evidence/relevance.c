/* relevance.c: the passages that stand above the background, and those that the best ones lead to.
 *
 * The constants were chosen on questions of one to four hops. bench/evidence.py measures a change to them. */
#include <math.h>

#include "base/macros.h"
#include "compress/evidence/search.h"

enum {
    N_HOP_SOURCES = 6,
    MIN_ANCHORS = 3,
    USUAL_PASSAGE_BYTES = 500,
    SHORT_PASSAGE_BYTES = 64,
    MIN_KEPT_BYTES = 800, /* the margin fills the evidence up to this */
};

/* Scores are in standard deviations. The background ends at BASE_THRESHOLD + PEAK_WEIGHT * the best score. */
static const float BASE_THRESHOLD = 1.3f, PEAK_WEIGHT = 0.12f;

/* It ends lower if the best passage leaves much of the question unanswered, in full once the terms that it lacks have
 * this much IDF. It also ends lower for each model that did not score, since the other signals miss more. */
static const float UNANSWERED_DISCOUNT = 0.8f, MUCH_UNANSWERED_IDF = 12, MISSING_MODEL_DISCOUNT = 0.3f;

/* A passage that is e times shorter needs so much less score, because it costs less to keep. */
static const float LENGTH_DISCOUNT = 0.4f;

/* What a hop adds to a passage's score, for the rare words that it shares with the source and for being named in it.
 * Each later source counts less. */
static const float SHARED_WORDS_WEIGHT = 1.3f, MAX_SHARED_WORDS = 3, SUBJECT_WEIGHT = 1, SOURCE_DECAY = 0.3f;
static const float CLEAR_HOP = 0.5f, MIN_HOP_TRUST = 0.25f, ANSWERED_HOP_DISCOUNT = 0.4f;

/* A passage that is about as good as the best one by a signal's own measure is a match, however many there are. */
static const float NEAR_BEST_LOGIT = 2, NEAR_BEST_BM25 = 0.8f;

static const float ANCHOR_SHARE = 0.6f; /* of the best score */

typedef struct {
    float score; /* of its best unit */
    float hop;   /* what the second pass adds */
    bool followed;
    bool is_best_target; /* no other passage shares as much with one of the sources */
    int index;
} passage;

static int by_total_descending(const void *left, const void *right)
{
    const passage *a = left, *b = right;
    float x = a->score + a->hop, y = b->score + b->hop;
    return x != y ? (x < y) - (x > y) : a->index - b->index;
}

static int by_score_descending(const void *left, const void *right)
{
    const passage *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->index - b->index;
}

static int best_unfollowed(const passage *passages, int n)
{
    int best = -1;
    for (int p = 0; p < n; p++)
        if (!passages[p].followed && (best < 0 || by_total_descending(&passages[p], &passages[best]) < 0))
            best = p;
    return best;
}

/* However high the threshold is, the clearest chain of hops from the best passage is kept. */
static void note_best_target(passage *passages, const rf_bm25_hop *hops, int n, float trust)
{
    int best = -1;
    for (int p = 0; p < n; p++)
        if (!passages[p].followed && (best < 0 || hops[p].shared > hops[best].shared))
            best = p;
    if (best >= 0 && trust * hops[best].shared >= CLEAR_HOP)
        passages[best].is_best_target = true;
}

/* The second pass. Each of the best passages in turn is the query, and what it finds can be the next one, so a chain of
 * several hops is followed. */
static bool follow_hops(const rf_search *search, passage *passages, int n, float trust, rf_error *err)
{
    rf_bm25_hop *hops = rf_alloc(n, sizeof *hops, err);
    bool ok = hops != NULL;
    for (int rank = 0; ok && rank < RF_MIN(N_HOP_SOURCES, n); rank++) {
        int source = best_unfollowed(passages, n);
        passages[source].followed = true;
        ok = rf_bm25_follow(&search->results->words, source, hops, err);
        if (rank == 0 || passages[source].is_best_target)
            note_best_target(passages, hops, n, trust);
        for (int p = 0; ok && p < n; p++) {
            float shared = fminf(hops[p].shared, MAX_SHARED_WORDS);
            float gain = SHARED_WORDS_WEIGHT * shared + SUBJECT_WEIGHT * hops[p].named;
            passages[p].hop = fmaxf(passages[p].hop, trust * gain / (1 + SOURCE_DECAY * (float)rank));
        }
    }
    free(hops);
    return ok;
}

static float largest(const float *values, int n)
{
    float best = -INFINITY;
    for (int i = 0; i < n; i++)
        best = fmaxf(best, values[i]);
    return best;
}

static void mark_at_least(rf_search *search, const float *values, float threshold)
{
    for (size_t p = 0; p < search->segments->passages.n; p++)
        if (values[p] >= threshold)
            rf_mark_units(search, search->segments->passages.items[p], RF_REASON_MATCH);
}

/* Standard scores hide the matches when many passages match alike, so the raw signals are consulted too. */
static void mark_near_best(rf_search *search)
{
    const rf_signal_results *results = search->results;
    int n = (int)search->segments->passages.n;
    if (results->signals & RF_SIGNAL(RF_RERANKER) && rf_search_is_confident(search))
        mark_at_least(search, results->logits, largest(results->logits, n) - NEAR_BEST_LOGIT);
    if (results->signals & RF_SIGNAL(RF_WORDS) && largest(results->words.passages, n) > 0)
        mark_at_least(search, results->words.passages, NEAR_BEST_BM25 * largest(results->words.passages, n));
}

/* How much of the question the best passage leaves unanswered, from 0 to 1. */
static float unanswered_share(const rf_search *search, passage best)
{
    if (!(search->results->signals & RF_SIGNAL(RF_WORDS)))
        return 1;
    return fminf(rf_bm25_missing_idf(&search->results->words, best.index) / MUCH_UNANSWERED_IDF, 1);
}

static float background_threshold(const rf_search *search, passage best, float unanswered)
{
    float threshold = BASE_THRESHOLD + PEAK_WEIGHT * best.score - UNANSWERED_DISCOUNT * unanswered;
    for (rf_signal signal = RF_DRAFTER; signal <= RF_RERANKER; signal++)
        if (!(search->scores->signals & RF_SIGNAL(signal)))
            threshold -= MISSING_MODEL_DISCOUNT;
    return threshold;
}

/* `passages` are sorted by their totals. */
static void mark_above_background(rf_search *search, const passage *passages, int n, float peak, float background)
{
    size_t n_kept_bytes = 0;
    for (const passage *p = passages; p < passages + n; p++) {
        rf_unit_range units = search->segments->passages.items[p->index];
        size_t n_bytes = rf_segments_text(search->segments, units.first, units.end).n;
        float relative_length = (float)RF_MAX(n_bytes, SHORT_PASSAGE_BYTES) / USUAL_PASSAGE_BYTES;
        float threshold = background + LENGTH_DISCOUNT * logf(relative_length);
        if (p->score > threshold || p->score == peak)
            rf_mark_units(search, units, RF_REASON_MATCH);
        else if (p->score + p->hop > threshold || p->is_best_target)
            rf_mark_units(search, units, RF_REASON_HOP);
        else if (n_kept_bytes < MIN_KEPT_BYTES)
            rf_mark_units(search, units, RF_REASON_MARGIN);
        else
            continue;
        n_kept_bytes += n_bytes;
    }
}

/* `passages` are sorted by their own scores. */
static void choose_anchors(rf_search *search, const passage *passages, int n, float peak, float background)
{
    for (int rank = 0; rank < n && search->n_anchors < RF_MAX_ANCHORS; rank++) {
        float score = passages[rank].score;
        bool leads = rank < MIN_ANCHORS && score > background;
        if (leads || score >= fminf(peak, ANCHOR_SHARE * peak))
            search->anchors[search->n_anchors++] = passages[rank].index;
    }
}

bool rf_mark_relevant(rf_search *search, rf_error *err)
{
    int n = (int)search->segments->passages.n;
    passage *passages = rf_alloc(n, sizeof *passages, err);
    if (!passages)
        return false;
    for (int p = 0; p < n; p++) {
        rf_unit_range units = search->segments->passages.items[p];
        passages[p] = (passage){.score = -INFINITY, .index = p};
        for (int i = units.first; i < units.end; i++)
            passages[p].score = fmaxf(passages[p].score, search->scores->units[i].score);
    }
    passage best = passages[best_unfollowed(passages, n)];
    float unanswered = unanswered_share(search, best);
    float background = background_threshold(search, best, unanswered);

    /* Hops count less if one passage answers all of the question, and if none seems to answer any of it. */
    float trust = fmaxf(search->scores->confidence, MIN_HOP_TRUST) * (1 - ANSWERED_HOP_DISCOUNT * (1 - unanswered));

    bool ok = !(search->results->signals & RF_SIGNAL(RF_WORDS)) || follow_hops(search, passages, n, trust, err);
    if (ok) {
        qsort(passages, n, sizeof *passages, by_total_descending);
        mark_above_background(search, passages, n, best.score, background);
        mark_near_best(search);
        qsort(passages, n, sizeof *passages, by_score_descending);
        choose_anchors(search, passages, n, best.score, background);
    }
    free(passages);
    return ok;
}
