#include "chat/messages.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/macros.h"
#include "base/random.h"
#include "chat/json_text.h"

/* Takes the place of a late system message, in a user turn. Qwen's templates do not count a user message of this shape
 * as a new query, so they keep the reasoning before it. */
#define SYSTEM_PLACEHOLDER "<tool_response>\x01</tool_response>"

/* Appended to the message that the reply continues. The prompt is cut here, which removes the template's end of turn.
 */
#define CONTINUE_MARKER \
    "\xEE\x80\x80"      \
    "cut here"

enum { MAX_HEADER_BYTES = 48 }; /* between a turn's role and its text */

/* Builds the list of messages. The last one stays open, so that later messages can be merged into it. */
typedef struct {
    rfj_run *run;
    rf_adaptation adaptation;
    rfj_value list;
    const rf_message *open; /* or NULL */
    rf_role role;
    rfj_builder content;
} writer;

static void set_field(rfj_run *run, rfj_value *dict, const char *key, rfj_value value)
{
    rfj_dict_set(run, dict, rfj_trusted(rf_cstr(key)), value);
}

static rfj_value arguments_of(rfj_run *run, const rf_tool_call *call, bool must_be_object)
{
    if (rf_str_trim(call->arguments).n == 0)
        return rfj_collection(run, RFJ_DICT, 0);
    rf_error err;
    json_t *parsed = rf_json_parse(call->arguments, &err);
    if (!parsed && err.code == RF_ERR_MEMORY)
        return rfj_fail_memory(run);
    rfj_value value = json_is_object(parsed) ? rfj_from_json(run, parsed) : rfj_untrusted(run, call->arguments);
    json_decref(parsed);
    if (value.kind == RFJ_DICT || !must_be_object)
        return value;
    rfj_value wrapper = rfj_collection(run, RFJ_DICT, 1);
    set_field(run, &wrapper, "arguments", value);
    return wrapper;
}

static rfj_value function_of(const writer *w, const rf_tool_call *call)
{
    rfj_value function = rfj_collection(w->run, RFJ_DICT, 2);
    set_field(w->run, &function, "name", rfj_untrusted(w->run, call->name));
    set_field(w->run, &function, "arguments", arguments_of(w->run, call, w->adaptation.object_arguments));
    return function;
}

/* A short id is derived from the whole id, so that a call and its result get the same one on every turn. */
static rfj_value id_of(const writer *w, rf_str id)
{
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    if (!w->adaptation.short_ids || id.n == RF_SHORT_ID_BYTES)
        return rfj_untrusted(w->run, id);
    rf_buf text = {0};
    rf_random random = {XXH3_64bits(id.p, id.n)};
    for (int i = 0; i < RF_SHORT_ID_BYTES; i++)
        rf_buf_putc(&text, digits[rf_random_below(&random, (int)strlen(digits))]);
    return rfj_adopt(w->run, &text, RFJ_UNTRUSTED);
}

static rfj_value calls_of(const writer *w, const rf_tool_call *calls, int n_calls)
{
    rfj_value list = rfj_collection(w->run, RFJ_LIST, n_calls);
    for (int i = 0; i < n_calls; i++) {
        rfj_value call = rfj_collection(w->run, RFJ_DICT, 3);
        if (calls[i].id.n || w->adaptation.short_ids)
            set_field(w->run, &call, "id", id_of(w, calls[i].id));
        set_field(w->run, &call, "type", rfj_trusted(RF_STR("function")));
        set_field(w->run, &call, "function", function_of(w, &calls[i]));
        rfj_append(&list, call);
    }
    return list;
}

/* Without reasoning_content, some templates treat everything before a </think> in the content as reasoning, and drop
 * it. That is right for a reply that was stored with its reasoning, and wrong for one that only mentions the tag. */
