#include "cli/input.h"

#include <errno.h>
#include <iconv.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/utf8.h"

enum { SAMPLE_BYTES = 4096 };

/* How files begin. */
#define MAGIC(literal)               \
    {                                \
        literal, sizeof(literal) - 1 \
    }

static const struct {
    rf_str magic;
    const char *encoding;
} byte_order_marks[] = {
    {MAGIC("\xEF\xBB\xBF"), "UTF-8"}, {MAGIC("\xFF\xFE\0\0"), "UTF-32LE"}, {MAGIC("\0\0\xFE\xFF"), "UTF-32BE"},
    {MAGIC("\xFF\xFE"), "UTF-16LE"},  {MAGIC("\xFE\xFF"), "UTF-16BE"},
};

static const struct {
    rf_str magic;
    const char *what, *remedy;
} formats[] = {
    {MAGIC("%PDF-"), "a PDF", "pipe in its text, as from `pdftotext FILE -`"},
    {MAGIC("PK\3\4"), "an office document or a ZIP archive", "save it as text or CSV, or use `pandoc -t plain FILE`"},
    {MAGIC("\xD0\xCF\x11\xE0"), "an office document", "save it as text or CSV"},
    {MAGIC("{\\rtf"), "an RTF document", "save it as text, or use `pandoc -t plain FILE`"},
    {MAGIC("\x1F\x8B"), "compressed with gzip", "pipe it in through `zcat`"},
    {MAGIC("\x89PNG"), "an image", "extract its text with an OCR program first"},
    {MAGIC("\xFF\xD8\xFF"), "an image", "extract its text with an OCR program first"},
};

static bool begins(rf_str bytes, rf_str magic)
{
    return bytes.n >= magic.n && memcmp(bytes.p, magic.p, magic.n) == 0;
}

/* Without a mark, UTF-16 shows by its spaces and line ends: a zero byte beside each, always on the same side. */
static const char *unmarked_utf16(rf_str bytes)
{
    size_t n = RF_MIN(bytes.n, SAMPLE_BYTES), n_little = 0, n_big = 0;
    for (size_t i = 0; i + 1 < n; i += 2) {
        if (!bytes.p[i] && !bytes.p[i + 1])
            return NULL;
        n_little += !bytes.p[i + 1];
        n_big += !bytes.p[i];
    }
    if (bytes.n % 2 || RF_MAX(n_little, n_big) * 20 < n || RF_MIN(n_little, n_big) * 4 > RF_MAX(n_little, n_big))
        return NULL;
    return n_little > n_big ? "UTF-16LE" : "UTF-16BE";
}

/* Other encodings almost never make a valid sequence of several bytes, so a few bad bytes among many good sequences
 * are damage. */
static bool mostly_utf8(rf_str bytes)
{
    size_t n_good = 0, n_bad = 0;
    for (size_t at = 0; at < bytes.n;) {
        size_t start = at;
        n_bad += rf_utf8_next(bytes, &at) == RF_REPLACEMENT_CHARACTER && at - start == 1;
        n_good += at - start > 1;
    }
    return n_good >= n_bad;
}

/* Western text has its accented letters among plain ones. Cyrillic, Greek and East Asian encodings have long runs. */
static bool looks_western(rf_str bytes)
{
    size_t n_high = 0, n_in_runs = 0, run = 0;
    for (size_t i = 0; i < bytes.n; i++) {
        run = (unsigned char)bytes.p[i] >= 0x80 ? run + 1 : 0;
        n_high += run > 0;
        n_in_runs += run > 2;
    }
    return n_in_runs * 4 <= n_high;
}

static bool transcode(rf_buf *out, rf_str bytes, const char *encoding, size_t unit_bytes, rf_error *err)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "this system cannot read %s; save the file as UTF-8", encoding);
    char *from = (char *)bytes.p;
    for (size_t n_left = bytes.n; n_left;) {
        char chunk[4096], *to = chunk;
        size_t room = sizeof chunk;
        bool bad = iconv(converter, &from, &n_left, &to, &room) == (size_t)-1 && errno != E2BIG;
        rf_buf_append(out, chunk, to - chunk);
        if (bad) {
            size_t skip = RF_MIN(unit_bytes, n_left);
            from += skip;
            n_left -= skip;
            rf_utf8_put(out, RF_REPLACEMENT_CHARACTER);
        }
    }
    iconv_close(converter);
    return true;
}

