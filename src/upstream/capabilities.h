/* capabilities.h: probes an upstream for what the chat API does not report. Each kind of server has its own routes:
 *
 *                  its context                      token counts
 *   llama-server   GET /props                       POST /tokenize {"content"}
 *   vLLM, SGLang   GET /v1/models: max_model_len    POST /tokenize {"prompt"}
 *   Ollama         GET /api/ps, once it is loaded
 *   MLX            is known by GET /health, and by a list of models that names no owner
 *
 * Nothing is posted to a server until its kind is known. A capability that it does not report is 0 or empty. */
#pragma once

#include "base/json.h"
#include "net/fetch.h"

/* MLX lists every model in the Hugging Face cache, and loads or downloads any that a request names. This is its name
 * for the one that it was started with. */
#define RF_MLX_MODEL "default_model"

typedef enum {
    RF_UPSTREAM_UNKNOWN,
    RF_UPSTREAM_LLAMA_SERVER,
    RF_UPSTREAM_VLLM, /* or SGLang */
    RF_UPSTREAM_OLLAMA,
    RF_UPSTREAM_MLX,
} rf_upstream_kind;

typedef struct {
    rf_upstream_kind kind;
    int n_context;
    char only_model[256]; /* the model's name, if it lists exactly one */
} rf_capabilities;

static inline bool rf_upstream_counts_tokens(rf_upstream_kind kind)
{
    return kind == RF_UPSTREAM_LLAMA_SERVER || kind == RF_UPSTREAM_VLLM;
}

typedef struct {
    const rf_peer *peer;
    const char *model; /* the model whose context size is wanted, or NULL */
    bool (*wanted)(void *context);
    void *context;
} rf_capability_probe;

/* Updates `capabilities`, and appends the names of its models unless `names` is NULL. Fails if the server is down, or
 * with RF_ERR_MEMORY. */
bool rf_capability_probe_run(const rf_capability_probe *probe, rf_capabilities *capabilities, json_t *names,
                             rf_error *err);

/* The upstream's token count for `text`, or 0 if it gives none. */
int rf_capability_probe_count(const rf_capability_probe *probe, rf_upstream_kind kind, rf_str text);

/* Makes Ollama load the model, and returns the context size that it was loaded with, or 0. */
int rf_capability_probe_load(const rf_capability_probe *probe, double timeout_ms);
