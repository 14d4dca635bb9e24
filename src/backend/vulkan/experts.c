/* experts.c: the Vulkan back end's mixture of experts. What lies between two barriers runs at the same time. */
#include "backend/vulkan/matmul.h"

RF_VK_SHADER(route);
RF_VK_SHADER(sort_routes);
RF_VK_SHADER(mix_experts);

enum { ROUTE_THREADS = 256, MIX_THREADS = 64 };

static size_t lay_out_routes(struct rf_vk_experts_params *p, uint32_t n_rows, rf_vk_address base)
{
    size_t bytes = 0;
    p->logits = base + rf_vk_bump(&bytes, sizeof(float) * n_rows * p->n_experts);
    p->shared_logits = base + rf_vk_bump(&bytes, sizeof(float) * n_rows);
    p->routes = base + rf_vk_bump(&bytes, sizeof(uint32_t) * p->n_routes);
    p->route_weights = base + rf_vk_bump(&bytes, sizeof(float) * p->n_routes);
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
    p.batch_rows = rf_vk_tile_for(vk, p.n_routes / n_experts).rows;
    p.n_batches = p.n_routes / p.batch_rows + RF_MIN(n_experts, p.n_routes);
    lay_out_routes(&p, n_rows, rf_vk_scratch_address(vk, RF_VK_SMALL, lay_out_routes(&p, n_rows, 0)));
    if (choices.experts) {
        p.routes = rf_vk_address_of(vk, choices.experts);
        p.route_weights = rf_vk_address_of(vk, choices.factors);
    }
    return p;
}

static rf_vk_matmul router_matmul(const rf_moe *moe, const struct rf_vk_experts_params *p)
{
    return (rf_vk_matmul){{moe->router, moe->router_bias, moe->router_scale}, .y = p->logits};
}

static void choose_experts(rf_vk *vk, const struct rf_vk_experts_params *p)
{
    rf_vk_grid grid = {1, 1, .z = p->n_routes / p->n_used};
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_route_shader, {ROUTE_THREADS}}, grid, p, sizeof *p);
}

static void route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_experts_params p = experts_params(vk, moe, h.n_rows, moe->router->n_rows, out);
    rf_vk_source s = rf_vk_source_of(vk, h, rf_router_norm(moe, norm));
    rf_vk_matmul router = router_matmul(moe, &p);
    rf_vk_cast_and_multiply(vk, &router, 1, &s);
    rf_vk_barrier(vk);
    choose_experts(vk, &p);
}

/* One call of `experts`. The shared expert runs beside the stages of the routed ones, one stage ahead. */
typedef struct {
    const rf_moe *moe;
    struct rf_vk_experts_params p;
    rf_vk_source in, shared_hidden;
} moe_call;

static void start_experts(rf_vk *vk, moe_call *call, rf_tensor h, rf_norm norm)
{
    const rf_moe *moe = call->moe;
    bool chooses = !moe->given.experts;
    rf_vk_source own_router_in = rf_vk_source_of(vk, h, rf_router_norm(moe, norm));
    own_router_in.first_scratch = RF_VK_INPUTS + 2; /* the other input has at most two formats */
    rf_vk_source *router_in = moe->router_norm_weight ? &own_router_in : &call->in;
    rf_vk_matmul matmuls[4];
    int n_matmuls = 0;
    if (moe->shared_gate) {
        call->shared_hidden = rf_vk_hidden_source(vk, &moe->shared, h.n_rows, call->in.is_exact, RF_VK_SHARED_WIDE);
        matmuls[n_matmuls++] = (rf_vk_matmul){{.weight = moe->shared.gate}, .y = call->shared_hidden.params.gate};
        matmuls[n_matmuls++] = (rf_vk_matmul){{.weight = moe->shared.up}, .y = call->shared_hidden.params.x};
        matmuls[n_matmuls++] = (rf_vk_matmul){{.weight = moe->shared_gate}, .y = call->p.shared_logits};
    }

    rf_vk_barrier(vk);
    rf_vk_input_for(vk, &call->in, moe->routed.gate);
    rf_vk_input_for(vk, &call->in, moe->routed.up);
    for (int i = 0; i < n_matmuls; i++)
        rf_vk_input_for(vk, &call->in, matmuls[i].linear.weight);
    if (chooses)
        rf_vk_input_for(vk, router_in, moe->router);

    rf_vk_barrier(vk);
    if (chooses)
        rf_vk_multiply(vk, router_matmul(moe, &call->p), router_in);
    for (int i = 0; i < n_matmuls; i++)
        rf_vk_multiply(vk, matmuls[i], &call->in);

    rf_vk_barrier(vk);
    if (chooses)
        choose_experts(vk, &call->p);
    if (moe->shared_gate)
        rf_vk_input_for(vk, &call->shared_hidden, moe->shared.down);
}

