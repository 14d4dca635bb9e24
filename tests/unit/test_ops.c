/* test_ops.c: every operation on every back end, against the scalar reference and against the exactness rule.
 *
 *     test_ops [cpu|cuda [PATTERN]]      only that kind of back end, which must then exist; only matching tests */
#include <math.h>
#include <stdio.h>

#include "backend/kv_codec.h"
#include "base/macros.h"
#include "support/check.h"
#include "support/rig.h"

#ifdef RF_HAVE_CUDA
#include "backend/cuda/card.h"
#endif

enum { WHOLE = 1 << 14, MAX_BACKENDS = 12 };

/* How a scenario is cut into steps. */
typedef struct {
    int step_rows;
    bool together;
} cut;

typedef rf_values scenario(rf_rig *rig, const void *shape, cut how);

static rf_backend *reference;
static struct {
    rf_backend *be, *twin; /* the twin has more threads */
} backends[MAX_BACKENDS];
static int n_backends, n_failures;

static rf_values play(rf_backend *be, scenario *run, const void *shape, cut how)
{
    rf_rig rig = rf_rig_start(be, 1);
    rf_values values = run(&rig, shape, how);
    rf_rig_end(&rig);
    return values;
}

static void compare(const rf_values *got, const rf_values *want, double tolerance, rf_backend *be, const char *name,
                    cut how)
{
    char what[400];
    snprintf(what, sizeof what, "%s (%s), %s, steps of %d%s", be->name, be->device, name, how.step_rows,
             tolerance ? "" : ", against other steps");
    n_failures += !rf_values_agree(got, want, tolerance, what);
}

/* Plays the scenario in each of the cuts. All must be close to the reference, and agree as the exactness rule says. */
static void check_cuts(scenario *run, const void *shape, double tolerance, const char *name, const cut *cuts,
                       int n_cuts)
{
    rf_values want = play(reference, run, shape, cuts[0]);
    for (int b = 0; b < n_backends; b++) {
        rf_values exact = {0};
        for (int i = 0; i < n_cuts; i++) {
            rf_backend *be = i == 1 && backends[b].twin ? backends[b].twin : backends[b].be;
            rf_values got = play(be, run, shape, cuts[i]);
            compare(&got, &want, tolerance, be, name, cuts[i]);
            bool bound = !be->on_card || cuts[i].step_rows <= RF_EXACT_ROWS;
            if (bound && exact.n)
                compare(&got, &exact, 0, be, name, cuts[i]);
            if (bound && !exact.n)
                exact = got;
            else
                free(got.items);
        }
        free(exact.items);
    }
    free(want.items);
}

static void check(scenario *run, const void *shape, double tolerance, const char *name)
{
    static const cut cuts[] = {{WHOLE, true}, {77, false}, {RF_EXACT_ROWS, true}, {7, false}, {1, false}};
    check_cuts(run, shape, tolerance, name, cuts, RF_COUNT(cuts));
}

/* A test goes through all its shapes before it fails, so that one run shows the pattern. */
static void conclude(void)
{
    int n = n_failures;
    n_failures = 0;
    assert_int_equal(n, 0);
}

/* Operations on rows */

typedef enum { EMBED, PROJECT, PROJECT_ADD, FEED_FORWARD, EXPERTS, ENCODER, NORM_INTO } row_op;

typedef struct {
    row_op op;
    rf_type type, second_type;
    int T, D, F;
    int n_experts, n_used;
    float scale; /* of the input; 0 means 1 */
} row_shape;

static rf_ffn random_ffn(rf_rig *rig, const row_shape *s, int n_stack, int F)
{
    rf_ffn ffn = {.gate = rf_rig_weight(rig, s->type, n_stack, F, s->D)};
    ffn.up = rf_rig_weight(rig, s->type, n_stack, F, s->D);
    ffn.down = rf_rig_weight(rig, s->second_type, n_stack, s->D, F);
    return ffn;
}

/* A router that reads expert e's score off column e, where each row gets well spaced values: rounding cannot reroute.
 */
static rf_moe random_moe(rf_rig *rig, const row_shape *s, float *x, float *gain)
{
    int E = s->n_experts;
    float *router = rf_rig_numbers(rig, (size_t)E * s->D, 0, 1e-5f);
    for (int e = 0; e < E; e++)
        router[e * s->D + e] = gain[e] = 1;
    for (float *row = x; row < x + s->T * s->D; row += s->D)
        for (int e = 0; e < E; e++) {
            int other = rf_random_below(&rig->random, e + 1);
            row[e] = row[other];
            row[other] = 4.0f * (float)e / (float)E - 2;
        }
    rf_moe moe = {.router = rf_rig_load(rig, &(rf_matrix){RF_F32, 1, E, s->D, router, true}), .n_used = s->n_used};
    moe.routed = random_ffn(rig, s, E, s->F);
    moe.shared = random_ffn(rig, s, 1, 2 * s->F);
    moe.shared_gate = rf_rig_weight(rig, RF_F32, 1, 1, s->D);
    return moe;
}

