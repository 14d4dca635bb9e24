/* codec.h: what each file format provides to image.c. */
#pragma once

#include "image/image.h"

/* As stored, before any rotation. */
typedef struct {
    uint32_t width, height;
    rf_str exif;    /* may be empty */
    bool can_halve; /* it can be decoded at half its size, without the memory of the whole */
} rf_image_header;

/* An error's message says only what is wrong with the file, in a few words. */
struct rf_image_codec {
    const char *name, *media_type;
    bool (*recognises)(rf_str head);

    /* Fails if the file is cut short, or of a kind that the library cannot decode. It may set the size even then. */
    bool (*read_header)(rf_str file, rf_image_header *header, rf_error *err);

    /* For a file whose header has passed. `pixels` starts from {0}, and its owner frees it even on failure. */
    bool (*decode)(rf_str file, rf_pixels *pixels, rf_error *err);
};

extern const rf_image_codec rf_png_codec, rf_jpeg_codec, rf_webp_codec;

#define rf_fail_truncated(err) rf_fail((err), RF_ERR_INPUT, "it is cut short")

/* The `n_bytes` at `at` as a big-endian number. They must be in the file. */
static inline uint32_t rf_big_endian(rf_str file, size_t at, int n_bytes)
{
    uint32_t value = 0;
    for (int i = 0; i < n_bytes; i++)
        value = value << 8 | (uint8_t)file.p[at + i];
    return value;
}

/* Allocates `pixels` with `n_channels` bytes for each. Fails if they are over the limit. */
bool rf_pixels_alloc(rf_pixels *pixels, uint32_t width, uint32_t height, int n_channels, rf_error *err);

/* Turns RGBA into RGB on white, in place. */
void rf_pixels_flatten(rf_pixels *pixels);

/* exif.c: the orientation in EXIF data; 1 if it has none that can be read. */
int rf_exif_orientation(rf_str exif);

/* resize.c: `to` gets `from`, turned upright as the EXIF orientation says and then resized. */
bool rf_pixels_resize(rf_pixels *to, int width, int height, const rf_pixels *from, int orientation, rf_error *err);
