#include "upstream/proxy.h"

#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/macros.h"
#include "chat/estimate.h"
#include "net/sse.h"
#include "os/clock.h"
#include "upstream/body.h"
#include "upstream/errors.h"
#include "upstream/json_fields.h"
#include "upstream/response.h"

enum {
    SHORT_TOKENS = 512, /* a prompt this short fits any context that Ollama gives a model */
    /* If a request has this many prompt tokens for each reply token, its total time counts as prefill time. */
    PREFILL_PER_REPLY = 100,
};

/* The share of the context that is left free in case the prompt's token count is too low. */
static const double counted_margin = 0.02; /* the upstream counted this prompt */
static const double estimated_margin = 0.1;
static const double overflowed_margin = 0.3; /* an estimate has just proved too low */

typedef struct {
    const rf_proxy_context *proxy;
    const rf_request *request;
    rf_stream *stream;
    uint64_t conversation;

    rf_replica replica; /* the one being tried */
    const char *model;  /* the name to send in place of the client's, or NULL */
    char only_model[sizeof((rf_capabilities *)0)->only_model];
    double token_scale;
    rf_target target;
    rf_plan plan;
    bool is_planned, has_overflowed, has_failed_over, has_plain_history, is_blind;

    rf_fetch fetch; /* this and the rest belong to one attempt */
    rf_sse_parser sse;
    rf_response response;
    double sent_ms;
    int n_uncached; /* prompt tokens that the replica had not been sent before */
} proxied_request;

static bool is_wanted(void *context)
{
    return !rf_stream_abandoned(((proxied_request *)context)->stream);
}

static const char *model_name(const proxied_request *p)
{
    return p->model ? p->model : json_string_value(json_object_get(p->request->passed, "model"));
}

static uint64_t model_hash(const proxied_request *p)
{
    rf_str name = rf_cstr(model_name(p));
    return XXH3_64bits(name.p, name.n);
}

/* The key under which a replica's cached prefixes are recorded: the model and the tenant. */
static uint64_t prefix_namespace(const proxied_request *p)
{
    return rf_tenant_hash(p->request->tenant, model_hash(p));
}

/* A conversation is identified by its messages up to the first that is not a system message. */
static uint64_t hash_conversation(const rf_request *request)
{
    while (request->parent) /* all passes for one request go to the same replica */
        request = request->parent;
    uint64_t hash = XXH3_64bits(request->text.p, RF_MIN(request->text.n, 1024));
    for (int i = 0; i < request->chat.n_messages; i++) {
        const rf_message *m = &request->chat.messages[i];
        hash = XXH3_64bits_withSeed(m->content.p, m->content.n, hash);
        if (m->role != RF_SYSTEM)
            break;
    }
    return rf_tenant_hash(request->tenant, hash);
}

/* Planning */

static int scale_estimate(int n_estimated, double token_scale)
{
    return (int)lround(fmin(n_estimated * token_scale, RF_ANY_CONTEXT));
}

/* `context` points to the token scale: the upstream's tokens for each estimated token. */
static bool render(const void *context, const rf_request *request, rf_prompt *prompt, rf_error *err)
{
    if (request->input != RF_INPUT_CHAT) {
        rf_prompt_free(prompt);
        rf_buf_put(&prompt->text, request->text);
        prompt->n_estimated = rf_estimate_tokens(request->text);
    } else if (!rf_estimate_prompt(&request->chat, prompt, err)) {
        return false;
    }
    prompt->n_estimated = scale_estimate(prompt->n_estimated, *(const double *)context);
    return rf_buf_check(&prompt->text, err);
}

bool rf_proxy_estimate_tokens(const rf_request *request, int *n_tokens, rf_error *err)
{
    rf_prompt prompt = {0};
    bool ok = render(&(double){1}, request, &prompt, err);
    *n_tokens = prompt.n_estimated;
    rf_prompt_free(&prompt);
    return ok;
}

