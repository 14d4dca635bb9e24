/* The engine on pretend GPUs: the placement that the plan chooses, and the cache, compression and speculation in it. */
#include <math.h>

#include "base/macros.h"
#include "engine/local.h"
#include "engine/placement_plan.h"
#include "hub/catalog.h"
#include "support/engine_fixture.h"
#include "support/pretend_gpu.h"

/* The tiny models then have weights of some GiB, and their scratch and KV cache hardly count. */
enum { WEIGHT_FACTOR = 4096 };

static void start_on(int n_gpus, size_t capacity_bytes)
{
    rf_engine_close(engine);
    assert_int_equal(rf_pretend[0].used_bytes + rf_pretend[1].used_bytes + rf_pretend[2].used_bytes, 0);
    rf_pretend_reset(n_gpus, capacity_bytes, WEIGHT_FACTOR);
    engine = rf_engine_open_on(rf_pretend_gpu_open(0, &err), &config, &err);
    rf_expect_ok(engine, &err);
}

static rf_placement placement(void)
{
    return rf_engine_status_get(engine).model->weights.placement;
}

static size_t whole_weight_bytes(void)
{
    start_on(1, 1024 * RF_GIB);
    assert_null(placement().host);
    return rf_engine_status_get(engine).memory->weight_bytes;
}

/* What is split is summed in another order, so then only the tokens are compared. */
static void expect_reply(const reply *want, rf_request *request)
{
    reply got = good_reply(submit(request));
    assert_string_equal(got.text, want->text);
    assert_true(placement().n_host_experts || placement().n_host_ffn_parts || got.hash == want->hash);
}

static void any_cap_is_kept_and_gives_the_same_replies(void **state)
{
    (void)state;
    config.speculation.draft_length = 3;
    size_t weight_bytes = whole_weight_bytes();
    reply want = good_reply(submit(new_request(1, 300, 12)));
    int n_with_host = 0;
    for (int tenths = 13; tenths >= 5; tenths -= 2) {
        config.vram_bytes = weight_bytes / 10 * tenths + 600 * RF_MIB;
        rf_engine_close(engine);
        rf_pretend_reset(1, 1024 * RF_GIB, WEIGHT_FACTOR);
        engine = rf_engine_open_on(rf_pretend_gpu_open(0, &err), &config, &err);
        if (!engine) {
            rf_expect_error(engine, &err, "a higher --vram");
            continue;
        }
        rf_placement chosen = placement();
        n_with_host += rf_has_host_matrices(&chosen);
        assert_true(!chosen.n_host_layers ||
                    chosen.n_host_experts + 1 >= rf_engine_status_get(engine).model->config.n_experts);
        expect_reply(&want, new_request(1, 300, 12));
        assert_true(rf_pretend[0].peak_bytes + 600 * RF_MIB <= config.vram_bytes);
    }
    assert_true(n_with_host > 0);
}

static void further_gpus_are_taken_only_as_needed(void **state)
{
    (void)state;
    size_t weight_bytes = whole_weight_bytes();
    reply want = good_reply(submit(new_request(1, 300, 12)));
    start_on(2, 1024 * RF_GIB);
    assert_int_equal(placement().n_stages, 1);
    assert_int_equal(rf_pretend[1].peak_bytes, 0);

    start_on(2, weight_bytes / 10 * 7 + 300 * RF_MIB);
    rf_placement chosen = placement();
    assert_true(chosen.n_stages == 2 && !rf_has_host_matrices(&chosen));
    expect_reply(&want, new_request(1, 300, 12));
    assert_true(rf_pretend[0].peak_bytes <= rf_pretend[0].capacity_bytes);
    assert_true(rf_pretend[1].peak_bytes <= rf_pretend[1].capacity_bytes);
}

