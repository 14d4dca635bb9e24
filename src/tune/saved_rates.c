#include "tune/saved_rates.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "backend/kv_codec.h"
#include "base/log.h"
#include "model/load/fingerprint.h"
#include "os/file.h"
#include "os/folder.h"
#include "os/json_file.h"
#include "os/machine.h"
#include "tune/benchmark.h"

enum { VERSION = 1, SETTING_DIGITS = 16 };

/* The name does not include riffle's version: the rates are only initial values, so an earlier release's will do. */
bool rf_tuning_path(rf_path *path, const rf_scheduler *scheduler, const char *cache_dir, rf_error *err)
{
    const rf_backend *be = scheduler->kv_pool->be;
    const rf_kv_pool_layout *kv = &scheduler->kv_pool->layout;
    char setting[512];
    snprintf(setting, sizeof setting, "%016" PRIx64 " %s %s %s %s %s", scheduler->model->fingerprint, be->layout,
             be->device, rf_machine_processor().text, rf_kv_type_name(kv->k_type), rf_kv_type_name(kv->v_type));
    const rf_placement *p = &scheduler->model->weights.placement;
    if (rf_has_host_matrices(p) || p->n_stages > 1) /* the rates then depend on the placement too */
        snprintf(setting + strlen(setting), sizeof setting - strlen(setting), " %d %d %d %d %d", p->n_stages,
                 p->n_host_layers, p->n_host_moe_layers, p->n_host_experts / 8, p->n_host_ffn_parts / 2);
    return rf_path_format(path, err, "%s/tuning/%016" PRIx64 "-%0*" PRIx64 ".json", cache_dir,
                          rf_checkpoint_fingerprint(scheduler->model->checkpoint), SETTING_DIGITS,
                          XXH3_64bits(setting, strlen(setting)));
}

/* Logs a hint if the folder has rates for the same model under other settings. */
static void mention_other_settings(rf_path path)
{
    char *name = path.text + (rf_path_name(path.text) - path.text);
    size_t n_model = strlen(name) - strlen(".json") - SETTING_DIGITS;
    name[-1] = '\0';
    rf_names names = {0};
    rf_folder_list(&names, path.text);
    bool found = false;
    for (size_t i = 0; i < names.n && !found; i++)
        found = strncmp(names.items[i], name, n_model) == 0;
    rf_names_free(&names);
    if (found)
        rf_log("this model was tuned for other hardware, threads, cache types or draft heads; run `riffle tune` again");
}

/* A result's median; 0 if it is absent or implausible. */
static double median_of(const json_t *result)
{
    double median = json_number_value(json_object_get(result, "median"));
    return median > 1e-6 && median < 1e12 ? median : 0;
}

static const json_t *condition_of(const json_t *result, const char *key)
{
    return json_object_get(json_object_get(result, "conditions"), key);
}

/* Applies a signal's rate only if its model is the one that was measured. */
static void apply_scoring(rf_scorer *scorer, const json_t *results, rf_buf *used)
{
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const json_t *result = json_object_get(results, rf_benchmark_scoring_name(signal).text);
        rf_str measured = rf_json_str(condition_of(result, "signature"));
        if (median_of(result) && rf_str_is(measured, rf_benchmark_signature(scorer, signal).text)) {
            rf_scorer_assume(scorer, signal, median_of(result));
            rf_buf_printf(used, ", %s %.0f", rf_signal_name(signal), median_of(result));
        }
    }
}

static void apply_step_costs(rf_cost_filter *filter, const json_t *results)
{
    rf_step_costs costs;
    for (int length = 0; length < RF_EXACT_ROWS; length++) {
        costs.ms[length] = median_of(json_object_get(results, rf_benchmark_draft_length_name(length).text));
        if (costs.ms[length] == 0)
            return;
    }
    rf_cost_filter_init(filter, &costs);
}

static bool apply(rf_instance *instance, const json_t *tuning, rf_error *err)
{
    const json_t *results = json_object_get(tuning, "results"), *prefill = json_object_get(results, "prefill");
    if (!median_of(prefill))
        return rf_record_fail_damaged(err);
    const char *date = json_string_value(condition_of(prefill, "date"));
    rf_buf used = {0};
    rf_prefill_rate_assume(&instance->scheduler.prefill_rate, median_of(prefill));
    apply_scoring(instance->runtime->scorer, results, &used);
    apply_step_costs(&instance->scheduler.proposers->controller.costs, results);
    rf_log("as tuned on %.10s, in tokens a second: prefill %.0f%s", date ? date : "an unknown date", median_of(prefill),
           rf_buf_str(&used).p);
    rf_buf_free(&used);
    return true;
}

static bool measure(rf_instance *instance, const rf_engine_config *config, rf_error *err)
{
    rf_path path;
    if (!rf_tuning_path(&path, &instance->scheduler, config->cache_dir, err) ||
        !rf_record_is_replaceable(path.text, VERSION, err))
        return false;
    json_t *results = rf_benchmark_run(instance, config, err);
    if (!results)
        return false;
    *config->tuning = json_pack("{s:i, s:s, s:o, s:o}", "version", VERSION, "riffle", RF_VERSION, "path",
                                rf_json_string(rf_cstr(path.text)), "results", results);
    return rf_record_write(path.text, VERSION, json_incref(*config->tuning), err);
}

bool rf_tuning_apply(rf_instance *instance, const rf_engine_config *config, rf_error *err)
{
    rf_path path;
    if (config->tuning)
        return measure(instance, config, err);
    if (!config->cache_dir || !rf_tuning_path(&path, &instance->scheduler, config->cache_dir, &(rf_error){0}))
        return true;
    rf_error problem;
    json_t *tuning = rf_record_read(path.text, VERSION, &problem);
    if (!tuning && !problem.code)
        mention_other_settings(path);
    else if (!tuning || !apply(instance, tuning, &problem))
        rf_warn("ignoring %s: %s%s", path.text, problem.message,
                problem.code == RF_ERR_INPUT ? "; `riffle tune` replaces it" : "");
    json_decref(tuning);
    return true;
}
