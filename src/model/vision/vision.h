/* vision.h: a model's vision encoder: a vision transformer over an image's patches, and an MLP that merges each block
 * of patches into the embedding of one token. Its files may be opened long after the model's. */
#pragma once

#include <stdatomic.h>

#include "format/tensor_file.h"
#include "model/model.h"

typedef struct {
    int n_layers, hidden_size, ffn_size, n_heads;
    int patch_size, merge_size; /* the side of a patch in pixels, and of a token's block in patches */
    int n_frames;               /* the patches' kernel spans so many frames of a video, all of which an image fills */
    int table_side;             /* of the square table of position embeddings */
    int output_size;
    float norm_eps, rope_theta;
    float mean[3], deviation[3]; /* of each channel, on a scale from 0 to 1 */
    rf_type widest_type;         /* of its matrices */
} rf_vision_config;

typedef enum {
    RF_VISION_ABSENT,
    RF_VISION_REMOTE, /* the model's repository may have it */
    RF_VISION_OPEN,
} rf_vision_state;

/* Read the fields freely. While `state` is RF_VISION_REMOTE, another thread may be filling in the last four. */
typedef struct rf_vision {
    _Atomic rf_vision_state state;
    rf_error problem; /* why it is absent */
    const rf_model *model;
    int min_tokens, max_tokens; /* for an image, as the user gave them; the first may be 0 */

    rf_image_spec spec;
    rf_vision_config config;
    rf_tensor_file tensor_file;
    const char *prefix; /* of the tensors' names in safetensors; NULL in a GGUF */
} rf_vision;

/* Whether the model's family has a vision encoder that riffle runs, and its vocabulary has the markup for images. */
bool rf_model_may_see(const rf_model *model);

/* An absent encoder for such a model, which it borrows. On failure: NULL, with `err` set. */
rf_vision *rf_vision_new(const rf_model *model, int min_tokens, int max_tokens, rf_error *err);
void rf_vision_free(rf_vision *vision); /* accepts NULL */

#define RF_NO_VISION_ENCODER "it has no vision encoder; name an mmproj GGUF" /* the error for such a folder */

/* Maps and checks an mmproj GGUF, or the encoder in a folder of safetensors. A failure leaves the state as it was. */
bool rf_vision_open(rf_vision *vision, const char *path, rf_error *err);

/* For an encoder that is not absent. One that is remote is taken to have the family's usual shape. Any thread. */
typedef struct {
    size_t pass_bytes;   /* while it encodes the largest image, with one layer's weights and the back end's workspace */
    size_t weight_bytes; /* all of its weights */
} rf_vision_bytes;

rf_vision_bytes rf_vision_bytes_on(const rf_vision *vision, rf_backend *be);

/* Weights that stay on a back end from one image to the next. They are loaded as the first image needs them. */
typedef struct rf_vision_weights rf_vision_weights;

/* Borrows both. On failure: NULL, with `err` set. */
rf_vision_weights *rf_vision_weights_new(const rf_vision *vision, rf_backend *be, rf_error *err);
void rf_vision_weights_free(rf_vision_weights *weights); /* accepts NULL */

/* The encoding of one image, in steps that each take one layer over some of its patches. */
typedef struct rf_vision_pass rf_vision_pass;

/* The sides of `pixels` are multiples of the spec's token_pixels. `out` is host memory for [tokens, output_size]. If
 * `kept` is NULL, the pass has one layer's weights on the back end at a time. It borrows everything. On failure: NULL,
 * with `err` set. */
rf_vision_pass *rf_vision_pass_new(const rf_vision *vision, rf_backend *be, rf_vision_weights *kept,
                                   const rf_pixels *pixels, float *out, rf_error *err);
void rf_vision_pass_free(rf_vision_pass *pass); /* accepts NULL */

/* Runs a step. `out` is complete once `*share_done` is 1. */
bool rf_vision_pass_step(rf_vision_pass *pass, double *share_done, rf_error *err);

/* About how many multiplications and additions an image of so many tokens takes. */
double rf_vision_flops(const rf_vision *vision, int n_tokens);
