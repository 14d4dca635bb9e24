#include "upstream/upstream.h"

#include <stdio.h>

#include "base/macros.h"
#include "engine/interface.h"
#include "engine/retrieval.h"
#include "os/io.h"
#include "os/thread.h"
#include "request/stream_writer.h"
#include "upstream/proxy.h"

enum { FINGERPRINT = 1 }; /* a selection contains only offsets, so it suits any upstream */

typedef struct {
    rf_engine base;
    rf_runtime runtime;
    rf_proxy_context proxy;
    char embedder_name[256];

    pthread_mutex_t lock; /* guards the status */
    pthread_cond_t request_ended;
    rf_engine_status status;
} upstream;

typedef struct {
    upstream *engine;
    const rf_request *request; /* owned by the stream */
    rf_stream *stream;
} thread_start;

static void *run_request(void *context)
{
    thread_start proxied = *(thread_start *)context;
    free(context);
    rf_engine_status *status = &proxied.engine->status;
    rf_proxy_result result = {0};
    rf_error err;
    bool ok = rf_proxy_run(&proxied.engine->proxy, proxied.request, proxied.stream, &result, &err);

    pthread_mutex_lock(&proxied.engine->lock);
    rf_engine_count(status, proxied.request, &(rf_report){0}, &result.report);
    rf_engine_count_end(status, proxied.request, &result.report, ok ? NULL : &err);
    status->n_running--;
    if (ok)
        rf_stream_finish(proxied.stream, result.finish, result.stop, &result.report);
    else
        rf_stream_fail(proxied.stream, &err);
    pthread_cond_signal(&proxied.engine->request_ended);
    pthread_mutex_unlock(&proxied.engine->lock);
    return NULL;
}

static bool start_request(thread_start *proxied, rf_error *err)
{
    upstream *engine = proxied->engine;
    pthread_t thread;
    pthread_mutex_lock(&engine->lock);
    bool started = rf_thread_start(&thread, run_request, proxied, err);
    engine->status.n_running += started;
    pthread_mutex_unlock(&engine->lock);
    if (started)
        pthread_detach(thread);
    else
        err->code = RF_ERR_BUSY; /* a retry may succeed once other requests have ended */
    return started;
}

static bool can_serve(const upstream *engine, const rf_request *request, rf_error *err)
{
    if (!engine->proxy.config->upstream.n_urls)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "this server has no model that writes text, and serves only /v1/compress, embeddings and "
                       "reranking; start it with --model or --upstream");
    return request->top_logprobs < 0 ||
           rf_fail(err, RF_ERR_UNSUPPORTED,
                   "an upstream gives log probabilities only in the chat and completions APIs");
}

static rf_stream *submit(rf_engine *base, rf_request *request, rf_error *err)
{
    upstream *engine = (upstream *)base;
    int n_tokens;
    thread_start *proxied = can_serve(engine, request, err) && rf_proxy_estimate_tokens(request, &n_tokens, err)
                                ? rf_alloc(1, sizeof *proxied, err)
                                : NULL;
    rf_stream *stream = proxied ? rf_stream_new(request, n_tokens, err) : NULL;
    if (!stream) {
        free(proxied);
        rf_request_free(request);
        return NULL;
    }
    *proxied = (thread_start){engine, request, stream};
    if (!start_request(proxied, err)) {
        free(proxied);
        rf_stream_fail(stream, err);
    }
    return stream;
}

static rf_scores *score(rf_engine *base, rf_score_job job, bool (*wanted)(void *context), void *context, rf_error *err)
{
    return rf_runtime_score_while(&((upstream *)base)->runtime, job, wanted, context, err);
}

static rf_engine_status get_status(rf_engine *base)
{
    upstream *engine = (upstream *)base;
    pthread_mutex_lock(&engine->lock);
    rf_engine_status status = engine->status;
    pthread_mutex_unlock(&engine->lock);
    status.n_running += rf_queue_status(&engine->runtime.queue).n_running; /* embeddings and rerankings */
    status.n_context = RF_MIN(rf_replicas_context(engine->proxy.replicas), engine->proxy.config->plan.max_prompt);
    return status;
}

