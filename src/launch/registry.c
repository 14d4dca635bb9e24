/* registry.c: finds and names a registry's models, and lists them. */
#include <stdio.h>
#include <time.h>

#include "base/log.h"
#include "hub/hub.h"
#include "launch/launch.h"
#include "launch/registry_internal.h"
#include "multipass/multipass.h"

static bool is_name(rf_str name, const char *other)
{
    return name.n && other && name.n == strlen(other) && strncasecmp(name.p, other, name.n) == 0;
}

bool rf_names_next(const char **list, rf_str *item)
{
    while (*list && **list) {
        size_t n_bytes = strcspn(*list, ",");
        *item = rf_str_trim((rf_str){*list, n_bytes});
        *list += n_bytes + strspn(*list + n_bytes, ",");
        if (item->n)
            return true;
    }
    return false;
}

static bool is_alias(rf_str name, const char *aliases)
{
    for (rf_str alias; rf_names_next(&aliases, &alias);)
        if (name.n && alias.n == name.n && strncasecmp(alias.p, name.p, name.n) == 0)
            return true;
    return false;
}

/* As in llama-server, a model is listed under the first of its aliases in alphabetical order. */
static rf_str offered_name(const rf_offer *offer, const char *own_name)
{
    const char *aliases = offer->alias;
    rf_str first = {0};
    for (rf_str alias; rf_names_next(&aliases, &alias);) {
        int order = first.n ? memcmp(alias.p, first.p, RF_MIN(alias.n, first.n)) : -1;
        if (order < 0 || (order == 0 && alias.n < first.n))
            first = alias;
    }
    return first.n ? first : rf_cstr(own_name);
}

static int find_by_name(const rf_registry *registry, rf_str name)
{
    for (int i = 0; i < registry->n_entries; i++)
        if (is_name(name, registry->entries[i].name))
            return i;
    return -1;
}

static int find_exactly(const rf_registry *registry, rf_str name)
{
    int index = find_by_name(registry, name);
    for (int i = 0; index < 0 && i < registry->n_entries; i++)
        if (is_alias(name, registry->entries[i].offer->alias))
            index = i;
    for (int i = 0; index < 0 && i < registry->n_entries; i++) {
        const rf_registry_entry *entry = &registry->entries[i];
        if (is_name(name, entry->config.model) || is_name(name, rf_path_name(entry->card.path.text)))
            index = i;
    }
    return index;
}

int rf_registry_find(const rf_registry *registry, rf_str name)
{
    int index = find_exactly(registry, name);
    if (index < 0 && rf_str_ends(name, ":latest"))
        index = find_exactly(registry, rf_str_slice(name, 0, name.n - strlen(":latest")));
    return index;
}

int rf_registry_count(const rf_registry *registry)
{
    return registry->n_entries;
}

rf_engine *rf_registry_shared_engine(rf_registry *registry)
{
    return registry->shared_engine;
}

rf_model_state rf_registry_state(rf_registry *registry, int index)
{
    const rf_registry_entry *entry = &registry->entries[index];
    rf_worker_lock(&registry->loader);
    double idle_s = entry->n_users ? 0 : (rf_now_ms() - entry->last_used_ms) / 1e3;
    rf_model_state state = {
        .name = entry->name,
        .aliases = entry->offer->alias,
        .tags = entry->offer->tags,
        .config = &entry->config,
        .card = registry->shared ? &entry->card : NULL,
        .n_context = entry->n_context,
        .is_loaded = entry->engine != NULL,
        .is_loading = entry->is_loading,
        .memory_bytes = entry->engine ? entry->memory_bytes : 0,
        .host_bytes = entry->engine ? entry->host_bytes : 0,
        .k_type = entry->engine ? entry->k_type : entry->config.k_type,
        .v_type = entry->engine ? entry->v_type : entry->config.v_type,
        .on_gpu = registry->shared && registry->shared->runtime.be->on_gpu,
        .n_requests = entry->n_users + rf_waiters_count(registry, entry),
        .idle_s = idle_s,
    };
    if (entry->engine && entry->keep_alive_s >= 0)
        state.expires_s = time(NULL) + (long long)ceil(fmin(entry->keep_alive_s - idle_s, INT_MAX));
    rf_worker_unlock(&registry->loader);
    if (!registry->shared)
        state.n_context = rf_engine_status_get(registry->shared_engine).n_context;
    return state;
}

