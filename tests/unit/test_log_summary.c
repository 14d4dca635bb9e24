/* Grouping a log's lines by template, and choosing what to keep of it. */
#include <stdio.h>

#include "base/macros.h"
#include "base/random.h"
#include "base/utf8.h"
#include "compress/log_summary.h"
#include "compress/select.h"
#include "support/check.h"

static rf_error err;

static void put_name(rf_buf *out, rf_random *random)
{
    for (int i = 0; i < 5; i++)
        rf_buf_putc(out, (char)('a' + rf_random_below(random, 26)));
}

/* Lines of four templates. Their variables are times, numbers, hashes, paths and plain words. */
static void put_routine_lines(rf_buf *out, rf_random *random, int n_lines)
{
    for (int i = 0; i < n_lines; i++) {
        int number = rf_random_below(random, 9999);
        rf_buf_printf(out, "08:%02d:%02d ", i / 60 % 60, i % 60);
        if (i % 4 == 0) {
            rf_buf_printf(out, "\033[32mINFO\033[0m step %d finished, 0 failed\n", number);
        } else if (i % 4 == 1) {
            rf_buf_printf(out, "GET /item/%d status 200 in %d us\n", number, number);
        } else if (i % 4 == 2) {
            rf_buf_printf(out, "DEBUG fetched object 0x%llx\n", (unsigned long long)rf_random_next(random));
        } else {
            rf_buf_puts(out, "INFO session opened for user ");
            put_name(out, random);
            rf_buf_puts(out, " on ");
            put_name(out, random);
            rf_buf_putc(out, '\n');
        }
    }
}

/* The note and the kept lines, which must fit the budget. */
static rf_buf summarise(rf_str text, const char *question, size_t budget_bytes)
{
    rf_log_templates log = {0};
    rf_spans kept = {0};
    rf_buf out = {0};
    bool is_complete;
    rf_expect_ok(rf_log_templates_find(&log, text, &err), &err);
    rf_expect_ok(rf_log_select(&log, rf_cstr(question), budget_bytes, &kept, &is_complete, &err), &err);
    rf_splice(&out, text, (rf_span){0, text.n}, &kept);
    assert_true(out.n <= budget_bytes);
    rf_expect_ok(rf_log_describe_omitted(&out, &log, &kept, &err), &err);
    assert_int_equal(rf_utf8_valid_prefix(rf_buf_str(&out)), out.n);
    rf_log_templates_free(&log);
    free(kept.items);
    return out;
}

static void test_the_unusual_is_kept_wherever_it_is(void **state)
{
    (void)state;
    static const char *const unusual[][2] = {
        {"linker: No space left on device\n", "Why did the job fail?"},
        {"08:00:00 Verbindung abgelehnt\n", "Warum?"},
        {"08:00:00 GET /item/7 status 503 in 90 us\n", "What went wrong?"},
        {"08:00:00 INFO session refused for user abcde on fghij\n", "What went wrong?"},
        {"08:00:00 INFO session opened for user mallory on gateway\n", "When did Mallory log in?"},
        {"08:00:00 DEBUG fetched object 0x5ca1ab1e\n", "When was 0x5ca1ab1e read?"},
        {"Traceback (most recent call last):\n  File \"a.py\", line 3\n    run()\nKeyError: 'port'\n", "Why?"},
    };
    rf_random random = {1};
    for (size_t i = 0; i < 3 * RF_COUNT(unusual); i++) {
        const char *const *example = unusual[i % RF_COUNT(unusual)];
        rf_buf text = {0};
        put_routine_lines(&text, &random, rf_random_below(&random, 3000));
        rf_buf_puts(&text, example[0]);
        put_routine_lines(&text, &random, 1000);
        rf_buf_puts(&text, "build ended with status 1");
        rf_buf summary = summarise(rf_buf_str(&text), example[1], 1500);
        assert_non_null(strstr(summary.p, example[0]));
        assert_non_null(strstr(summary.p, "build ended with status 1"));
        rf_buf_free(&summary);
        rf_buf_free(&text);
    }
}

