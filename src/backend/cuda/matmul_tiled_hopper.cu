/* matmul_tiled_hopper.cu: the tiled kernel for sm_90a. The weights are wgmma's first operand, which it takes from
 * registers, so they are dequantised where they are used. It serves experts, and steps too short to repay converting a
 * whole matrix. */
#include "backend/cuda/matmul.cuh"

namespace
{

constexpr int WARPGROUP = 128, CONSUMERS = 2, THREADS = (1 + CONSUMERS) * WARPGROUP, N_WARPS = CONSUMERS * 4;
constexpr int ROWS = RF_WGMMA_GROUP_ROWS, BATCH_ROWS = 32, STAGES = 4, STAGE_COLS = RF_TILE_COLS / 2;
constexpr size_t SHARED_BYTES = STAGES * ROWS * STAGE_COLS * sizeof(half) + 8192;

} // namespace

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "backend/cuda/wgmma.cuh"

namespace
{

/* A group of rows times one part of an output's weights. The last task of a block has no rows. */
struct task {
    int n_rows, expert, output, first_tile_row;
    int rows[ROWS], x_rows[ROWS];
};

struct pipeline {
    char stages[STAGES][STAGE_COLS / 64][ROWS * 128]; /* panels, as in half_tile.cuh */
    task tasks[STAGES];                               /* a task has at least two stages, so this many are enough */
    rf_barrier filled[STAGES], emptied[STAGES];
};

RF_DEVICE void find_task(task &next, const rf_gpu_matmul &matmul, int index, int n_parts, int n_groups)
{
    const rf_routing &routing = matmul.routing;
    int part = index % n_parts, nth = index / n_parts;
    int size = RF_ROUND_UP(RF_CEIL_DIV(matmul.x.n_rows, n_groups), BATCH_ROWS);
    rf_expert_group group = {0, nth * size, min(matmul.x.n_rows - nth * size, size)};
    if (nth >= n_groups)
        group = {};
    else if (routing.n_pairs)
        group = routing.groups[nth];
    for (int r = threadIdx.x; r < group.n_pairs; r += WARPGROUP) {
        int row = routing.n_pairs ? routing.order[group.first + r] : group.first + r;
        next.rows[r] = row;
        next.x_rows[r] = routing.n_pairs ? row / routing.pairs_per_row : row;
    }
    if (threadIdx.x == 0) {
        next.output = &rf_find_output(matmul, N_WARPS, part) - matmul.outputs;
        next.n_rows = group.n_pairs, next.expert = group.expert, next.first_tile_row = part * N_WARPS;
    }
    asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUP) : "memory");
}

/* The first thread's plain arrival publishes the task. */
RF_DEVICE void publish(rf_barrier &filled)
{
    filled.arrive_after_copies();
    if (threadIdx.x == 0)
        filled.arrive();
}

/* Gathers the tasks' rows, sixteen threads to a row, and prefetches their weights into L2. */
RF_DEVICE void produce(pipeline &shared, const rf_gpu_matmul &matmul, int n_parts, int n_groups)
{
    int unit = threadIdx.x % 16, first = threadIdx.x / 16;
    for (unsigned nth = 0, i = 0;; nth++) {
        task &own = shared.tasks[nth % STAGES];
        find_task(own, matmul, blockIdx.x + nth * gridDim.x, n_parts, n_groups);
        int n_rows = own.n_rows;
        if (n_rows <= 0) {
            shared.emptied[i % STAGES].wait(i / STAGES - 1);
            publish(shared.filled[i % STAGES]);
            asm volatile("cp.async.wait_all;" ::: "memory");
            return;
        }
        const rf_gpu_weight &weight = matmul.outputs[own.output].weight;
        for (int col = 0; col < weight.n_tile_cols * RF_TILE_COLS; col += STAGE_COLS, i++) {
            if (int tile_row = own.first_tile_row + first; unit == 0 && col % RF_TILE_COLS == 0)
                if (tile_row < weight.n_tile_rows)
                    rf_prefetch_bulk(rf_tile_at(weight, own.expert, tile_row, col / RF_TILE_COLS), weight.tile_bytes);
            char *to = shared.stages[i % STAGES][unit / 8] + (unit ^ first) % 8 * 16;
            const uint16_t *from = matmul.x.data + col + unit * RF_CHUNK_VALUES;
            shared.emptied[i % STAGES].wait(i / STAGES - 1);
#pragma unroll 4
            for (int r = first; r < n_rows; r += 8)
                rf_copy_async(to + r * 128, from + (size_t)own.x_rows[r] * matmul.x.pitch);
            publish(shared.filled[i % STAGES]);
        }
    }
}

