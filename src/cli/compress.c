/* compress.c: `riffle compress` scores and selects with no target model: one text, lines of JSON, or a saved trace. */
#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/lines.h"
#include "cli/scoring.h"
#include "compress/evidence/evidence.h"
#include "compress/explain.h"
#include "compress/select.h"
#include "compress/trace.h"
#include "os/file.h"
#include "os/io.h"
#include "plan/question/question.h"

typedef struct {
    const rf_config *config;
    double keep; /* 0: the budget follows the evidence */
    rf_scoring scoring;
    rf_buf page; /* for --html */
    json_int_t n_replayed;

    json_t *last_line; /* --jsonl: the last that was scored, */
    rf_scores *scores; /* and its scores */
} compressor;

static bool print_spans(json_t *id, const rf_explanation *outcome, rf_error *err)
{
    json_t *kept = json_array();
    for (const rf_span *span = outcome->kept->items; span < RF_END(outcome->kept); span++)
        kept = rf_json_push(kept, json_pack("[II]", (json_int_t)span->start, (json_int_t)span->end));
    return rf_print_json(json_pack("{s:O?, s:o, s:o, s:b, s:s}", "id", id, "kept", kept, "signals",
                                   rf_signals_json(outcome->scores->signals), "flat", outcome->scores->flat, "verdict",
                                   rf_verdict_name(outcome->scores->verdict)),
                         err);
}

static bool print_text(const compressor *c, const rf_explanation *outcome, rf_error *err)
{
    rf_str text = outcome->scores->text;
    rf_buf out = {0}, summary = {0};
    if (c->n_replayed > 1)
        rf_buf_putc(&out, '\n');
    if (c->config->explain)
        rf_explain_table(&out, outcome, rf_io_is_terminal(RF_STDOUT));
    else
        rf_splice(&out, text, (rf_span){0, text.n}, outcome->kept);
    if (!rf_str_ends(rf_buf_str(&out), "\n"))
        rf_buf_putc(&out, '\n');
    bool ok = rf_print(&out, err);
    rf_explain_summary(&summary, outcome);
    if (ok)
        rf_log("%s%s", rf_buf_str(&summary).p, outcome->kept->n ? "" : "; no whole sentence fits, so raise --keep");
    rf_buf_free(&summary);
    return ok;
}

/* Selects, and writes the result in each form that was asked for. */
static bool show(compressor *c, rf_scores *scores, rf_str question, double keep, json_t *id, rf_error *err)
{
    rf_question_judge(scores, question);
    rf_spans kept = {0};
    rf_explanation outcome = {scores, question, &kept, .fixed_share = keep > 0};
    bool ok = rf_select_default(scores, keep, &kept, err) &&
              (c->config->jsonl ? print_spans(id, &outcome, err) : print_text(c, &outcome, err));
    if (ok && c->config->html)
        rf_explain_html(&c->page, &outcome);
    free(kept.items);
    return ok;
}

static bool start(compressor *c, rf_error *err)
{
    if (!rf_scoring_open(&c->scoring, c->config, c->config->jsonl, err))
        return false;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (c->scoring.missing[signal].code)
            rf_warn("scoring without the %s: %s", rf_signal_name(signal), c->scoring.missing[signal].message);
    return true;
}

/* Replaces the compressor's scores. */
static bool score(compressor *c, rf_str text, rf_str question, rf_error *err)
{
    rf_score_job job = {text, question, .signals = rf_scorer_signals(c->scoring.scorer)};
    rf_scores_free(c->scores);
    if (!(c->scores = rf_score(c->scoring.scorer, &job, err)))
        return false;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (c->scores->problems[signal].code)
            rf_warn("scored without the %s: %s", rf_signal_name(signal), c->scores->problems[signal].message);
    const char *trace = c->config->engine.plan.trace;
    return !trace || rf_trace_append(trace, c->scores, question, err);
}

static bool read_input(const rf_config *config, rf_buf *document, rf_buf *question, rf_error *err)
{
    if (!rf_input_question(config, question, err) || !rf_input_read(config, document, NULL, err))
        return false;
    if (!rf_str_trim(rf_buf_str(document)).n)
        return rf_fail(err, RF_ERR_INPUT, "there is no text to compress; name a file with --file, or pipe one in");
    return true;
}

static bool compress_text(compressor *c, rf_error *err)
{
    rf_buf document = {.max_bytes = RF_MAX_DOCUMENT_BYTES}, question = {0};
    bool ok = read_input(c->config, &document, &question, err) && start(c, err) &&
              score(c, rf_buf_str(&document), rf_buf_str(&question), err) &&
              show(c, c->scores, rf_buf_str(&question), c->keep, NULL, err);
    rf_buf_free(&document);
    rf_buf_free(&question);
    return ok;
}

