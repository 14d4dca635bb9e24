/* fingerprint.h: the hash that identifies a model in stored files.
 *
 * It is part of every stored format, so it must stay the same from one release, compiler and machine to the next. */
#pragma once

#include "model/load/checkpoint.h"

/* Hashes the settings that affect the results, and samples of every tensor. It works for a draft head too. */
uint64_t rf_checkpoint_fingerprint(const rf_checkpoint *checkpoint);

/* Extends `hash` with the start, the middle and the end of a tensor. */
uint64_t rf_model_tensor_hash(const rf_model_tensor *tensor, uint64_t hash);

/* Hashes every weight, which takes a few seconds for a large model. */
uint64_t rf_checkpoint_hash_weights(const rf_checkpoint *checkpoint);
