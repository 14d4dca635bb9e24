/* gpu.c: where a GPU's time goes, at the shapes of real models with random weights.
 *
 *     bench_gpu [--f16] [--geforce] [27b] [0.8b] [35b-a3b] [bonsai] [bonsai-2] [types] [experts]
 *
 * It runs all the parts if none is named. --f16 turns int8 prefill off, and --geforce picks a consumer GPU's kernels.
 * A stage's limit is the longer of its bytes at the copy bandwidth and its arithmetic at cuBLASLt's f16 rate. Both are
 * measured first. A stage is timed over all layers in turn, so that its weights come from memory and not from cache. */
#include <stdio.h>

#ifndef RF_HAVE_CUDA
int main(void)
{
    fputs("this build has no CUDA back end; install nvcc and build again\n", stderr);
    return 1;
}
#else

#include <math.h>
#include <string.h>

#include "backend/cuda/blas.h"
#include "backend/kv_codec.h"
#include "base/memory.h"
#include "base/random.h"
#include "os/clock.h"

enum { VOCAB = 248320, HEAD = 256, STATE = 128, KEY_HEADS = 16, CONV = 4, MAX_LAYERS = 64, MAX_CONTEXT = 131072 };
enum { POOL_VALUES = 1021 * 256, DISTINCT_BLOCKS = 61, MAX_ROWS = 4096, ROTATION = 1024 };

typedef struct {
    const char *name;
    int n_layers, hidden_size, ffn_size, n_heads, n_kv_heads, n_value_heads, n_experts;
    rf_type low, high; /* as in a Q4_K_M file, some matrices have the finer type */
    bool is_rotated;
} shape;

static const shape shapes[] = {
    {"27b", 64, 5120, 17408, 24, 4, 48, 0, RF_Q4_K, RF_Q6_K, false},
    {"0.8b", 24, 1024, 3584, 8, 2, 16, 0, RF_BF16, RF_BF16, false},
    {"35b-a3b", 40, 2048, 512, 16, 2, 32, 256, RF_Q4_K, RF_Q6_K, false},
    {"bonsai", 64, 5120, 17408, 24, 4, 48, 0, RF_Q2_0, RF_Q2_0, false},
    {"bonsai-2", 64, 5120, 17408, 24, 4, 48, 0, RF_PTQ1_0, RF_PTQ1_0, true},
};

static rf_backend *be;
static rf_error error;
static rf_random random_bits;
static double bytes_per_ms, flop_per_ms;
static rf_rotation rotation; /* of the matrices that are made next */
static RF_ARRAY(void *) memories;
static RF_ARRAY(rf_weight *) weights;
static struct {
    double bytes, ms;
} loading;

