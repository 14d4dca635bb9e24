#include "upstream/body.h"

#include <openssl/evp.h>

#include "base/macros.h"
#include "chat/json_text.h"
#include "chat/schema.h"
#include "upstream/json_fields.h"
#include "upstream/plain_history.h"

enum { LONG_REPLY_TOKENS = 32768 };

/* Relayed requests */

/* The text before the message's i-th image; or after the last, if `i` is their number. */
static rf_str text_before_image(const rf_message *m, int i)
{
    return rf_str_slice(m->content, i ? m->images[i - 1].span.end : 0,
                        i < m->n_images ? m->images[i].span.start : m->content.n);
}

/* `like` is a text part whose other fields are kept, or NULL. */
static json_t *with_text_part(json_t *parts, json_t *like, rf_str text)
{
    if (!like && !text.n)
        return parts;
    json_t *part = json_is_object(like) ? rf_shallow_copy(like) : json_pack("{s:s}", "type", "text");
    return rf_json_push(parts, rf_json_with(part, "text", rf_json_string(text)));
}

/* The served text between two images replaces the first text part there. The other text parts are dropped, and parts of
 * other kinds stay in place. */
static json_t *parts_with_text(const json_t *parts, const rf_message *served)
{
    json_t *out = json_array();
    int n_images = 0;
    bool has_text = false;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        bool is_text = rf_content_is_text(part), is_image = rf_content_is_image(part) && n_images < served->n_images;
        if (!has_text && (is_text || is_image))
            out = with_text_part(out, is_text ? part : NULL, text_before_image(served, n_images));
        if (!is_text)
            out = rf_json_push(out, json_incref(part));
        has_text = (has_text || is_text) && !is_image;
        n_images += is_image;
    }
    return has_text ? out : with_text_part(out, NULL, text_before_image(served, n_images));
}

static json_t *message_with_text(json_t *message, const rf_message *served)
{
    const json_t *content = json_object_get(message, "content");
    bool has_parts = served->n_images || (json_is_object(json_array_get(content, 0)) && rf_is_content(content));
    json_t *parts = json_is_object(content) ? json_pack("[O]", content) : json_incref((json_t *)content);
    json_t *replaced = has_parts ? parts_with_text(parts, served) : rf_json_string(served->content);
    json_decref(parts);
    return rf_json_with(rf_shallow_copy(message), "content", replaced);
}

/* The parsed chat merges the leading system messages into one, so the two lists are aligned at their ends. */
json_t *rf_body_messages(const json_t *given, const rf_chat *sent, const rf_chat *chat, const bool *removed)
{
    json_t *messages = json_array();
    int n_removed = 0;
    for (int n = (int)json_array_size(given), at = 0; at < n; at++) {
        json_t *message = json_array_get(given, at);
        int i = sent->n_messages - (n - at);
        if (i >= 0 && removed && removed[i]) {
            n_removed++;
            continue;
        }
        const rf_message *served = i >= 0 ? &chat->messages[i - n_removed] : NULL;
        bool changed = served && !rf_str_equal(sent->messages[i].content, served->content);
        messages = rf_json_push(messages, changed ? message_with_text(message, served) : json_incref(message));
    }
    return messages;
}

static json_t *relay(json_t *body, const rf_request *request, const rf_plan *plan)
{
    static const char *const limits[] = {"max_tokens", "max_completion_tokens"};
    for (int i = 0; i < 2 && plan->max_tokens < request->max_tokens; i++)
        if (json_number_value(json_object_get(body, limits[i])) > plan->max_tokens)
            body = rf_json_with(body, limits[i], json_integer(plan->max_tokens));
    if (!plan->report.compressed)
        return body;
    json_t *messages = rf_body_messages(json_object_get(body, "messages"), &request->chat, &plan->chat, plan->removed);
    return rf_json_with(body, "messages", messages);
}

/* Requests of other APIs */

static json_t *calls_json(const rf_message *message)
{
    json_t *calls = json_array();
    for (const rf_tool_call *call = message->calls; call < message->calls + message->n_calls; call++)
        calls = rf_json_push(calls, json_pack("{s:o, s:s, s:{s:o, s:o}}", "id", rf_json_string(call->id), "type",
                                              "function", "function", "name", rf_json_string(call->name), "arguments",
                                              rf_json_string(call->arguments)));
    return calls;
}

static json_t *image_json(const rf_image *image)
{
    char *base64 = rf_alloc(RF_CEIL_DIV(image->file.n, 3) * 4 + 1, 1, &(rf_error){0});
    if (!base64)
        return NULL;
    EVP_EncodeBlock((unsigned char *)base64, (const unsigned char *)image->file.p, (int)image->file.n);
    json_t *part = json_pack("{s:s, s:{s:s+++}}", "type", "image_url", "image_url", "url",
                             "data:", rf_image_media_type(image), ";base64,", base64);
    free(base64);
    return part;
}

