/* chat.c: OpenAI's /v1/chat/completions. */
#include "server/api/openai.h"

static const rf_openai_names names = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static void read_calls(rf_reader *reader, rf_field message)
{
    rf_field calls = rf_field_get(message, "tool_calls"), legacy = rf_field_get(message, "function_call");
    for (size_t i = 0; i < rf_field_count(calls); i++) {
        rf_field call = rf_field_at(calls, i), inner = rf_field_either(call, "function", "custom");
        bool custom = !rf_field_get(call, "function").value && inner.value;
        rf_transcript_call(reader, rf_field_get(call, "id"), inner, rf_field_get(inner, custom ? "input" : "arguments"),
                           custom);
    }
    if (legacy.value)
        rf_transcript_call(reader, rf_field_get(legacy, "id"), legacy, rf_field_get(legacy, "arguments"), false);
}

static void read_message(rf_reader *reader, rf_field message)
{
    rf_field role_field = rf_field_need(message, "role");
    rf_error unused = {0};
    if (reader->request->is_relayed) /* the upstream may accept roles that riffle does not know */
        role_field.err = &unused;
    rf_role role = rf_transcript_role(role_field);
    rf_field content = rf_field_get(message, "content");
    if (role == RF_TOOL) {
        rf_transcript_result(reader, rf_field_get(message, "tool_call_id"), content);
        return;
    }
    rf_transcript_begin(reader, role);
    rf_transcript_content(reader, content);
    if (role == RF_ASSISTANT) {
        rf_transcript_reasoning(reader, rf_json_str(rf_field_either(message, "reasoning_content", "reasoning").value));
        read_calls(reader, message);
    }
}

static void read_messages(rf_reader *reader)
{
    rf_field body = reader->body, messages = rf_field_need(body, "messages");
    for (size_t i = 0; i < rf_field_count(messages); i++)
        read_message(reader, rf_field_at(messages, i));
    rf_field continues = rf_field_get(body, "continue_final_message");
    if (json_is_true(continues.value) && json_is_true(rf_field_get(body, "add_generation_prompt").value))
        rf_field_fail(continues, RF_ERR_INPUT, "contradicts `add_generation_prompt`; set only one of them");
    rf_transcript_end(reader, messages, rf_field_flag(continues, reader->lease->defaults->continues_assistant));
}

static void read_relayed(rf_reader *reader)
{
    reader->request->is_relayed = true;
    read_messages(reader);
    rf_read_relayed(reader);
}

void rf_chat_read(rf_reader *reader, rf_thinking_mode thinking)
{
    rf_field body = reader->body;
    read_messages(reader);
    reader->request->chat.no_opening = !rf_field_flag(rf_field_get(body, "add_generation_prompt"), true);
    rf_field_refuse(rf_field_get(body, "functions"), "send them as `tools`");
    rf_field_refuse(rf_field_get(body, "audio"), "riffle writes only text");
    rf_field_refuse(rf_field_get(body, "web_search_options"), "define a search function in `tools`");
    rf_field modalities = rf_field_get(body, "modalities");
    for (size_t i = 0; i < rf_field_count(modalities); i++)
        rf_field_word(rf_field_at(modalities, i), "text", 0);

    rf_read_settings(reader);
    rf_read_choices(reader, 1);
    rf_read_max_tokens(reader, rf_field_get(body, "n_predict"));
    rf_read_max_tokens(reader, rf_field_either(body, "max_completion_tokens", "max_tokens"));
    rf_read_stops(reader, rf_field_get(body, "stop"));
    rf_read_thinking(reader, thinking);
    rf_field reasoning_format = rf_field_get(body, "reasoning_format");
    reader->options.inlines_reasoning = reasoning_format.value
                                            ? rf_field_is(reasoning_format, "none")
                                            : reader->lease->defaults->reasoning_format == RF_REASONING_INLINE;
    rf_read_tools(reader);
    rf_read_format(reader, rf_field_get(body, "response_format"));
    int n_top = (int)rf_field_integer(rf_field_get(body, "top_logprobs"), 0, RF_MAX_TOP_LOGPROBS, 0);
    if (rf_field_flag(rf_field_get(body, "logprobs"), n_top > 0))
        reader->request->top_logprobs = n_top;
}

static void read_chat(rf_reader *reader)
{
    rf_chat_read(reader, RF_THINKING_AUTO);
}

