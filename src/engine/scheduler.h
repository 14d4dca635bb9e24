/* scheduler.h: continuous batching: the jobs of one model, and the prefill and decode steps that are run for them.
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

/* It owns its jobs, and borrows all else that it points to. */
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

    /* Requests' threads peek at the cache while they plan, so every call to it takes `cache_lock`. A thread waits for
     * that lock inside `cache_turnstile`, so that the engine's thread cannot retake it first, call after call. */
    pthread_mutex_t cache_lock, cache_turnstile;
} rf_scheduler;

enum { RF_LOGIT_ROWS = 64 };

/* These make and destroy the locks. The owner sets the other fields. */
void rf_scheduler_init(rf_scheduler *scheduler);
void rf_scheduler_destroy(rf_scheduler *scheduler);

void rf_scheduler_lock_cache(rf_scheduler *scheduler);
void rf_scheduler_unlock_cache(rf_scheduler *scheduler);

/* rf_cache_peek, for any thread. All other calls are for the engine's thread. */
int rf_scheduler_peek(rf_scheduler *scheduler, rf_tenant tenant, const rf_token *tokens, int n_tokens);
rf_move_status rf_scheduler_save(rf_scheduler *scheduler); /* rf_cache_save */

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

/* Prefills one chunk of up to `max_rows` tokens. False if no job needs prefill. */
bool rf_scheduler_prefill(rf_scheduler *scheduler, int max_rows);

/* rf_rebalance_experts, unless a reply is under way. */
bool rf_scheduler_rebalance(rf_scheduler *scheduler, double max_ms);

/* Runs one decode step for every reply. False if no job is decoding. */
bool rf_scheduler_decode(rf_scheduler *scheduler);
