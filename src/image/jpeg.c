/* jpeg.c: JPEG, through libjpeg. A file is a series of markers, most of which have a length and data. In the compressed
 * data of a scan, a 0xFF is followed by 0 or by a restart marker. */
#include <setjmp.h>
#include <stdio.h>

#include <jerror.h>
#include <jpeglib.h>

#include "image/codec.h"

enum { SOI = 0xD8, SOS = 0xDA, APP1 = JPEG_APP0 + 1 };

enum { MAX_SCANS = 100 }; /* encoders write about ten, and each is a pass over the whole image */
#define TOO_MANY_SCANS "it has more than %d scans"

static bool recognises(rf_str head)
{
    return rf_str_starts(head, "\xFF\xD8\xFF");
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

/* Checks that the file goes on to its end marker, which libjpeg would find out only by decoding it. */
static bool scan_markers(rf_str file, rf_image_header *header, rf_error *err)
{
    int n_scans = 0;
    size_t at = 0;
    for (int marker = next_marker(file, &at); marker != JPEG_EOI; marker = next_marker(file, &at)) {
        size_t n_bytes = marker && file.n - at >= 2 ? rf_big_endian(file, at, 2) : 0;
        if (n_bytes < 2 || n_bytes > file.n - at)
            return rf_fail_truncated(err);
        rf_str data = rf_str_slice(file, at + 2, at + n_bytes);
        at += n_bytes;
        if (marker == APP1 && rf_str_starts(data, "Exif") && !header->exif.n)
            header->exif = data;
        if (marker == SOS && ++n_scans > MAX_SCANS)
            return rf_fail(err, RF_ERR_INPUT, TOO_MANY_SCANS, MAX_SCANS);
    }
    return true;
}

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, so that a callback can find the rest */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    rf_error *err;
} decoder;

static void on_error(j_common_ptr jpeg)
{
    decoder *d = (decoder *)jpeg;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    if (jpeg->err->msg_code == JERR_OUT_OF_MEMORY)
        (void)rf_fail_memory(d->err);
    else
        rf_error_set(d->err, RF_ERR_INPUT, "%s", message);
    longjmp(d->escape, 1);
}

/* libjpeg skips damaged markers in its own way, so it may find scans that scan_markers did not. */
static void on_progress(j_common_ptr jpeg)
{
    decoder *d = (decoder *)jpeg;
    if (d->jpeg.input_scan_number <= MAX_SCANS)
        return;
    rf_error_set(d->err, RF_ERR_INPUT, TOO_MANY_SCANS, MAX_SCANS);
    longjmp(d->escape, 1);
}

/* Where data is missing or garbled, libjpeg only warns and makes pixels up. The warnings that pass are about the
 * markers, and cameras' files often cause them. */
static void on_message(j_common_ptr jpeg, int level)
{
    int code = jpeg->err->msg_code;
    bool is_harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_NOT_SEQUENTIAL || code == JWRN_BOGUS_PROGRESSION ||
                       code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM;
    if (level < 0 && !is_harmless)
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

static bool read_frame(j_decompress_ptr jpeg, rf_image_header *header, rf_error *err)
{
    jpeg_read_header(jpeg, TRUE);
    header->width = jpeg->image_width;
    header->height = jpeg->image_height;
    header->can_halve = !jpeg_has_multiple_scans(jpeg);
    if (jpeg->data_precision != 8)
        return rf_fail(err, RF_ERR_INPUT, "it has %d bits for each sample, not 8", jpeg->data_precision);
    if (jpeg->jpeg_color_space == JCS_UNKNOWN)
        return rf_fail(err, RF_ERR_INPUT, "it has %d colour components", jpeg->num_components);
    return true;
}

static bool read_pixels(j_decompress_ptr jpeg, rf_pixels *pixels, rf_error *err)
{
    bool is_cmyk = jpeg->jpeg_color_space == JCS_CMYK || jpeg->jpeg_color_space == JCS_YCCK;
    jpeg->out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    if ((uint64_t)jpeg->image_width * jpeg->image_height > RF_MAX_IMAGE_PIXELS) {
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

static bool try_read(decoder *d, rf_str file, rf_image_header *header, rf_pixels *pixels)
{
    if (setjmp(d->escape))
        return false;
    jpeg_create_decompress(&d->jpeg);
    d->jpeg.progress = &d->progress;
    jpeg_mem_src(&d->jpeg, (const unsigned char *)file.p, file.n);
    return read_frame(&d->jpeg, header, d->err) && (!pixels || read_pixels(&d->jpeg, pixels, d->err));
}

/* `pixels` may be NULL. */
static bool read_file(rf_str file, rf_image_header *header, rf_pixels *pixels, rf_error *err)
{
    decoder d = {.progress.progress_monitor = on_progress, .err = err};
    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    bool ok = try_read(&d, file, header, pixels);
    jpeg_destroy_decompress(&d.jpeg);
    return ok;
}

static bool read_header(rf_str file, rf_image_header *header, rf_error *err)
{
    return scan_markers(file, header, err) && read_file(file, header, NULL, err);
}

static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    return read_file(file, &(rf_image_header){0}, pixels, err);
}

const rf_image_codec rf_jpeg_codec = {"JPEG", "image/jpeg", recognises, read_header, decode};
