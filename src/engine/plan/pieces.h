/* pieces.h: stretches of a chat's messages. */
#pragma once

#include "text/chat.h"

typedef struct {
    int message;
    rf_span span; /* of its content */
    int host;     /* the message that it is served in: its own, or a later one that recalls it */
} rf_piece;

typedef RF_ARRAY(rf_piece) rf_pieces;

/* Adds a piece that is served where it stands. */
bool rf_pieces_add(rf_pieces *pieces, int message, size_t start, size_t end, rf_error *err);
bool rf_pieces_append(rf_pieces *pieces, const rf_pieces *more, rf_error *err);

/* Sorts by host, message and offset, and joins the pieces that touch. */
void rf_pieces_tidy(rf_pieces *pieces);

rf_str rf_piece_text(const rf_chat *chat, rf_piece piece);

/* The scorer reads one text. These go between pieces and the text that `parts` make, a blank line apart. */
void rf_pieces_join(rf_buf *text, const rf_chat *chat, const rf_pieces *parts);

/* Appends the pieces that the ascending `spans` of that text are, served in `host`, or if that is -1 where they stand.
 */
bool rf_pieces_from_spans(rf_pieces *out, const rf_pieces *parts, const rf_spans *spans, int host, rf_error *err);

/* Appends the spans of that text which `pieces` cover, ascending. Both lists are in order of message and offset. */
bool rf_pieces_to_spans(rf_spans *out, const rf_pieces *parts, const rf_pieces *pieces, rf_error *err);
