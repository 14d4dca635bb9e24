/* choose.h: the model for someone who has named none. */
#pragma once

#include "cli/config.h"

/* Copies the engine's settings. If they need a model and name none, it gives them the catalog's best for this machine,
 * downloaded. It asks before a large download, and where there is nobody to ask it does without one. Of an entry that
 * was named, it only warns if the download will not fit in memory. */
bool rf_choose_model(const rf_config *config, rf_engine_config *engine, rf_error *err);
