/* removal.h: deletes one model from one snapshot in the Hugging Face cache.
 *
 * It deletes the model's links, and the blobs that no other link in the repository uses. It deletes nothing through a
 * link: a file that leads out of the cache loses only that link, and a folder that is a link is refused. */
#pragma once

#include <stdint.h>

#include "hub/downloaded.h"

/* Start from {0}. Read the counts freely. */
typedef struct {
    size_t n_files;
    uint64_t freed_bytes;
    uint64_t kept_bytes; /* in blobs that other links use, or outside the cache */

    rf_path folder; /* the repository's, with no link in it */
    const char *commit;
    RF_ARRAY(struct rf_removed_file) files;
    rf_arena arena;
} rf_removal;

/* Finds what would be deleted. Borrows `model`, which must be in the cache. */
bool rf_removal_plan(rf_removal *removal, const rf_downloaded_model *model, rf_error *err);
bool rf_removal_run(const rf_removal *removal, rf_error *err);
void rf_removal_free(rf_removal *removal);
