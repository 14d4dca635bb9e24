#include "server/budget.h"

#include "base/macros.h"
#include "base/memory.h"
#include "os/pages.h"
#include "os/thread.h"

enum {
    N_SHARES = 24,
    POLL_MS = 100, /* between a waiter's calls of is_wanted */
    MMAP_THRESHOLD_BYTES = 1 << 20,
    TRIM_AFTER_BYTES = 16 << 20,
};

/* A reservation goes to the first row of its use that is large enough. */
static const struct {
    rf_budget_use use;
    size_t max_bytes;
    int n_shares;
} layout[] = {
    {RF_FOR_UPLOAD, 3 * RF_MIB / 2, 1}, /* 32 MiB of the default 768 */
    {RF_FOR_UPLOAD, SIZE_MAX, 3},       /* 96 */
    {RF_FOR_PROMPT, 2 * RF_MIB, 2},     /* 64 */
    {RF_FOR_PROMPT, 32 * RF_MIB, 4},    /* 128 */
    {RF_FOR_PROMPT, SIZE_MAX, 10},      /* 320 */
    {RF_FOR_REPLY, 2 * RF_MIB, 1},      /* 32 */
    {RF_FOR_REPLY, SIZE_MAX, 3},        /* 96 */
};

struct rf_budget_pool {
    size_t limit_bytes;

    pthread_mutex_t lock; /* guards the rest, and the reservations in this pool */
    pthread_cond_t changed;
    size_t used_bytes;
    size_t blocked_bytes;           /* the part of used_bytes that belongs to waiters */
    size_t untrimmed_bytes;         /* released since the last rf_heap_trim */
    rf_memory_reservation *waiters; /* oldest first */
    uint64_t last_ticket;
};

struct rf_budget {
    rf_budget_pool pools[RF_COUNT(layout)];
};

rf_budget *rf_budget_new(size_t total_bytes, rf_error *err)
{
    rf_budget *budget = rf_alloc(1, sizeof *budget, err);
    if (!budget)
        return NULL;
    for (size_t i = 0; i < RF_COUNT(layout); i++) {
        rf_budget_pool *pool = &budget->pools[i];
        pool->limit_bytes = total_bytes / N_SHARES * layout[i].n_shares;
        pthread_mutex_init(&pool->lock, NULL);
        rf_cond_init(&pool->changed);
    }
    rf_heap_return_blocks_from(MMAP_THRESHOLD_BYTES);
    return budget;
}

void rf_budget_free(rf_budget *budget)
{
    for (size_t i = 0; budget && i < RF_COUNT(layout); i++) {
        pthread_cond_destroy(&budget->pools[i].changed);
        pthread_mutex_destroy(&budget->pools[i].lock);
    }
    free(budget);
}

rf_budget_pool *rf_budget_pool_for(rf_budget *budget, rf_budget_use use, size_t n_bytes)
{
    size_t i = 0;
    while (layout[i].use != use || n_bytes > layout[i].max_bytes)
        i++;
    return &budget->pools[i];
}

/* The link in the list of waiters that points to `reservation`, or where it should be inserted. */
static rf_memory_reservation **find_link(rf_budget_pool *pool, const rf_memory_reservation *reservation)
{
    rf_memory_reservation **link = &pool->waiters;
    while (*link && (*link)->ticket < reservation->ticket)
        link = &(*link)->next_waiter;
    return link;
}

static bool can_grow(const rf_budget_pool *pool, const rf_memory_reservation *reservation, size_t n_bytes)
{
    bool fits = pool->used_bytes + n_bytes <= pool->limit_bytes;
    bool all_holders_wait = pool->blocked_bytes == pool->used_bytes;
    return pool->waiters == reservation && (fits || all_holders_wait);
}

bool rf_budget_grow(rf_memory_reservation *reservation, size_t n_bytes, bool (*is_wanted)(void *context, rf_error *err),
                    void *context, rf_error *err)
{
    rf_budget_pool *pool = reservation->pool;
    pthread_mutex_lock(&pool->lock);
    if (!reservation->n_bytes)
        reservation->ticket = ++pool->last_ticket;
    rf_memory_reservation **link = find_link(pool, reservation);
    reservation->next_waiter = *link;
    *link = reservation;
    pool->blocked_bytes += reservation->n_bytes;
    if (pool->waiters != reservation)
        pthread_cond_broadcast(&pool->changed); /* now all holders may be waiting */

    bool ok = true;
    while (ok && !can_grow(pool, reservation, n_bytes)) {
        rf_cond_wait_until(&pool->changed, &pool->lock, rf_deadline(POLL_MS));
        ok = is_wanted(context, err);
    }

    *find_link(pool, reservation) = reservation->next_waiter;
    pool->blocked_bytes -= reservation->n_bytes;
    if (ok) {
        reservation->n_bytes += n_bytes;
        pool->used_bytes += n_bytes;
    }
    if (pool->used_bytes <= pool->limit_bytes)
        pthread_cond_broadcast(&pool->changed); /* the next waiter may fit too */
    pthread_mutex_unlock(&pool->lock);
    return ok;
}

void rf_budget_shrink(rf_memory_reservation *reservation, size_t n_bytes)
{
    if (reservation->n_bytes <= n_bytes)
        return;
    rf_budget_pool *pool = reservation->pool;
    size_t released_bytes = reservation->n_bytes - n_bytes;
    pthread_mutex_lock(&pool->lock);
    reservation->n_bytes = n_bytes;
    pool->used_bytes -= released_bytes;
    pool->untrimmed_bytes += released_bytes;
    if (pool->untrimmed_bytes >= TRIM_AFTER_BYTES) {
        pool->untrimmed_bytes = 0;
        rf_heap_trim(); /* parsed JSON is many small blocks, which malloc would otherwise keep */
    }
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

bool rf_budget_is_contended(const rf_memory_reservation *reservation)
{
    rf_budget_pool *pool = reservation->pool;
    if (!pool)
        return false;
    pthread_mutex_lock(&pool->lock);
    bool is_contended = pool->waiters && reservation->pool == pool && reservation->n_bytes;
    pthread_mutex_unlock(&pool->lock);
    return is_contended;
}
