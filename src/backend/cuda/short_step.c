/* short_step.c: the operations of linear.c for steps of up to RF_EXACT_ROWS rows, as a few fused GEMVs (gemv.h). */
#include "backend/cuda/gemv.h"
#include "backend/cuda/linear.h"

/* The scratch of an input that is rotated: two copies in f16, and their scales. */
static size_t rotation_bytes(int n_rows, int n_cols)
{
    return (size_t)n_rows * (2 * RF_ROUND_UP(n_cols, RF_TILE_COLS) * sizeof(uint16_t) + sizeof(float));
}

static rf_matmul_output output_of(const rf_weight *weight, const float *bias, float scale)
{
    rf_matmul_output output = {.bias = bias, .scale = rf_scale_or_one(scale)};
    if (weight)
        output.weight = *rf_gpu_weight_of(weight);
    return output;
}

/* A rotation mixes a row's tiles, so it needs kernels of its own before the GEMV. */
static void cast_if_rotated(rf_gpu *gpu, rf_gemv *gemv, uint16_t *scratch)
{
    rf_gpu_matmul *matmul = &gemv->matmul;
    const rf_rotation *rotation = NULL;
    for (int i = 0; i < matmul->n_outputs; i++)
        if (rf_is_rotated(&matmul->outputs[i].weight.shape))
            rotation = &matmul->outputs[i].weight.shape.rotation;
    if (!rotation)
        return;
    rf_f16_activations *x = &matmul->x;
    *x = (rf_f16_activations){.data = scratch, .n_rows = gemv->x.n_rows, .n_cols = gemv->x.n_cols};
    x->pitch = RF_ROUND_UP(x->n_cols, RF_TILE_COLS);
    x->rotated = x->data + (size_t)x->n_rows * x->pitch;
    x->scales = (float *)(x->rotated + (size_t)x->n_rows * x->pitch);
    rf_gpu_cast(gpu, *x, false, gemv->x, gemv->norm, NULL);
    rf_gpu_rotate(gpu, *x, *rotation);
    gemv->norm = (rf_norm){0};
}

/* The first output's results go to `out`. `scratch` has rotation_bytes. */
static void run(rf_gpu *gpu, rf_gemv *gemv, rf_tensor out, void *scratch)
{
    gemv->matmul.outputs[0].out = out.data;
    gemv->matmul.outputs[0].pitch = out.n_cols;
    cast_if_rotated(gpu, gemv, scratch);
    rf_gpu_fused_gemv(gpu, gemv);
}

void rf_short_linear(rf_gpu *gpu, const rf_projection *to, int n_projections, bool adds, rf_tensor x, rf_norm norm)
{
    rf_gemv gemv = {.matmul = {.mode = adds ? RF_ADD : RF_STORE, .n_outputs = n_projections}, .x = x, .norm = norm};
    for (int i = 0; i < n_projections; i++) {
        gemv.matmul.outputs[i] = output_of(NULL, to[i].linear.bias, to[i].linear.scale);
        gemv.matmul.outputs[i].weight = rf_gpu_first_rows(to[i].linear.weight, to[i].out.n_cols);
        gemv.matmul.outputs[i].out = to[i].out.data;
        gemv.matmul.outputs[i].pitch = to[i].out.n_cols;
    }
    void *workspace = rf_gpu_workspace(gpu, rotation_bytes(x.n_rows, x.n_cols));
    if (workspace)
        run(gpu, &gemv, to[0].out, workspace);
}

/* Offsets in the workspace of an FFN, dense or routed. */
typedef struct {
    size_t hidden, logits, experts, expert_weights, bytes;
    int n_hidden;
} ffn_layout;

static ffn_layout lay_out(const rf_max_shapes *size)
{
    size_t n_rows = size->n_rows, n_used = size->n_experts_used;
    ffn_layout at = {.n_hidden = size->n_experts_used * size->expert_size + size->ffn_size};
    rf_gpu_bump(&at.bytes, rotation_bytes(size->n_rows, RF_MAX(size->hidden_size, size->ffn_size)));
    at.hidden = rf_gpu_bump(&at.bytes, n_rows * at.n_hidden * sizeof(float));
    at.logits = rf_gpu_bump(&at.bytes, n_rows * (size->n_experts + 1) * sizeof(float));
    at.experts = rf_gpu_bump(&at.bytes, n_rows * n_used * sizeof(int));
    at.expert_weights = rf_gpu_bump(&at.bytes, n_rows * n_used * sizeof(float));
    return at;
}

