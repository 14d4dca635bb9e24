/* folder.h: the names in a folder, and the paths that match a pattern. Both come in byte order. */
#pragma once

#include "base/memory.h"

/* Start from {0}. */
typedef struct {
    const char **items;
    size_t n, capacity;
    rf_arena arena;
} rf_names;

bool rf_names_add(rf_names *names, const char *name, rf_error *err);
void rf_names_free(rf_names *names);

/* Appends the names. On failure it appends none, and errno says why. */
bool rf_folder_list(rf_names *names, const char *folder);

/* As rf_folder_list, but a folder that cannot be read counts as empty. Only a lack of memory is an error. */
bool rf_folder_list_or_none(rf_names *names, const char *folder, rf_error *err);

/* Appends FOLDER/PATH for each existing PATH that matches `pattern`, whose parts between slashes are wildcards
 * (base/wildcard.h). A wildcard does not match a leading dot. Only a lack of memory is an error. */
bool rf_folder_glob(rf_names *paths, const char *folder, const char *pattern, rf_error *err);
