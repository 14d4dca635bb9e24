#include "engine/scheduler.h"

#include <assert.h>

#include "base/macros.h"
#include "engine/decode.h"
#include "model/host_weights.h"
#include "request/stream_writer.h"

enum { RESERVED_REPLY_TOKENS = 512 };

static int count_jobs(const rf_scheduler *scheduler, rf_job_state state)
{
    int n = 0;
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        n += job->state == state;
    return n;
}

static void set_state(rf_scheduler *scheduler, rf_job *job, rf_job_state state)
{
    rf_queue_count_running(scheduler->queue, (state == RF_JOB_RUNNING) - (job->state == RF_JOB_RUNNING));
    job->state = state;
}

/* Removes a job and ends it, as done or with `error`. Its sequence goes to the cache unless it failed. */
static void retire(rf_scheduler *scheduler, rf_job *job, const rf_error *error)
{
    rf_job **link = &scheduler->jobs;
    while (*link != job) {
        assert(*link);
        link = &(*link)->next;
    }
    *link = job->next;

    if (!error)
        rf_background_note_job(scheduler, job);
    rf_queue_leave(scheduler->queue, job, error);
    if (error && error->code != RF_ERR_CANCELLED) {
        rf_seq_free(job->cursor.seq);
        job->cursor.seq = NULL;
    }
    rf_cache_release(scheduler->cache, &job->cursor);
    rf_controller_end_reply(&scheduler->proposers->controller, &job->speculation);
    if (!error)
        rf_proposers_explain(scheduler->proposers, &job->speculation, &job->plan.report);
    job->plan.report.backend = scheduler->kv_pool->be->name;
    rf_job_end(job, error);
}

void rf_scheduler_add(rf_scheduler *scheduler, rf_job *job)
{
    rf_job **end = &scheduler->jobs;
    while (*end)
        end = &(*end)->next;
    *end = job;
    job->next = NULL;
    if (!job->failure.code)
        job->n_cached_on_arrival =
            rf_cache_peek(scheduler->cache, job->cursor.tenant, job->cursor.tokens->items, rf_job_count_cacheable(job));
}

void rf_scheduler_prune(rf_scheduler *scheduler, const rf_error *failure)
{
    static const rf_error hung_up = {RF_ERR_CANCELLED, .message = "the client hung up"};
    for (rf_job *job = scheduler->jobs, *next; job; job = next) {
        next = job->next;
        if (failure) {
            retire(scheduler, job, failure);
        } else if (job->failure.code) {
            rf_error error = job->failure; /* the job is freed before its error is written */
            retire(scheduler, job, &error);
        } else if (rf_stream_abandoned(job->stream)) {
            retire(scheduler, job, &hung_up);
        }
    }
}

/* The pages for the job's tokens and `n_more`, plus one for the copy of a shared page. */
static int pages_for(const rf_scheduler *scheduler, const rf_job *job, int n_more)
{
    int n_tokens = (int)job->cursor.tokens->n + n_more;
    return rf_count_pages(scheduler->kv_pool->layout.sliding, n_tokens, RF_PAGE_TOKENS) + 1;
}

static int pages_to_admit(const rf_scheduler *scheduler, const rf_job *job)
{
    return pages_for(scheduler, job, RF_MIN(rf_job_tokens_left(job), RESERVED_REPLY_TOKENS));
}

/* The pages that are reserved by the running jobs, from this job to the youngest. */
static int count_reserved_pages(const rf_scheduler *scheduler, const rf_job *job)
{
    int n_pages = 0;
    for (; job; job = job->next)
        if (job->state == RF_JOB_RUNNING)
            n_pages += RF_MAX(job->n_reserved_pages, pages_for(scheduler, job, 0));
    return n_pages;
}

/* The pages that the slots of so many jobs take. One of the pool's own is left for the snapshot that a job forks. */
static int count_slot_pages(const rf_scheduler *scheduler, int n_jobs)
{
    const rf_kv_pool *kv_pool = scheduler->kv_pool;
    return RF_MAX(n_jobs - (kv_pool->n_slots - 1), 0) * kv_pool->slot_pages;
}

/* A job may be admitted before an older one that does not fit, if that one will still fit once its elders are done. */
void rf_scheduler_admit(rf_scheduler *scheduler)
{
    if (!count_jobs(scheduler, RF_JOB_WAITING))
        return;
    int n_running = count_jobs(scheduler, RF_JOB_RUNNING);
    int n_unreserved = scheduler->kv_pool->n_pages - count_reserved_pages(scheduler, scheduler->jobs);
    for (rf_job *job = scheduler->jobs; job && n_running < scheduler->n_parallel; job = job->next) {
        if (job->state != RF_JOB_WAITING)
            continue;
        int n_pages = pages_to_admit(scheduler, job);
        if (n_pages + count_slot_pages(scheduler, n_running + 1) > n_unreserved) {
            int n_needed_later = n_pages + count_reserved_pages(scheduler, job);
            n_unreserved = RF_MIN(n_unreserved, scheduler->kv_pool->n_pages - n_needed_later);
            continue;
        }
        job->n_reserved_pages = n_pages;
        n_unreserved -= n_pages;
        n_running++;
        set_state(scheduler, job, RF_JOB_RUNNING);
    }
}

