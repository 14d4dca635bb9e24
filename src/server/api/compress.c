/* compress.c: /v1/compress, which returns the parts of a document that are kept for a question. */
#include <math.h>

#include "chat/estimate.h"
#include "compress/select.h"
#include "compress/trace.h"
#include "os/clock.h"
#include "plan/curve.h"
#include "plan/question/question.h"
#include "server/parse/attachment.h"
#include "server/parse/reader.h"
#include "server/respond.h"
#include "server/routes.h"

static bool count_tokens(const rf_lease *lease, rf_str text, int *count, rf_error *err)
{
    if (!lease->tokenizer) {
        *count = rf_estimate_tokens(text);
        return true;
    }
    rf_prompt prompt = {.max_tokens = lease->config->plan.max_prompt};
    bool ok = rf_prompt_tokenize(&prompt, lease->tokenizer, text, RF_PLAIN, err);
    *count = rf_prompt_length(&prompt);
    rf_prompt_free(&prompt);
    return ok;
}

static bool check_length(const rf_lease *lease, rf_field field, int *count)
{
    int max_prompt = lease->config->plan.max_prompt;
    rf_str text = rf_field_text(field);
    if (!field.err->code && count_tokens(lease, text, count, field.err) && *count > max_prompt) {
        rf_field_fail(field, RF_ERR_OVERFLOW, "is too long; shorten it or raise --max-prompt");
        field.err->n_tokens = *count;
        field.err->max_tokens = max_prompt;
    }
    return !field.err->code;
}

/* The error of each scoring signal that failed. */
static json_t *problems_json(const rf_scores *scores)
{
    json_t *problems = json_object();
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (scores->problems[signal].code)
            problems = rf_json_with(problems, rf_signal_name(signal), json_string(scores->problems[signal].message));
    return problems;
}

/* The dashboard shows the result as a request with no reply. */
static void show_on_dashboard(const rf_call *call, const rf_scores *scores, int n_document, int n_kept, double score_ms)
{
    rf_report report = {.compressed = n_kept < n_document,
                        .prompt_tokens = n_document,
                        .prefilled_tokens = n_kept,
                        .score_ms = score_ms,
                        .ttft_ms = score_ms,
                        .signals = scores->signals};
    rf_activity_update(call->activity, call->entry, &(rf_event){RF_EVENT_DONE, .report = &report});
}

bool rf_route_compress(const rf_call *call, rf_error *err)
{
    const rf_service *service = call->service;
    const rf_lease *lease = call->lease;
    rf_field body = rf_field_root(call->body, err);
    rf_field document = rf_field_need(body, "document"), question = rf_field_need(body, "question");
    const rf_plan_config *plan = &lease->config->plan;
    double keep = rf_field_number(rf_field_get(body, "keep"), RF_MIN_KEEP, 1, plan->keep);
    bool with_trace = rf_field_flag(rf_field_get(body, "trace"), false);
    if (!rf_str_trim(rf_field_text(question)).n)
        rf_field_fail(question, RF_ERR_INPUT, "is empty; say what the kept text should answer");
    rf_attachment_check(document);
    int n_document, n_question, n_kept;
    if (!check_length(lease, document, &n_document) || !check_length(lease, question, &n_question))
        return false;
    rf_curve curve;
    if (!rf_curve_parse(&curve, plan->curve, err))
        return false;
    if (keep == 0 && plan->curve)
        keep = rf_curve_keep(&curve, n_document);

    rf_call_show_prompt(call, n_document, rf_field_text(question));
    rf_activity_update(call->activity, call->entry, &(rf_event){RF_EVENT_PROGRESS, .scoring = true});
    double started_ms = rf_now_ms();
    rf_str text = rf_field_text(document);
    rf_score_job job = {text, rf_field_text(question), RF_ALL_SIGNALS, lease->tokenizer, .tenant = call->tenant};
    rf_scores *scores = rf_engine_score(service->shared_engine, job, rf_exchange_is_wanted, call->exchange, err);
    double score_ms = round(rf_now_ms() - started_ms);
    rf_spans spans = {0};
    rf_buf kept = {0};
    /* The trace has the scorer's own verdict, since a riffle that scores here judges the question itself. */
    json_t *trace = scores && with_trace ? rf_trace_json(scores, rf_field_text(question), err) : NULL;
    bool ok = scores && (trace || !with_trace);
    if (ok)
        rf_question_judge(scores, rf_field_text(question));
    ok = ok && rf_select_default(scores, keep, &spans, err);
    if (ok)
        rf_splice(&kept, text, (rf_span){0, text.n}, &spans);
    ok = ok && rf_buf_check(&kept, err) && count_tokens(lease, rf_buf_str(&kept), &n_kept, err);
    if (ok) {
        show_on_dashboard(call, scores, n_document, n_kept, score_ms);
        rf_respond(call->exchange,
                   json_pack("{s:o, s:o, s:i, s:i, s:o, s:o, s:f, s:o*}", "text", rf_json_string(rf_buf_str(&kept)),
                             "spans", rf_spans_json(spans.items, spans.n), "document_tokens", n_document, "kept_tokens",
                             n_kept, "signals", rf_signals_json(scores->signals), "problems", problems_json(scores),
                             "score_ms", score_ms, "trace", json_incref(trace)));
    }
    json_decref(trace);
    rf_buf_free(&kept);
    free(spans.items);
    rf_scores_free(scores);
    return ok;
}
