#include "server/router.h"

#include "base/macros.h"
#include "server/api/answer.h"
#include "server/auth.h"
#include "server/parse/payload.h"
#include "server/respond.h"

typedef struct {
    const char *method, *path;
    bool (*serve)(const rf_call *call, rf_error *err);
    const rf_dialect *dialect; /* set in place of `serve` for a route that generates text */
    rf_access access;
    bool is_listed;      /* shown in the dashboard's list of requests */
    bool needs_no_model; /* its call has no lease */
    bool changes_models; /* it is refused */
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", .dialect = &rf_chat_dialect, .is_listed = true},
    {"POST", "/v1/completions", .dialect = &rf_completions_dialect, .is_listed = true},
    {"POST", "/v1/responses", .dialect = &rf_responses_dialect, .is_listed = true},
    {"POST", "/v1/messages", .dialect = &rf_messages_dialect, .is_listed = true},
    {"POST", "/completion", .dialect = &rf_llama_completion_dialect, .is_listed = true},
    {"POST", "/infill", .dialect = &rf_llama_infill_dialect, .is_listed = true},
    {"POST", "/api/chat", .serve = rf_route_ollama_answer},
    {"POST", "/api/generate", .serve = rf_route_ollama_answer},
    {"POST", "/api/show", .serve = rf_route_ollama_show, .needs_no_model = true},
    {"GET", "/api/tags", .serve = rf_route_ollama_tags, .needs_no_model = true},
    {"GET", "/api/ps", .serve = rf_route_ollama_ps, .needs_no_model = true},
    {"GET", "/api/version", .serve = rf_route_ollama_version, .needs_no_model = true},
    {"POST", "/api/pull", .changes_models = true},
    {"POST", "/api/push", .changes_models = true},
    {"POST", "/api/create", .changes_models = true},
    {"POST", "/api/copy", .changes_models = true},
    {"POST", "/api/blobs/*", .changes_models = true},
    {"DELETE", "/api/delete", .changes_models = true},
    {"GET", "/slots", .serve = rf_route_slots},
    {"POST", "/v1/chat/completions/input_tokens", .serve = rf_route_count_chat_tokens},
    {"POST", "/v1/messages/count_tokens", .serve = rf_route_count_tokens},
    {"POST", "/v1/compress", .serve = rf_route_compress, .is_listed = true},
    {"POST", "/v1/embeddings", .serve = rf_route_embeddings, .needs_no_model = true},
    {"POST", "/embedding", .serve = rf_route_llama_embedding, .needs_no_model = true},
    {"POST", "/api/embed", .serve = rf_route_ollama_embed, .needs_no_model = true},
    {"POST", "/api/embeddings", .serve = rf_route_ollama_embeddings, .needs_no_model = true},
    {"POST", "/v1/rerank", .serve = rf_route_rerank, .needs_no_model = true},
    {"POST", "/v1/reranking", .serve = rf_route_rerank, .needs_no_model = true},
    {"POST", "/v2/rerank", .serve = rf_route_rerank, .needs_no_model = true},
    {"POST", "/v1/audio/speech", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/audio/transcriptions", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/audio/translations", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/images/generations", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/images/edits", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/images/variations", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/moderations", .serve = rf_route_forward, .needs_no_model = true},
    {"POST", "/v1/score", .serve = rf_route_forward_json, .needs_no_model = true},
    {"POST", "/v1/classify", .serve = rf_route_forward_json, .needs_no_model = true},
    {"POST", "/tokenize", .serve = rf_route_tokenize},
    {"POST", "/detokenize", .serve = rf_route_detokenize},
    {"POST", "/apply-template", .serve = rf_route_apply_template},
    {"GET", "/v1/models", .serve = rf_route_models, .needs_no_model = true},
    {"GET", "/v1/models/*", .serve = rf_route_model, .needs_no_model = true},
    {"GET", "/health", .serve = rf_route_health, .access = RF_ACCESS_NO_KEY, .needs_no_model = true},
    {"GET", "/props", .serve = rf_route_props},
    {"GET", "/metrics", .serve = rf_route_metrics, .needs_no_model = true},
    {"GET", "/", .serve = rf_route_page, .access = RF_ACCESS_STATIC, .needs_no_model = true},
    {"GET", "/dashboard/state", .serve = rf_route_state, .access = RF_ACCESS_DASHBOARD, .needs_no_model = true},
    {"POST", "/dashboard/ask", .dialect = &rf_dashboard_dialect, .access = RF_ACCESS_DASHBOARD, .is_listed = true},
    {"POST", "/dashboard/file-text", .serve = rf_route_file_text, .access = RF_ACCESS_DASHBOARD,
     .needs_no_model = true},
    {"GET", "/dashboard/*", .serve = rf_route_page_file, .access = RF_ACCESS_STATIC, .needs_no_model = true},
};

