/* sections.c: evidence that a question points to by its place: a section's number or title, or the text's two ends. */
#include "base/macros.h"
#include "base/regex.h"
#include "base/utf8.h"
#include "compress/evidence/outline.h"
#include "compress/evidence/search.h"
#include "compress/segment/lines.h"

enum {
    MAX_NUMBERS = 32,
    MAX_NAMED = 64,      /* finding each section's end reads the outline */
    MAX_RANGE = 10,      /* "3 to 5" names 4 too, */
    RANGE_GAP_BYTES = 9, /* if only a short word stands between the numbers */
    MAX_MATCHING_TITLES = 6,
    SMALL_SECTION_BYTES = 5000,
    EDGE_BYTES = 120,
    N_EDGE_TITLES = 8, /* at either end, that are tried as the first or last section */
};

static const double SMALL_SECTION_SHARE = 0.05, EDGE_SECTION_SHARE = 0.2, OUTLINE_SHARE = 0.03;
static const float CLEAR_TITLE_SCORE = 1.5f; /* standard deviations */

typedef struct {
    rf_section_number items[MAX_NUMBERS];
    int n;
} number_list;

static void add_number(number_list *numbers, rf_section_number number)
{
    if (numbers->n < MAX_NUMBERS)
        numbers->items[numbers->n++] = number;
}

static void add_numbers_between(number_list *numbers, rf_section_number from, rf_section_number to)
{
    int last = from.n_parts - 1;
    if (to.n_parts != from.n_parts || to.parts[last] - from.parts[last] > MAX_RANGE)
        return;
    while (++from.parts[last] < to.parts[last])
        add_number(numbers, from);
}

static bool is_ascii_word_byte(char c)
{
    return !(c & 0x80) && (rf_is_letter(c) || rf_is_digit(c));
}

/* Any number in the question may be a section's: that needs no word of any language, and a mistake only reads more. */
static number_list numbers_in(rf_str question, bool with_words)
{
    number_list numbers = {0};
    size_t previous_end = 0;
    for (size_t at = 0; at < question.n;) {
        rf_section_number number;
        bool inside_word = at > 0 && is_ascii_word_byte(question.p[at - 1]);
        bool is_word = is_ascii_word_byte(question.p[at]) && !rf_is_digit(question.p[at]);
        size_t n_bytes =
            inside_word || (is_word && !with_words) ? 0 : rf_section_number_read(rf_str_from(question, at), &number);
        if (!n_bytes) {
            rf_utf8_next(question, &at);
            continue;
        }
        if (numbers.n && at - previous_end <= RANGE_GAP_BYTES && question.p[previous_end] != ',')
            add_numbers_between(&numbers, numbers.items[numbers.n - 1], number);
        add_number(&numbers, number);
        at += n_bytes;
        previous_end = at;
    }
    return numbers;
}

/* Section 3 includes 3.1, even in a text that has no title for 3 itself. */
static bool has_number(const number_list *numbers, rf_section_number number)
{
    for (const rf_section_number *asked = numbers->items; asked < RF_END(numbers); asked++)
        if (asked->n_parts <= number.n_parts && memcmp(asked->parts, number.parts, asked->n_parts * sizeof(int)) == 0)
            return true;
    return false;
}

static size_t length_of(rf_span span)
{
    return span.end - span.start;
}

/* Marks a section that the question names, and those on either side if it may mean one of them. */
static void mark_named(rf_search *search, const rf_outline *outline, size_t index, rf_span section)
{
    static rf_builtin_regex relative = {.source = "\\b(?:after|before|next|previous|follow\\w*|preced\\w*)\\b"};
    rf_mark_span(search, section, RF_REASON_SECTION);
    const rf_outline_entry *entry = &outline->items[index];
    if (!entry->title.n || !rf_builtin_regex_in(&relative, search->question))
        return;
    size_t start = 0, end = search->text.n;
    for (const rf_outline_entry *other = outline->items; other < RF_END(outline); other++) {
        if (!other->title.n || other->rank > entry->rank)
            continue;
        if (other < entry)
            start = other->line.start;
        if (other->line.start > section.end)
            end = RF_MIN(end, other->line.start);
    }
    rf_mark_span(search, (rf_span){start, end}, RF_REASON_CONTEXT);
}

