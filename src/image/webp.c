/* libwebp's decoder for animations reads still images too. */
#include <webp/demux.h>

#include "base/memory_tracker.h"
#include "image/decoders.h"

/* It holds two canvases, and a lossless frame. */
enum { DECODER_BYTES_PER_PIXEL = 12 };

static bool read_first_frame(struct image_reader *file_reader)
{
    WebPAnimDecoder *decoder = WebPAnimDecoderNew(&(WebPData){file_reader->file, file_reader->size}, NULL);
    uint8_t *rgba;
    int milliseconds;
    WebPChunkIterator exif;
    bool ok = (decoder && WebPAnimDecoderGetNext(decoder, &rgba, &milliseconds)) ||
              damaged_image("WebP", "its pixels cannot be decoded");
    if (ok)
        bitmap_blend_onto_white(&file_reader->bitmap, rgba);
    if (ok && WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder), "EXIF", 1, &exif)) {
        file_reader->orientation = exif_orientation(exif.chunk.bytes, exif.chunk.size);
        WebPDemuxReleaseChunkIterator(&exif);
    }
    WebPAnimDecoderDelete(decoder);
    return ok;
}

bool decode_webp(struct image_reader *file_reader)
{
    WebPDemuxer *demuxer = WebPDemux(&(WebPData){file_reader->file, file_reader->size});
    if (!demuxer)
        return damaged_image("WebP", "it is cut off, or its chunks are malformed");
    size_t width = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH),
           height = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT);
    WebPDemuxDelete(demuxer);
    if (!bitmap_create(&file_reader->bitmap, width, height, CHANNELS) ||
        !memory_claim(width * height * DECODER_BYTES_PER_PIXEL))
        return false;
    bool ok = read_first_frame(file_reader);
    memory_unclaim(width * height * DECODER_BYTES_PER_PIXEL);
    return ok;
}
