/* draft_model.h: a small model with the target's vocabulary guesses by writing the reply itself.
 *
 * It reads a reply's text only once it is asked to guess, and then only the first few tokens and the latest. It serves
 * a few replies at a time, since with more there are no rows to spare for guesses. */
#pragma once

#include "speculate/proposer.h"

/* Whether a token id means the same to both. If not, `err` says where they differ. */
bool rf_draft_model_suits(const rf_model *draft, const rf_model *target, rf_error *err);

/* What opening would take of the back end's memory, scratch included. */
size_t rf_draft_model_bytes(const rf_model *draft, rf_backend *be, int n_parallel);

/* Places the model, which it borrows. On failure: NULL, with `err` set, and the model is parked. */
rf_proposer *rf_draft_model_open(rf_model *draft, const rf_model *target, rf_backend *be, int n_parallel,
                                 rf_error *err);
