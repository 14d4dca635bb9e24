/* fs.h: the file system, by path. Paths are UTF-8 on every system.
 *
 * These are thin wrappers of system calls: on failure they return false and set errno. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { RF_MAX_PATH = 4096 };

typedef struct {
    char text[RF_MAX_PATH];
} rf_path;

typedef enum { RF_FILE_REGULAR, RF_FILE_FOLDER, RF_FILE_LINK, RF_FILE_SPECIAL } rf_file_kind;

typedef struct {
    uint64_t device, inode;
} rf_file_id;

typedef struct {
    rf_file_kind kind;
    rf_file_id id;
    int64_t n_bytes;
    int64_t modified_s, modified_ns; /* Unix time, and the nanoseconds after it */
    unsigned mode;                   /* permission bits; 0 on Windows */
} rf_file_info;

static inline bool rf_is_same_file(rf_file_id a, rf_file_id b)
{
    return a.device == b.device && a.inode == b.inode;
}

bool rf_fs_info(const char *path, rf_file_info *info);     /* follows symbolic links */
bool rf_fs_own_info(const char *path, rf_file_info *info); /* describes a link itself */
bool rf_fs_is_readable(const char *path);                  /* a folder must allow entering too */
bool rf_fs_is_private_folder(const char *path);            /* as made with the mode 0700 */

/* The absolute path without links. Its separators are forward slashes on every system. */
bool rf_fs_real_path(const char *path, rf_path *real);
bool rf_fs_read_link(const char *path, rf_path *target);

/* The size of the file system that has the folder `path`, and how much of it this user may still fill. */
bool rf_fs_space(const char *path, uint64_t *total_bytes, uint64_t *free_bytes);

/* Calls `visit` with each name in the folder but "." and "..", in no order. If it returns false, so does this. */
bool rf_fs_each_name(const char *folder, bool (*visit)(void *context, const char *name), void *context);

/* On Windows, a mode that gives others nothing becomes an access list for this user alone. */
bool rf_fs_make_folder(const char *path, unsigned mode);

/* Makes a symbolic link to a file. Many file systems cannot, and Windows can only in Developer Mode. */
bool rf_fs_make_link(const char *target, const char *path);

/* Both work on files that are open. A rename replaces the file at `to`. */
bool rf_fs_rename(const char *from, const char *to);
bool rf_fs_delete(const char *path);
bool rf_fs_delete_folder(const char *path); /* if it is empty */

bool rf_fs_set_modified(const char *path, int64_t unix_ms); /* does not follow a link */
bool rf_fs_set_mode(const char *path, unsigned mode);       /* does nothing on Windows */
