#include "engine/batch.h"

#include "base/clock.h"
#include "base/macros.h"

enum {
    CLAIMED_REPLY_TOKENS = 512,
    MAX_OVERTAKES = 7, /* chunks in a row; then the oldest prompt gets one, however many shorter ones come */
};

int rf_batch_count(const rf_batch *batch, rf_job_state state)
{
    int n = 0;
    for (const rf_job *job = batch->jobs; job; job = job->next)
        n += job->state == state;
    return n;
}

void rf_batch_set_state(rf_batch *batch, rf_job *job, rf_job_state state)
{
    job->state = state;
    rf_inbox_set_running(batch->inbox, rf_batch_count(batch, RF_JOB_RUNNING) + rf_batch_count(batch, RF_JOB_SCORING));
}

void rf_batch_retire(rf_batch *batch, rf_job *job, const rf_error *error)
{
    rf_job **link = &batch->jobs;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;

    bool is_errand = job->errand != NULL; /* then it is gone as soon as its caller goes on */
    rf_inbox_leave(batch->inbox, job, error);
    if (is_errand)
        return;
    if (error && error->code != RF_ERR_CANCELLED) {
        rf_seq_free(job->cursor.seq);
        job->cursor.seq = NULL;
    }
    rf_cache_release(batch->cache, &job->cursor);
    job->plan.report.backend = batch->store->be->name;
    rf_job_end(job, error);
}

/* The pages for its tokens so far, `n_more`, and the copy of a page that it shares. */
static int pages_for(const rf_job *job, int n_more)
{
    return RF_CEIL_DIV((int)job->cursor.tokens->n + n_more, RF_PAGE_TOKENS) + 1;
}

static int first_claim(const rf_job *job)
{
    int n_left = job->plan.max_tokens - rf_generation_outcome(job->generation)->n_tokens;
    return pages_for(job, RF_MIN(n_left, CLAIMED_REPLY_TOKENS));
}

/* The claims of the running jobs from this one on. */
static int count_claims(const rf_job *job)
{
    int n_pages = 0;
    for (; job; job = job->next)
        if (job->state == RF_JOB_RUNNING)
            n_pages += RF_MAX(job->n_claimed_pages, pages_for(job, 0));
    return n_pages;
}

/* A job may overtake one that does not fit, as long as that one will fit once the jobs before it are done. */
void rf_batch_admit(rf_batch *batch)
{
    if (!rf_batch_count(batch, RF_JOB_WAITING))
        return;
    int n_places = batch->n_parallel - rf_batch_count(batch, RF_JOB_RUNNING);
    int n_unclaimed = batch->store->n_pages - count_claims(batch->jobs);
    for (rf_job *job = batch->jobs; job && n_places > 0; job = job->next) {
        if (job->state != RF_JOB_WAITING)
            continue;
        int n_pages = first_claim(job);
        if (n_pages > n_unclaimed) {
            n_unclaimed = RF_MIN(n_unclaimed, batch->store->n_pages - n_pages - count_claims(job));
            continue;
        }
        job->n_claimed_pages = n_pages;
        n_unclaimed -= n_pages;
        n_places--;
        rf_batch_set_state(batch, job, RF_JOB_RUNNING);
    }
}

/* `job` found too few pages, so the youngest running job gives way. False if `job` does not go on: it was that one, or
 * it was alone and has failed with `err`. */
static bool give_way(rf_batch *batch, rf_job *job, const rf_error *err)
{
    rf_job *youngest = job;
    for (rf_job *later = job; later; later = later->next)
        if (later->state == RF_JOB_RUNNING)
            youngest = later;
    if (rf_batch_count(batch, RF_JOB_RUNNING) == 1) {
        rf_batch_retire(batch, job, err);
        return false;
    }
    rf_cache_release(batch->cache, &youngest->cursor);
    rf_batch_set_state(batch, youngest, RF_JOB_WAITING);
    return youngest != job;
}

static bool reserve(rf_batch *batch, rf_job *job, int n_more)
{
    rf_error err;
    while (!rf_cache_reserve(batch->cache, job->cursor.seq, n_more, &err))
        if (!give_way(batch, job, &err))
            return false;
    return true;
}