/* "I" and "one" are seldom the number of a section. That is certain enough only in digits, or after the text's label.
 */
static bool is_clearly_named(const rf_search *search, const rf_outline_entry *entry, const number_list *in_digits)
{
    return has_number(in_digits, entry->number) || (entry->label.n && rf_has_phrase(search->question, entry->label));
}

static void mark_numbered(rf_search *search, const rf_outline *outline)
{
    number_list numbers = numbers_in(search->question, true), in_digits = numbers_in(search->question, false);
    size_t marked_end = 0;
    for (size_t i = 0, n_named = 0; i < outline->n && n_named < MAX_NAMED; i++) {
        const rf_outline_entry *entry = &outline->items[i];
        if (!has_number(&numbers, entry->number) || (entry->line.start < marked_end && !entry->title.n))
            continue;
        rf_span section = rf_outline_section(outline, i, search->text.n);
        mark_named(search, outline, i, section);
        bool has_body = entry->title.n && length_of(section) > 2 * length_of(entry->line);
        search->names_section |= has_body && is_clearly_named(search, entry, &in_digits);
        marked_end = RF_MAX(marked_end, section.end);
        n_named++;
    }
}

/* Whether the question has most of the title's terms. `scratch` is overwritten. */
static bool names_title(const rf_search *search, rf_str title, rf_terms *scratch, bool *named, rf_error *err)
{
    scratch->n = 0;
    if (!rf_terms_of(title, scratch, err))
        return false;
    *named = rf_bm25_share_asked(&search->results->words, scratch) >= 0.7f;
    return true;
}

/* A long section's title may be only the subject of a question that one of its passages answers. */
static bool mark_titled(rf_search *search, const rf_outline *outline, rf_error *err)
{
    size_t max_bytes =
        rf_search_is_confident(search) ? rf_search_allowance(search, SMALL_SECTION_BYTES, 0.25) : SIZE_MAX;
    rf_terms scratch = {0};
    bool ok = true;
    for (size_t i = 0, n_named = 0; ok && i < outline->n && n_named < MAX_NAMED; i++) {
        bool named = false;
        if (outline->items[i].title.n)
            ok = names_title(search, outline->items[i].title, &scratch, &named, err);
        if (!named)
            continue;
        rf_span section = rf_outline_section(outline, i, search->text.n);
        if (length_of(section) <= max_bytes)
            mark_named(search, outline, i, section);
        n_named++;
    }
    free(scratch.items);
    return ok;
}

/* A question may name a section in other words than its title's. Then the title is in one of the best passages. */
static void mark_anchored(rf_search *search, const rf_outline *outline)
{
    enum { N_ANCHORS = 2 };
    size_t max_bytes = rf_search_allowance(search, SMALL_SECTION_BYTES, SMALL_SECTION_SHARE);
    for (int rank = 0; rank < RF_MIN(search->n_anchors, N_ANCHORS); rank++) {
        rf_span anchor = rf_search_passage_span(search, search->anchors[rank]);
        size_t title = outline->n; /* the last one that starts before the anchor ends */
        for (size_t i = 0; i < outline->n && outline->items[i].line.start < anchor.end; i++)
            title = outline->items[i].title.n ? i : title;
        if (title == outline->n)
            continue;
        rf_span section = rf_outline_section(outline, title, search->text.n);
        if (section.end > anchor.start && length_of(section) <= max_bytes)
            rf_mark_span(search, section, RF_REASON_CONTEXT);
    }
}

