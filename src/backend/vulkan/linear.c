/* linear.c: the Vulkan back end's operations that multiply by weights.
 *
 * Each casts its input once for each format that its weights read, and then runs a GEMV for a step of up to
 * RF_EXACT_ROWS rows, or else a tiled matmul. What lies between two barriers runs at the same time. */
#include "backend/vulkan/weight.h"

RF_VK_SHADER(cast);
RF_VK_SHADER(rotate);
RF_VK_SHADER(embed);
RF_VK_SHADER(gemv);
RF_VK_SHADER(gemv_dot);
RF_VK_SHADER(matmul);
RF_VK_SHADER(matmul_coopmat);
RF_VK_SHADER(route);
RF_VK_SHADER(sort_routes);
RF_VK_SHADER(mix_experts);

enum { CAST_THREADS = 256, SMALL_THREADS = 64, MATMUL_THREADS = 256 };

/* Inputs */

/* A matmul's input, in the format that its kernel reads. */
typedef struct {
    rf_vk_address x, row_scales;
    uint32_t stride, format;
    bool is_rotated;
} input;

/* The values that inputs are made from, and the inputs that have been made. */
typedef struct {
    struct rf_vk_cast_params params;
    uint32_t n_rows;
    bool is_exact; /* the step is short */
    rf_vk_scratch_id first_scratch;
    input inputs[RF_MAX_PROJECTIONS];
    int n_inputs;
} source;

static source source_of(const rf_vk *vk, rf_tensor x, rf_norm norm)
{
    struct rf_vk_cast_params params = {.x = rf_vk_address_of(vk, x.data),
                                       .norm_weight = rf_vk_address_of(vk, norm.weight),
                                       .n_cols = x.n_cols,
                                       .eps = norm.eps};
    return (source){params, x.n_rows, x.n_rows <= RF_EXACT_ROWS, .first_scratch = RF_VK_INPUTS};
}

static uint32_t format_for(const rf_vk *vk, const rf_weight *weight, bool is_exact)
{
    bool has_codes = rf_type_get(weight->type)->block_values > 1 && weight->type != RF_FP8;
    if (!is_exact)
        return RF_VK_F16;
    return has_codes && vk->physical.has_integer_dot ? RF_VK_INT8 : RF_VK_F32;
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

static void rotate(rf_vk *vk, struct rf_vk_cast_params params, uint32_t n_rows, const rf_rotation *rotation)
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

/* Returns the input that `weight` reads. If it has to be made, a barrier must come before it is used. */
static input input_for(rf_vk *vk, source *s, const rf_weight *weight)
{
    input in = {.format = format_for(vk, weight, s->is_exact), .is_rotated = rf_is_rotated(weight)};
    for (int i = 0; i < s->n_inputs; i++)
        if (s->inputs[i].format == in.format && s->inputs[i].is_rotated == in.is_rotated)
            return s->inputs[i];

    struct rf_vk_cast_params params = s->params;
    if (in.is_rotated) {
        params.y = rf_vk_scratch_address(vk, RF_VK_ROTATED, sizeof(float) * s->n_rows * params.n_cols);
        rotate(vk, params, s->n_rows, &weight->rotation);
        params = (struct rf_vk_cast_params){.x = params.y, .n_cols = params.n_cols};
    }
    in.stride = input_stride(in.format, params.n_cols);
    in.x = rf_vk_scratch_address(vk, s->first_scratch + s->n_inputs, input_bytes(in.format, s->n_rows, params.n_cols));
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

/* Matmuls */

/* Where the rows of a matmul by a stack of experts go. */
typedef struct {
    rf_vk_address experts, shares; /* of each route; the shares only if some may be 0 */
    rf_vk_address sorted, batches; /* in a long step */
    uint32_t n_routes, n_batches;
    rf_vk_tile tile;
} routing;

typedef struct {
    rf_linear linear;
    rf_vk_address y;
    bool accumulates;
    const routing *routing; /* or NULL */
    uint32_t n_outputs;     /* 0 for all */
} matmul;

static rf_vk_tile tile_for(const rf_vk *vk, uint32_t n_rows)
{
    const rf_vk_tile *tile = vk->tiles;
    while (tile + 1 < vk->tiles + RF_COUNT(vk->tiles) && 2 * n_rows > tile[1].rows)
        tile++;
    return *tile;
}

/* The slices of a row depend only on its length, and so the order of its sum does too. */
static void run_gemv(rf_vk *vk, const matmul *m, struct rf_vk_matmul_params *params, uint32_t format, double flop)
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
        params->batches = m->routing->shares;
    }
    const rf_vk_shader *shader = format == RF_VK_INT8 ? &rf_vk_gemv_dot_shader : &rf_vk_gemv_shader;
    rf_vk_kernel kernel = rf_vk_weight_kernel(shader, n_threads, m->linear.weight);
    kernel.constants[4] = n_rows;
    rf_vk_grid grid = {RF_CEIL_DIV(params->n_rows, n_rows), 1,
                       RF_CEIL_DIV(params->n_outputs, n_threads / tile_threads * RF_VK_TILE_ROWS), flop};
    rf_vk_dispatch(vk, kernel, grid, params, sizeof *params);
}

