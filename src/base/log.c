#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

static void write_line(const char *prefix, const char *format, va_list args)
{
    flockfile(stderr);
    fputs(prefix, stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    funlockfile(stderr);
}

void rf_log(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_line("riffle: ", format, args);
    va_end(args);
}

void rf_warn(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_line("riffle: warning: ", format, args);
    va_end(args);
}
