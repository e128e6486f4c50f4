/* One weight file as this machine has it: whole, or as regions in the packs of a folder. */
#pragma once

#include "base/pinned_file.h"
#include "hub/pack.h"

struct shard {
    const char *name;   /* within the model */
    const char *key;    /* the hub's hash of the file, or for a plain folder one of its name and stamp */
    const char *path;   /* where the whole file is or would be */
    const char *folder; /* of its packs */
    uint64_t number, size;
    bool whole;
    struct pinned_file file; /* if it is whole */
    bool streamed;           /* rank 0 has it whole */

    struct pack *packs;
    struct byte_regions held; /* sorted. A tag is an index into `lodgings` */
    struct lodging {
        size_t pack;
        uint64_t offset;
    } * lodgings;
    size_t pack_count, pack_capacity, lodging_count, lodging_capacity;
};

/* Some bytes that belong to no tensor. */
static inline struct byte_region shard_bytes(const struct shard *shard, struct extent extent)
{
    return (struct byte_region){
        .shard = shard->number, .stride = shard->size, .rows = {0, 1}, .bytes = extent};
}

/* Takes the file at its path as the whole one, with the bytes that it has now. */
bool shard_pin(struct shard *shard, bool stays_open);

/* Finds the packs that are on the disk now. Those that cannot be read are as good as absent. */
bool shard_scan(struct shard *shard);
void shard_free(struct shard *shard);

/* Adds a pack. Many threads may do so at once, but not while any makes one of the calls below. */
bool shard_keep(struct shard *shard, const struct byte_region *regions, size_t count, const void *data,
                bool checked);

/* Writes a checked pack, which the next scan finds. Other threads may read meanwhile. */
bool shard_write(const struct shard *shard, const struct byte_region *regions, size_t count,
                 const void *data);

/* Puts the region's rows `pitch` bytes apart. If that is its stride, what lies between them may be filled
 * too. Any number of threads may read. */
bool shard_read(const struct shard *shard, const struct byte_region *region, void *data, size_t pitch);

/* Asks the disk for the region, and does not wait. */
void shard_read_ahead(const struct shard *shard, const struct byte_region *region);

/* Appends what this machine lacks of the region, and marks the packs that have the rest as wanted. */
bool shard_find_missing(struct shard *shard, const struct byte_region *region, struct byte_regions *missing);

/* Appends what this machine has of the region in a whole file or in checked packs. */
bool shard_find_checked(const struct shard *shard, const struct byte_region *region,
                        struct byte_regions *found);

/* Whether a wanted pack is unchecked. */
bool shard_in_doubt(const struct shard *shard);

/* Appends the regions of all unchecked packs. */
bool shard_list_unchecked(const struct shard *shard, struct byte_regions *list);

/* Approves the unchecked packs, or deletes them. */
bool shard_settle(struct shard *shard, bool approved);

/* Drops the wanted packs that are damaged. */
void shard_verify(struct shard *shard);

/* Deletes the unchecked packs that hold the header. */
void shard_forget_header(struct shard *shard);
