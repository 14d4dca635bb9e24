/* ollama_models.c: the routes of Ollama's API that list and describe models. */
#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "engine/retrieval.h"
#include "engine/vision_source.h"
#include "server/parse/infill.h"
#include "server/respond.h"
#include "server/routes.h"

/* Clients compare this with the release of Ollama that brought a feature. */
#define API_VERSION "0.24.0"

/* Ollama's clients show a time this far away as "forever". */
#define FOREVER_S (100LL * 365 * 24 * 3600)

bool rf_route_ollama_version(const rf_call *call, rf_error *err)
{
    (void)err;
    rf_respond(call->exchange, json_pack("{s:s, s:s}", "version", API_VERSION, "riffle", RF_VERSION));
    return true;
}

static json_t *parameter_size(uint64_t n_parameters)
{
    double n = (double)n_parameters;
    return n >= 1e9 ? json_sprintf("%.1fB", n / 1e9) : json_sprintf("%.2fM", n / 1e6);
}

/* An upstream's model and the embedding model have no card, and get empty strings. */
static json_t *details_json(const rf_model_card *card)
{
    json_t *families = card ? json_pack("[s]", card->family) : json_array();
    return json_pack("{s:s, s:s, s:s, s:o, s:o, s:s}", "parent_model", "", "format", card ? card->format : "", "family",
                     card ? card->family : "", "families", families, "parameter_size",
                     card ? parameter_size(card->n_parameters) : json_string(""), "quantization_level",
                     card ? card->quantisation : "");
}

static json_t *modified_json(const rf_service *service, const rf_model_card *card)
{
    return rf_date_json(card ? card->modified_s : service->started_s);
}

/* The fields that /api/tags and /api/ps share. The digest is the model's fingerprint. */
static json_t *entry_json(rf_str name, const rf_model_card *card, uint64_t n_bytes)
{
    json_t *tagged = json_sprintf("%.*s%s", RF_STR_ARG(name), memchr(name.p, ':', name.n) ? "" : ":latest");
    uint64_t digest = card ? card->fingerprint : 0;
    return json_pack("{s:O, s:o, s:I, s:o, s:o}", "name", tagged, "model", tagged, "size", (json_int_t)n_bytes,
                     "digest", json_sprintf("%016" PRIx64, digest), "details", details_json(card));
}

static json_t *listed_json(const rf_service *service, rf_str name, const rf_model_card *card)
{
    return rf_json_with(entry_json(name, card, card ? card->file_bytes : 0), "modified_at",
                        modified_json(service, card));
}

bool rf_route_ollama_tags(const rf_call *call, rf_error *err)
{
    (void)err;
    const rf_service *service = call->service;
    json_t *list = json_array();
    for (int i = 0; i < rf_registry_count(service->registry); i++) {
        rf_model_state state = rf_registry_state(service->registry, i);
        list = rf_json_push(list, listed_json(service, rf_cstr(state.name), state.card));
    }
    const json_t *others = rf_engine_status_get(service->shared_engine).upstream_names;
    for (size_t i = 1; i < json_array_size(others); i++)
        list = rf_json_push(list, listed_json(service, rf_json_str(json_array_get(others, i)), NULL));
    if (rf_engine_embedder(service->shared_engine)) {
        rf_str name = rf_retrieval_model_name(service->engine_config->embedding.model);
        if (rf_registry_find(service->registry, name) < 0) /* a server with no other model has its name already */
            list = rf_json_push(list, listed_json(service, name, NULL));
    }
    rf_respond(call->exchange, json_pack("{s:o}", "models", list));
    return true;
}

bool rf_route_ollama_ps(const rf_call *call, rf_error *err)
{
    (void)err;
    json_t *list = json_array();
    for (int i = 0; i < rf_registry_count(call->service->registry); i++) {
        rf_model_state state = rf_registry_state(call->service->registry, i);
        if (!state.is_loaded)
            continue;
        json_t *residence = json_pack(
            "{s:o, s:I, s:i}", "expires_at", rf_date_json(state.expires_s ? state.expires_s : time(NULL) + FOREVER_S),
            "size_vram", (json_int_t)(state.on_gpu ? state.memory_bytes : 0), "context_length", state.n_context);
        list = rf_json_push(
            list, rf_json_merge(entry_json(rf_cstr(state.name), state.card, state.memory_bytes + state.host_bytes),
                                residence));
    }
    rf_respond(call->exchange, json_pack("{s:o}", "models", list));
    return true;
}