/* A tool call with `text` as its arguments. In a stream, only the first delta has the call's id and name. */
static json_t *call_json(const rf_answer_part *part, rf_str text, bool first)
{
    bool custom = part->kind == RF_ANSWER_CUSTOM_CALL;
    const char *type = custom ? "custom" : "function";
    json_t *inner = first ? json_pack("{s:o}", "name", rf_json_string(rf_cstr(part->name))) : json_object();
    json_t *call = first ? json_pack("{s:s+, s:s}", "id", "call_", part->id.text, "type", type) : json_object();
    return rf_json_with(call, type, rf_json_with(inner, custom ? "input" : "arguments", rf_json_string(text)));
}

static json_t *logprobs_json(const rf_choice *choice, rf_token_range range)
{
    return choice->has_logprobs ? json_pack("{s:o, s:n}", "content", rf_openai_logprobs(choice, range), "refusal")
                                : json_null();
}

static json_t *whole_choice(const rf_choice *choice)
{
    json_t *calls = json_array();
    for (size_t i = 0; i < choice->parts.n; i++) {
        const rf_answer_part *part = &choice->parts.items[i];
        if (rf_part_is_call(part))
            calls = rf_json_push(calls, call_json(part, rf_buf_str(&part->text), true));
    }
    bool has_text = rf_choice_has(choice, RF_ANSWER_TEXT);
    json_t *content = has_text || !choice->n_calls ? rf_choice_text(choice, RF_ANSWER_TEXT) : json_null();
    json_t *message = json_pack("{s:s, s:o, s:n}", "role", "assistant", "content", content, "refusal");
    if (rf_choice_has(choice, RF_ANSWER_REASONING))
        message = rf_json_with(message, "reasoning_content", rf_choice_text(choice, RF_ANSWER_REASONING));
    if (choice->n_calls)
        message = rf_json_with(message, "tool_calls", json_incref(calls));
    json_decref(calls);
    return json_pack("{s:o, s:o}", "message", message, "logprobs",
                     logprobs_json(choice, (rf_token_range){0, choice->tokens.n}));
}

static json_t *whole(const rf_answer *answer)
{
    return rf_openai_whole(answer, &names, whole_choice);
}

static json_t *delta_fields(const rf_answer *answer, json_t *delta, rf_token_range tokens)
{
    return json_pack("{s:o, s:o}", "delta", delta, "logprobs",
                     tokens.end > tokens.start ? logprobs_json(answer->choice, tokens) : json_null());
}

static void write_delta(rf_answer *answer, json_t *delta, rf_token_range tokens)
{
    rf_openai_chunk(answer, &names, delta_fields(answer, delta, tokens));
}

static json_t *call_delta(const rf_answer_part *part, rf_str text, bool first)
{
    json_t *call = rf_json_merge(json_pack("{s:i}", "index", part->call_index), call_json(part, text, first));
    return json_pack("{s:[o]}", "tool_calls", call);
}

static void begin(rf_answer *answer)
{
    write_delta(answer, json_pack("{s:s, s:s}", "role", "assistant", "content", ""), (rf_token_range){0});
}

static void prefill(rf_answer *answer, json_t *progress)
{
    rf_openai_prefill(answer, &names, delta_fields(answer, json_object(), (rf_token_range){0}), progress);
}

static void open_part(rf_answer *answer, const rf_answer_part *part)
{
    if (rf_part_is_call(part))
        write_delta(answer, call_delta(part, RF_STR(""), true), (rf_token_range){0});
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    const char *key = part->kind == RF_ANSWER_REASONING ? "reasoning_content" : "content";
    write_delta(answer,
                rf_part_is_call(part) ? call_delta(part, text, false) : json_pack("{s:o}", key, rf_json_string(text)),
                tokens);
}

static void end(rf_answer *answer)
{
    rf_token_range rest = rf_choice_loose_tokens(answer->choice);
    rf_openai_end(answer, &names, delta_fields(answer, json_object(), rest));
}

static void heartbeat(rf_answer *answer)
{
    write_delta(answer, json_object(), (rf_token_range){0});
}

const rf_dialect rf_chat_dialect = {
    .read = read_chat,
    .read_relayed = read_relayed,
    .whole = whole,
    .begin = begin,
    .prefill = prefill,
    .open_part = open_part,
    .grow_part = grow_part,
    .end = end,
    .fail = rf_openai_fail,
    .heartbeat = heartbeat,
};
