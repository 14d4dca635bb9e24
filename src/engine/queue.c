#include "engine/queue.h"

#include <xxhash.h>

#include "engine/interface.h"
#include "engine/scheduler.h"
#include "request/stream_writer.h"

enum { HANG_UP_CHECK_MS = 50 };

void rf_queue_init(rf_queue *queue)
{
    *queue = (rf_queue){.tasks = {.worker = &queue->worker}};
    rf_worker_init(&queue->worker);
}

bool rf_queue_enter(rf_queue *queue, bool is_admitted, rf_error *err)
{
    rf_worker_lock(&queue->worker);
    int capacity = queue->capacity;
    bool has_room = is_admitted || queue->n_jobs < capacity;
    queue->n_jobs += has_room;
    rf_worker_unlock(&queue->worker);
    return has_room || rf_fail(err, RF_ERR_BUSY,
                               "the server is busy with %d requests; try again shortly, or raise --queue", capacity);
}

void rf_queue_post(rf_queue *queue, rf_job *job)
{
    rf_worker_lock(&queue->worker);
    rf_job **end = &queue->arrivals;
    while (*end)
        end = &(*end)->next;
    *end = job;
    rf_worker_wake(&queue->worker);
    rf_worker_unlock(&queue->worker);
}

void rf_queue_withdraw(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    queue->n_jobs--;
    rf_worker_wake(&queue->worker);
    rf_worker_unlock(&queue->worker);
}

static uint64_t hash_longest_message(const rf_request *request)
{
    const rf_chat *chat = &request->chat;
    rf_str longest = {0};
    for (int i = 0; i < chat->n_messages; i++)
        if (chat->messages[i].content.n > longest.n)
            longest = chat->messages[i].content;
    return longest.n ? rf_tenant_hash(request->tenant, XXH3_64bits(longest.p, longest.n)) : 0;
}

void rf_queue_begin_planning(rf_queue *queue, rf_planning_entry *entry, const rf_request *request)
{
    entry->text_hash = request ? hash_longest_message(request) : 0;
    rf_worker_lock(&queue->worker);
    entry->next = queue->planning;
    queue->planning = entry;
    rf_worker_unlock(&queue->worker);
}

void rf_queue_end_planning(rf_queue *queue, rf_planning_entry *entry)
{
    rf_worker_lock(&queue->worker);
    rf_planning_entry **link = &queue->planning;
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    rf_worker_wake(&queue->worker);
    rf_worker_unlock(&queue->worker);
}

bool rf_queue_enter_task(rf_queue *queue, rf_planning_entry *entry, rf_error *err)
{
    if (!rf_queue_enter(queue, false, err))
        return false;
    rf_queue_begin_planning(queue, entry, NULL);
    return true;
}

void rf_queue_leave_task(rf_queue *queue, rf_planning_entry *entry)
{
    rf_queue_end_planning(queue, entry);
    rf_queue_withdraw(queue);
}

/* Needs the lock. */
static bool follows_same_text(const rf_planning_entry *entry)
{
    for (const rf_planning_entry *earlier = entry->next; earlier; earlier = earlier->next)
        if (entry->text_hash && earlier->text_hash == entry->text_hash)
            return true;
    return false;
}

bool rf_queue_await_same_text(rf_queue *queue, const rf_planning_entry *entry, rf_stream *stream, rf_error *err)
{
    rf_worker_lock(&queue->worker);
    while (follows_same_text(entry) && !rf_stream_abandoned(stream))
        rf_worker_wait(&queue->worker, rf_deadline(HANG_UP_CHECK_MS));
    rf_worker_unlock(&queue->worker);
    return !rf_stream_abandoned(stream) || rf_fail(err, RF_ERR_CANCELLED, "the client hung up");
}

void rf_queue_assign(rf_queue *queue, rf_job *job, rf_scheduler *scheduler)
{
    job->scheduler = scheduler;
    rf_worker_lock(&queue->worker);
    scheduler->n_queued_jobs++;
    rf_worker_unlock(&queue->worker);
}

void rf_queue_await_jobs(rf_queue *queue, const rf_scheduler *scheduler)
{
    rf_worker_lock(&queue->worker);
    while (scheduler->n_queued_jobs)
        rf_worker_wait(&queue->worker, INFINITY);
    rf_worker_unlock(&queue->worker);
}

