/* loader.c: the thread that loads and unloads a registry's models. */

#include "base/log.h"
#include "launch/registry_internal.h"
#include "multipass/multipass.h"
#include "os/pages.h"
#include "tune/saved_rates.h"

static void unload(rf_registry *registry, rf_registry_entry *entry)
{
    rf_engine *engine = entry->engine;
    entry->engine = NULL;
    if (registry->draining == entry)
        registry->draining = NULL;
    while (entry->n_pins)
        rf_worker_wait(&registry->loader, INFINITY);
    rf_worker_unlock(&registry->loader);
    rf_engine_close(engine);
    rf_entry_close_files(entry);
    rf_heap_trim(); /* a tokenizer and a cache are many small blocks, which malloc would otherwise keep */
    rf_worker_lock(&registry->loader);
}

static int count_loaded(const rf_registry *registry)
{
    int n = 0;
    for (int i = 0; i < registry->n_entries; i++)
        n += registry->entries[i].engine != NULL;
    return n;
}

/* The loaded model to unload first: an idle one before one in use, and then LRU. */
static rf_registry_entry *choose_victim(rf_registry *registry)
{
    rf_registry_entry *victim = NULL;
    for (rf_registry_entry *entry = registry->entries; entry < registry->entries + registry->n_entries; entry++) {
        if (!entry->engine)
            continue;
        bool are_alike = victim && !entry->n_users == !victim->n_users;
        if (!victim || (are_alike ? entry->last_used_ms < victim->last_used_ms : !entry->n_users))
            victim = entry;
    }
    return victim;
}

/* Unloads models until `instance` fits. Returns false if nobody wants it any more. */
static bool make_room(rf_registry *registry, const rf_registry_entry *entry, const rf_instance *instance)
{
    bool is_wanted = true;
    while (count_loaded(registry) >= registry->max_loaded || !rf_instance_fits(instance)) {
        is_wanted = rf_waiters_count(registry, entry) > 0;
        if (!is_wanted)
            break;
        rf_registry_entry *victim = choose_victim(registry);
        if (!victim->n_users) {
            rf_log("unloading %s, to make room for %s", victim->name, entry->name);
            unload(registry, victim);
            continue;
        }
        if (!registry->draining) {
            rf_log("%s waits for the requests to %s to end", entry->name, victim->name);
            registry->draining = victim;
        }
        rf_worker_wait(&registry->loader, INFINITY);
    }
    registry->draining = NULL;
    rf_waiters_grant(registry);
    return is_wanted;
}

/* Takes ownership of `local`. On failure: NULL, with `err` set. */
static rf_engine *start_engine(rf_registry *registry, rf_local_engine *local, rf_error *err)
{
    if (rf_local_engine_load(local, rf_tuning_apply, err))
        return rf_multipass_open(&local->engine, registry->shared_engine, local->instance.config, err);
    rf_engine_close(&local->engine);
    return NULL;
}

bool rf_loader_load(rf_registry *registry, rf_registry_entry *entry, rf_error *err)
{
    rf_worker *loader = &registry->loader;
    entry->is_loading = true;
    rf_worker_unlock(loader);
    rf_model *model = rf_entry_open_files(entry, err);
    rf_local_engine *local = model ? rf_local_engine_plan(registry->shared, model, &entry->config, err) : NULL;

    rf_worker_lock(loader);
    bool is_abandoned = local && !make_room(registry, entry, &local->instance);
    rf_worker_unlock(loader);

    rf_engine *engine = NULL;
    if (is_abandoned)
        rf_engine_close(&local->engine);
    else if (local)
        engine = start_engine(registry, local, err);
    if (model && !engine)
        rf_entry_close_files(entry);

    rf_worker_lock(loader);
    entry->is_loading = false;
    if (!engine)
        return is_abandoned;
    entry->engine = engine;
    entry->n_context = local->instance.memory.n_context;
    const rf_load_plan *plan = &local->instance.plan;
    entry->memory_bytes = 0;
    for (int stage = 0; stage < plan->placement.n_stages; stage++)
        entry->memory_bytes += rf_memory_plan_own_bytes(&plan->stages[stage]);
    entry->host_bytes = plan->host_bytes;
    entry->k_type = plan->layout.k_type;
    entry->v_type = plan->layout.v_type;
    entry->last_used_ms = rf_now_ms();
    entry->keep_alive_s = entry->usual_keep_alive_s;
    rf_waiters_grant(registry);
    return true;
}

static void serve_oldest_waiter(rf_registry *registry)
{
    rf_registry_entry *entry = &registry->entries[registry->waiters->lease.index];
    rf_log("loading %s", entry->name);
    double start_ms = rf_now_ms();
    rf_error cause, failure;
    if (rf_loader_load(registry, entry, &cause)) {
        if (entry->engine)
            rf_log("loaded %s in %.1f s", entry->name, (rf_now_ms() - start_ms) / 1e3);
        return;
    }
    rf_error_set(&failure, RF_ERR_IO, "%.128s cannot be loaded: %.600s", entry->name, cause.message);
    rf_warn("%s", failure.message);
    rf_waiters_fail(registry, entry, &failure);
}

static double expiry_ms(const rf_registry_entry *entry)
{
    bool expires = entry->engine && !entry->n_users && entry->keep_alive_s >= 0;
    return expires ? entry->last_used_ms + entry->keep_alive_s * 1e3 : INFINITY;
}

static rf_registry_entry *next_to_expire(rf_registry *registry)
{
    rf_registry_entry *next = registry->entries;
    for (int i = 1; i < registry->n_entries; i++)
        if (expiry_ms(&registry->entries[i]) < expiry_ms(next))
            next = &registry->entries[i];
    return next;
}

void *rf_loader_run(void *context)
{
    enum { LONGEST_SLEEP_MS = 3600000 }; /* a client may ask for any keep-alive time */
    rf_registry *registry = context;
    rf_worker_lock(&registry->loader);
    while (!registry->loader.closing) {
        rf_registry_entry *idle = next_to_expire(registry);
        if (expiry_ms(idle) <= rf_now_ms()) {
            rf_log("unloading %s, which has been idle for its keep-alive time", idle->name);
            unload(registry, idle);
        } else if (registry->waiters) {
            serve_oldest_waiter(registry);
        } else {
            rf_worker_wait(&registry->loader, fmin(expiry_ms(idle), rf_deadline(LONGEST_SLEEP_MS)));
        }
    }
    rf_worker_unlock(&registry->loader);
    return NULL;
}
