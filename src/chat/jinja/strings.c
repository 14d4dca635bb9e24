/* strings.c: string methods and filters. Each byte of a result keeps the mark of the byte that it came from. */
#include <utf8proc.h>

#include "base/utf8.h"
#include "base/white_space.h"
#include "chat/jinja/builtins.h"

enum { FEW_BYTES = 64 }; /* searching this many bytes costs one step */

/* Python's whitespace. */
static bool is_space(int32_t c)
{
    return rf_is_white_space(c) || (c >= 0x1C && c <= 0x1F);
}

/* The length of the character at `at` if it is to be stripped, or else 0. */
static size_t stripped_at(rf_str s, size_t at, const rf_str *characters)
{
    size_t end = at;
    int32_t c = rf_utf8_next(s, &end);
    bool stripped = characters ? rf_str_find(*characters, rf_str_slice(s, at, end), 0) != RF_NOT_FOUND : is_space(c);
    return stripped ? end - at : 0;
}

rfj_text rfj_strip(rfj_text text, const rf_str *characters, int sides)
{
    size_t start = 0, end = text.s.n;
    while ((sides & RFJ_LEFT) && start < end) {
        size_t n_bytes = stripped_at(text.s, start, characters);
        if (n_bytes == 0)
            break;
        start += n_bytes;
    }
    while ((sides & RFJ_RIGHT) && start < end) {
        size_t last = rf_utf8_floor(text.s, end - 1);
        if (last < start || !stripped_at(text.s, last, characters))
            break;
        end = last;
    }
    return rfj_text_slice(text, start, end);
}

static rfj_value strip(rfj_run *run, rfj_value v, rfj_arguments arguments, int sides)
{
    rfj_value characters = rfj_get_argument(arguments, 0, "chars");
    const rf_str *set = characters.kind == RFJ_STRING ? &characters.text.s : NULL;
    if (!rfj_step(run, set && set->n > FEW_BYTES ? v.text.s.n * set->n : 0))
        return v;
    rfj_text kept = rfj_strip(v.text, set, sides);
    rfj_step(run, (v.text.s.n - kept.s.n) * 32);
    return rfj_string(kept);
}

static rfj_text text_argument(rfj_run *run, rfj_arguments arguments, size_t position, const char *name)
{
    return rfj_print(run, rfj_get_argument(arguments, position, name));
}

/* A count that is absent or negative means no limit. */
static size_t limit_argument(rfj_arguments arguments, size_t position, const char *name)
{
    rfj_value limit = rfj_get_argument(arguments, position, name);
    return limit.kind == RFJ_INT && limit.integer >= 0 ? (size_t)limit.integer : SIZE_MAX;
}

static rfj_value has_affix(rfj_run *run, rfj_value v, rfj_arguments arguments, int side)
{
    rfj_value wanted = rfj_get_argument(arguments, 0, "");
    rfj_items choices = rfj_is_list(wanted) ? wanted.list : (rfj_items){&wanted, 1};
    rf_str s = v.text.s;
    for (size_t i = 0; i < choices.n && rfj_step(run, 0); i++) {
        rf_str part = rfj_print(run, choices.items[i]).s;
        if (part.n <= s.n && rfj_step(run, part.n) &&
            memcmp(side == RFJ_LEFT ? s.p : s.p + s.n - part.n, part.p, part.n) == 0)
            return rfj_bool(true);
    }
    return rfj_bool(false);
}

static rfj_value remove_affix(rfj_run *run, rfj_value v, rfj_arguments arguments, int side)
{
    size_t n = text_argument(run, arguments, 0, "").s.n, length = v.text.s.n;
    if (n > length || !rfj_is_truthy(has_affix(run, v, arguments, side)))
        return v;
    return rfj_string(side == RFJ_LEFT ? rfj_text_slice(v.text, n, length) : rfj_text_slice(v.text, 0, length - n));
}

/* The first `separator` at or after `from`, or the first run of whitespace if that is empty. Both ends are s.n if there
 * is none. */
static rf_span find_separator(rf_str s, rf_str separator, size_t from)
{
    if (separator.n) {
        size_t at = rf_str_find(s, separator, from);
        return at == RF_NOT_FOUND ? (rf_span){s.n, s.n} : (rf_span){at, at + separator.n};
    }
    while (from < s.n && !stripped_at(s, from, NULL))
        rf_utf8_next(s, &from);
    return (rf_span){from, s.n - rfj_strip((rfj_text){.s = rf_str_from(s, from)}, NULL, RFJ_LEFT).s.n};
}

