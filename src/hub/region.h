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
struct patch {
    uint64_t shard;         /* the file, by its number in the model */
    uint64_t start, stride; /* where the grid begins in the file, and the bytes of its rows */
    struct extent rows, bytes;
    uint64_t tag; /* for the owner of a list */
};

static inline uint64_t patch_size(const struct patch *patch)
{
    return extent_size(patch->rows) * extent_size(patch->bytes);
}

/* Whether it has bytes, all inside a file of this size. Patches from outside must pass this first. */
bool patch_fits(const struct patch *patch, uint64_t file_size);

/* From its first byte in the file to its last. */
struct extent patch_hull(const struct patch *patch);

/* Gives what lies in an extent of the file: the end of a row, whole rows, and the start of a row. */
enum { CLIPPED_PARTS = 3 };
size_t patch_clip(const struct patch *patch, struct extent extent, struct patch parts[static CLIPPED_PARTS]);

/* Copies a patch's rows, which are so many bytes apart on either side. */
void patch_copy(const struct patch *patch, void *to, size_t to_pitch, const void *from, size_t from_pitch);

/* A zeroed list is empty. Release `items` with free. */
struct patches {
    struct patch *items;
    size_t count, capacity;
};

/* Both leave out what is empty. */
bool patches_add(struct patches *list, const struct patch *patch);
bool patches_add_clipped(struct patches *list, const struct patch *patch, struct extent extent);

uint64_t patches_size(const struct patch *patches, size_t count);
void patches_sort(struct patches *list);

/* Sorts the list, and leaves each of its bytes in it once. Tags are lost. */
bool patches_tidy(struct patches *list);

/* Cuts `wanted` into parts that each lie in one `holder` of a sorted list, or in none, which is NULL. */
typedef bool patch_visitor(void *context, const struct patch *part, const struct patch *holder);
bool patches_cover(const struct patches *list, const struct patch *wanted, patch_visitor *visit,
                   void *context);
