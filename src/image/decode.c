#include "image/decode.h"

#include <string.h>

#include "image/decoders.h"

/* Those without a decoder are known so that an error can name them. */
static const struct image_format {
    const char *name;
    size_t offset;
    const char *signature;
    bool (*decode)(struct image_reader *file_reader);
} FORMATS[] = {
    {"JPEG", 0, "\xff\xd8\xff", decode_jpeg},
    {"PNG", 0, "\x89PNG", decode_png},
    {"WebP", 8, "WEBP", decode_webp},
    {"GIF", 0, "GIF8", decode_gif},
    {"AVIF", 4, "ftypavi", NULL},
    {"HEIC", 4, "ftyphe", NULL},
    {"HEIC", 4, "ftypmif1", NULL},
    {"video", 4, "ftyp", NULL},
    {"audio", 8, "WAVE", NULL},
    {"TIFF", 0, "II*", NULL},
    {"TIFF", 0, "MM", NULL},
    {"BMP", 0, "BM", NULL},
    {"PDF", 0, "%PDF", NULL},
    {"SVG", 0, "<svg", NULL},
    {"SVG or other XML", 0, "<?xml", NULL},
};

size_t image_reader_take(struct image_reader *file_reader, void *bytes, size_t size)
{
    size = smaller(size, file_reader->size - file_reader->offset);
    memcpy(bytes, file_reader->file + file_reader->offset, size);
    file_reader->offset += size;
    return size;
}

static const struct image_format *format_of(const uint8_t *file, size_t size)
{
    for (const struct image_format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++) {
        size_t length = strlen(format->signature);
        if (size >= format->offset + length && memcmp(file + format->offset, format->signature, length) == 0)
            return format;
    }
    return NULL;
}

bool image_decode(const uint8_t *file, size_t size, struct bitmap *bitmap)
{
    const struct image_format *format = format_of(file, size);
    *bitmap = (struct bitmap){0};
    if (size == 0)
        return failure("it is empty");
    if (!format || !format->decode)
        return failure("it is %s, but must be JPEG, PNG, WebP or GIF",
                       format ? format->name : "of no known format");
    struct image_reader file_reader = {file, .size = size};
    if (!format->decode(&file_reader) || !bitmap_orient(&file_reader.bitmap, file_reader.orientation)) {
        bitmap_free(&file_reader.bitmap);
        return false;
    }
    *bitmap = file_reader.bitmap;
    return true;
}
