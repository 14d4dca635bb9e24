#include "os/pool.h"

#include <sched.h>
#include <string.h>

#include "base/macros.h"
#include "base/memory.h"
#include "os/machine.h"
#include "os/thread.h"

/* Loops in a forward pass are microseconds apart, and waking a thread takes tens of microseconds. So an idle thread
 * spins for SPIN_MS, and yields until YIELD_MS, before it sleeps. */
static const double SPIN_MS = 0.02, YIELD_MS = 0.3;

/* A counter that threads can wait on, padded to avoid false sharing. */
typedef struct {
    char before[64];
    atomic_int value, n_asleep;
    char after[64];
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} counter;

typedef struct {
    rf_pool *pool;
    pthread_t handle;
} worker;

struct rf_pool {
    /* The current loop. These change only when every item is done, so a thread that has claimed an item may read them.
     */
    rf_pool_task *task; /* NULL tells the workers to exit */
    void *context;
    int n_items;

    counter unclaimed; /* items that no thread has taken; it can go below zero */
    counter progress;  /* 1 minus the items not yet done, so it is positive when the loop ends */
    int n_threads;
    worker workers[RF_MAX_THREADS]; /* slot 0 is the calling thread */
};

static void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool is_positive(counter *c)
{
    return atomic_load(&c->value) > 0;
}

/* Spins, then yields, then sleeps. It may return early. */
static void await_positive(counter *c)
{
    double start = rf_now_ms(), waited = 0;
    while (waited < YIELD_MS) {
        for (int i = 0; i < 16; i++) {
            if (is_positive(c))
                return;
            cpu_relax();
        }
        waited = rf_now_ms() - start;
        if (waited > SPIN_MS)
            sched_yield();
    }
    pthread_mutex_lock(&c->mutex);
    atomic_fetch_add(&c->n_asleep, 1);
    if (!is_positive(c))
        pthread_cond_wait(&c->changed, &c->mutex);
    atomic_fetch_sub(&c->n_asleep, 1);
    pthread_mutex_unlock(&c->mutex);
}

static void wake(counter *c)
{
    if (atomic_load(&c->n_asleep) == 0)
        return;
    pthread_mutex_lock(&c->mutex);
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->mutex);
}

/* Runs items until none is left. Returns false if the pool is closing. */
static bool run_items(rf_pool *pool, int thread)
{
    int n_done = 0;
    for (;;) {
        int n_left = atomic_fetch_sub(&pool->unclaimed.value, 1);
        if (n_left <= 0)
            break;
        if (!pool->task)
            return false;
        pool->task(pool->context, pool->n_items - n_left, thread);
        n_done++;
    }
    if (n_done > 0 && atomic_fetch_add(&pool->progress.value, n_done) + n_done > 0)
        wake(&pool->progress);
    return true;
}

static void *worker_main(void *argument)
{
    worker *self = argument;
    rf_pool *pool = self->pool;
    do
        await_positive(&pool->unclaimed);
    while (run_items(pool, (int)(self - pool->workers)));
    return NULL;
}

static void publish(rf_pool *pool, int n_items, rf_pool_task *task, void *context)
{
    pool->task = task;
    pool->context = context;
    pool->n_items = n_items;
    atomic_store_explicit(&pool->progress.value, 1 - n_items, memory_order_relaxed);
    atomic_store(&pool->unclaimed.value, n_items);
    wake(&pool->unclaimed);
}

void rf_pool_run(rf_pool *pool, int n_items, rf_pool_task *task, void *context)
{
    if (n_items <= 1 || pool->n_threads == 1) {
        for (int item = 0; item < n_items; item++)
            task(context, item, 0);
        return;
    }
    publish(pool, n_items, task, context);
    run_items(pool, 0);
    while (!is_positive(&pool->progress))
        await_positive(&pool->progress);
}

static bool start_workers(rf_pool *pool, int n_threads, rf_error *err)
{
    for (; pool->n_threads < n_threads; pool->n_threads++) {
        worker *next = &pool->workers[pool->n_threads];
        next->pool = pool;
        if (!rf_thread_start(&next->handle, worker_main, next, err))
            return rf_fail(err, RF_ERR_MEMORY, "cannot start %d threads; lower --threads", n_threads);
    }
    return true;
}

rf_pool *rf_pool_new(int n_threads, rf_error *err)
{
    rf_pool *pool = rf_alloc(1, sizeof *pool, err);
    if (!pool)
        return NULL;
    pool->unclaimed = pool->progress =
        (counter){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->n_threads = 1;
    if (n_threads <= 0)
        n_threads = rf_machine_cores();
    if (start_workers(pool, RF_MIN(n_threads, RF_MAX_THREADS), err))
        return pool;
    rf_pool_free(pool);
    return NULL;
}

void rf_pool_free(rf_pool *pool)
{
    if (!pool)
        return;
    publish(pool, pool->n_threads, NULL, NULL);
    for (int i = 1; i < pool->n_threads; i++)
        pthread_join(pool->workers[i].handle, NULL);
    free(pool);
}

int rf_pool_threads(const rf_pool *pool)
{
    return pool->n_threads;
}

enum { COPY_ITEM_BYTES = 256 << 10, SINGLE_THREAD_BYTES = 1 << 20 };

typedef struct {
    char *to;
    const char *from;
    size_t bytes;
} copy_job;

static void copy_item(void *context, int item, int thread)
{
    (void)thread;
    const copy_job *job = context;
    size_t at = (size_t)item * COPY_ITEM_BYTES;
    memcpy(job->to + at, job->from + at, RF_MIN(job->bytes - at, COPY_ITEM_BYTES));
}

void rf_pool_copy(rf_pool *pool, void *to, const void *from, size_t bytes)
{
    if (bytes <= SINGLE_THREAD_BYTES)
        memcpy(to, from, bytes);
    else
        rf_pool_run(pool, (int)RF_CEIL_DIV(bytes, COPY_ITEM_BYTES), copy_item, &(copy_job){to, from, bytes});
}