static bool takes_body(const route *found)
{
    return strcmp(found->method, "POST") == 0;
}

static bool is_forwarded(const route *found)
{
    return found->serve == rf_route_forward || found->serve == rf_route_forward_json;
}

/* Clients disagree on whether a base URL ends in /v1, or in a slash, so neither matters. */
static const char *without_prefix(const char *path)
{
    while (*path == '/' || strncmp(path, "v1/", 3) == 0)
        path += *path == '/' ? 1 : 3;
    return path;
}

static const route *find_route(const rf_exchange *exchange)
{
    const char *path = without_prefix(rf_exchange_path(exchange));
    for (size_t i = 0; i < RF_COUNT(routes); i++) {
        const char *pattern = without_prefix(routes[i].path);
        size_t n = strcspn(pattern, "*");
        if (strncmp(path, pattern, n) != 0)
            continue;
        bool has_wildcard = pattern[n] == '*';
        if (!has_wildcard && path[n] && strcmp(path + n, "/") != 0)
            continue;
        bool is_bare_base_url =
            !*pattern && strcmp(rf_exchange_method(exchange), "POST") == 0; /* a client's URL lacks the route */
        return is_bare_base_url ? NULL : &routes[i];
    }
    return NULL;
}

/* Returns 0 if the request can be served. Otherwise returns the HTTP status, and sets `why`. */
static int check_request(const rf_router *router, rf_exchange *exchange, const route *found, rf_error *why)
{
    const char *method = rf_exchange_method(exchange), *encoding = rf_exchange_header(exchange, "Content-Encoding");
    rf_phase phase = router->phase;
    if (!found) {
        rf_error_set(
            why, RF_ERR_INPUT,
            "there is no route %.200s; try /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
            rf_exchange_path(exchange));
        return 404;
    }
    if (found->changes_models) {
        rf_error_set(why, RF_ERR_UNSUPPORTED,
                     "riffle does not serve %s, since a request never changes the models on disk; on the server's "
                     "machine, use `riffle pull`, `riffle convert` or `riffle rm`",
                     found->path);
        rf_error_mark_unquoted(why);
        return 501;
    }
    if (is_forwarded(found) && !router->service.engine_config->upstream.n_urls) {
        rf_error_set(why, RF_ERR_UNSUPPORTED, "riffle does not serve %s, and relays it only with --upstream",
                     found->path);
        return 404;
    }
    bool is_dashboard = found->access == RF_ACCESS_STATIC || found->access == RF_ACCESS_DASHBOARD;
    if (is_dashboard && router->service.config->hides_dashboard) {
        rf_error_set(why, RF_ERR_INPUT, "the dashboard is turned off; start the server without --no-webui");
        return 404;
    }
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, found->method) != 0) {
        rf_exchange_add_header(exchange, "Allow", strcmp(found->method, "GET") == 0 ? "GET, HEAD" : found->method);
        rf_error_set(why, RF_ERR_INPUT, "%s does not take %.20s; use %s", found->path, method, found->method);
        return 405;
    }
    if (encoding && strcasecmp(encoding, "identity") != 0) {
        rf_error_set(why, RF_ERR_INPUT, "the Content-Encoding %.20s is not supported; send the body as it is",
                     encoding);
        return 415;
    }
    if (phase != RF_READY && found->access != RF_ACCESS_STATIC) {
        rf_error_set(why, RF_ERR_BUSY, "%s; try again shortly",
                     phase == RF_LOADING ? "the model is loading" : "the server is shutting down");
        return 503;
    }
    return 0;
}

