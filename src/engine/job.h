/* job.h: a request inside the engine, from its admission to its last event. */
#pragma once

#include "cache/prefix_cache.h"
#include "engine/generation.h"
#include "engine/prefill_images.h"
#include "plan/plan.h"
#include "speculate/controller.h"

typedef enum {
    RF_JOB_WAITING, /* for a free slot and KV pages; perhaps again, after it was preempted */
    RF_JOB_RUNNING,
} rf_job_state;

typedef struct rf_job {
    struct rf_job *next;
    struct rf_scheduler *scheduler; /* of its model */
    rf_job_state state;
    rf_error failure; /* RF_OK unless its planning failed */

    const rf_request *request; /* owned by the stream */
    rf_stream *stream;
    rf_generation *generation;
    rf_plan plan; /* the reply is appended to its prompt's tokens */
    rf_cursor cursor;
    rf_prefill_images images;
    rf_snapshot_points whole_snapshots; /* those of the prompt as sent, for a background prefill */
    rf_speculation speculation;
    int n_cached_on_arrival; /* only for estimating its remaining work */
    int n_reserved_pages;
    int n_prompt_logprobs_left; /* so many of the prompt's last tokens still need a log probability */
    int encoded_percent;        /* as last reported */
    double first_token_ms;
    rf_report counted; /* how much of its report the engine's totals include */
} rf_job;

/* Takes ownership of `request`, even on failure. For a request that can never be served: NULL, with `err` set. Any
 * thread. The caller must close the job's stream. */
rf_job *rf_job_new(const rf_planner *planner, const rf_target *target, rf_generator *generator, rf_request *request,
                   rf_error *err);

/* Writes the last event, which is `error` unless that is NULL, and frees the job. Release its sequence first. */
void rf_job_end(rf_job *job, const rf_error *error);

/* Prepares a planned job for its prefill. Any thread. */
bool rf_job_start(rf_job *job, bool needs_snapshots, int chunk_rows, rf_error *err);

/* The job's tokens that are not yet in its sequence. */
int rf_job_count_pending(const rf_job *job);

/* The same, but before the job has resumed it is an estimate from what was cached when it arrived. */
int rf_job_count_prefill_left(const rf_job *job);

/* How many of its first tokens may come from the cache. The rest must be run, for their logits. */
int rf_job_count_cacheable(const rf_job *job);

/* Whether the job's next step is a decode step. */
bool rf_job_is_decoding(const rf_job *job);

/* The job's next prefill chunk, of up to `max_rows` tokens. The caller must point its `logits` at memory. */
rf_batch_item rf_job_batch_item(const rf_job *job, int max_rows);

/* Uses that chunk's logits once it has run. After the last chunk, it samples the first token. */
bool rf_job_finish_chunk(rf_job *job, const rf_batch_item *item, int n_vocab, rf_error *err);

/* Samples the reply's next token from the row of logits that follows the job's tokens, and writes its events. */
bool rf_job_sample(rf_job *job, float *logits, rf_token *token, rf_error *err);

int rf_job_tokens_left(const rf_job *job); /* the most tokens that its reply may still have */

bool rf_job_is_done(const rf_job *job);
void rf_job_progress(rf_job *job, bool scoring, double share_done);
void rf_job_report_encoding(rf_job *job); /* writes progress, if it waits for an image that has got further */
void rf_job_report_prefill(rf_job *job);  /* writes RF_EVENT_PREFILL, if the request wants it */

/* Updates the reply's counts in the job's report, and returns the report. */
const rf_report *rf_job_report(rf_job *job);
