#include "server/server.h"

#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "server/answer.h"
#include "server/guard.h"
#include "server/respond.h"

enum { DRAIN_MS = 30000, FAREWELL_MS = 1000 };

typedef enum { LOADING, READY, DRAINING } phase;

typedef struct {
    rf_service service; /* its engine and model may be used once the phase has been seen to be READY */
    rf_http *http;
    _Atomic phase phase;
} server;

typedef struct {
    const char *method, *path;
    bool (*serve)(const rf_call *call, rf_error *err);
    const rf_dialect *dialect; /* or this generates */
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", NULL, &rf_chat_dialect},
    {"POST", "/v1/completions", NULL, &rf_completions_dialect},
    {"POST", "/v1/responses", NULL, &rf_responses_dialect},
    {"POST", "/v1/messages", NULL, &rf_messages_dialect},
    {"POST", "/v1/messages/count_tokens", rf_route_count_tokens, NULL},
    {"POST", "/v1/compress", rf_route_compress, NULL},
    {"POST", "/tokenize", rf_route_tokenize, NULL},
    {"POST", "/detokenize", rf_route_detokenize, NULL},
    {"POST", "/apply-template", rf_route_apply_template, NULL},
    {"GET", "/v1/models", rf_route_models, NULL},
    {"GET", "/v1/models/*", rf_route_model, NULL},
    {"GET", "/health", rf_route_health, NULL},
    {"GET", "/props", rf_route_props, NULL},
    {"GET", "/metrics", rf_route_metrics, NULL},
    {"GET", "/", rf_route_page, NULL},
    {"GET", "/dashboard/state", rf_route_state, NULL},
    {"POST", "/dashboard/ask", NULL, &rf_playground_dialect},
    {"GET", "/dashboard/*", rf_route_page_file, NULL},
};

/* The dashboard's files say nothing about the server. They need no key and no model, since the page asks for the one
 * and waits for the other. */
static bool is_static(const route *found)
{
    return found && (found->serve == rf_route_page || found->serve == rf_route_page_file);
}

static bool takes_body(const route *found)
{
    return strcmp(found->method, "POST") == 0;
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
        if (strncmp(path, pattern, n) != 0 || (!pattern[n] && path[n] && strcmp(path + n, "/") != 0))
            continue;
        bool lacks_route = !*pattern && strcmp(rf_exchange_method(exchange), "POST") == 0; /* a bare base URL */
        return lacks_route ? NULL : &routes[i];
    }
    return NULL;
}

RF_PRINTF(3, 4) static void refuse(rf_exchange *exchange, int status, const char *format, ...)
{
    rf_error err;
    char message[sizeof err.message];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    rf_error_set(&err, RF_ERR_INPUT, "%s", message);
    rf_respond_error(exchange, status, &err);
}

static void answer_preflight(rf_exchange *exchange)
{
    const char *wanted = rf_exchange_header(exchange, "Access-Control-Request-Headers");
    if (wanted)
        rf_exchange_add_header(exchange, "Access-Control-Allow-Headers", wanted);
    if (rf_exchange_header(exchange, "Access-Control-Request-Private-Network"))
        rf_exchange_add_header(exchange, "Access-Control-Allow-Private-Network", "true");
    rf_exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, OPTIONS");
    rf_exchange_add_header(exchange, "Access-Control-Max-Age", "7200");
    rf_exchange_send(exchange, 204, NULL, &(rf_buf){0});
}

/* Responds unless the caller may go on to a route. One who has a key may use any name: a rebound page has none. So may
 * the page that is about to ask for it. */
static bool admit_caller(const server *s, rf_exchange *exchange, const route *found)
{
    const rf_server_config *config = s->service.config;
    const char *origin = is_static(found) ? NULL : rf_exchange_header(exchange, "Origin");
    const char *host = rf_exchange_header(exchange, "Host");
    bool loopback = rf_http_is_loopback(s->http);
    bool preflight = strcmp(rf_exchange_method(exchange), "OPTIONS") == 0;
    bool has_key =
        rf_guard_key(config, rf_exchange_header(exchange, "Authorization"), rf_exchange_header(exchange, "x-api-key"));
    bool needs_key = config->n_api_keys && !is_static(found) && !(found && found->serve == rf_route_health);
    bool any_name = has_key || (config->n_api_keys && is_static(found));

    rf_exchange_add_header(exchange, "Vary", "Origin");
    if (!rf_guard_origin(config, origin) && !rf_guard_own_page(config, loopback, origin, host)) {
        refuse(exchange, 403, "pages from %.200s may not call this server; to let them, start it with --allow-origin",
               origin);
        return false;
    }
    if (origin) {
        rf_exchange_add_header(exchange, "Access-Control-Allow-Origin", origin);
        rf_exchange_add_header(exchange, "Access-Control-Expose-Headers", "Retry-After");
    }
    if (preflight)
        answer_preflight(exchange);
    else if (!has_key && needs_key)
        refuse(exchange, 401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key'");
    else if (!any_name && !rf_guard_host(config, loopback, host))
        refuse(exchange, 403,
               "this server does not answer to the name %.200s; call it by its address, or start it with --api-key or "
               "with --allow-origin http://%.200s",
               host, host);
    else
        return true;
    return false;
}

static void screen(void *context, rf_exchange *exchange)
{
    const server *s = context;
    const route *found = find_route(exchange);
    if (!admit_caller(s, exchange, found))
        return;

    const char *method = rf_exchange_method(exchange), *encoding = rf_exchange_header(exchange, "Content-Encoding");
    phase now = s->phase;
    if (!found) {
        refuse(exchange, 404,
               "there is no route %.200s; try /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
               rf_exchange_path(exchange));
    } else if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, found->method) != 0) {
        rf_exchange_add_header(exchange, "Allow", takes_body(found) ? "POST" : "GET, HEAD");
        refuse(exchange, 405, "%s does not take %.20s; use %s", found->path, method, found->method);
    } else if (encoding && strcasecmp(encoding, "identity") != 0) {
        refuse(exchange, 415, "the Content-Encoding %.20s is not supported; send the body as it is", encoding);
    } else if (now != READY && !is_static(found)) {
        refuse(exchange, 503, "%s; try again shortly",
               now == LOADING ? "the model is loading" : "the server is shutting down");
    }
}

