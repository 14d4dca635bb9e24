/* listing.h: the files of a repository, and which of them make up the model that was asked for. */
#pragma once

#include <stdint.h>

#include "base/json.h"
#include "base/memory.h"

#define RF_DOWNLOAD_IT_YOURSELF "download the model with `hf download`, and name its file or folder"

enum { RF_MAX_LISTED_FILES = 100000 };

typedef struct {
    const char *path; /* inside the repository */
    uint64_t n_bytes;
    const char *hash; /* the blob's name: SHA-256 of a large file, Git's SHA-1 of a small one. NULL for a cached file */
    const char *sha256; /* the catalog's hash, which is verified in place of `hash`; or NULL */
} rf_hub_file;

/* Start from {0}. */
typedef struct {
    RF_ARRAY(rf_hub_file) files;
    rf_hub_file mtp_head; /* set by rf_listing_choose; its path is NULL if the repository has none */
    rf_arena arena;
    bool is_gated; /* the hub masked the hashes, as it does for users who may not download */
} rf_listing;

/* Whether it is a GGUF or safetensors file. */
bool rf_hub_file_is_weights(const rf_hub_file *file);

/* Copies the file's path and hash. */
bool rf_listing_add(rf_listing *listing, rf_hub_file file, rf_error *err);
void rf_listing_free(rf_listing *listing); /* leaves it empty and usable */

/* Adds the files in a page from the hub's /tree route. It skips hidden files, and any whose path would lead out of the
 * snapshot. RF_ERR_INPUT means that the page is malformed. */
bool rf_listing_add_page(rf_listing *listing, const json_t *page, rf_error *err);

/* Whether `text` is exactly so many lower-case hex digits. Accepts NULL. */
bool rf_is_hash(const char *text, size_t n_digits);

/* For a GGUF model's only or first file: its path without ".gguf" or the part's number, and the end of that, which is
 * usually its quantisation. Both are empty for any other file, such as a vision tower or an MTP head. */
rf_str rf_listing_stem_of(const char *path);
rf_str rf_listing_quant_of(const char *path);

/* The vision encoder to use with its GGUF models. The path is NULL if there is none. */
rf_hub_file rf_listing_mmproj(const rf_listing *listing);

/* Whether it has a tokenizer of a kind that riffle reads. */
bool rf_listing_has_tokenizer(const rf_listing *listing);

/* Keeps only the model's files. With no `quant`, it prefers safetensors and their settings, and sets `gguf_path` to
 * NULL. Otherwise it keeps one GGUF or its parts, and sets `gguf_path` to the first.
 * A listing that is not complete may lack the best match, so then only an exact match is accepted. */
bool rf_listing_choose(rf_listing *listing, const char *quant, bool is_complete, const char **gguf_path, rf_error *err);
