/* What is particular to the Vulkan back end: limits, failures, the comparison with the CPU, and saved pipelines.
 * Failures are made by replacing entries of the device's table of Vulkan functions. */
#include <stdio.h>

#include "backend/vulkan/device.h"
#include "backend/vulkan/vulkan.h"
#include "os/clock.h"
#include "os/file.h"
#include "os/folder.h"
#include "support/scenario.h"

enum { D = 256, F = 264, N_EXPERTS = 3, LONG_ROWS = 150, LIMIT_BYTES = 16 << 20 };

static rf_vk_api real;
static size_t largest_allocation, n_submissions, n_dispatches;

static rf_vk *open_device(rf_vulkan_options options)
{
    rf_error err;
    options.allows_software = true;
    rf_backend *be = rf_vulkan_open(options, &err);
    rf_expect_ok(be, &err);
    if (be)
        real = rf_vk_of(be)->api;
    return rf_vk_of(be);
}

static int set_up(void **state)
{
    *state = open_device((rf_vulkan_options){.forces_integer_dot = true, .skips_check = true});
    return 0;
}

static int tear_down(void **state)
{
    rf_vk *vk = *state;
    vk->api = real;
    vk->be.close(&vk->be);
    return 0;
}

/* An FFN, and experts with the same shapes. */
static rf_values run_ffns(rf_backend *be, int n_rows)
{
    rf_rig rig = rf_rig_start(be, 1);
    rf_ffn ffns[2];
    for (int i = 0; i < 2; i++) {
        ffns[i] = (rf_ffn){.gate = rf_rig_weight(&rig, RF_Q4_K, i ? N_EXPERTS : 1, F, D)};
        ffns[i].up = rf_rig_weight(&rig, RF_Q4_K, i ? N_EXPERTS : 1, F, D);
        ffns[i].down = rf_rig_weight(&rig, RF_F16, i ? N_EXPERTS : 1, D, F);
    }
    rf_moe moe = {rf_rig_weight(&rig, RF_F16, 1, N_EXPERTS, D), ffns[1], .n_used = N_EXPERTS};
    rf_tensor x = rf_rig_input(&rig, n_rows, D);
    be->feed_forward(be, x, x, (rf_norm){0}, &ffns[0]);
    be->experts(be, x, x, (rf_norm){0}, &moe);
    rf_values values = {0};
    rf_rig_collect(&rig, &values, x);
    rf_rig_end(&rig);
    return values;
}

static void expect_agreement(rf_values got, rf_values want, double tolerance)
{
    bool agree = rf_values_agree(&got, &want, tolerance, "Vulkan");
    free(got.items);
    free(want.items);
    assert_true(agree);
}

/* A software rasteriser is given small workgroups, so this gives it a GPU's. */
static void test_the_workgroups_of_a_gpu(void **state)
{
    rf_vk *vk = *state;
    rf_vk_choose_sizes(vk, RF_VK_DISCRETE);
    expect_agreement(run_ffns(&vk->be, 3), run_ffns(rf_reference, 3), 3e-2);
    expect_agreement(run_ffns(&vk->be, LONG_ROWS), run_ffns(rf_reference, LONG_ROWS), 3e-2);
}

/* Limits */

static VkResult VKAPI_CALL note_allocation(VkDevice device, const VkMemoryAllocateInfo *info,
                                           const VkAllocationCallbacks *callbacks, VkDeviceMemory *memory)
{
    largest_allocation = RF_MAX(largest_allocation, info->allocationSize);
    return real.vkAllocateMemory(device, info, callbacks, memory);
}

static void test_an_array_may_pass_the_limit_on_one_allocation(void **state)
{
    enum { ITEM_BYTES = 5 << 20, N_ITEMS = 7, BYTES = N_ITEMS * ITEM_BYTES, EDGE = 3 * ITEM_BYTES };
    rf_vk *vk = *state;
    rf_backend *be = &vk->be;
    vk->physical.max_allocation_bytes = LIMIT_BYTES;
    vk->api.vkAllocateMemory = note_allocation;
    rf_error err;
    assert_null(be->alloc(be, BYTES, &err));
    assert_true(err.code == RF_ERR_MEMORY && strstr(err.message, "allows only 16"));

    char *array = be->alloc_array(be, N_ITEMS, ITEM_BYTES, &err), *want = test_malloc(BYTES), *got = test_malloc(BYTES);
    rf_expect_ok(array, &err);
    for (size_t i = 0; i < BYTES; i++)
        want[i] = (char)(i % 251);
    be->upload(be, array, want, BYTES);
    be->copy(be, array + 2 * EDGE - 9, array + EDGE - 100, 999);
    memcpy(want + 2 * EDGE - 9, want + EDGE - 100, 999);
    be->zero(be, array + EDGE - 1001, 2003);
    memset(want + EDGE - 1001, 0, 2003);
    be->download(be, got, array, BYTES);
    rf_expect_ok(be->finish(be, &err), &err);
    assert_int_equal(memcmp(got, want, BYTES), 0);
    assert_in_range(largest_allocation, EDGE, LIMIT_BYTES);
    be->free(be, array);
    test_free(want);
    test_free(got);
}

