#include "cli/commands.h"

bool rf_command_serve(const rf_config *config, rf_error *err)
{
    return rf_serve(&config->server, &config->engine, err);
}
