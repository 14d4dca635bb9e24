/* ollama.c: Ollama's /api/chat and /api/generate. A stream has one JSON object on each line. */
#include "server/parse/ollama.h"

#include "base/macros.h"
#include "os/clock.h"
#include "server/api/openai.h"
#include "server/parse/ollama_context.h"

static void read_request(rf_reader *reader)
{
    /* In Ollama, a model that can think does so unless it is told not to. An upstream has its own default. */
    if (rf_field_get(reader->body, "messages").value)
        rf_chat_read(reader, reader->lease->model ? RF_THINKING_ON : RF_THINKING_AUTO);
    else
        rf_completions_read_prompt(reader);
    rf_read_forwarded(reader,
                      "messages prompt max_tokens stop response_format continue_final_message reasoning_format");
}

/* Objects */

static bool is_chat_route(const char *route)
{
    return strcmp(route, "/api/chat") == 0;
}

static json_t *envelope(json_t *model, bool done)
{
    return json_pack("{s:O, s:o, s:b}", "model", model, "created_at", rf_date_json(time(NULL)), "done", done);
}

/* Puts a piece of the reply where the route has it: in a message for /api/chat, and otherwise in the object itself.
 * `more` has the piece's other fields. */
static json_t *with_piece(json_t *object, bool is_chat, json_t *text, json_t *more)
{
    if (!is_chat)
        return rf_json_merge(rf_json_with(object, "response", text), more);
    json_t *message = json_pack("{s:s, s:o}", "role", "assistant", "content", text);
    return rf_json_with(object, "message", rf_json_merge(message, more));
}

static json_t *reply_json(const rf_answer *answer, bool done, json_t *text, json_t *more, rf_token_range tokens)
{
    json_t *object = envelope(json_object_get(answer->body, "model"), done);
    object = with_piece(object, is_chat_route(answer->route), text, more);
    if (tokens.end > tokens.start)
        object = rf_json_with(object, "logprobs", rf_openai_logprobs(answer->choice, tokens));
    return object;
}

static json_int_t nanoseconds(double ms)
{
    return (json_int_t)(RF_MAX(ms, 0) * 1e6);
}

/* The fields of the last object. */
static json_t *with_totals(const rf_answer *answer, json_t *object)
{
    const rf_report *report = &answer->report;
    const char *reason = rf_choice_is_cut_short(answer->choice) ? "length" : "stop";
    json_t *counts = json_pack("{s:s, s:i, s:i}", "done_reason", reason, "prompt_eval_count", answer->usage.prompt,
                               "eval_count", answer->usage.reply);
    json_t *times =
        json_pack("{s:I, s:I, s:I, s:I}", "total_duration", nanoseconds(rf_now_ms() - answer->began_ms),
                  "load_duration", nanoseconds(answer->load_ms), "prompt_eval_duration",
                  nanoseconds(report->score_ms + report->prefill_ms), "eval_duration", nanoseconds(report->decode_ms));
    object = rf_json_merge(rf_json_merge(object, counts), times);
    const json_t *messages = json_object_get(answer->body, "messages");
    if (is_chat_route(answer->route) || !messages)
        return object;
    return rf_json_with(object, "context",
                        rf_ollama_context_json(messages, rf_choice_text(answer->choice, RF_ANSWER_TEXT)));
}

/* NULL unless the part is a call with an object of arguments. Ollama has no form for another call, such as one that was
 * cut short, so its arguments are sent as text. */
static json_t *call_json(const rf_answer_part *part, rf_status *failure)
{
    rf_error problem = {0};
    json_t *arguments = rf_part_is_call(part) ? rf_part_arguments(part, &problem) : NULL, *call = NULL;
    if (arguments)
        call = json_pack("{s:s+, s:{s:i, s:o, s:o}}", "id", "call_", part->id.text, "function", "index",
                         part->call_index, "name", rf_json_string(rf_cstr(part->name)), "arguments", arguments);
    if (problem.code == RF_ERR_MEMORY || (arguments && !call))
        *failure = RF_ERR_MEMORY;
    return call;
}

static json_t *whole(const rf_answer *answer)
{
    const rf_choice *choice = answer->choice;
    json_t *calls = json_array(), *more = json_object();
    rf_buf text = {0};
    for (size_t i = 0; i < choice->parts.n; i++) {
        const rf_answer_part *part = &choice->parts.items[i];
        json_t *call = call_json(part, &text.failure);
        if (call)
            calls = rf_json_push(calls, call);
        else if (part->kind != RF_ANSWER_REASONING)
            rf_buf_put(&text, rf_buf_str(&part->text));
    }
    if (rf_choice_has(choice, RF_ANSWER_REASONING))
        more = rf_json_with(more, "thinking", rf_choice_text(choice, RF_ANSWER_REASONING));
    if (!calls || json_array_size(calls))
        more = rf_json_with(more, "tool_calls", json_incref(calls));
    json_decref(calls);
    json_t *content = text.failure ? NULL : rf_json_string(rf_buf_str(&text));
    rf_buf_free(&text);
    return with_totals(answer, reply_json(answer, true, content, more, (rf_token_range){0, choice->tokens.n}));
}