static bool only_mentions_reasoning(rf_str content)
{
    return rf_str_find(content, RF_STR("</think>"), 0) != RF_NOT_FOUND &&
           !rf_str_starts(rf_str_trim(content), "<think>") &&
           rf_str_find(content, RF_STR("\n</think>\n"), 0) == RF_NOT_FOUND;
}

static rfj_value space_refused_tag(const writer *w, rfj_value value)
{
    if (!w->adaptation.refused_tag || value.kind != RFJ_STRING)
        return value;
    const rf_str tag = rf_cstr(w->adaptation.refused_tag);
    rfj_builder out = {0};
    size_t copied = 0;
    for (size_t at = rf_str_find(value.text.s, tag, 0); at != RF_NOT_FOUND;
         at = rf_str_find(value.text.s, tag, at + 1)) {
        rfj_put(w->run, &out, rfj_text_slice(value.text, copied, at));
        rfj_put_trusted(w->run, &out, " ");
        copied = at;
    }
    rfj_put(w->run, &out, rfj_text_slice(value.text, copied, value.text.s.n));
    return rfj_finish(w->run, &out);
}

/* {"type": type, type: text} */
static rfj_value content_block(rfj_run *run, const char *type, rfj_value text)
{
    rfj_value block = rfj_collection(run, RFJ_DICT, 2);
    set_field(run, &block, "type", rfj_trusted(rf_cstr(type)));
    set_field(run, &block, type, text);
    return block;
}

static void set_content_and_reasoning(writer *w, rfj_value *message, rfj_value content, const rf_message *m)
{
    rfj_value reasoning = space_refused_tag(w, rfj_untrusted(w->run, m->reasoning));
    if (w->adaptation.merge_preamble && m->n_calls && content.kind == RFJ_STRING && content.text.s.n) {
        rfj_builder merged = {0};
        rfj_put(w->run, &merged, reasoning.text);
        rfj_put_trusted(w->run, &merged, "\n\n");
        rfj_put(w->run, &merged, content.text);
        reasoning = rfj_finish(w->run, &merged);
        content = rfj_trusted(RF_STR(""));
    }
    if (w->adaptation.reasoning_field == RF_FIELD_CONTENT_BLOCK) {
        rfj_value blocks = rfj_collection(w->run, RFJ_LIST, 2);
        rfj_append(&blocks, content_block(w->run, "thinking", reasoning));
        if (rfj_is_truthy(content))
            rfj_append(&blocks, content_block(w->run, "text", content));
        set_field(w->run, message, "content", blocks);
        return;
    }
    set_field(w->run, message, "content", content);
    set_field(w->run, message, w->adaptation.reasoning_field == RF_FIELD_THINKING ? "thinking" : "reasoning_content",
              reasoning);
}

static void append_message(writer *w, rf_role role, rfj_value content, const rf_message *m)
{
    rfj_value message = rfj_collection(w->run, RFJ_DICT, 4);
    set_field(w->run, &message, "role", rfj_trusted(rf_cstr(rf_role_name(role))));
    if (role == RF_ASSISTANT)
        content = space_refused_tag(w, content);
    bool guards_mention =
        w->adaptation.reasoning_field == RF_FIELD_REASONING_CONTENT && only_mentions_reasoning(m->content);
    if (role == RF_ASSISTANT && (m->reasoning.n || guards_mention))
        set_content_and_reasoning(w, &message, content, m);
    else
        set_field(w->run, &message, "content", content);
    if (role == RF_ASSISTANT && m->n_calls && !w->adaptation.inline_calls)
        set_field(w->run, &message, "tool_calls", calls_of(w, m->calls, w->adaptation.single_calls ? 1 : m->n_calls));
    if (role == RF_TOOL && (m->call_id.n || w->adaptation.short_ids))
        set_field(w->run, &message, "tool_call_id", id_of(w, m->call_id));
    rfj_append(&w->list, message);
}

