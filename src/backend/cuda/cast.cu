/* cast.cu: prepares a matmul's activations (matmul.h): applies the norm or gate, scales, and casts to f16 or int8. */
#include <float.h>

#include "backend/cuda/cast_sources.cuh"
#include "backend/cuda/int8.cuh"

namespace
{

constexpr int MAX_THREADS = 448; /* two blocks leave 72 registers for each thread */

/* Block-wide sum of x and maximum of y, returned to every thread. */
RF_DEVICE float2 sum_and_largest(float x, float y)
{
    __shared__ float2 of_warps[32];
    int lane = threadIdx.x % 32;
    float2 of_warp = {rf_warp_sum(x), rf_warp_max(y)};
    if (lane == 0)
        of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    float2 part = lane < blockDim.x / 32 ? of_warps[lane] : float2{};
    return {rf_warp_sum(part.x), rf_warp_max(part.y)};
}

/* Returns a power of two. A row that is not finite keeps its NaNs and infinities, so that the caller can detect
 * them. A rotation can make the largest value 64 times larger. */
RF_DEVICE float choose_scale(float largest, bool always_scale, bool will_rotate)
{
    bool fits = largest >= 0x1p-6f && largest <= (will_rotate ? 0x1p9f : 0x1p15f);
    if (largest == 0 || !(largest <= FLT_MAX) || (fits && !always_scale))
        return 1;
    return fmaxf(__uint_as_float(__float_as_uint(largest) & 0x7F800000) / 4, 0x1p-40f);
}

RF_DEVICE void store_halves(const rf_f16_activations &out, int row, int chunk, const rf_floats &floats, float factor)
{
    rf_chunk halves;
#pragma unroll
    for (int i = 0; i < RF_CHUNK_VALUES / 2; i++)
        halves.pairs[i] = __floats2half2_rn(floats.values[2 * i] * factor, floats.values[2 * i + 1] * factor);
    if (out.form == RF_FORM_WGMMA) { /* the four chunks are eight lanes apart */
#pragma unroll
        for (int gap = 1; gap < 4; gap *= 2)
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (!(i & gap)) {
                    bool is_upper = threadIdx.x & 8 * gap;
                    half2 low = halves.pairs[i], high = halves.pairs[i | gap];
                    half2 taken = __shfl_xor_sync(RF_ALL_LANES, is_upper ? low : high, 8 * gap);
                    halves.pairs[i] = is_upper ? taken : low, halves.pairs[i | gap] = is_upper ? high : taken;
                }
    }
    ((uint4 *)(out.data + (size_t)row * out.pitch))[rf_chunk_place(chunk)] = halves.bits();
}

/* Bound:  memory in prefill and latency in decode, so a row is read once and kept in registers until its scale is
 *         known. The part of a very long row that does not fit is read twice.
 * Layout: a block for each row. The block size depends only on the row length, which fixes the order of the sums. */
template <bool INT8, typename Source>
__global__ void __launch_bounds__(MAX_THREADS, 2) cast_rows(rf_f16_activations out, bool always_scale, Source source)
{
    int row = blockIdx.x, n_chunks = RF_ROUND_UP(out.n_cols, RF_TILE_COLS) / RF_CHUNK_VALUES;
    int first_uncached = Source::N_CACHED * blockDim.x + threadIdx.x;
    source.start(row);
    typename Source::loaded loaded[Source::N_CACHED];
#pragma unroll
    for (int i = 0; i < Source::N_CACHED; i++)
        loaded[i] = source.load(row, i * blockDim.x + threadIdx.x);

    float squares = 0, largest = 0;
    auto values_of = [&](int chunk, const typename Source::loaded &from) {
        rf_floats floats = source.values(from, squares);
        if constexpr (INT8)
            rf_transform_chunks(floats, out, chunk);
        return floats;
    };
    auto measure = [&](int chunk, const typename Source::loaded &from) {
        rf_floats floats = values_of(chunk, from);
        if (INT8 && isnan(floats.values[0])) /* int8 has no NaN, so the scale must carry it */
            largest = INFINITY;
#pragma unroll
        for (float value : floats.values)
            largest = fmaxf(largest, fabsf(value));
        return floats;
    };
    rf_floats cached[Source::N_CACHED];
#pragma unroll
    for (int i = 0; i < Source::N_CACHED; i++)
        if (int chunk = i * blockDim.x + threadIdx.x; chunk < n_chunks)
            cached[i] = measure(chunk, loaded[i]);
#pragma unroll 1
    for (int chunk = first_uncached; chunk < n_chunks; chunk += blockDim.x)
        measure(chunk, source.load(row, chunk));

    float2 whole = sum_and_largest(squares, largest);
    float factor = source.factor(row, whole.x), scale = choose_scale(whole.y * factor, always_scale, out.rotated);
    if constexpr (INT8) {
        largest = fmaxf(whole.y, 0x1p-100f);
        scale = largest * (RF_INT8_UNIT / (RF_INT8_MAX * RF_HADAMARD_GAIN)) * factor;
        factor = RF_INT8_MAX / largest;
    } else {
        factor /= scale;
    }
    if (threadIdx.x == 0)
        out.scales[row] = scale;
    auto write = [&](int chunk, const rf_floats &floats) {
        if constexpr (INT8)
            rf_store_int8_chunk(out, row, chunk, floats, factor);
        else
            store_halves(out, row, chunk, floats, factor);
    };
#pragma unroll
    for (int i = 0; i < Source::N_CACHED; i++)
        if (int chunk = i * blockDim.x + threadIdx.x; chunk < n_chunks)
            write(chunk, cached[i]);
#pragma unroll 1
    for (int chunk = first_uncached; chunk < n_chunks; chunk += blockDim.x)
        write(chunk, values_of(chunk, source.load(row, chunk)));
}

constexpr int SAMPLING_WARPS = 32, SAMPLES_PER_WARP = 2;

/* Chooses the column factors (int8.cuh) from a sample of the rows. A column's activations are divided by the square
 * root of their size, relative to its block. Each sampled row counts equally, however large it is.
 *
 * Bound:  latency.
 * Layout: a block for each 256 columns. */
template <typename Source>
__global__ void __launch_bounds__(32 * SAMPLING_WARPS) choose_column_factors(rf_f16_activations out, Source source)
{
    __shared__ rf_floats of_warps[SAMPLING_WARPS][32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    rf_floats samples[SAMPLES_PER_WARP], energy = {};
#pragma unroll
    for (int i = 0; i < SAMPLES_PER_WARP; i++) {
        int row = (2 * (i * SAMPLING_WARPS + warp) + 1ll) * out.n_rows / (2 * SAMPLING_WARPS * SAMPLES_PER_WARP);
        float squares = 0;
        source.start(row);
        samples[i] = source.values(source.load(row, 32 * blockIdx.x + lane), squares);
    }
#pragma unroll
    for (const rf_floats &sample : samples) {
        float total = 0;
#pragma unroll
        for (float value : sample.values)
            total += fabsf(value);
        float inverse = __fdividef(1, rf_warp_sum(total));
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++) /* saturating turns a NaN into 0 */
            energy.values[i] += __saturatef(sample.values[i] * inverse * (sample.values[i] * inverse));
    }
    of_warps[warp][lane] = energy;
    __syncthreads();

    float sum = 0;
    for (int other = 0; other < SAMPLING_WARPS && threadIdx.x < RF_TILE_COLS; other++)
        sum += of_warps[other][threadIdx.x / RF_CHUNK_VALUES].values[threadIdx.x % RF_CHUNK_VALUES];
    float root = sqrtf(sqrtf(sum)), n_present = min(out.n_cols - (int)blockIdx.x * RF_TILE_COLS, RF_TILE_COLS);
    float mean = sum_and_largest(root, 0).x / n_present;
    if (threadIdx.x < RF_TILE_COLS)
        rf_store_column_factors(out, blockIdx.x * RF_TILE_COLS + threadIdx.x, mean > 0 ? root / mean : 1);
}

int count_threads(const rf_f16_activations &out)
{
    return RF_MIN(32 * RF_CEIL_DIV(out.n_cols, 2 * RF_TILE_COLS), MAX_THREADS);
}

template <typename Source> void launch_int8(rf_gpu *gpu, rf_f16_activations out, Source source)
{
    rf_launch(gpu, choose_column_factors<Source>, out.pitch / RF_TILE_COLS, 32 * SAMPLING_WARPS, 0, out, source);
    rf_launch(gpu, cast_rows<true, Source>, out.n_rows, count_threads(out), 0, out, true, source);
}

template <typename Source> void launch_cast(rf_gpu *gpu, rf_f16_activations out, bool always_scale, Source source)
{
    if (out.form == RF_FORM_INT8)
        launch_int8(gpu, out, source);
    else
        rf_launch(gpu, cast_rows<false, Source>, out.n_rows, count_threads(out), 0, out, always_scale, source);
}

template <rf_activation ACTIVATION>
void launch_gated(rf_gpu *gpu, rf_f16_activations out, bool always_scale, const rf_gpu_matmul *matmul)
{
    const rf_matmul_output &gate = matmul->outputs[0], &up = matmul->outputs[1];
    launch_cast(gpu, out, always_scale,
                gated<ACTIVATION>{(const uint16_t *)gate.out, (const uint16_t *)up.out, out.n_cols, gate.pitch,
                                  matmul->x.scales, out.n_rows / matmul->x.n_rows});
}

constexpr int RESCALED_ROWS = 8;

/* A warp for each row. */
__global__ void rescale(rf_f16_activations x, rf_matmul_output output, bool inverse)
{
    rf_await_inputs();
    int row = blockIdx.x * RESCALED_ROWS + threadIdx.x / 32;
    if (row >= x.n_rows)
        return;
    float scale = inverse ? 1 / x.scales[row] : x.scales[row], *out = (float *)output.out + (size_t)row * output.pitch;
    const float *bias = inverse ? nullptr : output.bias;
    if (scale == 1 && !bias)
        return;
    for (int chunk = threadIdx.x % 32; chunk * RF_CHUNK_VALUES < output.weight.shape.n_rows; chunk += 32) {
        int n_cols = output.weight.shape.n_rows;
        rf_floats y = rf_load_floats(out, n_cols, chunk), b = rf_load_floats(bias, bias ? n_cols : 0, chunk);
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            y.values[i] = fmaf(y.values[i], scale, output.scale * b.values[i]);
        rf_store_floats(out, n_cols, chunk, y);
    }
}

} // namespace

