/* delta_recurrent.cu: the gated delta net, one token at a time in one kernel. It serves small steps and any shape.
 *
 * Every token runs the same f32 instructions, so results do not depend on step boundaries. */
#include "backend/cuda/delta.cuh"

namespace
{

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int BATCH = RF_EXACT_ROWS; /* tokens between a load of S and its store */
constexpr int IN_FLIGHT = 4;         /* tokens whose inputs a thread loads at once */

static_assert(BATCH == WARPS, "a warp for each token");

/* The shape of all known models, as constants. Each instruction saved shortens the kernel. */
struct usual_shape {
    static constexpr int DIM = 128, TAPS = 4, key_dim = DIM, value_dim = DIM, conv_kernel = TAPS;

    __device__ usual_shape(const rf_delta_net &)
    {
    }
};

/* Any other shape, padded with zeros to the largest. */
struct any_shape {
    static constexpr int DIM = RF_MAX_DELTA_DIM, TAPS = RF_MAX_CONV_KERNEL;
    int key_dim, value_dim, conv_kernel;

    __device__ any_shape(const rf_delta_net &net)
        : key_dim(net.key_dim), value_dim(net.value_dim), conv_kernel(net.conv_kernel)
    {
    }
};

bool is_usual(const rf_delta_net &net)
{
    return net.key_dim == usual_shape::DIM && net.value_dim == usual_shape::DIM && net.conv_kernel == usual_shape::TAPS;
}

/* A head's inputs. GATE is norm weight * silu(z). */
enum { QUERY, KEY, VALUE, GATE, N_INPUTS };

template <int DIM> struct batch {
    float in[BATCH][N_INPUTS][DIM], out[BATCH][DIM];
    alignas(16) float squares[BATCH][2][DIM / 32]; /* of each warp's part of the query and the key */
    float decay[BATCH], beta[BATCH];
    bool last_reader;
};

/* One value of a head's inputs, which one thread follows through the span. z passes through the same code, with a
 * convolution that changes nothing. A short kernel is padded with zeros in front. */
template <typename Shape> struct channel {
    static constexpr int TAPS = Shape::TAPS;
    int input, col;
    bool present;
    const float *rows; /* its value in the span's first row */
    float *history;
    int pitch;
    float taps[TAPS], past[TAPS - 1], weight;

    /* Reads nothing that a kernel of this step writes. */
    __device__ __forceinline__ void start(const rf_delta_job &job, const rf_gpu_span &span, int index, bool has_output)
    {
        const rf_delta_net &net = job.net;
        Shape shape(net);
        input = index / Shape::DIM;
        col = index % Shape::DIM;
        present = col < (input < VALUE ? shape.key_dim : shape.value_dim) && (has_output || input != GATE);
        int at = blockIdx.x * shape.value_dim + col;
        if (input == VALUE)
            at += 2 * net.n_key_heads * shape.key_dim;
        else if (input != GATE)
            at = (input * net.n_key_heads + rf_delta_key_head(net, blockIdx.x)) * shape.key_dim + col;
        pitch = input == GATE ? job.in.z.n_cols : job.in.mixed.n_cols;
        rows = (input == GATE ? job.in.z.data : job.in.mixed.data) + (size_t)span.first_row * pitch + at;
        history = rf_delta_state(net, span, net.n_value_heads) + at;
        weight = input == GATE && present ? rf_delta_norm_weight(net, col) : 1;
#pragma unroll
        for (int j = 0; j < TAPS; j++) {
            int tap = j - (TAPS - shape.conv_kernel);
            bool is_used = present && input != GATE && tap >= 0;
            taps[j] = is_used ? __ldg(net.conv + at * shape.conv_kernel + tap) : j == TAPS - 1;
            if (j < TAPS - 1)
                past[j] = is_used ? history[tap * pitch] : 0;
        }
    }

    __device__ __forceinline__ float convolve(float x)
    {
        float sum = taps[TAPS - 1] * x;
#pragma unroll
        for (int j = 0; j < TAPS - 1; j++) {
            sum = fmaf(taps[j], past[j], sum);
            past[j] = j + 1 < TAPS - 1 ? past[j + 1] : x;
        }
        return weight * rf_silu(sum);
    }

    /* Stores its values for `n` tokens, from `first` on. */
    __device__ __forceinline__ void advance(batch<Shape::DIM> &shared, int first, int n)
    {
#pragma unroll 1
        for (int done = 0; done < n; done += IN_FLIGHT) {
            float x[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                x[i] = present && done + i < n ? rows[(size_t)(first + done + i) * pitch] : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (done + i == n)
                    break;
                float value = shared.in[done + i][input][col] = convolve(x[i]);
                if (input < VALUE)
                    shared.squares[done + i][input][col / 32] = rf_warp_sum(__fmul_rn(value, value));
            }
        }
    }

    __device__ __forceinline__ void store_history(Shape shape) const
    {
#pragma unroll
        for (int j = 0; j < TAPS - 1; j++)
            if (int tap = j - (TAPS - shape.conv_kernel); present && tap >= 0)
                history[tap * pitch] = past[j];
    }
};

/* Two independent columns of S. LANES lanes share them, and each lane has four float4s along the key dimension. */
template <typename Shape> struct column_pair {
    static constexpr int DIM = Shape::DIM, LANES = DIM / 16, PER_BLOCK = 2 * THREADS / LANES;
    float s[2][16];

    RF_DEVICE int key_at(int quad)
    {
        return 4 * (quad * LANES + threadIdx.x % LANES);
    }

    template <bool STORE> __device__ __forceinline__ void move(float *state, int first_col, Shape shape)
    {
#pragma unroll
        for (int c = 0; c < 2; c++)
#pragma unroll
            for (int quad = 0; quad < 4; quad++) {
                float *at = state + (first_col + c) * shape.key_dim + key_at(quad), *x = s[c] + 4 * quad;
                int n = first_col + c < shape.value_dim ? shape.key_dim - key_at(quad) : 0;
                if (DIM == usual_shape::DIM || (n > 0 && shape.key_dim % 4 == 0)) {
                    if (STORE) {
                        *(float4 *)at = {x[0], x[1], x[2], x[3]};
                    } else {
                        float4 all = *(float4 *)at;
                        x[0] = all.x, x[1] = all.y, x[2] = all.z, x[3] = all.w;
                    }
                } else {
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        if (!STORE)
                            x[i] = i < n ? at[i] : 0;
                        else if (i < n)
                            at[i] = x[i];
                }
            }
    }

    /* Reads this lane's part of a token's query or key. Returns the factor that normalises it. */
    RF_DEVICE float gather(float (&x)[16], const batch<DIM> &shared, int t, int input, Shape shape)
    {
#pragma unroll
        for (int quad = 0; quad < 4; quad++) {
            float4 all = *(const float4 *)(shared.in[t][input] + key_at(quad));
            x[4 * quad] = all.x, x[4 * quad + 1] = all.y, x[4 * quad + 2] = all.z, x[4 * quad + 3] = all.w;
        }
        float squares = 0;
#pragma unroll
        for (float part : shared.squares[t][input])
            squares += part;
        return rf_delta_l2_factor(squares, input == QUERY, shape.key_dim);
    }

    RF_DEVICE float dot(const float (&a)[16], const float (&b)[16])
    {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 16; i++)
            sum = fmaf(a[i], b[i], sum);
#pragma unroll
        for (int gap = 1; gap < LANES; gap *= 2)
            sum += __shfl_xor_sync(RF_ALL_LANES, sum, gap);
        return sum;
    }

