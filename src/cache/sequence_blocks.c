#include "cache/sequence_blocks.h"

#define OPENSSL_SUPPRESS_DEPRECATED /* the newer hash functions allocate, and so can fail */
#include <openssl/sha.h>

_Static_assert((int)RF_TENANT_BYTES == (int)RF_KEY_BYTES, "the tenant is the first link in the chain of keys");

/* The hash is cryptographic, so that nobody can craft a prompt whose blocks collide with another's. */
static void set_key(rf_block *block, const unsigned char *previous_key, const void *bytes, size_t n_bytes)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, previous_key, RF_KEY_BYTES);
    SHA256_Update(&hash, bytes, n_bytes);
    SHA256_Final(digest, &hash);
    memcpy(block->key, digest, RF_KEY_BYTES);
}

rf_block rf_block_after(const rf_block *page, rf_cache_key key, int n_tokens, bool is_state)
{
    rf_block block = {.n_tokens = n_tokens, .is_state = is_state};
    size_t n_bytes = (n_tokens - page->n_tokens) * sizeof *key.tokens;
    set_key(&block, page->n_tokens ? page->key : key.tenant.id, key.tokens + page->n_tokens, n_bytes);
    return block;
}

/* It hashes a single byte, which no run of tokens can equal. */
rf_block rf_block_window_of(const rf_block *page)
{
    rf_block block = {.n_tokens = page->n_tokens, .is_window = true};
    set_key(&block, page->key, "w", 1);
    return block;
}

bool rf_block_has_next_page(const rf_block *page, int n_tokens)
{
    return page->n_tokens + RF_PAGE_TOKENS <= n_tokens;
}

rf_block rf_block_next_page(const rf_block *page, rf_cache_key key)
{
    return rf_block_after(page, key, page->n_tokens + RF_PAGE_TOKENS, false);
}

void rf_block_skip_pages(rf_block *page, rf_cache_key key, int n_tokens)
{
    while (rf_block_has_next_page(page, n_tokens))
        *page = rf_block_next_page(page, key);
}

bool rf_block_is_in_window(const rf_kv_pool_layout *layout, const rf_block *page, int n_tokens)
{
    rf_sliding_groups sliding = layout->sliding;
    return sliding.n_groups && page->n_tokens / RF_PAGE_TOKENS > rf_window_start(sliding, n_tokens);
}

bool rf_move_next_block(const rf_kv_pool_layout *layout, const rf_move *move, rf_cache_key key, rf_block *block)
{
    if (rf_block_has_next_page(&move->last, move->n_tokens)) {
        *block = rf_block_next_page(&move->last, key);
        if (!move->is_window_done && rf_block_is_in_window(layout, block, move->n_tokens))
            *block = rf_block_window_of(block);
        return true;
    }
    if (!layout->is_recurrent || move->last.is_state)
        return false;
    *block = rf_block_after(&move->last, key, move->n_tokens, true);
    return true;
}

void rf_move_mark_done(rf_move *move, const rf_block *block)
{
    move->is_window_done = block->is_window;
    if (!block->is_window)
        move->last = *block;
}

rf_block_location rf_block_locate(const rf_seq *seq, const rf_block *block)
{
    const rf_kv_pool_layout *layout = &seq->kv_pool->layout;
    rf_block_location at = {seq, .page_index = (block->n_tokens - 1) / RF_PAGE_TOKENS};
    int n_pages = 1;
    if (block->is_window) {
        at.first_group = 1;
        n_pages = layout->sliding.n_groups;
    } else if (block->is_state) {
        at.state_bytes = layout->state_bytes;
        n_pages = block->n_tokens % RF_PAGE_TOKENS != 0;
    }
    at.n_bytes = at.state_bytes + n_pages * layout->page_bytes;
    return at;
}

rf_kv_extent rf_block_extent(rf_block_location at, size_t offset)
{
    if (offset < at.state_bytes)
        return rf_seq_state_extent(at.seq, offset);
    size_t page_bytes = at.seq->kv_pool->layout.page_bytes;
    size_t in_pages = offset - at.state_bytes;
    return rf_seq_page_extent(at.seq, at.first_group + (int)(in_pages / page_bytes), at.page_index,
                              in_pages % page_bytes);
}
