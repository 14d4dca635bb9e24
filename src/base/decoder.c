#include "base/decoder.h"

#include <errno.h>

#include "base/macros.h"
#include "base/utf8.h"

bool rf_encoding_is_utf8(const char *encoding)
{
    return strcasecmp(encoding, "UTF-8") == 0 || strcasecmp(encoding, "UTF8") == 0;
}

/* Files that go by these names are in Microsoft's supersets. Strict Shift JIS would also turn backslashes into yen. */
static const char *superset_of(const char *encoding)
{
    static const char *const supersets[][2] = {
        {"SHIFT_JIS", "CP932"}, {"SHIFT-JIS", "CP932"}, {"SJIS", "CP932"}, {"GB2312", "GB18030"}};
    for (size_t i = 0; i < RF_COUNT(supersets); i++)
        if (strcasecmp(encoding, supersets[i][0]) == 0)
            return supersets[i][1];
    return encoding;
}

static size_t unit_bytes_of(const char *encoding)
{
    if (strncasecmp(encoding, "UTF", 3) != 0)
        return 1;
    if (strstr(encoding, "32"))
        return 4;
    return strstr(encoding, "16") ? 2 : 1;
}

bool rf_decoder_open(rf_decoder *decoder, const char *encoding, rf_error *err)
{
    *decoder = (rf_decoder){0};
    if (rf_encoding_is_utf8(encoding))
        return true;
    iconv_t converter = iconv_open("UTF-8", superset_of(encoding));
    if ((intptr_t)converter == -1)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "this system has no encoding \"%s\"; use one that `iconv -l` lists, such as windows-1250",
                       encoding);
    *decoder = (rf_decoder){converter, unit_bytes_of(encoding)};
    return true;
}

void rf_decoder_close(rf_decoder *decoder)
{
    if (decoder->converter)
        iconv_close(decoder->converter);
    *decoder = (rf_decoder){0};
}

/* One call of iconv. Returns its errno, or 0. With NULLs it writes a letter that was waiting for a combining mark. */
static int convert_chunk(iconv_t converter, rf_buf *out, char **from, size_t *n_left)
{
    char chunk[1 << 14], *to = chunk;
    size_t n_free = sizeof chunk;
    int error = iconv(converter, from, n_left, &to, &n_free) == (size_t)-1 ? errno : 0;
    rf_utf8_repair(out, (rf_str){chunk, to - chunk});
    return error;
}

size_t rf_decoder_feed(rf_decoder *decoder, rf_buf *out, rf_str bytes, bool is_last)
{
    if (!decoder->converter) {
        size_t n_used = is_last ? bytes.n : bytes.n - rf_utf8_unfinished(bytes);
        rf_utf8_repair(out, rf_str_slice(bytes, 0, n_used));
        return n_used;
    }
    char *from = (char *)bytes.p;
    size_t n_left = bytes.n;
    while (n_left) {
        int error = convert_chunk(decoder->converter, out, &from, &n_left);
        if (error == EINVAL && !is_last)
            break;
        if (error && error != E2BIG) {
            size_t n_skipped = RF_MIN(decoder->unit_bytes, n_left);
            from += n_skipped;
            n_left -= n_skipped;
            rf_utf8_put(out, RF_REPLACEMENT_CHARACTER);
        }
    }
    if (is_last)
        convert_chunk(decoder->converter, out, NULL, NULL);
    return bytes.n - n_left;
}
