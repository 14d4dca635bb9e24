#include "server/dashboard/paths.h"

#include <stdio.h>

#include "base/macros.h"
#include "engine/memory_plan.h"

#define NO_GPU "no usable GPU was found; riffle --list-devices says why"

RF_PRINTF(3, 4) static json_t *path(const char *name, const char *state, const char *format, ...)
{
    char why[sizeof((rf_error *)0)->message];
    va_list args;
    va_start(args, format);
    vsnprintf(why, sizeof why, format, args);
    va_end(args);
    return json_pack("{s:s, s:s, s:o}", "name", name, "state", state, "why", rf_json_string(rf_cstr(why)));
}

static bool is_on_cuda(const rf_engine_status *status)
{
    return strcmp(status->backend, "cuda") == 0;
}

static json_t *gpu_path(const rf_engine_config *config, const rf_engine_status *status)
{
    if (is_on_cuda(status) || strcmp(status->backend, "vulkan") == 0)
        return path("GPU", "on", "%s", status->device);
    return path("GPU", "off", "%s", config->device == RF_DEVICE_CPU ? "turned off by --device cpu" : NO_GPU);
}

static json_t *cache_path(const rf_engine_config *config)
{
    const char *name = "Prefix cache";
    if (config->model)
        return path(name, "on", "a prefix that was seen before is not prefilled again");
    return path(name, "off", "left to the upstream; earlier turns are sent unchanged, so that its cache hits");
}

static json_t *disk_path(const rf_engine_config *config, const rf_engine_status *status)
{
    const char *name = "Disk cache";
    if (!config->cache_disk_bytes)
        return path(name, "off", "turned off by --cache-disk 0");
    if (status->disk_fails)
        return path(name, "failed", "cannot write in %s; the log has the cause", config->cache_dir);
    return path(name, "on", "up to %s of conversations survive a restart",
                rf_size_describe(config->cache_disk_bytes).text);
}

static json_t *compression_path(const rf_plan_config *plan)
{
    const char *name = "Compression";
    if (plan->mode == RF_COMPRESS_OFF)
        return path(name, "off", "turned off by --compress off; a request can still ask for it");
    if (plan->mode == RF_COMPRESS_ON)
        return path(name, "on", "for every long text, by --compress on");
    return path(name, "on", "if a prompt does not fit, or has %d new tokens and %g s can be saved", plan->min_tokens,
                plan->min_saving);
}

static json_t *speculation_path(const rf_engine_config *config, const rf_engine_status *status)
{
    const char *name = "Speculation";
    if (!config->model)
        return path(name, "off", "left to the upstream");
    if (!status->model)
        return path(name, "idle", "no model is loaded");
    if (config->speculation.mode == RF_SPECULATE_OFF)
        return path(name, "off", "turned off by --speculate off");
    return status->methods ? path(name, "on", "draft tokens are proposed, and the model verifies them")
                           : path(name, "failed", "no source of draft tokens could be loaded");
}

static json_t *signal_path(const char *name, rf_signal signal, const char *description, const rf_engine_status *status)
{
    const rf_error *problem = rf_planner_problem(status->planner, signal);
    if (problem)
        return path(name, "failed", "%s", problem->message);
    if (!(status->signals & RF_SIGNAL(signal)))
        return path(name, "off", "turned off by --%s none", rf_signal_name(signal));
    if (rf_planner_idle_signals(status->planner) & RF_SIGNAL(signal))
        return path(name, "idle", "slower than the prefill that it would save; naming a --drafter makes it run");
    return path(name, "on", "%s", description);
}

static json_t *int8_path(rf_precision wanted, rf_precision enabled)
{
    const char *name = "8-bit prefill";
    if (enabled == RF_PRECISION_AUTO)
        return path(name, "on", "for all but small models");
    if (enabled == RF_PRECISION_INT8)
        return path(name, "on", "for every model, by --prefill-precision int8");
    if (wanted == RF_PRECISION_INT8)
        return path(name, "failed", "--prefill-precision int8 needs a model on an NVIDIA GPU");
    return path(name, "off", wanted == RF_PRECISION_F16 ? "turned off by --prefill-precision f16" : "not for this GPU");
}

static json_t *sparse_path(bool is_wanted, bool is_enabled)
{
    const char *name = "Sparse prefill";
    if (is_enabled)
        return path(name, "on", "by --prefill-sparse: faster, but less exact");
    return is_wanted ? path(name, "failed", "--prefill-sparse needs a model on a GPU")
                     : path(name, "off", "less exact, so it is off unless you pass --prefill-sparse");
}

json_t *rf_fast_paths_json(const rf_service *service, const rf_engine_status *status)
{
    const rf_engine_config *config = status->config ? status->config : service->engine_config;
    bool is_local = config->model, generates = is_local || config->upstream.n_urls;
    json_t *list = json_array();
    if (is_local || !generates)
        list = rf_json_push(list, gpu_path(config, status));
    if (generates)
        list = rf_json_push(list, cache_path(config));
    if (is_local)
        list = rf_json_push(list, disk_path(config, status));
    if (generates)
        list = rf_json_push(list, compression_path(&config->plan));
    list = rf_json_push(list, signal_path("Scoring by words", RF_WORDS, "BM25 on the question's terms", status));
    list = rf_json_push(
        list, signal_path("Scoring by reranker", RF_RERANKER, "scores each passage against the question", status));
    list = rf_json_push(
        list, signal_path("Scoring by drafter", RF_DRAFTER, "uses the scoring model's attention weights", status));
    if (generates)
        list = rf_json_push(list, speculation_path(config, status));
    if (is_on_cuda(status) || config->approximations.precision == RF_PRECISION_INT8)
        list = rf_json_push(list, int8_path(config->approximations.precision, status->approximations.precision));
    if (is_on_cuda(status) || config->approximations.sparse)
        list = rf_json_push(list, sparse_path(config->approximations.sparse > 0, status->approximations.sparse > 0));
    return list;
}
