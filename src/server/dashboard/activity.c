#include "server/dashboard/activity.h"

#include <stdio.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "engine/interface.h"
#include "os/clock.h"
#include "os/thread.h"

enum { EXCERPT_BYTES = 240 };

typedef enum { WAITING, SCORING, PREFILLING, DECODING, DONE, CANCELLED, FAILED } stage;

static const char *const stage_names[] = {"waiting", "scoring", "reading", "writing", "done", "cancelled", "failed"};

typedef struct {
    rf_activity_id entry;
    const char *route;
    time_t began_s;
    double began_ms, ended_ms;
    stage stage;
    double share_done;
    rf_report report; /* only prompt_tokens is set until the request is done */
    char excerpt[EXCERPT_BYTES + sizeof "…"], problem[sizeof((rf_error *)0)->message];
} record;

struct rf_activity {
    pthread_mutex_t lock; /* guards the rest */
    rf_activity_id latest;
    rf_engine_status totals;
    json_int_t dropped_tokens;
    int n_records;
    record records[RF_ACTIVITY_ENTRIES]; /* oldest first */
};

rf_activity *rf_activity_new(rf_error *err)
{
    rf_activity *activity = rf_alloc(1, sizeof *activity, err);
    if (activity)
        pthread_mutex_init(&activity->lock, NULL);
    return activity;
}

void rf_activity_free(rf_activity *activity)
{
    if (activity)
        pthread_mutex_destroy(&activity->lock);
    free(activity);
}

static bool has_ended(const record *r)
{
    return r->stage >= DONE;
}

static void evict_oldest(rf_activity *activity)
{
    record *first = activity->records, *end = first + activity->n_records, *victim = first;
    while (victim < end && !has_ended(victim))
        victim++;
    if (victim == end) /* all are still running */
        victim = first;
    memmove(victim, victim + 1, (end - victim - 1) * sizeof *victim);
    activity->n_records--;
}

rf_activity_id rf_activity_begin(rf_activity *activity, const char *route)
{
    pthread_mutex_lock(&activity->lock);
    if (activity->n_records == RF_ACTIVITY_ENTRIES)
        evict_oldest(activity);
    rf_activity_id entry = ++activity->latest;
    activity->records[activity->n_records++] = (record){entry, route, time(NULL), .began_ms = rf_now_ms()};
    pthread_mutex_unlock(&activity->lock);
    return entry;
}

/* Needs the lock. */
static record *find_running(rf_activity *activity, rf_activity_id entry)
{
    for (int i = activity->n_records; i--;)
        if (activity->records[i].entry == entry)
            return has_ended(&activity->records[i]) ? NULL : &activity->records[i];
    return NULL;
}

void rf_activity_set_prompt(rf_activity *activity, rf_activity_id entry, int prompt_tokens, rf_str prompt)
{
    size_t start = prompt.n > EXCERPT_BYTES ? rf_utf8_floor(prompt, prompt.n - EXCERPT_BYTES + 3) : 0;
    pthread_mutex_lock(&activity->lock);
    record *r = find_running(activity, entry);
    if (r) {
        r->report.prompt_tokens = prompt_tokens;
        snprintf(r->excerpt, sizeof r->excerpt, "%s%.*s", start ? "…" : "", RF_STR_ARG(rf_str_from(prompt, start)));
    }
    pthread_mutex_unlock(&activity->lock);
}

static void apply_event(record *r, const rf_event *event)
{
    if (event->kind == RF_EVENT_PROGRESS) {
        r->stage = event->scoring ? SCORING : PREFILLING;
        r->share_done = event->share_done;
    } else if (event->kind == RF_EVENT_DONE) {
        r->stage = DONE;
        r->report = *event->report;
        r->ended_ms = rf_now_ms();
    } else if (event->kind != RF_EVENT_KEPT && event->kind != RF_EVENT_PREFILL && event->kind != RF_EVENT_ERROR &&
               !event->in_prompt) {
        r->stage = DECODING;
    }
}