static rf_uncached find_uncached(void *context, const rf_prompt *prompt)
{
    const proxied_request *p = context;
    rf_str text = rf_buf_str(&prompt->text);
    rf_str uncached =
        rf_str_from(text, rf_replicas_cached_bytes(p->proxy->replicas, p->replica.index, prefix_namespace(p), text));
    return (rf_uncached){scale_estimate(rf_estimate_tokens(uncached), p->token_scale), uncached.n};
}

static rf_scores *score(void *context, rf_score_job job, rf_error *err)
{
    return rf_runtime_score_while(((proxied_request *)context)->proxy->runtime, job, is_wanted, context, err);
}

/* Finds the replica's context size and the prompt's length. Asking takes time, so the upstream counts only a prompt
 * that may not fit. */
static bool measure_target(proxied_request *p, rf_error *err)
{
    const rf_engine_config *config = p->proxy->config;
    const rf_capabilities *capabilities = &p->replica.capabilities;
    rf_capability_probe probe = {p->replica.peer, model_name(p), is_wanted, p};
    int n_estimated = rf_stream_prompt_tokens(p->stream);
    p->token_scale = p->replica.token_scale;
    p->target = (rf_target){render, &p->token_scale, capabilities->n_context, .margin = estimated_margin};

    if (capabilities->is_ollama && n_estimated > SHORT_TOKENS) {
        int n_context = rf_capability_probe_load(&probe, config->upstream.patience_s * 1e3);
        if (n_context)
            p->target.n_context = RF_MIN(p->target.n_context, n_context);
    }
    bool surely_fits = n_estimated < p->target.n_context / 3;
    bool surely_too_long = n_estimated / 2 > config->plan.max_prompt;
    if (!capabilities->count_field || surely_fits || surely_too_long)
        return true;
    rf_prompt prompt = {0};
    bool ok = render(&(double){1}, p->request, &prompt, err);
    int n_counted = ok ? rf_capability_probe_count(&probe, capabilities, rf_buf_str(&prompt.text)) : 0;
    if (n_counted) {
        p->token_scale = (double)n_counted / RF_MAX(rf_estimate_tokens(rf_buf_str(&prompt.text)), 1);
        p->target.margin = counted_margin;
    }
    rf_prompt_free(&prompt);
    return ok;
}

static bool make_plan(proxied_request *p, rf_error *err)
{
    rf_plan_host host = {p->replica.prefill_tok_s, find_uncached, score, p};
    rf_queue *queue = &p->proxy->runtime->queue;
    rf_planning_entry entry;
    rf_queue_begin_planning(queue, &entry, rf_plan_may_compress(&p->plan) ? p->request : NULL);
    bool ok = rf_queue_await_same_text(queue, &entry, p->stream, err) &&
              rf_plan_make(p->proxy->planner, p->request, &host, &p->plan, err);
    rf_queue_end_planning(queue, &entry);
    return ok;
}

static bool plan(proxied_request *p, rf_error *err)
{
    rf_report earlier = p->plan.report;
    rf_plan_free(&p->plan);
    p->plan.report = (rf_report){.backend = "upstream", .score_ms = earlier.score_ms, .signals = earlier.signals};
    p->is_planned = rf_plan_admit(p->proxy->planner, &p->target, p->request, &p->plan, err) && make_plan(p, err) &&
                    rf_plan_tell(&p->plan, p->request, p->stream, err);
    return p->is_planned;
}

