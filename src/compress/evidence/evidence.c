#include "compress/evidence/evidence.h"

#include "base/macros.h"
#include "compress/evidence/search.h"

/* If the evidence is more than this share of the text, the answer is not in a few places. */
static const double MAX_FOCUSED_SHARE = 0.75;

static const struct {
    const char *name;
    const char *description; /* NULL if it is too minor for a report */
} REASONS[RF_N_REASONS] = {
    [RF_REASON_NONE] = {"", NULL},
    [RF_REASON_RECORDS] = {"records", "whole tables or lists of records"},
    [RF_REASON_MARGIN] = {"margin", NULL},
    [RF_REASON_EDGE] = {"edge", NULL},
    [RF_REASON_ASIDE] = {"aside", NULL},
    [RF_REASON_CONTEXT] = {"context", NULL},
    [RF_REASON_HOP] = {"hop", "those that they refer to"},
    [RF_REASON_MATCH] = {"match", "the passages that match the question"},
    [RF_REASON_LIST] = {"list", "a whole list"},
    [RF_REASON_TURN] = {"turn", "the replies to earlier questions like it"},
    [RF_REASON_SECTION] = {"section", "a whole section"},
    [RF_REASON_KEY] = {"key", "the records that the question names"},
};

static const struct {
    const char *name, *objection;
} VERDICTS[RF_N_VERDICTS] = {
    [RF_VERDICT_UNKNOWN] = {"unknown", NULL},
    [RF_VERDICT_FOCUSED] = {"focused", NULL},
    [RF_VERDICT_FLAT] = {"flat", "no part of the text stands out for this question"},
    [RF_VERDICT_SPREAD] = {"spread", "most of the text may matter to this question"},
    [RF_VERDICT_RECORDS] = {"records", "the text is records, and the answer may depend on every one"},
    [RF_VERDICT_WHOLE] = {"whole", "the question is about the whole text"},
};

const char *rf_reason_name(rf_reason reason)
{
    return REASONS[reason].name;
}

const char *rf_verdict_name(rf_verdict verdict)
{
    return VERDICTS[verdict].name;
}

const char *rf_verdict_objection(rf_verdict verdict)
{
    return VERDICTS[verdict].objection;
}

void rf_evidence_describe(rf_buf *out, const rf_scores *scores)
{
    static const rf_reason order[] = {RF_REASON_MATCH,   RF_REASON_HOP,  RF_REASON_KEY,    RF_REASON_TURN,
                                      RF_REASON_SECTION, RF_REASON_LIST, RF_REASON_RECORDS};
    bool present[RF_N_REASONS] = {0};
    for (int i = 0; i < scores->n_units; i++)
        present[scores->units[i].reason] = true;
    present[RF_REASON_MATCH] |= present[RF_REASON_HOP] || !present[RF_REASON_KEY];
    for (size_t i = 0; i < RF_COUNT(order); i++)
        if (present[order[i]])
            rf_buf_printf(out, "%s, ", REASONS[order[i]].description);
    rf_buf_puts(out, "and some context");
}

void rf_mark_units(rf_search *search, rf_unit_range units, rf_reason reason)
{
    for (int i = units.first; i < units.end; i++)
        search->scores->units[i].reason = RF_MAX(search->scores->units[i].reason, reason);
}