bool rf_scheduler_preempt(rf_scheduler *scheduler, rf_job *job, const rf_error *err)
{
    rf_job *youngest = job;
    for (rf_job *later = job; later; later = later->next)
        if (later->state == RF_JOB_RUNNING)
            youngest = later;
    if (count_jobs(scheduler, RF_JOB_RUNNING) == 1) {
        retire(scheduler, job, err);
        return false;
    }
    rf_cache_release(scheduler->cache, &youngest->cursor);
    rf_controller_forget(&scheduler->proposers->controller, &youngest->speculation);
    set_state(scheduler, youngest, RF_JOB_WAITING);
    return youngest != job;
}

bool rf_scheduler_reserve(rf_scheduler *scheduler, rf_job *job, int n_more)
{
    rf_error err;
    while (!rf_cache_reserve(scheduler->cache, job->cursor.seq, n_more, &err))
        if (!rf_scheduler_preempt(scheduler, job, &err))
            return false;
    return true;
}

void rf_scheduler_after_step(rf_scheduler *scheduler, rf_job *job, const rf_error *error)
{
    if (error || rf_job_is_done(job))
        retire(scheduler, job, error);
    else
        rf_queue_count(scheduler->queue, job);
}

bool rf_scheduler_rebalance(rf_scheduler *scheduler, double max_ms)
{
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (job->plan.report.reply_tokens)
            return false;
    return rf_rebalance_experts(scheduler->model, max_ms);
}

/* A reply's length is unknown, so it is expected to go on for as long again as it has so far. */
double rf_scheduler_least_ms(const rf_scheduler *scheduler)
{
    double least_ms = INFINITY;
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (rf_job_is_decoding(job))
            least_ms = fmin(least_ms, job->plan.report.decode_ms);
        else if (job->state == RF_JOB_RUNNING)
            least_ms =
                fmin(least_ms, rf_job_count_prefill_left(job) * 1e3 / rf_prefill_rate_tok_s(&scheduler->prefill_rate));
    return least_ms;
}

bool rf_scheduler_is_decoding(const rf_scheduler *scheduler)
{
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (rf_job_is_decoding(job))
            return true;
    return false;
}

bool rf_scheduler_only_decodes(const rf_scheduler *scheduler)
{
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (job->state != RF_JOB_WAITING && !rf_job_is_decoding(job))
            return false;
    return true;
}

/* The jobs of one decode step, with their next page reserved. They too are added oldest first. */
typedef struct {
    rf_job *jobs[RF_EXACT_ROWS];
    rf_error errors[RF_EXACT_ROWS];
    bool has_failed[RF_EXACT_ROWS];
    int n_jobs;
} decode_batch;

static bool sample_row(void *context, int i, float *logits, rf_token *token)
{
    decode_batch *batch = context;
    batch->has_failed[i] = !rf_job_sample(batch->jobs[i], logits, token, &batch->errors[i]);
    return !batch->has_failed[i] && !rf_job_is_done(batch->jobs[i]);
}

/* A job that cannot get pages for draft tokens decodes one token only. */
static rf_decode_slot make_slot(rf_scheduler *scheduler, rf_job *job)
{
    rf_error ignored;
    bool has_room = rf_cache_reserve(scheduler->cache, job->cursor.seq, RF_EXACT_ROWS, &ignored);
    return (rf_decode_slot){&job->speculation, job->cursor.seq, job->cursor.tokens->items,
                            .n_left = has_room ? rf_job_tokens_left(job) : 1};
}

static void run_decode_batch(rf_scheduler *scheduler, decode_batch *batch)
{
    rf_decode_context context = {
        .controller = &scheduler->proposers->controller,
        .runner = scheduler->runner,
        .logits = scheduler->logits,
        .n_vocab = scheduler->model->config.n_vocab,
        .sample = sample_row,
        .context = batch,
    };
    rf_decode_slot slots[RF_EXACT_ROWS];
    for (int i = 0; i < batch->n_jobs; i++)
        slots[i] = make_slot(scheduler, batch->jobs[i]);
    rf_error err;
    bool ok = rf_decode_step(&context, slots, batch->n_jobs, &err);
    for (int i = 0; i < batch->n_jobs; i++) {
        const rf_error *own_error = batch->has_failed[i] ? &batch->errors[i] : NULL;
        rf_seq_truncate(slots[i].seq, slots[i].seq->n_tokens); /* frees the pages that rejected draft tokens took */
        rf_scheduler_after_step(scheduler, batch->jobs[i], ok ? own_error : &err);
    }
}

bool rf_scheduler_decode(rf_scheduler *scheduler)
{
    bool has_work = rf_scheduler_is_decoding(scheduler);
    for (rf_job *job = scheduler->jobs, *next; job;) {
        decode_batch batch = {0};
        for (; job && batch.n_jobs < RF_EXACT_ROWS; job = next) {
            next = job->next;
            if (rf_job_is_decoding(job) && rf_scheduler_reserve(scheduler, job, 1))
                batch.jobs[batch.n_jobs++] = job;
        }
        if (batch.n_jobs)
            run_decode_batch(scheduler, &batch);
    }
    return has_work;
}
