/* io.h: open files, by descriptor. Bytes pass unchanged, and other programs do not inherit the descriptors.
 *
 * These are thin wrappers of system calls: on failure they return false or -1, and set errno. */
#pragma once

#include <stddef.h>
#include <stdio.h>

#include "os/fs.h"

enum { RF_STDIN, RF_STDOUT, RF_STDERR };

enum {
    RF_OPEN_READ = 1 << 0,
    RF_OPEN_WRITE = 1 << 1,
    RF_OPEN_APPEND = 1 << 2,  /* each write goes to the end */
    RF_OPEN_CREATE = 1 << 3,  /* if it does not exist */
    RF_OPEN_NEW = 1 << 4,     /* creates it, or fails with EEXIST */
    RF_OPEN_EMPTY = 1 << 5,   /* discards its content */
    RF_OPEN_PRIVATE = 1 << 6, /* if it is created, only this user can read it */
    RF_OPEN_NO_LINK = 1 << 7, /* fails if the path is a symbolic link */
    RF_OPEN_NO_WAIT = 1 << 8, /* does not wait for the other end of a named pipe */
};

int rf_io_open(const char *path, unsigned flags);
bool rf_io_close(int fd);

/* A buffered stream for writing, which then owns the descriptor. NULL on failure. */
FILE *rf_io_stream(int fd);

/* These return the number of bytes moved, which may be fewer than asked. */
int64_t rf_io_read(int fd, void *bytes, size_t n_bytes);
int64_t rf_io_write(int fd, const void *bytes, size_t n_bytes);
int64_t rf_io_write_at(int fd, const void *bytes, size_t n_bytes, uint64_t offset);

int64_t rf_io_position(int fd);
bool rf_io_info(int fd, rf_file_info *info);
bool rf_io_resize(int fd, uint64_t n_bytes); /* what is added takes no space, where the file system allows */
bool rf_io_sync(int fd);
bool rf_io_set_mode(int fd, unsigned mode); /* does nothing on Windows */

/* Takes an exclusive lock, which only other lockers notice, until the file is closed. `path` is the file's.
 * EWOULDBLOCK means that `wait` is false and the lock is taken. */
bool rf_io_lock(int fd, const char *path, bool wait);

/* A read-only view of the file's first `n_bytes`, which outlives the descriptor. NULL on failure. */
const void *rf_io_map(int fd, size_t n_bytes);
void rf_io_unmap(const void *bytes, size_t n_bytes);

bool rf_io_is_terminal(int fd);

/* Waits for a pipe or a file to have bytes, or to end. A negative timeout means none. */
typedef enum { RF_INPUT_READY, RF_INPUT_ENDED, RF_INPUT_LATE } rf_input_state;
rf_input_state rf_io_await_input(int fd, int timeout_ms);

/* Raises the limit on open files towards `n_files`, as far as the system allows. */
void rf_io_allow_many(int n_files);
