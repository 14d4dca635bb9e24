#include "cli/lines.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/macros.h"

static bool fail_to_read(const char *name, rf_error *err)
{
    return rf_fail(err, errno == EINTR ? RF_ERR_CANCELLED : RF_ERR_IO, "cannot read %s: %s; check the path", name,
                   strerror(errno));
}

/* Takes what has come, and waits only if that is nothing. */
static bool read_more(rf_lines *lines, rf_error *err)
{
    if (lines->at)
        rf_buf_consume(&lines->bytes, lines->at);
    lines->at = 0;
    if (lines->bytes.n > RF_MAX_LINE_BYTES)
        return rf_fail(err, RF_ERR_INPUT, "%s has a line over the limit of %zu MiB; shorten it", lines->name,
                       RF_MAX_LINE_BYTES / RF_MIB);
    char chunk[1 << 16];
    ssize_t n = read(lines->fd, chunk, sizeof chunk);
    if (n < 0)
        return fail_to_read(lines->name, err);
    lines->is_over = n == 0;
    rf_buf_append(&lines->bytes, chunk, n);
    return rf_buf_check(&lines->bytes, err);
}

/* A writer may wait for an answer to its first line, so no more than that can be waited for. */
static bool find_encoding(rf_lines *lines, rf_error *err)
{
    enum { ENOUGH_BYTES = 4096 };
    rf_str head;
    while ((head = rf_buf_str(&lines->bytes)).n < ENOUGH_BYTES && !lines->is_over && !strpbrk(head.p, "\r\n") &&
           !memchr(head.p, '\n', head.n))
        if (!read_more(lines, err))
            return false;
    lines->encoding = rf_encoding_of(head);
    return rf_document_check(head, lines->name, err);
}

/* Reads on to the end of a line, which is `*length` bytes from `at`. `*ending` becomes CR, LF, or 0 at the file's end.
 */
static bool find_line(rf_lines *lines, size_t *length, unsigned *ending, rf_error *err)
{
    size_t step = lines->encoding.unit_bytes;
    for (*length = 0, *ending = 0;;) {
        if (lines->at + *length + step > lines->bytes.n) {
            if (lines->is_over)
                return true;
            if (!read_more(lines, err))
                return false;
            continue;
        }
        unsigned unit = rf_encoding_unit(lines->encoding, rf_buf_str(&lines->bytes), lines->at + *length);
        bool ends_crlf = lines->after_cr && unit == '\n';
        lines->after_cr = unit == '\r';
        if (ends_crlf) {
            lines->at += step;
        } else if (unit == '\n' || unit == '\r') {
            *ending = unit;
            return true;
        } else {
            *length += step;
        }
    }
}

rf_line_status rf_lines_next(rf_lines *lines, rf_buf *line, rf_error *err)
{
    size_t length;
    unsigned ending;
    rf_buf_truncate(line, 0);
    if ((!lines->encoding.unit_bytes && !find_encoding(lines, err)) || !find_line(lines, &length, &ending, err))
        return RF_LINES_FAILED;
    if (!length && !ending)
        return RF_LINES_ENDED;
    rf_str bytes = {lines->bytes.p + lines->at, length};
    lines->at += length + (ending ? lines->encoding.unit_bytes : 0);
    if (rf_encoding_decode(lines->encoding, line, bytes, lines->name, err))
        return RF_LINE_READ;
    return err->code == RF_ERR_INPUT ? RF_LINE_UNREADABLE : RF_LINES_FAILED;
}

static json_t *parse_line(rf_str line, rf_error *err)
{
    json_t *value = rf_json_parse(line, err);
    if (!value && err->code == RF_ERR_INPUT)
        rf_error_set(err, RF_ERR_INPUT, "%s; put one whole object on each line, as `jq -c '.[]'` does for an array",
                     err->message);
    return value;
}

static bool handle_lines(rf_lines *lines, rf_line_handler *handle, void *context, rf_error *err)
{
    rf_buf line = {0};
    rf_line_status status;
    bool ok = true;
    for (long number = 1; ok && (status = rf_lines_next(lines, &line, err)) != RF_LINES_ENDED; number++) {
        ok = status != RF_LINES_FAILED;
        if (!ok || (status == RF_LINE_READ && !rf_str_trim(rf_buf_str(&line)).n))
            continue;
        json_t *value = status == RF_LINE_READ ? parse_line(rf_buf_str(&line), err) : NULL;
        ok = ((value || err->code != RF_ERR_MEMORY) && handle(context, value, err)) ||
             rf_fail_in(err, "%s, line %ld", lines->name, number);
        json_decref(value);
    }
    rf_buf_free(&line);
    return ok;
}

bool rf_each_json_line(const char *const *paths, size_t n_paths, rf_line_handler *handle, void *context, rf_error *err)
{
    if (!n_paths && isatty(STDIN_FILENO))
        return rf_fail(err, RF_ERR_INPUT, "there are no lines to read; name a file with --file, or pipe them in");
    bool ok = true;
    for (size_t i = 0; ok && i < RF_MAX(n_paths, 1); i++) {
        bool piped = !n_paths || strcmp(paths[i], "-") == 0;
        rf_lines lines = {piped ? STDIN_FILENO : open(paths[i], O_RDONLY | O_CLOEXEC),
                          .name = piped ? "standard input" : paths[i]};
        if (lines.fd < 0)
            return fail_to_read(lines.name, err);
        ok = handle_lines(&lines, handle, context, err);
        rf_buf_free(&lines.bytes);
        if (!piped)
            close(lines.fd);
    }
    return ok;
}

bool rf_line_string(const json_t *line, const char *key, rf_str *value, rf_error *err)
{
    *value = rf_json_str(json_object_get(line, key));
    return value->p || rf_fail(err, RF_ERR_INPUT, "each line must be an object with a string \"%s\"", key);
}
