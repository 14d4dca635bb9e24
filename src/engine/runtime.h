/* runtime.h: what an engine has whether or not it runs a model: the device, the scorer, and the engine's thread. */
#pragma once

#include "engine/devices.h"
#include "engine/queue.h"

typedef struct rf_runtime {
    rf_devices devices;
    rf_backend *be; /* the main one */
    rf_scorer *scorer;
    rf_embedder *embedder;          /* or NULL */
    rf_error missing[RF_N_SIGNALS]; /* why a signal's model could not be fetched */
    size_t scorer_bytes;            /* rf_scorer_bytes, for any thread */
    int scorer_device;
    bool has_loaded_scorer;
    rf_scorer_memory scorer_memory; /* a swapped scorer is loaded only while it scores, in the models' scratch */
    size_t free_bytes[RF_MAX_GPUS]; /* each device's, without the scorer or any model; 0 until a model is planned */
    struct rf_instance *instances;  /* the models that are loaded; borrowed. Only exclusive work changes the list. */
    rf_queue queue;
    rf_error loss; /* RF_OK until the back end is lost */
} rf_runtime;

/* Takes ownership of `be`, and opens the other devices. From then on, call rf_runtime_stop and rf_runtime_close
 * whatever fails. */
bool rf_runtime_init(rf_runtime *runtime, rf_backend *be, const rf_engine_config *config, rf_error *err);

/* Downloads and opens the scorer's files, and takes none of the device's memory. */
bool rf_runtime_open_scorer(rf_runtime *runtime, const rf_engine_config *config, rf_error *err);

/* Downloads and loads the embedding model, if there is one. Do this before planning memory, since it stays loaded. */
bool rf_runtime_load_embedder(rf_runtime *runtime, const rf_engine_config *config, rf_error *err);

/* Loads the scorer's models, and warns of those that it must do without. A later call only changes their memory. */
void rf_runtime_load_scorer(rf_runtime *runtime, rf_scorer_memory memory);

/* A planner over the loaded scorer, for the model with this fingerprint. On failure: NULL, with `err` set. */
rf_planner *rf_runtime_new_planner(rf_runtime *runtime, const rf_engine_config *config, uint64_t fingerprint,
                                   rf_error *err);

/* Starts the engine's thread. From then on only that thread may use the back end. */
bool rf_runtime_start(rf_runtime *runtime, rf_error *err);

/* Runs the work with the back end to itself: on the engine's thread, or on this one if that has not started. */
void rf_runtime_run_exclusive(rf_runtime *runtime, void (*run)(void *context), void *context);

static inline bool rf_runtime_has_started(const rf_runtime *runtime)
{
    return runtime->queue.worker.is_running;
}

/* Waits for the remaining requests to end, and stops the thread. */
void rf_runtime_stop(rf_runtime *runtime);

/* Closes the scorer and the back end, so free the models first. */
void rf_runtime_close(rf_runtime *runtime);

/* rf_score for a request's thread: the engine's thread runs the model steps among its other work. */
rf_scores *rf_runtime_score(rf_runtime *runtime, rf_score_job job, rf_error *err);

/* The same, but with `wanted` as for rf_engine_score in place of the job's `progress`. */
rf_scores *rf_runtime_score_while(rf_runtime *runtime, rf_score_job job, bool (*wanted)(void *context), void *context,
                                  rf_error *err);

/* Adapts such a `wanted`, which may be NULL, to a `progress` callback whose context is an rf_caller. */
typedef struct {
    bool (*wanted)(void *context);
    void *context;
} rf_caller;

bool rf_caller_wants(void *caller, double share_done);