int rf_search_unit_at(const rf_search *search, size_t offset)
{
    int low = 0, high = (int)search->segments->units.n - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (search->segments->units.items[middle].span.end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void rf_mark_span(rf_search *search, rf_span span, rf_reason reason)
{
    if (span.start >= span.end)
        return;
    rf_unit_range units = {rf_search_unit_at(search, span.start), rf_search_unit_at(search, span.end - 1) + 1};
    rf_mark_units(search, units, reason);
}

static bool is_anchored_in(const rf_search *search, int anchor, rf_unit_range run)
{
    rf_unit_range passage = search->segments->passages.items[search->anchors[anchor]];
    return passage.first < run.end && run.first < passage.end;
}

static bool has_anchor(const rf_search *search, rf_unit_range run)
{
    for (int i = 0; i < search->n_anchors; i++)
        if (is_anchored_in(search, i, run))
            return true;
    return false;
}

/* Records without a key can be dropped only if they are a small part of a text whose answer is clearly elsewhere. */
static bool can_drop_run(const rf_search *search, rf_unit_range run)
{
    size_t n_bytes = rf_segments_text(search->segments, run.first, run.end).n;
    return rf_search_is_confident(search) && n_bytes < search->text.n / 4 && !has_anchor(search, run);
}

/* All records resemble the one that is asked for, so beside a key their scores say nothing. */
static void forget_scores(rf_search *search, rf_unit_range run)
{
    for (int i = run.first; i < run.end; i++)
        search->scores->units[i].reason = RF_REASON_NONE;
    int n_left = 0;
    for (int i = 0; i < search->n_anchors; i++)
        if (!is_anchored_in(search, i, run))
            search->anchors[n_left++] = search->anchors[i];
    search->n_anchors = n_left;
}

/* A record may go on in the next units. In a log, an entry's cause and effects stand around it. */
static void mark_around(rf_search *search, int unit, rf_unit_range run)
{
    static const int n_neighbours[] = {[RF_BLOCK_PROSE] = 2, [RF_BLOCK_HEADING] = 2, [RF_BLOCK_CODE] = 3,
                                       [RF_BLOCK_TABLE] = 0, [RF_BLOCK_JSON] = 2,    [RF_BLOCK_LOG] = 15};
    const rf_segment *units = search->segments->units.items;
    int n = n_neighbours[units[unit].kind];
    rf_unit_range around = {RF_MAX(unit - n, run.first), RF_MIN(unit + n + 1, run.end)};
    while (units[unit].kind == RF_BLOCK_JSON && around.end < run.end && units[around.end].needs >= unit)
        around.end++;
    rf_mark_units(search, around, RF_REASON_CONTEXT);
}

static void mark_picked(rf_search *search, rf_unit_range run)
{
    for (int i = run.first; i < run.end; i++)
        if (search->records.picked[i]) {
            rf_mark_units(search, (rf_unit_range){i, i + 1}, RF_REASON_KEY);
            mark_around(search, i, run);
        }
}

static void mark_records(rf_search *search)
{
    for (size_t i = 0; i < search->records.runs.n; i++) {
        rf_record_run run = search->records.runs.items[i];
        if (run.keyed) {
            forget_scores(search, run.units);
            mark_around(search, run.units.end - 1, run.units); /* a total, or how a log ends */
            rf_mark_extremes(search, run.units);
        } else if (!can_drop_run(search, run.units)) {
            rf_mark_units(search, run.units, RF_REASON_RECORDS);
        }
        mark_picked(search, run.units);
    }
}

static rf_verdict decide_verdict(const rf_search *search)
{
    const rf_scores *scores = search->scores;
    size_t n_marked_bytes = 0;
    bool names_a_place = false;
    for (int i = 0; i < scores->n_units; i++) {
        rf_reason reason = scores->units[i].reason;
        n_marked_bytes += reason == RF_REASON_NONE ? 0 : rf_segments_unit(search->segments, i).n;
        names_a_place |= reason == RF_REASON_KEY;
    }
    if (rf_records_dominate(&search->records, search->segments))
        return RF_VERDICT_RECORDS;
    if (scores->flat && !names_a_place && !search->names_section)
        return RF_VERDICT_FLAT;
    if ((double)n_marked_bytes > MAX_FOCUSED_SHARE * (double)search->text.n)
        return RF_VERDICT_SPREAD;
    return RF_VERDICT_FOCUSED;
}

bool rf_evidence_mark(rf_scores *scores, const rf_signal_results *results, rf_str question, rf_error *err)
{
    scores->verdict = RF_VERDICT_FLAT;
    if (!scores->n_units)
        return true;
    rf_search search = {scores, results, results->segments, rf_buf_str(&results->segments->clean.text),
                        .question = question};
    bool ok = rf_records_find(&search.records, search.segments, question, err) && rf_mark_relevant(&search, err);
    if (ok) {
        mark_records(&search);
        rf_mark_extents(&search);
        rf_mark_quoted_lines(&search);
        ok = rf_mark_symbols(&search, err) && rf_mark_sections(&search, err) && rf_mark_asides(&search, err);
    }
    if (ok)
        scores->verdict = decide_verdict(&search);
    rf_records_free(&search.records);
    return ok;
}
