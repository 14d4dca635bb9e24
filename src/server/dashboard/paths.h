/* paths.h: the ways in which a server can save time: which are in use, and why any is not. */
#pragma once

#include "server/routes.h"

/* A list of {"name", "state", "why"}. A state is "on", "idle" (it could run, but does not pay), "off" (by choice, or
 * for want of hardware) or "failed". NULL when out of memory. */
json_t *rf_paths_json(const rf_service *service, const rf_engine_status *status);
