/* pipelines.c: compute pipelines, made on first use, and the file that keeps their compiled code between runs. */
#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "backend/vulkan/device.h"
#include "backend/vulkan/vulkan.h"
#include "base/log.h"
#include "os/file.h"

enum { N_BUCKETS = 512, MAX_GROUPS = 65535, MAX_FILE_BYTES = 256 << 20 };

typedef struct pipeline {
    rf_vk_kernel kernel;
    VkPipeline handle;
    struct pipeline *next;
} pipeline;

struct rf_vk_pipelines {
    VkPipelineLayout layout;
    VkPipelineCache cache;
    pipeline *buckets[N_BUCKETS];
    bool is_kept, has_unsaved;
};

/* The file */

static rf_path cache_dir;

void rf_vulkan_set_cache_dir(const char *path)
{
    if (!rf_path_format(&cache_dir, &(rf_error){0}, "%s/vulkan", path))
        cache_dir.text[0] = '\0';
}

/* The name is a hash of all that the code, and the comparison with the CPU, depend on. */
static bool find_file(const rf_vk *vk, rf_path *path)
{
    const VkPhysicalDeviceProperties *properties = &vk->physical.properties;
    uint64_t hash = XXH3_64bits_withSeed(properties->pipelineCacheUUID, VK_UUID_SIZE, properties->driverVersion);
    enum { FILE_VERSION = 1 }; /* in the name, so that releases never meet each other's files */
    uint32_t device[] = {FILE_VERSION, properties->vendorID, properties->deviceID, vk->physical.has_integer_dot,
                         vk->physical.has_coopmat};
    hash = XXH3_64bits_withSeed(device, sizeof device, hash);
    for (const rf_vk_shader *const *shader = rf_vk_shaders; *shader; shader++)
        hash = XXH3_64bits_withSeed((*shader)->words, (*shader)->n_bytes, hash);
    return *cache_dir.text && rf_path_format(path, &(rf_error){0}, "%s/%016" PRIx64 ".pipelines", cache_dir.text, hash);
}

/* The file is a checksum and then the driver's data, since a driver may crash on data that is damaged. */
static rf_str read_file(const rf_vk *vk, rf_buf *file)
{
    rf_path path;
    uint64_t checksum;
    if (!find_file(vk, &path) || !rf_is_file(path.text) || !rf_file_read(path.text, file, &(rf_error){0}) ||
        file->n <= sizeof checksum)
        return (rf_str){0};
    const char *bytes = rf_buf_str(file).p;
    memcpy(&checksum, bytes, sizeof checksum);
    rf_str data = {bytes + sizeof checksum, file->n - sizeof checksum};
    return XXH3_64bits(data.p, data.n) == checksum ? data : (rf_str){0};
}

void rf_vk_save_pipelines(rf_vk *vk)
{
    struct rf_vk_pipelines *all = vk->pipelines;
    rf_path path;
    size_t n_bytes = 0;
    if (!all->is_kept || !all->has_unsaved || vk->be.is_lost || !find_file(vk, &path) ||
        vk->api.vkGetPipelineCacheData(vk->device, all->cache, &n_bytes, NULL) != VK_SUCCESS)
        return;
    all->has_unsaved = false;
    rf_error problem;
    char *data = rf_alloc(n_bytes, 1, &problem);
    if (data && vk->api.vkGetPipelineCacheData(vk->device, all->cache, &n_bytes, data) == VK_SUCCESS) {
        uint64_t checksum = XXH3_64bits(data, n_bytes);
        rf_str parts[] = {{(const char *)&checksum, sizeof checksum}, {data, n_bytes}};
        all->is_kept = rf_folder_make(cache_dir.text, 0700, &problem) &&
                       rf_file_replace(path.text, parts, RF_COUNT(parts), &problem);
        if (!all->is_kept)
            rf_warn("the GPU's shaders will be compiled again at the next start: %s", problem.message);
    }
    free(data);
}

void rf_vk_keep_pipelines(rf_vk *vk)
{
    vk->pipelines->is_kept = true;
    rf_vk_save_pipelines(vk);
}

bool rf_vk_open_pipelines(rf_vk *vk, bool *were_saved)
{
    struct rf_vk_pipelines *all = vk->pipelines = rf_alloc(1, sizeof *all, &vk->error);
    if (!all)
        return false;
    rf_buf file = {.max_bytes = MAX_FILE_BYTES};
    rf_str data = read_file(vk, &file);
    VkPipelineCacheCreateInfo cache = {VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, .initialDataSize = data.n,
                                       .pInitialData = data.p};
    *were_saved = data.n > 0 && vk->api.vkCreatePipelineCache(vk->device, &cache, NULL, &all->cache) == VK_SUCCESS;
    cache.initialDataSize = 0;
    if (!*were_saved)
        rf_vk_check(vk, vk->api.vkCreatePipelineCache(vk->device, &cache, NULL, &all->cache), "starting");
    rf_buf_free(&file);
    VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, RF_VK_PUSH_BYTES};
    VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &range};
    rf_vk_check(vk, vk->api.vkCreatePipelineLayout(vk->device, &layout, NULL, &all->layout), "starting");
    return rf_vk_ok(vk);
}

