#include "cache/prefix_cache.h"

#include <time.h>

#include "base/log.h"
#include "base/macros.h"
#include "os/clock.h"

enum {
    MAX_ENTRIES = 128,
    LARGE_TOKENS = 4096,       /* a conversation of this size or more gets the full size bonus */
    LARGE_BONUS_MS = 3600000,  /* with it, a conversation counts as used this much later than an empty one */
    SPARE_SLOTS = 2,           /* state slots that are freed after a large request */
    ENTRIES_PER_PROTECTED = 5, /* one entry in this many is protected for being recent, whatever its size */
};

typedef struct {
    rf_seq *seq;
    rf_tenant tenant;
    rf_token *tokens;     /* [seq->n_tokens] */
    int n_to_supersede;   /* a later request that shares this many tokens is a later turn of the same conversation */
    bool is_resume_point; /* the next turn is expected to resume here; only such entries go to the lower tiers */
    rf_priority last_used;
    rf_priority priority; /* that of the latest conversation that begins with this entry's tokens */
    rf_move saving;       /* pending unless its n_tokens is 0 */
    bool is_from_background;
} entry;

struct rf_cache {
    rf_kv_pool *kv_pool;
    rf_offload *offload;
    int n_spare_pages;
    bool lacks_spare_room;        /* a large sequence was released, and rf_cache_free_spare_room has not run since */
    rf_priority spare_room_limit; /* that sequence's priority */
    rf_priority clock;
    entry entries[MAX_ENTRIES];
    int n_entries;
    rf_cache_background background;
};

static const rf_priority ANY_PRIORITY = INT64_MAX; /* as a limit on eviction: every entry may be evicted */

static bool needs_snapshots(const rf_cache *cache)
{
    return rf_layout_needs_snapshots(&cache->kv_pool->layout);
}

static bool has_sliding_groups(const rf_cache *cache)
{
    return cache->kv_pool->layout.sliding.n_groups > 0;
}

/* Advances the cache's clock, which follows wall time but is strictly increasing. */
static rf_priority tick(rf_cache *cache)
{
    cache->clock = RF_MAX(cache->clock + 1, rf_priority_now());
    return cache->clock;
}

/* The priority of the cursor's conversation if it is used now. */
static rf_priority priority_for(rf_cache *cache, const rf_cursor *cursor)
{
    rf_priority size_bonus = (rf_priority)LARGE_BONUS_MS * RF_MIN((int)cursor->tokens->n, LARGE_TOKENS) / LARGE_TOKENS;
    return tick(cache) + size_bonus;
}

static rf_cache_key entry_key(const entry *e)
{
    return (rf_cache_key){e->tenant, e->tokens};
}

static rf_cache_key cursor_key(const rf_cursor *cursor)
{
    return (rf_cache_key){cursor->tenant, cursor->tokens->items};
}

/* Returns the cursor to its state before it first resumed. This does not free its sequence. */
static void reset_cursor(rf_cursor *cursor)
{
    *cursor = (rf_cursor){cursor->tokens, cursor->n_prompt, cursor->tenant, .snapshot_points = cursor->snapshot_points};
}

/* Lookup */

/* The length of the prefix that the entry shares with the key's first `n_tokens`. Tenants share nothing. */
static int count_common(const entry *e, rf_cache_key key, int n_tokens)
{
    if (!rf_tenant_equal(e->tenant, key.tenant))
        return 0;
    int n_max = RF_MIN(e->seq->n_tokens, n_tokens), n = 0;
    while (n + RF_PAGE_TOKENS <= n_max && memcmp(e->tokens + n, key.tokens + n, RF_PAGE_TOKENS * sizeof(rf_token)) == 0)
        n += RF_PAGE_TOKENS;
    while (n < n_max && e->tokens[n] == key.tokens[n])
        n++;
    return n;
}

