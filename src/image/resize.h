/* Resamples with antialiasing, in 8 bits after each of two passes, as Pillow and torchvision do. */
#pragma once

#include "image/bitmap.h"

/* By Pillow's numbers, which processor configs hold. */
enum resize_filter { FILTER_LANCZOS = 1, FILTER_BILINEAR, FILTER_BICUBIC };

/* Makes `resized`, which is empty after a failure. */
bool bitmap_resize(const struct bitmap *bitmap, size_t width, size_t height, enum resize_filter filter,
                   struct bitmap *resized);
