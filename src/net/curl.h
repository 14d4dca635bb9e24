/* curl.h: a libcurl handle with the settings that all of riffle's requests share. Private to net/. */
#pragma once

#include <curl/curl.h>

#include "base/error.h"

/* Use it only on the thread that opened it. SIGPIPE is blocked on that thread until it is closed. */
typedef struct {
    CURL *easy;
    struct curl_slist *headers;
    bool failed; /* an option could not be set, so the handle must not be used */
    bool was_sigpipe_blocked;
} rf_curl;

/* Initialises libcurl, which must precede any other call to it. Any thread, any number of times. */
bool rf_curl_start(rf_error *err);

/* The handle allows only HTTP and HTTPS, and trusts the certificates that the usual variables name. */
bool rf_curl_open(rf_curl *curl, rf_error *err);
void rf_curl_close(rf_curl *curl); /* accepts {0}, and a handle that failed to open */

/* These three report a failure by setting `failed`. */
#define rf_curl_set(curl, option, value) ((curl)->failed |= curl_easy_setopt((curl)->easy, option, value) != CURLE_OK)
void rf_curl_add_header(rf_curl *curl, const char *line);
void rf_curl_follow_redirects(rf_curl *curl, bool only_to_https); /* credentials go only to the first host */

/* The HTTP status of the latest response, or 0 if none has come. */
int rf_curl_status(const rf_curl *curl);
