/* cast_sources.cuh: the rows that cast.cu reads. */
#pragma once

#include "backend/cuda/chunk.cuh"
#include "backend/cuda/matmul.h"

namespace
{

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

    /* Past the end of the row the gate and its bias are 0, and so is the product. */
    RF_METHOD loaded load(int row, int chunk) const
    {
        rf_floats g = rf_to_floats(rf_load_halves(gate + (size_t)row * pitch, n_cols, chunk));
        rf_floats u = rf_to_floats(rf_load_halves(up + (size_t)row * pitch, n_cols, chunk));
        rf_floats g_bias = load_bias(gate_bias, chunk), u_bias = load_bias(up_bias, chunk);
#pragma unroll
        for (int i = 0; i < RF_CHUNK_VALUES; i++)
            u.values[i] = rf_gated(activation, fmaf(g.values[i], scale, g_bias.values[i]),
                                   fmaf(u.values[i], scale, u_bias.values[i]));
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

} // namespace
