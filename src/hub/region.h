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

/* Files and messages hold these as they are. Patches of one tensor have the same first three members. */
struct byte_region {
    uint64_t shard;         /* the file, by its number in the model */
    uint64_t start, stride; /* where the grid begins in the file, and the bytes of its rows */
    struct extent rows, bytes;
    uint64_t tag; /* for the owner of a list */
};

static inline uint64_t patch_size(const struct byte_region *patch)
{
    return extent_size(patch->rows) * extent_size(patch->bytes);
}

/* Whether it has bytes, all inside a file of this size. Patches from outside must pass this first. */
bool patch_fits(const struct byte_region *patch, uint64_t file_size);

/* From its first byte in the file to its last. */
struct extent patch_hull(const struct byte_region *patch);

/* Gives what lies in an extent of the file: the end of a row, whole rows, and the start of a row. */
enum { CLIPPED_PARTS = 3 };
size_t patch_clip(const struct byte_region *patch, struct extent extent, struct byte_region parts[static CLIPPED_PARTS]);

/* Copies a patch's rows, which are so many bytes apart on either side. */
void patch_copy(const struct byte_region *patch, void *to, size_t to_pitch, const void *from, size_t from_pitch);

/* A zeroed list is empty. Release `items` with free. */
struct byte_regions {
    struct byte_region *items;
    size_t count, capacity;
};

/* Both leave out what is empty. */
bool patches_add(struct byte_regions *list, const struct byte_region *patch);
bool patches_add_clipped(struct byte_regions *list, const struct byte_region *patch, struct extent extent);

uint64_t patches_size(const struct byte_region *patches, size_t count);
void patches_sort(struct byte_regions *list);

/* Sorts the list, and leaves each of its bytes in it once. Tags are lost. */
bool patches_tidy(struct byte_regions *list);

/* Cuts `wanted` into parts that each lie in one `holder` of a sorted list, or in none, which is NULL. */
typedef bool patch_visitor(void *context, const struct byte_region *part, const struct byte_region *holder);
bool patches_cover(const struct byte_regions *list, const struct byte_region *wanted, patch_visitor *visit,
                   void *context);
