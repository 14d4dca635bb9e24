/* matmul.h: weights times activations on the tensor cores: in f16 with f32 sums, or for long steps in int8 (int8.cuh).
 *
 * f16 has more precision than bf16 but less range, so each activation row is divided by a power of two when it is cast,
 * and its results are multiplied by the same factor. */
#pragma once

#include "backend/cuda/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    /* The activation rows that each form's tiled kernel takes at a time. */
    RF_GROUP_ROWS = 64,
    RF_WGMMA_GROUP_ROWS = 192,
    RF_INT8_GROUP_ROWS = 160,

    RF_INT8_TILE_OUTPUTS = 256, /* the dense int8 kernels pad each matrix to a multiple of this many rows */
    RF_SLICE_BYTES = 192 << 20, /* larger matrices are converted to f16 or int8 in slices */
};

/* How activations are stored, which decides the kernel that multiplies them. */
typedef enum {
    RF_FORM_F16,
    RF_FORM_WGMMA, /* the same, but each four adjacent chunks are transposed as a 4 x 4 matrix of pairs */
    RF_FORM_INT8,  /* int8.cuh; it implies `always_scale` */
} rf_form;

/* Activations cast to f16: row r is scales[r] times its halves. Its chunks are shuffled (rf_chunk_place), and it is
 * padded with zeros to whole tiles. */
typedef struct {
    uint16_t *data;
    uint16_t *rotated; /* the same rows in the basis of the rotated weights; NULL if there are none */
    float *scales;
    uint16_t *column_factors; /* [2, pitch], for RF_FORM_INT8: those of the activations, then those of the weights */
    int n_rows, n_cols;
    int pitch;    /* in values */
    rf_form form; /* of `data` */
} rf_f16_activations;

typedef enum {
    RF_STORE,     /* floats: out = scale (W x + bias) */
    RF_ADD,       /* floats: out += scale (W x + bias) */
    RF_STORE_F16, /* halves: out = W x / (x's row scale), in rows of rf_f16_pitch; cast x with `always_scale` */
} rf_output_mode;

static inline int rf_f16_pitch(int n_cols)
{
    return RF_ROUND_UP(n_cols, RF_TILE_ROWS);
}

typedef struct {
    rf_gpu_weight weight;
    const float *bias;
    void *out;
    int pitch;
    float scale;       /* never 0. RF_STORE_F16 does not apply it: the reader of the halves must */
    const uint16_t *x; /* the activations' `data` or `rotated`, whichever has the weight's basis */
} rf_matmul_output;

/* Row-expert pairs that have the same expert, as many as a tiled kernel takes at a time. */
typedef struct {
    int expert, first, n_pairs;
} rf_expert_group;

/* MoE routing for a stack of experts. Pair p computes output row p from row p / pairs_per_row of x. */
typedef struct {
    int n_pairs, pairs_per_row;    /* n_pairs is 0 for a dense matmul */
    const int *experts;            /* [n_pairs] */
    const int *order;              /* [n_pairs], the pairs sorted by expert; groups are ranges of it */
    const rf_expert_group *groups; /* [n_groups], trailing ones may be empty */
    int n_groups;
} rf_routing;

/* Several matrices times the same x. */
typedef struct {
    rf_f16_activations x;
    rf_output_mode mode;
    int n_outputs;
    rf_matmul_output outputs[RF_MAX_PROJECTIONS];
    rf_routing routing;
} rf_gpu_matmul;

/* out = norm(x), cast to f16. With `always_scale`, every row's largest value is brought near 4, so that the matmul's
 * results fit in f16 too; otherwise a row's scale is 1 if that loses nothing. `inverse_rms`, unless NULL, receives each
 * row's norm factor. */
void rf_gpu_cast(rf_gpu *gpu, rf_f16_activations out, bool always_scale, rf_tensor x, rf_norm norm, float *inverse_rms);

/* out = activation(gate + gate_bias) * (up + up_bias), from the two RF_STORE_F16 outputs of `matmul`. The biases are
 * NULL, or have a row for each expert of a routed matmul. */
void rf_gpu_cast_gated(rf_gpu *gpu, rf_f16_activations out, bool always_scale, const rf_gpu_matmul *matmul,
                       rf_activation activation, const float *gate_bias, const float *up_bias);

/* x.data = x.rotated in int8. It updates x.scales. */
void rf_gpu_cast_rotated(rf_gpu *gpu, rf_f16_activations x);

/* x.rotated = R x.data, and in place x = R^T x, for a rotation without P. */
void rf_gpu_rotate(rf_gpu *gpu, rf_f16_activations x, rf_rotation rotation);
void rf_gpu_unrotate(rf_gpu *gpu, rf_tensor x, rf_rotation rotation);

/* Three implementations of the same matmul: the GEMV for a few rows of a dense one, a tiled kernel for any number, and
 * cuBLASLt for one output that rf_blas_supports. `scratch` has rf_blas_scratch_bytes. */
void rf_gpu_gemv(rf_gpu *gpu, const rf_gpu_matmul *matmul);
void rf_gpu_matmul_tiled(rf_gpu *gpu, const rf_gpu_matmul *matmul);
void rf_blas_matmul(rf_gpu *gpu, const rf_gpu_matmul *matmul, const rf_matmul_output *output, void *scratch);
bool rf_blas_supports(rf_gpu *gpu, const rf_gpu_matmul *matmul, const rf_matmul_output *output);
size_t rf_blas_scratch_bytes(size_t n_padded_values);

/* The tiled kernel for RF_FORM_WGMMA, where rf_gpu_has_wgmma. */
void rf_gpu_matmul_tiled_hopper(rf_gpu *gpu, const rf_gpu_matmul *matmul);

/* The same matmul in int8, for a step that rf_gpu_approximates. The dense one needs outputs that rf_gpu_int8_supports,
 * and the scratch of rf_blas_matmul for the sum of their sizes. The routed one has only RF_STORE_F16. */
void rf_gpu_matmul_int8(rf_gpu *gpu, const rf_gpu_matmul *matmul, void *scratch);
void rf_gpu_experts_int8(rf_gpu *gpu, const rf_gpu_matmul *matmul);
bool rf_gpu_int8_supports(const rf_gpu_matmul *matmul, const rf_matmul_output *output);
bool rf_gpu_int8_is_faster(const rf_gpu *gpu);

/* Whether the tiled kernel would occupy most of the GPU's SMs. */
bool rf_gpu_tiled_fills(const rf_gpu *gpu, const rf_gpu_matmul *matmul);

/* For an f32 output, with s the scale of a row of x: out = s out + output->scale bias, or out / s if `inverse`. Rows
 * that would not change are skipped. */
void rf_gpu_rescale(rf_gpu *gpu, const rf_f16_activations *x, const rf_matmul_output *output, bool inverse);

#ifdef __cplusplus
}
#endif
