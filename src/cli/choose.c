#include "cli/choose.h"

#include "base/log.h"
#include "base/size.h"
#include "cli/confirm.h"
#include "cli/settings.h"
#include "hub/settings.h"
#include "launch/launch.h"
#include "os/progress.h"
#include "tune/decode_rate.h"
#include "tune/recommend.h"

#define MAX_UNASKED_BYTES 1000000000
#define MIN_PROGRESS_BYTES 100000000 /* more than a model's small files */
#define OTHER_WAYS "name another with --model; `riffle models` lists them"

enum { MAX_FAILED_DOWNLOADS = 3 }; /* after so many, the fault is not in the entries */

static const char *name_of(const rf_recommendation *fit)
{
    return fit->entry->target.name;
}

static bool download(const rf_recommendation *fit, rf_error *err)
{
    rf_path path;
    return rf_hub_resolve(name_of(fit), &path, err);
}

typedef enum { AGREED, DECLINED, NOBODY_TO_ASK } consent;

static consent get_consent(const rf_recommendation *fit, bool yes)
{
    if (yes || fit->is_downloaded || fit->n_missing_bytes <= MAX_UNASKED_BYTES)
        return AGREED;
    if (!rf_can_confirm())
        return NOBODY_TO_ASK;
    bool agrees = rf_confirm(true, "Download it (%s, licence %s)?", rf_size_spell((double)fit->n_missing_bytes).text,
                             fit->entry->licence);
    return agrees ? AGREED : DECLINED;
}

/* Whether a failed download left more of the model in the cache, so that running again would resume it. */
static bool made_progress(const rf_recommendation *fit)
{
    rf_path path;
    rf_local_copy copy;
    if (!rf_hub_inspect(fit->pin, &path, &copy, &(rf_error){0}))
        return false;
    return copy.n_missing_bytes + MIN_PROGRESS_BYTES < fit->file.copy.n_missing_bytes;
}

static void append_offer(rf_error *err, const rf_recommendation *next)
{
    rf_error cause = *err;
    if (next->is_downloaded)
        rf_error_set(err, cause.code, "%.600s. The next entry that fits this machine is %s, which is already here",
                     cause.message, name_of(next));
    else
        rf_error_set(err, cause.code, "%.600s. The next entry that fits this machine is %s, a download of %s",
                     cause.message, name_of(next), rf_size_spell((double)next->n_missing_bytes).text);
}

/* Takes the best entry that is downloaded, or else the best that lacks at most `max_bytes`. `err` says why the proposed
 * entry cannot be had. On failure: NULL. */
static const rf_recommendation *fall_back(const rf_recommendation *fits, uint64_t max_bytes, rf_error *err)
{
    const rf_recommendation *other = rf_recommendation_best(fits, 0);
    if (!other)
        other = rf_recommendation_best(fits, max_bytes);
    if (!other) {
        rf_error cause = *err;
        rf_error_set(err, cause.code, "%.700s. Or " OTHER_WAYS, cause.message);
        return NULL;
    }
    rf_warn("taking %s instead: %s", name_of(other), err->message);
    return download(other, err) ? other : NULL;
}

/* Downloads `fit` if the user agrees. If that fails, it offers the next entry in the same way. On failure: NULL. */
static const rf_recommendation *download_best(rf_recommendation *fits, const rf_recommendation *fit, bool yes,
                                              rf_error *err)
{
    for (int n_failed = 1;; n_failed++) {
        consent answer = get_consent(fit, yes);
        if (answer != AGREED) {
            rf_error_set(err, RF_ERR_INPUT, "%s is a download of %s, which needs --yes or `riffle pull %s`",
                         name_of(fit), rf_size_spell((double)fit->n_missing_bytes).text, name_of(fit));
            return fall_back(fits, answer == DECLINED ? 0 : MAX_UNASKED_BYTES, err);
        }
        if (download(fit, err))
            return fit;

        rf_recommendation_rule_out(fits, fit->entry);
        const rf_recommendation *next = rf_recommendation_best(fits, UINT64_MAX);
        if (!next || rf_hub_offline())
            return fall_back(fits, 0, err);
        append_offer(err, next);
        /* A download that can be resumed is not abandoned for another large one. */
        if (n_failed == MAX_FAILED_DOWNLOADS || made_progress(fit))
            return fall_back(fits, MAX_UNASKED_BYTES, err);
        rf_warn("%s", err->message);
        fit = next;
    }
}