/* Opening */

static rf_registry_entry *add_entry(rf_registry *registry, const rf_offer *offer, rf_str name)
{
    rf_registry_entry *entry = &registry->entries[registry->n_entries++];
    *entry = (rf_registry_entry){offer, offer->engine, .keep_alive_s = -1};
    snprintf(entry->name, sizeof entry->name, "%.*s", RF_STR_ARG(name));
    pthread_mutex_init(&entry->files_lock, NULL);
    return entry;
}

/* A model that was asked for is downloaded now, with its draft head, since no request may start a download. */
static rf_model *open_offer(const rf_offer *offer, bool is_default, rf_error *err)
{
    const rf_engine_config *config = &offer->engine;
    if (offer->found_at)
        return rf_instance_open_model(config, offer->found_at, err);
    rf_path path, head;
    rf_model *model = rf_hub_resolve(config->model, &path, err) ? rf_instance_open_model(config, path.text, err) : NULL;
    bool wants_head = config->speculation.head && config->speculation.mode != RF_SPECULATE_OFF;
    rf_hub_options as_head = {RF_ROLE_DRAFT_HEAD, .target_path = path.text};
    rf_error problem;
    if (model && wants_head && !is_default && !rf_hub_resolve_with(config->speculation.head, as_head, &head, &problem))
        rf_warn("%s will have no draft head: %s", model->name, problem.message);
    return model;
}

/* Sets `name` to {0} if the registry already has this model under the same name. */
static bool choose_name(const rf_registry *registry, const rf_offer *offer, const rf_model *model, rf_str *name,
                        rf_error *err)
{
    *name = offered_name(offer, model->name);
    int twin = find_by_name(registry, *name);
    if (twin >= 0 && registry->entries[twin].card.fingerprint == model->fingerprint)
        *name = (rf_str){0};
    else if (twin >= 0)
        *name = rf_cstr(offer->engine.model);
    if (name->p && find_by_name(registry, *name) >= 0)
        return rf_fail(err, RF_ERR_INPUT, "two models are named %.*s; give one a section of its own in the config file",
                       RF_STR_ARG(*name));
    return true;
}

static bool is_offered(const rf_registry *registry, const char *path)
{
    for (int i = 0; i < registry->n_entries; i++)
        if (strcmp(registry->entries[i].card.path.text, path) == 0)
            return true;
    return false;
}

/* The first model that is added keeps its files open, for its load. */
static bool add_offer(rf_registry *registry, const rf_offer *offer, rf_error *err)
{
    if (offer->found_at && is_offered(registry, offer->found_at))
        return true;
    bool is_default = registry->n_entries == 0;
    rf_model *model = open_offer(offer, is_default, err);
    rf_str name = {0};
    bool ok = model && choose_name(registry, offer, model, &name, err);
    if (ok && offer->found_at && !model->tpl) {
        *err = model->template_problem;
        ok = false;
    }
    if (ok && name.p) {
        rf_registry_entry *entry = add_entry(registry, offer, name);
        rf_model_card_fill(&entry->card, model);
        int n_asked = offer->engine.n_context;
        entry->n_context = n_asked ? RF_MIN(n_asked, entry->card.n_context) : entry->card.n_context;
        if (is_default) {
            entry->model = model;
            entry->n_file_users = 1;
            return true;
        }
    }
    rf_model_close(model);
    return ok;
}

