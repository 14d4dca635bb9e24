/* terminal.h: what a user types: lines edited at a prompt, and paths written as in a shell. */
#pragma once

#include "base/buf.h"
#include "os/folder.h"

/* libedit, or the console's own editing on Windows. The history is never written to disk. */
typedef struct rf_line_editor rf_line_editor;

#ifdef _WIN32
#define RF_COMPLETION_HINT ""
#else
#define RF_COMPLETION_HINT "; Tab completes their names"
#endif

typedef enum { RF_TYPED_LINE, RF_TYPED_INTERRUPT, RF_TYPED_END, RF_TYPED_FAILURE } rf_typed;

/* Standard input and standard error must be a terminal. On failure: NULL, with `err` set. */
rf_line_editor *rf_line_editor_open(rf_error *err);
void rf_line_editor_close(rf_line_editor *editor); /* accepts NULL */

/* Appends a line, trimmed and in UTF-8. Pasted text keeps its line breaks. Ctrl-C needs rf_catch_interrupt. */
rf_typed rf_line_editor_read(rf_line_editor *editor, rf_buf *line);

/* Appends the words of `text`, with quotes, ~ and patterns expanded. No command is run. False if it is malformed. */
bool rf_expand_words(rf_names *words, const char *text);