static void the_flags_are_followed(void **state)
{
    (void)state;
    config.main_gpu = 1 + 2;
    start_on(3, 1024 * RF_GIB);
    int n_layers = rf_engine_status_get(engine).model->config.n_layers;
    assert_int_equal(placement().stages[0].be->gpu_index, 2);

    config.main_gpu = 0;
    config.placement = (rf_placement_config){true, n_layers, .n_cpu_moe_layers = 2, .shares = {1, 0, 3}};
    start_on(3, 1024 * RF_GIB);
    rf_placement chosen = placement();
    assert_true(chosen.n_host_layers == 1 && chosen.n_host_moe_layers == 2 && !chosen.n_host_experts);
    assert_true(chosen.n_stages == 2 && chosen.stages[0].be->gpu_index == 2);
    assert_int_equal(chosen.stages[0].end_layer, n_layers * 3 / 4);
    good_reply(submit(new_request(1, 100, 4)));

    config.main_gpu = 1 + 5;
    rf_expect_error(rf_engine_open_on(rf_pretend_gpu_open(0, &err), &config, &err), &err, "names no GPU");
}

static void stored_prompts_outlive_a_change_of_placement(void **state)
{
    (void)state;
    rf_path folder;
    rf_expect_ok(rf_folder_make_temporary(&folder, &err), &err);
    config.cache_dir = folder.text;
    config.cache_disk_bytes = 64 * RF_MIB;
    config.ignore_self_test = true;
    config.placement.shares[0] = config.placement.shares[1] = 1;
    start_on(2, 1024 * RF_GIB);
    assert_int_equal(placement().n_stages, 2);
    reply first = good_reply(submit(new_request(1, 300, 8)));

    config.placement = (rf_placement_config){.has_gpu_layers = true, .n_gpu_layers = 2};
    start_on(1, 1024 * RF_GIB);
    reply second = good_reply(submit(new_request(1, 300, 8)));
    assert_true(second.report.cached_tokens >= 256);
    assert_string_equal(second.text, first.text);
    rf_engine_close(engine);
    engine = NULL;
    assert_int_equal(rf_remove_tree(folder.text), 0);
}

static void the_scorer_has_another_gpu_or_the_scratch(void **state)
{
    (void)state;
    config.drafter = config.model;
    config.plan.chosen = true;
    config.speculation.mode = RF_SPECULATE_OFF;
    config.n_context = 0;
    config.placement.has_gpu_layers = true;
    for (int n_gpus = 1; n_gpus <= 2; n_gpus++) {
        start_on(n_gpus, 1024 * RF_GIB);
        assert_int_equal(rf_engine_status_get(engine).memory->swaps_scorer, n_gpus == 1);
        assert_int_equal(rf_pretend[1].used_bytes > 0, n_gpus == 2);
        int n_streamed = rf_pretend[0].n_streamed;
        reply got = good_reply(submit(new_notes_chat(RF_COMPRESS_ON)));
        assert_true(rf_pretend[0].n_streamed > n_streamed && !rf_pretend[1].n_streamed);
        assert_true(rf_pretend[0].peak_bytes <= rf_engine_status_get(engine).memory->total_bytes);
        assert_true(got.report.signals & RF_SIGNAL(RF_DRAFTER));
    }

    /* A second GPU that has no share, or no room, is left alone. */
    for (int has_room = 0; has_room < 2; has_room++) {
        rf_engine_close(engine);
        rf_pretend_reset(2, 1024 * RF_GIB, 4 * WEIGHT_FACTOR);
        config.placement.shares[0] = (float)has_room;
        if (!has_room)
            rf_pretend[1].capacity_bytes = 2 * RF_GIB;
        rf_expect_ok(engine = rf_engine_open_on(rf_pretend_gpu_open(0, &err), &config, &err), &err);
        assert_true(good_reply(submit(new_notes_chat(RF_COMPRESS_ON))).report.signals & RF_SIGNAL(RF_DRAFTER));
        assert_int_equal(rf_pretend[1].peak_bytes, 0);
    }
}

static bool skip_calibration(rf_instance *instance, const rf_engine_config *settings, rf_error *error)
{
    (void)instance, (void)settings, (void)error;
    return true;
}

