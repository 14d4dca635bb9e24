#include "server/parse/ollama.h"

#include "base/macros.h"
#include "sample/sampling.h"
#include "server/parse/ollama_context.h"

static json_t *with_field(json_t *object, const char *key, rf_field field)
{
    return field.value ? rf_json_with(object, key, json_incref(field.value)) : object;
}

/* Settings */

/* The other options size Ollama's runner, such as num_ctx and num_gpu. riffle's flags decide those things. */
static json_t *with_options(json_t *out, rf_field options)
{
    static const char *const same_names[] = {"seed", "stop", "mirostat", "typical_p", "tfs_z"};
    for (int i = 0; i < RF_N_SAMPLING_PARAMS; i++)
        out = with_field(out, rf_sampling_params[i].name, rf_field_get(options, rf_sampling_params[i].name));
    for (size_t i = 0; i < RF_COUNT(same_names); i++)
        out = with_field(out, same_names[i], rf_field_get(options, same_names[i]));

    rf_field limit = rf_field_get(options, "num_predict");
    long long n_tokens = rf_field_integer(limit, LLONG_MIN, LLONG_MAX, 0);
    return limit.value ? rf_json_with(out, "max_tokens", json_integer(n_tokens > 0 ? n_tokens : -1)) : out;
}

static json_t *with_format(json_t *out, rf_field format)
{
    if (json_object_size(format.value))
        return rf_json_with(out, "response_format",
                            json_pack("{s:s, s:O}", "type", "json_schema", "schema", format.value));
    if (rf_field_is(format, "json") || json_is_object(format.value))
        return rf_json_with(out, "response_format", json_pack("{s:s}", "type", "json_object"));
    if (format.value && !rf_field_is(format, ""))
        rf_field_fail(format, RF_ERR_INPUT, "must be \"json\" or a JSON schema");
    return out;
}

static json_t *with_thinking(json_t *out, rf_field think)
{
    if (!json_is_string(think.value)) {
        rf_field_flag(think, false);
        return with_field(out, "enable_thinking", think);
    }
    rf_field_word(think, "low, medium, high, max", 0);
    return with_field(out, "reasoning_effort", think);
}

static json_t *settings_of(rf_field body)
{
    json_t *out = json_pack("{s:b}", "stream", rf_field_flag(rf_field_get(body, "stream"), true));
    out = with_options(out, rf_field_get(body, "options"));
    out = with_format(out, rf_field_get(body, "format"));
    out = with_field(out, "cache_salt", rf_field_get(body, "cache_salt"));
    return with_field(out, "riffle", rf_field_get(body, "riffle"));
}

/* The number of alternatives for each token, or -1 for no log probabilities. */
static int count_logprobs(rf_field body)
{
    int n_top = (int)rf_field_integer(rf_field_get(body, "top_logprobs"), 0, RF_MAX_TOP_LOGPROBS, 0);
    return rf_field_flag(rf_field_get(body, "logprobs"), false) ? n_top : -1;
}

static json_t *chat_of(rf_field body, json_t *messages)
{
    json_t *out = with_thinking(rf_json_with(settings_of(body), "messages", messages), rf_field_get(body, "think"));
    out = rf_json_with(out, "reasoning_format", json_string("deepseek")); /* which is to keep reasoning apart */
    int n_top = count_logprobs(body);
    return n_top < 0 ? out : rf_json_merge(out, json_pack("{s:b, s:i}", "logprobs", true, "top_logprobs", n_top));
}

static json_t *checked(json_t *out, rf_error *err)
{
    if (!out && !err->code)
        (void)rf_fail_memory(err);
    if (!err->code)
        return out;
    json_decref(out);
    return NULL;
}

/* Messages */

/* Ollama takes a role in any case. */
static json_t *role_of(rf_field message)
{
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    rf_field role = rf_field_need(message, "role");
    rf_str text = rf_field_text(role);
    for (size_t i = 0; i < RF_COUNT(roles); i++)
        if (text.n == strlen(roles[i]) && strncasecmp(text.p, roles[i], text.n) == 0)
            return json_string(roles[i]);
    return json_incref(role.value);
}

static bool has_role(const json_t *message, const char *role)
{
    return rf_str_is(rf_json_str(json_object_get(message, "role")), role);
}

