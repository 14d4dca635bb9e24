#include "os/folder.h"

#include <errno.h>

#include "base/wildcard.h"
#include "os/file.h"

bool rf_names_add(rf_names *names, const char *name, rf_error *err)
{
    const char *copy = rf_arena_copy(&names->arena, rf_cstr(name), err).p;
    return copy && rf_array_push(names, copy, err);
}

void rf_names_free(rf_names *names)
{
    free(names->items);
    rf_arena_free(&names->arena);
    *names = (rf_names){0};
}

static bool add_listed(void *names, const char *name)
{
    if (rf_names_add(names, name, &(rf_error){0}))
        return true;
    errno = ENOMEM;
    return false;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

bool rf_folder_list(rf_names *names, const char *folder)
{
    size_t n_before = names->n;
    if (!rf_fs_each_name(folder, add_listed, names)) {
        names->n = n_before;
        return false;
    }
    if (names->n > n_before)
        qsort(names->items + n_before, names->n - n_before, sizeof *names->items, compare_names);
    return true;
}

bool rf_folder_list_or_none(rf_names *names, const char *folder, rf_error *err)
{
    return rf_folder_list(names, folder) || errno != ENOMEM || rf_fail_memory(err);
}

/* Goes on from FOLDER/NAME. `rest` is what is left of the pattern: nothing, or a slash and more. */
static bool glob_from(rf_names *paths, const char *folder, const char *name, const char *rest, rf_error *err)
{
    rf_path path;
    rf_file_info info;
    if (!rf_path_format(&path, &(rf_error){0}, "%s/%s", folder, name))
        return true;
    if (*rest)
        return rf_folder_glob(paths, path.text, rest + 1, err);
    return !rf_fs_own_info(path.text, &info) || rf_names_add(paths, path.text, err);
}

bool rf_folder_glob(rf_names *paths, const char *folder, const char *pattern, rf_error *err)
{
    rf_path part;
    size_t n_part = strcspn(pattern, "/");
    if (!rf_path_format(&part, &(rf_error){0}, "%.*s", (int)n_part, pattern))
        return true;
    if (!strpbrk(part.text, "*?["))
        return glob_from(paths, folder, part.text, pattern + n_part, err);

    rf_names names = {0};
    bool ok = rf_folder_list_or_none(&names, *folder ? folder : "/", err);
    for (size_t i = 0; ok && i < names.n; i++) {
        bool is_hidden = names.items[i][0] == '.' && part.text[0] != '.';
        if (!is_hidden && rf_wildcard_matches(part.text, names.items[i]))
            ok = glob_from(paths, folder, names.items[i], pattern + n_part, err);
    }
    rf_names_free(&names);
    return ok;
}
