/* recommend.h: estimates how each of the catalog's entries would run on this machine, and picks one to propose. */
#pragma once

#include "engine/devices.h"
#include "hub/hub.h"

typedef struct {
    const rf_catalog_model *entry;
    const rf_pin *pin;        /* the entry's model, or its previous one if that is what the cache has */
    bool is_downloaded;       /* the model and any draft head are both in the cache */
    uint64_t n_missing_bytes; /* left to download of those and of the scoring model */
    int n_context;            /* the context that would fit, or 0; an estimate unless it is downloaded */
    size_t host_bytes;        /* of its matrices, where the GPU is too small for them */
    rf_token_traffic traffic;
    bool is_suitable;  /* that context is enough to work in, and the machine is fast enough for the model */
    bool is_ruled_out; /* by rf_recommendation_rule_out */

    /* The model's file in the cache. Where it disagrees with the catalog, the file is right. */
    struct {
        rf_path path;
        rf_local_copy copy;
        rf_error problem;      /* why it cannot be read, if it cannot */
        rf_model_config shape; /* these two are set only if it was read */
        bool has_mtp;
    } file;
} rf_recommendation;

/* Takes the free memory from `devices`, and the settings that affect memory from `config`. It makes no request. */
bool rf_recommendation_assess(rf_recommendation *fit, const rf_catalog_model *entry, const rf_devices *devices,
                              const rf_engine_config *config, rf_error *err);

/* Assesses every entry, in the catalog's order. The caller frees the array. On failure: NULL, with `err` set. */
rf_recommendation *rf_recommendation_catalog(const rf_devices *devices, const rf_engine_config *config, rf_error *err);

/* Considers the entries that fit and lack at most `max_bytes`. Returns the best that is suitable, or downloaded and not
 * slowed by the host; failing that, the smallest; or NULL. */
const rf_recommendation *rf_recommendation_best(const rf_recommendation *fits, uint64_t max_bytes);

/* For when an entry's download has failed: rules out that entry, those above it, and any that need the same file,
 * unless they are downloaded. rf_recommendation_best then returns the next one. */
void rf_recommendation_rule_out(rf_recommendation *fits, const rf_catalog_model *failed);

/* If the model is from the catalog, fills in its scoring model and draft head, unless the user has named others. */
void rf_recommendation_complete(rf_engine_config *config);
