#include "engine/instance.h"

#include "base/document.h"
#include "base/log.h"
#include "base/macros.h"
#include "cache/folder.h"
#include "engine/first_load.h"
#include "engine/interface.h"
#include "engine/placement_plan.h"
#include "engine/stored_identity.h"
#include "engine/vision_source.h"
#include "model/draft/head.h"
#include "os/machine.h"

static bool replace_template(rf_model *model, const char *path, rf_error *err)
{
    rf_buf bytes = {.max_bytes = RF_MIB}, source = {0};
    bool ok = rf_file_read(path, &bytes, err) && rf_document_decode(&source, rf_buf_str(&bytes), path, err) &&
              (rf_model_set_template(model, rf_buf_str(&source), err) || rf_fail_in(err, "%s", path));
    rf_buf_free(&source);
    rf_buf_free(&bytes);
    return ok;
}

static bool choose_template(rf_model *model, const rf_engine_config *config, rf_error *err)
{
    if (config->template_source && !rf_model_set_template(model, rf_cstr(config->template_source), err))
        return rf_fail_in(err, "--chat-template");
    return !config->template_file || replace_template(model, config->template_file, err);
}

rf_model *rf_instance_open_model(const rf_engine_config *config, const char *path, rf_error *err)
{
    rf_model *model = rf_model_open(path, err);
    if (model && !(choose_template(model, config, err) && rf_vision_attach(model, &config->vision, err))) {
        rf_model_close(model);
        return NULL;
    }
    return model;
}

bool rf_instance_open(rf_instance *instance, rf_runtime *runtime, rf_model *model, const rf_engine_config *config,
                      rf_error *err)
{
    instance->runtime = runtime;
    instance->model = model;
    instance->config = config;
    instance->generator = rf_generator_new(model, err);
    if (!instance->generator)
        return false;
    bool stays_local = rf_runtime_has_started(runtime);
    instance->proposers.stays_local = stays_local;
    rf_proposers_open(&instance->proposers, model, config, stays_local ? NULL : &runtime->missing[RF_DRAFTER]);
    return true;
}

/* The instance's plan for one of the runtime's devices, or NULL. */
static const rf_memory_plan *plan_on(const rf_instance *instance, int device)
{
    const rf_placement *placement = &instance->plan.placement;
    for (int stage = 0; stage < placement->n_stages; stage++)
        if (placement->stages[stage].be == instance->runtime->devices.all[device])
            return &instance->plan.stages[stage];
    return NULL;
}

static size_t loaded_bytes(const rf_runtime *runtime, int device)
{
    size_t n_bytes = 0;
    for (const rf_instance *other = runtime->instances; other; other = other->next)
        n_bytes += plan_on(other, device) ? rf_memory_plan_own_bytes(plan_on(other, device)) : 0;
    return n_bytes;
}

static size_t loaded_host_bytes(const rf_runtime *runtime)
{
    size_t n_bytes = 0;
    for (const rf_instance *other = runtime->instances; other; other = other->next)
        n_bytes += other->plan.host_bytes;
    return n_bytes;
}

/* Gives the estimate the memory that would be free if no model were loaded. */
static void measure_free_memory(rf_runtime *runtime, rf_memory_estimate *estimate)
{
    rf_memory_estimate_measure(estimate);
    estimate->host_free_bytes += loaded_host_bytes(runtime);
    for (int i = 0; i < runtime->devices.n; i++) {
        size_t held_bytes = loaded_bytes(runtime, i);
        if (i == runtime->scorer_device)
            held_bytes += runtime->scorer_bytes + runtime->scorer_memory.window_bytes;
        runtime->free_bytes[i] =
            rf_memory_free_when_empty(runtime->free_bytes[i], estimate->free_bytes[i], held_bytes, runtime->be->on_gpu);
        estimate->free_bytes[i] = runtime->free_bytes[i];
    }
}

/* A scorer on a further GPU is no part of any plan: its memory is set aside there. */
static bool plans_scorer(const rf_runtime *runtime)
{
    return runtime->scorer_device == 0;
}

static rf_memory_plan with_loaded_scorer(const rf_runtime *runtime, rf_memory_plan plan)
{
    if (plans_scorer(runtime))
        rf_memory_plan_adopt_scorer(&plan, runtime->scorer_bytes, runtime->scorer_memory.is_swapped,
                                    runtime->scorer_memory.window_bytes);
    return plan;
}

