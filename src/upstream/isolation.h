/* isolation.h: keeps tenants apart in an upstream's prefix cache, where a hit would confirm a guess at another's text.
 *
 * vLLM and SGLang take a `cache_salt`. The other servers have one cache for all, so a chat's first message gets a tag
 * that differs for each tenant, and nothing after it can match another's prompt. A raw prompt has no place for a tag:
 * llama-server is told to use no cache for it, and the others cannot be. */
#pragma once

#include "cache/tenant.h"
#include "upstream/capabilities.h"

typedef struct {
    rf_tenant tenant;
    int n_keys;    /* this server's API keys */
    bool has_salt; /* the client sent a `cache_salt` of its own */
    rf_upstream_kind kind;
} rf_isolation;

/* Whether the upstream has one cache for tenants that must be kept apart. */
bool rf_isolation_shares_cache(const rf_isolation *isolation);

/* These take ownership of a request's body, and return it changed; or NULL when out of memory. The second is for a chat
 * or a completion, and includes the first. */
json_t *rf_isolation_add_salt(const rf_isolation *isolation, json_t *body);
json_t *rf_isolation_apply(const rf_isolation *isolation, json_t *body, bool is_chat);

/* Removes from an object of the reply the fields that report cache hits, if those could be hits on another's prompt. */
void rf_isolation_hide_hits(const rf_isolation *isolation, json_t *object);
