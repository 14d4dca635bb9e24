/* reply_output.c: the reply parser's output: stop strings, and the parts that the caller receives. */
#include "base/macros.h"
#include "base/utf8.h"
#include "chat/reply_internal.h"

bool rf_reply_failed(const rf_reply *r)
{
    return r->failure || r->partial_character.failure || r->lookahead.failure || r->part.failure ||
           r->json_arguments.pending.failure || r->buffered.text.failure || r->xml_value.pending.failure ||
           r->xml_keys.failure || r->header.failure || r->hold.text.failure;
}

void rf_reply_flush_part(rf_reply *r)
{
    /* After an allocation failure nothing more is output, since a piece may be missing. */
    if (r->part.n && !rf_reply_failed(r))
        r->callback(r->context, r->part_kind, rf_buf_str(&r->part));
    rf_buf_truncate(&r->part, 0);
}

rf_buf *rf_reply_part(rf_reply *r, rf_reply_part_kind kind)
{
    if (kind != r->part_kind || kind == RF_REPLY_CALL)
        rf_reply_flush_part(r);
    r->part_kind = kind;
    return &r->part;
}

static void release_text(rf_reply *r, rf_str text, size_t n_bytes)
{
    if (n_bytes)
        rf_buf_append(rf_reply_part(r, RF_REPLY_TEXT), text.p, n_bytes);
}

void rf_reply_flush_text(rf_reply *r)
{
    release_text(r, r->stops.prefix, r->stops.prefix.n);
    rf_stop_matcher_reset(&r->stops);
}

/* Outputs the held-back text and the character, except for a stop string at their end, or the start of one. */
static void put_character(rf_reply *r, rf_str character)
{
    rf_str held = r->stops.prefix;
    rf_error err;
    if (r->failure || !rf_stop_matcher_feed(&r->stops, character, &err)) {
        r->failure = RF_ERR_MEMORY;
        return;
    }
    size_t n_safe = held.n + character.n - (r->stops.found.n ? r->stops.found.n : r->stops.prefix.n);
    size_t n_from_held = RF_MIN(n_safe, held.n);
    release_text(r, held, n_from_held);
    release_text(r, character, n_safe - n_from_held);
    if (r->stops.found.n) {
        rf_stop_matcher_reset(&r->stops);
        r->state = RF_PARSE_DONE;
    }
}

void rf_reply_put_text(rf_reply *r, rf_str text)
{
    size_t at = 0;
    while (at < text.n && r->state != RF_PARSE_DONE) {
        size_t start = at;
        rf_utf8_next(text, &at);
        bool only_follows_calls = r->n_calls && !r->has_text && rf_is_space(text.p[start]);
        if (only_follows_calls)
            continue; /* white space after a call is not an answer */
        r->has_text = true;
        put_character(r, rf_str_slice(text, start, at));
    }
}
