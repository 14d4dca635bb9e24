#include "compress/segment/lines.h"

#include "base/macros.h"

enum {
    SAMPLE_LINES = 12, /* that are read to tell code from prose */
    MAX_TITLE_BYTES = 200,
    MAX_FIELD_BYTES = 1000,
    SENTENCE_WORDS = 7, /* so many plain words in a row are a sentence, not code */
};

static bool starts_with_any(rf_str s, const char *const *prefixes, size_t n)
{
    for (size_t i = 0; i < n; i++)
        if (s.n && s.p[0] == prefixes[i][0] && rf_str_starts(s, prefixes[i]))
            return true;
    return false;
}

static size_t run_of(rf_str s, const char *set)
{
    size_t n = 0;
    while (n < s.n && rf_is_one_of(s.p[n], set))
        n++;
    return n;
}

/* In `shape`, 9 stands for any digit. */
static bool has_shape(rf_str s, size_t at, const char *shape)
{
    for (; *shape; shape++, at++)
        if (at >= s.n || (*shape == '9' ? !rf_is_digit(s.p[at]) : s.p[at] != *shape))
            return false;
    return true;
}

rf_str rf_line_at(rf_str text, size_t at)
{
    const char *newline = at < text.n ? memchr(text.p + at, '\n', text.n - at) : NULL;
    return rf_str_slice(text, at, newline ? (size_t)(newline - text.p) + 1 : text.n);
}

rf_str rf_row_at(rf_str text, size_t at)
{
    rf_str line = rf_line_at(text, at), rest = rf_str_from(text, at);
    if (!line.n || !memchr(line.p, '"', line.n))
        return line;
    bool quoted = false;
    for (size_t i = 0; i < RF_MIN(rest.n, line.n + MAX_FIELD_BYTES); i++) {
        if (rest.p[i] == '"' && (quoted || i == 0 || rf_is_one_of(rest.p[i - 1], ",;\t\"")))
            quoted = !quoted;
        if (rest.p[i] == '\n' && !quoted)
            return rf_str_slice(rest, 0, i + 1);
    }
    return line;
}

bool rf_line_blank(rf_str line)
{
    return rf_str_trim(line).n == 0;
}

size_t rf_line_indent(rf_str line)
{
    return run_of(line, " \t");
}

/* Whether a sentence stands outside the line's quotes and comment. */
static bool reads_as_sentence(rf_str line)
{
    int n_words = 0;
    bool plain = true, quoted = false;
    for (size_t i = 0; i < line.n && n_words < SENTENCE_WORDS; i++) {
        char c = line.p[i];
        if (i && (has_shape(line, i, " # ") || has_shape(line, i, " //") || has_shape(line, i, " /*")))
            break;
        if (c == '"' || (c == '\'' && (quoted || !i || !rf_is_letter(line.p[i - 1]))))
            quoted = !quoted;
        if (c == ' ') {
            n_words = plain && !quoted ? n_words + 1 : 0;
            plain = true;
        } else {
            plain &= rf_is_letter(c) || c == ',' || c == '\'';
        }
    }
    return n_words >= SENTENCE_WORDS;
}

bool rf_line_is_prose(rf_str line)
{
    return rf_line_ends_sentence(line) && reads_as_sentence(rf_str_trim(line)) && !rf_line_is_comment(line);
}

static bool has_operator(rf_str line)
{
    for (size_t i = 1; i < line.n; i++) {
        char before = line.p[i - 1], c = line.p[i];
        if ((rf_is_one_of(c, "([") && rf_is_name_byte(before) && !(before & 0x80)) || (c == '=' && before == ' ') ||
            (c == '>' && rf_is_one_of(before, "-=")) || (c == ':' && before == ':'))
            return true;
    }
    return false;
}

/* `key:` or `- key: value`, as in YAML. */
static bool is_setting(rf_str line)
{
    size_t start = rf_str_starts(line, "- ") ? 2 : 0, end = start;
    while (end < line.n && (rf_is_name_byte(line.p[end]) || rf_is_one_of(line.p[end], ".-")))
        end++;
    return end > start && rf_is_lower(line.p[start]) && has_shape(line, end, ":") &&
           (end + 1 == line.n || line.p[end + 1] == ' ');
}

