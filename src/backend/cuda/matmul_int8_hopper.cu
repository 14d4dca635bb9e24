/* matmul_int8_hopper.cu: the dense int8 kernel for sm_90a. */
#include "backend/cuda/matmul_int8.cuh"

namespace
{

constexpr int WARPGROUP = 128, CONSUMERS = 2, THREADS = (1 + CONSUMERS) * WARPGROUP, STAGES = 4;
constexpr int CLUSTER = 2; /* blocks that share their loads of the weights */
constexpr size_t SHARED_BYTES = STAGES * sizeof(rf_int8_stage) + 1024;

__host__ __device__ int count_tiles(const rf_gpu_matmul &matmul, const rf_int8_weights &weights)
{
    return RF_CEIL_DIV(matmul.x.n_rows, CLUSTER * RF_INT8_TILE_ROWS) * weights.n_parts;
}

} // namespace

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backend/cuda/wgmma.cuh"

namespace
{

struct pipeline {
    rf_int8_stage stages[STAGES];
    rf_barrier filled[STAGES], emptied[STAGES];
};

RF_DEVICE void sync_cluster()
{
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* The blocks of a cluster have adjacent rows and the same part. */
RF_DEVICE int2 place(int index, const rf_gpu_matmul &matmul, const rf_int8_weights &weights)
{
    int2 tile = rf_place_tile(index, CLUSTER * RF_INT8_TILE_ROWS, matmul.x.n_rows, weights.n_parts);
    return {tile.x + (int)blockIdx.x % CLUSTER * RF_INT8_TILE_ROWS, tile.y};
}

/* Each block loads its own rows, and its share of the weights for the whole cluster. */
RF_DEVICE void produce(pipeline &shared, const rf_gpu_matmul &matmul, const rf_int8_weights &weights)
{
    constexpr int SHARE_BYTES = sizeof(rf_int8_stage::weights) / CLUSTER;
    int share = blockIdx.x % CLUSTER * SHARE_BYTES;
    unsigned i = 0;
    for (int index = blockIdx.x / CLUSTER; index < count_tiles(matmul, weights); index += gridDim.x / CLUSTER) {
        int2 tile = place(index, matmul, weights);
        const char *x = (const char *)matmul.x.data + (size_t)tile.x * RF_PANEL_BYTES;
        const char *w = weights.panels + (size_t)tile.y * sizeof(rf_int8_stage::weights) + share;
        for (int col = 0; col < matmul.x.pitch; col += RF_PANEL_BYTES, i++) {
            rf_int8_stage &stage = shared.stages[i % STAGES];
            rf_barrier &filled = shared.filled[i % STAGES];
            shared.emptied[i % STAGES].wait(i / STAGES - 1);
            filled.arrive_expecting(sizeof stage);
            filled.copy(stage.x, x, sizeof stage.x);
            filled.copy_to_cluster(stage.weights + share, w, SHARE_BYTES, CLUSTER);
            x += (size_t)matmul.x.n_rows * RF_PANEL_BYTES;
            w += (size_t)weights.n_rows() * RF_PANEL_BYTES;
        }
    }
}

#define SUMS_4(n) "+r"(c[n][0]), "+r"(c[n][1]), "+r"(c[n][2]), "+r"(c[n][3])
#define SUMS_32(n) \
    SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3), SUMS_4(n + 4), SUMS_4(n + 5), SUMS_4(n + 6), SUMS_4(n + 7)

/* c [64, 256] = (add ? c : 0) + a [64, 32] b^T */
RF_DEVICE void wgmma_int8(int (&c)[32][4], uint64_t a, uint64_t b, bool add)
{
    /* clang-format off */
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;"
                 "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5)
                 RF_TEN(6) RF_TEN(7) RF_TEN(8) RF_TEN(9) RF_TEN(10) RF_TEN(11)
                 ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, p; }"
                 : SUMS_32(0), SUMS_32(8), SUMS_32(16), SUMS_32(24)
                 : "l"(a), "l"(b), "r"((int)add));
    /* clang-format on */
}

RF_DEVICE void consume(pipeline &shared, const rf_gpu_matmul &matmul, const rf_int8_weights &weights, int consumer)
{
    constexpr int ROWS = RF_INT8_TILE_ROWS / CONSUMERS;
    auto release = [&](unsigned i) {
        if (threadIdx.x % 32 < CLUSTER)
            shared.emptied[i % STAGES].arrive_in_block(threadIdx.x % 32);
    };
    int sums[32][4] = {};
    unsigned i = 0;
    for (int index = blockIdx.x / CLUSTER; index < count_tiles(matmul, weights); index += gridDim.x / CLUSTER) {
        for (int col = 0; col < matmul.x.pitch; col += RF_PANEL_BYTES, i++) {
            const rf_int8_stage &stage = shared.stages[i % STAGES];
            uint64_t a = rf_describe_rows(stage.x + consumer * ROWS * RF_PANEL_BYTES),
                     b = rf_describe_rows(stage.weights);
            shared.filled[i % STAGES].wait(i / STAGES);
            rf_wgmma_fence();
#pragma unroll
            for (int step = 0; step < RF_PANEL_BYTES / 32; step++)
                wgmma_int8(sums, a + 2 * step, b + 2 * step, step > 0 || col > 0);
            rf_wgmma_commit();
            rf_wgmma_wait<1>();
            if (col > 0)
                release(i - 1);
        }
        int2 tile = place(index, matmul, weights);
        rf_int8_epilogue<16> epilogue(matmul, weights, tile.y, 0);
        rf_wgmma_wait<0>();
#pragma unroll
        for (int n = 0; n < 128; n++)
            asm volatile("" : "+r"(sums[n / 4][n % 4])::"memory");
        release(i - 1);
        epilogue.store(sums, tile.x + consumer * ROWS + threadIdx.x % WARPGROUP / 32 * 16);
    }
}

/* Bound:  the tensor cores.
 * Layout: a block stays on its SM and takes tiles in turn. One thread starts the copies, and two warpgroups multiply 64
 *         rows each. */
__global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)
    multiply_int8(const __grid_constant__ rf_gpu_matmul matmul, const rf_int8_weights weights)
{
    static_assert(sizeof(pipeline) <= SHARED_BYTES, "the host cannot see this struct");
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *(pipeline *)memory;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(CLUSTER * CONSUMERS * WARPGROUP / 32);
        rf_fence_async_proxy();
    }
    sync_cluster();
    rf_await_inputs();
    int group = __shfl_sync(RF_ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 0)
            produce(shared, matmul, weights);
        sync_cluster(); /* a block's shared memory must outlive the other's arrivals */
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        consume(shared, matmul, weights, group - 1);
        sync_cluster();
    }
}

} // namespace

#else

namespace
{

/* A stub that is never launched. */
__global__ void multiply_int8(const rf_gpu_matmul, const rf_int8_weights)
{
}

} // namespace

#endif

void rf_matmul_int8_hopper(rf_gpu *gpu, const rf_gpu_matmul &matmul, const rf_int8_weights &weights)
{
    int n_clusters = RF_MIN(count_tiles(matmul, weights), gpu->n_sms / CLUSTER);
    rf_launch(gpu, multiply_int8, n_clusters * CLUSTER, THREADS, SHARED_BYTES, matmul, weights);
}
