/* linear.c: the operations that multiply by weights, each expressed as a list of matmuls. */
#include <math.h>
#include <string.h>

#include "backend/cpu/matmul.h"

/* norm(x) in the given forms, in the basis of `weight`. */
static rf_input input_from(rf_cpu *cpu, rf_tensor x, rf_norm norm, unsigned forms, const rf_weight *weight)
{
    rf_input in = rf_input_alloc(cpu, x.n_rows, x.n_cols, forms);
    in.rotation = rf_is_rotated(weight) ? &weight->rotation : NULL;
    rf_inputs_fill(cpu, &in, 1, x, norm, NULL);
    return in;
}

/* A weight that shares the first `n_rows` of `weight`. */
static rf_cpu_weight first_rows_of(const rf_weight *weight, int n_rows)
{
    rf_cpu_weight view = *rf_cpu_weight_of(weight);
    view.shape.n_rows = n_rows;
    view.n_strips = RF_CEIL_DIV(n_rows, RF_STRIP);
    return view;
}

static void linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    rf_input inputs[2]; /* plain and rotated, like the next two */
    const rf_weight *readers[2] = {0};
    unsigned forms[2] = {0};
    rf_cpu_matmul matmuls[RF_MAX_PROJECTIONS];
    rf_cpu_weight weights[RF_MAX_PROJECTIONS];
    for (int i = 0; i < n_projections; i++) {
        int basis = rf_is_rotated(to[i].linear.weight);
        weights[i] = first_rows_of(to[i].linear.weight, to[i].out.n_cols);
        matmuls[i] = (rf_cpu_matmul){&inputs[basis], &weights[i].shape, .bias = to[i].linear.bias,
                                     .out = to[i].out.data, .scale = to[i].linear.scale};
        readers[basis] = to[i].linear.weight;
        forms[basis] |= rf_input_form_of(to[i].linear.weight);
    }
    for (int basis = 0; basis < 2; basis++)
        if (readers[basis])
            inputs[basis] = input_from(cpu, x, norm, forms[basis], readers[basis]);
    rf_cpu_multiply(cpu, matmuls, n_projections);
}

static void linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear linear)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    rf_input in = input_from(cpu, h, (rf_norm){0}, rf_input_form_of(linear.weight), linear.weight);
    rf_cpu_matmul matmul = {&in, linear.weight, .bias = linear.bias, .out = x.data, .add = true, .scale = linear.scale};
    rf_cpu_multiply(cpu, &matmul, 1);
}

static unsigned input_forms(const rf_ffn *ffn)
{
    return rf_input_form_of(ffn->gate) | rf_input_form_of(ffn->up);
}

static rf_input alloc_hidden(rf_cpu *cpu, int n_rows, const rf_ffn *ffn)
{
    return rf_input_alloc(cpu, n_rows, ffn->down->n_cols, rf_input_form_of(ffn->down));
}

static rf_tensor alloc_tensor(rf_cpu *cpu, int n_rows, int n_cols)
{
    return (rf_tensor){rf_cpu_bump(cpu, (size_t)n_rows * n_cols, sizeof(float)), n_rows, n_cols};
}

/* The input of an FFN's down projection. A rotation mixes the results of many strips, so it has to wait for all. */
static rf_input run_gate_and_up(rf_cpu *cpu, const rf_input *in, const rf_ffn *ffn)
{
    rf_cpu_matmul matmul = {in, ffn->up, ffn->gate, .activation = ffn->activation};
    if (rf_is_rotated(ffn->down)) {
        rf_tensor product = alloc_tensor(cpu, in->n_rows, ffn->down->n_cols);
        matmul.out = product.data;
        rf_cpu_multiply(cpu, &matmul, 1);
        return input_from(cpu, product, (rf_norm){0}, rf_input_form_of(ffn->down), ffn->down);
    }
    rf_input hidden = alloc_hidden(cpu, in->n_rows, ffn);
    matmul.hidden = &hidden;
    rf_cpu_multiply(cpu, &matmul, 1);
    return hidden;
}

static void feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    rf_input in = input_from(cpu, h, norm, input_forms(ffn), ffn->up), hidden = run_gate_and_up(cpu, &in, ffn);
    rf_cpu_multiply(
        cpu, &(rf_cpu_matmul){&hidden, ffn->down, .out = x.data, .add = !ffn->overwrite, .scale = ffn->scale}, 1);
}

/* The assignment of a row to an expert. Assignments are sorted by expert into slots, with the shared expert's last.
 * One whose weight is 0 has no slot. */
typedef struct {
    int expert, slot;
    float weight;
} assignment;

typedef struct {
    const rf_row_kernels *kernels;
    const rf_moe *moe;
    rf_tensor x, h;
    rf_tensor logits;        /* [T, E] */
    float *shared_logit;     /* [T] */
    assignment *assignments; /* [T, n_used] */
    rf_tensor results;       /* [T (n_used + 1), D], by slot */
} moe_job;

