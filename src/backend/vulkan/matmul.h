/* matmul.h: multiplying by a weight on a Vulkan device.
 *
 * The input is cast once for each format that its weights read. A step of up to RF_EXACT_ROWS rows then runs a GEMV,
 * and a longer one a tiled matmul. */
#pragma once

#include "backend/vulkan/weight.h"

/* A matmul's input, in the format that its kernel reads. */
typedef struct {
    rf_vk_address x, row_scales;
    uint32_t stride, format;
    bool is_rotated;
} rf_vk_input;

/* The values that inputs are made from, and the inputs that have been made. */
typedef struct {
    struct rf_vk_cast_params params;
    uint32_t n_rows;
    bool is_exact; /* the step is short */
    rf_vk_scratch_id first_scratch;
    rf_vk_input inputs[RF_MAX_PROJECTIONS];
    int n_inputs;
} rf_vk_source;

/* Where the rows of a matmul by a stack of experts go. */
typedef struct {
    rf_vk_address experts, route_weights; /* of each route; the weights only if some may be 0 */
    rf_vk_address sorted, batches;        /* in a long step */
    uint32_t n_routes, n_batches;
    rf_vk_tile tile;
} rf_vk_routing;

typedef struct {
    rf_linear linear;
    rf_vk_address y;
    bool accumulates;
    const rf_vk_routing *routing; /* or NULL */
    uint32_t n_outputs;           /* 0 for all */
} rf_vk_matmul;

static inline size_t rf_vk_tensor_bytes(size_t n_rows, size_t n_cols)
{
    return RF_ROUND_UP(n_rows * n_cols * sizeof(float), 256);
}

rf_vk_source rf_vk_source_of(const rf_vk *vk, rf_tensor x, rf_norm norm);

/* The source of an FFN's down projection, with room for its gate and up projections in scratch `wide`. The next scratch
 * has its input. */
rf_vk_source rf_vk_hidden_source(rf_vk *vk, const rf_ffn *ffn, uint32_t n_rows, bool is_exact, rf_vk_scratch_id wide);

/* Returns the input that `weight` reads. If it has to be made, a barrier must come before it is used. */
rf_vk_input rf_vk_input_for(rf_vk *vk, rf_vk_source *source, const rf_weight *weight);

/* The input must have been made before the last barrier. */
void rf_vk_multiply(rf_vk *vk, rf_vk_matmul matmul, rf_vk_source *source);

/* Casts the source and multiplies it by each matrix, after all earlier work. */
void rf_vk_cast_and_multiply(rf_vk *vk, const rf_vk_matmul *matmuls, int n_matmuls, rf_vk_source *source);

/* Runs rotate.comp between two barriers. */
void rf_vk_rotate(rf_vk *vk, struct rf_vk_cast_params params, uint32_t n_rows, const rf_rotation *rotation);

rf_vk_tile rf_vk_tile_for(const rf_vk *vk, uint32_t n_rows);

/* The most that an input takes in any format, in a step of up to n_rows. Each row has `n_inputs` of them. */
size_t rf_vk_most_input_bytes(uint32_t n_rows, uint32_t n_inputs, uint32_t n_cols);
