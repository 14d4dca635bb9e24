#include "model/sequence.h"

#include <assert.h>

#include "backend/kv_codec.h"
#include "base/macros.h"

/* Layout */

static rf_kv_shape shape_of(const rf_kv_pool_layout *layout, const rf_layer_spec *spec)
{
    /* A draft head whose heads cannot be quantised uses f16, rather than keep its target from loading. */
    if (spec->head_dim % RF_KV_BLOCK)
        return (rf_kv_shape){spec->n_kv_heads, spec->head_dim, RF_KV_F16, RF_KV_F16};
    return (rf_kv_shape){spec->n_kv_heads, spec->head_dim, layout->k_type, layout->v_type};
}

/* The bytes that a layer takes in a page; 0 if it stores no keys and values. */
static size_t layer_bytes(const rf_kv_pool_layout *layout, rf_backend *be, const rf_layer_spec *spec)
{
    if (spec->mixer != RF_MIXER_ATTENTION || spec->shares_kv)
        return 0;
    return be->kv_page_bytes(be, shape_of(layout, spec));
}

/* The layers of a model or of a draft head, and where their places go. */
typedef struct {
    const rf_model_config *config;
    int n_layers;
    rf_kv_place *places;
} layer_list;

enum { MAX_LAYER_LISTS = 1 + RF_N_HEAD_KINDS };

static int list_layers(layer_list *lists, rf_kv_pool_layout *layout, const rf_model *model, int n_layers)
{
    int n_lists = 0;
    lists[n_lists++] = (layer_list){&model->config, n_layers, layout->own};
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++) {
        const rf_model *head = model->draft_heads[kind];
        if (head)
            lists[n_lists++] = (layer_list){&head->config, head->config.n_layers, layout->draft_heads[kind]};
    }
    return n_lists;
}

/* A window includes the row's own token, which is in a later page than the full ones that a sequence keeps. */
static bool is_in_sliding_group(const rf_kv_pool_layout *layout, const rf_layer_spec *spec)
{
    int n_kept = layout->sliding.window_pages * RF_PAGE_TOKENS;
    return spec->window && n_kept && spec->window - 1 <= n_kept;
}

/* Group 0 sets the size of a page, unless one sliding layer is larger. */
static void place_in_group_0(rf_kv_pool_layout *layout, rf_backend *be, const layer_list *lists, int n_lists)
{
    size_t used_bytes = 0;
    for (const layer_list *list = lists; list < lists + n_lists; list++)
        for (int layer = 0; layer < list->n_layers; layer++) {
            rf_layer_spec spec = rf_layer_spec_of(list->config, layer);
            size_t n_bytes = layer_bytes(layout, be, &spec);
            if (!is_in_sliding_group(layout, &spec)) {
                list->places[layer] = (rf_kv_place){0, used_bytes};
                used_bytes += n_bytes;
            }
            layout->page_bytes = RF_MAX(layout->page_bytes, RF_MAX(used_bytes, n_bytes));
        }
}

/* Each sliding group has as many layers as fit a page. */
static void place_in_sliding_groups(rf_kv_pool_layout *layout, rf_backend *be, const layer_list *lists, int n_lists)
{
    size_t used_bytes = layout->page_bytes; /* in the last group's page */
    for (const layer_list *list = lists; list < lists + n_lists; list++)
        for (int layer = 0; layer < list->n_layers; layer++) {
            rf_layer_spec spec = rf_layer_spec_of(list->config, layer);
            if (!is_in_sliding_group(layout, &spec))
                continue;
            size_t n_bytes = layer_bytes(layout, be, &spec);
            if (used_bytes + n_bytes > layout->page_bytes) {
                layout->sliding.n_groups++;
                used_bytes = 0;
            }
            list->places[layer] = (rf_kv_place){layout->sliding.n_groups, used_bytes};
            used_bytes += n_bytes;
        }
}

