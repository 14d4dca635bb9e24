/* attention_hopper.cu: large steps on sm_90a, after FlashAttention-3 (arXiv 2407.08608). */
#include "backend/cuda/attention.cuh"

namespace
{

constexpr int WARPGROUP = 128, CONSUMERS = 2, THREADS = (1 + CONSUMERS) * WARPGROUP;

/* With heads of 512, the accumulators have room for one part of the values. So two blocks compute the same scores, and
 * each takes one part. Their queries leave shared memory for only three tiles. */
template <int HEAD_DIM> struct config : rf_kv_parts<HEAD_DIM> {
    using parts = rf_kv_parts<HEAD_DIM>;
    static constexpr int KEY_STAGES = (64 << 10) / parts::BYTES, VALUE_STAGES = KEY_STAGES / parts::COUNT;
    static constexpr size_t SHARED_BYTES = (CONSUMERS * parts::COUNT + KEY_STAGES + VALUE_STAGES) * parts::BYTES + 1024;
};

} // namespace

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backend/cuda/hopper.cuh"

namespace
{

/* A pipeline in shared memory. Stage i % STAGES contains the block's i-th part of keys, or of values. */
template <int HEAD_DIM, int STAGES> struct pipeline {
    using parts = rf_kv_parts<HEAD_DIM>;
    char (*tiles)[parts::BYTES];
    rf_barrier *filled, *emptied;

    __device__ __forceinline__ void init(rf_kv_type type) const
    {
        for (int i = 0; i < STAGES; i++) {
            filled[i].init(type == RF_KV_F16 ? 1 : WARPGROUP);
            emptied[i].init(CONSUMERS * WARPGROUP / 32);
        }
    }

    /* Called by the producer. */
    __device__ __forceinline__ void fill(unsigned i, rf_kv_type type, const char *kv_tile, int part) const
    {
        unsigned stage = i % STAGES;
        if (type != RF_KV_F16) {
            rf_kv_reader<HEAD_DIM, WARPGROUP> reader;
            reader.start(type, tiles[stage], kv_tile, part);
            emptied[stage].wait(i / STAGES - 1);
            reader.finish(type, tiles[stage]);
            rf_fence_async_proxy();
            filled[stage].arrive();
        } else if (threadIdx.x == 0) {
            emptied[stage].wait(i / STAGES - 1);
            filled[stage].arrive_and_copy(tiles[stage], kv_tile + part * parts::BYTES, parts::BYTES);
        }
    }

    /* Called by the consumers. */
    __device__ __forceinline__ const char *acquire(unsigned i) const
    {
        filled[i % STAGES].wait(i / STAGES);
        return tiles[i % STAGES];
    }

    __device__ __forceinline__ void release(unsigned i) const
    {
        if (threadIdx.x % 32 == 0)
            emptied[i % STAGES].arrive();
    }
};

template <int HEAD_DIM> struct tiles : config<HEAD_DIM> {
    using config<HEAD_DIM>::COUNT, config<HEAD_DIM>::BYTES, config<HEAD_DIM>::KEY_STAGES,
        config<HEAD_DIM>::VALUE_STAGES;
    char queries[CONSUMERS][COUNT * BYTES], key_tiles[KEY_STAGES][BYTES], value_tiles[VALUE_STAGES][BYTES];
    rf_barrier filled[2][KEY_STAGES], emptied[2][KEY_STAGES];

    __device__ __forceinline__ pipeline<HEAD_DIM, KEY_STAGES> keys()
    {
        return {key_tiles, filled[0], emptied[0]};
    }

    __device__ __forceinline__ pipeline<HEAD_DIM, VALUE_STAGES> values()
    {
        return {value_tiles, filled[1], emptied[1]};
    }
};

/* Loads keys one page ahead of values, which is the order in which the consumers use them. */
template <int HEAD_DIM>
RF_DEVICE void produce(tiles<HEAD_DIM> &shared, const rf_attention_job &job, const rf_attention_work &work,
                       int n_iterations)
{
    constexpr int N_PARTS = rf_kv_parts<HEAD_DIM>::COUNT;
    const char *previous = NULL, *kv_tile = rf_keys_of(job, work, work.first_page);
    for (int i = 0; i <= n_iterations; i++) {
        const char *next = rf_keys_of(job, work, work.first_page + min(i + 1, n_iterations - 1) * job.n_splits);
        if (job.kv.k_type != RF_KV_F16 || job.kv.v_type != RF_KV_F16)
            rf_kv_prefetch<WARPGROUP>(job.kv, next);
#pragma unroll 1
        for (int part = 0; part < N_PARTS && i < n_iterations; part++)
            shared.keys().fill(i * N_PARTS + part, job.kv.k_type, kv_tile, part);
        if (i > 0)
            shared.values().fill(i - 1, job.kv.v_type, previous + job.kv.k_bytes, blockIdx.x % N_PARTS);
        previous = kv_tile;
        kv_tile = next;
    }
}

/* Puts a consumer's 64 queries in their tile. */
template <int HEAD_DIM>
RF_DEVICE void load_queries(char *tile, const rf_query_rows &rows, const rf_attention_job &job, int consumer)
{
    uint32_t fragments[HEAD_DIM / 16][4];
#pragma unroll
    for (int k = 0; k < HEAD_DIM / 16; k++)
        rows.load(fragments[k], job, k);
    int row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
    char *own = tile + threadIdx.x % 4 * 4;
#pragma unroll
    for (int k = 0; k < HEAD_DIM / 16; k++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            *(uint32_t *)(own + rf_tile_offset(row, k % 4 * 16 + i / 2 * 8) + rf_tile_offset(i % 2 * 8, k / 4 * 64)) =
                fragments[k][i];
    rf_fence_async_proxy();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(WARPGROUP) : "memory");
}

/* Starts Q K^T over one part. */
template <int COLS, bool ADD> RF_DEVICE void start_part(float (&scores)[8][4], const char *queries, const char *keys)
{
    rf_wgmma_descriptor a(queries), b(keys);
    if (!ADD)
        rf_fence_registers(scores);
    rf_wgmma_fence();
    rf_wgmma_nk<ADD>(scores, a.at(0, 0), b.at(0, 0));
#pragma unroll
    for (int col = 16; col < COLS; col += 16)
        rf_wgmma_nk<true>(scores, a.at(0, col), b.at(0, col));
    rf_wgmma_commit();
}

/* Starts the scores of the i-th page, whose first part the caller has acquired. The caller releases the last part. */
template <int HEAD_DIM>
RF_DEVICE void start_scores(float (&scores)[8][4], tiles<HEAD_DIM> &shared, const char *queries, const char *keys,
                            int i)
{
    using parts = rf_kv_parts<HEAD_DIM>;
    start_part<parts::COLS, false>(scores, queries, keys);
    if constexpr (parts::COUNT == 2) {
        start_part<parts::COLS, true>(scores, queries + parts::BYTES, shared.keys().acquire(2 * i + 1));
        rf_wgmma_wait<1>();
        shared.keys().release(2 * i);
    }
}

template <int N> RF_DEVICE void start_sums(float (&sums)[N][4], const uint32_t (&weights)[4][4], const char *values)
{
    rf_wgmma_descriptor b(values);
    rf_fence_registers(sums);
    rf_wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++)
        rf_wgmma_kn(sums, weights[k], b.at(16 * k, 0));
    rf_wgmma_commit();
}

