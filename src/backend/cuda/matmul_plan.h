/* matmul_plan.h: lays out a matmul in the workspace, and chooses its kernel. */
#pragma once

#include "backend/cuda/matmul.h"

/* An operation lays out its scratch twice: first with `memory` NULL, to measure it, and then in the workspace. */
typedef struct {
    char *memory;
    size_t bytes;
} rf_bump_allocator;

void *rf_bump_array(rf_bump_allocator *allocator, size_t count, size_t item_bytes);

/* After the measuring pass, reserves the workspace and returns true. Returns false after the second pass, or on
 * failure. */
bool rf_needs_second_pass(rf_gpu *gpu, rf_bump_allocator *allocator);

rf_f16_activations rf_bump_activations(rf_bump_allocator *allocator, int n_rows, int n_cols);
void rf_bump_rotated(rf_bump_allocator *allocator, rf_f16_activations *x, bool is_needed);

/* For converting matrices of that many rf_padded_values in all. */
void *rf_bump_blas_scratch(rf_bump_allocator *allocator, int n_rows, size_t n_padded_values);
size_t rf_padded_values(int n_rows, int n_cols);

rf_matmul_output rf_output_of(rf_linear linear, void *out, rf_output_mode mode);

/* Chooses the form of a dense matmul's activations, and so its kernel. */
void rf_choose_form(rf_gpu *gpu, rf_gpu_matmul *matmul, bool may_be_int8);

/* The form in which a matmul's activations are first cast. Those that will be rotated begin in f16. */
rf_f16_activations rf_first_form(const rf_gpu_matmul *matmul);

/* Runs the matmul on activations that were cast to rf_first_form. */
void rf_multiply(rf_gpu *gpu, rf_gpu_matmul *matmul, void *blas_scratch);
