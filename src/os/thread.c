#include "os/thread.h"

#include <signal.h>
#include <string.h>

#include "base/macros.h"

#ifdef _WIN32
#define create_without_signals pthread_create
#else
static int create_without_signals(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *context),
                                  void *context)
{
    static const int fault_signals[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    sigset_t blocked, saved;
    sigfillset(&blocked);
    for (size_t i = 0; i < RF_COUNT(fault_signals); i++)
        sigdelset(&blocked, fault_signals[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &saved); /* a new thread inherits the mask */
    int failure = pthread_create(thread, attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return failure;
}
#endif

bool rf_thread_start(pthread_t *thread, void *(*run)(void *context), void *context, rf_error *err)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, RF_STACK_BYTES);
    int failure = create_without_signals(thread, &attributes, run, context);
    pthread_attr_destroy(&attributes);
    if (failure)
        return rf_fail(err, RF_ERR_MEMORY, "cannot start a thread (%s); raise the limit on processes or memory",
                       strerror(failure));
    return true;
}

double rf_deadline(double timeout_ms)
{
    return timeout_ms < 0 ? INFINITY : rf_now_ms() + timeout_ms;
}

static struct timespec timespec_of(double ms)
{
    long long ns = (long long)(ms * 1e6);
    return (struct timespec){ns / 1000000000, ns % 1000000000};
}

#if defined(__APPLE__) || defined(_WIN32) /* a condition cannot choose its clock, but a wait can be relative */

void rf_cond_init(pthread_cond_t *cond)
{
    pthread_cond_init(cond, NULL);
}

static bool wait_timed(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline_ms)
{
    struct timespec timeout = timespec_of(ceil(fmax(deadline_ms - rf_now_ms(), 0)));
    return pthread_cond_timedwait_relative_np(cond, lock, &timeout) == 0 || rf_now_ms() < deadline_ms;
}

#else

void rf_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

static bool wait_timed(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline_ms)
{
    struct timespec deadline = timespec_of(deadline_ms);
    return pthread_cond_timedwait(cond, lock, &deadline) == 0;
}

#endif

bool rf_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline_ms)
{
    if (isinf(deadline_ms))
        return pthread_cond_wait(cond, lock) == 0;
    return rf_now_ms() < deadline_ms && wait_timed(cond, lock, deadline_ms);
}

void rf_worker_init(rf_worker *worker)
{
    *worker = (rf_worker){0};
    pthread_mutex_init(&worker->lock, NULL);
    rf_cond_init(&worker->changed);
}

bool rf_worker_start(rf_worker *worker, void *(*run)(void *context), void *context, rf_error *err)
{
    worker->is_running = rf_thread_start(&worker->thread, run, context, err);
    return worker->is_running;
}

void rf_worker_close(rf_worker *worker)
{
    rf_worker_lock(worker);
    worker->closing = true;
    rf_worker_wake(worker);
    rf_worker_unlock(worker);
    if (worker->is_running)
        pthread_join(worker->thread, NULL);
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
}

void rf_worker_lock(rf_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
}

void rf_worker_unlock(rf_worker *worker)
{
    pthread_mutex_unlock(&worker->lock);
}

bool rf_worker_wait(rf_worker *worker, double deadline_ms)
{
    return rf_cond_wait_until(&worker->changed, &worker->lock, deadline_ms);
}

void rf_worker_wake(rf_worker *worker)
{
    pthread_cond_broadcast(&worker->changed);
}
