#include "model/sequence.h"

#include <assert.h>

#include "base/macros.h"
#include "model/kv_pool.h"

static bool fail_full(rf_error *err)
{
    return rf_fail(err, RF_ERR_MEMORY, "the memory for conversations is full; try again, or lower --parallel");
}

static int count_groups(const rf_seq *seq)
{
    return 1 + seq->kv_pool->layout.sliding.n_groups;
}

/* The length of each group's page table. */
static int table_length(const rf_seq *seq)
{
    return (int)(seq->pages.n / count_groups(seq));
}

static int32_t *table_entry(const rf_seq *seq, int group, int i)
{
    return &seq->pages.items[(size_t)i * count_groups(seq) + group];
}

bool rf_seq_can_rewind(const rf_seq *seq, int n_tokens)
{
    const rf_kv_pool_layout *layout = &seq->kv_pool->layout;
    if (layout->is_recurrent)
        return n_tokens == seq->n_tokens;
    bool has_window = n_tokens == 0 || rf_window_start(layout->sliding, n_tokens) >= seq->window_start;
    return n_tokens <= seq->n_tokens && has_window;
}

/* An empty sequence whose slot is not initialised. */
static rf_seq *alloc_seq(rf_kv_pool *kv_pool, rf_error *err)
{
    if (kv_pool->layout.state_bytes && rf_kv_pool_count_free_slots(kv_pool) == 0) {
        fail_full(err);
        return NULL;
    }
    rf_seq *seq = rf_alloc(1, sizeof *seq, err);
    if (seq)
        rf_kv_pool_add_seq(kv_pool, seq);
    return seq;
}

rf_seq *rf_seq_new(rf_kv_pool *kv_pool, rf_error *err)
{
    rf_seq *seq = alloc_seq(kv_pool, err);
    for (int stage = 0; seq && stage < kv_pool->layout.n_stages; stage++) {
        const rf_kv_stage *part = &kv_pool->layout.stages[stage];
        if (part->state_bytes)
            part->be->zero(part->be, rf_seq_state(seq, stage), part->state_bytes);
    }
    return seq;
}

rf_seq *rf_seq_fork(const rf_seq *seq, int n_tokens, rf_error *err)
{
    assert(rf_seq_can_rewind(seq, n_tokens));
    rf_kv_pool *kv_pool = seq->kv_pool;
    size_t n_pages = (size_t)RF_CEIL_DIV(n_tokens, RF_PAGE_TOKENS) * count_groups(seq);
    rf_seq *fork = alloc_seq(kv_pool, err);
    if (!fork || !rf_array_reserve(&fork->pages, n_pages, err)) {
        rf_seq_free(fork);
        return NULL;
    }
    fork->n_tokens = n_tokens;
    fork->window_start = rf_window_start(kv_pool->layout.sliding, n_tokens);
    fork->pages.n = n_pages;
    for (size_t i = 0; i < n_pages; i++) {
        fork->pages.items[i] = seq->pages.items[i];
        if (seq->pages.items[i] != RF_NO_PAGE)
            kv_pool->page_users[seq->pages.items[i]]++;
    }
    if (fork->slot >= 0)
        rf_kv_pool_copy_slot(kv_pool, fork->slot, seq->slot);
    return fork;
}

/* Whether the group's next token would be written to a page that another sequence shares. */
static bool last_page_is_shared(const rf_seq *seq, int group)
{
    return seq->n_tokens % RF_PAGE_TOKENS &&
           seq->kv_pool->page_users[*table_entry(seq, group, seq->n_tokens / RF_PAGE_TOKENS)] > 1;
}

/* Entries [first, end) of the page tables are about to be written. The sliding groups' start at `first_sliding`. */
typedef struct {
    int first, first_sliding, end;
} page_range;

static page_range range_to_write(const rf_seq *seq, int n_more)
{
    int first = seq->n_tokens / RF_PAGE_TOKENS;
    int end = n_more ? RF_CEIL_DIV(seq->n_tokens + n_more, RF_PAGE_TOKENS) : first;
    return (page_range){first, RF_MAX(first, seq->window_start), end};
}

/* Whether an entry needs a free page before it is written, because it has none or shares it. */
static bool needs_page(const rf_seq *seq, int group, int i)
{
    if (i >= table_length(seq) || *table_entry(seq, group, i) == RF_NO_PAGE)
        return true;
    return i == seq->n_tokens / RF_PAGE_TOKENS && last_page_is_shared(seq, group);
}

int rf_seq_pages_needed(const rf_seq *seq, int n_more)
{
    page_range range = range_to_write(seq, n_more);
    int n_needed = 0;
    for (int group = 0; group < count_groups(seq); group++)
        for (int i = group ? range.first_sliding : range.first; i < range.end; i++)
            n_needed += needs_page(seq, group, i);
    return n_needed;
}

