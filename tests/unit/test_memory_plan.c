#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/ops.h"
#include "base/macros.h"
#include "base/random.h"
#include "engine/memory_plan.h"
#include "hub/catalog.h"
#include "support/check.h"

static size_t scratch_bytes(void *context, int n_rows, int n_context)
{
    (void)context;
    return 250 * RF_MIB + (size_t)n_rows * 300000 + (size_t)n_context * 64;
}

/* A 27B hybrid in Q4_K_M and a 0.8B scoring model, on an empty 24 GiB GPU. */
static rf_memory_needs large_hybrid(void)
{
    return (rf_memory_needs){
        .on_gpu = true,
        .free_bytes = 23 * RF_GIB + 512 * RF_MIB,
        .weight_bytes = 16100 * RF_MIB,
        .scorer_bytes = 1200 * RF_MIB,
        .page_bytes = 4 * RF_MIB,
        .q8_page_bytes = (size_t)2176 << 10,
        .state_bytes = 150 * RF_MIB,
        .scratch_bytes = scratch_bytes,
        .prefill_rows = 4096,
        .model_context = 262144,
        .n_parallel = 8,
    };
}

static rf_memory_plan make(const rf_memory_needs *needs)
{
    rf_error err;
    rf_memory_plan plan;
    rf_expect_ok(rf_memory_plan_make(&plan, needs, &err), &err);
    return plan;
}

static void a_tight_gpu_has_the_scorer_visit(void **state)
{
    (void)state;
    rf_memory_needs needs = large_hybrid();
    needs.cap_bytes = 22 * RF_GIB;
    rf_memory_plan plan = make(&needs);
    assert_true(plan.swaps_scorer && plan.n_context >= 32768 && plan.total_bytes <= needs.cap_bytes);

    needs.skip_park = true;
    rf_memory_plan resident = make(&needs);
    assert_true(!resident.swaps_scorer && resident.n_context < plan.n_context);
}

static void a_display_is_left_a_gibibyte(void **state)
{
    (void)state;
    rf_memory_needs needs = large_hybrid();
    needs.drives_display = true;
    for (needs.free_bytes = 20 * RF_GIB; needs.free_bytes < 30 * RF_GIB; needs.free_bytes += 100 * RF_MIB) {
        rf_memory_plan plan = make(&needs);
        assert_true(plan.total_bytes - plan.runtime_bytes + RF_GIB <= needs.free_bytes);
    }
    needs.free_bytes = 100 * RF_MIB;
    assert_false(rf_memory_plan_make(&(rf_memory_plan){0}, &needs, &(rf_error){0}));
}

static void a_roomy_gpu_gets_everything(void **state)
{
    (void)state;
    rf_memory_needs needs = large_hybrid();
    needs.free_bytes = 139 * RF_GIB;
    rf_memory_plan plan = make(&needs);
    assert_int_equal(plan.n_context, needs.model_context);
    assert_int_equal(plan.prefill_rows, needs.prefill_rows);
    assert_true(!plan.swaps_scorer && plan.window_bytes >= 4 * RF_GIB && plan.n_slots >= 32);
    assert_true(plan.total_bytes < needs.free_bytes - 20 * RF_GIB);
}

static void models_that_share_a_gpu_leave_room_for_each_other(void **state)
{
    (void)state;
    rf_memory_needs needs = large_hybrid();
    for (needs.free_bytes = 20 * RF_GIB; needs.free_bytes < 140 * RF_GIB; needs.free_bytes += RF_GIB) {
        needs.n_sharers = 1;
        rf_memory_plan alone = make(&needs);
        needs.n_sharers = 3;
        needs.keeps_context = true;
        rf_memory_plan favoured = make(&needs);
        assert_true(favoured.n_context == alone.n_context && favoured.total_bytes <= alone.total_bytes);

        needs.keeps_context = false;
        rf_memory_plan shared = make(&needs);
        assert_in_range(shared.n_context, RF_MIN(alone.n_context, 65536), alone.n_context);
        assert_true(shared.total_bytes <= shared.limit_bytes);
        assert_true(shared.n_context <= 65536 || shared.total_bytes <= shared.limit_bytes / 3);
    }
}

