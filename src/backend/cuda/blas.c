#include "backend/cuda/blas.h"

#include <cublasLt.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "os/library.h"

#define FUNCTIONS(ROW)                         \
    ROW(cublasLtCreate)                        \
    ROW(cublasLtDestroy)                       \
    ROW(cublasLtGetStatusString)               \
    ROW(cublasLtMatmul)                        \
    ROW(cublasLtMatmulAlgoGetHeuristic)        \
    ROW(cublasLtMatmulDescInit_internal)       \
    ROW(cublasLtMatmulDescSetAttribute)        \
    ROW(cublasLtMatmulPreferenceInit_internal) \
    ROW(cublasLtMatmulPreferenceSetAttribute)  \
    ROW(cublasLtMatrixLayoutInit_internal)

enum { N_PLANS = 32 };

/* cuBLASLt is column-major, so it computes out^T = weights x^T. */
typedef struct {
    rf_gemm_shape shape;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weights, x, out;
    cublasLtMatmulHeuristicResult_t choice;
    int n_choices;
} plan;

struct rf_blas {
#define MEMBER(name) __typeof__(name) *(name);
    FUNCTIONS(MEMBER)
#undef MEMBER
    cublasLtHandle_t handle;
    plan plans[N_PLANS]; /* the most recent plans; every layer repeats a few shapes */
    unsigned n_planned;
    bool has_warned;
};

static bool load(rf_blas *blas, rf_error *err)
{
    char path[512];
    snprintf(path, sizeof path, "%s/libcublasLt.so.%d", RF_CUDA_LIBRARIES, CUBLAS_VER_MAJOR);
    const char *name = strrchr(path, '/') + 1;
    void *library = rf_library_open(name);
    if (!library)
        library = rf_library_open(path);
    if (!library)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "%s was not found; install cuBLAS, or add its folder to LD_LIBRARY_PATH", name);
#define FIND(function)                                                      \
    if (!(*(void **)&blas->function = rf_library_find(library, #function))) \
        return rf_fail(err, RF_ERR_UNSUPPORTED, "%s lacks %s; install cuBLAS again", name, #function);
    FUNCTIONS(FIND)
#undef FIND
    cublasStatus_t status = blas->cublasLtCreate(&blas->handle);
    if (status != CUBLAS_STATUS_SUCCESS)
        return rf_fail(err, RF_ERR_DEVICE, "%s did not start: %s", name, blas->cublasLtGetStatusString(status));
    return true;
}

rf_blas *rf_blas_open(rf_error *err)
{
    rf_blas *blas = rf_alloc(1, sizeof *blas, err);
    if (blas && load(blas, err))
        return blas;
    free(blas);
    return NULL;
}

void rf_blas_close(rf_blas *blas)
{
    if (blas)
        blas->cublasLtDestroy(blas->handle);
    free(blas);
}

static bool describe(const rf_blas *blas, plan *p)
{
    const rf_gemm_shape *s = &p->shape;
    cublasOperation_t transposed = CUBLAS_OP_T;
    cudaDataType in_type = CUDA_R_16F, out_type = s->out_is_half ? CUDA_R_16F : CUDA_R_32F;
#define SET(name, value) \
    blas->cublasLtMatmulDescSetAttribute(&p->operation, CUBLASLT_MATMUL_DESC_##name, &(value), sizeof(value))
#define LAY_OUT(layout, ...) blas->cublasLtMatrixLayoutInit_internal(&(layout), sizeof(layout), __VA_ARGS__)
    return !blas->cublasLtMatmulDescInit_internal(&p->operation, sizeof p->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           !SET(TRANSA, transposed) && !LAY_OUT(p->weights, in_type, s->n_inputs, s->n_outputs, s->n_inputs) &&
           !LAY_OUT(p->x, in_type, s->n_inputs, s->n_rows, s->n_inputs) &&
           !LAY_OUT(p->out, out_type, s->n_outputs, s->n_rows, s->out_pitch);
#undef SET
#undef LAY_OUT
}

static bool choose(const rf_blas *blas, plan *p)
{
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t workspace_bytes = RF_BLAS_WORKSPACE_BYTES;
    uint32_t alignment = 16, reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* repeatable, and in f32 */
#define PREFER(name, value) \
    blas->cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_##name, &(value), sizeof(value))
    return !blas->cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference) &&
           !PREFER(MAX_WORKSPACE_BYTES, workspace_bytes) && !PREFER(REDUCTION_SCHEME_MASK, reduction) &&
           !PREFER(MIN_ALIGNMENT_C_BYTES, alignment) && !PREFER(MIN_ALIGNMENT_D_BYTES, alignment) &&
           !blas->cublasLtMatmulAlgoGetHeuristic(blas->handle, &p->operation, &p->weights, &p->x, &p->out, &p->out,
                                                 &preference, 1, &p->choice, &p->n_choices);
#undef PREFER
}

static plan *plan_for(rf_blas *blas, const rf_gemm_shape *s)
{
    for (plan *p = blas->plans; p < blas->plans + N_PLANS; p++)
        if (p->shape.n_rows == s->n_rows && p->shape.n_outputs == s->n_outputs && p->shape.n_inputs == s->n_inputs &&
            p->shape.out_pitch == s->out_pitch && p->shape.out_is_half == s->out_is_half)
            return p;
    plan *p = &blas->plans[blas->n_planned++ % N_PLANS];
    p->shape = *s;
    if (!describe(blas, p) || !choose(blas, p) || p->choice.state != CUBLAS_STATUS_SUCCESS)
        p->n_choices = 0;
    return p;
}

bool rf_blas_accepts(rf_blas *blas, const rf_gemm_shape *shape)
{
    if (plan_for(blas, shape)->n_choices)
        return true;
    if (!blas->has_warned)
        rf_warn("cuBLASLt has no kernel for a %d x %d matrix, so a slower one is used", shape->n_outputs,
                shape->n_inputs);
    blas->has_warned = true;
    return false;
}

void rf_blas_gemm(rf_gpu *gpu, const rf_gemm_shape *shape, void *out, const void *x, const void *weights,
                  void *workspace)
{
    if (!rf_gpu_ok(gpu))
        return;
    rf_blas *blas = gpu->blas;
    plan *p = plan_for(blas, shape);
    float beta = shape->accumulate;
    cublasStatus_t status =
        blas->cublasLtMatmul(blas->handle, &p->operation, &shape->alpha, weights, &p->weights, x, &p->x, &beta, out,
                             &p->out, out, &p->out, &p->choice.algo, workspace, RF_BLAS_WORKSPACE_BYTES, gpu->stream);
    if (status == CUBLAS_STATUS_ALLOC_FAILED)
        rf_gpu_check(gpu, cudaErrorMemoryAllocation, "multiplying matrices");
    else if (status)
        rf_error_set(&gpu->error, RF_ERR_DEVICE,
                     "cuBLASLt failed: %s; see that the GPU has memory free, and restart riffle",
                     blas->cublasLtGetStatusString(status));
}
