/* eviction.c: which of the prefix cache's entries leave the KV pool when room is needed.
 *
 * The functions that take `n_pages` free pages if it is positive, and otherwise a state slot and a place in the table.
 */
#include "base/macros.h"
#include "cache/prefix_cache_internal.h"

enum {
    SPARE_SLOTS = 2,           /* state slots that are freed after a large request */
    ENTRIES_PER_PROTECTED = 5, /* one entry in this many is protected for being recent, whatever its size */
};

void rf_cache_remove_entry(rf_cache *cache, rf_cache_entry *e)
{
    rf_seq_free(e->seq);
    free(e->tokens);
    *e = cache->entries[--cache->n_entries];
}

/* The most recently used resume points are protected from losing their slot. Otherwise a cache full of idle large
 * conversations would keep a small active one out for an hour. */
static int count_protected(const rf_cache *cache)
{
    return cache->n_entries / ENTRIES_PER_PROTECTED;
}

static bool is_protected(const rf_cache *cache, const rf_cache_entry *e)
{
    int n_more_recent = 0;
    for (const rf_cache_entry *other = cache->entries; other < cache->entries + cache->n_entries; other++) {
        bool is_more_recent = other->last_used > e->last_used || (other->last_used == e->last_used && other > e);
        n_more_recent += other->is_resume_point && is_more_recent;
    }
    return e->is_resume_point && n_more_recent < count_protected(cache);
}

/* A resume point that will be protected may evict an entry of any priority. */
rf_priority rf_evict_limit_for_resume_point(const rf_cache *cache, rf_priority priority)
{
    return count_protected(cache) ? RF_ANY_PRIORITY : priority;
}

static bool is_in_use(const rf_cache *cache, const rf_cache_entry *e)
{
    return e->last_used >= cache->background.in_use_since;
}

/* The entry to evict next, or NULL. A snapshot in the middle of an active conversation has its own slot but shares
 * nearly all its pages. So it is evicted by its own last use for a slot, and by its conversation's priority for pages.
 * With sliding groups it has a window's pages to itself, so it is always evicted by its own last use. */
static rf_cache_entry *find_victim(rf_cache *cache, int n_pages, rf_priority limit, const rf_seq *spared)
{
    bool needs_slot = n_pages == 0;
    bool snapshots_free_room = needs_slot || cache->kv_pool->layout.sliding.n_groups;
    rf_cache_entry *victim = NULL;
    rf_priority victim_priority = limit;
    int victim_tokens = INT32_MAX;
    for (rf_cache_entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
        if (e->seq == spared || (cache->background.is_stepping && is_in_use(cache, e)))
            continue;
        rf_priority priority = snapshots_free_room && !e->is_resume_point ? e->last_used : e->priority;
        if (!rf_evicted_before(priority, e->seq->n_tokens, victim_priority, victim_tokens))
            continue;
        if (needs_slot && is_protected(cache, e))
            continue;
        victim = e;
        victim_priority = priority;
        victim_tokens = e->seq->n_tokens;
    }
    return victim;
}

/* What can stay of an entry when its last `n_pages` are freed. NULL if it cannot be rewound, or if nothing would be
 * left that only this entry has. */
static rf_seq *fork_remainder(rf_cache *cache, const rf_cache_entry *e, int n_pages)
{
    int n_kept_pages = RF_CEIL_DIV(e->seq->n_tokens, RF_PAGE_TOKENS) - n_pages;
    if (rf_layout_needs_snapshots(&cache->kv_pool->layout) || n_kept_pages <= 0)
        return NULL;
    if (cache->kv_pool->page_users[e->seq->pages.items[n_kept_pages - 1]] > 1)
        return NULL;
    return rf_seq_fork(e->seq, n_kept_pages * RF_PAGE_TOKENS, &(rf_error){0});
}

static void truncate_entry(rf_cache_entry *e, rf_seq *remainder)
{
    rf_seq_free(e->seq);
    e->seq = remainder;
    e->n_to_supersede = RF_MIN(e->n_to_supersede, remainder->n_tokens);
    e->saving = (rf_move){.n_tokens = e->is_resume_point ? remainder->n_tokens : 0};
}

/* Evicts or truncates one entry. False if there is none that may be evicted. A request waits for this, so only the
 * pages that leave the pool are spilled. */
static bool evict(rf_cache *cache, int n_pages, rf_priority limit, const rf_seq *spared)
{
    /* While states take pages, a free slot is free pages, and the cheapest to lose is a snapshot's. */
    rf_cache_entry *e =
        n_pages && rf_kv_pool_uses_extra_slots(cache->kv_pool) ? find_victim(cache, 0, limit, spared) : NULL;
    if (!e)
        e = find_victim(cache, n_pages, limit, spared);
    if (!e)
        return false;
    rf_seq *remainder = n_pages ? fork_remainder(cache, e, n_pages) : NULL;
    if (e->is_resume_point)
        rf_offload_spill(cache->offload, e->seq, remainder ? remainder->n_tokens : 0, rf_cache_entry_key(e),
                         e->priority);
    if (remainder)
        truncate_entry(e, remainder);
    else
        rf_cache_remove_entry(cache, e);
    return true;
}

/* Like evict, but a paused background prefill is freed before an entry that is in use. */
static bool make_room(rf_cache *cache, int n_pages, rf_priority limit, const rf_seq *spared)
{
    rf_cursor *paused = cache->background.is_stepping ? NULL : cache->background.cursor;
    if (paused && paused->seq) {
        const rf_cache_entry *victim = find_victim(cache, n_pages, limit, spared);
        if (victim ? is_in_use(cache, victim) : limit == RF_ANY_PRIORITY) {
            rf_seq_free(paused->seq);
            rf_cursor_reset(paused);
            return true;
        }
    }
    return evict(cache, n_pages, limit, spared);
}

static bool has_free_slots(const rf_cache *cache, int n_slots)
{
    return !cache->kv_pool->layout.state_bytes || rf_kv_pool_count_free_slots(cache->kv_pool) >= n_slots;
}

bool rf_evict_for_entry(rf_cache *cache, rf_priority limit)
{
    return cache->n_entries < RF_MAX_CACHE_ENTRIES || evict(cache, 0, limit, NULL);
}

bool rf_evict_for_slot(rf_cache *cache, rf_priority limit, const rf_seq *spared)
{
    while (!has_free_slots(cache, 1))
        if (!make_room(cache, 0, limit, spared))
            return false;
    return true;
}

void rf_evict_for_tokens(rf_cache *cache, const rf_seq *seq, int n_more, rf_priority limit)
{
    for (;;) { /* an eviction can also save the copy of a shared page, so the need is computed each time */
        int n_missing = rf_seq_pages_needed(seq, n_more) - cache->kv_pool->n_free_pages;
        if (n_missing <= 0 || !make_room(cache, n_missing, limit, NULL))
            return;
    }
}

bool rf_evict_for_spare_room(rf_cache *cache, rf_priority limit)
{
    int n_missing = cache->n_spare_pages - cache->kv_pool->n_free_pages;
    if (n_missing > 0 && make_room(cache, n_missing, limit, NULL))
        return true;
    return !has_free_slots(cache, SPARE_SLOTS) && make_room(cache, 0, limit, NULL);
}
