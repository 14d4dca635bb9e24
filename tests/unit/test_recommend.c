/* Which of the catalog's entries is proposed, on GPUs and processors of several sizes; and the hardware sensors. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "os/exec.h"
#include "os/gpus.h"
#include "os/sensors.h"
#include "support/check.h"
#include "tune/recommend.h"

static rf_path temporary;
static const char *const home = temporary.text;
static size_t free_bytes, host_bytes = 12 * RF_GIB;
static bool drives_display;
static const rf_catalog_model *failed;
static rf_error err;

static size_t available_bytes(rf_backend *be)
{
    (void)be;
    return free_bytes;
}

static size_t host_available_bytes(rf_backend *be)
{
    (void)be;
    return host_bytes;
}

static int make_home(void **state)
{
    (void)state;
    return !(rf_folder_make_temporary(&temporary, &err) && rf_env_set("HF_HUB_CACHE", home, &err));
}

static int remove_home(void **state)
{
    (void)state;
    return rf_remove_tree(home);
}

/* Returns NULL if nothing fits. A GPU is simulated by the CPU back end with a GPU's prefill chunk size. */
static const rf_catalog_model *proposal(bool on_gpu, double free_gib)
{
    rf_backend *be = rf_cpu_open(1, NULL, &err);
    assert(be);
    be->available_bytes = available_bytes;
    be->on_gpu = on_gpu;
    be->drives_display = drives_display;
    be->prefill_rows = on_gpu ? 4096 : be->prefill_rows;
    free_bytes = (size_t)(free_gib * RF_GIB);
    rf_devices devices;
    rf_engine_config config = {.n_threads = 1, .k_type = RF_KV_AUTO, .v_type = RF_KV_AUTO, .n_parallel = 8};
    rf_expect_ok(rf_devices_open(&devices, be, &config, &err), &err);
    if (devices.host)
        devices.host->available_bytes = host_available_bytes;
    rf_recommendation *fits = rf_recommendation_catalog(&devices, &config, &err);
    assert(fits);
    if (failed)
        rf_recommendation_rule_out(fits, failed);
    const rf_recommendation *best = rf_recommendation_best(fits, UINT64_MAX);
    const rf_catalog_model *entry = best ? best->entry : NULL;
    free(fits);
    rf_devices_close(&devices);
    return entry;
}

static const char *proposed_name(bool on_gpu, double free_gib)
{
    const rf_catalog_model *entry = proposal(on_gpu, free_gib);
    return entry ? entry->target.name : "none";
}

static void a_gpu_gets_the_best_that_fits(void **state)
{
    (void)state;
    assert_string_equal(proposed_name(true, 22.5), "qwen3.8-27b"); /* of 24 GB, beside a desktop */
    assert_string_equal(proposed_name(true, 11), "qwen3.5-9b");
    assert_string_equal(proposed_name(true, 5), "qwen3.5-4b");
    assert_string_equal(proposed_name(true, 0.1), "none");
}

static void with_enough_ram_a_small_gpu_gets_a_mixture_of_experts(void **state)
{
    (void)state;
    size_t usual_bytes = host_bytes;
    host_bytes = 28 * RF_GIB;
    for (int gib = 7; gib <= 15; gib += 4)
        assert_string_equal(proposed_name(true, gib), "qwen3.6-35b-a3b");
    assert_string_equal(proposed_name(true, 22.5), "qwen3.8-27b");
    host_bytes = usual_bytes;
}

static void more_memory_never_brings_a_worse_model(void **state)
{
    (void)state;
    const rf_catalog_model *before = proposal(true, 2);
    for (int half_gib = 5; half_gib < 80; half_gib++) {
        const rf_catalog_model *now = proposal(true, half_gib / 2.0);
        assert_true(now && now <= before && now->target.n_bytes < half_gib * RF_GIB / 2 + host_bytes);
        before = now;
    }
}

static void a_display_counts_as_less_free_memory(void **state)
{
    (void)state;
    for (int quarter_gib = 8; quarter_gib < 100; quarter_gib++) {
        drives_display = true;
        const rf_catalog_model *with_display = proposal(true, quarter_gib / 4.0);
        drives_display = false;
        assert_ptr_equal(with_display, proposal(true, quarter_gib / 4.0 - 0.75));
    }
}

static void after_a_failed_download_the_next_file_is_proposed(void **state)
{
    (void)state;
    failed = rf_catalog_entry("qwen3.8-27b");
    assert_string_equal(proposed_name(true, 40), "qwen3.8-27b-small"); /* the entry between needs the same file */
    failed = NULL;
}

