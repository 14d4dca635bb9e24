/* Cutting text into units, words and a short question. */
#include "support/check.h"

#include "base/macros.h"
#include "base/random.h"
#include "base/utf8.h"
#include "compress/segment/lines.h"
#include "compress/segment/segments.h"
#include "compress/signals/short_query.h"
#include "compress/signals/terms.h"

static const char PROSE[] =
    "Dr. Weber measured 3.5 litres of rain, i.e. more than in all of the month before it. The well-known gauge "
    "at St. Anne overflowed twice during that single night. \"Was it broken?\" asked the warden of the weir, who had "
    "seen nothing like it. It had worked since 1871 and it goes on working to this very day.";

static rf_segments outline_of(rf_str text)
{
    rf_error err;
    rf_segments segments = {0};
    rf_expect_ok(rf_segments_make(&segments, text, &err), &err);
    return segments;
}

static rf_str unit_text(const rf_segments *segments, int unit)
{
    assert_in_range(unit, 0, segments->units.n - 1);
    return rf_str_trim(rf_segments_text(segments, unit, unit + 1));
}

/* The unit that holds `words` must be `own`, and those that it needs must follow in turn, up to a NULL. */
static void expect_unit(rf_buf *text, const char *words, const char *const *own_and_needed)
{
    rf_segments segments = outline_of(rf_buf_str(text));
    int unit = 0;
    while (rf_str_find(unit_text(&segments, unit), rf_cstr(words), 0) == RF_NOT_FOUND)
        unit++;
    for (; *own_and_needed; unit = segments.units.items[unit].needs)
        rf_expect_str(unit_text(&segments, unit), *own_and_needed++);
    assert_int_equal(unit, RF_NO_UNIT);
    rf_segments_free(&segments);
    rf_buf_free(text);
}

#define EXPECT_UNIT(text, words, ...) expect_unit((text), (words), (const char *const[]){__VA_ARGS__, NULL})

static void test_sentences_keep_their_headings(void **state)
{
    (void)state;
    rf_buf text = {0};
    rf_buf_printf(&text, "# Weather\n\n## Wind\n\nNone.\n\n## Rain\n\n%s\n", PROSE);
    EXPECT_UNIT(&text, "Anne", "The well-known gauge at St. Anne overflowed twice during that single night.", "## Rain",
                "# Weather");
    rf_buf_puts(&text, "東京は日本の首都であり、政治の中心でもあります。人口は約1,400万人で、今も少しずつ増えています。"
                       "大阪は西日本で最も大きな都市として知られています。");
    EXPECT_UNIT(&text, "400", "人口は約1,400万人で、今も少しずつ増えています。");
}

static void test_a_huge_header_is_kept_but_not_scored_with_each_row(void **state)
{
    (void)state;
    for (int n_columns = 100; n_columns <= 1000; n_columns *= 10) {
        rf_buf text = {0};
        for (int row = 0; row < 10; row++)
            for (int column = 0; column < n_columns; column++)
                rf_buf_puts(&text, column + 1 < n_columns ? "| cell " : "| cell |\n");
        rf_segments segments = outline_of(rf_buf_str(&text));
        rf_unit_range last = segments.passages.items[segments.passages.n - 1];
        int header = segments.units.items[last.first].needs;
        assert_int_not_equal(header, RF_NO_UNIT);
        assert_int_equal(rf_segments_heading(&segments, last), n_columns == 100 ? header : RF_NO_UNIT);
        rf_segments_free(&segments);
        rf_buf_free(&text);
    }
}

static void test_a_method_keeps_its_class_and_file(void **state)
{
    (void)state;
    rf_buf text = {0};
    rf_buf_puts(&text, "==> a.py <==\nx = f(1)\n\n==> b.py <==\nimport os\n\n# Holds things.\nclass Store:\n");
    for (int i = 0; i < 30; i++)
        rf_buf_printf(&text, "    @cached\n    def get%d(self):\n        x = load()\n\n        return x\n\n", i);
    EXPECT_UNIT(&text, "get17", "@cached\n    def get17(self):\n        x = load()\n\n        return x",
                "# Holds things.\nclass Store:", "==> b.py <==");

    rf_buf_puts(&text, "Why does this leak?\n\n```c\n");
    for (int i = 0; i < 30; i++)
        rf_buf_printf(&text, "/* Adds. */\nint add%d(int a)\n{\n    goto done;\n\ndone:\n    return a;\n}\n\n", i);
    rf_buf_puts(&text, "```\n");
    EXPECT_UNIT(&text, "add9", "/* Adds. */\nint add9(int a)\n{\n    goto done;\n\ndone:\n    return a;\n}", "```c",
                "```");
}

