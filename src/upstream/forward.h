/* forward.h: sends a request that riffle does not interpret to the upstream, with the upstream's key. Any thread. */
#pragma once

#include "upstream/replicas.h"

enum { RF_MAX_FORWARDED_REPLY_MIB = 128 };

typedef struct {
    const char *route;        /* never text from a client */
    rf_str body;              /* to POST */
    const char *content_type; /* the body's; NULL for JSON */
    double idle_timeout_s;
    bool (*wanted)(void *context); /* returning false cancels */
    void *context;

    rf_buf reply; /* the caller frees it, whatever the result */
    char reply_type[128];
} rf_forwarded;

/* Tries the replicas in turn while they are down or busy. Fails, with the upstream's error, unless the reply is a 2xx.
 */
bool rf_upstream_forward(rf_replicas *replicas, rf_forwarded *request, rf_error *err);
