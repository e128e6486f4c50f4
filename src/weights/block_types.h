/* GGUF's quantised types, whose blocks hold codes and scales side by side. The K and IQ types run as those
 * blocks. The others are formats that safetensors files have too, once their parts are taken apart. */
#pragma once

#include "weights/format.h"

struct block_type {
    const char *name;
    uint32_t number; /* in files */
    size_t items, bytes;
    struct format format;
    size_t lone_half; /* where an F16 is that leaves whole words, if the bytes are no multiple of 4 */
};

/* These two give NULL if there is none. */
const struct block_type *block_type_numbered(uint32_t number);
const struct block_type *block_type_named(const char *name);

const struct block_type *superblock_info(enum superblock_type type);

/* Puts so many stored blocks into a row, from a column on. */
void blocks_to_row(const struct block_type *type, const uint8_t *blocks, size_t count, struct rows *rows,
                   size_t row, size_t column);

void superblocks_decode(enum superblock_type type, const uint8_t *blocks, size_t columns, float *values);

/* Sets the units of random superblocks, so that their values are about as large as trained weights. */
void superblocks_tame(enum superblock_type type, uint8_t *blocks, size_t count);

/* Writes one superblock of each of `count` rows as superblock_unpack.h reads them: any lone F16s as [lanes],
 * and then the words as [words][lanes]. */
void superblocks_transpose(enum superblock_type type, const uint8_t *blocks, size_t stride, size_t count,
                           size_t lanes, uint8_t *to);
