/* image_patches MODEL IMAGE [MAX_TOKENS]: writes the image's rows and columns of tokens, and then the patches that the
 * vision encoder would get, all as floats. */
#include <stdio.h>

#include "engine/vision_source.h"
#include "model/vision/internal.h"

static bool write_patches(const rf_model *model, rf_str file, rf_error *err)
{
    rf_message_image image = {.spec = rf_model_image_spec(model, err)};
    if (!image.spec || !rf_image_open(&image.image, file, "the image", err))
        return false;
    const rf_vision_config *config = &model->vision->config;
    rf_token_grid grid = rf_image_grid(&image);
    int side = image.spec->token_pixels, n_patches = rf_grid_tokens(grid) * rf_block_patches(config);
    size_t n_values = (size_t)n_patches * rf_patch_values(config);
    rf_pixels pixels = {0};
    float *values = rf_alloc(n_values, sizeof *values, err);
    bool ok = values && rf_image_read(&image.image, grid.n_cols * side, grid.n_rows * side, &pixels, err);
    if (ok) {
        rf_cut_patches(values, config, &pixels, 0, n_patches);
        fwrite((float[]){(float)grid.n_rows, (float)grid.n_cols}, sizeof(float), 2, stdout);
        fwrite(values, sizeof *values, n_values, stdout);
    }
    free(values);
    free(pixels.rgb);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    rf_error err;
    rf_buf file = {0};
    rf_vision_options options = {.max_tokens = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 0};
    rf_model *model = rf_model_open(argv[1], &err);
    bool ok = model && rf_vision_attach(model, &options, &err) && rf_file_read(argv[2], &file, &err) &&
              write_patches(model, rf_buf_str(&file), &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    rf_buf_free(&file);
    rf_model_close(model);
    return !ok;
}
