/* delta_scan.cu: the stage of the chunked delta net that goes through the chunks in order. */
#include "backend/cuda/delta_chunked.cuh"
#include "backend/cuda/hopper.cuh"

namespace
{

constexpr int HEAD_THREADS = 2 * DIM; /* in `scan`, a warp has 16 columns */

struct alignas(1024) scan_stage {
    char q[TILE_BYTES], k[TILE_BYTES];
    rf_solution solved;
};

static_assert(2 * sizeof(scan_stage) <= 99 * 1024, "what consumer GPUs allow");

/* `scan` works on transposed matrices, so a warp's 16 columns of S are the rows of its fragments and it needs no other
 * warp's data. Fragment rows g and g + 8 are two adjacent columns. A `by_token` has a value for each token of a
 * chunk. */
using by_token = float[CHUNK / 8][4];

RF_DEVICE int own_token(int n, int i)
{
    return 8 * n + threadIdx.x % 4 * 2 + i % 2;
}

template <int THREADS> RF_DEVICE void load_stage(scan_stage &stage, const rf_chunk_job &job, int chunk, int head)
{
    int key_head = rf_delta_key_head(job.net, head), at = TILE_BYTES + 16 * threadIdx.x;
    const char *solved = (const char *)job.solved(chunk, head);
    rf_tile_copy<TILE_BYTES, THREADS>(stage.q, job.tile(chunk, key_head), threadIdx.x);
    rf_tile_copy<TILE_BYTES, THREADS>(stage.k, job.tile(chunk, job.net.n_key_heads + key_head), threadIdx.x);
    rf_tile_copy<TILE_BYTES, THREADS>(stage.solved.tile, solved, threadIdx.x);
    if (at < sizeof(rf_solution))
        rf_copy_async((char *)&stage.solved + at, solved + at);
}

RF_DEVICE void scale_tokens(by_token &x, const float *factors)
{
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++) {
        float2 pair = *(const float2 *)(factors + own_token(n, 0));
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[n][i] *= i % 2 ? pair.y : pair.x;
    }
}

/* The scan's matmuls, which run in the background on Hopper. `start_nk` is y += a B^T, where B is the K 16 columns of a
 * tile from `first_col` on, and is lower triangular if it is square. `start_kn` is y += a B. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int K> RF_DEVICE void start_nk(by_token &y, const uint32_t (&a)[K][4], const char *tile, int first_col = 0)
{
    rf_wgmma_descriptor b(tile);
    rf_fence_registers(y);
    rf_wgmma_fence();
#pragma unroll
    for (int k = 0; k < K; k++)
        rf_wgmma_nk(y, a[k], b.at(0, first_col + 16 * k));
    rf_wgmma_commit();
}

RF_DEVICE void start_kn(float (&y)[DIM / 8][4], const uint32_t (&a)[CHUNK / 16][4], const char *tile)
{
    rf_wgmma_descriptor b(tile);
    rf_fence_registers(y);
    rf_wgmma_fence();
#pragma unroll
    for (int k = 0; k < CHUNK / 16; k++)
        rf_wgmma_kn(y, a[k], b.at(16 * k, 0));
    rf_wgmma_commit();
}

template <int PENDING, int N> RF_DEVICE void finish(float (&y)[N][4])
{
    rf_wgmma_wait<PENDING>(y);
}

#else

template <int K> RF_DEVICE void start_nk(by_token &y, const uint32_t (&a)[K][4], const char *tile, int first_col = 0)
{
#pragma unroll
    for (int k = 0; k < K; k++)
#pragma unroll
        for (int n = 16 * K == CHUNK ? k : 0; n < CHUNK / 16; n++)
            rf_mma_nk(y[2 * n], y[2 * n + 1], a[k], tile, n, first_col / 16 + k);
}

RF_DEVICE void start_kn(float (&y)[DIM / 8][4], const uint32_t (&a)[CHUNK / 16][4], const char *tile)
{
#pragma unroll
    for (int k = 0; k < CHUNK / 16; k++)
#pragma unroll
        for (int n = 0; n < DIM / 16; n++)
            rf_mma_kn(y[2 * n], y[2 * n + 1], a[k], tile, k, n);
}

template <int PENDING, int N> RF_DEVICE void finish(float (&)[N][4])
{
}

#endif

template <int K> RF_DEVICE void cast(uint32_t (&a)[K][4], const float (&x)[2 * K][4])
{
#pragma unroll
    for (int k = 0; k < K; k++)
        rf_c_to_a(a[k], x[2 * k], x[2 * k + 1]);
}

/* Computes U, O and S as in the last three equations at the top of the file. `out` must start as zeros. The caller
 * finishes S. */