static void models_take_turns_on_gpus_that_are_too_small(void **state)
{
    (void)state;
    config.vram_bytes = whole_weight_bytes() / 10 * 4 + 600 * RF_MIB;
    reply want = good_reply(submit(new_request(1, 100, 8)));
    rf_engine_close(engine);
    rf_pretend_reset(2, 1024 * RF_GIB, WEIGHT_FACTOR);
    rf_shared_engine *shared = rf_shared_engine_open(rf_pretend_gpu_open(0, &err), &config, &err);
    rf_model *models[] = {rf_model_open(config.model, &err), rf_model_open(config.model, &err)};
    rf_expect_ok(shared && models[0] && models[1], &err);
    engine = NULL;
    for (int turn = 0; turn < 3; turn++) {
        rf_local_engine *next = rf_local_engine_plan(shared, models[turn % 2], &config, &err);
        rf_expect_ok(next, &err);
        assert_int_equal(rf_instance_fits(&next->instance), turn == 0);
        rf_engine_close(engine);
        assert_int_equal(rf_pretend[0].used_bytes + rf_pretend[1].used_bytes, 0);
        rf_expect_ok(rf_local_engine_load(next, skip_calibration, &err), &err);
        engine = &next->engine;
        rf_placement chosen = placement();
        assert_true(chosen.n_stages == 2 && rf_has_host_matrices(&chosen));
        expect_reply(&want, new_request(1, 100, 8));
    }
    rf_engine_close(engine);
    engine = &shared->engine;
    rf_model_close(models[0]);
    rf_model_close(models[1]);
}

static void a_step_that_runs_out_of_memory_is_shortened(void **state)
{
    (void)state;
    start_on(1, 1024 * RF_GIB);
    reply want = good_reply(submit(new_request(1, 1200, 8)));
    start_on(1, 1024 * RF_GIB);
    size_t used_bytes = rf_pretend[0].used_bytes;
    good_reply(submit(new_request(2, 200, 1)));
    rf_pretend[0].largest_allocation = rf_pretend[0].used_bytes - used_bytes;
    expect_reply(&want, new_request(1, 1200, 8));

    start_on(1, 1024 * RF_GIB);
    rf_pretend[0].largest_allocation = 1;
    reply failed = read_reply(submit(new_request(1, 1200, 8)));
    rf_expect_error(false, &failed.error, "ran out of memory");
    rf_pretend[0].largest_allocation = 0;
    expect_reply(&want, new_request(1, 1200, 8));
}

static void users_get_states_as_they_arrive(void **state)
{
    (void)state;
    enum { N_USERS = 8 };
    reply alone[N_USERS];
    rf_stream *streams[N_USERS];
    config.n_parallel = N_USERS;
    config.n_context = 0;
    start_on(1, 1024 * RF_GIB);
    for (int i = 0; i < N_USERS; i++)
        alone[i] = good_reply(submit(new_request(i, 20 + 30 * i, 40)));
    rf_memory_plan plan = *rf_engine_status_get(engine).memory;
    size_t page_bytes = plan.kv_bytes / plan.n_pages, state_bytes = plan.state_bytes / plan.n_slots;
    config.placement.has_gpu_layers = true;
    config.placement.n_gpu_layers = INT32_MAX;
    config.n_context = 2048;
    start_on(1, 1024 * RF_GIB);
    plan = *rf_engine_status_get(engine).memory;
    config.vram_bytes = plan.total_bytes - plan.kv_bytes - plan.state_bytes + 48 * page_bytes + 7 * state_bytes;
    start_on(1, 1024 * RF_GIB);
    assert_true(rf_engine_status_get(engine).memory->n_slots < N_USERS);
    for (int i = 0; i < N_USERS; i++)
        streams[i] = submit(new_request(i, 20 + 30 * i, 40));
    for (int i = 0; i < N_USERS; i++)
        assert_int_equal(good_reply(streams[i]).hash, alone[i].hash);
}

