#include "backend/cuda/matmul_plan.h"

#include "backend/cuda/gemv.h"

/* Dequantising for cuBLASLt costs four bytes of traffic per weight, so short steps multiply directly from the tiles. */
enum {
    MAX_TILED_ROWS = 128,       /* up to here the tiled kernel, if the matrix is tall enough to fill the GPU */
    MIN_HOPPER_INT8_ROWS = 512, /* with fewer, Hopper is as fast in f16 */
};

void *rf_bump_array(rf_bump_allocator *allocator, size_t count, size_t item_bytes)
{
    size_t offset = rf_gpu_bump(&allocator->bytes, count * item_bytes);
    return allocator->memory ? allocator->memory + offset : NULL;
}

bool rf_needs_second_pass(rf_gpu *gpu, rf_bump_allocator *allocator)
{
    if (allocator->memory)
        return false;
    *allocator = (rf_bump_allocator){rf_gpu_workspace(gpu, allocator->bytes), 0};
    return allocator->memory;
}

rf_f16_activations rf_bump_activations(rf_bump_allocator *allocator, int n_rows, int n_cols)
{
    int pitch = RF_ROUND_UP(n_cols, RF_TILE_COLS);
    rf_f16_activations halves = {.n_rows = n_rows, .n_cols = n_cols, .pitch = pitch};
    halves.data = rf_bump_array(allocator, (size_t)n_rows * pitch, sizeof *halves.data);
    halves.scales = rf_bump_array(allocator, n_rows, sizeof *halves.scales);
    halves.column_factors = rf_bump_array(allocator, (size_t)2 * pitch, sizeof *halves.column_factors);
    return halves;
}

void rf_bump_rotated(rf_bump_allocator *allocator, rf_f16_activations *x, bool is_needed)
{
    if (is_needed)
        x->rotated = rf_bump_array(allocator, (size_t)x->n_rows * x->pitch, sizeof *x->rotated);
}

void *rf_bump_blas_scratch(rf_bump_allocator *allocator, int n_rows, size_t n_padded_values)
{
    return rf_bump_array(allocator, n_rows > RF_MAX_GEMV_ROWS, rf_blas_scratch_bytes(n_padded_values));
}

size_t rf_padded_values(int n_rows, int n_cols)
{
    return (size_t)RF_ROUND_UP(n_rows, RF_INT8_TILE_OUTPUTS) * RF_ROUND_UP(n_cols, RF_TILE_COLS);
}

rf_matmul_output rf_output_of(rf_linear linear, void *out, rf_output_mode mode)
{
    int n_cols = linear.weight->n_rows;
    return (rf_matmul_output){
        .weight = *rf_gpu_weight_of(linear.weight),
        .bias = linear.bias,
        .out = out,
        .pitch = mode == RF_STORE_F16 ? rf_f16_pitch(n_cols) : n_cols,
        .scale = rf_scale_or_one(linear.scale),
    };
}

void rf_choose_form(rf_gpu *gpu, rf_gpu_matmul *matmul, bool may_be_int8)
{
    rf_f16_activations *x = &matmul->x;
    for (int i = 0; i < matmul->n_outputs; i++)
        may_be_int8 = may_be_int8 && rf_gpu_int8_supports(matmul, &matmul->outputs[i]);
    bool is_hopper = x->n_rows > RF_MAX_GEMV_ROWS && rf_gpu_has_wgmma(gpu);
    bool is_forced = gpu->be.approximations.precision == RF_PRECISION_INT8;
    if (may_be_int8 && (is_forced || !is_hopper || x->n_rows >= MIN_HOPPER_INT8_ROWS))
        x->form = RF_FORM_INT8;
    else if (is_hopper && x->n_rows <= RF_WGMMA_GROUP_ROWS && !x->rotated)
        x->form = RF_FORM_WGMMA;
    else
        x->form = RF_FORM_F16;
}

rf_f16_activations rf_first_form(const rf_gpu_matmul *matmul)
{
    rf_f16_activations x = matmul->x;
    if (x.rotated)
        x.form = RF_FORM_F16;
    return x;
}

/* Points each output at the activations in its weight's basis, and rotates them if any needs that. */
static void choose_bases(rf_gpu *gpu, rf_gpu_matmul *matmul)
{
    const rf_rotation *rotation = NULL;
    for (rf_matmul_output *output = matmul->outputs; output < matmul->outputs + matmul->n_outputs; output++) {
        output->x = matmul->x.data;
        if (rf_is_rotated(&output->weight.shape)) {
            output->x = matmul->x.rotated;
            rotation = &output->weight.shape.rotation;
        }
    }
    if (rotation)
        rf_gpu_rotate(gpu, matmul->x, *rotation);
}

static void multiply_f16(rf_gpu *gpu, const rf_gpu_matmul *matmul, void *blas_scratch)
{
    int n_rows = matmul->x.n_rows;
    bool routed = matmul->routing.n_pairs;
    bool tiled = routed || (n_rows > RF_GROUP_ROWS / 2 && n_rows <= MAX_TILED_ROWS && rf_gpu_tiled_fills(gpu, matmul));
    if (!tiled && n_rows <= RF_MAX_GEMV_ROWS) {
        rf_gpu_gemv(gpu, matmul);
        return;
    }
    rf_gpu_matmul rest = *matmul;
    rest.n_outputs = 0;
    for (int i = 0; i < matmul->n_outputs; i++)
        if (!tiled && rf_blas_supports(gpu, matmul, &matmul->outputs[i]))
            rf_blas_matmul(gpu, matmul, &matmul->outputs[i], blas_scratch);
        else
            rest.outputs[rest.n_outputs++] = matmul->outputs[i];
    rf_gpu_matmul_tiled(gpu, &rest);
}

/* The int8 rows replace the f16 ones, so the outputs that are not rotated, which are small, go first and in f16. */
static void multiply_rotated_int8(rf_gpu *gpu, const rf_gpu_matmul *matmul, void *blas_scratch)
{
    rf_gpu_matmul plain = *matmul, rotated = *matmul;
    plain.n_outputs = rotated.n_outputs = 0;
    for (int i = 0; i < matmul->n_outputs; i++) {
        rf_gpu_matmul *part = rf_is_rotated(&matmul->outputs[i].weight.shape) ? &rotated : &plain;
        part->outputs[part->n_outputs++] = matmul->outputs[i];
    }
    if (plain.n_outputs)
        multiply_f16(gpu, &plain, blas_scratch);
    rf_gpu_cast_rotated(gpu, matmul->x);
    rf_gpu_matmul_int8(gpu, &rotated, blas_scratch);
}

void rf_multiply(rf_gpu *gpu, rf_gpu_matmul *matmul, void *blas_scratch)
{
    choose_bases(gpu, matmul);
    if (matmul->x.form == RF_FORM_F16)
        multiply_f16(gpu, matmul, blas_scratch);
    else if (matmul->x.form == RF_FORM_WGMMA)
        rf_gpu_matmul_tiled_hopper(gpu, matmul);
    else if (matmul->routing.n_pairs)
        rf_gpu_experts_int8(gpu, matmul);
    else if (matmul->x.rotated)
        multiply_rotated_int8(gpu, matmul, blas_scratch);
    else
        rf_gpu_matmul_int8(gpu, matmul, blas_scratch);
}