static rf_values run_rows(rf_rig *rig, const void *shape, cut how)
{
    const row_shape *s = shape;
    rf_backend *be = rig->be;
    float scale = s->scale ? s->scale : 1;
    float *input = rf_rig_numbers(rig, (size_t)s->T * s->D, 0.1f * scale, scale);
    float *gain = rf_rig_numbers(rig, s->D, 1, 0.3f);
    rf_moe moe = s->op == EXPERTS ? random_moe(rig, s, input, gain) : (rf_moe){0};
    rf_ffn ffn = s->op == FEED_FORWARD ? random_ffn(rig, s, 1, s->F) : (rf_ffn){0};
    rf_norm norm = {rf_rig_upload(rig, gain, s->D), 1e-6f};
    rf_linear first = {.weight = rf_rig_weight(rig, s->type, 1, s->F, s->D)};
    first.bias = rf_rig_vector(rig, RF_MAX(s->F, s->D), 0, 0.2f * RF_MIN(scale, 1));
    rf_linear second = {.weight = rf_rig_weight(rig, s->op == PROJECT ? s->second_type : s->type, 1, 5, s->D)};

    rf_tensor whole = {rf_rig_upload(rig, input, (size_t)s->T * s->D), s->T, s->D};
    rf_tensor x = rf_rig_output(rig, s->T, s->D), y = rf_rig_output(rig, s->T, s->F), z = rf_rig_output(rig, s->T, 5);
    rf_tensor all_y = rf_rig_input(rig, s->T, s->F), all_z = rf_rig_output(rig, s->T, 5);
    rf_tensor other = rf_rig_input(rig, s->T, s->D);
    int32_t ids[1024], no_pages[1024 / RF_PAGE_TOKENS] = {0};
    for (int t = 0; t < s->T; t++)
        ids[t] = t ? rf_random_below(&rig->random, s->F) : s->F - 1;

    for (rf_steps steps = {1, {s->T}, .step_rows = how.step_rows}; rf_steps_next(&steps);) {
        int at = steps.runs[0].position;
        x = rf_steps_gather(&steps, be, x, whole);
        y = rf_steps_gather(&steps, be, y, all_y);
        z = rf_steps_gather(&steps, be, z, all_z);
        steps.runs[0].pages = no_pages;
        be->begin(be, steps.runs, 1);
        switch (s->op) {
        case EMBED:
            be->embed(be, x, first.weight, ids + at);
            break;
        case PROJECT:
            be->project(be, (rf_projection[]){{y, first}, {z, second}}, 2, x, s->T % 2 ? norm : (rf_norm){0});
            break;
        case PROJECT_ADD:
            be->project_add(be, y, x, s->T % 2 ? first : (rf_linear){first.weight, NULL});
            break;
        case FEED_FORWARD:
            be->feed_forward(be, x, s->T % 2 ? rf_rig_rows(other, at, x.n_rows) : x, norm, &ffn);
            break;
        case EXPERTS:
            be->experts(be, x, norm, &moe);
            break;
        case ENCODER:
            be->add(be, x, rf_rig_rows(other, at, x.n_rows));
            be->layer_norm(be, x, norm, first.bias);
            be->gelu(be, x);
            break;
        case NORM_INTO:
            be->norm_into(be, y, (s->F - s->D) / 2, x, s->T % 2 ? norm : (rf_norm){0});
            break;
        }
        rf_rig_finish(rig);
        rf_steps_scatter(&steps, be, whole, x);
        rf_steps_scatter(&steps, be, all_y, y);
        rf_steps_scatter(&steps, be, all_z, z);
    }

    rf_values values = {0};
    rf_rig_collect(rig, &values, s->op == PROJECT || s->op == PROJECT_ADD || s->op == NORM_INTO ? all_y : whole);
    if (s->op == PROJECT)
        rf_rig_collect(rig, &values, all_z);
    return values;
}

/* Floats may meet f16 activations, and quantised weights 8-bit ones. A network rounds twice. */
static void check_rows(row_shape s)
{
    bool floats = rf_type_get(s.type)->block_values == 1 && rf_type_get(s.second_type)->block_values == 1;
    double tolerance = (floats ? 1e-3 : 1.25e-2) * (s.op == FEED_FORWARD || s.op == EXPERTS ? 2.5 : 1);
    char name[128];
    snprintf(name, sizeof name, "%s and %s, T %d, D %d, F %d", rf_type_get(s.type)->name,
             rf_type_get(s.second_type)->name, s.T, s.D, s.F);
    check(run_rows, &s, s.op == ENCODER || s.op == NORM_INTO ? 1e-5 : s.op == EMBED ? 1e-3 : tolerance, name);
}

