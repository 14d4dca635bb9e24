/* vulkan.c: the Vulkan back end's table: choosing and opening a device, and the beginning and end of a step. */
#include "backend/vulkan/vulkan.h"

#include <stdio.h>

#include "backend/vulkan/device.h"
#include "base/log.h"
#include "base/size.h"
#include "os/machine.h"
#include "os/pool.h"

RF_VK_SHADER(matmul_coopmat);

enum { MAX_HOST_THREADS = 8, LARGE_TILE_BYTES = 42 << 10 };

/* Steps */

static uint32_t count_pages(const rf_batch_span *span)
{
    return span->pages ? RF_CEIL_DIV(span->position + span->n_rows, RF_PAGE_TOKENS) : 0;
}

static void fill_rows(uint32_t (*rows)[1 + RF_ROPE_AXES], const rf_vk_step *step)
{
    for (uint32_t row = 0; row < step->n_rows; row++)
        rows[row][0] = RF_VK_NONE;
    for (uint32_t i = 0; i < step->n_spans; i++) {
        const rf_batch_span *span = &step->host_spans[i];
        for (int t = 0; t < span->n_rows; t++) {
            rows[span->first_row + t][0] = i;
            for (int axis = 0; axis < RF_ROPE_AXES; axis++)
                rows[span->first_row + t][1 + axis] = rf_rope_position(span, span->position + t, axis);
        }
    }
}

/* Uploads the step's tables in one copy: the spans, the rows, and then every page table. */
static void begin(rf_backend *be, const rf_batch_span *spans, int n_spans)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_step *step = &vk->step;
    *step = (rf_vk_step){spans, .n_spans = n_spans};
    size_t n_groups = n_spans ? 1 + spans[0].n_sliding_groups : 0, n_page_ids = 0, bytes = 0;
    for (const rf_batch_span *span = spans; span < spans + n_spans; span++) {
        step->n_rows = span->first_row + span->n_rows;
        step->longest_span = RF_MAX(step->longest_span, (uint32_t)span->n_rows);
        step->n_pages = RF_MAX(step->n_pages, count_pages(span));
        n_page_ids += n_groups * count_pages(span);
    }
    rf_vk_bump(&bytes, n_groups * n_spans * sizeof(struct rf_vk_span));
    size_t rows_at = rf_vk_bump(&bytes, (size_t)step->n_rows * (1 + RF_ROPE_AXES) * sizeof(uint32_t));
    size_t at = rf_vk_bump(&bytes, n_page_ids * sizeof(int32_t));
    void *tables = n_spans ? rf_vk_scratch(vk, RF_VK_STEP_TABLES, bytes) : NULL;
    char *host = tables ? rf_alloc(1, bytes, &vk->error) : NULL;
    if (!host)
        return;

    step->spans = rf_vk_address_of(vk, tables);
    step->rows = step->spans + rows_at;
    fill_rows((void *)(host + rows_at), step);
    struct rf_vk_span *next = (struct rf_vk_span *)host;
    for (size_t group = 0; group < n_groups; group++)
        for (const rf_batch_span *span = spans; span < spans + n_spans; span++) {
            *next++ = (struct rf_vk_span){step->spans + at, rf_vk_address_of(vk, span->recurrent),
                                          span->first_row,  span->n_rows,
                                          span->position,   span->n_probe_rows};
            for (uint32_t page = 0; page < count_pages(span); page++, at += sizeof(int32_t))
                *(int32_t *)(host + at) = rf_page_id(span, (int)group, page * RF_PAGE_TOKENS);
        }
    be->upload(be, tables, host, bytes);
    free(host);
}

static bool finish(rf_backend *be, rf_error *err)
{
    rf_vk *vk = rf_vk_of(be);
    vk->step = (rf_vk_step){0};
    rf_vk_finish_prefetch(vk);
    rf_vk_wait(vk);
    if (rf_vk_ok(vk))
        return true;
    *err = vk->error;
    if (!be->is_lost)
        vk->error.code = RF_OK;
    return false;
}

/* Opening one device */

static void close_device(rf_backend *be)
{
    rf_vk *vk = rf_vk_of(be);
    if (vk->device) {
        vk->api.vkDeviceWaitIdle(vk->device);
        rf_vk_close_prefetch(vk);
        rf_vk_close_queue(vk);
        rf_vk_close_pipelines(vk);
        rf_vk_close_memory(vk);
        vk->api.vkDestroyDevice(vk->device, NULL);
    }
    rf_vk_api_close(&vk->api);
    rf_pool_free(vk->pool);
    free(vk);
}