    template <bool HAS_OUTPUT>
    __device__ __forceinline__ void advance(batch<DIM> &shared, int t, int first_col, Shape shape)
    {
        float k[16], q[16], decay = shared.decay[t], k_factor = gather(k, shared, t, KEY, shape);
#pragma unroll
        for (int c = 0; c < 2; c++) {
            float error = fmaf(-decay * k_factor, dot(s[c], k), shared.in[t][VALUE][first_col + c]);
            float delta = shared.beta[t] * k_factor * error;
#pragma unroll
            for (int i = 0; i < 16; i++)
                s[c][i] = fmaf(k[i], delta, decay * s[c][i]);
        }
        if (!HAS_OUTPUT)
            return;
        float q_factor = gather(q, shared, t, QUERY, shape);
        float2 out = {q_factor * dot(s[0], q), q_factor * dot(s[1], q)};
        if (threadIdx.x % LANES == 0)
            *(float2 *)&shared.out[t][first_col] = out;
    }
};

/* One warp normalises, gates and stores one head of token t. */
template <typename Shape>
RF_DEVICE void store_output(float *out, const batch<Shape::DIM> &shared, int t, const rf_delta_net &net)
{
    int lane = threadIdx.x % 32, value_dim = Shape(net).value_dim;
    float x[Shape::DIM / 32], squares = 0;
#pragma unroll
    for (int i = 0; i < Shape::DIM / 32; i++) {
        x[i] = 32 * i + lane < value_dim ? shared.out[t][32 * i + lane] : 0;
        squares = fmaf(x[i], x[i], squares);
    }
    float factor = rf_delta_norm_factor(rf_warp_sum(squares), net);
#pragma unroll
    for (int i = 0; i < Shape::DIM / 32; i++)
        if (int col = 32 * i + lane; col < value_dim)
            out[col] = x[i] * factor * shared.in[t][GATE][col];
}

