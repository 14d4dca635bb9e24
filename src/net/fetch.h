/* fetch.h: the HTTP client. Every request to an upstream, a remote scorer or the hub goes through it. Any thread. */
#pragma once

#include <stdint.h>

#include "net/peer.h"

typedef enum {
    RF_FETCH_OK,
    RF_FETCH_CONNECTION, /* it could not be made, or it broke */
    RF_FETCH_TIMEOUT,
    RF_FETCH_REDIRECT,    /* too many, or to a URL that is not allowed */
    RF_FETCH_CERTIFICATE, /* the peer's is not trusted */
} rf_fetch_failure;

/* One request and its result. Set what applies of the first three groups, and zero the rest. */
typedef struct {
    const char *route;        /* "/v1/NAME" is under the peer's URL; any other route is beside its /v1 */
    rf_str body;              /* JSON to POST; with none, the request is a GET */
    double idle_timeout_ms;   /* how long to wait for the next byte */
    const char *content_type; /* of a body that is not JSON; it must be safe in a header */

    /* A download has a full URL in place of a route. It follows redirects, but never from HTTPS to HTTP, and sends the
     * peer's credentials only to the first host. It also has all of `idle_timeout_ms` to connect. */
    const char *download_url;
    uint64_t range_start, range_end; /* bytes to ask for, excluding the end; an end of 0 means all the rest */
    double max_ms;                   /* for the whole transfer; 0 means no limit */

    /* Each callback may be NULL. */
    void (*on_header)(void *context, rf_str line);            /* gets every line, including those of redirects */
    bool (*take)(void *context, rf_str bytes, rf_error *err); /* streams a 2xx body, which then skips `content` */
    bool (*wanted)(void *context);                            /* polled every few milliseconds; false cancels */
    void *context;
    bool has_enough; /* a callback sets this to end the transfer early, which is not a failure */

    int status;               /* of the latest response; 0 if none came */
    rf_fetch_failure failure; /* RF_FETCH_OK unless the peer or the network is at fault */
    char detail[256];         /* libcurl's description of the failure */
    char retry_after[sizeof((rf_error *)0)->http.retry_after];
    rf_buf content; /* the caller frees it, whatever the result */
} rf_fetch;

/* Returns true if a response came, whatever its status. If `failure` is set, the error is RF_ERR_IO with a gateway's
 * HTTP status, and names no remedy, since only the caller knows one. */
bool rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err);

static inline bool rf_fetch_succeeded(const rf_fetch *fetch)
{
    return fetch->status / 100 == 2;
}

/* Returns the value if `line` is the header with this name, or else {NULL, 0}. */
rf_str rf_header_value(rf_str line, const char *name);

/* Fails with HTTP 502, for a peer whose response is malformed. */
#define rf_fail_gateway(err, ...) (rf_error_set((err), RF_ERR_IO, __VA_ARGS__), (err)->http.status = 502, rf_false())
