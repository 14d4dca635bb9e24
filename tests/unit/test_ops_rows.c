/* The operations that treat each row independently: matmuls, FFNs, norms and top-k. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "support/scenario.h"

typedef enum { EMBED, LINEAR, LINEAR_ADD, FEED_FORWARD, EXPERTS, ENCODER, NORM_INTO, ADD, ACTIVATE } row_op;

/* The optional parts of an operand. */
enum {
    NO_SHARED = 1 << 0,
    OWN_ROUTER_NORM = 1 << 1, /* with the router's and the experts' scales */
    BIASES = 1 << 2,
    UNNORMALISED = 1 << 3,
    OVERWRITE = 1 << 4,
    MATRIX_SCALES = 1 << 5,
    REORDERED_HEADS = 1 << 6, /* in a rotation */
    UNREAD_ROWS = 1 << 12,    /* the first weight of a LINEAR has more rows than its output has columns */
};

typedef struct {
    row_op op;
    rf_type type, second_type;
    int T, D, F;
    int n_experts, n_used;
    float scale;     /* of the input; 0 means 1 */
    float out_scale; /* the operand's */
    rf_activation activation;
    rf_function function;
    int options;
    int rotation; /* the block size, for every matrix but the second of a LINEAR */
} row_shape;

static const rf_weight *random_weight(rf_rig *rig, const row_shape *s, rf_type type, int n_stack, int n_rows,
                                      int n_cols)
{
    rf_matrix matrix = rf_rig_matrix(rig, type, n_stack, n_rows, n_cols);
    if (s->options & MATRIX_SCALES)
        matrix.scales = rf_rig_numbers(rig, n_stack, 0.6f, 0.2f);
    if (s->rotation) { /* matrices of one width have the same signs */
        uint32_t signs[256];
        rf_random random = {n_cols};
        for (size_t i = 0; i < RF_COUNT(signs); i++)
            signs[i] = (uint32_t)rf_random_next(&random);
        void *memory = rf_rig_poisoned(rig, n_cols / 8);
        rig->be->upload(rig->be, memory, signs, n_cols / 8);
        matrix.rotation = (rf_rotation){s->rotation, memory, s->options & REORDERED_HEADS ? 32 : 0, .n_groups = 2};
    }
    return rf_rig_load(rig, &matrix);
}

static rf_ffn random_ffn(rf_rig *rig, const row_shape *s, int n_stack, int F)
{
    rf_ffn ffn = {.gate = random_weight(rig, s, s->type, n_stack, F, s->D)};
    ffn.up = random_weight(rig, s, s->type, n_stack, F, s->D);
    ffn.down = random_weight(rig, s, s->second_type, n_stack, s->D, F);
    ffn.activation = s->activation;
    ffn.scale = s->out_scale;
    ffn.overwrite = s->options & OVERWRITE;
    return ffn;
}

/* The router's bias and norm weight change the experts' shares, and leave their logits well spaced. The other biases
 * are large enough to be clamped. */
static void add_moe_options(rf_moe *moe, rf_rig *rig, const row_shape *s)
{
    int E = s->n_experts;
    moe->unnormalised = s->options & UNNORMALISED;
    moe->overwrite = s->options & OVERWRITE;
    if (s->options & OWN_ROUTER_NORM) {
        moe->router_norm_weight = rf_rig_vector(rig, s->D, 3, 0);
        moe->router_scale = 0.6f;
        moe->expert_scales = rf_rig_vector(rig, E, 1, 0.5f);
    }
    if (s->options & BIASES) {
        float *router_bias = rf_rig_numbers(rig, E, 0, 0);
        router_bias[E - 1] = 6; /* so the last expert is always chosen, and the first never */
        router_bias[0] = -20;
        moe->router_bias = rf_rig_upload(rig, router_bias, E);
        moe->gate_bias = rf_rig_vector(rig, (size_t)E * s->F, 0, 6);
        moe->up_bias = rf_rig_vector(rig, (size_t)E * s->F, 0, 6);
        moe->down_bias = rf_rig_vector(rig, (size_t)E * s->D, 0, 6);
    }
}

