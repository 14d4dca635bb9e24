/* jpeg.c: JPEG, through libjpeg. A file is a series of markers, most of which have a length and data. In the compressed
 * data of a scan, a 0xFF is followed by 0 or by a restart marker. */
#include <setjmp.h>
#include <stdio.h>

#include <jerror.h>
#include <jpeglib.h>

#include "image/codec.h"

enum {
    SOF0 = 0xC0,
    SOF1 = 0xC1,
    DHT = 0xC4,
    JPG = 0xC8,
    DAC = 0xCC,
    SOF15 = 0xCF,
    SOI = 0xD8,
    SOS = 0xDA,
    APP1 = JPEG_APP0 + 1,
};

enum { MAX_SCANS = 100 }; /* encoders write about ten, and each is a pass over the whole image */

static bool recognises(rf_str head)
{
    return rf_str_starts(head, "\xFF\xD8\xFF");
}

static bool starts_frame(int marker)
{
    return marker >= SOF0 && marker <= SOF15 && marker != DHT && marker != JPG && marker != DAC;
}

/* The next marker that has data or ends the image, or 0 if there is none. Moves `*at` past it. */
static int next_marker(rf_str file, size_t *at)
{
    for (;;) {
        const char *found = memchr(file.p + *at, 0xFF, file.n - *at);
        if (!found || found + 1 == file.p + file.n)
            return 0;
        int marker = (uint8_t)found[1];
        *at = found + 1 - file.p;
        if (marker > 1 && marker != 0xFF && (marker < JPEG_RST0 || marker > SOI)) {
            ++*at;
            return marker;
        }
    }
}

static bool read_header(rf_str file, rf_image_header *header, rf_error *err)
{
    int n_scans = 0;
    size_t at = 0;
    for (int marker = next_marker(file, &at); marker != JPEG_EOI; marker = next_marker(file, &at)) {
        size_t n_bytes = marker && file.n - at >= 2 ? rf_big_endian(file, at, 2) : 0;
        if (n_bytes < 2 || n_bytes > file.n - at)
            return rf_fail_truncated(err);
        rf_str data = rf_str_slice(file, at + 2, at + n_bytes);
        at += n_bytes;
        if (starts_frame(marker) && data.n >= 5 && !header->width) {
            header->height = rf_big_endian(data, 1, 2);
            header->width = rf_big_endian(data, 3, 2);
            header->can_halve = marker == SOF0 || marker == SOF1;
        }
        if (marker == APP1 && rf_str_starts(data, "Exif") && !header->exif.n)
            header->exif = data;
        if (marker == SOS && ++n_scans > MAX_SCANS)
            return rf_fail(err, RF_ERR_INPUT, "it has more than %d scans", MAX_SCANS);
    }
    return n_scans || rf_fail(err, RF_ERR_INPUT, "it has no pixels");
}

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
    rf_error *err;
} error_handler;

static void on_error(j_common_ptr jpeg)
{
    error_handler *handler = (error_handler *)jpeg->err;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    if (jpeg->err->msg_code == JERR_OUT_OF_MEMORY)
        (void)rf_fail_memory(handler->err);
    else
        rf_error_set(handler->err, RF_ERR_INPUT, "%s", message);
    longjmp(handler->escape, 1);
}

/* Where data is missing, libjpeg only warns and fills in grey. Cameras' files often cause its other warnings. */
static void on_message(j_common_ptr jpeg, int level)
{
    if (level < 0 && (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER))
        on_error(jpeg);
}

/* In place. The inks are stored inverted, as Adobe's programs do. */
static void cmyk_to_rgb(rf_pixels *pixels)
{
    uint8_t *values = pixels->rgb;
    for (size_t i = 0, n = (size_t)pixels->width * pixels->height; i < n; i++) {
        unsigned black = values[4 * i + 3];
        for (int c = 0; c < 3; c++)
            values[3 * i + c] = (uint8_t)((values[4 * i + c] * black + 127) / 255);
    }
}

static bool read_pixels(j_decompress_ptr jpeg, rf_str file, rf_pixels *pixels, rf_error *err)
{
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, (const unsigned char *)file.p, file.n);
    jpeg_read_header(jpeg, TRUE);
    bool is_cmyk = jpeg->jpeg_color_space == JCS_CMYK || jpeg->jpeg_color_space == JCS_YCCK;
    jpeg->out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    if ((uint64_t)jpeg->image_width * jpeg->image_height > RF_MAX_IMAGE_PIXELS) {
        if (jpeg_has_multiple_scans(jpeg))
            return rf_fail(err, RF_ERR_INPUT, "it is too large to have several scans");
        jpeg->scale_num = 1;
        jpeg->scale_denom = 2;
    }
    jpeg_calc_output_dimensions(jpeg);
    if (!rf_pixels_alloc(pixels, jpeg->output_width, jpeg->output_height, jpeg->output_components, err))
        return false;

    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels->rgb + (size_t)jpeg->output_scanline * pixels->width * jpeg->output_components;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (is_cmyk)
        cmyk_to_rgb(pixels);
    return true;
}

static bool try_read_pixels(j_decompress_ptr jpeg, error_handler *handler, rf_str file, rf_pixels *pixels)
{
    if (setjmp(handler->escape))
        return false;
    return read_pixels(jpeg, file, pixels, handler->err);
}

static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    error_handler handler = {.err = err};
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&handler.manager)};
    handler.manager.error_exit = on_error;
    handler.manager.emit_message = on_message;
    bool ok = try_read_pixels(&jpeg, &handler, file, pixels);
    jpeg_destroy_decompress(&jpeg);
    return ok;
}

const rf_image_codec rf_jpeg_codec = {"JPEG", "image/jpeg", recognises, read_header, decode};
