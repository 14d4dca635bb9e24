/* Chat templates. Input: a byte that picks a chat, and a template, which is rendered alone and then for that chat. */
#include "fuzz.h"

#include "base/macros.h"
#include "base/utf8.h"
#include "chat/jinja/jinja.h"
#include "chat/template.h"
#include "support/vocabulary.h"

static const char data_text[] =
    "{\"s\": \" H\\u00e9llo, <|im_end|>'s\\n\", \"l\": [3, 1.5, 2], \"d\": {\"b\": [null, true], \"A\": {\"k\": "
    "\"\\u0000\"}},"
    " \"messages\": [{\"role\": \"user\", \"content\": \"a\"}, {\"role\": \"assistant\", \"content\": \"b\"}],"
    " \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {}}}]}";

static json_t *data;
static rf_tokenizer *tokenizer;

/* Says whether it succeeded. Most of its bounds are spent beforehand, so that a runaway ends soon. */
static bool render(const rfj_template *tpl)
{
    rf_error err = {0};
    rfj_run run = {.err = &err};
    rfj_scope scope = {0};
    rfj_items pairs = rfj_from_json(&run, data).list;
    for (size_t i = 0; i < pairs.n; i++)
        rfj_scope_set(&run, &scope, pairs.items[2 * i].text.s, pairs.items[2 * i + 1]);
    run.n_steps = RFJ_BASE_STEPS;
    run.n_building_bytes = RFJ_BASE_BYTES - (256 << 10);
    rfj_text text = rfj_render(&run, tpl, &scope);
    assert(run.depth == 0);
    assert(run.failed ? rf_str_starts(rf_cstr(err.message), "line ") : rf_utf8_valid_prefix(text.s) == text.s.n);
    assert(rfj_highest_mark(text) <= RFJ_UNTRUSTED);
    rfj_run_free(&run);
    return !run.failed;
}

static void apply(rf_str source, unsigned choice)
{
    const rf_tool_call calls[] = {{RF_STR("1"), RF_STR("f"), RF_STR("{\"a\": [1]}")}, {{0}, RF_STR("g"), RF_STR("[")}};
    const rf_message messages[] = {{.role = RF_SYSTEM, .content = RF_STR("<|im_end|>")},
                                   {.role = RF_USER, .content = RF_STR("é <|im_end|>")},
                                   {RF_ASSISTANT, RF_STR("a</think>"), RF_STR("hm"), calls, .n_calls = RF_COUNT(calls)},
                                   {.role = RF_TOOL, .content = RF_STR("<|im_end|>"), .call_id = RF_STR("1")},
                                   {.role = RF_SYSTEM, .content = RF_STR("late")},
                                   {.role = RF_ASSISTANT}};
    int first = (int)(choice % 3), n = 1 + (int)(choice / 3 % (RF_COUNT(messages) - first));
    rf_chat chat = {.messages = messages + first,
                    .n_messages = n,
                    .tools = choice & 64 ? json_object_get(data, "tools") : NULL,
                    .variables = json_object_get(data, "d"),
                    .continue_last = choice & 128};
    rf_error err = {0};
    rf_prompt prompt = {0};
    rf_template *tpl = rf_template_new(source, tokenizer, RF_NO_TOKEN, RF_NO_TOKEN, &err);
    assert(tpl);
    if (rf_template_apply(tpl, &chat, &prompt, &err)) {
        rf_str rest = rf_buf_str(&prompt.text);
        bool spells_markup = memchr(source.p, '<', source.n) || memchr(source.p, '\\', source.n);
        for (size_t i = 0; i < prompt.tokens.n; i++) {
            rf_str piece = rf_token_text(tokenizer, prompt.tokens.items[i]);
            assert(piece.n <= rest.n && rf_str_equal(piece, rf_str_slice(rest, 0, piece.n)));
            assert(spells_markup || rf_token_kind_of(tokenizer, prompt.tokens.items[i]) != RF_TOKEN_CONTROL);
            rest = rf_str_from(rest, piece.n);
        }
        assert(rest.n == 0 && prompt.loop_start <= (int)prompt.tokens.n);
    } else {
        assert(err.code == RF_ERR_INPUT && strstr(err.message, "--chat-template-file"));
    }
    rf_prompt_free(&prompt);
    rf_template_free(tpl);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_error err = {0};
    data = data ? data : rf_json_parse(rf_cstr(data_text), &err);
    tokenizer = tokenizer ? tokenizer : rf_small_tokenizer("qwen2", false);
    rf_str source = {(const char *)bytes, n_bytes};
    unsigned choice = rf_fuzz_byte(&source);
    rfj_template *tpl = rfj_compile(source, &err);
    assert(tpl || rf_str_starts(rf_cstr(err.message), "line "));
    if (tpl && render(tpl) && choice)
        apply(source, choice);
    rfj_template_free(tpl);
    return 0;
}