static void one_core_gets_a_small_model(void **state)
{
    (void)state;
    assert_string_equal(proposed_name(false, 256), "qwen3.5-0.8b");
}

static void put(const char *folder, const char *name, const char *text)
{
    rf_path path;
    rf_expect_ok(rf_path_format(&path, &err, "%s/sys/%s", home, folder) && rf_folder_make(path.text, 0700, &err) &&
                     rf_path_format(&path, &err, "%s/sys/%s/%s", home, folder, name) &&
                     rf_file_replace(path.text, (rf_str[]){rf_cstr(text)}, 1, &err),
                 &err);
}

static void the_hottest_core_is_read_and_no_disk(void **state)
{
    (void)state;
    assert_true(isnan(rf_processor_heat(home).celsius) && isnan(rf_processor_heat(home).throttling));
    put("class/hwmon/hwmon0", "name", "nvme\n");
    put("class/hwmon/hwmon0", "temp1_input", "99000\n");
    put("class/hwmon/hwmon1", "name", "coretemp\n");
    put("class/hwmon/hwmon1", "temp1_input", "71000\n");
    put("class/hwmon/hwmon1", "temp2_input", "64000\n");
    put("class/hwmon/hwmon1", "temp3_input", "");
    put("devices/system/cpu/cpu0/thermal_throttle", "core_throttle_count", "3\n");
    put("devices/system/cpu/cpu1/thermal_throttle", "package_throttle_count", "4\n");
    assert_true(rf_processor_heat(home).celsius == 71 && rf_processor_heat(home).throttling == 7);
}

#ifndef _WIN32 /* a name there cannot have colons */

static void put_pci_device(const char *address, const char *class, const char *vendor)
{
    rf_path folder;
    rf_expect_ok(rf_path_format(&folder, &err, "bus/pci/devices/%s", address), &err);
    put(folder.text, "class", class);
    put(folder.text, "vendor", vendor);
}

static void gpus_are_found_among_pci_devices(void **state)
{
    (void)state;
    put_pci_device("0000:00:02.0", "0x030000\n", "0x8086\n"); /* integrated */
    put_pci_device("0000:01:00.1", "0x040300\n", "0x10de\n"); /* audio */
    assert_false(rf_gpu_hardware_at(home).has_nvidia || rf_gpu_hardware_at(home).other_vendor);
    put_pci_device("0000:01:00.0", "0x030200\n", "0x10de\n");
    put_pci_device("0000:03:00.0", "0x030000\n", "0x1002\n");
    assert_true(rf_gpu_hardware_at(home).has_nvidia);
    assert_string_equal(rf_gpu_hardware_at(home).other_vendor, "AMD");

    size_t vram_bytes;
    put("bus/pci/devices/0000:03:00.0", "device", "0x1586\n");
    assert_false(rf_amd_free_vram_at(home, 0x1586, &vram_bytes));
    put("bus/pci/devices/0000:03:00.0", "mem_info_vram_total", "103079215104\n");
    put("bus/pci/devices/0000:03:00.0", "mem_info_vram_used", "1073741824\n");
    assert_false(rf_amd_free_vram_at(home, 0x744c, &vram_bytes));
    assert_true(rf_amd_free_vram_at(home, 0x1586, &vram_bytes) && vram_bytes == (size_t)95 << 30);

    assert_true(rf_may_have_gpu_at(home)); /* nothing says that it is Linux */
    put("../proc", "self", "");
    assert_false(rf_may_have_gpu_at(home));
    put("../dev/dri", "renderD128", "");
    assert_true(rf_may_have_gpu_at(home));
}

#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_gets_the_best_that_fits),
        cmocka_unit_test(with_enough_ram_a_small_gpu_gets_a_mixture_of_experts),
        cmocka_unit_test(more_memory_never_brings_a_worse_model),
        cmocka_unit_test(a_display_counts_as_less_free_memory),
#ifndef _WIN32
        cmocka_unit_test(gpus_are_found_among_pci_devices),
#endif
        cmocka_unit_test(after_a_failed_download_the_next_file_is_proposed),
        cmocka_unit_test(one_core_gets_a_small_model),
        cmocka_unit_test(the_hottest_core_is_read_and_no_disk),
    };
    return cmocka_run_group_tests(tests, make_home, remove_home);
}
