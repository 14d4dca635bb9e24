#include "cli/turn.h"

#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "base/utf8.h"
#include "os/io.h"

enum { POLL_MS = 50, BAR_CELLS = 24 };

/* Building the request */

static void write_message(rf_cli_turn *turn)
{
    rf_str document = turn->document;
    size_t images_end = turn->images->list.n ? turn->images->list.items[turn->images->list.n - 1].image.span.end : 0;
    while (document.n > images_end && rf_is_space(document.p[document.n - 1]))
        document.n--;
    rf_buf_put(&turn->message, document);
    if (document.n)
        rf_buf_puts(&turn->message, "\n\n");
    rf_buf_put(&turn->message, turn->question);
}

/* The request has its own copy of all text and images, since the engine may still read it after a turn was stopped. */
static rf_str copy_text(rf_request *request, rf_str text, rf_error *err)
{
    rf_buf repaired = {0};
    rf_utf8_repair(&repaired, text);
    rf_str copy =
        rf_buf_check(&repaired, err) ? rf_arena_copy(&request->arena, rf_buf_str(&repaired), err) : (rf_str){0};
    rf_buf_free(&repaired);
    return copy;
}

static bool fill_request(rf_request *request, const rf_cli_turn *turn, const rf_config *config, rf_error *err)
{
    rf_message *messages = rf_arena_alloc(&request->arena, turn->n_earlier + 2, sizeof *messages, err);
    rf_str *stops = rf_arena_alloc(&request->arena, config->stops.n + 1, sizeof *stops, err);
    if (!messages || !stops)
        return false;
    int n_messages = 0;
    if (config->system)
        messages[n_messages++] = (rf_message){RF_SYSTEM, .content = rf_cstr(config->system)};
    for (int i = 0; i < turn->n_earlier; i++)
        messages[n_messages++] = turn->earlier[i];
    messages[n_messages++] = (rf_message){RF_USER, .content = rf_buf_str(&turn->message)};
    for (rf_message *m = messages; m < messages + n_messages; m++) {
        m->content = copy_text(request, m->content, err);
        m->reasoning = copy_text(request, m->reasoning, err);
        if (!m->content.p || !m->reasoning.p || !rf_message_copy_images(m, &request->arena, err))
            return false;
    }
    if (!rf_message_take_images(&messages[n_messages - 1], turn->images, &request->arena, err))
        return false;
    for (size_t i = 0; i < config->stops.n; i++)
        if (*config->stops.items[i])
            stops[request->n_stops++] = rf_cstr(config->stops.items[i]);

    request->input = RF_INPUT_CHAT;
    request->chat = (rf_chat){.messages = messages, .n_messages = n_messages};
    request->stops = stops;
    if (!rf_defaults_apply(&config->server.defaults, request, err))
        return false;
    /* Without a document, the question may contain pasted text, and the planner finds the question in it. */
    if (!turn->document.n)
        return true;
    request->compress.query = copy_text(request, turn->question, err);
    return request->compress.query.p != NULL;
}

static rf_stream *submit(rf_cli_turn *turn, rf_engine *engine, const rf_config *config, rf_error *err)
{
    write_message(turn);
    rf_request *request = rf_buf_check(&turn->message, err) ? rf_request_new(err) : NULL;
    if (request && fill_request(request, turn, config, err))
        return rf_engine_submit(engine, request, err);
    rf_request_free(request);
    return NULL;
}

/* Printing the answer */

typedef struct {
    bool silent, showing_progress;
    FILE *unfinished; /* the stream whose last line has no newline yet, or NULL */
} display;

/* Erases the progress bar, and ends an unfinished line unless it is on the stream `next`. */
static void switch_stream(display *d, FILE *next)
{
    if (d->showing_progress)
        fputs("\r\033[K", stderr);
    if (d->unfinished && d->unfinished != next) {
        fputc('\n', d->unfinished);
        fflush(d->unfinished);
    }
    d->showing_progress = false;
    d->unfinished = NULL;
}

