/* ollama_models.c: the routes of Ollama's API that list and describe models. */
#include <openssl/sha.h>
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

/* Names */

static rf_str without_latest(rf_str name)
{
    return rf_str_ends(name, ":latest") ? rf_str_slice(name, 0, name.n - strlen(":latest")) : name;
}

rf_str rf_ollama_upstream_name(const rf_call *call, rf_str name)
{
    return rf_service_upstream_offers(call->service, name) ? name : without_latest(name);
}

/* Whether the registry has no entry for the embedding model. It has one if the server has no other model. */
static bool lists_embedder_apart(const rf_service *service)
{
    rf_str name = rf_service_embedder_name(service);
    return name.n && rf_registry_find(service->registry, name) < 0;
}

bool rf_ollama_means_embedder(const rf_call *call, rf_str name)
{
    rf_str own = rf_service_embedder_name(call->service);
    bool has_chat_model = rf_registry_state(call->service->registry, 0).card || rf_call_has_upstream(call);
    if (!has_chat_model)
        return own.n > 0;
    name = without_latest(name);
    if (!name.n || name.n != own.n)
        return false;
    return strncasecmp(name.p, own.p, own.n) == 0 && lists_embedder_apart(call->service);
}

/* Lists */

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

/* Clients expect a SHA-256 that tells models apart. Hashing the weights would take minutes, so it is of the model's
 * fingerprint, or without a card of its name. */
static json_t *digest_json(rf_str name, const rf_model_card *card)
{
    rf_str identity = card ? (rf_str){(const char *)&card->fingerprint, sizeof card->fingerprint} : name;
    unsigned char digest[SHA256_DIGEST_LENGTH];
    char text[2 * sizeof digest + 1];
    if (!SHA256((const unsigned char *)identity.p, identity.n, digest))
        return NULL;
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return json_string(text);
}

/* The fields that /api/tags and /api/ps share. */
static json_t *entry_json(rf_str name, const rf_model_card *card, uint64_t n_bytes)
{
    bool has_tag = rf_str_find(name, RF_STR(":"), 0) != RF_NOT_FOUND;
    json_t *tagged = json_sprintf("%.*s%s", RF_STR_ARG(name), has_tag ? "" : ":latest");
    return json_pack("{s:O, s:o, s:I, s:o, s:o}", "name", tagged, "model", tagged, "size", (json_int_t)n_bytes,
                     "digest", digest_json(name, card), "details", details_json(card));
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
    if (lists_embedder_apart(service))
        list = rf_json_push(list, listed_json(service, rf_service_embedder_name(service), NULL));
    rf_respond(call->exchange, json_pack("{s:o}", "models", list));
    return true;
}

static json_t *running_json(rf_str name, const rf_model_state *state)
{
    long long expires_s = state->expires_s ? state->expires_s : time(NULL) + FOREVER_S;
    json_t *residence =
        json_pack("{s:o, s:I, s:i}", "expires_at", rf_date_json(expires_s), "size_vram",
                  (json_int_t)(state->on_gpu ? state->memory_bytes : 0), "context_length", state->n_context);
    return rf_json_merge(entry_json(name, state->card, state->memory_bytes + state->host_bytes), residence);
}

bool rf_route_ollama_ps(const rf_call *call, rf_error *err)
{
    (void)err;
    const rf_service *service = call->service;
    json_t *list = json_array();
    for (int i = 0; i < rf_registry_count(service->registry); i++) {
        rf_model_state state = rf_registry_state(service->registry, i);
        if (state.is_loaded && !rf_ollama_means_embedder(call, rf_cstr(state.name)))
            list = rf_json_push(list, running_json(rf_cstr(state.name), &state));
    }
    const rf_embedder *embedder = rf_engine_embedder(service->shared_engine);
    if (rf_ollama_means_embedder(call, rf_service_embedder_name(service))) {
        const rf_embedder_info *info = rf_embedder_info_get(embedder);
        rf_model_state state = {
            .n_context = info->max_tokens, .memory_bytes = rf_embedder_bytes(embedder), .on_gpu = info->on_gpu};
        list = rf_json_push(list, running_json(rf_service_embedder_name(service), &state));
    }
    rf_respond(call->exchange, json_pack("{s:o}", "models", list));
    return true;
}

/* Descriptions */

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

static json_t *shown_embedder_json(const rf_service *service)
{
    const rf_embedder_info *info = rf_embedder_info_get(rf_engine_embedder(service->shared_engine));
    json_t *model_info = json_pack("{s:s, s:o, s:i, s:i}", "general.architecture", "embedding", "general.basename",
                                   rf_json_string(rf_service_embedder_name(service)), "embedding.context_length",
                                   info->max_tokens, "embedding.embedding_length", info->n_dims);
    return json_pack("{s:o, s:o, s:[s], s:o}", "details", details_json(NULL), "model_info", model_info, "capabilities",
                     "embedding", "modified_at", modified_json(service, NULL));
}

/* It takes its own lease, since Ollama's command sends `name` in place of `model`. */
bool rf_route_ollama_show(const rf_call *call, rf_error *err)
{
    rf_field body = rf_field_root(call->body, err);
    rf_str name = rf_field_text(rf_field_get(body, "model"));
    if (!name.n)
        name = rf_field_text(rf_field_get(body, "name"));
    if (err->code)
        return false;
    if (rf_ollama_means_embedder(call, name)) {
        rf_respond(call->exchange, shown_embedder_json(call->service));
        return true;
    }
    rf_lease *lease = rf_registry_lease(call->service->registry, name, err);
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
