/* Pixels in 8-bit RGB. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CHANNELS = 3 };

/* A phone's largest photo has 200 million pixels, and a long screenshot a side of some ten thousand. */
enum { MOST_IMAGE_PIXELS = 210000000, LONGEST_IMAGE_SIDE = 65535 };

/* A zeroed one is empty. */
struct bitmap {
    size_t width, height;
    uint8_t *pixels; /* [height][width][CHANNELS] */
};

static inline size_t bitmap_bytes(const struct bitmap *bitmap)
{
    return bitmap->width * bitmap->height * CHANNELS;
}

static inline uint8_t *bitmap_at(const struct bitmap *bitmap, size_t x, size_t y)
{
    return bitmap->pixels + (y * bitmap->width + x) * CHANNELS;
}

/* Fails unless the sizes are within the limits above. */
bool bitmap_check_size(size_t width, size_t height);

/* Checks the sizes too. A decoder may ask for a fourth channel, and then blends that away. */
bool bitmap_create(struct bitmap *bitmap, size_t width, size_t height, size_t channels);
void bitmap_free(struct bitmap *bitmap);

/* Puts RGBA pixels, which may be the bitmap's own, onto white. */
void bitmap_blend_onto_white(struct bitmap *bitmap, const uint8_t *rgba);

/* Turns and mirrors it as EXIF's orientation, from 1 to 8, says. */
bool bitmap_orient(struct bitmap *bitmap, unsigned orientation);