/* Weights and pages are made under a limit of `limit_bytes`, and everything else under the device's. */
static rf_values run_with_split_arrays(rf_vk *vk, size_t limit_bytes)
{
    enum { HEAD = 32, N_PAGES = 3 };
    static const int32_t pages[N_PAGES] = {2, 0, 1};
    rf_error err;
    rf_backend *be = &vk->be;
    rf_rig rig = rf_rig_start(be, 1);
    rf_attention a = {.n_heads = 1, .causal = true, .kv.shape = {1, HEAD, RF_KV_F16, RF_KV_F16}};
    a.kv.page_stride = be->kv_page_bytes(be, a.kv.shape) + 256;
    RF_SWAP(size_t, vk->physical.max_allocation_bytes, limit_bytes);
    const rf_weight *weight = rf_rig_weight(&rig, RF_F16, 1, HEAD, D);
    char *pool = be->alloc_array(be, N_PAGES, a.kv.page_stride, &err);
    RF_SWAP(size_t, vk->physical.max_allocation_bytes, limit_bytes);
    rf_expect_ok(pool, &err);
    a.kv.base = pool + 256;

    rf_tensor q = rf_rig_output(&rig, LONG_ROWS, HEAD), k = rf_rig_input(&rig, LONG_ROWS, HEAD);
    rf_tensor out = rf_rig_output(&rig, LONG_ROWS, HEAD), x = rf_rig_input(&rig, LONG_ROWS, D);
    rf_batch_span span = {0, LONG_ROWS, .pages = pages};
    be->begin(be, &span, 1);
    be->linear(be, &(rf_projection){q, {.weight = weight}}, 1, x, (rf_norm){0});
    be->rope_and_store(be, q, k, k, &a);
    be->attend(be, out, q, &a);
    rf_values values = {0};
    rf_rig_collect(&rig, &values, out);
    rf_rig_end(&rig);
    be->free(be, pool);
    return values;
}

static void test_weights_and_pages_in_several_allocations(void **state)
{
    expect_agreement(run_with_split_arrays(*state, 9000), run_with_split_arrays(*state, LIMIT_BYTES), 0);
}

static VkResult VKAPI_CALL note_submission(VkQueue queue, uint32_t n, const VkSubmitInfo *info, VkFence fence)
{
    n_submissions++;
    return real.vkQueueSubmit(queue, n, info, fence);
}

static void test_long_work_is_divided_among_submissions(void **state)
{
    rf_vk *vk = *state;
    vk->api.vkQueueSubmit = note_submission;
    rf_vk_choose_sizes(vk, RF_VK_SOFTWARE); /* work is divided by tiles, and a GPU's are too wide for so many */
    rf_values whole = run_ffns(&vk->be, LONG_ROWS);
    size_t n_before = n_submissions;
    vk->submit_flop = vk->max_submit_flop = 2.0 * LONG_ROWS * D * F / 3;
    expect_agreement(run_ffns(&vk->be, LONG_ROWS), whole, 0);
    assert_true(n_submissions - n_before >= n_before + 6 * 3); /* there are six matmuls */
}

static VkResult VKAPI_CALL answer_late(VkDevice device, VkFence fence)
{
    rf_sleep_ms(250);
    return real.vkWaitForFences(device, 1, &fence, true, UINT64_MAX);
}

static double submit_flop_after(rf_vk *vk, double flop)
{
    rf_vk_record(vk, flop);
    rf_vk_wait(vk);
    return vk->submit_flop;
}

static void test_submissions_follow_the_speed_of_the_gpu(void **state)
{
    rf_vk *vk = *state;
    assert_true(vk->submit_flop < vk->max_submit_flop);
    for (int i = 0; i < 20; i++)
        submit_flop_after(vk, vk->submit_flop);
    assert_true(vk->submit_flop == vk->max_submit_flop);
    vk->api.vkGetFenceStatus = answer_late;
    assert_true(submit_flop_after(vk, vk->submit_flop) < vk->max_submit_flop / 2);
}

