/* lease.c: requests' holds on a registry's models, and the queue in which they wait for one. */
#include "launch/registry_internal.h"

rf_model *rf_entry_open_files(rf_registry_entry *entry, rf_error *err)
{
    pthread_mutex_lock(&entry->files_lock);
    if (!entry->model)
        entry->model = rf_instance_open_model(&entry->config, entry->card.path.text, err);
    rf_model *model = entry->model;
    entry->n_file_users += model != NULL;
    pthread_mutex_unlock(&entry->files_lock);
    return model;
}

void rf_entry_close_files(rf_registry_entry *entry)
{
    pthread_mutex_lock(&entry->files_lock);
    if (--entry->n_file_users == 0) {
        rf_model_close(entry->model);
        entry->model = NULL;
    }
    pthread_mutex_unlock(&entry->files_lock);
}

/* The queue */

static rf_registry_entry *entry_of(const rf_held_lease *held)
{
    return &held->registry->entries[held->lease.index];
}

/* The link that points to `held`; with NULL, the end of the queue. */
static rf_held_lease **link_to(rf_registry *registry, const rf_held_lease *held)
{
    rf_held_lease **link = &registry->waiters;
    while (*link != held)
        link = &(*link)->next;
    return link;
}

static void leave_queue(rf_held_lease *held)
{
    *link_to(held->registry, held) = held->next;
    held->is_waiting = false;
    rf_worker_wake(&held->registry->loader);
}

void rf_waiters_grant(rf_registry *registry)
{
    for (rf_held_lease *held = registry->waiters; held; held = held->next) {
        rf_registry_entry *entry = entry_of(held);
        if (!entry->engine || entry == registry->draining)
            continue;
        held->granted = entry->engine;
        entry->n_users++;
        entry->last_used_ms = rf_now_ms();
        leave_queue(held);
    }
}

void rf_waiters_fail(rf_registry *registry, const rf_registry_entry *entry, const rf_error *failure)
{
    for (rf_held_lease *held = registry->waiters; held; held = held->next)
        if (entry_of(held) == entry) {
            held->failure = *failure;
            leave_queue(held);
        }
}

int rf_waiters_count(const rf_registry *registry, const rf_registry_entry *entry)
{
    int n = 0;
    for (const rf_held_lease *held = registry->waiters; held; held = held->next)
        n += entry_of(held) == entry;
    return n;
}

/* Leases */

rf_lease *rf_registry_lease(rf_registry *registry, rf_str name, rf_error *err)
{
    int index = rf_registry_find(registry, name);
    index = RF_MAX(index, 0);
    rf_registry_entry *entry = &registry->entries[index];
    rf_held_lease *held = rf_alloc(1, sizeof *held, err);
    if (!held)
        return NULL;
    const rf_model *model = registry->shared ? rf_entry_open_files(entry, err) : NULL;
    if (registry->shared && !model) {
        rf_error cause = *err;
        rf_error_set(err, RF_ERR_IO, "%.128s cannot be opened: %.600s", entry->name, cause.message);
        free(held);
        return NULL;
    }
    held->registry = registry;
    held->keep_alive_s = NAN;
    held->lease = (rf_lease){
        .name = entry->name,
        .index = index,
        .model = model,
        .tokenizer = model ? model->tokenizer : NULL,
        .n_context = rf_registry_state(registry, index).n_context,
        .config = &entry->config,
        .defaults = &entry->offer->defaults,
    };
    return &held->lease;
}

bool rf_lease_load(rf_lease *lease, double timeout_ms, rf_error *err)
{
    rf_held_lease *held = (rf_held_lease *)lease;
    rf_registry *registry = held->registry;
    double deadline_ms = rf_deadline(timeout_ms);
    rf_worker_lock(&registry->loader);
    if (!held->granted && !held->is_waiting && !held->failure.code) {
        *link_to(registry, NULL) = held;
        held->is_waiting = true;
        rf_waiters_grant(registry);
        rf_worker_wake(&registry->loader);
    }
    while (held->is_waiting && rf_worker_wait(&registry->loader, deadline_ms))
        continue;
    lease->engine = held->granted;
    if (lease->engine && lease->model)
        lease->n_context = entry_of(held)->n_context;
    bool has_failed = held->failure.code != RF_OK;
    rf_worker_unlock(&registry->loader);
    if (has_failed)
        *err = held->failure;
    return !has_failed;
}

void rf_lease_keep_alive(rf_lease *lease, double seconds)
{
    ((rf_held_lease *)lease)->keep_alive_s = seconds;
}

void rf_lease_release(rf_lease *lease)
{
    rf_held_lease *held = (rf_held_lease *)lease;
    if (!held)
        return;
    rf_registry *registry = held->registry;
    rf_registry_entry *entry = entry_of(held);
    bool sets_keep_alive = lease->model && !isnan(held->keep_alive_s);
    rf_worker_lock(&registry->loader);
    if (held->is_waiting)
        leave_queue(held);
    entry->n_users -= held->granted != NULL;
    if (sets_keep_alive)
        entry->keep_alive_s = held->keep_alive_s;
    if (held->granted || sets_keep_alive)
        entry->last_used_ms = rf_now_ms();
    rf_worker_wake(&registry->loader);
    rf_worker_unlock(&registry->loader);
    if (lease->model)
        rf_entry_close_files(entry);
    free(held);
}

rf_engine *rf_registry_pin(rf_registry *registry, int index)
{
    rf_registry_entry *entry = &registry->entries[index];
    rf_worker_lock(&registry->loader);
    rf_engine *engine = entry->engine;
    entry->n_pins += engine != NULL;
    rf_worker_unlock(&registry->loader);
    return engine;
}

void rf_registry_unpin(rf_registry *registry, int index)
{
    rf_worker_lock(&registry->loader);
    registry->entries[index].n_pins--;
    rf_worker_wake(&registry->loader);
    rf_worker_unlock(&registry->loader);
}
