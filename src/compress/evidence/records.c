#include "compress/evidence/records.h"

#include "base/macros.h"
#include "base/regex.h"
#include "base/utf8.h"
#include "compress/segment/lines.h"

enum {
    MAX_DATA_LINE_BYTES = 240,
    MAX_DATA_SENTENCE_BYTES = 120,
    MIN_DATA_LINES = 16,  /* fewer lines of data in a row are a list or a passage */
    MAX_GAP_BYTES = 240,  /* of other text inside a run */
    SAME_START_BYTES = 8, /* lines that share so long a start were made from one template */
    MIN_KEYED_UNITS = 40, /* a shorter run is not worth cutting */
    MIN_KEY_BYTES = 3,
    LONG_NUMBER_DIGITS = 7, /* a shorter number may be a quantity, unless it opens its record */
    MAX_KEYS = 64,
};

/* Finding runs */

static bool has_digit(rf_str text)
{
    for (size_t i = 0; i < text.n; i++)
        if (rf_is_digit(text.p[i]))
            return true;
    return false;
}

static bool starts_alike(rf_str line, rf_str previous)
{
    return RF_MIN(line.n, previous.n) > SAME_START_BYTES && memcmp(line.p, previous.p, SAME_START_BYTES) == 0;
}

static bool has_full_stop(rf_str line)
{
    static rf_builtin_regex stop = {.source = "\\pL[.!?]\\s|[。।]"};
    return rf_line_ends_sentence(line) || rf_str_ends(line, ":") || rf_builtin_regex_in(&stop, line);
}

/* The segmenter takes YAML, XML, SQL inserts and literal tables for code. */
static bool is_data_in_code(rf_str line)
{
    static rf_builtin_regex data = {.source = "^(?:[-<\"'\\d]|[\\[{(].*,$|[\\w.-]+: [^(]*$|[\\w.-]+ ?= ?[\"'\\d])"};
    return rf_builtin_regex_in(&data, line);
}

/* Both lines are trimmed. */
static bool is_data_line(rf_str line, rf_str previous, rf_block_kind kind)
{
    if (starts_alike(line, previous) && has_digit(line))
        return true;
    if (line.n > MAX_DATA_LINE_BYTES) /* a long command is data, and a paragraph is not */
        return kind != RF_BLOCK_CODE && !has_full_stop(line);
    if (kind == RF_BLOCK_CODE)
        return is_data_in_code(line);
    if (rf_line_is_list_item(line) || !rf_line_ends_sentence(line))
        return true;
    return has_digit(line) && line.n <= MAX_DATA_SENTENCE_BYTES;
}

/* A run that is still growing. */
typedef struct {
    rf_unit_range units;
    int n_records; /* units that the segmenter knows to be records */
    int n_data_lines, n_other_lines;
    int n_gap_lines; /* other lines since the last record */
    size_t n_gap_bytes;
} open_run;

static bool close_run(rf_records *records, open_run *run, rf_error *err)
{
    bool is_data = run->n_data_lines >= MIN_DATA_LINES && run->n_data_lines >= 3 * run->n_other_lines;
    bool is_run = run->n_records >= 2 || is_data;
    rf_record_run closed = {.units = run->units};
    *run = (open_run){0};
    return !is_run || rf_array_push(&records->runs, closed, err);
}

static void extend_run(open_run *run, int unit)
{
    if (!run->units.end)
        run->units.first = unit;
    run->units.end = unit + 1;
    run->n_other_lines += run->n_gap_lines;
    run->n_gap_lines = 0;
    run->n_gap_bytes = 0;
}

static bool find_runs(rf_records *records, const rf_segments *segments, rf_error *err)
{
    rf_str text = rf_buf_str(&segments->clean.text), previous = {0};
    open_run run = {0};
    size_t at = 0;
    for (int unit = 0; unit < (int)segments->units.n; unit++) {
        const rf_segment *segment = &segments->units.items[unit];
        if (rf_block_is_record(segment->kind)) {
            extend_run(&run, unit);
            run.n_records++;
            at = segment->span.end;
        }
        while (at < segment->span.end) { /* the lines that start in this unit */
            rf_str whole_line = rf_line_at(text, at), line = rf_str_trim(whole_line);
            at += whole_line.n;
            if (!line.n)
                continue;
            if (is_data_line(line, previous, segment->kind)) {
                extend_run(&run, unit);
                run.n_data_lines++;
            } else if (run.units.end) {
                run.n_gap_lines++;
                run.n_gap_bytes += line.n;
            }
            if (run.n_gap_bytes > MAX_GAP_BYTES && !close_run(records, &run, err))
                return false;
            previous = line;
        }
    }
    return close_run(records, &run, err);
}

/* Finding keys */

