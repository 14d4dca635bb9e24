#include "compress/log_templates.h"

#include <ctype.h>
#include <xxhash.h>

#include "base/macros.h"
#include "base/utf8.h"

enum {
    MAX_WORDS = 64,       /* of a line; the rest do not affect its template */
    RARE_WORD_RATIO = 4,  /* a word may be a variable if its line's median word is this many times as frequent */
    MIN_VARIANTS = 12,    /* and it is one if this many different lines then share a template */
    MAX_CODE_VALUES = 8,  /* a column of short numbers with no more values than this holds codes, not quantities */
    RARE_CODE_RATIO = 10, /* a code is an exception if its column has this many lines for each with that code */
    MAX_SHOWN_BYTES = 120,
};

/* Counting hashes */

typedef struct {
    uint64_t key; /* 0: the slot is free */
    int value;
} slot;

typedef struct {
    slot *slots;
    size_t n_used, capacity; /* a power of two */
    int overflow;            /* stands in for every slot once memory has run out */
    bool has_failed;
} counter;

static slot *find_slot(const counter *c, uint64_t key)
{
    size_t i = (key >> 1) & (c->capacity - 1);
    while (c->slots[i].key && c->slots[i].key != key)
        i = (i + 1) & (c->capacity - 1);
    return &c->slots[i];
}

static void grow(counter *c)
{
    counter larger = {.n_used = c->n_used, .capacity = RF_MAX(2 * c->capacity, 1024)};
    larger.slots = calloc(larger.capacity, sizeof(slot));
    if (!larger.slots) {
        c->has_failed = true;
        return;
    }
    for (size_t i = 0; i < c->capacity; i++)
        if (c->slots[i].key)
            *find_slot(&larger, c->slots[i].key) = c->slots[i];
    free(c->slots);
    *c = larger;
}

/* The count for `key`, which starts at 0. The pointer lasts until the next call. */
static int *count_of(counter *c, uint64_t key)
{
    if (!c->has_failed && 4 * c->n_used >= 3 * c->capacity)
        grow(c);
    if (c->has_failed)
        return &c->overflow;
    slot *s = find_slot(c, key | 1);
    c->n_used += !s->key;
    s->key = key | 1;
    return &s->value;
}

/* What is counted. All share one table. */
typedef enum { WORD, WORDING, VARIANTS, GROUP, CODE, CODE_VALUES, SEEN_WORDING, TEMPLATE_NUMBER } count_kind;

static uint64_t key_of(count_kind kind, uint64_t a, uint64_t b, uint64_t c)
{
    uint64_t parts[] = {kind, a, b, c};
    return XXH3_64bits(parts, sizeof parts);
}

/* Words */

typedef struct {
    int n;
    rf_str text[MAX_WORDS];
    uint64_t hash[MAX_WORDS];
    uint64_t masked; /* a bit for each word */
} line_words;

static bool is_masked(uint64_t masked, int word)
{
    return masked >> word & 1;
}

static bool separates_words(char c)
{
    static const bool separators[256] = {['='] = 1, [','] = 1, [';'] = 1, ['"'] = 1, ['\''] = 1, ['|'] = 1,
                                         ['('] = 1, [')'] = 1, ['['] = 1, [']'] = 1, ['{'] = 1,  ['}'] = 1};
    return (unsigned char)c <= ' ' || separators[(unsigned char)c];
}

/* The length of the colour code at `at`, or 0. */
static size_t colour_code_length(rf_str line, size_t at)
{
    if (line.p[at] != '\033' || at + 1 == line.n || line.p[at + 1] != '[')
        return 0;
    size_t end = at + 2;
    while (end < line.n && line.p[end] >= '0' && line.p[end] <= '?')
        end++;
    bool has_final_letter = end < line.n && line.p[end] >= '@' && line.p[end] <= '~';
    return has_final_letter ? end + 1 - at : 0;
}

static void split_words(line_words *words, rf_str line)
{
    words->n = 0;
    words->masked = 0;
    for (size_t at = 0; at < line.n && words->n < MAX_WORDS;) {
        if (separates_words(line.p[at])) {
            at += RF_MAX(colour_code_length(line, at), 1);
            continue;
        }
        size_t start = at;
        bool is_variable = false;
        for (; at < line.n && !separates_words(line.p[at]); at++)
            is_variable |= (line.p[at] >= '0' && line.p[at] <= '9') || line.p[at] == '/' || line.p[at] == '\\';
        words->text[words->n] = rf_str_slice(line, start, at);
        words->hash[words->n] = XXH3_64bits(line.p + start, at - start);
        words->masked |= (uint64_t)is_variable << words->n;
        words->n++;
    }
}