static bool opens_definition(rf_str line)
{
    static const char *const keywords[] = {"def ",    "async ",   "class ",  "fn ",        "func ",  "function ",
                                           "pub ",    "impl ",    "struct ", "static ",    "enum ",  "typedef ",
                                           "public ", "private ", "export ", "interface ", "const ", "namespace "};
    if (!starts_with_any(line, keywords, RF_COUNT(keywords)) || !rf_is_one_of(line.p[line.n - 1], ":{(),;"))
        return false;
    return has_operator(line) || rf_str_ends(line, "{") || (rf_str_starts(line, "class ") && rf_str_ends(line, ":"));
}

bool rf_line_is_code(rf_str line)
{
    static const char *const openings[] = {"#include", "#define", "#if",      "#endif", "#pragma",
                                           "#!",       "import ", "package ", "return", "module "};
    line = rf_str_trim(line);
    if (!line.n || line.p[0] == '=' || reads_as_sentence(line))
        return false;
    char last = line.p[line.n - 1];
    if (rf_is_one_of(last, "{}") || run_of(line, ")]};,") == line.n || rf_str_is(line, "end") ||
        (line.p[0] == '<' && last == '>') || opens_definition(line))
        return true;
    if (rf_line_ends_sentence(line) && !rf_is_one_of(last, ")]\"'"))
        return false;
    return has_operator(line) || is_setting(line) || starts_with_any(line, openings, RF_COUNT(openings)) ||
           (rf_str_starts(line, "from ") && rf_str_find(line, RF_STR(" import "), 0) != RF_NOT_FOUND);
}

bool rf_line_is_comment(rf_str line)
{
    static const char *const openings[] = {"//", "/*", "*/", "# ", "##", "#[", "@", "-- ", "template"};
    rf_str words = rf_str_trim(line);
    return starts_with_any(words, openings, RF_COUNT(openings)) || rf_str_is(words, "#") ||
           (rf_line_indent(line) && (rf_str_starts(words, "* ") || rf_str_is(words, "*")));
}

bool rf_line_is_log(rf_str line)
{
    static const char *const levels[] = {"INFO", "WARN", "ERROR", "DEBUG", "TRACE", "FATAL", "CRITICAL"};
    rf_str head = rf_str_slice(line, 0, RF_MIN(line.n, 64));
    rf_str inner = rf_str_from(head, run_of(head, "[ "));
    if (starts_with_any(inner, levels, RF_COUNT(levels)) || has_shape(inner, 0, "9999-99-99") ||
        has_shape(inner, 0, "9999/99/99") || has_shape(inner, 0, "9999999999"))
        return true;
    for (size_t i = 0; i < head.n; i++)
        if (has_shape(head, i, "99:99:99"))
            return !reads_as_sentence(rf_str_slice(head, 0, i));
    return false;
}

bool rf_line_is_list_item(rf_str line)
{
    static const char *const bullets[] = {"- ", "* ", "+ ", "> ", "•", "◦", "▪"};
    line = rf_str_trim(line);
    size_t n_digits = run_of(line, "0123456789");
    return starts_with_any(line, bullets, RF_COUNT(bullets)) ||
           (n_digits && n_digits < 3 && (has_shape(line, n_digits, ". ") || has_shape(line, n_digits, ") ")));
}

bool rf_line_is_rule(rf_str line)
{
    line = rf_str_trim(line);
    return line.n >= 3 && run_of(line, "-=~_*+|: ") == line.n && !rf_line_fence(line).n;
}

static bool is_path(rf_str word)
{
    size_t dot = 0;
    for (size_t i = 0; i < word.n; i++) {
        if (!rf_is_name_byte(word.p[i]) && !rf_is_one_of(word.p[i], "./\\-"))
            return false;
        dot = word.p[i] == '.' ? i : dot;
    }
    return dot && dot + 1 < word.n && word.n - dot <= 6 && rf_is_lower(word.p[dot + 1]);
}

