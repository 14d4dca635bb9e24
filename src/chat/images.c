#include "chat/images.h"

#include <math.h>
#include <openssl/evp.h>

#include "base/macros.h"

const rf_image_spec rf_typical_image_spec = {.token_pixels = 32, .min_tokens = 4, .max_tokens = 256};

static rf_token_grid shrunk_grid(double height, double width, const rf_image_spec *spec)
{
    double side = spec->token_pixels, factor = sqrt(height * width / (spec->max_tokens * side * side));
    rf_token_grid grid = {(int)floor(height / factor / side), (int)floor(width / factor / side)};
    grid.n_rows = RF_MIN(RF_MAX(grid.n_rows, 1), spec->max_tokens);
    grid.n_cols = RF_MIN(RF_MAX(grid.n_cols, 1), spec->max_tokens);
    return grid;
}

/* This is `smart_resize` in transformers, down to its order of rounding, except that the maximum always holds. */
rf_token_grid rf_image_grid(const rf_message_image *image)
{
    const rf_image_spec *spec = image->spec;
    if (!image->image.width)
        return (rf_token_grid){1, spec->max_tokens / 2};
    double height = image->image.height, width = image->image.width, side = spec->token_pixels;
    rf_token_grid grid = {(int)rint(height / side), (int)rint(width / side)};
    if (rf_grid_tokens(grid) < spec->min_tokens) {
        double factor = sqrt(spec->min_tokens * side * side / (height * width));
        grid = (rf_token_grid){(int)ceil(height * factor / side), (int)ceil(width * factor / side)};
    }
    return rf_grid_tokens(grid) > spec->max_tokens ? shrunk_grid(height, width, spec) : grid;
}

bool rf_image_tokenize(const rf_message_image *image, rf_tokens *tokens, rf_prompt_image *placed, rf_error *err)
{
    *placed = (rf_prompt_image){image->image, rf_image_grid(image), .first_token = (int)tokens->n};
    struct {
        unsigned char file_hash[RF_IMAGE_HASH_BYTES];
        uint64_t encoder;
        rf_token_grid grid;
    } identity = {.encoder = image->spec->fingerprint, .grid = placed->grid};
    memcpy(identity.file_hash, image->image.hash, sizeof identity.file_hash);
    if (!EVP_Digest(&identity, sizeof identity, placed->key, NULL, EVP_sha256(), NULL))
        return rf_fail_memory(err);

    uint32_t words[sizeof placed->key / sizeof(uint32_t)];
    memcpy(words, placed->key, sizeof words);
    if (!rf_array_reserve(tokens, rf_grid_tokens(placed->grid), err))
        return false;
    for (int i = 0; i < rf_grid_tokens(placed->grid); i++)
        tokens->items[tokens->n++] = RF_NO_TOKEN - 1 - (rf_token)(words[i % RF_COUNT(words)] % INT32_MAX);
    return true;
}
