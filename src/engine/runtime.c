#include "engine/runtime.h"

#include "base/log.h"
#include "base/size.h"
#include "engine/interface.h"
#include "engine/loop.h"
#include "hub/hub.h"

bool rf_runtime_init(rf_runtime *runtime, rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    *runtime = (rf_runtime){0};
    rf_queue_init(&runtime->queue);
    bool ok = rf_devices_open(&runtime->devices, be, config, err);
    runtime->be = runtime->devices.all[0];
    return ok;
}

bool rf_runtime_open_scorer(rf_runtime *runtime, const rf_engine_config *config, rf_error *err)
{
    const rf_devices *devices = &runtime->devices;
    runtime->scorer = rf_engine_open_scorer(config, runtime->be, devices->host, false, runtime->missing, err);
    runtime->scorer_bytes = runtime->scorer ? rf_scorer_bytes(runtime->scorer) : 0;
    runtime->scorer_device =
        runtime->scorer_bytes ? rf_choose_scorer_device(devices, config, runtime->scorer_bytes) : 0;
    if (runtime->scorer_device) {
        rf_backend *be = devices->all[runtime->scorer_device];
        rf_log("the scoring models are on %s %d (%s)", be->name, be->gpu_index, be->device);
        rf_scorer_close(runtime->scorer);
        runtime->scorer = rf_engine_open_scorer(config, be, devices->host, true, (rf_error[RF_N_SIGNALS]){0}, err);
    }
    return runtime->scorer != NULL;
}

bool rf_runtime_load_embedder(rf_runtime *runtime, const rf_engine_config *config, rf_error *err)
{
    const rf_embedding_config *embedding = &config->embedding;
    if (!embedding->model)
        return true;
    rf_path path;
    if (rf_hub_resolve_with(embedding->model, (rf_hub_options){.role = RF_ROLE_EMBEDDING_MODEL}, &path, err))
        runtime->embedder = rf_embedder_open(path.text, embedding->embedder, runtime->be, err);
    if (!runtime->embedder)
        return rf_fail_in(err, "the embedding model");

    size_t n_bytes = rf_embedder_bytes(runtime->embedder);
    bool is_over_cap = runtime->be->on_gpu && config->vram_bytes && n_bytes >= config->vram_bytes;
    if (is_over_cap || n_bytes > runtime->be->available_bytes(runtime->be))
        return rf_fail(err, RF_ERR_MEMORY,
                       "the embedding model needs %s, which is more than is free or than --vram allows; lower "
                       "--embedding-context, or choose a smaller one",
                       rf_size_describe(n_bytes).text);
    if (!rf_embedder_place(runtime->embedder, err))
        return rf_fail_in(err, "the embedding model");
    const rf_embedder_info *info = rf_embedder_info_get(runtime->embedder);
    if (info->guesses_pooling)
        rf_warn("the files of %s name no pooling, so riffle takes %s; --pooling names another", embedding->model,
                info->pooling == RF_POOLING_MEAN ? "the mean" : "the last token");
    rf_log("embeddings of %d dimensions from %s, for inputs of up to %d tokens, in at most %s", info->n_dims,
           embedding->model, info->max_tokens, rf_size_describe(n_bytes).text);
    return true;
}

void rf_runtime_load_scorer(rf_runtime *runtime, rf_scorer_memory memory)
{
    rf_scorer_memory *now = &runtime->scorer_memory;
    if (runtime->has_loaded_scorer) {
        if (memory.is_swapped != now->is_swapped || memory.window_bytes != now->window_bytes)
            *now = rf_scorer_move(runtime->scorer, memory);
        return;
    }
    runtime->has_loaded_scorer = true;
    *now = memory;
    rf_scorer_start(runtime->scorer, memory);
    runtime->scorer_bytes = rf_scorer_bytes(runtime->scorer);
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const rf_error *problem = &runtime->missing[signal];
        if (!problem->code)
            problem = rf_scorer_problem(runtime->scorer, signal);
        if (problem)
            rf_warn("going on without the %s: %s", rf_signal_name(signal), problem->message);
    }
}

rf_planner *rf_runtime_new_planner(rf_runtime *runtime, const rf_engine_config *config, uint64_t fingerprint,
                                   rf_error *err)
{
    rf_disk_config disk = rf_engine_disk(config);
    return rf_planner_new(&config->plan, runtime->scorer, runtime->missing, rf_engine_uses_disk(config) ? &disk : NULL,
                          fingerprint, err);
}

bool rf_runtime_start(rf_runtime *runtime, rf_error *err)
{
    return rf_worker_start(&runtime->queue.worker, rf_loop_run, runtime, err);
}

void rf_runtime_run_exclusive(rf_runtime *runtime, void (*run)(void *context), void *context)
{
    if (rf_runtime_has_started(runtime))
        rf_queue_post_exclusive(&runtime->queue, (rf_exclusive_work){run, context});
    else
        run(context);
}

void rf_runtime_stop(rf_runtime *runtime)
{
    rf_worker_close(&runtime->queue.worker);
}

void rf_runtime_close(rf_runtime *runtime)
{
    rf_embedder_close(runtime->embedder);
    rf_scorer_close(runtime->scorer);
    rf_devices_close(&runtime->devices);
}

rf_scores *rf_runtime_score(rf_runtime *runtime, rf_score_job job, rf_error *err)
{
    job.executor = rf_task_queue_executor(&runtime->queue.tasks);
    return rf_score(runtime->scorer, &job, err);
}

bool rf_caller_wants(void *caller, double share_done)
{
    (void)share_done;
    const rf_caller *c = caller;
    return !c->wanted || c->wanted(c->context);
}

rf_scores *rf_runtime_score_while(rf_runtime *runtime, rf_score_job job, bool (*wanted)(void *context), void *context,
                                  rf_error *err)
{
    job.progress = rf_caller_wants;
    job.context = &(rf_caller){wanted, context};
    return rf_runtime_score(runtime, job, err);
}
