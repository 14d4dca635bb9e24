#include "engine/engine.h"

#include "base/log.h"
#include "base/macros.h"
#include "engine/disk.h"
#include "engine/memory_plan.h"
#include "engine/scheduler.h"
#include "hub/hub.h"

enum { ASK_AGAIN_MS = 50 };

struct rf_engine {
    const rf_engine_config *config;
    rf_backend *be;
    rf_model *model;
    rf_path scorer_paths[RF_N_SIGNALS], state_dir;
    rf_error missing[RF_N_SIGNALS];
    rf_store_layout layout;
    rf_memory_plan memory;
    rf_generator *generator;

    rf_scheduler scheduler; /* with the parts that only its thread uses; the engine owns them all the same */
    rf_inbox inbox;
    pthread_t thread;
    bool is_running;
};

static bool replace_template(rf_model *model, const char *path, rf_error *err)
{
    rf_buf source = {.max_bytes = RF_MIB};
    bool ok = rf_file_read(path, &source, err) &&
              (rf_model_set_template(model, rf_buf_str(&source), err) || rf_fail_in(err, "%s", path));
    rf_buf_free(&source);
    return ok;
}

static bool open_model(rf_engine *engine, rf_error *err)
{
    const rf_engine_config *config = engine->config;
    rf_path path;
    if (!rf_hub_resolve(config->model, &path, err) || !(engine->model = rf_model_open(path.text, err)))
        return false;
    return (!config->template_file || replace_template(engine->model, config->template_file, err)) &&
           (engine->generator = rf_generator_new(engine->model, err)) &&
           rf_store_layout_get(&engine->layout, engine->be, &engine->model->config, 0, config->k_type, config->v_type,
                               err);
}

/* The signal's model on this machine, or NULL. */
static const char *fetch(rf_engine *engine, rf_signal signal, const char *name)
{
    rf_error err;
    if (!name)
        return NULL;
    if (rf_hub_resolve(name, &engine->scorer_paths[signal], &err))
        return engine->scorer_paths[signal].text;
    engine->missing[signal] = err;
    return NULL;
}

static bool open_scorer(rf_engine *engine, rf_error *err)
{
    const rf_engine_config *config = engine->config;
    rf_scorer_config scoring = {.cache_dir = config->cache_dir};
    scoring.drafter = fetch(engine, RF_DRAFTER, config->drafter);
    scoring.reranker = fetch(engine, RF_RERANKER, config->reranker);
    return (engine->scheduler.scorer = rf_scorer_open(&scoring, engine->be, err)) != NULL;
}

static size_t scratch_bytes(void *context, int n_rows, int n_context)
{
    rf_engine *engine = context;
    return rf_runner_bytes(&engine->model->config, engine->be, n_rows, n_context);
}

static size_t q8_page_bytes(rf_engine *engine)
{
    rf_store_layout layout;
    rf_error ignored;
    bool ok = rf_store_layout_get(&layout, engine->be, &engine->model->config, 0, RF_KV_Q8_0, RF_KV_Q8_0, &ignored);
    return ok ? layout.page_bytes : 0;
}

static bool plan_memory(rf_engine *engine, rf_error *err)
{
    const rf_engine_config *config = engine->config;
    rf_backend *be = engine->be;
    int own_context = engine->model->config.n_context;
    if (config->n_context > own_context)
        rf_warn("--context %d is more than this model was trained for; using its %d", config->n_context, own_context);
    rf_memory_needs needs = {
        .on_card = be->on_card,
        .free_bytes = be->available_bytes(be),
        .cap_bytes = config->vram_bytes,
        .cache_bytes = config->cache_ram_bytes,
        .weight_bytes = rf_model_bytes(engine->model, be, (rf_placement){0}),
        .scorer_bytes = rf_scorer_bytes(engine->scheduler.scorer),
        .page_bytes = engine->layout.page_bytes,
        .state_bytes = engine->layout.state_bytes,
        .q8_page_bytes = q8_page_bytes(engine),
        .scratch_bytes = scratch_bytes,
        .context = engine,
        .prefill_rows = be->prefill_rows,
        .model_context = own_context,
        .n_context = RF_MIN(config->n_context, own_context),
        .n_parallel = RF_MAX(config->n_parallel, 1),
        .skip_park = config->skip_park,
    };
    if (!rf_memory_plan_make(&engine->memory, &needs, err))
        return false;
    rf_buf sum = {0};
    rf_memory_plan_describe(&sum, &engine->memory);
    rf_log("%s on %s (%s)", engine->model->name, be->name, be->device);
    rf_log("memory at most: %s", rf_buf_str(&sum).p);
    rf_buf_free(&sum);
    return true;
}

static bool uses_disk(const rf_engine_config *config)
{
    return config->cache_dir && config->cache_disk_bytes;
}

static bool load_target(rf_engine *engine, rf_error *err)
{
    const rf_engine_config *config = engine->config;
    const rf_memory_plan *memory = &engine->memory;
    rf_batch *batch = &engine->scheduler.batch;
    rf_tiers_config tiers = {
        .fingerprint = engine->model->fingerprint,
        .host_bytes = engine->be->on_card ? config->cache_ram_bytes : 0, /* otherwise that went into the store */
        .disk_bytes = uses_disk(config) ? config->cache_disk_bytes : 0,
        .cache_dir = config->cache_dir,
    };
    *batch = (rf_batch){engine->model, .inbox = &engine->inbox, .n_parallel = RF_MAX(config->n_parallel, 1)};
    return rf_model_place(engine->model, engine->be, (rf_placement){0}, err) &&
           (batch->store = rf_store_new(engine->be, &engine->layout, memory->n_pages, memory->n_slots, err)) &&
           (batch->cache = rf_cache_new(batch->store, memory->n_spare_pages, &tiers, err)) &&
           (batch->runner = rf_runner_new(engine->model, err)) &&
           (batch->logits = rf_alloc((size_t)RF_LOGIT_ROWS * engine->model->config.n_vocab, sizeof(float), err));
}