/* Leaves only the optional features that will be used. */
static void choose_features(rf_vk_physical *physical, rf_vulkan_options options)
{
    if (options.is_plain || !(physical->has_fast_integer_dot || options.forces_integer_dot))
        physical->has_integer_dot = false;
    if (options.is_plain || options.avoids_coopmat || !rf_vk_matmul_coopmat_shader.n_bytes ||
        physical->kind == RF_VK_SOFTWARE)
        physical->has_coopmat = false;
}

/* A software rasteriser gets few and small pipelines, as it spends its time compiling them. */
void rf_vk_choose_sizes(rf_vk *vk, rf_vk_kind kind)
{
    static const rf_vk_tile plain[] = {{32, 64, 2, 0, 0}, {64, 64, 2, 0, 0}, {128, 64, 2, 0, 0}};
    static const rf_vk_tile coopmat[] = {{32, 64, 2, 1, 4}, {64, 128, 1, 1, 4}, {128, 128, 2, 2, 2}};
    bool has_coopmat = vk->physical.has_coopmat, is_software = kind == RF_VK_SOFTWARE;
    for (size_t i = 0; i < RF_COUNT(vk->tiles); i++)
        vk->tiles[i] = (has_coopmat ? coopmat : plain)[is_software ? 0 : i];
    /* On AMD, the largest tile's sums do not stay in registers. */
    const VkPhysicalDeviceProperties *gpu = &vk->physical.properties;
    if (has_coopmat && (gpu->vendorID != RF_VK_NVIDIA || gpu->limits.maxComputeSharedMemorySize < LARGE_TILE_BYTES))
        vk->tiles[2] = vk->tiles[1];
    vk->attend_batch = is_software ? 2 : 8;
    vk->gemv_rows = is_software ? 1 : 8;
    vk->gemv_slices = is_software ? 4 : 32;
    vk->be.prefill_rows = has_coopmat ? 2048 : 512;
    vk->max_submit_flop = (has_coopmat ? 2e11 : 4e10) * (kind == RF_VK_DISCRETE ? 5 : 1);
}

static rf_backend *open_gpu(int index, rf_error *err);

static void fill_table(rf_vk *vk)
{
    rf_backend *be = &vk->be;
    const rf_vk_physical *physical = &vk->physical;
    be->name = "vulkan";
    be->on_gpu = true;
    be->shares_host_memory = physical->kind != RF_VK_DISCRETE;
    be->drives_display = true; /* it may, and Vulkan does not say */
    snprintf(be->device, sizeof be->device, "%.127s", physical->properties.deviceName);
    strcpy(be->layout, "vulkan-1");
    be->close = close_device;
    be->open_gpu = open_gpu;
    be->begin = begin;
    be->finish = finish;
    rf_vk_add_memory(be);
    rf_vk_add_copies(be);
    rf_vk_add_weights(be);
    rf_vk_add_linear(be);
    rf_vk_add_experts(be);
    rf_vk_add_attention(be);
    rf_vk_add_delta_net(be);
    rf_vk_add_rows(be);
}

static bool start(rf_vk *vk, int index, rf_vulkan_options options)
{
    rf_vk_physical devices[RF_VK_MAX_DEVICES];
    int n_devices = rf_vk_api_open(&vk->api, &vk->error) ? rf_vk_find_devices(&vk->api, devices) : -1;
    if (n_devices < 0)
        return false;
    if (index < 0 || index >= n_devices || devices[index].lacks)
        return rf_fail(&vk->error, RF_ERR_INPUT, "there is no usable Vulkan device %d; see --list-devices", index);
    vk->physical = devices[index];
    vk->be.gpu_index = index;
    for (int i = 0; i < n_devices; i++) /* a model is not split between kinds */
        vk->be.n_gpus += !devices[i].lacks && devices[i].kind <= vk->physical.kind;
    choose_features(&vk->physical, options);
    rf_vk_choose_sizes(vk, vk->physical.kind);
    fill_table(vk);

    bool was_saved = false;
    vk->pool = rf_pool_new(RF_MIN(rf_machine_cores(), MAX_HOST_THREADS), &vk->error);
    if (!vk->pool || !rf_vk_create_device(&vk->api, &vk->physical, &vk->device, &vk->error) || !rf_vk_open_memory(vk) ||
        !rf_vk_open_queue(vk) || !rf_vk_open_prefetch(vk) || !rf_vk_open_pipelines(vk, &was_saved) ||
        !rf_vk_load_codebooks(vk))
        return false;
    if (options.skips_check)
        return true;
    rf_error problem;
    vk->was_checked = !was_saved;
    if (vk->was_checked && !rf_vk_agrees_with_cpu(&vk->be, &problem)) {
        vk->error = problem;
        return false;
    }
    rf_vk_keep_pipelines(vk);
    return true;
}

