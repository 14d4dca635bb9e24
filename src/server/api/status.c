/* status.c: the routes that describe the server. Fields use llama-server's names where it has them. */
#include <stdio.h>

#include "base/macros.h"
#include "compress/trace.h"
#include "engine/retrieval.h"
#include "engine/vision_source.h"
#include "server/respond.h"
#include "server/routes.h"

bool rf_route_health(const rf_call *call, rf_error *err)
{
    (void)err;
    rf_respond(call->exchange, json_pack("{s:s}", "status", "ok"));
    return true;
}

/* `value` is as in llama-server's router mode. */
static json_t *load_status_json(const rf_model_state *state)
{
    const char *value = state->is_loading ? "loading" : "unloaded";
    return json_pack("{s:s, s:s, s:I, s:i, s:o}", "value", state->is_loaded ? "loaded" : value, "device",
                     state->on_gpu ? "gpu" : "cpu", "memory_bytes", (json_int_t)state->memory_bytes, "requests",
                     state->n_requests, "expires", state->expires_s ? json_integer(state->expires_s) : json_null());
}

static json_t *names_json(const char *names)
{
    json_t *list = json_array();
    for (rf_str name; rf_names_next(&names, &name);)
        list = rf_json_push(list, rf_json_string(name));
    return list;
}

/* The object has the fields of both OpenAI's and Anthropic's model lists, which do not conflict. */
static json_t *state_json(const rf_service *service, rf_model_state state, rf_str name)
{
    int n_context = state.n_context;
    json_t *openai = json_pack("{s:o, s:s, s:I, s:s, s:i}", "id", rf_json_string(name), "object", "model", "created",
                               (json_int_t)service->started_s, "owned_by", "riffle", "max_model_len", n_context);
    json_t *anthropic =
        json_pack("{s:s, s:o, s:o, s:s, s:i}", "type", "model", "display_name", rf_json_string(name), "created_at",
                  rf_date_json(service->started_s), "lifecycle", "active", "max_input_tokens", n_context);
    json_t *meta = json_pack("{s:i}", "n_ctx", n_context);
    if (state.card)
        meta = rf_json_merge(
            meta, json_pack("{s:i, s:i}", "n_ctx_train", state.card->n_context, "n_vocab", state.card->n_vocab));
    json_t *model = rf_json_with(rf_json_merge(openai, anthropic), "meta", meta);
    model = rf_json_merge(
        model, json_pack("{s:o, s:o}", "aliases", names_json(state.aliases), "tags", names_json(state.tags)));
    return state.card ? rf_json_with(model, "status", load_status_json(&state)) : model;
}

static json_t *model_json(const rf_service *service, int index, rf_str name)
{
    rf_model_state state = rf_registry_state(service->registry, index);
    if (!rf_str_is(name, state.name)) /* another of an upstream's models */
        state.aliases = state.tags = NULL;
    return state_json(service, state, name);
}

static json_t *embedder_json(const rf_service *service, const rf_embedder *embedder)
{
    rf_model_state state = {.n_context = rf_embedder_info_get(embedder)->max_tokens};
    return state_json(service, state, rf_service_embedder_name(service));
}

bool rf_route_models(const rf_call *call, rf_error *err)
{
    (void)err;
    const json_t *others = rf_engine_status_get(call->service->shared_engine).upstream_names;
    rf_str first = rf_cstr(rf_registry_state(call->service->registry, 0).name), last = first;
    json_t *list = json_pack("[o]", model_json(call->service, 0, first));
    for (int i = 1; i < rf_registry_count(call->service->registry); i++) {
        last = rf_cstr(rf_registry_state(call->service->registry, i).name);
        list = rf_json_push(list, model_json(call->service, i, last));
    }
    for (size_t i = 1; i < json_array_size(others); i++) {
        last = rf_json_str(json_array_get(others, i));
        list = rf_json_push(list, model_json(call->service, 0, last));
    }
    const rf_embedder *embedder = rf_engine_embedder(call->service->shared_engine);
    if (embedder) {
        last = rf_service_embedder_name(call->service);
        if (rf_str_equal(first, last) && json_array_size(list) == 1) /* the server has no other model */
            json_array_clear(list);
        list = rf_json_push(list, embedder_json(call->service, embedder));
    }
    rf_respond(call->exchange, json_pack("{s:s, s:o, s:b, s:o, s:o}", "object", "list", "data", list, "has_more", false,
                                         "first_id", rf_json_string(first), "last_id", rf_json_string(last)));
    return true;
}

