/* messages.c: Anthropic's /v1/messages. */
#include "server/api/answer.h"

/* Clients drop a thinking block that has no signature. riffle never checks this one. */
#define SIGNATURE "cmlmZmxl"

static void read_block(rf_reader *reader, rf_role role, rf_field block)
{
    const json_t *type = json_object_get(block.value, "type");
    if (rf_str_is(rf_json_str(type), "tool_result")) {
        rf_transcript_result(reader, rf_field_get(block, "tool_use_id"), rf_field_get(block, "content"));
    } else if (rf_str_is(rf_json_str(type), "tool_use")) {
        rf_transcript_call(reader, rf_field_get(block, "id"), block, rf_field_get(block, "input"), false);
    } else {
        rf_transcript_resume(reader, role);
        rf_transcript_part(reader, block);
    }
}

static void read_message(rf_reader *reader, rf_field message)
{
    rf_role role = rf_transcript_role(rf_field_need(message, "role"));
    rf_field content = rf_field_get(message, "content");
    size_t n_blocks = json_array_size(content.value);
    const json_t *first_type = json_object_get(json_array_get(content.value, 0), "type");
    if (role == RF_ASSISTANT)
        rf_transcript_resume(reader, role);
    else if (!rf_str_is(rf_json_str(first_type), "tool_result"))
        rf_transcript_begin(reader, role);
    if (!n_blocks)
        rf_transcript_content(reader, content);
    for (size_t i = 0; i < n_blocks; i++)
        read_block(reader, role, rf_field_at(content, i));
}

/* Most templates drop earlier turns' reasoning at each new user message, which loses the cache from there on. A client
 * can ask for it to be kept, as Claude Code does, and Qwen's templates have a variable for that. */
static void read_thinking_retention(rf_reader *reader)
{
    rf_field edits = rf_field_get(rf_field_get(reader->body, "context_management"), "edits");
    json_t *variables = reader->request->chat.variables;
    for (size_t i = 0; i < rf_field_count(edits) && !json_object_get(variables, "preserve_thinking"); i++) {
        rf_field edit = rf_field_at(edits, i);
        bool is_about_thinking = rf_str_starts(rf_field_text(rf_field_get(edit, "type")), "clear_thinking");
        bool keeps_all = is_about_thinking && rf_field_is(rf_field_get(edit, "keep"), "all");
        if (keeps_all && json_object_set_new(variables, "preserve_thinking", json_true()) != 0)
            (void)rf_fail_memory(edit.err);
    }
}

void rf_messages_read_prompt(rf_reader *reader)
{
    rf_field body = reader->body, messages = rf_field_need(body, "messages");
    rf_read_tools(reader);
    json_object_clear(reader->options.tools); /* this API has no custom tools or namespaces to map calls back to */
    if (reader->tokenizer) /* an upstream parses calls only to the tools that it lists in the prompt */
        rf_defer_tools(reader);
    rf_transcript_system(reader, rf_field_get(body, "system"));
    if (!rf_field_count(messages))
        rf_field_fail(messages, RF_ERR_INPUT, "is empty; send at least one message");
    for (size_t i = 0; i < rf_field_count(messages); i++)
        read_message(reader, rf_field_at(messages, i));
    rf_transcript_end(reader, messages, true);
    rf_read_thinking(reader, RF_THINKING_OFF);
    read_thinking_retention(reader);
}

static void read_messages(rf_reader *reader)
{
    rf_field body = reader->body, format = rf_field_get(rf_field_get(body, "output_config"), "format");
    rf_messages_read_prompt(reader);
    rf_field_refuse(rf_field_get(body, "mcp_servers"), "connect to them from the client, and send their tools");
    rf_field_refuse(rf_field_get(body, "container"), "riffle runs no code");
    rf_read_settings(reader);
    rf_read_max_tokens(reader, rf_field_need(body, "max_tokens"));
    rf_read_stops(reader, rf_field_get(body, "stop_sequences"));
    rf_read_format(reader, format.value ? format : rf_field_get(body, "output_format"));
    rf_read_forwarded(reader, "messages system max_tokens stop_sequences output_format metadata mcp_servers container "
                              "service_tier context_management cache_control");
}

/* Arguments that were truncated do not parse, and become an empty object. */
static json_t *input_json(const rf_answer_part *part)
{
    rf_error problem = {0};
    json_t *input = rf_part_arguments(part, &problem);
    return input || problem.code == RF_ERR_MEMORY ? input : json_object();
}

