/* route.h: MoE routing and the weighted sum of the experts' outputs. The routing never leaves the GPU. */
#pragma once

#include "backend/cuda/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Scratch for T rows, E experts and P = T n_used pairs of a row and an expert. */
typedef struct {
    float *inverse_rms;      /* [T], an input: the norm's factor */
    float *logits;           /* [T, E + 1], the last for the shared expert's gate */
    int *experts;            /* [P] */
    float *expert_weights;   /* [P], each pair's weight in the sum */
    int *order;              /* [P] */
    rf_expert_group *groups; /* [n_groups] */
    int n_groups;            /* 0 for a step that is not sorted by expert */
    int group_rows;          /* the most pairs in a group */
} rf_routes;

/* Computes the logits in f32 from x itself, because a rounding error that swaps two experts has a large effect on the
 * result. */
void rf_gpu_router_logits(rf_gpu *gpu, const rf_routes *routes, rf_tensor x, rf_norm norm, const rf_moe *moe);

/* Fills in the rest of `routes` from the logits. */
void rf_gpu_select_experts(rf_gpu *gpu, const rf_routes *routes, int n_rows, const rf_moe *moe);

/* x += the weighted sum of the RF_STORE_F16 results of the two `down` matmuls. `shared` may be NULL. */
void rf_gpu_combine(rf_gpu *gpu, rf_tensor x, const rf_routes *routes, const rf_moe *moe, const rf_gpu_matmul *routed,
                    const rf_gpu_matmul *shared);

#ifdef __cplusplus
}
#endif
