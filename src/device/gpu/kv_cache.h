/* A program's KV caches and recurrent states. kernels/kv_page.h has the layout of a page. A page holds all
 * layers, and so does a slot, so each pool fills from its start, and takes memory only as far as it is used.
 */
#pragma once

#include "device/gpu/gpu.h"

enum cache_pool {
    POOL_FULL_PAGES = CACHE_GROUP_FULL,
    POOL_WINDOW_PAGES = CACHE_GROUP_WINDOW,
    POOL_STATES,
    CACHE_POOLS
};

enum { CACHE_UNIT = 16 }; /* bytes */

struct entry_layout {
    size_t key_dim, value_dim, bits;
    bool has_values;
    size_t hadamard; /* how many numbers one transform takes; 0 for floats */
    size_t chunks, bytes;
};

struct entry_layout entry_layout_of(const yoke_array *cache, size_t bits);

struct cache_pools {
    struct gpu_buffer *buffers[CACHE_POOLS];
    size_t strides[CACHE_POOLS];
};

/* Free them after a failure too. */
bool cache_pools_create(struct cache_pools *pools, const struct gpu *gpu, const struct footprint *footprint,
                        const struct capacity *capacity);
void cache_pools_free(struct cache_pools *pools, const struct gpu *gpu);

/* Sees to it that all pages and slots of these runs have memory. If they need more, it drains the queue. */
bool cache_pools_cover(struct cache_pools *pools, const struct gpu *gpu, const struct seq_chunk *chunks,
                       size_t count);

/* As program_read_cache and program_write_cache, for a cache that is at `offset` in each page or slot. */
bool cache_pools_move(struct cache_pools *pools, const struct gpu *gpu, const yoke_array *array,
                      size_t offset, const struct seq_chunk *chunk, uint8_t *records, bool inwards);
