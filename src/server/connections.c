#include "server/connections.h"

#include <stdio.h>

#include "base/log.h"
#include "base/memory.h"
#include "os/thread.h"

enum { CHECK_MS = 100 };

/* A client lags by the time that it took, less the time that its bytes would take at a given rate. */
typedef enum { MIN_RATE, FAIR_RATE, N_RATES } rate;
static const double bytes_per_ms[N_RATES] = {[MIN_RATE] = 1.024, [FAIR_RATE] = 65.536}; /* 1 and 64 KiB/s */

/* How far a client may lag: always behind MIN_RATE, and behind FAIR_RATE while others need its slot or its memory.
 * A reader gets longer, because the socket's buffer hides its progress. */
static const struct {
    double always_ms, slot_needed_ms, memory_needed_ms;
} max_lag[] = {
    [RF_AWAITING_FIRST_HEADERS] = {15000, 500, INFINITY},
    [RF_AWAITING_NEXT_HEADERS] = {120000, 500, INFINITY},
    [RF_AWAITING_BODY] = {15000, 1000, 2000},
    [RF_AWAITING_READER] = {120000, 5000, 5000},
};

struct rf_connection {
    rf_connections *all;
    rf_socket socket;
    rf_memory_reservation reservations[RF_N_BUDGET_USES];

    rf_connection *next; /* this and the rest are guarded by the watchdog's lock */
    rf_connection_stage stage;
    bool is_paused, is_shut_down;
    double resumed_ms;
    double lag_ms[N_RATES]; /* up to resumed_ms */
};

struct rf_connections {
    rf_worker watchdog; /* its lock guards the rest */
    rf_connection *oldest;
    int n_open; /* not counting those that were shut down */
};

static double current_lag_ms(const rf_connection *connection, rate behind)
{
    if (connection->is_paused || connection->is_shut_down)
        return 0;
    return connection->lag_ms[behind] + rf_now_ms() - connection->resumed_ms;
}

/* The lag behind FAIR_RATE if it is over `allowed_ms`, else 0. A client whose bytes wait to be read does not lag. */
static double lag_under_load_ms(const rf_connection *connection, double allowed_ms)
{
    double lag_ms = current_lag_ms(connection, FAIR_RATE);
    if (lag_ms <= allowed_ms)
        return 0;
    bool waits_for_us = connection->stage != RF_AWAITING_READER && rf_socket_has_unread_bytes(connection->socket);
    return waits_for_us ? 0 : lag_ms;
}

/* libmicrohttpd cannot respond in the middle of a body, so this writes to the socket. The shape suits both APIs. */
static void send_timeout_response(rf_socket socket)
{
    static const char body[] = "{\"type\":\"error\",\"error\":{\"type\":\"timeout_error\",\"message\":"
                               "\"the request's body arrived too slowly; send it again, without pauses\"}}\n";
    char response[512];
    int n_bytes = snprintf(response, sizeof response,
                           "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Type: application/json\r\n"
                           "Content-Length: %zu\r\n\r\n%s",
                           strlen(body), body);
    rf_socket_try_send(socket, (rf_str){response, n_bytes});
}

static void shut_down(rf_connection *connection)
{
    if (connection->stage == RF_AWAITING_BODY)
        send_timeout_response(connection->socket);
    if (connection->stage == RF_AWAITING_READER)
        rf_log("closed a connection whose client was reading its response too slowly");
    rf_socket_shut_down(connection->socket);
    connection->is_shut_down = true;
    connection->all->n_open--;
}

static bool holds_needed_memory(const rf_connection *connection)
{
    for (rf_budget_use use = 0; use < RF_N_BUDGET_USES; use++)
        if (rf_budget_is_contended(&connection->reservations[use]))
            return true;
    return false;
}

static bool is_overdue(const rf_connection *connection)
{
    if (current_lag_ms(connection, MIN_RATE) > max_lag[connection->stage].always_ms)
        return true;
    bool is_slow = lag_under_load_ms(connection, max_lag[connection->stage].memory_needed_ms) > 0;
    return is_slow && holds_needed_memory(connection);
}

/* While there are too many connections, shuts down the one that lags most. Each that lags more than those before it
 * costs a system call, so the oldest come first. */
