#include "base/fetch.h"

#include <curl/curl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/macros.h"

enum { CONNECT_MS = 5000, ASK_AGAIN_MS = 20, MAX_CONTENT_MIB = 256 };
enum { SHORTEST_SECRET = 4 }; /* a shorter key is a placeholder, and would be found within ordinary words */

bool rf_is_url(const char *text)
{
    return strncasecmp(text, "http://", 7) == 0 || strncasecmp(text, "https://", 8) == 0;
}

/* Copies a part of the URL, and says whether it fitted. One that is absent is empty. */
static bool get_part(char *out, size_t room, CURLU *url, CURLUPart which, unsigned flags)
{
    char *part = NULL;
    curl_url_get(url, which, &part, flags);
    bool fits = snprintf(out, room, "%s", part ? part : "") < (int)room;
    curl_free(part);
    return fits;
}

static bool read_url(rf_peer *peer, CURLU *url)
{
    char host[RF_MAX_URL], path[RF_MAX_URL], nothing[1];
    bool ok = get_part(host, sizeof host, url, CURLUPART_HOST, 0) &&
              get_part(path, sizeof path, url, CURLUPART_PATH, 0) && get_part(nothing, 1, url, CURLUPART_QUERY, 0) &&
              get_part(nothing, 1, url, CURLUPART_FRAGMENT, 0) &&
              get_part(peer->user, sizeof peer->user, url, CURLUPART_USER, CURLU_URLDECODE) &&
              get_part(peer->secret, sizeof peer->secret, url, CURLUPART_PASSWORD, CURLU_URLDECODE);
    if (!ok)
        return false;
    peer->is_loopback =
        strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 || strncmp(host, "127.", 4) == 0;
    for (size_t n = strlen(path); n && path[n - 1] == '/';)
        path[--n] = '\0';
    curl_url_set(url, CURLUPART_PATH, *path ? path : "/v1", 0);
    curl_url_set(url, CURLUPART_USER, NULL, 0);
    curl_url_set(url, CURLUPART_PASSWORD, NULL, 0);
    return get_part(peer->url, sizeof peer->url, url, CURLUPART_URL, 0);
}

static bool is_printable(const char *text)
{
    while (*text >= ' ' && *text <= '~')
        text++;
    return !*text;
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

bool rf_peer_init(rf_peer *peer, const char *url, const char *key, rf_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    CURLU *parsed = curl_url();
    bool ok = parsed && rf_is_url(url) && !curl_url_set(parsed, CURLUPART_URL, url, 0) && read_url(peer, parsed);
    curl_url_cleanup(parsed);
    if (!ok) /* it is not quoted, since it may hold a password */
        return rf_fail(err, RF_ERR_INPUT, "the URL will not do; write it like http://127.0.0.1:8081/v1");
    if (!key || *peer->secret || *peer->user)
        return true;
    return (is_printable(key) && snprintf(peer->secret, sizeof peer->secret, "%s", key) < (int)sizeof peer->secret) ||
           rf_fail(err, RF_ERR_INPUT, "the key will not do; give one line of ASCII, under %d bytes", RF_MAX_KEY);
}

void rf_peer_quote(const rf_peer *peer, rf_buf *out, rf_str text)
{
    rf_str secret = rf_cstr(peer->secret);
    for (size_t at; secret.n >= SHORTEST_SECRET && (at = rf_str_find(text, secret, 0)) != RF_NOT_FOUND;) {
        rf_buf_put(out, rf_str_slice(text, 0, at));
        rf_buf_puts(out, "***");
        text = rf_str_from(text, at + secret.n);
    }
    rf_buf_put(out, text);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* libcurl reads the proxy variables itself, but not these. */
void rf_curl_trust(void *curl)
{
    static const char *const bundles[] = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}; /* the last wins */
    for (size_t i = 0; i < RF_COUNT(bundles); i++)
        if (variable(bundles[i]))
            curl_easy_setopt(curl, CURLOPT_CAINFO, variable(bundles[i]));
    if (variable("SSL_CERT_DIR"))
        curl_easy_setopt(curl, CURLOPT_CAPATH, variable("SSL_CERT_DIR"));
}

typedef struct {
    const rf_peer *peer;
    rf_fetch *fetch;
    rf_error *err;
    CURL *curl;
    double heard_ms;
    bool failed; /* `err` is set */
} transfer;

static size_t on_header(char *bytes, size_t size, size_t count, void *context)
{
    static const char name[] = "retry-after:";
    transfer *t = context;
    rf_fetch *fetch = t->fetch;
    rf_str line = {bytes, size * count};
    long status = 0;
    curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &status);
    fetch->status = (int)status;
    if (line.n >= sizeof name && strncasecmp(bytes, name, sizeof name - 1) == 0) {
        rf_str value = rf_str_trim(rf_str_from(line, sizeof name - 1));
        snprintf(fetch->retry_after, sizeof fetch->retry_after, "%.*s", RF_STR_ARG(value));
    }
    t->heard_ms = rf_now_ms();
    return line.n;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    transfer *t = context;
    rf_fetch *fetch = t->fetch;
    rf_str piece = {bytes, size * count};
    if (fetch->take && rf_fetch_succeeded(fetch)) {
        t->failed = !fetch->take(fetch->context, piece, t->err);
    } else {
        rf_buf_put(&fetch->content, piece);
        t->failed = !rf_buf_check(&fetch->content, t->err);
    }
    t->heard_ms = rf_now_ms();
    return t->failed || fetch->has_enough ? 0 : piece.n;
}

