#include "cache/offload.h"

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

/* Finding */

static bool is_stored(rf_offload *offload, const rf_block *block)
{
    return rf_host_tier_has(offload->host_tier, block) || (offload->disk && rf_disk_has(offload->disk, block));
}

static bool lacks_window_block(rf_offload *offload, const rf_block *page)
{
    if (!offload->layout.sliding.n_groups)
        return false;
    rf_block window = rf_block_window_of(page);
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
        if (end <= n_best || end > n_tokens || end < page->n_tokens || rf_block_has_next_page(page, end))
            continue;
        rf_block wanted = rf_block_after(page, key, end, true);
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
    rf_block_skip_pages(&page, key, n_known);
    for (;;) {
        if (is_recurrent)
            n_best = find_state(&states, &page, key, n_tokens, n_best);
        else if (!rf_block_is_in_window(&offload->layout, &gap, page.n_tokens))
            n_best = RF_MAX(n_best, page.n_tokens);
        if (!rf_block_has_next_page(&page, n_tokens))
            break;
        page = rf_block_next_page(&page, key);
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
    for (rf_block block; rf_move_next_block(&offload->layout, &move, key, &block); rf_move_mark_done(&move, &block))
        rf_host_tier_raise(offload->host_tier, &block, priority);
}

void rf_offload_demote(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority)
{
    if (!rf_layout_needs_snapshots(&offload->layout))
        return;
    rf_move move = {.n_tokens = n_tokens};
    for (rf_block block; rf_move_next_block(&offload->layout, &move, key, &block); rf_move_mark_done(&move, &block)) {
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
    return rf_block_after(page, key, page->n_tokens, false);
}

void rf_offload_mark_background(rf_offload *offload, rf_cache_key key, int n_tokens, rf_priority priority)
{
    if (n_tokens < MIN_SAVED_TOKENS)
        return;
    rf_block page = {0};
    rf_block_skip_pages(&page, key, n_tokens / 2);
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
    for (rf_block_skip_pages(&page, key, n_tokens / 4); rf_block_has_next_page(&page, n_tokens);) {
        page = rf_block_next_page(&page, key);
        rf_block mark = mark_after(&page, key);
        if (is_stored(offload, &mark))
            return true;
    }
    return false;
}

/* Loading */

/* If the back end fails here, the sequence's next step reports it. */
static void upload_block(rf_block_location to, const char *bytes)
{
    for (size_t n_done = 0; n_done < to.n_bytes;) {
        rf_kv_extent part = rf_block_extent(to, n_done);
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
    rf_block_location to = rf_block_locate(seq, block);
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
    for (rf_block block; rf_move_next_block(&offload->layout, &move, key, &block); rf_move_mark_done(&move, &block))
        rf_disk_remove(offload->disk, &block);
}

rf_move_status rf_offload_load(rf_offload *offload, rf_move *move, rf_seq *seq, rf_cache_key key)
{
    char *buffer = NULL;
    rf_block block;
    rf_disk_outcome outcome = RF_DISK_READ;
    rf_block_skip_pages(&move->last, key, seq->n_tokens);
    size_t moved_bytes = 0;
    while (moved_bytes < LOAD_STEP_BYTES && rf_move_next_block(&offload->layout, move, key, &block)) {
        outcome = load_block(offload, seq, &block, &buffer);
        if (outcome != RF_DISK_READ)
            break;
        rf_move_mark_done(move, &block);
        moved_bytes += rf_block_locate(seq, &block).n_bytes;
    }
    free(buffer);
    bool is_complete = !rf_move_next_block(&offload->layout, move, key, &block);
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
static bool continue_download(rf_offload *offload, rf_block_location from, size_t *budget_bytes)
{
    size_t n_done = offload->download.n_done;
    while (n_done < from.n_bytes && *budget_bytes) {
        rf_kv_extent part = rf_block_extent(from, n_done);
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
static rf_move_status save_block(rf_offload *offload, rf_block_location from, const rf_block *block,
                                 rf_priority priority, rf_destination to, size_t *budget_bytes)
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
    for (rf_block block; rf_move_next_block(&offload->layout, move, key, &block); rf_move_mark_done(move, &block)) {
        if (budget_bytes <= LOOKUP_COST_BYTES)
            return RF_MOVE_MORE;
        budget_bytes -= LOOKUP_COST_BYTES;
        rf_destination already = rf_host_tier_raise(offload->host_tier, &block, priority);
        if (already.disk || (offload->disk && rf_disk_raise(offload->disk, &block, priority)))
            continue;

        rf_block_location from = rf_block_locate(seq, &block);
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
        rf_block_skip_pages(&move.last, key, n_staying);
    save(offload, &move, seq, key, priority, true);
}