/* For each type: the smallest, either side of the tiles, and rows longer than a block of the cache. */
static void check_every_type(row_op op)
{
    static const struct {
        int T, blocks, F;
    } sizes[] = {{1, 1, 33}, {18, 3, 70}, {83, 2, 129}, {5, 9, 48}};
    for (rf_type type = 0; type < RF_TYPE_LIMIT; type++)
        for (size_t i = 0; rf_type_get(type) && i < RF_COUNT(sizes); i++) {
            int block = rf_type_get(type)->block_values;
            int D = sizes[i].blocks == 9 ? 2304 : sizes[i].blocks * (block == 1 ? 37 : block);
            check_rows((row_shape){op, type, i == 1 ? RF_F32 : type, sizes[i].T, D, .F = sizes[i].F});
        }
}

static void test_embed(void **state)
{
    (void)state;
    check_every_type(EMBED);
    conclude();
}

static void test_project(void **state)
{
    (void)state;
    check_every_type(PROJECT);
    check_rows((row_shape){PROJECT, RF_Q4_K, RF_Q6_K, 301, 512, .F = 272});
    check_rows((row_shape){PROJECT, RF_BF16, RF_Q8_0, 131, 576, .F = 192});
    conclude();
}

static void test_project_add(void **state)
{
    (void)state;
    check_every_type(PROJECT_ADD);
    conclude();
}

/* Real models have activations past the range of f16, and others far below it. */
static void test_extreme_activations(void **state)
{
    (void)state;
    static const rf_type types[] = {RF_F16, RF_BF16, RF_Q8_0, RF_Q4_K};
    for (size_t i = 0; i < RF_COUNT(types); i++) {
        check_rows((row_shape){PROJECT_ADD, types[i], types[i], 20, 256, 40, .scale = 2e5f});
        check_rows((row_shape){PROJECT, types[i], types[i], 21, 256, 40, .scale = 2e5f});
        check_rows((row_shape){PROJECT, types[i], types[i], 20, 256, 40, .scale = 1e-6f});
    }
    conclude();
}

static void test_feed_forward(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {FEED_FORWARD, RF_F32, RF_F32, 19, 30, .F = 45},     {FEED_FORWARD, RF_BF16, RF_F16, 90, 192, .F = 200},
        {FEED_FORWARD, RF_Q8_0, RF_Q8_0, 90, 96, .F = 352},  {FEED_FORWARD, RF_Q4_K, RF_Q6_K, 90, 256, .F = 768},
        {FEED_FORWARD, RF_IQ3_S, RF_Q5_0, 18, 512, .F = 96}, {FEED_FORWARD, RF_Q4_0, RF_BF16, 18, 64, .F = 50},
        {FEED_FORWARD, RF_Q8_0, RF_Q8_0, 7, 96, .F = 64},    {FEED_FORWARD, RF_IQ4_XS, RF_Q5_K, 18, 256, .F = 2304},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_rows(shapes[i]);
    conclude();
}

static void test_experts(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {EXPERTS, RF_F32, RF_F32, 19, 30, 21, 5, .n_used = 2},
        {EXPERTS, RF_BF16, RF_BF16, 200, 64, 48, 3, .n_used = 2},
        {EXPERTS, RF_Q4_K, RF_Q6_K, 40, 256, 256, 12, .n_used = 4},
        {EXPERTS, RF_Q8_0, RF_Q4_0, 83, 256, 32, 256, .n_used = 8},
        {EXPERTS, RF_IQ3_S, RF_IQ4_XS, 18, 256, 256, 4, .n_used = 1},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_rows(shapes[i]);
    conclude();
}

static void test_encoder_ops(void **state)
{
    (void)state;
    check_rows((row_shape){ENCODER, RF_F32, RF_F32, 3, 31, .F = 1});
    check_rows((row_shape){ENCODER, RF_F32, RF_F32, 90, 384, .F = 1});
    conclude();
}

static void test_norm_into(void **state)
{
    (void)state;
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 3, 31, .F = 31});
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 20, 70, .F = 212});
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 19, 1100, .F = 1103});
    conclude();
}

typedef struct {
    int T, D, n_lags, n_groups;
} convolution_shape;

static rf_values run_convolution(rf_rig *rig, const void *shape, cut how)
{
    (void)how;
    const convolution_shape *s = shape;
    rf_convolution conv = {s->n_lags, s->n_groups, .first_col = 3};
    conv.base = rf_rig_vector(rig, (size_t)s->n_lags * s->D, 0, 1);
    conv.varying = rf_rig_input(rig, s->T, s->n_lags * s->n_groups + 5);
    rf_tensor x = rf_rig_input(rig, s->T, s->D), out = rf_rig_input(rig, s->T, s->D);
    rig->be->convolve_add(rig->be, out, x, &conv);
    rf_rig_finish(rig);
    rf_values values = {0};
    rf_rig_collect(rig, &values, out);
    return values;
}

