/* registry.h: the models that a server offers, by name. Each is loaded when a request needs it, and unloaded when
 * another needs its memory or when it has been idle for its keep-alive time. Any thread may call it.
 *
 * An upstream, or a server that only scores, counts as one model that is always loaded. */
#pragma once

#include "engine/engine.h"
#include "model/load/model_card.h"
#include "request/defaults.h"

/* One model and its settings. */
typedef struct {
    const char *alias; /* its names, separated by commas; NULL: that of its file or folder */
    rf_engine_config engine;
    rf_request_defaults defaults;
    double keep_alive_s; /* as for rf_lease_keep_alive; NAN: five minutes, or for ever if it is the only model */

    /* The path of a model that the user did not name, or NULL. Such a model is left out if it cannot answer a chat. */
    const char *found_at;
    bool explains_absence; /* the log then says why */

    const char *tags; /* labels for lists of models, separated by commas; or NULL */
} rf_offer;

typedef struct {
    const rf_offer *offers; /* at least one; the first is the default model */
    int n_offers;
    int max_loaded; /* 0: as many as fit */
} rf_registry_config;

typedef struct rf_registry rf_registry;

/* Loads the default model, and returns when it is ready. Borrows `config`. On failure: NULL, with `err` set. */
rf_registry *rf_registry_open(const rf_registry_config *config, rf_error *err);
void rf_registry_close(rf_registry *registry); /* release every lease first; accepts NULL */

/* For what needs no particular model: rf_engine_score, and the totals of all models. Do not submit requests to it. */
rf_engine *rf_registry_shared_engine(rf_registry *registry);

/* Listing */

typedef struct {
    const char *name;           /* the pointers last as long as the registry */
    const char *aliases, *tags; /* as in rf_offer */
    const rf_engine_config *config;
    const rf_model_card *card; /* NULL unless the model runs here */
    int n_context;             /* as it is or was last loaded; before that, the most that it may get */
    bool is_loaded;
    bool is_loading;
    size_t memory_bytes;       /* planned for it, if it is loaded */
    size_t host_bytes;         /* and beyond that, for weights in host memory */
    rf_kv_type k_type, v_type; /* they may be RF_KV_AUTO unless it is loaded */
    bool on_gpu;               /* where `memory_bytes` are */
    long long expires_s; /* the Unix time of its unloading, if no request comes; 0 if it stays, or is not loaded */
    int n_requests;      /* that use it or wait for it */
    double idle_s;       /* since its last request, if it is loaded */
} rf_model_state;

/* Takes the next item off a list of aliases or tags. False if there is none. */
bool rf_names_next(const char **list, rf_str *item);

/* The index of a model is from 0, which is the default model, to this count. */
int rf_registry_count(const rf_registry *registry);
rf_model_state rf_registry_state(rf_registry *registry, int index);

/* The index of the model with this name, or -1. What --model called it and its file's name count too. Case and Ollama's
 * ":latest" are ignored. */
int rf_registry_find(const rf_registry *registry, rf_str name);

/* The model's engine, to read its status for a moment; NULL if it is not loaded. That does not count as using it. Unpin
 * it unless it was NULL. */
rf_engine *rf_registry_pin(rf_registry *registry, int index);
void rf_registry_unpin(rf_registry *registry, int index);

/* Using a model */

/* One request's hold on a model. Read the fields freely, from one thread at a time. */
typedef struct {
    const char *name;
    int index;
    const rf_model *model; /* this and the tokenizer are NULL unless the model runs here */
    const rf_tokenizer *tokenizer;
    int n_context; /* as in rf_model_state */
    const rf_engine_config *config;
    const rf_request_defaults *defaults;
    rf_engine *engine; /* NULL until rf_lease_load has set it; the model then stays loaded until the release */
} rf_lease;

/* Opens the model's files, which gives its tokenizer and template without loading it. An unknown name, or {0}, means
 * the default model. On failure: NULL, with `err` set. */
rf_lease *rf_registry_lease(rf_registry *registry, rf_str name, rf_error *err);
void rf_lease_release(rf_lease *lease); /* close its streams first; accepts NULL */

/* Has the model loaded, and waits up to `timeout_ms` for that. If `engine` is then still NULL, call again: the lease
 * keeps its place in the queue. Fails if the model cannot be loaded. */
bool rf_lease_load(rf_lease *lease, double timeout_ms, rf_error *err);

/* Sets how long the model stays loaded once it is idle, from this lease's release until it is unloaded or a request
 * sets another time. Negative: until another model needs its memory. With 0 and no rf_lease_load, this is how to unload
 * a model. */
void rf_lease_keep_alive(rf_lease *lease, double seconds);