static void test_a_row_keeps_its_header(void **state)
{
    (void)state;
    rf_buf text = {0};
    rf_buf_puts(&text, "| part | price |\n|---|---|\n| bolt | 3 |\n| nut | 1 |\n");
    EXPECT_UNIT(&text, "nut", "| nut | 1 |", "| part | price |\n|---|---|");
    rf_buf_puts(&text, "Stock\r\npart;note;price\r\nbolt;\"two\r\nlines\";3,5\r\nnut;;1\r\n\r\npin;;2\r\nrod;;9\r\n");
    EXPECT_UNIT(&text, "pin", "pin;;2", "part;note;price");
    rf_buf_puts(&text, "part,note\nbolt,\"two\nlines, really\"\nnut,\npin,x\n");
    EXPECT_UNIT(&text, "really", "bolt,\"two\nlines, really\"", "part,note");
    rf_buf_puts(&text, "part,size,price,\nbolt,4,3,\nnut,2,1,\npin,1,2,\nrod,7,9,\n");
    EXPECT_UNIT(&text, "pin", "pin,1,2,", "part,size,price,");
    rf_buf_puts(&text, "part;size;;\nbolt;4;;\nnut;2;;\npin;1;;\nrod;7;;\n");
    EXPECT_UNIT(&text, "pin", "pin;1;;", "part;size;;");
}

static void test_records_stay_whole(void **state)
{
    (void)state;
    rf_buf text = {0};
    rf_buf_puts(&text, "{\"kind\":\"parts\",\"items\":[");
    for (int i = 0; i < 40; i++)
        rf_buf_printf(&text, "{\"id\":%d,\"note\":\"has } and \\\" in it\",\"sizes\":[1,2,3]},", i);
    rf_buf_puts(&text, "{}]}");
    EXPECT_UNIT(&text, ":23,", "{\"id\":23,\"note\":\"has } and \\\" in it\",\"sizes\":[1,2,3]},", "\"items\":[",
                "{\"kind\":\"parts\",");

    rf_buf_puts(&text, "May  1 10:00:01 up\nMay  1 10:00:02 crashed\n  at main.c:3\nMay  1 10:00:03 up again\n");
    EXPECT_UNIT(&text, "main.c", "May  1 10:00:02 crashed\n  at main.c:3");

    rf_buf_puts(
        &text, "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n--- a/y\n+++ b/y\n@@ -1 +1 @@\n-c\n+d\n@@ -9 +9 @@\n-e\n\n+f\n");
    EXPECT_UNIT(&text, "+f", "@@ -9 +9 @@\n-e\n\n+f", "--- a/y\n+++ b/y");
}

static void wrap(rf_buf *out, rf_str text, size_t width, const char *newline)
{
    while (text.n > width) {
        size_t end = width;
        while (text.p[end] != ' ' && text.p[end - 1] != '-')
            end--;
        rf_buf_printf(out, "%.*s%s", (int)end, text.p, newline);
        text = rf_str_trim(rf_str_from(text, end));
    }
    rf_buf_put(out, text);
}

static void test_saved_forms_give_the_same_units(void **state)
{
    (void)state;
    rf_segments want = outline_of(rf_cstr(PROSE));
    assert_int_equal(want.units.n, 4);
    for (size_t width = 40; width < 130; width++) {
        rf_buf text = {0};
        rf_buf_puts(&text, width % 3 ? "" : "\uFEFF");
        wrap(&text, rf_cstr(PROSE), width, width % 2 ? "\r\n" : " \n");
        rf_segments got = outline_of(rf_buf_str(&text));
        rf_expect_str(rf_buf_str(&got.clean.text), PROSE);
        assert_int_equal(got.units.n, want.units.n);
        for (size_t i = 1; i < got.units.n; i++) {
            size_t start = rf_clean_source_offset(&got.clean, got.units.items[i].span.start);
            assert_memory_equal(text.p + start, unit_text(&want, (int)i).p, 2);
        }
        rf_segments_free(&got);
        rf_buf_free(&text);
    }
    rf_segments_free(&want);
}

static void expect_sound(const rf_segments *segments, rf_str text)
{
    size_t at = 0;
    for (int i = 0; i < (int)segments->units.n; i++) {
        rf_segment unit = segments->units.items[i];
        assert_int_equal(unit.span.start, at);
        assert_true((at = unit.span.end) > unit.span.start);
        rf_unit_range passage = segments->passages.items[unit.passage];
        assert_in_range(i, passage.first, passage.end - 1);

        size_t cut = rf_clean_source_offset(&segments->clean, at);
        assert_int_equal(rf_utf8_floor(text, cut), cut);
        if (cut < text.n && !(text.p[cut] & 0x80) && !(text.p[cut - 1] & 0x80))
            assert_false((rf_is_letter(text.p[cut - 1]) || rf_is_digit(text.p[cut - 1])) &&
                         (rf_is_letter(text.p[cut]) || rf_is_digit(text.p[cut])));
        size_t n_needed = 0;
        for (int needed = unit.needs; needed != RF_NO_UNIT; needed = segments->units.items[needed].needs)
            assert_true(++n_needed < segments->units.n);
    }
    assert_int_equal(at, segments->clean.text.n);
    assert_true(at == 0 || rf_clean_source_offset(&segments->clean, at) == text.n);
}