static void test_convolve_add(void **state)
{
    (void)state;
    static const convolution_shape shapes[] = {{1, 6, 2, 1}, {5, 93, 3, 31}, {8, 5120, 2, 320}};
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_cuts(run_convolution, &shapes[i], 1e-5, "a convolution", &(cut){WHOLE, true}, 1);
    conclude();
}

enum { RANKED_ROWS = 3 };

/* The second row is full of ties. The third has NaNs, and its best stand 1,024 apart, where one thread finds them. */
static void rank_on(rf_backend *be, int n_cols, int n_best, rf_ranked *best)
{
    rf_rig rig = rf_rig_start(be, 1);
    float *logits = rf_rig_numbers(&rig, (size_t)RANKED_ROWS * n_cols, 50, 3);
    for (int i = 0; i < n_cols; i++) {
        logits[n_cols + i] = floorf(logits[n_cols + i]);
        logits[2 * n_cols + i] += i % 3 == 2 ? NAN : i % 1024 == 7 ? 20 : 0;
    }
    rf_tensor x = {rf_rig_upload(&rig, logits, (size_t)RANKED_ROWS * n_cols), RANKED_ROWS, n_cols};
    size_t bytes = sizeof *best * RANKED_ROWS * n_best;
    rf_ranked *ranked = rf_rig_poisoned(&rig, bytes);
    be->rank(be, ranked, n_best, x);
    be->download(be, best, ranked, bytes);
    rf_rig_finish(&rig);
    rf_rig_end(&rig);
}

static void test_rank(void **state)
{
    (void)state;
    static const int shapes[][2] = {{1, 1}, {5, 5}, {517, 1}, {4100, RF_MAX_RANKED}, {70001, 16}};
    rf_ranked want[RANKED_ROWS * RF_MAX_RANKED], got[RF_COUNT(want)];
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        rank_on(reference, shapes[i][0], shapes[i][1], want);
        for (int b = 0; b < n_backends; b++) {
            rank_on(backends[b].be, shapes[i][0], shapes[i][1], got);
            for (int n = 0; n < RANKED_ROWS * shapes[i][1]; n++) {
                assert_int_equal(got[n].id, want[n].id);
                assert_true(got[n].log_prob == want[n].log_prob || fabsf(got[n].log_prob - want[n].log_prob) < 1e-3f);
            }
        }
    }
    conclude();
}

/* Operations on sequences. The first sequence of a shape is its longest. */

static rf_steps steps_of(const int *lengths, cut how)
{
    rf_steps steps = {.step_rows = how.step_rows, .together = how.together};
    for (; lengths[steps.n_seqs]; steps.n_seqs++)
        steps.lengths[steps.n_seqs] = lengths[steps.n_seqs];
    return steps;
}

/* The page lists of the sequences, in turn. Their pages interleave, in a direction that depends on the cut. */
static int32_t *deal_pages(rf_rig *rig, const rf_steps *steps, int pages_each)
{
    rf_error err;
    int n = steps->n_seqs * pages_each;
    int32_t *pages = rf_arena_alloc(&rig->host, n, sizeof *pages, &err);
    rf_expect_ok(pages, &err);
    for (int i = 0; pages && i < n; i++) {
        int page = i % pages_each * steps->n_seqs + i / pages_each;
        pages[i] = steps->together ? page : n - 1 - page;
    }
    return pages;
}

typedef struct {
    int n_heads;
    rf_kv_shape kv;
    int rope_dims;
    int lengths[RF_RIG_MAX_SEQS];
    bool adjacent, gated, normed, bidirectional;
    int n_probe_rows; /* if not 0, the result is each step's attention mass */
    int window;
    int n_unattended; /* the rows of steps that end up to here are only stored */
} attention_shape;

static rf_attention random_attention(rf_rig *rig, const attention_shape *s, int n_pages)
{
    float frequencies[RF_MAX_HEAD_DIM / 2] = {0};
    for (int i = 0; i < s->rope_dims / 2; i++)
        frequencies[i] = 1.0f / (float)(1 + i * i * i);
    size_t page_bytes = rig->be->kv_page_bytes(rig->be, s->kv);
    assert_int_equal(page_bytes % 256, 0);
    rf_attention a = {
        .n_heads = s->n_heads,
        .gated = s->gated,
        .causal = !s->bidirectional,
        .rope = {s->rope_dims, s->adjacent, rf_rig_upload(rig, frequencies, RF_COUNT(frequencies))},
        .kv = {s->kv, rf_rig_poisoned(rig, n_pages * (page_bytes + 512)), page_bytes + 512},
        .window = s->window,
    };
    if (s->normed) {
        a.q_norm = (rf_norm){rf_rig_vector(rig, s->kv.head_dim, 2, 0.5f), 1e-3f};
        a.k_norm = rf_rig_norm(rig, s->kv.head_dim);
    }
    return a;
}

