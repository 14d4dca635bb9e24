/* extremes.c: the records that hold the least and the greatest value of each numeric field.
 *
 * "Is A-17 the largest?" has a key, and in most languages no word that riffle knows to be a comparison. With these
 * records beside the one that is named, the answer is right all the same. */
#include <math.h>

#include "base/macros.h"
#include "compress/evidence/search.h"
#include "compress/segment/lines.h"

enum { MAX_FIELDS = 32 };

typedef struct {
    double least, greatest;
    int least_unit, greatest_unit;
    int n_values;
} field_range;

/* The value of a field such as 1,200.50 or "size": -3 or $12 kB, or NAN. The digits of a date or a time are read as one
 * number, which sorts as they do. */
static double value_of(rf_str field)
{
    size_t at = 0;
    for (size_t i = 1; i < field.n; i++)
        if (rf_is_one_of(field.p[i], ":=") && !rf_is_digit(field.p[i - 1]))
            at = i + 1;
    while (at < field.n && !rf_is_digit(field.p[at]) && !rf_is_letter(field.p[at]))
        at++;
    if (at == field.n || !rf_is_digit(field.p[at]))
        return NAN;

    double sign = at > 0 && field.p[at - 1] == '-' ? -1 : 1;
    double digits = 0, divisor = 1;
    bool in_fraction = false;
    for (; at < field.n && (rf_is_digit(field.p[at]) || rf_is_one_of(field.p[at], ".,-:T ")); at++) {
        in_fraction |= field.p[at] == '.';
        if (!rf_is_digit(field.p[at]))
            continue;
        digits = 10 * digits + (field.p[at] - '0');
        divisor *= in_fraction ? 10 : 1;
    }
    return sign * digits / divisor;
}

/* The next field of a record. A delimiter between double quotes is part of the field. */
static rf_str next_field(rf_str record, const char *delimiters, size_t *at)
{
    size_t start = *at, end = *at;
    bool quoted = false;
    for (; end < record.n && (quoted || !rf_is_one_of(record.p[end], delimiters)); end++)
        quoted ^= record.p[end] == '"';
    *at = end + 1;
    return rf_str_slice(record, start, end);
}

static void note_value(field_range *range, double value, int unit)
{
    if (!range->n_values || value < range->least) {
        range->least = value;
        range->least_unit = unit;
    }
    if (!range->n_values || value > range->greatest) {
        range->greatest = value;
        range->greatest_unit = unit;
    }
    range->n_values++;
}

void rf_mark_extremes(rf_search *search, rf_unit_range run)
{
    field_range ranges[MAX_FIELDS] = {0};
    for (int unit = run.first; unit < run.end; unit++) {
        rf_str record = rf_segments_unit(search->segments, unit);
        bool has_columns = memchr(record.p, '|', record.n) || memchr(record.p, '\t', record.n);
        size_t at = 0;
        for (int i = 0; i < MAX_FIELDS && at < record.n; i++) {
            double value = value_of(next_field(record, has_columns ? "|\t" : ",;", &at));
            if (!isnan(value))
                note_value(&ranges[i], value, unit);
        }
    }
    for (const field_range *range = ranges; range < ranges + MAX_FIELDS; range++) {
        if (range->n_values < (run.end - run.first) / 4)
            continue;
        rf_mark_units(search, (rf_unit_range){range->least_unit, range->least_unit + 1}, RF_REASON_CONTEXT);
        rf_mark_units(search, (rf_unit_range){range->greatest_unit, range->greatest_unit + 1}, RF_REASON_CONTEXT);
    }
}
