/* input.h: the document that a command is asked about. */
#pragma once

#include "cli/config.h"

enum { RF_MAX_DOCUMENT_BYTES = 64 << 20 };

/* Appends a file as UTF-8, on request with its name as a heading. The path "-" is standard input. */
bool rf_input_file(const char *path, bool headed, rf_buf *document, rf_error *err);

/* Appends the --file documents, or else what is piped in. Several files are headed. */
bool rf_input_read(const rf_config *config, rf_buf *document, rf_error *err);

/* Appends the command's arguments, joined by spaces, as UTF-8. */
void rf_input_question(const rf_config *config, rf_buf *question);
