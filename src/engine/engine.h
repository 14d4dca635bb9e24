/* engine.h: takes requests and answers each with a stream of events. Any thread may call it. */
#pragma once

#include "model/embedding/embedder.h"
#include "plan/plan.h"
#include "request/stream.h"

/* Another server that runs the model. */
typedef struct {
    const char *const *urls; /* of its replicas */
    int n_urls;
    const char *key, *model; /* each may be NULL; the second replaces the name that a client gives */
    double idle_timeout_s;   /* the longest wait for its next byte */
    int n_client_keys;       /* this server's API keys, whose prompts the upstream must keep apart */
} rf_upstream_config;

/* RF_SPECULATE_ONLY + method allows only that method. */
typedef enum { RF_SPECULATE_DEFAULT, RF_SPECULATE_AUTO, RF_SPECULATE_OFF, RF_SPECULATE_ONLY } rf_speculate_mode;

typedef struct {
    rf_speculate_mode mode; /* for an engine the default is auto */
    int draft_length;       /* draft tokens in each step; 0: chosen step by step */
    const char *head;       /* a checkpoint, as the user named it; or NULL */
} rf_speculation_config;

typedef struct {
    const char *model; /* as the user named it, or NULL */
    rf_embedder_config embedder;
    bool truncates; /* an input that is too long, unless its request says otherwise */
} rf_embedding_config;

typedef struct {
    const char *mmproj;         /* the vision encoder's file; NULL: the model's own */
    bool is_off;                /* the model gets none */
    int min_tokens, max_tokens; /* for an image; 0: the default */
} rf_vision_options;

/* As a cache type: f16, or q8_0 if both types are this and f16 would give less than the context wanted. */
#define RF_KV_AUTO RF_KV_TYPE_LIMIT

/* What llama-server's flags say about a model's placement. With {0}, the memory plan chooses. */
typedef struct {
    bool has_gpu_layers;
    int n_gpu_layers; /* the output head counts as the first */
    int n_cpu_moe_layers;
    bool has_cpu_moe;          /* in all layers */
    float shares[RF_MAX_GPUS]; /* of the layers, by the GPUs' numbers; or all 0 */
} rf_placement_config;

typedef enum { RF_SPLIT_LAYERS, RF_SPLIT_NONE } rf_split_mode;

typedef enum { RF_BACKGROUND_AUTO, RF_BACKGROUND_ON, RF_BACKGROUND_OFF } rf_background_mode; /* auto: on a GPU */

typedef struct {
    const char *model, *drafter, *reranker;      /* as the user named them; each may be NULL */
    const char *multilingual_reranker;           /* likewise */
    rf_upstream_config upstream;                 /* used if there is no model. With neither, the engine only scores. */
    const char *template_file, *template_source; /* at most one of them */
    bool ignore_self_test;                       /* use a model even if it fails the self-test grossly */
    rf_device device;
    int main_gpu; /* 1 + its number, or 0 for the one with the most free memory */
    rf_split_mode split_mode;
    rf_placement_config placement;
    int n_threads; /* 0: as many as suit this machine */
    int n_context; /* 0: the largest that fits, up to the model's own */
    rf_kv_type k_type, v_type;
    rf_approximations approximations;
    size_t vram_bytes; /* for each GPU; 0: what is free */
    bool skip_park;    /* the scoring model must stay on the GPU */
    int n_parallel;    /* requests that may run at once */
    int n_queued;      /* further requests that may wait */
    const char *cache_dir;
    size_t cache_ram_bytes, cache_disk_bytes; /* budgets of the cache's lower tiers; 0 turns one off */
    int n_sharers;      /* the most models that may be loaded at once; above 1, they divide those budgets and memory */
    bool keeps_context; /* even so, this one gets the context that it would get alone */
    rf_plan_config plan;
    rf_background_mode background_prefill;
    rf_speculation_config speculation;
    rf_embedding_config embedding;
    rf_vision_options vision;
    json_t **tuning; /* if not NULL, opening also benchmarks this machine, and stores the saved results here */
} rf_engine_config;

typedef struct rf_engine rf_engine; /* launch/launch.h opens one */

/* Saves the cache and stops. Close every stream first. Accepts NULL. */
void rf_engine_close(rf_engine *engine);

/* Takes ownership of `request`, even on failure; the caller may go on reading it until it closes the stream. What can
 * be refused without work is refused here: NULL, with `err` set (RF_ERR_BUSY if the queue is full). */
rf_stream *rf_engine_submit(rf_engine *engine, rf_request *request, rf_error *err);

/* Scores a text with the engine's scorer, sharing the device with the requests. `wanted` replaces the job's
 * `progress`, and may be NULL. It is called on this thread from time to time, and cancels the scoring by returning
 * false. On failure: NULL, with `err` set. */
rf_scores *rf_engine_score(rf_engine *engine, rf_score_job job, bool (*wanted)(void *context), void *context,
                           rf_error *err);

/* The scorer that `config` names, not yet started. With `stays_local` it has only the models that are downloaded. If a
 * model cannot be had, the reason is stored in missing[RF_N_SIGNALS]. On failure: NULL, with `err` set. */
rf_scorer *rf_engine_open_scorer(const rf_engine_config *config, rf_backend *be, rf_backend *host, bool stays_local,
                                 rf_error *missing, rf_error *err);

typedef struct {
    const rf_model *model; /* NULL unless it runs here; its config, tokenizer and template are for any thread */
    const char *name;
    const rf_engine_config *config; /* of that model, or NULL */
    const json_t *upstream_names;   /* all the models that an upstream offers, or NULL */
    const rf_planner *planner;
    const char *backend, *device;
    int n_context;
    rf_signals signals;
    const struct rf_memory_plan *memory;       /* NULL unless the model runs here */
    size_t scorer_bytes;                       /* the scorer's memory, if `memory` is NULL */
    struct rf_replicas *replicas;              /* the upstream's replicas; NULL if the model runs here */
    rf_approximations approximations;          /* those that are enabled */
    bool disk_fails;                           /* the cache's last write to disk failed */
    unsigned methods;                          /* bit 1 << method for each speculation method that is loaded */
    const char *method_problems[RF_N_METHODS]; /* why each of the others is not, if the model runs here */

    const rf_error *loss; /* NULL until the back end is lost; every request then fails with this */
    int n_running, n_waiting;
    int n_background;                            /* conversations that are queued for a background prefill, or in one */
    uint64_t n_requests, n_failed, n_compressed; /* these and the following are totals since the start */
    uint64_t prompt_tokens, cached_tokens, prefilled_tokens, reply_tokens, background_tokens;
    double score_ms, prefill_ms, decode_ms;
    rf_draft_stats speculation[RF_N_METHODS];
} rf_engine_status;

rf_engine_status rf_engine_status_get(rf_engine *engine);