static bool add_offers(rf_registry *registry, const rf_registry_config *config, rf_error *err)
{
    for (const rf_offer *offer = config->offers; offer < config->offers + config->n_offers; offer++) {
        if (add_offer(registry, offer, err))
            continue;
        if (!offer->found_at || err->code == RF_ERR_MEMORY)
            return false;
        if (offer->explains_absence)
            rf_warn("%s is not offered: %s", offer->engine.model, err->message);
    }
    if (!registry->n_entries)
        return rf_fail(err, RF_ERR_INPUT, "none of the models can answer a chat; name another with --model");
    return true;
}

static void settle_entries(rf_registry *registry)
{
    enum { DEFAULT_KEEP_ALIVE_S = 300 };
    int n_entries = registry->n_entries;
    for (rf_registry_entry *entry = registry->entries; entry < registry->entries + n_entries; entry++) {
        entry->config.n_sharers = RF_MIN(n_entries, registry->max_loaded);
        entry->usual_keep_alive_s = entry->offer->keep_alive_s;
        if (isnan(entry->usual_keep_alive_s))
            entry->usual_keep_alive_s = n_entries > 1 ? DEFAULT_KEEP_ALIVE_S : -1;
    }
    if (n_entries == 1)
        return;
    rf_buf others = {0};
    for (int i = 1; i < n_entries; i++)
        rf_buf_printf(&others, "%s%s", i > 1 ? ", " : "", registry->entries[i].name);
    rf_log("the default model is %s; these are loaded when a request names them: %s", registry->entries[0].name,
           rf_buf_str(&others).p);
    rf_buf_free(&others);
}

static bool start_local(rf_registry *registry, rf_error *err)
{
    rf_registry_entry *first = registry->entries;
    const rf_engine_config *config = &first->config;
    rf_backend *be = rf_backend_open(config->device, config->n_threads, err);
    registry->shared = be ? rf_shared_engine_open(be, config, err) : NULL;
    if (!registry->shared)
        return false;
    registry->shared_engine = rf_multipass_open(&registry->shared->engine, NULL, config, err);
    if (!registry->shared_engine)
        return false;
    rf_worker_lock(&registry->loader);
    bool ok = rf_loader_load(registry, first, err);
    rf_worker_unlock(&registry->loader);
    return ok && rf_worker_start(&registry->loader, rf_loader_run, registry, err);
}

static bool open_local(rf_registry *registry, const rf_registry_config *config, rf_error *err)
{
    bool ok = add_offers(registry, config, err);
    if (ok)
        settle_entries(registry);
    ok = ok && start_local(registry, err);
    if (registry->n_entries)
        rf_entry_close_files(registry->entries);
    return ok;
}

static bool open_modelless(rf_registry *registry, const rf_offer *offer, rf_error *err)
{
    rf_engine *engine = registry->shared_engine = rf_engine_open(&offer->engine, err);
    if (engine)
        add_entry(registry, offer, offered_name(offer, rf_engine_status_get(engine).name))->engine = engine;
    return engine != NULL;
}

rf_registry *rf_registry_open(const rf_registry_config *config, rf_error *err)
{
    rf_registry *registry = rf_alloc(1, sizeof *registry, err);
    if (!registry)
        return NULL;
    rf_worker_init(&registry->loader);
    registry->max_loaded = config->max_loaded ? config->max_loaded : config->n_offers;
    registry->entries = rf_alloc(config->n_offers, sizeof *registry->entries, err);
    const rf_offer *first = config->offers;
    if (registry->entries &&
        (first->engine.model ? open_local(registry, config, err) : open_modelless(registry, first, err)))
        return registry;
    rf_registry_close(registry);
    return NULL;
}

void rf_registry_close(rf_registry *registry)
{
    if (!registry)
        return;
    rf_worker_close(&registry->loader);
    for (rf_registry_entry *entry = registry->entries; entry < registry->entries + registry->n_entries; entry++) {
        if (entry->engine && entry->engine != registry->shared_engine) {
            rf_engine_close(entry->engine);
            rf_entry_close_files(entry);
        }
        pthread_mutex_destroy(&entry->files_lock);
    }
    rf_engine_close(registry->shared_engine);
    free(registry->entries);
    free(registry);
}