static json_t *message_of(json_t *role, rf_field content, rf_field images)
{
    json_t *message = rf_json_with(json_object(), "role", role);
    if (!rf_field_count(images))
        return with_field(message, "content", content);
    json_t *parts = json_array(); /* Ollama puts the images first */
    for (size_t i = 0; i < rf_field_count(images); i++)
        parts = rf_json_push(parts, with_field(json_pack("{s:s}", "type", "image"), "data", rf_field_at(images, i)));
    return rf_json_with(message, "content", rf_json_push(parts, rf_json_string(rf_field_text(content))));
}

/* Most of Ollama's clients give their calls no ids, but templates and upstreams match results to calls by id. An id
 * depends only on the call's place, so that the prompt stays the same from turn to turn. */
static json_t *calls_of(rf_field calls, size_t message_index)
{
    json_t *list = json_array();
    for (size_t i = 0; i < rf_field_count(calls); i++) {
        rf_field call = rf_field_at(calls, i), id = rf_field_get(call, "id");
        json_t *own_id = rf_field_text(id).n ? json_incref(id.value) : json_sprintf("call_%zu_%zu", message_index, i);
        list = rf_json_push(list,
                            with_field(json_pack("{s:o}", "id", own_id), "function", rf_field_need(call, "function")));
    }
    return list;
}

static json_t *reversed(const json_t *list)
{
    json_t *copy = json_array();
    for (size_t i = json_array_size(list); i > 0; i--)
        copy = rf_json_push(copy, json_incref(json_array_get(list, i - 1)));
    return copy;
}

/* Removes the call that a result answers from `unanswered`, and returns its id. A result that names no call or tool
 * answers the first. The list is in reverse, so that a removal moves little. */
static json_t *take_call_id(json_t *unanswered, rf_field result)
{
    enum { MAX_SEARCHED = 256 };
    rf_str id = rf_field_text(rf_field_get(result, "tool_call_id"));
    rf_str name = rf_field_text(rf_field_either(result, "tool_name", "name"));
    for (size_t n_searched = 0; n_searched < RF_MIN(json_array_size(unanswered), MAX_SEARCHED); n_searched++) {
        size_t i = json_array_size(unanswered) - 1 - n_searched;
        json_t *call = json_array_get(unanswered, i), *call_id = json_object_get(call, "id");
        rf_str call_name = rf_json_str(json_object_get(json_object_get(call, "function"), "name"));
        bool answers = id.n ? rf_str_equal(id, rf_json_str(call_id)) : !name.n || rf_str_equal(name, call_name);
        if (answers) {
            json_incref(call_id);
            json_array_remove(unanswered, i);
            return call_id;
        }
    }
    return rf_json_string(id);
}

/* Go's clients write the parameters of a tool that has none as {"type": "", "properties": null}, which is no schema. */
static json_t *tools_of(rf_field tools)
{
    json_t *list = json_array();
    for (size_t i = 0; i < rf_field_count(tools); i++) {
        json_t *tool = json_deep_copy(json_array_get(tools.value, i));
        json_t *parameters = json_object_get(json_object_get(tool, "function"), "parameters");
        json_t *type = json_object_get(parameters, "type");
        bool ok = true;
        if (json_is_string(type) && !json_string_length(type))
            ok = json_object_set_new(parameters, "type", json_string("object")) == 0;
        if (ok && json_is_null(json_object_get(parameters, "properties")))
            ok = json_object_set_new(parameters, "properties", json_object()) == 0;
        if (json_is_null(json_object_get(parameters, "required")))
            json_object_del(parameters, "required");
        list = rf_json_push(list, ok ? json_incref(tool) : NULL);
        json_decref(tool);
    }
    return list;
}

json_t *rf_ollama_chat_body(rf_field body)
{
    rf_field given = rf_field_get(body, "messages");
    json_t *messages = json_array(), *unanswered = NULL;
    for (size_t i = 0; i < rf_field_count(given); i++) {
        rf_field item = rf_field_at(given, i);
        json_t *message = message_of(role_of(item), rf_field_get(item, "content"), rf_field_get(item, "images"));
        message = with_field(message, "reasoning_content", rf_field_get(item, "thinking"));
        if (has_role(message, "tool")) {
            message = rf_json_with(message, "tool_call_id", take_call_id(unanswered, item));
        } else if (has_role(message, "assistant")) {
            json_t *calls = calls_of(rf_field_get(item, "tool_calls"), i);
            json_decref(unanswered);
            unanswered = reversed(calls);
            message = rf_json_with(message, "tool_calls", calls);
        }
        messages = rf_json_push(messages, message);
    }
    json_decref(unanswered);
    json_t *out = rf_json_with(chat_of(body, messages), "tools", tools_of(rf_field_get(body, "tools")));
    return checked(rf_json_with(out, "continue_final_message", json_true()), body.err);
}

