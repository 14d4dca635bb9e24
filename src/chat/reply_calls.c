/* reply_calls.c: turns a call whose arguments are JSON, or nearly so, into a name and valid JSON. */
#include "chat/json_text.h"
#include "chat/reply_internal.h"
#include "chat/schema.h"

void rf_reply_begin_call(rf_reply *r, rf_str name, rf_parse_state next)
{
    rf_reply_flush_text(r);
    rf_buf_put(rf_reply_part(r, RF_REPLY_CALL), name);
    r->n_calls++;
    r->parameters = json_object_get(rf_tool_find(r->rules.tools, name), "parameters");
    r->is_constrained = r->rules.must_call || r->rules.schema || rf_tool_is_strict(&r->rules, name);
    r->code = (rf_code_tracker){0};
    r->state = next;
}

void rf_reply_end_call(rf_reply *r, rf_parse_state next)
{
    r->state = r->rules.single_call ? RF_PARSE_DONE : next;
}

/* Streamed JSON: the name comes first, and the arguments are output as they arrive. */

void rf_reply_begin_json_arguments(rf_reply *r)
{
    r->json_arguments = (rf_json_stream){r->parameters, .pending = r->json_arguments.pending};
    rf_reply_put_json_arguments(r, RF_STR("{"));
}

/* Closes arguments that stopped being JSON. The part that was not yet output becomes text. */
static void abandon_json_arguments(rf_reply *r)
{
    rf_json_stream_close(&r->json_arguments, rf_reply_arguments(r));
    r->state = RF_PARSE_TEXT;
    rf_reply_put_text(r, rf_buf_str(&r->json_arguments.pending));
    rf_buf_truncate(&r->json_arguments.pending, 0);
    if (r->rules.single_call)
        r->state = RF_PARSE_DONE;
}

bool rf_reply_put_json_arguments(rf_reply *r, rf_str character)
{
    rf_json_stream_result result = RF_JSON_MORE;
    for (size_t i = 0; i < character.n && result == RF_JSON_MORE; i++)
        result = rf_json_stream_byte(&r->json_arguments, character.p[i], rf_reply_arguments(r));
    if (result == RF_JSON_DONE)
        rf_reply_end_call(r, RF_PARSE_AFTER_ARGUMENTS);
    if (result == RF_JSON_INVALID)
        abandon_json_arguments(r);
    return result != RF_JSON_INVALID;
}

/* Gemma's syntax is translated into JSON as it arrives. */

void rf_reply_put_gemma_quote(rf_reply *r, rf_parse_state next)
{
    if (rf_reply_put_json_arguments(r, RF_STR("\"")))
        r->state = next;
}

static bool put_escaped(rf_reply *r, rf_str character)
{
    rf_buf escaped = {0};
    rf_json_escape(&escaped, character);
    if (escaped.failure)
        r->failure = escaped.failure;
    bool is_consumed = rf_reply_put_json_arguments(r, rf_buf_str(&escaped));
    rf_buf_free(&escaped);
    return is_consumed;
}

bool rf_reply_put_gemma_arguments(rf_reply *r, rf_str character)
{
    char c = character.p[0];
    bool ends_key = r->state == RF_PARSE_BARE_KEY && (c == ':' || c == '}' || c == '\n');
    bool begins_key = r->state == RF_PARSE_GEMMA_ARGUMENTS && rf_json_stream_wants_key(&r->json_arguments) &&
                      !rf_is_space(c) && !strchr("\":}", c);
    if (begins_key || ends_key) {
        rf_reply_put_gemma_quote(r, begins_key ? RF_PARSE_BARE_KEY : RF_PARSE_GEMMA_ARGUMENTS);
        return false;
    }
    return r->state == RF_PARSE_GEMMA_ARGUMENTS ? rf_reply_put_json_arguments(r, character) : put_escaped(r, character);
}

/* Buffered JSON: any other shape is parsed once it is complete. */

static json_t *parse_json(rf_reply *r, rf_str text)
{
    rf_error err;
    json_t *value = rf_json_parse(text, &err);
    if (!value && err.code == RF_ERR_MEMORY)
        r->failure = err.code;
    return value;
}

/* The i-th call in `calls`, which is a list or a single call. NULL past the last. */
static const json_t *call_at(const json_t *calls, size_t i)
{
    const json_t *call = NULL;
    if (json_is_array(calls))
        call = json_array_get(calls, i);
    else if (i == 0)
        call = calls;
    const json_t *function = json_object_get(call, "function"); /* OpenAI's own nesting */
    return json_is_object(function) ? function : call;
}

