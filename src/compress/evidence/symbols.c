/* symbols.c: every use in code of a name that the question mentions.
 *
 * "Who calls parse_line?" is answered by all the uses of that name, and a score cannot rank one above another. */
#include "base/macros.h"
#include "compress/evidence/search.h"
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

typedef struct {
    rf_str names[MAX_SYMBOLS];
    int n;
} symbol_list;

static symbol_list symbols_in(rf_str question)
{
    symbol_list symbols = {0};
    for (size_t at = 0; at < question.n && symbols.n < MAX_SYMBOLS;) {
        rf_str name = next_name(question, &at);
        if (name.n >= MIN_SYMBOL_BYTES && is_symbol(question, name))
            symbols.names[symbols.n++] = name;
    }
    return symbols;
}

/* A bit for each of the symbols that the code uses. */
static unsigned uses_in(rf_str code, const symbol_list *symbols)
{
    unsigned uses = 0;
    size_t at = 0;
    for (rf_str name = next_name(code, &at); name.n; name = next_name(code, &at))
        for (int i = 0; i < symbols->n; i++)
            uses |= (unsigned)rf_str_equal(name, symbols->names[i]) << i;
    return uses;
}

bool rf_mark_symbols(rf_search *search, rf_error *err)
{
    symbol_list symbols = symbols_in(search->question);
    int n_units = search->scores->n_units;
    unsigned *uses = rf_alloc(n_units, sizeof *uses, err);
    if (!uses)
        return false;
    for (int unit = 0; symbols.n && unit < n_units; unit++)
        if (search->segments->units.items[unit].kind == RF_BLOCK_CODE)
            uses[unit] = uses_in(rf_segments_unit(search->segments, unit), &symbols);

    unsigned rare = 0;
    for (int i = 0; i < symbols.n; i++) {
        int n_using = 0;
        for (int unit = 0; unit < n_units; unit++)
            n_using += (int)(uses[unit] >> i & 1);
        if (n_using <= FEW_UNITS || n_using <= COMMON_SHARE * n_units)
            rare |= 1u << i;
    }
    for (int unit = 0; unit < n_units; unit++)
        if (uses[unit] & rare)
            rf_mark_units(search, (rf_unit_range){unit, unit + 1}, RF_REASON_MATCH);
    free(uses);
    return true;
}
