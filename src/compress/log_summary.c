#include "compress/log_summary.h"

#include <ctype.h>
#include <math.h>

#include "base/macros.h"
#include "base/regex.h"
#include "base/utf8.h"
#include "compress/segment/lines.h"
#include "compress/signals/terms.h"

enum {
    MIN_LOG_LINES = 100,
    MAX_RARE_LINES = 4, /* a template with more lines is common */
    HEAD_LINES = 5,
    TAIL_LINES = 30,
    MAX_TRACE_LINES = 40,  /* indented lines that are kept on each side of a line */
    MAX_LINE_BYTES = 1000, /* only the start of a longer line is kept, unless the question picks it out */
    MAX_KEYED_LINES = 200,
    MAX_QUESTION_TERMS = 64,
    KEY_RATIO = 20, /* a term of the question is a key if the log has this many lines for each that contains it */
    MARKER_BYTES = 8,
};

static const rf_log_template *template_of(const rf_log_templates *log, int line)
{
    return &log->templates.items[log->lines.items[line].template];
}

static bool is_common(const rf_log_template *template)
{
    return template->n_lines > MAX_RARE_LINES;
}

/* Recognising a log */

static bool has_clock_time(rf_str line)
{
    for (size_t i = 1; i + 2 < line.n; i++)
        if (line.p[i] == ':' && isdigit((unsigned char)line.p[i - 1]) && isdigit((unsigned char)line.p[i + 1]) &&
            isdigit((unsigned char)line.p[i + 2]))
            return true;
    return false;
}

static bool is_json_log_entry(rf_str line)
{
    static const char *const keys[] = {"\"level\"", "\"severity\"", "\"levelname\"",
                                       "\"msg\"",   "\"log\"",      "\"MESSAGE\""};
    for (size_t i = 0; i < RF_COUNT(keys); i++)
        if (rf_str_find(line, rf_cstr(keys[i]), 0) != RF_NOT_FOUND)
            return true;
    return false;
}

/* Rows of tables, markup, lists and formulaic prose repeat templates too, but each of their lines is content. */
static bool is_log_line(rf_str line)
{
    line = rf_str_trim(line);
    if (rf_str_starts(line, "{"))
        return is_json_log_entry(line);
    size_t n_spaces = 0, n_separators = 0;
    for (size_t i = 0; i < line.n; i++) {
        n_spaces += line.p[i] == ' ' && line.p[i - 1] != ' ';
        n_separators += line.p[i] == ',' || line.p[i] == ';' || line.p[i] == '\t' || line.p[i] == '|';
    }
    if (n_spaces < 2 || 2 * n_separators >= n_spaces || rf_str_starts(line, "|"))
        return false;
    if (has_clock_time(line))
        return true;
    bool is_markup = rf_str_starts(line, "<") || rf_str_starts(line, "- ") || rf_str_starts(line, "* ");
    bool is_sentence = rf_str_ends(line, ".") && !rf_str_ends(line, "...");
    return !is_markup && !is_sentence && !rf_str_ends(line, ";") && !rf_str_ends(line, ",");
}

/* The table that the line is the header of. A log that was exported as a table does not count, nor does one whose lines
 * all have the same separators. */
static rf_table table_headed_by(const rf_log_templates *log, int line)
{
    static rf_builtin_regex log_column = {.source = "\\b(?:(?:log_?)?level(?:name)?|severity)\\b"};
    if (is_common(template_of(log, line)))
        return (rf_table){0};
    rf_table table = rf_table_at(log->text, log->lines.items[line].span.start);
    if (!table.found || rf_builtin_regex_in(&log_column, rf_log_line_text(log, line)))
        return (rf_table){0};
    bool continues_rows = line > 0 && rf_row_fits(table, rf_log_line_text(log, line - 1));
    return table.separator && (table.n_separators < 2 || continues_rows) ? (rf_table){0} : table;
}

static bool is_row_of(rf_table table, rf_str line)
{
    if (table.separator)
        return rf_row_fits(table, line);
    return memchr(line.p, '|', line.n) || !(rf_line_blank(line) || rf_line_is_log(line));
}

/* The line after the table's last row. A quoted field may take a few lines, which do not look like rows. */
static int end_of_table(const rf_log_templates *log, int header, rf_table table)
{
    enum { MAX_FIELD_LINES = 8 };
    int end = header + 1, max_gap = table.separator ? MAX_FIELD_LINES : 0;
    for (int line = end; line < (int)log->lines.n && line - end <= max_gap; line++)
        if (is_row_of(table, rf_log_line_text(log, line)))
            end = line + 1;
    return end;
}

