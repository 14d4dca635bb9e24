/* prompts.h: what riffle says to the model when it reads a text in pieces. */
#pragma once

#include "base/buf.h"
#include "plan/question/intent_rules.h"

typedef enum {
    RF_NOTES_SUMMARY,  /* every piece is summarised */
    RF_NOTES_COUNT,    /* each piece's items are listed and counted; no item may be lost */
    RF_NOTES_FINDINGS, /* what the request needs is copied out of each piece; nothing may be lost */
} rf_notes_kind;

rf_notes_kind rf_notes_kind_of(rf_whole_task task);

typedef struct {
    rf_notes_kind kind;
    bool is_merge; /* the piece consists of notes */
    rf_str piece, request;
    int n_words; /* for a summary */
} rf_note_prompt;

/* The piece comes first, so that another question about the same text finds it in the prefix cache. */
void rf_note_prompt_write(rf_buf *out, const rf_note_prompt *prompt);

/* Whether the note only says that its piece has nothing for the request. */
bool rf_note_is_none(rf_str note);

/* What is put before the user's newest message for the final answer. */
void rf_final_prompt_write(rf_buf *out, rf_notes_kind kind, rf_str notes);