static void run_tiled(rf_vk *vk, const matmul *m, struct rf_vk_matmul_params *params, double flop)
{
    /* A narrow matrix has too few large tiles to fill the GPU. */
    bool is_narrow = params->n_outputs <= 2 * vk->tiles[0].outputs;
    rf_vk_tile tile = m->routing ? m->routing->tile : tile_for(vk, is_narrow ? 0 : params->n_rows);
    rf_vk_kernel kernel = rf_vk_weight_kernel(&rf_vk_matmul_shader, MATMUL_THREADS, m->linear.weight);
    if (vk->physical.coopmat_side) {
        kernel.shader = &rf_vk_matmul_coopmat_shader;
        kernel.constants[0] = tile.subgroups_m * tile.subgroups_n * vk->physical.coopmat_lanes;
    }
    uint32_t constants[] = {tile.rows,        tile.outputs,    tile.step_groups, vk->physical.coopmat_side,
                            tile.subgroups_m, tile.subgroups_n};
    memcpy(&kernel.constants[4], constants, sizeof constants);
    rf_vk_grid grid = {RF_CEIL_DIV(params->n_rows, tile.rows), 1, RF_CEIL_DIV(params->n_outputs, tile.outputs), flop};
    if (m->routing) {
        params->routes = m->routing->sorted;
        params->batches = m->routing->batches;
        grid.x = m->routing->n_batches;
    }
    rf_vk_dispatch(vk, kernel, grid, params, sizeof *params);
}

/* The input must have been made before the last barrier. */
static void multiply(rf_vk *vk, matmul m, source *s)
{
    input in = input_for(vk, s, m.linear.weight);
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
        run_tiled(vk, &m, &params, flop);
}

/* Casts the source and multiplies it by each matrix, after all earlier work. */
static void cast_and_multiply(rf_vk *vk, const matmul *matmuls, int n_matmuls, source *s)
{
    rf_vk_barrier(vk);
    for (int i = 0; i < n_matmuls; i++)
        input_for(vk, s, matmuls[i].linear.weight);
    rf_vk_barrier(vk);
    for (int i = 0; i < n_matmuls; i++)
        multiply(vk, matmuls[i], s);
}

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
    rf_vk_grid grid = {RF_CEIL_DIV(out.n_cols, 32 * SMALL_THREADS), 1, .z = out.n_rows};
    rf_vk_dispatch(vk, rf_vk_weight_kernel(&rf_vk_embed_shader, SMALL_THREADS, table), grid, &params, sizeof params);
    if (rf_is_rotated(table)) {
        struct rf_vk_cast_params undo = {.y = params.y, .x = params.y, .n_cols = out.n_cols, .is_inverse = true};
        rotate(vk, undo, out.n_rows, &table->rotation);
    }
}

