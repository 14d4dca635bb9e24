#include "net/curl.h"

#include "base/macros.h"
#include "os/env.h"
#include "os/signals.h"
#include "os/thread.h"

enum { MAX_REDIRECTS = 10 };

bool rf_curl_start(rf_error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CURLcode result = CURLE_FAILED_INIT;
    pthread_mutex_lock(&lock);
    if (result != CURLE_OK)
        result = curl_global_init(CURL_GLOBAL_DEFAULT);
    bool ok = result == CURLE_OK || rf_fail(err, RF_ERR_MEMORY, "libcurl cannot start (%s); close other programs",
                                            curl_easy_strerror(result));
    pthread_mutex_unlock(&lock);
    return ok;
}

/* libcurl reads the proxy variables itself, but not the variables that name certificates. */
static void set_trust(rf_curl *curl)
{
    static const char *const bundles[] = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}; /* the last wins */
    for (size_t i = 0; i < RF_COUNT(bundles); i++)
        if (rf_env(bundles[i]))
            rf_curl_set(curl, CURLOPT_CAINFO, rf_env(bundles[i]));
#ifdef _WIN32 /* a zip brings no certificates, so Windows' own are used */
    rf_curl_set(curl, CURLOPT_SSL_OPTIONS, (long)CURLSSLOPT_NATIVE_CA);
#endif
    if (rf_env("SSL_CERT_DIR")) /* not every TLS library takes a folder */
        curl->failed |= curl_easy_setopt(curl->easy, CURLOPT_CAPATH, rf_env("SSL_CERT_DIR")) == CURLE_OUT_OF_MEMORY;
}

bool rf_curl_open(rf_curl *curl, rf_error *err)
{
    *curl = (rf_curl){0};
    if (!rf_curl_start(err))
        return false;
    if (!(curl->easy = curl_easy_init()))
        return rf_fail_memory(err);
    curl->was_sigpipe_blocked = rf_block_broken_pipes();
    rf_curl_set(curl, CURLOPT_NOSIGNAL, 1L); /* required with threads; libcurl then does not handle SIGPIPE */
    rf_curl_set(curl, CURLOPT_USERAGENT, "riffle/" RF_VERSION);
    rf_curl_set(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    rf_curl_set(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L); /* hides a proxy's headers from the callbacks */
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    rf_curl_set(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    rf_curl_set(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    set_trust(curl);
    return true;
}

void rf_curl_close(rf_curl *curl)
{
    if (!curl->easy)
        return;
    curl_easy_cleanup(curl->easy);
    curl_slist_free_all(curl->headers);
    rf_unblock_broken_pipes(curl->was_sigpipe_blocked);
    *curl = (rf_curl){0};
}

void rf_curl_add_header(rf_curl *curl, const char *line)
{
    struct curl_slist *longer = curl_slist_append(curl->headers, line);
    curl->failed |= !longer;
    if (!longer)
        return;
    curl->headers = longer;
    rf_curl_set(curl, CURLOPT_HTTPHEADER, longer);
}

void rf_curl_follow_redirects(rf_curl *curl, bool only_to_https)
{
    rf_curl_set(curl, CURLOPT_FOLLOWLOCATION, 1L);
    rf_curl_set(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    if (only_to_https)
#if CURL_AT_LEAST_VERSION(7, 85, 0)
        rf_curl_set(curl, CURLOPT_REDIR_PROTOCOLS_STR, "https");
#else
        rf_curl_set(curl, CURLOPT_REDIR_PROTOCOLS, (long)CURLPROTO_HTTPS);
#endif
}

int rf_curl_status(const rf_curl *curl)
{
    long status = 0;
    curl_easy_getinfo(curl->easy, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}
