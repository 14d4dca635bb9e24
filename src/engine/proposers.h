/* proposers.h: the proposers that a model gets, with their controller, and why it lacks the others.
 *
 * Nothing here can keep a model from loading: whatever goes wrong becomes a gap. */
#pragma once

#include "engine/engine.h"
#include "speculate/controller.h"

/* Start from {0}. Read the fields freely. */
typedef struct {
    rf_controller controller;       /* its proposers are owned here */
    rf_error gaps[RF_N_METHODS];    /* good only for those that the controller lacks */
    bool is_expected[RF_N_METHODS]; /* by the user: if it is lacking, every report says so */

    const rf_engine_config *config;
    rf_model *target, *draft_model;
} rf_proposers;

/* Checks the files and attaches the heads, before the target is placed. Borrows all. `no_drafter` is why --drafter
 * could not be fetched, if that has been tried and has failed. */
void rf_proposers_open(rf_proposers *p, rf_model *target, const rf_engine_config *config, const rf_error *no_drafter);
void rf_proposers_close(rf_proposers *p); /* before the target */

/* What they take of the back end's memory, beyond what the target counts as its own. */
size_t rf_proposers_bytes(const rf_proposers *p, rf_backend *be);

/* The context that the next to be shed must leave the model, unless --context is given: 0 if it was pinned, and -1 if
 * none takes memory. Shedding gives that one up. */
int rf_proposers_least_context(const rf_proposers *p);
void rf_proposers_shed(rf_proposers *p);

/* Once the target is placed. Borrows its runner. Logs what there is, and warns of what is lacking. */
void rf_proposers_start(rf_proposers *p, rf_runner *runner);

/* Adds to a report's reason what is lacking, what failed, and why nothing was drafted if nothing was. */
void rf_proposers_explain(const rf_proposers *p, const rf_speculation *speculation, rf_report *report);
