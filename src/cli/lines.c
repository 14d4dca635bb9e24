#include "cli/lines.h"

#include <errno.h>

#include "base/binary.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "cli/input.h"
#include "os/io.h"

enum { CHUNK_BYTES = 1 << 16 };

static bool fail_to_read(const char *name, rf_error *err)
{
    rf_status code = errno == EINTR ? RF_ERR_CANCELLED : RF_ERR_IO;
    const char *remedy = errno == EISDIR ? "name the files in it" : "check the path";
    return rf_fail(err, code, "cannot read %s: %s; %s", name, strerror(errno), remedy);
}

/* Takes what has arrived, and waits only if nothing has. */
static bool read_chunk(rf_lines *lines, rf_error *err)
{
    char chunk[CHUNK_BYTES];
    int64_t n = rf_io_read(lines->fd, chunk, sizeof chunk);
    if (n < 0)
        return fail_to_read(lines->name, err);
    lines->at_eof = n == 0;
    rf_buf_append(&lines->bytes, chunk, n);
    return rf_buf_check(&lines->bytes, err);
}

/* A writer may be waiting for the answer to its line, so detection cannot wait for more than a line. */
static bool has_enough_to_detect(const rf_lines *lines)
{
    rf_str bytes = rf_buf_str(&lines->bytes);
    return lines->at_eof || bytes.n >= CHUNK_BYTES || memchr(bytes.p, '\n', bytes.n) || memchr(bytes.p, '\r', bytes.n);
}

static bool choose_encoding(rf_lines *lines, rf_error *err)
{
    rf_str bytes = rf_buf_str(&lines->bytes);
    if (lines->encoding) {
        lines->has_encoding = true;
        return rf_check_file_signature(bytes, lines->name, err) &&
               rf_decoder_open(&lines->decoder, lines->encoding, err);
    }
    if (!lines->at_eof)
        bytes.n -= rf_utf8_unfinished(bytes);
    rf_encoding detected;
    if (!rf_encoding_detect(bytes, lines->name, &detected, err))
        return false;
    rf_input_log_encoding(lines->name, &detected);
    lines->has_encoding = !rf_encoding_is_utf8(detected.name) || !rf_is_ascii(bytes);
    return rf_decoder_open(&lines->decoder, detected.name, err);
}

static bool decode_more(rf_lines *lines, rf_error *err)
{
    rf_buf_consume(&lines->text, lines->at);
    lines->at = 0;
    if (lines->text.n > RF_MAX_LINE_BYTES)
        return rf_fail(err, RF_ERR_INPUT, "%s has a line over the limit of %zu MiB; shorten it", lines->name,
                       RF_MAX_LINE_BYTES / RF_MIB);
    if (!read_chunk(lines, err))
        return false;
    if (!lines->has_encoding && !has_enough_to_detect(lines))
        return true;
    if (!lines->has_encoding && !choose_encoding(lines, err))
        return false;
    size_t n_used = rf_decoder_feed(&lines->decoder, &lines->text, rf_buf_str(&lines->bytes), lines->at_eof);
    rf_buf_consume(&lines->bytes, n_used);
    return rf_buf_check(&lines->text, err);
}

/* Reads until the text from `at` on has a whole line, or the file ends. `*length` leaves out the line end. */
static bool find_line(rf_lines *lines, size_t *length, rf_error *err)
{
    *length = 0;
    for (;;) {
        if (lines->at + *length == lines->text.n) {
            if (lines->at_eof)
                return true;
            if (!decode_more(lines, err))
                return false;
            continue;
        }
        char c = lines->text.p[lines->at + *length];
        bool completes_crlf = lines->after_cr && c == '\n';
        lines->after_cr = c == '\r';
        if (completes_crlf)
            lines->at++;
        else if (c == '\n' || c == '\r')
            return true;
        else
            ++*length;
    }
}

rf_line_status rf_lines_next(rf_lines *lines, rf_buf *line, rf_error *err)
{
    size_t length;
    rf_buf_truncate(line, 0);
    if (!find_line(lines, &length, err))
        return RF_LINES_FAILED;
    if (lines->at == lines->text.n)
        return RF_LINES_ENDED;
    rf_buf_put(line, rf_utf8_without_bom((rf_str){lines->text.p + lines->at, length}));
    lines->at = RF_MIN(lines->at + length + 1, lines->text.n);
    return rf_buf_check(line, err) ? RF_LINE_READ : RF_LINES_FAILED;
}

void rf_lines_free(rf_lines *lines)
{
    rf_buf_free(&lines->bytes);
    rf_buf_free(&lines->text);
    rf_decoder_close(&lines->decoder);
}

static bool handle_line(rf_str line, rf_line_handler *handle, void *context, rf_error *err)
{
    if (!rf_str_trim(line).n)
        return true;
    json_t *value = rf_json_parse(line, err);
    if (!value && err->code == RF_ERR_MEMORY)
        return false;
    if (!value)
        rf_error_set(err, RF_ERR_INPUT, "%s; put one whole object on each line, as `jq -c '.[]'` does for an array",
                     err->message);
    bool ok = handle(context, value, err);
    json_decref(value);
    return ok;
}

static bool handle_lines(rf_lines *lines, rf_line_handler *handle, void *context, rf_error *err)
{
    rf_buf line = {0};
    rf_line_status status = RF_LINE_READ;
    for (long number = 1; status == RF_LINE_READ; number++) {
        status = rf_lines_next(lines, &line, err);
        if (status == RF_LINE_READ && !handle_line(rf_buf_str(&line), handle, context, err)) {
            rf_error_prefix(err, "%s, line %ld", lines->name, number);
            status = RF_LINES_FAILED;
        }
    }
    rf_buf_free(&line);
    return status == RF_LINES_ENDED;
}

bool rf_each_json_line(const char *const *paths, size_t n_paths, const char *encoding, rf_line_handler *handle,
                       void *context, rf_error *err)
{
    if (!n_paths && rf_io_is_terminal(RF_STDIN))
        return rf_fail(err, RF_ERR_INPUT, "there are no lines to read; name a file with --file, or pipe them in");
    bool ok = true;
    for (size_t i = 0; ok && i < RF_MAX(n_paths, 1); i++) {
        bool is_piped = !n_paths || strcmp(paths[i], "-") == 0;
        rf_lines lines = {.fd = is_piped ? RF_STDIN : rf_io_open(paths[i], RF_OPEN_READ),
                          .name = is_piped ? "standard input" : paths[i],
                          .encoding = encoding};
        if (lines.fd < 0)
            return fail_to_read(lines.name, err);
        ok = handle_lines(&lines, handle, context, err);
        rf_lines_free(&lines);
        if (!is_piped)
            rf_io_close(lines.fd);
    }
    return ok;
}

bool rf_line_string(const json_t *line, const char *key, rf_str *value, rf_error *err)
{
    *value = rf_json_str(json_object_get(line, key));
    return value->p || rf_fail(err, RF_ERR_INPUT, "each line must be an object with a string \"%s\"", key);
}
