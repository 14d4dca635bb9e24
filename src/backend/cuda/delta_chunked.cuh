/* delta_chunked.cuh: the gated delta net for prefill, 64 tokens at a time on the tensor cores (arXiv 2412.06464).
 *
 * For one value head and chunk, with G the running sum of log_decay and L[i][j] = exp(G[i] - G[j]) for i >= j, else 0:
 *
 *   T = (I + strictly_lower(diag(beta) (K K^T * L)))^-1 diag(beta)      P = Q K^T * L
 *   U = T (V - diag(exp G) K S)
 *   O = diag(exp G) Q S + P U
 *   S = exp(G[63]) S + K^T diag(exp(G[63] - G)) U
 *
 * `convolve` makes Q, K and V, and `solve` T and P, for all chunks at once. Only `scan` goes through them in order.
 * It replaces V by O, which `gate` normalises and gates, again for all chunks at once.
 * Operands are f16; S and all sums are f32. A short chunk is padded with zeros, which change nothing. */
#pragma once

#include "backend/cuda/delta.cuh"
#include "backend/cuda/span_slice.cuh"

constexpr int CHUNK = RF_TILE_ROWS, DIM = 128, TAPS = 4;
constexpr int TILE_BYTES = CHUNK * DIM * 2;

/* The output of `solve`, which `scan` reads. The tile is [T | P]. */
struct rf_solution {
    char tile[TILE_BYTES];
    float from_start[CHUNK], to_end[CHUNK]; /* exp G, and exp(G[63] - G) */
};

struct rf_chunk_job : rf_delta_job {
    char *tiles;            /* [chunk][2 Hk + Hv], in the order of the channels */
    rf_solution *solutions; /* [chunk][Hv] */

    __device__ char *tile(int chunk, int index) const
    {
        return tiles + ((size_t)chunk * (2 * net.n_key_heads + net.n_value_heads) + index) * TILE_BYTES;
    }

    __device__ rf_solution *solved(int chunk, int value_head) const
    {
        return solutions + (size_t)chunk * net.n_value_heads + value_head;
    }
};

void rf_delta_scan(rf_gpu *gpu, const rf_chunk_job &job);