/* Plans a catalog entry with its MTP head, for a server with the default settings. */
static bool plan_entry(rf_load_plan *plan, const char *name, double cap_gib, double host_gib)
{
    rf_devices devices;
    rf_weight_sizes sizes;
    const rf_catalog_model *entry = rf_catalog_entry(name);
    rf_model mtp = {.config = rf_mtp_config(&entry->shape)};
    rf_model model = {.config = entry->shape, .draft_heads = {&mtp}};
    rf_engine_config settings = {.n_threads = 1, .k_type = RF_KV_AUTO, .v_type = RF_KV_AUTO, .n_parallel = 8};
    settings.vram_bytes = (size_t)(cap_gib * RF_GIB);
    rf_pretend_reset(1, 0, 1);
    rf_expect_ok(rf_devices_open(&devices, rf_pretend_gpu_open(0, &err), &settings, &err), &err);
    devices.all[0]->prefill_rows = 4096;
    rf_weight_sizes_estimate(&sizes, &entry->shape, entry->target.n_bytes, true);
    rf_memory_estimate estimate = {&devices,
                                   &settings,
                                   &model,
                                   &sizes,
                                   &sizes,
                                   .scorer_bytes = 900 * RF_MIB,
                                   .free_bytes = {200 * RF_GIB},
                                   .host_free_bytes = (size_t)(host_gib * RF_GIB)};
    bool fits = rf_placement_plan(plan, &estimate, &err);
    assert_true(!fits || rf_main_plan(plan)->total_bytes <= settings.vram_bytes);
    rf_devices_close(&devices);
    return fits;
}

static void real_shapes_get_the_context_that_is_promised(void **state)
{
    (void)state;
    rf_load_plan plan;
    rf_expect_ok(plan_entry(&plan, "qwen3.8-27b", 80, 64), &err);
    assert_true(plan.layout.k_type == RF_KV_F16 && !plan.placement.host);
    rf_expect_ok(plan_entry(&plan, "qwen3.8-27b", 22, 64), &err);
    assert_true(rf_main_plan(&plan)->n_context >= 131072 && plan.layout.k_type == RF_KV_Q8_0);
    assert_true(plan.placement.host && !rf_has_host_matrices(&plan.placement));

    size_t host_bytes = SIZE_MAX;
    for (int gib = 8; gib <= 16; gib += 4) {
        rf_expect_ok(plan_entry(&plan, "qwen3.8-27b", gib, 64), &err);
        assert_true(rf_main_plan(&plan)->n_context == 32768 && plan.placement.n_host_ffn_parts);
        rf_expect_ok(plan_entry(&plan, "qwen3.6-35b-a3b", gib, 64), &err);
        assert_true(rf_main_plan(&plan)->n_context >= 32768 && rf_main_plan(&plan)->prefill_rows >= 4096);
        assert_true(plan.placement.n_host_experts && !plan.placement.n_host_layers && plan.host_bytes < host_bytes);
        host_bytes = plan.host_bytes;
    }
    rf_expect_error(plan_entry(&plan, "qwen3.6-35b-a3b", 8, 6), &err, "must stay in host memory, which has 6");
    rf_expect_error(plan_entry(&plan, "qwen3.6-35b-a3b", 1, 64), &err, "a higher --vram");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_ON_BOTH(any_cap_is_kept_and_gives_the_same_replies),
        TEST_ON_BOTH(further_gpus_are_taken_only_as_needed),
        TEST_ON(the_flags_are_followed, "qwen35moe"),
        TEST_ON_BOTH(stored_prompts_outlive_a_change_of_placement),
        TEST_ON(the_scorer_has_another_gpu_or_the_scratch, "llama"),
        TEST_ON(models_take_turns_on_gpus_that_are_too_small, "qwen35"),
        TEST_ON(a_step_that_runs_out_of_memory_is_shortened, "qwen35"),
        TEST_ON(users_get_states_as_they_arrive, "qwen35"),
        cmocka_unit_test(real_shapes_get_the_context_that_is_promised),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
