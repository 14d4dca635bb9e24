/* queue.h: all that the engine's thread shares with the requests' threads: jobs and tasks going in, counts coming out.
 */
#pragma once

#include "engine/engine.h"
#include "engine/job.h"
#include "engine/task_queue.h"

/* A request that is being planned or scored. */
typedef struct rf_planning_entry {
    struct rf_planning_entry *next;
    uint64_t text_hash; /* of its tenant and its longest message; 0 if it has none */
} rf_planning_entry;

/* Work that needs the back end to itself, such as loading a model. */
typedef struct {
    void (*run)(void *context);
    void *context;
} rf_exclusive_work;

typedef struct {
    rf_worker worker;            /* the engine's thread; its lock guards the rest */
    int capacity;                /* jobs that may be in the engine at once */
    rf_exclusive_work exclusive; /* {0} once it has run */
    rf_planning_entry *planning; /* newest first */
    rf_task_queue tasks;
    rf_job *arrivals; /* planned jobs, oldest first */
    int n_jobs;
    rf_engine_status status;
} rf_queue;

void rf_queue_init(rf_queue *queue); /* rf_worker_close undoes it */

/* For the requests' threads. */

/* Takes a place in the queue, before any work is done on a request. Fails with RF_ERR_BUSY if the queue is full,
 * unless `is_admitted`. */
bool rf_queue_enter(rf_queue *queue, bool is_admitted, rf_error *err);

/* One of these must follow. The first hands the planned job to the engine's thread, and the second frees the place. */
void rf_queue_post(rf_queue *queue, rf_job *job);
void rf_queue_withdraw(rf_queue *queue);

/* Call these around planning or scoring. The queue borrows `entry` in between. `request` may be NULL. */
void rf_queue_begin_planning(rf_queue *queue, rf_planning_entry *entry, const rf_request *request);
void rf_queue_end_planning(rf_queue *queue, rf_planning_entry *entry);

/* Both of those steps, around a request that is only a task: a scoring, an embedding or a reranking. Prefill runs in
 * short slices meanwhile. */
bool rf_queue_enter_task(rf_queue *queue, rf_planning_entry *entry, rf_error *err);
void rf_queue_leave_task(rf_queue *queue, rf_planning_entry *entry);

/* Waits until no earlier request with the same longest message is being planned, so that this one can reuse that
 * request's selection instead of scoring the text again. Fails if the stream's reader hangs up meanwhile. */
bool rf_queue_await_same_text(rf_queue *queue, const rf_planning_entry *entry, rf_stream *stream, rf_error *err);

/* Call it for a new job, before it is planned. The second waits until a scheduler has no such job left. */
void rf_queue_assign(rf_queue *queue, rf_job *job, struct rf_scheduler *scheduler);
void rf_queue_await_jobs(rf_queue *queue, const struct rf_scheduler *scheduler);

void rf_queue_raise_capacity(rf_queue *queue, int capacity);

/* Has the engine's thread run the work between two steps, and waits for that. One thread at a time. */
void rf_queue_post_exclusive(rf_queue *queue, rf_exclusive_work work);

rf_engine_status rf_queue_status(rf_queue *queue);

/* For the engine's thread. */

/* Takes the list of jobs that were posted since the last call, or NULL. */
rf_job *rf_queue_collect(rf_queue *queue);

void rf_queue_run_exclusive(rf_queue *queue); /* if any has been posted */

bool rf_queue_is_empty(rf_queue *queue);    /* whether no request is in the engine, at any stage */
bool rf_queue_is_planning(rf_queue *queue); /* whether any request is being planned or scored */

/* Sleeps until any work comes, for at most `timeout_ms` (negative: for ever). Returns false once the engine is
 * closing and no request is left. */
bool rf_queue_wait(rf_queue *queue, double timeout_ms);

void rf_queue_count_running(rf_queue *queue, int n_more);      /* which may be negative */
void rf_queue_set_loss(rf_queue *queue, const rf_error *loss); /* borrows it */

/* Adds to the number of prompts in the background, and the tokens that were just prefilled for one. */
void rf_queue_count_background(rf_queue *queue, int n_prompts, int n_tokens);

/* Adds what a request has done since the last call to the totals. */
void rf_queue_count(rf_queue *queue, rf_job *job);

/* Frees the job's place, and adds the job to the totals. `error` is NULL if it succeeded. */
void rf_queue_leave(rf_queue *queue, rf_job *job, const rf_error *error);
