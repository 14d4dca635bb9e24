/* check.c: compares a device with the CPU before it is first used, since drivers and their compilers differ.
 *
 * Both run one layer of each kind on the same random operands, in a long step and then in a short one. Each operation
 * gets the same input on both, so that a difference names the operation.
 *
 * This also covers two things that the shaders need and Vulkan does not promise: adjacent threads are adjacent in a
 * subgroup, and subnormal f16 values, which many scales in real weights are, are not flushed to zero. */
#include <math.h>

#include "backend/vulkan/device.h"
#include "base/random.h"

enum { D = 256, HEAD = 64, N_EXPERTS = 4, LONG_ROWS = 70, SHORT_ROWS = 2 };
enum { DELTA_CHANNELS = 2 * D, STATE_FLOATS = D * HEAD + 3 * DELTA_CHANNELS, POOL_FLOATS = N_EXPERTS * D * D };
enum { SMALL_AT = POOL_FLOATS - D * D - 1 }; /* from here on, numbers are so small that their scales are subnormal */

typedef enum { EMBED, LINEAR, FEED_FORWARD, EXPERTS, ATTENTION, DELTA_NET, N_OPERATIONS } operation;

static const char *const names[] = {"embedding", "matmul", "FFN", "experts", "attention", "delta net"};

/* Int8 activations, which each back end rounds in its own way, account for about a third of this. */
static const double TOLERANCE = 0.05;

typedef struct {
    rf_backend *be;
    const float *pool; /* host: random numbers */
    rf_weight *q4_k, *q6_k, *q8_0, *f16, *router, *stack;
    float *numbers, *constants, *x, *y, *state;
    void *pages;
} side;

static rf_weight *load(const side *s, rf_type type, int n_stack, int n_rows, const float *values, rf_error *err)
{
    size_t n_values = (size_t)n_stack * n_rows * D;
    void *blocks = err->code ? NULL : rf_alloc(1, rf_type_bytes(type, n_values), err);
    if (!blocks)
        return NULL;
    rf_type_get(type)->encode(blocks, values, n_values);
    rf_weight *weight = s->be->weight_load(s->be, &(rf_matrix){type, n_stack, n_rows, D, .data = blocks}, err);
    free(blocks);
    return weight;
}

/* Zeros, or a copy of `host`. */
static void *place(const side *s, const void *host, size_t bytes, rf_error *err)
{
    void *memory = err->code ? NULL : s->be->alloc(s->be, bytes, err);
    if (memory && host)
        s->be->upload(s->be, memory, host, bytes);
    else if (memory)
        s->be->zero(s->be, memory, bytes);
    return memory;
}

static const rf_kv_shape kv_shape = {2, HEAD, RF_KV_F16, RF_KV_F16};

/* `err` must start as RF_OK. */
static bool set_up(side *s, rf_error *err)
{
    float constants[2 * D], router[N_EXPERTS * D] = {0};
    for (int i = 0; i < D; i++) {
        constants[i] = 1;
        constants[D + i] = -0.1f;
    }
    for (int e = 0; e < N_EXPERTS; e++)
        router[e * D + e] = 1;
    s->q4_k = load(s, RF_Q4_K, 1, D, s->pool, err);
    s->q6_k = load(s, RF_Q6_K, 1, D, s->pool + SMALL_AT, err);
    s->q8_0 = load(s, RF_Q8_0, 1, D, s->pool + SMALL_AT + 1, err);
    s->f16 = load(s, RF_F16, 1, D, s->pool + 3, err);
    s->stack = load(s, RF_Q4_K, N_EXPERTS, D, s->pool, err);
    s->router = load(s, RF_F16, 1, N_EXPERTS, router, err);
    s->numbers = place(s, s->pool, POOL_FLOATS * sizeof(float), err);
    s->constants = place(s, constants, sizeof constants, err);
    s->x = place(s, NULL, POOL_FLOATS * sizeof(float), err);
    s->y = place(s, NULL, sizeof(float) * LONG_ROWS * D, err);
    s->state = place(s, NULL, STATE_FLOATS * sizeof(float), err);
    s->pages = place(s, NULL, 2 * s->be->kv_page_bytes(s->be, kv_shape), err);
    return err->code == RF_OK;
}

static void tear_down(const side *s)
{
    rf_weight *weights[] = {s->q4_k, s->q6_k, s->q8_0, s->f16, s->router, s->stack};
    void *memories[] = {s->numbers, s->constants, s->x, s->y, s->state, s->pages};
    for (size_t i = 0; i < RF_COUNT(weights); i++)
        s->be->weight_free(s->be, weights[i]);
    for (size_t i = 0; i < RF_COUNT(memories); i++)
        s->be->free(s->be, memories[i]);
    s->be->trim(s->be);
}

/* The i-th input of an operation, which it may overwrite. */
static rf_tensor input(const side *s, int i, int n_rows, int n_cols)
{
    return (rf_tensor){s->x + i * LONG_ROWS * DELTA_CHANNELS, n_rows, n_cols};
}

