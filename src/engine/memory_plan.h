/* memory_plan.h: how one device's memory is divided, decided before anything is loaded. Pure arithmetic. */
#pragma once

#include "base/buf.h"
#include "base/size.h"
#include "model/sequence.h"

#define RF_DRIVER_BYTES (600 * RF_MIB) /* the driver's context and libraries, which --vram includes */

enum { RF_SWAP_ROWS = 128 }; /* the model's largest step while a swapped-in scorer has the rest of its scratch */

typedef struct {
    bool on_gpu, drives_display;
    size_t free_bytes;
    size_t cap_bytes;   /* --vram, or 0 */
    size_t cache_bytes; /* on the CPU: what the caches may use beyond one full context */

    size_t weight_bytes, scorer_bytes, draft_bytes;
    size_t encoder_bytes;        /* while the vision encoder runs */
    size_t swapped_scorer_bytes; /* 0 if it is the same */
    size_t page_bytes, state_bytes;
    bool has_extra_slots; /* the KV pool can make slots out of pages */
    rf_sliding_groups sliding;
    size_t q8_page_bytes; /* a page with q8_0 keys and values, for the error's advice; 0 if unsupported */
    size_t (*scratch_bytes)(void *context, int n_rows, int n_context);
    void *context;

    int prefill_rows, model_context;
    int n_context; /* at most the model's; 0: the largest that fits */
    int n_parallel;
    bool skip_park;
    bool streams_weights; /* then the prefill step is not shortened, and all else is tight */
    int n_sharers;        /* these two are as in rf_engine_config */
    bool keeps_context;
} rf_memory_needs;

typedef struct rf_memory_plan {
    int n_context, prefill_rows;
    int n_pages;       /* always enough for one full context and the spare pages */
    int n_spare_pages; /* the cache keeps so many free for small requests */
    int n_slots;       /* at least 2; 0 without recurrent state */
    int n_extra_slots; /* made out of pages as users arrive; with them, there are more slots than n_parallel */
    bool is_roomy;     /* nothing was given up for context */
    bool is_tight;     /* everything was, so prefill is slow */
    bool swaps_scorer; /* the scorer is loaded only while it scores, in the memory of the model's scratch */

    size_t runtime_bytes, weight_bytes, kv_bytes, state_bytes, scratch_bytes, window_bytes, draft_bytes;
    size_t scorer_bytes; /* if it is swapped, only what it takes beyond the scratch */
    size_t total_bytes, limit_bytes;
    size_t spare_bytes; /* of the limit, what no model will take */
} rf_memory_plan;

/* The context that is worth a quantised cache, a swapped scorer and shorter steps. */
int rf_memory_wanted_context(const rf_memory_needs *needs);

/* The most that a plan may total. */
size_t rf_memory_limit(const rf_memory_needs *needs);

/* Fails if the model cannot fit. The error gives the sizes, and the options that would make it fit. `err` may be NULL.
 */
bool rf_memory_plan_make(rf_memory_plan *plan, const rf_memory_needs *needs, rf_error *err);

/* Lowers a plan to what another stage of the same model can afford, since they share pages, slots and steps. */
void rf_memory_plan_match(rf_memory_plan *plan, const rf_memory_plan *other, const rf_memory_needs *needs);

/* The part of a plan that is freed when its model is unloaded. The rest is shared by all models. */
size_t rf_memory_plan_own_bytes(const rf_memory_plan *plan);

/* Changes a plan to have the scorer as it is already loaded. `scorer_bytes` is as in rf_memory_needs. */
void rf_memory_plan_adopt_scorer(rf_memory_plan *plan, size_t scorer_bytes, bool is_swapped, size_t window_bytes);

/* The memory that a plan can count on if the device is emptied, given what was free when it last was (or 0), what is
 * free now, and the most that can be held now. It follows other programs, as far as they can be told from riffle. */
size_t rf_memory_free_when_empty(size_t before_bytes, size_t now_bytes, size_t held_bytes, bool on_gpu);

/* Writes the plan's sizes and their sum, on one line. */
void rf_memory_plan_describe(rf_buf *out, const rf_memory_plan *plan);
