/* tune.c: `riffle tune` measures this machine; given example cases, it fits the scorer instead (refit.c). */
#include <stdio.h>

#include "base/log.h"
#include "cli/choose.h"
#include "cli/commands.h"
#include "cli/refit.h"
#include "launch/launch.h"
#include "os/io.h"
#include "os/machine.h"

enum { STDIN_NOTICE_MS = 2000 };

static bool has_cases_piped_in(void)
{
    if (rf_io_is_terminal(RF_STDIN))
        return false;
    if (rf_io_await_input(RF_STDIN, STDIN_NOTICE_MS) == RF_INPUT_LATE)
        rf_log(
            "waiting for cases on standard input; to measure this machine instead, name a --model or close the input");
    return rf_io_await_input(RF_STDIN, -1) == RF_INPUT_READY;
}

static const char *text_of(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static void print_figure(const json_t *result, const char *key, const char *before, int width)
{
    const json_t *figure = json_object_get(result, key);
    double value = json_number_value(figure);
    int n_decimals = 0;
    if (value < 100)
        n_decimals = value < 10 ? 2 : 1;
    if (json_is_null(figure))
        printf("%s%*s", before, width, "never");
    else
        printf("%s%*.*f", before, width, n_decimals, value);
}

static void print_result(const char *name, const json_t *result)
{
    const json_t *conditions = json_object_get(result, "conditions");
    const json_t *celsius = json_array_get(json_object_get(conditions, "celsius"), 1);
    printf("%-22s", name);
    print_figure(result, "median", "", 9);
    printf(" %-6s", text_of(result, "unit"));
    print_figure(result, "min", "", 9);
    print_figure(result, "max", " to ", -9);
    printf(" %7" JSON_INTEGER_FORMAT, json_integer_value(json_object_get(conditions, "context")));
    if (json_is_number(celsius))
        printf("  %.0f C", json_number_value(celsius));
    puts(json_is_true(json_object_get(conditions, "throttled")) ? "  throttled" : "");
}

/* The load average includes this program's own threads. */
static bool was_busy(json_t *results)
{
    const char *name;
    json_t *result;
    json_object_foreach(results, name, result)
    {
        const json_t *conditions = json_object_get(result, "conditions");
        if (json_number_value(json_object_get(conditions, "load_average")) > rf_machine_threads() + 1)
            return true;
    }
    return false;
}

static void print_tuning(const json_t *tuning)
{
    json_t *results = json_object_get(tuning, "results"), *result;
    const json_t *conditions = json_object_get(json_object_get(results, "prefill"), "conditions");
    const json_t *hardware = json_object_get(conditions, "hardware");
    printf("%s on %s (%s), %s, %s\n\n", text_of(json_object_get(conditions, "files"), "model"),
           text_of(hardware, "backend"), text_of(hardware, "device"), text_of(hardware, "processor"),
           text_of(conditions, "date"));
    printf("%-22s%9s %-6s%16s%6s %7s\n", "", "median", "", "range of 3", "", "context");
    const char *name;
    json_object_foreach(results, name, result) print_result(name, result);
    if (json_is_null(json_object_get(conditions, "throttled")) &&
        json_is_null(json_array_get(json_object_get(conditions, "celsius"), 1)))
        puts("\nNeither temperature nor throttling can be read here.");
    if (was_busy(results))
        puts("\nOther programs were running, so the rates may be too low; run this again when the machine is quiet.");
    printf("\nSaved, with each result's conditions, in %s.\n`riffle serve` will start from it; delete it to go back.\n",
           text_of(tuning, "path"));
}

static bool measure(const rf_config *config, rf_error *err)
{
    rf_config chosen;
    if (!rf_choose_model(config, &chosen, err))
        return false;
    rf_engine_config settings = chosen.engine;
    json_t *tuning = NULL;
    settings.tuning = &tuning;
    settings.cache_disk_bytes = 0;
    settings.ignore_self_test = true; /* speed does not depend on the weights being trained */
    rf_engine *engine = rf_engine_open(&settings, err);
    bool ok = engine != NULL;
    rf_engine_close(engine);
    if (ok && config->json) {
        /* main reports a failed write */
        if (json_dumpf(tuning, stdout, JSON_REAL_PRECISION(6)) != 0 && !ferror(stdout))
            ok = rf_fail_memory(err);
        putchar('\n');
    } else if (ok) {
        print_tuning(tuning);
    }
    json_decref(tuning);
    return ok;
}

bool rf_command_tune(const rf_config *config, rf_error *err)
{
    bool asks_to_measure = config->flags_name_model || config->json || config->yes;
    if (config->files.n && asks_to_measure)
        return rf_fail(err, RF_ERR_INPUT,
                       "--file fits the scorer, while --model, --json and --yes are for measuring this machine; give "
                       "one or the other");
    bool has_cases = config->files.n || (!asks_to_measure && has_cases_piped_in());
    return has_cases ? rf_refit(config, err) : measure(config, err);
}
