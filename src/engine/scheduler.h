/* scheduler.h: continuous batching: the jobs of one model and their decode steps. prefill.h has their prefill steps.
 *
 * Pages.  A job is admitted with a reservation of KV pages for its prompt and the start of its reply. If the replies
 *         then outgrow the KV pool, the youngest job is preempted: its sequence goes to the cache, and it waits again.
 *         The pool has room for a full context, so the oldest job can always finish. In sliding groups a job reserves
 *         only its window and a short step, and its steps are longer when other pages can be had.
 * Steps.  A step of more than RF_EXACT_ROWS rows is one chunk of one prompt, and decode steps contain no prefill. So a
 *         reply does not depend on the other requests, even on a GPU. Draft tokens use only spare rows and pages. */
#pragma once

#include "engine/background.h"
#include "engine/prefill_rate.h"
#include "engine/proposers.h"
#include "engine/queue.h"

/* It owns its jobs, and borrows all else that it points to. Engine thread only. */
typedef struct rf_scheduler {
    const rf_model *model;
    rf_runner *runner;
    rf_kv_pool *kv_pool;
    rf_cache *cache;
    rf_queue *queue;
    rf_proposers *proposers;
    float *logits; /* [RF_LOGIT_ROWS, n_vocab] */
    int n_parallel;
    rf_prefill_rate prefill_rate;
    rf_image_encoder image_encoder;

    rf_job *jobs;    /* oldest first */
    int n_overtakes; /* prefill chunks in a row that did not go to the oldest prompt */
    int max_rows;    /* of a chunk, from a step that ran out of memory until no prompt is left; or 0 */
    rf_background background;
    int n_queued_jobs; /* its jobs at any stage, planning included; guarded by the queue's lock */
} rf_scheduler;

enum { RF_LOGIT_ROWS = 64 };

/* Takes ownership of a planned job. */
void rf_scheduler_add(rf_scheduler *scheduler, rf_job *job);

/* Ends the jobs whose planning failed or whose client hung up. With a `failure`, ends all jobs with that error. */
void rf_scheduler_prune(rf_scheduler *scheduler, const rf_error *failure);

/* About the least time that any running job has left; INFINITY if none runs. */
double rf_scheduler_least_ms(const rf_scheduler *scheduler);

/* Starts the waiting jobs for which there are KV pages and a place among the `n_parallel`. */
void rf_scheduler_admit(rf_scheduler *scheduler);

bool rf_scheduler_is_decoding(const rf_scheduler *scheduler);
bool rf_scheduler_only_decodes(const rf_scheduler *scheduler); /* no prompt is being prefilled */

/* `job` lacks room, so the youngest running job is preempted. Returns false if `job` cannot go on: it was the
 * youngest, or it was the only one and has now failed with `err`. */
bool rf_scheduler_preempt(rf_scheduler *scheduler, rf_job *job, const rf_error *err);

/* Reserves pages for `n_more` tokens, and preempts until that succeeds or `job` cannot go on. */
bool rf_scheduler_reserve(rf_scheduler *scheduler, rf_job *job, int n_more);

/* Ends a job that is done or has failed, or else updates the totals. `error` is NULL if its step succeeded. */
void rf_scheduler_after_step(rf_scheduler *scheduler, rf_job *job, const rf_error *error);

/* rf_rebalance_experts, unless a reply is under way. */
bool rf_scheduler_rebalance(rf_scheduler *scheduler, double max_ms);

/* Runs one decode step for every reply. False if no job is decoding. */
bool rf_scheduler_decode(rf_scheduler *scheduler);
