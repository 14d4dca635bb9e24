/* A sequence's blocks are its full pages in order, and then, for a recurrent model, the state at its end. In a model
 * with sliding groups, each page within the last window is preceded by a window block. So the next turn, whose window
 * overlaps this one, adds only its own. */
#include "cache/offload.h"

#define OPENSSL_SUPPRESS_DEPRECATED /* the newer hash functions allocate, and so can fail */
#include <openssl/sha.h>
#include <stdio.h>
#include <xxhash.h>

#include "backend/kv_codec.h"
#include "base/log.h"
#include "base/macros.h"
#include "cache/host_tier.h"

/* The most that one call moves. Saving moves far less, because a request that arrives meanwhile waits for it. */
#define LOAD_STEP_BYTES (128 * RF_MIB)
#define SAVE_STEP_BYTES (4 * RF_MIB)
#define LOOKUP_COST_BYTES (RF_MIB / 8) /* looking for a block on disk counts as moving this much */

enum { MIN_SAVED_TOKENS = 2 * RF_PAGE_TOKENS }; /* a shorter sequence is quicker to prefill again than to save */
enum { MARK_BYTES = 1 };

struct rf_offload {
    rf_offload_config config;
    rf_backend *be;
    rf_kv_pool_layout layout;
    rf_disk *disk; /* or NULL */
    rf_host_tier *host_tier;

    /* The block that is being downloaded from the back end. A recurrent state takes many save steps. */
    struct {
        rf_block block;
        char *bytes; /* NULL if there is none */
        size_t n_done;
    } download;
};

/* A hash of everything besides the tokens that determines a block's bytes. */
static uint64_t identity_of(const rf_offload *offload)
{
    char text[256];
    int n = snprintf(text, sizeof text, "%s %d %s %s %zu %zu", offload->be->layout, RF_PAGE_TOKENS,
                     rf_kv_type_name(offload->layout.k_type), rf_kv_type_name(offload->layout.v_type),
                     offload->layout.page_bytes, offload->layout.state_bytes);
    rf_sliding_groups sliding = offload->layout.sliding;
    if (sliding.n_groups)
        n += snprintf(text + n, sizeof text - n, " %d %d", sliding.n_groups, sliding.window_pages);
    uint64_t hash = XXH3_64bits_withSeed(text, n, offload->config.fingerprint);
    /* Without sliding groups, the stages' parts together are the bytes that one stage would have. */
    const rf_kv_pool_layout *layout = &offload->layout;
    if (sliding.n_groups && layout->n_stages > 1)
        hash = XXH3_64bits_withSeed(layout->own, sizeof layout->own, hash);
    return hash;
}

static bool open_tiers(rf_offload *offload, rf_error *err)
{
    const rf_offload_config *config = &offload->config;
    if (config->disk_bytes) {
        offload->disk = rf_disk_open(config->cache_dir, identity_of(offload), config->disk_bytes, err);
        if (!offload->disk)
            return false;
    }
    offload->host_tier = rf_host_tier_new(config->host_bytes, offload->disk, err);
    return offload->host_tier != NULL;
}

rf_offload *rf_offload_new(const rf_offload_config *config, rf_kv_pool *kv_pool, rf_error *err)
{
    rf_offload *offload = rf_alloc(1, sizeof *offload, err);
    if (!offload)
        return NULL;
    *offload = (rf_offload){.config = *config, .be = kv_pool->be, .layout = kv_pool->layout};
    if (!open_tiers(offload, err)) {
        rf_offload_free(offload);
        return NULL;
    }
    return offload;
}

void rf_offload_free(rf_offload *offload)
{
    if (!offload)
        return;
    free(offload->download.bytes);
    rf_host_tier_free(offload->host_tier);
    rf_disk_close(offload->disk);
    free(offload);
}

bool rf_offload_disk_fails(const rf_offload *offload)
{
    return offload->disk && rf_disk_fails(offload->disk);
}

/* Block keys: a chain of hashes, which starts from the tenant */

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