/* Each round's copy must wait until the round before has read its target. */
static void test_prefetches_from_pinned_memory_are_in_order(void **state)
{
    enum { N_ROUNDS = 9, N_COLS = 30001, BYTES = N_COLS * sizeof(float) };
    rf_vk *vk = *state;
    rf_backend *be = &vk->be;
    if (!be->pin)
        skip();
    rf_error err;
    rf_rig rig = rf_rig_start(be, 1);
    float *host = rf_rig_numbers(&rig, N_ROUNDS * N_COLS, 0, 1);
    rf_tensor arrived = rf_rig_output(&rig, 1, N_COLS), all = rf_rig_output(&rig, N_ROUNDS, N_COLS);
    rf_expect_ok(be->pin(be, host, N_ROUNDS * BYTES, &err), &err);
    for (int i = 0; i < N_ROUNDS; i++) {
        be->prefetch(be, arrived.data, host + i * N_COLS, BYTES);
        rf_vk_await_prefetch(vk);
        be->norm_into(be, rf_rig_rows(all, i, 1), 0, arrived, (rf_norm){0});
    }
    be->prefetch(be, arrived.data, host, BYTES);
    rf_rig_finish(&rig);
    rf_values got = {0};
    rf_rig_collect(&rig, &got, all);
    rf_rig_collect(&rig, &got, arrived);
    be->unpin(be, host);
    assert_memory_equal(got.items, host, N_ROUNDS * BYTES);
    assert_memory_equal(got.items + N_ROUNDS * N_COLS, host, BYTES);
    free(got.items);
    rf_rig_end(&rig);
}

/* Failures */

