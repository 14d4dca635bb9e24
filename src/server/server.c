/* server.c: starts the server, and shuts it down gracefully. */
#include "server/server.h"

#include "base/json.h"
#include "base/log.h"
#include "base/macros.h"
#include "os/clock.h"
#include "os/signals.h"
#include "server/router.h"

enum { DRAIN_MS = 30000, CANCEL_GRACE_MS = 1000, CHECK_MS = 250, DRAIN_CHECK_MS = 10 };

/* Waits until no request is left, the time is up, or another signal arrives. */
static void wait_for_requests(const rf_http *http, double limit_ms)
{
    double deadline_ms = rf_now_ms() + limit_ms;
    while (rf_http_exchanges(http) && rf_now_ms() < deadline_ms)
        if (rf_await_stop(DRAIN_CHECK_MS))
            return;
}

/* Waits for a request to stop. Fails if the engine loses its GPU first. */
static bool await_signal(rf_engine *engine, rf_error *err)
{
    for (;;) {
        const rf_error *loss = rf_engine_status_get(engine).loss;
        if (loss) {
            *err = *loss;
            return false;
        }
        if (rf_await_stop(CHECK_MS))
            return true;
    }
}

static bool serve_until_stopped(rf_router *router, rf_http *http, rf_error *err)
{
    rf_service *service = &router->service;
    service->shared_engine = rf_registry_shared_engine(service->registry);
    rf_catch_stop(true);
    router->phase = RF_READY;
    rf_log("the dashboard is at %s/", rf_http_url(http));
    rf_log("ready: %s at %s", rf_registry_state(service->registry, 0).name, rf_http_url(http));
    rf_log_show_times();

    bool is_healthy = await_signal(service->shared_engine, err);
    router->phase = RF_STOPPING;
    if (is_healthy) {
        rf_log("stopping; running requests have %d s to finish, or until the next signal", DRAIN_MS / 1000);
        wait_for_requests(http, DRAIN_MS);
    }
    rf_http_interrupt(http);
    wait_for_requests(http, CANCEL_GRACE_MS);
    rf_catch_stop(false);
    return is_healthy;
}

static bool assign_tenants(rf_service *service, rf_error *err)
{
    const rf_server_config *config = service->config;
    const char *cache_dir = service->engine_config->cache_disk_bytes ? service->engine_config->cache_dir : NULL;
    service->tenants = rf_alloc(config->n_api_keys, sizeof *service->tenants, err);
    return service->tenants &&
           rf_tenants_from_keys(service->tenants, config->api_keys, config->n_api_keys, cache_dir, err);
}

static int count_activities(const rf_service *service)
{
    return RF_MAX(service->config->n_api_keys, 1);
}

static bool make_activities(rf_service *service, rf_error *err)
{
    service->activities = rf_alloc(count_activities(service), sizeof *service->activities, err);
    for (int i = 0; service->activities && i < count_activities(service); i++) {
        service->activities[i] = rf_activity_new(err);
        if (!service->activities[i])
            return false;
    }
    return service->activities != NULL;
}

/* HTTP starts before the model loads, so that clients are told to wait. */
static bool start(rf_router *router, rf_http *http, const rf_registry_config *models, rf_error *err)
{
    rf_service *service = &router->service;
    if (!assign_tenants(service, err) || !make_activities(service, err) ||
        !rf_http_start(http, rf_router_handler(router), err))
        return false;
    service->registry = rf_registry_open(models, err);
    return service->registry != NULL;
}

bool rf_serve(const rf_server_config *config, const rf_registry_config *models, rf_error *err)
{
    rf_ignore_broken_pipes();
    json_object_seed(0); /* seeds Jansson's hash before several threads can race to do it */
    rf_http *http = rf_http_listen(config->host, config->port, config->request_ram_bytes, err);
    if (!http)
        return false;
    rf_router router = {{config, &models->offers[0].engine, .started_s = time(NULL)},
                        .is_loopback = rf_http_is_loopback(http)};
    rf_service *service = &router.service;
    rf_log("listening on %s", rf_http_url(http));
    if (!router.is_loopback && !config->n_api_keys)
        rf_warn("anyone who can reach %s can use this server; set --api-key, or leave --host alone", config->host);

    bool ok = start(&router, http, models, err) && serve_until_stopped(&router, http, err);
    rf_http_close(http);
    rf_registry_close(service->registry);
    for (int i = 0; service->activities && i < count_activities(service); i++)
        rf_activity_free(service->activities[i]);
    free(service->activities);
    free(service->tenants);
    return ok;
}
