#include "plan/selection.h"

#include "base/utf8.h"
#include "compress/log_summary.h"
#include "compress/select.h"

#define EXCERPTS_OPEN "[Excerpts from the text given earlier]\n"
#define EXCERPTS_CLOSE "[End of excerpts]\n\n"

static bool are_in_order(rf_passage a, rf_passage b)
{
    if (a.host != b.host)
        return a.host < b.host;
    if (a.message != b.message)
        return a.message < b.message;
    return a.span.end <= b.span.start;
}

bool rf_selection_suits(const rf_selection *selection, const rf_chat *chat)
{
    for (size_t i = 0; i < selection->passages.n; i++) {
        rf_passage p = selection->passages.items[i];
        if (p.message < 0 || p.message > p.host || p.host >= selection->n_messages ||
            selection->n_messages > chat->n_messages)
            return false;
        if (i && !are_in_order(selection->passages.items[i - 1], p))
            return false;
        rf_str text = chat->messages[p.message].content;
        if (p.span.start > p.span.end || p.span.end > text.n || rf_utf8_floor(text, p.span.start) != p.span.start ||
            rf_utf8_floor(text, p.span.end) != p.span.end)
            return false;
    }
    /* Only what was cut can be recalled, so a message in its own place comes first. */
    return selection->passages.n > 0 && selection->passages.items[0].message == selection->passages.items[0].host;
}

static bool is_in_place(rf_passage p, int message)
{
    return p.host == message && p.message == message;
}

bool rf_selection_contains(const rf_selection *selection, const rf_passages *wanted)
{
    const rf_passage *items = selection->passages.items;
    for (size_t w = 0, i = 0, n = selection->passages.n; w < wanted->n; w++) {
        rf_passage want = wanted->items[w];
        while (i < n && items[i].host <= want.message && !is_in_place(items[i], want.message))
            i++;
        while (i + 1 < n && is_in_place(items[i + 1], want.message) && items[i].span.end < want.span.end)
            i++;
        if (i < n && is_in_place(items[i], want.message) &&
            (want.span.start < items[i].span.start || want.span.end > items[i].span.end))
            return false;
    }
    return true;
}

bool rf_selection_compressed(const rf_selection *selection, const rf_chat *chat, rf_passages *messages, rf_error *err)
{
    int last = -1;
    for (size_t i = 0; i < selection->passages.n; i++) {
        rf_passage p = selection->passages.items[i];
        if (p.message != p.host || p.message == last)
            continue;
        last = p.message;
        if (!rf_passages_add(messages, last, 0, chat->messages[last].content.n, err))
            return false;
    }
    return true;
}

bool rf_selection_served(rf_spans *served, const rf_selection *selection, const rf_passages *more,
                         const rf_passages *parts, rf_error *err)
{
    rf_passages passages = {0};
    bool ok = rf_passages_append(&passages, &selection->passages, err) && rf_passages_append(&passages, more, err);
    for (size_t i = 0; i < passages.n; i++)
        passages.items[i].host = passages.items[i].message;
    rf_passages_normalise(&passages);
    ok = ok && rf_passages_to_spans(served, parts, &passages, err);
    free(passages.items);
    return ok;
}

bool rf_selection_kept(const rf_selection *selection, const rf_chat *chat, rf_spans *kept, rf_error *err)
{
    rf_passages served = {0};
    const rf_passage *items = selection->passages.items;
    size_t i = 0;
    bool ok = true;
    for (int host = 0; ok && host < chat->n_messages; host++) {
        bool is_cut = false;
        for (; ok && i < selection->passages.n && items[i].host == host; i++) {
            is_cut |= items[i].message == host;
            ok = rf_passages_add(&served, items[i].message, items[i].span.start, items[i].span.end, err);
        }
        if (ok && !is_cut)
            ok = rf_passages_add(&served, host, 0, chat->messages[host].content.n, err);
    }
    rf_passages_normalise(&served);

    size_t offset = 0;
    int message = 0;
    for (i = 0; ok && i < served.n; i++) {
        for (; message < served.items[i].message; message++)
            offset += chat->messages[message].content.n;
        rf_span span = {offset + served.items[i].span.start, offset + served.items[i].span.end};
        ok = span.start == span.end || rf_array_push(kept, span, err);
    }
    free(served.items);
    return ok;
}

/* Writes a message's kept text piece by piece. Every image stays, between what is kept of the text on its two sides. */
typedef struct {
    rf_buf *out;
    const rf_message *message;
    const rf_spans *kept;
    rf_message_image *images; /* a copy of the message's, whose spans are changed to those in `out` */
    int n_placed;
    size_t at; /* in the message's content */
} splicer;

static void splice_up_to(splicer *s, size_t end)
{
    const rf_message *m = s->message;
    for (; s->n_placed < m->n_images && m->images[s->n_placed].span.start <= end; s->n_placed++) {
        rf_span span = m->images[s->n_placed].span;
        rf_splice(s->out, m->content, (rf_span){s->at, span.start}, s->kept);
        s->images[s->n_placed].span = (rf_span){s->out->n, s->out->n + span.end - span.start};
        rf_buf_put(s->out, rf_str_slice(m->content, span.start, span.end));
        s->at = span.end;
    }
    if (s->at < end) {
        rf_splice(s->out, m->content, (rf_span){s->at, end}, s->kept);
        s->at = end;
    }
}

