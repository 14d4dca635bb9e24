/* scoring_model.h: the small language model whose attention scores a text: its prompt, weights and KV pool.
 * attention.h runs it. */
#pragma once

#include "compress/signals/window_cache.h"
#include "model/forward.h"

/* A window's prompt is `opening`, the window, `label`, the question and `header`. */
typedef struct {
    rf_tokens opening, label, header;
    int max_window, max_question; /* tokens */
} rf_window_frame;

static inline int rf_frame_longest_window(const rf_window_frame *f)
{
    return (int)(f->opening.n + f->label.n) + f->max_window;
}

static inline int rf_frame_longest_question(const rf_window_frame *f)
{
    return f->max_question + (int)f->header.n;
}

typedef struct {
    rf_backend *be, *host;
    rf_model *model;
    rf_window_frame frame;
    int step_rows;
    /* A group of windows is prefilled in a few steps and then asked the question together. */
    int group_rows, group_windows;
    rf_runner *runner;
    rf_kv_pool *kv_pool;
    rf_window_cache cache;
    size_t n_cache_windows; /* about how many the cache has room for */
    uint64_t n_texts;
    struct rf_probe_pass *reader; /* the pass that is part of the way through a group; the KV pool has room for one */
} rf_scoring_model;

/* Borrows `be`, but takes none of its memory. On failure: NULL, with `err` set. */
rf_scoring_model *rf_scoring_model_open(const char *path, rf_backend *be, rf_error *err);
void rf_scoring_model_close(rf_scoring_model *drafter); /* accepts NULL */

/* Parks it. With a `host`, which may be NULL, its weights will stay there and be streamed, if its GPU can do that.
 * Placing it is then quick and takes little of the GPU's memory. */
void rf_scoring_model_use_host(rf_scoring_model *drafter, rf_backend *host);

/* The back-end memory for its first `n_layers` and a probe of `n_heads`, with such a host or NULL. It does not count
 * the window cache. */
size_t rf_scoring_model_bytes(const rf_scoring_model *drafter, rf_backend *host, int n_layers, int n_heads);

/* Loads it, with a window cache of `window_bytes`. A failure leaves it parked. */
bool rf_scoring_model_place(rf_scoring_model *drafter, int n_layers, size_t window_bytes, rf_error *err);
void rf_scoring_model_park(rf_scoring_model *drafter);