void rf_vk_close_pipelines(rf_vk *vk)
{
    struct rf_vk_pipelines *all = vk->pipelines;
    if (!all)
        return;
    rf_vk_save_pipelines(vk);
    for (int i = 0; i < N_BUCKETS; i++)
        for (pipeline *p = all->buckets[i], *next; p; p = next) {
            next = p->next;
            vk->api.vkDestroyPipeline(vk->device, p->handle, NULL);
            free(p);
        }
    vk->api.vkDestroyPipelineLayout(vk->device, all->layout, NULL);
    vk->api.vkDestroyPipelineCache(vk->device, all->cache, NULL);
    free(all);
}

/* Pipelines */

static VkResult compile(rf_vk *vk, const rf_vk_kernel *kernel, VkPipeline *handle)
{
    uint32_t values[RF_COUNT(kernel->constants) + 1]; /* the last is HIDES_UNIFORM_ADDRESSES, in common.glsl */
    memcpy(values, kernel->constants, sizeof kernel->constants);
    values[RF_COUNT(values) - 1] = vk->physical.kind == RF_VK_SOFTWARE;
    VkSpecializationMapEntry entries[RF_COUNT(values)];
    for (uint32_t i = 0; i < RF_COUNT(entries); i++)
        entries[i] = (VkSpecializationMapEntry){i, i * (uint32_t)sizeof(uint32_t), sizeof(uint32_t)};
    VkSpecializationInfo constants = {RF_COUNT(entries), entries, sizeof values, values};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL, RF_VK_COOPMAT_LANES};
    VkPipelineShaderStageCreateInfo stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main",
                                             .pSpecializationInfo = &constants};
    if (kernel->shader->uses_coopmat) {
        stage.pNext = &lanes;
        stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    VkShaderModuleCreateInfo module = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = kernel->shader->n_bytes,
                                       .pCode = kernel->shader->words};
    VkResult result = vk->api.vkCreateShaderModule(vk->device, &module, NULL, &stage.module);
    if (result != VK_SUCCESS)
        return result;
    VkComputePipelineCreateInfo info = {VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .stage = stage,
                                        .layout = vk->pipelines->layout};
    result = vk->api.vkCreateComputePipelines(vk->device, vk->pipelines->cache, 1, &info, NULL, handle);
    vk->api.vkDestroyShaderModule(vk->device, stage.module, NULL);
    return result;
}

static const pipeline *find_pipeline(rf_vk *vk, const rf_vk_kernel *kernel)
{
    uint64_t hash = XXH3_64bits_withSeed(kernel->constants, sizeof kernel->constants, (uintptr_t)kernel->shader);
    pipeline **bucket = &vk->pipelines->buckets[hash % N_BUCKETS];
    for (const pipeline *p = *bucket; p; p = p->next)
        if (p->kernel.shader == kernel->shader &&
            memcmp(p->kernel.constants, kernel->constants, sizeof kernel->constants) == 0)
            return p;

    char doing[64];
    snprintf(doing, sizeof doing, "compiling the shader %s", kernel->shader->name);
    pipeline *made = rf_alloc(1, sizeof *made, &vk->error);
    if (!made || !rf_vk_check(vk, compile(vk, kernel, &made->handle), doing)) {
        free(made);
        return NULL;
    }
    made->kernel = *kernel;
    made->next = *bucket;
    vk->pipelines->has_unsaved = true;
    return *bucket = made;
}

void rf_vk_dispatch(rf_vk *vk, rf_vk_kernel kernel, rf_vk_grid grid, const void *params, size_t params_bytes)
{
    uint32_t push[RF_VK_PUSH_BYTES / sizeof(uint32_t)] = {0}, *first_z = &push[RF_COUNT(push) - 1];
    assert(params_bytes < sizeof push);
    const pipeline *p = rf_vk_ok(vk) && grid.x && grid.y && grid.z ? find_pipeline(vk, &kernel) : NULL;
    if (!p)
        return;
    memcpy(push, params, params_bytes);
    uint32_t n_parts = 1 + (uint32_t)(grid.flop / vk->submit_flop);
    uint32_t part_z = RF_MIN(RF_CEIL_DIV(grid.z, n_parts), MAX_GROUPS);
    for (; *first_z < grid.z; *first_z += part_z) {
        uint32_t n_z = RF_MIN(part_z, grid.z - *first_z);
        VkCommandBuffer commands = rf_vk_record(vk, grid.flop * n_z / grid.z);
        if (!commands)
            return;
        vk->api.vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, p->handle);
        vk->api.vkCmdPushConstants(commands, vk->pipelines->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof push, push);
        vk->api.vkCmdDispatch(commands, grid.x, grid.y, n_z);
    }
}
