/* offload.h: moves sequences between the KV pool and the lower tiers (host memory and disk), block by block.
 *
 * A move is done in small steps, so that the engine can serve requests in between. Engine thread only. */
#pragma once

#include "cache/sequence_blocks.h"

typedef struct {
    uint64_t fingerprint;          /* the model's */
    size_t host_bytes, disk_bytes; /* each tier's budget; 0 turns the tier off */
    const char *cache_dir;
} rf_offload_config;

typedef struct rf_offload rf_offload;

/* Borrows the KV pool. On failure: NULL, with `err` set. */
rf_offload *rf_offload_new(const rf_offload_config *config, rf_kv_pool *kv_pool, rf_error *err);
void rf_offload_free(rf_offload *offload); /* first finishes the queued writes; accepts NULL */

/* The length of the longest prefix of `n_tokens` that can be restored into a sequence that already has `n_known`. It is
 * at least `n_known`. */
int rf_offload_find(rf_offload *offload, rf_cache_key key, int n_known, int n_tokens);

typedef enum {
    RF_MOVE_DONE,
    RF_MOVE_MORE,    /* call again */
    RF_MOVE_BLOCKED, /* the disk's write queue is full; call again after a moment */
    RF_MOVE_FAILED,  /* a block could not be moved; the sequence's n_tokens counts only what is complete */
} rf_move_status;

/* Raises the priority of a prefix's blocks in host memory, so that making room to restore them does not evict them. */
void rf_offload_protect(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority);

/* Restores more of the prefix that rf_offload_find found into `seq`, whose pages must be reserved. */
rf_move_status rf_offload_load(rf_offload *offload, rf_move *move, rf_seq *seq, rf_cache_key key);

/* Queues more of the blocks of `seq` that are not on disk for writing, and raises the priority of those that are. */
rf_move_status rf_offload_save(rf_offload *offload, rf_move *move, const rf_seq *seq, rf_cache_key key,
                               rf_priority priority);

/* Saves a sequence that is about to be evicted, but for its first `n_staying` tokens, which the caller must spill or
 * save later. Blocks that were not on disk are cached in host memory too. */
void rf_offload_spill(rf_offload *offload, const rf_seq *seq, int n_staying, rf_cache_key key, rf_priority priority);

/* Records in the tiers that a background prefill made a sequence of `n_tokens`. The record is only for the report, and
 * is left out if there is no room for it. */
void rf_offload_mark_background(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority);

/* Whether a background prefill made most of this prefix, and most of what that made is in the prefix. */
bool rf_offload_is_from_background(rf_offload *offload, rf_cache_key key, int n_tokens);

/* Lowers the priority of the recurrent state, or of the window, that these tokens end with. */
void rf_offload_demote(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority);

bool rf_offload_disk_fails(const rf_offload *offload); /* whether the last write to disk failed; any thread */
