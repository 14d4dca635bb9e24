#include "engine/plan/droppable.h"

#include "base/macros.h"
#include "base/utf8.h"

enum {
    MARKUP_BYTES = 256,                       /* allowed for what the template adds after a message */
    LONG_REPLY_BYTES = 4 * RF_QUESTION_BYTES, /* the latest reply stays unless it is longer */
};

bool rf_chat_uses_tools(const rf_chat *chat)
{
    for (int i = 0; i < chat->n_messages; i++)
        if (chat->messages[i].role == RF_TOOL || chat->messages[i].n_calls)
            return true;
    return json_array_size(chat->tools) > 0;
}

static const rf_tool_call *call_answered_by(const rf_chat *chat, int result)
{
    for (const rf_message *m = chat->messages + result; m-- > chat->messages;)
        for (int c = 0; c < m->n_calls; c++)
            if (rf_str_equal(m->calls[c].id, chat->messages[result].call_id))
                return &m->calls[c];
    return NULL;
}

/* An agent that reads a file again did not find what it needed the first time. */
static bool is_second_reading(const rf_chat *chat, int result)
{
    const rf_tool_call *call = call_answered_by(chat, result);
    for (int i = 0; i < result; i++) {
        const rf_message *m = &chat->messages[i];
        if (m->role == RF_TOOL && rf_str_equal(m->content, chat->messages[result].content))
            return true;
        for (const rf_tool_call *other = m->calls; call && other != call && other < m->calls + m->n_calls; other++)
            if (rf_str_equal(other->name, call->name) && rf_str_equal(other->arguments, call->arguments))
                return true;
    }
    return false;
}

static bool stays_whole(const rf_chat *chat, int i)
{
    const rf_message *m = &chat->messages[i];
    if (m->role == RF_ASSISTANT)
        return i == chat->n_messages - 1 || (i == chat->n_messages - 2 && m->content.n <= LONG_REPLY_BYTES);
    return m->role == RF_SYSTEM || (m->role == RF_TOOL && is_second_reading(chat, i));
}

/* How many leading bytes of a message stay because they are cached, if its last `n_cold` are not. */
static size_t warm_bytes(rf_str content, size_t n_cold, bool whole_messages)
{
    size_t n_warm = content.n - RF_MIN(n_cold, content.n);
    if (whole_messages || n_warm <= RF_SHORT_TURN_BYTES)
        return n_warm > content.n / 2 ? content.n : 0;
    n_warm = RF_MIN(n_warm + MARKUP_BYTES, content.n);
    for (size_t end = RF_MIN(n_warm + MARKUP_BYTES, content.n); n_warm < end && !rf_is_space(content.p[n_warm]);)
        n_warm++;
    return rf_utf8_floor(content, n_warm);
}

/* Splits a message, from `start` on, into its pins and the stretches between them. */
static bool split(const rf_chat *chat, const rf_passages *pins, int i, size_t start, rf_passages *parts,
                  rf_passages *fixed, rf_error *err)
{
    rf_str content = chat->messages[i].content;
    size_t n_parts = parts->n, pin = 0;
    for (size_t from = 0, at = start;; pin++) {
        while (pin < pins->n && pins->items[pin].message != i)
            pin++;
        rf_span next = pin < pins->n ? pins->items[pin].span : (rf_span){content.n, content.n};
        if (next.start > at && rf_str_trim(rf_str_slice(content, at, next.start)).n) {
            if (!rf_passages_add(fixed, i, from, at, err) || !rf_passages_add(parts, i, at, next.start, err))
                return false;
            from = next.start;
        }
        at = RF_MAX(at, next.end);
        if (pin >= pins->n)
            return parts->n == n_parts || rf_passages_add(fixed, i, from, at, err);
    }
}

bool rf_droppable(const rf_chat *chat, const rf_question *question, rf_reach reach, rf_passages *parts,
                  rf_passages *fixed, rf_error *err)
{
    parts->n = fixed->n = 0;
    size_t n_cold = reach.cold_bytes;
    for (int i = chat->n_messages - 1; i >= reach.first_message && n_cold; i--) {
        const rf_message *m = &chat->messages[i];
        size_t start = warm_bytes(m->content, n_cold, reach.whole_messages);
        if (m->content.n - start > reach.short_bytes && !stays_whole(chat, i) &&
            !split(chat, &question->pins, i, start, parts, fixed, err))
            return false;
        n_cold -= RF_MIN(n_cold, m->content.n);
        for (int c = 0; c < m->n_calls; c++)
            n_cold -= RF_MIN(n_cold, m->calls[c].arguments.n);
    }
    rf_passages_tidy(parts);
    rf_passages_tidy(fixed);
    return true;
}
