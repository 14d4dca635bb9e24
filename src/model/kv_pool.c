/* kv_pool.c: the pool's pages and slots. Extra slot i is the i-th run of `slot_pages` pages from the pool's end, and
 * exists only while a sequence has it. */
#include "model/kv_pool.h"

#include <assert.h>

#include "base/macros.h"

/* A stack of the numbers below `n`, with 0 on top. Low pages are used first, so the OS never commits the unused ones.
 */
static int32_t *new_stack(int n, rf_error *err)
{
    int32_t *stack = rf_alloc(n, sizeof *stack, err);
    for (int i = 0; stack && i < n; i++)
        stack[i] = n - 1 - i;
    return stack;
}

static bool allocate_pool(rf_kv_pool *kv_pool, rf_error *err)
{
    kv_pool->page_users = rf_alloc(kv_pool->n_pages, sizeof *kv_pool->page_users, err);
    kv_pool->free_pages = new_stack(kv_pool->n_pages, err);
    kv_pool->free_slots = new_stack(kv_pool->n_slots, err);
    if (!kv_pool->page_users || !kv_pool->free_pages || !kv_pool->free_slots)
        return false;
    for (int stage = 0; stage < kv_pool->layout.n_stages; stage++) {
        const rf_kv_stage *part = &kv_pool->layout.stages[stage];
        kv_pool->pages[stage] = rf_backend_alloc_array(part->be, kv_pool->n_pages, part->page_bytes, err);
        if (!kv_pool->pages[stage])
            return false;
        kv_pool->slots[stage] = rf_backend_alloc_array(part->be, kv_pool->n_slots, part->state_bytes, err);
        if (!kv_pool->slots[stage])
            return false;
    }
    return true;
}

rf_kv_pool *rf_kv_pool_new(rf_backend *be, const rf_kv_pool_layout *layout, int n_pages, int n_slots, rf_error *err)
{
    assert(layout->stages[layout->n_stages - 1].be == be);
    rf_kv_pool *kv_pool = rf_alloc(1, sizeof *kv_pool, err);
    if (!kv_pool)
        return NULL;
    kv_pool->be = be;
    kv_pool->layout = *layout;
    kv_pool->n_free_pages = kv_pool->n_pages = n_pages;
    kv_pool->n_free_slots = kv_pool->n_slots = layout->state_bytes ? n_slots : 0;
    if (allocate_pool(kv_pool, err))
        return kv_pool;
    rf_kv_pool_free(kv_pool);
    return NULL;
}

void rf_kv_pool_free(rf_kv_pool *kv_pool)
{
    if (!kv_pool)
        return;
    assert(kv_pool->n_free_pages == kv_pool->n_pages && kv_pool->n_free_slots == kv_pool->n_slots);
    for (int stage = 0; stage < kv_pool->layout.n_stages; stage++) {
        rf_backend *be = kv_pool->layout.stages[stage].be;
        be->free(be, kv_pool->pages[stage]);
        be->free(be, kv_pool->slots[stage]);
    }
    free(kv_pool->page_users);
    free(kv_pool->free_pages);
    free(kv_pool->free_slots);
    free(kv_pool);
}

bool rf_kv_pool_finish(const rf_kv_pool *kv_pool, rf_error *err)
{
    bool ok = true;
    for (int stage = 0; stage < kv_pool->layout.n_stages; stage++) {
        rf_backend *be = kv_pool->layout.stages[stage].be;
        ok &= be->finish(be, err);
    }
    return ok;
}

/* Pages */

char *rf_kv_pool_page(const rf_kv_pool *kv_pool, int stage, int32_t page)
{
    return kv_pool->pages[stage] + page * kv_pool->layout.stages[stage].page_bytes;
}

int32_t rf_kv_pool_take_page(rf_kv_pool *kv_pool)
{
    int32_t page = kv_pool->free_pages[--kv_pool->n_free_pages];
    kv_pool->page_users[page] = 1;
    return page;
}

void rf_kv_pool_release_page(rf_kv_pool *kv_pool, int32_t *page)
{
    if (*page != RF_NO_PAGE && --kv_pool->page_users[*page] == 0)
        kv_pool->free_pages[kv_pool->n_free_pages++] = *page;
    *page = RF_NO_PAGE;
}

void rf_kv_pool_copy_page(const rf_kv_pool *kv_pool, int32_t to, int32_t from)
{
    for (int stage = 0; stage < kv_pool->layout.n_stages; stage++) {
        const rf_kv_stage *part = &kv_pool->layout.stages[stage];
        if (part->page_bytes)
            part->be->copy(part->be, rf_kv_pool_page(kv_pool, stage, to), rf_kv_pool_page(kv_pool, stage, from),
                           part->page_bytes);
    }
}

/* Slots */

int rf_count_slot_pages(const rf_kv_pool_layout *layout)
{
    bool pages_are_contiguous = layout->n_stages == 1 && !layout->stages[0].be->alloc_array;
    if (!layout->is_recurrent || !layout->page_bytes || !pages_are_contiguous)
        return 0;
    return (int)RF_CEIL_DIV(layout->state_bytes, layout->page_bytes);
}

void rf_kv_pool_allow_extra_slots(rf_kv_pool *kv_pool, int n_slots)
{
    kv_pool->slot_pages = rf_count_slot_pages(&kv_pool->layout);
    kv_pool->n_free_extra_slots = kv_pool->slot_pages ? RF_MIN(n_slots, kv_pool->n_pages / kv_pool->slot_pages) : 0;
}

