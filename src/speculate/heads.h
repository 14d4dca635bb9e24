/* heads.h: a model's draft heads as proposers. */
#pragma once

#include "speculate/proposer.h"

/* A proposer for the runner's model's head of this kind. Borrows the runner. On failure: NULL, with `err` set. */
rf_proposer *rf_head_proposer_open(rf_runner *runner, rf_draft_head_kind kind, rf_error *err);

/* The speculation method that a draft head implements. */
rf_method rf_head_method(const rf_model *head);

/* Whether the end of the text, without its images, keeps to the first `n_ids` ids. Another language or script does not,
 * and so is drafted from the whole vocabulary. */
bool rf_text_suits_short_vocab(const rf_token *text, int n_text, int n_ids);
