#include "engine/task_queue.h"

#include <assert.h>

#include "base/memory.h"

enum { PROGRESS_MS = 50 };

/* It lives on the stack of the thread that waits for it, unless it was posted. Only the engine's thread removes it from
 * the queue. */
typedef struct rf_queued_task {
    rf_task *task;
    rf_error *err;
    void (*on_end)(rf_task *task, const rf_error *error); /* if it was posted */

    /* Guarded by the lock. */
    struct rf_queued_task *next;
    double share_done;
    bool is_cancelled, has_ended, has_succeeded;

    /* The engine's thread only. */
    bool has_begun;
    double spent_ms, left_ms;       /* the second is estimated from the first after each batch */
    double batch_ms, last_batch_ms; /* the time of its current batch so far, and of the one before */
    double overtaken_ms;            /* the others' time since that one, while this task was the oldest */
} rf_queued_task;

/* The link that points to `entry`; with NULL, the end of the queue. */
static rf_queued_task **link_to(rf_task_queue *queue, const rf_queued_task *entry)
{
    rf_queued_task **link = &queue->tasks;
    while (*link != entry)
        link = &(*link)->next;
    return link;
}

static bool run_and_wait(void *context, rf_task *task, rf_error *err)
{
    rf_task_queue *queue = context;
    rf_queued_task entry = {task, err, .left_ms = task->expected_ms};
    rf_worker_lock(queue->worker);
    *link_to(queue, NULL) = &entry;
    rf_worker_wake(queue->worker);
    for (double report_at_ms = rf_now_ms(); !entry.has_ended;) {
        if (rf_worker_wait(queue->worker, entry.is_cancelled ? INFINITY : report_at_ms))
            continue;
        double share_done = entry.share_done;
        rf_worker_unlock(queue->worker);
        bool is_wanted = task->progress(task, share_done);
        rf_worker_lock(queue->worker);
        entry.is_cancelled = !is_wanted;
        report_at_ms = rf_deadline(PROGRESS_MS);
    }
    rf_worker_unlock(queue->worker);
    return entry.is_cancelled ? rf_fail_cancelled(err) : entry.has_succeeded;
}

rf_executor rf_task_queue_executor(rf_task_queue *queue)
{
    return (rf_executor){run_and_wait, queue};
}

bool rf_task_queue_post(rf_task_queue *queue, rf_task *task, void (*on_end)(rf_task *task, const rf_error *error),
                        rf_error *err)
{
    struct {
        rf_queued_task entry;
        rf_error err;
    } *posted = rf_alloc(1, sizeof *posted, err);
    if (!posted)
        return false;
    posted->entry = (rf_queued_task){task, &posted->err, on_end, .left_ms = task->expected_ms};
    rf_worker_lock(queue->worker);
    *link_to(queue, NULL) = &posted->entry;
    rf_worker_unlock(queue->worker);
    return true;
}

/* A task that runs alone waits for those that have begun, and no later one begins before it. Needs the lock. */
static bool may_step(const rf_task_queue *queue, const rf_queued_task *entry)
{
    if (entry->has_begun)
        return true;
    bool is_earlier = true;
    for (const rf_queued_task *other = queue->tasks; other; other = other->next) {
        is_earlier = is_earlier && other != entry;
        if (other->task->runs_alone && (is_earlier || other->has_begun))
            return false;
    }
    return !entry->task->runs_alone || !queue->n_begun;
}

/* These two look only at the tasks that may step. They need the lock. */
static rf_queued_task *find_oldest(const rf_task_queue *queue)
{
    rf_queued_task *oldest = queue->tasks;
    while (oldest && !may_step(queue, oldest))
        oldest = oldest->next;
    return oldest;
}

static rf_queued_task *find_shortest(const rf_task_queue *queue)
{
    rf_queued_task *shortest = find_oldest(queue);
    for (rf_queued_task *entry = shortest; entry; entry = entry->next)
        if (entry->left_ms < shortest->left_ms && may_step(queue, entry))
            shortest = entry;
    return shortest;
}

