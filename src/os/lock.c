#include "os/lock.h"

#include <errno.h>

static bool is_still_at(int fd, const char *path)
{
    rf_file_info opened, named;
    if (!rf_io_info(fd, &opened) || !rf_fs_info(path, &named))
        return errno != ENOENT;
    return rf_is_same_file(opened.id, named.id);
}

int rf_lock_open(const char *path, unsigned access, bool wait)
{
    for (;;) {
        int fd = rf_io_open(path, access | RF_OPEN_CREATE | RF_OPEN_NO_LINK);
        if (fd < 0)
            return -1;
        int failure = rf_io_lock(fd, path, wait) ? 0 : errno;
        if (failure != EWOULDBLOCK && failure != EINTR && is_still_at(fd, path))
            return fd;
        rf_io_close(fd);
        errno = failure;
        if (failure == EWOULDBLOCK)
            return -1;
    }
}
