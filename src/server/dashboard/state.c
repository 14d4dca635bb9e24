/* state.c: /dashboard/state, one object with everything that the dashboard shows. The page polls it every second. */
#include "backend/kv_codec.h"
#include "base/macros.h"
#include "engine/memory_plan.h"
#include "net/fetch.h"
#include "os/machine.h"
#include "server/dashboard/paths.h"
#include "server/respond.h"
#include "upstream/replicas.h"

/* Takes ownership of `detail`. */
static json_t *model_json(const char *role, const char *name, json_t *detail, bool is_down)
{
    return json_pack("{s:s, s:o, s:o, s:b}", "role", role, "name", rf_json_string(rf_cstr(name)), "detail", detail,
                     "is_down", is_down);
}

static json_t *target_json(const rf_model_state *state, bool is_only)
{
    rf_buf detail = {0};
    rf_buf_printf(&detail, "%s, %d layers", state->card->family, state->card->n_layers);
    if (state->k_type != RF_KV_AUTO && state->v_type != RF_KV_AUTO)
        rf_buf_printf(&detail, ", keys in %s, values in %s", rf_kv_type_name(state->k_type),
                      rf_kv_type_name(state->v_type));
    if (state->host_bytes)
        rf_buf_printf(&detail, ", %s of weights in host memory", rf_size_describe(state->host_bytes).text);
    if (state->is_loaded && !is_only)
        rf_buf_printf(&detail, "; loaded, in up to %s", rf_size_describe(state->memory_bytes).text);
    else if (!state->is_loaded)
        rf_buf_puts(&detail, state->is_loading ? "; loading" : "; loads when it is asked");
    json_t *model = model_json(state->is_loaded ? "answers" : "not loaded", state->name,
                               rf_json_string(rf_buf_str(&detail)), false);
    rf_buf_free(&detail);
    return model;
}

/* A remote scoring model's URL may contain a password, which rf_peer removes. */
static json_t *scoring_json(const char *name, rf_signal signal, const rf_engine_status *status)
{
    rf_peer peer;
    bool is_remote = rf_is_url(name), is_down = rf_planner_problem(status->planner, signal);
    if (is_remote)
        name = rf_peer_init(&peer, name, NULL, &(rf_error){0}) ? peer.url : "a malformed URL";
    const char *detail = "";
    if (is_down)
        detail = "not loaded";
    else if (is_remote)
        detail = "another riffle";
    else if (status->memory && status->memory->swaps_scorer)
        detail = "loaded only while it scores";
    return model_json(rf_signal_name(signal), name, json_string(detail), is_down);
}

static json_t *models_json(const rf_service *service, const rf_engine_status *status)
{
    const rf_engine_config *config = service->engine_config;
    json_t *list = json_array();
    for (int i = 0, n = rf_registry_count(service->registry); i < n; i++) {
        rf_model_state state = rf_registry_state(service->registry, i);
        if (state.card)
            list = rf_json_push(list, target_json(&state, n == 1));
    }
    for (int i = 0; status->replicas && i < config->upstream.n_urls; i++) {
        rf_replica replica = rf_replicas_get(status->replicas, i, 0);
        json_t *detail = json_string(replica.is_down ? "not answering" : "");
        list = rf_json_push(list, model_json("upstream", replica.peer->url, detail, replica.is_down));
    }
    if (status->model && status->config->speculation.head) {
        bool is_down = !(status->methods >> RF_MTP);
        list = rf_json_push(list, model_json("draft head", status->config->speculation.head,
                                             json_string(is_down ? "not loaded" : ""), is_down));
    }
    if (config->drafter)
        list = rf_json_push(list, scoring_json(config->drafter, RF_DRAFTER, status));
    if (config->reranker)
        list = rf_json_push(list, scoring_json(config->reranker, RF_RERANKER, status));
    return list;
}

/* The plan of the model that is shown, with the other loaded models added. */
static rf_memory_plan whole_plan(rf_registry *registry, const rf_memory_plan *shown)
{
    rf_memory_plan whole = *shown;
    for (int i = 0; i < rf_registry_count(registry); i++) {
        rf_engine *engine = rf_registry_pin(registry, i);
        if (!engine)
            continue;
        const rf_memory_plan *other = rf_engine_status_get(engine).memory;
        if (other && other != shown) {
            whole.weight_bytes += other->weight_bytes;
            whole.kv_bytes += other->kv_bytes + other->state_bytes;
            whole.draft_bytes += other->draft_bytes;
            whole.total_bytes += rf_memory_plan_own_bytes(other);
        }
        rf_registry_unpin(registry, i);
    }
    return whole;
}

