#include "request/defaults.h"

static json_t *parse_object(const char *text, const char *name, const char *example, rf_error *err)
{
    json_t *value = rf_json_parse(rf_cstr(text), err);
    if (json_is_object(value) || (!value && err->code == RF_ERR_MEMORY))
        return value;
    rf_error_set(err, RF_ERR_INPUT, "%s is not a JSON object%s%s; write it like '%s'", name, value ? "" : ": it is ",
                 value ? "" : err->message, example);
    json_decref(value);
    return NULL;
}

json_t *rf_defaults_variables(const rf_request_defaults *defaults, rf_error *err)
{
    const char *text = defaults->template_kwargs ? defaults->template_kwargs : "{}";
    json_t *variables = parse_object(text, "--chat-template-kwargs", "{\"enable_thinking\": false}", err);
    if (!variables)
        return NULL;
    if (defaults->thinking == RF_THINKING_AUTO)
        return variables;

    bool is_on = defaults->thinking == RF_THINKING_ON;
    if (json_object_get(variables, "thinking"))
        variables = rf_json_with(variables, "thinking", json_boolean(is_on));
    variables = rf_json_with(variables, "enable_thinking", json_boolean(is_on));
    if (!variables)
        (void)rf_fail_memory(err);
    return variables;
}

json_t *rf_defaults_schema(const rf_request_defaults *defaults, rf_error *err)
{
    return parse_object(defaults->schema, "the JSON schema", "{\"type\": \"object\"}", err);
}

bool rf_defaults_apply(const rf_request_defaults *defaults, rf_request *request, rf_error *err)
{
    json_t *variables = rf_defaults_variables(defaults, err);
    if (!variables)
        return false;
    if (json_array_append_new(request->held, variables) != 0)
        return rf_fail_memory(err);
    request->chat.variables = variables;
    request->sampling = defaults->sampling;
    request->max_tokens = defaults->max_tokens ? defaults->max_tokens : -1;
    request->max_reasoning = defaults->max_reasoning;
    request->grammar = rf_cstr(defaults->grammar);
    if (!defaults->schema)
        return true;
    json_t *schema = rf_defaults_schema(defaults, err);
    if (!schema)
        return false;
    if (json_array_append_new(request->held, schema) != 0)
        return rf_fail_memory(err);
    request->schema = schema;
    return true;
}
