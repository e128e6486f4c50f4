/* Which commit a revision means, and which files that commit has.
 *
 * A listing is the object that huggingface_hub keeps in trees/COMMIT.json under "files": for each path,
 * its "size", its git "blob_id", and for a large file its "lfs_sha256". */
#pragma once

#include "hub/repository.h"

/* Both set the repository's commit and listing. Where the cache has a snapshot but no listing, the
 * listing holds just the names of the snapshot's files. */
bool listing_from_hub(struct repository *repository, bool insist); /* retries even with a snapshot */
bool listing_from_cache(struct repository *repository);

/* Where the hub cannot list files, adds `name` to the listing if the hub has it. Else does nothing. */
bool listing_look_up(struct repository *repository, const char *name);

/* Records in the cache that the revision means this commit. */
bool listing_record_commit(const struct repository *repository);

struct hub_file {
    const char *name, *hash; /* the hash is as the hub gave it, and may be NULL */
    uint64_t size;
    bool large;
};

bool listing_find(const struct repository *repository, const char *name, struct hub_file *file);
