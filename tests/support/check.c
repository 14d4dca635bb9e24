#include "support/check.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void rf_fail_test_at(const rf_error *err, const char *file, int line)
{
    print_error("failed: %s\n", err->message);
    _fail(file, line);
    abort(); /* not reached: cmocka jumps out of the test */
}

void rf_expect_error_at(bool ok, const rf_error *err, const char *words, const char *file, int line)
{
    if (!ok && strstr(err->message, words))
        return;
    print_error("wanted an error with \"%s\", got %s\n", words, ok ? "success" : err->message);
    _fail(file, line);
}

void rf_expect_str_at(rf_str got, const char *want, const char *file, int line)
{
    if (rf_str_is(got, want))
        return;
    print_error("got \"%.*s\", wanted \"%s\"\n", RF_STR_ARG(got), want);
    _fail(file, line);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int rf_remove_tree(const char *folder)
{
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
