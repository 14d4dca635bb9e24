/* attention_prefill.cu: attention for large steps, with mma.sync, on every GPU. */
#include "backend/cuda/attention_products.cuh"

namespace
{

constexpr int THREADS = RF_PREFILL_THREADS;

/* An f16 tile is complete after the next rf_copy_wait. Other types are dequantised at once, and in pieces, because no
 * registers are free to buffer them. */
template <int HEAD_DIM> RF_DEVICE void load_kv_tile(rf_kv_type type, char *tile, const char *kv_tile, int part = 0)
{
    using pieces = rf_kv_parts<HEAD_DIM, 128>;
    constexpr int N_PIECES = pieces::COUNT / rf_kv_parts<HEAD_DIM>::COUNT;
#pragma unroll 1
    for (int i = 0; i < N_PIECES; i++) {
        rf_kv_reader<HEAD_DIM, THREADS, pieces> reader;
        reader.start(type, tile + i * pieces::BYTES, kv_tile, part * N_PIECES + i);
        if (type != RF_KV_F16)
            reader.finish(type, tile + i * pieces::BYTES);
    }
}

/* A slice's queries and pages, which would take registers that heads of 256 cannot spare. */
struct slice_queries {
    rf_query queries[RF_PREFILL_QUERIES];
    rf_attention_work work;
    int end_page;

    __device__ __forceinline__ void fill(const rf_attention_job &job, const rf_attention_work &own)
    {
        if (threadIdx.x < RF_PREFILL_QUERIES)
            queries[threadIdx.x] = rf_query_at(job, own, threadIdx.x);
        if (threadIdx.x == 0)
            work = own, end_page = rf_end_page(job, own);
        __syncthreads();
    }

    /* Past the end, it gives the last page. */
    __device__ __forceinline__ int id_of(int page) const
    {
        return work.span.pages[min(page, end_page - 1)];
    }

    __device__ __forceinline__ const char *keys(const rf_attention_job &job, int page_id) const
    {
        return rf_kv_tile(job.kv, page_id, work.kv_head);
    }

    /* Whether at least one of a warp's sixteen queries sees the page. */
    __device__ __forceinline__ bool sees(int warp, int page) const
    {
        const rf_query &first = queries[16 * warp], &last = queries[16 * warp + 15];
        int token = page * RF_PAGE_TOKENS;
        return first.present && token + RF_PAGE_TOKENS > first.first_visible && token < last.end_visible;
    }

