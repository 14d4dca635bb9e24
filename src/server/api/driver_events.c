/* driver_events.c: submits each choice to the engine in turn, and handles its events. */
#include "base/macros.h"
#include "os/clock.h"
#include "server/api/driver.h"
#include "server/api/reply_memory.h"
#include "server/parse/payload.h"

/* Choices */

static rf_str last_text(const rf_request *request)
{
    const rf_chat *chat = &request->chat;
    return chat->n_messages ? chat->messages[chat->n_messages - 1].content : request->text;
}

static bool relays(const rf_driver *d)
{
    return !d->call.lease->model && d->dialect->read_relayed;
}

void rf_driver_announce_choice(rf_driver *d)
{
    if (d->is_announced)
        return;
    d->is_announced = true;
    if (d->answer.options.streamed && !relays(d) && d->dialect->begin)
        d->dialect->begin(&d->answer);
    rf_driver_add_text(d, RF_ANSWER_TEXT, d->answer.options.echo);
}

/* Submits the choice's request, if its model is loaded within `timeout_ms`. */
static void submit_when_loaded(rf_driver *d, int timeout_ms)
{
    rf_answer *answer = &d->answer;
    rf_lease *lease = d->call.lease;
    if (!lease->engine && (!rf_lease_load(lease, timeout_ms, &answer->error) || !lease->engine))
        return;
    rf_request *request = d->unsubmitted;
    d->unsubmitted = NULL;
    if (answer->choice->index == 0)
        answer->load_ms = rf_now_ms() - answer->began_ms;
    rf_error refusal;
    d->stream = rf_engine_submit(lease->engine, request, &refusal);
    if (!d->stream) {
        answer->error = refusal;
        return;
    }
    rf_call_show_prompt(&d->call, rf_stream_prompt_tokens(d->stream), last_text(request));
    if (!answer->options.shares_prompt)
        answer->usage.prompt += rf_stream_prompt_tokens(d->stream);
    rf_driver_announce_choice(d);
}

/* llama-server's "__verbose", with the prompt before any compression. */
static bool keep_verbose(rf_driver *d, const rf_request *request)
{
    const rf_model *model = d->call.lease->model;
    if (d->answer.options.streamed || request->input != RF_INPUT_CHAT || !model || !model->tpl)
        return true;
    rf_prompt prompt = {.max_tokens = 1}; /* only its text is needed */
    bool ok = rf_template_apply(model->tpl, &request->chat, &prompt, &d->answer.error);
    if (ok)
        d->verbose = json_pack("{s:o}", "prompt", rf_json_string(rf_buf_str(&prompt.text)));
    rf_prompt_free(&prompt);
    return ok && (d->verbose || rf_fail_memory(&d->answer.error));
}

bool rf_driver_begin_choice(rf_driver *d, int index)
{
    rf_answer *answer = &d->answer;
    const rf_service *service = d->call.service;
    const rf_lease *lease = d->call.lease;
    if (index)
        d->call.entry = rf_activity_begin(d->call.activity, d->call.route);
    rf_request *request = rf_read_request(relays(d) ? d->dialect->read_relayed : d->dialect->read, answer->body, lease,
                                          index, &answer->options, &answer->error);
    if (!request)
        return false;
    if (index == 0 && !rf_reply_memory_reserve(&d->call, request, &answer->options, &answer->error)) {
        rf_request_free(request);
        return false;
    }
    answer->choice = &answer->choices[index];
    *answer->choice =
        (rf_choice){.index = index, .has_logprobs = request->top_logprobs >= 0, .tokenizer = lease->tokenizer};
    request->tenant = d->call.tenant;
    request->is_admitted = index > 0;
    answer->request = d->unsubmitted = request;
    d->is_announced = false;
    if (index == 0 && service->config->is_verbose && !keep_verbose(d, request))
        return false;
    submit_when_loaded(d, 0);
    return !answer->error.code;
}

static void log_report(const rf_driver *d)
{
    rf_buf line = {0};
    rf_report_describe(&line, &d->answer.report);
    rf_call_log(&d->call, 200, rf_buf_str(&line).p);
    rf_buf_free(&line);
}

static void add_usage(rf_driver *d, const rf_report *report)
{
    rf_usage *usage = &d->answer.usage;
    if (!d->answer.options.shares_prompt) {
        usage->prompt += report->prompt_tokens - rf_stream_prompt_tokens(d->stream); /* corrects an estimate */
        usage->cached += RF_MIN(report->cached_tokens, report->prompt_tokens);
    }
    usage->reply += report->reply_tokens;
    usage->reasoning += report->reasoning_tokens;
}