static void set_url(transfer *t)
{
    rf_str base = rf_cstr(t->peer->url), route = rf_cstr(t->fetch->route);
    if (rf_str_starts(route, "/v1/"))
        route = rf_str_from(route, 3);
    else if (rf_str_ends(base, "/v1"))
        base.n -= 3;
    char url[2 * RF_MAX_URL];
    snprintf(url, sizeof url, "%.*s%s", RF_STR_ARG(base), route.p);
    curl_easy_setopt(t->curl, CURLOPT_URL, url);
    if (t->peer->is_loopback) /* a proxy would take that for itself */
        curl_easy_setopt(t->curl, CURLOPT_NOPROXY, "*");
}

static void configure(transfer *t)
{
    static struct curl_slist no_waiting = {"Expect:", NULL}, headers = {"Content-Type: application/json", &no_waiting};
    const rf_peer *peer = t->peer;
    CURL *curl = t->curl;
    set_url(t);
    rf_curl_trust(curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "riffle/" RF_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_MS);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    if (*peer->user) {
        curl_easy_setopt(curl, CURLOPT_USERNAME, peer->user);
        curl_easy_setopt(curl, CURLOPT_PASSWORD, peer->secret);
    } else if (*peer->secret) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, peer->secret);
    }
    if (t->fetch->body.p) {
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, &headers);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)t->fetch->body.n);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, t->fetch->body.p);
    }
}

static bool explain(transfer *t, CURLcode result)
{
    rf_error_set(t->err, RF_ERR_IO, t->fetch->status ? "%s broke off its reply (%s)" : "cannot reach %s (%s)",
                 t->peer->url, curl_easy_strerror(result));
    t->err->http.status = 502;
    t->fetch->is_lost = true;
    return false;
}

static bool time_out(transfer *t)
{
    rf_error_set(t->err, RF_ERR_IO, "%s timed out: it sent nothing for %.3g s", t->peer->url,
                 t->fetch->patience_ms / 1e3);
    t->err->http.status = 504;
    t->fetch->is_lost = true;
    return false;
}

static bool perform(transfer *t, CURLM *multi)
{
    rf_fetch *fetch = t->fetch;
    for (int n_running;;) {
        if (curl_multi_perform(multi, &n_running) != CURLM_OK)
            return rf_fail_memory(t->err);
        if (!n_running)
            break;
        if (rf_now_ms() - t->heard_ms > fetch->patience_ms)
            return time_out(t);
        if (fetch->wanted && !fetch->wanted(fetch->context))
            return rf_fail(t->err, RF_ERR_CANCELLED, "the client hung up");
        curl_multi_poll(multi, NULL, 0, ASK_AGAIN_MS, NULL);
    }
    const CURLMsg *end = curl_multi_info_read(multi, &(int){0});
    CURLcode result = end ? end->data.result : CURLE_FAILED_INIT;
    return !t->failed && (result == CURLE_OK || fetch->has_enough || explain(t, result));
}

/* Each request has a connection of its own, because closing it is the one way to cancel that every server knows. */
bool rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err)
{
    transfer t = {peer, fetch, err, curl_easy_init(), .heard_ms = rf_now_ms()};
    CURLM *multi = curl_multi_init();
    fetch->content.max_bytes = MAX_CONTENT_MIB * RF_MIB;
    bool ok = (t.curl && multi) || rf_fail_memory(err);
    if (ok) {
        configure(&t);
        curl_multi_add_handle(multi, t.curl);
        ok = perform(&t, multi);
        curl_multi_remove_handle(multi, t.curl);
    }
    curl_easy_cleanup(t.curl);
    curl_multi_cleanup(multi);
    return ok;
}
