#include "multipass/run.h"

#include "chat/json_text.h"
#include "request/stream_writer.h"
#include "upstream/json_fields.h"

enum { HANG_UP_CHECK_MS = 20 };

bool rf_run_next_event(rf_stream *pass, rf_stream *client, rf_progress_range progress, rf_event *event, rf_error *err)
{
    while (!rf_stream_abandoned(client)) {
        if (!rf_stream_next(pass, event, HANG_UP_CHECK_MS))
            continue;
        if (event->kind == RF_EVENT_ERROR) {
            *err = *event->error;
            return false;
        }
        if (event->kind != RF_EVENT_PROGRESS)
            return true;
        event->share_done = progress.start + event->share_done * (progress.end - progress.start);
        rf_stream_write(client, event, &(rf_error){0}); /* nothing depends on progress */
    }
    return rf_fail(err, RF_ERR_CANCELLED, "the client hung up");
}

void rf_run_add_work(rf_report *sum, const rf_report *pass)
{
    sum->cached_tokens += pass->cached_tokens;
    sum->prefilled_tokens += pass->prefilled_tokens;
    sum->images_encoded += pass->images_encoded;
    sum->encode_ms += pass->encode_ms;
    sum->score_ms += pass->score_ms;
    sum->prefill_ms += pass->prefill_ms;
    sum->signals |= pass->signals;
}

static void record_end(rf_run *run, const rf_event *done)
{
    rf_report *report = &run->report;
    run->finish = done->finish;
    run->stop = done->text;
    *report = *done->report;
    rf_run_add_work(report, &run->earlier);
    if (!run->earlier.n_pieces)
        return;
    report->n_pieces = run->earlier.n_pieces;
    report->prompt_tokens = run->split.n_prompt;

    /* The last pass's own reason begins by saying that compression was off for it. The clauses after that are kept. */
    const char *caveats = strstr(done->report->reason, "; ");
    memcpy(report->reason, run->earlier.reason, sizeof report->reason);
    if (caveats)
        rf_report_note(report, "%s", caveats + 2);
}

/* The last object of a relayed reply contains the report of its own pass. This writes it with the report of all. */
static bool write_with_report(const rf_run *run, rf_str relayed, rf_error *err)
{
    json_t *object = rf_json_parse(relayed, err);
    if (!object)
        return false;
    json_t *usage = json_object_get(object, "usage");
    if (json_is_object(usage)) {
        int n_prompt = run->report.prompt_tokens, n_total = n_prompt + rf_count_at(usage, "completion_tokens");
        json_t *counts = json_pack("{s:i, s:i}", "prompt_tokens", n_prompt, "total_tokens", n_total);
        object = rf_json_with(object, "usage", rf_json_merge(rf_shallow_copy(usage), counts));
    }
    object = rf_json_with(object, "riffle", rf_report_json(&run->report));
    rf_buf text = {0};
    rf_json_put(&text, object);
    json_decref(object);
    rf_event event = {RF_EVENT_RELAYED, .text = rf_buf_str(&text)};
    bool ok = rf_buf_check(&text, err) && rf_stream_write(run->stream, &event, err);
    rf_buf_free(&text);
    return ok;
}

static bool has_outdated_report(const rf_run *run, const rf_event *event)
{
    if (event->kind != RF_EVENT_RELAYED || run->earlier.cached_tokens + run->earlier.prefilled_tokens == 0)
        return false;
    return rf_str_find(event->text, RF_STR("\"riffle\":"), 0) != RF_NOT_FOUND;
}

/* An object that seems to contain the report waits in `held`, until the next event shows whether it was the last. */
static bool forward_event(rf_run *run, const rf_event *event, rf_buf *held, rf_error *err)
{
    if (held->n && !rf_stream_write(run->stream, &(rf_event){RF_EVENT_RELAYED, .text = rf_buf_str(held)}, err))
        return false;
    rf_buf_truncate(held, 0);
    run->has_output |= event->kind != RF_EVENT_KEPT && event->kind != RF_EVENT_PREFILL;
    if (has_outdated_report(run, event)) {
        rf_buf_put(held, event->text);
        return rf_buf_check(held, err);
    }
    if (!rf_stream_write(run->stream, event, err))
        return false;
    rf_stream_await_reader(run->stream); /* so the inner engine sees that the client is slow */
    return true;
}

bool rf_run_forward(rf_run *run, rf_stream *pass, rf_progress_range progress, rf_error *err)
{
    rf_buf held = {0};
    rf_event event;
    bool ok = rf_run_next_event(pass, run->stream, progress, &event, err);
    while (ok && event.kind != RF_EVENT_DONE)
        ok = forward_event(run, &event, &held, err) && rf_run_next_event(pass, run->stream, progress, &event, err);
    if (ok)
        record_end(run, &event);
    if (ok && held.n)
        ok = write_with_report(run, rf_buf_str(&held), err);
    rf_buf_free(&held);
    rf_stream_close(pass);
    return ok;
}
