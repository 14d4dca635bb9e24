/* scoring.h: what `compress` and `tune` share: a scorer with no target model. */
#pragma once

#include "cli/config.h"

/* Start from {0}. */
typedef struct {
    rf_backend *be;
    rf_scorer *scorer;
    rf_error missing[RF_N_SIGNALS]; /* why a signal that was configured cannot be had */
} rf_scoring;

/* Fetches the models and starts the scorer. With `many`, it keeps the drafter's windows from one text to the next. */
bool rf_scoring_open(rf_scoring *scoring, const rf_config *config, bool many, rf_error *err);
void rf_scoring_close(rf_scoring *scoring);