/* A page's softmax overlaps with the tensor cores' P V matmul for the previous page. */
template <int HEAD_DIM>
RF_DEVICE void consume(tiles<HEAD_DIM> &shared, const rf_attention_job &job, const rf_attention_work &work,
                       int n_iterations, int consumer)
{
    constexpr int COLS = rf_kv_parts<HEAD_DIM>::COLS, N_PARTS = rf_kv_parts<HEAD_DIM>::COUNT;
    rf_query_rows rows = rf_query_rows_at(job, work, threadIdx.x / 32 - WARPGROUP / 32);
    char *queries = shared.queries[consumer];
    load_queries<HEAD_DIM>(queries, rows, job, consumer);
    auto keys = shared.keys();
    auto values = shared.values();
    float sums[COLS / 8][4] = {}, scores[8][4] = {};
    uint32_t weights[4][4];

    start_scores(scores, shared, queries, keys.acquire(0), 0);
    rf_wgmma_wait<0>(scores);
    keys.release(N_PARTS - 1);
    rows.online_softmax(scores, work.first_page, job.scale);
    rf_cast_weights(weights, scores);
    const char *next_keys = keys.acquire(min(1, n_iterations - 1) * N_PARTS);
    for (int i = 1; i < n_iterations; i++) {
        start_scores(scores, shared, queries, next_keys, i);
        start_sums(sums, weights, values.acquire(i - 1));
        rf_wgmma_wait<1>(scores);
        keys.release((i + 1) * N_PARTS - 1);
        float2 correction = rows.online_softmax(scores, work.first_page + i * job.n_splits, job.scale);
        /* This wait is a loop, which stops the assembler from hoisting the next wait above the softmax. */
        rf_fence_registers(scores);
        next_keys = keys.acquire(min(i + 1, n_iterations - 1) * N_PARTS);
        rf_wgmma_wait<0>(sums);
        values.release(i - 1);
        rf_rescale_rows(sums, correction);
        rf_cast_weights(weights, scores);
    }
    start_sums(sums, weights, values.acquire(n_iterations - 1));
    rf_wgmma_wait<0>(sums);
    rows.store(sums, job, blockIdx.x % N_PARTS * COLS);
}

