/* scorer_internal.h: the inside of a scorer, which scorer.c, score.c and tuner.c share. */
#pragma once

#include "compress/fit/profile.h"
#include "compress/signals/remote.h"
#include "compress/signals/reranker.h"
#include "os/thread.h"

/* A signal's speed, as an exponential moving average. */
typedef struct {
    double ms, n_tokens;
    _Atomic double ms_per_token, placing_ms; /* placing_ms is the time to load a swapped model */
} rf_signal_cost;

struct rf_scorer {
    rf_backend *be, *host;
    char *cache_dir;
    rf_scoring_model *drafter;
    rf_remote *remote; /* if set, it replaces the drafter, and supplies all the signals */
    rf_reranker *reranker;
    rf_profile profile;
    rf_scorer_memory memory;
    rf_signals signals; /* those available locally */
    rf_error problems[RF_N_SIGNALS];
    rf_signal_cost costs[RF_N_SIGNALS];
    pthread_mutex_t cost_lock; /* for updates */
    int n_tasks[RF_N_SIGNALS]; /* that have begun and not ended; the back end's thread only */
};

/* Records the time that a signal took for `n_tokens`. Any thread. */
void rf_scorer_note_cost(rf_scorer *scorer, rf_signal signal, double ms, double n_tokens, double placing_ms);

/* Runs the job's signals over the whole text, recording the attention of the heads in `probe`. Free the results even on
 * failure. */
bool rf_scorer_run_signals(rf_scorer *scorer, const rf_score_job *job, rf_probe probe, rf_signal_results *results,
                           rf_error *err);

/* NULL unless the drafter's signal is available. */
const rf_model *rf_scorer_drafter(const rf_scorer *scorer);

/* Whether a job with these signals is sent to the remote scorer. */
bool rf_scorer_is_remote(const rf_scorer *scorer, rf_signals signals);

/* Load a signal's model onto the back end, and unload it. Only the drafter's first `n_layers` are loaded. */
bool rf_scorer_place(rf_scorer *scorer, rf_signal signal, int n_layers, rf_error *err);
void rf_scorer_park(rf_scorer *scorer, rf_signal signal);

static inline bool rf_signals_have(rf_signals signals, rf_signal signal)
{
    return signals & RF_SIGNAL(signal);
}

static inline rf_probe rf_scorer_heads(const rf_scorer *scorer)
{
    return (rf_probe){scorer->profile.heads.heads, scorer->profile.heads.n_heads};
}

static inline int rf_probe_layers(rf_probe probe)
{
    return probe.n_heads ? probe.heads[probe.n_heads - 1].layer + 1 : 0;
}
