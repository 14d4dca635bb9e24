/* memory_estimate.h: the memory plans of a model's devices, for a given placement and under the user's settings. */
#pragma once

#include "engine/devices.h"
#include "engine/memory_plan.h"
#include "model/sequence.h"

typedef struct {
    const rf_devices *devices;
    const rf_engine_config *config;
    const rf_model *model; /* only its config and those of its draft heads are used, so it needs no weights */
    const rf_weight_sizes *on_device, *on_host; /* the second only if the devices have a host */
    size_t embedder_bytes;                      /* already taken from the free memory, but it counts toward --vram */
    size_t scorer_bytes, swapped_scorer_bytes, draft_bytes; /* as in rf_memory_needs */
    int scorer_device;
    size_t free_bytes[RF_MAX_GPUS], host_free_bytes;
} rf_memory_estimate;

/* Fills in the estimate's sizes from its model's files, using `storage`. */
void rf_memory_estimate_weigh(rf_memory_estimate *estimate, rf_weight_sizes storage[2]);

/* Fills in its free memory with what is free now. */
void rf_memory_estimate_measure(rf_memory_estimate *estimate);

int rf_count_most_stages(const rf_model *model);

/* One way to load a model. */
typedef struct {
    rf_placement placement; /* its stages need only their back ends, since the plan divides the layers */
    rf_kv_type k_type, v_type;
    int n_context;      /* 0: the largest that fits */
    int streaming_rows; /* the prefill step, if it has matrices on the host */
} rf_load_choice;

typedef struct {
    rf_placement placement;
    rf_kv_pool_layout layout;
    rf_memory_plan stages[RF_MAX_GPUS]; /* they agree on the context, the step, the pages and the slots */
    size_t host_bytes;
    rf_token_traffic traffic;
    bool has_wanted_context;
} rf_load_plan;

/* Fails if the choice does not fit the devices; the host's memory is not checked. `err` may be NULL. */
bool rf_memory_estimate_plan(rf_load_plan *plan, const rf_memory_estimate *estimate, const rf_load_choice *choice,
                             rf_error *err);

/* The last stage's plan, and its back end. */
static inline const rf_memory_plan *rf_main_plan(const rf_load_plan *plan)
{
    return &plan->stages[plan->placement.n_stages - 1];
}

static inline rf_backend *rf_main_backend(const rf_load_plan *plan)
{
    return plan->placement.stages[plan->placement.n_stages - 1].be;
}
