#include "os/fs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "os/posix/info.h"

#ifdef __APPLE__
#include <sys/mount.h>
#define st_mtim st_mtimespec
#endif

_Static_assert(PATH_MAX <= RF_MAX_PATH, "realpath writes up to PATH_MAX bytes");

static rf_file_kind kind_of(mode_t mode)
{
    if (S_ISREG(mode))
        return RF_FILE_REGULAR;
    if (S_ISDIR(mode))
        return RF_FILE_FOLDER;
    return S_ISLNK(mode) ? RF_FILE_LINK : RF_FILE_SPECIAL;
}

rf_file_info rf_file_info_of(const struct stat *status)
{
    return (rf_file_info){
        .kind = kind_of(status->st_mode),
        .id = {status->st_dev, status->st_ino},
        .n_bytes = status->st_size,
        .modified_s = status->st_mtim.tv_sec,
        .modified_ns = status->st_mtim.tv_nsec,
        .mode = status->st_mode & 0777,
    };
}

static bool describe(const char *path, int flags, rf_file_info *info)
{
    struct stat status;
    if (fstatat(AT_FDCWD, path, &status, flags) != 0)
        return false;
    *info = rf_file_info_of(&status);
    return true;
}

bool rf_fs_info(const char *path, rf_file_info *info)
{
    return describe(path, 0, info);
}

bool rf_fs_own_info(const char *path, rf_file_info *info)
{
    return describe(path, AT_SYMLINK_NOFOLLOW, info);
}

bool rf_fs_is_readable(const char *path)
{
    rf_file_info info;
    return rf_fs_info(path, &info) && access(path, info.kind == RF_FILE_FOLDER ? R_OK | X_OK : R_OK) == 0;
}

bool rf_fs_is_private_folder(const char *path)
{
    rf_file_info info;
    return rf_fs_own_info(path, &info) && info.kind == RF_FILE_FOLDER && info.mode == 0700;
}

bool rf_fs_real_path(const char *path, rf_path *real)
{
    return realpath(path, real->text) != NULL;
}

bool rf_fs_read_link(const char *path, rf_path *target)
{
    ssize_t n = readlink(path, target->text, sizeof target->text - 1);
    target->text[n > 0 ? n : 0] = '\0';
    return n >= 0;
}

bool rf_fs_space(const char *path, uint64_t *total_bytes, uint64_t *free_bytes)
{
#ifdef __APPLE__ /* its statvfs counts blocks in 32 bits */
    struct statfs space;
    uint64_t block_bytes = statfs(path, &space) == 0 ? space.f_bsize : 0;
#else
    struct statvfs space;
    uint64_t block_bytes = statvfs(path, &space) == 0 ? space.f_frsize : 0;
#endif
    if (!block_bytes)
        return false;
    *total_bytes = space.f_blocks * block_bytes;
    *free_bytes = space.f_bavail * block_bytes;
    return true;
}

bool rf_fs_each_name(const char *folder, bool (*visit)(void *context, const char *name), void *context)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    bool ok = true;
    while (ok) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry) {
            ok = errno == 0;
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            ok = visit(context, entry->d_name);
    }
    int error = errno;
    closedir(listing);
    errno = error;
    return ok;
}

bool rf_fs_make_folder(const char *path, unsigned mode)
{
    return mkdir(path, mode) == 0;
}

bool rf_fs_make_link(const char *target, const char *path)
{
    return symlink(target, path) == 0;
}

bool rf_fs_rename(const char *from, const char *to)
{
    return rename(from, to) == 0;
}

bool rf_fs_delete(const char *path)
{
    return unlink(path) == 0;
}

bool rf_fs_delete_folder(const char *path)
{
    return rmdir(path) == 0;
}

bool rf_fs_set_modified(const char *path, int64_t unix_ms)
{
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {unix_ms / 1000, unix_ms % 1000 * 1000000}};
    return utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) == 0;
}

bool rf_fs_set_mode(const char *path, unsigned mode)
{
    return chmod(path, mode) == 0;
}
