/* placement_plan.h: chooses where a model goes, and its cache type. In order of preference:
 *
 * 1. Whole on the GPUs, with the wanted context: in f16 before q8_0, and on one GPU before several.
 * 2. Whole on them, with a shorter context that is still enough to work in.
 * 3. With as little as possible on the host: routed experts or a share of each dense FFN first, and then whole layers.
 */
#pragma once

#include "engine/memory_estimate.h"
#include "engine/proposers.h"

/* Fails if nothing fits, or if what the user's flags ask for does not. */
bool rf_placement_plan(rf_load_plan *plan, const rf_memory_estimate *estimate, rf_error *err);

/* The same for a model that has its files. It fills in the estimate's sizes, and drops proposers until the context
 * fits. */
bool rf_plan_with_proposers(rf_load_plan *plan, rf_memory_estimate estimate, rf_proposers *proposers, rf_error *err);

/* Logs where the model is, and each device's memory. */
void rf_load_plan_log(const rf_load_plan *plan, const rf_model *model, const rf_engine_config *config);

/* Plans and places a model that is alone on the devices, for one sequence of `n_tokens`. It logs the plan unless the
 * model is whole on one device. */
bool rf_place_alone(rf_load_plan *plan, rf_model *model, const rf_devices *devices, const rf_engine_config *config,
                    int n_tokens, size_t draft_bytes, rf_error *err);
