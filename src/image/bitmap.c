#include "image/bitmap.h"

#include <string.h>

#include "base/memory.h"

bool bitmap_check_size(size_t width, size_t height)
{
    if (width == 0 || height == 0)
        return failure("it has no pixels");
    return (larger(width, height) <= LONGEST_IMAGE_SIDE && width * height <= MOST_IMAGE_PIXELS) ||
           failure("it has %zu x %zu pixels, but the limits are %d million in all and %d for a side", width,
                   height, MOST_IMAGE_PIXELS / 1000000, LONGEST_IMAGE_SIDE);
}

bool bitmap_create(struct bitmap *bitmap, size_t width, size_t height, size_t channels)
{
    *bitmap = (struct bitmap){width, height, NULL};
    return bitmap_check_size(width, height) && (bitmap->pixels = allocate(width * height, channels));
}

void bitmap_free(struct bitmap *bitmap)
{
    deallocate(bitmap->pixels);
    *bitmap = (struct bitmap){0};
}

void bitmap_blend_onto_white(struct bitmap *bitmap, const uint8_t *rgba)
{
    for (size_t i = 0; i < bitmap->width * bitmap->height; i++, rgba += CHANNELS + 1) {
        unsigned alpha = rgba[CHANNELS];
        for (size_t channel = 0; channel < CHANNELS; channel++)
            bitmap->pixels[i * CHANNELS + channel] =
                (rgba[channel] * alpha + 255 * (255 - alpha) + 127) / 255;
    }
}

bool bitmap_orient(struct bitmap *bitmap, unsigned orientation)
{
    if (orientation < 2 || orientation > 8)
        return true;
    bool transposes = orientation >= 5;
    bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
    bool mirrors_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    size_t width = bitmap->width, height = bitmap->height;
    struct bitmap upright;
    if (!bitmap_create(&upright, transposes ? height : width, transposes ? width : height, CHANNELS))
        return false;
    for (size_t y = 0; y < height; y++)
        for (size_t x = 0; x < width; x++) {
            size_t across = mirrors_x ? width - 1 - x : x, down = mirrors_y ? height - 1 - y : y;
            memcpy(transposes ? bitmap_at(&upright, down, across) : bitmap_at(&upright, across, down),
                   bitmap_at(bitmap, x, y), CHANNELS);
        }
    bitmap_free(bitmap);
    *bitmap = upright;
    return true;
}
