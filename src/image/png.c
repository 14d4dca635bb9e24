/* png.c: PNG, through libpng. A file is a signature and then chunks: a length, a type, the data, and a CRC. */
#include <png.h>
#include <stdlib.h>
#include <zlib.h>

#include "image/codec.h"

#define SIGNATURE "\x89PNG\r\n\x1A\n"

enum { FRAME_BYTES = 12, IHDR_BYTES = 13, ANCILLARY_BIT = 0x20, MAX_PIXEL_BYTES = 8, SLACK_BYTES = 1 << 16 };

static bool recognises(rf_str head)
{
    const size_t first_type = strlen(SIGNATURE) + 4;
    return head.n > first_type && rf_str_starts(head, SIGNATURE) &&
           rf_str_starts(rf_str_from(head, first_type), "IHDR");
}

/* Checks that the file is whole, which libpng would find out only by decoding it. */
static bool scan_chunks(rf_str file, rf_image_header *header, rf_error *err)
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

typedef struct {
    rf_str unread;
    size_t n_allowed; /* of those bytes, for the current row */
    bool lacks_memory;
    rf_error *err;
} decoder;

static void on_error(png_structp png, const char *message)
{
    decoder *d = png_get_error_ptr(png);
    if (d->lacks_memory)
        (void)rf_fail_memory(d->err);
    else
        rf_error_set(d->err, RF_ERR_INPUT, "%s", message);
    png_longjmp(png, 1);
}

/* libpng reports a lack of memory as it does damage. */
static png_voidp allocate(png_structp png, png_alloc_size_t n_bytes)
{
    void *memory = malloc(n_bytes);
    ((decoder *)png_get_mem_ptr(png))->lacks_memory |= !memory;
    return memory;
}

static void on_warning(png_structp png, const char *message)
{
    (void)png, (void)message;
}

static void read_bytes(png_structp png, png_bytep out, size_t n_bytes)
{
    decoder *d = png_get_io_ptr(png);
    if (n_bytes > d->unread.n)
        png_error(png, "it is cut short");
    if (n_bytes > d->n_allowed)
        png_error(png, "it has more data than pixels");
    memcpy(out, d->unread.p, n_bytes);
    d->unread = rf_str_from(d->unread, n_bytes);
    d->n_allowed -= n_bytes;
}

static bool read_pixels(png_structp png, png_infop info, rf_pixels *pixels, decoder *d)
{
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int n_passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);

    int n_channels = png_get_channels(png, info);
    if (!rf_pixels_alloc(pixels, png_get_image_width(png, info), png_get_image_height(png, info), n_channels, d->err))
        return false;
    for (int pass = 0; pass < n_passes; pass++)
        for (int y = 0; y < pixels->height; y++) {
            /* After the last row libpng inflates whatever is left, which may be a thousand times the file. */
            d->n_allowed = 2 * MAX_PIXEL_BYTES * (size_t)pixels->width + SLACK_BYTES;
            png_read_row(png, pixels->rgb + (size_t)y * pixels->width * n_channels, NULL);
        }
    if (n_channels == 4)
        rf_pixels_flatten(pixels);
    return true;
}

static bool try_read(png_structp png, png_infop info, rf_pixels *pixels, decoder *d)
{
    if (setjmp(png_jmpbuf(png)))
        return false;
    png_set_read_fn(png, d, read_bytes);
    /* Skips the chunks that no pixel depends on, whatever their size. Text and profiles may be huge. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_chunk_malloc_max(png, PNG_UINT_31_MAX);
    png_read_info(png, info);
    return !pixels || read_pixels(png, info, pixels, d);
}

/* With NULL for `pixels`, it only checks the chunks before them. */
static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    decoder d = {file, SIZE_MAX, .err = err};
    png_structp png = png_create_read_struct_2(PNG_LIBPNG_VER_STRING, &d, on_error, on_warning, &d, allocate, NULL);
    png_infop info = png ? png_create_info_struct(png) : NULL;
    bool ok = info ? try_read(png, info, pixels, &d) : rf_fail_memory(err);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}

static bool read_header(rf_str file, rf_image_header *header, rf_error *err)
{
    return scan_chunks(file, header, err) && decode(file, NULL, err);
}

const rf_image_codec rf_png_codec = {"PNG", "image/png", recognises, read_header, decode};
