/* select.h: chooses the text to keep, given its scores. Spans are ascending and do not touch. */
#pragma once

#include "base/buf.h"
#include "compress/scorer.h"

/* Replaces `kept` with the best whole units that fit `budget_tokens`, the markers between them included. Units that
 * overlap one of the `pins` (in any order; may be NULL) are kept whatever they cost, and count toward the budget. */
bool rf_select(const rf_scores *scores, int budget_tokens, const rf_spans *pins, rf_spans *kept, rf_error *err);

/* The same, but it takes only units that are evidence, so it often stays far below `max_tokens`. */
bool rf_select_evidence(const rf_scores *scores, int max_tokens, const rf_spans *pins, rf_spans *kept, rf_error *err);

/* The share that is kept of scores whose verdict is unknown. */
#define RF_KEEP_WITHOUT_EVIDENCE 0.25

/* Selects the share `keep`. If that is 0 it selects the evidence, or the whole text if nothing can safely be dropped.
 */
bool rf_select_default(const rf_scores *scores, double keep, rf_spans *kept, rf_error *err);

/* Replaces `missing` with what rf_select_evidence would keep and `served` lacks, and the headings of that. */
bool rf_select_missing(const rf_scores *scores, const rf_spans *served, int max_tokens, rf_spans *missing,
                       rf_error *err);

int rf_kept_tokens(const rf_scores *scores, const rf_spans *kept); /* without the markers */

/* The evidence that a selection lacks, not counting mere context. */
typedef struct {
    int n_tokens;
    bool has_best;             /* the unit that is chosen first */
    bool has_section, has_key; /* part of a section, or some of the records, that the question names */
} rf_left_out;

rf_left_out rf_evidence_left_out(const rf_scores *scores, const rf_spans *kept);

/* Whether the unit is in `kept`. Call it for the units in order; `*span` is a cursor that starts at 0. */
bool rf_unit_kept(const rf_unit *unit, const rf_spans *kept, size_t *span);

/* Appends the `kept` parts of the range `within`, verbatim, with a short marker at each gap. */
void rf_splice(rf_buf *out, rf_str text, rf_span within, const rf_spans *kept);
