#include "cache/folder.h"

#include <ctype.h>
#include <errno.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/wildcard.h"
#include "os/folder.h"
#include "os/io.h"

#define HEX_4 "[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
#define HEX_16 HEX_4 HEX_4 HEX_4 HEX_4
#define TEMPORARY_SUFFIX ".tmp-??????" /* as rf_file_replace names a file until it is complete */

#define BLOCK_NAME HEX_16 "-" HEX_16 HEX_16 "-[0-9]" /* and any further digits */
#define SELECTION_NAME HEX_16 ".json"

/* Every version of a format keeps to these patterns, so that any release can evict any other's files. */
static const struct {
    const char *folder;
    const char *name;  /* a shell pattern */
    const char *start; /* a shell pattern for the first bytes */
} kinds[RF_N_STORED_KINDS] = {
    [RF_STORED_PAGE] = {"pages", BLOCK_NAME, RF_BLOCK_MAGIC "*"},
    [RF_STORED_STATE] = {"states", BLOCK_NAME, RF_BLOCK_MAGIC "*"},
    [RF_STORED_SELECTION] = {"conversations", SELECTION_NAME, "{\"version\":*,*\"messages\":*,*\"keep\":*,*\"wish\":*"},
};

bool rf_prompts_folder(rf_path *path, const char *cache_dir, rf_error *err)
{
    return rf_path_format(path, err, "%s/prompts", cache_dir);
}

bool rf_prompts_subfolder(rf_path *path, const char *cache_dir, rf_stored_kind kind, rf_error *err)
{
    return rf_path_format(path, err, "%s/prompts/%s", cache_dir, kinds[kind].folder);
}

/* Listing */

static rf_priority priority_of(const rf_file_info *info)
{
    const rf_priority max_s = INT64_MAX / 2000; /* some file systems accept any time, and it must not overflow */
    rf_priority seconds = RF_MAX(RF_MIN(info->modified_s, max_s), -max_s);
    return seconds * 1000 + info->modified_ns / 1000000;
}

bool rf_prompts_get_priority(const char *path, rf_priority *priority)
{
    rf_file_info info;
    if (!rf_fs_info(path, &info) || info.kind != RF_FILE_REGULAR)
        return false;
    *priority = priority_of(&info);
    return true;
}

bool rf_prompts_set_priority(const char *path, rf_priority priority)
{
    return rf_fs_set_modified(path, priority);
}

static bool fail_reading(const char *folder, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "cannot read %s: %s; check its permissions", folder, strerror(errno));
}

/* Whether `name`, without a temporary file's suffix and any digits after a block's first, fits the pattern. */
static bool is_name_of(rf_stored_kind kind, const char *name)
{
    rf_stored_file stem;
    size_t n = strlen(name);
    if (n >= sizeof stem.name)
        return false;
    if (rf_wildcard_matches("*" TEMPORARY_SUFFIX, name))
        n -= strlen(TEMPORARY_SUFFIX);
    while (n > 1 && isdigit((unsigned char)name[n - 1]) && isdigit((unsigned char)name[n - 2]))
        n--;
    snprintf(stem.name, sizeof stem.name, "%.*s", (int)n, name);
    return rf_wildcard_matches(kinds[kind].name, stem.name);
}

/* Appends the entry if it is a regular file with a name of this kind. */
static bool add_entry(const char *folder, const char *name, rf_stored_kind kind, rf_stored_files *files, rf_error *err)
{
    rf_stored_file file = {.kind = kind, .is_temporary = strstr(name, ".tmp-") != NULL};
    rf_path path;
    rf_file_info info;
    if (!is_name_of(kind, name))
        return true;
    if (!rf_path_format(&path, err, "%s/%s", folder, name))
        return false;
    if (!rf_fs_own_info(path.text, &info))
        return errno == ENOENT || fail_reading(folder, err); /* another process may have just deleted it */
    if (info.kind != RF_FILE_REGULAR)
        return true;
    memcpy(file.name, name, strlen(name) + 1);
    file.priority = priority_of(&info);
    file.n_bytes = info.n_bytes;
    if (kind != RF_STORED_SELECTION && !file.is_temporary)
        file.n_tokens = (int)RF_MIN(strtol(strrchr(name, '-') + 1, NULL, 10), INT32_MAX);
    return rf_array_push(files, file, err);
}

