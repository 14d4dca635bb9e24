/* tools.c: converts tool definitions from each API's format to the one that chat templates expect:
 *
 *   {"type": "function", "function": {"name", "description", "parameters"}}     chat, and templates
 *   {"type": "function", "name", "description", "parameters"}                   Responses
 *   {"name", "description", "input_schema"}                                     Anthropic
 */
#include "chat/json_text.h"
#include "chat/schema.h"
#include "server/parse/reader.h"

#define CUSTOM_ARGUMENT "input"

json_t *rf_custom_arguments(rf_str input)
{
    return json_pack("{s:o}", CUSTOM_ARGUMENT, rf_json_string(input));
}

bool rf_custom_input(rf_buf *out, rf_str arguments, rf_error *err)
{
    rf_error problem = {0};
    json_t *object = rf_json_parse(arguments, &problem), *input = json_object_get(object, CUSTOM_ARGUMENT);
    if (!input && json_object_size(object) == 1) /* the model used another name for the argument */
        input = json_object_iter_value(json_object_iter(object));
    rf_buf_put(out, json_is_string(input) ? rf_json_str(input) : arguments);
    json_decref(object);
    return problem.code == RF_ERR_MEMORY ? rf_fail_memory(err) : rf_buf_check(out, err);
}

rf_str rf_tool_name(rf_reader *reader, rf_str tool_namespace, rf_str name)
{
    rf_buf joined = {0};
    rf_buf_put(&joined, tool_namespace);
    if (tool_namespace.n && !rf_str_ends(tool_namespace, "_"))
        rf_buf_puts(&joined, "__");
    rf_buf_put(&joined, name);
    return rf_reader_keep(reader, &joined);
}

/* The chat API wraps a tool's fields in an object that is named after its type. */
static rf_field unwrap(rf_field tool)
{
    rf_field inner = rf_field_either(tool, "function", "custom");
    return json_is_object(inner.value) ? inner : tool;
}

static json_t *custom_parameters(rf_field format)
{
    rf_field inner = rf_field_get(format, "grammar"), grammar = inner.value ? inner : format;
    rf_str syntax = rf_field_text(rf_field_get(grammar, "syntax"));
    rf_str definition = rf_field_text(rf_field_get(grammar, "definition"));
    json_t *description = definition.n
                              ? json_sprintf("Text in this %.*s grammar:\n%s", RF_STR_ARG(syntax), definition.p)
                              : json_string("Free text.");
    return json_pack("{s:s, s:{s:{s:s, s:o}}, s:[s]}", "type", "object", "properties", CUSTOM_ARGUMENT, "type",
                     "string", "description", description, "required", CUSTOM_ARGUMENT);
}

static json_t *parameters_of(rf_field tool, bool custom)
{
    if (custom)
        return custom_parameters(rf_field_get(tool, "format"));
    json_t *given = rf_field_object(rf_field_either(tool, "parameters", "input_schema"));
    return given ? json_incref(given) : json_pack("{s:s, s:{}}", "type", "object", "properties");
}

/* Reads the name of a tool or a namespace. The limit matters because a namespace is repeated for each of its tools. */
static rf_str read_name(rf_field object)
{
    rf_field field = rf_field_need(object, "name");
    rf_str name = rf_field_text(field);
    if (!name.n)
        rf_field_fail(field, RF_ERR_INPUT, "is empty; give the tool a name");
    else if (name.n > RF_MAX_TOOL_NAME_BYTES || memchr(name.p, '\0', name.n))
        rf_field_fail(field, RF_ERR_INPUT, "is over %d bytes long or contains a NUL; rename the tool",
                      RF_MAX_TOOL_NAME_BYTES);
    return name;
}

static void mark_strict(rf_reader *reader, rf_str name)
{
    rf_request *request = reader->request;
    if (!request->strict_tools)
        request->strict_tools = rf_reader_hold(reader, json_object());
    if (json_object_setn_new(request->strict_tools, name.p, name.n, json_true()) != 0)
        (void)rf_fail_memory(reader->body.err);
}

