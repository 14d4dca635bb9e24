#include "tune/recommend.h"

#include "base/macros.h"
#include "engine/placement_plan.h"
#include "engine/vision_source.h"
#include "model/draft/head.h"
#include "os/machine.h"

/* Compression handles prompts longer than the context, so beyond this a better model is worth more than more context.
 */
enum { ENOUGH_CONTEXT = 16384 };

/* One core decodes about a billion parameters at reading speed. With more cores than this, memory bandwidth limits. */
enum { MOST_USEFUL_CORES = 10 };

#define SCORING_SCRATCH_BYTES (32 * RF_MIB) /* small, since the scoring model's last layers are not loaded */

/* A desktop reads so much from host memory about 60 times a second. A model that needs more for a token is too slow to
 * propose. */
#define MOST_HOST_TRAFFIC_BYTES 8e8

static void note_plan(rf_recommendation *fit, const rf_load_plan *plan)
{
    fit->n_context = rf_main_plan(plan)->n_context;
    fit->host_bytes = rf_has_host_matrices(&plan->placement) ? plan->host_bytes : 0;
    fit->traffic = plan->traffic;
}

/* Plans with placeholder models that have only the catalog's sizes. */
static void plan_from_catalog(rf_recommendation *fit, rf_memory_estimate s)
{
    const rf_catalog_model *entry = fit->entry;
    rf_model target = {.config = entry->shape};
    rf_model mtp = {.config = rf_mtp_config(&entry->shape)};
    rf_model dflash = {.config = entry->checkpoint_shape};
    dflash.config.head = (rf_draft_head_config){RF_HEAD_DFLASH, dflash.config.n_layers, .reach = RF_EXACT_ROWS};
    target.draft_heads[RF_HEAD_MTP] = strcmp(entry->drafting, "mtp") == 0 ? &mtp : NULL;
    target.draft_heads[RF_HEAD_DFLASH] = entry->checkpoint.name ? &dflash : NULL;

    rf_weight_sizes sizes;
    rf_load_plan plan;
    rf_weight_sizes_estimate(&sizes, &entry->shape, entry->target.n_bytes, target.draft_heads[RF_HEAD_MTP]);
    sizes.last += entry->checkpoint.n_bytes;
    s.model = &target;
    s.on_device = s.on_host = &sizes;
    if (rf_placement_plan(&plan, &s, &(rf_error){0}))
        note_plan(fit, &plan);
}

/* Plans as `serve` would. Returns false if the model cannot be read. */
static bool plan_from_file(rf_recommendation *fit, rf_memory_estimate s)
{
    rf_error problem;
    rf_model *model = rf_model_open(fit->file.path.text, &problem);
    if (!model) {
        fit->file.problem = problem;
        return false;
    }
    rf_load_plan plan;
    rf_proposers proposers = {.stays_local = true};
    rf_vision_attach(model, &s.config->vision, &problem);
    rf_proposers_open(&proposers, model, s.config, NULL);
    fit->file.shape = model->config;
    fit->file.has_mtp = model->draft_heads[RF_HEAD_MTP] != NULL;
    s.model = model;
    if (rf_plan_with_proposers(&plan, s, &proposers, &problem))
        note_plan(fit, &plan);
    rf_proposers_close(&proposers);
    rf_model_close(model);
    return true;
}

/* Fills in the scorer's memory, from its files if they are downloaded. */
static void weigh_scorer(rf_memory_estimate *s, const rf_pin *scoring_model, bool is_downloaded)
{
    const rf_devices *devices = s->devices;
    rf_scorer *scorer = NULL;
    if (is_downloaded)
        scorer = rf_engine_open_scorer(s->config, devices->all[0], devices->host, true, (rf_error[RF_N_SIGNALS]){0},
                                       &(rf_error){0});
    s->swapped_scorer_bytes = scorer ? rf_scorer_swapped_bytes(scorer) : 0;
    s->scorer_bytes = scorer ? rf_scorer_bytes(scorer) : scoring_model->n_bytes + SCORING_SCRATCH_BYTES;
    s->scorer_device = rf_choose_scorer_device(devices, s->config, s->scorer_bytes);
    rf_scorer_close(scorer);
}

/* Inspects the cache, and adds what the pin lacks to `fit->n_missing_bytes`. */
static bool inspect(rf_recommendation *fit, const rf_pin *pin, rf_path *path, rf_local_copy *copy, rf_error *err)
{
    if (!rf_hub_inspect(pin, path, copy, err))
        return false;
    /* Another revision may have brought the same blobs, which then only need their links. */
    if (!copy->is_here && !copy->n_missing_bytes && rf_hub_resolve(pin->name, path, &(rf_error){0}))
        return rf_hub_inspect(pin, path, copy, err);
    fit->n_missing_bytes += copy->is_here ? 0 : copy->n_missing_bytes;
    return true;
}