/* The router reads expert e's logit from column e, and those columns are well spaced, so rounding cannot change the
 * routing. */
static rf_moe random_moe(rf_rig *rig, const row_shape *s, float *x, float *norm_weight)
{
    int E = s->n_experts;
    float *router = rf_rig_numbers(rig, (size_t)E * s->D, 0, 1e-5f);
    for (int e = 0; e < E; e++)
        router[e * s->D + e] = norm_weight[e] = 1;
    for (float *row = x; row < x + s->T * s->D; row += s->D)
        for (int e = 0; e < E; e++) {
            int other = rf_random_below(&rig->random, e + 1);
            row[e] = row[other];
            row[other] = 4.0f * (float)e / (float)E - 2;
        }
    rf_moe moe = {.router = rf_rig_load(rig, &(rf_matrix){RF_F32, 1, E, s->D, .data = router}), .n_used = s->n_used};
    moe.routed = random_ffn(rig, s, E, s->F);
    if (!(s->options & NO_SHARED)) {
        moe.shared = random_ffn(rig, s, 1, 2 * s->F);
        moe.shared_gate = rf_rig_weight(rig, RF_F32, 1, 1, s->D);
    }
    add_moe_options(&moe, rig, s);
    return moe;
}

static rf_values run_rows(rf_rig *rig, const void *shape, rf_batching batching)
{
    const row_shape *s = shape;
    rf_backend *be = rig->be;
    float scale = s->scale ? s->scale : 1;
    float *input = rf_rig_numbers(rig, (size_t)s->T * s->D, 0.1f * scale, scale);
    float *norm_weight = rf_rig_numbers(rig, s->D, 1, 0.3f);
    rf_moe moe = s->op == EXPERTS ? random_moe(rig, s, input, norm_weight) : (rf_moe){0};
    rf_ffn ffn = s->op == FEED_FORWARD ? random_ffn(rig, s, 1, s->F) : (rf_ffn){0};
    rf_norm norm = {rf_rig_upload(rig, norm_weight, s->D), 1e-6f};
    int n_first_rows = s->options & UNREAD_ROWS ? s->F + 75 : s->F;
    rf_linear first = {.weight = random_weight(rig, s, s->type, 1, n_first_rows, s->D), .scale = s->out_scale};
    first.bias = rf_rig_vector(rig, RF_MAX(s->F, s->D), 0, 0.2f * RF_MIN(scale, 1));
    rf_linear second = {.weight = rf_rig_weight(rig, s->op == LINEAR ? s->second_type : s->type, 1, 5, s->D)};

    rf_tensor whole = {rf_rig_upload(rig, input, (size_t)s->T * s->D), s->T, s->D};
    rf_tensor x = rf_rig_output(rig, s->T, s->D), y = rf_rig_output(rig, s->T, s->F), z = rf_rig_output(rig, s->T, 5);
    rf_tensor all_y = rf_rig_input(rig, s->T, s->F), all_z = rf_rig_output(rig, s->T, 5);
    rf_tensor other = rf_rig_input(rig, s->T, s->D);
    int32_t ids[1024], no_pages[1024 / RF_PAGE_TOKENS] = {0};
    for (int t = 0; t < s->T; t++)
        ids[t] = t ? rf_random_below(&rig->random, s->F) : s->F - 1;

    for (rf_steps steps = {1, {s->T}, .step_rows = batching.step_rows}; rf_steps_next(&steps);) {
        int at = steps.spans[0].position;
        x = rf_steps_gather(&steps, be, x, whole);
        y = rf_steps_gather(&steps, be, y, all_y);
        z = rf_steps_gather(&steps, be, z, all_z);
        rf_tensor second_input = rf_rig_rows(other, at, x.n_rows);
        steps.spans[0].pages = no_pages;
        be->begin(be, steps.spans, 1);
        switch (s->op) {
        case EMBED:
            be->embed(be, x, first.weight, ids + at, rf_scale_or_one(s->out_scale));
            break;
        case LINEAR:
            be->linear(be, (rf_projection[]){{y, first}, {z, second}}, 2, x, s->T % 2 ? norm : (rf_norm){0});
            break;
        case LINEAR_ADD:
            be->linear_add(be, y, x, s->T % 2 ? first : (rf_linear){first.weight, NULL, first.scale});
            break;
        case FEED_FORWARD:
            be->feed_forward(be, x, s->T % 2 ? second_input : x, norm, &ffn);
            break;
        case EXPERTS:
            be->experts(be, moe.overwrite ? second_input : x, x, norm, &moe);
            if (moe.overwrite)
                be->copy(be, x.data, second_input.data, sizeof(float) * x.n_rows * x.n_cols);
            break;
        case ENCODER:
            be->add(be, x, second_input, (rf_norm){0}, NULL);
            be->layer_norm(be, x, norm, first.bias);
            be->activate(be, x, &(rf_elementwise){.function = RF_FN_GELU});
            break;
        case ADD:
            be->add(be, x, second_input, s->T % 3 ? norm : (rf_norm){0}, s->T % 2 ? first.bias : NULL);
            break;
        case ACTIVATE:
            be->activate(be, x, &(rf_elementwise){s->function, 2.5f, s->F > s->D ? y : (rf_tensor){0}, s->F - s->D});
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
    rf_rig_collect(rig, &values, s->op == LINEAR || s->op == LINEAR_ADD || s->op == NORM_INTO ? all_y : whole);
    if (s->op == LINEAR)
        rf_rig_collect(rig, &values, all_z);
    return values;
}

/* Back ends may round activations to f16 for float weights, and to 8 bits for quantised ones. An FFN rounds twice. */
static void check_rows(row_shape s)
{
    bool floats = rf_type_get(s.type)->block_values == 1 && rf_type_get(s.second_type)->block_values == 1;
    double tolerance = (floats ? 1e-3 : 1.25e-2) * (s.op == FEED_FORWARD || s.op == EXPERTS ? 2.5 : 1);
    char name[128];
    snprintf(name, sizeof name, "%s and %s, T %d, D %d, F %d", rf_type_get(s.type)->name,
             rf_type_get(s.second_type)->name, s.T, s.D, s.F);
    if (s.op >= ENCODER)
        tolerance = 1e-5;
    else if (s.op == EMBED && s.type != RF_FP8) /* which the CPU keeps as Q8_0 */
        tolerance = 1e-3;
    rf_check_scenario(run_rows, &s, tolerance, name);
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
    rf_assert_checks_passed();
}

static void test_linear(void **state)
{
    (void)state;
    check_every_type(LINEAR);
    check_rows((row_shape){LINEAR, RF_Q4_K, RF_Q6_K, 301, 512, .F = 272});
    check_rows((row_shape){LINEAR, RF_BF16, RF_Q8_0, 131, 576, .F = 192});
    check_rows((row_shape){LINEAR, RF_Q6_K, RF_F32, 3, 512, 2 * RF_PREFIX_ROWS, .options = UNREAD_ROWS});
    check_rows((row_shape){LINEAR, RF_BF16, RF_F32, RF_EXACT_ROWS, 96, RF_PREFIX_ROWS, .options = UNREAD_ROWS});
    rf_assert_checks_passed();
}

static void test_linear_add(void **state)
{
    (void)state;
    check_every_type(LINEAR_ADD);
    rf_assert_checks_passed();
}

/* Real models have activations past the range of f16, and others far below it. */
static void test_extreme_activations(void **state)
{
    (void)state;
    static const rf_type types[] = {RF_F16, RF_BF16, RF_Q8_0, RF_Q4_K};
    for (size_t i = 0; i < RF_COUNT(types); i++) {
        check_rows((row_shape){LINEAR_ADD, types[i], types[i], 20, 256, 40, .scale = 2e5f});
        check_rows((row_shape){LINEAR, types[i], types[i], 21, 256, 40, .scale = 2e5f});
        check_rows((row_shape){LINEAR, types[i], types[i], 20, 256, 40, .scale = 1e-6f});
    }
    rf_assert_checks_passed();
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
    rf_assert_checks_passed();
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
    rf_assert_checks_passed();
}

/* On a GPU, 5 rows take the GEMV and 149 take cuBLASLt, or the tiled kernel for matrices of under 128 rows. An odd
 * number of rows has a bias, and the large input gives each row a scale of its own. */
static void test_output_scales(void **state)
{
    (void)state;
    static const row_op ops[] = {EMBED, LINEAR, LINEAR_ADD};
    static const int sizes[][2] = {{5, 136}, {149, 136}, {150, 136}, {149, 40}};
    for (size_t op = 0; op < RF_COUNT(ops); op++)
        for (size_t i = 0; i < RF_COUNT(sizes); i++)
            check_rows((row_shape){ops[op], RF_F16, RF_F16, sizes[i][0], 64, sizes[i][1], .out_scale = 0.22f});
    check_rows((row_shape){EMBED, RF_Q4_K, RF_Q4_K, 5, 256, 40, .out_scale = 12});
    check_rows((row_shape){LINEAR_ADD, RF_Q4_K, RF_Q4_K, 149, 256, 136, .scale = 2e5f, .out_scale = 3});
    rf_assert_checks_passed();
}

static void test_ffn_scales_and_activations(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {FEED_FORWARD, RF_F16, RF_F16, 5, 64, .F = 96},       {FEED_FORWARD, RF_F16, RF_F16, 149, 136, .F = 160},
        {FEED_FORWARD, RF_F16, RF_F16, 150, 64, .F = 96},     {FEED_FORWARD, RF_Q8_0, RF_Q8_0, 19, 64, .F = 96},
        {EXPERTS, RF_F16, RF_F16, 5, 64, 48, 5, .n_used = 2}, {EXPERTS, RF_F16, RF_F16, 149, 136, 64, 3, .n_used = 2},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        row_shape s = shapes[i];
        s.out_scale = 0.22f;
        check_rows(s);
        s.out_scale = 0;
        s.activation = RF_GELU_TANH;
        check_rows(s);
    }
    rf_assert_checks_passed();
}

/* On a GPU, 5 rows take the GEMV, and more are sorted by expert for the tiled kernel. */
static void test_expert_options(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {EXPERTS, RF_F16, RF_F16, 5, 64, 48, 5, .n_used = 2},
        {EXPERTS, RF_F32, RF_F32, 19, 30, 21, 8, .n_used = 3},
        {EXPERTS, RF_Q8_0, RF_Q4_0, 83, 96, 608, 6, .n_used = 2},
    };
    static const struct {
        int options;
        rf_activation activation;
        float out_scale;
    } variants[] = {
        {NO_SHARED | UNNORMALISED, RF_SILU, 0},
        {NO_SHARED | OWN_ROUTER_NORM | OVERWRITE, RF_GELU_TANH, 0},
        {NO_SHARED | BIASES, RF_CLAMPED_SWIGLU, 0},
        {BIASES, RF_SILU, 0.22f},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        for (size_t v = 0; v < RF_COUNT(variants); v++) {
            row_shape s = shapes[i];
            s.options = variants[v].options;
            s.activation = variants[v].activation;
            s.out_scale = variants[v].out_scale;
            check_rows(s);
        }
    rf_assert_checks_passed();
}

static void test_ffn_options(void **state)
{
    (void)state;
    static const int sizes[][3] = {{5, 64, 96}, {149, 136, 160}, {150, 64, 96}};
    for (size_t i = 0; i < RF_COUNT(sizes); i++) {
        row_shape s = {FEED_FORWARD, RF_F16, RF_F16, sizes[i][0], sizes[i][1], sizes[i][2], .options = OVERWRITE};
        check_rows(s);
        s.activation = RF_CLAMPED_SWIGLU;
        check_rows(s);
    }
    rf_assert_checks_passed();
}

/* The number of rows decides whether there is a norm, and whether there is a scale. */
static void test_add(void **state)
{
    (void)state;
    static const int sizes[][2] = {{1, 31}, {3, 70}, {20, 2816}, {5, 8300}};
    for (size_t i = 0; i < RF_COUNT(sizes); i++)
        check_rows((row_shape){ADD, RF_F32, RF_F32, sizes[i][0], sizes[i][1], .F = 1});
    rf_assert_checks_passed();
}

static void test_activate(void **state)
{
    (void)state;
    for (rf_function function = RF_FN_GELU; function <= RF_FN_SOFTCAP; function++) {
        check_rows((row_shape){ACTIVATE, RF_F32, RF_F32, 3, 31, 1, .scale = 40, .function = function});
        check_rows((row_shape){ACTIVATE, RF_F32, RF_F32, 19, 300, 345, .function = function});
    }
    rf_assert_checks_passed();
}

/* Rows that are not whole tiles or chunks, in the types of the models that have them. */
static void test_experts_of_small_types(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {EXPERTS, RF_MXFP4, RF_MXFP4, 83, 352, 288, 4, .n_used = 2},
        {EXPERTS, RF_Q4_0, RF_Q4_0, 19, 320, 192, 4, .n_used = 2},
        {EXPERTS, RF_IQ1_S, RF_IQ1_M, 19, 256, 256, 3, .n_used = 2},
        {EXPERTS, RF_PTQ1_0, RF_Q1_0, 19, 384, 128, 3, .n_used = 2},
        {EXPERTS, RF_FP8, RF_Q2_0, 19, 192, 64, 3, .n_used = 2},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_rows(shapes[i]);
    rf_assert_checks_passed();
}

static void test_matrix_scales(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {EMBED, RF_NVFP4, RF_NVFP4, 5, 128, 40, .out_scale = 3},
        {LINEAR, RF_NVFP4, RF_F16, 149, 192, 136, .out_scale = 3},
        {LINEAR_ADD, RF_BF16, RF_BF16, 149, 64, .F = 136},
        {FEED_FORWARD, RF_NVFP4, RF_NVFP4, 149, 192, .F = 128},
        {EXPERTS, RF_NVFP4, RF_NVFP4, 40, 128, 64, 5, .n_used = 2},
    };
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        row_shape s = shapes[i];
        s.options = MATRIX_SCALES;
        check_rows(s);
    }
    rf_assert_checks_passed();
}

