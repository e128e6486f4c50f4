/* A file as it was when it was opened. Reading it gives those bytes or fails, whatever happens under its
 * name.
 *
 * It stays open, so it outlasts being replaced or deleted. Only so many do as leave the process enough
 * descriptors. The others are opened for each read, which then fails after a replacement too. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

struct pinned_file {
    const char *path; /* which must outlive it */
    struct stat status;
    bool is_open;
    int descriptor;
};

bool pinned_file_open(struct pinned_file *file, const char *path, bool stays_open);
void pinned_file_close(struct pinned_file *file); /* takes a zeroed one too */

/* Any number of threads may read. */
bool pinned_file_read(const struct pinned_file *file, uint64_t offset, void *data, size_t size);

/* Changes with any write to the file, also if its time of modification is set back. */
uint64_t file_stamp(const struct stat *status);