/* The block that follows `page` ({0} at the start of a sequence) and ends at `n_tokens`. */
static rf_block block_after(const rf_block *page, rf_cache_key key, int n_tokens, bool is_state)
{
    rf_block block = {.n_tokens = n_tokens, .is_state = is_state};
    size_t n_bytes = (n_tokens - page->n_tokens) * sizeof *key.tokens;
    set_key(&block, page->n_tokens ? page->key : key.tenant.id, key.tokens + page->n_tokens, n_bytes);
    return block;
}

/* The window block for the same tokens as `page`. It hashes a single byte, which no run of tokens can equal. */
static rf_block window_block_of(const rf_block *page)
{
    rf_block block = {.n_tokens = page->n_tokens, .is_window = true};
    set_key(&block, page->key, "w", 1);
    return block;
}

/* Whether another full page follows `page` within `n_tokens`. */
static bool has_next_page(const rf_block *page, int n_tokens)
{
    return page->n_tokens + RF_PAGE_TOKENS <= n_tokens;
}

static rf_block next_page(const rf_block *page, rf_cache_key key)
{
    return block_after(page, key, page->n_tokens + RF_PAGE_TOKENS, false);
}

/* Advances `page` to the last full page within `n_tokens`. */
static void skip_pages(rf_block *page, rf_cache_key key, int n_tokens)
{
    while (has_next_page(page, n_tokens))
        *page = next_page(page, key);
}

/* Whether the sliding groups of a sequence of `n_tokens` keep the tokens of `page`. */
static bool is_in_window(const rf_offload *offload, const rf_block *page, int n_tokens)
{
    rf_sliding_groups sliding = offload->layout.sliding;
    return sliding.n_groups && page->n_tokens / RF_PAGE_TOKENS > rf_window_start(sliding, n_tokens);
}

/* Fills in the move's next block. False if the move is complete. */
static bool next_block(const rf_offload *offload, const rf_move *move, rf_cache_key key, rf_block *block)
{
    if (has_next_page(&move->last, move->n_tokens)) {
        *block = next_page(&move->last, key);
        if (!move->is_window_done && is_in_window(offload, block, move->n_tokens))
            *block = window_block_of(block);
        return true;
    }
    if (!offload->layout.is_recurrent || move->last.is_state)
        return false;
    *block = block_after(&move->last, key, move->n_tokens, true);
    return true;
}

static void mark_done(rf_move *move, const rf_block *block)
{
    move->is_window_done = block->is_window;
    if (!block->is_window)
        move->last = *block;
}

/* Finding */

static bool is_stored(rf_offload *offload, const rf_block *block)
{
    return rf_host_tier_has(offload->host_tier, block) || (offload->disk && rf_disk_has(offload->disk, block));
}

static bool lacks_window_block(rf_offload *offload, const rf_block *page)
{
    if (!offload->layout.sliding.n_groups)
        return false;
    rf_block window = window_block_of(page);
    return !is_stored(offload, &window);
}

/* Host memory is listed first, so that a state that is moving from there to disk is not missed. */
static rf_blocks list_states(rf_offload *offload)
{
    rf_blocks states = {0};
    rf_host_tier_list_states(offload->host_tier, &states);
    if (offload->disk)
        rf_disk_list_states(offload->disk, &states);
    return states;
}

/* Looks for a state of these tokens that ends at `page` or in the partial page after it, and within `n_tokens`. Returns
 * the longest one's length, or `n_best` if none is longer. */
static int find_state(const rf_blocks *states, const rf_block *page, rf_cache_key key, int n_tokens, int n_best)
{
    for (size_t i = 0; i < states->n; i++) {
        int end = states->items[i].n_tokens;
        if (end <= n_best || end > n_tokens || end < page->n_tokens || has_next_page(page, end))
            continue;
        rf_block wanted = block_after(page, key, end, true);
        if (rf_block_equal(&wanted, &states->items[i]))
            n_best = end;
    }
    return n_best;
}