/* On a GPU a run is part of a warp, a whole one, or several. */
static void test_rotations(void **state)
{
    (void)state;
    static const int sizes[][2] = {{RF_MIN_ROTATION, 192}, {256, 768}, {1024, 3072}, {RF_MAX_ROTATION, 4096}};
    for (size_t i = 0; i < RF_COUNT(sizes); i++) {
        int block = sizes[i][0], D = sizes[i][1];
        check_rows((row_shape){EMBED, RF_Q2_0, RF_Q2_0, 5, D, 20, .out_scale = 3, .rotation = block});
        check_rows((row_shape){LINEAR, RF_F16, RF_BF16, 19, D, 40, .rotation = block});
        check_rows((row_shape){LINEAR_ADD, RF_F32, RF_F32, 18, D, 40, .options = REORDERED_HEADS, .rotation = block});
    }
    check_rows((row_shape){LINEAR, RF_PTQ1_0, RF_BF16, 149, 256, 136, .rotation = 128});
    check_rows((row_shape){LINEAR_ADD, RF_F16, RF_F16, 20, 1024, 40, .scale = 1e4f, .rotation = 1024});
    check_rows((row_shape){FEED_FORWARD, RF_F16, RF_F16, 149, 128, 192, .rotation = 64});
    check_rows((row_shape){FEED_FORWARD, RF_PQ2_0, RF_PQ2_0, 19, 256, 384, .rotation = 128});
    rf_assert_checks_passed();
}

