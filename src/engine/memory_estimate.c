#include "engine/memory_estimate.h"

#include <math.h>

#include "base/macros.h"
#include "engine/interface.h"
#include "engine/vision_source.h"
#include "model/forward.h"
#include "model/vision/vision.h"

void rf_memory_estimate_weigh(rf_memory_estimate *estimate, rf_weight_sizes storage[2])
{
    const rf_devices *devices = estimate->devices;
    rf_model_weight_sizes(&storage[0], estimate->model, devices->all[0], (rf_placement){0});
    if (devices->host)
        rf_model_weight_sizes(&storage[1], estimate->model, devices->host, (rf_placement){0});
    estimate->on_device = &storage[0];
    estimate->on_host = &storage[1];
}

void rf_memory_estimate_measure(rf_memory_estimate *estimate)
{
    const rf_devices *devices = estimate->devices;
    for (int i = 0; i < devices->n; i++)
        estimate->free_bytes[i] = devices->all[i]->available_bytes(devices->all[i]);
    if (devices->host)
        estimate->host_free_bytes = devices->host->available_bytes(devices->host);
}

/* The context of one stage's `scratch_bytes`. */
typedef struct {
    const rf_model *model;
    rf_backend *be;
    rf_stream_sizes streams;
} stage_scratch;

static size_t scratch_bytes(void *context, int n_rows, int n_context)
{
    const stage_scratch *s = context;
    const rf_model_config *config = &s->model->config;
    return rf_runner_bytes(s->model, s->be, n_rows, n_context) + rf_runner_streaming_bytes(config, &s->streams, n_rows);
}

/* Takes memory that the plan cannot use out of both limits. */
static void set_aside(rf_memory_needs *needs, size_t from_free, size_t from_cap)
{
    needs->free_bytes -= RF_MIN(from_free, needs->free_bytes);
    if (needs->cap_bytes && needs->on_gpu)
        needs->cap_bytes -= RF_MIN(from_cap, needs->cap_bytes - 1);
}

/* A stage's needs, but for its weights and its part of the KV pool. */
static rf_memory_needs fixed_needs(const rf_memory_estimate *e, const rf_load_choice *choice, int stage,
                                   stage_scratch *scratch)
{
    const rf_engine_config *config = e->config;
    rf_backend *be = choice->placement.stages[stage].be;
    int device = rf_devices_find(e->devices, be), own_context = e->model->config.n_context;
    bool streams = choice->streaming_rows && e->on_device->can_stream;
    bool is_last = stage + 1 == choice->placement.n_stages;
    *scratch = (stage_scratch){e->model, .be = be};
    rf_memory_needs needs = {
        .on_gpu = be->on_gpu,
        .drives_display = be->drives_display,
        .free_bytes = e->free_bytes[device],
        .cap_bytes = config->vram_bytes,
        .cache_bytes = rf_engine_cache_ram_bytes(config),
        .scorer_bytes = device == 0 && e->scorer_device == 0 ? e->scorer_bytes : 0,
        .swapped_scorer_bytes = e->swapped_scorer_bytes,
        .draft_bytes = is_last ? e->draft_bytes : 0,
        .encoder_bytes = is_last && rf_model_sees(e->model) ? rf_vision_bytes_on(e->model->vision, be).pass_bytes : 0,
        .scratch_bytes = scratch_bytes,
        .context = scratch,
        .prefill_rows = be->prefill_rows,
        .model_context = own_context,
        .n_context = RF_MIN(choice->n_context, own_context),
        .n_parallel = RF_MAX(config->n_parallel, 1),
        .skip_park = config->skip_park,
        .streams_weights = choice->streaming_rows != 0,
        .n_sharers = config->n_sharers,
        .keeps_context = config->keeps_context,
    };
    if (choice->streaming_rows)
        needs.prefill_rows = streams ? choice->streaming_rows : e->devices->host->prefill_rows;
    if (device == 0)
        set_aside(&needs, 0, e->embedder_bytes);
    else if (device == e->scorer_device && e->scorer_bytes)
        set_aside(&needs, e->scorer_bytes + RF_REMOTE_WINDOW_BYTES, e->scorer_bytes + RF_REMOTE_WINDOW_BYTES);
    return needs;
}

/* Dividing the layers */

static int first_shared_kv_layer(const rf_model_config *config, int first)
{
    for (int layer = 0; layer < config->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(config, layer);
        first = spec.shares_kv ? RF_MIN(first, spec.kv_layer) : first;
    }
    return first;
}

/* The last stage has at least one layer, and all whose keys and values another layer or a draft head reads. */
int rf_count_most_stages(const rf_model *model)
{
    int n_movable = first_shared_kv_layer(&model->config, model->config.n_layers - 1);
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            n_movable = first_shared_kv_layer(&model->draft_heads[kind]->config, n_movable);
    return n_movable + 1;
}

/* About what a layer takes with a full context. */
static double layer_bytes(const rf_memory_estimate *e, const rf_load_choice *choice, int layer, int n_context)
{
    const rf_model_config *c = &e->model->config;
    rf_layer_spec spec = rf_layer_spec_of(c, layer);
    double n_bytes = (double)rf_layer_weight_bytes(e->on_device, c, &choice->placement, layer);
    if (spec.mixer == RF_MIXER_DELTA_NET)
        return n_bytes + 4.0 * c->n_value_heads * c->key_dim * c->value_dim * (e->config->n_parallel + 2);
    double n_values = spec.shares_kv ? 0 : 2.0 * spec.n_kv_heads * spec.head_dim;
    return n_bytes + n_values * (choice->k_type == RF_KV_F16 ? 2 : 1) * (spec.window ? spec.window : n_context);
}

