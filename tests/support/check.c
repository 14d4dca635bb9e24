#include "support/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "os/file.h"
#include "os/folder.h"
#include "os/signals.h"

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

int rf_remove_tree(const char *folder)
{
    rf_file_info info;
    if (rf_fs_own_info(folder, &info) && info.kind != RF_FILE_FOLDER)
        return !rf_fs_delete(folder);
    rf_names names = {0};
    bool ok = rf_folder_list(&names, folder);
    for (size_t i = 0; ok && i < names.n; i++) {
        rf_path path;
        ok = rf_path_format(&path, &(rf_error){0}, "%s/%s", folder, names.items[i]) && rf_remove_tree(path.text) == 0;
    }
    rf_names_free(&names);
    return !(ok && rf_fs_delete_folder(folder));
}

double rf_cpu_time_ms(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec * 1e3 + (double)used.tv_nsec / 1e6;
}

#ifdef _WIN32
__attribute__((constructor)) static void set_up_as_main_does(void)
{
    rf_process_set_up();
}
#endif
