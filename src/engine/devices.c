#include "engine/devices.h"

#include "base/log.h"
#include "base/macros.h"
#include "engine/memory_plan.h"

#define MIN_FREE_BYTES (2 * RF_GIB) /* a further GPU with less is not worth using */

static rf_backend *open_sibling(const rf_backend *be, int index, rf_error *err)
{
    rf_backend *sibling = be->open_gpu(index, err);
    if (sibling)
        sibling->drives_display = be->drives_display;
    return sibling;
}

static bool choose_main_gpu(rf_devices *devices, int index, rf_error *err)
{
    rf_backend *be = devices->all[0];
    int n_gpus = RF_MAX(be->n_gpus, 1);
    if (index >= n_gpus)
        return rf_fail(err, RF_ERR_INPUT, "--main-gpu %d names no GPU; this machine has %d, numbered from 0", index,
                       n_gpus);
    if (index == be->gpu_index)
        return true;
    rf_backend *chosen = open_sibling(be, index, err);
    if (!chosen)
        return rf_fail_in(err, "--main-gpu %d", index);
    be->close(be);
    devices->all[0] = chosen;
    return true;
}

static void add_gpu(rf_devices *devices, int index)
{
    rf_error why;
    rf_backend *gpu = open_sibling(devices->all[0], index, &why);
    if (!gpu) {
        rf_warn("going on without GPU %d: %s", index, why.message);
        return;
    }
    size_t free_bytes = gpu->available_bytes(gpu);
    if (free_bytes < MIN_FREE_BYTES || gpu->shares_host_memory || strcmp(gpu->layout, devices->all[0]->layout) != 0) {
        gpu->close(gpu);
        return;
    }
    int at = devices->n++;
    for (; at > 1 && devices->all[at - 1]->available_bytes(devices->all[at - 1]) < free_bytes; at--)
        devices->all[at] = devices->all[at - 1];
    devices->all[at] = gpu;
}

bool rf_devices_open(rf_devices *devices, rf_backend *be, const rf_engine_config *config, rf_error *err)
{
    *devices = (rf_devices){{be}, .n = 1};
    if (be->on_gpu && config->main_gpu && !choose_main_gpu(devices, config->main_gpu - 1, err))
        return false;
    be = devices->all[0];
    for (int index = 0; config->split_mode != RF_SPLIT_NONE && index < RF_MIN(be->n_gpus, RF_MAX_GPUS); index++)
        if (index != be->gpu_index && devices->n < RF_MAX_GPUS)
            add_gpu(devices, index);
    for (int i = 0; i < devices->n; i++)
        rf_backend_enable_approximations(devices->all[i], config->approximations);
    if (be->on_gpu)
        devices->host = rf_cpu_open(config->n_threads, NULL, err);
    return !be->on_gpu || devices->host;
}

bool rf_devices_open_configured(rf_devices *devices, const rf_engine_config *config, rf_error *err)
{
    *devices = (rf_devices){0};
    rf_backend *be = rf_backend_open(config->device, config->n_threads, err);
    return be && rf_devices_open(devices, be, config, err);
}

void rf_devices_close(rf_devices *devices)
{
    for (int i = 0; i < devices->n; i++)
        devices->all[i]->close(devices->all[i]);
    if (devices->host)
        devices->host->close(devices->host);
    *devices = (rf_devices){0};
}

bool rf_has_shares(const rf_placement_config *config)
{
    for (int i = 0; i < RF_MAX_GPUS; i++)
        if (config->shares[i] > 0)
            return true;
    return false;
}

bool rf_may_use_gpu(const rf_placement_config *config, const rf_backend *be)
{
    return !rf_has_shares(config) || (be->gpu_index < RF_MAX_GPUS && config->shares[be->gpu_index] > 0);
}

int rf_choose_scorer_device(const rf_devices *devices, const rf_engine_config *config, size_t scorer_bytes)
{
    for (int i = devices->n - 1; i > 0; i--) {
        rf_backend *be = devices->all[i];
        rf_memory_needs needs = {true, be->drives_display, be->available_bytes(be), .cap_bytes = config->vram_bytes};
        size_t n_bytes = scorer_bytes + RF_REMOTE_WINDOW_BYTES + RF_DRIVER_BYTES;
        if (rf_may_use_gpu(&config->placement, be) && n_bytes <= rf_memory_limit(&needs))
            return i;
    }
    return 0;
}

int rf_devices_find(const rf_devices *devices, const rf_backend *be)
{
    int index = 0;
    while (devices->all[index] != be)
        index++;
    return index;
}

rf_backend *rf_devices_lost(const rf_devices *devices)
{
    for (int i = 0; i < devices->n; i++)
        if (devices->all[i]->is_lost)
            return devices->all[i];
    return NULL;
}
