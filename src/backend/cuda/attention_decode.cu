/* attention_decode.cu: attention for steps of up to RF_EXACT_ROWS rows.
 *
 * The result is batch-invariant: pages are assigned to splits by their absolute number, a query is computed the same
 * way at any index in a slice, and a masked token adds an exact zero. */
#include "backend/cuda/attention.cuh"

namespace
{

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int LANES = 8; /* that share a query's softmax */

template <int HEAD_DIM> struct tiles {
    /* In a slice. With heads of 512, a second MMA tile would exceed the shared memory of a consumer GPU. */
    static constexpr int M_TILES = HEAD_DIM <= 256 ? 2 : 1, QUERIES = 16 * M_TILES;

    char kv[2][rf_kv_parts<HEAD_DIM>::BYTES]; /* the parts of the keys and values, in turn */
    char queries[QUERIES * HEAD_DIM * 2], weights[QUERIES * RF_PAGE_TOKENS * 2];
    float scores[QUERIES][RF_PAGE_TOKENS + 8];
    float factors[QUERIES]; /* multiply each query's accumulators */
};

template <int HEAD_DIM> RF_DEVICE void load_query(tiles<HEAD_DIM> &shared, const rf_attention_job &job, rf_query query)
{
    constexpr int STEP = 2 * LANES, QUERIES = tiles<HEAD_DIM>::QUERIES;
    int col = threadIdx.x % LANES * 2;
    uint32_t pairs[HEAD_DIM / STEP];
#pragma unroll
    for (int i = 0; i < HEAD_DIM / STEP; i++)
        pairs[i] = rf_query_pair(job, query.index, col, i * STEP);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / STEP; i++)
        *(uint32_t *)(shared.queries + rf_tile_offset<QUERIES>(threadIdx.x / LANES, col + i * STEP)) = pairs[i];
}

/* Each warp adds up the scores of sixteen queries against sixteen keys, and stores them after the last part. */
template <int HEAD_DIM> RF_DEVICE void score(float (&scores)[2][4], tiles<HEAD_DIM> &shared, int part, int n_m_tiles)
{
    using parts = rf_kv_parts<HEAD_DIM>;
    int warp = threadIdx.x / 32, m_tile = warp / 4, n = warp % 4, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (m_tile >= n_m_tiles)
        return;
#pragma unroll
    for (int k = 0; k < parts::COLS / 16; k++) {
        uint32_t a[4];
        rf_tile_a<tiles<HEAD_DIM>::QUERIES>(a, shared.queries, m_tile, part * parts::COLS / 16 + k);
        rf_mma_nk(scores[0], scores[1], a, shared.kv[part], n, k);
    }
    if (part + 1 < parts::COUNT)
        return;
#pragma unroll
    for (int i = 0; i < 4; i++)
        *(float2 *)&shared.scores[16 * m_tile + g + i % 2 * 8][16 * n + i / 2 * 8 + 2 * t] = {
            scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]};
}

/* One query's online softmax. Each of its lanes takes eight tokens of a page. */
struct softmax {
    float row_max = RF_NO_SCORE, sum = 0;

    template <int HEAD_DIM>
    __device__ __forceinline__ void online_softmax(tiles<HEAD_DIM> &shared, int first_visible, int end_visible,
                                                   float scale)
    {
        int query = threadIdx.x / LANES, first = threadIdx.x % LANES * 8;
        float x[8], new_max = row_max;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x[i] = first + i >= first_visible && first + i < end_visible ? shared.scores[query][first + i] * scale
                                                                         : -INFINITY;
            new_max = fmaxf(new_max, x[i]);
        }
        for (int gap = 1; gap < LANES; gap *= 2)
            new_max = fmaxf(new_max, __shfl_xor_sync(RF_ALL_LANES, new_max, gap));
        float correction = new_max == row_max ? 1 : rf_exp2(row_max - new_max);
        row_max = new_max;
        sum *= correction;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum += x[i] = rf_exp2(x[i] - new_max);
        *(uint4 *)(shared.weights + rf_tile_offset<tiles<HEAD_DIM>::QUERIES>(query, first)) = {
            rf_pack_f16(x[0], x[1]), rf_pack_f16(x[2], x[3]), rf_pack_f16(x[4], x[5]), rf_pack_f16(x[6], x[7])};
        if (first == 0)
            shared.factors[query] = correction;
    }

    __device__ __forceinline__ float total() const
    {
        float all = sum;
        for (int gap = 1; gap < LANES; gap *= 2)
            all += __shfl_xor_sync(RF_ALL_LANES, all, gap);
        return all;
    }
};

/* The output accumulators of one MMA tile of queries, for one part. A warp has N of their columns, starting at
 * `first_col`. */
template <int HEAD_DIM> struct accumulator {
    static constexpr int N = RF_MAX(rf_kv_parts<HEAD_DIM>::COLS / WARPS, 16);
    float sums[N / 8][4] = {};

    __device__ __forceinline__ void add(const tiles<HEAD_DIM> &shared, const char *values, int m_tile, int first_col)
    {
        const float *factors = shared.factors + 16 * m_tile + threadIdx.x % 32 / 4;
#pragma unroll
        for (int n = 0; n < N / 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[n][i] *= factors[i / 2 * 8];
#pragma unroll
        for (int k = 0; k < 4; k++) {
            uint32_t a[4];
            rf_tile_a<tiles<HEAD_DIM>::QUERIES>(a, shared.weights, m_tile, k);
#pragma unroll
            for (int n = 0; n < N / 16; n++)
                rf_mma_kn(sums[2 * n], sums[2 * n + 1], a, values, k, first_col / 16 + n);
        }
    }

    __device__ __forceinline__ void store(const rf_attention_job &job, const rf_attention_work &work,
                                          const float *factors, int m_tile, int first_col) const
    {
        int col = first_col + threadIdx.x % 4 * 2;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int i = 16 * m_tile + 8 * r + threadIdx.x % 32 / 4;
            if (i >= work.n)
                return;
            size_t slot = (size_t)rf_query_at(job, work, i).index * job.n_splits + blockIdx.y;
#pragma unroll
            for (int n = 0; n < N / 8; n++)
                if (col + 8 * n < job.kv.head_dim)
                    *(float2 *)(job.out + slot * job.kv.head_dim + col + 8 * n) = {sums[n][2 * r] * factors[i],
                                                                                   sums[n][2 * r + 1] * factors[i]};
        }
    }
};

