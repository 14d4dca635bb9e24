/* defaults.c: writes the command line's settings into a request's body, wherever the client gave none.
 *
 * From there on they are the client's own fields, so a local model and an upstream both get them. */
#include "server/parse/reader.h"

/* Null means absent, as in field.h. */
static bool has(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return value && !json_is_null(value);
}

static void put(rf_reader *reader, json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) != 0)
        (void)rf_fail_memory(reader->body.err);
}

static void fill_sampling(rf_reader *reader, const rf_sampling *flags)
{
    json_t *body = reader->body.value;
    for (int i = 0; i < RF_N_SAMPLING_PARAMS; i++) {
        const rf_sampling_param *param = &rf_sampling_params[i];
        double value = rf_sampling_get(flags, param);
        if (isnan(value) || has(body, param->name) || has(body, param->hf_name))
            continue;
        /* Under both names, since an upstream may be llama-server or vLLM. */
        put(reader, body, param->name, param->is_integer ? json_integer((json_int_t)value) : json_real(value));
        put(reader, body, param->hf_name, json_incref(json_object_get(body, param->name)));
    }
    if (flags->seeded && !has(body, "seed"))
        put(reader, body, "seed", json_integer((json_int_t)flags->seed));
    if (!flags->dry_breakers || has(body, "dry_sequence_breakers"))
        return;
    json_t *breakers = json_array();
    for (int i = 0; i < flags->n_dry_breakers; i++)
        breakers = rf_json_push(breakers, rf_json_string(rf_cstr(flags->dry_breakers[i])));
    put(reader, body, "dry_sequence_breakers", breakers);
}

/* These two know the same fields as rf_read_thinking. */

static bool sets_effort(const json_t *body)
{
    return has(body, "reasoning_effort") || has(json_object_get(body, "reasoning"), "effort");
}

static bool switches_thinking(const json_t *body)
{
    const json_t *kwargs = json_object_get(body, "chat_template_kwargs");
    return sets_effort(body) || has(body, "enable_thinking") || has(json_object_get(body, "reasoning"), "enabled") ||
           has(json_object_get(body, "thinking"), "type") || has(kwargs, "enable_thinking") || has(kwargs, "thinking");
}

static void fill_template_kwargs(rf_reader *reader, const rf_request_defaults *defaults)
{
    json_t *body = reader->body.value;
    json_t *given = json_object_get(body, "chat_template_kwargs");
    bool is_empty_list = json_is_array(given) && json_array_size(given) == 0;
    if (has(body, "chat_template_kwargs") && !json_is_object(given) && !is_empty_list)
        return; /* malformed: the dialect or the upstream will refuse it */

    json_t *kwargs = rf_defaults_variables(defaults, reader->body.err);
    if (switches_thinking(body)) {
        json_object_del(kwargs, "enable_thinking");
        json_object_del(kwargs, "thinking");
    }
    if (sets_effort(body) || has(json_object_get(body, "output_config"), "effort"))
        json_object_del(kwargs, "reasoning_effort");
    if (json_object_size(kwargs) == 0) {
        json_decref(kwargs);
        return;
    }
    if (json_is_object(given))
        kwargs = rf_json_merge(kwargs, json_incref(given));
    put(reader, body, "chat_template_kwargs", kwargs);
}

/* Whether the request decides the form of its reply, in any API. */
static bool sets_format(const json_t *body)
{
    return has(body, "grammar") || has(body, "json_schema") || has(body, "response_format") ||
           has(body, "output_format") || has(json_object_get(body, "output_config"), "format") ||
           has(json_object_get(body, "text"), "format") || json_array_size(json_object_get(body, "tools")) > 0;
}

static void fill_format(rf_reader *reader, const rf_request_defaults *defaults)
{
    json_t *body = reader->body.value;
    if (sets_format(body))
        return;
    if (defaults->grammar)
        put(reader, body, "grammar", rf_json_string(rf_cstr(defaults->grammar)));
    if (defaults->schema)
        put(reader, body, "json_schema", rf_defaults_schema(defaults, reader->body.err));
}

void rf_read_defaults(rf_reader *reader, const rf_request_defaults *defaults)
{
    const json_t *body = reader->body.value;
    if (!json_is_object(body))
        return;
    fill_sampling(reader, &defaults->sampling);
    fill_format(reader, defaults);
    if (defaults->ignore_eos && !has(body, "ignore_eos"))
        put(reader, reader->body.value, "ignore_eos", json_true());
    if (defaults->max_tokens)
        reader->request->max_tokens = defaults->max_tokens;
    reader->request->max_reasoning = defaults->max_reasoning;
    bool is_chat = has(body, "messages") || has(body, "input");
    if (is_chat)
        fill_template_kwargs(reader, defaults);
}