bool rf_log_is_repetitive(const rf_log_templates *log)
{
    size_t n_repeated_bytes = 0;
    for (int line = 0; line < (int)log->lines.n;) {
        rf_str text = rf_log_line_text(log, line);
        if (is_common(template_of(log, line)) && is_log_line(text))
            n_repeated_bytes += text.n;
        rf_table table = table_headed_by(log, line);
        line = table.found ? end_of_table(log, line, table) : line + 1;
    }
    return log->lines.n >= MIN_LOG_LINES && 2 * n_repeated_bytes > log->text.n;
}

/* The lines that are wanted, for each reason */

typedef enum { TAIL, HEAD, KEYED, ERRORS, EXAMPLES, RARE, N_REASONS } reason;

typedef struct {
    int line;
    double priority; /* higher goes first; among equals, the later line does */
} candidate;

typedef RF_ARRAY(candidate) candidates;

static bool add_candidate(candidates *list, int line, double priority, rf_error *err)
{
    candidate c = {line, priority};
    return rf_array_push(list, c, err);
}

static int compare_candidates(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->priority != b->priority)
        return a->priority > b->priority ? -1 : 1;
    return b->line - a->line;
}

static void sort_candidates(candidates *list)
{
    if (list->n)
        qsort(list->items, list->n, sizeof *list->items, compare_candidates);
}

static bool find_by_structure(candidates *wanted, const rf_log_templates *log, rf_error *err)
{
    int n_lines = (int)log->lines.n;
    bool ok = true;
    for (int line = 0; ok && line < n_lines; line++) {
        const rf_log_template *t = template_of(log, line);
        bool represents_template = !is_common(t) || line == t->first_line || line == t->last_line;
        bool is_distinct = represents_template || log->lines.items[line].has_new_words;
        if (line >= n_lines - TAIL_LINES)
            ok = add_candidate(&wanted[TAIL], line, line, err);
        if (ok && line < HEAD_LINES)
            ok = add_candidate(&wanted[HEAD], line, -line, err);
        if (ok && t->reports_error && is_distinct)
            ok = add_candidate(&wanted[ERRORS], line, represents_template ? -t->n_lines : -n_lines, err);
        if (ok && is_common(t) && line == t->first_line)
            ok = add_candidate(&wanted[EXAMPLES], line, t->n_lines, err);
        if (ok && !is_common(t))
            ok = add_candidate(&wanted[RARE], line, -t->n_lines, err);
    }
    return ok;
}

/* Sets bit i of matches[line] if the line has the question's term i, and counts the lines that have each term. */
static bool match_terms(uint64_t *matches, int *n_matching, const rf_log_templates *log, const rf_terms *asked,
                        rf_error *err)
{
    rf_terms terms = {0};
    bool ok = true;
    for (int line = 0; ok && line < (int)log->lines.n; line++) {
        terms.n = 0;
        ok = rf_terms_of(rf_log_line_text(log, line), &terms, err);
        for (size_t i = 0; i < asked->n; i++) {
            bool found = false;
            for (size_t j = 0; j < terms.n; j++)
                found |= terms.items[j] == asked->items[i];
            matches[line] |= (uint64_t)found << i;
            n_matching[i] += found;
        }
    }
    free(terms.items);
    return ok;
}

/* A line with a key ranks by the summed IDF of all the question's terms in it. */
static bool find_by_question(candidates *keyed, const rf_log_templates *log, rf_str question, rf_error *err)
{
    int n_lines = (int)log->lines.n, n_matching[MAX_QUESTION_TERMS] = {0};
    rf_terms asked = {0};
    uint64_t *matches = rf_alloc(n_lines, sizeof *matches, err);
    bool ok = matches && rf_terms_of(question, &asked, err);
    asked.n = RF_MIN(asked.n, MAX_QUESTION_TERMS);
    ok = ok && match_terms(matches, n_matching, log, &asked, err);
    for (int line = 0; ok && line < n_lines; line++) {
        double weight = 0;
        bool has_key = false;
        for (size_t i = 0; i < asked.n; i++)
            if (matches[line] >> i & 1) {
                weight += logf((float)n_lines / (float)n_matching[i]);
                has_key |= n_matching[i] <= n_lines / KEY_RATIO;
            }
        if (has_key)
            ok = add_candidate(keyed, line, weight, err);
    }
    sort_candidates(keyed);
    keyed->n = RF_MIN(keyed->n, MAX_KEYED_LINES);
    free(matches);
    free(asked.items);
    return ok;
}

