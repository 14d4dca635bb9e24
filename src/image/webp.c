/* webp.c: WebP, through libwebp. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/codec.h"

static bool recognises(rf_str head)
{
    return head.n > 8 && rf_str_starts(head, "RIFF") && rf_str_starts(rf_str_from(head, 8), "WEBP");
}

/* An animation's first frame may cover only part of the canvas. The rest is transparent. */
typedef struct {
    WebPData bitstream;
    int left, top;
} first_frame;

/* The frame and the header point into the file. */
static bool find_frame(rf_str file, first_frame *first, rf_image_header *header, rf_error *err)
{
    WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
    WebPDemuxer *demuxer = WebPDemuxPartial(&(WebPData){(const uint8_t *)file.p, file.n}, &state);
    WebPIterator frame;
    WebPChunkIterator exif;
    bool has_frame = demuxer && WebPDemuxGetFrame(demuxer, 1, &frame);
    if (has_frame) {
        *first = (first_frame){frame.fragment, frame.x_offset, frame.y_offset};
        header->width = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH);
        header->height = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT);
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
    return find_frame(file, &(first_frame){0}, header, err);
}

static bool decode(rf_str file, rf_pixels *pixels, rf_error *err)
{
    first_frame frame = {0};
    rf_image_header header = {0};
    if (!find_frame(file, &frame, &header, err) || !rf_pixels_alloc(pixels, header.width, header.height, 4, err))
        return false;
    size_t row_bytes = 4 * (size_t)pixels->width, start = frame.top * row_bytes + 4 * (size_t)frame.left;
    WebPDecoderConfig config;
    (void)WebPInitDecoderConfig(&config);
    config.output.colorspace = MODE_RGBA;
    config.output.is_external_memory = true;
    config.output.u.RGBA = (WebPRGBABuffer){pixels->rgb + start, (int)row_bytes, row_bytes * pixels->height - start};
    VP8StatusCode status = WebPDecode(frame.bitstream.bytes, frame.bitstream.size, &config);
    WebPFreeDecBuffer(&config.output); /* it leaves external memory alone */
    if (status == VP8_STATUS_OUT_OF_MEMORY)
        return rf_fail_memory(err);
    if (status != VP8_STATUS_OK)
        return rf_fail(err, RF_ERR_INPUT, "its pixels are damaged");
    rf_pixels_flatten(pixels);
    return true;
}

const rf_image_codec rf_webp_codec = {"WebP", "image/webp", recognises, read_header, decode};