static void run_attention(const side *s, rf_tensor y, rf_norm norm)
{
    rf_attention a = {.n_heads = D / HEAD, .causal = true, .q_norm = norm, .k_norm = norm};
    a.rope = (rf_rope){HEAD, .frequencies = s->numbers};
    a.kv = (rf_kv){kv_shape, s->pages, .page_stride = s->be->kv_page_bytes(s->be, kv_shape)};
    rf_tensor q = input(s, 0, y.n_rows, D);
    s->be->rope_and_store(s->be, q, input(s, 1, y.n_rows, 2 * HEAD), input(s, 2, y.n_rows, 2 * HEAD), &a);
    s->be->attend(s->be, y, q, &a);
}

static void run_delta_net(const side *s, rf_tensor y, rf_norm norm)
{
    int T = y.n_rows, n_heads = D / HEAD;
    rf_delta_net net = {n_heads / 2, n_heads,          HEAD,       HEAD,        4, false,
                        s->numbers,  s->constants + D, s->numbers, .norm = norm};
    net.norm.eps = 1e-12f;
    rf_delta_input in = {input(s, 0, T, DELTA_CHANNELS), input(s, 1, T, D), input(s, 2, T, n_heads),
                         input(s, 3, T, n_heads)};
    s->be->delta_net(s->be, y, &in, &net);
}

static bool run(const side *s, operation op, int position, int n_rows, float *result, rf_error *err)
{
    static const int32_t pages[] = {1, 0};
    rf_backend *be = s->be;
    rf_tensor x = input(s, 0, n_rows, D), y = {s->y, n_rows, D};
    rf_norm norm = {s->constants, 1e-6f};
    int32_t ids[LONG_ROWS];
    for (int t = 0; t < n_rows; t++)
        ids[t] = 3 * t;
    rf_batch_span span = {0, n_rows, position, pages, .recurrent = s->state};
    be->copy(be, s->x, s->numbers + position, (POOL_FLOATS - LONG_ROWS) * sizeof(float));
    be->zero(be, y.data, sizeof(float) * n_rows * D);
    be->begin(be, &span, 1);
    if (op == EMBED) {
        be->embed(be, y, s->q4_k, ids, 1);
    } else if (op == LINEAR) {
        be->linear(be, &(rf_projection){y, {.weight = s->f16}}, 1, x, norm);
    } else if (op == FEED_FORWARD) {
        be->feed_forward(be, y, x, norm, &(rf_ffn){s->q4_k, s->q8_0, .down = s->q6_k});
    } else if (op == EXPERTS) { /* all are used, so that rounding cannot change the choice */
        be->experts(be, y, x, norm, &(rf_moe){s->router, {s->stack, s->stack, .down = s->stack}, .n_used = N_EXPERTS});
    } else if (op == ATTENTION) {
        run_attention(s, y, norm);
    } else {
        run_delta_net(s, y, norm);
    }
    be->download(be, result, y.data, sizeof(float) * n_rows * D);
    return be->finish(be, err);
}

/* `results` has room for two outputs. */
static bool compare(const side *gpu, const side *cpu, operation op, bool is_long, float *results, rf_error *err)
{
    int n_rows = is_long ? LONG_ROWS : SHORT_ROWS, position = is_long ? 0 : LONG_ROWS;
    float *got = results, *want = results + LONG_ROWS * D;
    if (!run(gpu, op, position, n_rows, got, err) || !run(cpu, op, position, n_rows, want, err))
        return false;
    double error_squares = 0, squares = 0;
    for (int i = 0; i < n_rows * D; i++) {
        error_squares += (double)(got[i] - want[i]) * (got[i] - want[i]);
        squares += (double)want[i] * want[i];
    }
    double error = sqrt(error_squares / squares);
    if (error <= TOLERANCE)
        return true;
    return rf_fail(err, RF_ERR_DEVICE,
                   "the %s computes wrong results through Vulkan: its %s in %s is off by %.0f%% from the CPU's; update "
                   "its driver, or use --device cpu",
                   gpu->be->device, names[op], is_long ? "prefill" : "decoding", 100 * error);
}

bool rf_vk_agrees_with_cpu(rf_backend *be, rf_error *err)
{
    *err = (rf_error){0};
    float *pool = rf_alloc(POOL_FLOATS + 2 * LONG_ROWS * D, sizeof *pool, err);
    side gpu = {be, .pool = pool}, cpu = {pool ? rf_cpu_open(1, NULL, err) : NULL, .pool = pool};
    if (!cpu.be) {
        free(pool);
        return false;
    }
    rf_random random = {1};
    for (int i = 0; i < POOL_FLOATS; i++)
        pool[i] = (i < SMALL_AT ? 0.25f : 0.005f) * (float)(rf_random_unit(&random) - rf_random_unit(&random));
    bool ok = set_up(&gpu, err) && set_up(&cpu, err);
    for (operation op = 0; ok && op < N_OPERATIONS; op++)
        ok = compare(&gpu, &cpu, op, true, pool + POOL_FLOATS, err) &&
             compare(&gpu, &cpu, op, false, pool + POOL_FLOATS, err);
    tear_down(&gpu);
    tear_down(&cpu);
    cpu.be->close(cpu.be);
    free(pool);
    return ok;
}
