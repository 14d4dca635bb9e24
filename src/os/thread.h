/* thread.h: background threads, and condition variables with timeouts on the monotonic clock.
 *
 * Locks are POSIX threads' on every system; MinGW-w64 brings them to Windows. Include this header to use them. */
#pragma once

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"
#include "os/clock.h"

/* The size to ask for each thread's stack. The default follows `ulimit -s`, which may be too small for the deepest
 * nesting that is allowed. Windows would commit all of it at once, so there the linker sets the default instead. */
#ifdef _WIN32
enum { RF_STACK_BYTES = 0 };
#else
enum { RF_STACK_BYTES = 8 << 20 };
#endif

/* The new thread blocks asynchronous signals such as SIGINT, so that the main thread receives them. */
bool rf_thread_start(pthread_t *thread, void *(*run)(void *context), void *context, rf_error *err);

/* Converts a timeout to a deadline on rf_now_ms. A negative timeout means no deadline. */
double rf_deadline(double timeout_ms);

void rf_cond_init(pthread_cond_t *cond);

/* Returns false once the deadline has passed. */
bool rf_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline_ms);

/* A thread that sleeps until there is work, and the lock that guards the state it shares with other threads. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool closing; /* `run` should return */
    bool is_running;
    pthread_t thread;
} rf_worker;

/* Initialises the lock, which may be used even if the thread is never started. */
void rf_worker_init(rf_worker *worker);
bool rf_worker_start(rf_worker *worker, void *(*run)(void *context), void *context, rf_error *err);

/* Sets `closing`, waits for the thread if there is one, and destroys the lock. */
void rf_worker_close(rf_worker *worker);

void rf_worker_lock(rf_worker *worker);
void rf_worker_unlock(rf_worker *worker);

/* Hold the lock to call these, from any thread. A wake-up reaches every waiter, so check your condition in a loop. The
 * wait returns false once the deadline has passed; INFINITY means no deadline. */
bool rf_worker_wait(rf_worker *worker, double deadline_ms);
void rf_worker_wake(rf_worker *worker);
