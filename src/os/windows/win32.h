/* win32.h: what the files for Windows share. Private to os/windows/. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "base/buf.h"
#include "os/fs.h"

/* Every file is opened so that others can read, write, rename and delete it, as on POSIX. */
enum { RF_SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

/* Sets errno from GetLastError, and returns false. */
bool rf_win32_fail(void);

/* UTF-16 for UTF-8 text, which may contain NULs, followed by a NUL. Free it. NULL on failure. */
wchar_t *rf_wide_new(rf_str text);
void rf_buf_put_wide(rf_buf *out, const wchar_t *text, size_t n_units);

typedef struct {
    wchar_t text[RF_MAX_PATH + 8];
} rf_wide_path;

/* The absolute path, in a form that may be longer than 260 characters. On failure it sets errno. */
bool rf_wide_path_of(rf_wide_path *wide, const char *path);

/* Access for this user and the system alone, which what a folder holds inherits. On failure: NULL, with errno set. */
SECURITY_ATTRIBUTES *rf_private_access(void);

bool rf_handle_info(HANDLE file, rf_file_info *info); /* on failure it sets errno */

#define RF_UNIX_EPOCH_TICKS 116444736000000000LL /* a FILETIME counts 100 ns from 1601 */
enum { RF_TICKS_PER_S = 10000000 };
