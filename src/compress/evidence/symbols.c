/* symbols.c: every use in code of a name that the question mentions.
 *
 * "Who calls parse_line?" is answered by all the uses of that name, and a score cannot rank one above another. */
#include "base/macros.h"
#include "compress/evidence/marker.h"
#include "compress/segment/lines.h"

enum { MAX_SYMBOLS = 16, MIN_SYMBOL_BYTES = 3, FEW_UNITS = 12 };

/* A name in more of the units than this is part of the language, as None is. */
static const double COMMON_SHARE = 0.1;

/* The next name from `*at` on. Empty at the end of the text. */
static rf_str next_name(rf_str text, size_t *at)
{
    while (*at < text.n && !rf_is_name_byte(text.p[*at]))
        ++*at;
    size_t start = *at;
    while (*at < text.n && rf_is_name_byte(text.p[*at]))
        ++*at;
    return rf_str_slice(text, start, *at);
}

/* Whether the question spells the name as code: parse_line, parseLine, parse(), `parse`, or Parser inside a sentence.
 */
static bool is_symbol(rf_str question, rf_str name)
{
    size_t start = name.p - question.p;
    rf_str before = rf_str_trim(rf_str_slice(question, 0, start));
    rf_str after = rf_str_from(question, start + name.n);
    if (rf_str_starts(after, "(") || rf_str_starts(after, "`"))
        return true;
    bool opens_sentence = !before.n || rf_is_one_of(before.p[before.n - 1], ".:?!\"");
    for (size_t i = 0; i < name.n; i++) {
        bool is_capital = name.p[i] >= 'A' && name.p[i] <= 'Z';
        if (name.p[i] == '_' || (is_capital && (i > 0 || !opens_sentence)))
            return true;
    }
    return false;
}

static bool uses(const rf_marker *marker, int unit, rf_str symbol)
{
    if (marker->segments->units.items[unit].kind != RF_BLOCK_CODE)
        return false;
    rf_str code = rf_segments_unit(marker->segments, unit);
    size_t at = 0;
    for (rf_str name = next_name(code, &at); name.n; name = next_name(code, &at))
        if (rf_str_equal(name, symbol))
            return true;
    return false;
}

static void mark_uses(rf_marker *marker, rf_str symbol)
{
    int n_units = marker->scores->n_units, n_using = 0;
    for (int unit = 0; unit < n_units; unit++)
        n_using += uses(marker, unit, symbol);
    if (n_using > FEW_UNITS && n_using > COMMON_SHARE * n_units)
        return;
    for (int unit = 0; unit < n_units; unit++)
        if (uses(marker, unit, symbol))
            rf_mark_units(marker, (rf_unit_range){unit, unit + 1}, RF_REASON_MATCH);
}

void rf_mark_symbols(rf_marker *marker)
{
    int n_symbols = 0;
    size_t at = 0;
    while (at < marker->question.n && n_symbols < MAX_SYMBOLS) {
        rf_str name = next_name(marker->question, &at);
        if (name.n < MIN_SYMBOL_BYTES || !is_symbol(marker->question, name))
            continue;
        mark_uses(marker, name);
        n_symbols++;
    }
}