bool rf_recommendation_assess(rf_recommendation *fit, const rf_catalog_model *entry, const rf_devices *devices,
                              const rf_engine_config *config, rf_error *err)
{
    const rf_pin *scoring_model = rf_catalog_pin(entry->drafter);
    rf_local_copy checkpoint = {0}, scoring = {0};
    rf_path checkpoint_path, scoring_path;
    *fit = (rf_recommendation){entry, .pin = rf_hub_pin_in_use(&entry->target)};
    if (!inspect(fit, fit->pin, &fit->file.path, &fit->file.copy, err))
        return false;
    if (entry->checkpoint.name && !inspect(fit, &entry->checkpoint, &checkpoint_path, &checkpoint, err))
        return false;
    if (scoring_model != &entry->target && !inspect(fit, scoring_model, &scoring_path, &scoring, err))
        return false;

    rf_engine_config own = *config;
    own.model = entry->target.name;
    rf_recommendation_complete(&own);
    rf_memory_estimate s = {devices, .config = &own};
    weigh_scorer(&s, scoring_model, fit->file.copy.is_here && (scoring.is_here || scoring_model == &entry->target));
    rf_memory_estimate_measure(&s);
    bool was_read = fit->file.copy.is_here && plan_from_file(fit, s);
    if (!was_read)
        plan_from_catalog(fit, s);
    fit->is_downloaded = was_read && (!entry->checkpoint.name || checkpoint.is_here);

    const rf_model_config *shape = was_read ? &fit->file.shape : &entry->shape;
    int n_cores = config->n_threads ? RF_MIN(config->n_threads, rf_machine_cores()) : rf_machine_cores();
    int enough_context = RF_MIN(config->n_context ? config->n_context : ENOUGH_CONTEXT, shape->n_context);
    bool is_fast = devices->all[0]->on_gpu ? fit->traffic.host_bytes <= MOST_HOST_TRAFFIC_BYTES
                                           : entry->active_billions <= RF_MIN(n_cores, MOST_USEFUL_CORES);
    fit->is_suitable = fit->n_context >= enough_context && is_fast;
    return true;
}

rf_recommendation *rf_recommendation_catalog(const rf_devices *devices, const rf_engine_config *config, rf_error *err)
{
    const rf_catalog *catalog = rf_catalog_get();
    rf_recommendation *fits = rf_alloc(catalog->n, sizeof *fits, err);
    for (size_t i = 0; fits && i < catalog->n; i++)
        if (!rf_recommendation_assess(&fits[i], &catalog->entries[i], devices, config, err)) {
            free(fits);
            return NULL;
        }
    return fits;
}

const rf_recommendation *rf_recommendation_best(const rf_recommendation *fits, uint64_t max_bytes)
{
    const rf_recommendation *smallest = NULL;
    for (const rf_recommendation *fit = fits; fit < fits + rf_catalog_get()->n; fit++) {
        bool is_usable = fit->n_context && !fit->file.problem.code && !fit->is_ruled_out;
        bool may_download = !fit->entry->only_by_name && fit->n_missing_bytes <= max_bytes;
        if (!is_usable || !(fit->is_downloaded || may_download))
            continue;
        if (fit->is_suitable || (fit->is_downloaded && fit->traffic.host_bytes <= MOST_HOST_TRAFFIC_BYTES))
            return fit;
        smallest = fit;
    }
    return smallest;
}

void rf_recommendation_rule_out(rf_recommendation *fits, const rf_catalog_model *failed)
{
    const rf_pin *failed_pin = &failed->target;
    const char *failed_hash = failed_pin->files[failed_pin->n_files - 1].sha256; /* the weights are listed last */
    for (rf_recommendation *fit = fits; fit < fits + rf_catalog_get()->n; fit++) {
        bool needs_same_file = strcmp(fit->pin->files[fit->pin->n_files - 1].sha256, failed_hash) == 0;
        if (!fit->is_downloaded && (fit->entry <= failed || needs_same_file))
            fit->is_ruled_out = true;
    }
}

void rf_recommendation_complete(rf_engine_config *config)
{
    const rf_catalog_model *entry = rf_hub_entry(config->model);
    if (entry && !config->plan.chosen)
        config->drafter = entry->drafter;
    if (entry && !config->speculation.head)
        config->speculation.head = entry->checkpoint.name;
}
