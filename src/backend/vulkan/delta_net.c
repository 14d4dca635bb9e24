/* delta_net.c: the Vulkan back end's gated delta net. Steps of any length use the recurrent form. */
#include "backend/vulkan/device.h"

RF_VK_SHADER(delta_prepare);
RF_VK_SHADER(delta_rule);

enum { PREPARE_THREADS = 64, RULE_THREADS = 128, RULE_COLUMNS = RULE_THREADS / 8 };

static uint32_t prepared_floats(int n_key_heads, int key_dim, int n_value_heads, int value_dim)
{
    return RF_ROUND_UP(2 * n_key_heads * RF_ROUND_UP(key_dim, 32) + n_value_heads * (value_dim + 2), 4);
}

static size_t prepared_bytes(const rf_vk *vk, const rf_delta_net *net)
{
    return sizeof(float) * vk->step.n_rows *
           prepared_floats(net->n_key_heads, net->key_dim, net->n_value_heads, net->value_dim);
}

/* Runs one of the two shaders. `y` may be 0. */
static void run(rf_vk *vk, const rf_vk_shader *shader, const rf_delta_input *in, const rf_delta_net *net,
                rf_vk_address prepared, rf_vk_address y)
{
    struct rf_vk_delta_params params = {
        .spans = vk->step.spans,
        .rows = vk->step.rows,
        .prepared = prepared,
        .y = y,
        .mixed = rf_vk_address_of(vk, in->mixed.data),
        .a = rf_vk_address_of(vk, in->a.data),
        .b = rf_vk_address_of(vk, in->b.data),
        .conv = rf_vk_address_of(vk, net->conv),
        .decay = rf_vk_address_of(vk, net->decay),
        .dt_bias = rf_vk_address_of(vk, net->dt_bias),
        .state_offset = (uint32_t)net->state_offset,
        .prepared_stride = prepared_floats(net->n_key_heads, net->key_dim, net->n_value_heads, net->value_dim),
        .n_key_heads = net->n_key_heads,
        .n_value_heads = net->n_value_heads,
        .is_tiled = net->tiled,
        .keeps_state = net->speculative,
    };
    rf_vk_kernel kernel = {shader, {PREPARE_THREADS, net->key_dim, net->value_dim, net->conv_kernel}};
    rf_vk_grid grid = {2 * net->n_key_heads + net->n_value_heads, 1, .z = vk->step.n_rows};
    if (shader == &rf_vk_delta_rule_shader) {
        kernel.constants[0] = RULE_THREADS;
        grid = (rf_vk_grid){RF_CEIL_DIV(net->value_dim, RULE_COLUMNS), net->n_value_heads, vk->step.n_spans,
                            32.0 * vk->step.n_rows * net->n_value_heads * net->key_dim * net->value_dim};
        if (!net->speculative) /* for the history */
            grid.y += RF_CEIL_DIV(in->mixed.n_cols, grid.x * RULE_THREADS);
    }
    rf_vk_dispatch(vk, kernel, grid, &params, sizeof params);
}

static void delta_net(rf_backend *be, rf_tensor out, const rf_delta_input *in, const rf_delta_net *net)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_address prepared = rf_vk_scratch_address(vk, RF_VK_WIDE, prepared_bytes(vk, net));
    rf_vk_address y = rf_vk_address_of(vk, out.data);
    rf_vk_barrier(vk);
    run(vk, &rf_vk_delta_prepare_shader, in, net, prepared, y);
    rf_vk_barrier(vk);
    run(vk, &rf_vk_delta_rule_shader, in, net, prepared, y);
    struct rf_vk_norm_params gate = {
        .y = y,
        .x = y,
        .weight = rf_vk_address_of(vk, net->norm.weight),
        .gate = rf_vk_address_of(vk, in->z.data),
        .n_cols = net->value_dim,
        .y_stride = net->value_dim,
        .eps = net->norm.eps,
    };
    rf_vk_norm(vk, &gate, vk->step.n_rows * net->n_value_heads);
}

/* The layers are independent, so they all run together. */
static void delta_replay(rf_backend *be, const rf_delta_record *layers, int n_layers)
{
    rf_vk *vk = rf_vk_of(be);
    size_t layer_bytes = n_layers ? prepared_bytes(vk, &layers->net) : 0;
    rf_vk_address prepared = rf_vk_scratch_address(vk, RF_VK_WIDE, n_layers * layer_bytes);
    const rf_vk_shader *shaders[] = {&rf_vk_delta_prepare_shader, &rf_vk_delta_rule_shader};
    for (size_t s = 0; s < RF_COUNT(shaders); s++) {
        rf_vk_barrier(vk);
        for (int i = 0; i < n_layers; i++)
            run(vk, shaders[s], &layers[i].in, &layers[i].net, prepared + i * layer_bytes, 0);
    }
}

void rf_vk_delta_scratch(const rf_max_shapes *max, size_t *bytes)
{
    enum { REPLAYED_ROWS = 48 * RF_EXACT_ROWS }; /* in the deepest hybrid's layers */
    if (!max->n_value_heads)
        return;
    int n_key_heads = (max->delta_channels - max->n_value_heads * max->value_dim) / (2 * max->key_dim);
    size_t row_bytes = sizeof(float) * prepared_floats(n_key_heads, max->key_dim, max->n_value_heads, max->value_dim);
    bytes[RF_VK_WIDE] = RF_MAX(bytes[RF_VK_WIDE], RF_MAX(max->n_rows, REPLAYED_ROWS) * row_bytes);
}

void rf_vk_add_delta_net(rf_backend *be)
{
    be->delta_net = delta_net;
    be->delta_replay = delta_replay;
}
