#include "os/io.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/macros.h"
#include "os/posix/info.h"

#define MAX_TRANSFER_BYTES RF_GIB /* macOS refuses a read or a write of 2 GiB */

int rf_io_open(const char *path, unsigned flags)
{
    static const struct {
        unsigned ours;
        int theirs;
    } meanings[] = {
        {RF_OPEN_APPEND, O_APPEND}, {RF_OPEN_CREATE, O_CREAT},     {RF_OPEN_NEW, O_CREAT | O_EXCL},
        {RF_OPEN_EMPTY, O_TRUNC},   {RF_OPEN_NO_LINK, O_NOFOLLOW}, {RF_OPEN_NO_WAIT, O_NONBLOCK},
    };
    int system_flags = O_RDONLY;
    if (flags & RF_OPEN_WRITE)
        system_flags = flags & RF_OPEN_READ ? O_RDWR : O_WRONLY;
    for (size_t i = 0; i < RF_COUNT(meanings); i++)
        if (flags & meanings[i].ours)
            system_flags |= meanings[i].theirs;
    return open(path, system_flags | O_CLOEXEC, flags & RF_OPEN_PRIVATE ? 0600 : 0666);
}

bool rf_io_close(int fd)
{
    return close(fd) == 0;
}

FILE *rf_io_stream(int fd)
{
    return fdopen(fd, "wb");
}

int64_t rf_io_read(int fd, void *bytes, size_t n_bytes)
{
    return read(fd, bytes, RF_MIN(n_bytes, MAX_TRANSFER_BYTES));
}

int64_t rf_io_write(int fd, const void *bytes, size_t n_bytes)
{
    return write(fd, bytes, RF_MIN(n_bytes, MAX_TRANSFER_BYTES));
}

int64_t rf_io_write_at(int fd, const void *bytes, size_t n_bytes, uint64_t offset)
{
    return pwrite(fd, bytes, RF_MIN(n_bytes, MAX_TRANSFER_BYTES), (off_t)offset);
}

int64_t rf_io_position(int fd)
{
    return lseek(fd, 0, SEEK_CUR);
}

bool rf_io_info(int fd, rf_file_info *info)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return false;
    *info = rf_file_info_of(&status);
    return true;
}

bool rf_io_resize(int fd, uint64_t n_bytes)
{
    return ftruncate(fd, (off_t)n_bytes) == 0;
}

bool rf_io_sync(int fd)
{
    return fsync(fd) == 0;
}

bool rf_io_set_mode(int fd, unsigned mode)
{
    return fchmod(fd, mode) == 0;
}

bool rf_io_lock(int fd, const char *path, bool wait)
{
    (void)path;
    return flock(fd, wait ? LOCK_EX : LOCK_EX | LOCK_NB) == 0;
}

const void *rf_io_map(int fd, size_t n_bytes)
{
    void *bytes = mmap(NULL, n_bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    return bytes == MAP_FAILED ? NULL : bytes;
}

void rf_io_unmap(const void *bytes, size_t n_bytes)
{
    munmap((void *)bytes, n_bytes);
}

bool rf_io_is_terminal(int fd)
{
    return isatty(fd);
}

rf_input_state rf_io_await_input(int fd, int timeout_ms)
{
    if (poll(&(struct pollfd){fd, .events = POLLIN}, 1, timeout_ms) == 0)
        return RF_INPUT_LATE;
    int n_bytes;
    return ioctl(fd, FIONREAD, &n_bytes) == 0 && n_bytes > 0 ? RF_INPUT_READY : RF_INPUT_ENDED;
}

void rf_io_allow_many(int n_files)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = RF_MAX(limit.rlim_cur, RF_MIN(limit.rlim_max, (rlim_t)n_files));
    setrlimit(RLIMIT_NOFILE, &limit);
}
