#include "os/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "os/env.h"
#include "os/io.h"
#include "os/random.h"

#ifdef _WIN32
#define SEPARATORS "/\\"
#define HAS_DRIVES true
#else
#define SEPARATORS "/"
#define HAS_DRIVES false
#endif

static const char *remedy_for(int error)
{
    switch (error) {
    case ENOSPC:
#ifdef EDQUOT
    case EDQUOT:
#endif
        return "free some disk space";
    case EFBIG:
        return "raise the limit on a file's size, or use another disk";
    case EMFILE:
    case ENFILE:
        return "raise the limit on open files";
    case ENOMEM:
        return "close other programs, or raise the limit on memory";
    case EISDIR:
        return "name a file inside it";
    default:
        return "check the path and its permissions";
    }
}

static bool fail_errno(rf_error *err, const char *action, const char *path)
{
    int error = errno;
    rf_status code = error == ENOMEM ? RF_ERR_MEMORY : RF_ERR_IO;
    return rf_fail(err, code, "cannot %s %s: %s; %s", action, path, strerror(error), remedy_for(error));
}

bool rf_path_format(rf_path *path, rf_error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int n = vsnprintf(path->text, sizeof path->text, format, args);
    va_end(args);
    if (n < 0 || (size_t)n >= sizeof path->text)
        return rf_fail(err, RF_ERR_INPUT, "the path %.80s... is too long; use a shorter one", path->text);
    return true;
}

bool rf_is_path_separator(char c)
{
    return c && strchr(SEPARATORS, c);
}

const char *rf_path_name(const char *path)
{
    const char *name = path + strlen(path);
    while (name > path && !rf_is_path_separator(name[-1]))
        name--;
    return name;
}

bool rf_path_is_absolute(const char *path)
{
    return rf_is_path_separator(path[0]) || (HAS_DRIVES && path[0] && path[1] == ':');
}

bool rf_path_exists(const char *path)
{
    rf_file_info info;
    return rf_fs_info(path, &info);
}

bool rf_is_file(const char *path)
{
    rf_file_info info;
    return rf_fs_info(path, &info) && info.kind == RF_FILE_REGULAR;
}

bool rf_is_folder(const char *path)
{
    rf_file_info info;
    return rf_fs_info(path, &info) && info.kind == RF_FILE_FOLDER;
}

/* Parents are looked at only when they are missing: the start of a path need not be a folder, as in //SERVER/SHARE. */
static bool make_with_parents(char *path, unsigned mode, rf_error *err)
{
    if (!*path || rf_is_folder(path))
        return true;
    size_t n_parent = rf_path_name(path) - path;
    if (n_parent) {
        char separator = path[n_parent - 1];
        path[n_parent - 1] = '\0';
        if (!make_with_parents(path, mode, err))
            return false;
        path[n_parent - 1] = separator;
    }
    if (rf_fs_make_folder(path, mode) || (errno == EEXIST && rf_is_folder(path))) /* another process may have made it */
        return true;
    return fail_errno(err, "create the folder", path);
}

bool rf_folder_make(const char *path, unsigned mode, rf_error *err)
{
    rf_path copy;
    return rf_path_format(&copy, err, "%s", path) && make_with_parents(copy.text, mode, err);
}

bool rf_folder_make_temporary(rf_path *folder, rf_error *err)
{
    if (!rf_path_format(folder, err, "%s/riffle-%016" PRIx64, rf_temporary_folder(), rf_system_random()))
        return false;
    return rf_fs_make_folder(folder->text, 0700) || fail_errno(err, "create the temporary folder", folder->text);
}

bool rf_file_read(const char *path, rf_buf *out, rf_error *err)
{
    bool piped = strcmp(path, "-") == 0;
    const char *name = piped ? "standard input" : path;
    int fd = piped ? RF_STDIN : rf_io_open(path, RF_OPEN_READ);
    if (fd < 0)
        return fail_errno(err, "read", name);
    char chunk[1 << 16];
    int64_t n = 0;
    while (!out->failure && (n = rf_io_read(fd, chunk, sizeof chunk)) > 0)
        rf_buf_append(out, chunk, n);
    bool ok = true;
    if (n < 0)
        ok = fail_errno(err, "read", name);
    else if (!rf_buf_check(out, err))
        ok = rf_fail_in(err, "%s", name);
    if (!piped)
        rf_io_close(fd);
    return ok;
}

bool rf_file_write_all(int fd, rf_str bytes)
{
    while (bytes.n) {
        int64_t n = rf_io_write(fd, bytes.p, bytes.n);
        if (n < 0 && errno != EINTR)
            return false;
        bytes = rf_str_from(bytes, n < 0 ? 0 : n);
    }
    return true;
}

bool rf_file_replace(const char *path, const rf_str *parts, size_t n_parts, rf_error *err)
{
    rf_path temporary;
    int fd;
    do {
        if (!rf_path_format(&temporary, err, "%s.tmp-%06x", path, (unsigned)rf_system_random() & 0xffffff))
            return false;
        fd = rf_io_open(temporary.text, RF_OPEN_WRITE | RF_OPEN_NEW | RF_OPEN_PRIVATE);
    } while (fd < 0 && errno == EEXIST);
    if (fd < 0)
        return fail_errno(err, "write", path);
    bool ok = true;
    for (size_t i = 0; ok && i < n_parts; i++)
        ok = rf_file_write_all(fd, parts[i]);
    ok = ok && rf_io_sync(fd) && rf_fs_rename(temporary.text, path);
    if (!ok) {
        fail_errno(err, "write", path);
        rf_fs_delete(temporary.text);
    }
    rf_io_close(fd);
    return ok;
}

static bool map_open_file(int fd, const char *path, rf_mapping *mapping, rf_error *err)
{
    rf_file_info info;
    if (!rf_io_info(fd, &info))
        return fail_errno(err, "open", path);
    if (info.kind != RF_FILE_REGULAR)
        return rf_fail(err, RF_ERR_INPUT, "%s is not a regular file; check the path", path);
    const void *bytes = info.n_bytes > 0 ? rf_io_map(fd, info.n_bytes) : NULL;
    if (info.n_bytes > 0 && !bytes)
        return fail_errno(err, "map", path);
    *mapping = (rf_mapping){bytes, info.n_bytes, info.modified_s * 1000000000 + info.modified_ns, info.id};
    return true;
}

bool rf_file_map(const char *path, rf_mapping *mapping, rf_error *err)
{
    *mapping = (rf_mapping){0};
    int fd = rf_io_open(path, RF_OPEN_READ | RF_OPEN_NO_WAIT);
    if (fd < 0)
        return fail_errno(err, "open", path);
    bool ok = map_open_file(fd, path, mapping, err);
    rf_io_close(fd);
    return ok;
}

void rf_file_unmap(rf_mapping *mapping)
{
    if (mapping->bytes)
        rf_io_unmap(mapping->bytes, mapping->n_bytes);
    *mapping = (rf_mapping){0};
}

bool rf_file_is_mapped(const char *path, const rf_mapping *mapping)
{
    rf_file_info info;
    return rf_fs_info(path, &info) && rf_is_same_file(info.id, mapping->id);
}