static bool decode(rf_buf *out, rf_str bytes, const char *name, rf_error *err)
{
    const char *encoding = NULL;
    for (size_t i = 0; !encoding && i < RF_COUNT(byte_order_marks); i++)
        if (begins(bytes, byte_order_marks[i].magic)) {
            encoding = byte_order_marks[i].encoding;
            bytes = rf_str_from(bytes, byte_order_marks[i].magic.n);
        }
    encoding = encoding ? encoding : unmarked_utf16(bytes);
    if (encoding && strcmp(encoding, "UTF-8") != 0)
        return transcode(out, bytes, encoding, strstr(encoding, "32") ? 4 : 2, err);
    if (encoding || mostly_utf8(bytes)) {
        rf_utf8_mend(out, bytes);
        return true;
    }
    if (!looks_western(bytes) && !memchr(bytes.p, '\0', bytes.n))
        return rf_fail(err, RF_ERR_INPUT,
                       "%s is in an encoding that riffle cannot tell; convert it with `iconv -f ENCODING -t UTF-8`",
                       name);
    return transcode(out, bytes, "WINDOWS-1252", 1, err);
}

/* Logs may hold colour codes and the odd stray byte; programs and pictures are full of control codes. */
static bool looks_binary(rf_str text)
{
    size_t n_controls = 0;
    for (size_t i = 0; i < text.n; i++)
        n_controls +=
            (unsigned char)text.p[i] < ' ' && !rf_is_space(text.p[i]) && text.p[i] != '\b' && text.p[i] != '\033';
    return n_controls > 2 + text.n / 50;
}

/* Line ends become LF, and the padding that old editors and crashes leave is dropped. */
static void put_lines(rf_buf *out, rf_str text)
{
    size_t start = 0;
    for (size_t i = 0; i < text.n; i++) {
        if (text.p[i] != '\r' && text.p[i] != '\0' && text.p[i] != '\x1A')
            continue;
        rf_buf_put(out, rf_str_slice(text, start, i));
        rf_str rest = rf_str_from(text, i + 1);
        if (text.p[i] == '\r' && !rf_str_starts(rest, "\n") && !rf_str_starts(rest, "\r\n"))
            rf_buf_putc(out, '\n');
        start = i + 1;
    }
    rf_buf_put(out, rf_str_from(text, start));
}

static bool refuse_known_format(rf_str bytes, const char *name, rf_error *err)
{
    for (size_t i = 0; i < RF_COUNT(formats); i++)
        if (begins(bytes, formats[i].magic))
            return rf_fail(err, RF_ERR_INPUT, "%s is %s, and riffle reads only text; %s", name, formats[i].what,
                           formats[i].remedy);
    return true;
}

static bool read_document(const char *path, rf_buf *document, rf_error *err)
{
    bool piped = strcmp(path, "-") == 0;
    const char *name = piped ? "standard input" : path;
    rf_buf bytes = {.max_bytes = RF_MAX_DOCUMENT_BYTES}, text = {0};
    bool ok = rf_file_read(path, &bytes, err) && refuse_known_format(rf_buf_str(&bytes), name, err) &&
              decode(&text, rf_buf_str(&bytes), name, err) && rf_buf_check(&text, err);
    if (ok && looks_binary(rf_buf_str(&text)))
        ok = rf_fail(err, RF_ERR_INPUT, "%s is not text, and riffle reads only text; convert or export it first", name);
    if (ok && !piped && !text.n)
        rf_warn("%s is empty", name);
    if (ok)
        put_lines(document, rf_buf_str(&text));
    rf_buf_free(&bytes);
    rf_buf_free(&text);
    return ok && rf_buf_check(document, err);
}

bool rf_input_file(const char *path, bool headed, rf_buf *document, rf_error *err)
{
    if (headed && document->n)
        rf_buf_puts(document, rf_str_ends(rf_buf_str(document), "\n") ? "\n" : "\n\n");
    if (headed) {
        rf_buf_puts(document, "==> ");
        rf_utf8_mend(document, rf_cstr(path));
        rf_buf_puts(document, " <==\n");
    }
    return read_document(path, document, err);
}

bool rf_input_read(const rf_config *config, rf_buf *document, rf_error *err)
{
    if (!config->files.n)
        return isatty(STDIN_FILENO) || read_document("-", document, err);
    for (size_t i = 0; i < config->files.n; i++)
        if (!rf_input_file(config->files.items[i], config->files.n > 1, document, err))
            return false;
    return true;
}

void rf_input_question(const rf_config *config, rf_buf *question)
{
    for (size_t i = 0; i < config->arguments.n; i++) {
        if (i)
            rf_buf_putc(question, ' ');
        rf_utf8_mend(question, rf_cstr(config->arguments.items[i]));
    }
}