using sums_of_rows = float[ROWS / 8][4];

/* c [64, N] += a [64, 16] b^T */
template <int N> RF_DEVICE void wgmma(sums_of_rows &c, const uint32_t (&a)[4], uint64_t b)
{
#define CASE(n, sums)                                                            \
    if constexpr (N == n)                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" sums \
                 "}, {%96,%97,%98,%99}, %100, 1, 1, 1, 0;"                       \
                 : RF_SUMS_32(c, 0), RF_SUMS_32(c, 8), RF_SUMS_32(c, 16)         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
    /* clang-format off */
    CASE(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15");
    CASE(64, RF_FIRST_30 ",%30,%31");
    CASE(96, RF_FIRST_30 RF_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47");
    CASE(128, RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5) ",%60,%61,%62,%63");
    CASE(160, RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5) RF_TEN(6) RF_TEN(7));
    CASE(192, RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5) RF_TEN(6) RF_TEN(7) RF_TEN(8) ",%90,%91,%92,%93,%94,%95");
    /* clang-format on */
#undef CASE
}

/* sums += the tile times stages i and i + 1, of which it takes the fewest batches that cover `n_rows`. */
template <int N = BATCH_ROWS>
RF_DEVICE void multiply_tile(sums_of_rows &sums, const uint32_t (&a)[16][4], pipeline &shared, unsigned i, int n_rows)
{
    if constexpr (N < ROWS)
        if (n_rows > N)
            return multiply_tile<N + BATCH_ROWS>(sums, a, shared, i, n_rows);
#pragma unroll
    for (int s = 0; s < 2; s++) {
        uint64_t b = rf_describe_rows(shared.stages[(i + s) % STAGES]);
        shared.filled[(i + s) % STAGES].wait(i / STAGES);
        rf_fence_async_proxy();
        rf_wgmma_fence();
#pragma unroll
        for (int k = 0; k < 8; k++)
            wgmma<N>(sums, a[8 * s + k], b + (k / 4 * ROWS * 128 + k % 4 * 32) / 16);
        rf_wgmma_commit();
    }
    rf_wgmma_wait<1>();
    if (threadIdx.x % 32 == 0)
        shared.emptied[i % STAGES].arrive();
    rf_wgmma_wait<0>(sums);
    if (threadIdx.x % 32 == 0)
        shared.emptied[(i + 1) % STAGES].arrive();
}

template <typename Store> RF_DEVICE void for_each_row(const sums_of_rows &sums, const task &own, Store store)
{
    int lane = threadIdx.x % 32, n_rows = own.n_rows;
#pragma unroll
    for (int first = 0; first < ROWS; first += BATCH_ROWS) {
        if (first >= n_rows)
            return;
        int rows[BATCH_ROWS / 4];
#pragma unroll
        for (int i = 0; i < BATCH_ROWS / 4; i++)
            rows[i] = own.rows[first + rf_row_of_sums(i, lane)];
#pragma unroll
        for (int i = 0; i < BATCH_ROWS / 4; i++)
            if (first + rf_row_of_sums(i, lane) < n_rows)
                store(rows[i], sums[first / 8 + i / 2][i % 2], sums[first / 8 + i / 2][i % 2 + 2]);
    }
}

