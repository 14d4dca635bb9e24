/* first_load.h: the self-test, run the first time that a model is loaded on a back end.
 *
 * What it found is kept as CACHE_DIR/checked/HASH.json, so that a failure is told at every load but costs time once. */
#pragma once

#include "model/model.h"

/* The model must be placed. The outcome goes to the log, and stops nothing: the limits suit only trained chat models.
 * With no `cache_dir` every load would be the first, so nothing is done. */
void rf_first_load_check(rf_model *model, const char *cache_dir);
