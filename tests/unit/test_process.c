/* test_process.c: running a program as a filter. The program is this one, which every system has.
 * tests/test_pdf.py has the limits on memory and output. */
#include "base/macros.h"
#include "os/clock.h"
#include "os/file.h"
#include "os/io.h"
#include "os/process.h"
#include "support/check.h"

static rf_path self;

static int act_as_child(char **words)
{
    rf_buf output = {0};
    if (strcmp(words[0], "cat") == 0)
        rf_file_read("-", &output, &(rf_error){0});
    if (strcmp(words[0], "sleep") == 0)
        rf_sleep_ms(100000);
    for (char **word = words + 1; *word; word++)
        rf_buf_printf(&output, "<%s>", *word);
    rf_file_write_all(RF_STDOUT, rf_buf_str(&output));
    rf_buf_free(&output);
    return strcmp(words[0], "false") == 0;
}

static rf_process_result run(const char *const *argv, rf_str input, double timeout_ms)
{
    rf_process process = {argv, input, rf_now_ms() + timeout_ms, SIZE_MAX / 2, RF_GIB}; /* sanitizers map a lot */
    rf_process_result result;
    rf_error err;
    rf_expect_ok(rf_process_run(&process, &result, &err), &err);
    return result;
}

static void test_input_may_be_echoed_or_left_unread(void **state)
{
    (void)state;
    static char bytes[4 << 20]; /* more than a socket buffers */
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (char)(i % 251);
    rf_str input = {bytes, sizeof bytes};
    rf_process_result result = run((const char *[]){self.text, "cat", NULL}, input, 60000);
    assert_true(result.end == RF_PROCESS_EXITED && rf_str_equal(rf_buf_str(&result.output), input));
    rf_process_result_free(&result);

    result = run((const char *[]){self.text, "false", NULL}, input, 60000);
    assert_true(result.end == RF_PROCESS_EXITED && result.exit_status == 1);
    rf_process_result_free(&result);
}

static void test_arguments_arrive_unchanged(void **state)
{
    (void)state;
    const char *argv[] = {self.text, "echo", "", "a b", "{\"k\":\"\\\"\"}", "C:\\a b\\", "%PATH% & $HOME", NULL};
    rf_process_result result = run(argv, RF_STR(""), 60000);
    rf_expect_str(rf_buf_str(&result.output), "<><a b><{\"k\":\"\\\"\"}><C:\\a b\\><%PATH% & $HOME>");
    rf_process_result_free(&result);

    result = run((const char *[]){"riffle-absent-program", NULL}, RF_STR(""), 60000);
    assert_int_equal(result.end, RF_PROCESS_NOT_FOUND);
    rf_process_result_free(&result);
}

static void test_a_slow_program_is_ended(void **state)
{
    (void)state;
    double started_ms = rf_now_ms();
    rf_process_result result = run((const char *[]){self.text, "sleep", NULL}, RF_STR(""), 50);
    assert_int_equal(result.end, RF_PROCESS_TIMED_OUT);
    assert_true(rf_now_ms() - started_ms < 50000);
    rf_process_result_free(&result);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return act_as_child(argv + 1);
    if (!rf_fs_real_path(argv[0], &self))
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_input_may_be_echoed_or_left_unread),
        cmocka_unit_test(test_arguments_arrive_unchanged),
        cmocka_unit_test(test_a_slow_program_is_ended),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
