/* One file of the slice store: some regions of one weight file. docs/internals/formats.md has its format. */
#pragma once

#include "hub/region.h"

enum { PACK_VERSION = 1 };

struct pack {
    char *path;
    uint64_t size; /* without the checksums */
    bool checked;  /* its bytes were part of a whole file that had the right hash */
    bool wanted;   /* something that this rank needs is in it */
    bool dropped;
};

/* Where the bytes of the first of so many regions are. The others' follow, each row by row. */
uint64_t pack_data_start(size_t count);

/* Both fill a pack, whose path the caller frees also after a failure. */
bool pack_write(struct pack *pack, const char *folder, const struct byte_region *regions, size_t count,
                const void *data);
bool pack_open(struct pack *pack, const char *folder, const char *name, struct byte_regions *table);

bool is_pack_name(const char *name);

/* Gives memory to free, in which `data` points at the extent. A pack that proves damaged is deleted, so that
 * the next run fetches it again. Any number of threads may read at once. */
void *pack_read(const struct pack *pack, struct extent extent, const char **data);

/* Reads all of it. */
bool pack_verify(const struct pack *pack);

bool pack_approve(struct pack *pack); /* makes it `checked`, for later runs too */
void pack_delete(const struct pack *pack);
