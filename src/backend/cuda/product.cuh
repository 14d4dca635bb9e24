/* product.cuh: what the two kernels that multiply straight from tiles share. */
#pragma once

#include "backend/cuda/decode.cuh"
#include "backend/cuda/product.h"

/* A grid takes the targets in turn, each in parts of `part_rows` rows of tiles. */
static inline int rf_count_parts(const rf_product *product, int part_rows)
{
    int n_parts = 0;
    for (int i = 0; i < product->n_targets; i++)
        n_parts += RF_CEIL_DIV(product->targets[i].weight.n_tile_rows, part_rows);
    return n_parts;
}

/* The target that `part` belongs to. Leaves `part` counting from that target's first. */
RF_DEVICE const rf_target &rf_find_target(const rf_product &product, int part_rows, int &part)
{
    const rf_target *target = product.targets;
    for (; part >= RF_CEIL_DIV(target->weight.n_tile_rows, part_rows); target++)
        part -= RF_CEIL_DIV(target->weight.n_tile_rows, part_rows);
    return *target;
}

/* Finishes columns `col` (even) and `col` + 1 of a row of the output, which came from row `x_row`. */
RF_DEVICE void rf_put_pair(const rf_product &product, const rf_target &target, int row, int x_row, int col, float first,
                           float second)
{
    size_t at = (size_t)row * target.pitch + col;
    if (product.outcome == RF_RAW) {
        *(half2 *)((half *)target.out + at) = __floats2half2_rn(first, second);
        return;
    }
    float *out = (float *)target.out + at, scale = product.x.scales[x_row], sums[] = {first, second};
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (col + i < target.weight.shape.n_rows) {
            float value = fmaf(sums[i], scale, target.bias ? target.bias[col + i] : 0);
            out[i] = product.outcome == RF_ADD ? out[i] + value : value;
        }
}
