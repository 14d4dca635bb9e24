/* forward.c: the routes that only an upstream serves. The router's table lists them, and the upstream gets the table's
 * path and none of the client's headers but the body's type. So a client cannot lend itself the upstream's key for any
 * other route, such as one that deletes a model. */
#include "upstream/forward.h"
#include "net/fetch.h"
#include "server/routes.h"
#include "upstream/isolation.h"
#include "upstream/json_fields.h"

enum { MAX_CONTENT_TYPE_BYTES = 256 };

bool rf_call_has_upstream(const rf_call *call)
{
    return call->service->engine_config->upstream.n_urls > 0;
}

/* The replicas serve one model, so they are taken to be of one kind. */
static rf_upstream_kind upstream_kind(const rf_call *call)
{
    return rf_replicas_get(rf_engine_status_get(call->service->shared_engine).replicas, 0, 0).capabilities.kind;
}

bool rf_call_has_ollama(const rf_call *call)
{
    return rf_call_has_upstream(call) && upstream_kind(call) == RF_UPSTREAM_OLLAMA;
}

static bool send_upstream(const rf_call *call, rf_forwarded *request, rf_error *err)
{
    request->idle_timeout_s = call->service->engine_config->upstream.idle_timeout_s;
    request->wanted = rf_exchange_is_wanted;
    request->context = call->exchange;
    return rf_upstream_forward(rf_engine_status_get(call->service->shared_engine).replicas, request, err);
}

/* vLLM's prefix cache also serves the decoders that embed, score and classify. */
static bool send_json(const rf_call *call, json_t *body, rf_forwarded *request, rf_error *err)
{
    rf_isolation isolation = {call->tenant, call->service->config->n_api_keys, .kind = upstream_kind(call)};
    json_t *salted = rf_isolation_add_salt(&isolation, rf_shallow_copy(body));
    rf_buf text = {0};
    rf_json_dump(&text, salted);
    json_decref(salted);
    request->body = rf_buf_str(&text);
    bool ok = rf_buf_check(&text, err) && send_upstream(call, request, err);
    rf_buf_free(&text);
    return ok;
}

static bool pass_on_reply(const rf_call *call, rf_forwarded *request, rf_error *err)
{
    if (!rf_exchange_reserve(call->exchange, RF_FOR_REPLY, request->reply.n, err))
        return false;
    rf_call_log(call, 200, "relayed to the upstream");
    rf_exchange_send(call->exchange, 200, request->reply_type, &request->reply);
    return true;
}

bool rf_call_forward(const rf_call *call, const char *route, rf_error *err)
{
    rf_forwarded request = {.route = route};
    bool ok = send_json(call, call->body, &request, err) && pass_on_reply(call, &request, err);
    rf_buf_free(&request.reply);
    return ok;
}

json_t *rf_call_ask_upstream(const rf_call *call, const char *route, json_t *body, rf_error *err)
{
    enum { TREE_BYTES_PER_BYTE = 8 }; /* for a list of numbers, and the response that is made of it */
    rf_forwarded request = {.route = route};
    json_t *reply = NULL;
    if (send_json(call, body, &request, err) &&
        rf_exchange_reserve(call->exchange, RF_FOR_REPLY, request.reply.n * TREE_BYTES_PER_BYTE, err)) {
        reply = rf_json_parse(rf_buf_str(&request.reply), err);
        if (!reply && err->code == RF_ERR_INPUT)
            (void)rf_fail_gateway(err, "the upstream's reply is %s", err->message);
    }
    rf_buf_free(&request.reply);
    return reply;
}

static bool check_content_type(const char *type, rf_error *err)
{
    for (size_t i = 0; type && type[i]; i++)
        if (i == MAX_CONTENT_TYPE_BYTES || type[i] < ' ' || type[i] > '~')
            return rf_fail(err, RF_ERR_INPUT, "the Content-Type is malformed; send at most %d characters of ASCII",
                           MAX_CONTENT_TYPE_BYTES);
    return true;
}

bool rf_route_forward(const rf_call *call, rf_error *err)
{
    rf_forwarded request = {call->route, .content_type = rf_exchange_header(call->exchange, "Content-Type")};
    bool is_curl_default = rf_str_is(rf_cstr(request.content_type), "application/x-www-form-urlencoded");
    if (is_curl_default)
        request.content_type = NULL;
    bool ok = check_content_type(request.content_type, err) && rf_exchange_body(call->exchange, &request.body, err) &&
              send_upstream(call, &request, err) && pass_on_reply(call, &request, err);
    rf_buf_free(&request.reply);
    return ok;
}

bool rf_route_forward_json(const rf_call *call, rf_error *err)
{
    return rf_call_forward(call, call->route, err);
}
