#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/utf8.h"

/* A message that is too long loses its middle, because the cause comes first and the remedy last. */
#define GAP "..."
enum { KEPT_TAIL = 320, KEPT_HEAD = sizeof(rf_error){0}.message - KEPT_TAIL - sizeof GAP };

/* A message may quote bad input or be truncated mid-character, but it must be valid UTF-8 to be sent in JSON. */
static void replace_invalid_utf8(char *message)
{
    rf_str text = rf_cstr(message);
    size_t at = rf_utf8_valid_prefix(text);
    while (at < text.n) {
        message[at] = '?';
        at += rf_utf8_valid_prefix(rf_str_from(text, at));
    }
}

/* The conversion that follows a percent sign ends at the letter that this returns. */
static const char *conversion_letter(const char *percent)
{
    return percent + 1 + strspn(percent + 1, "0123456789.*-+ #hlzjt");
}

/* Sets n_head and n_tail: the text before the first string argument, and the text after the last conversion. */
static void find_unquoted(rf_error *err, const char *format, va_list args)
{
    const char *first_string = NULL, *tail = format;
    for (const char *at = strchr(format, '%'); at; at = strchr(tail, '%')) {
        const char *letter = conversion_letter(at);
        if (!first_string && (*letter == 's' || *letter == 'c'))
            first_string = at;
        tail = letter + (*letter != '\0');
    }
    int n_bytes = (int)strlen(err->message);
    if (!first_string) {
        err->n_head = n_bytes;
        return;
    }
    char head_format[sizeof err->message];
    snprintf(head_format, sizeof head_format, "%.*s", (int)(first_string - format), format);
    int n_head = vsnprintf(NULL, 0, head_format, args);
    err->n_head = RF_MIN(n_head, n_bytes);
    err->n_tail = rf_str_ends(rf_cstr(err->message + err->n_head), tail) ? (int)strlen(tail) : 0;
}

static void restore_tail(rf_error *err, int n_bytes, const char *format, va_list args)
{
    char *whole = malloc((size_t)n_bytes + 1);
    if (!whole)
        return;
    vsnprintf(whole, (size_t)n_bytes + 1, format, args);
    snprintf(err->message + KEPT_HEAD, sizeof err->message - KEPT_HEAD, GAP "%s", whole + n_bytes - KEPT_TAIL);
    free(whole);
}

void rf_error_vset(rf_error *err, rf_status code, const char *format, va_list args)
{
    rf_error fresh = {.code = code}; /* a copy, because an argument may point to the old message */
    va_list for_tail, for_head;
    va_copy(for_tail, args);
    va_copy(for_head, args);
    int n_bytes = vsnprintf(fresh.message, sizeof fresh.message, format, args);
    if (n_bytes >= (int)sizeof fresh.message)
        restore_tail(&fresh, n_bytes, format, for_tail);
    find_unquoted(&fresh, format, for_head);
    va_end(for_tail);
    va_end(for_head);
    replace_invalid_utf8(fresh.message);
    *err = fresh;
}

void rf_error_set(rf_error *err, rf_status code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    rf_error_vset(err, code, format, args);
    va_end(args);
}

void rf_error_mark_unquoted(rf_error *err)
{
    err->n_head = (int)strlen(err->message);
    err->n_tail = 0;
}

void rf_error_redact(rf_error *err)
{
    int n_bytes = (int)strlen(err->message);
    if (err->n_head + err->n_tail >= n_bytes)
        return;
    rf_error redacted;
    rf_error_set(&redacted, err->code, "%.*s...%s", err->n_head, err->message, err->message + n_bytes - err->n_tail);
    memcpy(err->message, redacted.message, sizeof err->message);
    rf_error_mark_unquoted(err);
}

void rf_error_prepend(rf_error *err, const char *text)
{
    rf_error longer;
    rf_error_set(&longer, err->code, "%s%s", text, err->message);
    err->n_head += (int)strlen(text);
    if (strlen(longer.message) < strlen(text) + strlen(err->message)) {
        err->n_head = RF_MIN(err->n_head, KEPT_HEAD);
        err->n_tail = RF_MIN(err->n_tail, KEPT_TAIL);
    }
    memcpy(err->message, longer.message, sizeof err->message);
}

void rf_error_prefix(rf_error *err, const char *format, ...)
{
    rf_error context;
    va_list args;
    va_start(args, format);
    rf_error_vset(&context, err->code, format, args);
    va_end(args);

    bool is_unquoted = (size_t)context.n_head == strlen(context.message);
    context.message[sizeof context.message / 2] = '\0';
    rf_error_prepend(err, ": ");
    rf_error_prepend(err, context.message);
    if (!is_unquoted)
        err->n_head = RF_MIN(context.n_head, (int)strlen(context.message));
}