static void free_slots(rf_connections *all)
{
    while (all->n_open > RF_MAX_CONNECTIONS) {
        rf_connection *slowest = NULL;
        double longest_ms = 0;
        for (rf_connection *connection = all->oldest; connection; connection = connection->next) {
            double allowed_ms = fmax(max_lag[connection->stage].slot_needed_ms, longest_ms);
            double lag_ms = lag_under_load_ms(connection, allowed_ms);
            if (lag_ms > 0) {
                slowest = connection;
                longest_ms = lag_ms;
            }
        }
        if (!slowest)
            return;
        shut_down(slowest);
    }
}

static void *run_watchdog(void *context)
{
    rf_connections *all = context;
    rf_worker_lock(&all->watchdog);
    while (!all->watchdog.closing) {
        for (rf_connection *connection = all->oldest; connection; connection = connection->next)
            if (is_overdue(connection))
                shut_down(connection);
        free_slots(all);
        rf_worker_wait(&all->watchdog, all->oldest ? rf_deadline(CHECK_MS) : INFINITY);
    }
    rf_worker_unlock(&all->watchdog);
    return NULL;
}

rf_connections *rf_connections_new(rf_error *err)
{
    rf_connections *all = rf_alloc(1, sizeof *all, err);
    if (!all)
        return NULL;
    rf_worker_init(&all->watchdog);
    if (rf_worker_start(&all->watchdog, run_watchdog, all, err))
        return all;
    rf_connections_free(all);
    return NULL;
}

void rf_connections_free(rf_connections *all)
{
    if (all)
        rf_worker_close(&all->watchdog);
    free(all);
}

/* The pointer in the list that has this value: with NULL, its end. */
static rf_connection **link_to(rf_connections *all, const rf_connection *connection)
{
    rf_connection **link = &all->oldest;
    while (*link != connection)
        link = &(*link)->next;
    return link;
}

rf_connection *rf_connection_add(rf_connections *all, rf_socket socket)
{
    rf_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    rf_worker_lock(&all->watchdog);
    while (all->n_open >= RF_MAX_CONNECTIONS + RF_SPARE_CONNECTIONS) {
        rf_worker_wait(&all->watchdog, rf_deadline(CHECK_MS));
        free_slots(all);
    }
    *connection = (rf_connection){.all = all, .socket = socket, .resumed_ms = rf_now_ms()};
    *link_to(all, NULL) = connection;
    all->n_open++;
    free_slots(all);
    if (connection == all->oldest)
        rf_worker_wake(&all->watchdog);
    rf_worker_unlock(&all->watchdog);
    return connection;
}

void rf_connection_remove(rf_connection *connection)
{
    if (!connection)
        return;
    rf_connections *all = connection->all;
    rf_worker_lock(&all->watchdog);
    *link_to(all, connection) = connection->next;
    if (!connection->is_shut_down)
        all->n_open--;
    rf_worker_unlock(&all->watchdog);
    free(connection);
}

void rf_connection_await(rf_connection *connection, rf_connection_stage stage)
{
    rf_worker_lock(&connection->all->watchdog);
    connection->stage = stage;
    connection->is_paused = false;
    connection->resumed_ms = rf_now_ms();
    memset(connection->lag_ms, 0, sizeof connection->lag_ms);
    rf_worker_unlock(&connection->all->watchdog);
}

void rf_connection_pause(rf_connection *connection)
{
    rf_worker_lock(&connection->all->watchdog);
    for (rate behind = 0; behind < N_RATES; behind++)
        connection->lag_ms[behind] = current_lag_ms(connection, behind);
    connection->is_paused = true;
    rf_worker_unlock(&connection->all->watchdog);
}

void rf_connection_resume(rf_connection *connection, size_t n_bytes)
{
    rf_worker_lock(&connection->all->watchdog);
    for (rate behind = 0; behind < N_RATES; behind++)
        connection->lag_ms[behind] = fmax(connection->lag_ms[behind] - (double)n_bytes / bytes_per_ms[behind], 0);
    connection->is_paused = false;
    connection->resumed_ms = rf_now_ms();
    rf_worker_unlock(&connection->all->watchdog);
}

rf_memory_reservation *rf_connection_reservation(rf_connection *connection, rf_budget_use use)
{
    return &connection->reservations[use];
}
