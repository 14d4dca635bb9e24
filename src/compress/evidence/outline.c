#include "compress/evidence/outline.h"

#include "base/macros.h"
#include "compress/segment/lines.h"

enum {
    MAX_TITLE_BYTES = 110,
    MAX_LABEL_BYTES = 24,
    MAX_NUMBER_DIGITS = 4,
    FIRST_LETTER = 10000, /* the number of appendix A */
    PLAIN_RANK = 10,      /* titles without heading marks rank below those that have them */
    LAST_ITEM_BYTES = 3000,
};

/* Numbers */

static size_t read_digits(rf_str text, rf_section_number *number)
{
    size_t at = 0;
    while (number->n_parts < RF_MAX_NUMBER_PARTS) {
        size_t start = at + (number->n_parts > 0), end = start;
        int value = 0;
        if (number->n_parts && (at == text.n || text.p[at] != '.'))
            break;
        while (end < text.n && rf_is_digit(text.p[end]) && end - start <= MAX_NUMBER_DIGITS)
            value = 10 * value + text.p[end++] - '0';
        if (end == start || end - start > MAX_NUMBER_DIGITS)
            break;
        number->parts[number->n_parts++] = value;
        at = end;
    }
    return at;
}

/* 0 if the word is not a Roman numeral under 90. */
static int roman_value(rf_str word)
{
    static const char numerals[] = "IVXL";
    static const int values[] = {1, 5, 10, 50};
    int total = 0, previous = 0;
    for (size_t i = 0; i < word.n; i++) {
        if (!rf_is_one_of(word.p[i], numerals) || i > 8)
            return 0;
        int value = values[strchr(numerals, word.p[i]) - numerals];
        total += value > previous ? value - 2 * previous : value;
        previous = value;
    }
    return total;
}

/* 0 if the word is no number. */
static int word_value(rf_str word)
{
    static const char *const names[][2] = {
        {"one", "first"},  {"two", "second"}, {"three", "third"},     {"four", "fourth"},
        {"five", "fifth"}, {"six", "sixth"},  {"seven", "seventh"},   {"eight", "eighth"},
        {"nine", "ninth"}, {"ten", "tenth"},  {"eleven", "eleventh"}, {"twelve", "twelfth"},
    };
    if (word.n == 1 && word.p[0] >= 'A' && word.p[0] <= 'H')
        return FIRST_LETTER + word.p[0] - 'A';
    for (size_t i = 0; i < RF_COUNT(names); i++)
        if (rf_same_word(word, rf_cstr(names[i][0])) || rf_same_word(word, rf_cstr(names[i][1])))
            return (int)i + 1;
    return roman_value(word);
}

/* Chinese and Japanese numerals under 100. */
static size_t read_ideographs(rf_str text, int *value)
{
    enum { BYTES = 3 };
    static const char *const numerals[] = {"一", "二", "三", "四", "五", "六", "七", "八", "九", "十"};
    size_t at = 0;
    for (*value = 0; at < 3 * (size_t)BYTES; at += BYTES) {
        int digit = 0;
        for (int i = 0; i < 10; i++)
            digit = rf_str_starts(rf_str_from(text, at), numerals[i]) ? i + 1 : digit;
        if (!digit)
            break;
        *value = digit == 10 ? 10 * RF_MAX(*value, 1) : *value + digit;
    }
    return at;
}

static rf_str leading_word(rf_str text)
{
    size_t n = 0;
    while (n < text.n && rf_is_letter(text.p[n]))
        n++;
    return rf_str_slice(text, 0, n);
}

size_t rf_section_number_read(rf_str text, rf_section_number *number)
{
    *number = (rf_section_number){0};
    if (text.n && rf_is_digit(text.p[0]))
        return read_digits(text, number);
    size_t n_bytes = read_ideographs(text, &number->parts[0]);
    if (!n_bytes) {
        rf_str word = leading_word(text);
        number->parts[0] = word_value(word);
        n_bytes = number->parts[0] ? word.n : 0;
    }
    number->n_parts = n_bytes > 0;
    return n_bytes;
}

/* Entries */

