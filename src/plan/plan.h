/* plan.h: from a request to the prompt that the target reads: whole, or compressed, and why. */
#pragma once

#include "cache/disk_budget.h"
#include "plan/target.h"
#include "request/stream.h"

typedef struct {
    rf_compress_mode mode;
    double keep;       /* 0: follow the curve, or without one the evidence */
    const char *curve; /* "TOKENS:KEEP ...", or NULL */
    int min_tokens;    /* auto does not compress fewer new tokens than this */
    double min_saving; /* nor if that would save fewer seconds than this */
    bool tool_results; /* conversations with tools are compressed too */
    bool strict;       /* a failure to score is an error, not a full prefill */
    bool chosen;       /* the user named a drafter, so it runs whatever it costs */
    int max_prompt;
    const char *trace; /* a file that each scoring is appended to, or NULL */
} rf_plan_config;

typedef struct rf_planner rf_planner;

/* Borrows the scorer. `missing` says why a signal's model could not be fetched, for each signal (RF_OK where it could).
 * `disk` is where served conversations outlive the process, under the target's `fingerprint`; or NULL.
 * On failure: NULL, with `err` set. */
rf_planner *rf_planner_new(const rf_plan_config *config, rf_scorer *scorer, const rf_error *missing,
                           const rf_disk_config *disk, uint64_t fingerprint, rf_error *err);
void rf_planner_free(rf_planner *planner); /* accepts NULL */

/* Start from {0}. */
typedef struct {
    rf_target target;
    rf_prompt prompt;       /* as sent; after rf_plan_make, as served */
    rf_tokens sent;         /* after rf_plan_make, if it compressed: the tokens as sent */
    rf_chat chat;           /* after rf_plan_make: as served. A message that is whole has the request's own text. */
    const bool *removed;    /* after rf_plan_make: which of the request's messages `chat` lacks; NULL if none */
    bool reserves_thinking; /* the prompt must leave the larger room that a reply with reasoning needs */
    int max_tokens;         /* after rf_plan_make: trimmed to the room that is left */
    rf_spans kept;          /* after rf_plan_make, if the request asks: what is served of the last message */
    rf_report report;       /* the path, its reason, prompt_tokens and the scoring */
    struct rf_question *question; /* what the chat asks, if it is long enough for that to matter */
    bool may_stay_whole;          /* the prompt as sent fits, and the request does not force compression */
    rf_arena arena;
} rf_plan;

void rf_plan_free(rf_plan *plan);

/* Renders and tokenises the request, and refuses what can never be served. Any thread. */
bool rf_plan_admit(const rf_planner *planner, const rf_target *target, const rf_request *request, rf_plan *plan,
                   rf_error *err);

/* The end of a prompt that the target's cache lacks. */
typedef struct {
    int n_tokens;
    size_t n_bytes;
} rf_uncached;

/* What planning needs of the engine. */
typedef struct {
    double prefill_tok_s; /* as measured */
    rf_uncached (*uncached)(void *context, const rf_prompt *prompt);
    /* Runs rf_score with a `progress` of its own, and waits for it. RF_ERR_CANCELLED must fail rf_plan_make. */
    rf_scores *(*score)(void *context, rf_score_job job, rf_error *err);
    void *context;
} rf_plan_host;

/* Decides the path of an admitted request, and compresses it if need be. Any thread. After RF_ERR_CANCELLED
 * the plan is as rf_plan_admit left it. */
bool rf_plan_make(rf_planner *planner, const rf_request *request, const rf_plan_host *host, rf_plan *plan,
                  rf_error *err);

/* Whether rf_plan_make may call its host for this admitted request. If not, it returns at once. */
static inline bool rf_plan_may_compress(const rf_plan *plan)
{
    return plan->question != NULL;
}

/* Whether an admitted prompt is best served whole, because the cache has all but `n_uncached` of its tokens. */
bool rf_plan_is_cached_whole(const rf_planner *planner, const rf_plan *plan, int n_uncached);

/* In place of rf_plan_make, for such a prompt: serves it as it was sent. */
bool rf_plan_keep_whole(const rf_planner *planner, const rf_request *request, rf_plan *plan, rf_error *err);

/* Writes RF_EVENT_KEPT for a plan that is made, if the request asks for that. */
bool rf_plan_tell(const rf_plan *plan, const rf_request *request, rf_stream *stream, rf_error *err);

/* Why a configured signal is unavailable, or NULL. Any thread. */
const rf_error *rf_planner_problem(const rf_planner *planner, rf_signal signal);

/* The available signals that the last plan skipped, as too slow beside the prefill. Any thread. */
rf_signals rf_planner_idle_signals(const rf_planner *planner);

/* How often compression fell back to a full prefill, as an object of counts by reason. Any thread. */
json_t *rf_planner_fallbacks(const rf_planner *planner);