void rf_queue_raise_capacity(rf_queue *queue, int capacity)
{
    rf_worker_lock(&queue->worker);
    queue->capacity = RF_MAX(queue->capacity, capacity);
    rf_worker_unlock(&queue->worker);
}

void rf_queue_post_exclusive(rf_queue *queue, rf_exclusive_work work)
{
    rf_worker_lock(&queue->worker);
    queue->exclusive = work;
    rf_worker_wake(&queue->worker);
    while (queue->exclusive.run)
        rf_worker_wait(&queue->worker, INFINITY);
    rf_worker_unlock(&queue->worker);
}

void rf_queue_run_exclusive(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    rf_exclusive_work work = queue->exclusive;
    rf_worker_unlock(&queue->worker);
    if (!work.run)
        return;
    work.run(work.context);
    rf_worker_lock(&queue->worker);
    queue->exclusive = (rf_exclusive_work){0};
    rf_worker_wake(&queue->worker);
    rf_worker_unlock(&queue->worker);
}

rf_engine_status rf_queue_status(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    rf_engine_status status = queue->status;
    for (const rf_planning_entry *entry = queue->planning; entry; entry = entry->next)
        status.n_running++;
    status.n_waiting = queue->n_jobs - status.n_running;
    rf_worker_unlock(&queue->worker);
    return status;
}

rf_job *rf_queue_collect(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    rf_job *jobs = queue->arrivals;
    queue->arrivals = NULL;
    rf_worker_unlock(&queue->worker);
    return jobs;
}

bool rf_queue_is_empty(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    bool is_empty = queue->n_jobs == 0;
    rf_worker_unlock(&queue->worker);
    return is_empty;
}

bool rf_queue_is_planning(rf_queue *queue)
{
    rf_worker_lock(&queue->worker);
    bool is_planning = queue->planning != NULL;
    rf_worker_unlock(&queue->worker);
    return is_planning;
}

/* Needs the lock. */
static bool is_finished(const rf_queue *queue)
{
    return queue->worker.closing && queue->n_jobs == 0;
}

bool rf_queue_wait(rf_queue *queue, double timeout_ms)
{
    double deadline_ms = rf_deadline(timeout_ms);
    rf_worker_lock(&queue->worker);
    while (!queue->arrivals && !queue->tasks.tasks && !queue->exclusive.run && !is_finished(queue))
        if (!rf_worker_wait(&queue->worker, deadline_ms))
            break;
    bool goes_on = !is_finished(queue);
    rf_worker_unlock(&queue->worker);
    return goes_on;
}

void rf_queue_count_running(rf_queue *queue, int n_more)
{
    rf_worker_lock(&queue->worker);
    queue->status.n_running += n_more;
    rf_worker_unlock(&queue->worker);
}

void rf_queue_set_loss(rf_queue *queue, const rf_error *loss)
{
    rf_worker_lock(&queue->worker);
    queue->status.loss = loss;
    rf_worker_unlock(&queue->worker);
}

void rf_queue_count_background(rf_queue *queue, int n_prompts, int n_tokens)
{
    rf_worker_lock(&queue->worker);
    queue->status.n_background += n_prompts;
    queue->status.background_tokens += n_tokens;
    rf_worker_unlock(&queue->worker);
}

static void count(rf_engine_status *status, rf_job *job)
{
    rf_engine_count(status, job->request, &job->counted, rf_job_report(job));
    job->counted = *rf_job_report(job);
}

void rf_queue_count(rf_queue *queue, rf_job *job)
{
    rf_worker_lock(&queue->worker);
    count(&queue->status, job);
    rf_worker_unlock(&queue->worker);
}

void rf_queue_leave(rf_queue *queue, rf_job *job, const rf_error *error)
{
    rf_engine_status *status = &queue->status;
    rf_worker_lock(&queue->worker);
    queue->n_jobs--;
    if (--job->scheduler->n_queued_jobs == 0)
        rf_worker_wake(&queue->worker);
    status->n_running -= job->state == RF_JOB_RUNNING;
    count(status, job);
    rf_engine_count_end(status, job->request, &job->plan.report, error);
    rf_worker_unlock(&queue->worker);
}
