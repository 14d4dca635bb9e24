#include "cli/scoring.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/macros.h"

enum { MAX_LINE_BYTES = 512 << 20 };

bool rf_scoring_open(rf_scoring *scoring, const rf_config *config, bool many, rf_error *err)
{
    const rf_engine_config *engine = &config->engine;
    if (!(scoring->be = rf_backend_open(engine->device, engine->n_threads, err)))
        return false;
    if (!(scoring->scorer = rf_engine_open_scorer(engine, scoring->be, scoring->missing, err)))
        return false;

    rf_scorer_start(scoring->scorer, many ? rf_scorer_room_alone(scoring->be) : (rf_scorer_room){0});
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (rf_scorer_problem(scoring->scorer, signal))
            scoring->missing[signal] = *rf_scorer_problem(scoring->scorer, signal);
    return true;
}

void rf_scoring_close(rf_scoring *scoring)
{
    rf_scorer_close(scoring->scorer);
    if (scoring->be)
        scoring->be->close(scoring->be);
}

/* False at the end of the file. */
static bool read_line(FILE *file, rf_buf *line)
{
    int c;
    while ((c = getc_unlocked(file)) != EOF && c != '\n')
        rf_buf_putc(line, (char)c);
    return c != EOF || line->n;
}

static bool handle_lines(FILE *file, const char *name, rf_line_handler *handle, void *context, rf_error *err)
{
    bool ok = true, more = true;
    for (long number = 1; ok && more; number++) {
        rf_buf line = {.max_bytes = MAX_LINE_BYTES};
        more = read_line(file, &line);
        if (rf_str_trim(rf_buf_str(&line)).n) {
            json_t *value = rf_buf_check(&line, err) ? rf_json_parse(rf_buf_str(&line), err) : NULL;
            ok = handle(context, value, err) || rf_fail_in(err, "%s, line %ld", name, number);
            json_decref(value);
        }
        rf_buf_free(&line);
    }
    return ok &&
           (!ferror(file) || rf_fail(err, RF_ERR_IO, "cannot read %s: %s; check the path", name, strerror(errno)));
}

bool rf_each_json_line(const char *const *paths, size_t n_paths, rf_line_handler *handle, void *context, rf_error *err)
{
    if (!n_paths && isatty(STDIN_FILENO))
        return rf_fail(err, RF_ERR_INPUT, "there are no lines to read; name a file with --file, or pipe them in");
    bool ok = true;
    for (size_t i = 0; ok && i < RF_MAX(n_paths, 1); i++) {
        bool piped = !n_paths || strcmp(paths[i], "-") == 0;
        FILE *file = piped ? stdin : fopen(paths[i], "rbe");
        if (!file)
            return rf_fail(err, RF_ERR_IO, "cannot read %s: %s; check the path", paths[i], strerror(errno));
        ok = handle_lines(file, piped ? "standard input" : paths[i], handle, context, err);
        if (!piped)
            fclose(file);
    }
    return ok;
}

bool rf_line_string(const json_t *line, const char *key, rf_str *value, rf_error *err)
{
    *value = rf_json_str(json_object_get(line, key));
    return value->p || rf_fail(err, RF_ERR_INPUT, "each line must be an object with a string \"%s\"", key);
}