static void experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_vk *vk = rf_vk_of(be);
    const rf_ffn *ffn = &moe->routed;
    moe_call call = {moe, experts_params(vk, moe, h.n_rows, ffn->gate->n_stack, moe->given),
                     .in = rf_vk_source_of(vk, h, norm)};
    struct rf_vk_experts_params *p = &call.p;
    size_t routed_bytes = rf_vk_tensor_bytes(p->n_routes, x.n_cols);
    p->routed = rf_vk_scratch_address(vk, RF_VK_EXPERT_OUTPUTS, routed_bytes + rf_vk_tensor_bytes(x.n_rows, x.n_cols));
    p->shared_out = moe->shared_gate ? p->routed + routed_bytes : 0;
    p->y = rf_vk_address_of(vk, x.data);
    p->n_cols = x.n_cols;
    rf_vk_source hidden = rf_vk_hidden_source(vk, ffn, p->n_routes, call.in.is_exact, RF_VK_WIDE);
    rf_vk_routing to = {p->routes,    moe->given.experts ? p->route_weights : 0,     p->sorted, p->batches, p->n_routes,
                        p->n_batches, rf_vk_tile_for(vk, p->n_routes / p->n_experts)};

    start_experts(vk, &call, h, norm);
    rf_vk_barrier(vk);
    if (!call.in.is_exact)
        rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_sort_routes_shader, {ROUTE_THREADS}}, (rf_vk_grid){1, 1, .z = 1}, p,
                       sizeof *p);
    if (moe->shared_gate)
        rf_vk_multiply(vk, (rf_vk_matmul){{moe->shared.down, NULL, moe->shared.scale}, .y = p->shared_out},
                       &call.shared_hidden);
    if (!call.in.is_exact)
        rf_vk_barrier(vk);
    rf_vk_multiply(vk, (rf_vk_matmul){{ffn->gate, moe->gate_bias, 1}, hidden.params.gate, .routing = &to}, &call.in);
    rf_vk_multiply(vk, (rf_vk_matmul){{ffn->up, moe->up_bias, 1}, hidden.params.x, .routing = &to}, &call.in);
    rf_vk_cast_and_multiply(vk, &(rf_vk_matmul){{ffn->down, moe->down_bias, ffn->scale}, p->routed, .routing = &to}, 1,
                            &hidden);

    rf_vk_barrier(vk);
    rf_vk_grid grid = {RF_CEIL_DIV(x.n_cols, 4 * MIX_THREADS), 1, .z = x.n_rows};
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_mix_experts_shader, {MIX_THREADS}}, grid, p, sizeof *p);
    if (moe->given.experts) /* the CPU now computes its share, and the GPU should not wait for that */
        rf_vk_flush(vk);
}

void rf_vk_experts_scratch(const rf_vk *vk, const rf_max_shapes *max, size_t *bytes)
{
    uint32_t T = max->n_rows, n_routes = T * max->n_experts_used;
    if (!max->n_experts)
        return;
    struct rf_vk_experts_params p = {.n_experts = max->n_experts, .n_routes = n_routes};
    p.n_batches = n_routes / vk->tiles[0].rows + max->n_experts;
    bytes[RF_VK_SMALL] = lay_out_routes(&p, T, 0);
    bytes[RF_VK_INPUTS + 2] = bytes[RF_VK_INPUTS];
    bytes[RF_VK_SHARED_WIDE] = 2 * rf_vk_tensor_bytes(T, max->ffn_size);
    bytes[RF_VK_SHARED_HIDDEN] = rf_vk_most_input_bytes(T, 1, max->ffn_size);
    bytes[RF_VK_EXPERT_OUTPUTS] =
        rf_vk_tensor_bytes(n_routes, max->hidden_size) + rf_vk_tensor_bytes(T, max->hidden_size);
}

void rf_vk_add_experts(rf_backend *be)
{
    be->experts = experts;
    be->route = route;
}
