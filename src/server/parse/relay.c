/* relay.c: reads a request in the upstream's own API. The upstream validates it, so riffle reads only what planning
 * needs. */
#include "base/macros.h"
#include "server/parse/reader.h"

/* The upstream validates these fields, so a bad one only counts as 0. */
static int count_at(const json_t *body, const char *key, int max)
{
    double value = json_number_value(json_object_get(body, key));
    return (int)RF_MIN(RF_MAX(value, 0), max);
}

static int count_logprobs(const json_t *body)
{
    enum { MAX_COUNT = 1024 };
    const json_t *logprobs = json_object_get(body, "logprobs");
    if (!json_is_true(logprobs) && !json_is_number(logprobs))
        return 0;
    int n_top = RF_MAX(count_at(body, "top_logprobs", MAX_COUNT), count_at(body, "logprobs", MAX_COUNT));
    return RF_MAX(count_at(body, "n", MAX_COUNT), 1) * (1 + n_top);
}

void rf_read_relayed(rf_reader *reader)
{
    rf_field body = reader->body;
    json_t *tools = rf_field_get(body, "tools").value;
    reader->request->chat.tools = json_array_size(tools) ? tools : NULL;
    reader->options.streamed = rf_field_flag(rf_field_get(body, "stream"), false);
    reader->options.n_relayed_logprobs = count_logprobs(body.value);
    rf_field limit = rf_field_either(body, "max_completion_tokens", "max_tokens");
    rf_read_max_tokens(reader, limit);
    bool has_default_limit = !limit.value && reader->request->max_tokens >= 0;
    if (has_default_limit && json_object_set_new(body.value, "max_tokens", json_integer(reader->request->max_tokens)))
        (void)rf_fail_memory(body.err);
    rf_read_riffle(reader);
    rf_read_forwarded(reader, "");
}

static void drop_fields(json_t *object, const char *names)
{
    while (*names) {
        size_t n_bytes = strcspn(names, " ");
        json_object_deln(object, names, n_bytes);
        names += n_bytes + strspn(names + n_bytes, " ");
    }
}

void rf_read_forwarded(rf_reader *reader, const char *own_fields)
{
    /* The fields that riffle translates for the upstream, in any API. */
    static const char translated[] = "json_schema output_config reasoning reasoning_effort thinking enable_thinking "
                                     "chat_template_kwargs tools tool_choice parallel_tool_calls stream_options";
    json_t *rest = rf_reader_hold(reader, rf_json_merge(json_object(), json_incref(reader->body.value)));
    reader->request->passed = rest;
    drop_fields(rest, "riffle");
    drop_fields(rest, own_fields);
    if (!reader->request->is_relayed)
        drop_fields(rest, translated);
}
