#include "speculate/draft_model.h"

#include "base/macros.h"
#include "sample/logits.h"

enum {
    MAX_SLOTS = 4,
    SINK_TOKENS = 4, /* a text's first tokens are attention sinks, so they are always prefilled */
    /* It starts from so many of the latest tokens. Prefilling them should take only a few of the target's steps. */
    CPU_WINDOW = 256,
    GPU_WINDOW = 2048,
    GROWTH_TOKENS = 2048, /* after this many more, it starts again from a new window */
    CHUNK_ROWS = 512,
};

static const rf_placement placement = {.quantise = true};

/* One reply. Its sequence contains the text, except for `n_skipped` tokens after the sink, and no draft token. */
typedef struct {
    const void *owner; /* NULL if the slot is free */
    rf_seq *seq;
    int n_skipped;
} slot;

typedef struct {
    int n_slots, n_window;
    int max_tokens; /* in one slot, not counting its draft */
} capacity;

typedef struct {
    rf_proposer base;
    rf_model *model;
    int n_shared; /* token ids below this are in both vocabularies */
    capacity capacity;
    slot slots[MAX_SLOTS];
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    rf_token tokens[CHUNK_ROWS];
    float *logits; /* [MAX_SLOTS, n_vocab] */
    rf_logits row;
} draft_model;

bool rf_draft_model_suits(const rf_model *draft, const rf_model *target, rf_error *err)
{
    const rf_tokenizer *own = draft->tokenizer, *other = target->tokenizer;
    for (rf_token t = 0; t < RF_MAX(rf_tokenizer_size(own), rf_tokenizer_size(other)); t++) {
        bool is_text = (t < rf_tokenizer_size(own) && rf_token_kind_of(own, t) == RF_TOKEN_NORMAL) ||
                       (t < rf_tokenizer_size(other) && rf_token_kind_of(other, t) == RF_TOKEN_NORMAL);
        if (is_text && !rf_str_equal(rf_token_text(own, t), rf_token_text(other, t)))
            return rf_fail(err, RF_ERR_INPUT,
                           "%s has another vocabulary than %s, from token %d on; give --drafter a small model of the "
                           "same family",
                           draft->name, target->name, t);
    }
    return draft->config.n_context >= 4 * RF_EXACT_ROWS ||
           rf_fail(err, RF_ERR_INPUT, "the context of %s is too short to draft in; give --drafter another model",
                   draft->name);
}

static capacity capacity_for(const rf_model *draft, const rf_backend *be, int n_parallel)
{
    capacity size = {RF_MIN(n_parallel, MAX_SLOTS), .n_window = be->on_gpu ? GPU_WINDOW : CPU_WINDOW};
    size.max_tokens = RF_MIN(size.n_window + GROWTH_TOKENS, draft->config.n_context - RF_MAX_DRAFT_TOKENS);
    size.n_window = RF_MIN(size.n_window, size.max_tokens / 2);
    return size;
}

/* A draft's fork copies the last page of each group. */
static int count_pages(capacity size, rf_sliding_groups sliding)
{
    int n_each = rf_count_pages(sliding, size.max_tokens + RF_MAX_DRAFT_TOKENS, CHUNK_ROWS) + 1 + sliding.n_groups;
    return size.n_slots * n_each;
}

static rf_kv_pool_layout layout_for(const rf_model *draft, rf_backend *be)
{
    rf_kv_pool_layout layout;
    rf_error unused; /* f16 suits every head size */
    rf_kv_pool_layout_get_grouped(&layout, be, draft, RF_KV_F16, RF_KV_F16, &unused);
    return layout;
}

size_t rf_draft_model_bytes(const rf_model *draft, rf_backend *be, int n_parallel)
{
    capacity size = capacity_for(draft, be, n_parallel);
    rf_kv_pool_layout layout = layout_for(draft, be);
    return rf_model_bytes(draft, be, placement) + count_pages(size, layout.sliding) * layout.page_bytes +
           2 * layout.state_bytes * size.n_slots + rf_runner_bytes(draft, be, CHUNK_ROWS, size.max_tokens);
}

