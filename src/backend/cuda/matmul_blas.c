/* matmul_blas.c: the matmul for long steps. Weights are dequantised to f16 once, and cuBLASLt multiplies them. */
#include "backend/cuda/blas.h"
#include "backend/cuda/matmul.h"

enum {
    SLICE_VALUES = RF_SLICE_BYTES / sizeof(uint16_t),
    MIN_OUTPUTS = 128, /* smaller matrices are not worth two launches each */
};

size_t rf_blas_scratch_bytes(size_t n_padded_values)
{
    return RF_BLAS_WORKSPACE_BYTES + RF_MIN(n_padded_values, (size_t)SLICE_VALUES) * sizeof(uint16_t);
}

static int count_slice_rows(const rf_gpu_matmul *matmul)
{
    return SLICE_VALUES / matmul->x.pitch / 256 * 256;
}

/* The GEMM for the slice of the weight that starts at row `first`. */
static rf_gemm_shape shape_of(const rf_gpu_matmul *matmul, const rf_matmul_output *output, int first)
{
    const rf_f16_activations *x = &matmul->x;
    float scale = output->weight.first_scale * (matmul->mode == RF_STORE_F16 ? 1 : output->scale);
    return (rf_gemm_shape){
        .n_rows = x->n_rows,
        .n_outputs = RF_MIN(output->pitch - first, count_slice_rows(matmul)),
        .n_inputs = x->pitch,
        .out_pitch = output->pitch,
        .out_is_half = matmul->mode == RF_STORE_F16,
        .accumulate = matmul->mode == RF_ADD,
        .alpha = scale,
    };
}

bool rf_blas_supports(rf_gpu *gpu, const rf_gpu_matmul *matmul, const rf_matmul_output *output)
{
    bool supported = gpu->blas && count_slice_rows(matmul) && output->pitch >= MIN_OUTPUTS && output->pitch % 8 == 0 &&
                     (uintptr_t)output->out % 16 == 0;
    for (int first = 0; supported && first < output->pitch; first += count_slice_rows(matmul)) {
        rf_gemm_shape shape = shape_of(matmul, output, first);
        supported = rf_blas_accepts(gpu->blas, &shape);
    }
    return supported;
}

void rf_blas_matmul(rf_gpu *gpu, const rf_gpu_matmul *matmul, const rf_matmul_output *output, void *scratch)
{
    /* cuBLASLt cannot scale by row, so the accumulator is first divided by each row's scale. */
    if (matmul->mode == RF_ADD)
        rf_gpu_rescale(gpu, &matmul->x, output, true);
    void *slice = (char *)scratch + RF_BLAS_WORKSPACE_BYTES;
    for (int first = 0; first < output->pitch; first += count_slice_rows(matmul)) {
        rf_gemm_shape shape = shape_of(matmul, output, first);
        void *out = (char *)output->out + first * (shape.out_is_half ? sizeof(uint16_t) : sizeof(float));
        rf_gpu_dequantise(gpu, slice, &output->weight, first / RF_TILE_ROWS,
                          RF_CEIL_DIV(shape.n_outputs, RF_TILE_ROWS));
        rf_blas_gemm(gpu, &shape, out, output->x, slice, scratch);
    }
    if (matmul->mode != RF_STORE_F16)
        rf_gpu_rescale(gpu, &matmul->x, output, false);
}
