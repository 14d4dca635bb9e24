/* acceptance.h: a proposer's recent acceptance rate: how often a draft token was right, if those before it were. */
#pragma once

#include "speculate/proposer.h"

/* Start from {0}. */
typedef struct {
    struct {
        float n_accepted, n_drafted;
    } counts[RF_N_BUCKETS + 1]; /* for each confidence bucket, and then for all; they decay exponentially */
    rf_draft_stats total;       /* these do not */
} rf_acceptance;

typedef struct {
    float by_bucket[RF_N_BUCKETS], overall;
} rf_acceptance_rates;

/* The rates to expect in one reply, from its `own` counts. The `shared` counts of all replies are the prior. */
rf_acceptance_rates rf_acceptance_expect(const rf_acceptance *own, const rf_acceptance *shared);

/* Compares a draft's first `n_draft_tokens` with the tokens that were sampled, whether or not they were verified. */
void rf_acceptance_note(rf_acceptance *own, rf_acceptance *shared, const rf_draft *draft, int n_draft_tokens,
                        const rf_token *sampled, int n_sampled);

/* Call in each step in which the proposer is not used. Its counts decay, so a poor proposer is tried again later. */
void rf_acceptance_decay(rf_acceptance *acceptance);

/* Whether a proposer has been tried, and has hardly ever been right in all its greedy and sampled replies. */
bool rf_acceptance_is_hopeless(const rf_acceptance *greedy, const rf_acceptance *sampled);