static void close_message(writer *w)
{
    if (!w->open)
        return;
    rfj_value content = rfj_finish(w->run, &w->content);
    rf_message m = *w->open;
    if (w->adaptation.split_preamble && m.n_calls && rfj_is_truthy(content)) {
        append_message(w, w->role, content, &(rf_message){.content = m.content, .reasoning = m.reasoning});
        content = rfj_trusted(RF_STR(""));
        m = (rf_message){.calls = m.calls, .n_calls = m.n_calls};
    }
    append_message(w, w->role, content, &m);
    for (int i = 1; w->adaptation.single_calls && i < w->open->n_calls; i++)
        append_message(w, w->role, rfj_trusted(RF_STR("")), &(rf_message){.calls = &w->open->calls[i], .n_calls = 1});
    w->open = NULL;
}

/* Continues the open message after `separator` if it has this role. Otherwise, or if `separator` is NULL, starts a new
 * message. */
static void open_message(writer *w, rf_role role, const rf_message *m, const char *separator)
{
    if (w->adaptation.alternate) {
        role = role == RF_ASSISTANT ? RF_ASSISTANT : RF_USER;
        separator = "\n\n";
    }
    if (w->adaptation.merge_turns && w->open) {
        if (role == RF_SYSTEM && w->role != RF_SYSTEM)
            role = RF_USER;
        if (role == RF_USER && w->role == RF_TOOL)
            role = RF_TOOL;
        bool continues_assistant = role == RF_ASSISTANT && w->role == role && !w->open->n_calls;
        if (continues_assistant)
            w->open = m;
        if (continues_assistant || role == RF_USER || (role == RF_TOOL && m->role != RF_TOOL))
            separator = "\n\n";
    }
    if (w->open && w->role == role && separator) {
        rfj_put_trusted(w->run, &w->content, w->content.text.n ? separator : "");
        return;
    }
    close_message(w);
    w->open = m;
    w->role = role;
}

static void put_json(writer *w, rfj_value value)
{
    rfj_put(w->run, &w->content, rfj_to_json(w->run, value, RFJ_JSON_DEFAULT).text);
}

/* Adds riffle's own text to the leading system message, or starts one with it. */
static void put_system_text(writer *w, const char *text)
{
    static const rf_message empty = {.role = RF_SYSTEM};
    open_message(w, RF_SYSTEM, &empty, "\n\n");
    rfj_put_trusted(w->run, &w->content, text);
}

static void write_inline_tools(writer *w, const json_t *tools)
{
    put_system_text(w, "You can call these tools:\n<tools>\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        put_json(w, rfj_from_json(w->run, json_array_get(tools, i)));
        rfj_put_trusted(w->run, &w->content, "\n");
    }
    rfj_put_trusted(w->run, &w->content, "</tools>");
    put_system_text(w, w->adaptation.inline_calls->instructions);
}

/* Writes a message's calls after its text, as the model would have written them. */
static void write_inline_calls(writer *w, const rf_message *m)
{
    const rf_call_format *format = w->adaptation.inline_calls;
    if (w->content.text.n)
        rfj_put_trusted(w->run, &w->content, "\n");
    if (format->list_open)
        rfj_put_trusted(w->run, &w->content, format->list_open);
    rf_str before_name = {format->call_open, strcspn(format->call_open, RF_SPELL_NAME)};
    for (int i = 0; i < m->n_calls; i++) {
        if (i > 0)
            rfj_put_trusted(w->run, &w->content, format->separator);
        rf_buf name = {0};
        rf_json_escape(&name, m->calls[i].name);
        rfj_put(w->run, &w->content, rfj_trusted(before_name).text);
        rfj_put(w->run, &w->content, rfj_adopt(w->run, &name, RFJ_UNTRUSTED).text);
        rfj_put_trusted(w->run, &w->content, format->call_open + before_name.n + 1);
        put_json(w, arguments_of(w->run, &m->calls[i], w->adaptation.object_arguments));
        rfj_put_trusted(w->run, &w->content, format->call_close);
    }
    if (format->list_close)
        rfj_put_trusted(w->run, &w->content, format->list_close);
}

