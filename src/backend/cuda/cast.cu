/* cast.cu: prepares a matmul's activations (matmul.h): applies the norm or gate, scales, and casts to f16 or int8. */
#include <float.h>

#include "backend/cuda/int8.cuh"

namespace
{

constexpr int MAX_THREADS = 512;

/* A Source has three stages: `load` reads a chunk of a row, `values` converts it and accumulates any sum of squares,
 * and `factor` gives the multiplier for the whole row. `load` is separate so that a thread's N_CACHED loads are in
 * flight together. */
struct normed {
    static constexpr int N_CACHED = 2;
    struct loaded {
        rf_floats x, norm_weight;
    };

    rf_tensor x;
    rf_norm norm;
    float *inverse_rms;

    RF_METHOD void start(int)
    {
        if (norm.weight && blockIdx.x == 0)
            for (int col = threadIdx.x * RF_CHUNK_VALUES; col < x.n_cols; col += blockDim.x * RF_CHUNK_VALUES)
                rf_prefetch(norm.weight + col);
        rf_await_inputs();
    }

    RF_METHOD loaded load(int row, int chunk) const
    {
        return {rf_load_floats(x.data + (size_t)row * x.n_cols, x.n_cols, chunk),
                rf_load_norm_weight(norm.weight, x.n_cols, chunk)};
    }

    RF_METHOD rf_floats values(loaded chunk, float &squares) const
    {
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++) {
            squares = fmaf(chunk.x.values[i], chunk.x.values[i], squares);
            chunk.x.values[i] *= chunk.norm_weight.values[i];
        }
        return chunk.x;
    }

    RF_METHOD float factor(int row, float squares) const
    {
        float result = norm.weight ? rsqrtf(squares / x.n_cols + norm.eps) : 1;
        if (inverse_rms && threadIdx.x == 0)
            inverse_rms[row] = result;
        return result;
    }
};

template <rf_activation ACTIVATION> struct gated {
    static constexpr int N_CACHED = 5;
    struct loaded {
        uint4 gate, up;
    };

    const uint16_t *gate, *up;
    int n_cols, pitch;
    const float *scales;
    int rows_per_scale;
    float scale;

    RF_METHOD void start(int row)
    {
        rf_await_inputs();
        scale = scales[row / rows_per_scale];
    }

    RF_METHOD loaded load(int row, int chunk) const
    {
        return {rf_load_halves(gate + (size_t)row * pitch, n_cols, chunk),
                rf_load_halves(up + (size_t)row * pitch, n_cols, chunk)};
    }

    RF_METHOD rf_floats values(loaded chunk, float &) const
    {
        rf_floats g = rf_to_floats(chunk.gate), u = rf_to_floats(chunk.up);
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            u.values[i] *= rf_activate<ACTIVATION>(g.values[i] * scale);
        return u;
    }

    RF_METHOD float factor(int, float) const
    {
        return scale;
    }
};

/* The general form of `gated`, for biases and for clamping. Both need the projections at their true scale. */
struct gated_with_biases {
    static constexpr int N_CACHED = 2;
    struct loaded {
        rf_floats product;
    };

    const uint16_t *gate, *up;
    int n_cols, pitch;
    const float *scales;
    int rows_per_scale;
    rf_activation activation;
    const int *experts; /* of each row; NULL in a dense FFN */
    const float *gate_bias, *up_bias;
    float scale;
    int expert;

    RF_METHOD void start(int row)
    {
        rf_await_inputs();
        scale = scales[row / rows_per_scale];
        expert = experts ? experts[row] : 0;
    }

    RF_METHOD rf_floats load_bias(const float *biases, int chunk) const
    {
        return biases ? rf_load_floats(biases + (size_t)expert * n_cols, n_cols, chunk) : rf_floats{};
    }