static void log_body(const rf_call *call)
{
    rf_buf line = {0};
    rf_json_dump(&line, call->body);
    rf_log("%s: %s", call->route, rf_buf_str(&line).p);
    rf_buf_free(&line);
}

static bool serve_route(const route *found, rf_call *call, rf_str body, rf_error *err)
{
    if (takes_body(found) && !(call->body = rf_body_parse(body, err)))
        return false;
    if (call->body && call->service->config->log_prompts)
        log_body(call);
    return found->dialect ? rf_answer_serve(call, found->dialect, err) : found->serve(call, err);
}

static void answer(void *context, rf_exchange *exchange)
{
    const server *s = context;
    const route *found = find_route(exchange);
    rf_call call = {.service = &s->service, .exchange = exchange, .route = found->path};
    if (found->dialect || found->serve == rf_route_compress)
        call.entry = rf_activity_begin(s->service.activity, found->path);
    rf_error err = {0};
    rf_str body;
    bool received = rf_exchange_body(exchange, &body, &err);
    if (!received || !serve_route(found, &call, body, &err)) {
        rf_call_log_failure(&call, &err);
        rf_call_show_failure(&call, &err);
        rf_respond_error(exchange, !received && err.code == RF_ERR_INPUT ? 413 : rf_error_status(&err), &err);
    }
    json_decref(call.body);
}

static sem_t stop_signals; /* a handler can reach nothing but a global */

static void on_signal(int number)
{
    (void)number;
    sem_post(&stop_signals);
}

static void handle_signals(void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

/* Until no request is left, the time is up, or another signal comes. */
static void wait_for_requests(const server *s, double limit_ms)
{
    const struct timespec pause = {.tv_nsec = 10000000};
    double deadline_ms = rf_now_ms() + limit_ms;
    while (rf_http_exchanges(s->http) && rf_now_ms() < deadline_ms && sem_trywait(&stop_signals) != 0)
        nanosleep(&pause, NULL);
}

static void serve_until_stopped(server *s)
{
    sem_init(&stop_signals, 0, 0);
    handle_signals(on_signal);
    s->phase = READY;
    rf_log("the dashboard is at %s/", rf_http_url(s->http));
    rf_log("ready: %s at %s", s->service.model_name, rf_http_url(s->http));
    while (sem_wait(&stop_signals) != 0)
        continue;

    s->phase = DRAINING;
    rf_log("stopping; running requests have %d s to finish, or until the next signal", DRAIN_MS / 1000);
    wait_for_requests(s, DRAIN_MS);
    rf_http_interrupt(s->http);
    wait_for_requests(s, FAREWELL_MS);
    handle_signals(SIG_DFL);
}

bool rf_serve(const rf_server_config *config, const rf_engine_config *engine_config, rf_error *err)
{
    server s = {.service = {.config = config, .engine_config = engine_config, .started_s = time(NULL)}};
    rf_service *service = &s.service;
    signal(SIGPIPE, SIG_IGN);
    json_object_seed(0); /* before there are threads to race for it */
    if (!(s.http = rf_http_listen(config->host, config->port, err)))
        return false;
    rf_log("listening on %s", rf_http_url(s.http));
    if (!rf_http_is_loopback(s.http) && !config->n_api_keys)
        rf_warn("anyone who can reach %s can use this server; set --api-key, or leave --host alone", config->host);

    bool ok = (service->activity = rf_activity_new(err)) &&
              rf_http_start(s.http, (rf_http_handler){screen, answer, &s}, err) &&
              (service->engine = rf_engine_open(engine_config, err));
    if (ok) {
        rf_engine_status status = rf_engine_status_get(service->engine);
        service->model = status.model;
        service->tokenizer = status.model ? status.model->tokenizer : NULL;
        service->model_name = config->alias ? config->alias : status.name;
        serve_until_stopped(&s);
    }
    rf_http_close(s.http);
    rf_engine_close(service->engine);
    rf_activity_free(service->activity);
    return ok;
}