static void take_logits(rf_batch *batch, rf_job *job, const rf_feed *feed)
{
    rf_error err;
    if (!rf_job_take(job, feed, batch->model->config.n_vocab, &err))
        rf_batch_retire(batch, job, &err);
    else if (rf_job_is_done(job))
        rf_batch_retire(batch, job, NULL);
    else
        rf_inbox_count(batch->inbox, job);
}

/* The prompt with the least left to read, so that a short request is not stuck behind a long one. One that has not
 * begun counts for what its plan found uncached. */
static rf_job *choose_prompt(rf_batch *batch)
{
    rf_job *oldest = NULL, *shortest = NULL;
    int least = INT32_MAX;
    for (rf_job *job = batch->jobs; job; job = job->next) {
        if (job->state != RF_JOB_RUNNING || rf_job_is_decoding(job))
            continue;
        int n_left = RF_MIN(rf_job_unread(job), (int)job->cursor.tokens->n - job->n_found_cached);
        if (n_left < least) {
            shortest = job;
            least = n_left;
        }
        oldest = oldest ? oldest : job;
    }
    bool overtakes = shortest != oldest && batch->n_overtakes < MAX_OVERTAKES;
    batch->n_overtakes = overtakes ? batch->n_overtakes + 1 : 0;
    return overtakes ? shortest : oldest;
}

static void read_chunk(rf_batch *batch, rf_job *job, int max_rows)
{
    rf_feed feed = rf_job_feed(job, job->n_unechoed ? RF_MIN(max_rows, RF_LOGIT_ROWS) : max_rows);
    feed.logits = batch->logits;
    if (!reserve(batch, job, feed.n_tokens))
        return;
    rf_error err;
    double start_ms = rf_now_ms();
    if (!rf_forward(batch->runner, &feed, 1, NULL, &err)) {
        rf_batch_retire(batch, job, &err);
        return;
    }
    if (!job->n_unechoed)
        rf_pace_note(&batch->pace, feed.n_tokens, rf_now_ms() - start_ms);
    rf_cache_note(batch->cache, &job->cursor);
    job->plan.report.prefill_ms += rf_now_ms() - start_ms;
    if (feed.seq->n_tokens < job->cursor.n_prompt)
        rf_job_progress(job, false, (double)feed.seq->n_tokens / job->cursor.n_prompt);
    take_logits(batch, job, &feed);
}

bool rf_batch_prefill(rf_batch *batch, int max_rows)
{
    rf_job *job = choose_prompt(batch);
    if (!job)
        return false;
    rf_error err;
    bool ready;
    double start_ms = rf_now_ms();
    while (!rf_cache_resume(batch->cache, &job->cursor, rf_job_skippable(job), &ready, &err))
        if (!give_way(batch, job, &err))
            return true;
    job->plan.report.prefill_ms += rf_now_ms() - start_ms;
    if (ready)
        read_chunk(batch, job, max_rows);
    return true;
}

bool rf_batch_is_decoding(const rf_batch *batch)
{
    for (const rf_job *job = batch->jobs; job; job = job->next)
        if (rf_job_is_decoding(job))
            return true;
    return false;
}

static void decode_group(rf_batch *batch, rf_job **jobs, int n_jobs)
{
    rf_feed feeds[RF_EXACT_ROWS] = {0};
    for (int i = 0; i < n_jobs; i++) {
        feeds[i] = rf_job_feed(jobs[i], 1);
        feeds[i].logits = batch->logits + (size_t)i * batch->model->config.n_vocab;
    }
    rf_error err;
    bool ok = rf_forward(batch->runner, feeds, n_jobs, NULL, &err);
    for (int i = 0; i < n_jobs; i++) {
        if (ok)
            take_logits(batch, jobs[i], &feeds[i]);
        else
            rf_batch_retire(batch, jobs[i], &err);
    }
}

/* Only a younger job ever gives way, so those already in the group stay as they are. */
bool rf_batch_decode(rf_batch *batch)
{
    bool any = false;
    for (rf_job *job = batch->jobs, *next; job;) {
        rf_job *group[RF_EXACT_ROWS];
        int n = 0;
        for (; job && n < RF_EXACT_ROWS; job = next) {
            next = job->next;
            any |= rf_job_is_decoding(job);
            if (rf_job_is_decoding(job) && reserve(batch, job, 1))
                group[n++] = job;
        }
        if (n)
            decode_group(batch, group, n);
    }
    return any;
}
