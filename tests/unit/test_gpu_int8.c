/* test_gpu_int8.c: the CUDA back end's int8 prefill, against its f16 prefill, which test_gpu.c checks.
 *
 *     test_gpu_int8 [PATTERN]      it skips where there is no GPU */
#include "support/check.h"

#ifndef RF_HAVE_CUDA
int main(void)
{
    print_message("skipped: this build has no CUDA back end\n");
    return 0;
}
#else

#include <math.h>

#include "backend/cuda/gpu.h"
#include "support/rig.h"

/* Rounding each operand of one matmul to int8 costs about 0.9%. */
#define MATMUL_TOLERANCE 0.016
#define FFN_TOLERANCE 0.03

static rf_backend *cuda;

typedef struct {
    rf_type type;
    int T, D, F;
    int n_experts, n_used;
    int rotation;        /* the block size of the weights' own rotation, or 0 */
    float scale;         /* of the input; optional */
    float outlier;       /* multiplies every 97th input channel; optional */
    float mean;          /* of the input */
    bool has_extras;     /* biases, clamping and scales */
    bool has_nan_in_row; /* the first */
} shape;

typedef void operation(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s);

static rf_rotation random_rotation(rf_rig *rig, const shape *s, int n_cols)
{
    return (rf_rotation){s->rotation, .signs = (const uint32_t *)rf_rig_vector(rig, n_cols / 32 + 1, 0, 1)};
}

static const rf_weight *random_weight(rf_rig *rig, const shape *s, int n_stack, int n_rows, int n_cols, rf_rotation r)
{
    rf_matrix matrix = rf_rig_matrix(rig, s->type, n_stack, n_rows, n_cols);
    matrix.rotation = r;
    if (s->has_extras)
        matrix.scales = rf_rig_numbers(rig, n_stack, 1, 0.2f);
    return rf_rig_load(rig, &matrix);
}

static rf_ffn random_ffn(rf_rig *rig, const shape *s, int n_stack)
{
    rf_rotation in = random_rotation(rig, s, s->D), down = random_rotation(rig, s, s->F);
    rf_ffn ffn = {.activation = s->has_extras ? RF_CLAMPED_SWIGLU : RF_SILU, .overwrite = true};
    ffn.scale = s->has_extras ? 0.5f : 0;
    ffn.gate = random_weight(rig, s, n_stack, s->F, s->D, in);
    ffn.up = random_weight(rig, s, n_stack, s->F, s->D, in);
    ffn.down = random_weight(rig, s, n_stack, s->D, s->F, down);
    return ffn;
}

/* Three projections of different sizes, of which the last is never rotated, and then an addition to the first. */
static void linear_then_add(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    int sizes[] = {s->F, 260, 12};
    rf_rotation rotation = random_rotation(rig, s, s->D);
    rf_projection to[RF_COUNT(sizes)];
    for (size_t i = 0; i < RF_COUNT(to); i++) {
        to[i] = (rf_projection){.out = rf_rig_output(rig, s->T, sizes[i])};
        to[i].linear.weight = random_weight(rig, s, 1, sizes[i], s->D, i < 2 ? rotation : (rf_rotation){0});
        to[i].linear.bias = s->has_extras ? rf_rig_vector(rig, sizes[i], 0, 0.5f) : NULL;
        to[i].linear.scale = s->has_extras ? 3 : 0;
    }
    rig->be->linear(rig->be, to, RF_COUNT(to), x, s->has_extras ? rf_rig_norm(rig, s->D) : (rf_norm){0});
    rig->be->linear_add(rig->be, to[0].out, x, to[0].linear);
    for (size_t i = 0; i < RF_COUNT(to); i++)
        rf_rig_collect(rig, values, to[i].out);
}

static void feed_forward(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    rf_ffn ffn = random_ffn(rig, s, 1);
    rf_tensor out = rf_rig_output(rig, s->T, s->D);
    rig->be->feed_forward(rig->be, out, x, rf_rig_norm(rig, s->D), &ffn);
    rf_rig_collect(rig, values, out);
}

/* The routing is sharp, so that a near tie for the last place hardly matters. */
static void experts(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    rf_moe moe = {.n_used = s->n_used, .router_scale = 4, .overwrite = true};
    moe.router = rf_rig_weight(rig, RF_F32, 1, s->n_experts, s->D);
    moe.routed = random_ffn(rig, s, s->n_experts);
    if (s->has_extras) {
        moe.router_norm_weight = rf_rig_vector(rig, s->D, 1, 0.3f);
        moe.router_bias = rf_rig_vector(rig, s->n_experts, 0, 0.5f);
        moe.gate_bias = rf_rig_vector(rig, (size_t)s->n_experts * s->F, 0, 0.5f);
        moe.up_bias = rf_rig_vector(rig, (size_t)s->n_experts * s->F, 0, 0.5f);
        moe.down_bias = rf_rig_vector(rig, (size_t)s->n_experts * s->D, 0, 0.1f);
    } else {
        moe.shared = random_ffn(rig, s, 1);
        moe.shared_gate = rf_rig_weight(rig, RF_F32, 1, 1, s->D);
    }
    rf_tensor out = rf_rig_output(rig, s->T, s->D);
    rig->be->experts(rig->be, out, x, rf_rig_norm(rig, s->D), &moe);
    rf_rig_collect(rig, values, out);
}

