/* test_gpu.c: what only the CUDA back end can get wrong: paths that need large shapes, a missing cuBLASLt, and memory.
 *
 *     test_gpu [PATTERN]      it skips where there is no GPU */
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

static rf_backend *cuda, *reference;

typedef struct {
    rf_type type;
    int T, D, F;
    int n_experts;
    float scale; /* of every third row */
} shape;

typedef void operation(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s);

static rf_ffn random_ffn(rf_rig *rig, const shape *s, int n_stack)
{
    rf_ffn ffn = {.gate = rf_rig_weight(rig, s->type, n_stack, s->F, s->D)};
    ffn.up = rf_rig_weight(rig, s->type, n_stack, s->F, s->D);
    ffn.down = rf_rig_weight(rig, s->type, n_stack, s->D, s->F);
    return ffn;
}

/* Divides out each row's scale, so that errors in small rows are not hidden by large ones. */
static void collect_rows(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    size_t first = values->n;
    rf_rig_collect(rig, values, x);
    for (size_t i = 0; s->scale > 1 && i < values->n - first; i++)
        values->items[first + i] /= i / x.n_cols % 3 ? 1 : s->scale;
}

static void linear_then_add(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    rf_linear linear = {.weight = rf_rig_weight(rig, s->type, 1, s->F, s->D)};
    linear.bias = rf_rig_vector(rig, s->F, 0, 0.5f);
    rf_tensor y = rf_rig_output(rig, s->T, s->F);
    rig->be->linear(rig->be, &(rf_projection){y, linear}, 1, x, (rf_norm){0});
    rig->be->linear_add(rig->be, y, x, linear);
    collect_rows(rig, values, y, s);
}

static void feed_forward(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    rf_ffn ffn = random_ffn(rig, s, 1);
    rig->be->feed_forward(rig->be, x, x, (rf_norm){rf_rig_vector(rig, s->D, s->scale, 0.3f * s->scale), 1e-6f}, &ffn);
    rf_rig_collect(rig, values, x);
}

/* The router is random, so a choice made in less than f32 would send some rows elsewhere. */
static void experts(rf_rig *rig, rf_values *values, rf_tensor x, const shape *s)
{
    rf_moe moe = {.router = rf_rig_weight(rig, s->type, 1, s->n_experts, s->D), .n_used = RF_MIN(s->n_experts, 16)};
    moe.routed = random_ffn(rig, s, s->n_experts);
    moe.shared = random_ffn(rig, s, 1);
    moe.shared_gate = rf_rig_weight(rig, s->type, 1, 1, s->D);
    rig->be->experts(rig->be, x, x, rf_rig_norm(rig, s->D), &moe);
    rf_rig_collect(rig, values, x);
}

static rf_values run_on(rf_backend *be, operation *run, const shape *s)
{
    rf_rig rig = rf_rig_start(be, 7);
    size_t n = (size_t)s->T * s->D;
    float *input = rf_rig_numbers(&rig, n, 0, 1);
    for (size_t i = 0; i < n; i++)
        input[i] *= i / s->D % 3 ? 1 : s->scale;
    rf_values values = {0};
    run(&rig, &values, (rf_tensor){rf_rig_upload(&rig, input, n), s->T, s->D}, s);
    rf_rig_finish(&rig);
    rf_rig_end(&rig);
    return values;
}

/* Checks the operation with a consumer GPU's kernels, with and without cuBLASLt, and with this GPU's own, and that it
 * stays within `workspace_bytes`. */
static void check(operation *run, shape s)
{
    rf_gpu *gpu = rf_gpu_of(cuda);
    rf_max_shapes max_shapes = {s.T, s.D, s.F, (size_t)s.D * s.F, s.n_experts, 16, .expert_size = s.F};
    rf_values want = run_on(reference, run, &s);
    struct rf_blas *choices[] = {NULL, gpu->blas, gpu->blas};
    const char *names[] = {"without cuBLASLt", "with cuBLASLt", "with the whole GPU"};
    bool ok = true;
    for (size_t i = 0; i < RF_COUNT(choices); i++) {
        gpu->blas = choices[i];
        rf_act_as_small_gpu(cuda, i < 2);
        cuda->trim(cuda);
        rf_values got = run_on(cuda, run, &s);
        ok &= rf_values_agree(&got, &want, 2e-3, names[i]);
        ok &= gpu->workspace.bytes <= cuda->workspace_bytes(cuda, &max_shapes);
        free(got.items);
    }
    free(want.items);
    if (!ok)
        fail_msg("%s, T %d, D %d, F %d, scale %g", rf_type_get(s.type)->name, s.T, s.D, s.F, s.scale);
}