static void on_headers(void *context, rf_exchange *exchange)
{
    const rf_router *router = context;
    const route *found = find_route(exchange);
    rf_access access = found ? found->access : RF_ACCESS_KEY;
    rf_error why;
    int status = rf_auth_admit(router->service.config, router->is_loopback, access, exchange, &why);
    if (!status)
        status = check_request(router, exchange, found, &why);
    if (!status || status == RF_STATUS_PREFLIGHT)
        return;
    bool is_poll = status == 503 && found && !takes_body(found);
    if (!is_poll)
        rf_call_log_failure(&(rf_call){&router->service, .exchange = exchange}, status, &why);
    rf_respond_error(exchange, status, &why);
}

static bool parse_body(rf_call *call, rf_str body, rf_error *err)
{
    call->body_bytes = body.n;
    call->body = rf_payload_parse(call->exchange, body, err);
    rf_exchange_free_body(call->exchange);
    if (call->body && call->service->config->log_prompts)
        rf_call_log_body(call);
    call->tenant = rf_tenant_with_salt(call->tenant, rf_json_str(json_object_get(call->body, "cache_salt")));
    return call->body != NULL;
}

static void release_lease(void *lease)
{
    rf_lease_release(lease);
}

static bool lease_model(rf_call *call, rf_error *err)
{
    rf_str name = rf_json_str(json_object_get(call->body, "model"));
    if (!name.n)
        name = rf_cstr(rf_exchange_query(call->exchange, "model"));
    call->lease = rf_registry_lease(call->service->registry, name, err);
    if (call->lease)
        rf_exchange_hold(call->exchange, release_lease, call->lease);
    return call->lease != NULL;
}

/* Returns the HTTP status for `err`, or 0 if the route has responded. */
static int serve_route(const route *found, rf_call *call, rf_error *err)
{
    if (takes_body(found)) {
        rf_str body;
        if (!rf_exchange_body(call->exchange, &body, err))
            return err->code == RF_ERR_INPUT ? 413 : rf_error_status(err);
        if (found->serve != rf_route_forward && !parse_body(call, body, err))
            return rf_error_status(err);
    }
    if (!found->needs_no_model && !lease_model(call, err))
        return rf_error_status(err);
    bool ok = found->dialect ? rf_answer_serve(call, found->dialect, err) : found->serve(call, err);
    return ok ? 0 : rf_error_status(err);
}

/* Fills in the call's key and tenant. on_headers has found the key, so only a lack of memory can lose it now; the call
 * is then refused rather than given another key's cache. */
static bool identify_caller(rf_call *call, const route *found)
{
    const rf_service *service = call->service;
    bool needs_key = found->access == RF_ACCESS_KEY || found->access == RF_ACCESS_DASHBOARD;
    if (!service->config->n_api_keys || !needs_key)
        return true;
    call->key = rf_auth_find_key(service->config, call->exchange);
    if (call->key < 0) {
        rf_error err;
        (void)rf_fail_memory(&err);
        rf_respond_error(call->exchange, rf_error_status(&err), &err);
        return false;
    }
    call->tenant = service->tenants[call->key];
    return true;
}

static void on_request(void *context, rf_exchange *exchange)
{
    const rf_service *service = &((const rf_router *)context)->service;
    const route *found = find_route(exchange);
    rf_call call = {.service = service, .exchange = exchange, .route = found->path};
    if (!identify_caller(&call, found))
        return;
    call.activity = service->activities[call.key];
    if (found->is_listed)
        call.entry = rf_activity_begin(call.activity, found->path);
    rf_error err = {0};
    int error_status = serve_route(found, &call, &err);
    if (error_status) {
        rf_call_log_failure(&call, error_status, &err);
        rf_call_show_failure(&call, &err);
        rf_respond_error(exchange, error_status, &err);
    }
    json_decref(call.body);
}

rf_http_handler rf_router_handler(rf_router *router)
{
    return (rf_http_handler){on_headers, on_request, router};
}
