#include "net/peer.h"

#include <stdio.h>

#include "net/curl.h"
#include "os/socket.h"

enum { SHORTEST_SECRET = 4 }; /* a shorter key is a placeholder, and masking it would garble ordinary words */

bool rf_is_url(const char *text)
{
    return strncasecmp(text, "http://", 7) == 0 || strncasecmp(text, "https://", 8) == 0;
}

bool rf_is_key(rf_str text)
{
    for (size_t i = 0; i < text.n; i++)
        if (text.p[i] < ' ' || text.p[i] > '~')
            return false;
    return text.n < RF_MAX_KEY;
}

/* A URL that is being parsed. After the first failure, further calls do nothing. */
typedef struct {
    CURLU *parts;
    CURLUcode failure;
} url_reader;

/* Copies a part of the URL to `out`. If libcurl returns the code `absent`, the part is empty. */
static void get_part(url_reader *url, char *out, size_t capacity, CURLUPart which, CURLUcode absent)
{
    *out = '\0';
    if (url->failure)
        return;
    char *part = NULL;
    bool is_credential = which == CURLUPART_USER || which == CURLUPART_PASSWORD;
    CURLUcode result = curl_url_get(url->parts, which, &part, is_credential ? CURLU_URLDECODE : 0);
    if (result != absent)
        url->failure = result;
    if (part && snprintf(out, capacity, "%s", part) >= (int)capacity)
        url->failure = CURLUE_MALFORMED_INPUT;
    curl_free(part);
}

static void set_part(url_reader *url, CURLUPart which, const char *part)
{
    if (!url->failure)
        url->failure = curl_url_set(url->parts, which, part, 0);
}

static bool is_loopback(const char *host)
{
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 || rf_is_ipv4_loopback(host);
}

static CURLUcode read_url(rf_peer *peer, const char *text)
{
    char host[RF_MAX_URL], path[RF_MAX_URL];
    char nothing[1]; /* a query or a fragment does not fit this, and so is refused */
    url_reader url = {.parts = curl_url()};
    if (!url.parts)
        return CURLUE_OUT_OF_MEMORY;
    set_part(&url, CURLUPART_URL, text);
    get_part(&url, host, sizeof host, CURLUPART_HOST, CURLUE_OK);
    get_part(&url, path, sizeof path, CURLUPART_PATH, CURLUE_OK);
    get_part(&url, nothing, 1, CURLUPART_QUERY, CURLUE_NO_QUERY);
    get_part(&url, nothing, 1, CURLUPART_FRAGMENT, CURLUE_NO_FRAGMENT);
    get_part(&url, peer->user, sizeof peer->user, CURLUPART_USER, CURLUE_NO_USER);
    get_part(&url, peer->secret, sizeof peer->secret, CURLUPART_PASSWORD, CURLUE_NO_PASSWORD);
    peer->bypasses_proxy = is_loopback(host); /* a proxy would connect to its own loopback */
    for (size_t n = strlen(path); n && path[n - 1] == '/';)
        path[--n] = '\0';
    set_part(&url, CURLUPART_PATH, *path ? path : "/v1");
    set_part(&url, CURLUPART_USER, NULL);
    set_part(&url, CURLUPART_PASSWORD, NULL);
    get_part(&url, peer->url, sizeof peer->url, CURLUPART_URL, CURLUE_OK);
    curl_url_cleanup(url.parts);
    return url.failure;
}

bool rf_peer_init(rf_peer *peer, const char *url, const char *key, rf_error *err)
{
    if (!rf_curl_start(err))
        return false;
    CURLUcode failure = rf_is_url(url) ? read_url(peer, url) : CURLUE_UNSUPPORTED_SCHEME;
    if (failure == CURLUE_OUT_OF_MEMORY)
        return rf_fail_memory(err);
    if (failure) /* the message does not quote the URL, which may contain a password */
        return rf_fail(err, RF_ERR_INPUT, "the URL is not valid; write it like http://127.0.0.1:8081/v1");
    if (!key || *peer->secret || *peer->user)
        return true;
    snprintf(peer->secret, sizeof peer->secret, "%s", key);
    return rf_is_key(rf_cstr(key)) ||
           rf_fail(err, RF_ERR_INPUT, "the key is not valid; give one line of ASCII, under %d bytes", RF_MAX_KEY);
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
