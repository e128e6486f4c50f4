/* Inside the module: one decoder for each format. Each checks the sizes before it decodes. */
#pragma once

#include "base/memory.h"
#include "image/bitmap.h"

struct image_reader {
    const uint8_t *file;
    size_t size, offset; /* the second is for decoders that read in pieces */
    struct bitmap bitmap;
    unsigned orientation; /* EXIF's, or 0 */
};

bool decode_jpeg(struct image_reader *file_reader);
bool decode_png(struct image_reader *file_reader);
bool decode_webp(struct image_reader *file_reader);
bool decode_gif(struct image_reader *file_reader);

/* Copies the file's next bytes, and gives how many there were. */
size_t image_reader_take(struct image_reader *file_reader, void *bytes, size_t size);

/* Of EXIF data with or without its "Exif" header. 0 if that has none, or is damaged. */
unsigned exif_orientation(const uint8_t *data, size_t size);

#define damaged_image(format, reason) failure("it is a damaged or unsupported %s file: %s", format, reason)
