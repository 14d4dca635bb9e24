#include "engine/upstream/plain.h"

static bool has_role(const json_t *message, const char *role)
{
    return rf_str_is(rf_json_str(json_object_get(message, "role")), role);
}

static bool is_system(const json_t *message)
{
    return has_role(message, "system") || has_role(message, "developer");
}

static json_t *plain_call(json_t *call)
{
    json_t *function = json_object_get(call, "function"), *arguments = json_object_get(function, "arguments");
    json_t *parsed = rf_json_parse(rf_json_str(arguments), &(rf_error){0});
    bool is_sound = json_is_object(parsed) || !json_is_string(arguments);
    json_decref(parsed);
    if (is_sound)
        return json_incref(call);

    rf_buf text = {0};
    json_t *wrapper = json_string_length(arguments) ? json_pack("{s:O}", "arguments", arguments) : json_object();
    rf_json_dump(&text, wrapper);
    json_decref(wrapper);
    function = rf_json_with(json_copy(function), "arguments", text.failure ? NULL : rf_json_string(rf_buf_str(&text)));
    rf_buf_free(&text);
    return rf_json_with(json_copy(call), "function", function);
}

static json_t *plain_message(json_t *message, bool is_first)
{
    const json_t *given = json_object_get(message, "tool_calls");
    if (is_system(message))
        return rf_json_with(json_copy(message), "role", json_string(is_first ? "system" : "user"));
    if (!json_array_size(given))
        return json_copy(message);
    json_t *calls = json_array();
    for (size_t i = 0; i < json_array_size(given); i++)
        calls = rf_json_push(calls, plain_call(json_array_get(given, i)));
    return rf_json_with(json_copy(message), "tool_calls", calls);
}

/* Takes over both. Text is added to the last message if both are the user's. */
static json_t *add_message(json_t *messages, json_t *message)
{
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    rf_str before = rf_json_str(json_object_get(last, "content")),
           after = rf_json_str(json_object_get(message, "content"));
    if (!has_role(last, "user") || !has_role(message, "user") || !before.p || !after.p)
        return rf_json_push(messages, message);
    json_t *joined = json_pack("s%++%", before.p, before.n, "\n\n", after.p, after.n);
    json_decref(message);
    if (json_object_set_new(last, "content", joined) == 0)
        return messages;
    json_decref(messages);
    return NULL;
}

json_t *rf_plain_messages(const json_t *messages)
{
    size_t n = json_array_size(messages), first_turn = is_system(json_array_get(messages, 0));
    json_t *plain = json_array();
    for (size_t i = 0; i <= n; i++) {
        json_t *message = json_array_get(messages, i);
        if (i == first_turn && !has_role(message, "user") && !is_system(message))
            plain = add_message(plain, json_pack("{s:s, s:s}", "role", "user", "content", ""));
        if (message)
            plain = add_message(plain, plain_message(message, i == 0));
    }
    return plain;
}
