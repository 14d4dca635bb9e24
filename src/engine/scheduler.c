#include "engine/scheduler.h"

#include <assert.h>

#include "base/log.h"
#include "base/macros.h"
#include "engine/decode.h"
#include "engine/memory_plan.h"
#include "model/host_weights.h"
#include "os/clock.h"
#include "request/stream_writer.h"

enum {
    RESERVED_REPLY_TOKENS = 512,
    MAX_OVERTAKES = 7,      /* after so many chunks in a row for shorter prompts, the oldest prompt gets one */
    REBALANCE_DIVISOR = 20, /* moving experts may delay a prompt by this fraction of a step, as they may be on disk */
    MIN_RETRIED_ROWS = 64,
};

void rf_scheduler_init(rf_scheduler *scheduler)
{
    pthread_mutex_init(&scheduler->cache_lock, NULL);
    pthread_mutex_init(&scheduler->cache_turnstile, NULL);
}

void rf_scheduler_destroy(rf_scheduler *scheduler)
{
    pthread_mutex_destroy(&scheduler->cache_lock);
    pthread_mutex_destroy(&scheduler->cache_turnstile);
}

void rf_scheduler_lock_cache(rf_scheduler *scheduler)
{
    pthread_mutex_lock(&scheduler->cache_turnstile);
    pthread_mutex_lock(&scheduler->cache_lock);
    pthread_mutex_unlock(&scheduler->cache_turnstile);
}

void rf_scheduler_unlock_cache(rf_scheduler *scheduler)
{
    pthread_mutex_unlock(&scheduler->cache_lock);
}

int rf_scheduler_peek(rf_scheduler *scheduler, rf_tenant tenant, const rf_token *tokens, int n_tokens)
{
    rf_scheduler_lock_cache(scheduler);
    int n_cached = rf_cache_peek(scheduler->cache, tenant, tokens, n_tokens);
    rf_scheduler_unlock_cache(scheduler);
    return n_cached;
}

rf_move_status rf_scheduler_save(rf_scheduler *scheduler)
{
    rf_scheduler_lock_cache(scheduler);
    rf_move_status status = rf_cache_save(scheduler->cache);
    rf_scheduler_unlock_cache(scheduler);
    return status;
}

static bool reserve_pages(rf_scheduler *scheduler, rf_job *job, int n_more, rf_error *err)
{
    rf_scheduler_lock_cache(scheduler);
    bool ok = rf_cache_reserve(scheduler->cache, job->cursor.seq, n_more, err);
    rf_scheduler_unlock_cache(scheduler);
    return ok;
}

static void release_to_cache(rf_scheduler *scheduler, rf_job *job)
{
    rf_scheduler_lock_cache(scheduler);
    rf_cache_release(scheduler->cache, &job->cursor);
    rf_scheduler_unlock_cache(scheduler);
}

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
    rf_scheduler_lock_cache(scheduler);
    rf_cache_keep(scheduler->cache, &job->cursor);
    rf_scheduler_unlock_cache(scheduler);
    rf_controller_end_reply(&scheduler->proposers->controller, &job->speculation);
    if (!error)
        rf_proposers_explain(scheduler->proposers, &job->speculation, &job->plan.report);
    job->plan.report.backend = scheduler->kv_pool->be->name;
    rf_job_end(job, error);

    rf_scheduler_lock_cache(scheduler);
    rf_cache_free_spare_room(scheduler->cache);
    rf_scheduler_unlock_cache(scheduler);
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
            rf_scheduler_peek(scheduler, job->cursor.tenant, job->cursor.tokens->items, rf_job_count_cacheable(job));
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

/* `job` lacks pages, so the youngest running job is preempted. Returns false if `job` cannot go on: it was the
 * youngest, or it was the only one and has now failed with `err`. */
static bool preempt_youngest(rf_scheduler *scheduler, rf_job *job, const rf_error *err)
{
    rf_job *youngest = job;
    for (rf_job *later = job; later; later = later->next)
        if (later->state == RF_JOB_RUNNING)
            youngest = later;
    if (count_jobs(scheduler, RF_JOB_RUNNING) == 1) {
        retire(scheduler, job, err);
        return false;
    }
    release_to_cache(scheduler, youngest);
    rf_controller_forget(&scheduler->proposers->controller, &youngest->speculation);
    set_state(scheduler, youngest, RF_JOB_WAITING);
    return youngest != job;
}

static bool reserve_or_preempt(rf_scheduler *scheduler, rf_job *job, int n_more)
{
    rf_error err;
    while (!reserve_pages(scheduler, job, n_more, &err))
        if (!preempt_youngest(scheduler, job, &err))
            return false;
    return true;
}

/* Retires a job that is done or has failed, or else updates the totals. `error` is NULL if its step succeeded. */
static void after_step(rf_scheduler *scheduler, rf_job *job, const rf_error *error)
{
    if (error || rf_job_is_done(job))
        retire(scheduler, job, error);
    else
        rf_queue_count(scheduler->queue, job);
}

