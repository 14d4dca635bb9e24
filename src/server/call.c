/* call.c: waits for a request's model, and reports the request to the log and the dashboard. Its own text appears only
 * with --log-prompts. */
#include <stdio.h>

#include "base/log.h"
#include "engine/retrieval.h"
#include "os/clock.h"
#include "server/routes.h"

enum { HANG_UP_CHECK_MS = 50 };

rf_engine *rf_call_engine(const rf_call *call, rf_error *err)
{
    while (!call->lease->engine)
        if (!rf_exchange_wanted(call->exchange, err) || !rf_lease_load(call->lease, HANG_UP_CHECK_MS, err))
            return NULL;
    return call->lease->engine;
}

json_t *rf_call_with_status(const rf_call *call, int index,
                            json_t *(*use)(const rf_call *call, const rf_engine_status *status))
{
    rf_registry *registry = call->service->registry;
    rf_engine *engine = rf_registry_pin(registry, index);
    rf_engine_status status = rf_engine_status_get(engine ? engine : call->service->shared_engine);
    if (!engine)
        status.n_context = rf_registry_state(registry, index).n_context;
    json_t *result = use(call, &status);
    if (engine)
        rf_registry_unpin(registry, index);
    return result;
}

rf_str rf_service_embedder_name(const rf_service *service)
{
    if (!rf_engine_embedder(service->shared_engine))
        return (rf_str){0};
    return rf_retrieval_model_name(service->engine_config->embedding.model);
}

bool rf_service_upstream_offers(const rf_service *service, rf_str name)
{
    const json_t *offered = rf_engine_status_get(service->shared_engine).upstream_names;
    for (size_t i = 0; i < json_array_size(offered); i++)
        if (rf_str_equal(name, rf_json_str(json_array_get(offered, i))))
            return true;
    return false;
}

static rf_error redact(const rf_call *call, const rf_error *err)
{
    rf_error shown = *err;
    if (call->service->config->log_prompts)
        return shown;
    if (err->http.status && err->code != RF_ERR_IO)
        rf_error_set(&shown, err->code, "the upstream answered %d; --log-prompts shows its words", err->http.status);
    else if (err->code == RF_ERR_INPUT || err->code == RF_ERR_UNSUPPORTED)
        rf_error_redact(&shown);
    return shown;
}

void rf_call_log(const rf_call *call, int status, const char *text)
{
    char line[2048];
    snprintf(line, sizeof line, "req_%s %d %.16s %.100s: %s", rf_exchange_id(call->exchange).text, status,
             rf_exchange_method(call->exchange), rf_exchange_path(call->exchange), text);
    for (char *at = line; *at; at++) /* a client must not be able to forge a line, or to control a terminal */
        if ((unsigned char)*at < ' ' || *at == '\x7F')
            *at = '?';
    rf_log("%s", line);
}

/* A file is a long string of base64 alone, or the end of a data URL. */
static void put_without_files(rf_buf *out, rf_str json)
{
    enum { MIN_FILE_DIGITS = 512 };
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=";
    for (size_t at = 0; at < json.n;) {
        size_t n = strspn(json.p + at, digits);
        rf_str before = rf_str_slice(json, 0, at);
        bool is_whole = json.p[at + n] == '"' && (rf_str_ends(before, "\"") || rf_str_ends(before, ";base64,"));
        if (is_whole && n >= MIN_FILE_DIGITS)
            rf_buf_printf(out, "[%zu characters of base64]", n);
        else
            rf_buf_append(out, json.p + at, n);
        at += n;
        if (at < json.n)
            rf_buf_putc(out, json.p[at++]);
    }
}

void rf_call_log_body(const rf_call *call)
{
    rf_buf json = {0}, line = {0};
    rf_json_dump(&json, call->body);
    put_without_files(&line, rf_buf_str(&json));
    rf_log("req_%s %s: %s", rf_exchange_id(call->exchange).text, call->route, rf_buf_str(&line).p);
    rf_buf_free(&json);
    rf_buf_free(&line);
}

void rf_call_log_batch(const rf_call *call, int n_inputs, size_t n_truncated, size_t n_tokens, double started_ms)
{
    char text[128];
    snprintf(text, sizeof text, "%d inputs, %zu truncated, %zu tokens, %.0f ms", n_inputs, n_truncated, n_tokens,
             rf_now_ms() - started_ms);
    rf_call_log(call, 200, text);
}

void rf_call_log_failure(const rf_call *call, int status, const rf_error *err)
{
    rf_call_log(call, status, redact(call, err).message);
}

void rf_call_show_failure(const rf_call *call, const rf_error *err)
{
    rf_activity_fail(call->activity, call->entry, err->code, redact(call, err).message);
}

void rf_call_show_prompt(const rf_call *call, int prompt_tokens, rf_str prompt)
{
    rf_activity_set_prompt(call->activity, call->entry, prompt_tokens,
                           call->service->config->log_prompts ? prompt : RF_STR(""));
}