static uint64_t hash_line(const line_words *words, uint64_t masked)
{
    uint64_t hashes[MAX_WORDS];
    for (int i = 0; i < words->n; i++)
        hashes[i] = is_masked(masked, i) ? 0 : words->hash[i];
    return XXH3_64bits(hashes, words->n * sizeof *hashes);
}

/* "ValueError:" is one, but "test_error" and "libgpg-error" are names. */
static bool is_error_word(rf_str word)
{
    static const char *const endings[] = {"error",  "exception", "fail",     "failed", "failure", "fatal",
                                          "panic",  "panicked",  "critical", "severe", "denied",  "refused",
                                          "killed", "abort",     "aborted",  "fault",  "***",     "cannot",
                                          "unable", "traceback", "undefined"};
    while (word.n && strchr(":.!", word.p[word.n - 1]))
        word.n--;
    if (!word.n || memchr(word.p, '_', word.n) || memchr(word.p, '-', word.n))
        return false;
    for (size_t i = 0; i < RF_COUNT(endings); i++) {
        size_t n = strlen(endings[i]);
        if (word.n < n || strncasecmp(word.p + word.n - n, endings[i], n) != 0)
            continue;
        if (word.n == n || isupper((unsigned char)word.p[word.n - n])) /* not "default" or "Werror" */
            return true;
    }
    return false;
}

/* A number of up to three digits, such as a status or an exit code. In JSON it comes with its colon. */
static bool is_short_number(rf_str word)
{
    if (rf_str_starts(word, ":"))
        word = rf_str_from(word, 1);
    for (size_t i = 0; i < word.n; i++)
        if (!isdigit((unsigned char)word.p[i]))
            return false;
    return word.n >= 1 && word.n <= 3;
}

/* The passes. Each reads the counts of those before it. */

typedef struct {
    uint64_t masked; /* the words that the line's group masks */
    uint64_t group;
} line_state;

typedef struct {
    rf_log_templates *log;
    counter counts;
    line_state *lines;
    rf_error *err;
    bool has_failed;
} miner;

static int *word_count(miner *m, const line_words *words, int i)
{
    return count_of(&m->counts, key_of(WORD, words->hash[i], i, words->n));
}

static void count_words(miner *m, int line, const line_words *words)
{
    (void)line;
    for (int i = 0; i < words->n; i++)
        if (!is_masked(words->masked, i))
            ++*word_count(m, words, i);
}

