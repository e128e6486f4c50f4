/* Parts of weight files. A tensor is a grid of bytes, and what a rank needs of it is a rectangle. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct extent {
    uint64_t first, end;
};

static inline uint64_t extent_size(struct extent extent)
{
    return extent.end > extent.first ? extent.end - extent.first : 0;
}

/* Files and messages hold these as they are. Regions of one tensor have the same first three members. */
struct byte_region {
    uint64_t shard;         /* the file, by its number in the model */
    uint64_t start, stride; /* where the grid begins in the file, and the bytes of its rows */
    struct extent rows, bytes;
    uint64_t tag; /* for the owner of a list */
};

static inline uint64_t region_size(const struct byte_region *region)
{
    return extent_size(region->rows) * extent_size(region->bytes);
}

/* Whether it has bytes, all inside a file of this size. Regions from outside must pass this first. */
bool region_fits(const struct byte_region *region, uint64_t file_size);

/* From its first byte in the file to its last. */
struct extent region_hull(const struct byte_region *region);

/* Gives what lies in an extent of the file: the end of a row, whole rows, and the start of a row. */
enum { CLIPPED_PARTS = 3 };
size_t region_clip(const struct byte_region *region, struct extent extent,
                   struct byte_region parts[static CLIPPED_PARTS]);

/* Copies a region's rows, which are so many bytes apart on either side. */
void region_copy(const struct byte_region *region, void *to, size_t to_pitch, const void *from,
                 size_t from_pitch);

/* A zeroed list is empty. Release `items` with free. */
struct byte_regions {
    struct byte_region *items;
    size_t count, capacity;
};

/* Both leave out what is empty. */
bool regions_add(struct byte_regions *list, const struct byte_region *region);
bool regions_add_clipped(struct byte_regions *list, const struct byte_region *region, struct extent extent);

uint64_t regions_size(const struct byte_region *regions, size_t count);
void regions_sort(struct byte_regions *list);

/* Sorts the list, and leaves each of its bytes in it once. Tags are lost. */
bool regions_tidy(struct byte_regions *list);

/* Cuts `wanted` into parts that each lie in one `holder` of a sorted list, or in none, which is NULL. */
typedef bool region_visitor(void *context, const struct byte_region *part, const struct byte_region *holder);
bool regions_cover(const struct byte_regions *list, const struct byte_region *wanted, region_visitor *visit,
                   void *context);
