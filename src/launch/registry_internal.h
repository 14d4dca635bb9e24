/* registry_internal.h: the inside of a registry, which registry.c, lease.c and loader.c share.
 *
 * A request whose model is not ready waits in one line. The loader's thread serves that line in order, and a load
 * serves all who wait for that model. To make room it unloads idle models, LRU first. If none is idle, one is drained:
 * its new requests wait in the queue too, so that a busy model cannot starve another. */
#pragma once

#include "engine/local.h"
#include "launch/registry.h"
#include "os/thread.h"

typedef struct {
    /* These do not change once the registry is open. */
    const rf_offer *offer;
    rf_engine_config config;
    char name[RF_MAX_PATH];
    double usual_keep_alive_s; /* what each load starts with */
    rf_model_card card;

    pthread_mutex_t files_lock; /* guards these two */
    rf_model *model;            /* open while any lease or the engine uses it */
    int n_file_users;

    /* The rest are guarded by the loader's lock. */
    rf_engine *engine; /* NULL unless it is loaded */
    bool is_loading;
    int n_users, n_pins; /* leases that have the engine, and rf_registry_pin's */
    int n_context;
    size_t memory_bytes, host_bytes;
    rf_kv_type k_type, v_type;
    double last_used_ms, keep_alive_s;
} rf_registry_entry;

typedef struct rf_held_lease {
    rf_lease lease;
    rf_registry *registry;
    double keep_alive_s; /* NAN unless the request has set it */

    /* Guarded by the loader's lock, until the lease has left the queue. */
    struct rf_held_lease *next;
    bool is_waiting;
    rf_engine *granted;
    rf_error failure;
} rf_held_lease;

struct rf_registry {
    rf_registry_entry *entries;
    int n_entries, max_loaded;
    rf_shared_engine *shared; /* NULL unless the models run here */
    rf_engine *shared_engine; /* that, or else the one entry's engine, inside multipass/ */

    rf_worker loader;
    rf_held_lease *waiters; /* oldest first */
    rf_registry_entry *draining;
};

/* Each open that succeeds needs a close. Do not hold the loader's lock. On failure: NULL, with `err` set. */
rf_model *rf_entry_open_files(rf_registry_entry *entry, rf_error *err);
void rf_entry_close_files(rf_registry_entry *entry);

/* The rest need the loader's lock. */

/* Gives their engines to the leases in the queue whose models are loaded and not draining. */
void rf_waiters_grant(rf_registry *registry);
void rf_waiters_fail(rf_registry *registry, const rf_registry_entry *entry, const rf_error *failure);
int rf_waiters_count(const rf_registry *registry, const rf_registry_entry *entry);

/* Releases the lock while it works. It gives up, and succeeds, if nobody wants the model any more while it waits for
 * memory. Only the loader's thread may call it once that runs. */
bool rf_loader_load(rf_registry *registry, rf_registry_entry *entry, rf_error *err);

void *rf_loader_run(void *registry); /* the thread's function, which takes the lock itself */
