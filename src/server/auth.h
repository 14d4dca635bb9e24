/* auth.h: who may call the server: API keys, and the guards against cross-site requests and DNS rebinding.
 *
 * Any web page can make its visitor's browser send requests to this machine, so listening on loopback is not enough. */
#pragma once

#include "server/http.h"
#include "server/server.h"

typedef enum {
    RF_ACCESS_KEY,       /* needs an API key, if the server has any */
    RF_ACCESS_DASHBOARD, /* the same, for the routes that only the dashboard calls */
    RF_ACCESS_NO_KEY,    /* needs no key, but has the other guards */
    /* The dashboard's static files, which contain no data. They are served without a key and before the model is
     * loaded, because the page itself asks for the key and waits for the model. */
    RF_ACCESS_STATIC,
} rf_access;

/* The index of the API key that the request carries, or -1. */
int rf_auth_find_key(const rf_server_config *config, const rf_exchange *exchange);

enum { RF_STATUS_PREFLIGHT = 204 };

/* Returns 0 if the request may go on to its route, and RF_STATUS_PREFLIGHT if this has answered a CORS preflight.
 * Otherwise returns the HTTP status to refuse it with, and sets `why`. */
int rf_auth_admit(const rf_server_config *config, bool is_loopback, rf_access access, rf_exchange *exchange,
                  rf_error *why);
