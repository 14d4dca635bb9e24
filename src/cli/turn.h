/* turn.h: one question and its answer in a terminal, shared by `ask` and `chat`.
 *
 * Standard output gets the answer alone, so that it can be piped; reasoning, progress and reports go to standard error.
 */
#pragma once

#include <stdatomic.h>

#include "cli/config.h"
#include "cli/images.h"

/* The inputs are borrowed. Free it with rf_cli_turn_free. */
typedef struct {
    const rf_message *earlier; /* the earlier messages, without the system prompt */
    int n_earlier;
    rf_str document, question;     /* the document may be empty */
    const rf_input_images *images; /* in the document; they have been admitted */
    const atomic_bool *stop;       /* if not NULL, setting it ends the turn */
    bool silent;                   /* collect the answer without printing it */

    rf_buf message, text, reasoning; /* outputs: the user message as sent, and the answer so far */
    bool is_done, is_cut_short;      /* a turn that was stopped is not done */
    rf_report report;                /* valid once the turn is done */
} rf_cli_turn;

/* Submits the question with the settings in `config`, and streams the answer to the terminal. */
bool rf_cli_turn_run(rf_cli_turn *turn, rf_engine *engine, const rf_config *config, rf_error *err);
void rf_cli_turn_free(rf_cli_turn *turn);