    __device__ __forceinline__ rf_query_rows &refresh(rf_query_rows &rows, int warp) const
    {
        rows.query[0] = queries[16 * warp + threadIdx.x % 32 / 4];
        rows.query[1] = queries[16 * warp + threadIdx.x % 32 / 4 + 8];
        return rows;
    }
};

RF_DEVICE void sync_after_copies()
{
    rf_copy_wait<0>();
    __syncthreads();
}

/* Bound:  the tensor cores on consumer GPUs; shared memory on an A100 or H100, because every warp reads every tile.
 * Layout: sixteen queries per warp. A page's values load during Q K^T, and the next page's keys load during P V. */
template <int HEAD_DIM, bool SHORT_SUMS>
__global__ void __launch_bounds__(THREADS, HEAD_DIM == 64 ? 2 : 1) attend(const rf_attention_job job)
{
    extern __shared__ __align__(128) char memory[];
    __shared__ slice_queries slice;
    auto &shared = *(rf_prefill_tiles<HEAD_DIM> *)memory;
    rf_attention_work work = rf_find_work(job, RF_PREFILL_QUERIES);
    int end_page = rf_end_page(job, work), warp = threadIdx.x / 32;
    rf_await_inputs();
    rf_use_sparse_pages(work, job, 1);
    if (work.first_page >= end_page)
        return;
    slice.fill(job, work);
    int page_id = slice.id_of(work.first_page);
    load_kv_tile<HEAD_DIM>(job.kv.k_type, shared.keys, slice.keys(job, page_id));

    rf_query_rows rows = rf_query_rows_at(job, work, warp);
    rf_prefill_queries<HEAD_DIM, SHORT_SUMS> queries(shared, rows, job, 0, RF_KEPT_COLS);

    float sums[HEAD_DIM / 8][4] = {};
    for (int page = work.first_page; page < slice.end_page; page += job.n_splits) {
        sync_after_copies();
        load_kv_tile<HEAD_DIM>(job.kv.v_type, shared.values, slice.keys(job, page_id) + job.kv.k_bytes);
        page_id = slice.id_of(page + job.n_splits);

        rf_prefill_weights<SHORT_SUMS> weights = {}; /* or they would hold registers from the page before */
        if (slice.sees(warp, page)) {
            typename decltype(weights)::scores scores = {};
            queries.template add_part<true>(scores, shared, shared.keys);
            queries.template add_part<false>(scores, shared, shared.keys + rf_tile_offset(0, RF_KEPT_COLS));
            rf_rescale_rows(sums, weights.softmax(slice.refresh(rows, warp), scores, page, job.scale));
        }

        sync_after_copies();
        if (page + job.n_splits < slice.end_page)
            load_kv_tile<HEAD_DIM>(job.kv.k_type, shared.keys, slice.keys(job, page_id));
        /* A branch for each part stops the assembler from starting more short sums than there are registers for. */
        constexpr int COLS = SHORT_SUMS ? RF_PANEL_COLS : HEAD_DIM;
#pragma unroll
        for (int col = 0; col < HEAD_DIM; col += COLS)
            if (slice.sees(warp, page))
                weights.add_values((float(&)[COLS / 8][4]) sums[col / 8], shared.values + rf_tile_offset(0, col));
    }
    slice.refresh(rows, warp).store(sums, job);
}

/* Adds the scores of the warp that has the other columns. Both warps get the same bits. `buffer` must be free. */
RF_DEVICE void exchange_scores(float (&scores)[8][4], char *buffer)
{
    auto *partial = (float4(*)[THREADS])buffer;
#pragma unroll
    for (int n = 0; n < 8; n++)
        partial[n][threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 8; n++) {
        float4 other = partial[n][threadIdx.x ^ THREADS / 2];
        scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
    }
}

/* Heads of 512, in the registers and shared memory that a head of 256 takes.
 *
 * Bound:  as above.
 * Layout: a block has half of a slice. Two warps share sixteen queries, and each takes 128 columns of both parts of a
 *         KV tile. One buffer holds the first part of the keys and then of the values, and the other the second. */
__global__ void __launch_bounds__(THREADS, 1) attend_wide(const rf_attention_job job)
{
    constexpr int HEAD_DIM = 512, PART_COLS = rf_kv_parts<HEAD_DIM>::COLS, QUERIES = RF_PREFILL_QUERIES / 2;
    extern __shared__ __align__(128) char memory[];
    __shared__ slice_queries slice;
    auto &shared = *(rf_prefill_tiles<PART_COLS> *)memory;
    char *first = shared.keys, *second = shared.values;
    rf_attention_work work = rf_find_work(job, RF_PREFILL_QUERIES, 2);
    work.first += blockIdx.x % 2 * QUERIES;
    work.n = min(work.n - (int)blockIdx.x % 2 * QUERIES, QUERIES);
    int end_page = rf_end_page(job, work), pair = threadIdx.x / 32 % (QUERIES / 16);
    rf_await_inputs();
    rf_use_sparse_pages(work, job, 2);
    if (work.first_page >= end_page)
        return;
    slice.fill(job, work);
    int page_id = slice.id_of(work.first_page);
    load_kv_tile<HEAD_DIM>(job.kv.k_type, first, slice.keys(job, page_id), 0);

    rf_query_rows rows = rf_query_rows_at(job, work, pair);
    int own_col = threadIdx.x / (THREADS / 2) * RF_KEPT_COLS, own_offset = rf_tile_offset(0, own_col);
    rf_prefill_queries<PART_COLS, false> queries(shared, rows, job, own_col, PART_COLS + own_col);

    float sums[2][RF_KEPT_COLS / 8][4] = {};
    for (int page = work.first_page; page < slice.end_page; page += job.n_splits) {
        float scores[8][4] = {};
        sync_after_copies();
        load_kv_tile<HEAD_DIM>(job.kv.k_type, second, slice.keys(job, page_id), 1);
        if (slice.sees(pair, page))
            queries.add_part<true>(scores, shared, first + own_offset);

        sync_after_copies();
        load_kv_tile<HEAD_DIM>(job.kv.v_type, first, slice.keys(job, page_id) + job.kv.k_bytes, 0);
        if (slice.sees(pair, page))
            queries.add_part<false>(scores, shared, second + own_offset);
        __syncthreads();
        exchange_scores(scores, second);

        rf_prefill_weights<false> weights;
        float2 correction = weights.softmax(slice.refresh(rows, pair), scores, page, job.scale);
        rf_rescale_rows(sums[0], correction);
        rf_rescale_rows(sums[1], correction);

        sync_after_copies();
        load_kv_tile<HEAD_DIM>(job.kv.v_type, second, slice.keys(job, page_id) + job.kv.k_bytes, 1);
        page_id = slice.id_of(page + job.n_splits);
        if (slice.sees(pair, page))
            weights.add_values(sums[0], first + own_offset);

        sync_after_copies();
        if (page + job.n_splits < slice.end_page)
            load_kv_tile<HEAD_DIM>(job.kv.k_type, first, slice.keys(job, page_id), 0);
        if (slice.sees(pair, page))
            weights.add_values(sums[1], second + own_offset);
    }
    slice.refresh(rows, pair);
    asm volatile("" : "+r"(own_col)); /* or the addresses below would be kept in registers through the loop */
    rows.store(sums[0], job, own_col);
    rows.store(sums[1], job, PART_COLS + own_col);
}

} // namespace

void rf_attend_prefill(rf_gpu *gpu, const rf_attention_job &job, bool short_sums)
{
    rf_with_head_dim(job.kv, [&](auto padded_dim) {
        using parts = rf_kv_parts<padded_dim()>;
        static_assert(rf_prefill_tiles<parts::COLS>::BYTES + sizeof(slice_queries) <= RF_CONSUMER_SHARED_BYTES);
        auto narrow = short_sums ? attend<parts::COLS, true> : attend<parts::COLS, false>;
        rf_launch(gpu, parts::COUNT == 1 ? narrow : attend_wide,
                  rf_attention_grid(job, RF_PREFILL_QUERIES, parts::COUNT), THREADS,
                  rf_prefill_tiles<parts::COLS>::BYTES, job);
    });
}
