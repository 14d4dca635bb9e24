/* proxy.h: sends one request to an upstream, and turns its reply into events.
 *
 * Until the reply has begun, a failed request is retried:
 *
 *   the replica is down or busy      on the next replica
 *   the prompt overflows             once, compressed harder
 *   images are refused               with a note for each
 *   the history is refused           with a plain history (plain_history.h)
 *   the model's name is unknown      with the name of the upstream's only model */
#pragma once

#include "engine/runtime.h"
#include "upstream/replicas.h"

/* Shared by all proxied requests. */
typedef struct {
    const rf_engine_config *config;
    rf_replicas *replicas;
    rf_runtime *runtime;
    rf_planner *planner;
} rf_proxy_context;

typedef struct {
    rf_finish finish;
    rf_str stop;
    rf_report report;
} rf_proxy_result;

/* Estimates the prompt's length without asking the upstream. */
bool rf_proxy_estimate_tokens(const rf_request *request, int *n_tokens, rf_error *err);

/* Writes every event but the last, for which it fills in `result`. It returns soon after the stream is closed. */
bool rf_proxy_run(const rf_proxy_context *proxy, const rf_request *request, rf_stream *stream, rf_proxy_result *result,
                  rf_error *err);
