#include "compress/select.h"

#include <limits.h>

#include "base/macros.h"

#define MARKER "[...]"

enum { MARKER_TOKENS = 3 }; /* with the space or line end after it */

typedef struct {
    float score;
    int unit;
} ranked;

typedef struct {
    const rf_unit *units;
    int n_units;
    ranked *order; /* best first */
    bool *kept;
    int64_t n_tokens; /* of what is kept, with a marker for each gap */
} selection;

static int compare_ranked(const void *a, const void *b)
{
    const ranked *x = a, *y = b;
    if (x->score != y->score)
        return x->score < y->score ? 1 : -1;
    return x->unit - y->unit;
}

static bool begin_selection(selection *s, const rf_scores *scores, rf_error *err)
{
    *s = (selection){scores->units, scores->n_units, .n_tokens = MARKER_TOKENS};
    s->order = rf_alloc(s->n_units, sizeof *s->order, err);
    s->kept = rf_alloc(s->n_units, sizeof *s->kept, err);
    if (!s->order || !s->kept)
        return false;
    for (int i = 0; i < s->n_units; i++)
        s->order[i] = (ranked){s->units[i].score, i};
    qsort(s->order, s->n_units, sizeof *s->order, compare_ranked);
    return true;
}

/* Turns the selection into spans if all went well, and frees it. */
static bool end_selection(selection *s, bool ok, rf_spans *spans, rf_error *err)
{
    spans->n = 0;
    for (int i = 0; ok && i < s->n_units; i++) {
        if (s->kept[i] && i && s->kept[i - 1])
            spans->items[spans->n - 1].end = s->units[i].span.end;
        else if (s->kept[i])
            ok = rf_array_push(spans, s->units[i].span, err);
    }
    free(s->order);
    free(s->kept);
    return ok;
}

/* Keeping a unit splits a gap in two, shortens it, or closes it. */
static void set_kept(selection *s, int unit, bool kept)
{
    int n_more_gaps = 1 - (unit == 0 || s->kept[unit - 1]) - (unit + 1 == s->n_units || s->kept[unit + 1]);
    int cost = s->units[unit].n_tokens + n_more_gaps * MARKER_TOKENS;
    s->n_tokens += kept ? cost : -cost;
    s->kept[unit] = kept;
}

/* Keeps the unit and those that it needs, or none of them if they do not fit. */
static void try_unit(selection *s, int unit, int budget_tokens)
{
    int n_added = 0;
    for (int i = unit; i >= 0 && !s->kept[i]; i = s->units[i].needs, n_added++)
        set_kept(s, i, true);
    if (s->n_tokens > budget_tokens)
        for (int i = unit; n_added--; i = s->units[i].needs)
            set_kept(s, i, false);
}