static size_t count_separators(rfj_run *run, rf_str s, rf_str separator)
{
    size_t n = 0;
    rfj_step(run, s.n * (separator.n ? 4 : 32));
    rf_span found = {0};
    while (rfj_step(run, 64)) {
        found = find_separator(s, separator, found.end);
        if (found.start == s.n)
            break;
        n++;
    }
    return run->failed ? 0 : n;
}

/* Splits at no more than `limit` separators, counted from `side`. */
static rfj_value split_at(rfj_run *run, rfj_text text, rf_str separator, size_t limit, int side)
{
    size_t n_found = count_separators(run, text.s, separator);
    size_t n_splits = n_found < limit ? n_found : limit, n_skipped = side == RFJ_RIGHT ? n_found - n_splits : 0;
    rfj_value parts = rfj_collection(run, RFJ_LIST, n_splits + 1);
    rf_span found = {0};
    size_t start = 0;
    for (size_t i = 0; i < n_skipped + n_splits; i++) {
        found = find_separator(text.s, separator, found.end);
        if (i >= n_skipped) {
            rfj_append(&parts, rfj_string(rfj_text_slice(text, start, found.start)));
            start = found.end;
        }
    }
    rfj_append(&parts, rfj_string(rfj_text_slice(text, start, text.s.n)));
    return parts;
}

static rfj_value split(rfj_run *run, rfj_value v, rfj_arguments arguments, int side)
{
    rfj_value separator = rfj_get_argument(arguments, 0, "sep");
    size_t limit = limit_argument(arguments, 1, "maxsplit");
    if (separator.kind == RFJ_STRING)
        return separator.text.s.n ? split_at(run, v.text, separator.text.s, limit, side)
                                  : rfj_fail(run, "empty separator");
    rfj_text text = rfj_strip(v.text, NULL, limit == SIZE_MAX ? RFJ_BOTH : side);
    rfj_step(run, (v.text.s.n - text.s.n) * 32);
    return text.s.n ? split_at(run, text, RF_STR(""), limit, side) : rfj_collection(run, RFJ_LIST, 0);
}

static rfj_value split_lines(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)arguments, (void)unused;
    rfj_value lines = split_at(run, v.text, RF_STR("\n"), SIZE_MAX, RFJ_LEFT);
    if (lines.list.n && lines.list.items[lines.list.n - 1].text.s.n == 0)
        lines.list.n--;
    for (size_t i = 0; i < lines.list.n; i++)
        lines.list.items[i].text.s.n -= rf_str_ends(lines.list.items[i].text.s, "\r");
    return lines;
}

rfj_value rfj_join(rfj_run *run, rfj_items items, rfj_text separator)
{
    rfj_builder out = {0};
    for (size_t i = 0; i < items.n && !run->failed; i++) {
        if (i)
            rfj_put(run, &out, separator);
        rfj_put(run, &out, rfj_print(run, items.items[i]));
    }
    return rfj_finish(run, &out);
}

static rfj_value join(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)unused;
    return rfj_join(run, rfj_iterate(run, rfj_get_argument(arguments, 0, "")), v.text);
}

static rfj_value replace(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)unused;
    rf_str old = text_argument(run, arguments, 0, "old").s;
    if (old.n == 0)
        return rfj_fail(run, "cannot replace the empty string");
    rfj_value parts = split_at(run, v.text, old, limit_argument(arguments, 2, "count"), RFJ_LEFT);
    return rfj_join(run, parts.list, text_argument(run, arguments, 1, "new"));
}

static rfj_value count(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)unused;
    rf_str part = text_argument(run, arguments, 0, "").s;
    return rfj_int((long long)(part.n ? count_separators(run, v.text.s, part) : rfj_length(run, v) + 1));
}

static rfj_value find(rfj_run *run, rfj_value v, rfj_arguments arguments, int side)
{
    rf_str s = v.text.s, part = text_argument(run, arguments, 0, "").s;
    size_t found = rf_str_find(s, part, 0);
    for (size_t at = found; side == RFJ_RIGHT && at != RF_NOT_FOUND && rfj_step(run, 64 + part.n * 4);) {
        found = at;
        at = rf_str_find(s, part, at + 1);
    }
    rfj_step(run, s.n * 4);
    return rfj_int(found == RF_NOT_FOUND ? -1 : (long long)rfj_length(run, rfj_trusted(rf_str_slice(s, 0, found))));
}

enum { LOWER, UPPER, CAPITALISED, TITLE };

