/* prefix_cache.h: sequences cached by tenant and tokens, so that a conversation resumes where it stopped.
 *
 * The cache uses whatever part of the KV pool the running requests leave free, and evicts as they need more. A model
 * with full attention can resume from any prefix of a cached sequence. A recurrent model can resume only from the end
 * of one, and a model with sliding groups only where the sequence still has the whole window. For those two the cache
 * takes snapshots during prefill (snapshots.h).
 *
 * Eviction is LRU with a bonus for size, so that small requests evict one another and not a long conversation. What is
 * evicted goes to the lower tiers (offload.h). Engine thread only, unless a function says otherwise. */
#pragma once

#include "cache/offload.h"
#include "cache/snapshots.h"

typedef struct rf_cache rf_cache;

/* Borrows the KV pool. After a large request, `n_spare_pages` are freed for small ones. On failure: NULL, with `err`
 * set. */
rf_cache *rf_cache_new(rf_kv_pool *kv_pool, int n_spare_pages, const rf_offload_config *offload, rf_error *err);
void rf_cache_free(rf_cache *cache); /* first finishes saving to disk; accepts NULL */

/* The length of the longest prefix of these tokens that is cached, in any tier. Any thread. */
int rf_cache_peek(rf_cache *cache, rf_tenant tenant, const rf_token *tokens, int n_tokens);

/* A request's tokens, and the sequence that has processed a prefix of them. Set the first four fields, and leave the
 * rest {0}. */
typedef struct {
    const rf_tokens *tokens; /* the prompt, followed by the reply as it grows */
    int n_prompt;
    rf_tenant tenant;
    rf_snapshot_points snapshot_points; /* none unless the model needs snapshots */

    rf_seq *seq;
    bool has_searched_tiers; /* the lower tiers have been searched for these tokens */
    rf_move restoring;       /* in progress unless its n_tokens is 0 */
    int max_restorable;      /* unless 0, a stored block beyond this many tokens was found to be damaged */
    bool used_background;    /* it resumed, in any tier, from what a background prefill made */
} rf_cursor;

/* A background prefill under way. While it is stepping, the entries that are in use are not evicted. While it is
 * paused, its sequence is freed before any of them is evicted, and its cursor must then resume again. */
typedef struct {
    rf_cursor *cursor;        /* borrowed; NULL if there is none */
    rf_priority in_use_since; /* an entry is in use if it was used at this time or later */
    bool is_stepping;         /* calls are on its behalf until this is cleared */
} rf_cache_background;

void rf_cache_set_background(rf_cache *cache, rf_cache_background background);

/* Gives the cursor a sequence if it has none, and fills it with the longest cached prefix of its first `n_tokens`.
 * Restoring a long prefix takes several calls, so run the sequence only once `*ready` is set. Fails with RF_ERR_MEMORY
 * if running requests occupy the room that it needs. */
bool rf_cache_resume(rf_cache *cache, rf_cursor *cursor, int n_tokens, bool *ready, rf_error *err);

/* Like rf_seq_reserve, but first evicts as much as is necessary. */
bool rf_cache_reserve(rf_cache *cache, rf_seq *seq, int n_more, rf_error *err);

/* How many of `n_rows` the cursor's next prefill step should have. Sliding groups hold all of a step's pages only while
 * it runs, so the step is shortened, down to a page, rather than evict what has a higher priority than its prompt. */
int rf_cache_fit_step(rf_cache *cache, const rf_cursor *cursor, int n_rows);

/* Call after each prefill step, and end a step at each snapshot point. It takes a snapshot only if there is room. */
void rf_cache_snapshot_if_due(rf_cache *cache, const rf_cursor *cursor);

/* Moves the cursor's sequence, if it has one, into the cache. The cursor may resume again later. */
void rf_cache_release(rf_cache *cache, rf_cursor *cursor);

/* Does one small step of saving released sequences to disk. If one was large, it then frees pages and slots for the
 * small requests that follow. Never returns RF_MOVE_FAILED. */
rf_move_status rf_cache_save(rf_cache *cache);

bool rf_cache_disk_fails(const rf_cache *cache); /* whether the last write to disk failed; any thread */
