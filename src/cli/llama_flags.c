#include "cli/llama_flags.h"

#include <math.h>

#include "base/macros.h"
#include "base/white_space.h"
#include "chat/named_templates.h"
#include "cli/constraint.h"
#include "os/exec.h"

/* Adds the items of `text` that lie between separators, except for empty ones and comments. */
static bool add_items(rf_config *config, rf_words *list, const char *text, const char *separators, rf_error *err)
{
    for (const char *at = text; at && *at; at += strspn(at, separators)) {
        size_t n_bytes = strcspn(at, separators);
        rf_str item = rf_trim_white_space((rf_str){at, n_bytes});
        at += n_bytes;
        if (!item.n || *item.p == '#')
            continue;
        const char *copy = rf_arena_copy(&config->arena, item, err).p;
        if (!copy || !rf_array_push(list, copy, err))
            return false;
    }
    return true;
}

/* A file without keys must not leave the server open. */
static bool read_key_file(rf_config *config, rf_error *err)
{
    const char *lines = NULL;
    size_t n_before = config->api_keys.n;
    if (!rf_config_read_text(config, config->api_key_file, &lines, err) ||
        !add_items(config, &config->api_keys, lines, "\r\n", err))
        return false;
    if (config->api_key_file && config->api_keys.n == n_before)
        return rf_fail(err, RF_ERR_INPUT, "%s has no API key; write one on each line", config->api_key_file);
    return true;
}

/* OWNER/REPO:FILE is riffle's name for one file of a repository. */
static bool apply_hf_file(rf_config *config, rf_error *err)
{
    const char **model = &config->engine.model;
    if (!config->hf_file)
        return true;
    if (!*model)
        return rf_fail(err, RF_ERR_INPUT, "--hf-file needs a repository; add --hf-repo OWNER/REPO");
    rf_buf name = {0};
    rf_buf_printf(&name, "%.*s:%s", (int)strcspn(*model, ":"), *model, config->hf_file);
    *model = rf_buf_check(&name, err) ? rf_arena_copy(&config->arena, rf_buf_str(&name), err).p : NULL;
    rf_buf_free(&name);
    if (config->models.n)
        config->models.items[0] = *model;
    return *model != NULL;
}

static bool apply_template(rf_engine_config *engine, rf_error *err)
{
    if (!engine->template_source)
        return true;
    if (engine->template_file)
        return rf_fail(err, RF_ERR_INPUT, "give only one of --chat-template and --chat-template-file");
    engine->template_source = rf_named_template(engine->template_source, err);
    return engine->template_source || rf_fail_in(err, "--chat-template");
}

/* The hub's settings are Hugging Face's variables. No other thread runs yet. */
static bool apply_hub_settings(const rf_config *config, rf_error *err)
{
    if (config->is_offline && !rf_env_set("HF_HUB_OFFLINE", "1", err))
        return false;
    return !config->hf_token || rf_env_set("HF_TOKEN", config->hf_token, err);
}

/* Reads a whole number, or else gives INT32_MIN. */
static int32_t whole_number(const char *text)
{
    char *end;
    long long value = strtoll(text, &end, 10);
    return end == text || *end ? INT32_MIN : (int32_t)RF_MAX(RF_MIN(value, INT32_MAX - 1), INT32_MIN);
}

/* llama-server also spells auto as -1, and all as -2. */
static bool apply_gpu_layers(rf_placement_config *placement, const char *text, rf_error *err)
{
    int n_layers = -1;
    if (text && strcmp(text, "auto") != 0)
        n_layers = strcmp(text, "all") == 0 ? -2 : whole_number(text);
    if (n_layers < -2)
        return rf_fail(err, RF_ERR_INPUT, "--gpu-layers: \"%s\" is not allowed; give a number, all or auto", text);
    placement->has_gpu_layers = n_layers != -1;
    placement->n_gpu_layers = n_layers == -2 ? INT32_MAX : n_layers;
    return true;
}

static bool apply_tensor_split(rf_placement_config *placement, const char *text, rf_error *err)
{
    memset(placement->shares, 0, sizeof placement->shares);
    const char *at = text;
    for (int i = 0; at; i++) {
        char *end;
        float share = strtof(at, &end);
        if (i == RF_MAX_GPUS || end == at || !isfinite(share) || share < 0 || (*end && !strchr(",/", *end)))
            return rf_fail(err, RF_ERR_INPUT,
                           "--tensor-split: \"%s\" is not allowed; give a share for each of up to %d GPUs, such as 3,1",
                           text, RF_MAX_GPUS);
        placement->shares[i] = share;
        at = *end ? end + 1 : NULL;
    }
    return true;
}

static bool apply_main_gpu(rf_config *config, rf_error *err)
{
    int index = config->main_gpu ? whole_number(config->main_gpu) : -1;
    if (index < -1)
        return rf_fail(err, RF_ERR_INPUT, "--main-gpu: \"%s\" is not allowed; give a GPU's number, from 0",
                       config->main_gpu);
    config->engine.main_gpu = index + 1;
    return true;
}

bool rf_config_apply_llama_flags(rf_config *config, rf_error *err)
{
    return read_key_file(config, err) && add_items(config, &config->origins, config->cors_origins, ",", err) &&
           apply_hub_settings(config, err) && apply_main_gpu(config, err);
}

bool rf_config_apply_model_flags(rf_config *config, rf_error *err)
{
    rf_placement_config *placement = &config->engine.placement;
    return apply_hf_file(config, err) && apply_template(&config->engine, err) &&
           apply_gpu_layers(placement, config->gpu_layers, err) &&
           apply_tensor_split(placement, config->tensor_split, err);
}