static double room_for_layers(const rf_memory_estimate *e, const rf_load_choice *choice, int stage, int *n_context)
{
    stage_scratch scratch;
    rf_memory_needs needs = fixed_needs(e, choice, stage, &scratch);
    *n_context = rf_memory_wanted_context(&needs);
    size_t taken = scratch_bytes(&scratch, needs.prefill_rows, *n_context) + needs.draft_bytes;
    if (stage + 1 == choice->placement.n_stages)
        taken += e->on_device->last + RF_MAX(e->on_device->head, e->on_device->embedding);
    double limit = (double)rf_memory_limit(&needs);
    return fmax(limit - (double)taken, limit / 16);
}

/* Gives each stage its share of the layers: by their number if the user gave the shares, and else by their bytes. */
static bool divide_layers(rf_placement *placement, const rf_memory_estimate *e, const rf_load_choice *choice,
                          rf_error *err)
{
    int n_stages = placement->n_stages, n_layers = e->model->config.n_layers, n_context = 0;
    int n_movable = rf_count_most_stages(e->model) - 1;
    placement->stages[n_stages - 1].end_layer = n_layers;
    if (n_stages == 1)
        return true;
    if (n_movable < n_stages - 1)
        return rf_fail(err, RF_ERR_INPUT, "this model can be split among at most %d GPUs; change --tensor-split",
                       n_movable + 1);
    double shares[RF_MAX_GPUS], costs[RF_MAX_LAYERS] = {0}, all_shares = 0, all_costs = 0;
    bool is_given = e->config->placement.shares[placement->stages[0].be->gpu_index % RF_MAX_GPUS] > 0;
    for (int stage = 0; stage < n_stages; stage++) {
        shares[stage] = is_given ? e->config->placement.shares[placement->stages[stage].be->gpu_index]
                                 : room_for_layers(e, choice, stage, &n_context);
        all_shares += shares[stage];
    }
    for (int layer = 0; layer < n_layers; layer++) {
        costs[layer] = is_given ? 1 : layer_bytes(e, choice, layer, n_context);
        all_costs += costs[layer];
    }
    double left = 0;
    for (int stage = 0, end = 0; stage + 1 < n_stages; stage++) {
        int last_end = n_movable - (n_stages - 2 - stage);
        left += all_costs * shares[stage] / all_shares;
        do
            left -= costs[end++];
        while (end < last_end && left > costs[end] / 2);
        placement->stages[stage].end_layer = end;
    }
    return true;
}

/* Planning */

static size_t q8_page_bytes(const rf_placement *placement, const rf_model *model, int stage)
{
    rf_kv_pool_layout layout;
    bool ok = rf_kv_pool_layout_get_placed(&layout, placement, model, RF_KV_Q8_0, RF_KV_Q8_0, &(rf_error){0});
    return ok ? layout.stages[stage].page_bytes : 0;
}

static bool plan_stages(rf_load_plan *plan, rf_memory_needs *needs, rf_error *err)
{
    int n_stages = plan->placement.n_stages, n_context = INT32_MAX;
    for (int stage = 0; stage < n_stages; stage++) {
        if (!rf_memory_plan_make(&plan->stages[stage], &needs[stage], err))
            return err && n_stages > 1 ? rf_fail_in(err, "GPU %d", plan->placement.stages[stage].be->gpu_index) : false;
        n_context = RF_MIN(n_context, plan->stages[stage].n_context);
    }
    plan->has_wanted_context = n_context >= rf_memory_wanted_context(&needs[0]);
    for (int stage = 0; n_stages > 1 && stage < n_stages; stage++) {
        needs[stage].n_context = n_context;
        if (!rf_memory_plan_make(&plan->stages[stage], &needs[stage], err))
            return false;
    }
    for (int stage = 0; stage < n_stages; stage++)
        for (int other = 0; other < n_stages; other++)
            rf_memory_plan_match(&plan->stages[stage], &plan->stages[other], &needs[stage]);
    return true;
}

bool rf_memory_estimate_plan(rf_load_plan *plan, const rf_memory_estimate *e, const rf_load_choice *choice,
                             rf_error *err)
{
    rf_error ignored;
    rf_error *why = err ? err : &ignored;
    const rf_model_config *config = &e->model->config;
    rf_placement *placement = &plan->placement;
    *placement = choice->placement;
    if (!divide_layers(placement, e, choice, why) ||
        !rf_kv_pool_layout_get_placed(&plan->layout, placement, e->model, choice->k_type, choice->v_type, why))
        return false;

    stage_scratch scratches[RF_MAX_GPUS];
    rf_memory_needs needs[RF_MAX_GPUS] = {0};
    for (int stage = 0; stage < placement->n_stages; stage++) {
        const rf_kv_stage *part = &plan->layout.stages[stage];
        needs[stage] = fixed_needs(e, choice, stage, &scratches[stage]);
        needs[stage].weight_bytes = rf_stage_weight_bytes(e->on_device, config, placement, stage);
        needs[stage].page_bytes = part->page_bytes;
        needs[stage].state_bytes = plan->layout.state_bytes ? RF_MAX(part->state_bytes, 1) : 0;
        needs[stage].has_extra_slots = rf_count_slot_pages(&plan->layout) > 0;
        needs[stage].sliding = plan->layout.sliding;
        needs[stage].q8_page_bytes = err ? q8_page_bytes(placement, e->model, stage) : 0;
        if (placement->host)
            scratches[stage].streams = rf_stream_sizes_of(e->on_device, e->on_host, config, placement);
    }
    plan->host_bytes = placement->host ? rf_host_weight_bytes(e->on_host, config, placement) : 0;
    plan->traffic = rf_token_traffic_of(e->on_device, config, placement);
    return plan_stages(plan, needs, err);
}
