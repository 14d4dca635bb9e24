/* config_finish.c: completes and checks the settings that depend on more than one option. */
#include "base/document.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/white_space.h"
#include "cli/constraint.h"
#include "cli/llama_flags.h"
#include "cli/settings.h"
#include "os/env.h"
#include "os/file.h"
#include "tune/recommend.h"

enum { MAX_API_KEYS = 1024 }; /* each takes milliseconds at the start, and every request is compared with all */

bool rf_xdg_path(rf_path *path, const char *variable, const char *usual, const char *inside)
{
    const char *base = getenv(variable), *home = rf_home_folder();
    rf_error too_long;
    if (base && rf_path_is_absolute(base))
        return rf_path_format(path, &too_long, "%s/%s", base, inside);
    return home && rf_path_format(path, &too_long, "%s/%s/%s", home, usual, inside);
}

static bool choose_cache_dir(rf_config *config, rf_error *err)
{
    rf_path path;
    if (!rf_xdg_path(&path, "XDG_CACHE_HOME", ".cache", "riffle"))
        return rf_fail(err, RF_ERR_INPUT, "HOME is not set, so there is no place for the cache; give --cache-dir");
    config->engine.cache_dir = rf_arena_copy(&config->arena, rf_cstr(path.text), err).p;
    return config->engine.cache_dir != NULL;
}

static bool find_upstream_key(rf_config *config, rf_error *err)
{
    const char **key = &config->engine.upstream.key;
    if (*key)
        return true;
    const char *path = config->upstream_key_file;
    rf_buf bytes = {.max_bytes = RF_MIB}, file = {0};
    bool ok = !path || (rf_file_read(path, &bytes, err) && rf_document_decode(&file, rf_buf_str(&bytes), path, err));
    rf_str text = path ? rf_buf_str(&file) : rf_cstr(getenv("RIFFLE_UPSTREAM_KEY"));
    if (ok)
        *key = rf_arena_copy(&config->arena, rf_trim_white_space(text), err).p;
    rf_buf_free(&bytes);
    rf_buf_free(&file);
    return *key != NULL;
}

static const char *first_offered(const rf_config *config)
{
    for (size_t i = 0; i < config->sections.n; i++)
        if (config->sections.items[i]->is_offered)
            return config->sections.items[i]->name;
    return NULL;
}

/* `serve` loads no model if it has an upstream, or if it only scores for other servers. Returns whether that is so. */
static bool drop_model(rf_config *config)
{
    const char **model = &config->engine.model;
    bool is_none = *model && strcmp(*model, "none") == 0;
    bool only_scores = is_none || (!*model && !config->models_dir && config->names_scorer && !first_offered(config));
    if (!config->upstreams.n && !only_scores)
        return false;
    if (*model && !is_none)
        rf_log("--model has no effect with --upstream; --upstream-model names the upstream's");
    *model = NULL;
    return true;
}

/* llama-server has one model, and flags that say what it is for. */
static bool assign_model_role(rf_config *config, rf_error *err)
{
    rf_engine_config *engine = &config->engine;
    rf_embedding_config *embedding = &engine->embedding;
    bool has_model = engine->model && strcmp(engine->model, "none") != 0;
    if (embedding->embedder.pooling == RF_POOLING_RANK) {
        embedding->embedder.pooling = RF_POOLING_AUTO;
        config->model_reranks = true;
    }
    if (config->model_reranks && !config->names_reranker) {
        engine->reranker = has_model ? engine->model : engine->reranker;
        engine->multilingual_reranker = has_model ? NULL : engine->multilingual_reranker;
        engine->model = "none";
        config->names_reranker = true;
    } else if (config->model_embeds && !config->model_reranks && !embedding->model) {
        if (!has_model)
            return rf_fail(err, RF_ERR_INPUT, "--embeddings needs a model; add --embedding-model MODEL");
        embedding->model = engine->model;
        if (!embedding->embedder.n_context)
            embedding->embedder.n_context = engine->n_context;
        engine->model = "none";
    }
    return true;
}

