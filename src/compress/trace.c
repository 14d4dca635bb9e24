#include "compress/trace.h"

#include <errno.h>
#include <limits.h>
#include <math.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "compress/evidence/evidence.h"
#include "os/io.h"

enum { VERSION = 2, MAX_TOKENS = INT_MAX / 2, MAX_SCORE = 1000000 };

json_t *rf_signals_json(rf_signals signals)
{
    json_t *names = json_array();
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (signals & RF_SIGNAL(signal))
            names = rf_json_push(names, json_string(rf_signal_name(signal)));
    return names;
}

/* Nine digits give a float back exactly. */
static void put_units(rf_buf *out, const rf_scores *scores)
{
    for (const rf_unit *unit = scores->units; unit < scores->units + scores->n_units; unit++) {
        rf_buf_printf(out, "%s[%zu,%d,%d,%.9g", unit == scores->units ? "" : ",", unit->span.end, unit->n_tokens,
                      unit->needs, unit->score);
        for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
            rf_buf_printf(out, ",%.2f", unit->by_signal[signal]);
        rf_buf_printf(out, ",\"%s\"]", rf_reason_name(unit->reason));
    }
}

static bool make_line(rf_buf *out, const rf_scores *scores, rf_str question, rf_error *err)
{
    json_t *head = json_pack("{s:i, s:o, s:o, s:o, s:b, s:f, s:s}", "version", VERSION, "question",
                             rf_json_string(question), "text", rf_json_string(scores->text), "signals",
                             rf_signals_json(scores->signals), "flat", scores->flat, "confidence",
                             round(100.0 * scores->confidence) / 100, "verdict", rf_verdict_name(scores->verdict));
    if (!head)
        return rf_fail_memory(err);
    rf_json_dump(out, head);
    json_decref(head);
    if (!rf_buf_check(out, err))
        return false;
    rf_buf_truncate(out, out->n - 1); /* the closing brace */
    rf_buf_puts(out, ",\"units\":[");
    put_units(out, scores);
    rf_buf_puts(out, "]}\n");
    return rf_buf_check(out, err);
}

/* One write lets several processes share a trace. If the disk fills up, the partial line is removed. */
static bool append_line(const char *path, rf_str line, rf_error *err)
{
    int fd = rf_io_open(path, RF_OPEN_WRITE | RF_OPEN_APPEND | RF_OPEN_CREATE | RF_OPEN_PRIVATE);
    int64_t n_written = fd < 0 ? -1 : rf_io_write(fd, line.p, line.n);
    int cause = n_written < 0 ? errno : ENOSPC;
    bool ok = n_written == (int64_t)line.n;
    if (!ok && n_written > 0 && !rf_io_resize(fd, rf_io_position(fd) - n_written))
        cause = errno;
    if (fd >= 0)
        rf_io_close(fd);
    return ok || rf_fail(err, RF_ERR_IO, "cannot write %s: %s; name another file with --trace", path, strerror(cause));
}

bool rf_trace_check(const char *path, rf_error *err)
{
    return append_line(path, RF_STR(""), err);
}

bool rf_trace_append(const char *path, const rf_scores *scores, rf_str question, rf_error *err)
{
    rf_buf line = {0};
    bool ok = make_line(&line, scores, question, err) && append_line(path, rf_buf_str(&line), err);
    rf_buf_free(&line);
    return ok;
}

json_t *rf_trace_json(const rf_scores *scores, rf_str question, rf_error *err)
{
    rf_buf line = {0};
    json_t *value = make_line(&line, scores, question, err) ? rf_json_parse(rf_buf_str(&line), err) : NULL;
    rf_buf_free(&line);
    return value;
}

static bool parse_unit(rf_scores *scores, rf_unit *unit, json_t *row)
{
    json_int_t end;
    double values[1 + RF_N_SIGNALS];
    size_t start = unit == scores->units ? 0 : unit[-1].span.end;
    if (json_unpack(row, "[IiiFFFF]", &end, &unit->n_tokens, &unit->needs, &values[0], &values[1], &values[2],
                    &values[3]) != 0)
        return false;
    if (end <= (json_int_t)start || end > (json_int_t)scores->text.n || rf_utf8_floor(scores->text, end) != (size_t)end)
        return false;
    if (unit->n_tokens < 0 || unit->n_tokens > MAX_TOKENS - scores->n_tokens)
        return false;
    if (unit->needs < -1 || unit->needs >= scores->n_units)
        return false;
    for (size_t i = 0; i < RF_COUNT(values); i++)
        if (fabs(values[i]) > MAX_SCORE)
            return false;
    unit->span = (rf_span){start, end};
    unit->score = (float)values[0];
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        unit->by_signal[signal] = (float)values[1 + signal];
    for (rf_reason reason = 0; reason < RF_N_REASONS; reason++)
        if (rf_str_is(rf_json_str(json_array_get(row, 4 + RF_N_SIGNALS)), rf_reason_name(reason)))
            unit->reason = reason;
    scores->n_tokens += unit->n_tokens;
    return true;
}

/* Any units must reach the end of the text, and their `needs` must form no cycle. */
static bool are_units_valid(const rf_scores *scores)
{
    for (int unit = 0; unit < scores->n_units; unit++)
        for (int i = scores->units[unit].needs, n_needed = 1; i >= 0; i = scores->units[i].needs, n_needed++)
            if (n_needed > RF_MAX_NEEDED)
                return false;
    return !scores->n_units || scores->units[scores->n_units - 1].span.end == scores->text.n;
}

static bool parse_scores(rf_scores *scores, json_t *line, rf_error *err)
{
    json_t *units = json_object_get(line, "units"), *signals = json_object_get(line, "signals");
    scores->text = rf_json_str(json_object_get(line, "text"));
    scores->flat = json_is_true(json_object_get(line, "flat"));
    scores->confidence = (float)fmin(fmax(json_number_value(json_object_get(line, "confidence")), 0), 1);
    for (rf_verdict verdict = 0; verdict < RF_N_VERDICTS; verdict++)
        if (rf_str_is(rf_json_str(json_object_get(line, "verdict")), rf_verdict_name(verdict)))
            scores->verdict = verdict;
    scores->n_units = (int)json_array_size(units);
    for (size_t i = 0; i < json_array_size(signals); i++)
        for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
            if (rf_str_is(rf_json_str(json_array_get(signals, i)), rf_signal_name(signal)))
                scores->signals |= RF_SIGNAL(signal);
    scores->units = rf_alloc(scores->n_units, sizeof *scores->units, err);
    if (!scores->units)
        return false;
    bool ok = scores->text.p && json_is_array(units);
    for (int i = 0; ok && i < scores->n_units; i++)
        ok = parse_unit(scores, &scores->units[i], json_array_get(units, i));
    if (!ok || !are_units_valid(scores))
        return rf_fail(err, RF_ERR_INPUT, "its units do not match its text; record the trace again");
    return true;
}

rf_scores *rf_trace_parse(json_t *line, rf_str *question, rf_error *err)
{
    json_int_t version = json_integer_value(json_object_get(line, "version"));
    if (version < 1 || version > VERSION) {
        rf_error_set(err, RF_ERR_INPUT, "it is not a trace of version 1 to %d; record one with --trace", VERSION);
        return NULL;
    }
    *question = rf_json_str(json_object_get(line, "question"));
    rf_scores *scores = rf_alloc(1, sizeof *scores, err);
    if (scores && parse_scores(scores, line, err))
        return scores;
    rf_scores_free(scores);
    return NULL;
}
