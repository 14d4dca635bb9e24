/* guard.h: who may call. Any web page can make its visitor's browser send requests to this machine, so listening on
 * loopback is not enough. Each function takes a header's value, or NULL if it is absent. */
#pragma once

#include "server/server.h"

/* Whether a key is set and one of the two headers holds it. The time taken says nothing about the keys. */
bool rf_guard_key(const rf_server_config *config, const char *authorization, const char *x_api_key);

/* Against cross-site requests: whether a page from this origin may call. */
bool rf_guard_origin(const rf_server_config *config, const char *origin);

/* Whether the origin is the server's own, as the dashboard's is. The key or rf_guard_host must vouch for `host` too. */
bool rf_guard_own_page(const rf_server_config *config, bool loopback, const char *origin, const char *host);

/* Against DNS rebinding: whether no stranger could have pointed this name at us. */
bool rf_guard_host(const rf_server_config *config, bool loopback, const char *host);
