#include "cli/remote.h"

#include <stdio.h>

#include "base/log.h"
#include "net/fetch.h"
#include "os/clock.h"

enum { TIMEOUT_MS = 10000, MAX_WAIT_S = 600 };

bool rf_remote_find(const rf_config *config, rf_peer *server, rf_error *err)
{
    const char *host = config->server.host;
    char url[RF_MAX_URL];
    snprintf(url, sizeof url, strchr(host, ':') ? "http://[%s]:%d" : "http://%s:%d", host, config->server.port);
    const char *key = config->api_keys.n ? config->api_keys.items[0] : NULL;
    return rf_peer_init(server, config->url ? config->url : url, key, err) || rf_fail_in(err, "--url");
}

static bool fetch_when_ready(const rf_peer *server, const char *route, rf_fetch *fetch, rf_error *err)
{
    for (int n_waited_s = 0;; n_waited_s++) {
        rf_buf_free(&fetch->content);
        *fetch = (rf_fetch){route, .idle_timeout_ms = TIMEOUT_MS};
        if (!rf_fetch_run(server, fetch, err))
            return rf_fail(err, RF_ERR_IO, "%s; start `riffle serve`, or give its --port or --url", err->message);
        if (fetch->status != 503 || n_waited_s == MAX_WAIT_S)
            return true;
        if (!n_waited_s)
            rf_log("waiting for %s to load its model", server->url);
        rf_sleep_ms(1000);
    }
}

static bool check_status(const rf_peer *server, int status, rf_error *err)
{
    if (status == 401)
        return rf_fail(err, RF_ERR_INPUT, "%s wants an API key; give one of its own with --api-key", server->url);
    return status == 200 ||
           rf_fail(err, RF_ERR_IO, "%s answered HTTP %d; check that it is riffle", server->url, status);
}

json_t *rf_remote_get(const rf_peer *server, const char *route, rf_error *err)
{
    rf_fetch fetch = {0};
    json_t *reply = NULL;
    if (fetch_when_ready(server, route, &fetch, err) && check_status(server, fetch.status, err)) {
        reply = rf_json_parse(rf_buf_str(&fetch.content), err);
        if (!reply && err->code == RF_ERR_INPUT)
            rf_error_set(err, RF_ERR_IO, "%s did not answer with JSON; check that it is riffle", server->url);
    }
    rf_buf_free(&fetch.content);
    return reply;
}
