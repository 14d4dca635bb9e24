/* cached.h: finds a repository's model in the Hugging Face cache, with no request to the hub. */
#pragma once

#include "hub/client.h"
#include "os/file.h"

typedef enum {
    RF_CACHED_EXACT, /* only in the main branch, and only the very file that the hub would give */
    RF_CACHED_ANY,   /* the best match in any snapshot, for when the hub cannot be asked */
} rf_cached_scope;

/* `folder` is the repository's models--OWNER--REPO, and `quant` may be NULL. Sets `path` to a complete model, or to an
 * empty string if there is none. Returns false only if memory ran out. */
bool rf_hub_find_cached(const char *folder, const char *quant, rf_cached_scope scope, rf_path *path, rf_error *err);

/* The commit that the repository's refs/main names. */
bool rf_hub_main_commit(const char *folder, rf_commit *commit, rf_error *err);

/* Lists the files in a folder and its subfolders, without hidden files and links to nothing. */
bool rf_hub_list_folder(rf_listing *listing, const char *root, rf_error *err);

/* Whether a folder with this listing has every shard of safetensors, and the tokenizer unless it is a draft head. */
bool rf_hub_is_complete_folder(const char *folder, const rf_listing *listing, rf_error *err);

/* Calls `visit` for each regular file in any snapshot of the repository at `folder`. Links are followed, and `id` is
 * that of their target. Fails if any part cannot be read. */
typedef void rf_snapshot_visitor(void *context, const char *path, rf_file_id id);
bool rf_hub_each_snapshot_file(const char *folder, rf_snapshot_visitor *visit, void *context, rf_error *err);