static void linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    rf_vk *vk = rf_vk_of(be);
    matmul matmuls[RF_MAX_PROJECTIONS];
    for (int i = 0; i < n_projections; i++)
        matmuls[i] = (matmul){to[i].linear, rf_vk_address_of(vk, to[i].out.data), .n_outputs = to[i].out.n_cols};
    source s = source_of(vk, x, norm);
    cast_and_multiply(vk, matmuls, n_projections, &s);
}

static void linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear projection)
{
    rf_vk *vk = rf_vk_of(be);
    source s = source_of(vk, h, (rf_norm){0});
    cast_and_multiply(vk, &(matmul){projection, rf_vk_address_of(vk, x.data), .accumulates = true}, 1, &s);
}

/* FFNs */

static size_t tensor_bytes(size_t n_rows, size_t n_cols)
{
    return RF_ROUND_UP(n_rows * n_cols * sizeof(float), 256);
}

/* The source of an FFN's down projection, with room for its gate and up projections in scratch `wide`. The next scratch
 * has its input. */
static source hidden_source(rf_vk *vk, const rf_ffn *ffn, uint32_t n_rows, bool is_exact, rf_vk_scratch_id wide)
{
    size_t bytes = tensor_bytes(n_rows, ffn->gate->n_rows);
    rf_vk_address gate = rf_vk_scratch_address(vk, wide, 2 * bytes);
    struct rf_vk_cast_params params = {
        .x = gate + bytes, .gate = gate, .n_cols = ffn->gate->n_rows, .activation = ffn->activation};
    return (source){params, n_rows, is_exact, .first_scratch = wide + 1};
}

static void feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    rf_vk *vk = rf_vk_of(be);
    source in = source_of(vk, h, norm), hidden = hidden_source(vk, ffn, in.n_rows, in.is_exact, RF_VK_WIDE);
    matmul first[] = {{{.weight = ffn->gate}, .y = hidden.params.gate}, {{.weight = ffn->up}, .y = hidden.params.x}};
    cast_and_multiply(vk, first, RF_COUNT(first), &in);
    matmul down = {{ffn->down, NULL, ffn->scale}, rf_vk_address_of(vk, x.data), .accumulates = !ffn->overwrite};
    cast_and_multiply(vk, &down, 1, &hidden);
}

/* Experts */

static size_t lay_out_routes(struct rf_vk_experts_params *p, uint32_t n_rows, rf_vk_address base)
{
    size_t bytes = 0;
    p->logits = base + rf_vk_bump(&bytes, sizeof(float) * n_rows * p->n_experts);
    p->shared_logits = base + rf_vk_bump(&bytes, sizeof(float) * n_rows);
    p->routes = base + rf_vk_bump(&bytes, sizeof(uint32_t) * p->n_routes);
    p->shares = base + rf_vk_bump(&bytes, sizeof(float) * p->n_routes);
    p->sorted = base + rf_vk_bump(&bytes, sizeof(uint32_t) * p->n_routes);
    p->batches = base + rf_vk_bump(&bytes, 4 * sizeof(uint32_t) * p->n_batches);
    return bytes;
}

/* `choices` is where the routes are, if not in scratch. */
static struct rf_vk_experts_params experts_params(rf_vk *vk, const rf_moe *moe, uint32_t n_rows, uint32_t n_experts,
                                                  rf_expert_choices choices)
{
    struct rf_vk_experts_params p = {
        .expert_scales = rf_vk_address_of(vk, moe->expert_scales),
        .n_experts = n_experts,
        .n_used = moe->n_used,
        .is_normalised = !moe->unnormalised,
        .n_routes = n_rows * moe->n_used,
        .accumulates = !moe->overwrite,
    };
    p.batch_rows = tile_for(vk, p.n_routes / n_experts).rows;
    p.n_batches = p.n_routes / p.batch_rows + RF_MIN(n_experts, p.n_routes);
    lay_out_routes(&p, n_rows, rf_vk_scratch_address(vk, RF_VK_SMALL, lay_out_routes(&p, n_rows, 0)));
    if (choices.experts) {
        p.routes = rf_vk_address_of(vk, choices.experts);
        p.shares = rf_vk_address_of(vk, choices.factors);
    }
    return p;
}

