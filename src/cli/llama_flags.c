#include "cli/llama_flags.h"

#include "base/macros.h"
#include "chat/named_templates.h"
#include "cli/constraint.h"
#include "os/exec.h"

/* Adds the items of `text` that lie between separators, except for empty ones and comments. */
static bool add_items(rf_config *config, rf_words *list, const char *text, const char *separators, rf_error *err)
{
    for (const char *at = text; at && *at; at += strspn(at, separators)) {
        size_t n_bytes = strcspn(at, separators);
        rf_str item = rf_str_trim((rf_str){at, n_bytes});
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

bool rf_config_apply_llama_flags(rf_config *config, rf_error *err)
{
    return read_key_file(config, err) && add_items(config, &config->origins, config->cors_origins, ",", err) &&
           apply_hub_settings(config, err);
}

bool rf_config_apply_model_flags(rf_config *config, rf_error *err)
{
    return apply_hf_file(config, err) && apply_template(&config->engine, err);
}
