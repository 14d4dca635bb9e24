#include "server/http.h"

#include <assert.h>
#include <errno.h>
#include <microhttpd.h>
#include <stdatomic.h>

#include "base/macros.h"
#include "base/memory.h"
#include "os/socket.h"
#include "os/thread.h"
#include "server/connections.h"

enum {
    MAX_HEADERS = 16,
    SEND_BLOCK_BYTES = 16384,
    CONNECTION_BYTES = 128 * 1024, /* the library's buffer, in which a request's headers must fit */
    SMALL_BODY_BYTES = 128 * 1024, /* a body up to this size is received without a reservation */
    /* At its own limit the library resets new connections, and it counts those that are still being closed. */
    LIBRARY_CONNECTIONS = RF_MAX_CONNECTIONS + 6 * RF_SPARE_CONNECTIONS,
};

/* A client reads nothing until it has sent everything, so a refused body is still read, up to this size. */
#define MAX_DISCARDED_BYTES (256 * RF_MIB)

struct rf_http {
    rf_listener listener;
    struct MHD_Daemon *daemon; /* once started, it owns the listener's socket */
    rf_http_handler handler;
    rf_budget *budget;
    rf_connections *connections;
    atomic_int n_exchanges, n_active;
    atomic_bool interrupted;
};

struct rf_exchange {
    rf_http *http;
    struct MHD_Connection *mhd;
    rf_connection *connection;
    rf_id id;
    const char *method, *path;
    bool is_active; /* it is being answered, or its upload has reserved memory */

    rf_buf body;
    size_t announced_bytes, received_bytes;
    rf_error body_error; /* once it is set, the body is discarded */

    struct {
        const char *name, *value;
    } headers[MAX_HEADERS];
    int n_headers;
    rf_arena arena;    /* for the headers' values */
    bool lacks_header; /* memory ran out */
    int status;        /* 0 until the handler has responded */
    struct MHD_Response *response;
    rf_buf content; /* the response's body is either this or the source */
    rf_http_source source;
    rf_str unsent;

    void (*release)(void *owner);
    void *owner;
};

rf_id rf_exchange_id(const rf_exchange *exchange)
{
    return exchange->id;
}

const char *rf_exchange_method(const rf_exchange *exchange)
{
    return exchange->method;
}

const char *rf_exchange_path(const rf_exchange *exchange)
{
    return exchange->path;
}

const char *rf_exchange_header(const rf_exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->mhd, MHD_HEADER_KIND, name);
}

const char *rf_exchange_query(const rf_exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->mhd, MHD_GET_ARGUMENT_KIND, name);
}

bool rf_exchange_body(const rf_exchange *exchange, rf_str *body, rf_error *err)
{
    if (exchange->body_error.code) {
        *err = exchange->body_error;
        return false;
    }
    *body = rf_buf_str(&exchange->body);
    return rf_buf_check(&exchange->body, err);
}

void rf_exchange_free_body(rf_exchange *exchange)
{
    rf_buf_free(&exchange->body);
    rf_exchange_shrink_reservation(exchange, RF_FOR_UPLOAD, 0);
}

