/* linear.c: the operations that multiply by weights. Each is a series of casts and matmuls (matmul.h) in one
 * workspace. */
#include "backend/cuda/linear.h"

#include "backend/cuda/gemv.h"
#include "backend/cuda/matmul_plan.h"
#include "backend/cuda/route.h"

enum { MAX_INT8_ASPECT = 6 }; /* a matrix that is taller than this, for its width, gives the logits and stays in f16 */

static void run_linear(rf_gpu *gpu, const rf_projection *to, int n_projections, rf_output_mode mode, rf_tensor x,
                       rf_norm norm)
{
    if (x.n_rows <= RF_EXACT_ROWS) {
        rf_short_linear(gpu, to, n_projections, mode == RF_ADD, x, norm);
        return;
    }
    rf_gpu_matmul matmul = {.mode = mode, .n_outputs = n_projections};
    size_t n_values = 0;
    bool is_rotated = false, is_int8 = rf_gpu_approximates(gpu, mode == RF_ADD ? to->out : x);
    for (int i = 0; i < n_projections; i++) {
        rf_gpu_weight weight = rf_gpu_first_rows(to[i].linear.weight, to[i].out.n_cols);
        rf_linear linear = {&weight.shape, to[i].linear.bias, to[i].linear.scale};
        matmul.outputs[i] = rf_output_of(linear, to[i].out.data, mode);
        n_values += rf_padded_values(to[i].out.n_cols, x.n_cols);
        is_int8 = is_int8 && to[i].out.n_cols <= MAX_INT8_ASPECT * x.n_cols;
        is_rotated = is_rotated || rf_is_rotated(to[i].linear.weight);
    }
    rf_bump_allocator allocator = {0};
    void *blas_scratch;
    do {
        matmul.x = rf_bump_activations(&allocator, x.n_rows, x.n_cols);
        rf_bump_rotated(&allocator, &matmul.x, is_rotated);
        blas_scratch = rf_bump_blas_scratch(&allocator, x.n_rows, n_values);
    } while (rf_needs_second_pass(gpu, &allocator));
    if (!allocator.memory || !x.n_rows)
        return;
    rf_choose_form(gpu, &matmul, is_int8);
    rf_gpu_cast(gpu, rf_first_form(&matmul), false, x, norm, NULL);
    rf_multiply(gpu, &matmul, blas_scratch);
}

void rf_cuda_linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    run_linear(rf_gpu_of(be), to, n_projections, RF_STORE, x, norm);
}

void rf_cuda_linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear linear)
{
    run_linear(rf_gpu_of(be), &(rf_projection){x, linear}, 1, RF_ADD, h, (rf_norm){0});
}

static uint16_t *alloc_f16_output(rf_bump_allocator *allocator, int n_rows, int n_cols)
{
    return rf_bump_array(allocator, (size_t)n_rows * rf_f16_pitch(n_cols), sizeof(uint16_t));
}

/* The intermediate activations of an FFN. */
typedef struct {
    uint16_t *gate, *up;
    rf_f16_activations hidden;
    void *blas;
} ffn_scratch;

static ffn_scratch alloc_ffn(rf_bump_allocator *allocator, int n_rows, int hidden_size, int ffn_size, bool routed)
{
    ffn_scratch s;
    s.gate = alloc_f16_output(allocator, n_rows, ffn_size);
    s.up = alloc_f16_output(allocator, n_rows, ffn_size);
    s.hidden = rf_bump_activations(allocator, n_rows, ffn_size);
    s.blas =
        rf_bump_blas_scratch(allocator, routed ? 0 : n_rows,
                             RF_MAX(rf_padded_values(ffn_size, hidden_size), rf_padded_values(hidden_size, ffn_size)));
    return s;
}

typedef struct {
    rf_gpu_matmul in, down;
    void *blas;
    rf_activation activation;
    const float *gate_bias, *up_bias; /* of routed experts, or NULL */
} ffn_plan;