/* Bound:  memory; each page is read once for all the queries of a slice.
 * Layout: with so few queries, the warps divide the keys, then the queries, then the columns of the values, and pass
 *         results through shared memory. One part of a KV tile is always in flight. */
template <int HEAD_DIM> __global__ void __launch_bounds__(THREADS, 2) attend(const rf_attention_job job)
{
    using parts = rf_kv_parts<HEAD_DIM>;
    constexpr int M_TILES = tiles<HEAD_DIM>::M_TILES, LAST_PART = parts::COUNT - 1;
    extern __shared__ __align__(128) char memory[];
    auto &shared = *(tiles<HEAD_DIM> *)memory;
    const rf_kv_pages &kv = job.kv;
    rf_attention_work work = rf_find_work(job, tiles<HEAD_DIM>::QUERIES);
    int end_page = rf_end_page(job, work), n_m_tiles = RF_CEIL_DIV(work.n, 16);
    const char *kv_tile = work.first_page < end_page ? rf_keys_of(job, work, work.first_page) : NULL;
    if (kv_tile)
        rf_kv_prefetch<THREADS>(kv, kv_tile);
    rf_await_inputs();
    if (!kv_tile)
        return;
    rf_kv_reader<HEAD_DIM, THREADS> reader;
    reader.start(kv.k_type, shared.kv[0], kv_tile, 0);

    int own = threadIdx.x / LANES, first_col = threadIdx.x / 32 * accumulator<HEAD_DIM>::N;
    bool has_query = own < 16 * n_m_tiles;
    rf_query query = rf_query_at(job, work, own);
    if (has_query)
        load_query(shared, job, query);

    softmax running;
    accumulator<HEAD_DIM> accumulators[parts::COUNT][M_TILES];
    auto add_values = [&](int part, const char *values) {
#pragma unroll
        for (int m_tile = 0; m_tile < M_TILES; m_tile++)
            if (m_tile < n_m_tiles && first_col < parts::COLS)
                accumulators[part][m_tile].add(shared, values, m_tile, first_col);
    };
    for (int page = work.first_page; page < end_page; page += job.n_splits) {
        const char *next = page + job.n_splits < end_page ? rf_keys_of(job, work, page + job.n_splits) : NULL;
        float scores[2][4] = {};
        reader.finish(kv.k_type, shared.kv[0]);
        __syncthreads();
        if constexpr (LAST_PART == 1) {
            reader.start(kv.k_type, shared.kv[1], kv_tile, 1);
            score(scores, shared, 0, n_m_tiles);
            reader.finish(kv.k_type, shared.kv[1]);
            __syncthreads();
        }
        char *first_values = shared.kv[1 - LAST_PART];
        reader.start(kv.v_type, first_values, kv_tile + kv.k_bytes, 0);
        score(scores, shared, LAST_PART, n_m_tiles);
        /* One tile of so few bytes in flight would not fill the memory bus. */
        if (HEAD_DIM == 64 && next)
            rf_kv_prefetch<THREADS>(kv, next);
        __syncthreads();

        if (has_query)
            running.online_softmax(shared, query.first_visible - page * RF_PAGE_TOKENS,
                                   query.end_visible - page * RF_PAGE_TOKENS, job.scale);
        reader.finish(kv.v_type, first_values);
        if constexpr (LAST_PART == 1) {
            reader.start(kv.v_type, shared.kv[1], kv_tile + kv.k_bytes, 1);
            __syncthreads();
            add_values(0, first_values);
            reader.finish(kv.v_type, shared.kv[1]);
            __syncthreads();
        }
        if (next)
            reader.start(kv.k_type, shared.kv[0], next, 0);
        if constexpr (LAST_PART == 0)
            __syncthreads();
        add_values(LAST_PART, shared.kv[1]);
        kv_tile = next;
    }

    float total = running.total();
    __syncthreads();
    if (query.present && threadIdx.x % LANES == 0) {
        shared.factors[own] = total > 0 ? __fdividef(1, total) : 0;
        job.lse[(size_t)query.index * job.n_splits + blockIdx.y] = running.row_max + __log2f(total);
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < parts::COUNT; part++)
#pragma unroll
        for (int m_tile = 0; m_tile < M_TILES; m_tile++)
            accumulators[part][m_tile].store(job, work, shared.factors, m_tile, part * parts::COLS + first_col);
}

} // namespace

void rf_attend_decode(rf_gpu *gpu, const rf_attention_job &job)
{
    rf_with_head_dim(job.kv, [&](auto padded_dim) {
        using shared = tiles<padded_dim()>;
        static_assert(sizeof(shared) <= RF_CONSUMER_SHARED_BYTES);
        rf_launch(gpu, attend<padded_dim()>, rf_attention_grid(job, shared::QUERIES), THREADS, sizeof(shared), job);
    });
}
