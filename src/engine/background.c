#include "engine/background.h"

#include <assert.h>

#include "base/log.h"
#include "base/macros.h"
#include "engine/scheduler.h"

enum {
    CHUNK_MS = 100,             /* about the longest that a request waits for a background chunk */
    IN_USE_MS = 10 * 60 * 1000, /* a cache entry is in use for this long after a request last used it */
};

static int count_common(const rf_tokens *a, const rf_tokens *b)
{
    size_t n = 0;
    while (n < a->n && n < b->n && a->items[n] == b->items[n])
        n++;
    return (int)n;
}

/* Tells the cache about the first prompt's sequence, if it has begun. */
static void tell_cache(rf_scheduler *scheduler, bool is_stepping)
{
    rf_background *background = &scheduler->background;
    rf_cache_background state = {0};
    if (background->cursor.tokens)
        state = (rf_cache_background){&background->cursor, background->prompts[0].in_use_since, is_stepping};
    rf_cache_set_background(scheduler->cache, state);
}

static void free_prompt(rf_background_prompt *prompt)
{
    free(prompt->tokens.items);
    rf_prefill_images_free(&prompt->images);
}

static void remove_prompt(rf_scheduler *scheduler, int i)
{
    rf_background *background = &scheduler->background;
    if (i == 0) {
        rf_seq_free(background->cursor.seq);
        background->cursor = (rf_cursor){0};
        tell_cache(scheduler, false);
    }
    rf_background_prompt *prompt = &background->prompts[i];
    free_prompt(prompt);
    background->n_prompts--;
    memmove(prompt, prompt + 1, (background->n_prompts - i) * sizeof *prompt);
    rf_queue_count_background(scheduler->queue, -1, 0);
}

void rf_background_clear(rf_scheduler *scheduler)
{
    while (scheduler->background.n_prompts)
        remove_prompt(scheduler, 0);
}

/* The queued prompt that is mostly a prefix of these tokens, and so an earlier turn of their conversation; or -1. */
static int find_earlier_turn(const rf_background *background, rf_tenant tenant, const rf_tokens *tokens)
{
    for (int i = 0; i < background->n_prompts; i++) {
        const rf_background_prompt *prompt = &background->prompts[i];
        if (rf_tenant_equal(prompt->tenant, tenant) && 2 * count_common(&prompt->tokens, tokens) > prompt->n_prompt)
            return i;
    }
    return -1;
}

/* Whether the job was compressed, and its whole text fits the context and, beside the compressed one, the KV pool. */
static bool is_eligible(const rf_scheduler *scheduler, const rf_job *job)
{
    const rf_plan *plan = &job->plan;
    int n_served = (int)plan->prompt.tokens.n;
    int n_whole = (int)plan->sent.n + n_served - job->cursor.n_prompt;
    rf_sliding_groups sliding = scheduler->kv_pool->layout.sliding;
    int n_pages = rf_count_pages(sliding, n_whole, RF_PAGE_TOKENS) + rf_count_pages(sliding, n_served, 1);
    return plan->report.compressed && plan->may_stay_whole && n_whole < plan->target.n_context &&
           n_pages < scheduler->kv_pool->n_pages;
}

/* The same tokens that the job's sequence would contain if it had been served whole: all but the reply's last. */
static bool make_prompt(rf_background_prompt *prompt, const rf_job *job, rf_error *err)
{
    const rf_tokens *sent = &job->plan.sent, *served = &job->plan.prompt.tokens;
    int n_reply = RF_MAX((int)served->n - job->cursor.n_prompt - 1, 0);
    *prompt = (rf_background_prompt){job->request->tenant, .n_prompt = (int)sent->n,
                                     .in_use_since = rf_priority_now() - IN_USE_MS};
    if (!rf_prefill_images_init(&prompt->images, job->images.items, job->images.n, sent, false, err) ||
        !rf_array_reserve(&prompt->tokens, sent->n + n_reply, err)) {
        free_prompt(prompt);
        return false;
    }
    memcpy(prompt->tokens.items, sent->items, sent->n * sizeof(rf_token));
    memcpy(prompt->tokens.items + sent->n, served->items + job->cursor.n_prompt, n_reply * sizeof(rf_token));
    prompt->tokens.n = sent->n + n_reply;

    /* Slots may be scarce, so they go only to the snapshots that the next turn is likely to resume from. */
    for (int i = 0; i < job->whole_snapshots.n; i++)
        if (job->whole_snapshots.items[i].is_resume_point)
            prompt->snapshots.items[prompt->snapshots.n++] = job->whole_snapshots.items[i];
    return true;
}

/* Points the cursor at the first prompt. It goes on with `seq`, unless that is NULL. */
static void begin_first(rf_background *background, rf_seq *seq)
{
    const rf_background_prompt *prompt = &background->prompts[0];
    background->cursor = (rf_cursor){&prompt->tokens, prompt->n_prompt, prompt->tenant, prompt->snapshots, .seq = seq};
}

/* Puts a later turn in place of the first prompt, and keeps what was prefilled of their common prefix. */
static void replace_first(rf_scheduler *scheduler, rf_background_prompt later)
{
    rf_background *background = &scheduler->background;
    rf_seq *seq = background->cursor.seq;
    int n_common = count_common(&background->prompts[0].tokens, &later.tokens);
    bool must_rewind = seq && seq->n_tokens > n_common;
    if (background->cursor.restoring.n_tokens || (must_rewind && !rf_seq_can_rewind(seq, n_common))) {
        rf_seq_free(seq);
        seq = NULL;
    } else if (must_rewind) {
        rf_seq_truncate(seq, n_common);
    }
    free_prompt(&background->prompts[0]);
    background->prompts[0] = later;
    begin_first(background, seq);
}