/* Appends the message's text with this mark, and the markup of its images. */
static void put_content(rfj_run *run, rfj_builder *out, const rf_message *m, char mark)
{
    rfj_text content = rfj_untrusted(run, m->content).text;
    content.mark = mark;
    size_t at = 0;
    for (int i = 0; i < m->n_images; i++) {
        rfj_put(run, out, rfj_text_slice(content, at, m->images[i].span.start));
        rfj_put_trusted(run, out, m->images[i].spec->markup);
        at = m->images[i].span.end;
    }
    rfj_put(run, out, rfj_text_slice(content, at, content.s.n));
}

static void write_message(writer *w, const rf_message *m, const rf_message *previous, bool is_query)
{
    char mark = is_query ? RF_MARK_QUERY : RFJ_UNTRUSTED;
    bool follows_call = w->open && (w->role == RF_TOOL || w->open->n_calls);
    bool tags_result = w->adaptation.inline_tools || w->adaptation.tag_results;
    if (m->role == RF_TOOL && (tags_result || (w->adaptation.inline_orphans && !follows_call))) {
        open_message(w, RF_USER, m, previous && previous->role == RF_TOOL ? "\n" : NULL);
        rfj_put_trusted(w->run, &w->content, "<tool_response>\n");
        put_content(w->run, &w->content, m, mark);
        rfj_put_trusted(w->run, &w->content, "\n</tool_response>");
    } else if (m->role == RF_SYSTEM && w->adaptation.disguise_system) {
        open_message(w, RF_USER, m, NULL);
        rfj_put_trusted(w->run, &w->content, SYSTEM_PLACEHOLDER);
    } else {
        open_message(w, m->role, m, NULL);
        put_content(w->run, &w->content, m, mark);
    }
    if (w->adaptation.inline_calls && m->n_calls)
        write_inline_calls(w, m);
}

/* Whether the messages after messages[0] are the results of its calls, in order. */
static bool results_follow(const rf_message *messages, int n_messages)
{
    if (messages[0].n_calls >= n_messages)
        return false;
    for (int i = 0; i < messages[0].n_calls; i++)
        if (messages[1 + i].role != RF_TOOL || !rf_str_equal(messages[1 + i].call_id, messages[0].calls[i].id))
            return false;
    return true;
}

/* Writes each call of messages[0] just before its result, since such a template takes a result to answer the last call.
 */
static void write_calls_with_results(writer *w, const rf_message *messages)
{
    for (int i = 0; i < messages[0].n_calls; i++) {
        rf_message call = i == 0 ? messages[0] : (rf_message){.role = RF_ASSISTANT};
        call.calls = &messages[0].calls[i];
        call.n_calls = 1;
        write_message(w, &call, NULL, false);
        write_message(w, &messages[1 + i], &call, false);
    }
}

static int count_leading_system(const rf_chat *chat)
{
    int n = 0;
    while (n < chat->n_messages && chat->messages[n].role == RF_SYSTEM)
        n++;
    return n;
}