/* The length of the character at `at` if it is a letter or digit of a script that spaces its words, or else 0. */
static size_t word_character(rf_str text, size_t at)
{
    if (!(text.p[at] & 0x80))
        return rf_is_letter(text.p[at]) || rf_is_digit(text.p[at]);
    size_t end = at;
    int32_t c = rf_utf8_next(text, &end);
    return c >= 0xC0 && c < 0x2000 && !rf_script_unspaced(c) ? end - at : 0;
}

/* The next word from `*at` on, with any punctuation inside it, as in v1.2-rc. Empty at the end of the text. */
static rf_str next_word(rf_str text, size_t *at)
{
    while (*at < text.n && !word_character(text, *at))
        rf_utf8_next(text, at);
    size_t start = *at, end = *at;
    while (*at < text.n) {
        size_t n_bytes = word_character(text, *at);
        if (!n_bytes && !rf_is_one_of(text.p[*at], "_-.@"))
            break;
        *at += RF_MAX(n_bytes, 1);
        if (n_bytes)
            end = *at;
    }
    return rf_str_slice(text, start, end);
}

typedef enum {
    NOT_A_KEY,
    CODE,   /* A-17, 3f9c2b, user_id, 2024-05-01: it counts anywhere in a record */
    NUMBER, /* it counts only where it opens a record */
    NAME,   /* it counts only in a field that the question spells out in full */
} key_kind;

static key_kind kind_of_word(rf_str word)
{
    size_t n_digits = 0, n_points = 0;
    for (size_t i = 0; i < word.n; i++) {
        n_digits += rf_is_digit(word.p[i]);
        n_points += word.p[i] == '.';
    }
    if (word.n < MIN_KEY_BYTES)
        return NOT_A_KEY;
    if (n_digits == word.n)
        return n_digits >= LONG_NUMBER_DIGITS ? CODE : NUMBER;
    if (n_digits + 1 == word.n && n_points == 1) /* a decimal fraction */
        return NOT_A_KEY;
    if (n_digits || memchr(word.p, '_', word.n) || memchr(word.p, '@', word.n))
        return CODE;
    return word.p[0] >= 'A' && word.p[0] <= 'Z' ? NAME : NOT_A_KEY;
}

typedef struct {
    rf_str word;
    key_kind kind;
    int n_records; /* that contain it */
} key;

typedef struct {
    key items[MAX_KEYS];
    int n;
} key_list;

static void add_key(key_list *keys, rf_str word, key_kind kind)
{
    for (int i = 0; i < keys->n; i++)
        if (rf_same_word(keys->items[i].word, word))
            return;
    if (keys->n < MAX_KEYS)
        keys->items[keys->n++] = (key){.word = word, .kind = kind};
}

/* "Which are larger than A-17?" names one record but asks about the others. A false match only reads more. */
static bool compares_or_negates(rf_str question)
{
    static rf_builtin_regex words = {
        .source =
            "\\b(?:than|over|under|above|below|before|after|since|until|between|except|besides|not|without|"
            "others?|else|same|similar|like|rank\\w*|compar\\w+|next|previous|"
            "als|über|vor|nach|seit|außer|nicht|ohne|andere\\w*|gleich\\w*|selbe\\w*|"
            "que|avant|après|depuis|sauf|pas|autres?|mêmes?|antes|después|desde|excepto|otr[oa]s?|mism[oa]s?|"
            "più|meno|dopo|prima|depois|dan|niż|než|än|kuin|daha|чем|после|до|кроме|не|больше|меньше)\\b|n['’]t\\b|"
            "[<>≠≤≥]|比|之前|之后|以外|除了|不是|相同|より|以上|以下|보다"};
    return rf_builtin_regex_in(&words, question);
}

static bool opens_record(rf_str record, rf_str word)
{
    static rf_builtin_regex opening = {.source = "^\\W*(?:\\w+\"?\\s*[:=]\\W*)?$"};
    return rf_builtin_regex_in(&opening, rf_str_slice(record, 0, word.p - record.p));
}

static bool field_is_in_question(rf_str record, rf_str word, rf_str question)
{
    static const char delimiters[] = ",;:|\t\"\n";
    size_t start = word.p - record.p, end = start + word.n;
    while (start > 0 && !rf_is_one_of(record.p[start - 1], delimiters))
        start--;
    while (end < record.n && !rf_is_one_of(record.p[end], delimiters))
        end++;
    rf_str field = rf_str_trim(rf_str_slice(record, start, end));
    if (rf_str_starts(field, "- ") || rf_str_starts(field, "* "))
        field = rf_str_from(field, 2);
    return rf_str_find(question, field, 0) != RF_NOT_FOUND;
}