static rf_values run_in(rf_precision precision, operation *run, const shape *s)
{
    cuda->enable_approximations(cuda, (rf_approximations){.precision = precision});
    rf_rig rig = rf_rig_start(cuda, 7);
    size_t n = (size_t)s->T * s->D;
    float *input = rf_rig_numbers(&rig, n, s->mean, 1);
    for (size_t i = 0; i < n; i++)
        input[i] *= rf_scale_or_one(s->scale) * (i % s->D % 97 ? 1 : rf_scale_or_one(s->outlier));
    if (s->has_nan_in_row)
        input[s->D / 2] = NAN;
    rf_values values = {0};
    run(&rig, &values, (rf_tensor){rf_rig_upload(&rig, input, n), s->T, s->D}, s);
    rf_rig_finish(&rig);
    rf_rig_end(&rig);
    return values;
}

/* Whether they differ by no more than f16's rounding. */
static bool are_close(const rf_values *got, const rf_values *want)
{
    double error_squares = 0, squares = 0;
    for (size_t i = 0; i < want->n; i++) {
        error_squares += pow(got->items[i] - want->items[i], 2);
        squares += pow(want->items[i], 2);
    }
    return sqrt(error_squares / squares) < 1e-3;
}

/* Checks both dense kernels. Integer sums are exact, so they must agree. Hopper's routed experts stay in f16. */
static void check(operation *run, shape s)
{
    rf_values want = run_in(RF_PRECISION_F16, run, &s);
    cuda->trim(cuda);
    rf_values got = run_in(RF_PRECISION_INT8, run, &s);
    rf_max_shapes max_shapes = {s.T, s.D, s.F, 0, s.n_experts, s.n_used, s.F, .has_rotations = s.rotation};
    bool fits = rf_gpu_of(cuda)->workspace.bytes <= cuda->workspace_bytes(cuda, &max_shapes);
    rf_act_as_small_gpu(cuda, true);
    rf_values small = run_in(RF_PRECISION_INT8, run, &s);
    rf_act_as_small_gpu(cuda, false);
    double tolerance = run == linear_then_add ? MATMUL_TOLERANCE : FFN_TOLERANCE;
    bool ok = rf_values_agree(&got, &want, tolerance, "in int8");
    if (run == experts)
        ok &= rf_values_agree(&small, &want, tolerance, "on a small GPU");
    else
        ok &= rf_values_agree(&small, &got, 1e-6, "on a small GPU");
    bool is_used = s.mean || !are_close(&small, &want); /* a large mean hides the rounding */
    free(want.items);
    free(got.items);
    free(small.items);
    if (!ok || !fits || !is_used)
        fail_msg("%s, T %d, D %d, F %d: agrees %d, fits the workspace %d, used int8 %d", rf_type_get(s.type)->name, s.T,
                 s.D, s.F, ok, fits, is_used);
}

static void test_every_type(void **state)
{
    (void)state;
    for (rf_type type = 0; type < RF_TYPE_LIMIT; type++)
        if (rf_type_get(type)) {
            check(linear_then_add, (shape){type, 130, 768, .F = 136});
            check(experts, (shape){type, 130, 256, 256, 3, .n_used = 3});
        }
}

static void test_random_shapes(void **state)
{
    (void)state;
    rf_random random = {0};
    for (int i = 0; i < 12; i++) {
        shape s = {RF_BF16, 129 + rf_random_below(&random, 600), .has_extras = i % 2};
        s.D = 4 * (25 + rf_random_below(&random, 200));
        s.F = 4 * (10 + rf_random_below(&random, 130));
        s.n_experts = 1 + rf_random_below(&random, 20);
        s.n_used = RF_MIN(s.n_experts, 8);
        check(linear_then_add, s);
        check(feed_forward, s);
        check(experts, s);
    }
}

/* More tiles than SMs, rows in two bands, a row too long for the cast's registers, and weights in two slices. */
static void test_large_shapes(void **state)
{
    (void)state;
    check(linear_then_add, (shape){RF_Q4_0, 2400, 768, .F = 4400});
    check(feed_forward, (shape){RF_Q4_0, 200, 256, .F = 28672});
    check(feed_forward, (shape){RF_Q1_0, 129, 4096, .F = 25600});
}

