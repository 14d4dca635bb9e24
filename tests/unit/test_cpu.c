/* Failure modes specific to the CPU back end, on every instruction set. test_ops_* compare it with the reference. */
#include <math.h>

#include "base/macros.h"
#include "format/blocks.h"
#include "format/half.h"
#include "os/machine.h"
#include "support/check.h"
#include "support/rig.h"

static rf_backend *open_cpu(int n_threads, const char *isa)
{
    rf_error err;
    rf_backend *be = rf_cpu_open(n_threads, isa, &err);
    rf_expect_ok(be, &err);
    return be;
}

static void end(rf_rig *rig)
{
    rf_backend *be = rig->be;
    rf_rig_end(rig);
    be->close(be);
}

static rf_tensor linear(rf_rig *rig, const rf_weight *weight, rf_tensor x)
{
    rf_projection to = {rf_rig_output(rig, x.n_rows, weight->n_rows), {.weight = weight}};
    rig->be->linear(rig->be, &to, 1, x, (rf_norm){0});
    rf_rig_finish(rig);
    return to.out;
}

/* Random operands never come near the limits of the 16-bit sums. Blocks of all ones, times equal inputs, reach them. */
static void test_the_largest_products_do_not_overflow(void **state)
{
    (void)state;
    static const struct {
        rf_type type;
        uint8_t fill;
        size_t scale_at;
    } cases[] = {
        {RF_Q8_0, 0x7F, 0},
        {RF_Q4_0, 0xFF, 0},
        {RF_Q5_0, 0xFF, 0},
        {RF_IQ4_NL, 0xFF, 0},
        {RF_Q6_K, 0xFF, offsetof(rf_block_q6_k, d)},
    };
    for (int isa = 0; rf_cpu_isa(isa); isa++) {
        rf_rig rig = rf_rig_start(open_cpu(1, rf_cpu_isa(isa)), 1);
        for (size_t i = 0; i < RF_COUNT(cases); i++) {
            int n = rf_type_get(cases[i].type)->block_values;
            uint8_t block[sizeof(rf_block_q6_k)];
            float values[RF_SUPERBLOCK];
            memset(block, cases[i].fill, sizeof block);
            memcpy(block + cases[i].scale_at, &(uint16_t){rf_f16_from_f32(1)}, 2);
            rf_type_get(cases[i].type)->decode(values, block, n);

            const rf_weight *weight = rf_rig_load(&rig, &(rf_matrix){cases[i].type, 1, 1, n, .data = block});
            rf_tensor x = {rf_rig_upload(&rig, rf_rig_numbers(&rig, n, -1, 0), n), 1, n};
            assert_true(fabsf(linear(&rig, weight, x).data[0] / ((float)n * values[0]) + 1) < 0.01f);
        }
        end(&rig);
    }
}

/* Rounding to integers could hide a broken model behind finite logits. */
static void test_a_nan_reaches_its_own_row_only(void **state)
{
    (void)state;
    for (int isa = 0; rf_cpu_isa(isa); isa++) {
        rf_rig rig = rf_rig_start(open_cpu(1, rf_cpu_isa(isa)), 1);
        rf_tensor x = rf_rig_input(&rig, 3, 64);
        x.data[64 + 37] = NAN;
        rf_tensor out = linear(&rig, rf_rig_weight(&rig, RF_Q8_0, 1, 5, 64), x);
        for (int i = 0; i < 3 * 5; i++)
            assert_int_equal(isnan(out.data[i]) != 0, i / 5 == 1);
        end(&rig);
    }
}

static rf_values attend_at_length(int n_threads)
{
    enum { N_PAGES = 330, N_TOKENS = N_PAGES * RF_PAGE_TOKENS - 9, N_HEADS = 12, HEAD_DIM = 8, N_ROWS = 5 };
    rf_rig rig = rf_rig_start(open_cpu(n_threads, NULL), 1);
    rf_attention a = {N_HEADS, .causal = true, .kv.shape = {1, HEAD_DIM, RF_KV_F16, RF_KV_F16}};
    a.kv.page_stride = rig.be->kv_page_bytes(rig.be, a.kv.shape);
    a.kv.base = rf_rig_poisoned(&rig, N_PAGES * a.kv.page_stride);
    int32_t pages[N_PAGES];
    for (int i = 0; i < N_PAGES; i++)
        pages[i] = N_PAGES - 1 - i;

    rf_batch_span span = {.n_rows = N_TOKENS, .pages = pages};
    rf_tensor q = rf_rig_input(&rig, N_TOKENS, N_HEADS * HEAD_DIM), k = rf_rig_input(&rig, N_TOKENS, HEAD_DIM);
    rig.be->begin(rig.be, &span, 1);
    rig.be->rope_and_store(rig.be, q, k, rf_rig_input(&rig, N_TOKENS, HEAD_DIM), &a);
    rf_rig_finish(&rig);

    span = (rf_batch_span){.n_rows = N_ROWS, .position = N_TOKENS - N_ROWS, .pages = pages};
    rf_tensor out = rf_rig_output(&rig, N_ROWS, q.n_cols);
    rig.be->begin(rig.be, &span, 1);
    rig.be->attend(rig.be, out, rf_rig_rows(q, span.position, N_ROWS), &a);
    rf_rig_finish(&rig);
    rf_values values = {0};
    rf_rig_collect(&rig, &values, out);
    end(&rig);
    return values;
}

