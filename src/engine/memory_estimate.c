#include "engine/memory_estimate.h"

#include "base/macros.h"
#include "engine/interface.h"
#include "engine/vision_source.h"
#include "model/forward.h"
#include "model/vision/vision.h"

static size_t scratch_bytes(void *context, int n_rows, int n_context)
{
    const rf_memory_estimate *estimate = context;
    return rf_runner_bytes(estimate->model, estimate->be, n_rows, n_context);
}

static size_t q8_page_bytes(const rf_memory_estimate *estimate)
{
    rf_kv_pool_layout layout;
    bool ok =
        rf_kv_pool_layout_get_grouped(&layout, estimate->be, estimate->model, RF_KV_Q8_0, RF_KV_Q8_0, &(rf_error){0});
    return ok ? layout.page_bytes : 0;
}

bool rf_memory_estimate_plan(rf_memory_plan *plan, rf_kv_pool_layout *layout, rf_memory_estimate estimate,
                             rf_error *err)
{
    const rf_engine_config *config = estimate.config;
    rf_backend *be = estimate.be;
    int own_context = estimate.model->config.n_context;
    if (!rf_kv_pool_layout_get_grouped(layout, be, estimate.model, config->k_type, config->v_type, err))
        return false;
    rf_memory_needs needs = {
        .on_gpu = be->on_gpu,
        .drives_display = be->drives_display,
        .free_bytes = estimate.free_bytes ? estimate.free_bytes : be->available_bytes(be),
        .cap_bytes = config->vram_bytes - (config->vram_bytes && be->on_gpu ? estimate.embedder_bytes : 0),
        .cache_bytes = rf_engine_cache_ram_bytes(config),
        .weight_bytes = estimate.weight_bytes,
        .scorer_bytes = estimate.scorer_bytes,
        .draft_bytes = estimate.draft_bytes,
        .encoder_bytes = rf_model_sees(estimate.model) ? rf_vision_bytes_on(estimate.model->vision, be).pass_bytes : 0,
        .page_bytes = layout->page_bytes,
        .state_bytes = layout->state_bytes,
        .sliding = layout->sliding,
        .q8_page_bytes = q8_page_bytes(&estimate),
        .scratch_bytes = scratch_bytes,
        .context = &estimate,
        .prefill_rows = be->prefill_rows,
        .model_context = own_context,
        .n_context = RF_MIN(config->n_context, own_context),
        .n_parallel = RF_MAX(config->n_parallel, 1),
        .skip_park = config->skip_park,
        .n_sharers = config->n_sharers,
        .keeps_context = config->keeps_context,
    };
    return rf_memory_plan_make(plan, &needs, err);
}
