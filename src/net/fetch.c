#include "net/fetch.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "net/curl.h"
#include "os/clock.h"

enum { CONNECT_MS = 5000, POLL_MS = 20, MAX_CONTENT_MIB = 256, DOWNLOAD_BUFFER_BYTES = 512 * 1024 };

typedef struct {
    const rf_peer *peer;
    rf_fetch *fetch;
    rf_error *err;
    rf_curl curl;
    char curl_message[CURL_ERROR_SIZE];
    double last_byte_ms;
    bool callback_failed; /* `err` is already set */
} transfer;

rf_str rf_header_value(rf_str line, const char *name)
{
    size_t n = strlen(name);
    bool is_named = line.n > n && line.p[n] == ':' && strncasecmp(line.p, name, n) == 0;
    return is_named ? rf_str_trim(rf_str_from(line, n + 1)) : (rf_str){0};
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    rf_fetch *fetch = t->fetch;
    rf_str line = {bytes, size * count}, pause = rf_header_value(line, "retry-after");
    fetch->status = rf_curl_status(&t->curl);
    if (pause.n && rf_is_key(pause)) /* it may be forwarded to a client, so it must be safe in a header */
        snprintf(fetch->retry_after, sizeof fetch->retry_after, "%.*s", RF_STR_ARG(pause));
    if (fetch->on_header)
        fetch->on_header(fetch->context, line);
    t->last_byte_ms = rf_now_ms();
    return fetch->has_enough ? 0 : line.n;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    rf_fetch *fetch = t->fetch;
    rf_str piece = {bytes, size * count};
    if (fetch->take && rf_fetch_succeeded(fetch)) {
        t->callback_failed = !fetch->take(fetch->context, piece, t->err);
    } else {
        rf_buf_put(&fetch->content, piece);
        t->callback_failed = !rf_buf_check(&fetch->content, t->err);
    }
    t->last_byte_ms = rf_now_ms();
    return t->callback_failed || fetch->has_enough ? 0 : piece.n;
}

static void configure_route(transfer *t)
{
    rf_str base = rf_cstr(t->peer->url), route = rf_cstr(t->fetch->route);
    if (rf_str_starts(route, "/v1/"))
        route = rf_str_from(route, strlen("/v1"));
    else if (rf_str_ends(base, "/v1"))
        base.n -= strlen("/v1");
    char url[2 * RF_MAX_URL];
    snprintf(url, sizeof url, "%.*s%s", RF_STR_ARG(base), route.p);
    rf_curl_set(&t->curl, CURLOPT_URL, url);
    rf_curl_set(&t->curl, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_MS);
}

static void configure_download(transfer *t)
{
    const rf_fetch *fetch = t->fetch;
    rf_curl *curl = &t->curl;
    rf_curl_set(curl, CURLOPT_URL, fetch->download_url);
    rf_curl_follow_redirects(curl, strncasecmp(fetch->download_url, "https:", strlen("https:")) == 0);
    rf_curl_set(curl, CURLOPT_BUFFERSIZE, (long)DOWNLOAD_BUFFER_BYTES);
    rf_curl_set(curl, CURLOPT_TIMEOUT_MS, (long)fetch->max_ms);
    char range[48];
    int n = snprintf(range, sizeof range, "%" PRIu64 "-", fetch->range_start);
    if (fetch->range_end)
        snprintf(range + n, sizeof range - n, "%" PRIu64, fetch->range_end - 1);
    if (fetch->range_start || fetch->range_end)
        rf_curl_set(curl, CURLOPT_RANGE, range);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* Without this, a timeout still waits for a silent DNS server. It can leak a thread, so only downloads use it. */
    curl_easy_setopt(curl->easy, CURLOPT_QUICK_EXIT, 1L);
#endif
}

