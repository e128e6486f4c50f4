/* From a JPEG, PNG, WebP or GIF file to upright pixels. The file's first bytes tell its format. */
#pragma once

#include "image/bitmap.h"

enum { LARGEST_IMAGE_FILE = 64 << 20 };

/* Transparent parts become white, and an animation gives its first frame. Colour profiles are not applied, as
 * they are not in transformers. Errors speak of the file as "it". A failure leaves the bitmap empty. */
bool image_decode(const uint8_t *file, size_t size, struct bitmap *bitmap);
