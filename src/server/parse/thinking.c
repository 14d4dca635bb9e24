/* thinking.c: reads the fields that turn thinking on or off, and that set its effort and its budget. */
#include <limits.h>

#include "base/macros.h"
#include "server/parse/reader.h"

static void set_variable(rf_reader *reader, const char *name, json_t *value)
{
    if (json_object_set_new(reader->request->chat.variables, name, value) != 0)
        (void)rf_fail_memory(reader->body.err);
}

/* The lowest limit wins. A negative one is none. */
static void limit_reasoning(rf_request *request, long long n_tokens)
{
    if (n_tokens >= 0 && (request->max_reasoning < 0 || n_tokens < request->max_reasoning))
        request->max_reasoning = (int)RF_MIN(n_tokens, INT_MAX / 2);
}

/* The fields of Anthropic, OpenRouter, llama-server and vLLM. Any of them replaces --reasoning-budget. */
static void read_reasoning_budget(rf_reader *reader)
{
    rf_field body = reader->body;
    rf_field fields[] = {
        rf_field_get(rf_field_get(body, "thinking"), "budget_tokens"),
        rf_field_get(rf_field_get(body, "reasoning"), "max_tokens"),
        rf_field_either(body, "reasoning_budget_tokens", "thinking_budget_tokens"),
        rf_field_get(body, "thinking_token_budget"),
    };
    for (size_t i = 0; i < RF_COUNT(fields); i++)
        if (fields[i].value)
            reader->request->max_reasoning = -1;
    for (size_t i = 0; i < RF_COUNT(fields); i++)
        limit_reasoning(reader->request, rf_field_integer(fields[i], -1, LLONG_MAX, -1));
}

/* Templates use different names for the efforts above "medium", and fail on one that they do not know. So those efforts
 * are not passed on as a variable, and reach only the templates that are known to take "high". */
static void read_effort(rf_reader *reader, rf_field field, bool also_switches_thinking)
{
    enum { NONE, MINIMAL, LOW, MEDIUM };
    static const int budgets[] = {[MINIMAL] = 512, [LOW] = 2048, [MEDIUM] = 8192};
    int effort = rf_field_word(field, "none, minimal, low, medium, high, xhigh, max", -1);
    if (effort >= 0 && also_switches_thinking)
        set_variable(reader, "enable_thinking", json_boolean(effort >= LOW));
    if (effort > MEDIUM)
        reader->request->chat.effort = RF_EFFORT_HIGH;
    else if (effort >= 0)
        reader->request->chat.effort = effort == MEDIUM ? RF_EFFORT_MEDIUM : RF_EFFORT_LOW;
    if (effort == LOW || effort == MEDIUM)
        set_variable(reader, "reasoning_effort", json_incref(field.value));
    if (effort > NONE && effort <= MEDIUM)
        limit_reasoning(reader->request, budgets[effort]);
}

/* Each API has its own thinking switch, and clients mix them. If several are given, the last one read here wins. */
void rf_read_thinking(rf_reader *reader, rf_thinking_mode by_default)
{
    rf_field body = reader->body, reasoning = rf_field_get(body, "reasoning");
    reader->request->chat.variables = rf_reader_hold(reader, json_object());
    if (!reader->request->chat.variables)
        return;
    if (by_default != RF_THINKING_AUTO)
        set_variable(reader, "enable_thinking", json_boolean(by_default == RF_THINKING_ON));
    read_reasoning_budget(reader);
    read_effort(reader, rf_field_get(rf_field_get(body, "output_config"), "effort"), false);
    read_effort(reader, rf_field_get(body, "reasoning_effort"), true);
    read_effort(reader, rf_field_get(reasoning, "effort"), true);

    rf_field type = rf_field_get(rf_field_get(body, "thinking"), "type");
    if (rf_field_text(type).p)
        set_variable(reader, "enable_thinking", json_boolean(!rf_field_is(type, "disabled")));
    rf_field flags[] = {rf_field_get(reasoning, "enabled"), rf_field_get(body, "enable_thinking")};
    for (size_t i = 0; i < RF_COUNT(flags); i++)
        if (flags[i].value)
            set_variable(reader, "enable_thinking", json_boolean(rf_field_flag(flags[i], false)));

    const char *name;
    json_t *value, *given = rf_field_object(rf_field_get(body, "chat_template_kwargs"));
    json_object_foreach(given, name, value) set_variable(reader, name, json_incref(value));
}
