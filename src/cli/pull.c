/* pull.c: `riffle pull` downloads models ahead of their use, and prints where each is. */
#include <stdio.h>

#include "base/log.h"
#include "cli/choose.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "hub/mmproj.h"
#include "hub/settings.h"
#include "model/vision/vision.h"

static bool refresh(const char *name, rf_hub_role role, rf_path *path, rf_error *err)
{
    return rf_hub_resolve_with(name, (rf_hub_options){role, .refreshes = true}, path, err);
}

static void pull_optional(const char *name, rf_hub_role role, const char *label)
{
    rf_path path;
    rf_error problem;
    if (!refresh(name, role, &path, &problem))
        rf_warn("the model will work without its %s until that is downloaded: %s", label, problem.message);
}

static void pull_vision_encoder(const char *model_path)
{
    rf_path path;
    rf_error problem;
    rf_model *model =
        rf_hub_is_cached_file(model_path) && !rf_hub_offline() ? rf_model_open(model_path, &problem) : NULL;
    if (model && rf_model_may_see(model) && !rf_hub_find_mmproj(model_path, true, &path, &problem))
        rf_warn("the model will work without images until its vision encoder is downloaded: %s", problem.message);
    rf_model_close(model);
}

/* Pulls everything else that is needed to serve a catalog entry offline. */
static bool pull_companions(const rf_catalog_model *entry, const rf_config *config, rf_error *err)
{
    rf_path path;
    if (entry->checkpoint.name && !refresh(entry->checkpoint.name, RF_ROLE_ANY, &path, err))
        return false;
    if (rf_catalog_entry(entry->drafter) != entry)
        pull_optional(entry->drafter, RF_ROLE_SCORING_MODEL, "drafter");
    pull_optional(config->engine.reranker, RF_ROLE_RERANKER, "reranker");
    pull_optional(config->engine.multilingual_reranker, RF_ROLE_RERANKER, "multilingual reranker");
    return true;
}

static bool pull(const char *name, const rf_config *config, rf_error *err)
{
    rf_path path;
    if (!refresh(name, RF_ROLE_ANY, &path, err)) {
        rf_offer_next_entry(name, &config->engine, err);
        return false;
    }
    pull_vision_encoder(path.text);
    const rf_catalog_model *entry = rf_hub_entry(name);
    if (entry && !pull_companions(entry, config, err))
        return false;
    puts(path.text);
    fflush(stdout);
    return true;
}

bool rf_command_pull(const rf_config *config, rf_error *err)
{
    for (size_t i = 0; i < config->arguments.n; i++)
        if (!pull(config->arguments.items[i], config, err))
            return false;
    return true;
}
