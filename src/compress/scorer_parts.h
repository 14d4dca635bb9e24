/* scorer_parts.h: the inside of a scorer, which tuning shares. */
#pragma once

#include "compress/profile.h"
#include "compress/remote.h"
#include "model/encoder.h"

/* Recent scorings count for more than old ones. */
typedef struct {
    double ms, n_tokens;
    _Atomic double ms_per_token, placing_ms; /* the second for each visit */
} rf_signal_cost;

struct rf_scorer {
    rf_backend *be;
    char *cache_dir;
    rf_drafter *drafter;
    rf_remote *remote; /* or this stands in for the drafter, and then for all the signals */
    rf_encoder *reranker;
    rf_profile profile;
    rf_scorer_room room;
    rf_signals signals; /* that can be had here */
    rf_error problems[RF_N_SIGNALS];
    rf_signal_cost costs[RF_N_SIGNALS];
};

/* Runs the job's signals, with the drafter listening to `probe`. Free the findings even on failure. */
bool rf_scorer_find(rf_scorer *scorer, const rf_score_job *job, rf_probe probe, rf_findings *findings, rf_error *err);

/* NULL unless the drafter's signal can be had. */
const rf_model *rf_scorer_drafter(const rf_scorer *scorer);
