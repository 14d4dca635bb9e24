#include "os/socket.h"

#include <errno.h>
#include <stdio.h>

#ifdef _WIN32
#include "os/windows/sockets.h"
#else
#include "os/posix/sockets.h"
#endif

enum { LOOPBACK_NETWORK = 127, MAX_HOST = 96, MAX_PORT = 8 };

static bool is_loopback_ipv4(struct in_addr address)
{
    return ntohl(address.s_addr) >> 24 == LOOPBACK_NETWORK;
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return is_loopback_ipv4(((const struct sockaddr_in *)address)->sin_addr);
}

static bool set_option(rf_socket socket, int level, int option, int value)
{
    return setsockopt(socket, level, option, (const char *)&value, sizeof value) == 0;
}

static bool bind_to(rf_listener *listener, const struct addrinfo *address)
{
    listener->is_loopback = is_loopback(address->ai_addr);
    listener->socket = open_stream_socket(address->ai_family);
    if (listener->socket == -1)
        return false;
    if (address->ai_family == AF_INET6) /* "::" accepts IPv4 too, whatever the system's default */
        set_option(listener->socket, IPPROTO_IPV6, IPV6_V6ONLY, false);
    return set_option(listener->socket, SOL_SOCKET, ADDRESS_OPTION, true) &&
           bind(listener->socket, address->ai_addr, address->ai_addrlen) == 0 &&
           listen(listener->socket, SOMAXCONN) == 0;
}

static bool read_url(rf_listener *listener)
{
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[MAX_HOST], port[MAX_PORT];
    if (getsockname(listener->socket, (struct sockaddr *)&address, &size) != 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    snprintf(listener->url, sizeof listener->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
    return true;
}

/* "localhost" names two addresses, and every client can reach the IPv4 one. */
static const struct addrinfo *prefer_ipv4(const struct addrinfo *addresses)
{
    for (const struct addrinfo *address = addresses; address; address = address->ai_next)
        if (address->ai_family == AF_INET)
            return address;
    return addresses;
}

bool rf_listener_open(rf_listener *listener, const char *host, int port, rf_error *err)
{
    char service[MAX_PORT];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses, wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int problem = getaddrinfo(host, service, &wanted, &addresses);
    if (problem)
        return rf_fail(err, RF_ERR_INPUT, "cannot listen on '%s': %s; give --host an address of this machine", host,
                       gai_strerror(problem));
    bool ok = bind_to(listener, prefer_ipv4(addresses)) && read_url(listener);
    problem = socket_errno();
    freeaddrinfo(addresses);
    if (ok)
        return true;
    if (listener->socket != -1)
        rf_socket_close(listener->socket);
    if (problem == EADDRINUSE)
        return rf_fail(err, RF_ERR_IO, "port %d is already in use on %s; stop what uses it, or choose another --port",
                       port, host);
    return rf_fail(err, RF_ERR_IO, "cannot listen on port %d of %s: %s; choose another --host or --port", port, host,
                   strerror(problem));
}

static int poll_now(rf_socket socket, short events)
{
    struct pollfd peer = {.fd = socket, .events = events};
    return poll(&peer, 1, 0) > 0 ? peer.revents : 0;
}

/* As recv, for one byte that stays unread. -1 if nothing has arrived. */
static int peek(rf_socket socket)
{
    char byte;
    return poll_now(socket, POLLIN) ? (int)recv(socket, &byte, 1, MSG_PEEK | SEND_FLAGS) : -1;
}

bool rf_socket_has_unread_bytes(rf_socket socket)
{
    return peek(socket) > 0;
}

bool rf_socket_peer_has_closed(rf_socket socket)
{
#ifdef POLLRDHUP /* this sees past unread bytes */
    return poll_now(socket, POLLRDHUP);
#else
    return poll_now(socket, POLLIN) & (POLLHUP | POLLERR) || peek(socket) == 0;
#endif
}

void rf_socket_try_send(rf_socket socket, rf_str bytes)
{
    send(socket, bytes.p, (int)bytes.n, SEND_FLAGS);
}

void rf_socket_shut_down(rf_socket socket)
{
    shutdown(socket, SHUT_RDWR);
}

void rf_socket_close(rf_socket socket)
{
    close_socket(socket);
}

bool rf_is_ip_address(const char *text)
{
    struct in6_addr address;
    return inet_pton(AF_INET, text, &address) == 1 || inet_pton(AF_INET6, text, &address) == 1;
}

bool rf_is_ipv4_loopback(const char *text)
{
    struct in_addr address;
    return inet_pton(AF_INET, text, &address) == 1 && is_loopback_ipv4(address);
}