static void lay_out_slot(rf_kv_pool_layout *layout, const rf_model *model, int n_layers)
{
    const rf_model_config *config = &model->config;
    int n_delta_nets = 0;
    for (int layer = 0; layer < n_layers; layer++)
        n_delta_nets += rf_layer_spec_of(config, layer).mixer == RF_MIXER_DELTA_NET;
    layout->is_recurrent = n_delta_nets > 0;
    if (layout->is_recurrent) {
        size_t n_floats = (size_t)config->n_value_heads * config->key_dim * config->value_dim +
                          (size_t)(config->conv_kernel - 1) * rf_delta_channels(config);
        layout->layer_state_bytes = RF_ROUND_UP(n_floats * sizeof(float), 256);
        layout->state_bytes = layout->layer_state_bytes * n_delta_nets;
    }
    layout->hidden_offset = layout->state_bytes;
    if (model->draft_heads[RF_HEAD_MTP])
        layout->state_bytes += RF_ROUND_UP(sizeof(float) * RF_EXACT_ROWS * config->hidden_size, 256);
}

/* Completes a layout that has only its cache types and its `window_pages`. */
static bool lay_out(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, int n_layers, rf_error *err)
{
    const rf_model_config *config = &model->config;
    bool is_quantised = layout->k_type != RF_KV_F16 || layout->v_type != RF_KV_F16;
    for (int layer = 0; is_quantised && layer < config->n_layers; layer++) {
        int head_dim = rf_layer_spec_of(config, layer).head_dim;
        if (head_dim % RF_KV_BLOCK)
            return rf_fail(err, RF_ERR_UNSUPPORTED,
                           "a quantised cache needs heads of a multiple of %d values, and this model's have %d; "
                           "use f16 for --cache-type-k and --cache-type-v",
                           RF_KV_BLOCK, head_dim);
    }
    layer_list lists[MAX_LAYER_LISTS];
    int n_lists = list_layers(lists, layout, model, n_layers);
    place_in_group_0(layout, be, lists, n_lists);
    place_in_sliding_groups(layout, be, lists, n_lists);
    lay_out_slot(layout, model, n_layers);
    return true;
}

bool rf_kv_pool_layout_get(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, int n_layers,
                           rf_kv_type k_type, rf_kv_type v_type, rf_error *err)
{
    *layout = (rf_kv_pool_layout){.k_type = k_type, .v_type = v_type};
    return lay_out(layout, be, model, n_layers ? n_layers : model->config.n_layers, err);
}

/* The largest of the model's own windows that its context can outgrow, or 0. A recurrent model gets 0, because the
 * cache stores either a state or a window. */
static int largest_window(const rf_model_config *config)
{
    int window = 0;
    for (int layer = 0; layer < config->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(config, layer);
        if (spec.mixer == RF_MIXER_DELTA_NET)
            return 0;
        if (spec.window < config->n_context)
            window = RF_MAX(window, spec.window);
    }
    return window;
}

bool rf_kv_pool_layout_get_grouped(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, rf_kv_type k_type,
                                   rf_kv_type v_type, rf_error *err)
{
    *layout = (rf_kv_pool_layout){.k_type = k_type, .v_type = v_type};
    layout->sliding.window_pages = RF_CEIL_DIV(largest_window(&model->config), RF_PAGE_TOKENS);
    return lay_out(layout, be, model, model->config.n_layers, err);
}

int rf_count_pages(rf_sliding_groups sliding, int n_tokens, int n_rows)
{
    int n_full = RF_CEIL_DIV(n_tokens, RF_PAGE_TOKENS);
    int n_written = RF_CEIL_DIV(RF_PAGE_TOKENS - 1 + n_rows, RF_PAGE_TOKENS); /* a step may start at a page's end */
    return n_full + sliding.n_groups * RF_MIN(n_full, sliding.window_pages + n_written);
}

rf_kv rf_kv_of_layer(const rf_kv_pool *kv_pool, const rf_model *model, int layer)
{
    const rf_kv_pool_layout *layout = &kv_pool->layout;
    const rf_draft_head_config *head = &model->config.head;
    const rf_kv_place *places = head->n_inputs ? layout->draft_heads[head->kind] : layout->own;
    const rf_layer_spec *spec = &model->weights.layers[layer].spec;
    rf_kv_place place = spec->shares_kv ? layout->own[spec->kv_layer] : places[layer];
    return (rf_kv){shape_of(layout, spec), kv_pool->pages + place.first_byte, layout->page_bytes, place.page_group};
}

