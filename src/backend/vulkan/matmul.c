#include "backend/vulkan/matmul.h"

RF_VK_SHADER(cast);
RF_VK_SHADER(rotate);
RF_VK_SHADER(gemv);
RF_VK_SHADER(gemv_dot);
RF_VK_SHADER(matmul);
RF_VK_SHADER(matmul_dot);
RF_VK_SHADER(matmul_coopmat);

enum { CAST_THREADS = 256, SMALL_THREADS = 64, MATMUL_THREADS = 256 };

/* Inputs */

rf_vk_source rf_vk_source_of(const rf_vk *vk, rf_tensor x, rf_norm norm)
{
    struct rf_vk_cast_params params = {.x = rf_vk_address_of(vk, x.data),
                                       .norm_weight = rf_vk_address_of(vk, norm.weight),
                                       .n_cols = x.n_cols,
                                       .eps = norm.eps};
    return (rf_vk_source){params, x.n_rows, x.n_rows <= RF_EXACT_ROWS, .first_scratch = RF_VK_INPUTS};
}

static uint32_t format_for(const rf_vk *vk, const rf_weight *weight, bool is_exact)
{
    bool has_codes = rf_type_get(weight->type)->block_values > 1 && weight->type != RF_FP8;
    if (has_codes && vk->physical.has_integer_dot && (is_exact || !vk->physical.has_coopmat))
        return RF_VK_INT8;
    return is_exact ? RF_VK_F32 : RF_VK_F16;
}

/* In units of 16 bytes. */
static uint32_t input_stride(uint32_t format, uint32_t n_cols)
{
    static const uint32_t per_group[] = {[RF_VK_F32] = 8, [RF_VK_INT8] = 3, [RF_VK_F16] = 4};
    return RF_ROUND_UP(n_cols, RF_VK_INPUT_PADDING) / 32 * per_group[format];
}

/* The GEMV reads whole runs of rows. The rows' scales follow. */
static size_t input_bytes(uint32_t format, uint32_t n_rows, uint32_t n_cols)
{
    return (size_t)RF_ROUND_UP(n_rows, RF_EXACT_ROWS) * (16 * input_stride(format, n_cols) + sizeof(float));
}

void rf_vk_rotate(rf_vk *vk, struct rf_vk_cast_params params, uint32_t n_rows, const rf_rotation *rotation)
{
    params.signs = rf_vk_address_of(vk, rotation->signs);
    params.block_size = rotation->block_size;
    params.head_dim = rotation->head_dim;
    params.n_groups = rotation->n_groups;
    rf_vk_grid grid = {params.n_cols / params.block_size, 1, .z = n_rows};
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_rotate_shader, {CAST_THREADS}}, grid, &params, sizeof params);
    rf_vk_barrier(vk);
}

rf_vk_input rf_vk_input_for(rf_vk *vk, rf_vk_source *s, const rf_weight *weight)
{
    rf_vk_input in = {.format = format_for(vk, weight, s->is_exact), .is_rotated = rf_is_rotated(weight)};
    for (int i = 0; i < s->n_inputs; i++)
        if (s->inputs[i].format == in.format && s->inputs[i].is_rotated == in.is_rotated)
            return s->inputs[i];

    struct rf_vk_cast_params params = s->params;
    if (in.is_rotated) {
        params.y = rf_vk_scratch_address(vk, RF_VK_ROTATED, sizeof(float) * s->n_rows * params.n_cols);
        rf_vk_rotate(vk, params, s->n_rows, &weight->rotation);
        params = (struct rf_vk_cast_params){.x = params.y, .n_cols = params.n_cols};
    }
    in.stride = input_stride(in.format, params.n_cols);
    in.x = rf_vk_scratch_address(vk, s->first_scratch + s->n_inputs, input_bytes(in.format, s->n_rows, params.n_cols));
    if (in.format == RF_VK_F16)
        in.row_scales = in.x + (size_t)16 * in.stride * s->n_rows;
    params.y = in.x;
    params.y_stride = in.stride;
    params.row_scales = in.row_scales;
    uint32_t n_threads = params.n_cols <= 1024 && !s->is_exact ? SMALL_THREADS : CAST_THREADS;
    rf_vk_grid grid = {s->is_exact ? RF_CEIL_DIV(params.n_cols, 4 * n_threads) : 1, 1, .z = s->n_rows};
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_cast_shader, {n_threads, in.format}}, grid, &params, sizeof params);
    s->inputs[s->n_inputs++] = in;
    return in;
}

rf_vk_source rf_vk_hidden_source(rf_vk *vk, const rf_ffn *ffn, uint32_t n_rows, bool is_exact, rf_vk_scratch_id wide)
{
    size_t bytes = rf_vk_tensor_bytes(n_rows, ffn->gate->n_rows);
    rf_vk_address gate = rf_vk_scratch_address(vk, wide, 2 * bytes);
    struct rf_vk_cast_params params = {
        .x = gate + bytes, .gate = gate, .n_cols = ffn->gate->n_rows, .activation = ffn->activation};
    return (rf_vk_source){params, n_rows, is_exact, .first_scratch = wide + 1};
}

size_t rf_vk_most_input_bytes(uint32_t n_rows, uint32_t n_inputs, uint32_t n_cols)
{
    return RF_MAX(input_bytes(RF_VK_F16, n_rows * n_inputs, n_cols),
                  input_bytes(RF_VK_F32, RF_EXACT_ROWS * n_inputs, n_cols));
}