static bool title_matches(const rf_search *search, const rf_outline_entry *entry)
{
    const rf_unit *unit = &search->scores->units[rf_search_unit_at(search, entry->line.end - 1)];
    return entry->title.n && unit->reason == RF_REASON_MATCH && unit->score >= CLEAR_TITLE_SCORE;
}

/* A title that matches introduces its answer. If many do, they share a word such as "Article", which says nothing. */
static void mark_under_matches(rf_search *search, const rf_outline *outline)
{
    size_t n_matching = 0;
    for (size_t i = 0; i < outline->n; i++)
        n_matching += title_matches(search, &outline->items[i]);
    if (n_matching > MAX_MATCHING_TITLES)
        return;
    size_t max_bytes = rf_search_allowance(search, SMALL_SECTION_BYTES, SMALL_SECTION_SHARE);
    for (size_t i = 0; i < outline->n; i++) {
        if (!title_matches(search, &outline->items[i]))
            continue;
        rf_span section = rf_outline_section(outline, i, search->text.n);
        if (length_of(section) <= max_bytes)
            rf_mark_span(search, section, RF_REASON_CONTEXT);
    }
}

/* The first or last section that is a small part of the text; a document's own title opens one that is not. */
static void mark_edge_section(rf_search *search, const rf_outline *outline, bool last, bool numbered)
{
    size_t max_bytes = rf_search_allowance(search, 0, EDGE_SECTION_SHARE), reached = 0;
    int n_tried = 0;
    for (size_t k = 0; k < outline->n && n_tried < N_EDGE_TITLES; k++) {
        size_t i = last ? outline->n - 1 - k : k;
        const rf_outline_entry *entry = &outline->items[i];
        if (!rf_outline_is_sure_title(entry) || (numbered && !entry->number.n_parts))
            continue;
        n_tried++;
        rf_span section = rf_outline_section(outline, i, search->text.n);
        if (section.end < reached) /* going backward, only the sections around the last one count */
            continue;
        rf_mark_span(search, entry->line, RF_REASON_EDGE);
        if (length_of(section) > max_bytes)
            continue;
        if (!rf_search_is_confident(search))
            rf_mark_span(search, section, RF_REASON_EDGE);
        if (!last)
            return;
        reached = section.end;
    }
}

/* "First" and "last" are said in too many ways to look for, so the two ends always stay, and the titles if they are
 * cheap. */
static void mark_edges(rf_search *search, const rf_outline *outline)
{
    size_t n_bytes = RF_MIN(rf_search_is_confident(search) ? EDGE_BYTES : 3 * EDGE_BYTES, search->text.n);
    rf_mark_span(search, (rf_span){0, n_bytes}, RF_REASON_EDGE);
    rf_mark_span(search, (rf_span){search->text.n - n_bytes, search->text.n}, RF_REASON_EDGE);
    for (int numbered = 0; numbered <= 1; numbered++)
        for (int last = 0; last <= 1; last++)
            mark_edge_section(search, outline, last, numbered);

    size_t n_title_bytes = 0;
    for (size_t i = 0; i < outline->n; i++)
        n_title_bytes += outline->items[i].title.n ? length_of(outline->items[i].line) : 0;
    if (n_title_bytes > rf_search_allowance(search, 0, OUTLINE_SHARE))
        return;
    for (size_t i = 0; i < outline->n; i++)
        if (outline->items[i].title.n)
            rf_mark_span(search, outline->items[i].line, RF_REASON_EDGE);
}

bool rf_mark_sections(rf_search *search, rf_error *err)
{
    rf_outline outline = {0};
    bool ok = rf_outline_make(&outline, search->segments, err);
    if (ok && search->results->signals & RF_SIGNAL(RF_WORDS))
        ok = mark_titled(search, &outline, err);
    if (ok) {
        mark_numbered(search, &outline);
        mark_anchored(search, &outline);
        mark_under_matches(search, &outline);
        mark_edges(search, &outline);
    }
    free(outline.items);
    return ok;
}
