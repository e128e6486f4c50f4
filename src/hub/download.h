/* Brings one file of a commit into the cache: snapshots/COMMIT/NAME, a link to blobs/HASH. */
#pragma once

#include "hub/listing.h"

bool download_is_done(const struct repository *repository, const struct hub_file *file);

/* Bytes that the file will still take from the disk. */
uint64_t download_remainder(const struct repository *repository, const struct hub_file *file);

/* Fails if the hub withholds it. */
bool download_check_hash(const struct repository *repository, const struct hub_file *file);

bool download(struct repository *repository, const struct hub_file *file);
