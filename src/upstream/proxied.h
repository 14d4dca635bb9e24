/* proxied.h: the state of one proxied request. proxy_plan.c fits its prompt to the replica, proxy.c sends and retries
 * it, and proxy_report.c reads the counts and times of its reply. */
#pragma once

#include "net/sse.h"
#include "upstream/isolation.h"
#include "upstream/proxy.h"
#include "upstream/response.h"

typedef struct {
    const rf_proxy_context *proxy;
    const rf_request *request;
    rf_stream *stream;
    uint64_t conversation;

    rf_replica replica; /* the one being tried */
    rf_isolation isolation;
    const char *model; /* the name to send in place of the client's, or NULL */
    char only_model[sizeof((rf_capabilities *)0)->only_model];
    double token_scale;
    rf_target target;
    rf_plan plan;
    bool is_planned, has_overflowed, has_failed_over, has_plain_history, is_blind;

    rf_fetch fetch; /* this and the rest belong to one attempt */
    rf_sse_parser sse;
    rf_response response;
    double sent_ms;
    int n_uncached; /* prompt tokens that the replica had not been sent before */
} rf_proxied;

/* proxy.c */

bool rf_proxied_is_wanted(void *proxied);
const char *rf_proxied_model(const rf_proxied *p); /* the name to send, or NULL */
uint64_t rf_proxied_model_hash(const rf_proxied *p);

/* The key under which a replica's cached prefixes are recorded: the model and the tenant. */
uint64_t rf_proxied_owner(const rf_proxied *p);

/* proxy_plan.c */

int rf_scale_estimate(int n_estimated, double token_scale);

/* Sets `target` for the replica, and then `plan` for that target. */
bool rf_proxied_measure(rf_proxied *p, rf_error *err);
bool rf_proxied_plan(rf_proxied *p, rf_error *err);

/* Corrects the target with the numbers in an overflow error. Without them, it makes the next prompt a third shorter. */
void rf_proxied_shrink(rf_proxied *p, const rf_error *overflow);

/* The part of a prompt that the replica has not been sent before. */
rf_uncached rf_proxied_uncached(void *proxied, const rf_prompt *prompt);

/* proxy_report.c */

/* Completes the plan's report, and corrects the replica's rates with it. */
void rf_proxied_report(const rf_proxied *p, rf_report *report);
