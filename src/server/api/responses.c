/* responses.c: OpenAI's /v1/responses. Nothing is stored, so each request must contain its whole conversation. */
#include "base/macros.h"
#include "server/api/openai.h"

static void read_reasoning(rf_reader *reader, rf_field item)
{
    rf_field content = rf_field_get(item, "content");
    rf_field parts = rf_field_count(content) ? content : rf_field_get(item, "summary");
    if (rf_field_count(parts))
        rf_transcript_resume(reader, RF_ASSISTANT);
    for (size_t i = 0; i < rf_field_count(parts); i++) {
        rf_field part = rf_field_at(parts, i);
        rf_transcript_reasoning(reader, rf_field_text(json_is_string(part.value) ? part : rf_field_get(part, "text")));
    }
}

static void read_message(rf_reader *reader, rf_field item)
{
    rf_role role = rf_transcript_role(rf_field_need(item, "role"));
    if (role == RF_ASSISTANT)
        rf_transcript_resume(reader, role); /* reasoning, text and calls are separate items of one turn */
    else
        rf_transcript_begin(reader, role);
    rf_transcript_content(reader, rf_field_get(item, "content"));
}

/* Items of other types record what another server's built-in tools did, and are skipped. */
static void read_item(rf_reader *reader, rf_field item)
{
    rf_field type = rf_field_get(item, "type"), call_id = rf_field_get(item, "call_id");
    if (!rf_field_text(type).p || rf_field_is(type, "message"))
        read_message(reader, item);
    else if (rf_field_is(type, "agent_message"))
        rf_transcript_agent_message(reader, item);
    else if (rf_field_is(type, "reasoning"))
        read_reasoning(reader, item);
    else if (rf_field_is(type, "function_call"))
        rf_transcript_call(reader, call_id, item, rf_field_get(item, "arguments"), false);
    else if (rf_field_is(type, "custom_tool_call"))
        rf_transcript_call(reader, call_id, item, rf_field_get(item, "input"), true);
    else if (rf_field_is(type, "function_call_output") || rf_field_is(type, "custom_tool_call_output"))
        rf_transcript_result(reader, call_id, rf_field_get(item, "output"));
    else if (rf_field_is(type, "additional_tools"))
        rf_read_more_tools(reader, rf_field_get(item, "tools"));
    else if (rf_field_is(type, "item_reference"))
        rf_field_fail(item, RF_ERR_UNSUPPORTED,
                      "is an item_reference, but riffle stores nothing; set `store` to false and send the item itself");
}

static void read_logprobs(rf_reader *reader)
{
    rf_field include = rf_field_get(reader->body, "include");
    int n_top = (int)rf_field_integer(rf_field_get(reader->body, "top_logprobs"), 0, RF_MAX_TOP_LOGPROBS, 0);
    for (size_t i = 0; i < rf_field_count(include); i++)
        if (rf_field_is(rf_field_at(include, i), "message.output_text.logprobs"))
            reader->request->top_logprobs = n_top;
}

static void read_response(rf_reader *reader)
{
    static const char *const stored[] = {"previous_response_id", "conversation", "prompt"};
    rf_field body = reader->body;
    for (size_t i = 0; i < RF_COUNT(stored); i++)
        rf_field_refuse(rf_field_get(body, stored[i]), "riffle stores nothing; send the whole conversation in `input`");
    rf_field_refuse(rf_field_get(body, "background"), "wait for the response, or stream it");

    rf_field input = rf_field_need(body, "input");
    rf_transcript_system(reader, rf_field_get(body, "instructions"));
    if (json_is_string(input.value)) {
        rf_transcript_begin(reader, RF_USER);
        rf_transcript_content(reader, input);
    } else {
        for (size_t i = 0; i < rf_field_count(input); i++)
            read_item(reader, rf_field_at(input, i));
    }
    rf_transcript_end(reader, input, false);

    rf_read_settings(reader);
    rf_read_max_tokens(reader, rf_field_get(body, "max_output_tokens"));
    rf_read_thinking(reader, RF_THINKING_AUTO);
    rf_read_tools(reader);
    rf_read_format(reader, rf_field_get(rf_field_get(body, "text"), "format"));
    read_logprobs(reader);
    rf_read_forwarded(reader, "input instructions max_output_tokens max_tool_calls text include top_logprobs store "
                              "metadata truncation previous_response_id conversation prompt background");
}