static void test_long_steps_of_every_type(void **state)
{
    (void)state;
    for (rf_type type = 0; type < RF_TYPE_LIMIT; type++)
        if (rf_type_get(type))
            check(linear_then_add, (shape){type, 70, 768, 136, .scale = 1});
}

static void test_rows_beyond_the_range_of_f16(void **state)
{
    (void)state;
    for (int T = 9; T < 300; T *= 5) {
        check(linear_then_add, (shape){RF_Q4_K, T, 512, 256, .scale = 1e7f});
        check(linear_then_add, (shape){RF_BF16, T, 200, 128, .scale = 1e-9f});
        check(feed_forward, (shape){RF_Q8_0, T, 256, 384, .scale = 1e5f});
        check(feed_forward, (shape){RF_F16, T, 136, 130, .scale = 0.05f});
    }
}

/* Matrices tall enough to fill every SM, with row counts that use the tiled kernel. */
static void test_tiled_kernel_steps(void **state)
{
    (void)state;
    check(linear_then_add, (shape){RF_Q4_0, 33, 32, 20001, .scale = 1e6f});
    check(feed_forward, (shape){RF_Q8_0, 127, 64, 4128, .scale = 1});
    check(linear_then_add, (shape){RF_Q4_0, 190, 32, 90001, .scale = 1}); /* many tasks for each of Hopper's blocks */
    for (int T = 90; T < 200; T += 32)
        check(linear_then_add, (shape){RF_Q4_0, T, 32, 9000, .scale = 1});
}

static void test_very_wide_rows(void **state)
{
    (void)state;
    check(linear_then_add, (shape){RF_Q6_K, 3, 28672, 40, .scale = 1});
    check(feed_forward, (shape){RF_Q4_K, 66, 256, 28672, .scale = 1});
}

static void test_routing(void **state)
{
    (void)state;
    check(experts, (shape){RF_F32, 300, 150, 24, 64, .scale = 1});
    check(experts, (shape){RF_Q8_0, 70, 64, 32, RF_MAX_EXPERTS, .scale = 1});
    check(experts, (shape){RF_Q4_K, 16, 2304, 256, 20, .scale = 1});
    check(experts, (shape){RF_BF16, 130, 128, 128, 1, .scale = 1});
}

/* The matrix is both uploaded and dequantised in slices. The reference is slow, so it checks only one row. */
static void test_a_matrix_larger_than_a_slice(void **state)
{
    (void)state;
    enum { N = 60008, D = 2048, T = 193 };
    rf_rig rig = rf_rig_start(cuda, 3);
    const rf_weight *weight = rf_rig_weight(&rig, RF_Q4_K, 1, N, D);
    rf_rig twin = rf_rig_start(reference, 3);
    const rf_weight *same = rf_rig_weight(&twin, RF_Q4_K, 1, N, D);
    rf_tensor x = rf_rig_input(&rig, T, D), y = rf_rig_output(&rig, T, N);
    rf_tensor last_x = rf_rig_rows(rf_rig_input(&twin, T, D), T - 1, 1), last_y = rf_rig_output(&twin, 1, N);
    cuda->linear(cuda, &(rf_projection){y, {.weight = weight}}, 1, x, (rf_norm){0});
    reference->linear(reference, &(rf_projection){last_y, {.weight = same}}, 1, last_x, (rf_norm){0});
    rf_values got = {0}, want = {0};
    rf_rig_collect(&rig, &got, rf_rig_rows(y, T - 1, 1));
    rf_rig_collect(&twin, &want, last_y);
    rf_rig_end(&rig);
    rf_rig_end(&twin);
    assert_true(rf_values_agree(&got, &want, 1e-3, "the last row"));
    free(got.items);
    free(want.items);
}

