/* extents.c: how far the evidence at an anchor reaches: to the end of its list or function, and over the lines that
 * follow it. Those often share no word with the question. */
#include "base/macros.h"
#include "base/regex.h"
#include "compress/evidence/search.h"
#include "compress/segment/lines.h"

enum {
    N_ANCHORS_WITH_CONTEXT = 3,
    FOLLOWING_BYTES = 600, /* after the best anchor, and after any that is too short to be more than a marker */
    MARKER_BYTES = 120,
    MAX_BLOCK_BYTES = 8000,    /* a longer function or class is not kept whole for one match in it */
    MAX_SIBLINGS_BYTES = 4000, /* a longer list is kept whole only if its introduction matches */
    UNMARKED_ITEM_BYTES = 240, /* after a colon, lines up to this length are items even without a bullet */
};

static bool is_list_item(rf_str line)
{
    static rf_builtin_regex bullet = {
        .source = "^(?:(?:[-*+–—]|[(\\[]?(?:\\d{1,3}(?:\\.\\d+)*|\\p{L}|[ivx]{2,5})[.)\\]]|\\d+(?:\\.\\d+)+)\\s|"
                  "[•◦▪‣·・●○■□①-⑳]|（.{1,3}）|[\\d一二三四五六七八九十]{1,3}、)"};
    return rf_builtin_regex_in(&bullet, rf_str_trim(line));
}

static bool ends_in_colon(rf_str line)
{
    line = rf_str_trim(line);
    return rf_str_ends(line, ":") || rf_str_ends(line, "：") || rf_str_ends(line, ":**");
}

/* Where the list ends whose first item would be at `at`; `at` if there is none. */
static size_t list_end(rf_str text, size_t at, rf_str introduction)
{
    size_t end = at;
    size_t indent = rf_line_indent(introduction) + 1; /* a line that is indented further continues the last item */
    bool unmarked = ends_in_colon(introduction), after_blank = true;
    int n_items = 0;
    while (at < text.n) {
        rf_str line = rf_line_at(text, at);
        at += line.n;
        if (rf_line_blank(line)) {
            after_blank = true;
            continue;
        }
        if (rf_line_heading_level(line))
            break;
        bool is_item = is_list_item(line);
        bool continues_item = n_items && ((!after_blank && !unmarked) || rf_line_indent(line) > indent);
        bool is_unmarked_item = unmarked && (!n_items || line.n <= UNMARKED_ITEM_BYTES);
        if (!is_item && !continues_item && !is_unmarked_item)
            break;
        if (is_item) {
            unmarked = false;
            indent = rf_line_indent(line) + 1;
        }
        after_blank = false;
        n_items++;
        end = at;
    }
    return end;
}

static bool overlaps_anchor(const rf_search *search, rf_span span)
{
    for (int i = 0; i < search->n_anchors; i++) {
        rf_span anchor = rf_search_passage_span(search, search->anchors[i]);
        if (anchor.start < span.end && span.start < anchor.end)
            return true;
    }
    return false;
}

static bool is_prose_at(const rf_search *search, size_t offset)
{
    int unit = rf_search_unit_at(search, offset);
    rf_block_kind kind = search->segments->units.items[unit].kind;
    return kind == RF_BLOCK_PROSE || kind == RF_BLOCK_HEADING;
}

/* Every line is tried as an introduction, so a list inside a long list is found too. */
static void mark_lists(rf_search *search)
{
    rf_str text = search->text;
    size_t outer_end = 0, marked_end = 0;
    for (size_t at = 0; at < text.n;) {
        rf_str line = rf_line_at(text, at);
        rf_span introduction = {at, at + line.n};
        at += line.n;
        if (at <= marked_end || rf_line_blank(line) || !is_prose_at(search, introduction.start))
            continue;
        bool matches = overlaps_anchor(search, introduction);
        if (at <= outer_end && !(matches && ends_in_colon(line)))
            continue;
        rf_span items = {at, list_end(text, at, line)};
        outer_end = RF_MAX(outer_end, items.end);
        if (items.end == items.start)
            continue;
        if (matches || (items.end - items.start <= MAX_SIBLINGS_BYTES && overlaps_anchor(search, items))) {
            rf_mark_span(search, (rf_span){introduction.end - 1, items.end}, RF_REASON_LIST);
            marked_end = items.end;
        }
    }
}

static size_t line_start(rf_str text, size_t at)
{
    const char *newline = at ? memrchr(text.p, '\n', at) : NULL;
    return newline ? (size_t)(newline - text.p) + 1 : 0;
}

/* Braces and preprocessor lines stand as far left as a function's first line, but are part of it. */
static bool is_layout_only(rf_str line)
{
    rf_str words = rf_str_trim(line);
    return !words.n || rf_is_one_of(words.p[0], "{})]") || rf_str_starts(words, "#if") || rf_str_starts(words, "#e") ||
           rf_str_is(words, "end");
}

/* The line at `start` with all that is indented under it. It stops looking once it is longer than `max_bytes`. */
static rf_span indented_block(rf_str text, size_t start, size_t max_bytes)
{
    rf_str head = rf_line_at(text, start);
    size_t end = start + head.n;
    while (end < text.n && end - start <= max_bytes) {
        rf_str line = rf_line_at(text, end);
        if (!is_layout_only(line) && rf_line_indent(line) <= rf_line_indent(head))
            break;
        end += line.n;
    }
    return (rf_span){start, end};
}

/* Marks the largest indented block around `offset` that is not too long: a function, or an entry of a manual. */
static void mark_block(rf_search *search, size_t offset, size_t max_bytes)
{
    rf_str text = search->text;
    size_t indent = SIZE_MAX;
    for (size_t at = line_start(text, offset); indent > 0 && offset - at <= max_bytes; at = line_start(text, at - 1)) {
        rf_str line = rf_line_at(text, at);
        if (!is_layout_only(line) && rf_line_indent(line) < indent) {
            indent = rf_line_indent(line);
            rf_span block = indented_block(text, at, max_bytes);
            if (block.end - block.start > max_bytes)
                return;
            rf_mark_span(search, block, RF_REASON_CONTEXT);
        }
        if (at == 0)
            return;
    }
}

/* An answer often follows the heading, comment or question that matches. */
static void mark_context(rf_search *search, int rank)
{
    int passage = search->anchors[rank];
    rf_unit_range units = search->segments->passages.items[passage];
    rf_span span = rf_search_passage_span(search, passage);
    rf_str words = rf_str_trim(rf_str_slice(search->text, span.start, span.end));
    bool is_marker = words.n <= MARKER_BYTES && (!rf_line_ends_sentence(words) || rf_str_ends(words, "?"));
    size_t n_following = rank == 0 || is_marker ? FOLLOWING_BYTES : 0;
    rf_mark_span(search, (rf_span){span.start, RF_MIN(span.end + n_following, search->text.n)}, RF_REASON_CONTEXT);
    if (passage > 0 && !search->segments->units.items[units.first].opens_block)
        rf_mark_units(search, search->segments->passages.items[passage - 1], RF_REASON_CONTEXT);
    size_t max_bytes = rank == 0 ? MAX_BLOCK_BYTES : MAX_BLOCK_BYTES / 2;
    mark_block(search, span.start, max_bytes);
    mark_block(search, (size_t)(words.p + words.n - search->text.p), max_bytes);
}

void rf_mark_extents(rf_search *search)
{
    for (int rank = 0; rank < RF_MIN(search->n_anchors, N_ANCHORS_WITH_CONTEXT); rank++)
        mark_context(search, rank);
    mark_lists(search);
}
