/* mmproj.h: the vision encoder that a repository keeps beside its GGUF models. */
#pragma once

#include "os/file.h"

/* Whether the model is a file of some snapshot in the Hugging Face cache. */
bool rf_hub_is_cached_file(const char *model_path);

/* For such a model, sets `path` to the mmproj file of the same snapshot, or to an empty string if there is none. With
 * `downloads`, one that is not in the cache is fetched from the hub. RF_ERR_BUSY means that it cannot be reached. */
bool rf_hub_find_mmproj(const char *model_path, bool downloads, rf_path *path, rf_error *err);
