#include "base/log.h"
#include "base/macros.h"
#include "cache/prefix_cache_internal.h"

enum {
    LARGE_TOKENS = 4096,      /* a conversation of this size or more gets the full size bonus */
    LARGE_BONUS_MS = 3600000, /* with it, a conversation counts as used this much later than an empty one */
};

/* A thread waits for the lock inside the turnstile, so that the engine's thread cannot retake it first, call after
 * call. */
static void lock(rf_cache *cache)
{
    pthread_mutex_lock(&cache->turnstile);
    pthread_mutex_lock(&cache->lock);
    pthread_mutex_unlock(&cache->turnstile);
}

static void unlock(rf_cache *cache)
{
    pthread_mutex_unlock(&cache->lock);
}

static bool needs_snapshots(const rf_cache *cache)
{
    return rf_layout_needs_snapshots(&cache->kv_pool->layout);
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

static rf_cache_key cursor_key(const rf_cursor *cursor)
{
    return (rf_cache_key){cursor->tenant, cursor->tokens->items};
}

/* Lookup */

/* The length of the prefix that the entry shares with the key's first `n_tokens`. Tenants share nothing. */
static int count_common(const rf_cache_entry *e, rf_cache_key key, int n_tokens)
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
static rf_cache_entry *find_longest_match(rf_cache *cache, rf_cache_key key, int n_tokens, int *n_usable)
{
    rf_cache_entry *best = NULL;
    *n_usable = 0;
    for (rf_cache_entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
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
static rf_cache_entry *find_duplicate(rf_cache *cache, const rf_cursor *cursor)
{
    int n_usable;
    rf_cache_entry *e = find_longest_match(cache, cursor_key(cursor), cursor->seq->n_tokens, &n_usable);
    return n_usable == cursor->seq->n_tokens ? e : NULL;
}

int rf_cache_peek(rf_cache *cache, rf_tenant tenant, const rf_token *tokens, int n_tokens)
{
    rf_cache_key key = {tenant, tokens};
    int n_usable;
    lock(cache);
    find_longest_match(cache, key, n_tokens, &n_usable);
    int n_cached = rf_offload_find(cache->offload, key, n_usable, n_tokens);
    unlock(cache);
    return n_cached;
}

/* Making room */

void rf_cache_set_background(rf_cache *cache, rf_cache_background background)
{
    cache->background = background;
}

bool rf_cache_reserve(rf_cache *cache, rf_seq *seq, int n_more, rf_error *err)
{
    lock(cache);
    rf_evict_for_tokens(cache, seq, n_more, RF_ANY_PRIORITY);
    unlock(cache);
    return rf_seq_reserve(seq, n_more, err);
}

int rf_cache_fit_step(rf_cache *cache, const rf_cursor *cursor, int n_rows)
{
    if (!cache->kv_pool->layout.sliding.n_groups || n_rows <= RF_PAGE_TOKENS)
        return n_rows;
    lock(cache);
    rf_evict_for_tokens(cache, cursor->seq, n_rows, priority_for(cache, cursor));
    unlock(cache);
    return RF_MAX(rf_seq_count_fitting(cursor->seq, n_rows), RF_PAGE_TOKENS);
}

/* Adding entries */

/* Takes ownership of `seq`. Returns its entry, or NULL if there is no room for one. */
static rf_cache_entry *add_entry(rf_cache *cache, rf_seq *seq, rf_cache_key key, rf_priority priority,
                                 bool is_resume_point)
{
    rf_priority limit = is_resume_point ? rf_evict_limit_for_resume_point(cache, priority) : priority;
    if (!rf_evict_for_entry(cache, limit)) {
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
    rf_cache_entry *e = &cache->entries[cache->n_entries++];
    *e = (rf_cache_entry){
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
    rf_priority limit = is_resume_point ? rf_evict_limit_for_resume_point(cache, priority) : cache->clock;
    if (find_duplicate(cache, cursor) || !rf_evict_for_slot(cache, limit, NULL))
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
    lock(cache);
    if (point)
        take_snapshot(cache, cursor, point->is_resume_point);
    else if (!needs_snapshots(cache) && cursor->seq->n_tokens == cursor->n_prompt)
        take_snapshot(cache, cursor, false); /* so that other requests can share the prompt while this one decodes */
    unlock(cache);
}

/* Resuming */

/* Entries that are a prefix of the cursor's tokens belong to an active conversation again. */
static void raise_prefixes(rf_cache *cache, const rf_cursor *cursor)
{
    rf_priority priority = priority_for(cache, cursor);
    for (rf_cache_entry *e = cache->entries; e < cache->entries + cache->n_entries; e++)
        if (count_common(e, cursor_key(cursor), cursor->tokens->n) == e->seq->n_tokens)
            e->priority = RF_MAX(e->priority, priority);
}

/* Gives the cursor a fork of the longest match, or an empty sequence. A cursor that already has a sequence switches
 * only if the match is at least a page longer, as it is when another request with the same prompt has got further. */
static bool fork_longest_match(rf_cache *cache, rf_cursor *cursor, int n_tokens, rf_error *err)
{
    int n_usable;
    rf_cache_entry *best = find_longest_match(cache, cursor_key(cursor), n_tokens, &n_usable);
    if (cursor->seq && n_usable < cursor->seq->n_tokens + RF_PAGE_TOKENS)
        return true;
    const rf_seq *source = best ? best->seq : NULL; /* eviction moves entries, but not their sequences */
    if (best)
        best->last_used = tick(cache);
    cursor->used_background = best && best->is_from_background && 2 * n_usable > source->n_tokens;
    raise_prefixes(cache, cursor);
    rf_seq_free(cursor->seq);
    rf_evict_for_slot(cache, RF_ANY_PRIORITY, source);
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
    rf_evict_for_tokens(cache, cursor->seq, n_stored - n_known, RF_ANY_PRIORITY);
    if (!rf_seq_reserve(cursor->seq, n_stored - n_known, err)) {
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
    lock(cache);
    bool ok = cursor->restoring.n_tokens || fork_longest_match(cache, cursor, n_tokens, err);
    if (ok && !cursor->has_searched_tiers)
        ok = begin_restore(cache, cursor, n_tokens, err);
    if (cursor->restoring.n_tokens)
        continue_restore(cache, cursor);
    unlock(cache);
    *ready = cursor->has_searched_tiers && !cursor->restoring.n_tokens;
    return ok;
}

/* Releasing */

/* Makes the entry a resume point, and schedules saving it to disk. */
static void promote(rf_cache *cache, rf_cache_entry *e, rf_priority priority)
{
    e->is_resume_point = true;
    e->last_used = cache->clock;
    e->priority = RF_MAX(e->priority, priority);
    e->saving = (rf_move){.n_tokens = e->seq->n_tokens};
}

/* Makes the entry an ordinary snapshot, and has the lower tiers evict its state or its window early. */
static void demote(rf_cache *cache, rf_cache_entry *e)
{
    if (e->is_resume_point)
        rf_offload_demote(cache->offload, rf_cache_entry_key(e), e->seq->n_tokens, e->last_used);
    e->is_resume_point = false;
    e->saving = (rf_move){0};
}

/* Updates the entries of a conversation that has advanced to the cursor's sequence. From now on its resume points are
 * this request's, and not those of earlier turns. */
static void supersede_earlier_turns(rf_cache *cache, const rf_cursor *cursor, rf_priority priority)
{
    for (int i = cache->n_entries - 1; i >= 0; i--) {
        rf_cache_entry *e = &cache->entries[i];
        int n_common = count_common(e, cursor_key(cursor), cursor->seq->n_tokens);
        if (n_common < e->n_to_supersede || n_common == cursor->seq->n_tokens)
            continue;
        const rf_snapshot_point *point = snapshot_point_at(cursor, e->seq->n_tokens);
        if (n_common < e->seq->n_tokens) { /* it ends in a reply that the conversation did not continue from */
            demote(cache, e);
            e->priority = e->last_used;
        } else if (!needs_snapshots(cache)) { /* the new sequence can serve any prefix */
            rf_cache_remove_entry(cache, e);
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
    rf_cache_entry *e = find_duplicate(cache, cursor);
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
    else if (n_tokens >= LARGE_TOKENS)
        cache->spare_room_limit = priority;
}

void rf_cache_release(rf_cache *cache, rf_cursor *cursor)
{
    if (cursor->seq && cursor->restoring.n_tokens)
        cancel_restore(cursor->seq);
    lock(cache);
    if (cursor->seq && cursor->seq->n_tokens)
        cache_sequence(cache, cursor);
    else
        rf_seq_free(cursor->seq);
    unlock(cache);
    rf_cursor_reset(cursor);
}

/* Saving to disk */

/* The shortest entry is saved first, so that what is on disk is usable even if the process is killed. */
static rf_cache_entry *find_next_to_save(rf_cache *cache)
{
    rf_cache_entry *next = NULL;
    for (rf_cache_entry *e = cache->entries; e < cache->entries + cache->n_entries; e++)
        if (e->saving.n_tokens && (!next || e->saving.n_tokens < next->saving.n_tokens))
            next = e;
    return next;
}

static rf_move_status save_more(rf_cache *cache, rf_cache_entry *e)
{
    rf_move_status status = rf_offload_save(cache->offload, &e->saving, e->seq, rf_cache_entry_key(e), e->priority);
    if (status == RF_MOVE_DONE || status == RF_MOVE_FAILED)
        e->saving = (rf_move){0};
    return status == RF_MOVE_BLOCKED ? RF_MOVE_BLOCKED : RF_MOVE_MORE;
}

/* Spare room is freed last, because an entry that is on disk leaves the pool without a copy. */
rf_move_status rf_cache_save(rf_cache *cache)
{
    rf_move_status status = RF_MOVE_DONE;
    lock(cache);
    rf_cache_entry *e = find_next_to_save(cache);
    if (e)
        status = save_more(cache, e);
    else if (cache->spare_room_limit && rf_evict_for_spare_room(cache, cache->spare_room_limit))
        status = RF_MOVE_MORE;
    else
        cache->spare_room_limit = 0;
    unlock(cache);
    return status;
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
    pthread_mutex_init(&cache->lock, NULL);
    pthread_mutex_init(&cache->turnstile, NULL);
    return cache;
}

void rf_cache_free(rf_cache *cache)
{
    if (!cache)
        return;
    cache->spare_room_limit = 0;
    for (rf_move_status status = rf_cache_save(cache); status != RF_MOVE_DONE; status = rf_cache_save(cache))
        if (status == RF_MOVE_BLOCKED)
            rf_sleep_ms(1);
    while (cache->n_entries)
        rf_cache_remove_entry(cache, cache->entries);
    rf_offload_free(cache->offload);
    pthread_mutex_destroy(&cache->lock);
    pthread_mutex_destroy(&cache->turnstile);
    free(cache);
}