static void test_any_text_is_tiled(void **state)
{
    (void)state;
    static const char *const scraps[] = {
        PROSE,     "\n",     "\n",     "\n\n",          "\r\n",      " ",           "    ",    "\t",         "word",
        "1,234.5", "東京。", "ไทยที่นี่",  "\uFEFF",        "\uFB01",    "# ",          "```",     "{\"a\":",    "[",
        "]",       "}",      "\"",     "\"\"\"",        ",",         "a,b\n",       "|---|\n", "def f():\n", "x = 1;",
        "/*",      "// c\n", "diff -", "@@ -1 +1 @@\n", "10:00:00 ", "==> a <==\n", "a.py\n",  "- ",         "= T =\n",
    };
    rf_random random = {1};
    for (int round = 0; round < 1500; round++) {
        int few[5]; /* a few kinds at a time make long runs of one structure */
        for (size_t i = 0; i < RF_COUNT(few); i++)
            few[i] = rf_random_below(&random, RF_COUNT(scraps));
        rf_buf text = {0};
        for (int n = rf_random_below(&random, 400); n--;)
            rf_buf_puts(&text, scraps[rf_random_below(&random, 8) ? few[rf_random_below(&random, RF_COUNT(few))]
                                                                  : rf_random_below(&random, RF_COUNT(scraps))]);
        rf_segments segments = outline_of(rf_buf_str(&text));
        expect_sound(&segments, rf_buf_str(&text));
        rf_segments_free(&segments);
        rf_buf_free(&text);
    }
}

static int count_shared_terms(const char *question, const char *text)
{
    rf_error err;
    rf_terms a = {0}, b = {0};
    rf_expect_ok(rf_terms_of(rf_cstr(question), &a, &err) && rf_terms_of(rf_cstr(text), &b, &err), &err);
    int n_shared = 0;
    for (size_t i = 0; i < a.n; i++)
        for (size_t j = 0; j < b.n; j++)
            n_shared += a.items[i] == b.items[j];
    free(a.items);
    free(b.items);
    return n_shared;
}

static void test_forms_of_a_word_match(void **state)
{
    (void)state;
    assert_int_equal(count_shared_terms("parseHTTPHeader", "parse_http_header"), 4);
    assert_int_equal(count_shared_terms("header", "parseHTTPHeader()"), 1);
    assert_int_equal(count_shared_terms("CAFÉ Straße ПРИВЕТ", "cafe\u0301s strasse привет"), 3);
    assert_int_equal(count_shared_terms("compressing gpu", "com-pressed GPUs"), 2);
    assert_int_equal(count_shared_terms("首都", "東京は日本の首都です"), 3);
    assert_int_equal(count_shared_terms("ไทย", "ภาษาไทยง่าย"), 2);
    assert_int_equal(count_shared_terms("12345678", "12345679"), 0);
}

static void test_a_long_question_keeps_what_it_asks(void **state)
{
    (void)state;
    rf_error err;
    rf_buf question = {0}, shortened = {0};
    rf_buf_printf(&question, "%s Which of the gauges along the river overflowed first of all? %s %s",
                  "It rained all week on the hills above the town, as the paper says. It rained in the town as well.",
                  PROSE, PROSE);
    rf_expect_ok(rf_query_shorten(&shortened, rf_buf_str(&question), &err), &err);
    assert_in_range(shortened.n, 200, 420);
    assert_non_null(strstr(shortened.p, "Which of the gauges along the river overflowed first of all?"));
    rf_buf_free(&question);
    rf_buf_free(&shortened);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sentences_keep_their_headings),
        cmocka_unit_test(test_a_huge_header_is_kept_but_not_scored_with_each_row),
        cmocka_unit_test(test_a_method_keeps_its_class_and_file),
        cmocka_unit_test(test_a_row_keeps_its_header),
        cmocka_unit_test(test_records_stay_whole),
        cmocka_unit_test(test_saved_forms_give_the_same_units),
        cmocka_unit_test(test_any_text_is_tiled),
        cmocka_unit_test(test_forms_of_a_word_match),
        cmocka_unit_test(test_a_long_question_keeps_what_it_asks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
