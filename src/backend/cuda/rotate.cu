/* rotate.cu: the Hadamard rotation (rf_rotation) of a matmul's activations, and its inverse for embeddings. */
#include "backend/cuda/chunk.cuh"
#include "backend/cuda/matmul.h"
#include "backend/rotation.h"

namespace
{

constexpr int MIN_THREADS = 128, WARP_VALUES = 32 * RF_CHUNK_VALUES;

/* Each thread has one chunk. The butterflies run in its registers, then across its warp, and the warps of a run meet
 * once in shared memory. Every thread of the block must call this. */
RF_DEVICE void hadamard(rf_floats &x, int block_size)
{
    extern __shared__ float of_threads[]; /* [RF_CHUNK_VALUES][threads] */
    rf_butterflies(x, min(block_size, WARP_VALUES) / RF_CHUNK_VALUES);
    if (block_size > WARP_VALUES) {
        int n_warps = block_size / WARP_VALUES, own = threadIdx.x / 32 % n_warps, first = threadIdx.x - 32 * own;
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            of_threads[i * blockDim.x + threadIdx.x] = x.values[i];
        __syncthreads();
        x = {};
        for (int warp = 0; warp < n_warps; warp++) {
            float sign = __popc(warp & own) % 2 ? -1 : 1;
#pragma unroll
            for (int i = 0; i < RF_CHUNK_VALUES; i++)
                x.values[i] = fmaf(of_threads[i * blockDim.x + first + 32 * warp], sign, x.values[i]);
        }
    }
    float scale = rsqrtf((float)block_size);
#pragma unroll
    for (float &value : x.values)
        value *= scale;
}

RF_DEVICE void apply_signs(rf_floats &x, uint32_t signs)
{
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES; i++)
        x.values[i] = signs >> i & 1 ? -x.values[i] : x.values[i];
}

/* Bound:  memory in prefill and latency in decode.
 * Layout: a block for each row and each few runs of it. The padding of a row stays zero. */
__global__ void rotate(rf_f16_activations x, const __grid_constant__ rf_rotation rotation)
{
    int chunk = blockIdx.y * blockDim.x + threadIdx.x, col = chunk * RF_CHUNK_VALUES;
    bool inside = col < x.n_cols;
    uint32_t signs = inside ? rf_rotation_signs(&rotation, col) : 0;
    int source = rf_rotation_source(&rotation, x.n_cols, col) / RF_CHUNK_VALUES;
    size_t row = (size_t)blockIdx.x * (x.pitch / RF_CHUNK_VALUES);
    rf_await_inputs();

    rf_floats values = rf_to_floats(inside ? ((const uint4 *)x.data)[row + rf_chunk_place(source)] : uint4{});
    apply_signs(values, signs);
    hadamard(values, rotation.block_size);
    rf_chunk halves;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES / 2; i++)
        halves.pairs[i] = __floats2half2_rn(values.values[2 * i], values.values[2 * i + 1]);
    if (col < RF_ROUND_UP(x.n_cols, RF_TILE_COLS))
        ((uint4 *)x.rotated)[row + rf_chunk_place(chunk)] = halves.bits();
}

__global__ void unrotate(rf_tensor x, const __grid_constant__ rf_rotation rotation)
{
    rf_await_inputs();
    int chunk = blockIdx.y * blockDim.x + threadIdx.x, col = chunk * RF_CHUNK_VALUES;
    float *row = x.data + (size_t)blockIdx.x * x.n_cols;
    rf_floats values = rf_load_floats(row, x.n_cols, chunk);
    hadamard(values, rotation.block_size);
    if (col >= x.n_cols)
        return;
    apply_signs(values, rf_rotation_signs(&rotation, col));
    rf_store_floats(row, x.n_cols, chunk, values);
}

template <typename Rows> void launch(rf_gpu *gpu, void (*kernel)(Rows, rf_rotation), Rows x, rf_rotation rotation)
{
    int n_threads = RF_MAX(rotation.block_size / RF_CHUNK_VALUES, MIN_THREADS);
    dim3 grid(x.n_rows, RF_CEIL_DIV(x.n_cols, n_threads * RF_CHUNK_VALUES));
    rf_launch(gpu, kernel, grid, n_threads, n_threads * sizeof(rf_floats), x, rotation);
}

} // namespace

void rf_gpu_rotate(rf_gpu *gpu, rf_f16_activations x, rf_rotation rotation)
{
    launch(gpu, rotate, x, rotation);
}

void rf_gpu_unrotate(rf_gpu *gpu, rf_tensor x, rf_rotation rotation)
{
    launch(gpu, unrotate, x, rotation);
}
