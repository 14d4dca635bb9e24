/* sockets.h: Winsock under POSIX's names. Private to os/socket.c. rf_process_set_up has started it. */
#pragma once

#include <errno.h>
#include <stdint.h>
#include <winsock2.h>
#include <ws2tcpip.h>

/* SO_REUSEADDR would let two servers share a port here, and a restart does not need it. */
enum { ADDRESS_OPTION = SO_EXCLUSIVEADDRUSE, SEND_FLAGS = 0, SHUT_RDWR = SD_BOTH };

#define poll WSAPoll

/* Non-blocking and not inherited, or -1. */
static inline intptr_t open_stream_socket(int family)
{
    SOCKET socket = WSASocketW(family, SOCK_STREAM, 0, NULL, 0, WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
    if (socket != INVALID_SOCKET)
        ioctlsocket(socket, FIONBIO, &(u_long){1});
    return (intptr_t)socket;
}

static inline void close_socket(SOCKET socket)
{
    closesocket(socket);
}

static inline int socket_errno(void)
{
    switch (WSAGetLastError()) {
    case WSAEADDRINUSE:
        return EADDRINUSE;
    case WSAEADDRNOTAVAIL:
        return EADDRNOTAVAIL;
    case WSAEACCES: /* a port that Hyper-V has reserved, for one */
        return EACCES;
    default:
        return EIO;
    }
}
