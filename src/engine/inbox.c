#include "engine/inbox.h"

#include "engine/kind.h"
#include "engine/wait.h"

void rf_inbox_init(rf_inbox *inbox, int capacity, const rf_engine_status *status)
{
    *inbox = (rf_inbox){.capacity = capacity, .status = *status};
    pthread_mutex_init(&inbox->lock, NULL);
    rf_cond_init(&inbox->stirred);
    rf_cond_init(&inbox->errand_done);
}

void rf_inbox_destroy(rf_inbox *inbox)
{
    pthread_cond_destroy(&inbox->errand_done);
    pthread_cond_destroy(&inbox->stirred);
    pthread_mutex_destroy(&inbox->lock);
}

bool rf_inbox_enter(rf_inbox *inbox, rf_error *err)
{
    pthread_mutex_lock(&inbox->lock);
    bool has_room = inbox->n_jobs < inbox->capacity;
    inbox->n_jobs += has_room;
    pthread_mutex_unlock(&inbox->lock);
    return has_room ||
           rf_fail(err, RF_ERR_BUSY, "the server is busy with %d requests; try again shortly, or raise --queue",
                   inbox->capacity);
}

void rf_inbox_post(rf_inbox *inbox, rf_job *job)
{
    pthread_mutex_lock(&inbox->lock);
    rf_job **end = &inbox->arrivals;
    while (*end)
        end = &(*end)->next;
    *end = job;
    inbox->n_jobs -= !job;
    pthread_cond_signal(&inbox->stirred);
    pthread_mutex_unlock(&inbox->lock);
}

bool rf_inbox_await(rf_inbox *inbox, const rf_errand *errand, double timeout_ms)
{
    double deadline_ms = rf_deadline(timeout_ms);
    pthread_mutex_lock(&inbox->lock);
    for (bool in_time = true; in_time && !errand->is_done;)
        in_time = rf_cond_wait_until(&inbox->errand_done, &inbox->lock, deadline_ms);
    bool is_done = errand->is_done;
    pthread_mutex_unlock(&inbox->lock);
    return is_done;
}

rf_engine_status rf_inbox_status(rf_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    rf_engine_status status = inbox->status;
    status.n_waiting = inbox->n_jobs - status.n_running;
    pthread_mutex_unlock(&inbox->lock);
    return status;
}

void rf_inbox_close(rf_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->closing = true;
    pthread_cond_signal(&inbox->stirred);
    pthread_mutex_unlock(&inbox->lock);
}

rf_job *rf_inbox_collect(rf_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    rf_job *jobs = inbox->arrivals;
    inbox->arrivals = NULL;
    pthread_mutex_unlock(&inbox->lock);
    return jobs;
}

bool rf_inbox_wait(rf_inbox *inbox, double timeout_ms)
{
    double deadline_ms = rf_deadline(timeout_ms);
    pthread_mutex_lock(&inbox->lock);
    for (bool in_time = true; in_time && !inbox->arrivals && !inbox->closing;)
        in_time = rf_cond_wait_until(&inbox->stirred, &inbox->lock, deadline_ms);
    bool goes_on = inbox->arrivals || !inbox->closing;
    pthread_mutex_unlock(&inbox->lock);
    return goes_on;
}

void rf_inbox_set_running(rf_inbox *inbox, int n_running)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->status.n_running = n_running;
    pthread_mutex_unlock(&inbox->lock);
}

static void count(rf_engine_status *status, rf_job *job)
{
    rf_engine_count(status, &job->counted, rf_job_report(job));
    job->counted = *rf_job_report(job);
}

void rf_inbox_count(rf_inbox *inbox, rf_job *job)
{
    pthread_mutex_lock(&inbox->lock);
    count(&inbox->status, job);
    pthread_mutex_unlock(&inbox->lock);
}

void rf_inbox_leave(rf_inbox *inbox, rf_job *job, const rf_error *error)
{
    rf_engine_status *status = &inbox->status;
    pthread_mutex_lock(&inbox->lock);
    inbox->n_jobs--;
    status->n_running -= job->state == RF_JOB_RUNNING || job->state == RF_JOB_SCORING;
    if (job->errand) {
        if (error)
            *job->errand->err = *error;
        job->errand->is_done = true;
        pthread_cond_broadcast(&inbox->errand_done);
    } else {
        count(status, job);
        status->n_requests++;
        status->n_failed += error && error->code != RF_ERR_CANCELLED;
        status->n_compressed += job->plan.report.compressed;
    }
    pthread_mutex_unlock(&inbox->lock);
}
