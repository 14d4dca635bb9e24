/* PNG, JPEG and WebP. Input: the file. A PNG's checksums are mended first, or nearly every change would stop at them.
 */
#include <stdlib.h>
#include <zlib.h>

#include "fuzz.h"
#include "image/codec.h"

enum { MAX_DECODED_PIXELS = 1 << 16, MAX_COMPARED_PIXELS = 1 << 12, PNG_SIGNATURE_BYTES = 8, PNG_FRAME_BYTES = 12 };

static void mend_checksums(char *bytes, size_t n_bytes)
{
    rf_str file = {bytes, n_bytes};
    for (size_t at = PNG_SIGNATURE_BYTES; n_bytes - at >= PNG_FRAME_BYTES;) {
        size_t length = rf_big_endian(file, at, 4);
        if (length > n_bytes - at - PNG_FRAME_BYTES)
            return;
        uLong sum = crc32_z(0, (const Bytef *)bytes + at + 4, 4 + length);
        at += PNG_FRAME_BYTES + length;
        for (int i = 0; i < 4; i++)
            bytes[at - 1 - i] = (char)(sum >> 8 * i);
    }
}

/* The decoded size is the header's, and at that size turning and resizing only move the pixels. */
static void check_unscaled(const rf_image *image)
{
    rf_error err;
    rf_pixels stored = {0}, upright = {0};
    assert(image->codec->decode(image->file, &stored, &err));
    bool is_transposed = image->orientation > 4;
    assert(stored.width == (is_transposed ? image->height : image->width));
    assert(stored.height == (is_transposed ? image->width : image->height));
    assert(rf_pixels_resize(&upright, image->width, image->height, &stored, image->orientation, &err));
    long difference = 0;
    for (size_t i = 0; i < 3 * (size_t)stored.width * stored.height; i++)
        difference += stored.rgb[i] - upright.rgb[i];
    assert(difference == 0);
    free(stored.rgb);
    free(upright.rgb);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    if (!n_bytes)
        return 0;
    rf_error err = {0};
    char *copy = malloc(n_bytes);
    assert(copy);
    rf_str file = {memcpy(copy, bytes, n_bytes), n_bytes};
    if (rf_png_codec.recognises(file))
        mend_checksums(copy, n_bytes);

    rf_image image;
    rf_pixels pixels = {0};
    bool ok = rf_image_open(&image, file, "it", &err);
    assert(!ok || (image.width > 0 && image.height > 0));
    if (ok && (size_t)image.width * image.height <= MAX_DECODED_PIXELS)
        ok = rf_image_read(&image, 1 + (int)(n_bytes % 70), 1 + (int)(n_bytes % 37), &pixels, &err);
    assert(ok || (err.code == RF_ERR_INPUT && strchr(err.message, ';')));
    if (pixels.rgb && image.width * image.height <= MAX_COMPARED_PIXELS)
        check_unscaled(&image);
    free(pixels.rgb);
    free(copy);
    return 0;
}
