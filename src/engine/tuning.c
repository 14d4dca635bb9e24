#include "engine/tuning.h"

#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/macros.h"
#include "engine/survey.h"
#include "model/fingerprint.h"

enum { VERSION = 1, SETTING_DIGITS = 16 };

static bool tuning_path(rf_path *path, const rf_batch *batch, const char *cache_dir, rf_error *err)
{
    const rf_backend *be = batch->store->be;
    const rf_kv_shape *kv = &batch->store->layout.own.kv;
    char setting[512];
    snprintf(setting, sizeof setting, "%s %" PRIx64 " %s %s %s %d %d", RF_VERSION, batch->model->fingerprint,
             be->layout, be->device, rf_machine_processor().text, kv->k_type, kv->v_type);
    return rf_path_format(path, err, "%s/tuning/%016" PRIx64 "-%0*" PRIx64 ".json", cache_dir,
                          rf_checkpoint_fingerprint(batch->model->checkpoint), SETTING_DIGITS,
                          XXH3_64bits(setting, strlen(setting)));
}

static void mention_other_settings(rf_path path)
{
    glob_t found;
    memcpy(path.text + strlen(path.text) - strlen(".json") - SETTING_DIGITS, "*", sizeof "*");
    if (glob(path.text, 0, NULL, &found) != 0)
        return;
    rf_log("this model was tuned for other hardware, threads, cache types, draft heads or another riffle; run `riffle "
           "tune` again");
    globfree(&found);
}

/* 0 if it is absent, or no number that a measurement could give. */
static double median_of(const json_t *result)
{
    double median = json_number_value(json_object_get(result, "median"));
    return median > 1e-6 && median < 1e12 ? median : 0;
}

static const json_t *condition_of(const json_t *result, const char *key)
{
    return json_object_get(json_object_get(result, "conditions"), key);
}

/* Only a signal whose model is the one that was measured. */
static void apply_scoring(rf_scorer *scorer, const json_t *results, rf_buf *used)
{
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const json_t *result = json_object_get(results, rf_survey_scoring_name(signal).text);
        rf_str measured = rf_json_str(condition_of(result, "signature"));
        if (median_of(result) && rf_str_is(measured, rf_survey_signature(scorer, signal).text)) {
            rf_scorer_assume(scorer, signal, median_of(result));
            rf_buf_printf(used, ", %s %.0f", rf_signal_name(signal), median_of(result));
        }
    }
}

static void apply_widths(rf_cost_filter *filter, const json_t *results)
{
    rf_step_costs costs;
    for (int width = 0; width < RF_EXACT_ROWS; width++)
        if ((costs.ms[width] = median_of(json_object_get(results, rf_survey_width_name(width).text))) == 0)
            return;
    rf_cost_filter_init(filter, &costs);
}

static bool apply(rf_scheduler *s, const json_t *tuning)
{
    const json_t *results = json_object_get(tuning, "results"), *prefill = json_object_get(results, "prefill");
    if (json_integer_value(json_object_get(tuning, "version")) != VERSION || !median_of(prefill))
        return false;
    rf_buf used = {0};
    rf_pace_assume(&s->batch.pace, median_of(prefill));
    apply_scoring(s->scorer, results, &used);
    apply_widths(&s->batch.proposers->controller.costs, results);
    rf_log("as tuned on %.10s, in tokens a second: prefill %.0f%s",
           json_is_string(condition_of(prefill, "date")) ? json_string_value(condition_of(prefill, "date"))
                                                         : "some day",
           median_of(prefill), rf_buf_str(&used).p);
    rf_buf_free(&used);
    return true;
}

static bool measure(rf_scheduler *s, const rf_engine_config *config, rf_error *err)
{
    rf_path path;
    json_t *results = tuning_path(&path, &s->batch, config->cache_dir, err) ? rf_survey(s, config, err) : NULL;
    if (!results)
        return false;
    *config->tuning = json_pack("{s:i, s:s, s:o, s:o}", "version", VERSION, "riffle", RF_VERSION, "path",
                                rf_json_string(rf_cstr(path.text)), "results", results);
    return rf_json_write(path.text, *config->tuning, err);
}

bool rf_tuning_settle(rf_scheduler *s, const rf_engine_config *config, rf_error *err)
{
    rf_path path;
    if (config->tuning)
        return measure(s, config, err);
    if (!config->cache_dir || !tuning_path(&path, &s->batch, config->cache_dir, &(rf_error){0}))
        return true;
    if (!rf_is_file(path.text)) {
        mention_other_settings(path);
        return true;
    }
    json_t *tuning = rf_json_read(path.text, &(rf_error){0});
    if (!apply(s, tuning))
        rf_warn("%s is damaged or from another version of riffle, so it is ignored; `riffle tune` replaces it",
                path.text);
    json_decref(tuning);
    return true;
}
