#include <openssl/evp.h>

#include "base/macros.h"
#include "base/memory.h"
#include "image/codec.h"
#include "os/thread.h"

enum { SMALL_IMAGE_PIXELS = 4 << 20, FIRST_TRANSPOSED_ORIENTATION = 5 };

static const rf_image_codec *const codecs[] = {&rf_png_codec, &rf_jpeg_codec, &rf_webp_codec};

static const rf_image_codec *codec_of(rf_str head)
{
    for (size_t i = 0; i < RF_COUNT(codecs); i++)
        if (codecs[i]->recognises(head))
            return codecs[i];
    return NULL;
}

bool rf_is_image(rf_str head)
{
    return codec_of(head) != NULL;
}

const char *rf_image_media_type(const rf_image *image)
{
    return image->codec->media_type;
}

static bool fail_damaged(const rf_image_codec *codec, const char *name, rf_error *err)
{
    if (err->code == RF_ERR_MEMORY)
        return false;
    rf_error cause = *err;
    return rf_fail(err, RF_ERR_INPUT, "%s is a %s file that cannot be read (%.200s); save it again, and send all of it",
                   name, codec->name, cause.message);
}

static bool check_size(rf_image_header header, const char *name, rf_error *err)
{
    uint64_t max_pixels = (uint64_t)RF_MAX_IMAGE_PIXELS * (header.can_halve ? 4 : 1);
    uint64_t longer = RF_MAX(header.width, header.height), shorter = RF_MIN(header.width, header.height);
    uint64_t n_pixels = header.can_halve ? RF_ROUND_UP(longer, 2) * RF_ROUND_UP(shorter, 2) : longer * shorter;
    if (n_pixels > max_pixels)
        return rf_fail(err, RF_ERR_INPUT,
                       "%s is too large: %u x %u pixels, over the limit of %d megapixels; scale it down", name,
                       header.width, header.height, (int)(max_pixels / 1000000));
    if (shorter && longer > RF_MAX_ASPECT_RATIO * shorter)
        return rf_fail(err, RF_ERR_INPUT,
                       "%s has %u x %u pixels, and one side may be at most %d times the other; crop it", name,
                       header.width, header.height, RF_MAX_ASPECT_RATIO);
    return true;
}

bool rf_image_open(rf_image *image, rf_str file, const char *name, rf_error *err)
{
    const rf_image_codec *codec = codec_of(file);
    if (!codec)
        return rf_fail(err, RF_ERR_INPUT, "%s is not a PNG, JPEG or WebP image; convert it to one of those", name);
    rf_image_header header = {0};
    bool is_whole = codec->read_header(file, &header, err);
    if (!check_size(header, name, err))
        return false;
    if (is_whole && (!header.width || !header.height))
        is_whole = rf_fail(err, RF_ERR_INPUT, "it has no pixels");
    if (!is_whole)
        return fail_damaged(codec, name, err);

    *image =
        (rf_image){file, codec, (int)header.width, (int)header.height, .orientation = rf_exif_orientation(header.exif)};
    if (image->orientation >= FIRST_TRANSPOSED_ORIENTATION)
        RF_SWAP(int, image->width, image->height);
    return EVP_Digest(file.p, file.n, image->hash, NULL, EVP_sha256(), NULL) || rf_fail_memory(err);
}

bool rf_pixels_alloc(rf_pixels *pixels, uint32_t width, uint32_t height, int n_channels, rf_error *err)
{
    if (!width || !height || (uint64_t)width * height > RF_MAX_IMAGE_PIXELS)
        return rf_fail(err, RF_ERR_INPUT, "it has %u x %u pixels", width, height);
    *pixels = (rf_pixels){rf_alloc((size_t)width * height, n_channels, err), (int)width, (int)height};
    return pixels->rgb != NULL;
}

void rf_pixels_flatten(rf_pixels *pixels)
{
    uint8_t *values = pixels->rgb;
    for (size_t i = 0, n = (size_t)pixels->width * pixels->height; i < n; i++) {
        unsigned alpha = values[4 * i + 3];
        for (int c = 0; c < 3; c++)
            values[3 * i + c] = (uint8_t)((values[4 * i + c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

/* A small file can have hundreds of megabytes of pixels, so large images are decoded one at a time. */
bool rf_image_read(const rf_image *image, int width, int height, rf_pixels *pixels, rf_error *err)
{
    static pthread_mutex_t large_image_lock = PTHREAD_MUTEX_INITIALIZER;
    bool is_large = (size_t)image->width * image->height > SMALL_IMAGE_PIXELS;
    if (is_large)
        pthread_mutex_lock(&large_image_lock);
    rf_pixels stored = {0};
    bool ok = image->codec->decode(image->file, &stored, err) || fail_damaged(image->codec, "an image", err);
    ok = ok && rf_pixels_resize(pixels, width, height, &stored, image->orientation, err);
    free(stored.rgb);
    if (is_large)
        pthread_mutex_unlock(&large_image_lock);
    return ok;
}
