/* choose.h: picks a model from the catalog when the user has named none, or when a download fails. */
#pragma once

#include "cli/config.h"

/* Gets the settings of the model that `config` names, as rf_settings_for_model does. If it names none, this picks the
 * best for this machine and downloads it. It asks first if the download is large, unless --yes was given. */
bool rf_choose_model(const rf_config *config, rf_config *chosen, rf_error *err);

/* Chooses a model and opens its engine, which borrows `chosen`. `adjust` sets what the command fixes, whatever the
 * model's section says. On failure: NULL, with `err` set. */
rf_engine *rf_open_chosen_model(const rf_config *config, void (*adjust)(rf_engine_config *engine), rf_config *chosen,
                                rf_error *err);

/* For a model from the catalog that is not downloaded. It only warns, since the estimate may be wrong. */
void rf_warn_if_too_large(const rf_engine_config *engine);

/* If `err` is the failure to download the catalog's entry `name`, adds the next entry that fits this machine to its
 * message. `name` may be NULL. */
void rf_offer_next_entry(const char *name, const rf_engine_config *engine, rf_error *err);
