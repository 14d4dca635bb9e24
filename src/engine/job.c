#include "engine/job.h"

#include <assert.h>

#include "base/macros.h"
#include "os/clock.h"
#include "request/stream_writer.h"

static void destroy(rf_job *job)
{
    rf_generation_free(job->generation);
    rf_prefill_images_free(&job->images);
    rf_plan_free(&job->plan);
    free(job);
}

static bool admit(rf_job *job, const rf_planner *planner, const rf_target *target, rf_generator *generator,
                  rf_request *request, rf_error *err)
{
    job->request = request;
    if (!rf_plan_admit(planner, target, request, &job->plan, err))
        return false;
    job->generation = rf_generation_new(generator, request, job->plan.prompt.reply, err);
    if (!job->generation)
        return false;
    job->stream = rf_stream_new(request, job->plan.prompt.tokens.n, err);
    return job->stream != NULL;
}

rf_job *rf_job_new(const rf_planner *planner, const rf_target *target, rf_generator *generator, rf_request *request,
                   rf_error *err)
{
    rf_job *job = rf_alloc(1, sizeof *job, err);
    if (job && admit(job, planner, target, generator, request, err))
        return job;
    if (job)
        destroy(job);
    rf_request_free(request);
    return NULL;
}

void rf_job_end(rf_job *job, const rf_error *error)
{
    assert(!job->cursor.seq);
    rf_stream *stream = job->stream;
    rf_generation_result result = *rf_generation_result_of(job->generation);
    rf_report report = *rf_job_report(job);
    if (rf_generation_result_of(job->generation)->reached_budget)
        rf_report_note(&report, "the reasoning was closed at its budget");
    /* The job is freed first, because ending the stream may free the request that the job borrows. */
    destroy(job);
    if (error)
        rf_stream_fail(stream, error);
    else
        rf_stream_finish(stream, result.finish, result.stop, &report);
}

bool rf_job_start(rf_job *job, bool needs_snapshots, int chunk_rows, rf_error *err)
{
    const rf_tokens *tokens = &job->plan.prompt.tokens;
    job->cursor = (rf_cursor){tokens, .n_prompt = tokens->n, .tenant = job->request->tenant};
    if (needs_snapshots)
        job->cursor.snapshot_points = rf_snapshot_points_choose(&job->plan.prompt, chunk_rows);
    job->speculation = (rf_speculation){job->request->no_speculation, !rf_generation_is_greedy(job->generation),
                                        .source = &job->plan.sent};
    rf_generation_start(job->generation, job->stream, job->plan.max_tokens);
    if (!rf_prefill_images_init(&job->images, job->plan.prompt.images.items, (int)job->plan.prompt.images.n, tokens,
                                true, err))
        return false;
    if (!rf_plan_tell(&job->plan, job->request, job->stream, err))
        return false;
    if (!job->request->prompt_logprobs)
        return true;
    job->n_prompt_logprobs_left = tokens->n - 1;
    return rf_generation_echo(job->generation, NULL, tokens->items[0], err);
}

int rf_job_count_pending(const rf_job *job)
{
    return (int)job->cursor.tokens->n - (job->cursor.seq ? job->cursor.seq->n_tokens : 0);
}

int rf_job_count_prefill_left(const rf_job *job)
{
    return RF_MIN(rf_job_count_pending(job), (int)job->cursor.tokens->n - job->n_cached_on_arrival);
}

int rf_job_count_cacheable(const rf_job *job)
{
    return (int)job->cursor.tokens->n - 1 - job->n_prompt_logprobs_left;
}

bool rf_job_is_decoding(const rf_job *job)
{
    return job->state == RF_JOB_RUNNING && job->cursor.seq && rf_job_count_pending(job) == 1 &&
           rf_generation_result_of(job->generation)->n_tokens;
}

rf_batch_item rf_job_batch_item(const rf_job *job, int max_rows)
{
    rf_seq *seq = job->cursor.seq;
    int n_pending = rf_job_count_pending(job),
        n = rf_prefill_images_fit(&job->images, seq->n_tokens, RF_MIN(n_pending, max_rows));
    const rf_snapshot_point *snapshot = rf_snapshot_points_from(&job->cursor.snapshot_points, seq->n_tokens + 1);
    if (snapshot)
        n = RF_MIN(n, snapshot->n_tokens - seq->n_tokens);
    bool samples = n == n_pending && !rf_generation_result_of(job->generation)->is_over;
    int n_logits = job->n_prompt_logprobs_left ? n : samples;
    return (rf_batch_item){seq, job->cursor.tokens->items + seq->n_tokens, n, .n_logits = n_logits,
                           .image_rows = rf_prefill_images_rows(&job->images, seq->n_tokens)};
}