static slot *find_slot(draft_model *d, const void *owner)
{
    for (slot *s = d->slots; s < d->slots + d->capacity.n_slots; s++)
        if (s->owner == owner)
            return s;
    return NULL;
}

static void forget(rf_proposer *proposer, const void *owner)
{
    slot *s = find_slot((draft_model *)proposer, owner);
    if (s) {
        rf_seq_free(s->seq);
        *s = (slot){0};
    }
}

/* The length of the text without the tokens that this slot skips. */
static int count_tokens(const slot *s, const rf_draft *draft)
{
    return draft->seq->n_tokens + 1 - s->n_skipped;
}

static int count_unread(const slot *s, const rf_draft *draft)
{
    return count_tokens(s, draft) - s->seq->n_tokens;
}

static bool needs_new_window(const draft_model *d, const slot *s, const rf_draft *draft)
{
    return !s || count_tokens(s, draft) > d->capacity.max_tokens || count_unread(s, draft) > d->capacity.n_window;
}

/* A few missing tokens do not count, because the first pass of `propose` includes them. */
static int count_missing(rf_proposer *proposer, const rf_draft *draft)
{
    draft_model *d = (draft_model *)proposer;
    const slot *s = find_slot(d, draft->owner);
    if (!s && !find_slot(d, NULL))
        return -1;
    if (needs_new_window(d, s, draft))
        return RF_MIN(draft->seq->n_tokens + 1, d->capacity.n_window);
    return count_unread(s, draft) > RF_EXACT_ROWS ? count_unread(s, draft) : 0;
}

/* A batch item of the slot's next `n` tokens, which it copies to `tokens`. An id that the draft model lacks becomes 0.
 */
static rf_batch_item make_batch_item(const draft_model *d, const slot *s, const rf_draft *draft, int n,
                                     rf_token *tokens)
{
    for (int i = 0, at = s->seq->n_tokens; i < n; i++, at++) {
        rf_token token = draft->text[at < SINK_TOKENS ? at : at + s->n_skipped];
        tokens[i] = token < d->n_shared && !rf_is_image_token(token) ? token : 0;
    }
    return (rf_batch_item){s->seq, tokens, .n_tokens = n};
}

static bool catch_up(rf_proposer *proposer, const rf_draft *draft, rf_error *err)
{
    draft_model *d = (draft_model *)proposer;
    slot *s = find_slot(d, draft->owner);
    if (needs_new_window(d, s, draft)) {
        forget(proposer, draft->owner);
        s = find_slot(d, NULL);
        if (!s) /* another reply of this step took the last slot, so this one gets no draft */
            return true;
        rf_seq *seq = rf_seq_new(d->kv_pool, err);
        if (!seq)
            return false;
        *s = (slot){draft->owner, seq, RF_MAX(draft->seq->n_tokens + 1 - d->capacity.n_window, 0)};
    }
    while (count_unread(s, draft) > 1) { /* `propose` needs the last token's logits */
        int n = RF_MIN(count_unread(s, draft) - 1, CHUNK_ROWS);
        rf_batch_item item = make_batch_item(d, s, draft, n, d->tokens);
        if (!rf_forward(d->runner, &item, 1, NULL, err))
            return false;
    }
    return true;
}

/* A draft in progress. Its tokens go to a fork of the slot's sequence, since a recurrent state cannot be rewound. */
typedef struct {
    rf_draft *draft;
    rf_seq *fork;
    bool wants_more;
} drafting;