static json_t *memory_json(rf_registry *registry, const rf_engine_status *status)
{
    rf_memory_plan only_scorer = {.scorer_bytes = status->scorer_bytes, .total_bytes = status->scorer_bytes};
    rf_memory_plan whole = whole_plan(registry, status->memory ? status->memory : &only_scorer), *plan = &whole;
    const struct {
        const char *name;
        size_t bytes;
    } parts[] = {
        {"weights", plan->weight_bytes},
        {"cache", plan->kv_bytes + plan->state_bytes},
        {"scoring", plan->scorer_bytes + plan->window_bytes},
        {"drafting", plan->draft_bytes},
    };
    json_t *object = json_pack("{s:I, s:I, s:I}", "total", (json_int_t)plan->total_bytes, "limit",
                               (json_int_t)plan->limit_bytes, "resident", (json_int_t)rf_machine_resident_bytes());
    for (size_t i = 0; i < RF_COUNT(parts); i++)
        object = rf_json_with(object, parts[i].name, json_integer((json_int_t)parts[i].bytes));
    return object;
}

static json_t *totals_json(const rf_engine_status *s)
{
    const struct {
        const char *name;
        double value;
    } totals[] = {
        {"running", s->n_running},
        {"waiting", s->n_waiting},
        {"requests", s->n_requests},
        {"compressed", s->n_compressed},
        {"prefilled_tokens", s->prefilled_tokens},
        {"reply_tokens", s->reply_tokens},
        {"prefill_ms", s->prefill_ms},
        {"decode_ms", s->decode_ms},
    };
    json_t *object = json_object();
    for (size_t i = 0; i < RF_COUNT(totals); i++)
        object = rf_json_with(object, totals[i].name, json_real(totals[i].value));
    return object;
}

/* The names of the models that answer. */
static json_t *names_json(const rf_service *service, const rf_engine_status *status)
{
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(status->upstream_names); i++)
        names = rf_json_push(names, rf_json_string(rf_json_str(json_array_get(status->upstream_names, i))));
    for (int i = 0; !json_array_size(status->upstream_names) && i < rf_registry_count(service->registry); i++)
        names = rf_json_push(names, rf_json_string(rf_cstr(rf_registry_state(service->registry, i).name)));
    return names;
}

/* The context, fast paths and speculation that are shown are those of the loaded model that was used last. */
static int choose_shown(rf_registry *registry)
{
    int shown = 0;
    double least_idle_s = INFINITY;
    for (int i = 0; i < rf_registry_count(registry); i++) {
        rf_model_state state = rf_registry_state(registry, i);
        if (state.is_loaded && state.idle_s < least_idle_s) {
            shown = i;
            least_idle_s = state.idle_s;
        }
    }
    return shown;
}

static json_t *state_json(const rf_call *call, const rf_engine_status *whole)
{
    const rf_service *service = call->service;
    bool has_other_keys = service->config->n_api_keys > 1;
    rf_engine_status own = *whole, *status = &own;
    if (has_other_keys)
        rf_activity_set_totals(call->activity, status);
    const char *mode = "local";
    if (!service->engine_config->model)
        mode = service->engine_config->upstream.n_urls ? "upstream" : "scorer";
    json_t *state =
        json_pack("{s:s, s:s, s:s, s:o, s:i, s:I, s:o}", "version", RF_VERSION, "mode", mode, "backend",
                  status->backend, "device", rf_json_string(rf_cstr(status->device)), "context", status->n_context,
                  "started_s", (json_int_t)service->started_s, "names", names_json(service, status));
    state = rf_json_with(state, "models", models_json(service, status));
    state = rf_json_with(state, "memory", memory_json(service->registry, status));
    state = rf_json_with(state, "paths", rf_fast_paths_json(service, status));
    state = rf_json_with(state, "totals",
                         rf_json_with(totals_json(status), "answered", rf_activity_tokens_json(call->activity)));
    state = rf_json_with(state, "speculation", rf_speculation_json(status));
    state = rf_json_with(state, "fallbacks", has_other_keys ? json_object() : rf_planner_fallbacks(status->planner));
    return rf_json_with(state, "requests", rf_activity_json(call->activity));
}

bool rf_route_state(const rf_call *call, rf_error *err)
{
    (void)err;
    int shown = choose_shown(call->service->registry);
    json_t *state = rf_call_with_status(call, shown, state_json);
    const char *name = rf_registry_state(call->service->registry, shown).name;
    rf_exchange_add_header(call->exchange, "Cache-Control", "no-store");
    rf_respond(call->exchange, rf_json_with(state, "shown", rf_json_string(rf_cstr(name))));
    return true;
}