/* A bit for each of the keys that the record contains. */
static uint64_t keys_in(rf_str record, const key_list *keys, rf_str question)
{
    uint64_t found = 0;
    size_t at = 0;
    for (rf_str word = next_word(record, &at); word.n; word = next_word(record, &at))
        for (int i = 0; i < keys->n; i++) {
            const key *k = &keys->items[i];
            if (!rf_same_word(word, k->word))
                continue;
            if (k->kind == NUMBER && !opens_record(record, word))
                continue;
            if (k->kind == NAME && !field_is_in_question(record, word, question))
                continue;
            found |= (uint64_t)1 << i;
        }
    return found;
}

static bool is_table_header(const rf_segments *segments, int unit)
{
    const rf_segment *units = segments->units.items;
    return units[unit].kind == RF_BLOCK_TABLE && unit + 1 < (int)segments->units.n && units[unit + 1].needs == unit;
}

/* Marks the records of a run that contain a key which few of them contain. Returns how many of the keys are too common
 * for that. `found` is scratch, [units]. */
static int pick_in_run(rf_records *records, rf_record_run *run, const rf_segments *segments, key_list keys,
                       rf_str question, uint64_t *found)
{
    for (int unit = run->units.first; unit < run->units.end; unit++) {
        found[unit] = is_table_header(segments, unit) ? 0 : keys_in(rf_segments_unit(segments, unit), &keys, question);
        for (int i = 0; found[unit] && i < keys.n; i++)
            keys.items[i].n_records += (int)(found[unit] >> i & 1);
    }
    int few = RF_MAX(3, (run->units.end - run->units.first) / 50), n_common = 0;
    uint64_t rare = 0;
    for (int i = 0; i < keys.n; i++) {
        if (keys.items[i].n_records <= few)
            rare |= (uint64_t)1 << i;
        else
            n_common++;
    }
    for (int unit = run->units.first; unit < run->units.end; unit++)
        if (found[unit] & rare) {
            records->picked[unit] = true;
            run->keyed = true;
        }
    return n_common;
}

/* The codes in the records that were picked, such as a parent's id. They lead to further records. */
static key_list codes_of_picked(const rf_records *records, const rf_segments *segments)
{
    key_list codes = {0};
    for (int unit = 0; unit < (int)segments->units.n; unit++) {
        rf_str record = records->picked[unit] ? rf_segments_unit(segments, unit) : (rf_str){0};
        size_t at = 0;
        for (rf_str word = next_word(record, &at); word.n; word = next_word(record, &at))
            if (kind_of_word(word) == CODE || kind_of_word(word) == NUMBER)
                add_key(&codes, word, kind_of_word(word));
    }
    return codes;
}

static bool pick_by_keys(rf_records *records, const rf_segments *segments, rf_str question, rf_error *err)
{
    enum { MAX_JOINS = 2 };
    key_list keys = {0};
    size_t at = 0;
    for (rf_str word = next_word(question, &at); word.n; word = next_word(question, &at)) {
        key_kind kind = kind_of_word(word);
        if (kind != NOT_A_KEY && !(kind == NAME && word.p == question.p))
            add_key(&keys, word, kind);
    }
    if (!keys.n || compares_or_negates(question))
        return true;

    uint64_t *found = rf_alloc(segments->units.n, sizeof *found, err);
    if (!found)
        return false;
    for (int join = 0; join <= MAX_JOINS && keys.n; join++) {
        for (rf_record_run *run = records->runs.items; run < RF_END(&records->runs); run++) {
            bool was_keyed = run->keyed;
            int n_common = pick_in_run(records, run, segments, keys, question, found);
            /* Only the question's own keys let a run be cut, and none of them may stand for many records. */
            if (join > 0)
                run->keyed = was_keyed;
            else if (n_common || run->units.end - run->units.first < MIN_KEYED_UNITS)
                run->keyed = false;
        }
        keys = codes_of_picked(records, segments);
    }
    free(found);
    return true;
}

bool rf_records_find(rf_records *records, const rf_segments *segments, rf_str question, rf_error *err)
{
    records->picked = rf_alloc(segments->units.n, sizeof *records->picked, err);
    if (!records->picked || !find_runs(records, segments, err))
        return false;
    if (records->runs.n && !pick_by_keys(records, segments, rf_str_trim(question), err))
        return false;
    for (size_t i = 0; i < records->runs.n; i++) {
        const rf_record_run *run = &records->runs.items[i];
        if (!run->keyed)
            records->n_unkeyed_bytes += rf_segments_text(segments, run->units.first, run->units.end).n;
    }
    return true;
}

void rf_records_free(rf_records *records)
{
    free(records->runs.items);
    free(records->picked);
    *records = (rf_records){0};
}

bool rf_records_dominate(const rf_records *records, const rf_segments *segments)
{
    return 2 * records->n_unkeyed_bytes > segments->clean.text.n;
}
