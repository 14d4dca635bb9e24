/* offline.h: the server's routes with no sockets. The linker's --wrap sends the calls of http.h and fetch.h here.
 *
 * The target plays the upstream, by defining __wrap_rf_fetch_run. */
#pragma once

#include "base/utf8.h"
#include "engine/interface.h"
#include "fuzz.h"
#include "request/stream_writer.h"
#include "server/api/answer.h"
#include "server/parse/payload.h"
#include "server/respond.h"
#include "upstream/proxy.h"

/* The client */

typedef struct {
    const char *path;
    const rf_dialect *dialect;
    bool (*serve)(const rf_call *call, rf_error *err);
} route;

static const route routes[] = {
    {"/v1/chat/completions", &rf_chat_dialect, NULL},
    {"/v1/completions", &rf_completions_dialect, NULL},
    {"/v1/responses", &rf_responses_dialect, NULL},
    {"/v1/messages", &rf_messages_dialect, NULL},
    {"/dashboard/ask", &rf_dashboard_dialect, NULL},
    {"/v1/messages/count_tokens", NULL, rf_route_count_tokens},
    {"/v1/compress", NULL, rf_route_compress},
    {"/tokenize", NULL, rf_route_tokenize},
    {"/detokenize", NULL, rf_route_detokenize},
    {"/apply-template", NULL, rf_route_apply_template},
    {"/completion", &rf_llama_completion_dialect, NULL},
    {"/infill", &rf_llama_infill_dialect, NULL},
    {"/api/chat", NULL, rf_route_ollama_answer},
    {"/api/generate", NULL, rf_route_ollama_answer},
    {"/v1/chat/completions/input_tokens", NULL, rf_route_count_chat_tokens},
    {"/dashboard/file-text", NULL, rf_route_file_text},
};

static struct {
    const char *path;
    int status;
    json_t *objects; /* the body, or the data of each event */
} received;

static void receive_json(rf_str text)
{
    json_t *value = json_loadb(text.p, text.n, JSON_ALLOW_NUL, NULL);
    assert(json_is_object(value) || json_array_size(value)); /* /completion has a list for several prompts */
    if (json_is_array(value))
        json_array_extend(received.objects, value);
    else
        json_array_append(received.objects, value);
    json_decref(value);
}

static void receive_lines(rf_str bytes)
{
    assert(rf_str_ends(bytes, "\n"));
    while (bytes.n)
        receive_json(rf_fuzz_field(&bytes, '\n'));
}

