/* search.h: the state that the steps of rf_evidence_mark share. Offsets are those of the clean text. */
#pragma once

#include "compress/evidence/records.h"
#include "compress/fuse.h"

enum { RF_MAX_ANCHORS = 8 };

typedef struct {
    rf_scores *scores;
    const rf_signal_results *results;
    const rf_segments *segments;
    rf_str text, question;
    rf_records records;

    /* The passages that most likely hold the answer, best first. Structure is followed from these only. */
    int anchors[RF_MAX_ANCHORS];
    int n_anchors;
    bool names_section; /* the question names a section by its number, or quotes a line */
} rf_search;

/* Gives the units a reason, unless they have a stronger one. */
void rf_mark_units(rf_search *search, rf_unit_range units, rf_reason reason);
void rf_mark_span(rf_search *search, rf_span span, rf_reason reason); /* every unit that overlaps it */

/* The unit that contains the offset. */
int rf_search_unit_at(const rf_search *search, size_t offset);

static inline rf_span rf_search_passage_span(const rf_search *search, int passage)
{
    rf_unit_range units = search->segments->passages.items[passage];
    return (rf_span){search->segments->units.items[units.first].span.start,
                     search->segments->units.items[units.end - 1].span.end};
}

/* A short text, or a share of a long one, whichever is more. */
static inline size_t rf_search_allowance(const rf_search *search, size_t min_bytes, double share)
{
    size_t n_bytes = (size_t)(share * (double)search->text.n);
    return n_bytes > min_bytes ? n_bytes : min_bytes;
}

/* The steps. The first chooses the anchors. */
bool rf_mark_relevant(rf_search *search, rf_error *err);
bool rf_mark_sections(rf_search *search, rf_error *err);
void rf_mark_extents(rf_search *search);
void rf_mark_quoted_lines(rf_search *search);
bool rf_mark_symbols(rf_search *search, rf_error *err);
void rf_mark_extremes(rf_search *search, rf_unit_range run);
bool rf_mark_asides(rf_search *search, rf_error *err);

/* Whether the scorers are sure that some passage answers the question. */
static inline bool rf_search_is_confident(const rf_search *search)
{
    return search->scores->confidence >= 0.7f;
}
