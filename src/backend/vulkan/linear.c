/* linear.c: the Vulkan back end's embedding, projections and dense FFN. */
#include "backend/vulkan/matmul.h"

RF_VK_SHADER(embed);

enum { EMBED_THREADS = 64 };

static void embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    rf_vk *vk = rf_vk_of(be);
    void *tokens = rf_vk_scratch(vk, RF_VK_SMALL, out.n_rows * sizeof *ids);
    if (!tokens)
        return;
    be->upload(be, tokens, ids, out.n_rows * sizeof *ids);
    struct rf_vk_matmul_params params = rf_vk_weight_params(vk, table);
    params.y = rf_vk_address_of(vk, out.data);
    params.routes = rf_vk_address_of(vk, tokens);
    params.scale = scale;
    rf_vk_grid grid = {RF_CEIL_DIV(out.n_cols, 32 * EMBED_THREADS), 1, .z = out.n_rows};
    rf_vk_dispatch(vk, rf_vk_weight_kernel(&rf_vk_embed_shader, EMBED_THREADS, table), grid, &params, sizeof params);
    if (rf_is_rotated(table)) {
        struct rf_vk_cast_params undo = {.y = params.y, .x = params.y, .n_cols = out.n_cols, .is_inverse = true};
        rf_vk_rotate(vk, undo, out.n_rows, &table->rotation);
    }
}

static void linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_matmul matmuls[RF_MAX_PROJECTIONS];
    for (int i = 0; i < n_projections; i++)
        matmuls[i] = (rf_vk_matmul){to[i].linear, rf_vk_address_of(vk, to[i].out.data), .n_outputs = to[i].out.n_cols};
    rf_vk_source s = rf_vk_source_of(vk, x, norm);
    rf_vk_cast_and_multiply(vk, matmuls, n_projections, &s);
}

static void linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear projection)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_source s = rf_vk_source_of(vk, h, (rf_norm){0});
    rf_vk_cast_and_multiply(vk, &(rf_vk_matmul){projection, rf_vk_address_of(vk, x.data), .accumulates = true}, 1, &s);
}

static void feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_source in = rf_vk_source_of(vk, h, norm),
                 hidden = rf_vk_hidden_source(vk, ffn, in.n_rows, in.is_exact, RF_VK_WIDE);
    rf_vk_matmul first[] = {{{.weight = ffn->gate}, .y = hidden.params.gate},
                            {{.weight = ffn->up}, .y = hidden.params.x}};
    rf_vk_cast_and_multiply(vk, first, RF_COUNT(first), &in);
    rf_vk_matmul down = {{ffn->down, NULL, ffn->scale}, rf_vk_address_of(vk, x.data), .accumulates = !ffn->overwrite};
    rf_vk_cast_and_multiply(vk, &down, 1, &hidden);
}

void rf_vk_linear_scratch(const rf_vk *vk, const rf_max_shapes *max, size_t *bytes)
{
    uint32_t T = max->n_rows, n_routes = T * max->n_experts_used;
    bytes[RF_VK_INPUTS] = rf_vk_most_input_bytes(T, 1, max->hidden_size);
    bool has_two_inputs = max->has_rotations || (vk->physical.has_integer_dot && !vk->physical.has_coopmat);
    bytes[RF_VK_INPUTS + 1] = rf_vk_most_input_bytes(has_two_inputs ? T : 0, 1, max->hidden_size);
    bytes[RF_VK_ROTATED] = max->has_rotations ? rf_vk_tensor_bytes(T, RF_MAX(max->hidden_size, max->ffn_size)) : 0;
    bytes[RF_VK_WIDE] =
        2 * RF_MAX(rf_vk_tensor_bytes(T, max->ffn_size), rf_vk_tensor_bytes(n_routes, max->expert_size));
    bytes[RF_VK_HIDDEN] = RF_MAX(rf_vk_most_input_bytes(T, 1, max->ffn_size),
                                 rf_vk_most_input_bytes(T, max->n_experts_used, max->expert_size));
}

void rf_vk_add_linear(rf_backend *be)
{
    be->embed = embed;
    be->linear = linear;
    be->linear_add = linear_add;
    be->feed_forward = feed_forward;
}
