/* Limits and invalid bytes that the Python tests cannot reach through their JSON driver. */
#include "support/check.h"

#include "base/utf8.h"
#include "chat/grammar/grammar.h"
#include "support/vocabulary.h"

static json_t *parse_repeated(const char *head, const char *piece, int n, const char *tail, rf_error *err)
{
    rf_buf text = {0};
    rf_buf_puts(&text, head);
    while (n--)
        rf_buf_puts(&text, piece);
    rf_buf_puts(&text, tail);
    json_t *value = rf_json_parse(rf_buf_str(&text), err);
    rf_buf_free(&text);
    return value;
}

static void test_json_has_limits(void **state)
{
    (void)state;
    rf_error err;
    rf_expect_error(parse_repeated("", "[", 1000000, "", &err), &err, "limit of 2048 levels");
    rf_expect_error(parse_repeated("[", "{},", 1999999, "{}]", &err), &err, "limit of 2000000");
    json_t *most = parse_repeated("[", "true,", 1999998, "[]]", &err);
    json_t *commas = parse_repeated("\"\\\"", ",", 3000000, "\"", &err);
    rf_expect_ok(most && commas, &err);
    json_decref(most);
    json_decref(commas);
}

static void test_a_long_error_keeps_its_cause_and_remedy(void **state)
{
    (void)state;
    char input[2000];
    for (int i = 0; i < (int)sizeof input; i++)
        input[i] = "\xC3\xA9"[i % 2];
    for (int n = 600; n < (int)sizeof input; n += 2) {
        rf_error err;
        rf_error_set(&err, RF_ERR_INPUT, "the merge \"%.*s\" is bad; download it again", n, input);
        rf_error_prefix(&err, "part %d", 7);
        rf_str message = rf_cstr(err.message);
        assert_true(rf_str_starts(message, "part 7: the merge \"\xC3\xA9"));
        assert_true(rf_str_ends(message, "\xC3\xA9\" is bad; download it again"));
        assert_int_equal(rf_utf8_valid_prefix(message), message.n);
        rf_error_redact(&err);
        assert_string_equal(err.message, "part 7: the merge \"...\" is bad; download it again");
    }
}

static void test_a_template_must_be_utf8(void **state)
{
    (void)state;
    rf_error err;
    rf_expect_error(rf_template_new(RF_STR("\ncaf\xE9"), NULL, RF_NO_TOKEN, RF_NO_TOKEN, &err), &err,
                    "line 2: it is not UTF-8");
}

static void keep_text(void *text, rf_reply_part_kind kind, rf_str part)
{
    assert_int_equal(kind, RF_REPLY_TEXT);
    rf_buf_put(text, part);
}

static void test_a_stop_string_cannot_cut_a_character(void **state)
{
    (void)state;
    rf_error err;
    rf_buf text = {0};
    rf_reply *reply = rf_reply_new(&(rf_reply_rules){.stops = &RF_STR("\xA9"), .n_stops = 1}, keep_text, &text, &err);
    rf_expect_ok(reply && rf_reply_push(reply, RF_STR("café!"), &err) && rf_reply_end(reply, false, &err), &err);
    rf_expect_str(rf_buf_str(&text), "café!");
    rf_reply_free(reply);
    rf_buf_free(&text);
}

/* Each branch has its own counter, so every byte leads the matcher to a new, large set of threads. */
static void test_a_very_ambiguous_schema_meets_a_limit(void **state)
{
    (void)state;
    rf_error err;
    json_t *schema =
        parse_repeated("{\"anyOf\": [", "{\"type\": \"string\", \"maxLength\": 9999},", 19999, "false]}", &err);
    const json_t *branches = json_object_get(schema, "anyOf");
    for (size_t i = 0; i + 1 < json_array_size(branches); i++)
        json_integer_set(json_object_get(json_array_get(branches, i), "maxLength"), 9999 + (json_int_t)i);
    rf_tokenizer *tokenizer = rf_small_tokenizer("qwen2", false);
    rf_token_trie *trie = rf_token_trie_new(tokenizer, &err);
    rf_grammar *grammar = rf_grammar_new(&(rf_reply_rules){.schema = schema}, &err);
    rf_expect_ok(trie && grammar, &err);
    rf_matcher *matcher = rf_matcher_new(grammar, trie, &err);
    uint64_t allowed[8];
    rf_match at = rf_matcher_next(matcher, RF_MATCH_START, '"');
    rf_expect_error(rf_matcher_mask(matcher, at, allowed, &err), &err, "steps for one token");
    rf_matcher_free(matcher);
    rf_grammar_free(grammar);
    rf_token_trie_free(trie);
    rf_tokenizer_free(tokenizer);
    json_decref(schema);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_json_has_limits),
        cmocka_unit_test(test_a_long_error_keeps_its_cause_and_remedy),
        cmocka_unit_test(test_a_template_must_be_utf8),
        cmocka_unit_test(test_a_stop_string_cannot_cut_a_character),
        cmocka_unit_test(test_a_very_ambiguous_schema_meets_a_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