/* The sequence is long enough for the threads to need several rounds. */
static void test_threads_that_share_a_sequence_give_the_same_bits(void **state)
{
    (void)state;
    rf_values alone = attend_at_length(1), shared = attend_at_length(4);
    assert_true(rf_values_agree(&shared, &alone, 0, "four threads against one"));
    free(alone.items);
    free(shared.items);
}

/* Weights of this size are allocated side by side, and share memory pages. */
static void test_freeing_a_weight_spares_its_neighbours(void **state)
{
    (void)state;
    enum { N_ROWS = 33, N_COLS = 1057 };
    rf_error err;
    rf_rig rig = rf_rig_start(open_cpu(1, NULL), 1);
    rf_matrix matrix = {RF_F32, 1, N_ROWS, N_COLS, .data = rf_rig_numbers(&rig, (size_t)N_ROWS * N_COLS, 0, 1)};
    rf_weight *weights[3];
    for (int i = 0; i < 3; i++)
        rf_expect_ok(weights[i] = rig.be->weight_load(rig.be, &matrix, &err), &err);
    rf_tensor x = rf_rig_input(&rig, 1, N_COLS), want = linear(&rig, weights[1], x);
    rig.be->weight_free(rig.be, weights[1]);
    for (int i = 0; i < 3; i += 2) {
        assert_memory_equal(linear(&rig, weights[i], x).data, want.data, N_ROWS * sizeof(float));
        rig.be->weight_free(rig.be, weights[i]);
    }
    assert_memory_equal(linear(&rig, rf_rig_load(&rig, &matrix), x).data, want.data, N_ROWS * sizeof(float));
    end(&rig);
}

/* As when models are swapped while the scoring model stays. */
static void test_freed_weights_leave_no_memory_beside_one_that_stays(void **state)
{
    (void)state;
    enum { N_ROWS = 33, N_COLS = 1057, N_SWAPS = 16 };
    rf_error err;
    rf_rig rig = rf_rig_start(open_cpu(1, NULL), 1);
    rf_matrix matrix = {RF_F32, 1, N_ROWS, N_COLS, .data = rf_rig_numbers(&rig, (size_t)N_ROWS * N_COLS, 0, 1)};
    const rf_weight *staying = rf_rig_load(&rig, &matrix);
    rf_tensor x = rf_rig_input(&rig, 1, N_COLS), want = linear(&rig, staying, x);
    size_t first_bytes = 0;
    for (int swap = 0; swap < N_SWAPS; swap++) {
        rf_weight *weights[100];
        for (size_t i = 0; i < RF_COUNT(weights); i++)
            rf_expect_ok(weights[i] = rig.be->weight_load(rig.be, &matrix, &err), &err);
        for (size_t i = 0; i < RF_COUNT(weights); i++) {
            if (!swap)
                assert_memory_equal(linear(&rig, weights[i], x).data, want.data, N_ROWS * sizeof(float));
            rig.be->weight_free(rig.be, weights[i]);
        }
        if (!swap)
            first_bytes = rf_machine_resident_bytes();
    }
#ifdef RF_SANITIZED /* the shadow memory stays */
    first_bytes = SIZE_MAX / 2;
#endif
    assert_in_range(rf_machine_resident_bytes(), 0, first_bytes + RF_MIB);
    assert_memory_equal(linear(&rig, staying, x).data, want.data, N_ROWS * sizeof(float));
    end(&rig);
}

static void test_a_failed_step_is_reported_once(void **state)
{
    (void)state;
    rf_error err;
    rf_rig rig = rf_rig_start(open_cpu(2, NULL), 1);
    const rf_weight *weight = rf_rig_weight(&rig, RF_F32, 1, 1, 1 << 17);
    rf_tensor vast = {NULL, 1 << 30, 1 << 17}, x = rf_rig_input(&rig, 1, 1 << 17);
    float first = x.data[0];
    rig.be->linear_add(rig.be, vast, vast, (rf_linear){.weight = weight}); /* its workspace exceeds the address space */
    rig.be->add(rig.be, x, x, (rf_norm){0}, NULL);
    rf_expect_error(rig.be->finish(rig.be, &err), &err, "out of memory");
    assert_true(x.data[0] == first);
    assert_true(isfinite(linear(&rig, weight, x).data[0]));
    end(&rig);
}

static void test_an_unknown_instruction_set_is_refused(void **state)
{
    (void)state;
    rf_error err;
    rf_expect_error(rf_cpu_open(1, "mmx", &err), &err, rf_cpu_isa(0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_largest_products_do_not_overflow),
        cmocka_unit_test(test_a_nan_reaches_its_own_row_only),
        cmocka_unit_test(test_threads_that_share_a_sequence_give_the_same_bits),
        cmocka_unit_test(test_freeing_a_weight_spares_its_neighbours),
        cmocka_unit_test(test_freed_weights_leave_no_memory_beside_one_that_stays),
        cmocka_unit_test(test_a_failed_step_is_reported_once),
        cmocka_unit_test(test_an_unknown_instruction_set_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
