/* listing.h: the files of a repository, and which of them make the model that was asked for. */
#pragma once

#include <stdint.h>

#include "base/json.h"
#include "base/memory.h"

#define RF_DOWNLOAD_IT_YOURSELF "download the model with `hf download`, and name its file or folder"

typedef struct {
    const char *path; /* inside the repository */
    uint64_t n_bytes;
    const char *hash; /* in hex: SHA-256 of a large file, Git's SHA-1 of a small one. NULL in a listing of the cache */
    const char *sha256; /* from the catalog, and then what the bytes are held to; or NULL. A listing borrows it. */
} rf_hub_file;

/* Start from {0}. */
typedef struct {
    RF_ARRAY(rf_hub_file) files;
    rf_arena arena;
    bool is_gated; /* the hub hid hashes, as it does from those who may not download */
} rf_listing;

/* Copies the strings. */
bool rf_listing_add(rf_listing *listing, rf_hub_file file, rf_error *err);
void rf_listing_free(rf_listing *listing); /* leaves it empty and usable */

/* Adds the files in a page of the hub's /tree route, but for hidden ones and any whose path would lead out of the
 * snapshot. RF_ERR_INPUT means that it is no such page. */
bool rf_listing_add_page(rf_listing *listing, const json_t *page, rf_error *err);

bool rf_is_hash(const char *text, size_t n_digits); /* in lower-case hex; accepts NULL */

bool rf_listing_has_tokenizer(const rf_listing *listing); /* of a kind that riffle reads */

/* Keeps only the model's files. With no `quant` those are the safetensors and their settings, if there are any, and
 * `gguf_path` becomes NULL; otherwise they are one GGUF, or its parts, and it becomes the first.
 * A listing that is not `whole` may lack a better match than its best, so only an exact one will do. */
bool rf_listing_choose(rf_listing *listing, const char *quant, bool whole, const char **gguf_path, rf_error *err);
