/* preflight.h: checks that riffle can load a model, before its weights are downloaded.
 *
 * It fetches the small files, and the header of each weight file by range requests. Each header goes into a sparse
 * file of the true size, whose tensors read as zeros and take no space. The ordinary loaders then open a temporary
 * folder of all these, so they refuse exactly what they would refuse after the download. */
#pragma once

#include "hub/download.h"

/* What a download is for, and so which loader must accept it. */
typedef enum {
    RF_ROLE_MODEL,
    RF_ROLE_SCORING_MODEL,
    RF_ROLE_RERANKER,
    RF_ROLE_EMBEDDING_MODEL,
    RF_ROLE_DRAFT_HEAD,
    RF_ROLE_ANY
} rf_hub_role;

/* `target_path` is the model that a draft head must match; other roles ignore it. If the check itself cannot be set up,
 * this warns and succeeds. */
bool rf_hub_preflight(const rf_hub_snapshot *snapshot, rf_hub_client *client, rf_hub_role role, const char *target_path,
                      rf_error *err);
