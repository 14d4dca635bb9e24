/* gemv_plan.cuh: how the GEMV's work is divided.
 *
 * A UNIT is 16 adjacent results for each row of a batch. It has TERMS, each a row of weight tiles times the input: one
 * in a plain matmul, the gate and up rows of an FFN, or a row of each expert's down matrix. A term is cut into slices
 * along K, and an ITEM is one slice of one term, which one warp sums. The grid is (batch, part), and a block takes
 * every gridDim.y-th unit. */
#pragma once

#include <limits.h>

#include "backend/cuda/gemv_input.cuh"
#include "backend/cuda/matmul.cuh"

constexpr int RF_GEMV_SHARED_BYTES = 96 << 10;
constexpr int RF_GEMV_CAST_TILES = 96; /* the largest batch that each block casts for itself */

/* In a block. Hopper's memory needs many loads in flight. The others get enough registers to spill none. */
RF_ANYWHERE constexpr int rf_gemv_warps(int arch)
{
    return arch == 90 ? 24 : arch < 90 ? 20 : 16;
}

struct alignas(16) rf_gemv_item {
    const uint8_t *tiles;    /* in the first matrix of a stack */
    int first_tile, n_tiles; /* of the input */
    uint8_t type, output;
    uint8_t slot; /* among the row's experts; n_used for the dense part */
    float scale;
    int first_bias; /* -1 unless the item is the first of its term */
};

/* Where a unit's results go. */
struct alignas(16) rf_gemv_unit {
    void *out;
    int pitch;
    uint8_t n_cols, activation;
};

struct rf_gemv_plan {
    rf_divisor n_tiles;              /* in a row of the input */
    rf_divisor n_slices, unit_items; /* of a term, and of a unit */
    rf_divisor expert_units, expert_tiles;
    rf_divisor batch_rows;
    int n_units, n_each, n_with_more; /* the first parts have n_each + 1 units */
    int sum_rows;                     /* batch_rows, and one for the bias if there is any */
    int units_at, sums_at, input_at;  /* in shared memory, after the items */
    int n_interleaved;                /* see rf_gemv_input. If 0, each block casts its batch into shared memory */
    int batch_bytes;                  /* of the cast input */
    char *input;                      /* in global memory, or NULL */
    bool is_indirect;                 /* there are experts, biases or matrix scales */
    int prefetched_bytes;             /* of each warp's first item, while the block waits for its input */

    dim3 grid;
    int n_warps, shared_bytes;
};

/* The number of slices that lets a block's warps finish soonest, for one row. It must not depend on the number of
 * rows, because it changes the order of the sums. */
static inline int rf_choose_slices(int n_terms_in_block, int n_tiles, int max_slices, int n_warps)
{
    int best = 1, lowest = INT_MAX;
    for (int n = 1; n <= RF_MIN(n_tiles, max_slices); n++) { /* starting an item costs about a third of a tile */
        int cost = RF_CEIL_DIV(n_terms_in_block * n, n_warps) * (10 * RF_CEIL_DIV(n_tiles, n) + 3);
        if (cost < lowest)
            best = n, lowest = cost;
    }
    return best;
}

/* Fills in what depends only on the weights. */
static inline rf_gemv_plan rf_plan_units(const rf_gpu *gpu, const rf_gemv *gemv)
{
    const rf_matmul_output *outputs = gemv->matmul.outputs;
    int n_used = gemv->routes.n_used, n_tiles = RF_CEIL_DIV(gemv->x.n_cols, RF_TILE_COLS), n_terms = 1;
    rf_gemv_plan p = {n_tiles};
    p.n_warps = rf_gemv_warps(gpu->arch);
    if (gemv->kind == RF_GEMV_PLAIN) {
        p.n_units = rf_count_parts(&gemv->matmul, 1);
    } else if (gemv->kind == RF_GEMV_GATED) {
        p.expert_units = outputs[2].weight.n_tile_rows;
        p.n_units = n_used * outputs[2].weight.n_tile_rows + outputs[0].weight.n_tile_rows;
        n_terms = 2;
    } else {
        p.expert_tiles = n_tiles = outputs[1].weight.n_tile_cols;
        p.n_tiles = n_used * n_tiles + outputs[0].weight.n_tile_cols;
        p.n_units = outputs[1].weight.n_tile_rows;
        n_terms = n_used + (outputs[0].weight.n_tile_cols > 0);
    }
    int n_terms_in_block = RF_CEIL_DIV(p.n_units, gpu->n_sms) * n_terms;
    p.n_slices = rf_choose_slices(n_terms_in_block, n_tiles, RF_MAX(p.n_warps / n_terms, n_used ? 6 : 1), p.n_warps);
    p.unit_items = n_terms * p.n_slices.value;
    return p;
}

static inline rf_gemv_plan rf_plan_gemv(const rf_gpu *gpu, const rf_gemv *gemv)
{
    rf_gemv_plan p = rf_plan_units(gpu, gemv);
    bool routed = gemv->routes.n_used, has_bias = false;
    p.is_indirect = routed;
    for (int i = 0; i < gemv->matmul.n_outputs; i++) {
        has_bias |= gemv->matmul.outputs[i].bias != NULL;
        p.is_indirect |= has_bias || gemv->matmul.outputs[i].weight.scales;
    }
    int batch_rows = routed ? 1 : RF_MIN(gemv->x.n_rows, RF_EXACT_ROWS);
    int n_batches = RF_CEIL_DIV(gemv->x.n_rows, batch_rows), unit_items = p.unit_items.value;
    p.batch_rows = batch_rows;
    p.sum_rows = batch_rows + has_bias;
    if (batch_rows * p.n_tiles.value > RF_GEMV_CAST_TILES || batch_rows > 8)
        p.n_interleaved = RF_ROUND_UP(batch_rows, 8);
    p.batch_bytes = rf_gemv_input::bytes(p.n_tiles.value, batch_rows, p.n_interleaved);
    p.prefetched_bytes = gpu->overlaps ? 4608 : 2304; /* two tiles of Q4_K, or one */

    /* As few waves of blocks as shared memory allows. */
    int input_bytes = p.n_interleaved ? 0 : p.batch_bytes;
    int sums_bytes = unit_items * p.sum_rows * RF_TILE_ROWS * sizeof(float);
    int unit_bytes = unit_items * sizeof(rf_gemv_item) + sizeof(rf_gemv_unit) + sums_bytes;
    int max_units = RF_MAX((RF_GEMV_SHARED_BYTES - input_bytes) / unit_bytes, 1),
        n_resident = RF_MAX(gpu->n_sms / n_batches, 1);
    int n_parts = RF_MIN(RF_ROUND_UP(RF_CEIL_DIV(p.n_units, max_units), n_resident), p.n_units);
    int n_most = RF_CEIL_DIV(p.n_units, n_parts);
    p.n_each = p.n_units / n_parts;
    p.n_with_more = p.n_units % n_parts;
    p.units_at = n_most * unit_items * sizeof(rf_gemv_item);
    p.sums_at = p.units_at + n_most * sizeof(rf_gemv_unit);
    p.input_at = p.sums_at + n_most * sums_bytes;
    p.shared_bytes = p.input_at + input_bytes;
    p.grid = dim3(n_batches, n_parts);
    return p;
}