static void test_a_row_that_is_not_finite_spoils_only_itself(void **state)
{
    (void)state;
    for (int T = 2; T < 100; T += 70) {
        shape s = {RF_Q8_0, T, 128, 128, 40, .scale = 1};
        rf_rig rig = rf_rig_start(cuda, 5);
        rf_tensor x = rf_rig_input(&rig, T, s.D);
        cuda->upload(cuda, x.data, &(float){NAN}, sizeof(float));
        rf_values got = {0};
        experts(&rig, &got, x, &s);
        rf_rig_end(&rig);
        for (size_t i = 0; i < got.n; i++)
            assert_int_equal(!!isfinite(got.items[i]), i >= (size_t)s.D);
        free(got.items);
    }
}

/* More than the pinned buffers hold, in both directions. */
static void test_long_transfers(void **state)
{
    (void)state;
    rf_rig rig = rf_rig_start(cuda, 11);
    rf_values got = {0}, want = {.n = 20000003};
    want.items = rf_rig_numbers(&rig, want.n, 0, 1);
    rf_rig_collect(&rig, &got, (rf_tensor){rf_rig_upload(&rig, want.items, want.n), 1, (int)want.n});
    assert_true(rf_values_agree(&got, &want, 0, "there and back"));
    free(got.items);
    rf_rig_end(&rig);
}

static void test_a_full_gpu_fails_one_step(void **state)
{
    (void)state;
    rf_error err;
    rf_rig rig = rf_rig_start(cuda, 9);
    shape s = {RF_Q8_0, 4096, 64, 16384, .scale = 1};
    rf_ffn ffn = random_ffn(&rig, &s, 1);
    rf_tensor x = rf_rig_input(&rig, s.T, s.D);
    rf_matrix large = {RF_F32, 1, 1 << 16, 1024, calloc(1 << 26, sizeof(float)), .persistent = false};
    cuda->trim(cuda);
    void *hoard = cuda->alloc(cuda, cuda->available_bytes(cuda) - 128 * RF_MIB, &err);
    rf_expect_ok(hoard, &err);

    rf_expect_error(cuda->weight_load(cuda, &large, &err), &err, "out of memory");
    rf_rig_finish(&rig);
    cuda->feed_forward(cuda, x, x, (rf_norm){0}, &ffn);
    cuda->activate(cuda, x, &(rf_elementwise){RF_FN_GELU});
    rf_expect_error(cuda->finish(cuda, &err), &err, "out of memory");
    assert_int_equal(err.code, RF_ERR_MEMORY);
    assert_false(cuda->is_lost);

    cuda->free(cuda, hoard);
    size_t before = cuda->available_bytes(cuda);
    rf_weight *loaded = cuda->weight_load(cuda, &large, &err);
    rf_expect_ok(loaded, &err);
    cuda->weight_free(cuda, loaded);
    cuda->trim(cuda);
    assert_true(cuda->available_bytes(cuda) + 32 * RF_MIB >= before);
    free((void *)large.data);
    rf_rig_end(&rig);
    check(feed_forward, (shape){RF_Q8_0, 70, 128, 256, .scale = 1});
}

/* The last test, since this process cannot use the GPU afterwards. */
static void test_a_fault_loses_the_gpu(void **state)
{
    (void)state;
    rf_error err;
    cuda->activate(cuda, (rf_tensor){NULL, 1, 32}, &(rf_elementwise){RF_FN_GELU});
    rf_expect_error(cuda->finish(cuda, &err), &err, "restart riffle");
    assert_true(cuda->is_lost);
}

int main(int argc, char **argv)
{
    rf_error err;
    if (!(cuda = rf_cuda_open(&err)) || !(reference = rf_ref_open(&err))) {
        print_message("%s: %s\n", err.code == RF_ERR_UNSUPPORTED ? "skipped" : "failed", err.message);
        return err.code != RF_ERR_UNSUPPORTED;
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_long_steps_of_every_type),
        cmocka_unit_test(test_rows_beyond_the_range_of_f16),
        cmocka_unit_test(test_tiled_kernel_steps),
        cmocka_unit_test(test_very_wide_rows),
        cmocka_unit_test(test_routing),
        cmocka_unit_test(test_a_matrix_larger_than_a_slice),
        cmocka_unit_test(test_a_row_that_is_not_finite_spoils_only_itself),
        cmocka_unit_test(test_long_transfers),
        cmocka_unit_test(test_a_full_gpu_fails_one_step),
        cmocka_unit_test(test_a_fault_loses_the_gpu),
    };
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    cuda->close(cuda);
    reference->close(reference);
    return n_failed;
}
#endif