static rfj_value change_case(rfj_run *run, rfj_value v, rfj_arguments arguments, int style)
{
    (void)arguments;
    rf_buf out = {0};
    bool upper = style != LOWER;
    for (size_t at = 0; at < v.text.s.n && rfj_step(run, 0);) {
        int32_t c = rf_utf8_next(v.text.s, &at);
        if (upper && c == 0xDF) /* Python upper-cases a sharp s as two letters */
            rf_buf_puts(&out, style == UPPER ? "SS" : "Ss");
        else
            rf_utf8_put(&out, upper ? utf8proc_toupper(c) : utf8proc_tolower(c));
        upper = style == UPPER || (style == TITLE && (is_space(c) || (c < 0x80 && strchr("-({[<", c))));
    }
    return rfj_adopt(run, &out, rfj_highest_mark(v.text));
}

rfj_value rfj_lower(rfj_run *run, rfj_value string)
{
    return change_case(run, string, (rfj_arguments){0}, LOWER);
}

static rfj_value indent(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)unused;
    rfj_value width = rfj_get_argument(arguments, 0, "width");
    if (width.kind != RFJ_STRING)
        width = rfj_binary_op(run, RFJ_MULTIPLY, rfj_trusted(RF_STR(" ")), width.kind == RFJ_INT ? width : rfj_int(4));
    bool first = rfj_is_truthy(rfj_get_argument(arguments, 1, "first"));
    bool blank = rfj_is_truthy(rfj_get_argument(arguments, 2, "blank"));
    rfj_items lines = split_at(run, v.text, RF_STR("\n"), SIZE_MAX, RFJ_LEFT).list;
    for (size_t i = 0; i < lines.n; i++)
        if (i == 0 ? first : blank || lines.items[i].text.s.n)
            lines.items[i] = rfj_binary_op(run, RFJ_CONCATENATE, width, lines.items[i]);
    return rfj_join(run, lines, rfj_trusted(RF_STR("\n")).text);
}

static rfj_value escape(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)arguments, (void)unused;
    static const char *const entities[][2] = {{"&", "&amp;"},  {"<", "&lt;"},  {">", "&gt;"},
                                              {"\"", "&#34;"}, {"'", "&#39;"}, {0}};
    for (size_t i = 0; entities[i][0]; i++)
        v = rfj_join(run, split_at(run, v.text, rf_cstr(entities[i][0]), SIZE_MAX, RFJ_LEFT).list,
                     rfj_trusted(rf_cstr(entities[i][1])).text);
    return v;
}

/* str.format, supporting only the plain "{}". */
static rfj_value format(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)unused;
    rfj_items parts = split_at(run, v.text, RF_STR("{}"), SIZE_MAX, RFJ_LEFT).list;
    if (parts.n != arguments.n + 1)
        return rfj_fail(run, "format() needs one {} for each argument");
    for (size_t i = 0; i < arguments.n; i++)
        parts.items[i] = rfj_binary_op(run, RFJ_CONCATENATE, parts.items[i], arguments.items[i].value);
    return rfj_join(run, parts, rfj_trusted(RF_STR("")).text);
}

static rfj_value identity(rfj_run *run, rfj_value v, rfj_arguments arguments, int unused)
{
    (void)run, (void)arguments, (void)unused;
    return v;
}

const rfj_builtin rfj_string_methods[] = {
    {"strip", strip, RFJ_BOTH},
    {"lstrip", strip, RFJ_LEFT},
    {"rstrip", strip, RFJ_RIGHT},
    {"startswith", has_affix, RFJ_LEFT},
    {"endswith", has_affix, RFJ_RIGHT},
    {"removeprefix", remove_affix, RFJ_LEFT},
    {"removesuffix", remove_affix, RFJ_RIGHT},
    {"split", split, RFJ_LEFT},
    {"rsplit", split, RFJ_RIGHT},
    {"splitlines", split_lines, 0},
    {"find", find, RFJ_LEFT},
    {"rfind", find, RFJ_RIGHT},
    {"count", count, 0},
    {"join", join, 0},
    {"replace", replace, 0},
    {"format", format, 0},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALISED},
    {"title", change_case, TITLE},
    {0},
};

const rfj_builtin rfj_string_filters[] = {
    {"string", identity, 0},
    {"safe", identity, 0},
    {"trim", strip, RFJ_BOTH},
    {"replace", replace, 0},
    {"indent", indent, 0},
    {"escape", escape, 0},
    {"e", escape, 0},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALISED},
    {"title", change_case, TITLE},
    {0},
};