/* Picks a row's top-k experts. Renormalising cancels the softmax denominator, so that needs only the chosen logits. */
static void route_row(void *context, int row, int thread)
{
    (void)thread;
    const moe_job *m = context;
    const float *logits = rf_cpu_row(m->logits, row);
    int n_used = m->moe->n_used;
    assignment *best = m->assignments + (size_t)row * n_used;
    for (int e = 0; e < m->logits.n_cols; e++) {
        int place = RF_MIN(e, n_used);
        for (; place > 0 && logits[e] > logits[best[place - 1].expert]; place--)
            if (place < n_used)
                best[place] = best[place - 1];
        if (place < n_used)
            best[place].expert = e;
    }
    float total = 0;
    for (int i = 0; i < n_used; i++) {
        best[i].weight = expf(logits[best[i].expert] - logits[best[0].expert]);
        total += best[i].weight;
    }
    if (m->moe->unnormalised) {
        total = 0;
        for (int e = 0; e < m->logits.n_cols; e++)
            total += expf(logits[e] - logits[best[0].expert]);
    }
    for (int i = 0; i < n_used; i++)
        best[i].weight /= total;
    for (int i = 0; m->moe->expert_scales && i < n_used; i++)
        best[i].weight *= m->moe->expert_scales[best[i].expert];
}

/* Gives each assignment a slot, records each slot's row in `source_rows`, and counts each expert's rows. */
static void sort_assignments(const moe_job *m, int *source_rows, int *counts)
{
    int n_used = m->moe->n_used, n_assignments = m->x.n_rows * n_used, next_slot[RF_MAX_EXPERTS];
    for (int i = 0; i < n_assignments; i++)
        counts[m->assignments[i].expert] += m->assignments[i].weight != 0;
    for (int e = 0, slot = 0; e < m->moe->routed.gate->n_stack; slot += counts[e++])
        next_slot[e] = slot;
    for (int i = 0; i < n_assignments; i++) {
        if (m->assignments[i].weight == 0)
            continue;
        m->assignments[i].slot = next_slot[m->assignments[i].expert]++;
        source_rows[m->assignments[i].slot] = i / n_used;
    }
}

static const float *bias_of(const float *biases, int expert, const rf_weight *weight)
{
    return biases ? biases + (size_t)expert * weight->n_rows : NULL;
}

/* Runs each routed expert on its assigned rows, and any shared expert on `all`. */
static void run_experts(rf_cpu *cpu, const moe_job *m, const rf_input *all, rf_norm norm)
{
    int n_experts = m->moe->routed.gate->n_stack, counts[RF_MAX_EXPERTS + 1] = {0};
    int *source_rows = rf_cpu_bump(cpu, (size_t)m->x.n_rows * m->moe->n_used, sizeof *source_rows);
    rf_input *inputs = rf_cpu_bump(cpu, n_experts + 1, sizeof *inputs);
    rf_input *hidden = rf_cpu_bump(cpu, n_experts + 1, sizeof *hidden);
    rf_cpu_matmul *ups = rf_cpu_bump(cpu, n_experts + 1, sizeof *ups);
    rf_cpu_matmul *downs = rf_cpu_bump(cpu, n_experts + 1, sizeof *downs);
    if (rf_cpu_failed(cpu))
        return;
    sort_assignments(m, source_rows, counts);
    counts[n_experts] = m->moe->shared_gate ? m->x.n_rows : 0;

    int n = 0, n_routed = 0;
    for (int e = 0, slot = 0; e <= n_experts; slot += counts[e++]) {
        if (counts[e] == 0)
            continue;
        bool is_shared = e == n_experts;
        const rf_ffn *ffn = is_shared ? &m->moe->shared : &m->moe->routed;
        int matrix = is_shared ? 0 : e;
        if (is_shared)
            slot = m->x.n_rows * m->moe->n_used;
        inputs[n] = is_shared ? *all : rf_input_alloc(cpu, counts[e], m->x.n_cols, input_forms(ffn));
        hidden[n] = alloc_hidden(cpu, counts[e], ffn);
        ups[n] = (rf_cpu_matmul){
            &inputs[n], ffn->up, ffn->gate, matrix, .hidden = &hidden[n], .activation = ffn->activation};
        downs[n] = (rf_cpu_matmul){&hidden[n], ffn->down, .matrix = matrix, .out = rf_cpu_row(m->results, slot),
                                   .scale = ffn->scale};
        if (!is_shared) {
            ups[n].gate_bias = bias_of(m->moe->gate_bias, e, ffn->gate);
            ups[n].bias = bias_of(m->moe->up_bias, e, ffn->up);
            downs[n].bias = bias_of(m->moe->down_bias, e, ffn->down);
            n_routed++;
        }
        n++;
    }
    rf_inputs_fill(cpu, inputs, n_routed, m->h, norm, source_rows);
    rf_cpu_multiply(cpu, ups, n);
    rf_cpu_multiply(cpu, downs, n);
}

