/* models.c: `riffle models` lists the catalog, with what is downloaded and what would fit. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/commands.h"
#include "os/progress.h"
#include "tune/decode_rate.h"
#include "tune/recommend.h"

#define ROW "%c %-26s %8s  %-10s  %-9s %8s %8s %5s  %-13s %-11s %s\n"

static bool was_read(const rf_recommendation *fit)
{
    return fit->file.copy.is_here && !fit->file.problem.code;
}

static const char *download_state(const rf_recommendation *fit)
{
    if (fit->file.problem.code)
        return "damaged";
    if (fit->is_downloaded)
        return "yes";
    bool has_some = fit->file.copy.n_missing_bytes < fit->pin->n_bytes || fit->file.copy.is_here;
    return has_some ? "in part" : "no";
}

/* The method of speculation that the downloaded file allows. */
static const char *drafting_of_file(const rf_recommendation *fit)
{
    const char *stated = fit->entry->drafting;
    if (fit->entry->checkpoint.name)
        return stated;
    if (fit->file.has_mtp)
        return "mtp";
    return strcmp(stated, "mtp") == 0 ? "draft" : stated; /* without the head, the scoring model drafts */
}

static uint64_t size_of(const rf_recommendation *fit)
{
    return fit->pin->n_bytes + fit->entry->checkpoint.n_bytes;
}

static json_t *add_difference(json_t *list, const char *what, json_t *in_catalog, json_t *in_file)
{
    bool is_same = json_equal(in_catalog, in_file);
    json_t *difference = json_pack("{s:s, s:o, s:o}", "what", what, "catalog", in_catalog, "file", in_file);
    if (!is_same)
        return rf_json_push(list, difference);
    json_decref(difference);
    return list;
}

/* Lists where the downloaded file disagrees with the catalog. Returns NULL if memory runs out. */
static json_t *differences(const rf_recommendation *fit)
{
    const rf_catalog_model *entry = fit->entry;
    const rf_model_config *stated = &entry->shape, *found = &fit->file.shape;
    json_t *list = json_array();
    if (!fit->file.copy.is_here)
        return list;
    list = add_difference(list, "bytes", json_integer((json_int_t)fit->pin->n_bytes),
                          json_integer((json_int_t)fit->file.copy.n_bytes));
    if (!was_read(fit))
        return list;
    list = add_difference(list, "drafting", json_string(entry->drafting), json_string(drafting_of_file(fit)));
    list = add_difference(list, "layers", json_integer(stated->n_layers), json_integer(found->n_layers));
    return add_difference(list, "trained context", json_integer(stated->n_context), json_integer(found->n_context));
}

static json_t *file_json(const rf_recommendation *fit)
{
    if (!fit->file.copy.is_here)
        return json_null();
    json_t *problem = was_read(fit) ? json_null() : rf_json_string(rf_cstr(fit->file.problem.message));
    return json_pack("{s:o, s:b, s:o, s:o}", "path", rf_json_string(rf_cstr(fit->file.path.text)), "as_pinned",
                     !fit->file.copy.differs, "problem", problem, "differences", differences(fit));
}

static double expected_tok_s(const rf_recommendation *fit, rf_read_rates rates)
{
    return fit->n_context ? rf_expected_decode_rate(rates, &fit->entry->shape, fit->traffic) : 0;
}

static json_t *fit_json(const rf_recommendation *fit, bool is_best, rf_read_rates rates)
{
    const rf_catalog_model *e = fit->entry;
    return json_pack("{s:s, s:s, s:s, s:I, s:s, s:b, s:s, s:s, s:s?, s:b, s:I, s:i, s:I, s:f, s:b, s:o}", "name",
                     e->target.name, "repository", fit->pin->repository, "revision", fit->pin->revision, "bytes",
                     (json_int_t)size_of(fit), "licence", e->licence, "run_on_real_weights", e->was_run, "drafter",
                     e->drafter, "drafting", e->drafting, "checkpoint", e->checkpoint.name, "downloaded",
                     fit->is_downloaded, "missing_bytes", (json_int_t)fit->n_missing_bytes, "context", fit->n_context,
                     "host_bytes", (json_int_t)fit->host_bytes, "expected_decode_tok_s", expected_tok_s(fit, rates),
                     "proposed", is_best, "file", file_json(fit));
}

