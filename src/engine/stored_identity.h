/* stored_identity.h: the number under which a model's KV cache is stored on disk.
 *
 * A fingerprint only samples the weights. A model that was tuned in a few experts or tokens has the fingerprint of its
 * base, and a damaged file has that of the repaired one, but neither may use the other's cache. So all weights are
 * hashed, once for each copy of the files. The first weights that a folder sees under a fingerprint keep that as their
 * identity, since release 0.1 stored prompts under it. */
#pragma once

#include "model/model.h"

uint64_t rf_stored_identity(const rf_model *model, const char *cache_dir);
