/* linear.h: the CUDA operations that do not read the step's spans. Each is the table's entry of the same name. */
#pragma once

#include "backend/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

void rf_cuda_linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm);
void rf_cuda_linear_add(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear linear);
void rf_cuda_feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn);
void rf_cuda_experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe);
void rf_cuda_route(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe);

/* The peak rf_gpu_workspace request of those operations. */
size_t rf_cuda_linear_workspace(const rf_max_shapes *max_shapes);

/* The same for steps of up to RF_EXACT_ROWS rows. */
void rf_short_linear(rf_gpu *gpu, const rf_projection *to, int n_projections, bool adds, rf_tensor x, rf_norm norm);
void rf_short_feed_forward(rf_gpu *gpu, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn);
void rf_short_experts(rf_gpu *gpu, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe);
size_t rf_short_step_workspace(const rf_max_shapes *max_shapes);

void rf_cuda_add(rf_backend *be, rf_tensor x, rf_tensor y, rf_norm norm, const float *scale);
void rf_cuda_layer_norm(rf_backend *be, rf_tensor x, rf_norm norm, const float *bias);
void rf_cuda_activate(rf_backend *be, rf_tensor x, const rf_elementwise *f);

void rf_cuda_norm_into(rf_backend *be, rf_tensor out, int first_col, rf_tensor x, rf_norm norm);
void rf_cuda_convolve_add(rf_backend *be, rf_tensor out, rf_tensor x, const rf_convolution *conv);
void rf_cuda_top_k(rf_backend *be, rf_top_token *best, int n_best, rf_tensor logits);

/* Any kernel of this build, for asking the driver which architecture's code the GPU runs. */
const void *rf_gpu_any_kernel(void);

#ifdef __cplusplus
}
#endif
