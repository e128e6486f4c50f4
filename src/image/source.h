/* Gets an image's file from what a request or a command line names. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* What may be read beside data URLs. A zeroed one allows nothing more. */
struct image_access {
    bool urls;          /* http and https */
    const char *folder; /* whose files may be named by a path or a file URL; or NULL */
    bool any_file;      /* for what the person at the terminal names */
};

/* Fills an empty buffer. Errors speak of the image as "it". */
bool image_source_read(const char *source, const struct image_access *access, struct buffer *file);

json_t *image_data_url(const struct buffer *file);
