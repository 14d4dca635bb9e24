#include "model/tools/output_file.h"

#include <errno.h>

#include "os/lock.h"

enum { MAX_LINKS = 40 };

static bool fail_errno(const char *path, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "cannot write %s: %s; check the folder, its permissions and its free space", path,
                   strerror(errno));
}

/* The last link may lead to a file that does not exist yet. */
static bool follow_links(rf_path *real, const char *path, rf_error *err)
{
    bool ok = rf_path_format(real, err, "%s", path);
    for (int n_links = 0; ok && n_links < MAX_LINKS; n_links++) {
        rf_path link = *real, target;
        if (!rf_fs_read_link(link.text, &target))
            return true;
        if (strstr(target.text, "blobs/")) /* a blob's name is the hash of its content */
            return rf_fail(err, RF_ERR_INPUT, "%s is a link into a cache of downloads; write to another name", path);
        int n_folder = rf_path_is_absolute(target.text) ? 0 : (int)(rf_path_name(link.text) - link.text);
        ok = rf_path_format(real, err, "%.*s%s", n_folder, link.text, target.text);
    }
    errno = ELOOP;
    return ok && fail_errno(path, err);
}

/* A single GGUF may be converted in place, but one file of a larger model must not be overwritten. */
static bool check_not_source(const rf_output_file *output, const rf_checkpoint *source, rf_error *err)
{
    bool is_one_file = source->tensor_file.files.n == 1 && !rf_is_folder(source->path.text);
    for (size_t i = 0; i < source->tensor_file.files.n; i++) {
        const rf_mapping *file = &source->tensor_file.files.items[i];
        if (rf_file_is_mapped(output->temporary.text, file) ||
            (!is_one_file && rf_file_is_mapped(output->path.text, file)))
            return rf_fail(err, RF_ERR_INPUT,
                           "writing %s would destroy the model that is being converted; use another name",
                           output->path.text);
    }
    return true;
}

static bool begins_as_gguf(const char *path)
{
    char magic[4];
    int fd = rf_io_open(path, RF_OPEN_READ);
    bool is_gguf =
        fd >= 0 && rf_io_read(fd, magic, sizeof magic) == sizeof magic && memcmp(magic, "GGUF", sizeof magic) == 0;
    if (fd >= 0)
        rf_io_close(fd);
    return is_gguf;
}

static bool may_replace(const char *path, const rf_file_info *old, rf_error *err)
{
    if (old->kind != RF_FILE_REGULAR)
        return rf_fail(err, RF_ERR_INPUT, "%s is not a regular file; name the file to write, such as model.gguf", path);
    if (!old->n_bytes || rf_str_ends(rf_cstr(path), ".gguf") || begins_as_gguf(path))
        return true;
    return rf_fail(err, RF_ERR_INPUT, "%s exists and is not a GGUF; remove it, or write to another name", path);
}

bool rf_output_open(rf_output_file *output, const char *path, const rf_checkpoint *source, rf_error *err)
{
    rf_file_info old;
    bool exists = rf_fs_info(path, &old);
    if ((exists && !may_replace(path, &old, err)) || !follow_links(&output->path, path, err) ||
        !rf_path_format(&output->temporary, err, "%s.incomplete", output->path.text) ||
        !check_not_source(output, source, err))
        return false;
    int fd = rf_lock_open(output->temporary.text, RF_OPEN_WRITE, false);
    if (fd < 0 && errno == EWOULDBLOCK)
        return rf_fail(err, RF_ERR_BUSY, "another riffle is writing %s; wait for it, or choose another name", path);
    if (fd < 0)
        return fail_errno(path, err);
    if (exists)
        rf_io_set_mode(fd, old.mode | 0200);
    output->file = rf_io_resize(fd, 0) ? rf_io_stream(fd) : NULL;
    if (output->file)
        return true;
    fail_errno(path, err);
    rf_fs_delete(output->temporary.text);
    rf_io_close(fd);
    return false;
}

bool rf_output_write(rf_output_file *output, const void *bytes, size_t n_bytes, rf_error *err)
{
    if (fwrite(bytes, 1, n_bytes, output->file) != n_bytes)
        return fail_errno(output->path.text, err);
    return true;
}

static bool flush_and_rename(rf_output_file *output, rf_error *err)
{
    if (fflush(output->file) || !rf_io_sync(fileno(output->file)) ||
        !rf_fs_rename(output->temporary.text, output->path.text))
        return fail_errno(output->path.text, err);
    return true;
}

bool rf_output_close(rf_output_file *output, bool is_whole, rf_error *err)
{
    bool ok = is_whole && flush_and_rename(output, err);
    if (!ok)
        rf_fs_delete(output->temporary.text);
    fclose(output->file);
    return ok;
}