static rf_values run_attention(rf_rig *rig, const void *shape, cut how)
{
    const attention_shape *s = shape;
    rf_backend *be = rig->be;
    rf_steps steps = steps_of(s->lengths, how);
    int T = rf_steps_total(&steps), pages_each = RF_CEIL_DIV(s->lengths[0], RF_PAGE_TOKENS);
    int32_t *pages = deal_pages(rig, &steps, pages_each);
    rf_attention a = random_attention(rig, s, pages_each * steps.n_seqs);
    int width = s->n_heads * s->kv.head_dim, kv_width = s->kv.n_heads * s->kv.head_dim;
    int widths[] = {width * (s->gated ? 2 : 1), kv_width, kv_width, width}, heads[] = {s->n_heads - 1, 0};
    rf_tensor whole[4], step[4]; /* q, k, v, out */
    for (int i = 0; i < 4; i++) {
        whole[i] = rf_rig_input(rig, T, widths[i]);
        step[i] = rf_rig_output(rig, T, widths[i]);
    }
    rf_tensor mass = rf_rig_output(rig, RF_COUNT(heads), T);

    rf_values values = {0};
    while (rf_steps_next(&steps)) {
        mass.n_cols = 0;
        for (int i = 0; i < steps.n_runs; i++) {
            rf_run *run = &steps.runs[i];
            run->pages = pages + steps.seq_of_run[i] * pages_each;
            run->n_probe_rows = i == 1 ? 0 : RF_MIN(run->n_rows, s->n_probe_rows);
            mass.n_cols += run->position + run->n_rows;
        }
        for (int i = 0; i < 4; i++)
            step[i] = rf_steps_gather(&steps, be, step[i], whole[i]);
        be->begin(be, steps.runs, steps.n_runs);
        if (steps.runs[0].position + steps.n_rows <= s->n_unattended) {
            rf_attention no_queries = a;
            no_queries.n_heads = 0;
            be->rope_and_store(be, (rf_tensor){step[0].data, steps.n_rows, 0}, step[1], step[2], &no_queries);
            rf_rig_finish(rig);
            continue;
        }
        be->rope_and_store(be, step[0], step[1], step[2], &a);
        if (s->n_probe_rows)
            be->attention_mass(be, mass, step[0], &a, heads);
        be->attend(be, step[3], step[0], &a);
        if (s->n_probe_rows)
            rf_rig_collect(rig, &values, mass);
        rf_rig_finish(rig);
        rf_steps_scatter(&steps, be, whole[3], step[3]);
    }
    if (!s->n_probe_rows)
        rf_rig_collect(rig, &values, whole[3]);
    return values;
}

static const char *name_attention(char name[128], const attention_shape *s)
{
    snprintf(name, 128, "%d/%d heads of %d, %s keys, %s values, %d tokens", s->n_heads, s->kv.n_heads, s->kv.head_dim,
             rf_kv_type_name(s->kv.k_type), rf_kv_type_name(s->kv.v_type), s->lengths[0]);
    return name;
}

static void test_attention(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {1, {1, 2, RF_KV_F16, RF_KV_F16}, 2, .lengths = {3}},
        {6, {2, 24, RF_KV_F16, RF_KV_F16}, 8, {70, 1, 33}, .gated = true, .normed = true},
        {9, {3, 64, RF_KV_F16, RF_KV_F16}, 64, {150, 64, 65}, .adjacent = true},
        {2, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {700}, .normed = true},
        {7, {1, 128, RF_KV_F16, RF_KV_F16}, 128, {130, 17}, .normed = true},
        {6, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {200, 20}, .gated = true, .normed = true},
        {18, {1, 80, RF_KV_F16, RF_KV_F16}, 80, .lengths = {20, 2, 3, 1, 5, 1, 1, 2, 9, 1, 1, 4, 1, 1, 2, 1, 6, 1, 1}},
    };
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check(run_attention, &shapes[i], 3e-3, name_attention(name, &shapes[i]));
    conclude();
}

/* A value that lies between two codes may go either way, so the tolerance is wider; it is still far below what
 * quantising to four bits itself changes. */
static void test_quantised_kv(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {1, 256, RF_KV_Q8_0, RF_KV_Q8_0}, 64, {100, 9}, .gated = true, .normed = true},
        {4, {2, 128, RF_KV_Q4_0, RF_KV_Q4_0}, 128, {100, 9}, .normed = true},
        {2, {1, 256, RF_KV_TQ3, RF_KV_TQ3}, 64, {100, 9}, .gated = true},
        {3, {3, 64, RF_KV_Q8_0, RF_KV_TQ3}, 64, {140}, .adjacent = true},
        {2, {1, 96, RF_KV_F16, RF_KV_Q4_0}, 32, .lengths = {70, 30}},
        {2, {2, 32, RF_KV_TQ3, RF_KV_F16}, 32, .lengths = {70, 30}},
    };
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check(run_attention, &shapes[i], 1.5e-2, name_attention(name, &shapes[i]));
    conclude();
}

