#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

/* Messages quote their input and may be cut short, yet they must be able to travel in JSON. */
static void keep_valid(char *message)
{
    rf_str rest = rf_cstr(message);
    for (size_t good; (good = rf_utf8_valid_prefix(rest)) < rest.n; rest = rf_str_from(rest, good + 1))
        message[rest.p - message + good] = '?';
}

void rf_error_set(rf_error *err, rf_status code, const char *format, ...)
{
    rf_error fresh = {.code = code}; /* an argument may be the old message */
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    keep_valid(fresh.message);
    *err = fresh;
}

void rf_error_prefix(rf_error *err, const char *format, ...)
{
    char context[sizeof err->message / 2];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);

    rf_error longer;
    rf_error_set(&longer, err->code, "%s: %s", context, err->message);
    memcpy(err->message, longer.message, sizeof err->message);
}