/* A GPU's GEMV gives each block several rows of tiles, and casts an input in each block only if it is small. */
static void test_large_shapes_on_a_gpu(void **state)
{
    (void)state;
    static const row_shape shapes[] = {
        {LINEAR, RF_Q4_K, RF_Q6_K, 17, 3584, .F = 2300},
        {LINEAR_ADD, RF_Q4_0, RF_Q4_0, 3, 25600, .F = 40},
        {FEED_FORWARD, RF_IQ4_XS, RF_Q8_0, 17, 256, .F = 6432},
        {EXPERTS, RF_Q8_0, RF_Q8_0, 17, 320, 32, 300, .n_used = 9},
        {EXPERTS, RF_Q4_0, RF_Q4_0, 3, 64, 1600, 17, .n_used = RF_MAX_EXPERTS_USED, .options = BIASES},
    };
    rf_gpu_or_skip();
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        check_rows(shapes[i]);
    rf_assert_checks_passed();
}

typedef struct {
    rf_type type;
    size_t n_bytes;
    uint16_t scales[2][2]; /* of most blocks, and of every third */
} block_scales;

/* Multiplies a matrix, each of whose blocks starts with the given f16 scales, by one row. */
static rf_values run_block_scales(rf_rig *rig, const void *shape, rf_batching batching)
{
    (void)batching;
    const block_scales *s = shape;
    const rf_type_info *info = rf_type_get(s->type);
    rf_matrix matrix = rf_rig_matrix(rig, s->type, 1, 20, 512);
    for (int i = 0; i < matrix.n_rows * matrix.n_cols / info->block_values; i++)
        memcpy((char *)matrix.data + (size_t)i * info->block_bytes, s->scales[i % 3 == 0], s->n_bytes);
    rf_tensor x = rf_rig_input(rig, 1, matrix.n_cols), y = rf_rig_output(rig, 1, matrix.n_rows);
    rig->be->linear(rig->be, &(rf_projection){y, {.weight = rf_rig_load(rig, &matrix)}}, 1, x, (rf_norm){0});
    rf_rig_finish(rig);
    rf_values values = {0};
    rf_rig_collect(rig, &values, y);
    return values;
}