/* Here the cut is part of the meaning, so each is compared with the reference's in the same cut. */
static void test_bidirectional_attention_and_mass(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {4, 32, RF_KV_F16, RF_KV_F16}, 0, {140, 7, 64}, .bidirectional = true},
        {4, {2, 128, RF_KV_F16, RF_KV_F16}, 128, {70, 9}, .normed = true, .bidirectional = true},
        {9, {3, 64, RF_KV_F16, RF_KV_F16}, 64, {150, 20, 70, 3}, .n_probe_rows = 21},
        {4, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {130, 5, 90}, .gated = true, .normed = true, .n_probe_rows = 70},
        {2, {1, 24, RF_KV_F16, RF_KV_F16}, 24, {40}, .n_probe_rows = 1},
    };
    static const cut cuts[] = {{WHOLE, true}, {50, true}, {9, false}};
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        for (size_t c = 0; c < RF_COUNT(cuts); c++)
            check_cuts(run_attention, &shapes[i], 3e-3, name_attention(name, &shapes[i]), &cuts[c], 1);
    conclude();
}

/* The last shape has so many key heads that a card splits its pages into few parts, each of which skips some. */
static void test_attention_in_a_window(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {2, 32, RF_KV_F16, RF_KV_F16}, 32, {150, 20}, .normed = true, .window = 5},
        {8, {2, 128, RF_KV_F16, RF_KV_F16}, 128, {640}, .normed = true, .window = 100, .n_unattended = 560},
        {2, {1, 64, RF_KV_Q8_0, RF_KV_Q8_0}, 64, {672}, .window = 300, .n_unattended = 560},
        {90, {90, 6, RF_KV_F16, RF_KV_F16}, 6, {600}, .window = 70, .n_unattended = 560},
    };
    static const cut cuts[] = {{RF_EXACT_ROWS, true}, {7, false}, {1, false}};
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        attention_shape s = shapes[i];
        double tolerance = s.kv.k_type == RF_KV_F16 ? 3e-3 : 1.5e-2;
        check_cuts(run_attention, &s, tolerance, name_attention(name, &s), cuts, RF_COUNT(cuts));
        s.bidirectional = true;
        check_cuts(run_attention, &s, tolerance, name, cuts, 1);
    }
    conclude();
}

typedef struct {
    int Hk, Hv, dk, dv, conv_kernel;
    bool tiled;
    float decay;
    int lengths[RF_RIG_MAX_SEQS];
} delta_shape;

static rf_delta_net make_delta_net(rf_rig *rig, const delta_shape *s)
{
    int C = 2 * s->Hk * s->dk + s->Hv * s->dv;
    rf_delta_net net = {s->Hk, s->Hv, s->dk, s->dv, s->conv_kernel, s->tiled, .state_offset = 512};
    net.conv = rf_rig_vector(rig, (size_t)C * s->conv_kernel, 0, 0.6f);
    net.decay = rf_rig_vector(rig, s->Hv, s->decay, s->decay / 2);
    net.dt_bias = rf_rig_vector(rig, s->Hv, 0, 1);
    net.norm = (rf_norm){rf_rig_vector(rig, s->dv, 1, 0.3f), 1e-4f};
    return net;
}

static rf_values run_delta_net(rf_rig *rig, const void *shape, cut how)
{
    const delta_shape *s = shape;
    rf_backend *be = rig->be;
    rf_steps steps = steps_of(s->lengths, how);
    int T = rf_steps_total(&steps), inner = s->Hv * s->dv, C = 2 * s->Hk * s->dk + inner;
    int pages_each = RF_CEIL_DIV(s->lengths[0], RF_PAGE_TOKENS), widths[] = {C, inner, s->Hv, s->Hv, inner};
    int32_t *pages = deal_pages(rig, &steps, pages_each);
    rf_delta_net net = make_delta_net(rig, s);

    char *states[RF_RIG_MAX_SEQS];
    size_t state_bytes = sizeof(float) * (inner * s->dk + (s->conv_kernel - 1) * C);
    for (int i = 0; i < steps.n_seqs; i++) {
        states[i] = rf_rig_poisoned(rig, net.state_offset + state_bytes);
        be->zero(be, states[i] + net.state_offset, state_bytes);
    }
    rf_tensor whole[5], step[5]; /* mixed, z, a, b, out */
    for (int i = 0; i < 5; i++) {
        whole[i] = rf_rig_input(rig, T, widths[i]);
        step[i] = rf_rig_output(rig, T, widths[i]);
    }

    while (rf_steps_next(&steps)) {
        for (int i = 0; i < steps.n_runs; i++) {
            steps.runs[i].pages = pages + steps.seq_of_run[i] * pages_each;
            steps.runs[i].recurrent = states[steps.seq_of_run[i]];
        }
        for (int i = 0; i < 5; i++)
            step[i] = rf_steps_gather(&steps, be, step[i], whole[i]);
        be->begin(be, steps.runs, steps.n_runs);
        be->delta_net(be, step[4], &(rf_delta_input){step[0], step[1], step[2], step[3]}, &net);
        rf_rig_finish(rig);
        rf_steps_scatter(&steps, be, whole[4], step[4]);
    }
    rf_values values = {0};
    rf_rig_collect(rig, &values, whole[4]);
    return values;
}