static void start_scorer(rf_engine *engine)
{
    rf_scheduler *s = &engine->scheduler;
    s->visiting = engine->memory.visiting;
    rf_scorer_start(s->scorer, (rf_scorer_room){s->visiting, engine->memory.window_bytes});
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const rf_error *problem =
            engine->missing[signal].code ? &engine->missing[signal] : rf_scorer_problem(s->scorer, signal);
        if (problem)
            rf_warn("going on without the %s: %s", rf_signal_name(signal), problem->message);
    }
}

static bool start_planner(rf_engine *engine, rf_error *err)
{
    const rf_engine_config *config = engine->config;
    if (uses_disk(config)) {
        rf_path prompts;
        if (!rf_prompts_folder(&prompts, config->cache_dir, err) ||
            !rf_path_format(&engine->state_dir, err, "%s/conversations", prompts.text))
            return false;
        rf_log("prompts are kept in %s, up to %s; --cache-disk 0 turns that off, and `riffle clear-cache` deletes them",
               prompts.text, rf_size_describe(config->cache_disk_bytes).text);
    }
    engine->scheduler.planner =
        rf_planner_new(&config->plan, engine->model, engine->memory.n_context, engine->scheduler.scorer,
                       engine->missing, uses_disk(config) ? engine->state_dir.text : NULL, err);
    return engine->scheduler.planner != NULL;
}

static void *run(void *scheduler)
{
    rf_scheduler_run(scheduler);
    return NULL;
}

static bool start_thread(rf_engine *engine, rf_error *err)
{
    rf_engine_status status = {
        .model = engine->model,
        .planner = engine->scheduler.planner,
        .backend = engine->be->name,
        .device = engine->be->device,
        .n_context = engine->memory.n_context,
        .signals = rf_scorer_signals(engine->scheduler.scorer),
    };
    rf_inbox_init(&engine->inbox, engine->scheduler.batch.n_parallel + engine->config->n_queued, &status);
    engine->is_running = pthread_create(&engine->thread, NULL, run, &engine->scheduler) == 0;
    if (!engine->is_running)
        rf_inbox_destroy(&engine->inbox);
    return engine->is_running || rf_fail(err, RF_ERR_MEMORY, "cannot start a thread; raise the limit on processes");
}

static bool start(rf_engine *engine, rf_error *err)
{
    rf_batch *batch = &engine->scheduler.batch;
    if (!open_model(engine, err) || !open_scorer(engine, err) || !plan_memory(engine, err) || !load_target(engine, err))
        return false;
    start_scorer(engine); /* before the target has any scratch, whose room a visiting scorer needs */
    return rf_pace_measure(&batch->pace, engine->model, batch->store, engine->memory.prefill_rows, err) &&
           start_planner(engine, err) && start_thread(engine, err);
}

rf_engine *rf_engine_open_on(rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    rf_engine *engine = rf_alloc(1, sizeof *engine, err);
    if (!engine) {
        be->close(be);
        return NULL;
    }
    engine->config = config;
    engine->be = be;
    rf_backend_take_shortcuts(be, config->shortcuts);
    if (start(engine, err))
        return engine;
    rf_engine_close(engine);
    return NULL;
}

rf_engine *rf_engine_open(const rf_engine_config *config, rf_error *err)
{
    rf_backend *be = rf_backend_open(config->device, config->n_threads, err);
    return be ? rf_engine_open_on(be, config, err) : NULL;
}

void rf_engine_close(rf_engine *engine)
{
    if (!engine)
        return;
    if (engine->is_running) {
        rf_inbox_close(&engine->inbox);
        pthread_join(engine->thread, NULL);
        rf_inbox_destroy(&engine->inbox);
    }
    rf_batch *batch = &engine->scheduler.batch;
    rf_planner_free(engine->scheduler.planner);
    rf_scorer_close(engine->scheduler.scorer);
    rf_cache_free(batch->cache);
    rf_runner_free(batch->runner);
    rf_store_free(batch->store);
    free(batch->logits);
    rf_generator_free(engine->generator);
    rf_model_close(engine->model);
    engine->be->close(engine->be);
    free(engine);
}

rf_stream *rf_engine_submit(rf_engine *engine, rf_request *request, rf_error *err)
{
    if (!rf_inbox_enter(&engine->inbox, err)) {
        rf_request_free(request);
        return NULL;
    }
    rf_job *job = rf_job_new(engine->scheduler.planner, engine->generator, request, err);
    rf_stream *stream = job ? job->stream : NULL;
    rf_inbox_post(&engine->inbox, job);
    return stream;
}

rf_scores *rf_engine_score(rf_engine *engine, rf_str text, rf_str question, bool (*wanted)(void *context),
                           void *context, rf_error *err)
{
    rf_errand errand = {text, question, .err = err};
    rf_job job = {.state = RF_JOB_UNSCORED, .errand = &errand};
    if (!rf_inbox_enter(&engine->inbox, err))
        return NULL;
    rf_inbox_post(&engine->inbox, &job);
    while (!rf_inbox_await(&engine->inbox, &errand, ASK_AGAIN_MS))
        if (wanted && !wanted(context))
            errand.is_abandoned = true;
    return errand.scores;
}

rf_engine_status rf_engine_status_get(rf_engine *engine)
{
    return rf_inbox_status(&engine->inbox);
}
