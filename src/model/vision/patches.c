/* patches.c: the encoder's inputs, which are made on the host. */
#include "base/macros.h"
#include "model/vision/internal.h"

rf_patch_place rf_patch_place_of(const rf_vision_config *config, const rf_pixels *pixels, int patch)
{
    int side = config->merge_size, blocks_across = pixels->width / config->patch_size / side;
    int block = patch / (side * side), within = patch % (side * side);
    return (rf_patch_place){block / blocks_across * side + within / side, block % blocks_across * side + within % side};
}

void rf_cut_patches(float *out, const rf_vision_config *config, const rf_pixels *pixels, int first, int n_patches)
{
    float normalised[3][256];
    for (int c = 0; c < 3; c++)
        for (int value = 0; value < 256; value++)
            normalised[c][value] = ((float)value / 255 - config->mean[c]) / config->deviation[c];

    size_t side = config->patch_size, width = pixels->width;
    for (int patch = first; patch < first + n_patches; patch++) {
        rf_patch_place place = rf_patch_place_of(config, pixels, patch);
        const uint8_t *corner = pixels->rgb + 3 * side * (place.row * width + place.col);
        for (int c = 0; c < 3; c++)
            for (size_t y = 0; y < side; y++)
                for (size_t x = 0; x < side; x++)
                    *out++ = normalised[c][corner[3 * (y * width + x) + c]];
    }
}

/* The two rows or columns of the table between which a patch lies, and the weight of the second. */
typedef struct {
    size_t before, after;
    float share;
} neighbours;

static neighbours neighbours_of(int index, int n_patches, int table_side)
{
    double at = n_patches > 1 ? (double)index * (table_side - 1) / (n_patches - 1) : 0;
    int before = (int)at;
    return (neighbours){before, RF_MIN(before + 1, table_side - 1), (float)(at - before)};
}

/* out += weight row. `n` is a multiple of 4, and the inner loop says so to the vectoriser. */
static void add_scaled(float *restrict out, float weight, const float *restrict row, size_t n)
{
    for (size_t at = 0; at < n; at += 4)
        for (size_t i = 0; i < 4; i++)
            out[at + i] += weight * row[at + i];
}

void rf_embed_patch_positions(float *out, const float *table, const rf_vision_config *config, const rf_pixels *pixels,
                              int first, int n_patches)
{
    size_t D = config->hidden_size, side = config->table_side;
    memset(out, 0, n_patches * D * sizeof *out);
    for (int patch = first; patch < first + n_patches; patch++, out += D) {
        rf_patch_place place = rf_patch_place_of(config, pixels, patch);
        neighbours y = neighbours_of(place.row, pixels->height / config->patch_size, config->table_side);
        neighbours x = neighbours_of(place.col, pixels->width / config->patch_size, config->table_side);
        add_scaled(out, (1 - y.share) * (1 - x.share), table + (y.before * side + x.before) * D, D);
        add_scaled(out, (1 - y.share) * x.share, table + (y.before * side + x.after) * D, D);
        add_scaled(out, y.share * (1 - x.share), table + (y.after * side + x.before) * D, D);
        add_scaled(out, y.share * x.share, table + (y.after * side + x.after) * D, D);
    }
}
