/* engine.c: what the local and the upstream engine have in common. */
#include "base/log.h"
#include "compress/signals/reranker.h"
#include "engine/interface.h"
#include "hub/hub.h"
#include "net/fetch.h"

void rf_engine_close(rf_engine *engine)
{
    if (engine)
        engine->close(engine);
}

rf_stream *rf_engine_submit(rf_engine *engine, rf_request *request, rf_error *err)
{
    return engine->submit(engine, request, err);
}

rf_scores *rf_engine_score(rf_engine *engine, rf_score_job job, bool (*wanted)(void *context), void *context,
                           rf_error *err)
{
    return engine->score(engine, job, wanted, context, err);
}

rf_engine_status rf_engine_status_get(rf_engine *engine)
{
    return engine->status(engine);
}

/* The local path or the URL of a scorer's model. NULL if it has no name, or if it cannot be fetched. */
static const char *locate(const char *name, rf_hub_options options, rf_path *path, rf_error *missing)
{
    rf_error problem;
    if (!name || rf_is_url(name))
        return name;
    if (rf_hub_resolve_with(name, options, path, &problem))
        return path->text;
    *missing = problem;
    return NULL;
}

rf_scorer *rf_engine_open_scorer(const rf_engine_config *config, rf_backend *be, rf_backend *host, bool stays_local,
                                 rf_error *missing, rf_error *err)
{
    rf_path drafter, reranker, multilingual;
    rf_scorer_config models = {.cache_dir = config->cache_dir, .host = host};
    models.drafter =
        locate(config->drafter,
               (rf_hub_options){RF_ROLE_SCORING_MODEL, .is_optional = !config->plan.chosen, .stays_local = stays_local},
               &drafter, &missing[RF_DRAFTER]);
    rf_hub_options as_reranker = {RF_ROLE_RERANKER, .is_optional = true, .stays_local = stays_local};
    models.reranker = locate(config->reranker, as_reranker, &reranker, &missing[RF_RERANKER]);
    if (models.reranker && rf_reranker_wants_multilingual(models.reranker)) {
        rf_error problem = {0};
        models.multilingual_reranker = locate(config->multilingual_reranker, as_reranker, &multilingual, &problem);
        if (problem.code && !stays_local)
            rf_warn("going on without the multilingual reranker: %s", problem.message);
    }
    return rf_scorer_open(&models, be, err);
}

void rf_engine_count_end(rf_engine_status *status, const rf_request *request, const rf_report *report,
                         const rf_error *error)
{
    if (request->parent)
        return;
    status->n_requests++;
    status->n_failed += error && error->code != RF_ERR_CANCELLED;
    status->n_compressed += report->compressed;
}

void rf_engine_count(rf_engine_status *status, const rf_request *request, const rf_report *before, const rf_report *now)
{
    if (!request->parent)
        status->prompt_tokens += now->prompt_tokens - before->prompt_tokens;
    status->cached_tokens += now->cached_tokens - before->cached_tokens;
    status->prefilled_tokens += now->prefilled_tokens - before->prefilled_tokens;
    status->reply_tokens += now->reply_tokens - before->reply_tokens;
    status->score_ms += now->score_ms - before->score_ms;
    status->prefill_ms += now->prefill_ms - before->prefill_ms;
    status->decode_ms += now->decode_ms - before->decode_ms;
    for (rf_method method = 0; method < RF_N_METHODS; method++) {
        status->speculation[method].drafted += now->speculation[method].drafted - before->speculation[method].drafted;
        status->speculation[method].accepted +=
            now->speculation[method].accepted - before->speculation[method].accepted;
    }
}
