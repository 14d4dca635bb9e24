/* socket.h: the server's listening socket, and the little that riffle does to a connection by itself. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

typedef intptr_t rf_socket; /* a descriptor, or a SOCKET of Windows */

typedef struct {
    rf_socket socket; /* non-blocking; the caller closes it */
    bool is_loopback;
    char url[128];
} rf_listener;

/* Port 0 picks a free port. */
bool rf_listener_open(rf_listener *listener, const char *host, int port, rf_error *err);

/* None of these waits, given a non-blocking socket. */
bool rf_socket_has_unread_bytes(rf_socket socket);
bool rf_socket_peer_has_closed(rf_socket socket);
void rf_socket_try_send(rf_socket socket, rf_str bytes);
void rf_socket_shut_down(rf_socket socket);
void rf_socket_close(rf_socket socket);

bool rf_is_ip_address(const char *text); /* IPv4 or IPv6, without brackets */
bool rf_is_ipv4_loopback(const char *text);
