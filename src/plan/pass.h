/* pass.h: one pass of compression over some of a chat's text. It is measured, scored, and then selected from. */
#pragma once

#include "compress/segment/segments.h"
#include "compress/select.h"
#include "plan/droppable.h"
#include "plan/planning.h"

/* Start from {0}. */
typedef struct {
    rf_passages parts; /* the text that is scored */
    rf_passages fixed; /* what stays in any case: the selection so far, and the pins in the parts' messages */
    int n_floor;       /* the prompt's tokens with all the parts dropped */
    int n_droppable;   /* how many more it has with all of them kept */
    double share;      /* of those, as --keep or --prefill-curve fixes it; 0 if the budget follows the evidence */
    bool rebuilds;     /* it starts again from the conversation as sent */
    bool recalls;      /* it only looks for what a follow-up question lacks */

    /* After rf_pass_prepare: */
    rf_buf text;          /* the parts, joined */
    rf_segments segments; /* of that */
    rf_signals signals;   /* those that are worth their time */
    bool needs_all_records;

    /* After rf_pass_score: */
    rf_scores *scores; /* NULL if scoring failed altogether */
    rf_error failure;  /* set if it did, or if one signal broke */

    /* After rf_pass_select: */
    rf_left_out left_out;
} rf_pass;

void rf_pass_free(rf_pass *pass);

/* Fills in the parts and sizes. */
bool rf_pass_measure(rf_pass *pass, const rf_planning *p, rf_scope scope, rf_error *err);

/* Finds out what can be known without running a model. The pass has about `n_tokens` of text. */
bool rf_pass_prepare(rf_pass *pass, const rf_planning *p, int n_tokens, rf_error *err);

/* Fails only if the request was cancelled. Any other trouble is left in `failure`. */
bool rf_pass_score(rf_pass *pass, rf_planning *p, rf_error *err);

/* Whether the scores leave it in doubt that any one passage answers the question. */
bool rf_pass_is_doubtful(const rf_pass *pass);

/* Makes the selection the best `share` of the parts, or their evidence if `share` is 0. It keeps less if the prompt
 * would have more than `max_tokens`. */
bool rf_pass_select(rf_pass *pass, rf_planning *p, double share, int max_tokens, rf_error *err);