/* Adds the likeliest token to the draft, and makes `item` the pass that follows that token. */
static bool add_best_token(draft_model *d, drafting *w, rf_batch_item *item, rf_error *err)
{
    if (!rf_logits_scan(&d->row, item->logits, d->n_shared))
        return rf_fail(err, RF_ERR_DEVICE, "the output of %s is not finite; try `riffle check` on it", d->model->name);
    float probability = 1 / rf_logits_mass(&d->row, 1, d->row.max - 10);
    w->wants_more = rf_draft_add(w->draft, rf_logits_best(&d->row), probability);
    if (w->wants_more && !w->fork) {
        w->fork = rf_seq_fork(item->seq, item->seq->n_tokens, err);
        if (!w->fork)
            return false;
    }
    const rf_token *token = &w->draft->draft_tokens[w->draft->n_draft_tokens - 1];
    *item = (rf_batch_item){w->fork, token, .n_tokens = 1, .n_logits = 1, .logits = item->logits};
    return true;
}

/* Runs passes until no draft wants more. A finished draft is moved to the end of the arrays. */
static bool decode_drafts(draft_model *d, drafting *active, rf_batch_item *items, int n, rf_error *err)
{
    while (n) {
        if (!rf_forward(d->runner, items, n, NULL, err))
            return false;
        for (int i = n - 1; i >= 0; i--) {
            if (!add_best_token(d, &active[i], &items[i], err))
                return false;
            if (!active[i].wants_more) {
                n--;
                items[i] = items[n];
                RF_SWAP(drafting, active[i], active[n]);
            }
        }
    }
    return true;
}

static bool propose(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *err)
{
    draft_model *d = (draft_model *)proposer;
    drafting active[MAX_SLOTS];
    rf_batch_item items[MAX_SLOTS];
    int n = 0;
    for (int i = 0; i < n_drafts; i++) {
        const slot *s = find_slot(d, drafts[i]->owner);
        if (!s)
            continue;
        items[n] = make_batch_item(d, s, drafts[i], count_unread(s, drafts[i]), d->tokens + n * RF_EXACT_ROWS);
        items[n].n_logits = 1;
        items[n].logits = d->logits + (size_t)n * d->model->config.n_vocab;
        active[n++] = (drafting){.draft = drafts[i]};
    }
    bool ok = decode_drafts(d, active, items, n, err);
    for (int i = 0; i < n; i++)
        rf_seq_free(active[i].fork);
    return ok;
}

static void close_draft_model(rf_proposer *proposer)
{
    draft_model *d = (draft_model *)proposer;
    for (int i = 0; i < d->capacity.n_slots; i++)
        rf_seq_free(d->slots[i].seq);
    rf_logits_free(&d->row);
    free(d->logits);
    rf_runner_free(d->runner);
    rf_kv_pool_free(d->kv_pool);
    rf_model_park(d->model);
    free(d);
}

static bool load(draft_model *d, rf_backend *be, rf_error *err)
{
    rf_kv_pool_layout layout = layout_for(d->model, be);
    if (!rf_model_place(d->model, be, placement, err))
        return false;
    d->kv_pool = rf_kv_pool_new(be, &layout, count_pages(d->capacity, layout.sliding), 2 * d->capacity.n_slots, err);
    if (!d->kv_pool)
        return false;
    d->runner = rf_runner_new(d->model, err);
    d->logits = rf_alloc((size_t)MAX_SLOTS * d->model->config.n_vocab, sizeof *d->logits, err);
    return d->runner && d->logits && rf_logits_init(&d->row, d->n_shared, err);
}

rf_proposer *rf_draft_model_open(rf_model *draft, const rf_model *target, rf_backend *be, int n_parallel, rf_error *err)
{
    draft_model *d = rf_alloc(1, sizeof *d, err);
    if (!d)
        return NULL;
    d->base = (rf_proposer){
        .method = RF_DRAFT_MODEL,
        .max_draft_tokens = RF_MAX_DRAFT_TOKENS,
        .close = close_draft_model,
        .propose = propose,
        .count_missing = count_missing,
        .catch_up = catch_up,
        .forget = forget,
    };
    d->model = draft;
    d->n_shared = rf_tokenizer_unpadded(target->tokenizer, RF_MIN(draft->config.n_vocab, target->config.n_vocab));
    d->capacity = capacity_for(draft, be, n_parallel);
    if (load(d, be, err))
        return &d->base;
    close_draft_model(&d->base);
    return NULL;
}
