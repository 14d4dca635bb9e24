/* pretend_gpu.h: CPU back ends that act as GPUs. Each has a capacity, and fails the test if an operation is given
 * memory or weights that are not its own. */
#pragma once

#include "backend/backend.h"

enum { RF_N_PRETEND_GPUS = 3 };

typedef struct {
    size_t capacity_bytes, used_bytes, peak_bytes;
    size_t largest_allocation; /* 0 for any; a larger one fails as if another program had taken the memory */
    int n_streamed;            /* weights */
} rf_pretend_state;

extern rf_pretend_state rf_pretend[RF_N_PRETEND_GPUS];
extern int rf_n_pretend_gpus;
extern size_t rf_pretend_weight_factor; /* weights count as so many times their size, to outweigh the scratch */

/* Sets the above for `n_gpus` empty GPUs. */
void rf_pretend_reset(int n_gpus, size_t capacity_bytes, size_t weight_factor);
rf_backend *rf_pretend_gpu_open(int index, rf_error *err);