/* Writes the log probabilities of the prompt tokens that this chunk predicts. Row p predicts token p + 1. */
static bool write_prompt_logprobs(rf_job *job, const rf_batch_item *item, int n_vocab, rf_error *err)
{
    int first = item->seq->n_tokens - item->n_logits;
    while (job->n_prompt_logprobs_left) {
        int next = job->cursor.n_prompt - job->n_prompt_logprobs_left;
        if (next > item->seq->n_tokens)
            break;
        const float *row = item->logits + (size_t)(next - 1 - first) * n_vocab;
        if (!rf_generation_echo(job->generation, row, job->cursor.tokens->items[next], err))
            return false;
        job->n_prompt_logprobs_left--;
    }
    return true;
}

bool rf_job_sample(rf_job *job, float *logits, rf_token *token, rf_error *err)
{
    rf_tokens *tokens = &job->plan.prompt.tokens;
    rf_token_history past = {tokens->items, tokens->n, job->cursor.n_prompt};
    bool ok = rf_generation_next(job->generation, logits, past, token, err) && rf_array_push(tokens, *token, err);
    if (job->first_token_ms)
        job->plan.report.decode_ms = rf_now_ms() - job->first_token_ms;
    return ok;
}

int rf_job_tokens_left(const rf_job *job)
{
    return job->plan.max_tokens - rf_generation_result_of(job->generation)->n_tokens;
}

void rf_job_report_prefill(rf_job *job)
{
    if (!job->request->reports_prefill || job->first_token_ms)
        return;
    const rf_report *report = &job->plan.report;
    int n_done = job->cursor.seq->n_tokens;
    rf_prefill_progress progress = {job->cursor.n_prompt, RF_MAX(n_done - report->prefilled_tokens, 0), n_done,
                                    report->prefill_ms};
    rf_error ignored; /* a lost progress event does no harm */
    rf_stream_write(job->stream, &(rf_event){RF_EVENT_PREFILL, .prefill = progress}, &ignored);
}

bool rf_job_finish_chunk(rf_job *job, const rf_batch_item *item, int n_vocab, rf_error *err)
{
    rf_report *report = &job->plan.report;
    const rf_generation_result *result = rf_generation_result_of(job->generation);
    bool is_first = result->n_tokens == 0;
    if (is_first)
        report->prefilled_tokens = RF_MIN(report->prefilled_tokens + item->n_tokens, job->cursor.n_prompt);
    rf_job_report_prefill(job);
    if (!write_prompt_logprobs(job, item, n_vocab, err))
        return false;
    if (rf_job_count_pending(job))
        return true;

    rf_token token;
    if (!result->is_over) {
        float *last_row = item->logits + (size_t)(item->n_logits - 1) * n_vocab;
        if (!rf_job_sample(job, last_row, &token, err))
            return false;
    }
    if (is_first) {
        job->first_token_ms = rf_now_ms();
        report->ttft_ms = job->first_token_ms - job->request->arrived_ms;
        report->cached_tokens = job->cursor.n_prompt - report->prefilled_tokens;
    }
    return true;
}

bool rf_job_is_done(const rf_job *job)
{
    return job->first_token_ms && rf_generation_result_of(job->generation)->is_over;
}

void rf_job_progress(rf_job *job, bool scoring, double share_done)
{
    rf_error ignored; /* a lost progress event does no harm */
    rf_stream_write(job->stream, &(rf_event){RF_EVENT_PROGRESS, .scoring = scoring, .share_done = share_done},
                    &ignored);
}

void rf_job_report_encoding(rf_job *job)
{
    int percent = rf_prefill_images_wait(&job->images) ? (int)(100 * job->images.held->share_done) : 0;
    rf_event progress = {RF_EVENT_PROGRESS, .encoding = true, .share_done = percent / 100.0};
    if (percent > job->encoded_percent)
        rf_stream_write(job->stream, &progress, &(rf_error){0}); /* a lost progress event does no harm */
    job->encoded_percent = percent;
}

const rf_report *rf_job_report(rf_job *job)
{
    const rf_generation_result *result = rf_generation_result_of(job->generation);
    job->plan.report.reply_tokens = result->n_tokens;
    job->plan.report.reasoning_tokens = result->n_reasoning;
    if (job->images.has_new_blank)
        rf_report_note(&job->plan.report, "an image is damaged, so the model saw a blank picture");
    job->images.has_new_blank = false;
    job->plan.report.images_encoded = job->images.n_encoded;
    job->plan.report.encode_ms = job->images.encode_ms;
    memcpy(job->plan.report.speculation, job->speculation.draft_stats, sizeof job->speculation.draft_stats);
    return &job->plan.report;
}