/* A prompt that skips the template. As in Ollama, `raw` wins over `suffix`, and `suffix` over `system`. */
static json_t *completion_of(rf_field body, bool is_raw)
{
    rf_field_refuse(rf_field_get(body, "images"), "a raw prompt has no place for them; leave out `raw` and `suffix`");
    rf_field_refuse(rf_field_get(body, "context"), "a raw prompt has no place for it; leave out `raw` and `suffix`");
    json_t *out =
        rf_json_with(settings_of(body), "prompt", rf_json_string(rf_field_text(rf_field_get(body, "prompt"))));
    if (is_raw)
        rf_field_refuse(rf_field_get(body, "system"), "a raw prompt has no place for it; write it in the prompt");
    else
        out = with_field(out, "suffix", rf_field_get(body, "suffix"));
    int n_top = count_logprobs(body);
    return n_top < 0 ? out : rf_json_with(out, "logprobs", json_integer(n_top));
}

/* The context's messages, with any new system message in place of its own, and then the prompt. */
static json_t *conversation_of(rf_field body)
{
    rf_field system = rf_field_get(body, "system"), prompt = rf_field_get(body, "prompt");
    json_t *earlier = rf_ollama_context_read(rf_field_get(body, "context"));
    json_t *messages = earlier ? json_array() : NULL;
    bool has_system = rf_field_text(system).n > 0;
    if (has_system)
        messages = rf_json_push(messages, json_pack("{s:s, s:O}", "role", "system", "content", system.value));
    for (size_t i = 0; i < json_array_size(earlier); i++)
        if (!has_system || !has_role(json_array_get(earlier, i), "system"))
            messages = rf_json_push(messages, json_incref(json_array_get(earlier, i)));
    json_decref(earlier);
    return rf_json_push(messages, message_of(json_string("user"), prompt, rf_field_get(body, "images")));
}

json_t *rf_ollama_generate_body(rf_field body)
{
    rf_field_refuse(rf_field_get(body, "template"), "apply it yourself and set `raw`, or use --chat-template");
    bool is_raw = rf_field_flag(rf_field_get(body, "raw"), false);
    if (is_raw || rf_field_text(rf_field_get(body, "suffix")).n)
        return checked(completion_of(body, is_raw), body.err);
    return checked(chat_of(body, conversation_of(body)), body.err);
}

/* keep_alive */

/* Go's durations: a sign, then numbers that each have a unit. NAN for any other text. */
static double parse_duration(const char *text)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ns", 1e-9}, {"us", 1e-6}, {"\xC2\xB5s", 1e-6}, {"\xCE\xBCs", 1e-6},
                 {"ms", 1e-3}, {"s", 1},     {"m", 60},           {"h", 3600}};
    double sign = *text == '-' ? -1 : 1, seconds = 0;
    text += *text == '-' || *text == '+';
    do {
        char *end;
        double number = strtod(text, &end);
        if (end == text || end != text + strspn(text, "0123456789."))
            return NAN;
        if (!*end && seconds == 0) /* a bare number, which some clients send as text */
            return sign * number;
        size_t i = 0;
        while (i < RF_COUNT(units) && !rf_str_starts(rf_cstr(end), units[i].name))
            i++;
        if (i == RF_COUNT(units))
            return NAN;
        seconds += number * units[i].seconds;
        text = end + strlen(units[i].name);
    } while (*text);
    return sign * seconds;
}

double rf_ollama_keep_alive(rf_field body)
{
    enum { MAX_TEXT_BYTES = 64, MAX_SECONDS = 1000000000 };
    rf_field field = rf_field_get(body, "keep_alive");
    if (!field.value || rf_field_is(field, ""))
        return NAN;
    rf_str text = rf_json_str(field.value);
    double seconds = json_is_number(field.value) ? json_number_value(field.value) : NAN;
    if (text.p && text.n <= MAX_TEXT_BYTES)
        seconds = parse_duration(text.p);
    if (isnan(seconds))
        rf_field_fail(field, RF_ERR_INPUT, "must be a number of seconds, or a duration such as \"10m\" or \"1h30m\"");
    return seconds > MAX_SECONDS ? -1 : seconds;
}
