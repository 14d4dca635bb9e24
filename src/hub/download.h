/* download.h: bringing files into the Hugging Face cache, laid out as huggingface_hub does it:
 *
 *   models--OWNER--REPO/blobs/HASH                 a file, given this name only once its hash is checked
 *                       blobs/HASH.incomplete      until then
 *                       snapshots/COMMIT/PATH      a relative link to a blob
 *                       refs/main                  the commit
 *   .locks/models--OWNER--REPO/HASH.lock           held while a blob is written */
#pragma once

#include "hub/client.h"

typedef struct {
    const char *name; /* for people */
    rf_path folder, locks;
} rf_hub_place;

/* Fetches the blobs that are missing, and only then links the snapshot and moves the ref. */
bool rf_hub_download(rf_hub_client *client, const rf_hub_place *place, const rf_commit *commit,
                     const rf_listing *listing, rf_error *err);