static void add_to_totals(rf_activity *activity, const rf_report *report)
{
    const rf_request request = {0};
    rf_engine_count(&activity->totals, &request, &(rf_report){0}, report);
    rf_engine_count_end(&activity->totals, &request, report, NULL);
    activity->dropped_tokens += RF_MAX(report->prompt_tokens - report->cached_tokens - report->prefilled_tokens, 0);
}

void rf_activity_update(rf_activity *activity, rf_activity_id entry, const rf_event *event)
{
    pthread_mutex_lock(&activity->lock);
    record *r = find_running(activity, entry);
    if (r)
        apply_event(r, event);
    if (event->kind == RF_EVENT_DONE && event->report->backend)
        add_to_totals(activity, event->report);
    pthread_mutex_unlock(&activity->lock);
}

void rf_activity_fail(rf_activity *activity, rf_activity_id entry, rf_status code, const char *message)
{
    pthread_mutex_lock(&activity->lock);
    record *r = find_running(activity, entry);
    if (r) {
        if (r->report.prompt_tokens) /* it reached the engine */
            rf_engine_count_end(&activity->totals, &(rf_request){0}, &r->report, &(rf_error){.code = code});
        r->stage = code == RF_ERR_CANCELLED ? CANCELLED : FAILED;
        r->ended_ms = rf_now_ms();
        snprintf(r->problem, sizeof r->problem, "%s", message);
    }
    pthread_mutex_unlock(&activity->lock);
}

json_t *rf_activity_tokens_json(rf_activity *activity)
{
    pthread_mutex_lock(&activity->lock);
    json_t *sums = json_pack("{s:I, s:I, s:I}", "sent", (json_int_t)activity->totals.prompt_tokens, "cached",
                             (json_int_t)activity->totals.cached_tokens, "dropped", activity->dropped_tokens);
    pthread_mutex_unlock(&activity->lock);
    return sums;
}

void rf_activity_set_totals(rf_activity *activity, rf_engine_status *status)
{
    pthread_mutex_lock(&activity->lock);
    const rf_engine_status *own = &activity->totals;
    status->n_requests = own->n_requests;
    status->n_failed = own->n_failed;
    status->n_compressed = own->n_compressed;
    status->prompt_tokens = own->prompt_tokens;
    status->cached_tokens = own->cached_tokens;
    status->prefilled_tokens = own->prefilled_tokens;
    status->reply_tokens = own->reply_tokens;
    status->background_tokens = own->background_tokens;
    status->score_ms = own->score_ms;
    status->prefill_ms = own->prefill_ms;
    status->decode_ms = own->decode_ms;
    memcpy(status->speculation, own->speculation, sizeof own->speculation);
    pthread_mutex_unlock(&activity->lock);
}

static json_t *record_json(const record *r)
{
    json_t *object =
        json_pack("{s:I, s:s, s:I, s:f, s:s, s:f, s:i, s:o, s:o}", "id", (json_int_t)r->entry, "route", r->route,
                  "began_s", (json_int_t)r->began_s, "ms", (has_ended(r) ? r->ended_ms : rf_now_ms()) - r->began_ms,
                  "stage", stage_names[r->stage], "share_done", r->share_done, "prompt_tokens", r->report.prompt_tokens,
                  "excerpt", rf_json_string(rf_cstr(r->excerpt)), "problem", rf_json_string(rf_cstr(r->problem)));
    return r->stage == DONE ? rf_json_with(object, "report", rf_activity_report_json(&r->report)) : object;
}

json_t *rf_activity_json(rf_activity *activity)
{
    json_t *list = json_array();
    pthread_mutex_lock(&activity->lock);
    for (int i = activity->n_records; i--;)
        list = rf_json_push(list, record_json(&activity->records[i]));
    pthread_mutex_unlock(&activity->lock);
    return list;
}

json_t *rf_activity_report_json(const rf_report *report)
{
    return rf_json_merge(rf_report_json(report),
                         json_pack("{s:i, s:f}", "reply_tokens", report->reply_tokens, "decode_ms", report->decode_ms));
}