static void check_delta_net(const delta_shape *s)
{
    char name[128];
    snprintf(name, sizeof name, "%d/%d heads of %d by %d, decay %g", s->Hk, s->Hv, s->dk, s->dv, s->decay);
    check(run_delta_net, s, 4e-3, name);
}

/* The decays run from a memory of hundreds of tokens to one that would overflow a careless chunked form. */
static void test_delta_net(void **state)
{
    (void)state;
    static const delta_shape shapes[] = {
        {1, 1, 4, 3, 2, false, -0.5f, {5}},       {2, 6, 16, 24, 4, false, -0.1f, {90, 1, 2, 17}},
        {2, 6, 32, 32, 3, true, -0.1f, {70, 64}}, {2, 4, 128, 128, 4, true, -0.005f, {150, 3}},
        {1, 2, 128, 128, 4, false, -8, {81, 65}},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_delta_net(&shapes[i]);
    conclude();
}

/* Two sequences with any past read 16 rows in many layers, and should end with the states that 3 and 4 of them leave.
 * Returns the output of those rows, then the states. */
static rf_values run_guesses(rf_backend *be, const delta_shape *s, bool tentative)
{
    enum { N_LAYERS = 25, T = RF_EXACT_ROWS, SECOND = 12 };
    rf_rig rig = rf_rig_start(be, 1);
    int inner = s->Hv * s->dv, C = 2 * s->Hk * s->dk + inner;
    int n_floats = RF_ROUND_UP(inner * s->dk + (s->conv_kernel - 1) * C, 64);
    rf_tensor states[] = {rf_rig_input(&rig, N_LAYERS, n_floats), rf_rig_input(&rig, N_LAYERS, n_floats)};
    rf_run tried[] = {{0, SECOND, .recurrent = states[0].data}, {SECOND, T - SECOND, .recurrent = states[1].data}};
    rf_run kept[] = {{0, 3, .recurrent = states[0].data}, tried[1]};
    rf_delta_record layers[N_LAYERS];
    rf_values values = {0};
    for (int i = 0; i < N_LAYERS; i++) {
        rf_delta_net net = make_delta_net(&rig, s);
        rf_tensor in[4], out = rf_rig_output(&rig, T, inner);
        for (int j = 0; j < 4; j++)
            in[j] = rf_rig_input(&rig, T, j == 0 ? C : j == 1 ? inner : s->Hv);
        net.state_offset = (size_t)i * n_floats * sizeof(float);
        layers[i] = (rf_delta_record){net, {in[0], in[1], in[2], in[3]}};
        net.tentative = tentative;
        be->begin(be, tentative ? tried : kept, 2);
        be->delta_net(be, out, &layers[i].in, &net);
        rf_rig_finish(&rig);
        for (int j = 0; j < 2; j++)
            rf_rig_collect(&rig, &values, rf_rig_rows(out, kept[j].first_row, kept[j].n_rows));
    }
    if (tentative) {
        be->begin(be, kept, 2);
        be->delta_replay(be, layers, N_LAYERS);
        rf_rig_finish(&rig);
    }
    for (int j = 0; j < 2; j++)
        rf_rig_collect(&rig, &values, states[j]);
    rf_rig_end(&rig);
    return values;
}

static void test_rejected_guesses_leave_no_trace_in_a_delta_net(void **state)
{
    (void)state;
    static const delta_shape shapes[] = {
        {1, 1, 4, 3, 2, .decay = -0.5f},
        {2, 6, 16, 24, 8, true, .decay = -0.1f},
        {1, 2, 128, 128, 4, .decay = -0.1f},
        {1, 1, 130, 201, 1, .decay = -0.1f},
    };
    for (int b = -1; b < n_backends; b++)
        for (const delta_shape *s = shapes; s < shapes + RF_COUNT(shapes); s++) {
            rf_backend *be = b < 0 ? reference : backends[b].be;
            rf_values got = run_guesses(be, s, true), want = run_guesses(be, s, false);
            assert_true(rf_values_agree(&got, &want, 0, be->device));
            free(got.items);
            free(want.items);
        }
}

/* The card's kernels take other paths at sizes for which the reference is too slow to run everywhere. */
static rf_backend *card_or_skip(void)
{
    if (!backends[n_backends - 1].be->on_card)
        skip();
    return backends[n_backends - 1].be;
}

/* More pages than parts when decoding, short steps split into parts, and tiles that are filled many times over. */
static void check_long_attention(void)
{
    static const attention_shape shapes[] = {
        {3, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {620, 70}, .gated = true, .normed = true},
        {1, {1, 256, RF_KV_Q8_0, RF_KV_Q4_0}, 64, {600}, .gated = true, .normed = true},
        {2, {1, 160, RF_KV_TQ3, RF_KV_F16}, 32, .lengths = {330}},
        {2, {2, 250, RF_KV_F16, RF_KV_F16}, 10, {70, 3}, .gated = true},
        {1, {1, 128, RF_KV_Q8_0, RF_KV_Q8_0}, 128, .lengths = {800}},
        {90, {90, 6, RF_KV_F16, RF_KV_F16}, 6, {300, 10}, .normed = true},
        {67, {67, 32, RF_KV_Q4_0, RF_KV_Q8_0}, 32, .lengths = {210}},
    };
    char name[128];
    for (const attention_shape *s = shapes; s < shapes + RF_COUNT(shapes); s++)
        check(run_attention, s, s->kv.k_type == RF_KV_F16 ? 3e-3 : 1.5e-2, name_attention(name, s));
}

static void test_long_attention_on_a_card(void **state)
{
    (void)state;
    card_or_skip();
    check_long_attention();
    conclude();
}

/* With a consumer card's shared memory, Hopper runs the consumer card's kernels. */
static void test_long_attention_on_a_small_card(void **state)
{
    (void)state;
#ifdef RF_HAVE_CUDA
    rf_card *card = rf_card_of(card_or_skip());
    size_t shared_bytes = card->shared_bytes;
    card->shared_bytes = RF_MIN(shared_bytes, (size_t)99 * 1024);
    check_long_attention();
    card->shared_bytes = shared_bytes;
    conclude();
#else
    skip();
#endif
}

static void test_delta_net_on_a_card(void **state)
{
    (void)state;
    static const delta_shape shapes[] = {
        {2, 6, 128, 128, 4, false, -0.02f, {330, 1, 64, 2, 128}},
        {1, 2, 256, 256, 8, false, -0.1f, {40, 3}},
        {2, 2, 130, 67, 1, true, -0.1f, {20, 17}},
        {1, 3, 7, 201, 5, false, -0.1f, {35}},
    };
    card_or_skip();
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_delta_net(&shapes[i]);
    conclude();
}

static void test_lack_of_memory_is_survived(void **state)
{
    (void)state;
    rf_error err;
    for (int b = 0; b < n_backends; b++) {
        assert_null(backends[b].be->alloc(backends[b].be, (size_t)1 << 60, &err));
        assert_int_equal(err.code, RF_ERR_MEMORY);
    }
    check_rows((row_shape){PROJECT, RF_F16, RF_F16, 3, 32, .F = 8});
    conclude();
}

static bool open_backends(const char *only, rf_error *err)
{
    for (int i = 0; (!only || strcmp(only, "cpu") == 0) && rf_cpu_isa(i); i++, n_backends++)
        if (!(backends[n_backends].be = rf_cpu_open(1, rf_cpu_isa(i), err)) ||
            !(backends[n_backends].twin = rf_cpu_open(3, rf_cpu_isa(i), err)))
            return false;
    if (only && strcmp(only, "cuda") != 0)
        return n_backends || rf_fail(err, RF_ERR_INPUT, "name cpu or cuda");
    if ((backends[n_backends].be = rf_backend_open(RF_DEVICE_CUDA, 0, err)))
        return ++n_backends;
    printf("CUDA is not tested: %s\n", err->message);
    return !only && err->code == RF_ERR_UNSUPPORTED;
}

int main(int argc, char **argv)
{
    rf_error err;
    if (!(reference = rf_ref_open(&err)) || !open_backends(argc > 1 ? argv[1] : NULL, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    for (int b = 0; b < n_backends; b++)
        printf("testing %s (%s)\n", backends[b].be->name, backends[b].be->device);
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_embed),
        cmocka_unit_test(test_project),
        cmocka_unit_test(test_project_add),
        cmocka_unit_test(test_extreme_activations),
        cmocka_unit_test(test_feed_forward),
        cmocka_unit_test(test_experts),
        cmocka_unit_test(test_encoder_ops),
        cmocka_unit_test(test_norm_into),
        cmocka_unit_test(test_convolve_add),
        cmocka_unit_test(test_rank),
        cmocka_unit_test(test_attention),
        cmocka_unit_test(test_attention_in_a_window),
        cmocka_unit_test(test_quantised_kv),
        cmocka_unit_test(test_bidirectional_attention_and_mass),
        cmocka_unit_test(test_delta_net),
        cmocka_unit_test(test_rejected_guesses_leave_no_trace_in_a_delta_net),
        cmocka_unit_test(test_long_attention_on_a_card),
        cmocka_unit_test(test_long_attention_on_a_small_card),
        cmocka_unit_test(test_delta_net_on_a_card),
        cmocka_unit_test(test_lack_of_memory_is_survived),
    };
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    for (int b = 0; b < n_backends; b++) {
        backends[b].be->close(backends[b].be);
        if (backends[b].twin)
            backends[b].twin->close(backends[b].twin);
    }
    reference->close(reference);
    return n_failed;
}