/* Bound:  latency. S is read and written once, 128 KB a head, and a token costs four operations on each element.
 * Layout: a block for each value head and span, with S in registers; a head that does not fit takes several passes. All
 *         blocks of one key head read its conv history, so the last block to read it writes the new one. */
template <typename Shape, bool HAS_OUTPUT> RF_DEVICE void advance_head(const rf_delta_job &job, unsigned *counters)
{
    using columns = column_pair<Shape>;
    constexpr int N_OWN = N_INPUTS * Shape::DIM / THREADS;
    extern __shared__ __align__(128) char memory[];
    auto &shared = *(batch<Shape::DIM> *)memory;
    const rf_delta_net &net = job.net;
    Shape shape(net);
    rf_gpu_span span = job.step.spans[blockIdx.y];
    int head = blockIdx.x, warp = threadIdx.x / 32, own_col = threadIdx.x / columns::LANES * 2;
    int t = THREADS - 1 - threadIdx.x; /* the last threads also compute each token's gates */
    unsigned *counter = counters + blockIdx.y * net.n_key_heads + rf_delta_key_head(net, head);
    unsigned n_other_readers = net.n_value_heads / net.n_key_heads - 1, n_earlier_readers = 0;
    rf_delta_head constants = rf_delta_head_at(net, head);
    channel<Shape> channels[N_OWN];
#pragma unroll
    for (int i = 0; i < N_OWN; i++)
        channels[i].start(job, span, i * THREADS + threadIdx.x, HAS_OUTPUT);
    float *state = rf_delta_state(net, span, head);
    columns S;
    S.template move<false>(state, own_col, shape); /* no kernel of this step has written it */
    rf_await_inputs();

#pragma unroll 1
    for (int first = 0; first < span.n_rows; first += BATCH) {
        int n = min(BATCH, span.n_rows - first), row = span.first_row + first;
        float2 ab = t < n ? rf_delta_load_ab(job, row + t, head) : float2{};
#pragma unroll
        for (auto &own : channels)
            own.advance(shared, first, n);
        if (t < n) {
            rf_delta_gates gates = rf_delta_gates_of(ab, constants);
            shared.decay[t] = expf(gates.log_decay);
            shared.beta[t] = gates.beta;
        }
        __syncthreads();
        if (first == 0 && t == 0)
            n_earlier_readers = atomicInc(counter, n_other_readers);

#pragma unroll 1
        for (int pass = 0; pass < shape.value_dim; pass += columns::PER_BLOCK) {
            if (shape.value_dim > columns::PER_BLOCK && (pass || first))
                S.template move<false>(state, pass + own_col, shape);
#pragma unroll 1
            for (int token = 0; token < n; token++)
                S.template advance<HAS_OUTPUT>(shared, token, pass + own_col, shape);
            if (!net.speculative)
                S.template move<true>(state, pass + own_col, shape);
        }
        if (first == 0 && t == 0)
            shared.last_reader = n_earlier_readers == n_other_readers;
        __syncthreads();
        if (HAS_OUTPUT && warp < n)
            store_output<Shape>(job.out + (size_t)(row + warp) * job.in.z.n_cols + head * shape.value_dim, shared, warp,
                                net);
        if (first + BATCH < span.n_rows)
            __syncthreads();
    }
#pragma unroll
    for (auto &own : channels)
        if (!net.speculative && span.n_rows && (own.input == VALUE || (own.input < VALUE && shared.last_reader)))
            own.store_history(shape);
}

