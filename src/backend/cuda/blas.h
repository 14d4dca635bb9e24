/* blas.h: cuBLASLt, loaded when a GPU is opened, so that the program starts without it. */
#pragma once

#include "backend/cuda/gpu.h"

enum { RF_BLAS_WORKSPACE_BYTES = 32 << 20 };

typedef struct rf_blas rf_blas;

/* On failure: NULL, with `err` set. */
rf_blas *rf_blas_open(rf_error *err);
void rf_blas_close(rf_blas *blas); /* accepts NULL */

/* out [n_rows, n_outputs] = alpha x [n_rows, n_inputs] weights [n_outputs, n_inputs]^T, plus out if `accumulate` is
 * set. The inputs are dense f16, aligned to 256 bytes; the rows of `out` are aligned to 16. */
typedef struct {
    int n_rows, n_outputs, n_inputs, out_pitch;
    bool out_is_half, accumulate;
    float alpha;
} rf_gemm_shape;

/* Whether cuBLASLt has a kernel for the shape. Warns the first time that it has none. */
bool rf_blas_accepts(rf_blas *blas, const rf_gemm_shape *shape);

/* rf_blas_accepts must have accepted the shape. */
void rf_blas_gemm(rf_gpu *gpu, const rf_gemm_shape *shape, void *out, const void *x, const void *weights,
                  void *workspace);
