#include "engine/shared.h"

static rf_stream *submit(rf_engine *engine, rf_request *request, rf_error *err)
{
    (void)engine;
    rf_request_free(request);
    rf_error_set(err, RF_ERR_UNSUPPORTED, "the request was not given to a model");
    return NULL;
}

static rf_scores *score(rf_engine *engine, rf_score_job job, bool (*wanted)(void *context), void *context,
                        rf_error *err)
{
    rf_runtime *runtime = &((rf_shared_engine *)engine)->runtime;
    rf_planning_entry entry;
    if (!rf_queue_enter_task(&runtime->queue, &entry, err))
        return NULL;
    rf_scores *scores = rf_runtime_score_while(runtime, job, wanted, context, err);
    rf_queue_leave_task(&runtime->queue, &entry);
    return scores;
}

static rf_engine_status get_status(rf_engine *engine)
{
    rf_shared_engine *shared = (rf_shared_engine *)engine;
    rf_runtime *runtime = &shared->runtime;
    rf_engine_status status = rf_queue_status(&runtime->queue);
    status.planner = shared->planner;
    status.backend = runtime->be->name;
    status.device = runtime->be->device;
    status.signals = rf_scorer_signals(runtime->scorer);
    status.scorer_bytes = runtime->scorer_bytes;
    status.approximations = runtime->be->approximations;
    return status;
}

static void close_engine(rf_engine *engine)
{
    rf_shared_engine *shared = (rf_shared_engine *)engine;
    rf_runtime_stop(&shared->runtime);
    rf_planner_free(shared->planner);
    rf_runtime_close(&shared->runtime);
    free(shared);
}

rf_shared_engine *rf_shared_engine_open(rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    rf_shared_engine *shared = rf_alloc(1, sizeof *shared, err);
    if (!shared) {
        be->close(be);
        return NULL;
    }
    rf_runtime *runtime = &shared->runtime;
    shared->engine = (rf_engine){close_engine, submit, score, get_status, runtime};
    if (rf_runtime_init(runtime, be, config, err) && rf_runtime_open_scorer(runtime, config, err) &&
        rf_runtime_load_embedder(runtime, config, err))
        shared->planner = rf_planner_new(&config->plan, runtime->scorer, runtime->missing, NULL, 0, err);
    if (shared->planner)
        return shared;
    close_engine(&shared->engine);
    return NULL;
}