static rf_scorer_memory scorer_memory_of(const rf_instance *instance)
{
    if (!plans_scorer(instance->runtime))
        return (rf_scorer_memory){.window_bytes = RF_REMOTE_WINDOW_BYTES};
    return (rf_scorer_memory){instance->memory.swaps_scorer, instance->memory.window_bytes};
}

bool rf_instance_fits(const rf_instance *instance)
{
    const rf_runtime *runtime = instance->runtime;
    if (!runtime->instances)
        return true;
    for (int i = 0; i < runtime->devices.n; i++) {
        if (!plan_on(instance, i))
            continue;
        rf_memory_plan plan = i == 0 ? with_loaded_scorer(runtime, *plan_on(instance, i)) : *plan_on(instance, i);
        if (plan.total_bytes + loaded_bytes(runtime, i) > plan.limit_bytes)
            return false;
    }
    return !instance->plan.host_bytes || instance->plan.host_bytes < rf_machine_free_bytes();
}

/* The scorer stays as it is, unless the model is alone and needs it otherwise. */
static void settle_scorer_memory(rf_instance *instance)
{
    rf_runtime *runtime = instance->runtime;
    if (!runtime->has_loaded_scorer)
        return;
    if (!runtime->instances || runtime->scorer_memory.is_swapped) /* then a scoring may have the memory that it needs */
        rf_task_queue_finish_begun(&runtime->queue.tasks);
    const rf_memory_plan *own = &instance->memory;
    rf_memory_plan kept = with_loaded_scorer(runtime, instance->memory);
    if (!runtime->instances && (kept.swaps_scorer != own->swaps_scorer || kept.total_bytes > kept.limit_bytes))
        rf_runtime_load_scorer(runtime, scorer_memory_of(instance));
    instance->memory = with_loaded_scorer(runtime, instance->memory);
}

bool rf_instance_plan(rf_instance *instance, rf_error *err)
{
    rf_runtime *runtime = instance->runtime;
    rf_memory_estimate estimate = {
        .devices = &runtime->devices,
        .config = instance->config,
        .model = instance->model,
        .scorer_bytes = runtime->scorer_bytes,
        .swapped_scorer_bytes = rf_scorer_swapped_bytes(runtime->scorer),
        .scorer_device = runtime->scorer_device,
        .embedder_bytes = runtime->embedder ? rf_embedder_bytes(runtime->embedder) : 0,
    };
    measure_free_memory(runtime, &estimate);
    int n_asked = instance->config->n_context, own_context = instance->model->config.n_context;
    if (n_asked > own_context)
        rf_warn("--context %d is more than this model was trained for; using its %d", n_asked, own_context);
    if (!rf_plan_with_proposers(&instance->plan, estimate, &instance->proposers, err))
        return false;
    instance->memory = *rf_main_plan(&instance->plan);
    return true;
}

static bool make_scheduler(rf_instance *instance, rf_error *err)
{
    const rf_engine_config *config = instance->config;
    const rf_memory_plan *memory = &instance->memory;
    rf_backend *be = instance->model->weights.be;
    rf_offload_config offload = {
        .fingerprint = rf_engine_uses_disk(config) ? rf_stored_identity(instance->model, config->cache_dir) : 0,
        .host_bytes = be->on_gpu ? rf_engine_cache_ram_bytes(config) : 0, /* on the CPU that memory is in the KV pool */
        .disk_bytes = rf_engine_disk(config).budget_bytes,
        .cache_dir = config->cache_dir,
    };
    if (rf_has_host_matrices(&instance->plan.placement)) /* they may have left little */
        offload.host_bytes = RF_MIN(offload.host_bytes, rf_machine_free_bytes() / 2);
    rf_scheduler *scheduler = &instance->scheduler;
    scheduler->model = instance->model;
    scheduler->queue = &instance->runtime->queue;
    scheduler->proposers = &instance->proposers;
    scheduler->n_parallel = RF_MAX(config->n_parallel, 1);
    scheduler->background.is_on = config->background_prefill == RF_BACKGROUND_ON ||
                                  (config->background_prefill == RF_BACKGROUND_AUTO && be->on_gpu);
    scheduler->kv_pool = rf_kv_pool_new(be, &instance->plan.layout, memory->n_pages, memory->n_slots, err);
    if (!scheduler->kv_pool)
        return false;
    rf_kv_pool_allow_extra_slots(scheduler->kv_pool, memory->n_extra_slots);
    scheduler->cache = rf_cache_new(scheduler->kv_pool, memory->n_spare_pages, &offload, err);
    if (!scheduler->cache)
        return false;
    scheduler->runner = rf_runner_new(instance->model, err);
    scheduler->image_encoder =
        (rf_image_encoder){instance->model->vision, &scheduler->queue->tasks, scheduler->runner, .memory = memory};
    size_t logits_bytes = sizeof(float) * RF_LOGIT_ROWS * instance->model->config.n_vocab;
    if (!scheduler->runner || !rf_pinned_alloc(&instance->logits, be, logits_bytes, err))
        return false;
    scheduler->logits = instance->logits.data;
    return true;
}