/* A server that only embeds or reranks loads no scoring model that the user has not named. */
static void drop_default_scorers(rf_config *config)
{
    rf_engine_config *engine = &config->engine;
    if (!config->is_modelless || config->upstreams.n || !(engine->embedding.model || config->model_reranks))
        return;
    if (!engine->plan.chosen)
        engine->drafter = NULL;
    if (!config->names_reranker)
        engine->reranker = NULL;
}

static bool take_dry_breakers(rf_config *config, rf_error *err)
{
    rf_words *breakers = &config->dry_breakers;
    for (size_t i = 0; i < breakers->n; i++) {
        if (i >= RF_MAX_DRY_BREAKERS || strlen(breakers->items[i]) > RF_MAX_DRY_BREAKER_BYTES)
            return rf_fail(err, RF_ERR_INPUT,
                           "give --dry-sequence-breaker at most %d times, with at most %d bytes each",
                           RF_MAX_DRY_BREAKERS, RF_MAX_DRY_BREAKER_BYTES);
        if (strcmp(breakers->items[i], "none") == 0)
            breakers->items[i] = ""; /* which matches nothing */
    }
    config->server.defaults.sampling.dry_breakers = breakers->items;
    config->server.defaults.sampling.n_dry_breakers = (int)breakers->n;
    return true;
}

bool rf_config_finish_model(rf_config *config, rf_error *err)
{
    if (!take_dry_breakers(config, err) || !rf_config_load_constraint(config, err) ||
        !rf_config_apply_model_flags(config, err))
        return false;
    json_t *variables = rf_defaults_variables(&config->server.defaults, err);
    bool ok = variables != NULL;
    json_decref(variables);
    return ok;
}

bool rf_config_finish(rf_config *config, unsigned command, rf_error *err)
{
    if (!rf_config_apply_llama_flags(config, err))
        return false;
    if (config->api_keys.n > MAX_API_KEYS)
        return rf_fail(err, RF_ERR_INPUT, "there are more than %d API keys; give fewer, or check them in a proxy",
                       MAX_API_KEYS);
    if (config->prefill_fp8)
        config->engine.approximations.precision = RF_PRECISION_INT8;
    config->server.api_keys = config->api_keys.items;
    config->server.n_api_keys = (int)config->api_keys.n;
    config->engine.upstream.n_client_keys = config->server.n_api_keys;
    config->server.origins = config->origins.items;
    config->server.n_origins = (int)config->origins.n;
    config->engine.upstream.urls = config->upstreams.items;
    config->engine.upstream.n_urls = (int)config->upstreams.n;
    if (config->upstreams.n && !find_upstream_key(config, err))
        return false;
    for (const rf_option *option = rf_options; option < rf_options + rf_n_options; option++) {
        if (!(option->commands & command) || option->kind != RF_OPT_TEXT)
            continue;
        const char *value = *(const char **)((char *)config + option->offset);
        if (value)
            continue;
        if (option->required & command)
            return rf_fail(err, RF_ERR_INPUT, "%.*s is missing; add %.*s %s", RF_STR_ARG(rf_option_name(option)),
                           RF_STR_ARG(rf_option_name(option)), option->value);
        if (option->offset == offsetof(rf_config, engine.cache_dir) && !choose_cache_dir(config, err))
            return false;
    }
    return true;
}

bool rf_config_settle_models(rf_config *config, unsigned command, rf_error *err)
{
    rf_config *general = rf_arena_alloc(&config->arena, 1, sizeof *general, err);
    if (!general || !rf_config_finish_model(config, err) || !assign_model_role(config, err))
        return false;
    config->is_modelless = command == RF_SERVE && drop_model(config);
    drop_default_scorers(config);
    if (!config->is_modelless && !config->engine.model)
        config->engine.model = first_offered(config);
    config->general = general;
    *general = *config;
    rf_recommendation_complete(&config->engine);
    return true;
}