static VkResult VKAPI_CALL refuse_allocation(VkDevice device, const VkMemoryAllocateInfo *info,
                                             const VkAllocationCallbacks *callbacks, VkDeviceMemory *memory)
{
    (void)device, (void)info, (void)callbacks, (void)memory;
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

static void test_a_failed_allocation_ends_only_its_step(void **state)
{
    rf_vk *vk = *state;
    rf_backend *be = &vk->be;
    rf_rig rig = rf_rig_start(be, 1);
    rf_tensor x = rf_rig_input(&rig, 2, D);
    rf_linear linear = {.weight = rf_rig_weight(&rig, RF_F16, 1, D, D)};
    rf_matrix large = rf_rig_matrix(&rig, RF_Q4_K, 1, 8192, D);
    vk->api.vkAllocateMemory = refuse_allocation;
    rf_error err;
    assert_null(be->weight_load(be, &large, &err));
    assert_int_equal(err.code, RF_ERR_MEMORY);
    be->linear_add(be, x, x, linear);
    assert_false(be->finish(be, &err));
    assert_true(err.code == RF_ERR_MEMORY && strstr(err.message, "the GPU ran out of memory") && !be->is_lost);
    vk->api = real;
    rf_rig_end(&rig);
    expect_agreement(run_ffns(be, 1), run_ffns(rf_reference, 1), 3e-2);
}

static VkResult VKAPI_CALL lose_device(VkQueue queue, uint32_t n, const VkSubmitInfo *info, VkFence fence)
{
    (void)queue, (void)n, (void)info, (void)fence;
    return VK_ERROR_DEVICE_LOST;
}

static void test_a_lost_device_is_reported_from_then_on(void **state)
{
    rf_vk *vk = *state;
    rf_backend *be = &vk->be;
    rf_error err;
    float number = 1, *memory = be->alloc(be, sizeof number, &err);
    vk->api.vkQueueSubmit = lose_device;
    for (int step = 0; step < 2; step++) {
        be->upload(be, memory, &number, sizeof number);
        be->download(be, &number, memory, sizeof number);
        assert_false(be->finish(be, &err));
        assert_true(err.code == RF_ERR_DEVICE && strstr(err.message, "the GPU was lost") && be->is_lost);
    }
    be->free(be, memory);
}

static VkResult VKAPI_CALL drop_commands(VkQueue queue, uint32_t n, const VkSubmitInfo *info, VkFence fence)
{
    (void)n, (void)info;
    return real.vkQueueSubmit(queue, 0, NULL, fence);
}

static void test_a_loss_that_the_driver_does_not_report_is_noticed(void **state)
{
    rf_vk *vk = *state;
    rf_backend *be = &vk->be;
    rf_error err;
    float number = 1, *memory = be->alloc(be, sizeof number, &err);
    be->upload(be, memory, &number, sizeof number);
    be->download(be, &number, memory, sizeof number);
    rf_expect_ok(be->finish(be, &err), &err);
    vk->api.vkQueueSubmit = drop_commands;
    be->download(be, &number, memory, sizeof number);
    assert_false(be->finish(be, &err));
    assert_true(strstr(err.message, "the GPU was lost") && be->is_lost);
    be->free(be, memory);
}

/* Finding devices */

static VkResult VKAPI_CALL list_twice(VkInstance instance, uint32_t *n, VkPhysicalDevice *devices)
{
    *n /= 2;
    VkResult result = real.vkEnumeratePhysicalDevices(instance, n, devices);
    memcpy(devices + *n, devices, *n * sizeof(VkPhysicalDevice));
    *n *= 2;
    return result;
}

static int count_usable_devices(const rf_vk *vk)
{
    rf_vk_physical devices[RF_VK_MAX_DEVICES];
    int n_usable = rf_vk_find_devices(&vk->api, devices);
    while (devices[n_usable - 1].lacks)
        n_usable--;
    return n_usable;
}

static void test_a_gpu_with_two_drivers_counts_once(void **state)
{
    rf_vk *vk = *state;
    int n_devices = count_usable_devices(vk);
    vk->api.vkEnumeratePhysicalDevices = list_twice;
    assert_int_equal(count_usable_devices(vk), n_devices);
}

/* The comparison with the CPU */

static void VKAPI_CALL drop_later_dispatches(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z)
{
    if (n_dispatches++ < 2)
        real.vkCmdDispatch(commands, x, y, z);
}

static void test_a_device_that_computes_wrongly_is_found_out(void **state)
{
    rf_vk *vk = *state;
    rf_error err;
    vk->api.vkCmdDispatch = drop_later_dispatches;
    assert_false(rf_vk_agrees_with_cpu(&vk->be, &err));
    assert_true(err.code == RF_ERR_DEVICE && strstr(err.message, "its matmul in prefill is off"));
}

static bool opening_checks(void)
{
    rf_vk *vk = open_device((rf_vulkan_options){0});
    bool was_checked = vk->was_checked;
    vk->be.close(&vk->be);
    return was_checked;
}

static void test_a_device_is_checked_until_its_pipelines_are_saved(void **state)
{
    (void)state;
    rf_error err;
    rf_path folder;
    rf_names files = {0};
    rf_expect_ok(rf_folder_make_temporary(&folder, &err), &err);
    rf_vulkan_set_cache_dir(folder.text);
    assert_true(opening_checks());
    assert_false(opening_checks());
    rf_expect_ok(rf_folder_glob(&files, folder.text, "vulkan/*", &err), &err);
    assert_int_equal(files.n, 1);
    rf_expect_ok(rf_file_replace(files.items[0], (rf_str[]){rf_cstr("a file that has been damaged")}, 1, &err), &err);
    assert_true(opening_checks());
    rf_names_free(&files);
    assert_int_equal(rf_remove_tree(folder.text), 0);
}

static void test_software_is_used_only_on_request(void **state)
{
    (void)state;
    rf_error err;
    rf_backend *be = rf_vulkan_open((rf_vulkan_options){.skips_check = true}, &err);
    assert_true(be ? rf_vk_of(be)->physical.kind != RF_VK_SOFTWARE : err.code == RF_ERR_UNSUPPORTED);
    if (be)
        be->close(be);
}

#define WITH_DEVICE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        WITH_DEVICE(test_the_workgroups_of_a_gpu),
        WITH_DEVICE(test_an_array_may_pass_the_limit_on_one_allocation),
        WITH_DEVICE(test_weights_and_pages_in_several_allocations),
        WITH_DEVICE(test_long_work_is_divided_among_submissions),
        WITH_DEVICE(test_submissions_follow_the_speed_of_the_gpu),
        WITH_DEVICE(test_prefetches_from_pinned_memory_are_in_order),
        WITH_DEVICE(test_a_failed_allocation_ends_only_its_step),
        WITH_DEVICE(test_a_lost_device_is_reported_from_then_on),
        WITH_DEVICE(test_a_loss_that_the_driver_does_not_report_is_noticed),
        WITH_DEVICE(test_a_gpu_with_two_drivers_counts_once),
        WITH_DEVICE(test_a_device_that_computes_wrongly_is_found_out),
        cmocka_unit_test(test_software_is_used_only_on_request),
        cmocka_unit_test(test_a_device_is_checked_until_its_pipelines_are_saved),
    };
    return rf_test_backends(tests, RF_COUNT(tests), argc, argv);
}