int rf_seq_count_fitting(const rf_seq *seq, int n_more)
{
    while (n_more > 0 && rf_seq_pages_needed(seq, n_more) > seq->kv_pool->n_free_pages)
        n_more -= (seq->n_tokens + n_more - 1) % RF_PAGE_TOKENS + 1; /* the tokens in the last page */
    return RF_MAX(n_more, 0);
}

/* Gives an entry a new page, which is a copy of its old one if it had one. */
static void replace_page(rf_seq *seq, int group, int i)
{
    rf_kv_pool *kv_pool = seq->kv_pool;
    int32_t *page = table_entry(seq, group, i);
    int32_t shared = *page;
    rf_kv_pool_release_page(kv_pool, page);
    *page = rf_kv_pool_take_page(kv_pool);
    if (shared != RF_NO_PAGE)
        rf_kv_pool_copy_page(kv_pool, *page, shared);
}

bool rf_seq_reserve(rf_seq *seq, int n_more, rf_error *err)
{
    if (rf_seq_pages_needed(seq, n_more) > seq->kv_pool->n_free_pages)
        return fail_full(err);
    page_range range = range_to_write(seq, n_more);
    size_t n_new = (size_t)RF_MAX(0, range.end - table_length(seq)) * count_groups(seq);
    if (!rf_array_reserve(&seq->pages, n_new, err))
        return false;
    for (size_t i = 0; i < n_new; i++)
        seq->pages.items[seq->pages.n++] = RF_NO_PAGE;
    for (int group = 0; group < count_groups(seq); group++)
        for (int i = group ? range.first_sliding : range.first; i < range.end; i++)
            if (needs_page(seq, group, i))
                replace_page(seq, group, i);
    return true;
}

void rf_seq_skip_to_window(rf_seq *seq, int n_tokens)
{
    int window_start = rf_window_start(seq->kv_pool->layout.sliding, n_tokens);
    assert(window_start >= seq->window_start);
    for (int i = seq->window_start; i < RF_MIN(window_start, table_length(seq)); i++)
        for (int group = 1; group < count_groups(seq); group++)
            rf_kv_pool_release_page(seq->kv_pool, table_entry(seq, group, i));
    seq->window_start = window_start;
}

void rf_seq_advance(rf_seq *seq, int n_more)
{
    seq->n_tokens += n_more;
    rf_seq_skip_to_window(seq, seq->n_tokens);
}

rf_batch_span rf_seq_span(const rf_seq *seq, int first_row, int n_rows)
{
    return (rf_batch_span){
        .rope = seq->rope,
        .first_row = first_row,
        .n_rows = n_rows,
        .position = seq->n_tokens,
        .pages = seq->pages.items,
        .recurrent = rf_seq_state(seq, seq->kv_pool->layout.n_stages - 1),
        .n_sliding_groups = seq->kv_pool->layout.sliding.n_groups,
    };
}

/* Shortens each group's page table to `length`. */
static void release_pages_after(rf_seq *seq, size_t length)
{
    while (seq->pages.n > length * count_groups(seq))
        rf_kv_pool_release_page(seq->kv_pool, &seq->pages.items[--seq->pages.n]);
}

void rf_seq_truncate(rf_seq *seq, int n_tokens)
{
    assert(rf_seq_can_rewind(seq, n_tokens));
    seq->n_tokens = n_tokens;
    seq->window_start = rf_window_start(seq->kv_pool->layout.sliding, n_tokens);
    release_pages_after(seq, RF_CEIL_DIV(n_tokens, RF_PAGE_TOKENS));
}

void rf_seq_free(rf_seq *seq)
{
    if (!seq)
        return;
    release_pages_after(seq, 0);
    rf_kv_pool_remove_seq(seq->kv_pool, seq);
    free(seq->pages.items);
    free(seq);
}

void *rf_seq_state(const rf_seq *seq, int stage)
{
    return seq->slot < 0 ? NULL : rf_kv_pool_slot(seq->kv_pool, stage, seq->slot);
}

rf_kv_extent rf_seq_page_extent(const rf_seq *seq, int group, int i, size_t offset)
{
    const rf_kv_stage *parts = seq->kv_pool->layout.stages;
    int stage = 0;
    while (offset >= parts[stage].page_bytes)
        offset -= parts[stage++].page_bytes;
    char *page = rf_kv_pool_page(seq->kv_pool, stage, *table_entry(seq, group, i));
    return (rf_kv_extent){parts[stage].be, page + offset, parts[stage].page_bytes - offset};
}

rf_kv_extent rf_seq_state_extent(const rf_seq *seq, size_t offset)
{
    const rf_kv_stage *parts = seq->kv_pool->layout.stages;
    int stage = 0;
    while (offset >= parts[stage].state_bytes)
        offset -= parts[stage++].state_bytes;
    return (rf_kv_extent){parts[stage].be, (char *)rf_seq_state(seq, stage) + offset,
                          parts[stage].state_bytes - offset};
}
