/* dry.h: the DRY penalty ("don't repeat yourself"), as llama-server defines it.
 *
 * If the last n tokens also came earlier, the token that followed them then loses multiplier * base^(n -
 * allowed_length) from its logit, for the largest such n that is at least allowed_length. Those n tokens do not reach
 * back over a sequence breaker, and a token that contains a breaker is never penalised. */
#pragma once

#include "sample/sampling.h"

/* Set the first two fields and zero the rest, which is scratch. */
typedef struct {
    const rf_sampling *settings;
    const rf_tokenizer *tokenizer; /* NULL: no token has any text, so there are no breakers */
    int *match_lengths;            /* [capacity] */
    int capacity;
    int *longest;      /* [n_vocab], all 0 between calls */
    uint8_t *overlaps; /* [n_vocab]: how each token overlaps the breakers, once that has been worked out */
} rf_dry;

bool rf_dry_is_on(const rf_sampling *settings);

/* `tokens` are those before the row of `n_vocab` logits. */
bool rf_dry_apply(rf_dry *dry, float *logits, int n_vocab, const rf_token *tokens, int n_tokens, rf_error *err);
void rf_dry_free(rf_dry *dry);
