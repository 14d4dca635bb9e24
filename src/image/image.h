/* image.h: PNG, JPEG and WebP files, and their pixels. Any thread. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

enum {
    RF_MAX_IMAGE_PIXELS = 64 << 20, /* a baseline JPEG may have four times as many, and is then decoded at half size */
    RF_MAX_ASPECT_RATIO = 200,
    RF_IMAGE_HASH_BYTES = 32,
};

typedef struct rf_image_codec rf_image_codec;

typedef struct {
    rf_str file; /* borrowed */
    const rf_image_codec *codec;
    int width, height;                       /* as it is displayed */
    int orientation;                         /* EXIF's, from 1 to 8 */
    unsigned char hash[RF_IMAGE_HASH_BYTES]; /* the file's SHA-256 */
} rf_image;

/* Whether the bytes begin as a file of one of the three formats does. */
bool rf_is_image(rf_str head);

/* Reads the size, and checks that the file is whole and within the limits. It decodes no pixel. A bad file gives
 * RF_ERR_INPUT, with a message that begins with `name`. */
bool rf_image_open(rf_image *image, rf_str file, const char *name, rf_error *err);

const char *rf_image_media_type(const rf_image *image); /* such as "image/png" */

/* 8-bit RGB, row by row from the top. Free `rgb`. */
typedef struct {
    uint8_t *rgb;
    int width, height;
} rf_pixels;

/* Decodes the image, or an animation's first frame, onto white. Then turns it upright and resizes it bicubically, with
 * the same result as Pillow. Colour profiles are ignored. */
bool rf_image_read(const rf_image *image, int width, int height, rf_pixels *pixels, rf_error *err);
