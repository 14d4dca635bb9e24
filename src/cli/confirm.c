#include "cli/confirm.h"

#include <ctype.h>
#include <stdio.h>

#include "base/str.h"
#include "os/io.h"

bool rf_can_confirm(void)
{
    return rf_io_is_terminal(RF_STDIN) && rf_io_is_terminal(RF_STDERR);
}

bool rf_confirm(bool usual, const char *format, ...)
{
    for (char line[64];;) {
        va_list args;
        va_start(args, format);
        vfprintf(stderr, format, args);
        va_end(args);
        fputs(usual ? " [Y/n] " : " [y/N] ", stderr);
        if (!fgets(line, sizeof line, stdin)) {
            clearerr(stdin);
            fputc('\n', stderr);
            return false;
        }
        rf_str answer = rf_str_trim(rf_cstr(line));
        if (!answer.n)
            return usual;
        int letter = tolower((unsigned char)answer.p[0]);
        if (letter == 'y' || letter == 'n')
            return letter == 'y';
    }
}
