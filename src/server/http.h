/* http.h: HTTP/1.1 on libmicrohttpd. Each connection has a thread, so `answer` may wait as long as it needs. */
#pragma once

#include "base/buf.h"

enum {
    RF_HTTP_MAX_CONNECTIONS = 512,
    RF_HTTP_MAX_BODY_MIB = 32,
    RF_HTTP_MAX_BODIES_MIB = 256, /* of all the requests under way */
    RF_HTTP_IDLE_S = 120,         /* for the client to send or take the next bytes */
};

typedef struct rf_http rf_http;
typedef struct rf_exchange rf_exchange; /* one request and its response */

typedef struct {
    /* Sees the headers alone. If it responds, the body is thrown away. */
    void (*screen)(void *context, rf_exchange *exchange);
    /* Otherwise this follows, and must respond. */
    void (*answer)(void *context, rf_exchange *exchange);
    void *context;
} rf_http_handler;

/* Port 0 is any that is free. On failure: NULL, with `err` set. */
rf_http *rf_http_listen(const char *host, int port, rf_error *err);
bool rf_http_start(rf_http *http, rf_http_handler handler, rf_error *err);
void rf_http_close(rf_http *http); /* returns once every handler has; accepts NULL */

const char *rf_http_url(const rf_http *http);
bool rf_http_is_loopback(const rf_http *http);
int rf_http_exchanges(const rf_http *http);         /* how many are under way */
size_t rf_http_received_bytes(const rf_http *http); /* in all bodies so far */
void rf_http_interrupt(rf_http *http);              /* makes rf_exchange_wanted fail for all of them */

const char *rf_exchange_method(const rf_exchange *exchange);
const char *rf_exchange_path(const rf_exchange *exchange);                     /* without the query */
const char *rf_exchange_header(const rf_exchange *exchange, const char *name); /* or NULL */

/* It lasts until `answer` returns. Fails with RF_ERR_INPUT if the body is over its limit, and with RF_ERR_BUSY if all
 * together are, or the connections. */
bool rf_exchange_body(const rf_exchange *exchange, rf_str *body, rf_error *err);

/* Fails with RF_ERR_CANCELLED once the client has hung up or the server was interrupted. */
bool rf_exchange_wanted(const rf_exchange *exchange, rf_error *err);

/* Adds a header to the response that follows. The name must outlive the exchange. An empty value adds nothing. */
void rf_exchange_add_header(rf_exchange *exchange, const char *name, const char *value);

/* Responds, taking the bytes out of `content`. If it ran out of memory, the connection is closed instead. */
void rf_exchange_send(rf_exchange *exchange, int status, const char *content_type, rf_buf *content);

typedef struct {
    /* Waits, well under RF_HTTP_IDLE_S, for more bytes. They are borrowed until the next call; none means the end. */
    rf_str (*next)(void *state);
    void (*close)(void *state);
    void *state;
} rf_http_source;

/* Responds with server-sent events. The source is closed whatever happens. */
void rf_exchange_stream(rf_exchange *exchange, rf_http_source source);
