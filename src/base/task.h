/* task.h: work on a back end that is done in short steps, so that other work can run between them. */
#pragma once

#include "base/error.h"

/* Each kind of task puts this at the start of its own struct. */
typedef struct rf_task rf_task;

struct rf_task {
    /* These run on the thread that drives the back end. If `begin` succeeds, `step` is called until the task is done,
     * fails or is cancelled, and then `end` is called. */
    bool (*begin)(rf_task *task, rf_error *err);
    bool (*step)(rf_task *task, rf_error *err);
    void (*end)(rf_task *task);

    /* This runs from time to time on the thread that waits for the task. Returning false cancels the task. */
    bool (*progress)(rf_task *task, double share_done);

    double expected_ms; /* a first estimate for the whole task; shorter tasks are run first */
    double share_done;  /* set by `step`; the task is done when it reaches 1 */
    bool is_mid_batch;  /* set by `step`: if another task is stepped now, this one may have to redo its last steps */
    bool runs_alone;    /* it takes the memory that other tasks would, so it never overlaps with one */
};

/* Runs tasks on the thread that drives the back end. */
typedef struct {
    bool (*run)(void *context, rf_task *task, rf_error *err); /* NULL: the caller is that thread */
    void *context;
} rf_executor;

/* Returns when the task has ended. A cancelled task fails with RF_ERR_CANCELLED. */
bool rf_task_run(rf_executor executor, rf_task *task, rf_error *err);

#define rf_fail_cancelled(err) rf_fail((err), RF_ERR_CANCELLED, "the work was cancelled")
