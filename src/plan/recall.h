/* recall.h: a follow-up question about text that an earlier turn compressed.
 *
 * That text is served as before, so that its cache entry stays valid. The evidence that it lacks for the new question
 * is added to the newest turn, as excerpts. */
#pragma once

#include "plan/shorten.h"

/* Brings back what the question needs of the `earlier` messages, which are compressed, or else plans the conversation
 * afresh. `n_settled` messages were in the previous turn, and `*done` says what became of the others. */
bool rf_recall(rf_planning *p, const rf_passages *earlier, int n_settled, rf_shortened *done, rf_error *err);

/* Makes `passages`, which are the selection and some excerpts, the selection if the prompt then fits. */
bool rf_recall_adopt(rf_planning *p, rf_passages *passages, bool *fits, rf_error *err);
