/* scoring.h: what `compress` and `tune` share: a scorer with no target model, and files with a JSON value a line. */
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

/* `value` is borrowed; it is NULL if the line is not JSON, and `err` then says why. Returning false stops the reading.
 */
typedef bool rf_line_handler(void *context, json_t *value, rf_error *err);

/* Hands over each line that is not blank, as it arrives. No paths means standard input. An error names its line. */
bool rf_each_json_line(const char *const *paths, size_t n_paths, rf_line_handler *handle, void *context, rf_error *err);

/* A field that must be a string. */
bool rf_line_string(const json_t *line, const char *key, rf_str *value, rf_error *err);