static void close_engine(rf_engine *base)
{
    upstream *engine = (upstream *)base;
    pthread_mutex_lock(&engine->lock);
    while (engine->status.n_running)
        pthread_cond_wait(&engine->request_ended, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    rf_planner_free(engine->proxy.planner);
    if (engine->runtime.be) {
        rf_runtime_stop(&engine->runtime);
        rf_runtime_close(&engine->runtime);
    }
    rf_replicas_close(engine->proxy.replicas);
    pthread_cond_destroy(&engine->request_ended);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static bool start_runtime(rf_runtime *runtime, const rf_engine_config *config, rf_error *err)
{
    /* The upstream may be on the same GPU, so the GPU is opened only if there is a model to run here. */
    rf_device device = config->drafter || config->reranker || config->embedding.model ? config->device : RF_DEVICE_CPU;
    rf_backend *be = rf_backend_open(device, config->n_threads, err);
    if (!be)
        return false;
    rf_engine_config alone = *config; /* with no model here, one GPU is enough */
    alone.split_mode = RF_SPLIT_NONE;
    alone.approximations = (rf_approximations){0};
    if (!rf_runtime_init(runtime, be, &alone, err))
        return false;
    be = runtime->be;
    runtime->queue.capacity = RF_MAX(config->n_parallel, 1) + config->n_queued; /* for embedding and reranking */
    if (!rf_runtime_load_embedder(runtime, config, err) || !rf_runtime_open_scorer(runtime, config, err))
        return false;
    rf_scorer_memory memory = rf_scorer_memory_alone(be);
    if (!be->on_gpu)
        memory.window_bytes = RF_MIN(memory.window_bytes, config->cache_ram_bytes);
    rf_runtime_load_scorer(runtime, memory);
    return rf_runtime_start(runtime, err);
}

static const char *choose_name(upstream *engine, const json_t *offered)
{
    const rf_upstream_config *config = &engine->proxy.config->upstream;
    const char *first_offered = json_string_value(json_array_get(offered, 0));
    if (config->model)
        return config->model;
    if (first_offered)
        return first_offered;
    if (config->n_urls)
        return "upstream";
    if (!engine->runtime.embedder)
        return "scorer";
    rf_str name = rf_retrieval_model_name(engine->proxy.config->embedding.model);
    snprintf(engine->embedder_name, sizeof engine->embedder_name, "%.*s", RF_STR_ARG(name));
    return engine->embedder_name;
}

static bool start(upstream *engine, const rf_engine_config *config, rf_error *err)
{
    rf_runtime *runtime = &engine->runtime;
    rf_proxy_context *proxy = &engine->proxy;
    *proxy = (rf_proxy_context){.config = config, .runtime = runtime, .replicas = rf_replicas_open(config, err)};
    if (!proxy->replicas || !start_runtime(runtime, config, err))
        return false;
    proxy->planner = rf_runtime_new_planner(runtime, config, FINGERPRINT, err);
    if (!proxy->planner)
        return false;
    const json_t *names = rf_replicas_models(proxy->replicas);
    engine->status = (rf_engine_status){
        .name = choose_name(engine, names),
        .upstream_names = config->upstream.model ? NULL : names,
        .planner = proxy->planner,
        .backend = config->upstream.n_urls ? "upstream" : runtime->be->name,
        .device = runtime->be->device,
        .signals = rf_scorer_signals(runtime->scorer),
        .scorer_bytes = rf_scorer_bytes(runtime->scorer),
        .replicas = proxy->replicas,
    };
    return true;
}

rf_engine *rf_upstream_open(const rf_engine_config *config, rf_error *err)
{
    upstream *engine = rf_alloc(1, sizeof *engine, err);
    if (!engine)
        return NULL;
    engine->base = (rf_engine){close_engine, submit, score, get_status, &engine->runtime};
    pthread_mutex_init(&engine->lock, NULL);
    rf_cond_init(&engine->request_ended);
    rf_io_allow_many(8192); /* a stream takes four descriptors, and the usual soft limit is 1,024 */
    if (start(engine, config, err))
        return &engine->base;
    close_engine(&engine->base);
    return NULL;
}