static void test_the_note_counts_each_template(void **state)
{
    (void)state;
    rf_random random = {2};
    rf_buf text = {0};
    put_routine_lines(&text, &random, 4000);
    rf_buf summary = summarise(rf_buf_str(&text), "Why?", 4000);
    int n_kept = 0;
    for (const char *at = strstr(summary.p, "object 0x"); at; at = strstr(at + 1, "object 0x"))
        n_kept++;
    char row[64];
    snprintf(row, sizeof row, "\n%d of 1000 lines like: <*> DEBUG fetched object <*>\n", 1000 - n_kept);
    assert_true(n_kept > 0);
    assert_non_null(strstr(summary.p, row));
    assert_non_null(strstr(summary.p, " of 1000 lines like: <*> INFO step <*> finished, <*> failed\n"));
    assert_non_null(strstr(summary.p, " of 1000 lines like: <*> INFO session opened for user <*> on <*>\n"));
    assert_non_null(strstr(summary.p, "\n0 other lines.]"));
    rf_buf_free(&summary);
    rf_buf_free(&text);
}

static void test_data_and_prose_are_not_logs(void **state)
{
    (void)state;
    static const struct {
        const char *before, *after;
        bool is_log;
        const char *header;
    } lines[] = {
        {"2026-01-01 10:00:00,123 INFO worker ", " is ready.", true, ""},
        {"   Compiling crate v1.", "", true, ""},
        {"{\"level\":\"info\",\"ms\":", "}", true, ""},
        {"2026-01-01 10:00:00,New York,", ",paid", false, ""},
        {"2026-01-01 10:00:00\tNew York\t", "\tpaid", false, ""},
        {"| New York | ", " | paid in full |", false, ""},
        {"{\"city\": \"New York\", \"total\": ", "}", false, ""},
        {"- shelf ", " is empty", false, ""},
        {"Shelf ", " of the store room is empty.", false, ""},
        {"INSERT INTO t VALUES (", ");", false, ""},
        {"", ",C-77,left at the back door of the house", false, "order,customer,note\n"},
        {"", "\t10:00:00\tleft at the back door of the house\r", false, "Orders\r\n\r\norder\ttime\tnote\r\n"},
        {" ", " | 10:00:00 | left at the back door", false, " order | time | note\n-------+------+-----\n"},
        {"10:00:00,INFO,worker ", " is ready for the next job", true, "time,level,message\n"},
        {"web  | GET /items/", " took a while", true, "db   | starting up\n"},
        {"web | INFO | GET /items/", " took a while", true,
         "web | INFO | GET /items/1 took a while\ndb | WARN | slow\n"},
        {"10:00:00 INFO worker ", " is ready", true, "name    state\n------- -----\nworker  up\n"},
    };
    for (size_t i = 0; i < RF_COUNT(lines); i++) {
        rf_buf text = {0};
        rf_buf_puts(&text, lines[i].header);
        for (int n = 0; n < 300; n++)
            rf_buf_printf(&text, "%s%d%s\n", lines[i].before, n, lines[i].after);
        rf_log_templates log = {0};
        rf_expect_ok(rf_log_templates_find(&log, rf_buf_str(&text), &err), &err);
        if (rf_log_is_repetitive(&log) != lines[i].is_log)
            fail_msg("misjudged: %s1%s", lines[i].before, lines[i].after);
        rf_log_templates_free(&log);
        rf_buf_free(&text);
    }
}

static void test_any_text_fits_any_budget(void **state)
{
    (void)state;
    static const char *const pieces[] = {"\n", "\n", "\r\n", " ",     "\t",      "error",
                                         "7",  "é",  "渡",   "\033[", "\033[1m", "a/b"};
    rf_random random = {3};
    for (int trial = 0; trial < 300; trial++) {
        rf_buf text = {0};
        for (int n = rf_random_below(&random, 600); n > 0; n--) {
            const char *piece = pieces[rf_random_below(&random, RF_COUNT(pieces))];
            for (int n_copies = rf_random_below(&random, 100) ? 1 : 700; n_copies > 0; n_copies--)
                rf_buf_puts(&text, piece);
        }
        rf_buf summary = summarise(rf_buf_str(&text), "渡 error", 8 + rf_random_below(&random, 3000));
        rf_buf_free(&summary);
        rf_buf_free(&text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_unusual_is_kept_wherever_it_is),
        cmocka_unit_test(test_the_note_counts_each_template),
        cmocka_unit_test(test_data_and_prose_are_not_logs),
        cmocka_unit_test(test_any_text_fits_any_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