/* The note of what is left out goes at the first gap, after whatever the user wrote before the log. */
static bool note_log(splicer *s, rf_error *err)
{
    rf_buf *out = s->out;
    rf_str content = s->message->content;
    const rf_spans *kept = s->kept;
    size_t first_gap = kept->n && kept->items[0].start == 0 ? kept->items[0].end : 0;
    splice_up_to(s, first_gap);
    if (first_gap && content.p[first_gap - 1] != '\n')
        rf_buf_putc(out, '\n');
    rf_log_templates log = {0};
    bool ok = rf_log_templates_find(&log, content, err) && rf_log_describe_omitted(out, &log, kept, err);
    rf_log_templates_free(&log);
    return ok;
}

/* Writes the message that hosts the passages [passage, end): first what it recalls, then itself. */
static bool serve_message(rf_buf *out, rf_message_image *images, const rf_chat *chat, const rf_passage *passage,
                          const rf_passage *end, rf_error *err)
{
    int host = passage->host;
    rf_str content = chat->messages[host].content;
    if (passage->message != host) {
        rf_buf_puts(out, EXCERPTS_OPEN);
        for (; passage < end && passage->message != host; passage++) {
            rf_buf_put(out, rf_str_trim(rf_passage_text(chat, *passage)));
            rf_buf_puts(out, "\n\n");
        }
        rf_buf_puts(out, EXCERPTS_CLOSE);
    }
    rf_spans kept = {0};
    bool is_whole = passage == end, is_log = !is_whole && passage->marks_log;
    bool ok = !is_whole || rf_array_push(&kept, ((rf_span){0, content.n}), err);
    for (; ok && passage < end; passage++)
        ok = passage->span.start == passage->span.end || rf_array_push(&kept, passage->span, err);
    splicer s = {out, &chat->messages[host], &kept, .images = images};
    ok = ok && (!is_log || note_log(&s, err));
    splice_up_to(&s, content.n);
    free(kept.items);
    return ok && rf_buf_check(out, err);
}

static bool is_emptied(const rf_chat *chat, const rf_passage *first, const rf_passage *end)
{
    const rf_message *message = &chat->messages[first->host];
    for (const rf_passage *passage = first; passage < end; passage++)
        if (rf_str_trim(rf_passage_text(chat, *passage)).n)
            return false;
    return message->role != RF_TOOL && !message->n_calls && !message->n_images;
}

/* Turns the flags of the emptied messages into those of the messages to remove. In each run of them it removes all
 * that come before the last one with the role of the first, so the roles still follow one another as they did. */
static void choose_removed(const rf_chat *chat, bool *flags)
{
    for (int first = 0; first < chat->n_messages; first++) {
        int end = first, stays = first;
        for (; end < chat->n_messages && flags[end]; end++)
            if (chat->messages[end].role == chat->messages[first].role)
                stays = end;
        memset(flags + stays, false, end - stays);
        first = end;
    }
}

bool rf_selection_apply(const rf_passages *passages, const rf_chat *chat, rf_chat *served, const bool **removed,
                        rf_arena *arena, rf_error *err)
{
    *served = *chat;
    if (removed)
        *removed = NULL;
    if (!passages->n)
        return true;
    rf_message *messages = rf_arena_alloc(arena, chat->n_messages, sizeof *messages, err);
    bool *flags = messages ? rf_arena_alloc(arena, chat->n_messages, sizeof *flags, err) : NULL;
    if (!flags)
        return false;
    memcpy(messages, chat->messages, chat->n_messages * sizeof *messages);

    rf_buf text = {0};
    bool ok = true;
    for (size_t first = 0, end = 0; ok && first < passages->n; first = end) {
        int host = passages->items[first].host;
        while (end < passages->n && passages->items[end].host == host)
            end++;
        flags[host] = is_emptied(chat, passages->items + first, passages->items + end);
        rf_buf_truncate(&text, 0);
        rf_message_image *images = rf_arena_alloc(arena, messages[host].n_images, sizeof *images, err);
        for (int i = 0; images && i < messages[host].n_images; i++)
            images[i] = messages[host].images[i];
        ok = images && serve_message(&text, images, chat, passages->items + first, passages->items + end, err);
        if (ok) {
            messages[host].images = images;
            messages[host].content = rf_arena_copy(arena, rf_buf_str(&text), err);
            ok = messages[host].content.p != NULL;
        }
    }
    rf_buf_free(&text);

    choose_removed(chat, flags);
    served->messages = messages;
    served->n_messages = 0;
    for (int i = 0; i < chat->n_messages; i++)
        if (!flags[i])
            messages[served->n_messages++] = messages[i];
    if (removed && served->n_messages < chat->n_messages)
        *removed = flags;
    return ok;
}
