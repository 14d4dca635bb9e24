/* policy.h: the rules that decide whether a prompt is compressed. */
#pragma once

#include "plan/pass.h"

typedef enum {
    RF_OUTCOME_COMPRESS, /* to its evidence, or to the share that was asked for */
    RF_OUTCOME_WHOLE,
    /* These are for a prompt that does not fit. */
    RF_OUTCOME_OVERFLOW,
    RF_OUTCOME_KEEP_MOST,      /* there is nothing to select for, so as much is kept as fits */
    RF_OUTCOME_NEEDS_ALL_TEXT, /* no selection can be trusted to contain the answer */
} rf_outcome;

typedef struct {
    rf_outcome outcome;
    rf_fallback fallback;
    char why[sizeof(((rf_error *)0)->message)]; /* a clause for the report; empty for RF_OUTCOME_COMPRESS */
} rf_decision;

/* Applies the rules that can be judged so far: those about the request, then those about a `pass` that is prepared
 * (it may be NULL), then those about its scores. `fits`: the prompt can be served without this pass. */
rf_decision rf_policy_decide(const rf_planning *p, const rf_pass *pass, bool fits);

/* Gives the report the reason for RF_OUTCOME_WHOLE, and counts it if the prompt is long. */
void rf_policy_report_whole(rf_planning *p, const rf_decision *decision);

/* For a prompt that is cut to fit: adds a warning to the report if it needed all its text. */
void rf_policy_warn_of_missing_text(rf_planning *p, const rf_decision *decision);
