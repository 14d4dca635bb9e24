/* kv_store.cu: applies the norms and RoPE to queries and keys, and encodes keys and values into pages (kv_page.cuh).
 *
 * A thread has a chunk of eight adjacent values of one head, so four lanes make a block of the quantised types. A query
 * is written back as halves at the start of its own head, which leaves its gate in place. k and v are only
 * read, so they may be the same tensor. */
#include "backend/cuda/kv_page.cuh"

namespace
{

constexpr int THREADS = 256;

using float8 = float[8];

struct store_job {
    rf_gpu_step step;
    rf_kv_pages kv;
    rf_tensor q, k, v;
    int n_heads, n_stored_heads; /* either may be 0 */
    rf_norm q_norm, k_norm, v_norm;
    rf_rope rope;
    rf_position_scale position_scale;
};

/* A chunk's first column, and the mask of the warp's lanes that have its head. */
struct chunk_position {
    int col;
    unsigned lanes;
};

RF_DEVICE float clamp_to_f16(float x)
{
    const float largest = 65504;
    return fabsf(x) > largest ? copysignf(largest, x) : x;
}

RF_DEVICE uint4 cast_to_f16(const float8 &x)
{
    auto pair = [&](int i) { return rf_pack_f16(clamp_to_f16(x[i]), clamp_to_f16(x[i + 1])); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

RF_DEVICE float sum_over(float value, int n_lanes, chunk_position at)
{
    for (int gap = 1; gap < n_lanes; gap *= 2)
        value += __shfl_xor_sync(at.lanes, value, gap);
    return value;
}

RF_DEVICE float sum_of_squares(const float8 &x)
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum = fmaf(x[i], x[i], sum);
    return sum;
}

/* Every thread of the block must call this, because a head of 512 takes two warps. */
RF_DEVICE void normalise(float8 &x, rf_norm norm, const rf_kv_pages &kv, chunk_position at)
{
    __shared__ float warp_sums[THREADS / 32];
    float squares = sum_over(sum_of_squares(x), min(kv.padded_dim / 8, 32), at);
    if (kv.padded_dim / 8 > 32) {
        if (threadIdx.x % 32 == 0)
            warp_sums[threadIdx.x / 32] = squares;
        __syncthreads();
        squares += warp_sums[threadIdx.x / 32 ^ 1];
    }
    if (!norm.weight)
        return;
    float scale = rsqrtf(squares / kv.head_dim + norm.eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x[i] = at.col + i < kv.head_dim ? x[i] * scale * __ldg(norm.weight + at.col + i) : 0;
}

/* An index into shared memory, with a gap after each chunk so that a warp's lanes use different banks. */
static __host__ __device__ constexpr unsigned spaced(unsigned index)
{
    return index + index / 8;
}

/* `head` is the whole head, and `cos_sin` has the cosine and sine of each pair. Both are spaced. */
RF_DEVICE void apply_rope(float8 &x, const float *head, const float2 *cos_sin, rf_rope rope, int first_col)
{
    int n_pairs = rope.n_dims / 2;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int col = first_col + i;
        if (col >= 2 * n_pairs)
            break;
        bool second = rope.adjacent ? col % 2 : col >= n_pairs;
        int partner = rope.adjacent ? col ^ 1 : second ? col - n_pairs : col + n_pairs;
        float2 by = cos_sin[spaced(rope.adjacent ? col / 2 : min(col, partner))];
        x[i] = x[i] * by.x + head[spaced(partner)] * (second ? by.y : -by.y);
    }
}

RF_DEVICE void scale_by_position(float8 &x, rf_position_scale scale, int position)
{
    if (!scale.interval)
        return;
    float factor = 1 + scale.beta * logf((float)(1 + position / scale.interval));
#pragma unroll
    for (int i = 0; i < 8; i++)
        x[i] *= factor;
}

/* The block's value of largest magnitude; the first one if there is a tie. */
RF_DEVICE float extreme_of(const float8 &x, chunk_position at)
{
    float extreme = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
    for (int gap = 1; gap < 4; gap *= 2) {
        float other = __shfl_xor_sync(at.lanes, extreme, gap);
        bool wins = threadIdx.x & gap ? fabsf(other) >= fabsf(extreme) : fabsf(other) > fabsf(extreme);
        extreme = wins ? other : extreme;
    }
    return extreme;
}

/* Each of these writes this thread's chunk of `block`, and returns the block's scale. */

RF_DEVICE float encode_q8_0(char *kv_tile, int block, int n_blocks, const float8 &x, chunk_position at)
{
    float largest = fabsf(extreme_of(x, at)), inverse = largest > 1e-30f ? 127 / largest : 0;
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++)
        words[i / 4] |= (uint32_t)(__float2int_rn(x[i] * inverse) + 128) << i % 4 * 8;
    int index = at.col / 8 % 4;
    ((uint2 *)kv_tile)[(index / 2 * n_blocks + block) * 2 + index % 2] = {words[0], words[1]};
    return largest / 127;
}

RF_DEVICE float encode_q4_0(char *kv_tile, int block, const float8 &x, chunk_position at)
{
    float extreme = extreme_of(x, at), inverse = fabsf(extreme) > 1e-30f ? -8 / extreme : 0;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        word |= (uint32_t)min(15, __float2int_rn(x[i] * inverse) + 8) << (i / 2 * 4 + i % 2 * 16);
    ((uint32_t *)kv_tile)[block * 4 + at.col / 8 % 4] = word;
    return extreme / -8;
}

RF_DEVICE float encode_tq3(char *kv_tile, int block, const float8 &x, chunk_position at)
{
    constexpr float levels[8] = RF_TQ3_LEVELS;
    float squares = sum_over(sum_of_squares(x), 4, at), rms = sqrtf(squares / RF_KV_BLOCK);
    float8 chosen;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        chosen[i] = levels[0];
#pragma unroll
        for (int level = 1; level < 8; level++)
            if (x[i] > rms * 0.5f * (levels[level - 1] + levels[level])) {
                chosen[i] = levels[level];
                word += 1u << 4 * i;
            }
    }
    int index = at.col / 8 % 4;
    uint32_t fourth = __shfl_sync(at.lanes, word, 3, 4);
    if (index < 3)
        ((uint32_t *)kv_tile)[block * 3 + index] = word | (fourth >> index & 0x11111111) << 3;
    return sqrtf(squares / sum_over(sum_of_squares(chosen), 4, at));
}