RF_DEVICE void advance(by_token &out, float (&S)[DIM / 8][4], const scan_stage &stage, const half2 (&v)[CHUNK / 8][2])
{
    const rf_solution &solved = stage.solved;
    by_token residual = {}, U = {};
    uint32_t state[DIM / 16][4], a[CHUNK / 16][4], decayed[CHUNK / 16][4];
    rf_fence_registers(out); /* or the zeros would be copied from a matmul's registers, which waits for it */
    rf_fence_registers(U);
    cast(state, S);
    float decay = solved.from_start[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < DIM / 2; i++)
        S[i / 4][i % 4] *= decay;
    rf_fence_registers(S);
    start_nk(residual, state, stage.k);
    start_nk(out, state, stage.q);

    finish<1>(residual);
    scale_tokens(residual, solved.from_start);
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            residual[n][i] = (i < 2 ? __low2float(v[n][i % 2]) : __high2float(v[n][i % 2])) - residual[n][i];
    cast(a, residual);
    start_nk(U, a, solved.tile);
    finish<1>(out);
    scale_tokens(out, solved.from_start);

    finish<0>(U);
    cast(a, U);
    start_nk(out, a, solved.tile, CHUNK);
    scale_tokens(U, solved.to_end);
    cast(decayed, U);
    start_kn(S, decayed, stage.k);
    finish<1>(out);
}

/* Bound:  one SM's shared memory or tensor cores, because a head's chunks are sequential.
 * Layout: a block for each value head and span, or for each part of its columns. S stays in registers, and the next
 *         chunk loads during the current one. */
template <int THREADS> __global__ void __launch_bounds__(THREADS, 1) scan(const rf_chunk_job job)
{
    constexpr int N_PARTS = HEAD_THREADS / THREADS;
    extern __shared__ __align__(1024) char memory[];
    auto stages = (scan_stage *)memory;
    const rf_delta_net &net = job.net;
    rf_gpu_span span = job.step.spans[blockIdx.y];
    int head = blockIdx.x / N_PARTS, chunk = rf_first_slice(job.step, blockIdx.y, 1, CHUNK);
    int own_thread = blockIdx.x % N_PARTS * THREADS + threadIdx.x, col = own_thread / 4 * 2;
    float *state = rf_delta_state(net, span, head) + col * DIM;
    rf_await_inputs();

    auto values_at = [&](int of_chunk, int n, int e) {
        char *tile = job.tile(of_chunk, 2 * net.n_key_heads + head);
        return (half2 *)(tile + rf_tile_offset(own_token(0, e), col) + n * 8 * 128);
    };
    half2 v[CHUNK / 8][2], next_v[CHUNK / 8][2];
    int end_chunk = chunk + RF_CEIL_DIV(span.n_rows, CHUNK);
    auto load_chunk = [&](int of_chunk) {
        load_stage<THREADS>(stages[of_chunk & 1], job, of_chunk, head);
        rf_prefetch(job.tile(of_chunk, 2 * net.n_key_heads + head) +
                    own_thread * 64); /* the loads below may be delayed */
        rf_copy_commit();
#pragma unroll
        for (int i = 0; i < CHUNK / 4; i++)
            next_v[i / 2][i % 2] = *values_at(of_chunk, i / 2, i % 2);
    };
    load_chunk(chunk);
    float S[DIM / 8][4];
#pragma unroll
    for (int n = 0; n < DIM / 8; n++)
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float2 pair = *(float2 *)(state + r * DIM + own_token(n, 0));
            S[n][2 * r] = pair.x, S[n][2 * r + 1] = pair.y;
        }

#pragma unroll 1
    for (; chunk < end_chunk; chunk++) {
#pragma unroll
        for (int i = 0; i < CHUNK / 4; i++)
            v[i / 2][i % 2] = next_v[i / 2][i % 2];
        rf_copy_wait<0>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        rf_fence_async_proxy();
#endif
        __syncthreads();
        if (chunk + 1 < end_chunk)
            load_chunk(chunk + 1);
        by_token out = {};
        advance(out, S, stages[chunk & 1], v);
#pragma unroll
        for (int i = 0; i < CHUNK / 4; i++)
            *values_at(chunk, i / 2, i % 2) = __floats2half2_rn(out[i / 2][i % 2], out[i / 2][2 + i % 2]);
        finish<0>(S);
    }

#pragma unroll
    for (int n = 0; n < DIM / 8; n++)
#pragma unroll
        for (int r = 0; r < 2; r++)
            *(float2 *)(state + r * DIM + own_token(n, 0)) = {S[n][2 * r], S[n][2 * r + 1]};
}

} // namespace

/* With few heads, each is divided between two SMs. Asking for all the shared memory keeps the blocks apart. */
void rf_delta_scan(rf_gpu *gpu, const rf_chunk_job &job)
{
    int n_heads = job.net.n_value_heads, n_spans = job.step.n_spans;
    if (2 * n_heads * n_spans <= gpu->n_sms)
        rf_launch(gpu, scan<HEAD_THREADS / 2>, dim3(2 * n_heads, n_spans), HEAD_THREADS / 2, gpu->shared_bytes, job);
    else
        rf_launch(gpu, scan<HEAD_THREADS>, dim3(n_heads, n_spans), HEAD_THREADS, 2 * sizeof(scan_stage), job);
}
