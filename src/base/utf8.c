#include "base/utf8.h"

#include <utf8proc.h>

static bool is_continuation(char byte)
{
    return (byte & 0xC0) == 0x80;
}

/* The length of the multibyte character that `lead` begins, or 0 if it begins none. */
static size_t announced_length(unsigned char lead)
{
    if (lead < 0xC2 || lead > 0xF4)
        return 0;
    if (lead < 0xE0)
        return 2;
    return lead < 0xF0 ? 3 : 4;
}

/* The length of the valid character at `at`, or a negative number. */
static ptrdiff_t decode(rf_str text, size_t at, int32_t *code_point)
{
    *code_point = (unsigned char)text.p[at];
    if (*code_point < 0x80)
        return 1;
    return utf8proc_iterate((const uint8_t *)text.p + at, (ptrdiff_t)(text.n - at), code_point);
}

int32_t rf_utf8_next(rf_str text, size_t *at)
{
    int32_t code_point;
    ptrdiff_t n = decode(text, *at, &code_point);
    *at += n > 0 ? n : 1;
    return n > 0 ? code_point : RF_REPLACEMENT_CHARACTER;
}

size_t rf_utf8_length(rf_str text)
{
    size_t n = 0;
    for (size_t at = 0; at < text.n; n++)
        rf_utf8_next(text, &at);
    return n;
}

size_t rf_utf8_floor(rf_str text, size_t at)
{
    for (int steps = 0; steps < 3 && at > 0 && at < text.n && is_continuation(text.p[at]); steps++)
        at--;
    return at;
}

size_t rf_utf8_valid_prefix(rf_str text)
{
    size_t at = 0;
    int32_t unused;
    while (at < text.n) {
        ptrdiff_t length = decode(text, at, &unused);
        if (length <= 0)
            break;
        at += length;
    }
    return at;
}

size_t rf_utf8_unfinished(rf_str text)
{
    if (text.n == 0)
        return 0;
    size_t start = rf_utf8_floor(text, text.n - 1);
    size_t needed = announced_length(text.p[start]);
    return text.n - start < needed ? text.n - start : 0;
}

bool rf_is_ascii(rf_str text)
{
    for (size_t i = 0; i < text.n; i++)
        if ((unsigned char)text.p[i] >= 0x80)
            return false;
    return true;
}

/* Counts in a run of bytes above ASCII. */
static rf_utf8_counts count_in_run(rf_str text)
{
    rf_utf8_counts counts = {0};
    for (size_t at = 0; at < text.n; at++) {
        size_t announced = announced_length(text.p[at]), length = 1;
        while (length < announced && at + length < text.n && is_continuation(text.p[at + length]))
            length++;
        if (length == announced || length == 3) {
            counts.n_multibyte++;
            at += length - 1;
        } else {
            counts.n_stray++;
        }
    }
    return counts;
}

rf_utf8_counts rf_utf8_count(rf_str text)
{
    rf_utf8_counts total = {0};
    for (size_t at = 0; at < text.n; at++) {
        size_t start = at;
        while (at < text.n && (unsigned char)text.p[at] >= 0x80)
            at++;
        rf_utf8_counts run = count_in_run(rf_str_slice(text, start, at));
        total.n_stray += run.n_stray;
        if (!run.n_stray)
            total.n_multibyte += run.n_multibyte;
    }
    return total;
}

rf_str rf_utf8_without_bom(rf_str text)
{
    return rf_str_starts(text, "\xEF\xBB\xBF") ? rf_str_from(text, 3) : text;
}

void rf_utf8_put(rf_buf *out, int32_t code_point)
{
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(code_point))
        code_point = RF_REPLACEMENT_CHARACTER;
    rf_buf_append(out, bytes, utf8proc_encode_char(code_point, bytes));
}

void rf_utf8_repair(rf_buf *out, rf_str text)
{
    size_t n_valid = rf_utf8_valid_prefix(text);
    while (n_valid < text.n) {
        rf_buf_append(out, text.p, n_valid);
        rf_utf8_put(out, RF_REPLACEMENT_CHARACTER);
        text = rf_str_from(text, n_valid + 1);
        n_valid = rf_utf8_valid_prefix(text);
    }
    rf_buf_put(out, text);
}
