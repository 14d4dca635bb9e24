/* option_values.c: finds an option in the table, and reads its value. */
#include <math.h>

#include "base/macros.h"
#include "cli/options.h"
#include "model/draft/head.h"
#include "net/peer.h"
#include "plan/curve.h"

static bool has_spelling(const rf_option *option, rf_str word)
{
    for (const char *at = option->spellings; *at; at += strspn(at, " ")) {
        rf_str spelling = {at, strcspn(at, " ")};
        if (rf_str_equal(spelling, word))
            return true;
        at += spelling.n;
    }
    return false;
}

rf_str rf_option_name(const rf_option *option)
{
    return (rf_str){option->spellings, strcspn(option->spellings, " ")};
}

/* The Levenshtein distance. It is computed only if `b` is short enough to be an option. */
static size_t edit_distance(rf_str a, rf_str b)
{
    size_t row[64] = {0};
    if (b.n >= RF_COUNT(row))
        return b.n;
    for (size_t j = 0; j <= b.n; j++)
        row[j] = j;
    for (size_t i = 0; i < a.n; i++) {
        size_t diagonal = row[0];
        row[0] = i + 1;
        for (size_t j = 0; j < b.n; j++) {
            size_t substitution = diagonal + (a.p[i] != b.p[j]);
            size_t insertion_or_deletion = RF_MIN(row[j], row[j + 1]) + 1;
            diagonal = row[j + 1];
            row[j + 1] = RF_MIN(substitution, insertion_or_deletion);
        }
    }
    return row[b.n];
}

const rf_option *rf_option_find(unsigned commands, rf_str word, rf_error *err)
{
    const rf_option *nearest = NULL;
    size_t fewest_edits = RF_MIN(3, (word.n - 1) / 2); /* a short word is within a few edits of anything */
    for (const rf_option *option = rf_options; option < rf_options + rf_n_options; option++) {
        if (!(option->commands & commands))
            continue;
        if (has_spelling(option, word))
            return option;
        size_t edits = edit_distance(rf_option_name(option), word);
        if (edits < fewest_edits && option->kind != RF_OPT_IGNORED) {
            fewest_edits = edits;
            nearest = option;
        }
    }
    if (commands == RF_LAUNCH)
        rf_error_set(err, RF_ERR_INPUT, "unknown option %.*s; put the agent's own after --", RF_STR_ARG(word));
    else if (nearest)
        rf_error_set(err, RF_ERR_INPUT, "unknown option %.*s; did you mean %.*s?", RF_STR_ARG(word),
                     RF_STR_ARG(rf_option_name(nearest)));
    else
        rf_error_set(err, RF_ERR_INPUT, "unknown option %.*s%s", RF_STR_ARG(word),
                     commands == ~0u ? "; --help lists them" : " for this command");
    return NULL;
}

const rf_option_choice *rf_option_choice_find(const rf_option_choice *choices, const char *text)
{
    for (; choices->name; choices++)
        if (strcasecmp(choices->name, text) == 0)
            return choices;
    return NULL;
}

static bool read_choice(const rf_option *option, const char *text, void *field, rf_error *err)
{
    const rf_option_choice *choice = rf_option_choice_find(option->choices, text);
    if (choice) {
        memcpy(field, &choice->value, sizeof choice->value);
        return true;
    }
    rf_buf names = {0};
    rf_option_choices_list(&names, option->choices);
    rf_error_set(err, RF_ERR_INPUT, "\"%s\" is not known; use %s", text, rf_buf_str(&names).p);
    rf_buf_free(&names);
    return false;
}

static bool read_number(const rf_option *option, const char *text, void *field, rf_error *err)
{
    char *end;
    double value = strtod(text, &end);
    bool whole = option->kind != RF_OPT_REAL;
    bool is_number = end != text && !*end;
    bool is_in_range = value >= option->min && value <= option->max; /* false for NaN */
    if (!is_number || !is_in_range || (whole && value != floor(value)))
        return rf_fail(err, RF_ERR_INPUT, "\"%s\" is not allowed; give a %snumber from %.15g to %.15g", text,
                       whole ? "whole " : "", option->min, option->max);
    if (option->kind == RF_OPT_SEED) {
        ((rf_sampling *)field)->seeded = true;
        ((rf_sampling *)field)->seed = (uint64_t)value;
    } else if (whole) {
        *(int *)field = (int)value;
    } else {
        *(double *)field = value;
    }
    return true;
}