bool rf_line_names_file(rf_str line)
{
    static const char *const tags[] = {"==> ", "<file ", "<source>"};
    static const char *const labels[] = {"File:", "FILE:", "file:", "Path:", "path:", "Filename:", "filename:"};
    static const char decoration[] = "#/*=-<>!`: \t\n";
    if (line.n > MAX_TITLE_BYTES || rf_line_indent(line) || rf_line_is_list_item(line))
        return false;
    if (starts_with_any(line, tags, RF_COUNT(tags)))
        return true;
    rf_str name = rf_str_from(line, run_of(line, decoration));
    while (name.n && rf_is_one_of(name.p[name.n - 1], decoration))
        name.n--;
    if (starts_with_any(name, labels, RF_COUNT(labels)))
        name = rf_str_trim(rf_str_from(name, rf_str_find(name, RF_STR(":"), 0) + 1));
    return is_path(name);
}

bool rf_line_ends_sentence(rf_str line)
{
    static const char *const closers[] = {"\"", "'", ")", "]", "*", "”", "’", "»", "」"};
    static const char *const stops[] = {".", "!", "?", "…", "。", "！", "？", "।", "؟", "۔"};
    line = rf_str_trim(line);
    for (size_t i = 0; i < RF_COUNT(closers); i++)
        if (rf_str_ends(line, closers[i]))
            line.n -= strlen(closers[i]);
    for (size_t i = 0; i < RF_COUNT(stops); i++)
        if (rf_str_ends(line, stops[i]))
            return true;
    return false;
}

rf_str rf_line_fence(rf_str line)
{
    line = rf_str_trim(line);
    size_t n_ticks = run_of(line, "`"), n_tildes = run_of(line, "~");
    bool ticks = n_ticks >= 3 && !memchr(line.p + n_ticks, '`', line.n - n_ticks);
    if (ticks)
        return rf_str_slice(line, 0, n_ticks);
    return rf_str_slice(line, 0, n_tildes == 3 ? 3 : 0);
}

int rf_line_heading_level(rf_str line)
{
    if (line.n > MAX_TITLE_BYTES)
        return 0;
    size_t level = run_of(line, "#");
    if (level)
        return level <= 6 && has_shape(line, level, " ") ? (int)level : 0;
    line = rf_str_trim(line);
    size_t n_marks = run_of(line, "= ");
    if (n_marks == line.n || !rf_str_ends(line, "="))
        return 0;
    for (size_t i = 0; i < n_marks; i++)
        level += line.p[i] == '=';
    return (int)RF_MIN(level, 6);
}

bool rf_lines_are_code(rf_str text, size_t at)
{
    int n_lines = 0, n_code = 0;
    bool commented = false;
    for (int i = 0; i < SAMPLE_LINES; i++) {
        rf_str line = rf_line_at(text, at), words = rf_str_trim(line);
        if (!words.n || rf_line_fence(line).n)
            break;
        at += line.n;
        commented |= rf_str_starts(words, "/*") || rf_str_starts(words, "//");
        if (rf_line_is_comment(line))
            continue;
        if (!n_lines++ && (opens_definition(words) || (!commented && rf_line_is_prose(line))))
            return opens_definition(words);
        n_code += rf_line_is_code(line);
    }
    return n_lines ? n_code * 2 >= n_lines : commented;
}

/* Commas and semicolons that a space follows are punctuation, unless `spaced`. */
static int count_separators(rf_str line, char separator, bool spaced)
{
    int n = 0;
    bool quoted = false;
    line = rf_str_trim(line);
    for (size_t i = 0; i < line.n; i++) {
        quoted ^= line.p[i] == '"';
        n += !quoted && line.p[i] == separator && (spaced || !has_shape(line, i + 1, " "));
    }
    return n;
}

