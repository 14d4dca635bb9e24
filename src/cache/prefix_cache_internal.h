/* prefix_cache_internal.h: the inside of the prefix cache, which prefix_cache.c and eviction.c share. */
#pragma once

#include "cache/prefix_cache.h"
#include "os/thread.h"

enum { RF_MAX_CACHE_ENTRIES = 128 };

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
} rf_cache_entry;

struct rf_cache {
    rf_kv_pool *kv_pool;
    rf_offload *offload;
    int n_spare_pages;
    rf_priority spare_room_limit; /* the priority of a large sequence that has left no spare room yet; or 0 */
    rf_priority clock;
    rf_cache_background background;

    pthread_mutex_t lock, turnstile; /* the lock guards the entries and `offload`, for rf_cache_peek */
    rf_cache_entry entries[RF_MAX_CACHE_ENTRIES];
    int n_entries;
};

static inline rf_cache_key rf_cache_entry_key(const rf_cache_entry *e)
{
    return (rf_cache_key){e->tenant, e->tokens};
}

/* Returns the cursor to its state before it first resumed. This does not free its sequence. */
static inline void rf_cursor_reset(rf_cursor *cursor)
{
    *cursor = (rf_cursor){cursor->tokens, cursor->n_prompt, cursor->tenant, .snapshot_points = cursor->snapshot_points};
}

/* The last entry of the table moves to the removed one's address. */
void rf_cache_remove_entry(rf_cache *cache, rf_cache_entry *e);

/* Eviction takes only entries of lower priority than `limit`, and never the sequence `spared`. */

#define RF_ANY_PRIORITY INT64_MAX

/* The limit for adding a resume point of this priority. */
rf_priority rf_evict_limit_for_resume_point(const rf_cache *cache, rf_priority priority);

/* These two return whether there now is a free place in the table, or a free state slot. */
bool rf_evict_for_entry(rf_cache *cache, rf_priority limit);
bool rf_evict_for_slot(rf_cache *cache, rf_priority limit, const rf_seq *spared);

void rf_evict_for_tokens(rf_cache *cache, const rf_seq *seq, int n_more, rf_priority limit);

/* Evicts one entry toward the spare pages and slots. False if they are free, or nothing may be evicted. */
bool rf_evict_for_spare_room(rf_cache *cache, rf_priority limit);