/* The arguments of a call, as a new reference to an object. NULL if `call` is not a valid call. */
static json_t *arguments_of(rf_reply *r, const json_t *call)
{
    rf_str name = rf_json_str(json_object_get(call, "name"));
    if (!name.n || !rf_tool_find(r->rules.tools, name))
        return NULL;
    json_t *given = json_object_get(call, "arguments");
    if (!given)
        given = json_object_get(call, "parameters");
    if (!given && json_object_size(call) > 1)
        return NULL; /* the other keys would be lost */
    if (!given || json_is_null(given))
        return parse_json(r, RF_STR("{}"));

    json_t *object = json_is_string(given) ? parse_json(r, rf_json_str(given)) : json_incref(given);
    if (json_is_object(object))
        return object;
    json_decref(object);
    return NULL;
}

static bool all_calls_are_valid(rf_reply *r, const json_t *calls)
{
    size_t n_calls = 0;
    for (; call_at(calls, n_calls); n_calls++) {
        json_t *object = arguments_of(r, call_at(calls, n_calls));
        if (!object)
            return false;
        json_decref(object);
    }
    return n_calls > 0;
}

static void remove_unwanted_nulls(json_t *arguments, const json_t *parameters)
{
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(arguments, next, key, value)
    {
        if (json_is_null(value) && rf_schema_wants_absent_for_null(parameters, rf_cstr(key)))
            json_object_del(arguments, key);
    }
}

static void put_whole_calls(rf_reply *r, const json_t *calls, rf_parse_state next)
{
    for (size_t i = 0; call_at(calls, i) && r->state != RF_PARSE_DONE; i++) {
        const json_t *call = call_at(calls, i);
        rf_reply_begin_call(r, rf_json_str(json_object_get(call, "name")), next);
        json_t *object = arguments_of(r, call);
        remove_unwanted_nulls(object, r->parameters);
        rf_json_put(rf_reply_arguments(r), object);
        json_decref(object);
        rf_reply_end_call(r, next);
    }
}

void rf_reply_begin_buffered_call(rf_reply *r, rf_str opening, bool needs_closing_tag)
{
    r->buffered = (rf_buffered_call){
        .text = r->buffered.text, .json_start = opening.n - 1, .json.depth = 1, .needs_closing_tag = needs_closing_tag};
    rf_buf_put(&r->buffered.text, opening);
    r->state = RF_PARSE_BUFFERED_CALL;
}

void rf_reply_put_buffered_call(rf_reply *r, rf_str character)
{
    rf_buffered_call *call = &r->buffered;
    rf_buf_put(&call->text, character);
    rf_json_nesting_feed(&call->json, character.p[0]);
    if (call->json.depth > 0)
        return;
    if (call->needs_closing_tag)
        r->state = RF_PARSE_AFTER_UNTAGGED;
    else
        rf_reply_end_buffered_call(r, RF_STR(""));
}

void rf_reply_end_buffered_call(rf_reply *r, rf_str closing)
{
    rf_str text = rf_buf_str(&r->buffered.text);
    bool may_be_call = !r->buffered.text.failure && (closing.n || !r->buffered.needs_closing_tag);
    json_t *calls = may_be_call ? parse_json(r, rf_str_from(text, r->buffered.json_start)) : NULL;
    r->state = RF_PARSE_TEXT;
    if (all_calls_are_valid(r, calls)) {
        put_whole_calls(r, calls, closing.n ? RF_PARSE_TEXT : RF_PARSE_AFTER_CALL);
    } else {
        rf_reply_put_text(r, text);
        rf_reply_put_text(r, closing);
    }
    json_decref(calls);
    rf_buf_truncate(&r->buffered.text, 0);
}

void rf_reply_finish_call(rf_reply *r, bool cut_short)
{
    if (r->state == RF_PARSE_BUFFERED_CALL || r->state == RF_PARSE_AFTER_UNTAGGED)
        rf_reply_end_buffered_call(r, RF_STR(""));
    if (cut_short) {
        if (r->state == RF_PARSE_XML_VALUE)
            rf_reply_stream_xml_string(r);
        return;
    }
    switch (r->state) {
    case RF_PARSE_XML_VALUE:
        rf_reply_end_xml_value(r);
        rf_reply_end_xml_call(r);
        break;
    case RF_PARSE_XML_PARAMETERS:
        rf_reply_end_xml_call(r);
        break;
    case RF_PARSE_BEFORE_ARGUMENTS:
        rf_buf_puts(rf_reply_arguments(r), "{}");
        rf_reply_end_call(r, RF_PARSE_TEXT);
        break;
    case RF_PARSE_JSON_ARGUMENTS:
    case RF_PARSE_GEMMA_ARGUMENTS:
    case RF_PARSE_BARE_KEY:
    case RF_PARSE_RAW_STRING:
        abandon_json_arguments(r);
        break;
    default:
        break;
    }
}