bool rf_row_fits(rf_table table, rf_str row)
{
    return table.separator && count_separators(row, table.separator, table.spaced) == table.n_separators;
}

/* The table that the header would begin, if two of the three rows from `at` on fit it. */
static rf_table try_separator(rf_str text, size_t at, rf_str header, char separator)
{
    bool is_punctuation = separator == ',' || separator == ';';
    int n_all = count_separators(header, separator, true);
    bool spaced = !is_punctuation || n_all > count_separators(header, separator, false);
    if (!n_all || (is_punctuation && spaced && (n_all < 3 || reads_as_sentence(header) || has_operator(header))))
        return (rf_table){0};
    rf_table table = {true, separator, spaced, n_all};
    int n_fits = 0;
    for (int i = 0; i < 3; i++) {
        rf_str row = rf_row_at(text, at);
        n_fits += rf_row_fits(table, row);
        at += row.n;
    }
    return n_fits >= 2 ? table : (rf_table){0};
}

rf_table rf_table_at(rf_str text, size_t at)
{
    rf_str header = rf_line_at(text, at), names = rf_str_trim(header);
    rf_str below = rf_str_trim(rf_line_at(text, at + header.n));
    rf_table table = {0};
    if (!names.n || !below.n || rf_line_is_rule(names))
        return table;
    if (rf_line_is_rule(below))
        return (rf_table){.found = memchr(names.p, '|', names.n) || memchr(below.p, ' ', below.n)};
    if (rf_is_one_of(names.p[0], "{[") || rf_is_one_of(names.p[names.n - 1], "{:") || rf_line_ends_sentence(names) ||
        rf_line_is_log(header))
        return table;
    /* Spreadsheets end a row with a separator where the last column is empty; code does so after most lines. */
    char last = names.p[names.n - 1];
    bool trails = rf_is_one_of(last, ",;");
    bool exported = trails && count_separators(names, last, true) > 2 && !rf_line_indent(header) &&
                    !has_operator(names) && count_separators(names, last, true) == count_separators(names, last, false);
    for (const char *separator = "\t|,;"; *separator && !table.found; separator++)
        if (*separator == last ? !trails || exported : last != ';')
            table = try_separator(text, at + header.n, names, *separator);
    return table;
}

bool rf_lines_are_json(rf_str text, size_t at)
{
    rf_str head = rf_str_trim(rf_str_slice(text, at, RF_MIN(text.n, at + 80)));
    size_t n_brackets = run_of(head, "[{ \t\n");
    if (!n_brackets || n_brackets == head.n)
        return false;
    if (head.p[n_brackets] == '"')
        return true;
    size_t n_numeric = run_of(rf_str_from(head, n_brackets), "0123456789.-, \n[]");
    return head.p[0] == '[' && n_brackets + n_numeric == head.n;
}

bool rf_lines_head_diff(rf_str text, size_t at)
{
    rf_str rest = rf_str_from(text, at);
    return rf_str_starts(rest, "diff -") ||
           (rf_str_starts(rest, "--- ") && rf_str_starts(rf_str_from(rest, rf_line_at(rest, 0).n), "+++ "));
}

bool rf_script_unspaced(int32_t code_point)
{
    static const int32_t ranges[][2] = {
        {0x0E00, 0x109F},   /* Thai, Lao, Tibetan, Myanmar */
        {0x1780, 0x17FF},   /* Khmer */
        {0x2E80, 0x9FFF},   /* kana and ideographs */
        {0xF900, 0xFAFF},   /* more ideographs */
        {0xFF66, 0xFF9F},   /* half-width kana */
        {0x20000, 0x3FFFF}, /* rare ideographs */
    };
    for (size_t i = 0; i < RF_COUNT(ranges) && code_point >= ranges[i][0]; i++)
        if (code_point <= ranges[i][1])
            return true;
    return false;
}

bool rf_has_phrase(rf_str text, rf_str word)
{
    for (size_t at = 0; at + word.n <= text.n; at++)
        if (rf_same_word(rf_str_slice(text, at, at + word.n), word))
            return true;
    return false;
}
