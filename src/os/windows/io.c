/* io.c: a descriptor is the C library's, and holds a handle that the system's own calls use. */
#include "os/io.h"

#include <errno.h>
#include <fcntl.h>
#include <io.h>

#include "base/macros.h"
#include "os/clock.h"
#include "os/file.h"
#include "os/windows/win32.h"

#include <winioctl.h>

static HANDLE handle_of(int fd)
{
    return (HANDLE)_get_osfhandle(fd);
}

static DWORD disposition_of(unsigned flags)
{
    if (flags & RF_OPEN_NEW)
        return CREATE_NEW;
    if (flags & RF_OPEN_CREATE)
        return flags & RF_OPEN_EMPTY ? CREATE_ALWAYS : OPEN_ALWAYS;
    return flags & RF_OPEN_EMPTY ? TRUNCATE_EXISTING : OPEN_EXISTING;
}

static DWORD access_of(unsigned flags)
{
    DWORD access = flags & RF_OPEN_READ ? FILE_GENERIC_READ : FILE_READ_ATTRIBUTES;
    if (flags & RF_OPEN_APPEND)
        return access | (FILE_GENERIC_WRITE & ~FILE_WRITE_DATA);
    return flags & RF_OPEN_WRITE ? access | GENERIC_WRITE : access;
}

int rf_io_open(const char *path, unsigned flags)
{
    rf_wide_path wide;
    rf_file_info info;
    SECURITY_ATTRIBUTES *security = flags & RF_OPEN_PRIVATE ? rf_private_access() : NULL;
    if ((flags & RF_OPEN_PRIVATE && !security) || !rf_wide_path_of(&wide, path))
        return -1;
    if (flags & RF_OPEN_NO_LINK && rf_fs_own_info(path, &info) && info.kind == RF_FILE_LINK) {
        errno = ELOOP;
        return -1;
    }
    HANDLE file = CreateFileW(wide.text, access_of(flags), RF_SHARE_ALL, security, disposition_of(flags),
                              FILE_ATTRIBUTE_NORMAL, NULL);
    if (file == INVALID_HANDLE_VALUE) {
        rf_win32_fail();
        int error = errno;
        errno = rf_is_folder(path) ? EISDIR : error;
        return -1;
    }
    int fd = _open_osfhandle((intptr_t)file, _O_BINARY | _O_NOINHERIT);
    if (fd < 0)
        CloseHandle(file);
    return fd;
}

bool rf_io_close(int fd)
{
    return _close(fd) == 0;
}

FILE *rf_io_stream(int fd)
{
    return _fdopen(fd, "wb");
}

int64_t rf_io_read(int fd, void *bytes, size_t n_bytes)
{
    DWORD n = 0;
    if (ReadFile(handle_of(fd), bytes, (DWORD)RF_MIN(n_bytes, RF_GIB), &n, NULL) || GetLastError() == ERROR_BROKEN_PIPE)
        return n;
    rf_win32_fail();
    return -1;
}

static int64_t write_from(int fd, const void *bytes, size_t n_bytes, OVERLAPPED *position)
{
    DWORD n;
    if (WriteFile(handle_of(fd), bytes, (DWORD)RF_MIN(n_bytes, RF_GIB), &n, position))
        return n;
    rf_win32_fail();
    return -1;
}

static OVERLAPPED position_at(uint64_t offset)
{
    return (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
}

int64_t rf_io_write(int fd, const void *bytes, size_t n_bytes)
{
    return write_from(fd, bytes, n_bytes, NULL);
}

int64_t rf_io_write_at(int fd, const void *bytes, size_t n_bytes, uint64_t offset)
{
    OVERLAPPED position = position_at(offset);
    return write_from(fd, bytes, n_bytes, &position);
}

int64_t rf_io_position(int fd)
{
    return _lseeki64(fd, 0, SEEK_CUR);
}

bool rf_io_info(int fd, rf_file_info *info)
{
    return rf_handle_info(handle_of(fd), info);
}

bool rf_io_resize(int fd, uint64_t n_bytes)
{
    HANDLE file = handle_of(fd);
    LARGE_INTEGER size;
    if (GetFileSizeEx(file, &size) && (uint64_t)size.QuadPart < n_bytes)
        DeviceIoControl(file, FSCTL_SET_SPARSE, NULL, 0, NULL, 0, &(DWORD){0}, NULL);
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = (LONGLONG)n_bytes};
    return SetFileInformationByHandle(file, FileEndOfFileInfo, &end, sizeof end) || rf_win32_fail();
}

bool rf_io_sync(int fd)
{
    return FlushFileBuffers(handle_of(fd)) || rf_win32_fail();
}

bool rf_io_set_mode(int fd, unsigned mode)
{
    (void)fd, (void)mode;
    return true;
}

/* A locked byte cannot be read, so it lies far past any content. But in the empty NAME.lock files that riffle shares
 * with huggingface_hub it is the first byte, which is the one that Python's filelock takes. */
bool rf_io_lock(int fd, const char *path, bool wait)
{
    OVERLAPPED position = position_at(rf_str_ends(rf_cstr(path), ".lock") ? 0 : (uint64_t)1 << 62);
    DWORD flags = LOCKFILE_EXCLUSIVE_LOCK | (wait ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
    return LockFileEx(handle_of(fd), flags, 0, 1, 0, &position) || rf_win32_fail();
}

const void *rf_io_map(int fd, size_t n_bytes)
{
    HANDLE section = CreateFileMappingW(handle_of(fd), NULL, PAGE_READONLY, 0, 0, NULL);
    const void *bytes = section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, n_bytes) : NULL;
    if (!bytes)
        rf_win32_fail();
    if (section)
        CloseHandle(section);
    return bytes;
}

void rf_io_unmap(const void *bytes, size_t n_bytes)
{
    (void)n_bytes;
    UnmapViewOfFile(bytes);
}

/* _isatty would say yes to NUL too. */
bool rf_io_is_terminal(int fd)
{
    return GetConsoleMode(handle_of(fd), &(DWORD){0});
}

rf_input_state rf_io_await_input(int fd, int timeout_ms)
{
    enum { POLL_MS = 20 };
    rf_file_info info;
    if (rf_io_info(fd, &info) && info.kind == RF_FILE_REGULAR)
        return rf_io_position(fd) < info.n_bytes ? RF_INPUT_READY : RF_INPUT_ENDED;
    for (double start_ms = rf_now_ms(); timeout_ms < 0 || rf_now_ms() - start_ms < timeout_ms; Sleep(POLL_MS)) {
        DWORD n_bytes;
        if (!PeekNamedPipe(handle_of(fd), NULL, 0, NULL, &n_bytes, NULL))
            return RF_INPUT_ENDED;
        if (n_bytes)
            return RF_INPUT_READY;
    }
    return RF_INPUT_LATE;
}

void rf_io_allow_many(int n_files)
{
    (void)n_files; /* sockets have no such limit */
}
