/* config.h: all the settings from the command line and the config file. The table in options.c fills it in. */
#pragma once

#include "server/server.h"

typedef RF_ARRAY(const char *) rf_words;

typedef struct rf_config {
    rf_engine_config engine;
    rf_server_config server; /* ask and chat use its `defaults` too */

    rf_words models;       /* every --model; the first is `engine.model` */
    bool flags_name_model; /* rather than the config file */
    const char *models_dir;
    int max_loaded;
    double keep_alive_s; /* NAN unless given */

    const char *config_path;
    RF_ARRAY(struct rf_config_section *) sections;
    const struct rf_config *general; /* this, before the catalog filled in what goes with `engine.model` */

    rf_words arguments; /* the words that are not options */
    rf_words files;
    bool has_file_list;   /* one --file was followed by several paths, as from a shell's pattern */
    const char *encoding; /* of the files; NULL: detect it */
    bool json;
    bool yes; /* download a large model, or delete one, without asking */

    const char *system; /* ask and chat */
    rf_words stops;

    bool jsonl, explain; /* compress */
    const char *html, *replay;

    rf_type type; /* convert */

    const char *url, *remote_model; /* launch */

    int n_prompt, n_generate, n_repeats; /* bench */

    rf_words api_keys, origins; /* the storage for the lists in `server` */
    rf_words upstreams;         /* the storage for the list in `engine.upstream` */
    rf_words dry_breakers;      /* the storage for the list in `server.defaults.sampling` */
    bool requires_api_key, waives_api_key;
    const char *api_key_file, *cors_origins, *hf_file, *hf_token; /* see llama_flags.h */
    const char *gpu_layers, *tensor_split, *main_gpu;             /* likewise */
    bool is_offline;
    bool prefill_fp8;
    const char *upstream_key_file;
    const char *grammar_file, *schema_file; /* their texts go into `server.defaults` */
    bool names_scorer;                      /* a scoring model or an embedding model was given */
    bool names_reranker;
    bool model_embeds, model_reranks; /* llama-server's --embeddings and --reranking */
    bool is_modelless;                /* `serve` has an upstream, or only scores */
    rf_arena arena;
} rf_config;

/* A section of the config file. */
typedef struct rf_config_section {
    const char *name;
    rf_config config; /* it owns its arena, and the lists that differ from those of the whole */
    bool is_offered;  /* it has a model, and no flag names others */
} rf_config_section;