/* Plans out = ffn(h) or out += ffn(h), according to `mode`. */
static ffn_plan plan_ffn(void *out, rf_output_mode mode, rf_f16_activations h, const rf_ffn *ffn, const ffn_scratch *s,
                         rf_routing routing)
{
    ffn_plan n = {.blas = s->blas, .activation = ffn->activation};
    rf_linear gate = {.weight = ffn->gate}, up = {.weight = ffn->up}, down = {.weight = ffn->down, .scale = ffn->scale};
    n.in = (rf_gpu_matmul){h,
                           RF_STORE_F16,
                           2,
                           {rf_output_of(gate, s->gate, RF_STORE_F16), rf_output_of(up, s->up, RF_STORE_F16)},
                           routing};
    n.down = (rf_gpu_matmul){s->hidden, mode, 1, {rf_output_of(down, out, mode)}, routing};
    n.down.routing.pairs_per_row = 1;
    return n;
}

static void run_ffn(rf_gpu *gpu, ffn_plan *n)
{
    rf_multiply(gpu, &n->in, n->blas);
    rf_gpu_cast_gated(gpu, rf_first_form(&n->down), n->down.mode == RF_STORE_F16, &n->in, n->activation, n->gate_bias,
                      n->up_bias);
    rf_multiply(gpu, &n->down, n->blas);
}

void rf_cuda_feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (x.n_rows <= RF_EXACT_ROWS) {
        rf_short_feed_forward(gpu, x, h, norm, ffn);
        return;
    }
    rf_bump_allocator allocator = {0};
    rf_f16_activations normed;
    ffn_scratch s;
    do {
        normed = rf_bump_activations(&allocator, x.n_rows, x.n_cols);
        s = alloc_ffn(&allocator, x.n_rows, x.n_cols, ffn->gate->n_rows, false);
        rf_bump_rotated(&allocator, &normed, rf_is_rotated(ffn->up));
        rf_bump_rotated(&allocator, &s.hidden, rf_is_rotated(ffn->down));
    } while (rf_needs_second_pass(gpu, &allocator));
    if (!allocator.memory || !x.n_rows)
        return;
    ffn_plan n = plan_ffn(x.data, ffn->overwrite ? RF_STORE : RF_ADD, normed, ffn, &s, (rf_routing){0});
    rf_choose_form(gpu, &n.in, rf_gpu_approximates(gpu, x));
    rf_choose_form(gpu, &n.down, rf_gpu_approximates(gpu, x));
    rf_gpu_cast(gpu, rf_first_form(&n.in), true, h, norm, NULL);
    run_ffn(gpu, &n);
}

typedef struct {
    rf_f16_activations h;
    rf_routes routes;
    ffn_scratch routed, shared;
    uint16_t *routed_out, *shared_out;
} moe_scratch;

static const int group_rows[] = {
    [RF_FORM_F16] = RF_GROUP_ROWS, [RF_FORM_WGMMA] = RF_WGMMA_GROUP_ROWS, [RF_FORM_INT8] = RF_INT8_GROUP_ROWS};

