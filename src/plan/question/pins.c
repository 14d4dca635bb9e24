#include "plan/question/pins.h"

#include <stdio.h>

#include "base/regex.h"
#include "base/utf8.h"
#include "plan/question/layout.h"

enum {
    NEARBY_BYTES = 200,    /* so much on either side of a request stays with it, */
    PARAGRAPH_BYTES = 600, /* and so much of its own paragraph */
};

/* The paragraph beyond `span`, or the rest of its own, if that ends within a request's length. Otherwise empty. */
static rf_span paragraph_beside(rf_str text, rf_span span, int direction)
{
    rf_span paragraph = rf_layout_row_beside(text, span, direction);
    for (rf_span row = paragraph; row.end; paragraph = rf_span_joined(paragraph, row)) {
        rf_span all = rf_span_joined(span, paragraph);
        if (all.end - all.start > RF_QUESTION_BYTES)
            break;
        row = rf_layout_row_beside(text, paragraph, direction);
        if (!row.end || !rf_layout_shares_paragraph(text, row, direction))
            return paragraph;
    }
    return (rf_span){0};
}

/* Extends a request over its paragraph, and over further ones that are in the user's own voice. */
static rf_span with_own_words(rf_str text, rf_span span, int direction)
{
    static rf_builtin_regex own_voice = {.source =
                                             "\\b(?:(?-i:I)(?= [a-z]|['’])|my|please|your answer)\\b|"
                                             "^\\W*(?:rules|instructions|constraints|requirements|guidelines)\\W*\\n"};
    for (rf_span next; (next = paragraph_beside(text, span, direction)).end; span = rf_span_joined(span, next)) {
        rf_str words = rf_str_slice(text, next.start, next.end);
        if (!rf_layout_shares_paragraph(text, next, direction) && !rf_builtin_regex_in(&own_voice, words) &&
            !rf_intent_is_manner(rf_str_slice(words, 0, rf_sentence_end(words, 0))))
            break;
    }
    return span;
}

/* `span` with the rows on either side that may belong to it: the rest of a short paragraph, and a few more. */
static rf_span with_surroundings(rf_str text, rf_span span)
{
    rf_span all = span;
    for (int direction = -1; direction <= 1; direction += 2) {
        bool together = true;
        for (rf_span row, side = span; (row = rf_layout_row_beside(text, side, direction)).end;
             all = rf_span_joined(all, side)) {
            together &= rf_layout_shares_paragraph(text, row, direction);
            size_t reach = direction < 0 ? span.start - row.start : row.end - span.end;
            if (reach > (together && row.end - row.start <= RF_EDGE_BYTES ? PARAGRAPH_BYTES : NEARBY_BYTES))
                break;
            side = rf_span_joined(side, row);
        }
    }
    return all;
}

bool rf_pin_request(rf_passages *pins, const rf_chat *chat, const rf_candidate *request, rf_error *err)
{
    rf_str text = chat->messages[request->passage.message].content;
    rf_span span = request->line.end - request->line.start <= RF_QUESTION_BYTES ? request->line : request->passage.span;
    rf_span around = with_surroundings(text, span);
    int outward = span.start < text.n - span.end ? -1 : 1;
    if (!request->is_like_many && !request->is_weak)
        around = rf_span_joined(around, with_own_words(text, with_own_words(text, span, outward), -outward));
    return rf_passages_add(pins, request->passage.message, span.start < RF_EDGE_BYTES ? 0 : around.start,
                           text.n - span.start <= RF_QUESTION_BYTES ? text.n : around.end, err);
}

bool rf_pin_edges(rf_passages *pins, rf_str text, int message, rf_error *err)
{
    rf_span body = rf_layout_body(text), first = rf_layout_next_line(text, 0);
    const char *last_break = body.end ? memrchr(text.p, '\n', body.end) : NULL;
    size_t last = last_break ? last_break - text.p + 1 : 0;
    return (first.end > RF_EDGE_BYTES || rf_passages_add(pins, message, 0, first.end, err)) &&
           (text.n - last > RF_EDGE_BYTES || rf_passages_add(pins, message, last, text.n, err));
}

/* Whether the `rule` in `row` is exactly as wide as the line just above it, which makes that line a heading. A line
 * that ends with a colon is a paste's label, whatever its width. */
static bool underlines_heading(rf_str text, rf_span row, rf_str rule)
{
    rf_span above = rf_layout_row_beside(text, row, -1);
    if (!strchr("-=~", rule.p[0]) || !above.end || !rf_layout_shares_paragraph(text, above, -1))
        return false;
    rf_str title = rf_str_trim(rf_str_slice(text, above.start, above.end));
    return rf_utf8_length(title) == rule.n && title.p[title.n - 1] != ':';
}

/* Where the paste that `row` opens ends, if `row` is a tag, or a fence or rule that comes just once more. Otherwise 0.
 */
static size_t end_of_frame(rf_str text, rf_span row)
{
    static rf_builtin_regex tag = {.source = "^<\\w{1,30}(?=(?: [^<>]*)?>$)"},
                            fence = {.source = "^(?:`{3,}|~{3,}|\"{3}|'{3}|-{3,}|={3,})(?=\\w*$)"};
    rf_str words = rf_str_trim(rf_str_slice(text, row.start, row.end));
    size_t n = rf_builtin_regex_end(&tag, words), last = 0;
    if (n != RF_NOT_FOUND) {
        char closing[40];
        snprintf(closing, sizeof closing, "</%.*s>", (int)n - 1, words.p + 1);
        for (size_t at = row.end; (at = rf_str_find(text, rf_cstr(closing), at)) != RF_NOT_FOUND; at++)
            last = at;
        return last;
    }
    words.n = rf_builtin_regex_end(&fence, words);
    if (words.n == RF_NOT_FOUND || underlines_heading(text, row, words))
        return 0;
    last = rf_str_find(text, words, row.end);
    if (last == RF_NOT_FOUND || rf_str_find(text, words, last + words.n) != RF_NOT_FOUND)
        return 0;
    return last;
}

bool rf_pin_frame(rf_passages *pins, rf_str text, int message, rf_error *err)
{
    enum { MAX_ROWS = 64 };
    rf_span row = {0};
    for (int i = 0; i < MAX_ROWS; i++) {
        row = rf_layout_row_beside(text, row, 1);
        if (!row.end || row.end > RF_QUESTION_BYTES)
            break;
        size_t end = end_of_frame(text, row);
        if (end && text.n - end <= RF_QUESTION_BYTES)
            return rf_passages_add(pins, message, 0, row.end, err) && rf_passages_add(pins, message, end, text.n, err);
    }
    return true;
}
