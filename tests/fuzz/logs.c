/* Log templates and summaries. Input: a byte for the budget, a line with the question, and lines that each begin with a
 * byte that says how many times they repeat. In a line, \1 stands for the repeat's number, \2 for a word made from that
 * number, and \3 for a long stretch of text. */
#include <stdio.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "compress/log_summary.h"
#include "compress/select.h"
#include "fuzz.h"

enum { MAX_LOG_BYTES = 5000, MAX_LINES = 200, MAX_REPEATS = 64, STRETCH_CHARACTERS = 200 };

static rf_error err;

static void put_line(rf_buf *out, rf_str line, unsigned number)
{
    for (size_t i = 0; i < line.n && out->n < MAX_LOG_BYTES; i++) {
        if (line.p[i] == 1)
            rf_buf_printf(out, "%u", number);
        else if (line.p[i] == 2)
            rf_buf_printf(out, "%c%c", 'a' + number / 8, 'a' + number % 8);
        else if (line.p[i] != 3)
            rf_buf_putc(out, line.p[i]);
        for (int k = 0; line.p[i] == 3 && k < STRETCH_CHARACTERS; k++)
            rf_buf_puts(out, "\xE4\xB8\x96");
    }
}

/* Valid UTF-8, in an allocation of its exact size so that the sanitizer sees any overrun. */
static rf_str expand(rf_str input, const char *line_end)
{
    rf_buf bytes = {0}, text = {0};
    for (int n_lines = 0; input.n && n_lines < MAX_LINES;) {
        unsigned n_repeats = 1 + rf_fuzz_byte(&input) % MAX_REPEATS;
        rf_str line = rf_fuzz_field(&input, '\n');
        for (unsigned i = 0; i < n_repeats && bytes.n < MAX_LOG_BYTES; i++, n_lines++) {
            rf_buf_puts(&bytes, n_lines ? line_end : "");
            put_line(&bytes, line, i);
        }
    }
    rf_utf8_repair(&text, rf_buf_str(&bytes));
    rf_str exact = {memcpy(malloc(RF_MAX(text.n, 1)), rf_buf_str(&text).p, text.n), text.n};
    rf_buf_free(&bytes);
    rf_buf_free(&text);
    return exact;
}

static void check_templates(const rf_log_templates *log)
{
    size_t at = 0, n_lines = 0;
    for (int i = 0; i < (int)log->lines.n; at = log->lines.items[i++].span.end) {
        const rf_log_line *line = &log->lines.items[i];
        const rf_log_template *t = &log->templates.items[line->template];
        assert(line->span.start == at && line->span.end > at && t->first_line <= i && i <= t->last_line);
        if (i > 0 && rf_str_equal(rf_log_line_text(log, i - 1), rf_log_line_text(log, i)))
            assert(line[-1].template == line->template && !line->has_new_words);
    }
    for (size_t i = 0; i < log->templates.n; i++)
        n_lines += log->templates.items[i].n_lines;
    assert(at == log->text.n && n_lines == log->lines.n);
}

/* The spans are ascending, and fit the budget with their markers. */
static void check_kept(rf_str text, const rf_spans *kept, size_t max_bytes)
{
    for (size_t i = 0; i < kept->n; i++) {
        rf_span span = kept->items[i];
        assert(span.start < span.end && span.end <= text.n && (i == 0 || span.start > kept->items[i - 1].end));
        assert((span.start == 0 || text.p[span.start - 1] == '\n') && rf_utf8_floor(text, span.end) == span.end);
    }
    size_t n_bytes = 0;
    for (size_t i = 0; i < kept->n; i++)
        n_bytes += kept->items[i].end - kept->items[i].start + strlen("[...]\n");
    assert(n_bytes <= max_bytes);
}

static bool keeps_line(const rf_spans *kept, rf_span line)
{
    for (size_t i = 0; i < kept->n; i++)
        if (kept->items[i].start <= line.start && line.start < kept->items[i].end)
            return true;
    return false;
}

/* The note's total is right, and its rows add up to that. */
static void check_note(const rf_log_templates *log, const rf_spans *kept)
{
    long n_omitted = 0;
    for (size_t i = 0; i < log->lines.n; i++)
        n_omitted += !keeps_line(kept, log->lines.items[i].span);
    rf_buf note = {0};
    assert(rf_log_describe_omitted(&note, log, kept, &err) && rf_utf8_valid_prefix(rf_buf_str(&note)) == note.n);
    rf_str rows = rf_buf_str(&note);
    assert(note.p && strtol(note.p + 1, NULL, 10) == n_omitted);
    rf_fuzz_field(&rows, '\n');
    while (rows.n)
        n_omitted -= strtol(rf_fuzz_field(&rows, '\n').p, NULL, 10);
    assert(n_omitted == 0);
    rf_buf_free(&note);
}

static void check_summary(const rf_log_templates *log, rf_str question, size_t budget_bytes)
{
    rf_spans kept = {0};
    bool is_complete;
    assert(rf_log_select(log, question, budget_bytes, &kept, &is_complete, &err));
    check_kept(log->text, &kept, budget_bytes);
    check_note(log, &kept);
    for (size_t i = 0; is_complete && i < log->templates.n; i++)
        assert(keeps_line(&kept, log->lines.items[log->templates.items[i].first_line].span));
    assert(rf_log_select_keyed(log, question, budget_bytes, &kept, &err));
    check_kept(log->text, &kept, budget_bytes);
    free(kept.items);
}

static void check_crlf(const rf_log_templates *log, rf_str input)
{
    rf_log_templates again = {0};
    rf_str text = expand(input, "\r\n");
    assert(rf_log_templates_find(&again, text, &err));
    for (size_t i = 0; text.n < MAX_LOG_BYTES && i < log->lines.n; i++)
        assert(again.lines.items[i].template == log->lines.items[i].template);
    rf_log_templates_free(&again);
    free((char *)text.p);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_str input = {(const char *)bytes, n_bytes};
    size_t share = rf_fuzz_byte(&input);
    rf_str question = rf_fuzz_field(&input, '\n'), text = expand(input, "\n");
    rf_log_templates log = {0};
    assert(rf_log_templates_find(&log, text, &err));
    check_templates(&log);
    assert(!rf_log_is_repetitive(&log) || log.templates.n < log.lines.n);
    check_summary(&log, question, text.n * share / 200);
    if (share % 4 == 0)
        check_crlf(&log, input);
    rf_log_templates_free(&log);
    free((char *)text.p);
    return 0;
}
