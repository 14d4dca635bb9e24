/* quoted_lines.c: the lines around a comment, label or other short line that the question quotes.
 *
 * "Copy the 20 lines under BEGIN rates" points to text that shares no word with it. Any number in the question may be
 * that count, so the largest is taken. */

#include "base/macros.h"
#include "compress/evidence/search.h"
#include "compress/segment/lines.h"

enum { MIN_QUOTE_BYTES = 6, MAX_QUOTE_BYTES = 120, USUAL_LINES = 12, MAX_LINES = 300, MAX_LINE_BYTES = 160 };

static bool is_word_byte(char c)
{
    return rf_is_letter(c) || rf_is_digit(c);
}

/* The line without the punctuation at its ends, which a question may leave out. */
static rf_str words_of(rf_str line)
{
    while (line.n && !is_word_byte(line.p[0]))
        line = rf_str_from(line, 1);
    while (line.n && !is_word_byte(line.p[line.n - 1]))
        line.n--;
    return line;
}

static bool quotes(rf_str question, rf_str words)
{
    return words.n >= MIN_QUOTE_BYTES && words.n <= MAX_QUOTE_BYTES && rf_has_phrase(question, words);
}

/* The largest number in the question that could be a count of lines, or 0. */
static int count_in(rf_str question)
{
    int largest = 0;
    for (size_t at = 0; at < question.n; at++) {
        int n = 0;
        for (; at < question.n && rf_is_digit(question.p[at]); at++)
            n = RF_MIN(10 * n + (question.p[at] - '0'), MAX_LINES + 1);
        if (n <= MAX_LINES)
            largest = RF_MAX(largest, n);
    }
    return largest;
}

/* Blank lines are not counted, and a paragraph counts as the lines that it would fill. */
static size_t end_of_lines(rf_str text, size_t at, int n_lines)
{
    while (at < text.n && n_lines > 0) {
        rf_str line = rf_line_at(text, at);
        n_lines -= rf_line_blank(line) ? 0 : 1 + (int)(line.n / MAX_LINE_BYTES);
        at += line.n;
    }
    return at;
}

static void mark_around(rf_search *search, size_t start, size_t end)
{
    int n_asked = count_in(search->question);
    size_t last = end_of_lines(search->text, end, RF_MAX(n_asked, USUAL_LINES));
    rf_mark_span(search, (rf_span){start, last}, RF_REASON_SECTION);
    search->names_section = true;
    if (n_asked) /* they may be the lines above it */
        rf_mark_span(search, (rf_span){start - RF_MIN(start, last - end), start}, RF_REASON_CONTEXT);
}

void rf_mark_quoted_lines(rf_search *search)
{
    for (int i = 0; i < search->n_anchors; i++) {
        rf_span passage = rf_search_passage_span(search, search->anchors[i]);
        for (size_t at = passage.start; at < passage.end;) {
            rf_str line = rf_line_at(search->text, at);
            if (quotes(search->question, words_of(line))) {
                mark_around(search, at, at + line.n);
                return;
            }
            at += line.n;
        }
    }
}
