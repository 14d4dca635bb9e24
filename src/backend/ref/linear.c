/* linear.c: the scalar back end's weights, and the operations that multiply by them. */
#include "backend/ref/ref.h"
#include "backend/rotation.h"
#include "base/memory.h"

typedef struct {
    rf_weight shape;
    float values[];
} weight;

static size_t count_values(const rf_matrix *matrix)
{
    return (size_t)matrix->n_stack * matrix->n_rows * matrix->n_cols;
}

static size_t weight_bytes(rf_backend *be, const rf_matrix *matrix)
{
    (void)be;
    return sizeof(weight) + count_values(matrix) * sizeof(float);
}

/* row = R^T row, which makes it a row of the true matrix. */
static void unrotate(float *row, int n_cols, const rf_rotation *rotation)
{
    float *x = memcpy(rf_ref_scratch(n_cols), row, n_cols * sizeof *row);
    for (int gap = 1; gap < rotation->block_size; gap *= 2)
        for (int i = 0; i < n_cols; i++)
            if (!(i & gap)) {
                float a = x[i], b = x[i + gap];
                x[i] = (a + b) * (float)M_SQRT1_2;
                x[i + gap] = (a - b) * (float)M_SQRT1_2;
            }
    for (int i = 0; i < n_cols; i++)
        row[rf_rotation_source(rotation, n_cols, i)] = rf_rotation_signs(rotation, i) & 1 ? -x[i] : x[i];
    free(x);
}

static rf_weight *weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    weight *w = rf_alloc(1, weight_bytes(be, matrix), err);
    if (!w)
        return NULL;
    w->shape = rf_weight_of(matrix);
    rf_type_get(matrix->type)->decode(w->values, matrix->data, count_values(matrix));
    for (size_t i = 0; matrix->scales && i < count_values(matrix); i++)
        w->values[i] *= matrix->scales[i / matrix->n_cols / matrix->n_rows];
    for (size_t i = 0; rf_is_rotated(&w->shape) && i < count_values(matrix); i += matrix->n_cols)
        unrotate(w->values + i, matrix->n_cols, &matrix->rotation);
    return &w->shape;
}

static void weight_free(rf_backend *be, rf_weight *w)
{
    (void)be;
    free(w);
}

static const float *weight_row(const rf_weight *w, int expert, int row)
{
    return ((const weight *)w)->values + ((size_t)expert * w->n_rows + row) * w->n_cols;
}

/* y += scale W[expert] x */
static void multiply_add(float *y, float scale, const rf_weight *w, int expert, const float *x)
{
    for (int n = 0; n < w->n_rows; n++)
        y[n] += scale * rf_ref_dot(weight_row(w, expert, n), x, w->n_cols);
}

/* y += linear(x), for the first `n_outputs`. */
static void add_matvec(float *y, int n_outputs, rf_linear linear, const float *x)
{
    float scale = rf_scale_or_one(linear.scale);
    for (int n = 0; n < n_outputs; n++) {
        y[n] += scale * rf_ref_dot(weight_row(linear.weight, 0, n), x, linear.weight->n_cols);
        if (linear.bias)
            y[n] += scale * linear.bias[n];
    }
}

static float gated_product(rf_activation activation, float gate, float up)
{
    if (activation == RF_CLAMPED_SWIGLU) {
        gate = fminf(gate, RF_SWIGLU_LIMIT);
        up = fmaxf(fminf(up, RF_SWIGLU_LIMIT), -RF_SWIGLU_LIMIT);
        return gate * rf_ref_sigmoid(RF_SWIGLU_ALPHA * gate) * (up + 1);
    }
    return up * (activation == RF_GELU_TANH ? rf_ref_gelu_tanh(gate) : rf_ref_silu(gate));
}

/* y += scale biases[expert], for biases [E, n] that may be NULL. */
static void add_bias(float *y, float scale, const float *biases, int expert, int n)
{
    for (int i = 0; biases && i < n; i++)
        y[i] += scale * biases[(size_t)expert * n + i];
}

/* y += scale ffn[expert](h). For a routed expert, `moe` gives the biases; otherwise it is NULL. */
static void ffn_add(float *y, float scale, const rf_ffn *ffn, const rf_moe *moe, int expert, const float *h)
{
    int ffn_size = ffn->gate->n_rows;
    float *gate = rf_ref_scratch(ffn_size), *up = rf_ref_scratch(ffn_size);
    scale *= rf_scale_or_one(ffn->scale);
    if (moe) {
        add_bias(gate, 1, moe->gate_bias, expert, ffn_size);
        add_bias(up, 1, moe->up_bias, expert, ffn_size);
        add_bias(y, scale, moe->down_bias, expert, ffn->down->n_rows);
    }
    multiply_add(gate, 1, ffn->gate, expert, h);
    multiply_add(up, 1, ffn->up, expert, h);
    for (int i = 0; i < ffn_size; i++)
        up[i] = gated_product(ffn->activation, gate[i], up[i]);
    multiply_add(y, scale, ffn->down, expert, up);
    free(gate);
    free(up);
}