void rf_short_feed_forward(rf_gpu *gpu, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    ffn_layout at = lay_out(&(rf_max_shapes){x.n_rows, .hidden_size = h.n_cols, .ffn_size = ffn->gate->n_rows});
    char *workspace = rf_gpu_workspace(gpu, at.bytes);
    if (!workspace)
        return;
    rf_tensor hidden = {(float *)(workspace + at.hidden), x.n_rows, at.n_hidden};
    rf_gemv in = {.kind = RF_GEMV_GATED, .activation = ffn->activation, .x = h, .norm = norm};
    in.matmul = (rf_gpu_matmul){
        .mode = RF_STORE, .n_outputs = 2, .outputs = {output_of(ffn->gate, NULL, 1), output_of(ffn->up, NULL, 1)}};
    run(gpu, &in, hidden, workspace);

    rf_gemv down = {.kind = RF_GEMV_PLAIN, .x = hidden};
    down.matmul = (rf_gpu_matmul){.mode = ffn->overwrite ? RF_STORE : RF_ADD,
                                  .n_outputs = 1,
                                  .outputs = {output_of(ffn->down, NULL, ffn->scale)}};
    run(gpu, &down, x, workspace);
}

void rf_short_experts(rf_gpu *gpu, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    const rf_ffn *routed = &moe->routed, *shared = moe->shared_gate ? &moe->shared : &(rf_ffn){0};
    ffn_layout at = lay_out(&(rf_max_shapes){.n_rows = x.n_rows,
                                             .hidden_size = h.n_cols,
                                             .ffn_size = shared->gate ? shared->gate->n_rows : 0,
                                             .n_experts = moe->router->n_rows,
                                             .n_experts_used = moe->n_used,
                                             .expert_size = routed->gate->n_rows});
    char *workspace = rf_gpu_workspace(gpu, at.bytes);
    if (!workspace)
        return;
    float *logits = (float *)(workspace + at.logits);
    rf_gpu_short_router(gpu, logits, h, norm, moe);

    rf_gemv gemv = {.kind = RF_GEMV_GATED, .x = h, .norm = norm};
    gemv.activation = shared->activation;
    gemv.routed_activation = routed->activation;
    gemv.routes = (rf_gemv_routes){.n_experts = moe->router->n_rows,
                                   .n_used = moe->n_used,
                                   .is_given = moe->given.experts,
                                   .unnormalised = moe->unnormalised,
                                   .expert_scales = moe->expert_scales,
                                   .logits = logits};
    gemv.routes.experts = moe->given.experts ? moe->given.experts : (int *)(workspace + at.experts);
    gemv.routes.expert_weights = moe->given.experts ? moe->given.factors : (float *)(workspace + at.expert_weights);
    gemv.matmul = (rf_gpu_matmul){.mode = RF_STORE,
                                  .n_outputs = 4,
                                  .outputs = {output_of(shared->gate, NULL, 1), output_of(shared->up, NULL, 1),
                                              output_of(routed->gate, moe->gate_bias, 1),
                                              output_of(routed->up, moe->up_bias, 1)}};
    rf_tensor hidden = {(float *)(workspace + at.hidden), x.n_rows, at.n_hidden};
    run(gpu, &gemv, hidden, workspace);

    gemv = (rf_gemv){.kind = RF_GEMV_COMBINED, .routes = gemv.routes, .x = hidden};
    gemv.matmul = (rf_gpu_matmul){.mode = moe->overwrite ? RF_STORE : RF_ADD,
                                  .n_outputs = 2,
                                  .outputs = {output_of(shared->down, NULL, shared->scale),
                                              output_of(routed->down, moe->down_bias, routed->scale)}};
    run(gpu, &gemv, x, workspace);
}

size_t rf_short_step_workspace(const rf_max_shapes *max_shapes)
{
    rf_max_shapes size = *max_shapes;
    size.n_rows = RF_EXACT_ROWS;
    return lay_out(&size).bytes;
}
