/* attention_hopper.cu: attention for large steps and heads of 256 on sm_90a, after FlashAttention-3 (arXiv 2407.08608).
 */
#include "backend/cuda/attention.cuh"

namespace
{

constexpr int WIDTH = 256, TILE_BYTES = RF_TILE_ROWS * WIDTH * 2;
constexpr int GROUP = 128, CONSUMERS = 2, THREADS = (1 + CONSUMERS) * GROUP;
constexpr int QUANTISED_BYTES = RF_PAGE_TOKENS * WIDTH / RF_KV_BLOCK * (rf_kv_code_bytes(RF_KV_Q8_0) + 2);
constexpr size_t SHARED_BYTES = (CONSUMERS + 4) * TILE_BYTES + 2 * QUANTISED_BYTES + 128;

} // namespace

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backend/cuda/hopper.cuh"

namespace
{

/* Groups number their barriers from 1, as 0 is the block's. */
RF_DEVICE void sync_group(int group)
{
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(GROUP) : "memory");
}

/* The way of a block's keys, or of its values. Two tiles take turns to hold the i-th sheet. */
struct ring {
    char tiles[2][TILE_BYTES];
    char quantised[QUANTISED_BYTES]; /* such a sheet lands here first, a turn ahead */
};

struct ring_barriers {
    rf_barrier landed, filled[2], emptied[2];
};

struct memory_layout {
    char queries[CONSUMERS][TILE_BYTES];
    ring rings[2];
    ring_barriers barriers[2];
};

static_assert(sizeof(ring) % 1024 == 0, "tiles stay aligned");
static_assert(sizeof(memory_layout) <= SHARED_BYTES, "the host cannot see this struct");

template <bool VALUES> struct channel {
    ring &data;
    ring_barriers &sync;
    const rf_kv_pages &kv;

    __device__ __forceinline__ channel(memory_layout &shared, const rf_attention_job &job)
        : data(shared.rings[VALUES]), sync(shared.barriers[VALUES]), kv(job.kv)
    {
    }

    __device__ __forceinline__ rf_kv_type type() const
    {
        return VALUES ? kv.v_type : kv.k_type;
    }

    __device__ __forceinline__ void init() const
    {
        sync.landed.init(1);
        for (int i = 0; i < 2; i++) {
            sync.filled[i].init(type() == RF_KV_F16 ? 1 : GROUP);
            sync.emptied[i].init(CONSUMERS * GROUP / 32);
        }
    }

    /* By the producer, which names a page by its keys. */
    __device__ __forceinline__ void order(const char *page) const
    {
        if (type() != RF_KV_F16 && page && threadIdx.x == 0)
            sync.landed.arrive_and_copy(data.quantised, page + VALUES * kv.k_bytes, VALUES ? kv.v_bytes : kv.k_bytes);
    }

    __device__ __forceinline__ void fill(unsigned i, const char *page, const char *next_page) const
    {
        char *tile = data.tiles[i % 2];
        if (type() != RF_KV_F16) {
            rf_kv_reader<WIDTH, GROUP> reader;
            sync.landed.wait(i);
            reader.start(type(), tile, data.quantised);
            sync_group(0);
            order(next_page);
            sync.emptied[i % 2].wait(i / 2 - 1);
            reader.finish(type(), tile);
            rf_publish_shared();
            sync.filled[i % 2].arrive();
        } else if (threadIdx.x == 0) {
            sync.emptied[i % 2].wait(i / 2 - 1);
            sync.filled[i % 2].arrive_and_copy(tile, page + VALUES * kv.k_bytes, TILE_BYTES);
        }
    }

    /* By the consumers. */
    __device__ __forceinline__ const char *take(unsigned i) const
    {
        sync.filled[i % 2].wait(i / 2);
        return data.tiles[i % 2];
    }

    __device__ __forceinline__ void release(unsigned i) const
    {
        if (threadIdx.x % 32 == 0)
            sync.emptied[i % 2].arrive();
    }
};

using key_channel = channel<false>;
using value_channel = channel<true>;

/* Keys go one page ahead of values, as the consumers use them. */
RF_DEVICE void produce(memory_layout &shared, const rf_attention_job &job, const rf_attention_share &share, int n_turns)
{
    key_channel keys(shared, job);
    value_channel values(shared, job);
    auto page_at = [&](int i) { return i < n_turns ? rf_keys_of(job, share, share.part + i * job.n_parts) : NULL; };
    const char *previous = NULL, *page = page_at(0), *next = page_at(1);
    keys.order(page);
    values.order(page);
    for (int i = 0; i <= n_turns; i++) {
        const char *later = page_at(i + 2);
        if (page)
            keys.fill(i, page, next);
        if (previous)
            values.fill(i - 1, previous, page);
        previous = page, page = next, next = later;
    }
}