void rf_background_note_job(rf_scheduler *scheduler, const rf_job *job)
{
    rf_background *background = &scheduler->background;
    if (!background->is_on)
        return;
    const rf_tokens *sent = job->plan.report.compressed ? &job->plan.sent : &job->plan.prompt.tokens;
    int earlier = find_earlier_turn(background, job->request->tenant, sent);
    rf_background_prompt prompt;
    rf_error ignored; /* without a background prefill, the next turn is served compressed */
    bool is_due = is_eligible(scheduler, job) && make_prompt(&prompt, job, &ignored);
    if (is_due && earlier == 0) {
        replace_first(scheduler, prompt);
        return;
    }
    /* An earlier turn is needless once its conversation has been served whole, or has outgrown the context. */
    bool is_needless = is_due || !job->plan.report.compressed || !job->plan.may_stay_whole;
    if (earlier >= 0 && is_needless)
        remove_prompt(scheduler, earlier);
    if (!is_due)
        return;
    if (background->n_prompts == RF_MAX_BACKGROUND_PROMPTS)
        remove_prompt(scheduler, 1); /* the oldest that has not begun */
    background->prompts[background->n_prompts++] = prompt;
    rf_queue_count_background(scheduler->queue, 1, 0);
}

void rf_background_hand_over(rf_scheduler *scheduler, rf_job *job)
{
    rf_background *background = &scheduler->background;
    const rf_cursor *cursor = &background->cursor;
    if (!cursor->seq || cursor->restoring.n_tokens || job->cursor.seq || job->plan.report.compressed ||
        !rf_tenant_equal(cursor->tenant, job->cursor.tenant))
        return;
    int n_common = count_common(cursor->tokens, job->cursor.tokens);
    int n_usable = RF_MIN(n_common, rf_job_count_cacheable(job));
    if (cursor->seq->n_tokens > n_usable || cursor->seq->n_tokens <= job->n_cached_on_arrival)
        return;
    job->cursor.seq = cursor->seq;
    job->cursor.used_background = true;
    begin_first(background, NULL);
}

/* Resumes from the cache, and reserves the pages of the next chunk. `*n_rows` is 0 while a restore is under way. */
static bool prepare_chunk(rf_scheduler *scheduler, int *n_rows, rf_error *err)
{
    rf_cursor *cursor = &scheduler->background.cursor;
    bool is_ready = false;
    *n_rows = 0;
    if (!rf_cache_resume(scheduler->cache, cursor, (int)cursor->tokens->n, &is_ready, err))
        return false;
    if (!is_ready)
        return true;
    int n_done = cursor->seq->n_tokens;
    const rf_snapshot_point *snapshot = rf_snapshot_points_from(&cursor->snapshot_points, n_done + 1);
    int end = snapshot ? snapshot->n_tokens : (int)cursor->tokens->n;
    int max_rows = rf_prefill_rate_rows(&scheduler->prefill_rate, CHUNK_MS);
    *n_rows = rf_cache_fit_step(scheduler->cache, cursor, RF_MIN(end - n_done, max_rows));
    return rf_cache_reserve(scheduler->cache, cursor->seq, *n_rows, err);
}

/* Runs up to `*n_rows`, and sets that to how many it ran. */
static bool run_chunk(rf_scheduler *scheduler, int *n_rows, rf_error *err)
{
    const rf_cursor *cursor = &scheduler->background.cursor;
    rf_prefill_images *images = &scheduler->background.prompts[0].images;
    rf_seq *seq = cursor->seq;
    if (!rf_prefill_images_reach(images, &scheduler->image_encoder, cursor->tenant, seq->n_tokens, *n_rows, err))
        return false;
    assert(!rf_prefill_images_wait(images)); /* only a request has an encoding under way */
    seq->rope = images->rope;
    *n_rows = rf_prefill_images_fit(images, seq->n_tokens, *n_rows);
    rf_batch_item item = {seq, cursor->tokens->items + seq->n_tokens, *n_rows,
                          .image_rows = rf_prefill_images_rows(images, seq->n_tokens)};
    return rf_forward(scheduler->runner, &item, 1, NULL, err);
}

void rf_background_step(rf_scheduler *scheduler)
{
    rf_background *background = &scheduler->background;
    rf_cursor *cursor = &background->cursor;
    if (!cursor->tokens)
        begin_first(background, NULL);
    int n_tokens = (int)cursor->tokens->n, n_rows;
    rf_error err;

    tell_cache(scheduler, true);
    bool has_room = prepare_chunk(scheduler, &n_rows, &err);

    bool ok = has_room && (!n_rows || run_chunk(scheduler, &n_rows, &err));
    bool is_done = ok && cursor->seq->n_tokens == n_tokens;

    if (ok && n_rows)
        rf_cache_snapshot_if_due(scheduler->cache, cursor);
    if (is_done)
        rf_cache_release(scheduler->cache, cursor);
    tell_cache(scheduler, false);

    rf_queue_count_background(scheduler->queue, 0, ok ? n_rows : 0);
    if (is_done)
        rf_log("background prefill: all %d tokens of a compressed conversation are now cached", n_tokens);
    else if (!has_room)
        rf_log("background prefill: stopped, because the KV pool is full of conversations that are in use");
    else if (!ok)
        rf_warn("background prefill failed, so the conversation stays compressed: %s", err.message);
    if (is_done || !ok)
        remove_prompt(scheduler, 0);
}
