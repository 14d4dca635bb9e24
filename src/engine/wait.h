/* wait.h: starting a thread, and condition variables whose timeouts ignore changes to the wall clock. */
#pragma once

#include <math.h>
#include <pthread.h>
#include <stdbool.h>

#include "base/clock.h"
#include "base/error.h"

static inline bool rf_thread_start(pthread_t *thread, void *(*run)(void *context), void *context, rf_error *err)
{
    return pthread_create(thread, NULL, run, context) == 0 ||
           rf_fail(err, RF_ERR_MEMORY, "cannot start a thread; raise the limit on processes");
}

static inline void rf_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* A timeout as a time on rf_now_ms. A negative one never comes. */
static inline double rf_deadline(double timeout_ms)
{
    return timeout_ms < 0 ? INFINITY : rf_now_ms() + timeout_ms;
}

/* False once the deadline has come. */
static inline bool rf_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline_ms)
{
    if (isinf(deadline_ms))
        return pthread_cond_wait(cond, lock) == 0;
    long long ns = (long long)(deadline_ms * 1e6);
    struct timespec deadline = {ns / 1000000000, ns % 1000000000};
    return rf_now_ms() < deadline_ms && pthread_cond_timedwait(cond, lock, &deadline) == 0;
}