/* One row's choices. */
static void choose_experts(rf_expert_choices out, const rf_moe *moe, const float *router_input)
{
    int n_experts = moe->router->n_rows;
    float p[RF_MAX_EXPERTS] = {0}, total = 0;
    add_matvec(p, n_experts, (rf_linear){.weight = moe->router, .bias = moe->router_bias, .scale = moe->router_scale},
               router_input);
    rf_ref_softmax(p, n_experts);
    for (int i = 0; i < moe->n_used; i++) {
        int best = 0;
        for (int e = 1; e < n_experts; e++)
            if (p[e] > p[best])
                best = e;
        out.experts[i] = best;
        out.factors[i] = p[best];
        total += p[best];
        p[best] = -1;
    }
    for (int i = 0; i < moe->n_used; i++) {
        if (!moe->unnormalised)
            out.factors[i] /= total;
        if (moe->expert_scales)
            out.factors[i] *= moe->expert_scales[out.experts[i]];
    }
}

static rf_expert_choices choices_of_row(rf_expert_choices all, const rf_moe *moe, size_t row)
{
    return (rf_expert_choices){all.experts + row * moe->n_used, all.factors + row * moe->n_used};
}

static void moe_add(float *y, const rf_moe *moe, int row, const float *h, const float *router_input)
{
    rf_expert_choices chosen = {(int32_t[RF_MAX_EXPERTS_USED]){0}, (float[RF_MAX_EXPERTS_USED]){0}};
    if (moe->given.experts)
        chosen = choices_of_row(moe->given, moe, row);
    else
        choose_experts(chosen, moe, router_input);
    for (int i = 0; i < moe->n_used; i++)
        ffn_add(y, chosen.factors[i], &moe->routed, moe, chosen.experts[i], h);
    if (!moe->shared_gate)
        return;
    float shared_gate = rf_ref_dot(weight_row(moe->shared_gate, 0, 0), router_input, moe->shared_gate->n_cols);
    ffn_add(y, rf_ref_sigmoid(shared_gate), &moe->shared, NULL, 0, h);
}

static void embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    (void)be;
    for (int t = 0; t < out.n_rows; t++)
        for (int i = 0; i < out.n_cols; i++)
            rf_ref_row(out, t)[i] = scale * weight_row(table, 0, ids[t])[i];
}

static void linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    (void)be;
    float *h = rf_ref_scratch(x.n_cols);
    for (int t = 0; t < x.n_rows; t++) {
        rf_ref_norm(h, rf_ref_row(x, t), x.n_cols, norm);
        for (int i = 0; i < n_projections; i++) {
            memset(rf_ref_row(to[i].out, t), 0, to[i].out.n_cols * sizeof(float));
            add_matvec(rf_ref_row(to[i].out, t), to[i].out.n_cols, to[i].linear, h);
        }
    }
    free(h);
}

static void linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear linear)
{
    (void)be;
    for (int t = 0; t < x.n_rows; t++)
        add_matvec(rf_ref_row(x, t), x.n_cols, linear, rf_ref_row(h, t));
}

static void feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    (void)be;
    float *normed = rf_ref_scratch(h.n_cols);
    for (int t = 0; t < x.n_rows; t++) {
        rf_ref_norm(normed, rf_ref_row(h, t), h.n_cols, norm);
        if (ffn->overwrite)
            memset(rf_ref_row(x, t), 0, x.n_cols * sizeof(float));
        ffn_add(rf_ref_row(x, t), 1, ffn, NULL, 0, normed);
    }
    free(normed);
}

static void experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    (void)be;
    float *normed = rf_ref_scratch(h.n_cols), *router_input = rf_ref_scratch(h.n_cols);
    for (int t = 0; t < x.n_rows; t++) {
        rf_ref_norm(normed, rf_ref_row(h, t), h.n_cols, norm);
        rf_ref_norm(router_input, rf_ref_row(h, t), h.n_cols, rf_router_norm(moe, norm));
        if (moe->overwrite)
            memset(rf_ref_row(x, t), 0, x.n_cols * sizeof(float));
        moe_add(rf_ref_row(x, t), moe, t, normed, router_input);
    }
    free(normed);
    free(router_input);
}

static void route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    (void)be;
    float *router_input = rf_ref_scratch(h.n_cols);
    for (int t = 0; t < h.n_rows; t++) {
        rf_ref_norm(router_input, rf_ref_row(h, t), h.n_cols, rf_router_norm(moe, norm));
        choose_experts(choices_of_row(out, moe, t), moe, router_input);
    }
    free(router_input);
}

void rf_ref_add_linear(rf_backend *be)
{
    be->weight_load = weight_load;
    be->weight_free = weight_free;
    be->weight_bytes = weight_bytes;
    be->embed = embed;
    be->linear = linear;
    be->linear_add = linear_add;
    be->feed_forward = feed_forward;
    be->experts = experts;
    be->route = route;
}
