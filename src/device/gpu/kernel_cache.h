/* Compiled kernels on disk, under kernels-1 in yoke's cache folder. A file's name is a hash of all that went
 * into it, and it ends with a checksum, so a damaged one is only compiled again. */
#pragma once

#include "base/buffer.h"

/* Creates the folder, and gives the path for these texts, of which the last is NULL. Release it with free. */
char *kernel_cache_path(const char *const *texts, const char *extension);

/* Fills an empty buffer, without the checksum. Returns whether the file was there and whole. */
bool kernel_cache_read(const char *path, struct buffer *bytes);
bool kernel_cache_write(const char *path, const void *data, size_t size);

/* Any file of at most a few hundred megabytes, as it is. */
bool kernel_cache_read_raw(const char *path, struct buffer *bytes);