/* Bound:  the tensor cores, and almost equally the shared memory that feeds them.
 * Layout: one producer warpgroup loads and dequantises KV tiles; two consumer warpgroups take 64 queries each. */
template <int HEAD_DIM> __global__ void __launch_bounds__(THREADS, 1) attend(const rf_attention_job job)
{
    using sizes = config<HEAD_DIM>;
    static_assert(sizeof(tiles<HEAD_DIM>) <= sizes::SHARED_BYTES, "the host cannot see this struct");
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *(tiles<HEAD_DIM> *)memory;
    rf_attention_work work = rf_find_work(job, RF_PREFILL_QUERIES, sizes::COUNT);
    if (threadIdx.x == 0) {
        shared.keys().init(job.kv.k_type);
        shared.values().init(job.kv.v_type);
        rf_fence_async_proxy();
    }
    __syncthreads();
    rf_await_inputs();
    rf_use_sparse_pages(work, job, sizes::COUNT);
    int n_iterations = RF_CEIL_DIV(rf_end_page(job, work) - work.first_page, job.n_splits);
    if (n_iterations <= 0)
        return;
    /* The shuffle shows the compiler that the value is warp-uniform, so addresses stay in uniform registers. */
    int group = __shfl_sync(RF_ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        produce(shared, job, work, n_iterations);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
        consume(shared, job, work, n_iterations, group - 1);
    }
}

} // namespace

#else

namespace
{

/* A stub that is never launched. */
template <int HEAD_DIM> __global__ void attend(const rf_attention_job)
{
}

} // namespace

#endif

void rf_attend_hopper(rf_gpu *gpu, const rf_attention_job &job)
{
    rf_with_head_dim(job.kv, [&](auto padded_dim) {
        using sizes = config<padded_dim()>;
        rf_launch(gpu, attend<padded_dim()>, rf_attention_grid(job, RF_PREFILL_QUERIES, sizes::COUNT), THREADS,
                  sizes::SHARED_BYTES, job);
    });
}