static void free_memory_follows_other_programs(void **state)
{
    (void)state;
    assert_int_equal(rf_memory_free_when_empty(0, 20 * RF_GIB, RF_GIB, true), 20 * RF_GIB);
    assert_int_equal(rf_memory_free_when_empty(20 * RF_GIB, 5 * RF_GIB, 16 * RF_GIB, true), 20 * RF_GIB);
    assert_int_equal(rf_memory_free_when_empty(20 * RF_GIB, 2 * RF_GIB, 10 * RF_GIB, false), 12 * RF_GIB);
    assert_int_equal(rf_memory_free_when_empty(12 * RF_GIB, 19 * RF_GIB, RF_GIB, false), 19 * RF_GIB);
}

static void on_the_cpu_the_caches_keep_to_their_budget(void **state)
{
    (void)state;
    rf_memory_needs needs = large_hybrid();
    needs.on_gpu = false, needs.free_bytes = 500 * RF_GIB, needs.n_context = 8192;
    size_t bare_bytes = make(&needs).total_bytes;
    needs.cache_bytes = 4 * RF_GIB;
    assert_in_range(make(&needs).total_bytes - bare_bytes, needs.cache_bytes - needs.page_bytes, needs.cache_bytes);
}

static void a_refusal_names_what_would_fit(void **state)
{
    (void)state;
    rf_error err;
    rf_memory_plan plan;
    rf_memory_needs needs = large_hybrid();
    needs.n_context = 131072;
    rf_expect_error(rf_memory_plan_make(&plan, &needs, &err), &err, "weights 15.72 GiB + KV 8.01 GiB");
    rf_expect_error(false, &err, "--cache-type-k q8_0");
    assert_null(strstr(err.message, "--vram"));

    needs.n_context = (int)strtol(strstr(err.message, "--context ") + strlen("--context "), NULL, 10);
    assert_int_equal(make(&needs).n_context, needs.n_context);
    needs.n_context += 256;
    rf_expect_error(rf_memory_plan_make(&plan, &needs, &err), &err, "the GPU's free memory");

    needs.cap_bytes = 12 * RF_GIB;
    rf_expect_error(rf_memory_plan_make(&plan, &needs, &err), &err,
                    "--device cpu, or a model or quantisation of at most");
    assert_null(strstr(err.message, "--context"));
}

static void any_plan_fits_and_can_serve_its_context(void **state)
{
    (void)state;
    rf_random random = {4};
    int n_made = 0;
    for (int i = 0; i < 5000; i++) {
        rf_memory_needs needs = large_hybrid();
        needs.on_gpu = rf_random_below(&random, 2);
        needs.free_bytes = rf_random_below(&random, 60000) * RF_MIB;
        needs.cap_bytes = rf_random_below(&random, 2) * (size_t)rf_random_below(&random, 60000) * RF_MIB;
        needs.cache_bytes = rf_random_below(&random, 9) * RF_GIB;
        needs.state_bytes *= rf_random_below(&random, 2);
        needs.model_context = 1 + rf_random_below(&random, 1 << (1 + rf_random_below(&random, 20)));
        needs.n_context = rf_random_below(&random, 2) * rf_random_below(&random, needs.model_context + 1);
        needs.n_parallel = 1 + rf_random_below(&random, 32);
        if (!needs.state_bytes && rf_random_below(&random, 2))
            needs.sliding = (rf_sliding_groups){1 + rf_random_below(&random, 20), 1 + rf_random_below(&random, 32)};
        rf_error err;
        rf_memory_plan plan;
        if (!rf_memory_plan_make(&plan, &needs, &err))
            continue;
        n_made++;
        size_t bytes = needs.weight_bytes + plan.n_pages * needs.page_bytes + plan.n_slots * needs.state_bytes +
                       plan.window_bytes + scratch_bytes(NULL, plan.prefill_rows, plan.n_context);
        if (plan.swaps_scorer)
            bytes += plan.scorer_bytes;
        else
            bytes += needs.scorer_bytes;
        assert_true(bytes <= needs.free_bytes && (!needs.cap_bytes || bytes <= needs.cap_bytes));
        assert_in_range(plan.n_context, RF_MAX(needs.n_context, 1),
                        needs.n_context + !needs.n_context * needs.model_context);
        assert_true(plan.n_pages > rf_count_pages(needs.sliding, plan.n_context, RF_PAGE_TOKENS) + plan.n_spare_pages);
        assert_true(plan.n_pages >= (1 + needs.sliding.n_groups) * RF_CEIL_DIV(plan.prefill_rows, RF_PAGE_TOKENS));
        assert_true(needs.state_bytes ? plan.n_slots > needs.n_parallel : plan.n_slots == 0);
    }
    assert_in_range(n_made, 1000, 4000);
}

