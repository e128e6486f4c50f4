/* A part's cache on the device. Memory there is taken when it is allocated, so the tables start empty and
 * grow.
 *
 * Attention's token has the line `page * PAGE_TOKENS + position % PAGE_TOKENS`. A recurrent slot has the line
 * `slot + 1`, and line 0 stays zero, for sequences that start. */
#pragma once

#include "device/ggml/backend_device.h"

/* Attention's kernels want a multiple of so many lines. */
enum { LINE_UNIT = 256 };

/* Tables grow together with the others of their sort. */
enum { SORT_RECURRENT = CACHE_GROUPS, SORTS };

/* One operation's. */
struct layer_cache {
    const yoke_array *array;
    struct cache_form form;
    struct tensor_context tensor_context;
    tensor *tables[2]; /* (heads * width, lines) */
};

struct cache {
    struct backend_device *unit;
    size_t most_lines[SORTS]; /* 0 if there is no such operation */
    size_t window;            /* the widest */
    size_t generation;        /* changes with the tables */
    size_t count;
    struct layer_cache bins[];
};

struct cache *cache_create(struct backend_device *unit, const struct subgraph *part,
                           const struct capacity *capacity);
void cache_free(struct cache *cache); /* takes NULL too */

const struct layer_cache *cache_bin(const struct cache *cache, const yoke_array *array);

static inline size_t line_of(const struct page_table *table, size_t position)
{
    return (size_t)page_of(table, position) * PAGE_TOKENS + position % PAGE_TOKENS;
}

bool cache_reserve(struct cache *cache, size_t sort, size_t lines);

/* As program_read_cache and program_write_cache. */
bool cache_move(struct cache *cache, const yoke_array *array, const struct seq_chunk *chunk, uint8_t *records,
                bool inwards);

/* Zeroes the keys and values that a step has written. A GPU multiplies masked ones by zero, so any that are
 * NaN or Inf would spoil other sequences. */
void cache_scrub(const struct cache *cache, const struct step *step);

/* Hadamard's transform of each `group` numbers, scaled so that it is its own inverse. */
bool cache_scramble(float *x, size_t count, size_t group);