/* Streams */

static void write_line(rf_answer *answer, json_t *object)
{
    rf_output_json(&answer->out, object);
    rf_buf_putc(&answer->out.text, '\n');
    json_decref(object);
}

static void write_piece(rf_answer *answer, rf_str text, json_t *more, rf_token_range tokens)
{
    write_line(answer, reply_json(answer, false, rf_json_string(text), more, tokens));
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    if (part->kind == RF_ANSWER_TEXT)
        write_piece(answer, text, json_object(), tokens);
    else if (part->kind == RF_ANSWER_REASONING)
        write_piece(answer, RF_STR(""), json_pack("{s:o}", "thinking", rf_json_string(text)), tokens);
}

/* A call is sent whole. */
static void close_part(rf_answer *answer, const rf_answer_part *part)
{
    if (!rf_part_is_call(part))
        return;
    json_t *call = call_json(part, &answer->out.text.failure);
    if (call)
        write_piece(answer, RF_STR(""), json_pack("{s:[o]}", "tool_calls", call), part->tokens);
    else
        write_piece(answer, rf_buf_str(&part->text), json_object(), part->tokens);
}

static void end(rf_answer *answer)
{
    rf_token_range rest = rf_choice_loose_tokens(answer->choice);
    json_t *last = with_totals(answer, reply_json(answer, true, json_string(""), json_object(), rest));
    write_line(answer, rf_answer_with_report(answer, last));
}

static void fail(rf_answer *answer)
{
    write_line(answer, rf_ollama_error(&answer->error));
}

static void heartbeat(rf_answer *answer)
{
    write_piece(answer, RF_STR(""), json_object(), (rf_token_range){0});
}

static const rf_dialect dialect = {
    .read = read_request,
    .whole = whole,
    .is_ndjson = true,
    .grow_part = grow_part,
    .close_part = close_part,
    .end = end,
    .fail = fail,
    .heartbeat = heartbeat,
};

/* Routes */

/* The name for the reply, and for an upstream. */
static json_t *model_name(const rf_call *call)
{
    rf_str name = rf_json_str(json_object_get(call->body, "model"));
    if (name.n && !call->lease->model)
        return rf_json_string(rf_ollama_upstream_name(call, name));
    bool is_known = rf_registry_find(call->service->registry, name) >= 0;
    return rf_json_string(is_known ? name : rf_cstr(call->lease->name));
}

/* A request with no prompt loads the model, or with a keep_alive of 0 unloads it. */
static bool load_or_unload(const rf_call *call, bool is_chat, bool unloads, rf_error *err)
{
    if (!unloads && !rf_call_engine(call, err))
        return false;
    json_t *name = model_name(call);
    json_t *object = with_piece(envelope(name, true), is_chat, json_string(""), json_object());
    json_decref(name);
    rf_respond(call->exchange, rf_json_with(object, "done_reason", json_string(unloads ? "unload" : "load")));
    return true;
}

bool rf_route_ollama_answer(const rf_call *call, rf_error *err)
{
    bool is_chat = is_chat_route(call->route);
    rf_field body = rf_field_root(call->body, err);
    double keep_alive_s = rf_ollama_keep_alive(body);
    bool is_empty = is_chat ? !rf_field_count(rf_field_get(body, "messages"))
                            : !rf_field_text(rf_field_get(body, "prompt")).n &&
                                  !rf_field_text(rf_field_get(body, "suffix")).n &&
                                  !rf_field_count(rf_field_get(body, "images"));
    rf_field model = rf_field_get(body, "model");
    if (rf_ollama_means_embedder(call, rf_field_text(model)))
        rf_field_fail(model, RF_ERR_UNSUPPORTED,
                      "means the embedding model, which writes no text and stays loaded; use /api/embed");
    if (err->code)
        return false;
    if (!isnan(keep_alive_s))
        rf_lease_keep_alive(call->lease, keep_alive_s);
    if (is_empty)
        return load_or_unload(call, is_chat, keep_alive_s == 0, err);

    rf_call rewritten = *call;
    rewritten.body = is_chat ? rf_ollama_chat_body(body) : rf_ollama_generate_body(body);
    if (!rewritten.body)
        return false;
    rewritten.body = rf_json_with(rewritten.body, "model", model_name(call));
    if (!rewritten.body)
        return rf_fail_memory(err);
    rewritten.entry = rf_activity_begin(call->activity, call->route);
    bool ok = rf_answer_serve(&rewritten, &dialect, err);
    if (!ok)
        rf_call_show_failure(&rewritten, err);
    json_decref(rewritten.body);
    return ok;
}