/* Stores the chunk for `token`, and makes the later tokens, up to `end`, read as zero. */
RF_DEVICE void encode(char *kv_tile, rf_kv_type type, int padded_dim, int token, int end, const float8 &x,
                      chunk_position at)
{
    if (type == RF_KV_F16) {
        *(uint4 *)(kv_tile + rf_tile_offset(token, at.col)) = cast_to_f16(x);
        for (int later = token + 1; later < end; later++)
            *(uint4 *)(kv_tile + rf_tile_offset(later, at.col)) = {};
        return;
    }
    int n_blocks = RF_PAGE_TOKENS * padded_dim / RF_KV_BLOCK, first = at.col / RF_KV_BLOCK * RF_PAGE_TOKENS;
    float scale = type == RF_KV_Q8_0   ? encode_q8_0(kv_tile, first + token, n_blocks, x, at)
                  : type == RF_KV_Q4_0 ? encode_q4_0(kv_tile, first + token, x, at)
                                       : encode_tq3(kv_tile, first + token, x, at);
    half *scales = (half *)(kv_tile + n_blocks * rf_kv_code_bytes(type)) + first;
    for (int t = token + at.col / 8 % 4; t < end; t += 4)
        scales[t] = __float2half_rn(t == token ? clamp_to_f16(scale) : 0);
}

