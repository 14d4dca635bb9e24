/* matmul_int8.cu: the dense int8 matmul, and its kernel for every GPU but Hopper. */
#include "backend/cuda/matmul_int8.cuh"

namespace
{

constexpr int THREADS = 256, WARP_ROWS = 64, WARP_OUTPUTS = 64, STAGES = 2, STEPS = RF_PANEL_BYTES / 32;
constexpr int MAX_COLS = 1 << 17; /* with more, a sum could overflow */

template <int BYTES> RF_DEVICE void copy_rows(char (&shared)[BYTES], const char *global)
{
#pragma unroll
    for (int at = 0; at < BYTES; at += 16 * THREADS)
        rf_copy_async(shared + 16 * threadIdx.x + at, global + 16 * threadIdx.x + at);
}

/* A warp's operands for 32 columns. */
struct fragments {
    uint32_t x[WARP_ROWS / 16][4], weights[WARP_OUTPUTS / 16][4];

    RF_METHOD void load(const rf_int8_stage &stage, int x_offset, int weights_offset, int step)
    {
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; i++)
            rf_ldmatrix(x[i], stage.x + (x_offset ^ 32 * step) + 16 * i * RF_PANEL_BYTES);
#pragma unroll
        for (int i = 0; i < WARP_OUTPUTS / 16; i++)
            rf_ldmatrix(weights[i], stage.weights + (weights_offset ^ 32 * step) + 16 * i * RF_PANEL_BYTES);
    }

    RF_METHOD void multiply(int (&sums)[WARP_ROWS / 16][WARP_OUTPUTS / 8][4]) const
    {
#pragma unroll
        for (int m = 0; m < WARP_ROWS / 16; m++)
#pragma unroll
            for (int n = 0; n < WARP_OUTPUTS / 8; n++)
                rf_mma_int8(sums[m][n], x[m], weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
    }
};

/* Bound:  the tensor cores.
 * Layout: eight warps of 64 x 64 sums, and two stages in 96 KB. Each step's fragments load during the step before, so a
 *         stage is free for the next copy one step early. */
__global__ void __launch_bounds__(THREADS, 1)
    multiply_int8(const __grid_constant__ rf_gpu_matmul matmul, const rf_int8_weights weights)
{
    extern __shared__ __align__(128) rf_int8_stage stages[];
    int lane = threadIdx.x % 32, warp = rf_warp_index(), n_panels = matmul.x.pitch / RF_PANEL_BYTES;
    int first_row = warp % 2 * WARP_ROWS, first_output = warp / 2 * WARP_OUTPUTS;
    int x_offset = rf_unit_offset(0, first_row + lane % 16, lane / 16);
    int weights_offset = rf_unit_offset(0, first_output + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    int2 tile = rf_place_tile(blockIdx.x, RF_INT8_TILE_ROWS, matmul.x.n_rows, weights.n_parts);
    const char *x_panel = (const char *)matmul.x.data + (size_t)tile.x * RF_PANEL_BYTES;
    const char *weights_panel = weights.panels + (size_t)tile.y * sizeof(stages->weights);
    auto fetch = [&](int panel) {
        if (panel < n_panels) {
            copy_rows(stages[panel % STAGES].x, x_panel);
            copy_rows(stages[panel % STAGES].weights, weights_panel);
        }
        rf_copy_commit();
        x_panel += (size_t)matmul.x.n_rows * RF_PANEL_BYTES;
        weights_panel += (size_t)weights.n_rows() * RF_PANEL_BYTES;
    };
    rf_await_inputs();

    fetch(0);
    fetch(1);
    rf_copy_wait<1>();
    __syncthreads();
    int sums[WARP_ROWS / 16][WARP_OUTPUTS / 8][4] = {};
    fragments operands[2];
    operands[0].load(stages[0], x_offset, weights_offset, 0);
#pragma unroll 1
    for (int panel = 0; panel < n_panels; panel++) {
#pragma unroll
        for (int step = 0; step + 1 < STEPS; step++) {
            operands[(step + 1) % 2].load(stages[panel % STAGES], x_offset, weights_offset, step + 1);
            operands[step % 2].multiply(sums);
        }
        rf_copy_wait<0>();
        __syncthreads();
        operands[0].load(stages[(panel + 1) % STAGES], x_offset, weights_offset, 0);
        fetch(panel + STAGES);
        operands[1].multiply(sums);
    }

    rf_int8_epilogue<WARP_OUTPUTS / 16> epilogue(matmul, weights, tile.y, first_output);
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 16; m++)
        epilogue.store(sums[m], tile.x + first_row + 16 * m);
}

} // namespace

/* GPUs with Hopper's shared memory have tensor instructions of their own, which cuBLASLt's f16 kernels use. Only
 * Hopper's have an int8 kernel here. */
bool rf_gpu_int8_is_faster(const rf_gpu *gpu)
{
    return gpu->arch == 90 || gpu->shared_bytes < 200 << 10;
}

bool rf_gpu_int8_supports(const rf_gpu_matmul *matmul, const rf_matmul_output *output)
{
    return matmul->x.pitch <= MAX_COLS && output->pitch % 4 == 0 && (uintptr_t)output->out % sizeof(float4) == 0 &&
           (uintptr_t)output->bias % sizeof(float4) == 0;
}

void rf_gpu_matmul_int8(rf_gpu *gpu, const rf_gpu_matmul *matmul, void *scratch)
{
    size_t part_bytes = RF_INT8_TILE_OUTPUTS * (matmul->x.pitch + sizeof(float));
    int n_parts = rf_count_parts(matmul, RF_INT8_TILE_OUTPUTS / RF_TILE_ROWS);
    int slice_parts = RF_CEIL_DIV(n_parts, RF_CEIL_DIV(n_parts, RF_SLICE_BYTES / part_bytes));
    for (int first = 0; first < n_parts; first += slice_parts) {
        rf_int8_weights weights = {nullptr, (float *)scratch, first, RF_MIN(slice_parts, n_parts - first)};
        weights.panels = (char *)(weights.scales + weights.n_rows());
        rf_requantise(gpu, weights, *matmul);
        if (rf_gpu_has_wgmma(gpu))
            rf_matmul_int8_hopper(gpu, *matmul, weights);
        else
            rf_launch(gpu, multiply_int8, RF_CEIL_DIV(matmul->x.n_rows, RF_INT8_TILE_ROWS) * weights.n_parts, THREADS,
                      STAGES * sizeof(rf_int8_stage), *matmul, weights);
    }
}