/* Matmuls */

rf_vk_tile rf_vk_tile_for(const rf_vk *vk, uint32_t n_rows)
{
    const rf_vk_tile *tile = vk->tiles;
    while (tile + 1 < vk->tiles + RF_COUNT(vk->tiles) && 2 * n_rows > tile[1].rows)
        tile++;
    return *tile;
}

/* The slices of a row depend only on its length, and so the order of its sum does too. */
static void run_gemv(rf_vk *vk, const rf_vk_matmul *m, struct rf_vk_matmul_params *params, uint32_t format, double flop)
{
    uint32_t n_units = RF_CEIL_DIV(params->n_cols, 32 * rf_vk_weight_of(m->linear.weight)->unit_groups);
    params->n_slices = RF_CEIL_DIV(n_units, RF_CEIL_DIV(n_units, vk->gemv_slices));
    uint32_t tile_threads = RF_VK_TILE_ROWS * params->n_slices;
    uint32_t n_threads = RF_ROUND_UP(tile_threads * RF_MAX(1, vk->gemv_slices / 2 / params->n_slices), 32);
    uint32_t n_rows = 1;
    while (!m->routing && n_rows < RF_MIN(params->n_rows, vk->gemv_rows))
        n_rows *= 2;
    if (m->routing) {
        params->routes = m->routing->experts;
        params->batches = m->routing->route_weights;
    }
    const rf_vk_shader *shader = format == RF_VK_INT8 ? &rf_vk_gemv_dot_shader : &rf_vk_gemv_shader;
    rf_vk_kernel kernel = rf_vk_weight_kernel(shader, n_threads, m->linear.weight);
    kernel.constants[4] = n_rows;
    rf_vk_grid grid = {RF_CEIL_DIV(params->n_rows, n_rows), 1,
                       RF_CEIL_DIV(params->n_outputs, n_threads / tile_threads * RF_VK_TILE_ROWS), flop};
    size_t weight_bytes = params->n_outputs * (rf_vk_weight_of(m->linear.weight)->tile_bytes / RF_VK_TILE_ROWS);
    grid.flop += RF_VK_FLOP_PER_BYTE * (double)weight_bytes * grid.x;
    rf_vk_dispatch(vk, kernel, grid, params, sizeof *params);
}

static void run_tiled(rf_vk *vk, const rf_vk_matmul *m, struct rf_vk_matmul_params *params, uint32_t format,
                      double flop)
{
    /* A narrow matrix has too few large tiles to fill the GPU. */
    bool is_narrow = params->n_outputs <= 2 * vk->tiles[0].outputs;
    rf_vk_tile tile = m->routing ? m->routing->tile : rf_vk_tile_for(vk, is_narrow ? 0 : params->n_rows);
    rf_vk_kernel kernel = rf_vk_weight_kernel(&rf_vk_matmul_shader, MATMUL_THREADS, m->linear.weight);
    if (format == RF_VK_INT8) {
        kernel.shader = &rf_vk_matmul_dot_shader;
    } else if (vk->physical.has_coopmat) {
        kernel.shader = &rf_vk_matmul_coopmat_shader;
        kernel.constants[0] = RF_VK_COOPMAT_SUBGROUPS * RF_VK_COOPMAT_LANES;
    }
    uint32_t constants[] = {tile.rows, tile.outputs, tile.step_groups, tile.subgroups_m, tile.subgroups_n};
    memcpy(&kernel.constants[4], constants, sizeof constants);
    rf_vk_grid grid = {RF_CEIL_DIV(params->n_rows, tile.rows), 1, RF_CEIL_DIV(params->n_outputs, tile.outputs), flop};
    if (m->routing) {
        params->routes = m->routing->sorted;
        params->batches = m->routing->batches;
        grid.x = m->routing->n_batches;
    }
    rf_vk_dispatch(vk, kernel, grid, params, sizeof *params);
}

void rf_vk_multiply(rf_vk *vk, rf_vk_matmul m, rf_vk_source *s)
{
    rf_vk_input in = rf_vk_input_for(vk, s, m.linear.weight);
    struct rf_vk_matmul_params params = rf_vk_weight_params(vk, m.linear.weight);
    params.bias = rf_vk_address_of(vk, m.linear.bias);
    params.scale = rf_scale_or_one(m.linear.scale);
    params.y = m.y;
    if (m.n_outputs)
        params.n_outputs = m.n_outputs;
    params.accumulates = m.accumulates;
    params.x = in.x;
    params.x_stride = in.stride;
    params.row_scales = in.row_scales;
    params.n_rows = m.routing ? m.routing->n_routes : s->n_rows;
    params.routes_per_input = s->n_rows ? params.n_rows / s->n_rows : 1;
    double flop = 2.0 * params.n_rows * params.n_outputs * params.n_cols;
    if (s->is_exact)
        run_gemv(vk, &m, &params, in.format, flop);
    else
        run_tiled(vk, &m, &params, in.format, flop);
}

void rf_vk_cast_and_multiply(rf_vk *vk, const rf_vk_matmul *matmuls, int n_matmuls, rf_vk_source *s)
{
    rf_vk_barrier(vk);
    for (int i = 0; i < n_matmuls; i++)
        rf_vk_input_for(vk, s, matmuls[i].linear.weight);
    rf_vk_barrier(vk);
    for (int i = 0; i < n_matmuls; i++)
        rf_vk_multiply(vk, matmuls[i], s);
}