typedef struct {
    const char *id_prefix, *type;
    const char *events;       /* the text is streamed in EVENTS.delta, and repeated in EVENTS.done */
    const char *text_key;     /* the key of the text in EVENTS.done */
    const char *content_type; /* of the content part with the text; NULL if the item has the text itself */
} item_names;

static const item_names names[] = {
    [RF_ANSWER_REASONING] = {"rs_", "reasoning", "response.reasoning_text", "text", "reasoning_text"},
    [RF_ANSWER_TEXT] = {"msg_", "message", "response.output_text", "text", "output_text"},
    [RF_ANSWER_CALL] = {"fc_", "function_call", "response.function_call_arguments", "arguments", NULL},
    [RF_ANSWER_CUSTOM_CALL] = {"ctc_", "custom_tool_call", "response.custom_tool_call_input", "input", NULL},
};

static json_t *text_of(const rf_answer_part *part)
{
    return rf_json_string(rf_buf_str(&part->text));
}

static json_t *content_json(const rf_answer *answer, const rf_answer_part *part)
{
    json_t *content = json_pack("{s:s, s:o}", "type", names[part->kind].content_type, "text", text_of(part));
    if (part->kind != RF_ANSWER_TEXT)
        return content;
    return rf_json_merge(
        content, json_pack("{s:[], s:o}", "annotations", "logprobs", rf_openai_logprobs(answer->choice, part->tokens)));
}

static json_t *item_json(const rf_answer *answer, const rf_answer_part *part)
{
    const item_names *name = &names[part->kind];
    const char *status = part->is_open ? "in_progress" : "completed";
    bool was_interrupted = part->is_open && answer->error.code;
    if (was_interrupted || part->is_cut_short)
        status = "incomplete";
    json_t *item =
        json_pack("{s:s+, s:s, s:s}", "id", name->id_prefix, part->id.text, "type", name->type, "status", status);
    if (!name->content_type)
        return rf_json_merge(item, json_pack("{s:s+, s:o, s:s*, s:o}", "call_id", "call_", part->id.text, "name",
                                             rf_json_string(rf_cstr(part->name)), "namespace", part->tool_namespace,
                                             name->text_key, text_of(part)));
    item = part->kind == RF_ANSWER_TEXT ? rf_json_with(item, "role", json_string("assistant"))
                                        : rf_json_with(item, "summary", json_array());
    return rf_json_with(item, "content", part->text.n ? json_pack("[o]", content_json(answer, part)) : json_array());
}

static json_t *usage_json(rf_usage usage)
{
    return json_pack("{s:i, s:{s:i, s:i}, s:i, s:{s:i}, s:i}", "input_tokens", usage.prompt, "input_tokens_details",
                     "cached_tokens", usage.cached, "cache_write_tokens", 0, "output_tokens", usage.reply,
                     "output_tokens_details", "reasoning_tokens", usage.reasoning, "total_tokens",
                     usage.prompt + usage.reply);
}

/* A response repeats these settings from its request. The values here are the defaults. */
static json_t *settings_json(const json_t *body)
{
    json_t *settings =
        json_pack("{s:n, s:n, s:{}, s:b, s:n, s:n, s:{s:{s:s}}, s:s, s:[], s:n}", "instructions", "max_output_tokens",
                  "metadata", "parallel_tool_calls", true, "reasoning", "temperature", "text", "format", "type", "text",
                  "tool_choice", "auto", "tools", "top_p");
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
        json_t *given = json_object_get(body, json_object_iter_key(at));
        if (given && !json_is_null(given))
            json_object_iter_set(settings, at, given);
    }
    return rf_json_merge(settings, json_pack("{s:b, s:n}", "store", false, "previous_response_id"));
}

/* The API defines a fixed list of error codes. It has none for an overflow, but Codex looks for one anyway. */
static json_t *error_json(const rf_error *err)
{
    int status = rf_error_status(err);
    json_t *shaped = rf_openai_error(status, err), *error = json_incref(json_object_get(shaped, "error"));
    json_decref(shaped);
    if (err->code == RF_ERR_OVERFLOW)
        return error;
    const char *code = "server_error";
    if (status == 429)
        code = "rate_limit_exceeded";
    else if (status == 400 || status == 413 || status == 422)
        code = "invalid_prompt";
    return rf_json_with(error, "code", json_string(code));
}

static const char *status_of(const rf_answer *answer)
{
    if (!answer->done)
        return answer->error.code ? "failed" : "in_progress";
    return rf_choice_is_cut_short(answer->choice) ? "incomplete" : "completed";
}