static void announce(const rf_recommendation *best, const rf_devices *devices)
{
    rf_buf text = {0};
    rf_buf_printf(&text, "the best model for this machine (%s) is %s, with room for about %d tokens",
                  devices->all[0]->device, name_of(best), best->n_context);
    if (best->host_bytes)
        rf_buf_printf(&text, " and %s of its weights in host memory", rf_size_describe(best->host_bytes).text);
    double tok_s = rf_expected_decode_rate(rf_read_rates_measure(devices), &best->entry->shape, best->traffic);
    if (tok_s > 0)
        rf_buf_printf(&text, "; expect about %.0f tokens a second", tok_s);
    rf_log("%s%s", rf_buf_str(&text).p,
           best->entry->was_run ? "" : "; riffle has been tested on its architecture, not its weights");
    rf_buf_free(&text);
}

static const rf_recommendation *choose(rf_recommendation *fits, const rf_devices *devices, bool yes, rf_error *err)
{
    const rf_recommendation *best = rf_recommendation_best(fits, UINT64_MAX);
    if (!best) {
        rf_error_set(err, RF_ERR_MEMORY,
                     "none of the catalog's models fits the free memory; close other programs, loosen any --vram or "
                     "--context, or name a model with --model");
        return NULL;
    }
    announce(best, devices);
    return best->is_downloaded ? best : download_best(fits, best, yes, err);
}

void rf_warn_if_too_large(const rf_engine_config *engine)
{
    const rf_catalog_model *entry = rf_hub_entry(engine->model);
    rf_error ignored;
    rf_path path;
    rf_local_copy copy;
    rf_recommendation fit;
    if (!entry || !rf_hub_inspect(rf_hub_pin_in_use(&entry->target), &path, &copy, &ignored) || copy.is_here)
        return;
    rf_devices devices;
    if (rf_devices_open_configured(&devices, engine, &ignored) &&
        rf_recommendation_assess(&fit, entry, &devices, engine, &ignored) && !fit.n_context)
        rf_warn("%s will probably not fit the free memory; `riffle models` shows what would", name_of(&fit));
    rf_devices_close(&devices);
}

/* On failure: NULL, with `err` set. */
static const char *download_best_entry(const rf_config *config, rf_error *err)
{
    const rf_engine_config *engine = &config->engine;
    rf_devices devices = {0};
    bool is_open = rf_catalog_check(err) && rf_devices_open_configured(&devices, engine, err);
    rf_recommendation *fits = is_open ? rf_recommendation_catalog(&devices, engine, err) : NULL;
    const rf_recommendation *best = fits ? choose(fits, &devices, config->yes, err) : NULL;
    const char *name = best ? name_of(best) : NULL;
    free(fits);
    rf_devices_close(&devices);
    return name;
}

bool rf_choose_model(const rf_config *config, rf_config *chosen, rf_error *err)
{
    const char *name = config->engine.model ? config->engine.model : download_best_entry(config, err);
    if (!name)
        return false;
    *chosen = rf_settings_for_model(config, (rf_downloaded_model){.name = name}, true);
    if (config->engine.model)
        rf_warn_if_too_large(&chosen->engine);
    return true;
}

rf_engine *rf_open_chosen_model(const rf_config *config, void (*adjust)(rf_engine_config *engine), rf_config *chosen,
                                rf_error *err)
{
    rf_config adjusted = *config;
    adjust(&adjusted.engine); /* it affects which model fits */
    if (!rf_choose_model(&adjusted, chosen, err))
        return NULL;
    adjust(&chosen->engine);
    return rf_engine_open(&chosen->engine, err);
}

void rf_offer_next_entry(const char *name, const rf_engine_config *engine, rf_error *err)
{
    const rf_catalog_model *entry = rf_hub_entry(name);
    if (!entry)
        return;
    /* The hub begins each of its errors with the name that it was given. */
    bool is_from_hub = rf_str_starts(rf_cstr(err->message), name) && err->message[strlen(name)] == ':';
    rf_error ignored;
    rf_devices devices = {0};
    bool is_open = is_from_hub && rf_devices_open_configured(&devices, engine, &ignored);
    rf_recommendation *fits = is_open ? rf_recommendation_catalog(&devices, engine, &ignored) : NULL;
    if (fits) {
        rf_recommendation_rule_out(fits, entry);
        const rf_recommendation *next = rf_recommendation_best(fits, rf_hub_offline() ? 0 : UINT64_MAX);
        if (next && next->entry != entry)
            append_offer(err, next);
    }
    free(fits);
    rf_devices_close(&devices);
}
