/* Exposes src/text to the Python tests. Reads one JSON request a line, and answers each with one line: an object with
 * the results, or with "error". The argument is a tokenizer.json. */
#include <stdio.h>

#include "base/macros.h"
#include "text/chat.h"
#include "text/jinja/jinja.h"

static rf_tokenizer *tokenizer;

static rf_str text_at(const json_t *object, const char *key)
{
    return rf_json_str(json_object_get(object, key));
}

static bool flag_at(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static int index_of(rf_str name, const char *const *names)
{
    int i = 0;
    while (names[i] && !rf_str_is(name, names[i]))
        i++;
    return names[i] ? i : 0;
}

static json_t *integers(const int *items, size_t n)
{
    json_t *list = json_array();
    for (size_t i = 0; i < n; i++)
        json_array_append_new(list, json_integer(items[i]));
    return list;
}

static const char *const call_forms[] = {"none", "json", "xml", "bare", NULL};
static const char *const reasonings[] = {"none", "possible", "open", NULL};

static json_t *tokenize(const json_t *request, rf_error *err)
{
    rf_tokens tokens = {0};
    rf_offsets ends = {0};
    rf_str text = text_at(request, "text");
    bool ok = flag_at(request, "plain") ? rf_tokenize_offsets(tokenizer, text, &tokens, &ends, err)
                                        : rf_tokenize(tokenizer, text, RF_MARKUP, &tokens, err);
    json_t *answer = ok ? json_pack("{s:o, s:[], s:i}", "ids", integers(tokens.items, tokens.n), "ends", "bos",
                                    rf_tokenizer_bos(tokenizer))
                        : NULL;
    for (size_t i = 0; i < ends.n; i++)
        json_array_append_new(json_object_get(answer, "ends"), json_integer((json_int_t)ends.items[i]));
    free(tokens.items);
    free(ends.items);
    return answer;
}

static json_t *render(const json_t *request, rf_error *err)
{
    rfj_template *tpl = rfj_compile(text_at(request, "template"), err);
    if (!tpl)
        return NULL;
    rfj_run run = {.err = err};
    rfj_scope scope = {0};
    const char *name;
    json_t *value;
    json_object_foreach(json_object_get(request, "variables"), name, value)
        rfj_scope_set(&run, &scope, rf_cstr(name), rfj_from_json(&run, value));
    rfj_text text = rfj_render(&run, tpl, &scope);
    json_t *answer = run.failed ? NULL : json_pack("{s:o}", "text", rf_json_string(text.s));
    rfj_run_free(&run);
    rfj_template_free(tpl);
    return answer;
}

static bool read_message(rf_message *message, const json_t *json, rf_arena *arena, rf_error *err)
{
    const json_t *list = json_object_get(json, "tool_calls");
    rf_tool_call *calls = rf_arena_alloc(arena, json_array_size(list), sizeof *calls, err);
    for (size_t i = 0; calls && i < json_array_size(list); i++) {
        const json_t *call = json_array_get(list, i), *function = json_object_get(call, "function");
        calls[i] = (rf_tool_call){text_at(call, "id"), text_at(function, "name"), text_at(function, "arguments")};
    }
    *message = (rf_message){
        .role = index_of(text_at(json, "role"), (const char *[]){"system", "user", "assistant", "tool", NULL}),
        .content = text_at(json, "content"),
        .reasoning = text_at(json, "reasoning_content"),
        .calls = calls,
        .n_calls = (int)json_array_size(list),
        .call_id = text_at(json, "tool_call_id"),
    };
    return calls;
}

static json_t *apply(const json_t *request, rf_error *err)
{
    rf_arena arena = {0};
    const json_t *list = json_object_get(request, "messages");
    rf_message *messages = rf_arena_alloc(&arena, json_array_size(list), sizeof *messages, err);
    rf_chat chat = {messages, (int)json_array_size(list), json_object_get(request, "tools"),
                    json_object_get(request, "variables"), flag_at(request, "continue_last")};
    bool ok = messages;
    for (int i = 0; ok && i < chat.n_messages; i++)
        ok = read_message(&messages[i], json_array_get(list, i), &arena, err);

    rf_token bos = rf_token_find(tokenizer, text_at(request, "bos"));
    rf_token eos = rf_token_find(tokenizer, text_at(request, "eos"));
    rf_template *tpl = ok ? rf_template_new(text_at(request, "template"), tokenizer, bos, eos, err) : NULL;
    rf_prompt prompt = {0};
    json_t *answer = NULL;
    if (tpl && rf_template_apply(tpl, &chat, &prompt, err))
        answer = json_pack("{s:o, s:o, s:o, s:i, s:s, s:s}", "text", rf_json_string(rf_buf_str(&prompt.text)), "ids",
                           integers(prompt.tokens.items, prompt.tokens.n), "boundaries",
                           integers(prompt.boundaries.items, prompt.boundaries.n), "loop_start", prompt.loop_start,
                           "calls", call_forms[prompt.reply.calls], "reasoning", reasonings[prompt.reply.reasoning]);
    rf_prompt_free(&prompt);
    rf_template_free(tpl);
    rf_arena_free(&arena);
    return answer;
}

static json_t *answer_to(const json_t *request, rf_error *err)
{
    static const char *const names[] = {"tokenize", "render", "apply", NULL};
    static json_t *(*const handlers[])(const json_t *, rf_error *) = {tokenize, render, apply};
    return handlers[index_of(text_at(request, "do"), names)](request, err);
}

int main(int argc, char **argv)
{
    rf_error err = {.message = "name a tokenizer.json"};
    rf_arena arena = {0};
    rf_vocab vocab;
    if (argc == 2 && rf_vocab_read(&vocab, argv[1], &arena, &err))
        tokenizer = rf_tokenizer_new(&vocab, &err);
    rf_arena_free(&arena);

    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t n; (n = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = tokenizer ? rf_json_parse((rf_str){line, n}, &err) : NULL;
        json_t *answer = request ? answer_to(request, &err) : NULL;
        answer = answer ? answer : json_pack("{s:s}", "error", err.message);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(answer);
        json_decref(request);
    }
    free(line);
    rf_tokenizer_free(tokenizer);
    return 0;
}
