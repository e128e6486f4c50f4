/* A KV cache that is read entry by entry. A page holds [KV heads][entries] records, so that an entry is in
 * one place. Those that a query wants are gathered into the layout of page.h, and meet the kernels of dense
 * attention. */
#pragma once

#include "device/cpu/instruction.h"
#include "device/cpu/page.h"

struct sparse_cache {
    struct page_layout layout;
    size_t stride, kv_heads, record_bytes;
    uint8_t *pages;
    size_t page_stride;
};

/* The instruction is one that writes or reads the cache, or NULL if only sizes matter. */
struct sparse_cache sparse_cache_of(const struct cpu_context *machine, const yoke_array *cache,
                                    const struct instruction *instruction);
size_t sparse_page_bytes(const struct sparse_cache *cache);

/* An entry is on the page of its last token. */
static inline uint8_t *sparse_record(const struct sparse_cache *cache, const struct seq_chunk *chunk,
                                     size_t head, size_t entry)
{
    size_t position = (entry + 1) * cache->stride - 1;
    size_t slot = head * divide_up(PAGE_TOKENS, cache->stride) + position % PAGE_TOKENS / cache->stride;
    return cache->pages + page_of(&chunk->tables[CACHE_GROUP_FULL], position) * cache->page_stride +
           slot * cache->record_bytes;
}

void sparse_cache_write(const struct cpu_context *machine, const struct instruction *instruction);
void sparse_cache_move(const struct sparse_cache *cache, const struct seq_chunk *chunk, uint8_t *records,
                       bool inwards);