/* Scales of 0, as in a block of equal values, and very large and very small ones. */
static void test_extreme_block_scales(void **state)
{
    (void)state;
    static const block_scales cases[] = {
        {RF_Q4_K, 4, {{0, 0x1400}, {0, 0}}},      {RF_Q5_K, 4, {{0x0001, 0x3C00}, {0x8400, 0}}},
        {RF_Q4_K, 4, {{0x7000, 0x7000}, {0, 0}}}, {RF_Q4_K, 4, {{0x0003, 0x0011}, {0x0001, 0}}},
        {RF_Q4_0, 2, {{0x7800}, {0x8001}}},       {RF_Q4_0, 2, {{0}, {0x8200}}},
        {RF_Q8_0, 2, {{0x0040}, {0x0100}}},       {RF_IQ4_XS, 2, {{0x6000}, {0}}},
        {RF_IQ3_S, 2, {{0x0002}, {0x8005}}},
    };
    for (size_t i = 0; i < RF_COUNT(cases); i++)
        rf_check_batchings(run_block_scales, &cases[i], 1.25e-2, rf_type_get(cases[i].type)->name,
                           &(rf_batching){1, true}, 1);
    rf_assert_checks_passed();
}

static void test_encoder_ops(void **state)
{
    (void)state;
    check_rows((row_shape){ENCODER, RF_F32, RF_F32, 3, 31, .F = 1});
    check_rows((row_shape){ENCODER, RF_F32, RF_F32, 90, 384, .F = 1});
    rf_assert_checks_passed();
}

