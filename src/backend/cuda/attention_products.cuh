/* attention_products.cuh: the two products of prefill attention with mma.sync, for a warp's sixteen queries and a page.
 *
 * A GeForce's tensor cores run twice as fast with f16 sums as with f32 sums. So with SHORT_SUMS, a score is summed in
 * f16, and so are a page's values; the pages are summed in f32. The queries and weights are first scaled down, to
 * avoid overflow. */
#pragma once

#include "backend/cuda/attention.cuh"

constexpr int RF_PREFILL_THREADS = 2 * RF_PREFILL_QUERIES;
constexpr int RF_KEPT_COLS = 128;       /* the most columns of a query that a warp keeps in registers */
constexpr float RF_QUERY_DIVISOR = 256; /* with short sums; it leaves room for a product of up to 2^24 */

/* With heads of 256, the accumulators leave registers for only half of a query. The other half is kept in `spilled`, as
 * ready-made fragments. */
template <int COLS> struct rf_prefill_tiles {
    static constexpr int N_KEPT = RF_MIN(COLS, RF_KEPT_COLS) / 16, N_SPILLED = COLS / 16 - N_KEPT;
    static constexpr size_t BYTES = 2 * RF_TILE_ROWS * COLS * 2 + N_SPILLED * RF_PREFILL_THREADS * sizeof(uint4);
    char keys[RF_TILE_ROWS * COLS * 2], values[RF_TILE_ROWS * COLS * 2];
    uint4 spilled[RF_MAX(N_SPILLED, 1)][RF_PREFILL_THREADS];
};

template <int COLS, bool SHORT_SUMS> struct rf_prefill_queries {
    using tiles = rf_prefill_tiles<COLS>;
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
                a[i] = rf_half2_bits(__hmul2(rf_half2_from_bits(a[i]), __float2half2_rn(1 / RF_QUERY_DIVISOR)));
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
};

/* A page's softmax weights. `softmax` takes its scores, and returns the correction for the earlier accumulators.
 * `add_values` does out += P V, over the 8 N columns that `values` starts with. */
template <bool SHORT_SUMS> struct rf_prefill_weights {
    using scores = float[8][4];
    uint32_t fragments[4][4];

    __device__ __forceinline__ float2 softmax(rf_query_rows &rows, scores &s, int page, float scale)
    {
        float2 correction = rows.online_softmax(s, page, scale);
        rf_cast_weights(fragments, s);
        return correction;
    }

    template <int N> __device__ __forceinline__ void add_values(float (&out)[N][4], const char *values) const
    {
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int n = 0; n < N / 2; n++)
                rf_mma_kn(out[2 * n], out[2 * n + 1], fragments[k], values, k, n);
    }
};

/* For short sums, a row's largest weight in the page is 1 / 64, so that no sum is larger than the values. */
template <> struct rf_prefill_weights<true> {
    using scores = uint32_t[8][2];
    uint32_t fragments[4][4];
    float factors[2]; /* take the weights of rows g and g + 8 to their true size */

    __device__ __forceinline__ float2 softmax(rf_query_rows &rows, scores &s, int page, float scale)
    {
        const uint32_t minus_infinities = 0xFC00FC00;
        rows.mask(page, [&](int n, int i) {
            s[n][i / 2] = __byte_perm(s[n][i / 2], minus_infinities, i % 2 ? 0x7610 : 0x3254);
        });
        scale *= RF_QUERY_DIVISOR;
        float correction[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            half2 largest = rf_half2_from_bits(s[0][r]);
#pragma unroll
            for (int n = 1; n < 8; n++)
                largest = __hmax2(largest, rf_half2_from_bits(s[n][r]));
            largest = __hmax2(largest, __shfl_xor_sync(RF_ALL_LANES, largest, 1));
            largest = __hmax2(largest, __shfl_xor_sync(RF_ALL_LANES, largest, 2));
            float page_max = fmaxf(fmaxf(__low2float(largest), __high2float(largest)) * scale, RF_NO_SCORE);
            float new_max = fmaxf(page_max, rows.row_max[r]), offset = page_max + 6, sum = 0;
#pragma unroll
            for (int n = 0; n < 8; n++) {
                float2 pair = __half22float2(rf_half2_from_bits(s[n][r]));
                pair = {rf_exp2(fmaf(pair.x, scale, -offset)), rf_exp2(fmaf(pair.y, scale, -offset))};
                sum += pair.x + pair.y;
                fragments[n / 2][n % 2 * 2 + r] = rf_pack_f16(pair.x, pair.y);
            }
            factors[r] = rf_exp2(offset - new_max);
            correction[r] = rf_exp2(rows.row_max[r] - new_max);
            rows.row_max[r] = new_max;
            rows.sum[r] = fmaf(rows.sum[r], correction[r], sum * factors[r]);
        }
        return {correction[0], correction[1]};
    }

    template <int N> __device__ __forceinline__ void add_values(float (&out)[N][4], const char *values) const
    {
#pragma unroll
        for (int first = 0; first < N; first += 4) {
            uint32_t sums[4][2] = {};
#pragma unroll
            for (int k = 0; k < 4; k++)
#pragma unroll
                for (int n = 0; n < 4; n += 2)
                    rf_mma_kn(sums[n], sums[n + 1], fragments[k], values, k, (first + n) / 2);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float2 pair = __half22float2(rf_half2_from_bits(sums[i / 2][i % 2]));
                float *to = &out[first + i / 2][i % 2 * 2];
                to[0] = fmaf(pair.x, factors[i % 2], to[0]), to[1] = fmaf(pair.y, factors[i % 2], to[1]);
            }
        }
    }
};
