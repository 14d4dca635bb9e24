/* delta_chunked.cu: the stages of the chunked delta net that take all chunks at once. */
#include "backend/cuda/delta_chunked.cuh"

namespace
{

constexpr int STRIP = 8;          /* tokens that a warp convolves */
constexpr int MIN_MEAN_ROWS = 8;  /* mean rows per span; with fewer, chunks would be nearly all padding */
constexpr int PLANNED_SPANS = 64; /* spans per step assumed when sizing the workspace; more make it grow */

RF_DEVICE void load_quad(float (&x)[4], const float *from, bool present)
{
    float4 all = present ? *(const float4 *)from : float4{};
    x[0] = all.x, x[1] = all.y, x[2] = all.z, x[3] = all.w;
}

/* Bound:  memory; `mixed` is read once, and written at half its size.
 * Layout: a block for each chunk and head of q, k or v; a warp for 8 tokens, four channels per lane. Only a span's
 *         first warp reads the conv history in the state, so that warp also updates it. */
__global__ void __launch_bounds__(32 * CHUNK / STRIP, 3) convolve(const rf_chunk_job job)
{
    int head = blockIdx.x, chunk = blockIdx.y, col = threadIdx.x % 32 * 4, channel = head * DIM + col;
    rf_slice slice = rf_find_slice(job.step, chunk, 1, CHUNK);
    float taps[4][TAPS];
#pragma unroll
    for (int i = 0; i < 4 * TAPS; i++)
        taps[i / TAPS][i % TAPS] = __ldg(job.net.conv + channel * TAPS + i);
    rf_await_inputs();
    if (slice.n <= 0)
        return;

    int strip = threadIdx.x / 32 * STRIP, first = slice.first + strip, n = slice.n - strip;
    char *tile = job.tile(chunk, head);
    float x[TAPS - 1 + STRIP][4];
#pragma unroll
    for (int t = 1 - TAPS; t < STRIP; t++)
        load_quad(x[t + TAPS - 1], rf_delta_mixed(job, slice.span, first + t) + channel, t < n);
#pragma unroll
    for (int t = 0; t < STRIP; t++) {
        float y[4], squares = 0;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float sum = 0;
#pragma unroll
            for (int j = 0; j < TAPS; j++)
                sum = fmaf(taps[c][j], x[t + j][c], sum);
            y[c] = rf_silu(t < n ? sum : 0);
            squares = fmaf(y[c], y[c], squares);
        }
        float l2 = rf_delta_l2_factor(rf_warp_sum(squares), head < job.net.n_key_heads, DIM);
        float factor = head < 2 * job.net.n_key_heads ? l2 : 1;
        *(uint2 *)(tile + rf_tile_offset(strip + t, col)) = {rf_pack_f16(y[0] * factor, y[1] * factor),
                                                             rf_pack_f16(y[2] * factor, y[3] * factor)};
    }
    if (first == 0)
        for (int t = 1 - TAPS; t < 0; t++)
            *(float4 *)(rf_delta_mixed(job, slice.span, t) + channel) =
                *(float4 *)(rf_delta_mixed(job, slice.span, slice.span.n_rows + t) + channel);
}

constexpr int SOLVE_THREADS = 2 * CHUNK;

struct solve_memory {
    char q[TILE_BYTES], k[TILE_BYTES];
    /* Of the matrix to invert, in 16 x 16 sub-tiles: the negated ones below the diagonal, and the inverses of those on
     * it. Those start in `diagonal`, transposed. */
    char lower[CHUNK * CHUNK * 2];
    float diagonal[CHUNK][16 + 4];
    float G[CHUNK], beta[CHUNK];
};

/* Computes the prefix sums G. Called by one warp, two tokens per lane. */
RF_DEVICE void sum_gates(solve_memory &shared, rf_solution *solved, const rf_chunk_job &job, rf_slice slice, int head)
{
    int t = 2 * threadIdx.x, row = slice.span.first_row + slice.first + t;
    rf_delta_head constants = rf_delta_head_at(job.net, head);
    auto gates_at = [&](int i) {
        return t + i < slice.n ? rf_delta_gates_of(rf_delta_load_ab(job, row + i, head), constants) : rf_delta_gates{};
    };
    rf_delta_gates even = gates_at(0), odd = gates_at(1);
    /* A lower log decay also gives 0 in f32, but would cost the later differences their precision. */
    const float lowest = -64;
    even.log_decay = fmaxf(even.log_decay, lowest);
    odd.log_decay = fmaxf(odd.log_decay, lowest);

    float sum = even.log_decay + odd.log_decay;
    for (int gap = 1; gap < 32; gap *= 2) {
        float earlier = __shfl_up_sync(RF_ALL_LANES, sum, gap);
        sum += threadIdx.x >= gap ? earlier : 0;
    }
    float G[2] = {sum - odd.log_decay, sum}, whole = __shfl_sync(RF_ALL_LANES, sum, 31);
    for (int i = 0; i < 2; i++) {
        shared.G[t + i] = G[i];
        shared.beta[t + i] = i ? odd.beta : even.beta;
        solved->from_start[t + i] = __expf(G[i]);
        solved->to_end[t + i] = __expf(whole - G[i]);
    }
}

