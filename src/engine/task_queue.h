/* task_queue.h: the tasks that the engine's thread runs beside the models' steps, such as scorings and encodings of
 * images.
 *
 * The task with the least work left is stepped first. The oldest task is never starved: it runs one batch whenever the
 * others have run for RF_PRIORITY_FACTOR times as long as its last batch took. */
#pragma once

#include "base/task.h"
#include "os/thread.h"

enum { RF_PRIORITY_FACTOR = 4 }; /* shorter work gets so many times the time of the work that it overtakes */

typedef struct {
    rf_worker *worker;            /* the engine's thread; its lock guards `tasks` */
    struct rf_queued_task *tasks; /* oldest first */
    int n_begun;                  /* tasks that have begun and not ended; the engine's thread only */
} rf_task_queue;

/* For requests' threads: its `run` queues a task and waits for the task to end. */
rf_executor rf_task_queue_executor(rf_task_queue *queue);

/* The rest are for the engine's thread. */

/* Queues a task that no thread waits for, and that has no `progress`. `on_end` is the last use of the task, whether or
 * not it began; `error` is NULL if it succeeded. */
bool rf_task_queue_post(rf_task_queue *queue, rf_task *task, void (*on_end)(rf_task *task, const rf_error *error),
                        rf_error *err);
void rf_task_queue_cancel(rf_task_queue *queue, const rf_task *task); /* ends such a task at once */

/* The least time that any task has left; INFINITY if there is no task. */
double rf_task_queue_least_ms(rf_task_queue *queue);

/* Runs one step of one task, if there is any. */
void rf_task_queue_step(rf_task_queue *queue);

/* Runs the tasks that have begun to their end, and begins no other. */
void rf_task_queue_finish_begun(rf_task_queue *queue);

/* Ends the tasks that were cancelled. With a `failure`, ends all tasks with that error. */
void rf_task_queue_prune(rf_task_queue *queue, const rf_error *failure);