static void combine_row(void *context, int row, int thread)
{
    (void)thread;
    const moe_job *m = context;
    int n_used = m->moe->n_used;
    float *x = rf_cpu_row(m->x, row);
    if (m->moe->overwrite)
        memset(x, 0, m->x.n_cols * sizeof *x);
    for (int i = 0; i < n_used; i++) {
        assignment v = m->assignments[(size_t)row * n_used + i];
        if (v.weight != 0)
            m->kernels->axpby(x, 1, rf_cpu_row(m->results, v.slot), v.weight, m->x.n_cols);
    }
    if (!m->moe->shared_gate)
        return;
    float weight = 1 / (1 + expf(-m->shared_logit[row]));
    m->kernels->axpby(x, 1, rf_cpu_row(m->results, m->x.n_rows * n_used + row), weight, m->x.n_cols);
}

/* Fills in the job's assignments and the shared expert's logits. Returns the input of the shared expert. */
static rf_input assign_rows(rf_cpu *cpu, moe_job *m, rf_norm norm)
{
    const rf_moe *moe = m->moe;
    int n_rows = m->h.n_rows, n_routers = 0;
    bool is_given = moe->given.experts != NULL;
    unsigned forms = 0;
    rf_input all = {0};
    rf_cpu_matmul routers[2];
    m->assignments = rf_cpu_bump(cpu, (size_t)n_rows * moe->n_used, sizeof *m->assignments);
    if (!is_given) {
        m->logits = alloc_tensor(cpu, n_rows, moe->router->n_rows);
        routers[n_routers++] = (rf_cpu_matmul){&all, moe->router, .bias = moe->router_bias, .out = m->logits.data,
                                               .scale = moe->router_scale};
        forms |= rf_input_form_of(moe->router);
    }
    if (moe->shared_gate) {
        m->shared_logit = rf_cpu_bump(cpu, n_rows, sizeof *m->shared_logit);
        routers[n_routers++] = (rf_cpu_matmul){&all, moe->shared_gate, .out = m->shared_logit};
        forms |= rf_input_form_of(moe->shared_gate) | input_forms(&moe->shared);
    }
    if (n_routers) {
        all = input_from(cpu, m->h, rf_router_norm(moe, norm), forms, routers[0].weight);
        rf_cpu_multiply(cpu, routers, n_routers);
    }
    if (rf_cpu_failed(cpu))
        return all;
    if (!is_given)
        rf_pool_run(cpu->pool, n_rows, route_row, m);
    for (int i = 0; is_given && i < n_rows * moe->n_used; i++)
        m->assignments[i] = (assignment){moe->given.experts[i], .weight = moe->given.factors[i]};
    return all;
}

static void route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    moe_job m = {.moe = moe, .h = h};
    assign_rows(cpu, &m, norm);
    for (int i = 0; !rf_cpu_failed(cpu) && i < h.n_rows * moe->n_used; i++) {
        out.experts[i] = m.assignments[i].expert;
        out.factors[i] = m.assignments[i].weight;
    }
}

static void experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    moe_job m = {.kernels = cpu->isa->rows, .moe = moe, .x = x, .h = h};
    m.results = alloc_tensor(cpu, x.n_rows * (moe->n_used + 1), x.n_cols);
    rf_input all = assign_rows(cpu, &m, norm);
    run_experts(cpu, &m, &all, norm);
    if (!rf_cpu_failed(cpu))
        rf_pool_run(cpu->pool, x.n_rows, combine_row, &m);
}

size_t rf_cpu_linear_bytes(const rf_max_shapes *max_shapes)
{
    int n_rows = max_shapes->n_rows, n_assignments = n_rows * max_shapes->n_experts_used;
    size_t dense = rf_input_bytes(n_rows, max_shapes->hidden_size) + rf_input_bytes(n_rows, max_shapes->ffn_size);
    if (max_shapes->has_rotations)
        dense += (size_t)n_rows * RF_MAX(max_shapes->hidden_size, max_shapes->ffn_size) * sizeof(float);
    if (max_shapes->n_experts == 0)
        return dense;
    size_t n_floats =
        (size_t)(n_assignments + n_rows) * max_shapes->hidden_size + (size_t)n_rows * (max_shapes->n_experts + 1);
    return dense + rf_input_bytes(n_assignments, max_shapes->hidden_size) +
           rf_input_bytes(n_assignments, max_shapes->expert_size) + n_floats * sizeof(float) +
           n_assignments * (sizeof(assignment) + sizeof(int));
}

void rf_cpu_add_linear(rf_backend *be)
{
    be->linear = linear;
    be->linear_add = linear_add;
    be->feed_forward = feed_forward;
    be->experts = experts;
    be->route = route;
}
