#include "engine/plan/view.h"

#include "base/utf8.h"
#include "compress/select.h"

#define EXCERPTS_OPEN "[Excerpts from the text given earlier]\n"
#define EXCERPTS_CLOSE "[End of excerpts]\n\n"

bool rf_view_suits(const rf_view *view, const rf_chat *chat)
{
    for (size_t i = 0; i < view->pieces.n; i++) {
        rf_piece p = view->pieces.items[i];
        if (p.message < 0 || p.message > p.host || p.host >= view->n_messages || view->n_messages > chat->n_messages)
            return false;
        rf_str text = chat->messages[p.message].content;
        if (p.span.start > p.span.end || p.span.end > text.n || rf_utf8_floor(text, p.span.start) != p.span.start ||
            rf_utf8_floor(text, p.span.end) != p.span.end)
            return false;
    }
    return view->pieces.n > 0;
}

bool rf_view_compressed(const rf_view *view, const rf_chat *chat, rf_pieces *messages, rf_error *err)
{
    int last = -1;
    for (size_t i = 0; i < view->pieces.n; i++) {
        rf_piece p = view->pieces.items[i];
        if (p.message != p.host || p.message == last)
            continue;
        last = p.message;
        if (!rf_pieces_add(messages, last, 0, chat->messages[last].content.n, err))
            return false;
    }
    return true;
}

/* Writes the message that hosts the pieces [piece, end): first what it recalls, then itself. */
static bool serve_message(rf_buf *out, const rf_chat *chat, const rf_piece *piece, const rf_piece *end, rf_error *err)
{
    int host = piece->host;
    rf_str content = chat->messages[host].content;
    if (piece->message != host) {
        rf_buf_puts(out, EXCERPTS_OPEN);
        for (; piece < end && piece->message != host; piece++)
            rf_buf_printf(out, "%.*s\n\n", RF_STR_ARG(rf_str_trim(rf_piece_text(chat, *piece))));
        rf_buf_puts(out, EXCERPTS_CLOSE);
    }
    if (piece == end) {
        rf_buf_put(out, content);
        return rf_buf_check(out, err);
    }
    rf_spans kept = {0};
    bool ok = true;
    for (; ok && piece < end; piece++)
        ok = piece->span.start == piece->span.end || rf_array_push(&kept, piece->span, err);
    rf_splice(out, content, (rf_span){0, content.n}, &kept);
    free(kept.items);
    return ok && rf_buf_check(out, err);
}

bool rf_view_render(const rf_pieces *pieces, const rf_chat *chat, const rf_template *tpl, rf_prompt *prompt,
                    rf_error *err)
{
    rf_arena arena = {0};
    rf_buf text = {0};
    rf_message *messages = rf_arena_alloc(&arena, chat->n_messages, sizeof *messages, err);
    bool ok = messages;
    if (ok)
        memcpy(messages, chat->messages, chat->n_messages * sizeof *messages);
    for (size_t first = 0, end = 0; ok && first < pieces->n; first = end) {
        int host = pieces->items[first].host;
        while (end < pieces->n && pieces->items[end].host == host)
            end++;
        rf_buf_truncate(&text, 0);
        ok = serve_message(&text, chat, pieces->items + first, pieces->items + end, err) &&
             (messages[host].content = rf_arena_copy(&arena, rf_buf_str(&text), err)).p;
    }
    rf_chat served = *chat;
    served.messages = messages;
    ok = ok && rf_template_apply(tpl, &served, prompt, err);
    rf_buf_free(&text);
    rf_arena_free(&arena);
    return ok;
}