/* The entry with the longest usable prefix of the key's first `n_tokens`, or NULL. */
static entry *find_longest_match(rf_cache *cache, rf_cache_key key, int n_tokens, int *n_usable)
{
    entry *best = NULL;
    *n_usable = 0;
    for (entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
        if (e->seq->n_tokens <= *n_usable)
            continue;
        int n_common = count_common(e, key, n_tokens);
        if (n_common > *n_usable && rf_seq_can_rewind(e->seq, n_common)) {
            best = e;
            *n_usable = n_common;
        }
    }
    return best;
}

/* An entry from which the cursor's whole sequence could already be resumed, or NULL. */
static entry *find_duplicate(rf_cache *cache, const rf_cursor *cursor)
{
    int n_usable;
    entry *e = find_longest_match(cache, cursor_key(cursor), cursor->seq->n_tokens, &n_usable);
    return n_usable == cursor->seq->n_tokens ? e : NULL;
}

int rf_cache_peek(rf_cache *cache, rf_tenant tenant, const rf_token *tokens, int n_tokens)
{
    rf_cache_key key = {tenant, tokens};
    int n_usable;
    find_longest_match(cache, key, n_tokens, &n_usable);
    return rf_offload_find(cache->offload, key, n_usable, n_tokens);
}

/* Eviction. These functions evict only entries of lower priority than `limit`, and never the sequence `spared`. They
 * free pages if `n_pages` is positive, and otherwise a state slot and a place in the table of entries. */

/* The last entry of the table moves to the removed one's address. */
static void remove_entry(rf_cache *cache, entry *e)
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

static bool is_protected(const rf_cache *cache, const entry *e)
{
    int n_more_recent = 0;
    for (const entry *other = cache->entries; other < cache->entries + cache->n_entries; other++) {
        bool is_more_recent = other->last_used > e->last_used || (other->last_used == e->last_used && other > e);
        n_more_recent += other->is_resume_point && is_more_recent;
    }
    return e->is_resume_point && n_more_recent < count_protected(cache);
}

/* The eviction limit for adding a resume point. If it will be protected, it may evict an entry of any priority. */
static rf_priority limit_for_resume_point(const rf_cache *cache, rf_priority priority)
{
    return count_protected(cache) ? ANY_PRIORITY : priority;
}

void rf_cache_set_background(rf_cache *cache, rf_cache_background background)
{
    cache->background = background;
}

static bool is_in_use(const rf_cache *cache, const entry *e)
{
    return e->last_used >= cache->background.in_use_since;
}

/* The entry to evict next, or NULL. A snapshot in the middle of an active conversation has its own slot but shares
 * nearly all its pages. So it is evicted by its own last use for a slot, and by its conversation's priority for pages.
 * With sliding groups it has a window's pages to itself, so it is always evicted by its own last use. */