/* The jobs of one prefill step, with their pages reserved. They are added oldest first, so adding one never preempts
 * another that is already in the batch. */
typedef struct {
    rf_job *jobs[RF_EXACT_ROWS];
    rf_batch_item items[RF_EXACT_ROWS];
    int n_jobs, n_rows, n_logits;
} prefill_batch;

static rf_batch_item next_chunk(rf_scheduler *scheduler, const rf_job *job, int max_rows)
{
    int n_wanted = rf_job_batch_item(job, max_rows).n_tokens;
    rf_scheduler_lock_cache(scheduler);
    int n_rows = rf_cache_fit_step(scheduler->cache, &job->cursor, n_wanted);
    rf_scheduler_unlock_cache(scheduler);
    return rf_job_batch_item(job, n_rows);
}

static bool reach_images(rf_scheduler *scheduler, rf_job *job, int max_rows, rf_error *err)
{
    return rf_prefill_images_reach(&job->images, &scheduler->image_encoder, job->cursor.tenant,
                                   job->cursor.seq->n_tokens, max_rows, err);
}

static void add_to_batch(rf_scheduler *scheduler, prefill_batch *batch, rf_job *job, int max_rows)
{
    rf_error err;
    if (!reach_images(scheduler, job, max_rows, &err)) {
        retire(scheduler, job, &err);
        return;
    }
    if (rf_prefill_images_wait(&job->images))
        return;
    rf_batch_item item = next_chunk(scheduler, job, max_rows);
    if (!reserve_or_preempt(scheduler, job, item.n_tokens))
        return;
    if (!job->plan.report.prefilled_tokens)
        rf_job_report_prefill(job);
    item.logits = scheduler->logits + (size_t)batch->n_logits * scheduler->model->config.n_vocab;
    batch->jobs[batch->n_jobs] = job;
    batch->items[batch->n_jobs++] = item;
    batch->n_rows += item.n_tokens;
    batch->n_logits += item.n_logits;
}

static void note_prefill(rf_scheduler *scheduler, rf_job *job, double start_ms)
{
    int n_prefilled = job->cursor.seq->n_tokens;
    rf_scheduler_lock_cache(scheduler);
    rf_cache_snapshot_if_due(scheduler->cache, &job->cursor);
    rf_scheduler_unlock_cache(scheduler);
    job->plan.report.prefill_ms += rf_now_ms() - start_ms;
    if (n_prefilled < job->cursor.n_prompt)
        rf_job_progress(job, false, (double)n_prefilled / job->cursor.n_prompt);
}

/* Another program may have taken the memory that a step needs. The job then starts again from its longest cached
 * prefix, in shorter steps. */
static bool retry_in_shorter_steps(rf_scheduler *scheduler, const prefill_batch *batch, const rf_error *err)
{
    if (err->code != RF_ERR_MEMORY || batch->n_rows < 2 * MIN_RETRIED_ROWS)
        return false;
    rf_job *job = batch->jobs[0];
    scheduler->max_rows = batch->n_rows / 2;
    rf_warn("going on in steps of %d tokens: %s", scheduler->max_rows, err->message);
    rf_runner_trim(scheduler->runner);
    rf_scheduler_lock_cache(scheduler);
    rf_seq_free(job->cursor.seq);
    job->cursor.seq = NULL;
    rf_cache_keep(scheduler->cache, &job->cursor);
    rf_scheduler_unlock_cache(scheduler);
    return true;
}

bool rf_scheduler_rebalance(rf_scheduler *scheduler, double max_ms)
{
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (job->plan.report.reply_tokens)
            return false;
    return rf_rebalance_experts(scheduler->model, max_ms);
}

static void run_prefill_batch(rf_scheduler *scheduler, const prefill_batch *batch)
{
    rf_error err;
    double start_ms = rf_now_ms();
    bool ok = batch->n_jobs && rf_forward(scheduler->runner, batch->items, batch->n_jobs, NULL, &err);
    if (!ok && batch->n_jobs && retry_in_shorter_steps(scheduler, batch, &err))
        return;
    if (ok && batch->n_logits <= 1)
        rf_prefill_rate_note(&scheduler->prefill_rate, batch->n_rows, rf_now_ms() - start_ms);
    if (ok && batch->n_rows > RF_EXACT_ROWS)
        rf_scheduler_rebalance(scheduler, (rf_now_ms() - start_ms) / REBALANCE_DIVISOR);
    for (int i = 0; i < batch->n_jobs; i++) {
        if (ok)
            note_prefill(scheduler, batch->jobs[i], start_ms);
        bool has_succeeded =
            ok && reach_images(scheduler, batch->jobs[i], 0, &err) &&
            rf_job_finish_chunk(batch->jobs[i], &batch->items[i], scheduler->model->config.n_vocab, &err);
        after_step(scheduler, batch->jobs[i], has_succeeded ? NULL : &err);
    }
}

static bool is_prefilling(const rf_job *job)
{
    return job->state == RF_JOB_RUNNING && !rf_job_is_decoding(job) && !rf_prefill_images_wait(&job->images);
}

