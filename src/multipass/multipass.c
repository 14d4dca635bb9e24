#include "multipass/multipass.h"

#include "engine/interface.h"
#include "multipass/map_reduce.h"
#include "os/thread.h"
#include "plan/question/layout.h"
#include "request/stream_writer.h"

typedef struct multipass {
    rf_engine base;
    rf_engine *inner;
    const rf_engine_config *config;
    struct multipass *counter; /* the one that has its totals: itself, or the shared one */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t thread_ended;
    int n_threads;
    rf_engine_status totals; /* the clients' requests; the inner engine counts only the work that they cause */
} multipass;

/* One client's request. It lives in that request's arena, which outlasts every internal request. */
typedef struct {
    multipass *engine;
    rf_run run;
    rf_stream *first_pass;
} supervised;

static void end_request(multipass *engine, const rf_run *run, const rf_error *error)
{
    rf_report counted = {.compressed = run->report.compressed, .prompt_tokens = run->report.prompt_tokens};
    multipass *counter = engine->counter;
    pthread_mutex_lock(&counter->lock);
    rf_engine_count(&counter->totals, run->request, &(rf_report){0}, &counted);
    rf_engine_count_end(&counter->totals, run->request, &counted, error);
    pthread_mutex_unlock(&counter->lock);

    pthread_mutex_lock(&engine->lock);
    if (error)
        rf_stream_fail(run->stream, error);
    else
        rf_stream_finish(run->stream, run->finish, run->stop, &run->report);
    engine->n_threads--;
    pthread_cond_signal(&engine->thread_ended);
    pthread_mutex_unlock(&engine->lock);
}

static void *supervise(void *context)
{
    supervised *s = context;
    rf_run *run = &s->run;
    rf_error err;
    bool ok = rf_run_forward(run, s->first_pass, RF_ALL_PROGRESS, &err);
    if (!ok && err.code == RF_ERR_OVERFLOW && run->split.is_needed)
        ok = rf_map_reduce(run, &err);
    end_request(s->engine, run, ok ? NULL : &err);
    return NULL;
}

/* Whether the request is a chat under `auto` that is long enough to be compressed. */
static bool may_need_passes(const multipass *engine, const rf_request *request)
{
    rf_compress_mode mode = request->compress.mode;
    if (mode == RF_COMPRESS_DEFAULT)
        mode = engine->config->plan.mode;
    size_t n_bytes = 0;
    for (int i = 0; i < request->chat.n_messages; i++)
        n_bytes += request->chat.messages[i].content.n;
    return request->input == RF_INPUT_CHAT && mode == RF_COMPRESS_AUTO && n_bytes > RF_SHORT_TURN_BYTES;
}

/* The first pass is the request as it was sent, and usually the only one. It is submitted on the caller's thread, so
 * that a refusal comes before any stream. */
static bool submit_first_pass(supervised *s, rf_error *err)
{
    rf_request *copy = rf_request_copy(s->run.request, err);
    if (!copy)
        return false;
    copy->split = &s->run.split;
    s->first_pass = rf_engine_submit(s->engine->inner, copy, err);
    return s->first_pass != NULL;
}

static void start_thread(supervised *s)
{
    multipass *engine = s->engine;
    pthread_mutex_lock(&engine->lock);
    engine->n_threads++;
    pthread_mutex_unlock(&engine->lock);
    pthread_t thread;
    rf_error err;
    if (rf_thread_start(&thread, supervise, s, &err)) {
        pthread_detach(thread);
        return;
    }
    err.code = RF_ERR_BUSY; /* other threads will end */
    rf_stream_close(s->first_pass);
    end_request(engine, &s->run, &err);
}

static rf_stream *submit(rf_engine *base, rf_request *request, rf_error *err)
{
    multipass *engine = (multipass *)base;
    if (!may_need_passes(engine, request))
        return rf_engine_submit(engine->inner, request, err);

    rf_stream *stream = NULL;
    supervised *s = rf_arena_alloc(&request->arena, 1, sizeof *s, err);
    if (s) {
        *s = (supervised){engine, .run = {engine->inner, .request = request}};
        if (submit_first_pass(s, err))
            stream = rf_stream_new(request, rf_stream_prompt_tokens(s->first_pass), err);
        if (!stream)
            rf_stream_close(s->first_pass);
    }
    if (!stream) {
        rf_request_free(request);
        return NULL;
    }
    s->run.stream = stream;
    s->run.report.prompt_tokens = rf_stream_prompt_tokens(stream);
    start_thread(s);
    return stream;
}

static rf_scores *score(rf_engine *base, rf_score_job job, bool (*wanted)(void *context), void *context, rf_error *err)
{
    return rf_engine_score(((multipass *)base)->inner, job, wanted, context, err);
}

static rf_engine_status get_status(rf_engine *base)
{
    rf_engine_status status = rf_engine_status_get(((multipass *)base)->inner);
    multipass *engine = ((multipass *)base)->counter;
    pthread_mutex_lock(&engine->lock);
    status.n_requests += engine->totals.n_requests;
    status.n_failed += engine->totals.n_failed;
    status.n_compressed += engine->totals.n_compressed;
    status.prompt_tokens += engine->totals.prompt_tokens;
    pthread_mutex_unlock(&engine->lock);
    return status;
}

static void close_engine(rf_engine *base)
{
    multipass *engine = (multipass *)base;
    pthread_mutex_lock(&engine->lock);
    while (engine->n_threads)
        pthread_cond_wait(&engine->thread_ended, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    rf_engine_close(engine->inner);
    pthread_cond_destroy(&engine->thread_ended);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

rf_engine *rf_multipass_open(rf_engine *inner, rf_engine *shared, const rf_engine_config *config, rf_error *err)
{
    multipass *engine = rf_alloc(1, sizeof *engine, err);
    if (!engine) {
        rf_engine_close(inner);
        return NULL;
    }
    engine->base = (rf_engine){close_engine, submit, score, get_status, inner->runtime};
    engine->inner = inner;
    engine->config = config;
    engine->counter = shared ? (multipass *)shared : engine;
    pthread_mutex_init(&engine->lock, NULL);
    rf_cond_init(&engine->thread_ended);
    return &engine->base;
}
