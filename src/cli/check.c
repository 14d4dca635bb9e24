/* check.c: `riffle check` runs a model's self-test, and prints every finding. */
#include <stdio.h>

#include "cli/commands.h"
#include "engine/placement_plan.h"
#include "hub/hub.h"
#include "model/tools/selftest.h"

static void print_finding(void *context, rf_selftest_verdict verdict, const char *subject, const char *finding)
{
    (void)context;
    static const char *const labels[] = {
        [RF_SELFTEST_PASS] = "ok", [RF_SELFTEST_FAIL] = "FAIL", [RF_SELFTEST_SKIP] = "skip"};
    printf("%-5s %-10s %s\n", labels[verdict], subject, finding);
    fflush(stdout);
}

static bool run_test(rf_model *model, const rf_devices *devices, const rf_engine_config *config, rf_error *err)
{
    enum { ENOUGH_TOKENS = 1024 };
    printf("%s: %s, %d layers, on %s\n", model->name, rf_arch_name(model->config.arch), model->config.n_layers,
           devices->all[0]->device);
    rf_load_plan plan;
    rf_selftest selftest = {model, .report = print_finding};
    bool ok = rf_selftest_text(&selftest, err) &&
              rf_place_alone(&plan, model, devices, config, ENOUGH_TOKENS, 0, err) &&
              rf_selftest_weights(&selftest, err) && rf_selftest_gpu(&selftest, config->n_threads, err);
    if (ok && selftest.n_failed)
        ok = rf_fail(err, RF_ERR_INPUT, "%s failed %d check%s%s: " RF_SELFTEST_REMEDY, model->name, selftest.n_failed,
                     selftest.n_failed == 1 ? "" : "s",
                     selftest.is_gross ? ", so badly that riffle refuses to serve it" : "");
    rf_selftest_free(&selftest);
    return ok;
}

static bool check_model(rf_model *model, const rf_engine_config *config, rf_error *err)
{
    rf_devices devices;
    bool ok = rf_devices_open_configured(&devices, config, err) && run_test(model, &devices, config, err);
    rf_model_park(model);
    rf_devices_close(&devices);
    return ok;
}

bool rf_command_check(const rf_config *config, rf_error *err)
{
    rf_path path;
    if (!rf_hub_resolve(config->arguments.items[0], &path, err))
        return false;
    rf_model *model = rf_model_open(path.text, err);
    bool ok = model && check_model(model, &config->engine, err);
    rf_model_close(model);
    return ok;
}
