/* png.c: PNG, through libpng. A file is a signature and then chunks: a length, a type, the data, and a CRC. */
#include <png.h>
#include <zlib.h>

#include "image/codec.h"

#define SIGNATURE "\x89PNG\r\n\x1A\n"

enum { FRAME_BYTES = 12, IHDR_BYTES = 13, ANCILLARY_BIT = 0x20 };

static bool recognises(rf_str head)
{
    const size_t first_type = strlen(SIGNATURE) + 4;
    return head.n > first_type && rf_str_starts(head, SIGNATURE) &&
           rf_str_starts(rf_str_from(head, first_type), "IHDR");
}

static bool read_header(rf_str file, rf_image_header *header, rf_error *err)
{
    bool has_pixels = false;
    for (size_t at = strlen(SIGNATURE); file.n - at >= FRAME_BYTES;) {
        size_t n_bytes = rf_big_endian(file, at, 4);
        if (n_bytes > file.n - at - FRAME_BYTES)
            break;
        rf_str type = {file.p + at + 4, 4}, data = {type.p + type.n, n_bytes};
        if (at == strlen(SIGNATURE) && n_bytes == IHDR_BYTES) {
            header->width = rf_big_endian(data, 0, 4);
            header->height = rf_big_endian(data, 4, 4);
        }
        bool is_critical = !(type.p[0] & ANCILLARY_BIT);
        if (is_critical &&
            crc32_z(0, (const Bytef *)type.p, type.n + n_bytes) != rf_big_endian(file, at + 8 + n_bytes, 4))
            return rf_fail(err, RF_ERR_INPUT, "a checksum is wrong");
        if (rf_str_is(type, "eXIf"))
            header->exif = data;
        if (rf_str_is(type, "IEND"))
            return has_pixels || rf_fail(err, RF_ERR_INPUT, "it has no pixels");
        has_pixels |= rf_str_is(type, "IDAT");
        at += FRAME_BYTES + n_bytes;
    }
    return rf_fail_truncated(err);
}

static void on_error(png_structp png, const char *message)
{
    rf_error_set(png_get_error_ptr(png), RF_ERR_INPUT, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message)
{
    (void)png, (void)message;
}

static void read_bytes(png_structp png, png_bytep out, size_t n_bytes)
{
    rf_str *rest = png_get_io_ptr(png);
    if (n_bytes > rest->n)
        png_error(png, "it is cut short");
    memcpy(out, rest->p, n_bytes);
    *rest = rf_str_from(*rest, n_bytes);
}

static bool read_pixels(png_structp png, png_infop info, rf_pixels *pixels, rf_error *err)
{
    /* Skips the chunks that no pixel depends on. Text and profiles are compressed, and may be huge. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int n_passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);

    int n_channels = png_get_channels(png, info);
    if (!rf_pixels_alloc(pixels, png_get_image_width(png, info), png_get_image_height(png, info), n_channels, err))
        return false;
    for (int pass = 0; pass < n_passes; pass++)
        for (int y = 0; y < pixels->height; y++)
            png_read_row(png, pixels->rgb + (size_t)y * pixels->width * n_channels, NULL);
    if (n_channels == 4)
        rf_pixels_flatten(pixels);
    return true;
}

static bool try_read_pixels(png_structp png, png_infop info, rf_pixels *pixels, rf_error *err)
{
    if (setjmp(png_jmpbuf(png)))
        return false;
    return read_pixels(png, info, pixels, err);
}

static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png ? png_create_info_struct(png) : NULL;
    if (info)
        png_set_read_fn(png, &file, read_bytes);
    bool ok = info ? try_read_pixels(png, info, pixels, err) : rf_fail_memory(err);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}

const rf_image_codec rf_png_codec = {"PNG", "image/png", recognises, read_header, decode};