static matmul router_matmul(const rf_moe *moe, const struct rf_vk_experts_params *p)
{
    return (matmul){{moe->router, moe->router_bias, moe->router_scale}, .y = p->logits};
}

static void choose_experts(rf_vk *vk, const struct rf_vk_experts_params *p)
{
    rf_vk_grid grid = {1, 1, .z = p->n_routes / p->n_used};
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_route_shader, {CAST_THREADS}}, grid, p, sizeof *p);
}

static void route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_experts_params p = experts_params(vk, moe, h.n_rows, moe->router->n_rows, out);
    source s = source_of(vk, h, rf_router_norm(moe, norm));
    matmul router = router_matmul(moe, &p);
    cast_and_multiply(vk, &router, 1, &s);
    rf_vk_barrier(vk);
    choose_experts(vk, &p);
}

/* One call of `experts`. The shared expert runs beside the stages of the routed ones, one stage ahead. */
typedef struct {
    const rf_moe *moe;
    struct rf_vk_experts_params p;
    source in, shared_hidden;
} moe_call;

static void start_experts(rf_vk *vk, moe_call *call, rf_tensor h, rf_norm norm)
{
    const rf_moe *moe = call->moe;
    bool chooses = !moe->given.experts;
    source own_router_in = source_of(vk, h, rf_router_norm(moe, norm));
    own_router_in.first_scratch = RF_VK_INPUTS + 2; /* the other input has at most two formats */
    source *router_in = moe->router_norm_weight ? &own_router_in : &call->in;
    matmul matmuls[4];
    int n_matmuls = 0;
    if (moe->shared_gate) {
        call->shared_hidden = hidden_source(vk, &moe->shared, h.n_rows, call->in.is_exact, RF_VK_SHARED_WIDE);
        matmuls[n_matmuls++] = (matmul){{.weight = moe->shared.gate}, .y = call->shared_hidden.params.gate};
        matmuls[n_matmuls++] = (matmul){{.weight = moe->shared.up}, .y = call->shared_hidden.params.x};
        matmuls[n_matmuls++] = (matmul){{.weight = moe->shared_gate}, .y = call->p.shared_logits};
    }

    rf_vk_barrier(vk);
    input_for(vk, &call->in, moe->routed.gate);
    input_for(vk, &call->in, moe->routed.up);
    for (int i = 0; i < n_matmuls; i++)
        input_for(vk, &call->in, matmuls[i].linear.weight);
    if (chooses)
        input_for(vk, router_in, moe->router);

    rf_vk_barrier(vk);
    if (chooses)
        multiply(vk, router_matmul(moe, &call->p), router_in);
    for (int i = 0; i < n_matmuls; i++)
        multiply(vk, matmuls[i], &call->in);

    rf_vk_barrier(vk);
    if (chooses)
        choose_experts(vk, &call->p);
    if (moe->shared_gate)
        input_for(vk, &call->shared_hidden, moe->shared.down);
}

