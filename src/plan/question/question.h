/* question.h: what a chat asks, wherever that stands: after a paste, before it, inside it, in an earlier turn or in the
 * system prompt. */
#pragma once

#include "compress/scorer.h"
#include "plan/passages.h"
#include "plan/question/intent_rules.h"
#include "plan/question/layout.h"

typedef struct rf_question {
    rf_buf query;              /* what the text is scored against; never empty if the chat has text */
    size_t n_borrowed_bytes;   /* at the query's start, from the turn that a follow-up refers to */
    rf_buf with_previous_turn; /* for a follow-up so short that it may refer to that turn: a query with both */
    rf_passages pins;          /* the request and the instructions around it, to be kept verbatim; normalised */
    rf_passages requests;      /* the lines that make up the query; normalised */
    bool found;                /* otherwise the query is a guess: the newest message's edges, or its own questions */
    rf_whole_task whole;
    bool self_contained; /* in a long chat without pastes, it does not refer to the conversation: "Write a haiku" */
} rf_question;

/* The index of the last user message, or -1. */
int rf_chat_newest_user(const rf_chat *chat);

/* `named` is the client's own query, or empty. On failure: NULL, with `err` set. */
rf_question *rf_question_find(const rf_chat *chat, rf_str named, rf_error *err);
void rf_question_free(rf_question *question); /* accepts NULL */

/* For a text that is compressed outside a chat: overrules a verdict of "focused" if the question needs the whole text.
 */
void rf_question_judge(rf_scores *scores, rf_str question);