RF_DEVICE void store_sums(const sums_of_rows &sums, const rf_gpu_matmul &matmul, const task &own, int tile_row)
{
    const rf_matmul_output &output = matmul.outputs[own.output];
    float scale = rf_matrix_scale(output.weight, own.expert);
    int col = tile_row * RF_TILE_ROWS + threadIdx.x % 32 / 4 * 2, pitch = output.pitch;
    half *halves = (half *)output.out + col;
    if (matmul.mode == RF_STORE_F16)
        for_each_row(sums, own, [&](int row, float first, float second) {
            *(half2 *)(halves + (size_t)row * pitch) = __floats2half2_rn(first * scale, second * scale);
        });
    else
        for_each_row(sums, own, [&](int row, float first, float second) {
            rf_store_pair(matmul, output, row, matmul.x.scales[row], col, first * scale, second * scale);
        });
}

RF_DEVICE void consume(pipeline &shared, const rf_gpu_matmul &matmul)
{
    int warp = rf_warp_index() - WARPGROUP / 32;
    for (unsigned nth = 0, i = 0;; nth++) {
        shared.filled[i % STAGES].wait(i / STAGES);
        const task &own = shared.tasks[nth % STAGES];
        int n_rows = __shfl_sync(RF_ALL_LANES, own.n_rows, 0), tile_row = own.first_tile_row + warp;
        if (n_rows <= 0)
            return;
        const rf_gpu_weight &weight = matmul.outputs[__shfl_sync(RF_ALL_LANES, own.output, 0)].weight;
        /* Warps past the last row of tiles repeat it. */
        const uint8_t *tile = rf_tile_at(weight, own.expert, min(tile_row, weight.n_tile_rows - 1), 0);
        sums_of_rows sums = {};
#pragma unroll 1
        for (int k = 0; k < weight.n_tile_cols; k++, i += 2, tile += weight.tile_bytes) {
            uint32_t a[16][4];
            rf_load_fragments(a, weight, tile);
            multiply_tile(sums, a, shared, i, n_rows);
        }
        if (tile_row < weight.n_tile_rows)
            store_sums(sums, matmul, own, tile_row);
    }
}

/* Bound:  the tensor cores for groups of 128 rows or more, and otherwise the latency of dequantising.
 * Layout: a block stays on its SM and takes tasks in turn. One warpgroup gathers rows. In the other two, each warp has
 * a row of tiles, and one warpgroup dequantises while the other multiplies. */
__global__ void __launch_bounds__(THREADS, 1)
    multiply_tiled(const __grid_constant__ rf_gpu_matmul matmul, int n_parts, int n_groups)
{
    static_assert(sizeof(pipeline) <= SHARED_BYTES, "the host cannot see this struct");
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *(pipeline *)memory;
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].init(WARPGROUP + 1);
        shared.emptied[threadIdx.x].init(N_WARPS);
    }
    __syncthreads();
    rf_await_inputs();
    if (rf_warp_index() < WARPGROUP / 32) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        produce(shared, matmul, n_parts, n_groups);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(shared, matmul);
    }
}

} // namespace

#else

namespace
{

/* A stub that is never launched. The host recognises it by its launch bound. */
__global__ void __launch_bounds__(32) multiply_tiled(const rf_gpu_matmul, int, int)
{
}

} // namespace

#endif

bool rf_gpu_has_wgmma(rf_gpu *gpu)
{
    cudaFuncAttributes built;
    return gpu->shared_bytes >= SHARED_BYTES &&
           rf_gpu_check(gpu, cudaFuncGetAttributes(&built, multiply_tiled), "loading a kernel") &&
           built.maxThreadsPerBlock >= THREADS;
}

void rf_gpu_matmul_tiled_hopper(rf_gpu *gpu, const rf_gpu_matmul *matmul)
{
    int n_parts = rf_count_parts(matmul, N_WARPS), n_rows = matmul->x.n_rows;
    int n_groups = matmul->routing.n_groups;
    if (!matmul->routing.n_pairs) /* smaller groups, if those would leave SMs idle */
        n_groups = RF_MAX(RF_CEIL_DIV(n_rows, ROWS), RF_MIN(gpu->n_sms / n_parts, RF_CEIL_DIV(n_rows, BATCH_ROWS)));
    rf_launch(gpu, multiply_tiled, RF_MIN(n_parts * n_groups, gpu->n_sms), THREADS, SHARED_BYTES, *matmul, n_parts,
              n_groups);
}