static void experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_vk *vk = rf_vk_of(be);
    const rf_ffn *ffn = &moe->routed;
    moe_call call = {moe, experts_params(vk, moe, h.n_rows, ffn->gate->n_stack, moe->given),
                     .in = source_of(vk, h, norm)};
    struct rf_vk_experts_params *p = &call.p;
    size_t routed_bytes = tensor_bytes(p->n_routes, x.n_cols);
    p->routed = rf_vk_scratch_address(vk, RF_VK_EXPERT_OUTPUTS, routed_bytes + tensor_bytes(x.n_rows, x.n_cols));
    p->shared_out = moe->shared_gate ? p->routed + routed_bytes : 0;
    p->y = rf_vk_address_of(vk, x.data);
    p->n_cols = x.n_cols;
    source hidden = hidden_source(vk, ffn, p->n_routes, call.in.is_exact, RF_VK_WIDE);
    routing to = {p->routes,    moe->given.experts ? p->shares : 0,      p->sorted, p->batches, p->n_routes,
                  p->n_batches, tile_for(vk, p->n_routes / p->n_experts)};

    start_experts(vk, &call, h, norm);
    rf_vk_barrier(vk);
    if (!call.in.is_exact)
        rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_sort_routes_shader, {CAST_THREADS}}, (rf_vk_grid){1, 1, .z = 1}, p,
                       sizeof *p);
    if (moe->shared_gate)
        multiply(vk, (matmul){{moe->shared.down, NULL, moe->shared.scale}, .y = p->shared_out}, &call.shared_hidden);
    if (!call.in.is_exact)
        rf_vk_barrier(vk);
    multiply(vk, (matmul){{ffn->gate, moe->gate_bias, 1}, hidden.params.gate, .routing = &to}, &call.in);
    multiply(vk, (matmul){{ffn->up, moe->up_bias, 1}, hidden.params.x, .routing = &to}, &call.in);
    cast_and_multiply(vk, &(matmul){{ffn->down, moe->down_bias, ffn->scale}, p->routed, .routing = &to}, 1, &hidden);

    rf_vk_barrier(vk);
    rf_vk_grid grid = {RF_CEIL_DIV(x.n_cols, 4 * SMALL_THREADS), 1, .z = x.n_rows};
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_mix_experts_shader, {SMALL_THREADS}}, grid, p, sizeof *p);
}

/* The most that any format takes, in a step of up to n_rows. Each row has `n_inputs` inputs. */
static size_t most_input_bytes(uint32_t n_rows, uint32_t n_inputs, uint32_t n_cols)
{
    return RF_MAX(input_bytes(RF_VK_F16, n_rows * n_inputs, n_cols),
                  input_bytes(RF_VK_F32, RF_EXACT_ROWS * n_inputs, n_cols));
}

void rf_vk_linear_scratch(const rf_vk *vk, const rf_max_shapes *max, size_t *bytes)
{
    uint32_t T = max->n_rows, n_routes = T * max->n_experts_used;
    bytes[RF_VK_INPUTS] = most_input_bytes(T, 1, max->hidden_size);
    bytes[RF_VK_INPUTS + 1] = most_input_bytes(max->has_rotations ? T : 0, 1, max->hidden_size);
    bytes[RF_VK_ROTATED] = max->has_rotations ? tensor_bytes(T, RF_MAX(max->hidden_size, max->ffn_size)) : 0;
    bytes[RF_VK_WIDE] = 2 * RF_MAX(tensor_bytes(T, max->ffn_size), tensor_bytes(n_routes, max->expert_size));
    bytes[RF_VK_HIDDEN] =
        RF_MAX(most_input_bytes(T, 1, max->ffn_size), most_input_bytes(T, max->n_experts_used, max->expert_size));
    if (!max->n_experts)
        return;
    struct rf_vk_experts_params p = {.n_experts = max->n_experts, .n_routes = n_routes};
    p.n_batches = n_routes / vk->tiles[0].rows + max->n_experts;
    bytes[RF_VK_SMALL] = lay_out_routes(&p, T, 0);
    bytes[RF_VK_INPUTS + 2] = bytes[RF_VK_INPUTS];
    bytes[RF_VK_SHARED_WIDE] = 2 * tensor_bytes(T, max->ffn_size);
    bytes[RF_VK_SHARED_HIDDEN] = most_input_bytes(T, 1, max->ffn_size);
    bytes[RF_VK_EXPERT_OUTPUTS] = tensor_bytes(n_routes, max->hidden_size) + tensor_bytes(T, max->hidden_size);
}

void rf_vk_add_linear(rf_backend *be)
{
    be->embed = embed;
    be->linear = linear;
    be->linear_add = linear_add;
    be->feed_forward = feed_forward;
    be->experts = experts;
    be->route = route;
}