double rf_task_queue_least_ms(rf_task_queue *queue)
{
    rf_worker_lock(queue->worker);
    const rf_queued_task *shortest = find_shortest(queue);
    double ms = shortest ? shortest->left_ms : INFINITY;
    rf_worker_unlock(queue->worker);
    return ms;
}

/* The entry is gone afterwards. */
static void end_task(rf_task_queue *queue, rf_queued_task *entry, bool has_succeeded)
{
    bool was_posted = entry->on_end != NULL;
    if (entry->has_begun) {
        entry->task->end(entry->task);
        queue->n_begun--;
    }
    rf_worker_lock(queue->worker);
    *link_to(queue, entry) = entry->next;
    entry->has_succeeded = has_succeeded;
    entry->has_ended = true;
    rf_worker_wake(queue->worker);
    rf_worker_unlock(queue->worker);
    if (was_posted) {
        entry->on_end(entry->task, has_succeeded ? NULL : entry->err);
        free(entry);
    }
}

void rf_task_queue_cancel(rf_task_queue *queue, const rf_task *task)
{
    rf_worker_lock(queue->worker);
    rf_queued_task *entry = queue->tasks;
    while (entry->task != task)
        entry = entry->next;
    rf_worker_unlock(queue->worker);
    (void)rf_fail_cancelled(entry->err);
    end_task(queue, entry, false);
}

static void step_entry(rf_task_queue *queue, rf_queued_task *entry, rf_queued_task *oldest)
{
    rf_task *task = entry->task;

    double start_ms = rf_now_ms();
    if (!entry->has_begun && task->begin(task, entry->err)) {
        entry->has_begun = true;
        queue->n_begun++;
    }
    bool ok = entry->has_begun && task->step(task, entry->err);
    double step_ms = rf_now_ms() - start_ms;
    entry->batch_ms += step_ms;
    if (entry != oldest)
        oldest->overtaken_ms += step_ms;
    if (!task->is_mid_batch) {
        entry->spent_ms += entry->batch_ms;
        if (task->share_done > 0)
            entry->left_ms = entry->spent_ms * (1 - task->share_done) / task->share_done;
        entry->last_batch_ms = entry->batch_ms;
        entry->batch_ms = entry->overtaken_ms = 0;
    }

    if (!ok || task->share_done >= 1) {
        end_task(queue, entry, ok);
        return;
    }
    rf_worker_lock(queue->worker);
    entry->share_done = task->share_done;
    rf_worker_unlock(queue->worker);
}

void rf_task_queue_step(rf_task_queue *queue)
{
    rf_worker_lock(queue->worker);
    rf_queued_task *oldest = find_oldest(queue), *shortest = find_shortest(queue);
    rf_worker_unlock(queue->worker);
    if (!oldest)
        return;
    bool oldest_is_due = oldest->overtaken_ms > RF_PRIORITY_FACTOR * oldest->last_batch_ms;
    step_entry(queue, oldest_is_due && !shortest->task->is_mid_batch ? oldest : shortest, oldest);
}

void rf_task_queue_finish_begun(rf_task_queue *queue)
{
    while (queue->n_begun) {
        rf_queued_task *next = NULL; /* a task in the middle of a batch goes first, as in any step */
        rf_worker_lock(queue->worker);
        for (rf_queued_task *entry = queue->tasks; entry; entry = entry->next)
            if (entry->has_begun && (!next || entry->task->is_mid_batch))
                next = entry;
        rf_worker_unlock(queue->worker);
        assert(next);
        step_entry(queue, next, next);
        rf_task_queue_prune(queue, NULL);
    }
}

void rf_task_queue_prune(rf_task_queue *queue, const rf_error *failure)
{
    for (;;) {
        rf_worker_lock(queue->worker);
        rf_queued_task *entry = queue->tasks;
        while (entry && !failure && !entry->is_cancelled)
            entry = entry->next;
        rf_worker_unlock(queue->worker);
        if (!entry)
            return;
        if (failure)
            *entry->err = *failure;
        end_task(queue, entry, false);
    }
}
