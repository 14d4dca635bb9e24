#include "backend/backend.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "backend/vulkan/vulkan.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/size.h"
#include "os/gpus.h"
#include "os/sensors.h"

static rf_backend *open_cuda(rf_error *err)
{
#ifdef RF_HAVE_CUDA
    rf_backend *gpu = rf_cuda_open(err);
    if (gpu)
        gpu->drives_display = rf_gpu_drives_display();
    return gpu;
#else
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "this riffle was built without CUDA, as happens when the build finds no nvcc; install the CUDA "
                 "toolkit, 12 or later, and run make again, or use --device cpu");
    return NULL;
#endif
}

static rf_backend *open_vulkan(bool allows_software, rf_error *err)
{
#ifdef RF_HAVE_VULKAN
    return rf_vulkan_open((rf_vulkan_options){.allows_software = allows_software}, err);
#else
    (void)allows_software;
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "this riffle was built without Vulkan; install its headers and glslang, and run make again, or use "
                 "--device cpu");
    return NULL;
#endif
}

/* Loading Vulkan's drivers takes time and memory, so it is not tried where there can be no GPU. */
static rf_backend *open_any_gpu(rf_error *no_cuda, rf_error *no_vulkan)
{
    rf_backend *gpu = open_cuda(no_cuda);
    if (gpu)
        return gpu;
    rf_error_set(
        no_vulkan, RF_ERR_UNSUPPORTED,
        "there is no GPU's device in /dev; install its driver or pass it to the container, or use --device cpu");
    return rf_may_have_gpu_at("") ? open_vulkan(false, no_vulkan) : NULL;
}

/* Logs, once per process, why `auto` did not use CUDA. Logs nothing on a machine that has no GPU. */
static void explain_fallback(const rf_backend *vulkan, const rf_error *no_cuda, const rf_error *no_vulkan)
{
    static atomic_flag was_explained = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&was_explained))
        return;
    rf_gpu_hardware hardware = rf_gpu_hardware_at("");
    bool has_nvidia = no_cuda->code != RF_ERR_UNSUPPORTED || hardware.has_nvidia || rf_has_nvidia_driver();
    if (vulkan && has_nvidia)
        rf_log("using the %s through Vulkan, because CUDA cannot be used: %s", vulkan->device, no_cuda->message);
    else if (has_nvidia)
        rf_warn("running on the CPU, because the GPU cannot be used. With CUDA: %s. With Vulkan: %s", no_cuda->message,
                no_vulkan->message);
    else if (!vulkan && (no_vulkan->code != RF_ERR_UNSUPPORTED || hardware.other_vendor))
        rf_warn("running on the CPU, because the GPU cannot be used: %s", no_vulkan->message);
}

rf_backend *rf_backend_open(rf_device device, int n_threads, rf_error *err)
{
    if (device == RF_DEVICE_CUDA)
        return open_cuda(err);
    if (device == RF_DEVICE_VULKAN)
        return open_vulkan(true, err);
    rf_error no_cuda, no_vulkan;
    rf_backend *gpu = device == RF_DEVICE_AUTO ? open_any_gpu(&no_cuda, &no_vulkan) : NULL;
    if (device == RF_DEVICE_AUTO && (!gpu || strcmp(gpu->name, "cuda") != 0))
        explain_fallback(gpu, &no_cuda, &no_vulkan);
    return gpu ? gpu : rf_cpu_open(n_threads, NULL, err);
}

static void list_cuda_gpus(rf_buf *out)
{
    rf_error problem;
    rf_backend *best = open_cuda(&problem);
    if (!best) {
        rf_buf_printf(out, "cuda: none, because %s\n", problem.message);
        return;
    }
    for (int i = 0; i < RF_MAX(best->n_gpus, 1); i++) {
        rf_backend *gpu = i == best->gpu_index ? best : best->open_gpu(i, &problem);
        if (gpu)
            rf_buf_printf(out, "cuda%d: %s (%s free)\n", i, gpu->device,
                          rf_size_describe(gpu->available_bytes(gpu)).text);
        else
            rf_buf_printf(out, "cuda%d: cannot be used: %s\n", i, problem.message);
        if (gpu && gpu != best)
            gpu->close(gpu);
    }
    best->close(best);
}

static void list_vulkan_devices(rf_buf *out)
{
    rf_error problem;
#ifdef RF_HAVE_VULKAN
    if (rf_vulkan_list(out, &problem))
        return;
#else
    open_vulkan(true, &problem);
#endif
    rf_buf_printf(out, "vulkan: none, because %s\n", problem.message);
}

bool rf_backend_list_devices(rf_buf *out, rf_error *err)
{
    list_cuda_gpus(out);
    list_vulkan_devices(out);
    rf_backend *cpu = rf_cpu_open(0, NULL, err);
    if (!cpu)
        return false;
    rf_buf_printf(out, "cpu: %s (%s free)\n", cpu->device, rf_size_describe(cpu->available_bytes(cpu)).text);
    cpu->close(cpu);
    return rf_buf_check(out, err);
}

void rf_backend_set_cache_dir(const char *path)
{
#ifdef RF_HAVE_VULKAN
    rf_vulkan_set_cache_dir(path);
#else
    (void)path;
#endif
}

void *rf_backend_alloc_array(rf_backend *be, size_t n_items, size_t item_bytes, rf_error *err)
{
    if (be->alloc_array)
        return be->alloc_array(be, n_items, item_bytes, err);
    return be->alloc(be, RF_MAX(n_items * item_bytes, 1), err);
}

void rf_backend_enable_approximations(rf_backend *be, rf_approximations wanted)
{
    if (be->enable_approximations)
        be->enable_approximations(be, wanted);
    bool is_int8 = be->approximations.precision == RF_PRECISION_INT8;
    if (wanted.precision == RF_PRECISION_INT8 && !is_int8)
        rf_warn("8-bit prefill needs CUDA; going on without it");
    if (wanted.sparse && !be->approximations.sparse)
        rf_warn("--prefill-sparse needs CUDA; going on with dense attention");
    size_t used = strlen(be->layout);
    if (is_int8 || be->approximations.sparse)
        snprintf(be->layout + used, sizeof be->layout - used, "-%d-%g", is_int8, be->approximations.sparse);
}