int rf_offload_find(rf_offload *offload, rf_cache_key key, int n_known, int n_tokens)
{
    bool has_tier = offload->disk || offload->config.host_bytes;
    int n_worthwhile = n_known + RF_PAGE_TOKENS; /* less than a page is not worth restoring */
    if (!has_tier || n_tokens < n_worthwhile)
        return n_known;
    bool is_recurrent = offload->layout.is_recurrent;
    rf_blocks states = is_recurrent ? list_states(offload) : (rf_blocks){0};
    int n_best = n_known;
    rf_block page = {0}, gap = {0}; /* `gap` is the last page so far whose window block is missing */
    skip_pages(&page, key, n_known);
    for (;;) {
        if (is_recurrent)
            n_best = find_state(&states, &page, key, n_tokens, n_best);
        else if (!is_in_window(offload, &gap, page.n_tokens))
            n_best = RF_MAX(n_best, page.n_tokens);
        if (!has_next_page(&page, n_tokens))
            break;
        page = next_page(&page, key);
        if (!is_stored(offload, &page))
            break;
        if (lacks_window_block(offload, &page))
            gap = page;
    }
    free(states.items);
    return n_best >= n_worthwhile ? n_best : n_known;
}

void rf_offload_protect(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority)
{
    if (!offload->config.host_bytes)
        return;
    rf_move move = {.n_tokens = n_tokens};
    for (rf_block block; next_block(offload, &move, key, &block); mark_done(&move, &block))
        rf_host_tier_raise(offload->host_tier, &block, priority);
}

void rf_offload_demote(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority)
{
    if (!rf_layout_needs_snapshots(&offload->layout))
        return;
    rf_move move = {.n_tokens = n_tokens};
    for (rf_block block; next_block(offload, &move, key, &block); mark_done(&move, &block)) {
        if (!block.is_state && !block.is_window)
            continue;
        rf_host_tier_set_priority(offload->host_tier, &block, priority);
        if (offload->disk)
            rf_disk_set_priority(offload->disk, &block, priority);
    }
}

/* A background prefill's mark is a block without tokens, which follows the page in the middle of its sequence. */
static rf_block mark_after(const rf_block *page, rf_cache_key key)
{
    return block_after(page, key, page->n_tokens, false);
}

void rf_offload_mark_background(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority)
{
    if (n_tokens < MIN_SAVED_TOKENS)
        return;
    rf_block page = {0};
    skip_pages(&page, key, n_tokens / 2);
    rf_block mark = mark_after(&page, key);
    rf_destination to = {
        .host = offload->config.host_bytes && rf_host_tier_make_room(offload->host_tier, &mark, priority, MARK_BYTES),
        .disk = offload->disk != NULL, /* it is too small to wait for room in the write queue */
    };
    void *bytes = to.host || to.disk ? calloc(MARK_BYTES, 1) : NULL;
    if (bytes)
        rf_host_tier_put(offload->host_tier, &mark, priority, bytes, MARK_BYTES, to);
}

bool rf_offload_is_from_background(rf_offload *offload, rf_cache_key key, int n_tokens)
{
    rf_block page = {0};
    for (skip_pages(&page, key, n_tokens / 4); has_next_page(&page, n_tokens);) {
        page = next_page(&page, key);
        rf_block mark = mark_after(&page, key);
        if (is_stored(offload, &mark))
            return true;
    }
    return false;
}

/* Where a block's bytes are in the KV pool: a recurrent state, and then one page of each group from `first_group` on.
 * Either may be absent. */
typedef struct {
    const rf_seq *seq;
    size_t state_bytes, n_bytes;
    int first_group, page_index;
} location;