static rf_socket socket_of(struct MHD_Connection *mhd)
{
    return MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

bool rf_exchange_wanted(const rf_exchange *exchange, rf_error *err)
{
    if (exchange->http->interrupted)
        return rf_fail(err, RF_ERR_CANCELLED, "the server is shutting down; try again once it is back");
    if (rf_socket_peer_has_closed(socket_of(exchange->mhd)))
        return rf_fail(err, RF_ERR_CANCELLED, "the client hung up");
    return true;
}

bool rf_exchange_is_wanted(void *exchange)
{
    return rf_exchange_wanted(exchange, &(rf_error){0});
}

static bool is_wanted(void *exchange, rf_error *err)
{
    return rf_exchange_wanted(exchange, err);
}

/* Grows a reservation to `n_bytes`. An empty one first gets the pool that suits `final_bytes`. */
static bool reserve(rf_exchange *exchange, rf_budget_use use, size_t n_bytes, size_t final_bytes, rf_error *err)
{
    rf_memory_reservation *reservation = rf_connection_reservation(exchange->connection, use);
    if (n_bytes <= reservation->n_bytes)
        return true;
    if (!reservation->n_bytes)
        reservation->pool = rf_budget_pool_for(exchange->http->budget, use, final_bytes);
    return rf_budget_grow(reservation, n_bytes - reservation->n_bytes, is_wanted, exchange, err);
}

bool rf_exchange_reserve(rf_exchange *exchange, rf_budget_use use, size_t n_bytes, rf_error *err)
{
    return reserve(exchange, use, n_bytes, n_bytes, err);
}

void rf_exchange_shrink_reservation(rf_exchange *exchange, rf_budget_use use, double share_kept)
{
    rf_memory_reservation *reservation = rf_connection_reservation(exchange->connection, use);
    rf_budget_shrink(reservation, (size_t)((double)reservation->n_bytes * share_kept));
}

void rf_exchange_hold(rf_exchange *exchange, void (*release)(void *owner), void *owner)
{
    assert(!exchange->release);
    exchange->release = release;
    exchange->owner = owner;
}

void rf_exchange_add_header(rf_exchange *exchange, const char *name, const char *value)
{
    assert(exchange->n_headers < MAX_HEADERS);
    if (!*value) /* the library refuses an empty value, and also tabs and line breaks */
        return;
    char *copy = rf_arena_alloc(&exchange->arena, strlen(value) + 1, 1, &(rf_error){0});
    if (!copy) {
        exchange->lacks_header = true;
        return;
    }
    for (size_t i = 0; value[i]; i++)
        copy[i] = (unsigned char)value[i] < ' ' ? ' ' : value[i];
    exchange->headers[exchange->n_headers].name = name;
    exchange->headers[exchange->n_headers].value = copy;
    exchange->n_headers++;
}

/* The library calls this for more of the response's body, when the client has taken the bytes before. */
static ssize_t on_send(void *context, uint64_t position, char *out, size_t capacity)
{
    (void)position;
    rf_exchange *exchange = context;
    rf_connection_pause(exchange->connection);
    if (!exchange->unsent.n && exchange->source.next)
        exchange->unsent = exchange->source.next(exchange->source.state);
    size_t n_bytes = RF_MIN(capacity, exchange->unsent.n);
    rf_connection_resume(exchange->connection, n_bytes);
    if (!n_bytes)
        return exchange->unsent.p ? MHD_CONTENT_READER_END_OF_STREAM : MHD_CONTENT_READER_END_WITH_ERROR;
    memcpy(out, exchange->unsent.p, n_bytes);
    exchange->unsent = rf_str_from(exchange->unsent, n_bytes);
    return (ssize_t)n_bytes;
}

static void create_response(rf_exchange *exchange, int status, const char *content_type, uint64_t n_bytes)
{
    assert(!exchange->status);
    exchange->status = status;
    if (content_type)
        rf_exchange_add_header(exchange, "Content-Type", content_type);
    if (!exchange->content.failure)
        exchange->response = MHD_create_response_from_callback(n_bytes, SEND_BLOCK_BYTES, on_send, exchange, NULL);
}

void rf_exchange_send(rf_exchange *exchange, int status, const char *content_type, rf_buf *content)
{
    exchange->content = *content;
    *content = (rf_buf){0};
    exchange->unsent = rf_buf_str(&exchange->content);
    create_response(exchange, status, content_type, exchange->content.n);
}

void rf_exchange_stream(rf_exchange *exchange, const char *content_type, rf_http_source source)
{
    exchange->source = source;
    create_response(exchange, MHD_HTTP_OK, content_type, MHD_SIZE_UNKNOWN);
}

static bool check_body_size(size_t n_bytes, rf_error *err)
{
    if (n_bytes > RF_HTTP_MAX_BODY_MIB * RF_MIB)
        return rf_fail(err, RF_ERR_INPUT, "the request's body is over the limit of %d MiB; send less",
                       RF_HTTP_MAX_BODY_MIB);
    return true;
}

static bool is_refused(const rf_exchange *exchange)
{
    return exchange->status || exchange->body_error.code;
}

/* An active exchange may keep its connection for as long as the server needs, so those must leave the spare ones free.
 */
static bool activate(rf_exchange *exchange)
{
    if (exchange->is_active)
        return true;
    if (++exchange->http->n_active <= RF_MAX_CONNECTIONS) {
        exchange->is_active = true;
        return true;
    }
    exchange->http->n_active--;
    rf_exchange_add_header(exchange, "Connection", "close");
    return rf_fail(&exchange->body_error, RF_ERR_BUSY, "all %d of the server's connections are busy; try again shortly",
                   RF_MAX_CONNECTIONS);
}

/* Only bytes that have arrived are reserved. While this waits for memory, TCP makes the client wait too. */
static void store_body_piece(rf_exchange *exchange, const char *bytes, size_t n_bytes)
{
    size_t total_bytes = exchange->received_bytes;
    size_t final_bytes = exchange->announced_bytes >= total_bytes ? exchange->announced_bytes : SIZE_MAX;
    bool ok = check_body_size(total_bytes, &exchange->body_error);
    if (ok && total_bytes > SMALL_BODY_BYTES)
        ok = activate(exchange) && reserve(exchange, RF_FOR_UPLOAD, total_bytes, final_bytes, &exchange->body_error);
    if (ok)
        rf_buf_append(&exchange->body, bytes, n_bytes);
    else
        rf_exchange_free_body(exchange);
}

static enum MHD_Result handle_body_piece(rf_exchange *exchange, const char *bytes, size_t n_bytes)
{
    rf_connection_pause(exchange->connection);
    exchange->received_bytes += n_bytes;
    if (!is_refused(exchange))
        store_body_piece(exchange, bytes, n_bytes);
    rf_connection_resume(exchange->connection, n_bytes);
    return exchange->received_bytes <= MAX_DISCARDED_BYTES ? MHD_YES : MHD_NO;
}

static enum MHD_Result respond(rf_exchange *exchange)
{
    rf_http *http = exchange->http;
    rf_connection_pause(exchange->connection);
    if (!is_refused(exchange))
        activate(exchange);
    if (!exchange->status)
        http->handler.on_request(http->handler.context, exchange);
    rf_exchange_free_body(exchange);
    rf_connection_await(exchange->connection, RF_AWAITING_READER);

    if (!exchange->response || exchange->lacks_header)
        return MHD_NO;
    for (int i = 0; i < exchange->n_headers; i++)
        if (!MHD_add_response_header(exchange->response, exchange->headers[i].name, exchange->headers[i].value))
            return MHD_NO;
    return MHD_queue_response(exchange->mhd, exchange->status, exchange->response);
}

static enum MHD_Result handle_headers(rf_exchange *exchange)
{
    rf_connection_await(exchange->connection, RF_AWAITING_BODY);
    const char *length = rf_exchange_header(exchange, "Content-Length");
    exchange->announced_bytes = length ? strtoull(length, NULL, 10) : 0;
    check_body_size(exchange->announced_bytes, &exchange->body_error);
    exchange->http->handler.on_headers(exchange->http->handler.context, exchange);

    bool expects_continue = rf_exchange_header(exchange, "Expect");
    if (is_refused(exchange) && (expects_continue || exchange->announced_bytes > MAX_DISCARDED_BYTES))
        return respond(exchange);
    return MHD_YES;
}

/* The library calls this once with the headers, once for each piece of the body, and once after the body. */
static enum MHD_Result on_receive(void *context, struct MHD_Connection *mhd, const char *path, const char *method,
                                  const char *version, const char *bytes, size_t *n_bytes, void **slot)
{
    (void)version;
    rf_exchange *exchange = *slot;
    if (!exchange) {
        rf_connection *connection = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
        exchange = connection ? malloc(sizeof *exchange) : NULL;
        if (!exchange)
            return MHD_NO;
        *exchange = (rf_exchange){context, mhd, connection, rf_id_new(), .method = method, .path = path};
        *slot = exchange;
        exchange->http->n_exchanges++;
        return handle_headers(exchange);
    }
    if (!*n_bytes)
        return respond(exchange);
    size_t n_received = *n_bytes;
    *n_bytes = 0; /* tells the library that all were consumed */
    return handle_body_piece(exchange, bytes, n_received);
}

static void on_completed(void *context, struct MHD_Connection *mhd, void **slot, enum MHD_RequestTerminationCode why)
{
    (void)mhd, (void)why;
    rf_http *http = context;
    rf_exchange *exchange = *slot;
    if (!exchange)
        return;
    if (exchange->source.close)
        exchange->source.close(exchange->source.state);
    if (exchange->release)
        exchange->release(exchange->owner);
    if (exchange->response)
        MHD_destroy_response(exchange->response);
    rf_buf_free(&exchange->body);
    rf_buf_free(&exchange->content);
    rf_arena_free(&exchange->arena);
    for (rf_budget_use use = 0; use < RF_N_BUDGET_USES; use++)
        rf_exchange_shrink_reservation(exchange, use, 0);
    rf_connection_await(exchange->connection, RF_AWAITING_NEXT_HEADERS);
    if (exchange->is_active)
        http->n_active--;
    free(exchange);
    *slot = NULL;
    http->n_exchanges--;
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **slot,
                          enum MHD_ConnectionNotificationCode change)
{
    rf_http *http = context;
    if (change == MHD_CONNECTION_NOTIFY_CLOSED) {
        rf_connection_remove(*slot);
        return;
    }
    *slot = rf_connection_add(http->connections, socket_of(mhd));
    if (!*slot)
        rf_socket_shut_down(socket_of(mhd));
}

rf_http *rf_http_listen(const char *host, int port, size_t budget_bytes, rf_error *err)
{
    rf_http *http = rf_alloc(1, sizeof *http, err);
    if (!http)
        return NULL;
    http->budget = rf_budget_new(budget_bytes, err);
    if (http->budget && rf_listener_open(&http->listener, host, port, err))
        return http;
    rf_budget_free(http->budget);
    free(http);
    return NULL;
}

bool rf_http_start(rf_http *http, rf_http_handler handler, rf_error *err)
{
    const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC;
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, http->listener.socket, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, LIBRARY_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, RF_STACK_BYTES, NULL},
        {MHD_OPTION_END, 0, NULL},
    };
    http->handler = handler;
    http->connections = rf_connections_new(err);
    if (!http->connections)
        return false;
    http->daemon =
        MHD_start_daemon(flags, 0, NULL, NULL, on_receive, http, MHD_OPTION_NOTIFY_COMPLETED, on_completed, http,
                         MHD_OPTION_NOTIFY_CONNECTION, on_connection, http, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    if (!http->daemon)
        return rf_fail(err, RF_ERR_IO, "cannot start the HTTP server: %s; check the limits on threads and open files",
                       strerror(errno));
    return true;
}

void rf_http_close(rf_http *http)
{
    if (!http)
        return;
    rf_http_interrupt(http);
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    else
        rf_socket_close(http->listener.socket);
    rf_connections_free(http->connections);
    rf_budget_free(http->budget);
    free(http);
}

const char *rf_http_url(const rf_http *http)
{
    return http->listener.url;
}

bool rf_http_is_loopback(const rf_http *http)
{
    return http->listener.is_loopback;
}

int rf_http_exchanges(const rf_http *http)
{
    return http->n_exchanges;
}

void rf_http_interrupt(rf_http *http)
{
    http->interrupted = true;
}
