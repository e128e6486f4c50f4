/* The images that a person names. */
#pragma once

#include "base/json.h"
#include "cli/options.h"

/* Reads a file, a URL or for "-" stdin once, and appends it to a list as struct chat_images has them. It
 * fails unless the image can be decoded. */
bool images_add(json_t *images, const char *source);

/* A new list of those. */
json_t *images_read(const struct words *sources);

/* Puts the images before the text of a conversation's last message. */
bool images_attach(json_t *request, const json_t *images);
