#include "engine/fit.h"

#include "base/machine.h"
#include "base/macros.h"
#include "engine/memory_plan.h"
#include "model/forward.h"

/* Compression serves longer prompts than the context, so a better model is worth more than room beyond this. */
enum { ENOUGH_CONTEXT = 16384 };

/* A core keeps about a billion parameters at reading speed, until the memory's bandwidth is spent. */
enum { MOST_USEFUL_CORES = 10 };

#define SCORING_SCRATCH_BYTES (256 * RF_MIB) /* with the reranker */

typedef struct {
    rf_backend *be;
    const rf_model_config *shape;
} sizing;

static size_t scratch_bytes(void *context, int n_rows, int n_context)
{
    const sizing *s = context;
    return rf_runner_bytes(&(rf_model){.config = *s->shape}, s->be, n_rows, n_context);
}

static int plan_context(sizing s, const rf_engine_config *config, size_t weight_bytes, size_t scorer_bytes)
{
    rf_error ignored;
    rf_store_layout layout;
    if (!rf_store_layout_get(&layout, s.be, &(rf_model){.config = *s.shape}, 0, config->k_type, config->v_type,
                             &ignored))
        return 0;
    rf_memory_needs needs = {
        .on_card = s.be->on_card,
        .free_bytes = s.be->available_bytes(s.be),
        .cap_bytes = config->vram_bytes,
        .weight_bytes = weight_bytes,
        .scorer_bytes = scorer_bytes,
        .page_bytes = layout.page_bytes,
        .state_bytes = layout.state_bytes,
        .scratch_bytes = scratch_bytes,
        .context = &s,
        .prefill_rows = s.be->prefill_rows,
        .model_context = s.shape->n_context,
        .n_context = RF_MIN(config->n_context, s.shape->n_context),
        .n_parallel = RF_MAX(config->n_parallel, 1),
        .skip_park = config->skip_park,
    };
    rf_memory_plan plan;
    return rf_memory_plan_make(&plan, &needs, &ignored) ? plan.n_context : 0;
}

/* Yields what the weights take on the back end, or 0 if they cannot be read. */
static size_t read_file(rf_fit *fit, rf_backend *be)
{
    rf_error problem;
    rf_model *model = rf_model_open(fit->file.path.text, &problem);
    if (!model) {
        fit->file.problem = problem;
        return 0;
    }
    fit->file.shape = model->config;
    size_t n_bytes = rf_model_bytes(model, be, (rf_placement){0});
    rf_model_close(model);
    return n_bytes;
}

/* Adds what a pin lacks to the fit's missing bytes. */
static bool look(rf_fit *fit, const rf_pin *pin, rf_path *path, rf_holding *holding, rf_error *err)
{
    if (!rf_hub_look(pin, path, holding, err))
        return false;
    /* Another revision may have brought the same blobs, which then only need their links. */
    if (!holding->is_here && !holding->n_missing_bytes && rf_hub_resolve(pin->name, path, &(rf_error){0}))
        return rf_hub_look(pin, path, holding, err);
    fit->n_missing_bytes += holding->is_here ? 0 : holding->n_missing_bytes;
    return true;
}

bool rf_fit_assess(rf_fit *fit, const rf_entry *entry, rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    const rf_pin *drafter = rf_catalog_pin(entry->drafter);
    rf_holding checkpoint = {.is_here = true};
    rf_path path;
    *fit = (rf_fit){.entry = entry};
    if (!look(fit, &entry->target, &fit->file.path, &fit->file.holding, err) ||
        (entry->checkpoint.name && !look(fit, &entry->checkpoint, &path, &checkpoint, err)) ||
        (drafter != &entry->target && !look(fit, drafter, &path, &(rf_holding){0}, err)))
        return false;

    size_t read_bytes = fit->file.holding.is_here ? read_file(fit, be) : 0;
    const rf_model_config *shape = read_bytes ? &fit->file.shape : &entry->shape;
    size_t weight_bytes = (read_bytes ? read_bytes : entry->target.n_bytes) + entry->checkpoint.n_bytes;
    fit->is_downloaded = read_bytes && checkpoint.is_here;
    fit->n_context = plan_context((sizing){be, shape}, config, weight_bytes, drafter->n_bytes + SCORING_SCRATCH_BYTES);

    int n_cores = config->n_threads ? RF_MIN(config->n_threads, rf_machine_cores()) : rf_machine_cores();
    int enough_context = RF_MIN(config->n_context ? config->n_context : ENOUGH_CONTEXT, shape->n_context);
    fit->suits = fit->n_context >= enough_context &&
                 (be->on_card || entry->active_billions <= RF_MIN(n_cores, MOST_USEFUL_CORES));
    return true;
}

rf_fit *rf_fit_catalog(rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    const rf_catalog *catalog = rf_catalog_get();
    rf_fit *fits = rf_alloc(catalog->n, sizeof *fits, err);
    for (size_t i = 0; fits && i < catalog->n; i++)
        if (!rf_fit_assess(&fits[i], &catalog->entries[i], be, config, err)) {
            free(fits);
            return NULL;
        }
    return fits;
}

const rf_fit *rf_fit_best(const rf_fit *fits, uint64_t max_bytes)
{
    const rf_fit *smallest = NULL;
    for (const rf_fit *fit = fits; fit < fits + rf_catalog_get()->n; fit++) {
        if (!fit->n_context || fit->file.problem.code || (!fit->is_downloaded && fit->n_missing_bytes > max_bytes))
            continue;
        if (fit->suits || fit->is_downloaded)
            return fit;
        smallest = fit;
    }
    return smallest;
}

void rf_fit_complete(rf_engine_config *config)
{
    const rf_entry *entry = rf_hub_entry(config->model);
    if (entry && !config->plan.chosen)
        config->drafter = entry->drafter;
}
