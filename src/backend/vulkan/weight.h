/* weight.h: weights on a Vulkan device. They keep the file's blocks, interleaved so that loads are aligned and
 * coalesce.
 *
 * A row is cut into units: one block, or as many as make 64 values, padded with zeros to whole words. A tile is
 * RF_VK_TILE_ROWS rows, unit after unit. Within a unit the rows take turns, first 16 bytes at a time, and then a word
 * at a time for the rest. */
#pragma once

#include "backend/vulkan/device.h"

typedef struct {
    rf_weight shape;
    uint32_t unit_words, unit_groups; /* a group is 32 values */
    size_t tile_bytes;
    char *tiles;   /* [n_stack, tiles in a matrix] */
    float *scales; /* [n_stack], or NULL */
    bool borrows_memory;
} rf_vk_weight;

static inline const rf_vk_weight *rf_vk_weight_of(const rf_weight *weight)
{
    return (const rf_vk_weight *)weight;
}

/* A kernel that includes weights.glsl, with the constants that it takes. */
static inline rf_vk_kernel rf_vk_weight_kernel(const rf_vk_shader *shader, uint32_t n_threads, const rf_weight *weight)
{
    const rf_vk_weight *w = rf_vk_weight_of(weight);
    return (rf_vk_kernel){shader, {n_threads, weight->type, w->unit_words, w->unit_groups}};
}

/* The fields that describe the weight; the scale and routes_per_input are 1. */
struct rf_vk_matmul_params rf_vk_weight_params(const rf_vk *vk, const rf_weight *weight);
