/* ask.c: one answer. Standard output gets the answer alone, so that it can be piped; the rest goes to standard error.
 */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/input.h"

#define MAX_DOCUMENT_BYTES (256 * RF_MIB)

typedef struct {
    rf_buf system, user;
    rf_str question; /* the end of `user` */
} prompt_text;

typedef struct {
    bool json, terminal;
    rf_buf text, reasoning;
    bool showing_progress;
    FILE *unfinished; /* where a line has been begun, or NULL */
} display;

static bool read_prompt(const rf_config *config, prompt_text *text, rf_error *err)
{
    if (!rf_input_read(config, &text->user, err))
        return false;
    while (text->user.n && rf_is_space(text->user.p[text->user.n - 1]))
        rf_buf_truncate(&text->user, text->user.n - 1);
    if (text->user.n)
        rf_buf_puts(&text->user, "\n\n");
    size_t start = text->user.n;
    rf_input_question(config, &text->user);
    text->question = rf_str_from(rf_buf_str(&text->user), start);
    rf_utf8_mend(&text->system, rf_cstr(config->system));
    if (!rf_buf_check(&text->user, err) || !rf_buf_check(&text->system, err))
        return false;
    return rf_str_trim(text->question).n ||
           rf_fail(err, RF_ERR_INPUT, "the question is empty; put it after the options, in quotes");
}

/* It borrows `text` and `config`, which outlive the engine. */
static rf_request *make_request(const rf_config *config, const prompt_text *text, rf_error *err)
{
    rf_request *request = rf_request_new(err);
    rf_message *messages = request ? rf_arena_alloc(&request->arena, 2, sizeof *messages, err) : NULL;
    rf_str *stops = messages ? rf_arena_alloc(&request->arena, config->stops.n + 1, sizeof *stops, err) : NULL;
    if (!stops) {
        rf_request_free(request);
        return NULL;
    }
    int n_messages = 0;
    if (config->system)
        messages[n_messages++] = (rf_message){.role = RF_SYSTEM, .content = rf_buf_str(&text->system)};
    messages[n_messages++] = (rf_message){.role = RF_USER, .content = rf_buf_str(&text->user)};
    for (size_t i = 0; i < config->stops.n; i++)
        if (*config->stops.items[i])
            stops[request->n_stops++] = rf_cstr(config->stops.items[i]);

    request->input = RF_INPUT_CHAT;
    request->chat = (rf_chat){.messages = messages, .n_messages = n_messages};
    request->stops = stops;
    request->max_tokens = config->max_tokens;
    request->sampling = config->sampling;
    request->compress.query = text->question;
    return request;
}

/* Ends or erases the line, unless `next` is to go on with it. */
static void turn_to(display *d, FILE *next)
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
    if (!d->terminal)
        return;
    fprintf(stderr, "\r%s the prompt: %3.0f%%\033[K", event->scoring ? "scoring" : "reading", 100 * event->share_done);
    d->showing_progress = true;
}

static void show_text(display *d, rf_buf *kept, FILE *out, rf_str text)
{
    if (d->json) {
        rf_buf_put(kept, text);
    } else if (text.n) {
        turn_to(d, out);
        fwrite(text.p, 1, text.n, out);
        fflush(out);
        d->unfinished = rf_str_ends(text, "\n") ? NULL : out;
    }
}

static bool print_json(const display *d, const rf_event *done, rf_error *err)
{
    if (!rf_buf_check(&d->text, err) || !rf_buf_check(&d->reasoning, err))
        return false;
    json_t *object =
        json_pack("{s:o, s:o*, s:s, s:o}", "text", rf_json_string(rf_buf_str(&d->text)), "reasoning",
                  d->reasoning.n ? rf_json_string(rf_buf_str(&d->reasoning)) : NULL, "finish_reason",
                  done->finish == RF_FINISH_LENGTH ? "length" : "stop", "riffle", rf_report_json(done->report));
    rf_buf line = {0};
    rf_json_dump(&line, object);
    bool ok = rf_buf_check(&line, err);
    if (ok)
        puts(line.p);
    rf_buf_free(&line);
    json_decref(object);
    return ok;
}

static void print_report(const rf_event *done)
{
    rf_buf line = {0};
    rf_report_describe(&line, done->report);
    if (done->finish == RF_FINISH_LENGTH)
        rf_log("the answer was cut short; --max-tokens and --context set its limit");
    rf_log("%s", rf_buf_str(&line).p);
    rf_buf_free(&line);
}

static bool show_answer(rf_stream *stream, display *d, rf_error *err)
{
    rf_event event;
    while (rf_stream_next(stream, &event, -1) && event.kind != RF_EVENT_DONE && event.kind != RF_EVENT_ERROR) {
        if (event.kind == RF_EVENT_PROGRESS)
            show_progress(d, &event);
        else if (event.kind == RF_EVENT_TEXT)
            show_text(d, &d->text, stdout, event.text);
        else if (event.kind == RF_EVENT_REASONING)
            show_text(d, &d->reasoning, stderr, event.text);
        if (ferror(stdout))
            break;
    }
    turn_to(d, NULL);
    if (event.kind == RF_EVENT_ERROR) {
        *err = *event.error;
        return false;
    }
    if (d->json && !print_json(d, &event, err))
        return false;
    if (fflush(stdout) != 0 || ferror(stdout))
        return rf_fail(err, RF_ERR_IO, "cannot write the answer: %s; send it somewhere else", strerror(errno));
    if (!d->json)
        print_report(&event);
    return true;
}

bool rf_command_ask(const rf_config *config, rf_error *err)
{
    rf_engine_config alone = config->engine;
    alone.n_parallel = 1;
    alone.cache_ram_bytes = alone.cache_disk_bytes = 0;

    prompt_text text = {.user = {.max_bytes = MAX_DOCUMENT_BYTES}};
    display d = {.json = config->json, .terminal = isatty(STDERR_FILENO)};
    rf_engine *engine = read_prompt(config, &text, err) ? rf_engine_open(&alone, err) : NULL;
    rf_request *request = engine ? make_request(config, &text, err) : NULL;
    rf_stream *stream = request ? rf_engine_submit(engine, request, err) : NULL;
    bool ok = stream && show_answer(stream, &d, err);

    rf_stream_close(stream);
    rf_engine_close(engine);
    rf_buf_free(&text.system);
    rf_buf_free(&text.user);
    rf_buf_free(&d.text);
    rf_buf_free(&d.reasoning);
    return ok;
}