static void receive_events(rf_str bytes)
{
    assert(rf_str_ends(bytes, "\n\n") && !memchr(bytes.p, '\r', bytes.n));
    while (bytes.n) {
        rf_str line = rf_fuzz_field(&bytes, '\n');
        if (rf_str_starts(line, "data: {"))
            receive_json(rf_str_from(line, strlen("data: ")));
        else
            assert(!line.n || rf_str_starts(line, "event: ") || rf_str_is(line, "data: [DONE]"));
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chose these names */
void __wrap_rf_exchange_send(rf_exchange *exchange, int status, const char *content_type, rf_buf *content)
{
    (void)exchange, (void)content_type;
    assert(!received.status && !content->failure);
    received.status = status;
    receive_json(rf_buf_str(content));
    rf_buf_free(content);
}

void __wrap_rf_exchange_stream(rf_exchange *exchange, const char *content_type, rf_http_source source)
{
    (void)exchange;
    assert(!received.status);
    received.status = 200;
    rf_buf content = {0};
    for (rf_str piece; (piece = source.next(source.state)).n;)
        rf_buf_put(&content, piece);
    source.close(source.state);
    if (strstr(content_type, "ndjson"))
        receive_lines(rf_buf_str(&content));
    else if (strstr(content_type, "json"))
        receive_json(rf_buf_str(&content));
    else
        receive_events(rf_buf_str(&content));
    rf_buf_free(&content);
}

bool __wrap_rf_exchange_reserve(rf_exchange *exchange, rf_budget_use use, size_t n_bytes, rf_error *err)
{
    (void)exchange, (void)use, (void)n_bytes, (void)err;
    return true;
}

void __wrap_rf_exchange_shrink_reservation(rf_exchange *exchange, rf_budget_use use, double share_kept)
{
    (void)exchange, (void)use, (void)share_kept;
}

bool __wrap_rf_exchange_wanted(const rf_exchange *exchange, rf_error *err)
{
    (void)exchange, (void)err;
    return true;
}

void __wrap_rf_exchange_add_header(rf_exchange *exchange, const char *name, const char *value)
{
    (void)exchange, (void)name;
    assert(*value && !strpbrk(value, "\r\n"));
}

const char *__wrap_rf_exchange_header(const rf_exchange *exchange, const char *name)
{
    (void)exchange, (void)name;
    return NULL;
}

rf_id __wrap_rf_exchange_id(const rf_exchange *exchange)
{
    (void)exchange;
    return (rf_id){"0"};
}

const char *__wrap_rf_exchange_method(const rf_exchange *exchange)
{
    (void)exchange;
    return "POST";
}

const char *__wrap_rf_exchange_path(const rf_exchange *exchange)
{
    (void)exchange;
    return received.path;
}

int __wrap_rf_registry_find(const rf_registry *registry, rf_str name)
{
    (void)registry;
    return rf_str_starts(name, "a") ? 0 : -1;
}

rf_model_state __wrap_rf_registry_state(rf_registry *registry, int index)
{
    (void)registry, (void)index;
    return (rf_model_state){.name = "model"};
}

void __wrap_rf_lease_keep_alive(rf_lease *lease, double seconds)
{
    (void)lease;
    assert(!isnan(seconds));
}

/* No worker gets a thread: the replicas' would query the upstream at any moment, and BM25 needs none. */
bool __wrap_rf_worker_start(void *worker, void *(*run)(void *context), void *context, rf_error *err)
{
    (void)worker, (void)run, (void)context, (void)err;
    return true;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* The engine: that of upstream mode, on the caller's thread */

static const char *const urls[] = {"http://one.invalid/v1", "http://two.invalid/v1"};
static rf_engine_config config = {
    .upstream = {urls, 1, .key = "the-upstream-key", .idle_timeout_s = 1},
    .device = RF_DEVICE_CPU,
    .n_threads = 1,
    .plan = {RF_COMPRESS_AUTO, .min_tokens = 2048, .tool_results = true, .max_prompt = 4096}};
static rf_runtime runtime;
static rf_proxy_context proxy = {.config = &config, .runtime = &runtime};

static rf_stream *submit_upstream(rf_engine *engine, rf_request *request, rf_error *err)
{
    (void)engine;
    int n_tokens;
    rf_stream *stream =
        rf_proxy_estimate_tokens(request, &n_tokens, err) ? rf_stream_new(request, n_tokens, err) : NULL;
    rf_proxy_result ending = {0};
    assert(stream);
    if (rf_proxy_run(&proxy, request, stream, &ending, err))
        rf_stream_finish(stream, ending.finish, ending.stop, &ending.report);
    else
        rf_stream_fail(stream, err);
    return stream;
}

static rf_scores *score(rf_engine *engine, rf_score_job job, bool (*wanted)(void *context), void *context,
                        rf_error *err)
{
    (void)engine, (void)wanted, (void)context;
    return rf_score(runtime.scorer, &job, err);
}

static rf_engine_status status_of(rf_engine *engine)
{
    (void)engine;
    return (rf_engine_status){.n_context = 1024, .replicas = proxy.replicas};
}

static rf_engine engine = {.submit = submit_upstream, .score = score, .status = status_of};
static rf_service service = {.config = &(rf_server_config){0}, .engine_config = &config, .shared_engine = &engine};
static const rf_request_defaults no_defaults = {.sampling = RF_SAMPLING_UNSET};
static rf_lease lease = {"model", .config = &config, .defaults = &no_defaults, .engine = &engine};

static rf_activity *activity;

static void open_service(void)
{
    rf_error err;
    rf_runtime_init(&runtime, rf_backend_open(RF_DEVICE_CPU, 1, &err), &config, &err);
    rf_runtime_open_scorer(&runtime, &config, &err);
    activity = rf_activity_new(&err);
    assert(runtime.scorer && activity);
}

/* Yields the objects that the client gets. Whatever it sends, it gets some, and a refusal says why. */
static json_t *post(const route *to, rf_str body)
{
    rf_error err = {0};
    proxy.planner = rf_planner_new(&config.plan, runtime.scorer, NULL, NULL, 1, &err);
    assert(proxy.planner);
    received.path = to->path;
    received.status = 0;
    received.objects = json_array();
    rf_call call = {.service = &service,
                    .activity = activity,
                    .route = to->path,
                    .body = rf_payload_parse(NULL, body, &err),
                    .lease = &lease};
    if (!call.body || !(to->dialect ? rf_answer_serve(&call, to->dialect, &err) : to->serve(&call, &err))) {
        assert(err.code && err.code != RF_ERR_MEMORY && *err.message);
        rf_respond_error(NULL, rf_error_status(&err), &err);
    }
    bool selects_fields = json_object_get(call.body, "response_fields") != NULL;
    json_decref(call.body);
    rf_planner_free(proxy.planner);

    size_t n = json_array_size(received.objects);
    const json_t *last = json_array_get(received.objects, n - 1), *response = json_object_get(last, "response");
    const json_t *error = json_object_get(json_object_get(last, "riffle") ? NULL : response ? response : last, "error");
    rf_str message = rf_json_str(json_is_string(error) ? error : json_object_get(error, "message"));
    assert(n && (received.status == 200 || message.n) && !rf_str_starts(message, "out of memory; close"));
    assert(!to->dialect || selects_fields || message.n || json_object_get(last, "riffle") ||
           json_object_get(last, "report"));
    return received.objects;
}
