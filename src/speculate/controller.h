/* controller.h: chooses each decode step's proposer and draft lengths, and learns from what the target accepts.
 *
 * Prompt lookup costs almost nothing, so it always runs. One model proposer (a draft model or head) runs too, if its
 * acceptance rate and cost promise more tokens a second than lookup alone. Lookup then continues that proposer's draft.
 * Engine thread only. */
#pragma once

#include "speculate/acceptance.h"
#include "speculate/costs.h"

/* The state of one reply's speculation. Set the first three fields, and leave the rest {0}. */
typedef struct {
    bool is_off, is_sampled;
    const rf_tokens *source; /* other text that the reply may copy from, or NULL */

    rf_draft_stats draft_stats[RF_N_METHODS];
    rf_acceptance acceptance[RF_N_METHODS];
    int n_steps, n_tokens;
    rf_error failure; /* of a model proposer; the reply then uses only lookup */
} rf_speculation;

/* One reply in one decode step. The caller sets the first four fields, and rf_controller_draft the rest. */
typedef struct {
    rf_speculation *speculation;
    rf_seq *seq;          /* with pages for RF_EXACT_ROWS more tokens, unless n_left is 1 */
    const rf_token *text; /* [seq->n_tokens + 1] */
    int n_left;           /* the most tokens that the reply may still have */

    rf_draft lookup_draft, model_draft;
    rf_method method; /* proposed the first `n_model_tokens` of `model_draft`; lookup proposed the rest */
    int n_model_tokens;
    const rf_draft *chosen; /* one of the two drafts */
    int draft_length;       /* so many of its tokens are verified */
} rf_decode_slot;

/* What a proposer's work costs. The unit is a target step of one row. */
typedef struct {
    double pass[RF_EXACT_ROWS]; /* one pass for i + 1 drafts */
    double prefill_token;       /* one token while it catches up with the text */
} rf_proposer_costs;

enum { RF_RECENT_REPLIES = 16 };

typedef struct {
    rf_proposer *proposers[RF_N_METHODS]; /* borrowed; NULL where there is none */
    int fixed_length;                     /* of every draft, from --draft-width; or 0 */

    rf_cost_filter costs;    /* of the target's steps */
    int n_speculative_steps; /* since the last plain step */
    rf_proposer_costs proposer_costs[RF_N_METHODS];
    rf_acceptance acceptance[2][RF_N_METHODS]; /* over all greedy replies, and over all sampled ones */
    int n_steps_to_resume[RF_N_METHODS];       /* until a head that was paused may draft */
    int reply_lengths[RF_RECENT_REPLIES];      /* the latest first */
} rf_controller;

/* The controller starts with no proposer. */
void rf_controller_init(rf_controller *controller, int fixed_length);

/* Drafts for up to RF_EXACT_ROWS slots. The slots and their draft tokens together take at most that many rows. */
void rf_controller_draft(rf_controller *controller, rf_decode_slot *slots, int n_slots);

/* Records the tokens that were sampled for a slot in its step. */
void rf_controller_learn(rf_controller *controller, rf_decode_slot *slot, const rf_token *sampled, int n_sampled);

/* Frees what the proposers keep for a reply. Call it when the reply is preempted. */
void rf_controller_forget(rf_controller *controller, const rf_speculation *speculation);

/* The same for a reply that has ended, whose length it also records. */
void rf_controller_end_reply(rf_controller *controller, const rf_speculation *speculation);
