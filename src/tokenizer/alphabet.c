#include "tokenizer/alphabet.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

/* Decodes one character of GPT-2's byte alphabet, or returns -1. The bytes 33..126, 161..172 and 174..255 are their own
 * characters. The other 68 (0..32, 127..160 and 173) are mapped, in order, to U+0100 and up. */
static int byte_of_character(int32_t c)
{
    if (c < 0x100)
        return c;
    int index = c - 0x100;
    if (index <= 32)
        return index;
    if (index < 67)
        return index - 33 + 127;
    return index == 67 ? 173 : -1;
}

void rf_byte_level_decode(rf_buf *out, rf_str printed)
{
    size_t start = out->n;
    rf_buf_put(out, printed);
    if (out->failure)
        return;
    char *to = out->p + start;
    for (size_t at = 0; at < printed.n;) {
        size_t from = at;
        int byte = printed.p[at] & 0x80 ? byte_of_character(rf_utf8_next(printed, &at)) : printed.p[at++];
        if (byte >= 0)
            *to++ = (char)byte;
        else
            to = (char *)memcpy(to, printed.p + from, at - from) + (at - from);
    }
    rf_buf_truncate(out, to - out->p);
}

static int32_t character_of_byte(unsigned char byte)
{
    if (byte <= 32)
        return 0x100 + byte;
    if (byte >= 127 && byte <= 160)
        return 0x100 + 33 + byte - 127;
    return byte == 173 ? 0x100 + 67 : byte;
}

void rf_byte_level_encode(rf_buf *out, rf_str bytes)
{
    for (size_t i = 0; i < bytes.n; i++)
        rf_utf8_put(out, character_of_byte(bytes.p[i]));
}

void rf_sentencepiece_decode(rf_buf *out, rf_str printed)
{
    const rf_str mark = RF_STR(RF_SPACE_MARK);
    for (size_t at; (at = rf_str_find(printed, mark, 0)) != RF_NOT_FOUND;) {
        rf_buf_append(out, printed.p, at);
        rf_buf_putc(out, ' ');
        printed = rf_str_from(printed, at + mark.n);
    }
    rf_buf_put(out, printed);
}

int rf_sentencepiece_byte(rf_str printed)
{
    if (printed.n != strlen("<0x00>") || !rf_str_starts(printed, "<0x") || !rf_str_ends(printed, ">"))
        return -1;
    if (!isxdigit((unsigned char)printed.p[3]) || !isxdigit((unsigned char)printed.p[4]))
        return -1;
    return (int)strtol(printed.p + 3, NULL, 16);
}