static void configure(transfer *t)
{
    const rf_peer *peer = t->peer;
    rf_curl *curl = &t->curl;
    if (t->fetch->download_url)
        configure_download(t);
    else
        configure_route(t);
    if (peer->bypasses_proxy)
        rf_curl_set(curl, CURLOPT_NOPROXY, "*");
    rf_curl_set(curl, CURLOPT_ERRORBUFFER, t->curl_message);
    rf_curl_set(curl, CURLOPT_HEADERFUNCTION, on_header);
    rf_curl_set(curl, CURLOPT_HEADERDATA, t);
    rf_curl_set(curl, CURLOPT_WRITEFUNCTION, on_body);
    rf_curl_set(curl, CURLOPT_WRITEDATA, t);
    if (*peer->user) {
        rf_curl_set(curl, CURLOPT_USERNAME, peer->user);
        rf_curl_set(curl, CURLOPT_PASSWORD, peer->secret);
    } else if (*peer->secret) {
        rf_curl_set(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        rf_curl_set(curl, CURLOPT_XOAUTH2_BEARER, peer->secret);
    }
    if (t->fetch->body.p) {
        char type[512];
        snprintf(type, sizeof type, "Content-Type: %s",
                 t->fetch->content_type ? t->fetch->content_type : "application/json");
        rf_curl_add_header(curl, type);
        rf_curl_add_header(curl, "Expect:"); /* send the body without waiting for "100 Continue" */
        rf_curl_set(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)t->fetch->body.n);
        rf_curl_set(curl, CURLOPT_POSTFIELDS, t->fetch->body.p);
    }
}

static rf_fetch_failure classify(CURLcode result)
{
    switch (result) {
    case CURLE_OPERATION_TIMEDOUT:
        return RF_FETCH_TIMEOUT;
    case CURLE_TOO_MANY_REDIRECTS:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
        return RF_FETCH_REDIRECT;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return RF_FETCH_CERTIFICATE;
    default:
        return RF_FETCH_CONNECTION;
    }
}

static bool fail_transfer(transfer *t, CURLcode result)
{
    if (result == CURLE_OUT_OF_MEMORY)
        return rf_fail_memory(t->err);
    rf_fetch *fetch = t->fetch;
    const char *summary = curl_easy_strerror(result);
    fetch->failure = classify(result);
    snprintf(fetch->detail, sizeof fetch->detail, "%s", *t->curl_message ? t->curl_message : summary);
    if (fetch->status)
        return rf_fail_gateway(t->err, "%s broke off its reply (%s)", t->peer->url, summary);
    return rf_fail_gateway(t->err, "cannot reach %s (%s)", t->peer->url, summary);
}

static bool fail_silent_peer(transfer *t)
{
    rf_fetch *fetch = t->fetch;
    fetch->failure = RF_FETCH_TIMEOUT;
    snprintf(fetch->detail, sizeof fetch->detail, "it sent nothing for %.3g s", fetch->idle_timeout_ms / 1e3);
    rf_error_set(t->err, RF_ERR_IO, "%s timed out: %s", t->peer->url, fetch->detail);
    t->err->http.status = 504;
    return false;
}

static bool perform(transfer *t, CURLM *multi)
{
    rf_fetch *fetch = t->fetch;
    for (;;) {
        int n_running;
        if (curl_multi_perform(multi, &n_running) != CURLM_OK)
            return rf_fail_memory(t->err);
        if (!n_running)
            break;
        if (rf_now_ms() - t->last_byte_ms > fetch->idle_timeout_ms)
            return fail_silent_peer(t);
        if (fetch->wanted && !fetch->wanted(fetch->context))
            return rf_fail(t->err, RF_ERR_CANCELLED, "the client hung up");
        if (curl_multi_poll(multi, NULL, 0, POLL_MS, NULL) != CURLM_OK)
            return rf_fail_memory(t->err);
    }
    if (t->callback_failed)
        return false;
    const CURLMsg *end = curl_multi_info_read(multi, &(int){0});
    CURLcode result = end ? end->data.result : CURLE_FAILED_INIT;
    if (result != CURLE_OK && !fetch->has_enough)
        return fail_transfer(t, result);
    return true;
}

/* Each request has its own connection, because closing it is the only way to cancel that every server understands. */
bool rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err)
{
    transfer t = {peer, fetch, err, .last_byte_ms = rf_now_ms()};
    fetch->content.max_bytes = MAX_CONTENT_MIB * RF_MIB;
    if (!rf_curl_open(&t.curl, err))
        return false;
    configure(&t);
    CURLM *multi = t.curl.failed ? NULL : curl_multi_init();
    bool ok = multi && curl_multi_add_handle(multi, t.curl.easy) == CURLM_OK;
    if (ok) {
        ok = perform(&t, multi);
        curl_multi_remove_handle(multi, t.curl.easy);
    } else {
        ok = rf_fail_memory(err);
    }
    if (multi)
        curl_multi_cleanup(multi); /* closes the connection */
    rf_curl_close(&t.curl);
    return ok;
}
