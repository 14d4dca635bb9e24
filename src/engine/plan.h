/* plan.h: from a request to the prompt that the target reads: whole, or compressed, and why. */
#pragma once

#include "engine/report.h"
#include "engine/request.h"
#include "model/model.h"

typedef struct {
    rf_compress_mode mode;
    double keep;       /* 0: follow the curve */
    const char *curve; /* "TOKENS:KEEP ...", or NULL for the default */
    int min_tokens;    /* auto leaves less new text than this alone, */
    double min_saving; /* and so it does if it would save fewer seconds */
    bool tool_results; /* conversations with tools are compressed too */
    bool strict;       /* a failure to score is an error, not a full prefill */
    bool chosen;       /* the user named a drafter, so it runs whatever it costs */
    int max_prompt;
    const char *trace; /* a file that each scoring is appended to, or NULL */
} rf_plan_config;

typedef struct rf_planner rf_planner;

/* Borrows everything. `state_dir` is where served conversations outlive the process, or NULL. `missing` says why a
 * signal's model could not be fetched, for each signal (RF_OK where it could). On failure: NULL, with `err` set. */
rf_planner *rf_planner_new(const rf_plan_config *config, const rf_model *target, int n_context, rf_scorer *scorer,
                           const rf_error *missing, const char *state_dir, rf_error *err);
void rf_planner_free(rf_planner *planner); /* accepts NULL */

/* Start from {0}. */
typedef struct {
    rf_prompt prompt;             /* as sent; after rf_plan_make, as served */
    int max_tokens;               /* after rf_plan_make: trimmed to the room that is left */
    rf_report report;             /* the path, its reason, prompt_tokens and the scoring */
    struct rf_question *question; /* what the chat asks, if it is long enough for that to matter */
} rf_plan;

void rf_plan_free(rf_plan *plan);

/* Renders and tokenises the request, and refuses what can never be served. Any thread. */
bool rf_plan_admit(const rf_planner *planner, const rf_request *request, rf_plan *plan, rf_error *err);

/* What planning needs of the engine. */
typedef struct {
    double prefill_tok_s;                                      /* as measured on this machine */
    int (*cached_tokens)(void *context, const rf_tokens *all); /* how many of these need no prefill */
    bool (*progress)(void *context, double share_done);        /* as in rf_score_job */
    void *context;
    bool may_score; /* if not, a request that needs the scorer fails with RF_ERR_BUSY and can be planned again later */
} rf_plan_host;

/* Decides the path of an admitted request, and compresses it if need be. Engine thread only; it may be called for
 * another request from within `progress`. */
bool rf_plan_make(rf_planner *planner, const rf_request *request, const rf_plan_host *host, rf_plan *plan,
                  rf_error *err);

/* How often compression fell back to a full prefill, as an object of counts by reason. Any thread. */
json_t *rf_planner_fallbacks(const rf_planner *planner);