int rf_kv_pool_count_free_slots(const rf_kv_pool *kv_pool)
{
    int n_affordable = kv_pool->n_free_pages / RF_MAX(kv_pool->slot_pages, 1);
    return kv_pool->n_free_slots + RF_MIN(kv_pool->n_free_extra_slots, n_affordable);
}

static int32_t first_page_of(const rf_kv_pool *kv_pool, int extra_slot)
{
    return kv_pool->n_pages - (extra_slot - kv_pool->n_slots + 1) * kv_pool->slot_pages;
}

char *rf_kv_pool_slot(const rf_kv_pool *kv_pool, int stage, int slot)
{
    if (slot >= kv_pool->n_slots)
        return rf_kv_pool_page(kv_pool, stage, first_page_of(kv_pool, slot));
    return kv_pool->slots[stage] + slot * kv_pool->layout.stages[stage].state_bytes;
}

void rf_kv_pool_copy_slot(const rf_kv_pool *kv_pool, int to, int from)
{
    for (int stage = 0; stage < kv_pool->layout.n_stages; stage++) {
        const rf_kv_stage *part = &kv_pool->layout.stages[stage];
        if (part->state_bytes)
            part->be->copy(part->be, rf_kv_pool_slot(kv_pool, stage, to), rf_kv_pool_slot(kv_pool, stage, from),
                           part->state_bytes);
    }
}

/* A sequence whose slot is in [first, last], or NULL. */
static rf_seq *find_seq(const rf_kv_pool *kv_pool, int first, int last)
{
    rf_seq *seq = kv_pool->seqs;
    while (seq && (seq->slot < first || seq->slot > last))
        seq = seq->next;
    return seq;
}

bool rf_kv_pool_uses_extra_slots(const rf_kv_pool *kv_pool)
{
    return find_seq(kv_pool, kv_pool->n_slots, INT32_MAX) != NULL;
}

/* Takes pages [first, end) out of use. The contents of those that sequences have move to free pages. */
static void vacate_pages(rf_kv_pool *kv_pool, int32_t first, int32_t end)
{
    int n_kept = 0;
    for (int i = 0; i < kv_pool->n_free_pages; i++)
        if (kv_pool->free_pages[i] < first || kv_pool->free_pages[i] >= end)
            kv_pool->free_pages[n_kept++] = kv_pool->free_pages[i];
    kv_pool->n_free_pages = n_kept;

    int32_t *users = kv_pool->page_users; /* for a page that has moved, it is briefly the new page's number */
    for (int32_t page = first; page < end; page++)
        if (users[page]) {
            int32_t moved = rf_kv_pool_take_page(kv_pool);
            rf_kv_pool_copy_page(kv_pool, moved, page);
            users[moved] = users[page];
            users[page] = moved;
        }
    for (rf_seq *seq = kv_pool->seqs; seq; seq = seq->next)
        for (size_t i = 0; i < seq->pages.n; i++)
            if (seq->pages.items[i] >= first && seq->pages.items[i] < end)
                seq->pages.items[i] = users[seq->pages.items[i]];
    memset(users + first, 0, (end - first) * sizeof *users);
}

static int take_slot(rf_kv_pool *kv_pool)
{
    if (kv_pool->n_free_slots)
        return kv_pool->free_slots[--kv_pool->n_free_slots];
    int slot = kv_pool->n_slots;
    while (find_seq(kv_pool, slot, slot))
        slot++;
    vacate_pages(kv_pool, first_page_of(kv_pool, slot), first_page_of(kv_pool, slot) + kv_pool->slot_pages);
    kv_pool->n_free_extra_slots--;
    return slot;
}

/* A sequence in an extra slot moves to any ordinary one that becomes free, so pages are never short while one is. */
static void release_slot(rf_kv_pool *kv_pool, int slot)
{
    if (slot < kv_pool->n_slots) {
        rf_seq *borrower = find_seq(kv_pool, kv_pool->n_slots, INT32_MAX);
        if (!borrower) {
            kv_pool->free_slots[kv_pool->n_free_slots++] = slot;
            return;
        }
        int extra_slot = borrower->slot;
        rf_kv_pool_copy_slot(kv_pool, slot, extra_slot);
        borrower->slot = slot;
        slot = extra_slot;
    }
    for (int i = 0; i < kv_pool->slot_pages; i++)
        kv_pool->free_pages[kv_pool->n_free_pages++] = first_page_of(kv_pool, slot) + i;
    kv_pool->n_free_extra_slots++;
}

void rf_kv_pool_add_seq(rf_kv_pool *kv_pool, rf_seq *seq)
{
    seq->kv_pool = kv_pool;
    seq->slot = kv_pool->layout.state_bytes ? take_slot(kv_pool) : -1;
    seq->next = kv_pool->seqs;
    kv_pool->seqs = seq;
}

void rf_kv_pool_remove_seq(rf_kv_pool *kv_pool, rf_seq *seq)
{
    rf_seq **link = &kv_pool->seqs;
    while (*link != seq)
        link = &(*link)->next;
    *link = seq->next;
    if (seq->slot >= 0)
        release_slot(kv_pool, seq->slot);
}
