/* sequence_blocks.h: the cache blocks of a sequence: their order, their keys, and where their bytes are in the KV pool.
 *
 * They are its full pages in order, and then, for a recurrent model, the state at its end. In a model with sliding
 * groups, each page within the last window is preceded by a window block. So the next turn, whose window overlaps this
 * one, adds only its own. The keys are a chain of hashes, which starts from the tenant. */
#pragma once

#include "cache/block.h"
#include "cache/tenant.h"
#include "model/sequence.h"
#include "tokenizer/tokenizer.h"

/* What a sequence is cached under. Each function is told how many of the tokens to use. */
typedef struct {
    rf_tenant tenant;
    const rf_token *tokens;
} rf_cache_key;

/* `page` is the block of a full page, or {0} for the start of a sequence. */

/* The block that follows `page` and ends at `n_tokens`. */
rf_block rf_block_after(const rf_block *page, rf_cache_key key, int n_tokens, bool is_state);

bool rf_block_has_next_page(const rf_block *page, int n_tokens); /* whether a full one follows within `n_tokens` */
rf_block rf_block_next_page(const rf_block *page, rf_cache_key key);
void rf_block_skip_pages(rf_block *page, rf_cache_key key, int n_tokens); /* to the last full one within `n_tokens` */

/* Whether the sliding groups of a sequence of `n_tokens` keep the tokens of `page`, and the block that has them. */
bool rf_block_is_in_window(const rf_kv_pool_layout *layout, const rf_block *page, int n_tokens);
rf_block rf_block_window_of(const rf_block *page);

/* The progress of loading or saving a sequence's first `n_tokens`. Set that field, and leave the others {0}. */
typedef struct {
    int n_tokens;
    rf_block last;       /* the last page or state that is done */
    bool is_window_done; /* the window block that precedes the next page is done too */
} rf_move;

/* Fills in the move's next block. False if the move is complete. */
bool rf_move_next_block(const rf_kv_pool_layout *layout, const rf_move *move, rf_cache_key key, rf_block *block);
void rf_move_mark_done(rf_move *move, const rf_block *block);

/* Where a block's bytes are in the KV pool: a recurrent state, and then one page of each group from `first_group` on.
 * Either may be absent. */
typedef struct {
    const rf_seq *seq;
    size_t state_bytes, n_bytes;
    int first_group, page_index;
} rf_block_location;

rf_block_location rf_block_locate(const rf_seq *seq, const rf_block *block);

/* From the block's byte `offset`, for as long as it is contiguous in the KV pool. */
rf_kv_extent rf_block_extent(rf_block_location at, size_t offset);
