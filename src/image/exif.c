/* EXIF data is a TIFF file, and the orientation is an entry of its first directory. */
#include <string.h>

#include "image/decoders.h"

enum { ORIENTATION_TAG = 0x0112, ENTRY_BYTES = 12, TYPE_SHORT = 3 };

struct tiff {
    const uint8_t *data;
    size_t size;
};

/* 0 beyond the end. */
static size_t number_at(struct tiff tiff, size_t offset, size_t bytes)
{
    size_t number = 0;
    for (size_t i = 0; offset + bytes <= tiff.size && i < bytes; i++)
        number = number << 8 | tiff.data[offset + (tiff.data[0] == 'M' ? i : bytes - 1 - i)];
    return number;
}

unsigned exif_orientation(const uint8_t *data, size_t size)
{
    static const char header[] = "Exif\0";
    size_t skipped = size >= sizeof header && memcmp(data, header, sizeof header) == 0 ? sizeof header : 0;
    struct tiff tiff = {data + skipped, size - skipped};
    if (number_at(tiff, 2, 2) != 42)
        return 0;
    size_t directory = number_at(tiff, 4, 4), count = number_at(tiff, directory, 2);
    for (size_t entry = directory + 2; count-- > 0; entry += ENTRY_BYTES)
        if (number_at(tiff, entry, 2) == ORIENTATION_TAG)
            return number_at(tiff, entry + 8, number_at(tiff, entry + 2, 2) == TYPE_SHORT ? 2 : 4);
    return 0;
}