/* Spending the budget */

typedef enum { OMITTED, CLIPPED, WHOLE } line_fate;

typedef struct {
    const rf_log_templates *log;
    unsigned char *fates; /* [lines] of line_fate */
    size_t n_bytes, limit_bytes;
    bool has_refused;
} selector;

static size_t kept_length(const rf_log_templates *log, int line, line_fate fate)
{
    rf_str text = rf_log_line_text(log, line);
    if (fate == OMITTED)
        return 0;
    return fate == CLIPPED && text.n > MAX_LINE_BYTES ? rf_utf8_floor(text, MAX_LINE_BYTES) : text.n;
}

static bool keep_line(selector *s, int line, line_fate fate)
{
    if (s->fates[line] >= fate)
        return true;
    bool joins_previous = line > 0 && s->fates[line - 1];
    bool joins_next = line + 1 < (int)s->log->lines.n && s->fates[line + 1];
    size_t length = kept_length(s->log, line, fate);
    size_t cost = length - kept_length(s->log, line, s->fates[line]);
    cost += joins_previous || joins_next ? 0 : MARKER_BYTES;
    cost += length < rf_log_line_text(s->log, line).n ? MARKER_BYTES : 0;
    if (s->n_bytes + cost > s->limit_bytes) {
        s->has_refused = true;
        return false;
    }
    s->n_bytes += cost;
    s->fates[line] = fate;
    return true;
}

static bool is_indented(const rf_log_templates *log, int line)
{
    return rf_is_space(log->text.p[log->lines.items[line].span.start]);
}

/* Keeps the indented lines on one side of `line`, and the first other line. That is its stack trace, if it has one. */
static void keep_context(selector *s, int line, int step)
{
    for (int n = 0; n <= MAX_TRACE_LINES; n++) {
        line += step;
        if (line < 0 || line >= (int)s->log->lines.n)
            return;
        if (!keep_line(s, line, CLIPPED) || !is_indented(s->log, line))
            return;
    }
}

static void keep_candidates(selector *s, const candidates *list, line_fate fate, bool with_context)
{
    for (size_t i = 0; i < list->n; i++) {
        int line = list->items[i].line;
        bool is_kept = keep_line(s, line, fate) || keep_line(s, line, CLIPPED);
        if (is_kept && with_context) {
            keep_context(s, line, 1);
            keep_context(s, line, -1);
        }
    }
}

typedef struct {
    reason reason;
    bool with_context;
    double share; /* of the budget; the most that the step may add */
} spending_step;

/* First each reason gets a share, so that none crowds out the others. */
static const spending_step shared_steps[] = {
    {TAIL, false, 0.15}, {ERRORS, false, 0.15},   {RARE, false, 0.3},  {KEYED, false, 0.2},
    {ERRORS, true, 0.1}, {EXAMPLES, false, 0.07}, {HEAD, false, 0.03},
};

/* Then each in turn takes what it wants of the rest. */
static const spending_step greedy_steps[] = {
    {RARE, false, 1}, {ERRORS, false, 1}, {KEYED, false, 1}, {ERRORS, true, 1},   {EXAMPLES, false, 1},
    {TAIL, false, 1}, {HEAD, false, 1},   {RARE, true, 1},   {EXAMPLES, true, 1},
};

static void take_step(selector *s, spending_step step, const candidates *wanted, size_t budget_bytes)
{
    s->limit_bytes = RF_MIN(s->n_bytes + (size_t)(step.share * (double)budget_bytes), budget_bytes);
    keep_candidates(s, &wanted[step.reason], step.reason == KEYED ? WHOLE : CLIPPED, step.with_context);
}

static void spend(selector *s, const candidates *wanted, size_t budget_bytes)
{
    for (size_t i = 0; i < RF_COUNT(shared_steps); i++)
        take_step(s, shared_steps[i], wanted, budget_bytes);
    s->has_refused = false;
    for (size_t i = 0; i < RF_COUNT(greedy_steps); i++)
        take_step(s, greedy_steps[i], wanted, budget_bytes);
}

