#include "upstream/proxy.h"

#include <xxhash.h>

#include "base/macros.h"
#include "os/clock.h"
#include "upstream/body.h"
#include "upstream/errors.h"
#include "upstream/proxied.h"

bool rf_proxied_is_wanted(void *context)
{
    return !rf_stream_abandoned(((rf_proxied *)context)->stream);
}

const char *rf_proxied_model(const rf_proxied *p)
{
    return p->model ? p->model : json_string_value(json_object_get(p->request->passed, "model"));
}

uint64_t rf_proxied_model_hash(const rf_proxied *p)
{
    rf_str name = rf_cstr(rf_proxied_model(p));
    return XXH3_64bits(name.p, name.n);
}

uint64_t rf_proxied_owner(const rf_proxied *p)
{
    return rf_tenant_hash(p->request->tenant, rf_proxied_model_hash(p));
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

/* Sending */

static bool on_object(void *context, json_t *object, bool is_whole, rf_error *err)
{
    rf_proxied *p = context;
    if (rf_is_upstream_error(object))
        return rf_upstream_error_of_object(p->replica.peer, object, err);
    bool is_first = !p->response.has_begun;
    rf_isolation_hide_hits(&p->isolation, object);
    if (!rf_response_add(&p->response, object, is_whole, err))
        return false;
    if (is_first) {
        rf_buf *text = &p->plan.prompt.text;
        rf_replicas_record_prompt(p->proxy->replicas, p->replica.index, rf_proxied_owner(p), p->conversation,
                                  rf_buf_str(text));
        rf_buf_free(text); /* the request will not be retried */
    }
    return true;
}

static bool on_bytes(void *context, rf_str bytes, rf_error *err)
{
    rf_proxied *p = context;
    bool ok = rf_sse_parser_push(&p->sse, bytes, err);
    p->fetch.has_enough = p->sse.is_done;
    if (ok && !p->fetch.has_enough)
        rf_stream_await_reader(p->stream); /* a slow client slows the upstream down */
    return ok;
}

static void free_attempt(rf_proxied *p)
{
    rf_buf_free(&p->fetch.content);
    rf_sse_parser_free(&p->sse);
    rf_response_free(&p->response);
}

/* Runs the HTTP request, and adds a remedy to network errors. */
static bool transfer(rf_proxied *p, rf_error *err)
{
    if (rf_fetch_run(p->replica.peer, &p->fetch, err))
        return rf_fetch_succeeded(&p->fetch) || rf_upstream_error_of_response(p->replica.peer, &p->fetch, err);
    if (p->fetch.failure)
        rf_replicas_fail(p->proxy->replicas, p->replica.index, err);
    return false;
}

static bool send_plan(rf_proxied *p, rf_error *err)
{
    rf_buf body = {0};
    rf_upstream_quirks quirks = {p->model, p->has_plain_history, p->is_blind, p->replica.capabilities.kind,
                                 p->isolation};
    bool ok = rf_body_write(&body, p->request, &p->plan, quirks, err);
    free_attempt(p);
    p->fetch = (rf_fetch){p->request->input == RF_INPUT_CHAT ? "/v1/chat/completions" : "/v1/completions",
                          rf_buf_str(&body),
                          p->proxy->config->upstream.idle_timeout_s * 1e3,
                          .take = on_bytes,
                          .wanted = rf_proxied_is_wanted,
                          .context = p};
    p->sse = (rf_sse_parser){on_object, .context = p};
    p->response = (rf_response){p->request, .stream = p->stream};
    p->n_uncached = rf_proxied_uncached(p, &p->plan.prompt).n_tokens;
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

static bool retry_with_only_model(rf_proxied *p, rf_error *err)
{
    const char *only = p->replica.capabilities.only_model;
    bool has_other_name = !p->model && *only && !rf_str_is(rf_cstr(rf_proxied_model(p)), only);
    if (p->response.has_begun || !has_other_name || !rf_upstream_error_blames_model(err, rf_proxied_model(p)))
        return false;
    p->model = memcpy(p->only_model, only, sizeof p->only_model);
    return rf_proxied_measure(p, err) && rf_proxied_plan(p, err) && send_plan(p, err);
}

/* As with a local model that cannot see, only a user who has just sent an image, and is no agent, gets the error. */
static bool retry_without_images(rf_proxied *p, rf_error *err)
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

static bool retry_with_plain_history(rf_proxied *p, rf_error *err)
{
    if (p->response.has_begun || p->has_plain_history || !rf_upstream_error_blames_history(err) ||
        rf_body_is_plain(p->request, &p->plan))
        return false;
    p->has_plain_history = true;
    return send_plan(p, err);
}

/* Every API's overflow error has both token counts, so riffle fills in those that the upstream left out. */
static void complete_overflow(const rf_proxied *p, rf_error *err)
{
    int n_served = rf_prompt_length(&p->plan.prompt);
    if (!err->n_tokens)
        err->n_tokens = RF_MAX(n_served, err->max_tokens + 1);
    if (!err->max_tokens)
        err->max_tokens = RF_MIN(p->target.n_context, err->n_tokens - 1);
    if (err->http.status >= 500)
        err->http.status = 400;
}

static bool retry_shorter(rf_proxied *p, rf_error *err)
{
    if (err->code != RF_ERR_OVERFLOW)
        return false;
    rf_error reported = *err, problem;
    complete_overflow(p, err);
    if (p->response.has_begun || p->has_overflowed)
        return false;
    p->has_overflowed = true;
    rf_proxied_shrink(p, &reported);
    if (!rf_proxied_plan(p, &problem)) {
        if (problem.code != RF_ERR_OVERFLOW) /* if the prompt cannot be shortened, the upstream's error is reported */
            *err = problem;
        return false;
    }
    if (!send_plan(p, err))
        return retry_shorter(p, err);
    /* The context size is recorded only after a shorter prompt worked, since an error may just have quoted a prompt
     * that mentions overflows. */
    if (reported.max_tokens)
        rf_replicas_record_overflow(p->proxy->replicas, p->replica.index, rf_proxied_model_hash(p),
                                    reported.max_tokens);
    return true;
}

static bool is_listed(const rf_proxied *p, const char *name)
{
    const json_t *names = rf_replicas_models(p->proxy->replicas);
    for (size_t i = 0; i < json_array_size(names); i++)
        if (name && rf_str_is(rf_json_str(json_array_get(names, i)), name))
            return true;
    return false;
}

/* The replicas serve the same model, so a plan that was made for one is reused for the next. */
static bool try_replica(rf_proxied *p, int index, rf_error *err)
{
    p->replica = rf_replicas_get(p->proxy->replicas, index, rf_proxied_model_hash(p));
    p->isolation = (rf_isolation){p->request->tenant, p->proxy->config->upstream.n_client_keys,
                                  json_string_length(json_object_get(p->request->passed, "cache_salt")) > 0,
                                  p->replica.capabilities.kind};
    if (p->replica.capabilities.kind == RF_UPSTREAM_MLX && !p->model && !is_listed(p, rf_proxied_model(p)))
        p->model = RF_MLX_MODEL;
    if (!p->is_planned && !(rf_proxied_measure(p, err) && rf_proxied_plan(p, err)))
        return false;
    if (send_plan(p, err) || retry_with_only_model(p, err))
        return true;
    if (!p->is_planned) /* planning for the other model's name failed */
        return false;
    return retry_without_images(p, err) || retry_with_plain_history(p, err) || retry_shorter(p, err);
}

static bool may_fail_over(const rf_proxied *p, const rf_error *err)
{
    return p->is_planned && !p->response.has_begun && (err->http.status == 429 || err->http.status >= 500);
}

/* If all replicas fail, an error that one of them sent is more useful than a refused connection. */
static bool try_replicas(rf_proxied *p, rf_error *err)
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

bool rf_proxy_run(const rf_proxy_context *proxy, const rf_request *request, rf_stream *stream, rf_proxy_result *result,
                  rf_error *err)
{
    rf_proxied p = {proxy, request, stream, hash_conversation(request), .model = proxy->config->upstream.model};
    bool ok = try_replicas(&p, err);
    rf_report *report = &result->report;
    if (ok)
        rf_proxied_report(&p, report);
    ok = rf_response_end(&p.response, ok ? report : NULL, ok ? err : &(rf_error){0}) && ok;
    result->finish = p.response.finish;
    result->stop = p.response.stop;
    free_attempt(&p);
    rf_plan_free(&p.plan);
    return ok;
}