static bool read_bytes(const char *text, size_t *bytes, rf_error *err)
{
    static const rf_option_choice units[] = {{"", 30},   {"K", 10},   {"KB", 10},  {"KiB", 10}, {"M", 20},
                                             {"MB", 20}, {"MiB", 20}, {"G", 30},   {"GB", 30},  {"GiB", 30},
                                             {"T", 40},  {"TB", 40},  {"TiB", 40}, {0}};
    char *end;
    double value = strtod(text, &end);
    const rf_option_choice *unit = rf_option_choice_find(units, end + strspn(end, " "));
    if (end == text || !unit || !(value >= 0 && ldexp(value, unit->value) < 0x1p60))
        return rf_fail(err, RF_ERR_INPUT, "\"%s\" is not a size; write it like 22GiB or 512MiB", text);
    *bytes = (size_t)ldexp(value, unit->value);
    return true;
}

static bool read_seconds(const char *text, double *seconds, rf_error *err)
{
    static const rf_option_choice units[] = {{"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {0}};
    char *end;
    double value = strtod(text, &end);
    const rf_option_choice *unit = rf_option_choice_find(units, end + strspn(end, " "));
    if (end == text || !unit || !isfinite(value))
        return rf_fail(err, RF_ERR_INPUT, "\"%s\" is not a time; write it like 90s, 5m or 2h, or -1 for ever", text);
    *seconds = value * unit->value;
    return true;
}

static bool read_value(rf_config *config, const rf_option *option, const char *text, rf_error *err)
{
    void *field = (char *)config + option->offset;
    rf_curve unused;
    if (option->has_auto && strcmp(text, "-1") == 0)
        return !option->initial || read_value(config, option, option->initial, err);
    switch (option->kind) {
    case RF_OPT_INT:
    case RF_OPT_REAL:
    case RF_OPT_SEED:
        return read_number(option, text, field, err);
    case RF_OPT_BYTES:
        return read_bytes(text, field, err);
    case RF_OPT_SECONDS:
        return read_seconds(text, field, err);
    case RF_OPT_CHOICE:
        return read_choice(option, text, field, err);
    case RF_OPT_LIST:
        return rf_array_push((rf_words *)field, text, err);
    case RF_OPT_MODEL:
        /* A later error would quote the URL, with any password, to clients. */
        if (rf_is_url(text) && option->offset != offsetof(rf_config, engine.drafter))
            return rf_fail(err, RF_ERR_INPUT, "a URL is not allowed; give a path, or OWNER/REPO on huggingface.co");
        *(const char **)field = strcmp(text, "none") == 0 ? NULL : text;
        return true;
    case RF_OPT_CURVE:
        *(const char **)field = text;
        return rf_curve_parse(&unused, text, err);
    default:
        *(const char **)field = text;
        return true;
    }
}

bool rf_option_set(rf_config *config, const rf_option *option, const char *text, rf_error *err)
{
    if (option->offset == offsetof(rf_config, engine.model)) {
        if (!config->models.n)
            config->engine.model = text;
        return rf_array_push(&config->models, text, err);
    }
    bool is_drafter = option->offset == offsetof(rf_config, engine.drafter);
    if (is_drafter && rf_is_draft_head(text)) {
        config->engine.speculation.head = text; /* llama-server's -md also accepts a draft head */
        return true;
    }
    config->engine.plan.chosen |= is_drafter;
    config->names_reranker |= option->offset == offsetof(rf_config, engine.reranker);
    return read_value(config, option, text, err);
}

bool rf_option_refuses(const rf_option *option, const char *text)
{
    if (!option->remedy)
        return false;
    if (!text || !option->choices)
        return true;
    char *end, number[32];
    snprintf(number, sizeof number, "%g", strtod(text, &end)); /* so that 1.00 is 1 */
    return rf_option_choice_find(option->choices, end != text && !*end ? number : text) == NULL;
}

bool rf_config_init(rf_config *config, rf_error *err)
{
    *config = (rf_config){.keep_alive_s = NAN, .server.defaults.sampling = RF_SAMPLING_UNSET};
    for (const rf_option *option = rf_options; option < rf_options + rf_n_options; option++)
        if (option->initial && !read_value(config, option, option->initial, err))
            return false;
    return true;
}