static void show_progress(display *d, const rf_event *event)
{
    if (!rf_io_is_terminal(RF_STDERR) || d->unfinished)
        return;
    char bar[BAR_CELLS + 1] = {0};
    for (int i = 0; i < BAR_CELLS; i++)
        bar[i] = i + 1 <= event->share_done * BAR_CELLS ? '#' : '-';
    const char *stage = event->scoring ? "scoring the prompt" : "reading the prompt";
    fprintf(stderr, "\r%s [%s] %3.0f%%\033[K", event->encoding ? "encoding an image" : stage, bar,
            100 * event->share_done);
    d->showing_progress = true;
}

/* A document can make a model write escape codes, so control characters are not sent to a terminal. */
static void write_text(FILE *out, rf_str text)
{
    bool is_terminal = rf_io_is_terminal(fileno(out));
    for (size_t at = 0, start = 0; at < text.n; start = at) {
        int32_t c = rf_utf8_next(text, &at);
        bool is_control = (c < ' ' && c != '\n' && c != '\t') || (c >= 0x7F && c < 0xA0);
        if (!is_terminal || !is_control)
            fwrite(text.p + start, 1, at - start, out);
    }
    fflush(out);
}

static void show_text(display *d, rf_buf *collected, FILE *out, rf_str text)
{
    rf_buf_put(collected, text);
    if (d->silent || !text.n)
        return;
    switch_stream(d, out);
    write_text(out, text);
    d->unfinished = rf_str_ends(text, "\n") ? NULL : out;
}

static void print_report(const rf_cli_turn *turn)
{
    rf_buf line = {0};
    rf_report_describe(&line, &turn->report);
    if (turn->is_cut_short)
        rf_log("the answer was cut short; --max-tokens and --context set its limit");
    rf_log("%s", rf_buf_str(&line).p);
    rf_buf_free(&line);
}

static bool handle_event(rf_cli_turn *turn, display *d, const rf_event *event, rf_error *err)
{
    if (event->kind == RF_EVENT_PROGRESS) {
        show_progress(d, event);
    } else if (event->kind == RF_EVENT_TEXT) {
        show_text(d, &turn->text, stdout, event->text);
    } else if (event->kind == RF_EVENT_REASONING) {
        show_text(d, &turn->reasoning, stderr, event->text);
    } else if (event->kind == RF_EVENT_DONE) {
        turn->is_done = true;
        turn->is_cut_short = event->finish == RF_FINISH_LENGTH;
        turn->report = *event->report;
    } else if (event->kind == RF_EVENT_ERROR) {
        *err = *event->error;
        return false;
    }
    return true;
}

static bool is_stopped(const rf_cli_turn *turn)
{
    return turn->stop && *turn->stop;
}

bool rf_cli_turn_run(rf_cli_turn *turn, rf_engine *engine, const rf_config *config, rf_error *err)
{
    display d = {.silent = turn->silent};
    rf_stream *stream = submit(turn, engine, config, err);
    bool ok = stream != NULL;
    while (ok && !turn->is_done && !ferror(stdout) && !is_stopped(turn)) {
        rf_event event;
        if (rf_stream_next(stream, &event, POLL_MS))
            ok = handle_event(turn, &d, &event, err);
    }
    switch_stream(&d, NULL);
    if (is_stopped(turn))
        clearerr(stdout); /* the signal may have interrupted a write */
    if (ferror(stdout))
        ok = rf_fail(err, RF_ERR_IO, "cannot write the answer: %s; send it somewhere else", strerror(errno));
    rf_stream_close(stream);
    if (ok && turn->is_done && !turn->silent)
        print_report(turn);
    return ok && rf_buf_check(&turn->text, err) && rf_buf_check(&turn->reasoning, err);
}

void rf_cli_turn_free(rf_cli_turn *turn)
{
    rf_buf_free(&turn->message);
    rf_buf_free(&turn->text);
    rf_buf_free(&turn->reasoning);
}