/* Corrects the target with the numbers in an overflow error. Without them, it makes the next prompt a third shorter. */
static void shrink_target(proxied_request *p, const rf_error *overflow)
{
    rf_target *target = &p->target;
    int n_served = rf_prompt_length(&p->plan.prompt), n_reported = overflow->n_tokens, n_context = overflow->max_tokens;
    if (n_context)
        target->n_context = RF_MIN(target->n_context, n_context);
    target->margin = n_reported ? estimated_margin : overflowed_margin;
    if (n_reported > n_served) { /* a smaller number may be only a lower bound */
        p->token_scale *= (double)n_reported / RF_MAX(n_served, 1);
        n_served = n_reported;
    }
    int n_reply = p->request->max_tokens < 0 ? 0 : p->plan.max_tokens;
    if (!n_context || n_served / (1 - target->margin) + n_reply <= target->n_context)
        target->max_prompt = RF_MAX(n_served * 2 / 3, 1);
    snprintf(target->caveat, sizeof target->caveat, "the upstream found the first try too long");
}

/* Keeping API keys apart */

/* Whether to send the tenant as `cache_salt`. An upstream of unknown kind may refuse the field, so it gets it only in
 * place of the client's own, which could otherwise name another tenant. */
static bool sends_salt(const proxied_request *p)
{
    if (!p->proxy->config->upstream.n_client_keys || rf_tenant_is_default(p->request->tenant))
        return false;
    const rf_capabilities *capabilities = &p->replica.capabilities;
    return capabilities->count_field || capabilities->is_ollama || json_object_get(p->request->passed, "cache_salt");
}

static bool shares_upstream_cache(const proxied_request *p)
{
    return p->proxy->config->upstream.n_client_keys > 1 && !p->replica.capabilities.honours_salt;
}