/* One warp computes the 16 x 16 sub-tile (m, n) of P and of the strictly lower matrix. */
RF_DEVICE void compute_subtile(solve_memory &shared, rf_solution *solved, int m, int n)
{
    float kk[2][4] = {}, qk[2][4] = {};
#pragma unroll
    for (int k = 0; k < DIM / 16; k++) {
        uint32_t keys[4], queries[4];
        rf_tile_a(keys, shared.k, m, k);
        rf_tile_a(queries, shared.q, m, k);
        rf_mma_nk(kk[0], kk[1], keys, shared.k, n, k);
        rf_mma_nk(qk[0], qk[1], queries, shared.k, n, k);
    }
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        int side = pair / 2, r = pair % 2;
        int i = 16 * m + 8 * r + threadIdx.x % 32 / 4, j = 16 * n + 8 * side + threadIdx.x % 4 * 2;
        float p[2], below[2];
#pragma unroll
        for (int e = 0; e < 2; e++) {
            float kept = i >= j + e ? __expf(shared.G[i] - shared.G[j + e]) : 0;
            below[e] = -shared.beta[i] * kk[side][2 * r + e] * kept;
            p[e] = qk[side][2 * r + e] * kept;
            if (m == n)
                shared.diagonal[j + e][i % 16] = below[e];
        }
        *(uint32_t *)(shared.lower + rf_tile_offset(i, j)) = rf_pack_f16(below[0], below[1]);
        *(uint32_t *)(solved->tile + rf_tile_offset(i, CHUNK + j)) = rf_pack_f16(p[0], p[1]);
    }
}

/* One thread inverts column `col` of a sub-tile on the diagonal, by forward substitution in f32. */
RF_DEVICE void invert_column(solve_memory &shared, int first, int col)
{
    float x[16];
#pragma unroll
    for (int i = 0; i < 16; i++)
        x[i] = i == col;
#pragma unroll
    for (int j = 0; j < 16; j++) {
#pragma unroll
        for (int quad = (j + 1) / 4 * 4; quad < 16; quad += 4) {
            float below[4];
            load_quad(below, &shared.diagonal[first + j][quad], true);
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (quad + i > j)
                    x[quad + i] = fmaf(below[i], x[j], x[quad + i]);
        }
        *(half *)(shared.lower + rf_tile_offset(first + j, first + col)) = __float2half_rn(x[j]);
    }
}

/* An 8 x 8 matrix of halves, with a lane's (g, 2t..) in one register. */
RF_DEVICE uint32_t transposed(uint32_t pair)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* One warp solves for the n-th 16 columns of T, by forward substitution over sub-tiles, which it holds transposed. It
 * also zeroes those columns of P above the diagonal. */
RF_DEVICE void solve_columns(const solve_memory &shared, rf_solution *solved, int n)
{
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    uint32_t x[CHUNK / 16][4];
#pragma unroll
    for (int m = 0; m < CHUNK / 16; m++) {
        float rest[2][4] = {}, product[2][4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            rest[i / 2][i] = m == n && g == 2 * t + i % 2 ? shared.beta[16 * n + i / 2 * 8 + g] : 0;
#pragma unroll
        for (int k = 0; k < m; k++)
            rf_mma_nk(rest[0], rest[1], x[k], shared.lower, m, k);
        rf_c_to_a(x[m], rest[0], rest[1]);
        rf_mma_nk(product[0], product[1], x[m], shared.lower, m, m);
        rf_c_to_a(x[m], product[0], product[1]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = 16 * m + i / 2 * 8 + g, col = 16 * n + i % 2 * 8 + 2 * t;
            *(uint32_t *)(solved->tile + rf_tile_offset(row, col)) = transposed(x[m][i]);
            if (m < n)
                *(uint32_t *)(solved->tile + rf_tile_offset(row, CHUNK + col)) = 0;
        }
    }
}

/* Bound:  latency, of four short phases.
 * Layout: a block for each value head and chunk. Warps share the ten lower sub-tiles; then each solves 16 columns of
 *         T. */
__global__ void __launch_bounds__(SOLVE_THREADS, 4) solve(const rf_chunk_job job)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *(solve_memory *)memory;
    int head = blockIdx.x, chunk = blockIdx.y, key_head = rf_delta_key_head(job.net, head), warp = threadIdx.x / 32;
    rf_slice slice = rf_find_slice(job.step, chunk, 1, CHUNK);
    rf_solution *solved = job.solved(chunk, head);
    rf_await_inputs();
    if (slice.n <= 0)
        return;
    rf_tile_copy<TILE_BYTES, SOLVE_THREADS>(shared.q, job.tile(chunk, key_head), threadIdx.x);
    rf_tile_copy<TILE_BYTES, SOLVE_THREADS>(shared.k, job.tile(chunk, job.net.n_key_heads + key_head), threadIdx.x);
    rf_copy_commit();
    if (warp == 0)
        sum_gates(shared, solved, job, slice, head);
    rf_copy_wait<0>();
    __syncthreads();

    for (int subtile = warp; subtile < 10; subtile += SOLVE_THREADS / 32) {
        int m = (subtile >= 1) + (subtile >= 3) + (subtile >= 6);
        compute_subtile(shared, solved, m, subtile - m * (m + 1) / 2);
    }
    __syncthreads();

    if (threadIdx.x % 32 < 16)
        invert_column(shared, 16 * warp, threadIdx.x % 32);
    __syncthreads();
    solve_columns(shared, solved, warp);
}