RF_DEVICE void store_query(float *head, int head_dim, const float8 &x, int col)
{
    uint4 halves = cast_to_f16(x);
    uint32_t pairs[4] = {halves.x, halves.y, halves.z, halves.w};
    if (head_dim % 8 == 0 && col < head_dim) {
        *(uint4 *)(head + col / 2) = halves;
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (col + 2 * i < head_dim)
            ((uint32_t *)head)[col / 2 + i] = pairs[i];
}

/* Bound:  memory; q, k and v are read once as f32.
 * Layout: a row's heads, in the order [q | k | v], are spread over the blocks of one column of the grid. */
__global__ void __launch_bounds__(THREADS) rope_and_store(const store_job job)
{
    __shared__ float2 cos_sin[spaced(RF_MAX_HEAD_DIM / 2)];
    __shared__ float heads[spaced(THREADS * 8)];
    const rf_kv_pages &kv = job.kv;
    int row = blockIdx.x, n_lanes = kv.padded_dim / 8, thread = blockIdx.y * THREADS + threadIdx.x;
    unsigned lanes = n_lanes >= 32 ? RF_ALL_LANES : ((1u << n_lanes) - 1) << thread % 32 / n_lanes * n_lanes;
    chunk_position at = {thread % n_lanes * 8, lanes};

    int head = thread / n_lanes, k_head = head - job.n_heads, v_head = k_head - job.n_stored_heads;
    bool is_query = k_head < 0, is_value = v_head >= 0, present = v_head < job.n_stored_heads;
    float *source = is_query   ? job.q.data + (size_t)row * job.q.n_cols + head * (job.q.n_cols / job.n_heads)
                    : is_value ? job.v.data + (size_t)row * job.v.n_cols + v_head * kv.head_dim
                               : job.k.data + (size_t)row * job.k.n_cols + k_head * kv.head_dim;

    rf_gpu_span span = job.step.spans[job.step.row_spans[row]];
    int position = span.position + row - span.first_row, page_id = span.pages[position / RF_PAGE_TOKENS];
    if (threadIdx.x < job.rope.n_dims / 2) {
        float sine, cosine;
        int rope_position = job.step.rope_positions[row * RF_ROPE_AXES + RF_ROPE_AXIS(job.rope, threadIdx.x)];
        sincosf((float)(rope_position + job.rope.offset) * job.rope.frequencies[threadIdx.x], &sine, &cosine);
        cos_sin[spaced(threadIdx.x)] = {cosine * job.rope.scale, sine * job.rope.scale};
    }
    rf_await_inputs();

    float8 x;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        float2 pair = present && at.col + i < kv.head_dim ? *(float2 *)(source + at.col + i) : float2{};
        x[i] = pair.x, x[i + 1] = pair.y;
    }
    normalise(x, is_query ? job.q_norm : is_value ? job.v_norm : job.k_norm, kv, at);
#pragma unroll
    for (int i = 0; i < 8; i++)
        heads[spaced(threadIdx.x * 8) + i] = x[i];
    __syncthreads();
    if (!present)
        return;
    if (!is_value)
        apply_rope(x, heads + spaced(threadIdx.x * 8 - at.col), cos_sin, job.rope, at.col);

    rf_kv_type type = is_value ? kv.v_type : kv.k_type;
    if (type != RF_KV_F16) {
        rf_kv_flip_signs(x, at.col);
        rf_kv_hadamard(x, kv.rotation_size, at.lanes);
    }
    if (is_query) {
        scale_by_position(x, job.position_scale, position);
        store_query(source, kv.head_dim, x, at.col);
        return;
    }
    char *kv_tile = is_value ? rf_kv_tile(kv, page_id, v_head) + kv.k_bytes : rf_kv_tile(kv, page_id, k_head);
    int token = position % RF_PAGE_TOKENS;
    bool ends_span = row == span.first_row + span.n_rows - 1;
    encode(kv_tile, type, kv.padded_dim, token, is_value && ends_span ? RF_PAGE_TOKENS : token + 1, x, at);
}

} // namespace

size_t rf_cuda_kv_page_bytes(rf_backend *, rf_kv_shape shape)
{
    rf_kv_pages kv = rf_kv_pages_of({shape});
    return (size_t)kv.n_heads * (kv.k_bytes + kv.v_bytes);
}

void rf_cuda_rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *a)
{
    rf_gpu *gpu = rf_gpu_of(be);
    store_job job = {rf_gpu_step_for_group(gpu->step, a->kv.page_group), rf_kv_pages_of(a->kv), q, k, v};
    job.n_heads = a->n_heads;
    job.n_stored_heads = k.n_cols / job.kv.head_dim;
    job.q_norm = a->q_norm;
    job.k_norm = a->k_norm;
    job.v_norm = a->v_norm;
    job.rope = a->rope;
    job.rope.scale = rf_scale_or_one(a->rope.scale);
    job.position_scale = a->position_scale;
    int n_chunks = (job.n_heads + 2 * job.n_stored_heads) * job.kv.padded_dim / 8;
    rf_launch(gpu, rope_and_store, dim3(gpu->step.n_rows, RF_CEIL_DIV(n_chunks, THREADS)), THREADS, 0, job);
}
