/* webp.c: WebP, through libwebp. */
#include <webp/demux.h>

#include "image/codec.h"

static bool recognises(rf_str head)
{
    return head.n > 8 && rf_str_starts(head, "RIFF") && rf_str_starts(rf_str_from(head, 8), "WEBP");
}

/* Finds the bitstream of the first frame, and the header. Both point into the file. */
static bool find_frame(rf_str file, WebPData *bitstream, rf_image_header *header, rf_error *err)
{
    WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
    WebPDemuxer *demuxer = WebPDemuxPartial(&(WebPData){(const uint8_t *)file.p, file.n}, &state);
    WebPIterator frame;
    WebPChunkIterator exif;
    bool has_frame = demuxer && WebPDemuxGetFrame(demuxer, 1, &frame);
    if (has_frame) {
        *bitstream = frame.fragment;
        header->width = frame.width;
        header->height = frame.height;
        WebPDemuxReleaseIterator(&frame);
    }
    if (demuxer && WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif)) {
        header->exif = (rf_str){(const char *)exif.chunk.bytes, exif.chunk.size};
        WebPDemuxReleaseChunkIterator(&exif);
    }
    WebPDemuxDelete(demuxer);
    if (state == WEBP_DEMUX_PARSING_HEADER || state == WEBP_DEMUX_PARSED_HEADER)
        return rf_fail_truncated(err);
    return (has_frame && state == WEBP_DEMUX_DONE) || rf_fail(err, RF_ERR_INPUT, "its chunks are malformed");
}

static bool read_header(rf_str file, rf_image_header *header, rf_error *err)
{
    return find_frame(file, &(WebPData){0}, header, err);
}

static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    WebPData bitstream = {0};
    rf_image_header header = {0};
    if (!find_frame(file, &bitstream, &header, err) || !rf_pixels_alloc(pixels, header.width, header.height, 4, err))
        return false;
    int row_bytes = 4 * pixels->width;
    if (!WebPDecodeRGBAInto(bitstream.bytes, bitstream.size, pixels->rgb, (size_t)row_bytes * pixels->height,
                            row_bytes))
        return rf_fail(err, RF_ERR_INPUT, "its pixels are damaged");
    rf_pixels_flatten(pixels);
    return true;
}

const rf_image_codec rf_webp_codec = {"WebP", "image/webp", recognises, read_header, decode};
