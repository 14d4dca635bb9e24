/* droppable.h: the parts of a chat that compression may choose from.
 *
 * Never among them: system text, tool definitions and calls, the request, and what the cache already holds. */
#pragma once

#include "plan/question/question.h"

typedef struct {
    int first_message;   /* those before it are settled */
    size_t cold_bytes;   /* how much of the prompt's end the cache lacks */
    bool whole_messages; /* a message is cold or warm as a whole; otherwise its warm head stays */
    size_t short_bytes;  /* turns up to this length stay */
} rf_scope;

#define RF_LONG_TURNS ((rf_scope){0, SIZE_MAX, true, RF_SHORT_TURN_BYTES})
#define RF_ALL_TURNS ((rf_scope){0, SIZE_MAX, true, 0})

/* Replaces `parts` with the text to score, and `fixed` with what stays of the same messages. Both are normalised. The
 * short question before a reply is in both. */
bool rf_droppable(const rf_chat *chat, const rf_question *question, rf_scope scope, rf_passages *parts,
                  rf_passages *fixed, rf_error *err);

bool rf_chat_uses_tools(const rf_chat *chat);
