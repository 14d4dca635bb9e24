/* kv_layout.c: where each layer's keys, values and state are in a page or a slot. */
#include "backend/kv_codec.h"
#include "base/macros.h"
#include "model/sequence.h"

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

/* Those of a model's or a draft head's layers that are on one stage, and where their places go. */
typedef struct {
    const rf_model_config *config;
    int first_layer, end_layer;
    rf_kv_place *places;
} layer_list;

enum { MAX_LAYER_LISTS = 1 + RF_N_HEAD_KINDS };

static int list_layers(layer_list *lists, rf_kv_pool_layout *layout, const rf_model *model,
                       const rf_placement *placement, int stage)
{
    int n_lists = 0, first_layer = stage ? placement->stages[stage - 1].end_layer : 0;
    lists[n_lists++] = (layer_list){&model->config, first_layer, placement->stages[stage].end_layer, layout->own};
    for (int kind = 0; stage + 1 == placement->n_stages && kind < RF_N_HEAD_KINDS; kind++) {
        const rf_model *head = model->draft_heads[kind];
        if (head)
            lists[n_lists++] = (layer_list){&head->config, 0, head->config.n_layers, layout->draft_heads[kind]};
    }
    return n_lists;
}

/* A window includes the row's own token, which is in a later page than the full ones that a sequence keeps. */
static bool is_in_sliding_group(const rf_kv_pool_layout *layout, const rf_layer_spec *spec)
{
    int n_kept = layout->sliding.window_pages * RF_PAGE_TOKENS;
    return spec->window && n_kept && spec->window - 1 <= n_kept;
}

/* Group 0 sets the size of a stage's part of a page, unless one sliding layer is larger. */
static void place_in_group_0(rf_kv_pool_layout *layout, int stage, const layer_list *lists, int n_lists)
{
    rf_kv_stage *part = &layout->stages[stage];
    size_t used_bytes = 0;
    for (const layer_list *list = lists; list < lists + n_lists; list++)
        for (int layer = list->first_layer; layer < list->end_layer; layer++) {
            rf_layer_spec spec = rf_layer_spec_of(list->config, layer);
            size_t n_bytes = layer_bytes(layout, part->be, &spec);
            if (!is_in_sliding_group(layout, &spec)) {
                list->places[layer] = (rf_kv_place){stage, 0, used_bytes};
                used_bytes += n_bytes;
            }
            part->page_bytes = RF_MAX(part->page_bytes, RF_MAX(used_bytes, n_bytes));
        }
}

/* Each sliding group has as many of each stage's layers as fit its part of a page. */
static void place_in_sliding_groups(rf_kv_pool_layout *layout, int stage, const layer_list *lists, int n_lists)
{
    const rf_kv_stage *part = &layout->stages[stage];
    size_t used_bytes = part->page_bytes; /* in the last group's page */
    int n_groups = 0;
    for (const layer_list *list = lists; list < lists + n_lists; list++)
        for (int layer = list->first_layer; layer < list->end_layer; layer++) {
            rf_layer_spec spec = rf_layer_spec_of(list->config, layer);
            if (!is_in_sliding_group(layout, &spec))
                continue;
            size_t n_bytes = layer_bytes(layout, part->be, &spec);
            if (used_bytes + n_bytes > part->page_bytes) {
                n_groups++;
                used_bytes = 0;
            }
            list->places[layer] = (rf_kv_place){stage, n_groups, used_bytes};
            used_bytes += n_bytes;
        }
    layout->sliding.n_groups = RF_MAX(layout->sliding.n_groups, n_groups);
}

static void lay_out_slot(rf_kv_pool_layout *layout, const rf_model *model, const rf_placement *placement)
{
    const rf_model_config *config = &model->config;
    rf_kv_stage *last = &layout->stages[placement->n_stages - 1];
    for (int layer = 0; layer < placement->stages[placement->n_stages - 1].end_layer; layer++) {
        if (rf_layer_attends(config, layer))
            continue;
        size_t n_floats = (size_t)config->n_value_heads * config->key_dim * config->value_dim +
                          (size_t)(config->conv_kernel - 1) * rf_delta_channels(config);
        layout->is_recurrent = true;
        layout->layer_state_bytes = RF_ROUND_UP(n_floats * sizeof(float), 256);
        layout->stages[rf_stage_of_layer(placement, layer)].state_bytes += layout->layer_state_bytes;
    }
    layout->hidden_offset = last->state_bytes;
    if (model->draft_heads[RF_HEAD_MTP])
        last->state_bytes += RF_ROUND_UP(sizeof(float) * RF_EXACT_ROWS * config->hidden_size, 256);
}

/* Completes a layout that has only its cache types and its `window_pages`. */
static bool lay_out(rf_kv_pool_layout *layout, const rf_placement *placement, const rf_model *model, rf_error *err)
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
    layout->n_stages = placement->n_stages;
    lay_out_slot(layout, model, placement);
    for (int stage = 0; stage < placement->n_stages; stage++) {
        layer_list lists[MAX_LAYER_LISTS];
        int n_lists = list_layers(lists, layout, model, placement, stage);
        layout->stages[stage].be = placement->stages[stage].be;
        place_in_group_0(layout, stage, lists, n_lists);
        place_in_sliding_groups(layout, stage, lists, n_lists);
        layout->page_bytes += layout->stages[stage].page_bytes;
        layout->state_bytes += layout->stages[stage].state_bytes;
    }
    return true;
}

static rf_placement stages_of(const rf_model *model, rf_backend *be, int n_layers)
{
    const rf_weights *w = &model->weights;
    if (w->be == be && w->placement.n_stages > 1)
        return w->placement;
    return rf_placement_on((rf_placement){.n_layers = n_layers}, be, &model->config);
}

bool rf_kv_pool_layout_get(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, int n_layers,
                           rf_kv_type k_type, rf_kv_type v_type, rf_error *err)
{
    rf_placement placement = stages_of(model, be, n_layers);
    *layout = (rf_kv_pool_layout){.k_type = k_type, .v_type = v_type};
    return lay_out(layout, &placement, model, err);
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

bool rf_kv_pool_layout_get_placed(rf_kv_pool_layout *layout, const rf_placement *placement, const rf_model *model,
                                  rf_kv_type k_type, rf_kv_type v_type, rf_error *err)
{
    *layout = (rf_kv_pool_layout){.k_type = k_type, .v_type = v_type};
    layout->sliding.window_pages = RF_CEIL_DIV(largest_window(&model->config), RF_PAGE_TOKENS);
    return lay_out(layout, placement, model, err);
}

bool rf_kv_pool_layout_get_grouped(rf_kv_pool_layout *layout, rf_backend *be, const rf_model *model, rf_kv_type k_type,
                                   rf_kv_type v_type, rf_error *err)
{
    rf_placement placement = stages_of(model, be, 0);
    return rf_kv_pool_layout_get_placed(layout, &placement, model, k_type, v_type, err);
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
    return (rf_kv){shape_of(layout, spec), kv_pool->pages[place.stage] + place.first_byte,
                   layout->stages[place.stage].page_bytes, place.page_group};
}