/* Puts a consumer's 64 queries in their tile. */
RF_DEVICE void load_queries(char *tile, const rf_query_rows &rows, const rf_attention_job &job, int consumer)
{
    uint32_t fragments[WIDTH / 16][4];
#pragma unroll
    for (int k = 0; k < WIDTH / 16; k++)
        rows.load(fragments[k], job, k);
    int row = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 4;
    char *own = tile + threadIdx.x % 4 * 4;
#pragma unroll
    for (int k = 0; k < WIDTH / 16; k++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            *(uint32_t *)(own + rf_tile_offset(row, k % 4 * 16 + i / 2 * 8) + rf_tile_offset(i % 2 * 8, k / 4 * 64)) =
                fragments[k][i];
    rf_publish_shared();
    sync_group(1 + consumer);
}

RF_DEVICE void start_scores(float (&scores)[8][4], const char *queries, const char *keys)
{
    rf_group_tile a(queries), b(keys);
    rf_pin(scores);
    rf_group_begin();
    rf_group_mma_nk<false>(scores, a.at(0, 0), b.at(0, 0));
#pragma unroll
    for (int col = 16; col < WIDTH; col += 16)
        rf_group_mma_nk<true>(scores, a.at(0, col), b.at(0, col));
    rf_group_commit();
}

RF_DEVICE void start_sums(float (&sums)[WIDTH / 8][4], const uint32_t (&weights)[4][4], const char *values)
{
    rf_group_tile b(values);
    rf_pin(sums);
    rf_group_begin();
#pragma unroll
    for (int k = 0; k < 4; k++)
        rf_group_mma_kn(sums, weights[k], b.at(16 * k, 0));
    rf_group_commit();
}

RF_DEVICE void narrow(uint32_t (&weights)[4][4], const float (&scores)[8][4])
{
#pragma unroll
    for (int k = 0; k < 4; k++)
        rf_c_to_a(weights[k], scores[2 * k], scores[2 * k + 1]);
}

/* A page's softmax runs while the tensor cores still sum the values of the page before. */
RF_DEVICE void consume(memory_layout &shared, const rf_attention_job &job, const rf_attention_share &share, int n_turns,
                       int consumer)
{
    rf_query_rows rows = rf_query_rows_at(job, share, threadIdx.x / 32 - GROUP / 32);
    char *queries = shared.queries[consumer];
    load_queries(queries, rows, job, consumer);
    key_channel keys(shared, job);
    value_channel values(shared, job);
    float sums[WIDTH / 8][4] = {}, scores[8][4] = {};
    uint32_t weights[4][4];

    start_scores(scores, queries, keys.take(0));
    rf_group_wait<0>(scores);
    keys.release(0);
    rows.weigh(scores, share.part, job.scale);
    narrow(weights, scores);
    const char *next_keys = keys.take(min(1, n_turns - 1));
    for (int i = 1; i < n_turns; i++) {
        start_scores(scores, queries, next_keys);
        start_sums(sums, weights, values.take(i - 1));
        rf_group_wait<1>(scores);
        keys.release(i);
        float2 shrink = rows.weigh(scores, share.part + i * job.n_parts, job.scale);
        /* This wait is a loop, which keeps the assembler from lifting the next one above the softmax. */
        rf_pin(scores);
        next_keys = keys.take(min(i + 1, n_turns - 1));
        rf_group_wait<0>(sums);
        values.release(i - 1);
        rf_shrink_rows(sums, shrink);
        narrow(weights, scores);
    }
    start_sums(sums, weights, values.take(n_turns - 1));
    rf_group_wait<0>(sums);
    rows.store(sums, job);
}

/* Bound:  the tensor cores, and nearly as tightly the shared memory that feeds them.
 * Layout: one group of four warps fills tiles, expanding quantised sheets; two consume them, with 64 queries each. */
__global__ void __launch_bounds__(THREADS, 1) attend(const rf_attention_job job)
{
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *(memory_layout *)memory;
    rf_attention_share share = rf_find_share(job, RF_PREFILL_QUERIES);
    int n_turns = RF_CEIL_DIV(rf_pages_seen(job, share) - share.part, job.n_parts);
    if (threadIdx.x == 0) {
        key_channel(shared, job).init();
        value_channel(shared, job).init();
        rf_publish_shared();
    }
    __syncthreads();
    rf_await_inputs();
    if (n_turns <= 0)
        return;
    /* The shuffle tells the compiler that a warp's lanes agree, which keeps addresses in its uniform registers. */
    int group = __shfl_sync(RF_ALL_LANES, threadIdx.x / GROUP, 0);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        produce(shared, job, share, n_turns);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
        consume(shared, job, share, n_turns, group - 1);
    }
}

} // namespace

#else

namespace
{

/* Never launched: the host knows it by its bound. */
__global__ void __launch_bounds__(32) attend(const rf_attention_job)
{
}

} // namespace

#endif

bool rf_attend_hopper(rf_card *card, const rf_attention_job &job)
{
    cudaFuncAttributes built;
    if (job.kv.width != WIDTH || card->shared_bytes < SHARED_BYTES ||
        !rf_card_check(card, cudaFuncGetAttributes(&built, attend), "loading a kernel") ||
        built.maxThreadsPerBlock < THREADS)
        return false;
    rf_launch(card, attend, rf_attention_grid(job, RF_PREFILL_QUERIES), THREADS, SHARED_BYTES, job);
    return true;
}
