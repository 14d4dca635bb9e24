/* sockets.h: POSIX's side of what differs from Winsock. Private to os/socket.c. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ADDRESS_OPTION = SO_REUSEADDR, SEND_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL };

/* Non-blocking and not inherited, or -1. */
static inline int open_stream_socket(int family)
{
    int fd = socket(family, SOCK_STREAM, 0);
    if (fd >= 0) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        fcntl(fd, F_SETFL, O_NONBLOCK);
    }
    return fd;
}

static inline void close_socket(int fd)
{
    close(fd);
}

static inline int socket_errno(void)
{
    return errno;
}