static void test_uneven_inputs(void **state)
{
    (void)state;
    check(linear_then_add, (shape){RF_Q4_K, 150, 2048, 512, .outlier = 1000});
    check(linear_then_add, (shape){RF_Q4_K, 150, 2048, 512, .mean = 50});
    check(linear_then_add, (shape){RF_Q4_K, 150, 512, 512, .scale = 1e7f});
    check(linear_then_add, (shape){RF_Q4_K, 150, 512, 512, .scale = 1e-9f});
}

/* The outlier channels have small weights, so they add little to the result, and must not set its rounding. */
static void linear_without_outliers(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    float *numbers = rf_rig_numbers(rig, (size_t)s->F * s->D, 0, 0.02f);
    for (int i = 0; i < s->F * s->D; i++)
        numbers[i] /= i % s->D % 97 ? 1 : s->outlier;
    rf_matrix matrix = {RF_F32, 1, s->F, s->D, .data = numbers};
    rf_projection to = {rf_rig_output(rig, s->T, s->F), {.weight = rf_rig_load(rig, &matrix)}};
    rig->be->linear(rig->be, &to, 1, x, (rf_norm){0});
    rf_rig_collect(rig, values, to.out);
}

/* With the rotation alone, the error is 10%. */
static void test_outliers_with_small_weights(void **state)
{
    (void)state;
    check(linear_without_outliers, (shape){RF_F32, 150, 2048, 256, .outlier = 100});
}

static void test_rotated_weights(void **state)
{
    (void)state;
    check(linear_then_add, (shape){RF_PTQ1_0, 140, 1024, 512, .rotation = 512, .scale = 1e5f});
    check(feed_forward, (shape){RF_Q8_0, 300, 384, 640, .rotation = 128, .has_extras = true});
}

static void test_a_row_that_is_not_finite_spoils_only_itself(void **state)
{
    (void)state;
    shape s = {RF_Q8_0, 140, 256, 256, 10, 4, .has_nan_in_row = true};
    for (int i = 0; i < 4; i++) {
        rf_act_as_small_gpu(cuda, i < 2);
        rf_values got = run_in(RF_PRECISION_INT8, i % 2 ? experts : feed_forward, &s);
        for (size_t at = 0; at < got.n; at++)
            assert_int_equal(!!isfinite(got.items[at]), at >= (size_t)s.D);
        free(got.items);
    }
}

static bool uses_int8(rf_precision precision, operation *run, shape s)
{
    rf_values plain = run_in(RF_PRECISION_F16, run, &s), got = run_in(precision, run, &s);
    bool differs = !are_close(&got, &plain);
    free(plain.items);
    free(got.items);
    return differs;
}

static void test_what_stays_in_f16(void **state)
{
    (void)state;
    assert_false(uses_int8(RF_PRECISION_INT8, feed_forward, (shape){RF_Q8_0, RF_EXACT_ROWS, 256, .F = 256}));
    assert_false(uses_int8(RF_PRECISION_INT8, linear_then_add, (shape){RF_Q8_0, 200, 256, .F = 4096})); /* logits */
    assert_false(uses_int8(RF_PRECISION_INT8, linear_then_add, (shape){RF_Q8_0, 200, 256, .F = 131}));
    assert_false(uses_int8(RF_PRECISION_AUTO, feed_forward, (shape){RF_Q8_0, 1000, 1024, .F = 3584}));
    bool is_used = uses_int8(RF_PRECISION_AUTO, feed_forward, (shape){RF_Q8_0, 1000, 2048, .F = 256});
    assert_int_equal(is_used, cuda->approximations.precision == RF_PRECISION_AUTO);
}

/* The disk cache is keyed on the layout. These are the strings that its stored blocks have. */
static void test_the_default_keeps_the_layout(void **state)
{
    (void)state;
    rf_backend_enable_approximations(cuda, (rf_approximations){.precision = RF_PRECISION_AUTO});
    assert_string_equal(cuda->layout, "cuda-1");
    rf_backend_enable_approximations(cuda, (rf_approximations){.precision = RF_PRECISION_INT8});
    assert_string_equal(cuda->layout, "cuda-1-1-0");
}

int main(int argc, char **argv)
{
    rf_error err;
    if (!(cuda = rf_cuda_open(&err))) {
        print_message("%s: %s\n", err.code == RF_ERR_UNSUPPORTED ? "skipped" : "failed", err.message);
        return err.code != RF_ERR_UNSUPPORTED;
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type),
        cmocka_unit_test(test_random_shapes),
        cmocka_unit_test(test_large_shapes),
        cmocka_unit_test(test_uneven_inputs),
        cmocka_unit_test(test_outliers_with_small_weights),
        cmocka_unit_test(test_rotated_weights),
        cmocka_unit_test(test_a_row_that_is_not_finite_spoils_only_itself),
        cmocka_unit_test(test_what_stays_in_f16),
        cmocka_unit_test(test_the_default_keeps_the_layout),
    };
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    cuda->close(cuda);
    return n_failed;
}
#endif