/* Removes the fields in which an upstream reports cache hits, since those may be hits on another key's prompt. */
static void hide_cache_hits(json_t *object)
{
    json_t *usage = json_object_get(object, "usage");
    json_object_del(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    json_object_del(usage, "prompt_cache_hit_tokens");
    json_object_del(usage, "prompt_cache_miss_tokens");
    json_object_del(object, "timings");
    json_object_del(object, "__verbose");
}

/* Sending */

static bool on_object(void *context, json_t *object, bool is_whole, rf_error *err)
{
    proxied_request *p = context;
    if (rf_is_upstream_error(object))
        return rf_upstream_error_of_object(p->replica.peer, object, err);
    bool is_first = !p->response.has_begun;
    if (shares_upstream_cache(p))
        hide_cache_hits(object);
    if (!rf_response_add(&p->response, object, is_whole, err))
        return false;
    if (is_first) {
        rf_buf *text = &p->plan.prompt.text;
        rf_replicas_record_prompt(p->proxy->replicas, p->replica.index, prefix_namespace(p), p->conversation,
                                  rf_buf_str(text));
        rf_buf_free(text); /* the request will not be retried */
    }
    return true;
}

static bool on_bytes(void *context, rf_str bytes, rf_error *err)
{
    proxied_request *p = context;
    bool ok = rf_sse_parser_push(&p->sse, bytes, err);
    p->fetch.has_enough = p->sse.is_done;
    if (ok && !p->fetch.has_enough)
        rf_stream_await_reader(p->stream); /* a slow client slows the upstream down */
    return ok;
}

static void free_attempt(proxied_request *p)
{
    rf_buf_free(&p->fetch.content);
    rf_sse_parser_free(&p->sse);
    rf_response_free(&p->response);
}

/* Runs the HTTP request, and adds a remedy to network errors. */
static bool transfer(proxied_request *p, rf_error *err)
{
    if (rf_fetch_run(p->replica.peer, &p->fetch, err))
        return rf_fetch_succeeded(&p->fetch) || rf_upstream_error_of_response(p->replica.peer, &p->fetch, err);
    if (p->fetch.failure)
        rf_replicas_fail(p->proxy->replicas, p->replica.index, err);
    return false;
}

static bool send_plan(proxied_request *p, rf_error *err)
{
    rf_buf body = {0};
    rf_cache_salt salt = rf_tenant_cache_salt(p->request->tenant);
    rf_upstream_quirks quirks = {p->model, p->has_plain_history, sends_salt(p) ? salt.text : NULL,
                                 &p->replica.capabilities, .is_blind = p->is_blind};
    bool ok = rf_body_write(&body, p->request, &p->plan, quirks, err);
    free_attempt(p);
    p->fetch = (rf_fetch){p->request->input == RF_INPUT_CHAT ? "/v1/chat/completions" : "/v1/completions",
                          rf_buf_str(&body),
                          p->proxy->config->upstream.patience_s * 1e3,
                          .take = on_bytes,
                          .wanted = is_wanted,
                          .context = p};
    p->sse = (rf_sse_parser){on_object, .context = p};
    p->response = (rf_response){p->request, .stream = p->stream};
    p->n_uncached = find_uncached(p, &p->plan.prompt).n_tokens;
    p->sent_ms = rf_now_ms();
    ok = ok && transfer(p, err) && rf_sse_parser_end(&p->sse, err);
    rf_buf_free(&body);
    if (!ok)
        return false;
    if (p->sse.is_done || p->sse.is_whole || rf_response_is_finished(&p->response))
        return true;
    return rf_fail_gateway(err, "the upstream's stream was cut before its end; check its log, and try again");
}

/* Retries */

static bool retry_with_only_model(proxied_request *p, rf_error *err)
{
    const char *only = p->replica.capabilities.only_model;
    bool has_other_name = !p->model && *only && !rf_str_is(rf_cstr(model_name(p)), only);
    if (p->response.has_begun || !has_other_name || !rf_upstream_error_blames_model(err, model_name(p)))
        return false;
    p->model = memcpy(p->only_model, only, sizeof p->only_model);
    return measure_target(p, err) && plan(p, err) && send_plan(p, err);
}

/* As with a local model that cannot see, only a user who has just sent an image, and is no agent, gets the error. */
static bool retry_without_images(proxied_request *p, rf_error *err)
{
    const rf_chat *chat = &p->request->chat;
    if (p->response.has_begun || p->is_blind || !rf_chat_image_tokens(chat) || !rf_upstream_error_blames_images(err))
        return false;
    const rf_message *newest = &chat->messages[chat->n_messages - 1];
    if (newest->role == RF_USER && newest->n_images && !chat->tools)
        return false;
    p->is_blind = true;
    return send_plan(p, err);
}

static bool retry_with_plain_history(proxied_request *p, rf_error *err)
{
    if (p->response.has_begun || p->has_plain_history || !rf_upstream_error_blames_history(err) ||
        rf_body_is_plain(p->request, &p->plan))
        return false;
    p->has_plain_history = true;
    return send_plan(p, err);
}

/* Every API's overflow error has both token counts, so riffle fills in those that the upstream left out. */
static void complete_overflow(const proxied_request *p, rf_error *err)
{
    int n_served = rf_prompt_length(&p->plan.prompt);
    if (!err->n_tokens)
        err->n_tokens = RF_MAX(n_served, err->max_tokens + 1);
    if (!err->max_tokens)
        err->max_tokens = RF_MIN(p->target.n_context, err->n_tokens - 1);
    if (err->http.status >= 500)
        err->http.status = 400;
}

static bool retry_shorter(proxied_request *p, rf_error *err)
{
    if (err->code != RF_ERR_OVERFLOW)
        return false;
    rf_error reported = *err, problem;
    complete_overflow(p, err);
    if (p->response.has_begun || p->has_overflowed)
        return false;
    p->has_overflowed = true;
    shrink_target(p, &reported);
    if (!plan(p, &problem)) {
        if (problem.code != RF_ERR_OVERFLOW) /* if the prompt cannot be shortened, the upstream's error is reported */
            *err = problem;
        return false;
    }
    if (!send_plan(p, err))
        return retry_shorter(p, err);
    /* The context size is recorded only after a shorter prompt worked, since an error may just have quoted a prompt
     * that mentions overflows. */
    if (reported.max_tokens)
        rf_replicas_record_overflow(p->proxy->replicas, p->replica.index, model_hash(p), reported.max_tokens);
    return true;
}

static bool is_listed(const proxied_request *p, const char *name)
{
    const json_t *names = rf_replicas_models(p->proxy->replicas);
    for (size_t i = 0; i < json_array_size(names); i++)
        if (name && rf_str_is(rf_json_str(json_array_get(names, i)), name))
            return true;
    return false;
}

/* The replicas serve the same model, so a plan that was made for one is reused for the next. */
static bool try_replica(proxied_request *p, int index, rf_error *err)
{
    p->replica = rf_replicas_get(p->proxy->replicas, index, model_hash(p));
    if (p->replica.capabilities.is_mlx && !p->model && !is_listed(p, model_name(p)))
        p->model = RF_MLX_MODEL;
    if (!p->is_planned && !(measure_target(p, err) && plan(p, err)))
        return false;
    if (send_plan(p, err) || retry_with_only_model(p, err))
        return true;
    if (!p->is_planned) /* planning for the other model's name failed */
        return false;
    return retry_without_images(p, err) || retry_with_plain_history(p, err) || retry_shorter(p, err);
}

static bool may_fail_over(const proxied_request *p, const rf_error *err)
{
    return p->is_planned && !p->response.has_begun && (err->http.status == 429 || err->http.status >= 500);
}

/* If all replicas fail, an error that one of them sent is more useful than a refused connection. */
static bool try_replicas(proxied_request *p, rf_error *err)
{
    int order[RF_MAX_REPLICAS], n_replicas = rf_replicas_route(p->proxy->replicas, p->conversation, order);
    rf_error upstream_error = {0};
    for (int i = 0; i < n_replicas; i++) {
        p->has_failed_over = i > 0;
        if (try_replica(p, order[i], err))
            return true;
        if (!may_fail_over(p, err))
            return false;
        if (err->code == RF_ERR_UPSTREAM)
            upstream_error = *err;
    }
    if (upstream_error.code)
        *err = upstream_error;
    return false;
}

/* Reporting */

static int first_nonzero(int a, int b)
{
    return a ? a : b;
}

/* Token counts come from the upstream's `usage`, else from llama-server's `timings`, else from riffle's estimates. */
static void report_tokens(const proxied_request *p, rf_report *report)
{
    const json_t *usage = p->response.usage, *timings = p->response.timings;
    int n_estimated = rf_prompt_length(&p->plan.prompt), n_cached = rf_count_at(timings, "cache_n");
    int n_reported = first_nonzero(rf_count_at(usage, "prompt_tokens"), n_cached + rf_count_at(timings, "prompt_n"));
    int n_served = first_nonzero(n_reported, n_estimated);
    rf_replicas_record_count(p->proxy->replicas, p->replica.index, scale_estimate(n_estimated, 1 / p->token_scale),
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
static void report_times(const proxied_request *p, rf_report *report)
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

bool rf_proxy_run(const rf_proxy_context *proxy, const rf_request *request, rf_stream *stream, rf_proxy_result *result,
                  rf_error *err)
{
    proxied_request p = {proxy, request, stream, hash_conversation(request), .model = proxy->config->upstream.model};
    bool ok = try_replicas(&p, err);
    rf_report *report = &result->report;
    if (ok) {
        *report = p.plan.report;
        report_tokens(&p, report);
        report_times(&p, report);
        if (p.is_blind)
            rf_report_note(report, "the upstream refused the images, so each was replaced by a note");
        if (p.has_plain_history)
            rf_report_note(report, "the upstream refused the history until it was made plain");
        if (p.has_failed_over)
            rf_report_note(report, "it moved to another replica");
    }
    ok = rf_response_end(&p.response, ok ? report : NULL, ok ? err : &(rf_error){0}) && ok;
    result->finish = p.response.finish;
    result->stop = p.response.stop;
    free_attempt(&p);
    rf_plan_free(&p.plan);
    return ok;
}
