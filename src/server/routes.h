/* routes.h: what a route handler receives, and the handlers that do not generate text. A handler either responds and
 * returns true, or fails and leaves the error response to the router. */
#pragma once

#include "server/dashboard/activity.h"
#include "server/http.h"
#include "server/server.h"

typedef struct {
    const rf_server_config *config;
    const rf_engine_config *engine_config; /* the default model's, which also has what all models share */
    rf_registry *registry;
    rf_engine *shared_engine; /* the registry's */
    rf_activity **activities; /* one for each API key, or one if there are none */
    rf_tenant *tenants;       /* one for each API key */
    long long started_s;      /* Unix time */
} rf_service;

typedef struct {
    const rf_service *service;
    rf_exchange *exchange;
    const char *route;     /* its path, for the dashboard */
    rf_activity *activity; /* that of the caller's key */
    rf_activity_id entry;  /* its row on the dashboard, if the route works on a prompt */
    json_t *body;          /* an object, for a POST that is not forwarded as it is */
    size_t body_bytes;
    int key;          /* the index of the caller's API key; 0 if the server has none */
    rf_tenant tenant; /* the key's tenant, combined with the body's cache_salt */

    /* The model that the body's or the query's `model` names, held until the response ends. It may not be loaded. NULL
     * for a route that needs no model. */
    rf_lease *lease;
} rf_call;

/* The first API key is the operator's, and sees the whole server's counters. Any other sees only its own. */
static inline bool rf_call_is_operator(const rf_call *call)
{
    return call->key == 0;
}

/* The engine of the call's model. It waits for the model to load, while the client is connected. On failure: NULL, with
 * `err` set. */
rf_engine *rf_call_engine(const rf_call *call, rf_error *err);

/* Calls `use` with the status of one of the registry's models. If that is not loaded, its `memory` and `model` are
 * NULL. Returns what `use` does. */
json_t *rf_call_with_status(const rf_call *call, int index,
                            json_t *(*use)(const rf_call *call, const rf_engine_status *status));

/* What clients call the embedding model; {0} if the server has none. */
rf_str rf_service_embedder_name(const rf_service *service);

/* Whether an upstream lists a model of this name. */
bool rf_service_upstream_offers(const rf_service *service, rf_str name);

/* Logs a line with the request's id, the HTTP status, and its method and path. */
void rf_call_log(const rf_call *call, int status, const char *text);

/* Logs the parsed body, with the length of each attached file in place of its base64. */
void rf_call_log_body(const rf_call *call);

/* Logs an embedding or a reranking that has succeeded. */
void rf_call_log_batch(const rf_call *call, int n_inputs, size_t n_truncated, size_t n_tokens, double started_ms);

/* The part of an error that may quote the request is logged and shown only with --log-prompts. */
void rf_call_log_failure(const rf_call *call, int status, const rf_error *err);
void rf_call_show_failure(const rf_call *call, const rf_error *err); /* on the dashboard */

/* Shows the prompt's length on the dashboard, and with --log-prompts its last words too. */
void rf_call_show_prompt(const rf_call *call, int prompt_tokens, rf_str prompt);

/* status.c and metrics.c */
json_t *rf_speculation_json(const rf_engine_status *status); /* by method, if the model runs here */
bool rf_route_health(const rf_call *call, rf_error *err);
bool rf_route_models(const rf_call *call, rf_error *err);
bool rf_route_model(const rf_call *call, rf_error *err);
bool rf_route_props(const rf_call *call, rf_error *err);
bool rf_route_metrics(const rf_call *call, rf_error *err);

/* generation_settings.c */
json_t *rf_generation_settings_json(const rf_lease *lease, int n_context); /* NULL if memory runs out */
json_t *rf_sampling_json(const rf_sampling *sampling);          /* an unset parameter has its neutral value */
bool rf_model_thinks(const rf_model *model, json_t *variables); /* in a chat with these template variables */

/* ollama.c and ollama_models.c */
bool rf_ollama_means_embedder(const rf_call *call, rf_str name);
rf_str rf_ollama_upstream_name(const rf_call *call, rf_str name); /* without a ":latest" that the upstream lacks */
bool rf_route_ollama_answer(const rf_call *call, rf_error *err);  /* /api/chat and /api/generate */
bool rf_route_ollama_tags(const rf_call *call, rf_error *err);
bool rf_route_ollama_show(const rf_call *call, rf_error *err);
bool rf_route_ollama_ps(const rf_call *call, rf_error *err);
bool rf_route_ollama_version(const rf_call *call, rf_error *err);

/* slots.c */
bool rf_route_slots(const rf_call *call, rf_error *err);

/* tokens.c */
bool rf_route_tokenize(const rf_call *call, rf_error *err);
bool rf_route_detokenize(const rf_call *call, rf_error *err);
bool rf_route_apply_template(const rf_call *call, rf_error *err);
bool rf_route_count_chat_tokens(const rf_call *call, rf_error *err);
bool rf_route_count_tokens(const rf_call *call, rf_error *err);

/* compress.c */
bool rf_route_compress(const rf_call *call, rf_error *err);

/* embeddings.c and rerank.c */
bool rf_route_embeddings(const rf_call *call, rf_error *err);
bool rf_route_llama_embedding(const rf_call *call, rf_error *err);
bool rf_route_ollama_embed(const rf_call *call, rf_error *err);
bool rf_route_ollama_embeddings(const rf_call *call, rf_error *err);
bool rf_route_rerank(const rf_call *call, rf_error *err);

/* forward.c. All but the first two need an upstream. */
bool rf_call_has_upstream(const rf_call *call);
bool rf_call_has_ollama(const rf_call *call);
bool rf_route_forward(const rf_call *call, rf_error *err);                   /* for a body that was not parsed */
bool rf_route_forward_json(const rf_call *call, rf_error *err);              /* for one that was */
bool rf_call_forward(const rf_call *call, const char *route, rf_error *err); /* the same, to another route */

/* POSTs `body` to the upstream, and returns its reply. On failure: NULL, with `err` set. */
json_t *rf_call_ask_upstream(const rf_call *call, const char *route, json_t *body, rf_error *err);

/* dashboard/ */
bool rf_route_page(const rf_call *call, rf_error *err);
bool rf_route_page_file(const rf_call *call, rf_error *err);
bool rf_route_file_text(const rf_call *call, rf_error *err);
bool rf_route_state(const rf_call *call, rf_error *err);