/* An unknown name means the default model, unless an upstream has several. */
bool rf_route_model(const rf_call *call, rf_error *err)
{
    const rf_service *service = call->service;
    const json_t *offered = rf_engine_status_get(service->shared_engine).upstream_names;
    rf_str name = rf_cstr(strstr(rf_exchange_path(call->exchange), "models/") + strlen("models/"));
    if (rf_str_ends(name, "/"))
        name.n--;
    const rf_embedder *embedder = rf_engine_embedder(service->shared_engine);
    if (embedder && rf_str_equal(name, rf_service_embedder_name(service))) {
        rf_respond(call->exchange, embedder_json(service, embedder));
        return true;
    }
    int found = rf_registry_find(service->registry, name), index = RF_MAX(found, 0);
    bool is_upstreams = rf_service_upstream_offers(service, name);
    if (is_upstreams || found >= 0 || json_array_size(offered) <= 1) {
        rf_str own = rf_cstr(rf_registry_state(service->registry, index).name);
        rf_respond(call->exchange, model_json(service, index, is_upstreams ? name : own));
        return true;
    }
    rf_error_set(err, RF_ERR_INPUT, "the upstream has no model %.*s; /v1/models lists those that it has",
                 (int)RF_MIN(name.n, 200), name.p);
    snprintf(err->http.code, sizeof err->http.code, "model_not_found");
    rf_respond_error(call->exchange, 404, err);
    return true;
}

json_t *rf_speculation_json(const rf_engine_status *status)
{
    json_t *methods = json_object();
    for (rf_method method = 0; status->model && method < RF_N_METHODS; method++) {
        const rf_draft_stats *stats = &status->speculation[method];
        json_t *why_not =
            status->methods & 1u << method ? json_null() : rf_json_string(rf_cstr(status->method_problems[method]));
        methods = rf_json_with(methods, rf_method_name(method),
                               json_pack("{s:I, s:I, s:o}", "drafted", (json_int_t)stats->drafted, "accepted",
                                         (json_int_t)stats->accepted, "why_not", why_not));
    }
    return methods;
}

static json_t *props_json(const rf_call *call, const rf_engine_status *whole)
{
    rf_engine_status visible = *whole, *status = &visible;
    if (!rf_call_is_operator(call))
        rf_activity_set_totals(call->activity, status);
    json_t *fallbacks = rf_call_is_operator(call) ? rf_planner_fallbacks(status->planner) : json_object();
    const rf_lease *lease = call->lease;
    const rf_engine_config *config = lease->config;
    json_t *riffle = json_pack("{s:s, s:o, s:i, s:o, s:o}", "backend", status->backend, "device",
                               rf_json_string(rf_cstr(status->device)), "max_prompt", config->plan.max_prompt,
                               "signals", rf_signals_json(status->signals), "fallbacks", fallbacks);
    riffle = rf_json_with(riffle, "speculation", rf_speculation_json(status));
    return json_pack("{s:o, s:i, s:o, s:o, s:o, s:{s:b, s:b}, s:s, s:b, s:o}", "default_generation_settings",
                     rf_generation_settings_json(lease, status->n_context), "total_slots", config->n_parallel,
                     "model_alias", rf_json_string(rf_cstr(lease->name)), "model_path",
                     rf_json_string(rf_cstr(config->model)), "chat_template",
                     rf_json_string(lease->model ? lease->model->template_source : RF_STR("")), "modalities", "vision",
                     lease->model && rf_model_sees(lease->model), "audio", false, "build_info", "riffle " RF_VERSION,
                     "is_sleeping", lease->model && !status->model, "riffle", riffle);
}

bool rf_route_props(const rf_call *call, rf_error *err)
{
    json_t *props = rf_call_with_status(call, call->lease->index, props_json);
    if (!props)
        return rf_fail_memory(err);
    rf_respond(call->exchange, props);
    return true;
}