static moe_scratch alloc_moe(rf_bump_allocator *allocator, const rf_max_shapes *size, rf_form form)
{
    int n_rows = size->n_rows, n_pairs = n_rows * size->n_experts_used;
    moe_scratch s = {.h = rf_bump_activations(allocator, n_rows, size->hidden_size)};
    s.routes.inverse_rms = rf_bump_array(allocator, n_rows, sizeof(float));
    s.routes.logits = rf_bump_array(allocator, (size_t)n_rows * (size->n_experts + 1), sizeof(float));
    s.routes.experts = rf_bump_array(allocator, n_pairs, sizeof(int));
    s.routes.expert_weights = rf_bump_array(allocator, n_pairs, sizeof(float));
    s.routes.group_rows = group_rows[form];
    /* Each expert in use may have one partly filled group. */
    s.routes.n_groups = n_pairs / s.routes.group_rows + RF_MIN(size->n_experts, n_pairs);
    s.routes.order = rf_bump_array(allocator, n_pairs, sizeof(int));
    s.routes.groups = rf_bump_array(allocator, s.routes.n_groups, sizeof(rf_expert_group));
    s.routed = alloc_ffn(allocator, n_pairs, size->hidden_size, size->expert_size, true);
    s.routed_out = alloc_f16_output(allocator, n_pairs, size->hidden_size);
    if (size->ffn_size) {
        s.shared = alloc_ffn(allocator, n_rows, size->hidden_size, size->ffn_size, false);
        s.shared_out = alloc_f16_output(allocator, n_rows, size->hidden_size);
    }
    s.h.form = s.routed.hidden.form = form;
    return s;
}

/* On Hopper, converting an expert's weights to int8 takes longer than it saves. */
static rf_form routed_form(rf_gpu *gpu, rf_tensor x)
{
    if (x.n_rows > RF_EXACT_ROWS && rf_gpu_has_wgmma(gpu))
        return RF_FORM_WGMMA;
    return rf_gpu_approximates(gpu, x) ? RF_FORM_INT8 : RF_FORM_F16;
}

/* The router's logits from an f16 matmul, whose rounding is far below that of the int8 layers before it. */
static void approximate_logits(rf_gpu *gpu, float *logits, rf_f16_activations x, const rf_moe *moe)
{
    int n_experts = moe->router->n_rows;
    rf_gpu_matmul matmul = {.x = x, .mode = RF_STORE, .n_outputs = moe->shared_gate ? 2 : 1};
    rf_linear linears[] = {{moe->router, moe->router_bias, moe->router_scale}, {.weight = moe->shared_gate}};
    for (int i = 0; i < matmul.n_outputs; i++) {
        matmul.outputs[i] = rf_output_of(linears[i], logits + (i ? n_experts : 0), RF_STORE);
        matmul.outputs[i].pitch = n_experts + 1;
        matmul.outputs[i].x = x.data;
    }
    if (x.form == RF_FORM_WGMMA)
        rf_gpu_matmul_tiled_hopper(gpu, &matmul);
    else
        rf_gpu_matmul_tiled(gpu, &matmul);
}

/* Fills in `normed` and `routes`. */
static void cast_and_route(rf_gpu *gpu, rf_f16_activations normed, const rf_routes *routes, rf_tensor h, rf_norm norm,
                           const rf_moe *moe)
{
    if (h.n_rows <= RF_EXACT_ROWS) { /* only from rf_cuda_route, which has no use for `normed` */
        rf_gpu_short_router(gpu, routes->logits, h, norm, moe);
    } else if (rf_gpu_approximates(gpu, h)) {
        rf_f16_activations halves = normed;
        halves.form = normed.form == RF_FORM_INT8 ? RF_FORM_F16 : normed.form;
        rf_gpu_cast(gpu, halves, true, h, rf_router_norm(moe, norm), NULL);
        approximate_logits(gpu, routes->logits, halves, moe);
        if (halves.form != normed.form || moe->router_norm_weight)
            rf_gpu_cast(gpu, normed, true, h, norm, NULL);
    } else {
        rf_gpu_cast(gpu, normed, true, h, norm, routes->inverse_rms);
        rf_gpu_router_logits(gpu, routes, h, norm, moe);
    }
    rf_gpu_select_experts(gpu, routes, h.n_rows, moe);
}

