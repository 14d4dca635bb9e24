/* selection.h: how a conversation is served: which parts of its long messages stay, and which were recalled later.
 *
 * A selection holds offsets into the messages as the client sends them, and no text. */
#pragma once

#include "plan/passages.h"

/* Start from {0}, which serves everything whole; free `passages.items`. */
typedef struct {
    int n_messages; /* these first messages are served the same way in every later turn */
    double keep;    /* the ratio that was asked for, or 0 */
    /* Normalised. A message that hosts a passage of its own, even an empty one, is served as only those passages. */
    rf_passages passages;
} rf_selection;

static inline void rf_selection_clear(rf_selection *selection)
{
    selection->n_messages = 0;
    selection->passages.n = 0;
}

/* Whether it could have been made from this chat. */
bool rf_selection_suits(const rf_selection *selection, const rf_chat *chat);

/* Whether each of the normalised `wanted` is served in its own message. */
bool rf_selection_contains(const rf_selection *selection, const rf_passages *wanted);

/* Appends, as whole messages, those that it compresses. */
bool rf_selection_compressed(const rf_selection *selection, const rf_chat *chat, rf_passages *messages, rf_error *err);

/* Appends the spans of the joined `parts` that some turn serves, or that are in `more`. */
bool rf_selection_served(rf_spans *served, const rf_selection *selection, const rf_passages *more,
                         const rf_passages *parts, rf_error *err);

/* Fills the empty `kept` with the spans that are served anywhere, as offsets into the messages' contents one after
 * another. */
bool rf_selection_kept(const rf_selection *selection, const rf_chat *chat, rf_spans *kept, rf_error *err);

/* Makes `served` the chat as the normalised `passages` serve it. What differs from `chat` is allocated in `arena`.
 *
 * Of several turns in a row that have lost all their text, only the last one or two stay, to mark the gap. Unless
 * `removed` is NULL, it then points to a flag for each message of `chat`, or to NULL if all are served. */
bool rf_selection_apply(const rf_passages *passages, const rf_chat *chat, rf_chat *served, const bool **removed,
                        rf_arena *arena, rf_error *err);