static json_t *content_json(const rf_message *m)
{
    if (!m->n_images)
        return rf_json_string(m->content);
    json_t *parts = json_array();
    for (int i = 0; i < m->n_images; i++)
        parts = rf_json_push(with_text_part(parts, NULL, text_before_image(m, i)), image_json(&m->images[i].image));
    return with_text_part(parts, NULL, text_before_image(m, m->n_images));
}

static json_t *message_json(const rf_message *m)
{
    json_t *message = json_pack("{s:s, s:o}", "role", rf_role_name(m->role), "content", content_json(m));
    if (m->reasoning.n)
        message = rf_json_with(message, "reasoning_content", rf_json_string(m->reasoning));
    if (m->n_calls)
        message = rf_json_with(message, "tool_calls", calls_json(m));
    return m->role == RF_TOOL ? rf_json_with(message, "tool_call_id", rf_json_string(m->call_id)) : message;
}

static json_t *with_chat(json_t *body, const rf_chat *chat)
{
    json_t *messages = json_array(), *effort = json_object_get(chat->variables, "reasoning_effort");
    for (int i = 0; i < chat->n_messages; i++)
        messages = rf_json_push(messages, message_json(&chat->messages[i]));
    body = rf_json_with(body, "messages", messages);
    if (json_object_size(chat->variables))
        body = rf_json_merge(
            body, json_pack("{s:O, s:O*}", "chat_template_kwargs", chat->variables, "reasoning_effort", effort));
    if (chat->continue_last)
        body = rf_json_merge(body,
                             json_pack("{s:b, s:b}", "continue_final_message", true, "add_generation_prompt", false));
    return body;
}

/* The request's tools; or only the one named `only`, unless that is empty. */
static json_t *tools_json(const rf_request *request, rf_str only)
{
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(request->tools); i++) {
        json_t *function = rf_tool_function(json_array_get(request->tools, i));
        rf_str name = rf_json_str(json_object_get(function, "name"));
        if (only.n && !rf_str_equal(name, only))
            continue;
        json_t *copy = rf_shallow_copy(function);
        if (json_object_getn(request->strict_tools, name.p, name.n))
            copy = rf_json_with(copy, "strict", json_true());
        tools = rf_json_push(tools, json_pack("{s:s, s:o}", "type", "function", "function", copy));
    }
    return tools;
}

static json_t *with_tools(json_t *body, const rf_request *request, bool ignores_tool_name)
{
    if (!request->tools)
        return body;
    bool sends_only_named = request->tool_choice == RF_TOOLS_NAMED && ignores_tool_name;
    body = rf_json_with(body, "tools", tools_json(request, sends_only_named ? request->tool_name : (rf_str){0}));
    if (request->single_call)
        body = rf_json_with(body, "parallel_tool_calls", json_false());
    if (request->tool_choice == RF_TOOLS_AUTO)
        return body;
    if (request->tool_choice == RF_TOOLS_NAMED && !sends_only_named) {
        json_t *name = rf_json_string(request->tool_name);
        return rf_json_with(body, "tool_choice",
                            json_pack("{s:s, s:{s:o}}", "type", "function", "function", "name", name));
    }
    return rf_json_with(body, "tool_choice", json_string(request->tool_choice == RF_TOOLS_NONE ? "none" : "required"));
}

static json_t *with_schema(json_t *body, json_t *schema)
{
    return rf_json_with(
        body, "response_format",
        json_pack("{s:s, s:{s:s, s:O}}", "type", "json_schema", "json_schema", "name", "reply", "schema", schema));
}

static json_t *translate(json_t *body, const rf_request *request, const rf_plan *plan, bool ignores_tool_name)
{
    if (request->input == RF_INPUT_CHAT)
        body = with_tools(with_chat(body, &plan->chat), request, ignores_tool_name);
    else
        body = rf_json_with(body, "prompt", rf_json_string(request->text));
    if (request->max_tokens >= 0)
        body = rf_json_with(body, "max_tokens", json_integer(plan->max_tokens));
    if (request->n_stops) {
        json_t *stops = json_array();
        for (int i = 0; i < request->n_stops; i++)
            stops = rf_json_push(stops, rf_json_string(request->stops[i]));
        body = rf_json_with(body, "stop", stops);
    }
    if (request->grammar.n)
        body = rf_json_with(body, "grammar", rf_json_string(request->grammar));
    if (request->schema)
        body = with_schema(body, request->schema);
    return rf_json_merge(body, json_pack("{s:b, s:{s:b}}", "stream", true, "stream_options", "include_usage", true));
}

/* An upstream that cannot see */

