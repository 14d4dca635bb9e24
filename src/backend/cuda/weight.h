/* weight.h: weights on the GPU. They stay quantised at about their original size, repacked as tiles.cuh describes. */
#pragma once

#include "backend/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    RF_TILE_ROWS = 16,
    RF_TILE_COLS = 256,
    RF_LOAD_SLICE_BYTES = 32 << 20, /* the workspace that loading takes */
};

/* Small, so that kernels take it by value. */
typedef struct {
    rf_weight shape;
    rf_type tile_type;            /* the type whose tile layout it has */
    int n_tile_rows, n_tile_cols; /* of each matrix in the stack */
    int tile_bytes;
    bool is_streamed; /* the tiles are in the caller's memory */
    uint8_t *tiles;
    const float *scales; /* the rf_matrix's, after the tiles, or NULL. They are applied to the sums, which are f32 */
    float first_scale;   /* the first of those, or 1 */
} rf_gpu_weight;

static inline const rf_gpu_weight *rf_gpu_weight_of(const rf_weight *weight)
{
    return (const rf_gpu_weight *)weight;
}

/* A weight that shares the first `n_rows` of a single matrix. */
static inline rf_gpu_weight rf_gpu_first_rows(const rf_weight *weight, int n_rows)
{
    rf_gpu_weight view = *rf_gpu_weight_of(weight);
    view.shape.n_rows = n_rows;
    view.n_tile_rows = RF_CEIL_DIV(n_rows, RF_TILE_ROWS);
    return view;
}

/* The table's entries. */
rf_weight *rf_cuda_weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err);
void rf_cuda_weight_free(rf_backend *be, rf_weight *weight);
void rf_cuda_weight_write(rf_backend *be, rf_weight *stack, int index, const rf_matrix *matrix);
rf_weight *rf_cuda_weight_stream(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                 rf_error *err);
size_t rf_cuda_weight_bytes(rf_backend *be, const rf_matrix *matrix);
void rf_cuda_embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale);

rf_type rf_gpu_tile_type(rf_type type);
int rf_gpu_tile_bytes(rf_type tile_type);

/* Fills `n_tile_rows` rows of tiles, numbered across the stack. `blocks` (on the GPU) starts at their first row. */
void rf_gpu_pack(rf_gpu *gpu, const rf_gpu_weight *weight, int first_tile_row, int n_tile_rows, const void *blocks);

/* Fills all the tiles, from strips of the same shape that are on the GPU. */
void rf_gpu_pack_strips(rf_gpu *gpu, const rf_gpu_weight *weight, const rf_strips *strips);

/* Dequantises those rows, padding included, to f16. Columns are shuffled as in
 * rf_f16_activations. The weight's `scales` are not applied. */
void rf_gpu_dequantise(rf_gpu *gpu, void *out, const rf_gpu_weight *weight, int first_tile_row, int n_tile_rows);

#ifdef __cplusplus
}
#endif
