/* pool.h: a thread pool for parallel loops.
 *
 * Items are handed out one at a time, so a slow core takes fewer, and a loop waits only for the threads that took
 * some. Between loops the threads spin for a fraction of a millisecond and then sleep. A pool runs one loop at a time.
 */
#pragma once

#include <stddef.h>

#include "base/error.h"

enum { RF_MAX_THREADS = 256 };

typedef struct rf_pool rf_pool;

/* `thread` is below rf_pool_threads, and is unique among concurrent calls, so it can index scratch memory. */
typedef void rf_pool_task(void *context, int item, int thread);

/* `n_threads` includes the caller; 0 means one for each core. On failure: NULL, with `err` set. */
rf_pool *rf_pool_new(int n_threads, rf_error *err);
void rf_pool_free(rf_pool *pool); /* accepts NULL */

int rf_pool_threads(const rf_pool *pool);

/* Calls `task` once for each item in [0, n_items), starting them in order, and returns when all are done.
 * A task must not run a loop on the same pool. */
void rf_pool_run(rf_pool *pool, int n_items, rf_pool_task *task, void *context);

/* memcpy, on the pool's threads if it is large. */
void rf_pool_copy(rf_pool *pool, void *to, const void *from, size_t bytes);