static int compare_ints(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

/* Proposes a group for the line by masking its rare words, and counts the different wordings in that group. */
static void mask_rare_words(miner *m, int line, const line_words *words)
{
    int frequencies[MAX_WORDS], sorted[MAX_WORDS], n_plain = 0;
    for (int i = 0; i < words->n; i++)
        if (!is_masked(words->masked, i))
            frequencies[i] = sorted[n_plain++] = *word_count(m, words, i);
    qsort(sorted, n_plain, sizeof *sorted, compare_ints);

    line_state *state = &m->lines[line];
    state->masked = words->masked;
    for (int i = 0; i < words->n; i++) {
        bool is_rare = !is_masked(words->masked, i) && frequencies[i] <= sorted[n_plain / 2] / RARE_WORD_RATIO;
        if (is_rare && !is_error_word(words->text[i]))
            state->masked |= (uint64_t)1 << i;
    }
    state->group = hash_line(words, state->masked);
    if (++*count_of(&m->counts, key_of(WORDING, hash_line(words, words->masked), 0, 0)) == 1)
        ++*count_of(&m->counts, key_of(VARIANTS, state->group, 0, 0));
}

/* Withdraws a proposed group that has too few wordings, and counts the short numbers in each column of a group. */
static void settle_group(miner *m, int line, const line_words *words)
{
    line_state *state = &m->lines[line];
    if (*count_of(&m->counts, key_of(VARIANTS, state->group, 0, 0)) < MIN_VARIANTS)
        *state = (line_state){words->masked, hash_line(words, words->masked)};
    ++*count_of(&m->counts, key_of(GROUP, state->group, 0, 0));
    for (int i = 0; i < words->n; i++) {
        uint64_t column = key_of(CODE_VALUES, state->group, i, 0);
        if (!is_short_number(words->text[i]) || *count_of(&m->counts, column) > MAX_CODE_VALUES)
            continue;
        if (++*count_of(&m->counts, key_of(CODE, state->group, i, words->hash[i])) == 1)
            ++*count_of(&m->counts, column);
    }
}

static bool is_rare_code(miner *m, uint64_t group, const line_words *words, int i)
{
    if (!is_short_number(words->text[i]) || *count_of(&m->counts, key_of(CODE_VALUES, group, i, 0)) > MAX_CODE_VALUES)
        return false;
    int n_with_code = *count_of(&m->counts, key_of(CODE, group, i, words->hash[i]));
    return n_with_code <= *count_of(&m->counts, key_of(GROUP, group, 0, 0)) / RARE_CODE_RATIO;
}

/* "0 failed" and "error=0" report no error. */
static bool reports_error(const line_words *words)
{
    for (int i = 0; i < words->n; i++) {
        bool follows_zero = i > 0 && rf_str_is(words->text[i - 1], "0");
        bool precedes_zero = i + 1 < words->n && rf_str_is(words->text[i + 1], "0");
        if (!follows_zero && !precedes_zero && is_error_word(words->text[i]))
            return true;
    }
    return false;
}

static void assign_template(miner *m, int line, const line_words *words)
{
    rf_log_templates *log = m->log;
    uint64_t masked = m->lines[line].masked;
    for (int i = 0; i < words->n; i++)
        if (is_rare_code(m, m->lines[line].group, words, i))
            masked &= ~((uint64_t)1 << i);

    int *number = count_of(&m->counts, key_of(TEMPLATE_NUMBER, hash_line(words, masked), 0, 0)); /* from 1 */
    if (m->counts.has_failed)
        return;
    if (!*number) {
        rf_log_template fresh = {.first_line = line, .reports_error = reports_error(words), .masked_words = masked};
        m->has_failed = !rf_array_push(&log->templates, fresh, m->err);
        if (m->has_failed)
            return;
        *number = (int)log->templates.n;
    }
    int template = *number - 1;
    log->templates.items[template].n_lines++;
    log->templates.items[template].last_line = line;
    log->lines.items[line].template = template;
    uint64_t wording = key_of(SEEN_WORDING, hash_line(words, words->masked), 0, 0);
    log->lines.items[line].has_new_words = ++*count_of(&m->counts, wording) == 1;
}

static bool split_lines(rf_log_templates *log, rf_error *err)
{
    for (size_t start = 0; start < log->text.n;) {
        const char *newline = memchr(log->text.p + start, '\n', log->text.n - start);
        size_t end = newline ? (size_t)(newline - log->text.p) + 1 : log->text.n;
        rf_log_line line = {.span = {start, end}};
        if (!rf_array_push(&log->lines, line, err))
            return false;
        start = end;
    }
    return true;
}

bool rf_log_templates_find(rf_log_templates *log, rf_str text, rf_error *err)
{
    static void (*const passes[])(miner *, int, const line_words *) = {count_words, mask_rare_words, settle_group,
                                                                       assign_template};
    log->text = text;
    if (!split_lines(log, err))
        return false;
    miner m = {.log = log, .lines = rf_alloc(log->lines.n, sizeof *m.lines, err), .err = err};
    bool ok = m.lines != NULL;
    for (size_t pass = 0; pass < RF_COUNT(passes); pass++)
        for (int line = 0; ok && line < (int)log->lines.n; line++) {
            line_words words;
            split_words(&words, rf_log_line_text(log, line));
            passes[pass](&m, line, &words);
            ok = !m.has_failed && (!m.counts.has_failed || rf_fail_memory(err));
        }
    free(m.lines);
    free(m.counts.slots);
    return ok;
}

void rf_log_templates_free(rf_log_templates *log)
{
    free(log->lines.items);
    free(log->templates.items);
    *log = (rf_log_templates){0};
}

static void put_without_colours(rf_buf *out, rf_str text)
{
    for (size_t at = 0; at < text.n;) {
        size_t n_skipped = colour_code_length(text, at);
        if (!n_skipped)
            rf_buf_putc(out, text.p[at]);
        at += RF_MAX(n_skipped, 1);
    }
}

void rf_log_template_put(rf_buf *out, const rf_log_templates *log, int template)
{
    const rf_log_template *t = &log->templates.items[template];
    rf_str line = rf_str_trim(rf_log_line_text(log, t->first_line));
    line_words words;
    split_words(&words, line);
    size_t start = out->n, at = 0;
    for (int i = 0; i < words.n; i++) {
        if (!is_masked(t->masked_words, i))
            continue;
        size_t word_start = words.text[i].p - line.p;
        put_without_colours(out, rf_str_slice(line, at, word_start));
        rf_buf_puts(out, "<*>");
        at = word_start + words.text[i].n;
    }
    put_without_colours(out, rf_str_from(line, at));
    if (out->n - start > MAX_SHOWN_BYTES) {
        rf_buf_truncate(out, rf_utf8_floor(rf_buf_str(out), start + MAX_SHOWN_BYTES));
        rf_buf_puts(out, "...");
    }
}