/* The pool */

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
    rf_backend *be = kv_pool->be;
    kv_pool->page_users = rf_alloc(kv_pool->n_pages, sizeof *kv_pool->page_users, err);
    kv_pool->free_pages = new_stack(kv_pool->n_pages, err);
    kv_pool->free_slots = new_stack(kv_pool->n_slots, err);
    if (!kv_pool->page_users || !kv_pool->free_pages || !kv_pool->free_slots)
        return false;
    kv_pool->pages = rf_backend_alloc_array(be, kv_pool->n_pages, kv_pool->layout.page_bytes, err);
    if (!kv_pool->pages)
        return false;
    kv_pool->slots = rf_backend_alloc_array(be, kv_pool->n_slots, kv_pool->layout.state_bytes, err);
    return kv_pool->slots != NULL;
}

rf_kv_pool *rf_kv_pool_new(rf_backend *be, const rf_kv_pool_layout *layout, int n_pages, int n_slots, rf_error *err)
{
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
    kv_pool->be->free(kv_pool->be, kv_pool->pages);
    kv_pool->be->free(kv_pool->be, kv_pool->slots);
    free(kv_pool->page_users);
    free(kv_pool->free_pages);
    free(kv_pool->free_slots);
    free(kv_pool);
}

static bool fail_full(rf_error *err)
{
    return rf_fail(err, RF_ERR_MEMORY, "the memory for conversations is full; try again, or lower --parallel");
}

static int32_t alloc_page(rf_kv_pool *kv_pool)
{
    int32_t page = kv_pool->free_pages[--kv_pool->n_free_pages];
    kv_pool->page_users[page] = 1;
    return page;
}

/* Empties an entry of a page table. */
static void release_page(rf_kv_pool *kv_pool, int32_t *page)
{
    if (*page != RF_NO_PAGE && --kv_pool->page_users[*page] == 0)
        kv_pool->free_pages[kv_pool->n_free_pages++] = *page;
    *page = RF_NO_PAGE;
}

/* Sequences */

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
    if (kv_pool->layout.state_bytes && kv_pool->n_free_slots == 0) {
        fail_full(err);
        return NULL;
    }
    rf_seq *seq = rf_alloc(1, sizeof *seq, err);
    if (!seq)
        return NULL;
    seq->kv_pool = kv_pool;
    seq->slot = -1;
    if (kv_pool->layout.state_bytes)
        seq->slot = kv_pool->free_slots[--kv_pool->n_free_slots];
    return seq;
}

rf_seq *rf_seq_new(rf_kv_pool *kv_pool, rf_error *err)
{
    rf_seq *seq = alloc_seq(kv_pool, err);
    if (seq && seq->slot >= 0)
        kv_pool->be->zero(kv_pool->be, rf_seq_state(seq), kv_pool->layout.state_bytes);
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
        kv_pool->be->copy(kv_pool->be, rf_seq_state(fork), rf_seq_state(seq), kv_pool->layout.state_bytes);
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
    const void *shared = *page == RF_NO_PAGE ? NULL : rf_seq_page(seq, group, i);
    release_page(kv_pool, page);
    *page = alloc_page(kv_pool);
    if (shared)
        kv_pool->be->copy(kv_pool->be, rf_seq_page(seq, group, i), shared, kv_pool->layout.page_bytes);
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
            release_page(seq->kv_pool, table_entry(seq, group, i));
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
        .recurrent = rf_seq_state(seq),
        .n_sliding_groups = seq->kv_pool->layout.sliding.n_groups,
    };
}

/* Shortens each group's page table to `length`. */
static void release_pages_after(rf_seq *seq, size_t length)
{
    while (seq->pages.n > length * count_groups(seq))
        release_page(seq->kv_pool, &seq->pages.items[--seq->pages.n]);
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
    if (seq->slot >= 0)
        seq->kv_pool->free_slots[seq->kv_pool->n_free_slots++] = seq->slot;
    free(seq->pages.items);
    free(seq);
}

void *rf_seq_page(const rf_seq *seq, int group, int i)
{
    return seq->kv_pool->pages + *table_entry(seq, group, i) * seq->kv_pool->layout.page_bytes;
}

void *rf_seq_state(const rf_seq *seq)
{
    return seq->slot < 0 ? NULL : seq->kv_pool->slots + seq->slot * seq->kv_pool->layout.state_bytes;
}
