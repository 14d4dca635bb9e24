/* commands.h: one function for each command. The options and the number of arguments have been checked. */
#pragma once

#include "cli/config.h"

bool rf_command_serve(const rf_config *config, rf_error *err);
bool rf_command_ask(const rf_config *config, rf_error *err);
bool rf_command_models(const rf_config *config, rf_error *err);
bool rf_command_pull(const rf_config *config, rf_error *err);
bool rf_command_compress(const rf_config *config, rf_error *err);
bool rf_command_convert(const rf_config *config, rf_error *err);
bool rf_command_bench(const rf_config *config, rf_error *err);
bool rf_command_check(const rf_config *config, rf_error *err);
bool rf_command_tune(const rf_config *config, rf_error *err);
bool rf_command_clear_cache(const rf_config *config, rf_error *err);
