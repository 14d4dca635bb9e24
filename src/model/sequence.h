/* sequence.h: the KV pool, and the sequences whose keys, values and recurrent state it stores.
 *
 * Keys and values are stored in pages of RF_PAGE_TOKENS, which sequences share by reference count and copy on write.
 * Each sequence's delta net state is in a slot of its own. That state cannot be rewound, so a recurrent sequence can be
 * forked only at its end, and must run draft tokens through rf_forward_speculative. Use from one thread at a time.
 *
 * Pages come in groups, each with its own page table. Group 0 keeps every token. The layers with a sliding window may
 * be in further groups, whose pages are released as they leave the window. All groups draw on the same free pages. */
#pragma once

#include "backend/backend.h"
#include "base/memory.h"
#include "model/model.h"

/* Where one attention layer's keys and values are. */
typedef struct {
    int page_group;
    size_t first_byte; /* in a page */
} rf_kv_place;

/* The page groups after group 0. Both fields are 0 if there are none. */
typedef struct {
    int n_groups;
    int window_pages; /* the full pages that each keeps of a sequence, which cover the largest window */
} rf_sliding_groups;

/* The index in a sliding group's page table of the first page that a sequence of `n_tokens` keeps. The sequence can
 * therefore be rewound as far as the start of its last page. */
static inline int rf_window_start(rf_sliding_groups sliding, int n_tokens)
{
    int start = n_tokens / RF_PAGE_TOKENS - sliding.window_pages;
    return sliding.n_groups && start > 0 ? start : 0;
}

/* The most pages that a sequence uses on its way to `n_tokens`, in steps of up to `n_rows`. */
int rf_count_pages(rf_sliding_groups sliding, int n_tokens, int n_rows);

/* The sizes of a model's state on one back end.
 *
 * A slot contains the state of every delta net. For an MTP head it also has a ring of the last RF_EXACT_ROWS final
 * hidden states, in which the state that precedes position p is row p % RF_EXACT_ROWS. A stale ring only makes draft
 * tokens worse, so a model may need slots and yet not be recurrent. */
typedef struct {
    rf_kv_type k_type, v_type;
    rf_kv_place own[RF_MAX_LAYERS], draft_heads[RF_N_HEAD_KINDS][RF_MAX_HEAD_LAYERS];
    size_t page_bytes;
    rf_sliding_groups sliding;
    size_t state_bytes;                      /* of a slot; 0 if the model needs none */
    size_t layer_state_bytes, hidden_offset; /* in a slot: the size of one delta net, and where the ring starts */
    bool is_recurrent;                       /* it has delta nets, so its sequences cannot be rewound */
} rf_kv_pool_layout;

/* For the first `n_layers`, or all if that is 0, with all of them in group 0. Fails if the model's heads cannot take
 * the cache types. */
bool rf_kv_pool_layout_get(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, int n_layers,
                           rf_kv_type k_type, rf_kv_type v_type, rf_error *err);

/* The same for all the layers, with the sliding ones in groups of their own. rf_count_pages says what that needs. */
bool rf_kv_pool_layout_get_grouped(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, rf_kv_type k_type,
                                   rf_kv_type v_type, rf_error *err);

/* Whether a long sequence cannot be rewound, because it is recurrent or releases old pages. */
static inline bool rf_layout_needs_snapshots(const rf_kv_pool_layout *layout)
{
    return layout->is_recurrent || layout->sliding.n_groups;
}

/* A fixed number of pages and slots. Read the fields freely. */
typedef struct {
    rf_backend *be;
    rf_kv_pool_layout layout;
    int n_pages, n_free_pages;
    int n_slots, n_free_slots;
    char *pages, *slots;              /* the back end's memory */
    int32_t *page_users;              /* [n_pages]: reference counts */
    int32_t *free_pages, *free_slots; /* stacks */
} rf_kv_pool;

/* Borrows `be`. `n_slots` is ignored if the layout needs no slots. On failure: NULL, with `err` set. */
rf_kv_pool *rf_kv_pool_new(rf_backend *be, const rf_kv_pool_layout *layout, int n_pages, int n_slots, rf_error *err);
void rf_kv_pool_free(rf_kv_pool *kv_pool); /* accepts NULL; free its sequences first */

/* The operand for a layer of `model`, which is the pool's model or one of its draft heads. */
rf_kv rf_kv_of_layer(const rf_kv_pool *kv_pool, const rf_model *model, int layer);

enum { RF_NO_PAGE = -1 };

typedef struct {
    rf_kv_pool *kv_pool;
    int n_tokens;
    RF_ARRAY(int32_t) pages; /* the groups' page tables, interleaved as in rf_batch_span */
    int window_start;        /* in the sliding groups, the entries before this index are RF_NO_PAGE */
    int slot;                /* or -1 */
    rf_rope_positions rope;  /* borrowed, and set by whoever runs a sequence that has images; a fork has {0} */
} rf_seq;

/* These three fail with RF_ERR_MEMORY when the pool has no free slot or page, and then change nothing. */
rf_seq *rf_seq_new(rf_kv_pool *kv_pool, rf_error *err);

/* A sequence of the first `n_tokens` of `seq`, for which rf_seq_can_rewind must be true. Allocates no page. */
rf_seq *rf_seq_fork(const rf_seq *seq, int n_tokens, rf_error *err);

/* Allocates the pages for `n_more` tokens, and copies the last page if it is shared. */
bool rf_seq_reserve(rf_seq *seq, int n_more, rf_error *err);

/* How many free pages rf_seq_reserve would use. */
int rf_seq_pages_needed(const rf_seq *seq, int n_more);

/* How many of `n_more` tokens the free pages have room for. */
int rf_seq_count_fitting(const rf_seq *seq, int n_more);

/* Prepares for a restore up to `n_tokens`: the sliding groups release, and do not reserve, what precedes that window.
 * The sequence must then be advanced to `n_tokens`, or be truncated, before it is run or forked. */
void rf_seq_skip_to_window(rf_seq *seq, int n_tokens);

/* Adds `n_more` tokens that are now in the reserved pages, and releases the pages that have left the window. */
void rf_seq_advance(rf_seq *seq, int n_more);

/* The span for a step in which the sequence's next `n_rows` tokens start at `first_row`. */
rf_batch_span rf_seq_span(const rf_seq *seq, int first_row, int n_rows);

/* Whether the sequence still has all that it needs to continue after its first `n_tokens`. */
bool rf_seq_can_rewind(const rf_seq *seq, int n_tokens);

/* Drops the tokens after the first `n_tokens`, and releases their pages. rf_seq_can_rewind must be true. */
void rf_seq_truncate(rf_seq *seq, int n_tokens);

void rf_seq_free(rf_seq *seq); /* accepts NULL */

/* The addresses on the back end of the sequence's i-th page in a group, and of its slot (or NULL), for saving and
 * restoring. */
void *rf_seq_page(const rf_seq *seq, int group, int i);
void *rf_seq_state(const rf_seq *seq);