static json_t *whole(const rf_answer *answer)
{
    const rf_choice *choice = answer->choice;
    json_t *output = json_array();
    for (size_t i = 0; i < choice->parts.n; i++)
        output = rf_json_push(output, item_json(answer, &choice->parts.items[i]));
    bool cut_short = answer->done && rf_choice_is_cut_short(choice);
    const char *why = choice->finish == RF_FINISH_FILTERED ? "content_filter" : "max_output_tokens";
    json_t *response =
        json_pack("{s:s+, s:s, s:I, s:o, s:s, s:o, s:o, s:o, s:o}", "id", "resp_", answer->id.text, "object",
                  "response", "created_at", answer->created, "model", rf_json_string(rf_cstr(answer->model)), "status",
                  status_of(answer), "error", answer->error.code ? error_json(&answer->error) : json_null(),
                  "incomplete_details", cut_short ? json_pack("{s:s}", "reason", why) : json_null(), "output", output,
                  "usage", answer->done ? usage_json(answer->usage) : json_null());
    return rf_json_merge(response, settings_json(answer->body));
}

/* The event's type is `family`.`stage`. */
static void write_event(rf_answer *answer, const char *family, const char *stage, json_t *fields)
{
    json_t *event = json_pack("{s:s++, s:i}", "type", family, ".", stage, "sequence_number", answer->n_events);
    rf_answer_emit(answer, rf_json_merge(event, fields));
}

static void write_item(rf_answer *answer, const rf_answer_part *part, const char *stage)
{
    write_event(answer, "response.output_item", stage,
                json_pack("{s:i, s:o}", "output_index", part->index, "item", item_json(answer, part)));
}

/* The fields that say which item an event belongs to, plus `key`. */
static json_t *part_fields(const rf_answer_part *part, const char *key, json_t *value)
{
    const item_names *name = &names[part->kind];
    json_t *fields = json_pack("{s:s+, s:i}", "item_id", name->id_prefix, part->id.text, "output_index", part->index);
    if (name->content_type)
        fields = rf_json_with(fields, "content_index", json_integer(0));
    return rf_json_with(fields, key, value);
}

static void write_content(rf_answer *answer, const rf_answer_part *part, const char *stage)
{
    if (names[part->kind].content_type)
        write_event(answer, "response.content_part", stage, part_fields(part, "part", content_json(answer, part)));
}

static void write_text(rf_answer *answer, const rf_answer_part *part, const char *stage, json_t *fields,
                       rf_token_range tokens)
{
    if (part->kind == RF_ANSWER_TEXT)
        fields = rf_json_with(fields, "logprobs", rf_openai_logprobs(answer->choice, tokens));
    write_event(answer, names[part->kind].events, stage, fields);
}

static void write_status(rf_answer *answer)
{
    write_event(answer, "response", status_of(answer), json_pack("{s:o}", "response", whole(answer)));
}

static void begin(rf_answer *answer)
{
    write_event(answer, "response", "created", json_pack("{s:o}", "response", whole(answer)));
    write_status(answer);
}

static void open_part(rf_answer *answer, const rf_answer_part *part)
{
    write_item(answer, part, "added");
    write_content(answer, part, "added");
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    write_text(answer, part, "delta", part_fields(part, "delta", rf_json_string(text)), tokens);
}

static void close_part(rf_answer *answer, const rf_answer_part *part)
{
    json_t *fields = part_fields(part, names[part->kind].text_key, text_of(part));
    if (part->kind == RF_ANSWER_CALL)
        fields = rf_json_with(fields, "name", rf_json_string(rf_cstr(part->name)));
    write_text(answer, part, "done", fields, part->tokens);
    write_content(answer, part, "done");
    write_item(answer, part, "done");
}

/* The report goes on the event, as in every stream, and also in the response, which is all that SDK helpers keep. */
static void end(rf_answer *answer)
{
    json_t *fields = json_pack("{s:o}", "response", rf_answer_with_report(answer, whole(answer)));
    write_event(answer, "response", status_of(answer), rf_answer_with_report(answer, fields));
}

const rf_dialect rf_responses_dialect = {
    .read = read_response,
    .whole = whole,
    .begin = begin,
    .open_part = open_part,
    .grow_part = grow_part,
    .close_part = close_part,
    .end = end,
    .fail = write_status,
    .heartbeat = write_status,
};
