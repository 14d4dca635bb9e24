/* fuse.h: combines the signals' results into one score for each unit, as a weighted sum of features. */
#pragma once

#include "compress/scorer.h"
#include "compress/signals/bm25.h"
#include "compress/signals/windows.h"

/* The signals' results for one text and question. Start from {0}; it points into itself, so it cannot be moved. */
typedef struct {
    rf_str text;
    const rf_segments *segments; /* the job's, or else `own_segments` */
    rf_segments own_segments;
    rf_tokenized_text tokenized; /* if there is a drafter */
    rf_signals signals;          /* those that succeeded */
    rf_bm25 words;
    float *shares; /* [heads, units], of the drafter's attention */
    int *n_read;   /* [units], the tokens that the drafter read: all of them, unless it had a shortlist */
    float *logits; /* [passages], the reranker's */
    rf_error problems[RF_N_SIGNALS];
} rf_signal_results;

void rf_signal_results_free(rf_signal_results *results);

typedef enum {
    /* Each signal's, as z-scores over the units. */
    RF_WORDS_UNIT,
    RF_WORDS_PASSAGE,
    RF_DRAFTER_UNIT,
    RF_DRAFTER_PASSAGE,
    RF_RERANKER_PASSAGE,
    /* The unit's position. The last two depend on the sum of the signals. */
    RF_BREVITY,   /* a short passage costs less of the budget */
    RF_LEAD,      /* a passage's first sentence says what the rest is about */
    RF_NEIGHBOUR, /* the better of the passages on either side */
    RF_LINK,      /* one of the best passages names this one's subject */
    RF_N_FEATURES,
} rf_feature;

const char *rf_feature_name(rf_feature feature);

typedef struct {
    float of[RF_N_FEATURES];
} rf_features;

extern const rf_features RF_DEFAULT_WEIGHTS;

typedef struct {
    rf_features weights;
    const int *rows; /* the rows of `shares` (heads) to average */
    int n_rows;
    float trust; /* in the drafter, from 0 to 1 */
} rf_fusion;

/* Units are counted in the drafter's tokens, or else estimated. Unless `features` is NULL, it receives each unit's
 * features, to which weights can be fitted. On failure: NULL, with `err` set. */
rf_scores *rf_fuse(const rf_signal_results *results, const rf_fusion *fusion, rf_features *features, rf_error *err);