static void add_function(rf_reader *reader, rf_field tool, rf_str tool_namespace, bool custom)
{
    rf_field description = rf_field_get(tool, "description");
    rf_str name = read_name(tool), full_name = rf_tool_name(reader, tool_namespace, name);
    json_t *function =
        json_pack("{s:o, s:O*, s:o}", "name", rf_json_string(full_name), "description",
                  rf_field_text(description).p ? description.value : NULL, "parameters", parameters_of(tool, custom));
    json_t *entry = json_pack("{s:s, s:o}", "type", "function", "function", function);
    json_t *client_tool =
        json_pack("{s:o, s:s*, s:b}", "name", rf_json_string(name), "namespace", tool_namespace.p, "custom", custom);
    reader->options.tools = rf_json_with(reader->options.tools, full_name.p, client_tool);
    if (json_array_append_new(reader->request->chat.tools, entry) != 0 || !reader->options.tools)
        (void)rf_fail_memory(tool.err);
    if (rf_field_flag(rf_field_get(tool, "strict"), false))
        mark_strict(reader, full_name);
}

static void add_tools(rf_reader *reader, rf_field tools, rf_str tool_namespace)
{
    for (size_t i = 0; i < rf_field_count(tools); i++) {
        rf_field tool = rf_field_at(tools, i);
        rf_str type = rf_field_text(rf_field_get(tool, "type"));
        if (!type.n || rf_str_is(type, "function") || rf_field_get(tool, "input_schema").value) {
            add_function(reader, unwrap(tool), tool_namespace, false);
        } else if (rf_str_is(type, "custom")) {
            add_function(reader, unwrap(tool), tool_namespace, true);
        } else if (rf_str_is(type, "namespace")) {
            add_tools(reader, rf_field_get(tool, "tools"), read_name(tool));
        } else {
            reader->has_builtin_search |= rf_str_starts(type, "tool_search");
            tool.err = &reader->builtin_tool_error;
            rf_field_fail(
                tool, RF_ERR_UNSUPPORTED,
                "has the type '%.40s', but riffle has no built-in tools; define a function and run it yourself",
                type.p);
        }
    }
}

/* The tool that `tool_choice` names, as the model sees it. */
static rf_str chosen_name(rf_reader *reader, rf_field choice)
{
    rf_field tool = unwrap(choice);
    rf_str full_name = rf_tool_name(reader, rf_field_text(rf_field_get(choice, "namespace")), read_name(tool));
    if (!json_object_getn(reader->options.tools, full_name.p, full_name.n))
        rf_field_fail(rf_field_get(tool, "name"), RF_ERR_INPUT, "is '%.64s', which is not in `tools`; name one that is",
                      full_name.p);
    return full_name;
}

static void keep_allowed(rf_reader *reader, rf_field allowed)
{
    json_t *names = rf_reader_hold(reader, json_object()), *kept = json_array();
    for (size_t i = 0; i < rf_field_count(allowed); i++)
        if (json_object_set_new(names, chosen_name(reader, rf_field_at(allowed, i)).p, json_true()) != 0)
            (void)rf_fail_memory(allowed.err);
    for (size_t i = 0; i < json_array_size(reader->request->chat.tools); i++) {
        json_t *tool = json_array_get(reader->request->chat.tools, i);
        if (json_object_get(names, json_string_value(json_object_get(rf_tool_function(tool), "name"))))
            kept = rf_json_push(kept, json_incref(tool));
    }
    reader->request->chat.tools = rf_reader_hold(reader, kept);
}