static bool print_json(const rf_recommendation *fits, const rf_recommendation *best, const rf_backend *be,
                       rf_read_rates rates, rf_error *err)
{
    json_t *list = json_array();
    for (const rf_recommendation *fit = fits; fit < fits + rf_catalog_get()->n; fit++)
        list = rf_json_push(list, fit_json(fit, fit == best, rates));
    return rf_print_json(json_pack("{s:s, s:o}", "device", be->device, "models", list), err);
}

static void print_value(const char *label, const json_t *value)
{
    if (json_is_string(value))
        printf("%s%s", label, json_string_value(value));
    else
        printf("%s%" JSON_INTEGER_FORMAT, label, json_integer_value(value));
}

static bool print_differences(const rf_recommendation *fit, rf_error *err)
{
    json_t *list = differences(fit);
    if (!list)
        return rf_fail_memory(err);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *difference = json_array_get(list, i), *what = json_object_get(difference, "what");
        print_value("      ", what);
        print_value(": the catalog says ", json_object_get(difference, "catalog"));
        print_value(", the file ", json_object_get(difference, "file"));
        if (rf_str_is(rf_json_str(what), "drafting"))
            printf(" (it has %s MTP head)", fit->file.has_mtp ? "an" : "no");
        putchar('\n');
    }
    if (fit->file.problem.code)
        printf("      %s\n", fit->file.problem.message);
    if (fit->file.problem.code || fit->file.copy.differs)
        printf("      this is not the pinned file; `riffle pull %s` restores that\n", fit->entry->target.name);
    json_decref(list);
    return true;
}

static bool print_table(const rf_recommendation *fits, const rf_recommendation *best, const rf_backend *be,
                        rf_read_rates rates, rf_error *err)
{
    printf(ROW, ' ', "name", "size", "downloaded", "drafting", "context", "on host", "tok/s", "drafter", "licence",
           "tested on");
    for (const rf_recommendation *fit = fits; fit < fits + rf_catalog_get()->n; fit++) {
        const rf_catalog_model *e = fit->entry;
        char context[16] = "no room", speed[16] = "";
        if (fit->n_context)
            snprintf(context, sizeof context, "%d", fit->n_context);
        if (expected_tok_s(fit, rates) > 0)
            snprintf(speed, sizeof speed, "%.*f", expected_tok_s(fit, rates) < 10, expected_tok_s(fit, rates));
        printf(ROW, fit == best ? '*' : ' ', e->target.name, rf_size_spell((double)size_of(fit)).text,
               download_state(fit), was_read(fit) ? drafting_of_file(fit) : e->drafting, context,
               fit->host_bytes ? rf_size_spell((double)fit->host_bytes).text : "", speed, e->drafter, e->licence,
               e->was_run ? "real weights" : "random weights");
        if (!print_differences(fit, err))
            return false;
    }
    printf("\nThe context is about what would fit now on this %s (%s).\n", be->on_gpu ? "GPU" : "CPU", be->device);
    puts("The speed is a projection from its memory's rate, for decoding without speculation.");
    if (best)
        puts("* is what `riffle serve` proposes here. For another: riffle serve --model NAME");
    return true;
}

bool rf_command_models(const rf_config *config, rf_error *err)
{
    rf_devices devices = {0};
    bool is_open = rf_catalog_check(err) && rf_devices_open_configured(&devices, &config->engine, err);
    rf_recommendation *fits = is_open ? rf_recommendation_catalog(&devices, &config->engine, err) : NULL;
    bool ok = fits != NULL;
    if (ok) {
        const rf_recommendation *best = rf_recommendation_best(fits, UINT64_MAX);
        rf_read_rates rates = rf_read_rates_measure(&devices);
        ok = (config->json ? print_json : print_table)(fits, best, devices.all[0], rates, err);
    }
    free(fits);
    rf_devices_close(&devices);
    return ok;
}