static bool make_planner(rf_instance *instance, rf_error *err)
{
    const rf_engine_config *config = instance->config;
    rf_path prompts;
    instance->target = rf_target_of(instance->model, instance->memory.n_context);
    bool is_first = !rf_runtime_has_started(instance->runtime);
    if (is_first && rf_engine_uses_disk(config) && rf_prompts_folder(&prompts, config->cache_dir, err))
        rf_log("prompts are kept in %s, up to %s; --cache-disk 0 turns that off, and `riffle clear-cache` deletes them",
               prompts.text, rf_size_describe(config->cache_disk_bytes).text);
    instance->planner = rf_runtime_new_planner(instance->runtime, config, instance->model->fingerprint, err);
    return instance->planner != NULL;
}

bool rf_instance_load(rf_instance *instance, rf_error *err)
{
    const rf_engine_config *config = instance->config;
    const rf_memory_plan *memory = &instance->memory;
    rf_scheduler *scheduler = &instance->scheduler;
    rf_runtime *runtime = instance->runtime;
    settle_scorer_memory(instance);
    instance->plan.stages[instance->plan.placement.n_stages - 1] = instance->memory;
    rf_load_plan_log(&instance->plan, instance->model, config);
    if (!rf_model_place(instance->model, rf_main_backend(&instance->plan), instance->plan.placement, err))
        return false;
    /* The self-test runs first, while the KV pool's memory is still free. */
    if (!rf_first_load_check(instance->model, config->cache_dir, config->ignore_self_test, err))
        return false;
    if (!make_scheduler(instance, err))
        return false;
    rf_proposers_start(&instance->proposers, scheduler->runner);
    /* The scorer is loaded before the model has any scratch, since a swapped scorer needs that memory. */
    rf_runtime_load_scorer(runtime, scorer_memory_of(instance));
    if (!rf_prefill_rate_measure(&scheduler->prefill_rate, instance->model, scheduler->kv_pool, memory->prefill_rows,
                                 err))
        return false;
    if (!make_planner(instance, err))
        return false;
    instance->next = runtime->instances;
    runtime->instances = instance;
    return true;
}

static void leave_runtime(rf_instance *instance)
{
    rf_instance **link = &instance->runtime->instances;
    while (*link && *link != instance)
        link = &(*link)->next;
    if (!*link)
        return;
    *link = instance->next;
    rf_background_clear(&instance->scheduler);
}

void rf_instance_close(rf_instance *instance)
{
    rf_scheduler *scheduler = &instance->scheduler;
    const rf_devices *devices = &instance->runtime->devices;
    leave_runtime(instance);
    rf_planner_free(instance->planner);
    rf_proposers_close(&instance->proposers);
    rf_image_encoder_close(&scheduler->image_encoder);
    rf_cache_free(scheduler->cache);
    rf_runner_free(scheduler->runner);
    rf_kv_pool_free(scheduler->kv_pool);
    rf_pinned_free(&instance->logits);
    rf_generator_free(instance->generator);
    rf_model_park(instance->model);
    for (rf_draft_head_kind kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        rf_model_detach(instance->model, kind);
    for (rf_backend *const *be = devices->all; be < devices->all + devices->n; be++) {
        (*be)->trim(*be);
        (*be)->finish(*be, &(rf_error){0}); /* a GPU gives freed weights back to the driver only then */
    }
}