static void end_choice(rf_driver *d, const rf_event *event)
{
    rf_answer *answer = &d->answer;
    rf_choice *choice = answer->choice;
    const rf_report *report = event->report;
    answer->report = *report;
    if (answer->options.n_left_out)
        rf_report_note(&answer->report, "attachments that cannot be read were replaced by a note: %d",
                       answer->options.n_left_out);
    if (answer->options.note)
        rf_report_note(&answer->report, "%s", answer->options.note);
    choice->finish = event->finish;
    choice->hit_context_limit =
        event->finish == RF_FINISH_LENGTH && d->call.lease->model && report->reply_tokens < answer->request->max_tokens;
    choice->stop = (rf_str){rf_driver_copy_text(d, event->text), event->text.n};
    add_usage(d, report);
    log_report(d);

    if (!rf_choice_is_cut_short(choice))
        rf_driver_set_think_tags(d, false);
    d->is_in_think_tags = false;
    rf_driver_close_part(d, rf_choice_is_cut_short(choice));
    if (d->dialect->result)
        choice->result = d->dialect->result(answer);
    rf_stream_close(d->stream);
    answer->request = NULL;
    d->stream = NULL;
    if (answer->error.code)
        return;
    answer->done = choice->index + 1 == answer->options.n_choices;
    if (answer->options.streamed && answer->is_relayed)
        rf_buf_puts(&answer->out.text, "data: [DONE]\n\n");
    else if (answer->options.streamed)
        d->dialect->end(answer);
    if (!answer->done)
        rf_driver_begin_choice(d, choice->index + 1);
}

/* Events */

/* Rendering and scoring take most of a prompt's memory. They are over once the last choice is past scoring. */
static void release_prompt_scratch(rf_driver *d, const rf_event *event)
{
    bool is_scoring = event->kind == RF_EVENT_PROGRESS && event->scoring;
    bool is_last_choice = d->answer.choice->index + 1 == d->answer.options.n_choices;
    if (d->is_prompt_prepared || is_scoring || !is_last_choice)
        return;
    d->is_prompt_prepared = true;
    rf_payload_release_scratch(d->call.exchange);
}

static json_t *prefill_json(rf_prefill_progress progress)
{
    return json_pack("{s:i, s:i, s:i, s:I}", "total", progress.n_prompt, "cache", progress.n_cached, "processed",
                     progress.n_done, "time_ms", (json_int_t)progress.ms);
}

static void handle_event(rf_driver *d, const rf_event *event)
{
    rf_activity_update(d->call.activity, d->call.entry, event);
    release_prompt_scratch(d, event);
    d->answer.n_tokens_so_far = event->n_reply_tokens;
    switch (event->kind) {
    case RF_EVENT_PROGRESS:
    case RF_EVENT_KEPT:
        if (d->dialect->progress)
            d->dialect->progress(&d->answer, event);
        break;
    case RF_EVENT_PREFILL:
        if (d->dialect->prefill)
            d->dialect->prefill(&d->answer, prefill_json(event->prefill));
        break;
    case RF_EVENT_TEXT:
        rf_driver_set_think_tags(d, false);
        rf_driver_add_text(d, RF_ANSWER_TEXT, event->text);
        break;
    case RF_EVENT_REASONING:
        rf_driver_add_reasoning(d, event->text);
        break;
    case RF_EVENT_CALL:
        rf_driver_set_think_tags(d, false);
        rf_driver_add_call(d, event->text);
        break;
    case RF_EVENT_ARGUMENTS:
        rf_driver_add_arguments(d, event->text);
        break;
    case RF_EVENT_LOGPROB:
        rf_driver_add_logprob(d, event);
        break;
    case RF_EVENT_RELAYED:
        d->answer.is_relayed = true;
        rf_buf_printf(&d->answer.out.text, d->answer.options.streamed ? "data: %s\n\n" : "%s", event->text.p);
        break;
    case RF_EVENT_DONE:
        end_choice(d, event);
        break;
    case RF_EVENT_ERROR:
        d->answer.error = *event->error;
        break;
    }
}

bool rf_driver_step(rf_driver *d, int timeout_ms)
{
    rf_event event;
    bool has_event = false, is_wanted = rf_exchange_wanted(d->call.exchange, &d->answer.error);
    if (is_wanted && d->unsubmitted)
        submit_when_loaded(d, timeout_ms);
    else if (is_wanted)
        has_event = rf_stream_next(d->stream, &event, timeout_ms);
    if (has_event)
        handle_event(d, &event);
    rf_buf_check(&d->answer.out.text, &d->answer.error);
    return has_event;
}