static location locate(const rf_seq *seq, const rf_block *block)
{
    const rf_kv_pool_layout *layout = &seq->kv_pool->layout;
    location at = {seq, .page_index = (block->n_tokens - 1) / RF_PAGE_TOKENS};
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

/* From the block's byte `offset`, for as long as it is contiguous in the KV pool. */
static rf_kv_extent extent_at(location at, size_t offset)
{
    if (offset < at.state_bytes)
        return rf_seq_state_extent(at.seq, offset);
    size_t page_bytes = at.seq->kv_pool->layout.page_bytes;
    size_t in_pages = offset - at.state_bytes;
    return rf_seq_page_extent(at.seq, at.first_group + (int)(in_pages / page_bytes), at.page_index,
                              in_pages % page_bytes);
}

/* Loading */

/* If the back end fails here, the sequence's next step reports it. */
static void upload_block(location to, const char *bytes)
{
    for (size_t n_done = 0; n_done < to.n_bytes;) {
        rf_kv_extent part = extent_at(to, n_done);
        part.be->upload(part.be, part.start, bytes + n_done, part.n_bytes);
        n_done += part.n_bytes;
    }
}

static size_t largest_block_bytes(const rf_kv_pool_layout *layout)
{
    return layout->state_bytes + RF_MAX(layout->sliding.n_groups, 1) * layout->page_bytes;
}

/* Changes the sequence only if the whole block is valid. `*buffer` is allocated by the first read from disk. */
static rf_disk_outcome load_block(rf_offload *offload, rf_seq *seq, const rf_block *block, char **buffer)
{
    location to = locate(seq, block);
    const char *in_host_memory = rf_host_tier_borrow(offload->host_tier, block);
    if (in_host_memory) {
        upload_block(to, in_host_memory);
        rf_host_tier_return(offload->host_tier);
        return RF_DISK_READ;
    }
    if (!offload->disk)
        return RF_DISK_LOST;
    if (!*buffer)
        *buffer = malloc(RF_MAX(largest_block_bytes(&offload->layout), 1));
    if (!*buffer) {
        rf_warn("out of memory while restoring a conversation, so it will be prefilled again");
        return RF_DISK_UNAVAILABLE;
    }
    rf_disk_outcome outcome = rf_disk_read(offload->disk, block, *buffer, to.n_bytes);
    if (outcome == RF_DISK_READ)
        upload_block(to, *buffer);
    return outcome;
}

/* The blocks after a lost one are unreachable, and may be damaged too. The request will compute them again, but only a
 * missing block is rewritten, so they are deleted now. */
static void remove_remaining_blocks(rf_offload *offload, rf_move move, rf_cache_key key)
{
    if (!offload->disk)
        return;
    for (rf_block block; next_block(offload, &move, key, &block); mark_done(&move, &block))
        rf_disk_remove(offload->disk, &block);
}

rf_move_status rf_offload_load(rf_offload *offload, rf_move *move, rf_seq *seq, rf_cache_key key)
{
    char *buffer = NULL;
    rf_block block;
    rf_disk_outcome outcome = RF_DISK_READ;
    skip_pages(&move->last, key, seq->n_tokens);
    size_t moved_bytes = 0;
    while (moved_bytes < LOAD_STEP_BYTES && next_block(offload, move, key, &block)) {
        outcome = load_block(offload, seq, &block, &buffer);
        if (outcome != RF_DISK_READ)
            break;
        mark_done(move, &block);
        moved_bytes += locate(seq, &block).n_bytes;
    }
    free(buffer);
    bool is_complete = !next_block(offload, move, key, &block);
    if (is_complete || !rf_layout_needs_snapshots(&offload->layout)) /* or else the state or the window is missing */
        rf_seq_advance(seq, RF_MAX(move->last.n_tokens - seq->n_tokens, 0));
    if (outcome == RF_DISK_LOST)
        remove_remaining_blocks(offload, *move, key);
    if (outcome != RF_DISK_READ)
        return RF_MOVE_FAILED;
    return is_complete ? RF_MOVE_DONE : RF_MOVE_MORE;
}

/* Saving */

static rf_move_status fail_saving_for_memory(void)
{
    rf_warn("out of memory while saving a conversation, so it will not survive a restart");
    return RF_MOVE_FAILED;
}

/* Makes `block` the one that is being downloaded, unless it already is. False when out of memory. */
static bool begin_download(rf_offload *offload, const rf_block *block, size_t n_bytes)
{
    if (offload->download.bytes && rf_block_equal(&offload->download.block, block))
        return true;
    free(offload->download.bytes);
    offload->download.block = *block;
    offload->download.n_done = 0;
    offload->download.bytes = malloc(RF_MAX(n_bytes, 1));
    return offload->download.bytes != NULL;
}

/* Downloads up to `*budget_bytes` more of the block, and subtracts them from that budget. */
static bool continue_download(rf_offload *offload, location from, size_t *budget_bytes)
{
    size_t n_done = offload->download.n_done;
    while (n_done < from.n_bytes && *budget_bytes) {
        rf_kv_extent part = extent_at(from, n_done);
        size_t n = RF_MIN(part.n_bytes, *budget_bytes);
        part.be->download(part.be, offload->download.bytes + n_done, part.start, n);
        n_done += n;
        *budget_bytes -= n;
    }
    rf_error ignored;
    bool ok = rf_kv_pool_finish(from.seq->kv_pool, &ignored);
    offload->download.n_done = ok ? n_done : 0;
    return ok;
}

/* Downloads more of the block, and gives it to the host tier once it is complete. */
static rf_move_status save_block(rf_offload *offload, location from, const rf_block *block, rf_priority priority,
                                 rf_destination to, size_t *budget_bytes)
{
    size_t n_bytes = from.n_bytes;
    if (!begin_download(offload, block, n_bytes))
        return fail_saving_for_memory();
    if (!continue_download(offload, from, budget_bytes))
        return RF_MOVE_FAILED;
    if (offload->download.n_done < n_bytes)
        return RF_MOVE_MORE;
    bool ok = rf_host_tier_put(offload->host_tier, block, priority, offload->download.bytes, n_bytes, to);
    offload->download.bytes = NULL;
    return ok ? RF_MOVE_DONE : fail_saving_for_memory();
}

/* Whether a tier with this budget can store everything that restoring the block requires. Usually that is the pages up
 * to the block. A model that needs snapshots needs all the pages of the sequence's `n_tokens`, and its state or window.
 */
static bool fits_tier(const rf_offload *offload, size_t budget_bytes, const rf_block *block, int n_tokens)
{
    const rf_kv_pool_layout *layout = &offload->layout;
    size_t n_pages = rf_count_pages(layout->sliding, rf_layout_needs_snapshots(layout) ? n_tokens : block->n_tokens, 1);
    return n_pages * layout->page_bytes + layout->state_bytes <= budget_bytes;
}

/* Spilling finishes the move in one call, waits for the disk if necessary, and uses host memory too. */
static rf_move_status save(rf_offload *offload, rf_move *move, const rf_seq *seq, rf_cache_key key,
                           rf_priority priority, bool is_spilling)
{
    bool has_tier = offload->disk || (is_spilling && offload->config.host_bytes);
    if (!has_tier || move->n_tokens < MIN_SAVED_TOKENS)
        return RF_MOVE_DONE;
    size_t budget_bytes = is_spilling ? SIZE_MAX : SAVE_STEP_BYTES;
    for (rf_block block; next_block(offload, move, key, &block); mark_done(move, &block)) {
        if (budget_bytes <= LOOKUP_COST_BYTES)
            return RF_MOVE_MORE;
        budget_bytes -= LOOKUP_COST_BYTES;
        rf_destination already = rf_host_tier_raise(offload->host_tier, &block, priority);
        if (already.disk || (offload->disk && rf_disk_raise(offload->disk, &block, priority)))
            continue;

        location from = locate(seq, &block);
        rf_destination to = {.disk = fits_tier(offload, offload->config.disk_bytes, &block, move->n_tokens)};
        if (is_spilling && !already.host && fits_tier(offload, offload->config.host_bytes, &block, move->n_tokens))
            to.host = rf_host_tier_make_room(offload->host_tier, &block, priority, from.n_bytes);
        if (!to.host && !to.disk)
            continue;
        if (!to.host && !rf_host_tier_await_writer(offload->host_tier, is_spilling))
            return RF_MOVE_BLOCKED;
        rf_move_status status = save_block(offload, from, &block, priority, to, &budget_bytes);
        if (status != RF_MOVE_DONE)
            return status;
    }
    return RF_MOVE_DONE;
}

rf_move_status rf_offload_save(rf_offload *offload, rf_move *move, const rf_seq *seq, rf_cache_key key,
                               rf_priority priority)
{
    return save(offload, move, seq, key, priority, false);
}

void rf_offload_spill(rf_offload *offload, const rf_seq *seq, int n_staying, rf_cache_key key, rf_priority priority)
{
    rf_move move = {.n_tokens = seq->n_tokens};
    if (n_staying >= MIN_SAVED_TOKENS) /* a shorter remainder would never be saved */
        skip_pages(&move.last, key, n_staying);
    save(offload, &move, seq, key, priority, true);
}
