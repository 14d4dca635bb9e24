/* exif.c: finds the orientation in EXIF data, which is a TIFF header followed by a directory of 12-byte entries. */
#include "image/codec.h"

enum { HEADER_BYTES = 8, ENTRY_BYTES = 12, ORIENTATION_TAG = 0x112, SHORT_TYPE = 3, N_ORIENTATIONS = 8 };

/* A number in the data's byte order; 0 past its end. */
static uint32_t number_at(rf_str tiff, size_t at, int n_bytes)
{
    if (at > tiff.n || tiff.n - at < (size_t)n_bytes)
        return 0;
    uint32_t value = rf_big_endian(tiff, at, n_bytes);
    return tiff.p[0] == 'I' ? __builtin_bswap32(value) >> (32 - 8 * n_bytes) : value;
}

int rf_exif_orientation(rf_str exif)
{
    const rf_str prefix = RF_STR("Exif\0\0");
    rf_str tiff = exif.n >= prefix.n && !memcmp(exif.p, prefix.p, prefix.n) ? rf_str_from(exif, prefix.n) : exif;
    if (tiff.n < HEADER_BYTES || !(rf_str_starts(tiff, "II") || rf_str_starts(tiff, "MM")))
        return 1;
    size_t directory = number_at(tiff, 4, 4);
    for (size_t i = 0, n_entries = number_at(tiff, directory, 2); i < n_entries; i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (number_at(tiff, entry, 2) != ORIENTATION_TAG)
            continue;
        uint32_t value = number_at(tiff, entry + 8, number_at(tiff, entry + 2, 2) == SHORT_TYPE ? 2 : 4);
        return value >= 1 && value <= N_ORIENTATIONS ? (int)value : 1;
    }
    return 1;
}
