/* metrics.c: /metrics, in Prometheus's text format. Names are llama-server's where it has the same measure. */
#include <inttypes.h>

#include "base/macros.h"
#include "server/routes.h"

static double per_second(uint64_t count, double ms)
{
    return ms > 0 ? (double)count * 1e3 / ms : 0;
}

static void write_metric_header(rf_buf *text, const char *name, const char *help)
{
    const char *type = rf_str_ends(rf_cstr(name), "_total") ? "counter" : "gauge";
    rf_buf_printf(text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_draft_counts(rf_buf *text, const rf_engine_status *status, bool accepted)
{
    const char *name = accepted ? "riffle_accepted_tokens_total" : "riffle_drafted_tokens_total";
    write_metric_header(
        text, name, accepted ? "Drafted tokens that the model accepted." : "Drafted tokens that the model checked.");
    for (rf_method method = 0; method < RF_N_METHODS; method++) {
        const rf_draft_stats *stats = &status->speculation[method];
        if (status->methods & 1u << method || stats->drafted)
            rf_buf_printf(text, "%s{method=\"%s\"} %" PRIu64 "\n", name, rf_method_name(method),
                          accepted ? stats->accepted : stats->drafted);
    }
}

/* The methods of speculation that any loaded model has. */
static unsigned loaded_methods(rf_registry *registry)
{
    unsigned methods = 0;
    for (int i = 0; i < rf_registry_count(registry); i++) {
        rf_engine *engine = rf_registry_pin(registry, i);
        if (!engine)
            continue;
        methods |= rf_engine_status_get(engine).methods;
        rf_registry_unpin(registry, i);
    }
    return methods;
}

static void write_model_memory(rf_buf *text, rf_registry *registry)
{
    const char *name = "riffle_model_memory_bytes";
    write_metric_header(text, name, "Memory planned for each model; 0 while it is not loaded.");
    for (int i = 0; i < rf_registry_count(registry); i++) {
        rf_model_state state = rf_registry_state(registry, i);
        rf_buf_printf(text, "%s{model=\"", name);
        for (const char *c = state.name; *c; c++)
            rf_buf_printf(text, strchr("\\\"\n", *c) ? "\\%c" : "%c", *c == '\n' ? 'n' : *c);
        rf_buf_printf(text, "\"} %zu\n", state.memory_bytes);
    }
}

/* The totals are over all models, loaded or not. */
bool rf_route_metrics(const rf_call *call, rf_error *err)
{
    rf_engine_status s = rf_engine_status_get(call->service->shared_engine);
    if (!rf_call_is_operator(call))
        rf_activity_set_totals(call->activity, &s);
    s.methods = loaded_methods(call->service->registry);
    const struct {
        const char *name;
        double value;
        const char *help;
    } metrics[] = {
        {"llamacpp:prompt_tokens_total", s.prefilled_tokens, "Prompt tokens that were prefilled."},
        {"llamacpp:prompt_seconds_total", s.prefill_ms / 1e3, "Time spent prefilling."},
        {"llamacpp:prompt_tokens_seconds", per_second(s.prefilled_tokens, s.prefill_ms), "Mean prefill rate."},
        {"llamacpp:tokens_predicted_total", s.reply_tokens, "Reply tokens."},
        {"llamacpp:tokens_predicted_seconds_total", s.decode_ms / 1e3, "Time spent writing replies."},
        {"llamacpp:predicted_tokens_seconds", per_second(s.reply_tokens, s.decode_ms), "Mean rate of replies."},
        {"llamacpp:requests_processing", s.n_running, "Requests that are running."},
        {"llamacpp:requests_deferred", s.n_waiting, "Requests in the queue."},
        {"riffle_requests_total", s.n_requests, "Requests."},
        {"riffle_requests_failed_total", s.n_failed, "Requests that failed in the engine."},
        {"riffle_requests_compressed_total", s.n_compressed, "Requests whose prompt was compressed."},
        {"riffle_sent_tokens_total", s.prompt_tokens, "Prompt tokens as sent."},
        {"riffle_cached_tokens_total", s.cached_tokens, "Prompt tokens that came from the cache."},
        {"riffle_background_tokens_total", s.background_tokens, "Tokens prefilled in the background."},
        {"riffle_score_seconds_total", s.score_ms / 1e3, "Time spent scoring prompts."},
    };
    rf_buf text = {0};
    for (size_t i = 0; i < RF_COUNT(metrics); i++) {
        write_metric_header(&text, metrics[i].name, metrics[i].help);
        rf_buf_printf(&text, "%s %.15g\n", metrics[i].name, metrics[i].value);
    }
    write_draft_counts(&text, &s, false);
    write_draft_counts(&text, &s, true);
    write_model_memory(&text, call->service->registry);
    bool ok = rf_buf_check(&text, err);
    if (ok)
        rf_exchange_send(call->exchange, 200, "text/plain; version=0.0.4; charset=utf-8", &text);
    rf_buf_free(&text);
    return ok;
}
