/* images.h: the images in a chat, and the tokens that stand for them in a prompt.
 *
 * An image's tokens are negative, and are bits of a hash of its file and of how it is encoded. So whatever is keyed by
 * tokens, such as every tier of the cache, tells images apart without knowing of them. */
#pragma once

#include "image/image.h"
#include "tokenizer/tokenizer.h"

#define RF_UNSEEN_IMAGE_NOTE "[An image was left out here: this model cannot see images.]"

/* How a model takes images. */
typedef struct {
    const char *markup; /* what a prompt has for an image; NULL in front of an upstream */
    rf_token pad;       /* the token in the markup that the image's tokens replace */
    int token_pixels;   /* the side of the square that one token stands for */
    int min_tokens, max_tokens;
    uint64_t fingerprint; /* of the vision encoder */
} rf_image_spec;

/* For a model that runs elsewhere. It only serves to estimate a prompt's length, and is on the low side: the upstream
 * corrects an estimate that is too low, but one that is too high would have a prompt refused. */
extern const rf_image_spec rf_typical_image_spec;

typedef struct {
    int n_rows, n_cols;
} rf_token_grid;

typedef struct {
    rf_image image; /* {0} if it is relayed to an upstream unread */
    const rf_image_spec *spec;
    rf_span span; /* the bytes of its message's content that it replaces: none, or the newline between two texts */
} rf_message_image;

typedef struct {
    rf_image image;
    rf_token_grid grid;
    int first_token;
    unsigned char key[RF_IMAGE_HASH_BYTES];
    bool may_be_blank; /* if its pixels turn out to be damaged; otherwise the request is refused */
} rf_prompt_image;

/* The image is resized to this many tokens, which keep its aspect ratio as far as they can. */
rf_token_grid rf_image_grid(const rf_message_image *image);

static inline int rf_grid_tokens(rf_token_grid grid)
{
    return grid.n_rows * grid.n_cols;
}

static inline int rf_prompt_image_end(const rf_prompt_image *image)
{
    return image->first_token + rf_grid_tokens(image->grid);
}

/* Appends the image's tokens, and describes them in `placed`. */
bool rf_image_tokenize(const rf_message_image *image, rf_tokens *tokens, rf_prompt_image *placed, rf_error *err);