    RF_METHOD float product_of(float g, float u) const
    {
        if (activation == RF_SILU)
            return rf_activate<RF_SILU>(g) * u;
        if (activation == RF_GELU_TANH)
            return rf_activate<RF_GELU_TANH>(g) * u;
        g = g > RF_SWIGLU_LIMIT ? RF_SWIGLU_LIMIT : g; /* unlike fminf, this keeps a NaN */
        u = fmaxf(fminf(u, RF_SWIGLU_LIMIT), -RF_SWIGLU_LIMIT);
        return g * rf_sigmoid(RF_SWIGLU_ALPHA * g) * (u + 1);
    }

    /* Past the end of the row the gate and its bias are 0, and so is the product. */
    RF_METHOD loaded load(int row, int chunk) const
    {
        rf_floats g = rf_to_floats(rf_load_halves(gate + (size_t)row * pitch, n_cols, chunk));
        rf_floats u = rf_to_floats(rf_load_halves(up + (size_t)row * pitch, n_cols, chunk));
        rf_floats g_bias = load_bias(gate_bias, chunk), u_bias = load_bias(up_bias, chunk);
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            u.values[i] =
                product_of(fmaf(g.values[i], scale, g_bias.values[i]), fmaf(u.values[i], scale, u_bias.values[i]));
        return {u};
    }

    RF_METHOD rf_floats values(loaded chunk, float &) const
    {
        return chunk.product;
    }

    RF_METHOD float factor(int, float) const
    {
        return 1;
    }
};

/* Rows that are already cast to f16, and rotated into their weight's basis. */
struct rotated_halves {
    static constexpr int N_CACHED = 5;
    using loaded = uint4;

    rf_f16_activations x;
    float scale;

    RF_METHOD void start(int row)
    {
        rf_await_inputs();
        scale = x.scales[row];
    }

    RF_METHOD loaded load(int row, int chunk) const
    {
        const uint4 *chunks = (const uint4 *)(x.rotated + (size_t)row * x.pitch);
        return chunk * RF_CHUNK_VALUES < x.n_cols ? chunks[rf_chunk_place(chunk)] : uint4{};
    }

    RF_METHOD rf_floats values(loaded chunk, float &) const
    {
        return rf_to_floats(chunk);
    }

    RF_METHOD float factor(int, float) const
    {
        return scale;
    }
};

/* Block-wide sum of x and maximum of y, returned to every thread. */
RF_DEVICE float2 sum_and_largest(float x, float y)
{
    __shared__ float2 of_warps[MAX_THREADS / 32];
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
    auto values_of = [&](const typename Source::loaded &chunk) {
        rf_floats floats = source.values(chunk, squares);
        if constexpr (INT8)
            rf_hadamard_chunks(floats);
        return floats;
    };
    auto measure = [&](const typename Source::loaded &chunk) {
        rf_floats floats = values_of(chunk);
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
        if (i * blockDim.x + threadIdx.x < n_chunks)
            cached[i] = measure(loaded[i]);
#pragma unroll 1
    for (int chunk = first_uncached; chunk < n_chunks; chunk += blockDim.x)
        measure(source.load(row, chunk));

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
        write(chunk, values_of(source.load(row, chunk)));
}

int count_threads(const rf_f16_activations &out)
{
    return RF_MIN(32 * RF_CEIL_DIV(out.n_cols, 2 * RF_TILE_COLS), MAX_THREADS);
}

template <typename Source> void launch_cast(rf_gpu *gpu, rf_f16_activations out, bool always_scale, Source source)
{
    rf_launch(gpu, out.form == RF_FORM_INT8 ? cast_rows<true, Source> : cast_rows<false, Source>, out.n_rows,
              count_threads(out), 0, out, always_scale, source);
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
    rf_launch(gpu, cast_rows<true, rotated_halves>, x.n_rows, count_threads(x), 0, x, true, rotated_halves{x});
}

void rf_gpu_rescale(rf_gpu *gpu, const rf_f16_activations *x, const rf_matmul_output *output, bool inverse)
{
    rf_launch(gpu, rescale, RF_CEIL_DIV(x->n_rows, RESCALED_ROWS), 32 * RESCALED_ROWS, 0, *x, *output, inverse);
}
