/* half_tile.cuh: f16 matrices laid out for the tensor cores, and their MMA fragments (drawn in kernel.cuh).
 *
 * A tile is a row of panels, each [ROWS, 64]. A panel row is eight 16-byte chunks, and chunk p of row r is stored at
 * position p ^ (r % 8), so that one chunk of eight rows covers all the banks. This is the 128-byte swizzle that
 * Hopper's wgmma reads. A tile has the same layout in global and in shared memory, so loading one is a plain copy. */
#pragma once

#include "backend/cuda/kernel.cuh"

constexpr int RF_TILE_ROWS = 64, RF_PANEL_COLS = 64;

/* The byte offset of an element. */
template <int ROWS = RF_TILE_ROWS> RF_DEVICE unsigned rf_tile_offset(unsigned row, unsigned col)
{
    return col / 64 * ROWS * 128 + row * 128 + (col / 8 ^ row) % 8 * 16 + col % 8 * 2;
}

/* Starts this thread's share of the copy. */
template <int BYTES, int THREADS> RF_DEVICE void rf_tile_copy(char *shared, const char *global, int thread)
{
#pragma unroll
    for (int at = 0; at < BYTES; at += THREADS * 16)
        rf_copy_async(shared + thread * 16 + at, global + thread * 16 + at);
}

/* This lane's ldmatrix address for the 16 x 16 sub-tile (i, j). `column_major` is the order of its four 8 x 8
 * matrices. */
template <int ROWS>
RF_DEVICE const char *rf_subtile_address(const char *tile, unsigned i, unsigned j, bool column_major)
{
    unsigned lane = threadIdx.x % 32, odd = lane & 8, late = lane / 16 * 8;
    unsigned row = lane % 8 + (column_major ? odd : late), col = j % 4 * 16 + (column_major ? late : odd);
    return tile + rf_tile_offset<ROWS>(row, col) + (j / 4 * ROWS + i * 16) * 128;
}

/* Loads sub-tile (m, k) of a tile [M, K] as an A fragment. */
template <int ROWS = RF_TILE_ROWS> RF_DEVICE void rf_tile_a(uint32_t (&a)[4], const char *tile, int m, int k)
{
    rf_ldmatrix(a, rf_subtile_address<ROWS>(tile, m, k, true));
}

/* [left | right] += a B^T, where B is sub-tile (n, k) of a tile [N, K]. */
template <typename Sums>
RF_DEVICE void rf_mma_nk(Sums &left, Sums &right, const uint32_t (&a)[4], const char *tile, int n, int k)
{
    uint32_t b[4];
    rf_ldmatrix(b, rf_subtile_address<RF_TILE_ROWS>(tile, n, k, false));
    rf_mma_f16(left, a, b[0], b[1]);
    rf_mma_f16(right, a, b[2], b[3]);
}

/* [left | right] += a B, where B is sub-tile (k, n) of a tile [K, N]. */
template <typename Sums>
RF_DEVICE void rf_mma_kn(Sums &left, Sums &right, const uint32_t (&a)[4], const char *tile, int k, int n)
{
    uint32_t b[4];
    rf_ldmatrix_transposed(b, rf_subtile_address<RF_TILE_ROWS>(tile, k, n, true));
    rf_mma_f16(left, a, b[0], b[1]);
    rf_mma_f16(right, a, b[2], b[3]);
}

/* Converts two adjacent C fragments to the A fragment of the next matmul. */
RF_DEVICE void rf_c_to_a(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4])
{
    a[0] = rf_pack_f16(left[0], left[1]);
    a[1] = rf_pack_f16(left[2], left[3]);
    a[2] = rf_pack_f16(right[0], right[1]);
    a[3] = rf_pack_f16(right[2], right[3]);
}

/* x[n] is this lane's contribution to columns 8 n + 2 t and 8 n + 2 t + 1 of 64. Returns the warp's sums for columns 2
 * lane and 2 lane + 1, and overwrites x. Each round sends half of the remaining values to another lane. */
RF_DEVICE float2 rf_column_sums(float2 (&x)[8])
{
#pragma unroll
    for (int n_kept = 4; n_kept; n_kept /= 2) {
        bool upper = threadIdx.x & 4 * n_kept;
#pragma unroll
        for (int i = 0; i < n_kept; i++) {
            float2 low = x[i], high = x[i + n_kept], kept = upper ? high : low, given = upper ? low : high;
            x[i].x = kept.x + __shfl_xor_sync(RF_ALL_LANES, given.x, 4 * n_kept);
            x[i].y = kept.y + __shfl_xor_sync(RF_ALL_LANES, given.y, 4 * n_kept);
        }
    }
    return x[0];
}

/* A predicated store. An `if` would move the value's computation into a branch, where it could overlap nothing. */
RF_DEVICE void rf_store_if(bool wanted, float *global, float2 pair)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"((int)wanted),
                 "l"(global), "f"(pair.x), "f"(pair.y)
                 : "memory");
}

/* Prefetches the 128 bytes around an address into L2. It is only a hint, so it may precede rf_await_inputs. */
RF_DEVICE void rf_prefetch(const void *global)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}
