#include "base/utf8.h"

#include <utf8proc.h>

static bool continues(char byte)
{
    return (byte & 0xC0) == 0x80;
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

size_t rf_utf8_floor(rf_str text, size_t at)
{
    for (int steps = 0; steps < 3 && at > 0 && at < text.n && continues(text.p[at]); steps++)
        at--;
    return at;
}

size_t rf_utf8_valid_prefix(rf_str text)
{
    size_t at = 0;
    int32_t unused;
    for (ptrdiff_t n; at < text.n && (n = decode(text, at, &unused)) > 0;)
        at += n;
    return at;
}

size_t rf_utf8_unfinished(rf_str text)
{
    if (text.n == 0)
        return 0;
    size_t start = rf_utf8_floor(text, text.n - 1);
    unsigned char lead = text.p[start];
    size_t needed = lead > 0xF4 ? 0 : lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : lead >= 0xC2 ? 2 : 0;
    return text.n - start < needed ? text.n - start : 0;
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

void rf_utf8_mend(rf_buf *out, rf_str text)
{
    for (size_t good; (good = rf_utf8_valid_prefix(text)) < text.n; text = rf_str_from(text, good + 1)) {
        rf_buf_append(out, text.p, good);
        rf_utf8_put(out, RF_REPLACEMENT_CHARACTER);
    }
    rf_buf_put(out, text);
}