static json_t *with_notes_for_images(const json_t *messages)
{
    json_t *noted = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *parts = json_object_get(message, "content");
        if (!json_is_array(parts)) {
            noted = rf_json_push(noted, json_incref(message));
            continue;
        }
        json_t *kept = json_array();
        for (size_t k = 0; k < json_array_size(parts); k++) {
            json_t *part = json_array_get(parts, k);
            kept = rf_content_is_image(part) ? with_text_part(kept, NULL, RF_STR(RF_UNSEEN_IMAGE_NOTE))
                                             : rf_json_push(kept, json_incref(part));
        }
        noted = rf_json_push(noted, rf_json_with(rf_shallow_copy(message), "content", kept));
    }
    return noted;
}

/* Ollama */

static json_t *with_reasoning_renamed(const json_t *messages)
{
    json_t *renamed = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *reasoning = json_object_get(message, "reasoning_content");
        bool lacks_it = json_is_string(reasoning) && !json_object_get(message, "reasoning");
        renamed =
            rf_json_push(renamed, lacks_it ? rf_json_with(rf_shallow_copy(message), "reasoning", json_incref(reasoning))
                                           : json_incref(message));
    }
    return renamed;
}

/* Ollama reads `reasoning` in a message and `reasoning_effort`, but neither `reasoning_content` nor template variables.
 * It thinks unless it is told not to, and refuses an effort for a model that cannot think, so only "none" is added. */
static json_t *for_ollama(json_t *body)
{
    const json_t *variables = json_object_get(body, "chat_template_kwargs");
    bool is_off = json_is_false(json_object_get(variables, "enable_thinking")) ||
                  json_is_false(json_object_get(variables, "thinking")) ||
                  json_is_false(json_object_get(body, "enable_thinking"));
    body = rf_json_with(body, "messages", with_reasoning_renamed(json_object_get(body, "messages")));
    return is_off ? rf_json_with(body, "reasoning_effort", json_string("none")) : body;
}

/* `grammar` and `json_schema` are llama-server's fields. The other known servers ignore them, and write free text. */
static bool ignores_llama_constraints(rf_upstream_kind kind)
{
    return kind != RF_UPSTREAM_UNKNOWN && kind != RF_UPSTREAM_LLAMA_SERVER;
}

static json_t *for_kind(json_t *body, const rf_request *request, const rf_plan *plan, rf_upstream_kind kind)
{
    static const char budget[] = "thinking_budget_tokens";
    if (kind == RF_UPSTREAM_LLAMA_SERVER && request->max_reasoning >= 0 && !json_object_get(body, budget))
        body = rf_json_with(body, budget, json_integer(request->max_reasoning));
    json_t *schema = json_object_get(body, "json_schema");
    if (ignores_llama_constraints(kind) && json_is_object(schema) && !json_object_get(body, "response_format"))
        body = with_schema(body, schema);
    if (kind == RF_UPSTREAM_OLLAMA && request->input == RF_INPUT_CHAT)
        body = for_ollama(body);
    if (kind == RF_UPSTREAM_MLX && request->max_tokens < 0 &&
        request->input == RF_INPUT_CHAT) /* it would stop at 512 */
        body = rf_json_with(body, "max_tokens", json_integer(RF_MIN(plan->max_tokens, LONG_REPLY_TOKENS)));
    return body;
}

static json_t *body_json(const rf_request *request, const rf_plan *plan, rf_upstream_quirks quirks)
{
    bool is_chat = request->input == RF_INPUT_CHAT;
    bool ignores_tool_name = quirks.kind == RF_UPSTREAM_LLAMA_SERVER || quirks.kind == RF_UPSTREAM_OLLAMA;
    json_t *body = rf_shallow_copy(request->passed);
    body = request->is_relayed ? relay(body, request, plan) : translate(body, request, plan, ignores_tool_name);
    if (quirks.is_blind)
        body = rf_json_with(body, "messages", with_notes_for_images(json_object_get(body, "messages")));
    if (quirks.plain_history && is_chat)
        body = rf_json_with(body, "messages", rf_plain_messages(json_object_get(body, "messages")));
    body = rf_isolation_apply(&quirks.isolation, for_kind(body, request, plan, quirks.kind), is_chat);
    return quirks.model ? rf_json_with(body, "model", rf_json_string(rf_cstr(quirks.model))) : body;
}

bool rf_body_write(rf_buf *out, const rf_request *request, const rf_plan *plan, rf_upstream_quirks quirks,
                   rf_error *err)
{
    json_t *body = body_json(request, plan, quirks);
    bool has_grammar = rf_text_at(body, "grammar").n > 0;
    rf_json_put(out, body);
    json_decref(body);
    if (has_grammar && ignores_llama_constraints(quirks.kind))
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "this upstream would ignore `grammar`; describe the reply with a JSON schema");
    return rf_buf_check(out, err);
}

bool rf_body_is_plain(const rf_request *request, const rf_plan *plan)
{
    json_t *body = body_json(request, plan, (rf_upstream_quirks){0});
    json_t *plain = body_json(request, plan, (rf_upstream_quirks){.plain_history = true});
    bool is_plain = json_equal(body, plain);
    json_decref(body);
    json_decref(plain);
    return is_plain;
}
