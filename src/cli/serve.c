#include "cli/choose.h"
#include "cli/commands.h"

bool rf_command_serve(const rf_config *config, rf_error *err)
{
    rf_engine_config engine;
    return rf_choose_model(config, &engine, err) && rf_serve(&config->server, &engine, err);
}
