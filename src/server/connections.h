/* connections.h: the open connections, and a watchdog that closes those whose clients are too slow. Any thread.
 *
 * Only time spent waiting for the client counts against it. Every stage of a request has a deadline. A much shorter one
 * applies while others need what the connection holds: its slot, or its memory. */
#pragma once

#include "os/socket.h"
#include "server/budget.h"

enum {
    RF_MAX_CONNECTIONS = 512,
    RF_SPARE_CONNECTIONS = 64, /* are accepted over that limit, while slow ones are closed to make room */
};

typedef enum {
    RF_AWAITING_FIRST_HEADERS,
    RF_AWAITING_NEXT_HEADERS, /* the connection is kept alive after a response */
    RF_AWAITING_BODY,
    RF_AWAITING_READER, /* the client has yet to read the response */
} rf_connection_stage;

typedef struct rf_connections rf_connections;
typedef struct rf_connection rf_connection;

/* Starts the watchdog. On failure: NULL, with `err` set. */
rf_connections *rf_connections_new(rf_error *err);
void rf_connections_free(rf_connections *connections); /* after all are removed; accepts NULL */

/* Watches a new socket. The watchdog may shut it down, but never closes it. NULL if memory runs out.
 * It waits while even the spare slots are taken, so further clients wait in the kernel's queue, in order. */
rf_connection *rf_connection_add(rf_connections *connections, rf_socket socket);
void rf_connection_remove(rf_connection *connection); /* before the socket is closed; accepts NULL */

/* Starts a stage, with a fresh deadline. */
void rf_connection_await(rf_connection *connection, rf_connection_stage stage);

/* Stops the clock while the server works, and restarts it. `n_bytes` were transferred, which earns the client time. */
void rf_connection_pause(rf_connection *connection);
void rf_connection_resume(rf_connection *connection, size_t n_bytes);

/* The memory that its current request has reserved for one use. */
rf_memory_reservation *rf_connection_reservation(rf_connection *connection, rf_budget_use use);
