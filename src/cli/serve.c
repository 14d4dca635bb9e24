/* serve.c: `riffle serve` decides which models to offer, and starts the server. */
#include "base/log.h"
#include "cli/choose.h"
#include "cli/commands.h"
#include "cli/settings.h"
#include "hub/hub.h"

typedef struct {
    const rf_config *config;
    RF_ARRAY(rf_offer) offers;
    rf_downloaded found;
} model_list;

static rf_offer offer_of(const rf_config *settings)
{
    return (rf_offer){settings->server.alias, settings->engine, settings->server.defaults,
                      .keep_alive_s = settings->keep_alive_s, .tags = settings->server.tags};
}

static bool offer_named(model_list *m, const char *name, rf_error *err)
{
    rf_config settings = rf_settings_for_model(m->config, (rf_downloaded_model){.name = name}, !m->offers.n);
    rf_warn_if_too_large(&settings.engine);
    return rf_array_push(&m->offers, offer_of(&settings), err);
}

static bool is_at(const char *name, const char *path)
{
    rf_path own;
    rf_hub_options local = {RF_ROLE_ANY, .stays_local = true};
    return name && rf_hub_resolve_with(name, local, &own, &(rf_error){0}) && strcmp(own.text, path) == 0;
}

/* A scoring model is a small chat model, which riffle has downloaded for its own use. Embedding models and rerankers
 * are often made from chat models too, and keep their templates, so only the name tells them apart. */
static bool has_other_purpose(const rf_config *config, const rf_downloaded_model *model)
{
    const char *name = model->repository ? model->repository : rf_path_name(model->path);
    if (strcasestr(name, "embed") || strcasestr(name, "rerank") ||
        is_at(config->general->engine.drafter, model->path) || is_at(config->engine.embedding.model, model->path))
        return true;
    if (!model->repository)
        return false;
    const rf_catalog *catalog = rf_catalog_get();
    for (size_t i = 0; i < catalog->n; i++)
        if (strcmp(catalog->entries[i].drafter, model->name) == 0)
            return true;
    return rf_downloaded_matches(model, rf_option_find(RF_SERVE, RF_STR("--drafter"), &(rf_error){0})->initial);
}

static bool is_older_revision(const model_list *m, const rf_downloaded_model *model)
{
    for (const rf_downloaded_model *other = m->found.models.items; other < model; other++)
        if (!strcmp(other->name, model->name) && rf_str_equal(rf_cstr(other->gguf_path), rf_cstr(model->gguf_path)))
            return true;
    return false;
}

static bool offer_found(model_list *m, rf_error *err)
{
    for (size_t i = 0; i < m->found.models.n; i++) {
        const rf_downloaded_model *model = &m->found.models.items[i];
        if (is_older_revision(m, model) || has_other_purpose(m->config, model))
            continue;
        rf_config settings = rf_settings_for_model(m->config, *model, !m->offers.n);
        rf_offer offer = offer_of(&settings);
        offer.found_at = settings.engine.model == model->name ? model->path : NULL;
        offer.explains_absence = !model->repository;
        if (!rf_array_push(&m->offers, offer, err))
            return false;
    }
    return true;
}

/* The best model is served as it would be alone, whatever else happens to be downloaded. */
static bool offer_downloads(model_list *m, rf_error *err)
{
    rf_config best;
    if (!rf_choose_model(m->config, &best, err))
        return false;
    rf_offer offer = offer_of(&best);
    offer.engine.keeps_context = true;
    if (isnan(offer.keep_alive_s))
        offer.keep_alive_s = -1;
    return rf_array_push(&m->offers, offer, err) && rf_downloaded_add_cache(&m->found, err) && offer_found(m, err);
}

static bool list_models(model_list *m, rf_error *err)
{
    const rf_config *config = m->config;
    if (config->is_modelless)
        return rf_array_push(&m->offers, offer_of(config), err);
    for (size_t i = 0; i < config->models.n; i++)
        if (!offer_named(m, config->models.items[i], err))
            return false;
    for (size_t i = 0; i < config->sections.n; i++)
        if (config->sections.items[i]->is_offered && !offer_named(m, config->sections.items[i]->name, err))
            return false;
    if (!config->models_dir)
        return m->offers.n || offer_downloads(m, err);
    if (!rf_downloaded_add_folder(&m->found, config->models_dir, err) || !offer_found(m, err))
        return rf_fail_in(err, "--models-dir");
    return m->offers.n || rf_fail(err, RF_ERR_INPUT,
                                  "%s has no chat model in it; --models-dir takes a folder of GGUF files "
                                  "or of folders of safetensors",
                                  config->models_dir);
}

static void mention_unused_sections(const model_list *m)
{
    for (size_t i = 0; i < m->config->sections.n && !m->config->is_modelless; i++) {
        const rf_config_section *section = m->config->sections.items[i];
        bool is_used = section->config.engine.model != NULL;
        for (const rf_offer *offer = m->offers.items; offer < RF_END(&m->offers); offer++)
            is_used = is_used ||
                      rf_section_matches(section, &(rf_downloaded_model){offer->engine.model, .path = offer->found_at});
        for (size_t j = 0; j < m->found.models.n; j++)
            is_used = is_used || rf_section_matches(section, &m->found.models.items[j]);
        if (!is_used)
            rf_log("the config file's section [%s] has no effect: no model of that name is served", section->name);
    }
}

bool rf_command_serve(const rf_config *config, rf_error *err)
{
    if (config->requires_api_key && !config->waives_api_key && !config->server.n_api_keys)
        return rf_fail(err, RF_ERR_INPUT,
                       "this server needs an API key; give --api-key or --api-key-file (in a container, -e "
                       "RIFFLE_API_KEY=KEY will do), or --no-api-key to serve anyone who can reach it");
    model_list m = {.config = config};
    bool ok = list_models(&m, err);
    if (ok)
        mention_unused_sections(&m);
    ok = ok &&
         rf_serve(&config->server, &(rf_registry_config){m.offers.items, (int)m.offers.n, config->max_loaded}, err);
    free(m.offers.items);
    rf_downloaded_free(&m.found);
    return ok;
}
