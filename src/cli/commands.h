/* commands.h: the table of commands, and a function for each. */
#pragma once

#include "cli/config.h"

typedef struct {
    const char *name, *usage;
    unsigned bit;
    bool (*run)(const rf_config *config, rf_error *err);
    size_t min_arguments, max_arguments;
    const char *summary;
} rf_command;

extern const rf_command rf_commands[];
extern const size_t rf_n_commands;

/* Each is called after its options and its number of arguments have been checked. */
bool rf_command_serve(const rf_config *config, rf_error *err);
bool rf_command_ask(const rf_config *config, rf_error *err);
bool rf_command_chat(const rf_config *config, rf_error *err);
bool rf_command_launch(const rf_config *config, rf_error *err);
bool rf_command_models(const rf_config *config, rf_error *err);
bool rf_command_pull(const rf_config *config, rf_error *err);
bool rf_command_compress(const rf_config *config, rf_error *err);
bool rf_command_convert(const rf_config *config, rf_error *err);
bool rf_command_bench(const rf_config *config, rf_error *err);
bool rf_command_check(const rf_config *config, rf_error *err);
bool rf_command_tune(const rf_config *config, rf_error *err);
bool rf_command_clear_cache(const rf_config *config, rf_error *err);
bool rf_command_ps(const rf_config *config, rf_error *err);
bool rf_command_rm(const rf_config *config, rf_error *err);

/* These write to standard output, and free what they are given. `value` is NULL if memory ran out. */
bool rf_print(rf_buf *text, rf_error *err);
bool rf_print_json(json_t *value, rf_error *err); /* on one line */
