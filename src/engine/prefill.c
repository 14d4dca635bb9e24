#include "engine/prefill.h"

#include "base/log.h"
#include "base/macros.h"
#include "engine/memory_plan.h"
#include "os/clock.h"

enum {
    MAX_OVERTAKES = 7,      /* after so many chunks in a row for shorter prompts, the oldest prompt gets one */
    REBALANCE_DIVISOR = 20, /* moving experts may delay a prompt by this fraction of a step, as they may be on disk */
    MIN_RETRIED_ROWS = 64,
};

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
    return rf_job_batch_item(job, rf_cache_fit_step(scheduler->cache, &job->cursor, n_wanted));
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
        rf_scheduler_after_step(scheduler, job, &err);
        return;
    }
    if (rf_prefill_images_wait(&job->images))
        return;
    rf_batch_item item = next_chunk(scheduler, job, max_rows);
    if (!rf_scheduler_reserve(scheduler, job, item.n_tokens))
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
    rf_cache_snapshot_if_due(scheduler->cache, &job->cursor);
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
    rf_seq_free(job->cursor.seq);
    job->cursor.seq = NULL;
    rf_cache_release(scheduler->cache, &job->cursor);
    return true;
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
        rf_scheduler_after_step(scheduler, batch->jobs[i], has_succeeded ? NULL : &err);
    }
}

static bool is_prefilling(const rf_job *job)
{
    return job->state == RF_JOB_RUNNING && !rf_job_is_decoding(job) && !rf_prefill_images_wait(&job->images);
}

/* Usually the prompt with the least left to prefill, so that a short request is not stuck behind a long one. */
static rf_job *choose_prompt(rf_scheduler *scheduler)
{
    rf_job *oldest = NULL, *shortest = NULL;
    for (rf_job *job = scheduler->jobs; job; job = job->next)
        if (is_prefilling(job)) {
            if (!oldest)
                oldest = job;
            if (!shortest || rf_job_count_prefill_left(job) < rf_job_count_prefill_left(shortest))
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
    while (!rf_cache_resume(scheduler->cache, &job->cursor, rf_job_count_cacheable(job), &ready, &err))
        if (!rf_scheduler_preempt(scheduler, job, &err))
            return false;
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
bool rf_prefill_step(rf_scheduler *scheduler, int max_rows)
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
        if (!is_prefilling(job) || rf_job_count_prefill_left(job) > n_room)
            continue;
        if (resume(scheduler, job) && rf_job_count_pending(job) <= n_room)
            add_to_batch(scheduler, &batch, job, n_room);
    }
    run_prefill_batch(scheduler, &batch);
    return true;
}