/* If the optional features are what failed, the device is opened again without them. */
static rf_backend *open_device(int index, rf_vulkan_options options, rf_error *err)
{
    for (;; options.is_plain = true) {
        rf_vk *vk = rf_alloc(1, sizeof *vk, err);
        if (!vk || start(vk, index, options))
            return (rf_backend *)vk;
        *err = vk->error;
        bool has_features = vk->physical.has_integer_dot || vk->physical.has_coopmat;
        close_device(&vk->be);
        if (!has_features || err->code != RF_ERR_DEVICE)
            return NULL;
        rf_warn("trying the GPU again with its plain shaders, which are slower: %s", err->message);
    }
}

static rf_backend *open_gpu(int index, rf_error *err)
{
    return open_device(index, (rf_vulkan_options){0}, err);
}

/* Choosing a device */

/* Fills `order` with the devices to try, best first, and returns their number. With none, `err` says why. */
static int rank_devices(const rf_vk_api *api, bool allows_software, int *order, rf_error *err)
{
    rf_vk_physical devices[RF_VK_MAX_DEVICES];
    size_t free_bytes[RF_VK_MAX_DEVICES];
    int n_devices = rf_vk_find_devices(api, devices), n = 0;
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "Vulkan finds no GPU; install the GPU's driver (mesa-vulkan-drivers for AMD and Intel on Debian and "
                 "Ubuntu), on Linux join the group render, or use --device cpu");
    for (int i = 0; i < n_devices; i++) {
        if (devices[i].kind == RF_VK_SOFTWARE && (!allows_software || n > 0))
            continue;
        if (devices[i].lacks) {
            rf_error_set(err, RF_ERR_DEVICE, "the %s lacks %s; update its driver, or use --device cpu",
                         devices[i].properties.deviceName, devices[i].lacks);
            continue;
        }
        free_bytes[i] = rf_vk_free_bytes(api, &devices[i], 0);
        int at = n++;
        for (; at > 0 && devices[order[at - 1]].kind == devices[i].kind && free_bytes[order[at - 1]] < free_bytes[i];
             at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    return n;
}

rf_backend *rf_vulkan_open(rf_vulkan_options options, rf_error *err)
{
    rf_vk_api api;
    int order[RF_VK_MAX_DEVICES];
    int n = rf_vk_api_open(&api, err) ? rank_devices(&api, options.allows_software, order, err) : 0;
    rf_backend *be = NULL;
    for (int i = 0; i < n && !be; i++) {
        if (i > 0)
            rf_warn("trying the next GPU: %s", err->message);
        be = open_device(order[i], options, err);
    }
    rf_vk_api_close(&api);
    return be;
}

static void describe_device(rf_buf *out, const rf_vk_api *api, rf_vk_physical device)
{
    static const char *const kinds[] = {"", ", shares host memory", ", software: used only with --device vulkan"};
    if (device.lacks) {
        rf_buf_printf(out, "cannot be used: it lacks %s", device.lacks);
        return;
    }
    rf_buf_printf(out, "%s free%s", rf_size_describe(rf_vk_free_bytes(api, &device, 0)).text, kinds[device.kind]);
    if (device.has_fast_integer_dot)
        rf_buf_printf(out, ", integer dot products");
    if (device.has_coopmat)
        rf_buf_printf(out, ", cooperative matrices%s",
                      rf_vk_matmul_coopmat_shader.n_bytes ? "" : " that this build cannot use; see docs/install.md");
}

bool rf_vulkan_list(rf_buf *out, rf_error *err)
{
    rf_vk_api api;
    rf_vk_physical devices[RF_VK_MAX_DEVICES];
    if (!rf_vk_api_open(&api, err))
        return false;
    int n_devices = rf_vk_find_devices(&api, devices);
    for (int i = 0; i < n_devices; i++) {
        rf_buf_printf(out, "vulkan%d: %s (", i, devices[i].properties.deviceName);
        describe_device(out, &api, devices[i]);
        rf_buf_printf(out, ")\n");
    }
    rf_vk_api_close(&api);
    return n_devices || rf_fail(err, RF_ERR_UNSUPPORTED,
                                "Vulkan finds no device; install the GPU's driver, and on Linux join the group render");
}