/* out = norm(O) * silu(z)
 *
 * Bound:  memory.
 * Layout: as in `convolve`. The last chunks come first, because they are still in L2. */
__global__ void __launch_bounds__(32 * CHUNK / STRIP, 2) gate(const rf_chunk_job job)
{
    const rf_delta_net &net = job.net;
    int head = blockIdx.x, chunk = gridDim.y - 1 - blockIdx.y, col = threadIdx.x % 32 * 4;
    rf_slice slice = rf_find_slice(job.step, chunk, 1, CHUNK);
    float norm_weight[4];
#pragma unroll
    for (int c = 0; c < 4; c++)
        norm_weight[c] = rf_delta_norm_weight(net, col + c);
    rf_await_inputs();
    int strip = threadIdx.x / 32 * STRIP, n = slice.n - strip;
    if (n <= 0)
        return;

    size_t n_cols = job.in.z.n_cols, at = (slice.span.first_row + slice.first + strip) * n_cols + head * DIM + col;
    const char *tile = job.tile(chunk, 2 * net.n_key_heads + head);
    uint2 halves[STRIP];
    float z[STRIP][4];
#pragma unroll
    for (int t = 0; t < STRIP; t++) {
        halves[t] = *(const uint2 *)(tile + rf_tile_offset(strip + t, col));
        load_quad(z[t], job.in.z.data + at + t * n_cols, t < n);
    }
#pragma unroll
    for (int t = 0; t < STRIP; t++) {
        float2 low = __half22float2(rf_half2_from_bits(halves[t].x));
        float2 high = __half22float2(rf_half2_from_bits(halves[t].y));
        float y[] = {low.x, low.y, high.x, high.y}, squares = 0;
#pragma unroll
        for (float value : y)
            squares = fmaf(value, value, squares);
        float factor = rf_delta_norm_factor(rf_warp_sum(squares), net);
#pragma unroll
        for (int c = 0; c < 4; c++)
            y[c] *= factor * norm_weight[c] * rf_silu(z[t][c]);
        if (t < n)
            *(float4 *)(job.out + at + t * n_cols) = {y[0], y[1], y[2], y[3]};
    }
}

/* Lays out the workspace: the tiles, then the solutions. Returns the offset of the solutions. */
size_t lay_out(size_t *bytes, size_t n_chunks, int n_channels, int n_value_heads)
{
    rf_gpu_bump(bytes, n_chunks * (n_channels / DIM) * TILE_BYTES);
    return rf_gpu_bump(bytes, n_chunks * n_value_heads * sizeof(rf_solution));
}

} // namespace

size_t rf_cuda_delta_workspace(const rf_gpu *, const rf_max_shapes *max_shapes)
{
    size_t bytes = 0, n_chunks = max_shapes->n_rows / CHUNK + RF_MIN(max_shapes->n_rows / MIN_MEAN_ROWS, PLANNED_SPANS);
    if (max_shapes->n_rows > RF_EXACT_ROWS && max_shapes->key_dim == DIM && max_shapes->value_dim == DIM)
        lay_out(&bytes, n_chunks, max_shapes->delta_channels, max_shapes->n_value_heads);
    return bytes;
}

bool rf_delta_chunked(rf_gpu *gpu, const rf_delta_job &plain)
{
    const rf_gpu_step &step = plain.step;
    const rf_delta_net &net = plain.net;
    if (step.n_rows <= RF_EXACT_ROWS || step.n_rows < MIN_MEAN_ROWS * step.n_spans || net.key_dim != DIM ||
        net.value_dim != DIM || net.conv_kernel != TAPS)
        return false;
    int n_chunks = rf_count_slices(step, 1, CHUNK), n_channels = plain.in.mixed.n_cols;
    size_t bytes = 0, solutions_at = lay_out(&bytes, n_chunks, n_channels, net.n_value_heads);
    char *workspace = (char *)rf_gpu_workspace(gpu, bytes);
    if (!workspace)
        return true;
    rf_chunk_job job = {plain, workspace, (rf_solution *)(workspace + solutions_at)};
    rf_launch(gpu, convolve, dim3(n_channels / DIM, n_chunks), 32 * CHUNK / STRIP, 0, job);
    rf_launch(gpu, solve, dim3(net.n_value_heads, n_chunks), SOLVE_THREADS, sizeof(solve_memory), job);
    rf_delta_scan(gpu, job);
    rf_launch(gpu, gate, dim3(net.n_value_heads, n_chunks), 32 * CHUNK / STRIP, 0, job);
    return true;
}
