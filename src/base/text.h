/* From bytes to UTF-8. */
#pragma once

#include "base/buffer.h"

/* Makes UTF-8 of what an editor or a shell has saved: that, or UTF-16, which has a byte order mark. */
bool text_decode(const char *name, struct buffer *text);

/* How many bytes at the start are whole characters. */
size_t text_valid_size(const char *bytes, size_t size);

/* Appends them, with U+FFFD for each byte that is part of no character. */
bool text_append_mended(struct buffer *text, const char *bytes, size_t size);
