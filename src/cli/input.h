/* input.h: the document that a command is asked about. */
#pragma once

#include "cli/config.h"

/* Appends the --file documents, or else what is piped in, as UTF-8. Several files each get their name as a heading. */
bool rf_input_read(const rf_config *config, rf_buf *document, rf_error *err);

/* Appends the command's arguments, joined by spaces, as UTF-8. */
void rf_input_question(const rf_config *config, rf_buf *question);