static rf_str skip_any(rf_str text, const char *set)
{
    while (text.n && rf_is_one_of(text.p[0], set))
        text = rf_str_from(text, 1);
    return text;
}

static rf_str label_of(rf_str words)
{
    static const char *const signs[] = {"§", "第", "제"};
    for (size_t i = 0; i < RF_COUNT(signs); i++)
        if (rf_str_starts(words, signs[i]))
            return rf_str_slice(words, 0, strlen(signs[i]));
    rf_str word = leading_word(words);
    return word.n <= MAX_LABEL_BYTES && word.n && !rf_is_lower(word.p[0]) ? word : (rf_str){0};
}

/* Reads the entry's label and number from the start of `words`, and returns what follows them. */
static rf_str read_numbering(rf_outline_entry *entry, rf_str words, bool is_title)
{
    rf_str label = {0}, rest = words;
    rf_section_number number;
    size_t n_bytes = rf_section_number_read(rest, &number);
    if (!n_bytes) {
        label = label_of(words);
        rest = skip_any(rf_str_from(words, label.n), ". ");
        n_bytes = label.n ? rf_section_number_read(rest, &number) : 0;
    }
    if (!n_bytes)
        return words;
    bool in_digits = rf_is_digit(rest.p[0]);
    rest = rf_str_from(rest, n_bytes);
    bool is_punctuated = rest.n && (rf_is_one_of(rest.p[0], ".):") || rest.p[0] & 0x80);
    bool is_plain_enough = (is_title && (in_digits || label.n)) || number.n_parts > 1 || rf_str_is(label, "§");
    if (!is_punctuated && !is_plain_enough)
        return words;
    entry->label = label;
    entry->number = number;
    return skip_any(rest, ".):- ");
}

static bool has_lower_case(rf_str text)
{
    for (size_t i = 0; i < text.n; i++)
        if (rf_is_lower(text.p[i]))
            return true;
    return false;
}

/* A short line after a blank one, with a blank line, a rule or indented text under it. */
static bool stands_as_title(rf_str line, rf_str next, bool after_blank)
{
    bool is_set_off = rf_line_blank(next) || rf_line_is_rule(next) || rf_line_indent(next) > rf_line_indent(line);
    return after_blank && is_set_off && rf_str_trim(line).n <= MAX_TITLE_BYTES;
}

static rf_outline_entry read_entry(rf_str text, size_t at, rf_block_kind kind, bool after_blank)
{
    rf_str line = rf_line_at(text, at), next = rf_line_at(text, at + line.n);
    rf_outline_entry entry = {.line = {at, at + line.n}};
    int level = kind == RF_BLOCK_HEADING ? rf_line_heading_level(line) : 0;
    bool is_title = kind == RF_BLOCK_HEADING || stands_as_title(line, next, after_blank);
    rf_str words = read_numbering(&entry, skip_any(rf_str_trim(line), "#=*_ "), is_title);

    bool is_sentence = rf_line_ends_sentence(line) || rf_is_one_of(rf_str_trim(line).p[rf_str_trim(line).n - 1], ",;");
    bool is_item = kind != RF_BLOCK_HEADING && !entry.number.n_parts && (is_sentence || rf_line_is_list_item(line));
    if (!is_title || is_item || rf_line_is_rule(line))
        return entry;
    entry.title = words.n ? words : rf_str_trim(line);
    if (level)
        entry.rank = level;
    else if (kind == RF_BLOCK_HEADING)
        entry.rank = rf_str_starts(next, "-") ? 2 : 1;
    else
        entry.rank = PLAIN_RANK + 2 * (int)RF_MIN(rf_line_indent(line), 100) + has_lower_case(words);
    return entry;
}

bool rf_outline_make(rf_outline *outline, const rf_segments *segments, rf_error *err)
{
    rf_str text = rf_buf_str(&segments->clean.text);
    const rf_segment *unit = segments->units.items;
    bool after_blank = true;
    for (size_t at = 0; at < text.n;) {
        rf_str line = rf_line_at(text, at);
        while (unit->span.end <= at)
            unit++;
        if (!rf_line_blank(line) && !rf_block_is_record(unit->kind)) {
            rf_outline_entry entry = read_entry(text, at, unit->kind, after_blank);
            if ((entry.title.n || entry.number.n_parts) && !rf_array_push(outline, entry, err))
                return false;
        }
        after_blank = rf_line_blank(line);
        at += line.n;
    }
    return true;
}