void rf_gpu_cast(rf_gpu *gpu, rf_f16_activations out, bool always_scale, rf_tensor x, rf_norm norm, float *inverse_rms)
{
    launch_cast(gpu, out, always_scale, normed{x, norm, inverse_rms});
}

void rf_gpu_cast_gated(rf_gpu *gpu, rf_f16_activations out, bool always_scale, const rf_gpu_matmul *matmul,
                       rf_activation activation, const float *gate_bias, const float *up_bias)
{
    const rf_matmul_output &gate = matmul->outputs[0], &up = matmul->outputs[1];
    if (activation == RF_CLAMPED_SWIGLU || gate_bias || up_bias)
        launch_cast(gpu, out, always_scale,
                    gated_with_biases{(const uint16_t *)gate.out, (const uint16_t *)up.out, out.n_cols, gate.pitch,
                                      matmul->x.scales, out.n_rows / matmul->x.n_rows, activation,
                                      matmul->routing.experts, gate_bias, up_bias});
    else if (activation == RF_GELU_TANH)
        launch_gated<RF_GELU_TANH>(gpu, out, always_scale, matmul);
    else
        launch_gated<RF_SILU>(gpu, out, always_scale, matmul);
}

void rf_gpu_cast_rotated(rf_gpu *gpu, rf_f16_activations x)
{
    launch_int8(gpu, x, rotated_halves{x});
}

void rf_gpu_rescale(rf_gpu *gpu, const rf_f16_activations *x, const rf_matmul_output *output, bool inverse)
{
    rf_launch(gpu, rescale, RF_CEIL_DIV(x->n_rows, RESCALED_ROWS), 32 * RESCALED_ROWS, 0, *x, *output, inverse);
}
