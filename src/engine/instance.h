/* instance.h: one loaded model, with its KV pool, prefix cache, proposers, planner and scheduler. */
#pragma once

#include "backend/pinned.h"
#include "engine/memory_estimate.h"
#include "engine/runtime.h"
#include "engine/scheduler.h"

/* Read the fields freely. */
typedef struct rf_instance {
    rf_runtime *runtime;            /* borrowed */
    const rf_engine_config *config; /* borrowed */
    rf_model *model;                /* borrowed */
    rf_target target;
    rf_load_plan plan;
    rf_memory_plan memory; /* the plan of its last stage, with the scorer as it is loaded */
    rf_generator *generator;
    rf_proposers proposers;
    rf_planner *planner;
    rf_scheduler scheduler;   /* it borrows the KV pool, the cache and the runner, which the instance owns */
    rf_pinned logits;         /* the scheduler's */
    struct rf_instance *next; /* in the runtime's list */
} rf_instance;

/* Opens the model at `path`, with the template and vision encoder that `config` gives it. On failure: NULL, with `err`
 * set. */
rf_model *rf_instance_open_model(const rf_engine_config *config, const char *path, rf_error *err);

/* Starts from {0}. Opens the files of the model's proposers, and takes none of the device's memory. It downloads them
 * only if the runtime has not started. */
bool rf_instance_open(rf_instance *instance, rf_runtime *runtime, rf_model *model, const rf_engine_config *config,
                      rf_error *err);

/* Whether a planned instance fits beside those that are loaded. Only for the thread that posts exclusive work. */
bool rf_instance_fits(const rf_instance *instance);

/* The rest are exclusive work (runtime.h). */

/* Plans the device's memory as if no other model were loaded. Fails if the model does not fit even so. */
bool rf_instance_plan(rf_instance *instance, rf_error *err);

/* Loads a model that fits, and the runtime's scorer if that is not loaded. */
bool rf_instance_load(rf_instance *instance, rf_error *err);

/* Saves the cache and frees everything, also after a failure. It must have no job. The model is left as it was. */
void rf_instance_close(rf_instance *instance);