static int first_unit_after(const selection *s, size_t offset)
{
    int low = 0, high = s->n_units;
    while (low < high) {
        int middle = (low + high) / 2;
        if (s->units[middle].span.end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void keep_overlapping(selection *s, rf_span span)
{
    for (int i = first_unit_after(s, span.start); i < s->n_units && s->units[i].span.start < span.end; i++)
        if (!s->kept[i] && span.start < span.end)
            set_kept(s, i, true);
}

static void keep_pins(selection *s, const rf_spans *pins)
{
    for (size_t i = 0; pins && i < pins->n; i++)
        keep_overlapping(s, pins->items[i]);
}

/* Tries the units whose reason is at least `weakest`, best first. */
static void try_units(selection *s, rf_reason weakest, int budget_tokens)
{
    for (int rank = 0; rank < s->n_units; rank++)
        if (s->units[s->order[rank].unit].reason >= weakest)
            try_unit(s, s->order[rank].unit, budget_tokens);
}

static int64_t count_tokens(const selection *s, rf_reason weakest)
{
    int64_t n_tokens = 0;
    for (int i = 0; i < s->n_units; i++)
        n_tokens += s->units[i].reason >= weakest ? s->units[i].n_tokens : 0;
    return n_tokens;
}

/* A reply, section or record that the question points to may score low, so it comes first. If it cannot be kept whole,
 * it gets only half the budget. */
static void try_in_order(selection *s, rf_reason weakest, int budget_tokens)
{
    bool fits_whole = count_tokens(s, RF_REASON_TURN) <= budget_tokens - budget_tokens / 8;
    try_units(s, RF_REASON_TURN, fits_whole ? budget_tokens : budget_tokens / 2);
    try_units(s, weakest, budget_tokens);
}

bool rf_select(const rf_scores *scores, int budget_tokens, const rf_spans *pins, rf_spans *kept, rf_error *err)
{
    selection s;
    bool ok = begin_selection(&s, scores, err);
    if (ok) {
        if (budget_tokens >= scores->n_tokens)
            keep_overlapping(&s, (rf_span){0, scores->text.n});
        keep_pins(&s, pins);
        try_in_order(&s, RF_REASON_NONE, budget_tokens);
    }
    return end_selection(&s, ok, kept, err);
}

bool rf_select_evidence(const rf_scores *scores, int max_tokens, const rf_spans *pins, rf_spans *kept, rf_error *err)
{
    selection s;
    bool ok = begin_selection(&s, scores, err);
    if (ok) {
        keep_pins(&s, pins);
        try_in_order(&s, RF_REASON_RECORDS, max_tokens);
    }
    return end_selection(&s, ok, kept, err);
}

bool rf_select_default(const rf_scores *scores, double keep, rf_spans *kept, rf_error *err)
{
    if (!keep && scores->verdict == RF_VERDICT_FOCUSED)
        return rf_select_evidence(scores, INT_MAX, NULL, kept, err);
    if (!keep)
        keep = scores->verdict == RF_VERDICT_UNKNOWN ? RF_KEEP_WITHOUT_EVIDENCE : 1;
    return rf_select(scores, (int)(keep * scores->n_tokens), NULL, kept, err);
}

/* Blank space at a unit's edges does not count. */
static bool is_served(const rf_scores *scores, const rf_spans *served, int unit)
{
    rf_span span = scores->units[unit].span;
    rf_str words = rf_str_trim(rf_str_slice(scores->text, span.start, span.end));
    size_t start = words.p - scores->text.p;
    for (size_t i = 0; i < served->n; i++)
        if (served->items[i].start <= start && start + words.n <= served->items[i].end)
            return true;
    return words.n == 0;
}

bool rf_select_missing(const rf_scores *scores, const rf_spans *served, int max_tokens, rf_spans *missing,
                       rf_error *err)
{
    selection wanted, lacking = {0};
    bool ok = begin_selection(&wanted, scores, err) && begin_selection(&lacking, scores, err);
    bool matters = false;
    if (ok)
        try_in_order(&wanted, scores->verdict == RF_VERDICT_UNKNOWN ? RF_REASON_NONE : RF_REASON_RECORDS, max_tokens);
    for (int i = 0; ok && i < scores->n_units; i++) {
        if (!wanted.kept[i] || is_served(scores, served, i))
            continue;
        try_unit(&lacking, i, max_tokens);
        rf_reason reason = scores->units[i].reason;
        bool is_minor = reason == RF_REASON_NONE || reason == RF_REASON_MARGIN || reason == RF_REASON_ASIDE;
        matters |= !is_minor || scores->verdict == RF_VERDICT_UNKNOWN;
    }
    free(wanted.order);
    free(wanted.kept);
    ok = end_selection(&lacking, ok, missing, err);
    if (!matters)
        missing->n = 0;
    return ok;
}

bool rf_unit_kept(const rf_unit *unit, const rf_spans *kept, size_t *span)
{
    while (*span < kept->n && kept->items[*span].end <= unit->span.start)
        ++*span;
    return *span < kept->n && kept->items[*span].start <= unit->span.start;
}

int rf_kept_tokens(const rf_scores *scores, const rf_spans *kept)
{
    int n_tokens = 0;
    size_t span = 0;
    for (int i = 0; i < scores->n_units; i++)
        if (rf_unit_kept(&scores->units[i], kept, &span))
            n_tokens += scores->units[i].n_tokens;
    return n_tokens;
}

/* In the order of try_in_order. */
static bool is_tried_before(const rf_unit *a, const rf_unit *b)
{
    bool a_is_pointed_to = a->reason >= RF_REASON_TURN, b_is_pointed_to = b->reason >= RF_REASON_TURN;
    return a_is_pointed_to == b_is_pointed_to ? a->score > b->score : a_is_pointed_to;
}

rf_left_out rf_evidence_left_out(const rf_scores *scores, const rf_spans *kept)
{
    rf_left_out left_out = {0};
    const rf_unit *best = NULL;
    size_t span = 0;
    for (const rf_unit *unit = scores->units; unit < scores->units + scores->n_units; unit++) {
        if (unit->reason < RF_REASON_HOP)
            continue;
        bool is_missing = !rf_unit_kept(unit, kept, &span);
        left_out.n_tokens += is_missing ? unit->n_tokens : 0;
        left_out.has_section |= is_missing && unit->reason == RF_REASON_SECTION;
        left_out.has_key |= is_missing && unit->reason == RF_REASON_KEY;
        if (!best || is_tried_before(unit, best)) {
            best = unit;
            left_out.has_best = is_missing;
        }
    }
    return left_out;
}

/* The marker has a line to itself if the gap begins or ends with one. */
static void put_marker(rf_buf *out, rf_str text, rf_span within, rf_span gap)
{
    bool after_line = gap.start > within.start && text.p[gap.start - 1] == '\n';
    rf_buf_puts(out, MARKER);
    if (text.p[gap.end - 1] == '\n')
        rf_buf_putc(out, '\n');
    else if (gap.end < within.end)
        rf_buf_putc(out, after_line ? '\n' : ' ');
}

void rf_splice(rf_buf *out, rf_str text, rf_span within, const rf_spans *kept)
{
    size_t at = within.start;
    for (size_t i = 0; i < kept->n; i++) {
        size_t start = RF_MAX(kept->items[i].start, at), end = RF_MIN(kept->items[i].end, within.end);
        if (start >= end)
            continue;
        if (start > at)
            put_marker(out, text, within, (rf_span){at, start});
        rf_buf_put(out, rf_str_slice(text, start, end));
        at = end;
    }
    if (at < within.end)
        put_marker(out, text, within, (rf_span){at, within.end});
}