enum { LONG_CONTEXT = 131072 };

/* What f16 keys and values take if each sliding layer keeps exactly its window. */
static size_t ideal_kv_bytes(const rf_model_config *config)
{
    size_t n_bytes = 0;
    for (int layer = 0; layer < config->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(config, layer);
        size_t n_tokens = spec.window ? spec.window : LONG_CONTEXT;
        n_bytes += n_tokens * spec.n_kv_heads * spec.head_dim * 2 * sizeof(uint16_t);
    }
    return n_bytes;
}

static size_t no_scratch(void *context, int n_rows, int n_context)
{
    (void)context, (void)n_rows, (void)n_context;
    return 0;
}

/* The pages in use after a pool of `n_pages` has taken a whole context, in the longest steps that fit. */
static int fill_context(rf_backend *be, rf_kv_pool_layout layout, int n_pages)
{
    rf_error err;
    layout.page_bytes = layout.stages[0].page_bytes = 256; /* only the page tables matter */
    rf_kv_pool *kv_pool = rf_kv_pool_new(be, &layout, n_pages, 0, &err);
    assert(kv_pool);
    rf_seq *seq = rf_seq_new(kv_pool, &err);
    assert(seq);
    while (seq->n_tokens < LONG_CONTEXT) {
        int n_rows = rf_seq_count_fitting(seq, RF_MIN(4096, LONG_CONTEXT - seq->n_tokens));
        assert_true(n_rows >= 512 || seq->n_tokens + n_rows == LONG_CONTEXT);
        rf_expect_ok(rf_seq_reserve(seq, n_rows, &err), &err);
        rf_seq_advance(seq, n_rows);
    }
    int n_used = n_pages - kv_pool->n_free_pages;
    rf_seq_free(seq);
    rf_kv_pool_free(kv_pool);
    return n_used;
}

static void sliding_layers_take_little_more_than_their_windows(void **state)
{
    (void)state;
    static const char *const names[] = {"gemma-4-26b-a4b", "gemma-4-12b", "muse-glimmer-30b", "gpt-oss-20b"};
    rf_error err;
    rf_backend *be = rf_cpu_open(1, NULL, &err);
    for (size_t i = 0; i < RF_COUNT(names); i++) {
        rf_model model = {.config = rf_catalog_entry(names[i])->shape};
        rf_kv_pool_layout layout;
        rf_expect_ok(rf_kv_pool_layout_get_grouped(&layout, be, &model, RF_KV_F16, RF_KV_F16, &err), &err);
        double ideal_pages = (double)ideal_kv_bytes(&model.config) / (double)layout.page_bytes;
        rf_memory_needs needs = {
            .free_bytes = 64 * RF_GIB,
            .cap_bytes = ideal_kv_bytes(&model.config) * 11 / 10,
            .page_bytes = layout.page_bytes,
            .sliding = layout.sliding,
            .scratch_bytes = no_scratch,
            .prefill_rows = 4096,
            .model_context = LONG_CONTEXT,
            .n_context = LONG_CONTEXT,
            .n_parallel = 8,
        };
        int n_planned = make(&needs).n_pages;
        int n_final = fill_context(be, layout, n_planned);
        printf("%s: the windows need %.0f MiB; planned %.3f times that, and used %.3f\n", names[i],
               (double)ideal_kv_bytes(&model.config) / RF_MIB, n_planned / ideal_pages, n_final / ideal_pages);
        assert_true(n_planned <= 1.1 * ideal_pages && n_final <= 1.03 * ideal_pages);
    }
    be->close(be);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tight_gpu_has_the_scorer_visit),
        cmocka_unit_test(a_display_is_left_a_gibibyte),
        cmocka_unit_test(a_roomy_gpu_gets_everything),
        cmocka_unit_test(models_that_share_a_gpu_leave_room_for_each_other),
        cmocka_unit_test(free_memory_follows_other_programs),
        cmocka_unit_test(on_the_cpu_the_caches_keep_to_their_budget),
        cmocka_unit_test(a_refusal_names_what_would_fit),
        cmocka_unit_test(any_plan_fits_and_can_serve_its_context),
        cmocka_unit_test(sliding_layers_take_little_more_than_their_windows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