rfj_value rf_messages_build(rfj_run *run, const rf_chat *chat, rf_adaptation adaptation)
{
    const rf_message *messages = chat->messages;
    int n_leading = count_leading_system(chat), query = -1;
    size_t capacity = 2;
    for (int i = 0; i < chat->n_messages; i++) {
        capacity += 1 + messages[i].n_calls;
        if (messages[i].role == RF_USER)
            query = i;
    }
    writer w = {run, adaptation, rfj_collection(run, RFJ_LIST, capacity), .open = NULL};

    for (int i = 0; i < n_leading; i++) {
        open_message(&w, RF_SYSTEM, &messages[i], "\n\n");
        put_content(run, &w.content, &messages[i], RFJ_UNTRUSTED);
    }
    bool has_tools = json_array_size(chat->tools) > 0;
    if (adaptation.inline_tools && has_tools)
        write_inline_tools(&w, chat->tools);
    if (adaptation.explain_calls && has_tools && n_leading)
        put_system_text(&w, adaptation.inline_calls->instructions);
    if (adaptation.thinking_instructions && n_leading)
        put_system_text(&w, adaptation.thinking_instructions);

    static const rf_message empty = {.role = RF_USER};
    if (adaptation.add_user && (n_leading == chat->n_messages || messages[n_leading].role != RF_USER))
        open_message(&w, RF_USER, &empty, NULL);
    for (int i = n_leading; i < chat->n_messages; i++) {
        const rf_message *m = &messages[i];
        bool is_empty_reply = m->role == RF_ASSISTANT && !m->content.n && !m->n_calls && i + 1 < chat->n_messages;
        if (adaptation.merge_turns && is_empty_reply)
            continue;
        if (adaptation.single_calls && m->n_calls > 1 && results_follow(m, chat->n_messages - i)) {
            write_calls_with_results(&w, m);
            i += m->n_calls;
        } else {
            write_message(&w, m, i ? m - 1 : NULL, i == query);
        }
    }
    if (rf_chat_continues(chat))
        rfj_put_trusted(run, &w.content, CONTINUE_MARKER);
    close_message(&w);
    return w.list;
}

size_t rf_find_template_text(rfj_text text, rf_str needle, size_t from)
{
    size_t at = rf_str_find(text.s, needle, from);
    while (at != RF_NOT_FOUND && rfj_highest_mark(rfj_text_slice(text, at, at + needle.n)) != RFJ_TRUSTED)
        at = rf_str_find(text.s, needle, at + 1);
    return at;
}

/* Appends `text`, which ends with the header of a user turn, and changes that header's role to system. */
static void put_with_system_header(rfj_run *run, rfj_builder *out, rfj_text text)
{
    const rf_str user = RF_STR("user");
    size_t role = RF_NOT_FOUND;
    size_t at = rf_find_template_text(text, user, text.s.n - RF_MIN(text.s.n, MAX_HEADER_BYTES));
    while (at != RF_NOT_FOUND) {
        role = at;
        at = rf_find_template_text(text, user, at + 1);
    }
    if (role != RF_NOT_FOUND) {
        rfj_put(run, out, rfj_text_slice(text, 0, role));
        rfj_put_trusted(run, out, "system");
        text = rfj_text_slice(text, role + user.n, text.s.n);
    }
    rfj_put(run, out, text);
}

static rfj_text restore_system_messages(rfj_run *run, const rf_chat *chat, rfj_text rendered)
{
    rfj_builder out = {0};
    size_t copied = 0;
    for (int i = count_leading_system(chat); i < chat->n_messages; i++) {
        if (chat->messages[i].role != RF_SYSTEM)
            continue;
        size_t at = rf_find_template_text(rendered, RF_STR(SYSTEM_PLACEHOLDER), copied);
        if (at == RF_NOT_FOUND) {
            rfj_fail(run, "it leaves out a system message");
            break;
        }
        put_with_system_header(run, &out, rfj_text_slice(rendered, copied, at));
        put_content(run, &out, &chat->messages[i], RFJ_UNTRUSTED);
        copied = at + strlen(SYSTEM_PLACEHOLDER);
    }
    rfj_put(run, &out, rfj_text_slice(rendered, copied, rendered.s.n));
    return rfj_finish(run, &out).text;
}

rfj_text rf_messages_restore(rfj_run *run, const rf_chat *chat, rf_adaptation adaptation, rfj_text rendered)
{
    if (adaptation.disguise_system)
        rendered = restore_system_messages(run, chat, rendered);
    if (!rf_chat_continues(chat))
        return rendered;
    size_t cut = rf_find_template_text(rendered, RF_STR(CONTINUE_MARKER), 0);
    if (cut == RF_NOT_FOUND)
        rfj_fail(run, "it leaves out the message that the reply should go on from");
    return rfj_text_slice(rendered, 0, cut == RF_NOT_FOUND ? 0 : cut);
}