/* Any model can call tools, since riffle instructs one whose template cannot. */
static json_t *capabilities_json(const rf_lease *lease)
{
    json_t *list = json_pack("[s]", "completion");
    if (!lease->model || lease->model->tpl)
        list = rf_json_push(list, json_string("tools"));
    if (lease->model && rf_model_sees(lease->model))
        list = rf_json_push(list, json_string("vision"));
    json_t *thinking_on = json_pack("{s:b}", "enable_thinking", true);
    if (lease->model && rf_model_thinks(lease->model, thinking_on))
        list = rf_json_push(list, json_string("thinking"));
    json_decref(thinking_on);
    if (lease->model && rf_can_infill(lease->tokenizer))
        list = rf_json_push(list, json_string("insert"));
    return list;
}

/* Clients size their prompts by the context length, so it is the one that is served. */
static json_t *model_info_json(const rf_lease *lease, const rf_model_card *card)
{
    const char *family = card ? card->family : "upstream";
    json_t *info = json_pack("{s:s, s:o, s+:i}", "general.architecture", family, "general.basename",
                             rf_json_string(rf_cstr(lease->name)), family, ".context_length", lease->n_context);
    if (!card || !lease->model)
        return info;
    const rf_model_config *config = &lease->model->config;
    return rf_json_merge(info,
                         json_pack("{s:I, s+:i, s+:i, s+:i}", "general.parameter_count", (json_int_t)card->n_parameters,
                                   family, ".embedding_length", config->hidden_size, family, ".block_count",
                                   config->n_layers, family, ".vocab_size", card->n_vocab));
}

/* The sampling defaults that have an effect, as the lines of a Modelfile. */
static json_t *parameters_json(const rf_lease *lease)
{
    json_t *settings = rf_generation_settings_json(lease, lease->n_context);
    rf_buf lines = {0};
    for (int i = 0; i < RF_N_SAMPLING_PARAMS; i++) {
        const rf_sampling_param *param = &rf_sampling_params[i];
        double value = json_number_value(json_object_get(json_object_get(settings, "params"), param->name));
        if (value != param->neutral)
            rf_buf_printf(&lines, "%s%-30s %g", lines.n ? "\n" : "", param->name, value);
    }
    json_t *text = settings && !lines.failure ? rf_json_string(rf_buf_str(&lines)) : NULL;
    rf_buf_free(&lines);
    json_decref(settings);
    return text;
}

/* It takes its own lease, since Ollama's command sends `name` in place of `model`. */
bool rf_route_ollama_show(const rf_call *call, rf_error *err)
{
    rf_field body = rf_field_root(call->body, err);
    rf_str name = rf_field_text(rf_field_get(body, "model"));
    if (!name.n)
        name = rf_field_text(rf_field_get(body, "name"));
    rf_lease *lease = err->code ? NULL : rf_registry_lease(call->service->registry, name, err);
    if (!lease)
        return false;
    const rf_model_card *card = rf_registry_state(call->service->registry, lease->index).card;
    json_t *modelfile = card ? rf_json_string(rf_cstr(card->path.text)) : NULL;
    json_t *shown = json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "modelfile",
                              modelfile ? json_sprintf("FROM %s\n", json_string_value(modelfile)) : json_string(""),
                              "parameters", parameters_json(lease), "template",
                              rf_json_string(lease->model ? lease->model->template_source : RF_STR("")), "details",
                              details_json(card), "model_info", model_info_json(lease, card), "capabilities",
                              capabilities_json(lease), "modified_at", modified_json(call->service, card));
    json_decref(modelfile);
    rf_lease_release(lease);
    rf_respond(call->exchange, shown);
    return true;
}

bool rf_route_ollama_refused(const rf_call *call, rf_error *err)
{
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "riffle does not serve %s, since a request never changes the models on disk; on the server's "
                 "machine, use `riffle pull`, `riffle convert` or `riffle rm`",
                 call->route);
    rf_error_mark_unquoted(err);
    rf_call_log_failure(call, 501, err);
    rf_respond_error(call->exchange, 501, err);
    return true;
}