static void test_norm_into(void **state)
{
    (void)state;
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 3, 31, .F = 31});
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 20, 70, .F = 212});
    check_rows((row_shape){NORM_INTO, RF_F32, RF_F32, 19, 1100, .F = 1103});
    rf_assert_checks_passed();
}

typedef struct {
    int T, D, n_lags, n_groups;
} convolution_shape;

static rf_values run_convolution(rf_rig *rig, const void *shape, rf_batching batching)
{
    (void)batching;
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
        rf_check_batchings(run_convolution, &shapes[i], 1e-5, "a convolution", &(rf_batching){RF_WHOLE, true}, 1);
    rf_assert_checks_passed();
}

enum { RANKED_ROWS = 3 };

/* The second row is all ties. The third has NaNs, and its best logits are 1,024 apart, so one GPU thread has them
 * all. */
static void rank_on(rf_backend *be, int n_cols, int n_best, rf_top_token *best)
{
    rf_rig rig = rf_rig_start(be, 1);
    float *logits = rf_rig_numbers(&rig, (size_t)RANKED_ROWS * n_cols, 50, 3);
    for (int i = 0; i < n_cols; i++) {
        logits[n_cols + i] = floorf(logits[n_cols + i]);
        logits[2 * n_cols + i] += i % 3 == 2 ? NAN : i % 1024 == 7 ? 20 : 0;
    }
    rf_tensor x = {rf_rig_upload(&rig, logits, (size_t)RANKED_ROWS * n_cols), RANKED_ROWS, n_cols};
    size_t bytes = sizeof *best * RANKED_ROWS * n_best;
    rf_top_token *ranked = rf_rig_poisoned(&rig, bytes);
    be->top_k(be, ranked, n_best, x);
    be->download(be, best, ranked, bytes);
    rf_rig_finish(&rig);
    rf_rig_end(&rig);
}