static bool read_keep(const json_t *line, double *keep, rf_error *err)
{
    json_t *value = json_object_get(line, "keep");
    if (!value || json_is_null(value))
        return true;
    *keep = json_number_value(value);
    return (*keep > 0 && *keep <= 1) || rf_fail(err, RF_ERR_INPUT, "\"keep\" must be a number above 0 and at most 1");
}

static bool repeats(const json_t *line, const json_t *last)
{
    return json_equal(json_object_get(line, "question"), json_object_get(last, "question")) &&
           json_equal(json_object_get(line, "document"), json_object_get(last, "document"));
}

static bool compress_line(void *context, json_t *line, rf_error *err)
{
    compressor *c = context;
    rf_str document, question;
    double keep = c->keep;
    json_t *id = json_object_get(line, "id");
    if (!line || !rf_line_string(line, "document", &document, err) ||
        !rf_line_string(line, "question", &question, err) || !read_keep(line, &keep, err))
        return rf_print_json(json_pack("{s:O?, s:o}", "id", id, "error", rf_json_string(rf_cstr(err->message))), err);
    if (!repeats(line, c->last_line)) {
        json_decref(c->last_line);
        c->last_line = json_incref(line);
        if (!score(c, document, question, err))
            return false;
    }
    return show(c, c->scores, question, keep, id, err);
}

static bool replay_line(void *context, json_t *line, rf_error *err)
{
    compressor *c = context;
    rf_str question;
    rf_scores *scores = line ? rf_trace_parse(line, &question, err) : NULL;
    json_t *id = json_integer(++c->n_replayed);
    bool ok = scores && show(c, scores, question, c->keep, id, err);
    json_decref(id);
    rf_scores_free(scores);
    return ok;
}

/* Whether `output` is one of the files that the command reads. */
static bool is_input(const rf_config *config, const char *output)
{
    rf_file_info written, read;
    if (!output || !rf_fs_info(output, &written) || written.kind != RF_FILE_REGULAR)
        return false;
    for (size_t i = 0; i < config->files.n; i++)
        if (rf_fs_info(config->files.items[i], &read) && rf_is_same_file(read.id, written.id))
            return true;
    return config->replay && rf_fs_info(config->replay, &read) && rf_is_same_file(read.id, written.id);
}

static bool check_options(const rf_config *config, rf_error *err)
{
    if (config->replay && (config->arguments.n || config->files.n || config->engine.plan.trace))
        return rf_fail(err, RF_ERR_INPUT,
                       "a trace holds its own texts and questions; give --replay no question, --file or --trace");
    if (config->jsonl && (config->arguments.n || config->explain))
        return rf_fail(err, RF_ERR_INPUT,
                       "--jsonl reads and writes only lines of JSON; give it no question or --explain");
    if (is_input(config, config->html) || is_input(config, config->engine.plan.trace))
        return rf_fail(err, RF_ERR_INPUT, "--html or --trace would write to a file that is read; name a new file");
    return true;
}

static bool run(compressor *c, rf_error *err)
{
    const rf_config *config = c->config;
    if (config->replay)
        return rf_each_json_line(&config->replay, 1, config->encoding, replay_line, c, err) &&
               (c->n_replayed ||
                rf_fail(err, RF_ERR_INPUT, "%s is empty; record a trace with --trace", config->replay));
    if (config->jsonl)
        return start(c, err) &&
               rf_each_json_line(config->files.items, config->files.n, config->encoding, compress_line, c, err);
    return compress_text(c, err);
}

/* A link, a pipe or a device is written through, not replaced. */
static bool write_page(const char *path, rf_str page, rf_error *err)
{
    rf_file_info info;
    if (!rf_fs_own_info(path, &info) || info.kind == RF_FILE_REGULAR)
        return rf_file_replace(path, &page, 1, err);
    int fd = rf_io_open(path, RF_OPEN_WRITE | RF_OPEN_CREATE | RF_OPEN_EMPTY);
    bool ok = fd >= 0 && rf_file_write_all(fd, page);
    ok = fd >= 0 && rf_io_close(fd) && ok;
    return ok || rf_fail(err, RF_ERR_IO, "cannot write %s: %s; give --html another path", path, strerror(errno));
}

bool rf_command_compress(const rf_config *config, rf_error *err)
{
    compressor c = {config, .keep = config->engine.plan.keep};
    rf_explain_html_head(&c.page);
    bool ok = check_options(config, err) && run(&c, err) && rf_buf_check(&c.page, err) &&
              (!config->html || write_page(config->html, rf_buf_str(&c.page), err));
    rf_buf_free(&c.page);
    rf_scores_free(c.scores);
    json_decref(c.last_line);
    rf_scoring_close(&c.scoring);
    return ok;
}
