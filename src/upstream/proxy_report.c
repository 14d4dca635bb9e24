/* proxy_report.c: the token counts and times of a proxied request, from whatever its upstream reports. */
#include <math.h>

#include "base/macros.h"
#include "os/clock.h"
#include "upstream/json_fields.h"
#include "upstream/proxied.h"

/* If a request has this many prompt tokens for each reply token, its total time counts as prefill time. */
enum { PREFILL_PER_REPLY = 100 };

static int first_nonzero(int a, int b)
{
    return a ? a : b;
}

/* Token counts come from the upstream's `usage`, else from llama-server's `timings`, else from riffle's estimates. */
static void report_tokens(const rf_proxied *p, rf_report *report)
{
    const json_t *usage = p->response.usage, *timings = p->response.timings;
    int n_estimated = rf_prompt_length(&p->plan.prompt), n_cached = rf_count_at(timings, "cache_n");
    int n_reported = first_nonzero(rf_count_at(usage, "prompt_tokens"), n_cached + rf_count_at(timings, "prompt_n"));
    int n_served = first_nonzero(n_reported, n_estimated);
    rf_replicas_record_count(p->proxy->replicas, p->replica.index, rf_scale_estimate(n_estimated, 1 / p->token_scale),
                             n_reported);

    n_cached = first_nonzero(rf_count_at(json_object_get(usage, "prompt_tokens_details"), "cached_tokens"), n_cached);
    report->prompt_tokens = n_served + RF_MAX(report->prompt_tokens - n_estimated, 0);
    report->cached_tokens = RF_MIN(n_cached, n_served);
    report->prefilled_tokens = n_served - report->cached_tokens;
    report->reply_tokens =
        first_nonzero(first_nonzero(rf_count_at(usage, "completion_tokens"), rf_count_at(timings, "predicted_n")),
                      p->response.n_deltas);
    report->reasoning_tokens = rf_count_at(json_object_get(usage, "completion_tokens_details"), "reasoning_tokens");
}

/* A reply that was not streamed does not show when its first token was ready, unless it has `timings`. */
static void report_times(const rf_proxied *p, rf_report *report)
{
    const rf_response *r = &p->response;
    double now_ms = rf_now_ms(), first_ms = r->first_ms ? r->first_ms : now_ms;
    double reported_ms = rf_ms_at(r->timings, "prompt_ms");
    if (r->is_whole)
        first_ms -= fmin(rf_ms_at(r->timings, "predicted_ms"), first_ms - p->sent_ms);
    report->ttft_ms = first_ms - p->request->arrived_ms;
    report->decode_ms = now_ms - first_ms;
    report->prefill_ms = reported_ms > 0 ? reported_ms : first_ms - p->sent_ms;

    int n_prefilled = reported_ms > 0 || report->cached_tokens ? report->prefilled_tokens : p->n_uncached;
    bool beats_estimate = n_prefilled > p->replica.prefill_tok_s * report->prefill_ms / 1e3;
    bool is_mostly_prefill = n_prefilled / PREFILL_PER_REPLY >= report->reply_tokens;
    if (reported_ms > 0 || !r->is_whole || beats_estimate || is_mostly_prefill)
        rf_replicas_record_prefill(p->proxy->replicas, p->replica.index, n_prefilled, report->prefill_ms);
}

void rf_proxied_report(const rf_proxied *p, rf_report *report)
{
    *report = p->plan.report;
    report_tokens(p, report);
    report_times(p, report);
    if (p->is_blind)
        rf_report_note(report, "the upstream refused the images, so each was replaced by a note");
    if (p->has_plain_history)
        rf_report_note(report, "the upstream refused the history until it was made plain");
    if (p->has_failed_over)
        rf_report_note(report, "it moved to another replica");
    if (p->request->input == RF_INPUT_CHAT && rf_isolation_shares_cache(&p->isolation))
        rf_report_note(report, "a tag before the first message keeps it apart in the upstream's cache");
}
