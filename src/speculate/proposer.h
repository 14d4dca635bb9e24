/* proposer.h: the one interface of everything that proposes draft tokens for a reply.
 *
 * The target model verifies every draft token, so a proposer may be wrong, or inexact, without changing the reply.
 * Engine thread only. */
#pragma once

#include "model/forward.h"

typedef enum { RF_LOOKUP, RF_DRAFT_MODEL, RF_MTP, RF_DFLASH, RF_DFLASH2, RF_N_METHODS } rf_method;

const char *rf_method_name(rf_method method); /* as flags and reports spell it */

typedef struct {
    uint64_t drafted, accepted; /* draft tokens that the target verified, and those of them that it accepted */
} rf_draft_stats;

enum {
    RF_MAX_DRAFT_TOKENS = RF_EXACT_ROWS - 1,
    RF_N_BUCKETS = 10, /* a proposer's confidence in a draft token is sorted into so many buckets */
};

/* The draft tokens that may follow a text. */
typedef struct rf_draft {
    /* The target's sequence contains all of the text but its last token, and has private pages for `reach` more. */
    rf_seq *seq;
    const rf_token *text;   /* [seq->n_tokens + 1] */
    const rf_token *source; /* [n_source]: other text that the reply may copy from */
    int n_source;
    const void *owner; /* identifies the reply: it is the same for all of that reply's drafts */
    int n_wanted;      /* at least 1, and at most the proposer's max_draft_tokens */

    int n_draft_tokens;
    rf_token draft_tokens[RF_MAX_DRAFT_TOKENS];

    /* The rest is for rf_draft_add, which decides when the draft is long enough. */
    const float *acceptance_rates; /* [RF_N_BUCKETS] */
    float min_probability;         /* drafting stops once the whole draft is less likely than this to be accepted */
    /* If not NULL, says whether a cheaper proposer can continue the draft. Drafting then stops. */
    bool (*can_hand_over)(const struct rf_draft *draft, const void *context);
    const void *hand_over_context;
    uint8_t buckets[RF_MAX_DRAFT_TOKENS];
    float probabilities[RF_MAX_DRAFT_TOKENS]; /* that this draft token and all before it are accepted */
} rf_draft;

/* Appends a draft token, and returns whether another is wanted. `confidence` is from 0 to 1; a model gives the token's
 * probability. */
bool rf_draft_add(rf_draft *draft, rf_token token, float confidence);

/* Each kind of proposer puts this at the start of its own struct. */
typedef struct rf_proposer rf_proposer;

struct rf_proposer {
    rf_method method;
    int max_draft_tokens;
    bool is_parallel; /* one pass makes all the draft tokens; otherwise each takes a pass */
    int reach;        /* it may write to the target's KV pages at so many positions from seq->n_tokens on */

    void (*close)(rf_proposer *proposer);

    /* Appends at least one token to each draft, unless it has none to offer. There are at most RF_EXACT_ROWS drafts. A
     * failure leaves the target's sequences intact. */
    bool (*propose)(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *err);

    /* These are NULL unless the proposer has sequences of its own. `count_missing` gives the tokens that `catch_up`
     * must prefill before it can propose, or -1 if it has no room for this reply. `forget` frees a reply's sequence. */
    int (*count_missing)(rf_proposer *proposer, const rf_draft *draft);
    bool (*catch_up)(rf_proposer *proposer, const rf_draft *draft, rf_error *err);
    void (*forget)(rf_proposer *proposer, const void *owner);

    /* NULL unless the proposer adds work to every step of the target. While paused, it adds none and must not propose.
     */
    void (*set_paused)(rf_proposer *proposer, bool is_paused);
};
