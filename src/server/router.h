/* router.h: the table of routes, and what is checked before a request reaches one. */
#pragma once

#include <stdatomic.h>

#include "server/routes.h"

typedef enum { RF_LOADING, RF_READY, RF_STOPPING } rf_phase;

typedef struct {
    rf_service service; /* its engine and model may be used once the phase has been seen to be RF_READY */
    bool is_loopback;
    _Atomic rf_phase phase;
} rf_router;

rf_http_handler rf_router_handler(rf_router *router); /* borrows it */