static bool list_files(const char *cache_dir, rf_stored_kind kind, rf_stored_files *files, rf_error *err)
{
    rf_path path;
    if (!rf_prompts_subfolder(&path, cache_dir, kind, err))
        return false;
    rf_names names = {0};
    bool ok = rf_folder_list(&names, path.text) || errno == ENOENT || errno == ENOTDIR || fail_reading(path.text, err);
    for (size_t i = 0; ok && i < names.n; i++)
        ok = add_entry(path.text, names.items[i], kind, files, err);
    rf_names_free(&names);
    return ok;
}

void rf_prompts_list(const char *cache_dir, rf_stored_kind kind, rf_stored_files *files)
{
    rf_error ignored;
    list_files(cache_dir, kind, files, &ignored);
}

bool rf_prompts_exist(const char *cache_dir)
{
    rf_stored_files files = {0};
    for (rf_stored_kind kind = 0; kind < RF_N_STORED_KINDS && !files.n; kind++)
        rf_prompts_list(cache_dir, kind, &files);
    free(files.items);
    return files.n > 0;
}

/* Deleting */

rf_delete_result rf_prompts_delete(const char *cache_dir, const rf_stored_file *file)
{
    rf_path path;
    rf_error ignored;
    if (!rf_path_format(&path, &ignored, "%s/prompts/%s/%s", cache_dir, kinds[file->kind].folder, file->name))
        return RF_DELETE_FOREIGN; /* riffle could not have written such a path */
    int fd = rf_io_open(path.text, RF_OPEN_READ | RF_OPEN_NO_LINK | RF_OPEN_NO_WAIT);
    if (fd < 0)
        return errno == ENOENT ? RF_DELETE_DONE : RF_DELETE_FAILED;
    char start[128] = "";
    int64_t n_read = rf_io_read(fd, start, sizeof start - 1);
    rf_io_close(fd);
    if (n_read < 0)
        return RF_DELETE_FAILED;

    bool was_just_begun = file->is_temporary && n_read == 0;
    if (!was_just_begun && !rf_wildcard_matches(kinds[file->kind].start, start))
        return RF_DELETE_FOREIGN;
    return rf_fs_delete(path.text) || errno == ENOENT ? RF_DELETE_DONE : RF_DELETE_FAILED;
}

static bool skip_link(const char *path)
{
    rf_file_info info;
    if (!rf_fs_own_info(path, &info) || info.kind != RF_FILE_LINK)
        return false;
    rf_warn("%s is a symbolic link, so nothing in it was deleted; delete any prompts there by hand", path);
    return true;
}

/* riffle's folders are private, so one with other permissions is the user's and stays. */
static bool remove_if_empty(const char *path)
{
    return rf_fs_is_private_folder(path) && rf_fs_delete_folder(path);
}

static bool delete_kind(const char *cache_dir, rf_stored_kind kind, size_t *n_bytes, rf_error *err)
{
    rf_stored_files files = {0};
    bool ok = list_files(cache_dir, kind, &files, err);
    for (size_t i = 0; ok && i < files.n; i++) {
        const rf_stored_file *file = &files.items[i];
        rf_delete_result result = rf_prompts_delete(cache_dir, file);
        if (result == RF_DELETE_DONE)
            *n_bytes += file->n_bytes;
        if (result == RF_DELETE_FAILED)
            ok = rf_fail(err, RF_ERR_IO, "cannot delete %s/prompts/%s/%s: %s; check the folder's permissions",
                         cache_dir, kinds[kind].folder, file->name, strerror(errno));
    }
    free(files.items);
    return ok;
}

bool rf_prompts_clear(const char *cache_dir, size_t *n_bytes, rf_error *err)
{
    rf_path prompts, subfolder;
    *n_bytes = 0;
    if (!rf_prompts_folder(&prompts, cache_dir, err))
        return false;
    if (skip_link(prompts.text))
        return true;
    bool had_subfolder = false;
    for (rf_stored_kind kind = 0; kind < RF_N_STORED_KINDS; kind++) {
        if (!rf_prompts_subfolder(&subfolder, cache_dir, kind, err))
            return false;
        if (skip_link(subfolder.text))
            continue;
        if (!delete_kind(cache_dir, kind, n_bytes, err))
            return false;
        had_subfolder |= remove_if_empty(subfolder.text);
    }
    if (had_subfolder)
        remove_if_empty(prompts.text);
    return true;
}