/* The tokens left to prefill. Before a job has resumed, this is an estimate from what was cached when it arrived. */
static int count_prefill_left(const rf_job *job)
{
    return RF_MIN(rf_job_count_pending(job), (int)job->cursor.tokens->n - job->n_cached_on_arrival);
}

/* A reply's length is unknown, so it is expected to go on for as long again as it has so far. */
double rf_scheduler_least_ms(const rf_scheduler *scheduler)
{
    double least_ms = INFINITY;
    for (const rf_job *job = scheduler->jobs; job; job = job->next)
        if (rf_job_is_decoding(job))
            least_ms = fmin(least_ms, job->plan.report.decode_ms);
        else if (job->state == RF_JOB_RUNNING)
            least_ms = fmin(least_ms, count_prefill_left(job) * 1e3 / rf_prefill_rate_tok_s(&scheduler->prefill_rate));
    return least_ms;
}

/* Usually the prompt with the least left to prefill, so that a short request is not stuck behind a long one. */
static rf_job *choose_prompt(rf_scheduler *scheduler)
{
    rf_job *oldest = NULL, *shortest = NULL;
    for (rf_job *job = scheduler->jobs; job; job = job->next)
        if (is_prefilling(job)) {
            if (!oldest)
                oldest = job;
            if (!shortest || count_prefill_left(job) < count_prefill_left(shortest))
                shortest = job;
        }
    bool overtakes = shortest != oldest && scheduler->n_overtakes < MAX_OVERTAKES;
    scheduler->n_overtakes = overtakes ? scheduler->n_overtakes + 1 : 0;
    return overtakes ? shortest : oldest;
}

/* Moves the job to its longest cached prefix. False while a restore is under way, or if the job was preempted or
 * failed. */
static bool resume(rf_scheduler *scheduler, rf_job *job)
{
    rf_error err;
    bool ready;
    double start_ms = rf_now_ms();
    rf_background_hand_over(scheduler, job);
    for (;;) {
        rf_scheduler_lock_cache(scheduler);
        bool has_room = rf_cache_resume(scheduler->cache, &job->cursor, rf_job_count_cacheable(job), &ready, &err);
        rf_scheduler_unlock_cache(scheduler);
        if (has_room)
            break;
        if (!preempt_youngest(scheduler, job, &err))
            return false;
    }
    if (ready)
        job->cursor.seq->rope = job->images.rope;
    rf_report *report = &job->plan.report;
    report->prefill_ms += rf_now_ms() - start_ms;
    if (job->cursor.used_background && !report->compressed && !report->used_background_prefill) {
        report->used_background_prefill = true;
        rf_report_note(report, "it was prefilled in the background after an earlier turn");
    }
    return ready;
}

/* Prompts with only a few tokens left share a step, which is exact as long as it is no larger than a decode step. */
bool rf_scheduler_prefill(rf_scheduler *scheduler, int max_rows)
{
    for (rf_job *job = scheduler->jobs; job; job = job->next)
        rf_job_report_encoding(job);
    prefill_batch batch = {0};
    rf_job *job = choose_prompt(scheduler);
    if (!job) {
        scheduler->max_rows = 0;
        return false;
    }
    if (!resume(scheduler, job))
        return true;
    if (scheduler->image_encoder.has_scratch)
        max_rows = RF_MIN(max_rows, RF_SWAP_ROWS);
    if (scheduler->max_rows)
        max_rows = RF_MIN(max_rows, scheduler->max_rows);
    rf_job *next = job->next;
    add_to_batch(scheduler, &batch, job, job->n_prompt_logprobs_left ? RF_MIN(max_rows, RF_LOGIT_ROWS) : max_rows);
    for (job = next; job && batch.n_rows < RF_EXACT_ROWS; job = next) {
        next = job->next;
        int n_room = RF_EXACT_ROWS - batch.n_rows;
        if (!is_prefilling(job) || count_prefill_left(job) > n_room)
            continue;
        if (resume(scheduler, job) && rf_job_count_pending(job) <= n_room)
            add_to_batch(scheduler, &batch, job, n_room);
    }
    run_prefill_batch(scheduler, &batch);
    return true;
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
    bool has_room = reserve_pages(scheduler, job, RF_EXACT_ROWS, &ignored);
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
        after_step(scheduler, batch->jobs[i], ok ? own_error : &err);
    }
}

bool rf_scheduler_decode(rf_scheduler *scheduler)
{
    bool has_work = rf_scheduler_is_decoding(scheduler);
    for (rf_job *job = scheduler->jobs, *next; job;) {
        decode_batch batch = {0};
        for (; job && batch.n_jobs < RF_EXACT_ROWS; job = next) {
            next = job->next;
            if (rf_job_is_decoding(job) && reserve_or_preempt(scheduler, job, 1))
                batch.jobs[batch.n_jobs++] = job;
        }
        if (batch.n_jobs)
            run_decode_batch(scheduler, &batch);
    }
    return has_work;
}