static json_t *block_json(const rf_answer_part *part)
{
    rf_str text = rf_buf_str(&part->text);
    if (part->kind == RF_ANSWER_TEXT)
        return json_pack("{s:s, s:o}", "type", "text", "text", rf_json_string(text));
    if (part->kind == RF_ANSWER_REASONING)
        return json_pack("{s:s, s:o, s:s}", "type", "thinking", "thinking", rf_json_string(text), "signature",
                         part->is_open ? "" : SIGNATURE);
    return json_pack("{s:s, s:s+, s:o, s:o}", "type", "tool_use", "id", "toolu_", part->id.text, "name",
                     rf_json_string(rf_cstr(part->name)), "input", input_json(part));
}

/* Clients add up the three input counts, so each token is counted in only one. */
static json_t *usage_json(rf_usage usage)
{
    return json_pack("{s:i, s:i, s:i, s:i, s:{s:i}}", "input_tokens", usage.prompt - usage.cached,
                     "cache_creation_input_tokens", 0, "cache_read_input_tokens", usage.cached, "output_tokens",
                     usage.reply, "output_tokens_details", "thinking_tokens", usage.reasoning);
}

static json_t *stop_json(const rf_answer *answer)
{
    static const char *const reasons[] = {
        [RF_FINISH_END] = "end_turn",      [RF_FINISH_STOP_STRING] = "stop_sequence",
        [RF_FINISH_LENGTH] = "max_tokens", [RF_FINISH_TOOL_CALLS] = "tool_use",
        [RF_FINISH_FILTERED] = "refusal",
    };
    const rf_choice *choice = answer->choice;
    const char *reason = choice->hit_context_limit ? "model_context_window_exceeded" : reasons[choice->finish];
    return json_pack("{s:s?, s:o}", "stop_reason", answer->done ? reason : NULL, "stop_sequence",
                     choice->finish == RF_FINISH_STOP_STRING ? rf_json_string(choice->stop) : json_null());
}

static json_t *whole(const rf_answer *answer)
{
    json_t *content = json_array();
    for (size_t i = 0; i < answer->choice->parts.n; i++)
        content = rf_json_push(content, block_json(&answer->choice->parts.items[i]));
    json_t *message = json_pack("{s:s+, s:s, s:s, s:o, s:o}", "id", "msg_", answer->id.text, "type", "message", "role",
                                "assistant", "model", rf_json_string(rf_cstr(answer->model)), "content", content);
    return rf_json_with(rf_json_merge(message, stop_json(answer)), "usage", usage_json(answer->usage));
}

static void begin(rf_answer *answer)
{
    rf_answer_emit(answer, json_pack("{s:s, s:o}", "type", "message_start", "message", whole(answer)));
}

static void open_part(rf_answer *answer, const rf_answer_part *part)
{
    rf_answer_emit(answer, json_pack("{s:s, s:i, s:o}", "type", "content_block_start", "index", part->index,
                                     "content_block", block_json(part)));
}

static void write_delta(rf_answer *answer, const rf_answer_part *part, const char *type, const char *key, rf_str text)
{
    rf_answer_emit(answer, json_pack("{s:s, s:i, s:{s:s, s:o}}", "type", "content_block_delta", "index", part->index,
                                     "delta", "type", type, key, rf_json_string(text)));
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    (void)tokens;
    if (part->kind == RF_ANSWER_TEXT)
        write_delta(answer, part, "text_delta", "text", text);
    else if (part->kind == RF_ANSWER_REASONING)
        write_delta(answer, part, "thinking_delta", "thinking", text);
    else
        write_delta(answer, part, "input_json_delta", "partial_json", text);
}

static void close_part(rf_answer *answer, const rf_answer_part *part)
{
    if (part->kind == RF_ANSWER_REASONING)
        write_delta(answer, part, "signature_delta", "signature", RF_STR(SIGNATURE));
    rf_answer_emit(answer, json_pack("{s:s, s:i}", "type", "content_block_stop", "index", part->index));
}

static void end(rf_answer *answer)
{
    rf_answer_emit(answer, json_pack("{s:s, s:o, s:o}", "type", "message_delta", "delta", stop_json(answer), "usage",
                                     usage_json(answer->usage)));
    rf_answer_emit(answer, rf_answer_with_report(answer, json_pack("{s:s}", "type", "message_stop")));
}

void rf_messages_fail(rf_answer *answer)
{
    rf_answer_emit(answer, rf_anthropic_error(rf_error_status(&answer->error), &answer->error));
}

void rf_messages_heartbeat(rf_answer *answer)
{
    rf_answer_emit(answer, json_pack("{s:s}", "type", "ping"));
}

const rf_dialect rf_messages_dialect = {
    .read = read_messages,
    .whole = whole,
    .begin = begin,
    .open_part = open_part,
    .grow_part = grow_part,
    .close_part = close_part,
    .end = end,
    .fail = rf_messages_fail,
    .heartbeat = rf_messages_heartbeat,
};
