/* editor.h: a chat's input: edited lines on a terminal, and plain lines without one. */
#pragma once

#include "os/terminal.h"

typedef struct rf_editor rf_editor;

/* `encoding` is that of piped lines, or NULL to detect it. On failure: NULL, with `err` set. */
rf_editor *rf_editor_open(const char *encoding, rf_error *err);
void rf_editor_close(rf_editor *editor); /* accepts NULL */

/* Replaces `line`. Ctrl-C is reported only after rf_catch_interrupt. */
rf_typed rf_editor_read(rf_editor *editor, rf_buf *line, rf_error *err);