static void read_choice(rf_reader *reader, rf_field choice)
{
    static const rf_tool_choice modes[] = {RF_TOOLS_AUTO,  RF_TOOLS_NONE,  RF_TOOLS_REQUIRED, RF_TOOLS_REQUIRED,
                                           RF_TOOLS_NAMED, RF_TOOLS_NAMED, RF_TOOLS_NAMED};
    rf_request *request = reader->request;
    if (!json_is_object(choice.value)) {
        request->tool_choice = modes[rf_field_word(choice, "auto, none, required, any", 0)];
        return;
    }
    rf_field type = rf_field_need(choice, "type");
    if (rf_field_is(type, "allowed_tools")) {
        rf_field inner = rf_field_get(choice, "allowed_tools"), allowed = inner.value ? inner : choice;
        request->tool_choice = modes[rf_field_word(rf_field_get(allowed, "mode"), "auto, none, required", 0)];
        keep_allowed(reader, rf_field_need(allowed, "tools"));
        return;
    }
    request->tool_choice = modes[rf_field_word(type, "auto, none, required, any, function, custom, tool", 0)];
    if (request->tool_choice == RF_TOOLS_NAMED)
        request->tool_name = chosen_name(reader, choice);
    request->single_call |= rf_field_flag(rf_field_get(choice, "disable_parallel_tool_use"), false);
}

void rf_read_more_tools(rf_reader *reader, rf_field tools)
{
    if (!reader->request->chat.tools) {
        reader->request->chat.tools = rf_reader_hold(reader, json_array());
        if (reader->request->chat.tools)
            reader->options.tools = json_object();
    }
    add_tools(reader, tools, (rf_str){0});
}

void rf_read_tools(rf_reader *reader)
{
    rf_field body = reader->body, choice = rf_field_get(body, "tool_choice");
    rf_request *request = reader->request;
    rf_read_more_tools(reader, rf_field_get(body, "tools"));

    /* Agents list a built-in web search beside their own tools, and work without it. If it is the only tool, the
     * request depends on it. */
    if (reader->builtin_tool_error.code && !json_array_size(request->chat.tools) && !body.err->code)
        *body.err = reader->builtin_tool_error;

    request->single_call = !rf_field_flag(rf_field_get(body, "parallel_tool_calls"), true);
    read_choice(reader, choice);
    if (!json_array_size(request->chat.tools))
        request->chat.tools = NULL;
    request->tools = request->chat.tools;
    if (!request->tools && request->tool_choice == RF_TOOLS_REQUIRED)
        rf_field_fail(choice, RF_ERR_INPUT, "demands a call, but there are no tools; add `tools`");
}

void rf_defer_tools(rf_reader *reader)
{
    rf_request *request = reader->request;
    rf_field given = rf_field_get(reader->body, "tools");
    json_t *deferred = rf_reader_hold(reader, json_object()), *listed = rf_reader_hold(reader, json_array());
    bool ok = true;
    for (size_t i = 0; i < rf_field_count(given); i++) {
        rf_field tool = rf_field_at(given, i);
        rf_str name = rf_json_str(rf_field_get(tool, "name").value);
        if (name.n && rf_field_flag(rf_field_get(tool, "defer_loading"), false))
            ok &= json_object_setn_new(deferred, name.p, name.n, json_null()) == 0;
    }
    for (size_t i = 0; i < json_array_size(request->tools); i++) {
        json_t *tool = json_array_get(request->tools, i);
        const char *name = json_string_value(json_object_get(rf_tool_function(tool), "name"));
        if (json_object_get(deferred, name))
            ok &= json_object_set(deferred, name, tool) == 0;
        else
            ok &= json_array_append(listed, tool) == 0;
    }
    if (!ok && !given.err->code)
        (void)rf_fail_memory(given.err);

    /* Without a search that the client runs, the model could never find a deferred tool. */
    if (reader->has_builtin_search || !json_array_size(listed))
        return;
    request->chat.tools = listed;
    reader->deferred = deferred;
}

void rf_write_tool_reference(rf_reader *reader, rf_buf *out, rf_str name)
{
    json_t *tool = name.n ? json_object_getn(reader->deferred, name.p, name.n) : NULL;
    rf_buf_printf(out, "The tool %.*s can now be called.", RF_STR_ARG(name));
    if (!json_is_object(tool))
        return;
    rf_buf_putc(out, '\n');
    rf_json_put(out, tool);
    json_object_setn_new(reader->deferred, name.p, name.n, json_null());
}
