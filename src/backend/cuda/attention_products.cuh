/* attention_products.cuh: the two products of prefill attention with mma.sync, for a warp's sixteen queries and a page.
 *
 * A GeForce's tensor cores run twice as fast with f16 sums as with f32 sums. So with SHORT_SUMS, a score is summed in
 * f16, and so are a page's values; the pages are summed in f32. The queries and the weights are first scaled down, to
 * avoid overflow. */
#pragma once

#include "backend/cuda/attention.cuh"

constexpr int RF_PREFILL_THREADS = 2 * RF_PREFILL_QUERIES;
constexpr int RF_KEPT_COLS = 128; /* the most columns of a query that a warp keeps in registers */

/* With heads of 256, the accumulators leave registers for only half of a query. The other half is kept in `spilled`, as
 * ready-made fragments. */
template <int COLS> struct rf_prefill_tiles {
    static constexpr int N_KEPT = RF_MIN(COLS, RF_KEPT_COLS) / 16, N_SPILLED = COLS / 16 - N_KEPT;
    static constexpr size_t BYTES = 2 * RF_TILE_ROWS * COLS * 2 + N_SPILLED * RF_PREFILL_THREADS * sizeof(uint4);
    char keys[RF_TILE_ROWS * COLS * 2], values[RF_TILE_ROWS * COLS * 2];
    uint4 spilled[RF_MAX(N_SPILLED, 1)][RF_PREFILL_THREADS];
};

/* to += scales[r] times row r of an f16 sum. */
RF_DEVICE void rf_add_short_sum(float (&to)[4], const uint32_t (&sum)[2], const float (&scales)[2])
{
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float2 pair = __half22float2(rf_half2_from_bits(sum[r]));
        to[2 * r] = fmaf(pair.x, scales[r], to[2 * r]);
        to[2 * r + 1] = fmaf(pair.y, scales[r], to[2 * r + 1]);
    }
}

template <int COLS, bool SHORT_SUMS> struct rf_prefill_queries {
    using tiles = rf_prefill_tiles<COLS>;
    static constexpr float DIVISOR = 256; /* leaves room for a short sum of up to 2^24 */
    uint32_t kept[tiles::N_KEPT][4];

    __device__ __forceinline__ rf_prefill_queries(tiles &shared, const rf_query_rows &rows, const rf_attention_job &job,
                                                  int kept_col, int spilled_col)
    {
#pragma unroll
        for (int k = 0; k < COLS / 16; k++) {
            bool is_kept = k < tiles::N_KEPT;
            uint32_t a[4];
            rows.load(a, job, k % tiles::N_KEPT, is_kept ? kept_col : spilled_col);
#pragma unroll
            for (int i = 0; SHORT_SUMS && i < 4; i++)
                a[i] = rf_half2_bits(__hmul2(rf_half2_from_bits(a[i]), __float2half2_rn(1 / DIVISOR)));
            if (is_kept)
                memcpy(kept[k], a, sizeof a);
            else
                shared.spilled[k % tiles::N_KEPT][threadIdx.x] = {a[0], a[1], a[2], a[3]};
        }
    }

    /* scores += Q K^T, over the kept or the spilled columns, with which `keys` starts. */
    template <bool KEPT, typename Scores>
    __device__ __forceinline__ void add_part(Scores &scores, const tiles &shared, const char *keys) const
    {
#pragma unroll
        for (int k = 0; k != (KEPT ? tiles::N_KEPT : tiles::N_SPILLED); k++) {
            uint4 words = KEPT ? uint4{kept[k][0], kept[k][1], kept[k][2], kept[k][3]} : shared.spilled[k][threadIdx.x];
#pragma unroll
            for (int n = 0; n < 4; n++)
                rf_mma_nk(scores[2 * n], scores[2 * n + 1], {words.x, words.y, words.z, words.w}, keys, n, k);
        }
    }

    /* scores += Q K^T, over all of `shared.keys`. */
    __device__ __forceinline__ void add_scores(float (&scores)[8][4], const tiles &shared) const
    {
        const char *later_keys = shared.keys + rf_tile_offset(0, RF_KEPT_COLS);
        if constexpr (SHORT_SUMS) {
            uint32_t sums[8][2] = {};
            add_part<true>(sums, shared, shared.keys);
            add_part<false>(sums, shared, later_keys);
#pragma unroll
            for (int n = 0; n < 8; n++)
                rf_add_short_sum(scores[n], sums[n], {DIVISOR, DIVISOR});
        } else {
            add_part<true>(scores, shared, shared.keys);
            add_part<false>(scores, shared, later_keys);
        }
    }
};

/* A page's softmax weights. For short sums, each row's are scaled to sum to a half. */
template <bool SHORT_SUMS> struct rf_prefill_weights {
    uint32_t fragments[4][4];
    float scales[2]; /* what undoes that */

    __device__ __forceinline__ void cast(float (&weights)[8][4])
    {
#pragma unroll
        for (int r = 0; SHORT_SUMS && r < 2; r++) {
            float sum = 0;
#pragma unroll
            for (int n = 0; n < 8; n++)
                sum += weights[n][2 * r] + weights[n][2 * r + 1];
            sum += __shfl_xor_sync(RF_ALL_LANES, sum, 1);
            scales[r] = fmaf(sum + __shfl_xor_sync(RF_ALL_LANES, sum, 2), 2, 0x1p-100f);
            float inverse = __fdividef(1, scales[r]);
#pragma unroll
            for (int n = 0; n < 8; n++)
                weights[n][2 * r] *= inverse, weights[n][2 * r + 1] *= inverse;
        }
        rf_cast_weights(fragments, weights);
    }

    /* out += P V, over the 8 N columns that `values` starts with. */
    template <int N> __device__ __forceinline__ void add_values(float (&out)[N][4], const char *values) const
    {
        constexpr int WIDTH = SHORT_SUMS ? 4 : N; /* fragments that are summed at once */
#pragma unroll
        for (int first = 0; first < N; first += WIDTH) {
            uint32_t sums[WIDTH][2] = {};
#pragma unroll
            for (int k = 0; k < 4; k++)
#pragma unroll
                for (int n = 0; n < WIDTH; n += 2)
                    if constexpr (SHORT_SUMS)
                        rf_mma_kn(sums[n], sums[n + 1], fragments[k], values, k, (first + n) / 2);
                    else
                        rf_mma_kn(out[n], out[n + 1], fragments[k], values, k, n / 2);
#pragma unroll
            for (int n = 0; SHORT_SUMS && n < WIDTH; n++)
                rf_add_short_sum(out[first + n], sums[n], scales);
        }
    }
};
