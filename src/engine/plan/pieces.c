#include "engine/plan/pieces.h"

#include "base/macros.h"

#define BETWEEN RF_STR("\n\n")

static size_t length_of(rf_span span)
{
    return span.end - span.start;
}

bool rf_pieces_add(rf_pieces *pieces, int message, size_t start, size_t end, rf_error *err)
{
    rf_piece piece = {message, {start, end}, message};
    return rf_array_push(pieces, piece, err);
}

bool rf_pieces_append(rf_pieces *pieces, const rf_pieces *more, rf_error *err)
{
    for (size_t i = 0; i < more->n; i++)
        if (!rf_array_push(pieces, more->items[i], err))
            return false;
    return true;
}

static int compare_pieces(const void *left, const void *right)
{
    const rf_piece *a = left, *b = right;
    if (a->host != b->host)
        return a->host - b->host;
    if (a->message != b->message)
        return a->message - b->message;
    return (a->span.start > b->span.start) - (a->span.start < b->span.start);
}

void rf_pieces_tidy(rf_pieces *pieces)
{
    if (pieces->n == 0)
        return;
    qsort(pieces->items, pieces->n, sizeof *pieces->items, compare_pieces);
    rf_piece *last = pieces->items;
    for (const rf_piece *next = last + 1; next < pieces->items + pieces->n; next++)
        if (next->host == last->host && next->message == last->message && next->span.start <= last->span.end)
            last->span.end = RF_MAX(last->span.end, next->span.end);
        else
            *++last = *next;
    pieces->n = last - pieces->items + 1;
}

rf_str rf_piece_text(const rf_chat *chat, rf_piece piece)
{
    return rf_str_slice(chat->messages[piece.message].content, piece.span.start, piece.span.end);
}

void rf_pieces_join(rf_buf *text, const rf_chat *chat, const rf_pieces *parts)
{
    for (size_t i = 0; i < parts->n; i++) {
        if (i)
            rf_buf_put(text, BETWEEN);
        rf_buf_put(text, rf_piece_text(chat, parts->items[i]));
    }
}

/* What `span` shares with `frame`, moved so that the frame starts at `origin`. Empty if nothing. */
static rf_span reframe(rf_span span, rf_span frame, size_t origin)
{
    size_t start = RF_MAX(span.start, frame.start), end = RF_MIN(span.end, frame.end);
    return start < end ? (rf_span){start - frame.start + origin, end - frame.start + origin} : (rf_span){0};
}

bool rf_pieces_from_spans(rf_pieces *out, const rf_pieces *parts, const rf_spans *spans, int host, rf_error *err)
{
    for (size_t p = 0, first = 0, at = 0; p < parts->n; at += length_of(parts->items[p++].span) + BETWEEN.n) {
        rf_piece part = parts->items[p];
        rf_span frame = {at, at + length_of(part.span)};
        while (first < spans->n && spans->items[first].end <= frame.start)
            first++;
        for (size_t i = first; i < spans->n && spans->items[i].start < frame.end; i++) {
            rf_piece piece = {part.message, reframe(spans->items[i], frame, part.span.start),
                              host < 0 ? part.message : host};
            if (!rf_array_push(out, piece, err))
                return false;
        }
    }
    return true;
}

bool rf_pieces_to_spans(rf_spans *out, const rf_pieces *parts, const rf_pieces *pieces, rf_error *err)
{
    for (size_t p = 0, first = 0, at = 0; p < parts->n; at += length_of(parts->items[p++].span) + BETWEEN.n) {
        rf_piece part = parts->items[p];
        while (first < pieces->n && pieces->items[first].message < part.message)
            first++;
        for (size_t i = first; i < pieces->n && pieces->items[i].message == part.message; i++) {
            rf_span span = reframe(pieces->items[i].span, part.span, at);
            if (length_of(span) && !rf_array_push(out, span, err))
                return false;
        }
    }
    return true;
}
