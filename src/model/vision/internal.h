/* internal.h: what the files of this folder share. D is the encoder's hidden size. */
#pragma once

#include "model/vision/vision.h"

/* The real encoders' shape, and the values of the settings that a config.json leaves out. */
extern const rf_vision_config rf_usual_vision_config;

static inline int rf_patch_values(const rf_vision_config *config)
{
    return 3 * config->patch_size * config->patch_size;
}

static inline int rf_block_patches(const rf_vision_config *config)
{
    return config->merge_size * config->merge_size;
}

/* weights.c. Stage 0 embeds the patches, the next stages are the layers, and the last merges the blocks. */

typedef struct {
    rf_norm norm;
    const float *bias;
} rf_layer_norm;

/* What a stage has no use for is NULL. */
typedef struct {
    rf_linear patch;
    rf_layer_norm attention_norm, ffn_norm;
    rf_linear q, k, v, out, up, down;
    float *vectors; /* one allocation for the norms and biases */
} rf_vision_stage;

/* Checks every tensor, and sets the spec's fingerprint, and the config's table_side and widest_type. */
bool rf_vision_check_tensors(rf_vision *vision, rf_error *err);

const rf_file_tensor *rf_vision_position_table(const rf_vision *vision); /* NULL if there is none */

/* Loads the stage if need be. With `is_alone`, it first frees the others. On failure: NULL, with `err` set. */
const rf_vision_stage *rf_vision_stage_get(rf_vision_weights *weights, int stage, bool is_alone, rf_error *err);

size_t rf_vision_stage_bytes(const rf_vision_config *config, rf_backend *be, int stage);

/* patches.c. Patches are numbered block by block, and both blocks and the patches in one are in row-major order. */

typedef struct {
    int row, col;
} rf_patch_place;

rf_patch_place rf_patch_place_of(const rf_vision_config *config, const rf_pixels *pixels, int patch);

/* out [n_patches, rf_patch_values]: the normalised pixels, one channel after another. */
void rf_cut_patches(float *out, const rf_vision_config *config, const rf_pixels *pixels, int first, int n_patches);

/* out [n_patches, D]: `table` [table_side, table_side, D], stretched bilinearly from corner to corner of the image. */
void rf_embed_patch_positions(float *out, const float *table, const rf_vision_config *config, const rf_pixels *pixels,
                              int first, int n_patches);
