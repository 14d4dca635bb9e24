/* hub.h: from what a user calls a model to files on this machine. */
#pragma once

#include "base/file.h"

/* `name` is a path, or a repository on huggingface.co: OWNER/REPO, or OWNER/REPO:QUANT for one of its GGUF files.
 * What the Hugging Face cache lacks is downloaded into it, with a progress bar on standard error; what it has costs no
 * request. `path` becomes a GGUF file or a folder of safetensors. */
bool rf_hub_resolve(const char *name, rf_path *path, rf_error *err);

/* The same for a model that riffle can do without: a hub that stays silent is given up on within seconds. */
bool rf_hub_resolve_optional(const char *name, rf_path *path, rf_error *err);