void rf_cuda_experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (x.n_rows <= RF_EXACT_ROWS) {
        rf_short_experts(gpu, x, h, norm, moe);
        return;
    }
    rf_max_shapes size = {.n_rows = x.n_rows,
                          .hidden_size = x.n_cols,
                          .ffn_size = moe->shared_gate ? moe->shared.gate->n_rows : 0,
                          .n_experts = moe->router->n_rows,
                          .n_experts_used = moe->n_used,
                          .expert_size = moe->routed.gate->n_rows};
    rf_form form = routed_form(gpu, x);
    rf_bump_allocator allocator = {0};
    moe_scratch s;
    do
        s = alloc_moe(&allocator, &size, form);
    while (rf_needs_second_pass(gpu, &allocator));
    if (!allocator.memory || !x.n_rows)
        return;

    if (moe->given.experts) {
        s.routes.experts = moe->given.experts;
        s.routes.expert_weights = moe->given.factors;
    }
    const rf_routes *routes = &s.routes;
    rf_routing routing = {x.n_rows * moe->n_used, moe->n_used,    routes->experts,
                          routes->order,          routes->groups, routes->n_groups};
    ffn_plan routed = plan_ffn(s.routed_out, RF_STORE_F16, s.h, &moe->routed, &s.routed, routing);
    routed.gate_bias = moe->gate_bias;
    routed.up_bias = moe->up_bias;
    cast_and_route(gpu, s.h, routes, h, norm, moe);
    run_ffn(gpu, &routed);
    if (!moe->shared_gate) {
        rf_gpu_combine(gpu, x, routes, moe, &routed.down, NULL);
        return;
    }
    ffn_plan shared = plan_ffn(s.shared_out, RF_STORE_F16, s.h, &moe->shared, &s.shared, (rf_routing){0});
    rf_choose_form(gpu, &shared.in, rf_gpu_approximates(gpu, x));
    rf_choose_form(gpu, &shared.down, rf_gpu_approximates(gpu, x));
    if (shared.in.x.form != form)
        rf_gpu_cast(gpu, shared.in.x, true, h, norm, NULL);
    run_ffn(gpu, &shared);
    rf_gpu_combine(gpu, x, routes, moe, &routed.down, &shared.down);
}

void rf_cuda_route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_bump_allocator allocator = {0};
    rf_routes routes = {.experts = out.experts, .expert_weights = out.factors};
    rf_f16_activations normed;
    do {
        normed = rf_bump_activations(&allocator, h.n_rows, h.n_cols);
        routes.inverse_rms = rf_bump_array(&allocator, h.n_rows, sizeof(float));
        routes.logits = rf_bump_array(&allocator, (size_t)h.n_rows * (moe->router->n_rows + 1), sizeof(float));
    } while (rf_needs_second_pass(gpu, &allocator));
    if (!allocator.memory || !h.n_rows)
        return;
    normed.form = routed_form(gpu, h);
    cast_and_route(gpu, normed, &routes, h, norm, moe);
}

size_t rf_cuda_linear_workspace(const rf_max_shapes *max_shapes)
{
    rf_bump_allocator projection = {0}, ffn = {0};
    rf_f16_activations x = rf_bump_activations(&projection, max_shapes->n_rows, max_shapes->hidden_size);
    rf_bump_rotated(&projection, &x, max_shapes->has_rotations);
    /* The padded size of the matrix is unknown here, so assume the cap. */
    rf_bump_blas_scratch(&projection, max_shapes->n_rows, SIZE_MAX);
    if (max_shapes->n_experts) {
        alloc_moe(&ffn, max_shapes, RF_FORM_F16);
    } else {
        rf_bump_activations(&ffn, max_shapes->n_rows, max_shapes->hidden_size);
        ffn_scratch s = alloc_ffn(&ffn, max_shapes->n_rows, max_shapes->hidden_size, max_shapes->ffn_size, false);
        rf_bump_rotated(&ffn, &x, max_shapes->has_rotations);
        rf_bump_rotated(&ffn, &s.hidden, max_shapes->has_rotations);
    }
    return RF_MAX(RF_MAX(projection.bytes, ffn.bytes), rf_short_step_workspace(max_shapes));
}
