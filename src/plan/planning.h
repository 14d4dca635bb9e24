/* planning.h: the planner's state, and the state of one request while it is planned. Private to plan/. */
#pragma once

#include <stdatomic.h>

#include "plan/curve.h"
#include "plan/plan.h"
#include "plan/question/question.h"
#include "plan/selection_store.h"

/* Why a long prompt was read whole although compression was enabled. /props counts these. */
typedef enum {
    RF_FALLBACK_WHOLE_TASK,
    RF_FALLBACK_NO_QUESTION,
    RF_FALLBACK_TOOLS,
    RF_FALLBACK_FLAT,
    RF_FALLBACK_NONFINITE,
    RF_FALLBACK_MEMORY,
    RF_FALLBACK_SCORER,
    RF_FALLBACK_RECORDS,
    RF_FALLBACK_SPREAD,
    RF_N_FALLBACKS,
    RF_NOT_COUNTED = RF_N_FALLBACKS,
} rf_fallback;

struct rf_planner {
    rf_plan_config config;
    rf_curve curve; /* the configured one, or else RF_DEFAULT_CURVE */
    rf_scorer *scorer;
    rf_error missing[RF_N_SIGNALS];
    rf_selection_store *store;
    atomic_uint idle_signals;
    atomic_llong fallbacks[RF_N_FALLBACKS];
};

typedef struct {
    rf_planner *planner;
    const rf_target *target;
    const rf_request *request;
    const rf_chat *chat;
    const rf_plan_host *host;
    const rf_prompt *sent; /* the prompt as the client sent it */
    const rf_question *question;
    bool is_off, is_forced; /* compression, by the request or else by the server */
    double keep;            /* the share that the request or --keep fixes, or 0 */
    int max_prompt;         /* the longest prompt that leaves room for the reply */

    rf_selection selection;
    rf_prompt prompt; /* the selection, rendered; unused while the selection is empty */
    rf_report report;
    rf_error signal_problems[RF_N_SIGNALS]; /* why a signal dropped out */
} rf_planning;

rf_planning rf_planning_begin(const rf_planner *planner, const rf_request *request, const rf_plan *plan);

/* The prompt as it would be served now. */
static inline const rf_prompt *rf_planning_prompt(const rf_planning *p)
{
    return p->selection.passages.n ? &p->prompt : p->sent;
}

static inline bool rf_planning_fits(const rf_planning *p, const rf_prompt *prompt)
{
    return rf_prompt_length(prompt) <= p->max_prompt;
}

/* Normalises the passages, and replaces `prompt` with the chat as they serve it. */
bool rf_planning_render(const rf_planning *p, rf_passages *passages, rf_prompt *prompt, rf_error *err);

static inline rf_uncached rf_planning_uncached(const rf_planning *p, const rf_prompt *prompt)
{
    return p->host->uncached(p->host->context, prompt);
}

/* Returns false, with RF_ERR_OVERFLOW. `why` is a clause that says why compression is no remedy. */
bool rf_planning_fail_overflow(const rf_planning *p, const char *why, rf_error *err);

#define RF_PINS "what must be kept (system text, tools, images, the request and pins)"
#define RF_PINS_TOO_LONG RF_PINS " is too long by itself"