static bool to_spans(rf_spans *kept, const selector *s, rf_error *err)
{
    kept->n = 0;
    for (int line = 0; line < (int)s->log->lines.n; line++) {
        size_t start = s->log->lines.items[line].span.start;
        rf_span span = {start, start + kept_length(s->log, line, s->fates[line])};
        if (span.start == span.end)
            continue;
        if (kept->n && kept->items[kept->n - 1].end == span.start)
            kept->items[kept->n - 1].end = span.end;
        else if (!rf_array_push(kept, span, err))
            return false;
    }
    return true;
}

bool rf_log_select(const rf_log_templates *log, rf_str question, size_t budget_bytes, rf_spans *kept, bool *is_complete,
                   rf_error *err)
{
    candidates wanted[N_REASONS] = {0};
    selector s = {log, .fates = rf_alloc(log->lines.n, 1, err), .n_bytes = MARKER_BYTES};
    bool ok = s.fates && find_by_structure(wanted, log, err) && find_by_question(&wanted[KEYED], log, question, err);
    if (ok) {
        for (int i = 0; i < N_REASONS; i++)
            sort_candidates(&wanted[i]);
        spend(&s, wanted, budget_bytes);
        *is_complete = !s.has_refused;
        ok = to_spans(kept, &s, err);
    }
    for (int i = 0; i < N_REASONS; i++)
        free(wanted[i].items);
    free(s.fates);
    return ok;
}

bool rf_log_select_keyed(const rf_log_templates *log, rf_str question, size_t budget_bytes, rf_spans *kept,
                         rf_error *err)
{
    candidates keyed = {0};
    selector s = {log, .fates = rf_alloc(log->lines.n, 1, err), .limit_bytes = budget_bytes};
    bool ok = s.fates && find_by_question(&keyed, log, question, err);
    if (ok) {
        keep_candidates(&s, &keyed, WHOLE, false);
        ok = to_spans(kept, &s, err);
    }
    free(keyed.items);
    free(s.fates);
    return ok;
}

/* The note */

/* A line counts as kept if its start is. Returns the total. */
static int count_omitted(int *by_template, const rf_log_templates *log, const rf_spans *kept)
{
    int n_omitted = 0;
    size_t span = 0;
    for (size_t i = 0; i < log->lines.n; i++) {
        const rf_log_line *line = &log->lines.items[i];
        while (span < kept->n && kept->items[span].end <= line->span.start)
            span++;
        if (span < kept->n && kept->items[span].start <= line->span.start)
            continue;
        by_template[line->template]++;
        n_omitted++;
    }
    return n_omitted;
}

/* The note grows with what is kept, so that it never takes most of a small context. */
static size_t count_rows(const rf_spans *kept)
{
    enum { KEPT_BYTES_PER_ROW = 400, MIN_ROWS = 2, MAX_ROWS = 20 };
    size_t n_bytes = 0;
    for (size_t i = 0; i < kept->n; i++)
        n_bytes += kept->items[i].end - kept->items[i].start;
    return RF_MIN(MIN_ROWS + n_bytes / KEPT_BYTES_PER_ROW, MAX_ROWS);
}

bool rf_log_describe_omitted(rf_buf *out, const rf_log_templates *log, const rf_spans *kept, rf_error *err)
{
    const double error_weight = 100; /* errors are listed before much more frequent lines */
    int *by_template = rf_alloc(log->templates.n, sizeof *by_template, err);
    if (!by_template)
        return false;
    int n_omitted = count_omitted(by_template, log, kept);
    candidates rows = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < log->templates.n; i++) {
        const rf_log_template *t = &log->templates.items[i];
        bool is_blank = !rf_str_trim(rf_log_line_text(log, t->first_line)).n;
        if (by_template[i] && is_common(t) && !is_blank)
            ok = add_candidate(&rows, t->first_line, by_template[i] * (t->reports_error ? error_weight : 1), err);
    }
    sort_candidates(&rows);

    rf_buf_printf(out,
                  "[%d lines of this log are left out, at the places marked [...]. Below, <*> marks what varies.\n",
                  n_omitted);
    size_t max_rows = count_rows(kept);
    for (size_t i = 0; i < rows.n && i < max_rows; i++) {
        int template = log->lines.items[rows.items[i].line].template;
        rf_buf_printf(out, "%d of %d lines like: ", by_template[template], log->templates.items[template].n_lines);
        rf_log_template_put(out, log, template);
        rf_buf_putc(out, '\n');
        n_omitted -= by_template[template];
    }
    rf_buf_printf(out, "%d other lines.]\n", n_omitted);
    free(rows.items);
    free(by_template);
    return ok && rf_buf_check(out, err);
}