template <typename Shape>
__global__ void __launch_bounds__(THREADS) recurrent_step(const rf_delta_job job, unsigned *counters)
{
    advance_head<Shape, true>(job, counters);
}

/* As many layers' jobs as fit in a kernel's parameters. */
struct layer_jobs {
    static constexpr int MAX_LAYERS = 4000 / sizeof(rf_delta_job);
    rf_delta_job of[MAX_LAYERS];
};

/* One layer has too few heads to fill a GPU, so blockIdx.z ranges over layers. */
template <typename Shape>
__global__ void __launch_bounds__(THREADS) replay(const __grid_constant__ layer_jobs jobs, unsigned *counters)
{
    advance_head<Shape, false>(jobs.of[blockIdx.z], counters + blockIdx.z * gridDim.y * jobs.of[0].net.n_key_heads);
}

template <typename Shape> void launch_replay(rf_gpu *gpu, const rf_delta_record *layers, int n_layers)
{
    const rf_delta_net &net = layers->net;
    int n_spans = gpu->step.n_spans,
        max_layers = RF_MIN(layer_jobs::MAX_LAYERS, RF_GPU_COUNTERS / (n_spans * net.n_key_heads));
    max_layers = RF_MAX(max_layers, 1);
    for (int first = 0; first < n_layers; first += max_layers) {
        int n = RF_MIN(max_layers, n_layers - first);
        layer_jobs jobs = {};
        for (int i = 0; i < n; i++)
            jobs.of[i] = {gpu->step, layers[first + i].net, layers[first + i].in, nullptr};
        rf_launch(gpu, replay<Shape>, dim3(net.n_value_heads, n_spans, n), THREADS, sizeof(batch<Shape::DIM>), jobs,
                  gpu->counters);
    }
}

template <typename Shape> void launch(rf_gpu *gpu, rf_delta_job job)
{
    int max_spans = RF_MAX(1, RF_GPU_COUNTERS / job.net.n_key_heads);
    for (int n_left = job.step.n_spans; n_left > 0; n_left -= max_spans, job.step.spans += max_spans)
        rf_launch(gpu, recurrent_step<Shape>, dim3(job.net.n_value_heads, RF_MIN(n_left, max_spans)), THREADS,
                  sizeof(batch<Shape::DIM>), job, gpu->counters);
}

} // namespace

void rf_cuda_delta_net(rf_backend *be, rf_tensor out, const rf_delta_input *in, const rf_delta_net *net)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_delta_job job = {gpu->step, *net, *in, out.data};
    if (rf_delta_chunked(gpu, job))
        return;
    if (is_usual(*net))
        launch<usual_shape>(gpu, job);
    else
        launch<any_shape>(gpu, job);
}

void rf_cuda_delta_replay(rf_backend *be, const rf_delta_record *layers, int n_layers)
{
    if (is_usual(layers->net))
        launch_replay<usual_shape>(rf_gpu_of(be), layers, n_layers);
    else
        launch_replay<any_shape>(rf_gpu_of(be), layers, n_layers);
}