static void test_top_k(void **state)
{
    (void)state;
    static const int shapes[][2] = {{1, 1}, {5, 5}, {517, 1}, {4100, RF_MAX_TOP_K}, {70001, 16}};
    rf_top_token want[RANKED_ROWS * RF_MAX_TOP_K], got[RF_COUNT(want)];
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        rank_on(rf_reference, shapes[i][0], shapes[i][1], want);
        for (int b = 0; b < rf_n_backends; b++) {
            rank_on(rf_backends[b], shapes[i][0], shapes[i][1], got);
            for (int n = 0; n < RANKED_ROWS * shapes[i][1]; n++) {
                assert_int_equal(got[n].id, want[n].id);
                assert_true(got[n].log_prob == want[n].log_prob || fabsf(got[n].log_prob - want[n].log_prob) < 1e-3f);
            }
        }
    }
    rf_assert_checks_passed();
}

static void test_lack_of_memory_is_survived(void **state)
{
    (void)state;
    rf_error err;
    for (int b = 0; b < rf_n_backends; b++) {
        assert_null(rf_backends[b]->alloc(rf_backends[b], (size_t)1 << 60, &err));
        assert_int_equal(err.code, RF_ERR_MEMORY);
    }
    check_rows((row_shape){LINEAR, RF_F16, RF_F16, 3, 32, .F = 8});
    rf_assert_checks_passed();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_embed),
        cmocka_unit_test(test_linear),
        cmocka_unit_test(test_linear_add),
        cmocka_unit_test(test_extreme_activations),
        cmocka_unit_test(test_feed_forward),
        cmocka_unit_test(test_experts),
        cmocka_unit_test(test_output_scales),
        cmocka_unit_test(test_ffn_scales_and_activations),
        cmocka_unit_test(test_expert_options),
        cmocka_unit_test(test_ffn_options),
        cmocka_unit_test(test_add),
        cmocka_unit_test(test_activate),
        cmocka_unit_test(test_experts_of_small_types),
        cmocka_unit_test(test_matrix_scales),
        cmocka_unit_test(test_rotations),
        cmocka_unit_test(test_large_shapes_on_a_gpu),
        cmocka_unit_test(test_extreme_block_scales),
        cmocka_unit_test(test_encoder_ops),
        cmocka_unit_test(test_norm_into),
        cmocka_unit_test(test_convolve_add),
        cmocka_unit_test(test_top_k),
        cmocka_unit_test(test_lack_of_memory_is_survived),
    };
    return rf_test_backends(tests, RF_COUNT(tests), argc, argv);
}