/* Sections */

static int last_part(const rf_outline_entry *entry)
{
    return entry->number.parts[entry->number.n_parts - 1];
}

static bool is_marked_heading(const rf_outline_entry *entry)
{
    return entry->title.n && entry->rank < PLAIN_RANK;
}

bool rf_outline_is_sure_title(const rf_outline_entry *entry)
{
    return is_marked_heading(entry) || (entry->title.n && (entry->number.n_parts || !has_lower_case(entry->title)));
}

/* Whether `other` is numbered in the same series as `entry`, as 3.1 and 3.4 are. */
static bool in_same_series(const rf_outline_entry *entry, const rf_outline_entry *other)
{
    int n_parts = entry->number.n_parts;
    return other->number.n_parts == n_parts && rf_same_word(entry->label, other->label) &&
           memcmp(entry->number.parts, other->number.parts, (n_parts - 1) * sizeof(int)) == 0;
}

/* Whether `other` comes next at a higher level, as 4 and 4.1 do after 3.2. */
static bool follows_parent(const rf_outline_entry *entry, const rf_outline_entry *other)
{
    if (other->number.n_parts == 1 && !other->title.n) /* it may be an item of a list */
        return false;
    for (int i = 0; i < RF_MIN(entry->number.n_parts - 1, other->number.n_parts); i++)
        if (other->number.parts[i] != entry->number.parts[i])
            return other->number.parts[i] == entry->number.parts[i] + 1;
    return false;
}

/* The entry with the next number, or NULL. A list inside the section starts at 1 again, and is passed over. */
static const rf_outline_entry *find_successor(const rf_outline *outline, const rf_outline_entry *entry)
{
    const rf_outline_entry *inner = NULL; /* the last item of such a list */
    for (const rf_outline_entry *other = entry + 1; other < RF_END(outline); other++) {
        if (follows_parent(entry, other))
            return other;
        if (!in_same_series(entry, other))
            continue;
        bool is_next = last_part(other) == last_part(entry) + 1;
        bool continues_inner = inner && last_part(other) == last_part(inner) + 1;
        bool is_title_after_items = inner && !inner->title.n && other->title.n && entry->title.n;
        if (is_next && (!continues_inner || is_title_after_items))
            return other;
        if (continues_inner || last_part(other) == 1)
            inner = other;
    }
    return NULL;
}

static bool has_predecessor(const rf_outline *outline, const rf_outline_entry *entry)
{
    for (const rf_outline_entry *other = outline->items; other < entry; other++)
        if (in_same_series(entry, other) && last_part(other) + 1 == last_part(entry))
            return true;
    return false;
}

static size_t next_title_start(const rf_outline *outline, const rf_outline_entry *entry, int max_rank, size_t n_bytes)
{
    for (const rf_outline_entry *other = entry + 1; other < RF_END(outline); other++)
        if (other->title.n && other->rank <= max_rank)
            return other->line.start;
    return n_bytes;
}

rf_span rf_outline_section(const rf_outline *outline, size_t index, size_t n_bytes)
{
    const rf_outline_entry *entry = &outline->items[index];
    size_t start = entry->line.start;
    if (is_marked_heading(entry) || !entry->number.n_parts)
        return (rf_span){start, next_title_start(outline, entry, entry->rank, n_bytes)};
    const rf_outline_entry *successor = find_successor(outline, entry);
    if (successor)
        return (rf_span){start, successor->line.start};
    if (entry->number.n_parts == 1 && !has_predecessor(outline, entry))
        return (rf_span){start, start};
    size_t end = next_title_start(outline, entry, PLAIN_RANK - 1, n_bytes);
    return (rf_span){start, entry->title.n ? end : RF_MIN(end, entry->line.end + LAST_ITEM_BYTES)};
}
