#include "engine/planning.h"

#include "request/stream_writer.h"

/* One job while it is planned. */
typedef struct {
    rf_instance *instance;
    rf_job *job;
    rf_planning_entry entry;
    bool is_cached_whole; /* then it is served whole, whatever earlier turns were */
} planning;

static int count_cached(const planning *p, const rf_tokens *tokens, int n_tokens)
{
    return rf_cache_peek(p->instance->scheduler.cache, p->job->request->tenant, tokens->items, n_tokens);
}

static rf_uncached find_uncached(void *context, const rf_prompt *prompt)
{
    const planning *p = context;
    const rf_tokens *tokens = &prompt->tokens;
    size_t n_cached = count_cached(p, tokens, tokens->n);
    rf_uncached uncached = {.n_tokens = (int)(tokens->n - n_cached)};
    for (size_t i = n_cached; i < tokens->n; i++)
        uncached.n_bytes += rf_token_text(p->instance->model->tokenizer, tokens->items[i]).n;
    return uncached;
}

static bool check_cache(const planning *p)
{
    const rf_plan *plan = &p->job->plan;
    const rf_tokens *tokens = &plan->prompt.tokens;
    if (!plan->may_stay_whole)
        return false;
    int n_cached = count_cached(p, tokens, tokens->n);
    return rf_plan_is_cached_whole(p->instance->planner, plan, (int)tokens->n - n_cached);
}

/* While a scoring waits or runs, another request may prefill the same text. The scoring is then cancelled. */
static bool on_progress(void *context, double share_done)
{
    planning *p = context;
    rf_job_progress(p->job, true, share_done);
    p->is_cached_whole = check_cache(p);
    return !p->is_cached_whole && !rf_stream_abandoned(p->job->stream);
}

static rf_scores *score(void *context, rf_score_job job, rf_error *err)
{
    planning *p = context;
    job.progress = on_progress;
    job.context = p;
    return rf_runtime_score(p->instance->runtime, job, err);
}

static bool decode_images(const planning *p, rf_error *err)
{
    rf_job *job = p->job;
    if (!job->images.n)
        return true;
    int n_cached = count_cached(p, job->cursor.tokens, rf_job_count_cacheable(job));
    return rf_prefill_images_decode_ahead(&job->images, &p->instance->model->vision->spec, n_cached, err);
}

static void make_plan(planning *p)
{
    rf_scheduler *scheduler = &p->instance->scheduler;
    rf_job *job = p->job;
    rf_plan_host host = {rf_prefill_rate_tok_s(&scheduler->prefill_rate), find_uncached, score, p};
    bool needs_snapshots = rf_layout_needs_snapshots(&scheduler->kv_pool->layout);
    int chunk_rows = scheduler->prefill_rate.max_rows;
    if (needs_snapshots)
        job->whole_snapshots = rf_snapshot_points_choose(&job->plan.prompt, chunk_rows);

    rf_error err;
    bool ok = false;
    if (!p->is_cached_whole)
        ok = rf_plan_make(p->instance->planner, job->request, &host, &job->plan, &err);
    if (!ok && p->is_cached_whole) /* from the start, or since its scoring began */
        ok = rf_plan_keep_whole(p->instance->planner, job->request, &job->plan, &err);
    if (!ok || !rf_job_start(job, needs_snapshots, chunk_rows, &err) || !decode_images(p, &err))
        job->failure = err;
}

/* Posting the job is the last use of the engine, which may close as soon as the job has ended. */
static void finish(planning *p)
{
    rf_queue *queue = &p->instance->runtime->queue;
    rf_job *job = p->job;
    rf_queue_end_planning(queue, &p->entry);
    free(p);
    rf_queue_post(queue, job);
}

static void *run_thread(void *context)
{
    planning *p = context;
    if (rf_queue_await_same_text(&p->instance->runtime->queue, &p->entry, p->job->stream, &p->job->failure)) {
        p->is_cached_whole = check_cache(p);
        make_plan(p);
    }
    finish(p);
    return NULL;
}

void rf_planning_start(rf_instance *instance, rf_job *job)
{
    rf_queue *queue = &instance->runtime->queue;
    if (!rf_plan_may_compress(&job->plan)) {
        make_plan(&(planning){instance, .job = job});
        rf_queue_post(queue, job);
        return;
    }
    planning *p = rf_alloc(1, sizeof *p, &job->failure);
    if (!p) {
        rf_queue_post(queue, job);
        return;
    }
    *p = (planning){instance, .job = job};
    rf_queue_begin_planning(queue, &p->entry, job->request);
    pthread_t thread;
    if (rf_thread_start(&thread, run_thread, p, &job->failure))
        pthread_detach(thread);
    else
        finish(p);
}
