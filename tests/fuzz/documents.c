/* The small readers behind --file. The first byte chooses one:
 *
 *   0 LAYOUT \0 READING_ORDER \0 ERRORS   what pdftotext wrote
 *   1 PATTERN \0 NAME                     a wildcard
 *   2 PATH \0 RULES                       a .gitignore
 *   3 ENCODING PIECE_SIZE BYTES           lines that arrive in pieces */
#include <fnmatch.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "base/wildcard.h"
#include "cli/lines.h"
#include "fuzz.h"
#include "os/gitignore.h"
#include "os/pdf.h"
#include "os/process.h"

static rf_error err;
static rf_arena arena;
static rf_str in_layout, in_reading_order, complaints, unread;
static size_t piece_bytes;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chose these names */
bool __wrap_rf_process_run(const rf_process *process, rf_process_result *result, rf_error *problem)
{
    (void)problem;
    *result = (rf_process_result){.end = RF_PROCESS_EXITED};
    rf_buf_put(&result->output, strcmp(process->argv[3], "-layout") == 0 ? in_layout : in_reading_order);
    rf_buf_put(&result->errors, complaints);
    return true;
}

int64_t __real_rf_io_read(int fd, void *out, size_t max_bytes);

/* A negative `fd` reads the input. */
int64_t __wrap_rf_io_read(int fd, void *out, size_t max_bytes)
{
    if (fd >= 0)
        return __real_rf_io_read(fd, out, max_bytes);
    size_t n = RF_MIN(RF_MIN(max_bytes, piece_bytes), unread.n);
    memcpy(out, unread.p, n);
    unread = rf_str_from(unread, n);
    return (int64_t)n;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static const char *next_string(rf_str *input)
{
    return rf_arena_copy(&arena, rf_fuzz_field(input, '\0'), &err).p;
}

/* The text is clean, and with one reading of the pages none of their letters is lost. */
static void fuzz_pdf(rf_str input)
{
    in_layout = rf_fuzz_field(&input, '\0');
    in_reading_order = input.n ? rf_fuzz_field(&input, '\0') : in_layout;
    complaints = input;
    rf_buf text = {0};
    rf_pdf_warning warning;
    bool ok = rf_pdf_read(&text, RF_STR("%PDF-"), "it", &(rf_pdf_usage){0}, &warning, &err);
    assert(ok ? rf_utf8_valid_prefix(rf_buf_str(&text)) == text.n : !text.n && strchr(err.message, ';'));
    for (size_t i = 0; i < text.n; i++)
        assert((unsigned char)text.p[i] >= ' ' || text.p[i] == '\n' || text.p[i] == '\t');
    for (size_t i = 0, at = 0; ok && in_reading_order.p == in_layout.p && i < in_layout.n; i++)
        if (in_layout.p[i] >= 'A')
            assert((at = rf_str_find(rf_buf_str(&text), rf_str_slice(in_layout, i, i + 1), at)) != RF_NOT_FOUND &&
                   ++at);
    rf_buf_free(&text);
}

/* fnmatch has its own ways with collating symbols, malformed classes, and a set that ends in an open range. */
static void fuzz_wildcard(rf_str input)
{
    const char *pattern = next_string(&input), *name = next_string(&input);
    bool matches = rf_wildcard_matches(pattern, name);
    if (!strstr(pattern, "[.") && !strstr(pattern, "[=") && !strstr(pattern, "[:") &&
        !rf_str_ends(rf_cstr(pattern), "-"))
        assert(matches == (fnmatch(pattern, name, 0) == 0));
}

static void fuzz_gitignore(rf_str input)
{
    const char *folder = "/proc/self/fd/";
    rf_buf path = {0};
    rf_buf_printf(&path, "%s%s", folder, next_string(&input));
    rf_gitignore ignore = {0};
    assert(rf_gitignore_load(&ignore, folder, rf_fuzz_file(input) + strlen(folder), &err) || strchr(err.message, ';'));
    bool has_exceptions = false;
    for (size_t i = 0; i < ignore.rules.n; i++)
        has_exceptions |= ignore.rules.items[i].is_negated;
    bool ignores_file = rf_gitignore_matches(&ignore, path.p, false);
    assert(rf_gitignore_matches(&ignore, path.p, true) || !ignores_file || has_exceptions);
    rf_gitignore_free(&ignore);
    rf_buf_free(&path);
}

static bool read_lines(rf_buf *all, rf_str bytes, const char *encoding, size_t max_bytes)
{
    unread = bytes;
    piece_bytes = max_bytes;
    rf_lines lines = {.fd = -1, .name = "it", .encoding = encoding};
    rf_buf line = {0};
    rf_line_status status;
    while ((status = rf_lines_next(&lines, &line, &err)) == RF_LINE_READ) {
        assert(!memchr(rf_buf_str(&line).p, '\r', line.n));
        rf_buf_put(all, rf_buf_str(&line));
        rf_buf_putc(all, '\n');
    }
    assert(status == RF_LINES_ENDED || strchr(err.message, ';'));
    rf_buf_free(&line);
    rf_lines_free(&lines);
    return status == RF_LINES_ENDED;
}

/* In a known encoding, the lines do not depend on how the bytes arrive. */
static void fuzz_lines(rf_str input)
{
    static const char *const encodings[] = {NULL, "UTF-8", "UTF-16LE", "UTF-32BE", "CP1252", "SHIFT_JIS", "GB18030"};
    const char *encoding = encodings[rf_fuzz_byte(&input) % RF_COUNT(encodings)];
    size_t max_bytes = 1 + rf_fuzz_byte(&input) % 16;
    rf_buf whole = {0}, pieces = {0};
    bool is_read = read_lines(&whole, input, encoding, SIZE_MAX);
    if (read_lines(&pieces, input, encoding, max_bytes) && is_read && encoding)
        assert(rf_str_equal(rf_buf_str(&whole), rf_buf_str(&pieces)));
    assert(rf_utf8_valid_prefix(rf_buf_str(&pieces)) == pieces.n);
    rf_buf_free(&whole);
    rf_buf_free(&pieces);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    static void (*const parts[])(rf_str) = {fuzz_pdf, fuzz_wildcard, fuzz_gitignore, fuzz_lines};
    rf_str input = {(const char *)bytes, n_bytes};
    unsigned part = rf_fuzz_byte(&input) % RF_COUNT(parts);
    err = (rf_error){0};
    parts[part](input);
    rf_arena_free(&arena);
    return 0;
}