static void require(bool ok)
{
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static void release_all(void)
{
    while (memories.n)
        be->free(be, memories.items[--memories.n]);
    while (weights.n)
        be->weight_free(be, weights.items[--weights.n]);
    be->trim(be);
    rotation = (rf_rotation){0};
}

static void *take(size_t bytes)
{
    void *memory = be->alloc(be, bytes, &error);
    require(memory && rf_array_push(&memories, memory, &error));
    be->zero(be, memory, bytes);
    return memory;
}

/* Draws random bytes until they decode to values of magnitude about `size`. */
static void draw_block(const rf_type_info *info, unsigned char *block, float size)
{
    float values[256], rms = 0;
    while (!(rms > size / 2 && rms < 4 * size)) {
        for (int i = 0; i < info->block_bytes; i++)
            block[i] = (unsigned char)rf_random_next(&random_bits);
        info->decode(values, block, info->block_values);
        float squares = 0;
        for (int i = 0; i < info->block_values; i++)
            squares += values[i] * values[i];
        rms = sqrtf(squares / (float)info->block_values);
    }
}

/* Random values of magnitude about `size`: from the type's encoder, or else from a few random blocks. */
static void draw_pool(rf_type type, unsigned char *blocks, float size)
{
    const rf_type_info *info = rf_type_get(type);
    if (!info->encode) {
        size_t n_bytes = info->block_bytes;
        for (int i = 0; i < DISTINCT_BLOCKS; i++)
            draw_block(info, blocks + i * n_bytes, size);
        for (int i = DISTINCT_BLOCKS; i < POOL_VALUES / info->block_values; i++)
            memcpy(blocks + i * n_bytes, blocks + rf_random_below(&random_bits, DISTINCT_BLOCKS) * n_bytes, n_bytes);
        return;
    }
    float values[256];
    for (int done = 0; done < POOL_VALUES; done += 256) {
        for (int i = 0; i < 256; i++)
            values[i] = size * 2.45f * (float)(rf_random_unit(&random_bits) - rf_random_unit(&random_bits));
        info->encode(blocks + rf_type_bytes(type, done), values, 256);
    }
}

/* Host memory that repeats a pool of blocks. It lasts until the next call for the type. */
static const void *random_blocks(rf_type type, size_t n_values)
{
    static RF_ARRAY(unsigned char) made[RF_TYPE_LIMIT];
    size_t pool_bytes = rf_type_bytes(type, POOL_VALUES), bytes = rf_type_bytes(type, n_values);
    while (made[type].n < bytes) {
        require(rf_array_reserve(&made[type], bytes - made[type].n + pool_bytes, &error));
        if (made[type].n)
            memcpy(made[type].items + made[type].n, made[type].items, pool_bytes);
        else
            draw_pool(type, made[type].items, 0.015f);
        made[type].n += pool_bytes;
    }
    return made[type].items;
}

static rf_weight *matrix(rf_type type, int n_stack, int n_rows, int n_cols)
{
    size_t n_values = (size_t)n_stack * n_rows * n_cols;
    rf_matrix m = {type, n_stack, n_rows, n_cols, .data = random_blocks(type, n_values), .rotation = rotation};
    double start = rf_now_ms();
    rf_weight *weight = be->weight_load(be, &m, &error);
    require(weight && rf_array_push(&weights, weight, &error));
    loading.ms += rf_now_ms() - start;
    loading.bytes += (double)rf_type_bytes(type, n_values);
    return weight;
}

static float *constants(size_t n, float value)
{
    float *host = rf_alloc(n, sizeof *host, &error), *memory = take(n * sizeof *host);
    require(host);
    for (size_t i = 0; i < n; i++)
        host[i] = value;
    be->upload(be, memory, host, n * sizeof *host);
    free(host);
    return memory;
}

static void *noise(rf_type type, size_t n_values)
{
    void *memory = take(rf_type_bytes(type, n_values));
    be->upload(be, memory, random_blocks(type, n_values), rf_type_bytes(type, n_values));
    return memory;
}

/* The median of three rounds, each of as many runs as fit in a few milliseconds. */
static double time_ms(void (*run)(void *context), void *context)
{
    double ms[4];
    for (int round = 0; round < 4; round++) { /* the first warms up */
        double start = rf_now_ms();
        int n = 0;
        for (; n == 0 || (round && rf_now_ms() - start < 10); n++) {
            run(context);
            require(be->finish(be, &error));
        }
        ms[round] = (rf_now_ms() - start) / n;
    }
    return fmax(fmin(ms[1], ms[2]), fmin(fmax(ms[1], ms[2]), ms[3]));
}

/* The limits */

enum { COPY_BYTES = 1 << 30, GEMM_OUTPUTS = 17408, GEMM_INPUTS = 5120, COPIES = 8, GEMMS = 64 };

static void run_copies(void *memory)
{
    for (int i = 0; i < COPIES; i++)
        be->copy(be, (char *)memory + COPY_BYTES, memory, COPY_BYTES);
}

static void run_gemms(void *context)
{
    void **operands = context;
    rf_gemm_shape gemm = {MAX_ROWS, GEMM_OUTPUTS, GEMM_INPUTS, GEMM_OUTPUTS, .out_is_half = true, .alpha = 1};
    for (int i = 0; i < GEMMS && rf_blas_accepts(rf_gpu_of(be)->blas, &gemm); i++)
        rf_blas_gemm(rf_gpu_of(be), &gemm, operands[0], operands[1], operands[2], operands[3]);
}

static void measure_limits(void)
{
    require(rf_gpu_of(be)->blas || rf_fail(&error, RF_ERR_UNSUPPORTED, "the benchmark needs cuBLASLt; install it"));
    bytes_per_ms = 2.0 * COPIES * COPY_BYTES / time_ms(run_copies, take(2 * (size_t)COPY_BYTES));
    void *operands[] = {take(sizeof(uint16_t) * MAX_ROWS * GEMM_OUTPUTS), noise(RF_F16, MAX_ROWS * GEMM_INPUTS),
                        noise(RF_F16, GEMM_OUTPUTS * GEMM_INPUTS), take(RF_BLAS_WORKSPACE_BYTES)};
    flop_per_ms = 2.0 * GEMMS * MAX_ROWS * GEMM_OUTPUTS * GEMM_INPUTS / time_ms(run_gemms, operands);
    printf("%s: copy %.2f TB/s (read and written), cuBLASLt f16 %.0f TFLOP/s\n", be->device, bytes_per_ms / 1e9,
           flop_per_ms / 1e9);
    release_all();
}

/* A model's step */

typedef enum { INPUTS, ATTENTION, DELTA_NET, OUTPUTS, FFN, LOGITS, N_STAGES } stage;

static const char *const stage_names[] = {"projections in",  "attention",    "delta net",
                                          "projections out", "feed-forward", "logits"};

typedef struct {
    const rf_weight *in[RF_MAX_PROJECTIONS], *out;
    rf_moe moe; /* a dense model has only its `shared` */
} layer;

typedef struct {
    const shape *shape;
    layer layers[MAX_LAYERS];
    const rf_weight *embedding, *head;
    rf_norm norm;
    rf_attention attention;
    rf_delta_net delta;
    size_t state_bytes; /* of a layer */
    float *x, *in[RF_MAX_PROJECTIONS], *mixed, *logits;
    int32_t ids[MAX_ROWS], pages[MAX_CONTEXT / RF_PAGE_TOKENS];
    char *caches; /* layers cycle through as many KV caches as fit in a GiB */
    int n_caches;

    rf_batch_span span;
    unsigned stages; /* a bit for each that a step runs */
    struct {
        double bytes, flop;
    } work[N_STAGES]; /* counted by the latest step */
} model;

static bool attends(int index)
{
    return index % 4 == 3;
}

static rf_ffn make_ffn(const shape *s, int n_stack, rf_type down)
{
    return (rf_ffn){matrix(s->low, n_stack, s->ffn_size, s->hidden_size),
                    matrix(s->low, n_stack, s->ffn_size, s->hidden_size),
                    .down = matrix(down, n_stack, s->hidden_size, s->ffn_size)};
}

static layer make_layer(const shape *s, int i)
{
    int L = s->n_layers, D = s->hidden_size, inner = s->n_value_heads * STATE, kv_width = s->n_kv_heads * HEAD;
    rf_type sensitive = i < L / 8 || i >= 7 * L / 8 || (i - L / 8) % 3 == 2 ? s->high : s->low;
    layer w = {.out = matrix(s->low, 1, D, attends(i) ? s->n_heads * HEAD : inner),
               .moe.shared = make_ffn(s, 1, sensitive)};
    int attention_rows[] = {2 * s->n_heads * HEAD, kv_width, kv_width, 0};
    int delta_rows[] = {inner + 2 * KEY_HEADS * STATE, inner, s->n_value_heads, s->n_value_heads};
    for (int j = 0; j < 4 - attends(i); j++)
        w.in[j] =
            matrix(j == 2 * attends(i) ? sensitive : s->low, 1, attends(i) ? attention_rows[j] : delta_rows[j], D);
    if (s->n_experts)
        w.moe = (rf_moe){matrix(RF_F32, 1, s->n_experts, D), make_ffn(s, s->n_experts, sensitive), 8, w.moe.shared,
                         .shared_gate = matrix(RF_F32, 1, 1, D)};
    return w;
}

static void make_model(model *m, const shape *s)
{
    int Hv = s->n_value_heads, channels = (Hv + 2 * KEY_HEADS) * STATE;
    *m = (model){.shape = s, .norm = {constants(s->hidden_size, 1), 1e-6f}};
    if (s->is_rotated)
        rotation = (rf_rotation){ROTATION, .signs = noise(RF_F32, s->ffn_size / 32)};
    m->embedding = matrix(s->low, 1, VOCAB, s->hidden_size);
    m->head = matrix(s->high, 1, VOCAB, s->hidden_size);
    for (int i = 0; i < s->n_layers; i++)
        m->layers[i] = make_layer(s, i);
    m->attention =
        (rf_attention){s->n_heads, true, true, m->norm, m->norm, .rope = {64, .frequencies = constants(32, 0.01f)}};
    m->delta = (rf_delta_net){KEY_HEADS,
                              Hv,
                              STATE,
                              STATE,
                              CONV,
                              true,
                              constants(channels * CONV, 0.4f),
                              constants(Hv, -0.05f),
                              constants(Hv, 0),
                              .norm = m->norm};
    m->state_bytes = sizeof(float) * (Hv * STATE * STATE + (CONV - 1) * channels);
    m->span = (rf_batch_span){.pages = m->pages, .recurrent = take(s->n_layers * m->state_bytes)};
    m->x = take(sizeof(float) * MAX_ROWS * s->hidden_size);
    for (int j = 0; j < RF_MAX_PROJECTIONS; j++)
        m->in[j] = take(sizeof(float) * MAX_ROWS * RF_MAX(channels, 2 * s->n_heads * HEAD));
    m->mixed = noise(RF_F32, MAX_ROWS * Hv * STATE);
    m->logits = take(sizeof(float) * RF_EXACT_ROWS * VOCAB);
    m->caches = take(RF_GIB);
    for (int t = 0; t < MAX_ROWS; t++)
        m->ids[t] = rf_random_below(&random_bits, VOCAB);
    for (size_t page = 0; page < RF_COUNT(m->pages); page++)
        m->pages[page] = (int32_t)page;
}

/* Counts the bytes and FLOPs of `n_rows` rows times a matrix, or times `n_used` random experts of a stack. */
static void count(model *m, stage s, const rf_weight *w, int n_rows, int n_used)
{
    double n_touched = w->n_stack * (1 - pow(1 - (double)n_used / w->n_stack, n_rows));
    m->work[s].bytes += n_touched * (double)rf_type_bytes(w->type, (size_t)w->n_rows * w->n_cols);
    m->work[s].flop += 2.0 * n_rows * n_used * w->n_rows * w->n_cols;
}

static void count_ffn(model *m, const rf_ffn *ffn, int n_used)
{
    const rf_weight *matrices[] = {ffn->gate, ffn->up, ffn->down};
    for (int i = 0; i < 3; i++)
        count(m, FFN, matrices[i], m->span.n_rows, n_used);
}

static bool has_stage(const model *m, stage s)
{
    return m->stages >> s & 1;
}

static void run_mixer(model *m, int index, rf_tensor x)
{
    const layer *w = &m->layers[index];
    int T = x.n_rows, n_inputs = 4 - attends(index), seen = m->span.position + T;
    rf_projection to[RF_MAX_PROJECTIONS];
    for (int j = 0; j < n_inputs; j++) {
        to[j] = (rf_projection){{m->in[j], T, w->in[j]->n_rows}, {.weight = w->in[j]}};
        count(m, INPUTS, w->in[j], T, 1);
    }
    rf_tensor mixed = {m->mixed, T, w->out->n_cols};
    if (has_stage(m, INPUTS))
        be->linear(be, to, n_inputs, x, m->norm);
    if (attends(index) && has_stage(m, ATTENTION)) {
        m->attention.kv.base = m->caches + index / 4 % m->n_caches * (RF_GIB / m->n_caches / 256 * 256);
        be->rope_and_store(be, to[0].out, to[1].out, to[2].out, &m->attention);
        be->attend(be, mixed, to[0].out, &m->attention);
        m->work[ATTENTION].bytes += (double)m->attention.kv.page_stride * seen / RF_PAGE_TOKENS;
        m->work[ATTENTION].flop += 4.0 * T * mixed.n_cols * (seen - T / 2.0);
    } else if (!attends(index) && has_stage(m, DELTA_NET)) {
        m->delta.state_offset = index * m->state_bytes;
        be->delta_net(be, mixed, &(rf_delta_input){to[0].out, to[1].out, to[2].out, to[3].out}, &m->delta);
        m->work[DELTA_NET].bytes += 2.0 * (double)m->state_bytes + 4.0 * T * (to[0].out.n_cols + 2 * mixed.n_cols);
        m->work[DELTA_NET].flop += 6.0 * T * mixed.n_cols * STATE;
    }
    if (has_stage(m, OUTPUTS))
        be->linear_add(be, x, mixed, (rf_linear){.weight = w->out});
    count(m, OUTPUTS, w->out, T, 1);
}

static void run_step(void *context)
{
    model *m = context;
    rf_tensor x = {m->x, m->span.n_rows, m->shape->hidden_size};
    memset(m->work, 0, sizeof m->work);
    be->begin(be, &m->span, 1);
    be->embed(be, x, m->embedding, m->ids, 1);
    for (int i = 0; i < m->shape->n_layers; i++) {
        const rf_moe *moe = &m->layers[i].moe;
        run_mixer(m, i, x);
        if (has_stage(m, FFN) && moe->router)
            be->experts(be, x, x, m->norm, moe);
        else if (has_stage(m, FFN))
            be->feed_forward(be, x, x, m->norm, &moe->shared);
        count_ffn(m, &moe->shared, 1);
        if (moe->router)
            count_ffn(m, &moe->routed, moe->n_used);
    }
    x.n_rows = x.n_rows <= RF_EXACT_ROWS ? x.n_rows : 1;
    if (has_stage(m, LOGITS))
        be->linear(be, &(rf_projection){{m->logits, x.n_rows, VOCAB}, {.weight = m->head}}, 1, x, m->norm);
    count(m, LOGITS, m->head, x.n_rows, 1);
}

/* Fills every layer's KV cache for `n_tokens`, because arithmetic on zeros draws less power and so runs faster. */
static void fill_caches(model *m, rf_kv_type type, int n_tokens)
{
    rf_kv *kv = &m->attention.kv;
    kv->shape = (rf_kv_shape){m->shape->n_kv_heads, HEAD, type, type};
    kv->page_stride = be->kv_page_bytes(be, kv->shape);
    size_t cache_bytes = RF_CEIL_DIV(n_tokens, RF_PAGE_TOKENS) * kv->page_stride;
    m->n_caches = (int)RF_MIN(RF_GIB / cache_bytes, (size_t)m->shape->n_layers / 4);
    m->span.position = 0;
    m->span.n_rows = RF_MIN(n_tokens, MAX_ROWS);
    m->stages = 1 << INPUTS | 1 << ATTENTION;
    run_step(m);
    size_t filled_bytes = RF_CEIL_DIV(m->span.n_rows, RF_PAGE_TOKENS) * kv->page_stride;
    for (int i = 0; i < m->n_caches; i++) {
        char *cache = m->caches + i * (RF_GIB / m->n_caches / 256 * 256);
        for (size_t at = filled_bytes; at < cache_bytes; at += filled_bytes)
            be->copy(be, cache + at, cache, RF_MIN(filled_bytes, cache_bytes - at));
    }
    require(be->finish(be, &error));
}

static double time_stages(model *m, unsigned stages)
{
    m->stages = stages;
    return time_ms(run_step, m);
}

/* Attention and the delta net overwrite their inputs, so they are timed with the projections, whose time is
 * subtracted. */
static void report_step(model *m, int n_rows, int n_context, rf_kv_type kv_type, bool in_stages)
{
    fill_caches(m, kv_type, n_context);
    m->span.position = n_context - n_rows;
    m->span.n_rows = n_rows;
    double whole_ms = time_stages(m, ~0u), limit_ms[N_STAGES], whole_limit_ms = 0, inputs_ms = 0;
    for (stage s = 0; s < N_STAGES; s++)
        whole_limit_ms += limit_ms[s] = fmax(m->work[s].bytes / bytes_per_ms, m->work[s].flop / flop_per_ms);
    printf("%-8s %4d rows, ending at %6d, %-4s %9.3f ms %3.0f%% %9.0f tok/s\n", m->shape->name, n_rows, n_context,
           rf_kv_type_name(kv_type), whole_ms, 100 * whole_limit_ms / whole_ms, 1e3 * n_rows / whole_ms);
    for (stage s = 0; in_stages && s < N_STAGES; s++) {
        bool follows = s == ATTENTION || s == DELTA_NET;
        double ms = time_stages(m, 1u << s | follows << INPUTS) - follows * inputs_ms;
        inputs_ms = s == INPUTS ? ms : inputs_ms;
        printf("    %-38s %9.3f ms %3.0f%%\n", stage_names[s], ms, 100 * limit_ms[s] / ms);
    }
}

static void report_model(const shape *s)
{
    static model m;
    loading.bytes = loading.ms = 0;
    make_model(&m, s);
    printf("\n%s: %.1f GB loaded from host memory in %.1f s\n", s->name, loading.bytes / 1e9, loading.ms / 1e3);
    report_step(&m, 1, 512, RF_KV_F16, true);
    report_step(&m, 8, 512, RF_KV_F16, false);
    report_step(&m, 16, 512, RF_KV_F16, true);
    report_step(&m, 1, 32768, RF_KV_Q8_0, false);
    for (int n_rows = 64; n_rows < MAX_ROWS; n_rows *= 4)
        report_step(&m, n_rows, n_rows, RF_KV_F16, false);
    report_step(&m, MAX_ROWS, 6144, RF_KV_F16, true); /* the mean step of a prompt of 8K, and then of 128K */
    report_step(&m, MAX_ROWS, MAX_CONTEXT / 2 + MAX_ROWS / 2, RF_KV_F16, false);
    release_all();
}

/* Each type of weight */

enum { TYPE_COPIES = 8, TYPE_PASSES = 4 };

typedef struct {
    const rf_weight *copies[TYPE_COPIES];
    rf_tensor x, out;
} type_trial;

static void run_type(void *context)
{
    const type_trial *trial = context;
    for (int i = 0; i < TYPE_PASSES * TYPE_COPIES; i++)
        be->linear(be, &(rf_projection){trial->out, {.weight = trial->copies[i % TYPE_COPIES]}}, 1, trial->x,
                   (rf_norm){0});
}

static void report_types(void)
{
    printf("\nOne %d x %d matrix; the share is of the copy bandwidth, counting the file's bytes\n", GEMM_OUTPUTS,
           GEMM_INPUTS);
    for (rf_type type = 0; type < RF_TYPE_LIMIT; type++) {
        if (!rf_type_get(type))
            continue;
        type_trial trial = {.x = {noise(RF_F32, RF_EXACT_ROWS * GEMM_INPUTS), 0, GEMM_INPUTS},
                            .out = {take(sizeof(float) * RF_EXACT_ROWS * GEMM_OUTPUTS), 0, GEMM_OUTPUTS}};
        for (int i = 0; i < TYPE_COPIES; i++)
            trial.copies[i] = matrix(type, 1, GEMM_OUTPUTS, GEMM_INPUTS);
        printf("%-8s", rf_type_get(type)->name);
        for (int n_rows = 1; n_rows <= RF_EXACT_ROWS; n_rows *= RF_EXACT_ROWS) {
            trial.x.n_rows = trial.out.n_rows = n_rows;
            double ms = time_ms(run_type, &trial) / (TYPE_PASSES * TYPE_COPIES);
            printf("   %2d rows %6.1f us %3.0f%%", n_rows, 1e3 * ms,
                   100 * (double)rf_type_bytes(type, GEMM_OUTPUTS * GEMM_INPUTS) / bytes_per_ms / ms);
        }
        printf("\n");
        release_all();
    }
}

/* The experts of models whose other layers are not a hybrid's */

enum { EXPERT_LAYERS = 6 };

typedef struct {
    rf_moe layers[EXPERT_LAYERS];
    rf_tensor x, h;
} experts_trial;

static void run_experts(void *context)
{
    const experts_trial *trial = context;
    for (int i = 0; i < EXPERT_LAYERS; i++)
        be->experts(be, trial->x, trial->h, (rf_norm){0}, &trial->layers[i]);
}

static void make_experts(experts_trial *trial, const shape *s, int n_used)
{
    size_t n_values = (size_t)MAX_ROWS * s->hidden_size;
    trial->x = (rf_tensor){take(n_values * sizeof(float)), 0, s->hidden_size};
    trial->h = (rf_tensor){noise(RF_F32, n_values), 0, s->hidden_size};
    for (int i = 0; i < EXPERT_LAYERS; i++)
        trial->layers[i] = (rf_moe){matrix(RF_F32, 1, s->n_experts, s->hidden_size), make_ffn(s, s->n_experts, s->low),
                                    n_used, .overwrite = true};
}

static void report_experts_of(const shape *s, int n_used)
{
    experts_trial trial;
    make_experts(&trial, s, n_used);
    size_t expert_values = (size_t)3 * s->ffn_size * s->hidden_size;
    for (int n_rows = 1; n_rows <= MAX_ROWS; n_rows *= 16) {
        trial.x.n_rows = trial.h.n_rows = n_rows;
        double ms = time_ms(run_experts, &trial) / EXPERT_LAYERS;
        double n_touched = s->n_experts * (1 - pow(1 - (double)n_used / s->n_experts, n_rows));
        double bytes = n_touched * (double)rf_type_bytes(s->low, expert_values);
        double flop = 2.0 * n_rows * n_used * (double)expert_values;
        printf("%-16s %-6s %4d rows %9.3f ms %3.0f%%\n", s->name, rf_type_get(s->low)->name, n_rows, ms,
               100 * fmax(bytes / bytes_per_ms, flop / flop_per_ms) / ms);
    }
    release_all();
}

static void report_experts(void)
{
    printf("\nThe routed experts of one layer\n");
    report_experts_of(&(shape){"gpt-oss-20b", 1, 2880, 2880, .n_experts = 32, .low = RF_MXFP4}, 4);
    report_experts_of(&(shape){"gemma-4-26b-a4b", 1, 2816, 704, .n_experts = 128, .low = RF_Q4_0}, 8);
}

static const shape *find_shape(const char *name)
{
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        if (strcmp(name, shapes[i].name) == 0)
            return &shapes[i];
    return NULL;
}

static bool take_flag(char ***words, const char *flag)
{
    bool is_given = **words && strcmp(**words, flag) == 0;
    *words += is_given;
    return is_given;
}

int main(int argc, char **argv)
{
    char **words = argv + (argc > 0);
    bool is_f16 = take_flag(&words, "--f16"), is_geforce = take_flag(&words, "--geforce");
    char *all[] = {"27b", "0.8b", "35b-a3b", "bonsai", "bonsai-2", "types", "experts", NULL},
         **names = *words ? words : all;
    for (char **name = names; *name; name++)
        require(find_shape(*name) || strcmp(*name, "types") == 0 || strcmp(*name, "experts") == 0 ||
                rf_fail(&error, RF_ERR_INPUT,
                        "there is no part called %s; name 27b, 0.8b, 35b-a3b, bonsai, bonsai-2, types or experts",
                        *name));
    be = rf_cuda_open(&error);
    require(be);
    if (is_geforce)
        rf_gpu_of(be)->shared_bytes = RF_MIN(rf_gpu_of(be)->shared_bytes, (size_t)RF_CONSUMER_SHARED_BYTES);
    rf_backend_enable_approximations(be, (rf_approximations){is_f16 ? RF_PRECISION_F16 : RF_PRECISION_AUTO, 0});
    setvbuf(stdout, NULL, _IOLBF, 0);
    measure_limits();
    for (char **name = names; *name; name++)
        if (find_shape(*name))
            report_model(find_shape(*name));
        else if (strcmp(*name, "types") == 0)
            report_types();
        else
            report_experts();
    be->close(be);
    return 0;
}
#endif
