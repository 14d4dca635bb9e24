/* sequence.h: the KV pool, and the sequences whose keys, values and recurrent state it stores.
 *
 * Keys and values are stored in pages of RF_PAGE_TOKENS, which sequences share by reference count and copy on write.
 * Each sequence's delta net state is in a slot of its own. That state cannot be rewound, so a recurrent sequence can be
 * forked only at its end, and must run draft tokens through rf_forward_speculative. Use from one thread at a time.
 *
 * Pages come in groups, each with its own page table. Group 0 keeps every token. The layers with a sliding window may
 * be in further groups, whose pages are released as they leave the window. All groups draw on the same free pages.
 *
 * If the model has several stages, each has a part of every page and slot. */
#pragma once

#include "backend/backend.h"
#include "base/memory.h"
#include "model/model.h"

/* Where one attention layer's keys and values are. */
typedef struct {
    int stage, page_group;
    size_t first_byte; /* in the stage's part of a page */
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

typedef struct {
    rf_backend *be;
    size_t page_bytes, state_bytes;
} rf_kv_stage;

/* The sizes of a model's state.
 *
 * A slot contains the state of every delta net. For an MTP head it also has a ring of the last RF_EXACT_ROWS final
 * hidden states, in which the state that precedes position p is row p % RF_EXACT_ROWS. A stale ring only makes draft
 * tokens worse, so a model may need slots and yet not be recurrent. */
typedef struct {
    rf_kv_type k_type, v_type;
    rf_kv_place own[RF_MAX_LAYERS], draft_heads[RF_N_HEAD_KINDS][RF_MAX_HEAD_LAYERS];
    rf_kv_stage stages[RF_MAX_GPUS];
    int n_stages;
    size_t page_bytes; /* this and `state_bytes` are sums over the stages */
    rf_sliding_groups sliding;
    size_t state_bytes; /* of a slot; 0 if the model needs none */
    size_t layer_state_bytes,
        hidden_offset; /* the size of one delta net, and where the ring starts in the last stage's part */
    bool is_recurrent; /* it has delta nets, so its sequences cannot be rewound */
} rf_kv_pool_layout;

/* For the first `n_layers`, or all if that is 0, with all of them in group 0. It has the model's stages if that is
 * placed on `be`. Fails if the model's heads cannot take the cache types. */
bool rf_kv_pool_layout_get(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, int n_layers,
                           rf_kv_type k_type, rf_kv_type v_type, rf_error *err);

/* The same for all the layers, with the sliding ones in groups of their own. rf_count_pages says what that needs. */
bool rf_kv_pool_layout_get_grouped(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, rf_kv_type k_type,
                                   rf_kv_type v_type, rf_error *err);

/* The same for a placement that has its stages, and that the model need not have. */
bool rf_kv_pool_layout_get_placed(rf_kv_pool_layout *layout, const rf_placement *placement, const rf_model *model,
                                  rf_kv_type k_type, rf_kv_type v_type, rf_error *err);

/* Whether a long sequence cannot be rewound, because it is recurrent or releases old pages. */
static inline bool rf_layout_needs_snapshots(const rf_kv_pool_layout *layout)
{
    return layout->is_recurrent || layout->sliding.n_groups;
}

/* A fixed number of pages and slots. Read the fields freely. */
typedef struct {
    rf_backend *be; /* the last stage's */
    rf_kv_pool_layout layout;
    int n_pages, n_free_pages;
    int n_slots, n_free_slots;
    int slot_pages, n_free_extra_slots;            /* see rf_kv_pool_allow_extra_slots */
    struct rf_seq *seqs;                           /* a list of all that it has */
    char *pages[RF_MAX_GPUS], *slots[RF_MAX_GPUS]; /* each stage's memory */
    int32_t *page_users;                           /* [n_pages]: reference counts */
    int32_t *free_pages, *free_slots;              /* stacks */
} rf_kv_pool;

/* Borrows `be`. `n_slots` is ignored if the layout needs no slots. On failure: NULL, with `err` set. */
rf_kv_pool *rf_kv_pool_new(rf_backend *be, const rf_kv_pool_layout *layout, int n_pages, int n_slots, rf_error *err);
void rf_kv_pool_free(rf_kv_pool *kv_pool); /* accepts NULL; free its sequences first */

/* Lets the pool make up to `n_slots` more slots out of free pages, while its own are all in use. Each takes
 * rf_count_slot_pages, which is 0 for a layout that cannot have them. */
void rf_kv_pool_allow_extra_slots(rf_kv_pool *kv_pool, int n_slots);
int rf_count_slot_pages(const rf_kv_pool_layout *layout);

bool rf_kv_pool_uses_extra_slots(const rf_kv_pool *kv_pool);

/* How many more sequences could have a slot now. */
int rf_kv_pool_count_free_slots(const rf_kv_pool *kv_pool);

/* Each stage's `finish`. */
bool rf_kv_pool_finish(const rf_kv_pool *kv_pool, rf_error *err);

/* The operand for a layer of `model`, which is the pool's model or one of its draft heads. */
rf_kv rf_kv_of_layer(const rf_kv_pool *kv_pool, const rf_model *model, int layer);

enum { RF_NO_PAGE = -1 };

/* Creating or freeing a sequence may move the others' pages and states, so neither may happen during a step. */
typedef struct rf_seq {
    rf_kv_pool *kv_pool;
    struct rf_seq *next; /* in the pool's list */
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

/* The span, on the last stage, for a step in which the sequence's next `n_rows` tokens start at `first_row`. */
rf_batch_span rf_seq_span(const rf_seq *seq, int first_row, int n_rows);

/* Whether the sequence still has all that it needs to continue after its first `n_tokens`. */
bool rf_seq_can_rewind(const rf_seq *seq, int n_tokens);

/* Drops the tokens after the first `n_tokens`, and releases their pages. rf_seq_can_rewind must be true. */
void rf_seq_truncate(rf_seq *seq, int n_tokens);

void rf_seq_free(rf_seq *seq); /* accepts NULL */

/* The address of a stage's part of the sequence's slot, or NULL. */
void *rf_seq_state(const rf_seq *seq, int stage);

/* Bytes that are contiguous on one back end. */
typedef struct {
    rf_backend *be;
    char *start;
    size_t n_bytes;
} rf_kv_extent;

/* For saving and restoring: the sequence's i-th page in a group, or its slot, from byte `offset` to the end of the
 * stage's part that has that byte. */
rf_kv_extent rf_seq_page_extent(const rf_seq *seq, int group, int i, size_t offset);
rf_kv_extent rf_seq_state_extent(const rf_seq *seq, size_t offset);