static entry *find_victim(rf_cache *cache, int n_pages, rf_priority limit, const rf_seq *spared)
{
    bool needs_slot = n_pages == 0;
    bool snapshots_free_room = needs_slot || has_sliding_groups(cache);
    entry *victim = NULL;
    rf_priority victim_priority = limit;
    int victim_tokens = INT32_MAX;
    for (entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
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
static rf_seq *fork_remainder(rf_cache *cache, const entry *e, int n_pages)
{
    int n_kept_pages = RF_CEIL_DIV(e->seq->n_tokens, RF_PAGE_TOKENS) - n_pages;
    if (needs_snapshots(cache) || n_kept_pages <= 0)
        return NULL;
    if (cache->kv_pool->page_users[e->seq->pages.items[n_kept_pages - 1]] > 1)
        return NULL;
    return rf_seq_fork(e->seq, n_kept_pages * RF_PAGE_TOKENS, &(rf_error){0});
}

static void truncate_entry(entry *e, rf_seq *remainder)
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
    entry *e = n_pages && rf_kv_pool_uses_extra_slots(cache->kv_pool) ? find_victim(cache, 0, limit, spared) : NULL;
    if (!e)
        e = find_victim(cache, n_pages, limit, spared);
    if (!e)
        return false;
    rf_seq *remainder = n_pages ? fork_remainder(cache, e, n_pages) : NULL;
    if (e->is_resume_point)
        rf_offload_spill(cache->offload, e->seq, remainder ? remainder->n_tokens : 0, entry_key(e), e->priority);
    if (remainder)
        truncate_entry(e, remainder);
    else
        remove_entry(cache, e);
    return true;
}

/* Like evict, but a paused background prefill is freed before an entry that is in use. */
static bool make_room(rf_cache *cache, int n_pages, rf_priority limit, const rf_seq *spared)
{
    rf_cursor *paused = cache->background.is_stepping ? NULL : cache->background.cursor;
    if (paused && paused->seq) {
        const entry *victim = find_victim(cache, n_pages, limit, spared);
        if (victim ? is_in_use(cache, victim) : limit == ANY_PRIORITY) {
            rf_seq_free(paused->seq);
            reset_cursor(paused);
            return true;
        }
    }
    return evict(cache, n_pages, limit, spared);
}

/* Evicts until `n_slots` state slots are free, and returns whether they are. */
static bool free_slots(rf_cache *cache, int n_slots, rf_priority limit, const rf_seq *spared)
{
    while (cache->kv_pool->layout.state_bytes && rf_kv_pool_count_free_slots(cache->kv_pool) < n_slots)
        if (!make_room(cache, 0, limit, spared))
            return false;
    return true;
}

static void make_room_for_tokens(rf_cache *cache, const rf_seq *seq, int n_more, rf_priority limit)
{
    for (;;) { /* an eviction can also save the copy of a shared page, so the need is computed each time */
        int n_missing = rf_seq_pages_needed(seq, n_more) - cache->kv_pool->n_free_pages;
        if (n_missing <= 0 || !make_room(cache, n_missing, limit, NULL))
            return;
    }
}

bool rf_cache_reserve(rf_cache *cache, rf_seq *seq, int n_more, rf_error *err)
{
    make_room_for_tokens(cache, seq, n_more, ANY_PRIORITY);
    return rf_seq_reserve(seq, n_more, err);
}

int rf_cache_fit_step(rf_cache *cache, const rf_cursor *cursor, int n_rows)
{
    if (!has_sliding_groups(cache) || n_rows <= RF_PAGE_TOKENS)
        return n_rows;
    make_room_for_tokens(cache, cursor->seq, n_rows, priority_for(cache, cursor));
    return RF_MAX(rf_seq_count_fitting(cursor->seq, n_rows), RF_PAGE_TOKENS);
}

void rf_cache_free_spare_room(rf_cache *cache)
{
    if (!cache->lacks_spare_room)
        return;
    cache->lacks_spare_room = false;
    rf_priority limit = cache->spare_room_limit;
    while (cache->kv_pool->n_free_pages < cache->n_spare_pages)
        if (!make_room(cache, cache->n_spare_pages - cache->kv_pool->n_free_pages, limit, NULL))
            break;
    free_slots(cache, SPARE_SLOTS, limit, NULL);
}

/* Adding entries */

/* Takes ownership of `seq`. Returns its entry, or NULL if there is no room for one. */
static entry *add_entry(rf_cache *cache, rf_seq *seq, rf_cache_key key, rf_priority priority, bool is_resume_point)
{
    rf_priority limit = is_resume_point ? limit_for_resume_point(cache, priority) : priority;
    if (cache->n_entries == MAX_ENTRIES && !evict(cache, 0, limit, NULL)) {
        rf_seq_free(seq);
        return NULL;
    }
    size_t n_bytes = seq->n_tokens * sizeof(rf_token);
    rf_token *tokens = malloc(n_bytes);
    if (!tokens) {
        rf_warn("out of memory while caching a conversation, so it will be prefilled again");
        rf_seq_free(seq);
        return NULL;
    }
    memcpy(tokens, key.tokens, n_bytes);
    entry *e = &cache->entries[cache->n_entries++];
    *e = (entry){
        .seq = seq,
        .tenant = key.tenant,
        .tokens = tokens,
        .n_to_supersede = seq->n_tokens,
        .is_resume_point = is_resume_point,
        .last_used = cache->clock,
        .priority = priority,
        .is_from_background = cache->background.is_stepping,
    };
    return e;
}

static void take_snapshot(rf_cache *cache, const rf_cursor *cursor, bool is_resume_point)
{
    rf_priority priority = priority_for(cache, cursor);
    rf_priority limit = is_resume_point ? limit_for_resume_point(cache, priority) : cache->clock;
    if (find_duplicate(cache, cursor) || !free_slots(cache, 1, limit, NULL))
        return;
    rf_error problem;
    rf_seq *fork = rf_seq_fork(cursor->seq, cursor->seq->n_tokens, &problem);
    if (!fork || !rf_kv_pool_finish(cache->kv_pool, &problem)) {
        rf_warn("going on without a snapshot: %s", problem.message);
        rf_seq_free(fork);
        return;
    }
    add_entry(cache, fork, cursor_key(cursor), priority, is_resume_point);
}

/* The cursor's snapshot point at exactly `n_tokens`, or NULL. */
static const rf_snapshot_point *snapshot_point_at(const rf_cursor *cursor, int n_tokens)
{
    const rf_snapshot_point *point = rf_snapshot_points_from(&cursor->snapshot_points, n_tokens);
    return point && point->n_tokens == n_tokens ? point : NULL;
}

void rf_cache_snapshot_if_due(rf_cache *cache, const rf_cursor *cursor)
{
    const rf_snapshot_point *point = snapshot_point_at(cursor, cursor->seq->n_tokens);
    if (point)
        take_snapshot(cache, cursor, point->is_resume_point);
    else if (!needs_snapshots(cache) && cursor->seq->n_tokens == cursor->n_prompt)
        take_snapshot(cache, cursor, false); /* so that other requests can share the prompt while this one decodes */
}

/* Resuming */

/* Entries that are a prefix of the cursor's tokens belong to an active conversation again. */
static void raise_prefixes(rf_cache *cache, const rf_cursor *cursor)
{
    rf_priority priority = priority_for(cache, cursor);
    for (entry *e = cache->entries; e < cache->entries + cache->n_entries; e++)
        if (count_common(e, cursor_key(cursor), cursor->tokens->n) == e->seq->n_tokens)
            e->priority = RF_MAX(e->priority, priority);
}

/* Gives the cursor a fork of the longest match, or an empty sequence. A cursor that already has a sequence switches
 * only if the match is at least a page longer, as it is when another request with the same prompt has got further. */
static bool fork_longest_match(rf_cache *cache, rf_cursor *cursor, int n_tokens, rf_error *err)
{
    int n_usable;
    entry *best = find_longest_match(cache, cursor_key(cursor), n_tokens, &n_usable);
    if (cursor->seq && n_usable < cursor->seq->n_tokens + RF_PAGE_TOKENS)
        return true;
    const rf_seq *source = best ? best->seq : NULL; /* eviction moves entries, but not their sequences */
    if (best)
        best->last_used = tick(cache);
    cursor->used_background = best && best->is_from_background && 2 * n_usable > source->n_tokens;
    raise_prefixes(cache, cursor);
    rf_seq_free(cursor->seq);
    free_slots(cache, 1, ANY_PRIORITY, source);
    cursor->seq = source ? rf_seq_fork(source, n_usable, err) : rf_seq_new(cache->kv_pool, err);
    return cursor->seq != NULL;
}

/* Frees what an unfinished restore has reserved. A sequence that gave up its window for it starts again. */
static void cancel_restore(rf_seq *seq)
{
    rf_seq_truncate(seq, rf_seq_can_rewind(seq, seq->n_tokens) ? seq->n_tokens : 0);
}

/* Searches the lower tiers for a longer prefix than the cursor's sequence has, and reserves the pages for it. */
static bool begin_restore(rf_cache *cache, rf_cursor *cursor, int n_tokens, rf_error *err)
{
    int n_known = cursor->seq->n_tokens;
    if (cursor->max_restorable)
        n_tokens = RF_MIN(n_tokens, cursor->max_restorable);
    int n_stored = rf_offload_find(cache->offload, cursor_key(cursor), n_known, n_tokens);
    if (n_stored > n_known)
        rf_offload_protect(cache->offload, cursor_key(cursor), n_stored, priority_for(cache, cursor));
    rf_seq_skip_to_window(cursor->seq, n_stored);
    if (!rf_cache_reserve(cache, cursor->seq, n_stored - n_known, err)) {
        cancel_restore(cursor->seq);
        return false;
    }
    cursor->has_searched_tiers = true;
    cursor->restoring = (rf_move){.n_tokens = n_stored > n_known ? n_stored : 0};
    return true;
}

static void continue_restore(rf_cache *cache, rf_cursor *cursor)
{
    rf_move *move = &cursor->restoring;
    rf_move_status status = rf_offload_load(cache->offload, move, cursor->seq, cursor_key(cursor));
    if (status == RF_MOVE_MORE)
        return;
    if (status == RF_MOVE_FAILED) { /* search again, since an earlier state or window may still be valid */
        cursor->max_restorable = RF_MIN(move->n_tokens, move->last.n_tokens + RF_PAGE_TOKENS) - 1;
        cursor->has_searched_tiers = false;
        cancel_restore(cursor->seq);
    } else {
        cursor->used_background |= rf_offload_is_from_background(cache->offload, cursor_key(cursor), move->n_tokens);
        if (needs_snapshots(cache))
            take_snapshot(cache, cursor, true);
    }
    *move = (rf_move){0};
}

bool rf_cache_resume(rf_cache *cache, rf_cursor *cursor, int n_tokens, bool *ready, rf_error *err)
{
    if (!cursor->restoring.n_tokens) {
        if (!fork_longest_match(cache, cursor, n_tokens, err))
            return false;
        if (!cursor->has_searched_tiers && !begin_restore(cache, cursor, n_tokens, err))
            return false;
    }
    if (cursor->restoring.n_tokens)
        continue_restore(cache, cursor);
    *ready = cursor->has_searched_tiers && !cursor->restoring.n_tokens;
    return true;
}

/* Releasing */

/* Makes the entry a resume point, and schedules saving it to disk. */
static void promote(rf_cache *cache, entry *e, rf_priority priority)
{
    e->is_resume_point = true;
    e->last_used = cache->clock;
    e->priority = RF_MAX(e->priority, priority);
    e->saving = (rf_move){.n_tokens = e->seq->n_tokens};
}

/* Makes the entry an ordinary snapshot, and has the lower tiers evict its state or its window early. */
static void demote(rf_cache *cache, entry *e)
{
    if (e->is_resume_point)
        rf_offload_demote(cache->offload, entry_key(e), e->seq->n_tokens, e->last_used);
    e->is_resume_point = false;
    e->saving = (rf_move){0};
}

/* Updates the entries of a conversation that has advanced to the cursor's sequence. From now on its resume points are
 * this request's, and not those of earlier turns. */
static void supersede_earlier_turns(rf_cache *cache, const rf_cursor *cursor, rf_priority priority)
{
    for (int i = cache->n_entries - 1; i >= 0; i--) {
        entry *e = &cache->entries[i];
        int n_common = count_common(e, cursor_key(cursor), cursor->seq->n_tokens);
        if (n_common < e->n_to_supersede || n_common == cursor->seq->n_tokens)
            continue;
        const rf_snapshot_point *point = snapshot_point_at(cursor, e->seq->n_tokens);
        if (n_common < e->seq->n_tokens) { /* it ends in a reply that the conversation did not continue from */
            demote(cache, e);
            e->priority = e->last_used;
        } else if (!needs_snapshots(cache)) { /* the new sequence can serve any prefix */
            remove_entry(cache, e);
        } else if (point && point->is_resume_point) {
            promote(cache, e, priority);
        } else {
            e->priority = RF_MAX(e->priority, priority);
            if (cursor->seq->n_tokens >= cursor->n_prompt)
                demote(cache, e);
        }
    }
}

/* The part of the prompt that the conversation's next turn is sure to repeat. */
static int count_repeated_tokens(const rf_cursor *cursor)
{
    const rf_snapshot_points *points = &cursor->snapshot_points;
    return points->n ? points->items[points->n - 1].n_tokens : cursor->n_prompt;
}

/* Takes ownership of the cursor's sequence. */
static void cache_sequence(rf_cache *cache, const rf_cursor *cursor)
{
    rf_priority priority = priority_for(cache, cursor);
    int n_tokens = cursor->seq->n_tokens;
    supersede_earlier_turns(cache, cursor, priority);
    entry *e = find_duplicate(cache, cursor);
    if (e) {
        rf_seq_free(cursor->seq);
    } else {
        e = add_entry(cache, cursor->seq, cursor_key(cursor), priority, true);
        if (e)
            e->n_to_supersede = RF_MIN(n_tokens, count_repeated_tokens(cursor));
    }
    if (e)
        promote(cache, e, priority);
    if (cache->background.is_stepping)
        rf_offload_mark_background(cache->offload, cursor_key(cursor), n_tokens, priority);
    cache->lacks_spare_room = n_tokens >= LARGE_TOKENS;
    cache->spare_room_limit = priority;
}

void rf_cache_keep(rf_cache *cache, rf_cursor *cursor)
{
    if (cursor->seq && cursor->restoring.n_tokens)
        cancel_restore(cursor->seq);
    if (cursor->seq && cursor->seq->n_tokens)
        cache_sequence(cache, cursor);
    else
        rf_seq_free(cursor->seq);
    reset_cursor(cursor);
}

void rf_cache_release(rf_cache *cache, rf_cursor *cursor)
{
    rf_cache_keep(cache, cursor);
    rf_cache_free_spare_room(cache);
}

/* Saving to disk */

/* The shortest entry is saved first, so that what is on disk is usable even if the process is killed. */
static entry *find_next_to_save(rf_cache *cache)
{
    entry *next = NULL;
    for (entry *e = cache->entries; e < cache->entries + cache->n_entries; e++)
        if (e->saving.n_tokens && (!next || e->saving.n_tokens < next->saving.n_tokens))
            next = e;
    return next;
}

rf_move_status rf_cache_save(rf_cache *cache)
{
    entry *e = find_next_to_save(cache);
    if (!e)
        return RF_MOVE_DONE;
    rf_move_status status = rf_offload_save(cache->offload, &e->saving, e->seq, entry_key(e), e->priority);
    if (status == RF_MOVE_DONE || status == RF_MOVE_FAILED)
        e->saving = (rf_move){0};
    return status == RF_MOVE_BLOCKED ? RF_MOVE_BLOCKED : RF_MOVE_MORE;
}

bool rf_cache_disk_fails(const rf_cache *cache)
{
    return rf_offload_disk_fails(cache->offload);
}

/* Creating and freeing */

rf_cache *rf_cache_new(rf_kv_pool *kv_pool, int n_spare_pages, const rf_offload_config *offload, rf_error *err)
{
    rf_cache *cache = rf_alloc(1, sizeof *cache, err);
    if (!cache)
        return NULL;
    cache->kv_pool = kv_pool;
    cache->n_spare_pages = n_spare_pages;
    cache->offload = rf_offload_new(offload, kv_pool, err);
    if (!cache->offload) {
        free(cache);
        return NULL;
    }
    return cache;
}

void rf_cache_free(rf_cache *cache)
{
    if (!cache)
        return;
    for (rf_move_status status = rf_cache_save(cache); status != RF_MOVE_DONE; status = rf_cache_save(cache))
        if (status == RF_MOVE_BLOCKED)
            rf_sleep_ms(1);
    while (cache->n_entries)
        remove_entry(cache, cache->entries);
    rf_offload_free(cache->offload);
    free(cache);
}
