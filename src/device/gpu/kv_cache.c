#include "device/gpu/kv_cache.h"

#include <stdlib.h>

#include "device/cpu/page.h"
#include "device/gpu/queue.h"

/* A pool grows by an eighth or by this much, so that growing seldom stops the GPU. */
enum { LEAST_GROWTH = 64 << 20, SCALE_BYTES = 2 };

struct entry_layout entry_layout_of(const yoke_array *cache, size_t bits)
{
    struct entry_layout entry = {input_width(cache, 0), cache->kv_cache.value_dim, bits, cache->inputs[1],
                                 .hadamard = page_layout_of(cache, bits).scrambled};
    entry.chunks =
        divide_up(entry.key_dim, CHUNK) + (entry.has_values ? divide_up(entry.value_dim, CHUNK) : 0);
    entry.bytes =
        entry.chunks * CHUNK * bits / 8 + (bits < 16 ? round_up(entry.chunks * SCALE_BYTES, CACHE_UNIT) : 0);
    return entry;
}

bool cache_pools_create(struct cache_pools *pools, const struct gpu *gpu, const struct footprint *footprint,
                        const struct capacity *capacity)
{
    for (enum cache_pool pool = 0; pool < CACHE_POOLS; pool++) {
        pools->strides[pool] = pool == POOL_STATES ? footprint->slot : footprint->page[pool];
        size_t size = pools->strides[pool] * (pool == POOL_STATES ? capacity->slots : capacity->pages[pool]);
        if (size && !(pools->buffers[pool] =
                          gpu_allocate(gpu, GPU_MEMORY_RESERVED, size, "the KV cache's addresses")))
            return false;
    }
    return true;
}

void cache_pools_free(struct cache_pools *pools, const struct gpu *gpu)
{
    for (enum cache_pool pool = 0; pool < CACHE_POOLS; pool++)
        gpu_release(gpu, pools->buffers[pool]);
}

static size_t highest_in(const struct page_table *table, size_t highest)
{
    for (size_t i = 0; i < table->count; i++)
        highest = larger(highest, table->pages[i]);
    return highest;
}

bool cache_pools_cover(struct cache_pools *pools, const struct gpu *gpu, const struct seq_chunk *chunks,
                       size_t count)
{
    for (enum cache_pool pool = 0; pool < CACHE_POOLS; pool++) {
        struct gpu_buffer *buffer = pools->buffers[pool];
        size_t highest = 0;
        for (const struct seq_chunk *seq = chunks; buffer && seq < chunks + count; seq++)
            highest = pool == POOL_STATES
                          ? highest_in(&seq->snapshots, larger(highest, larger(seq->slot, seq->restored)))
                          : highest_in(&seq->tables[pool], highest);
        size_t needed = (highest + 1) * pools->strides[pool];
        if (!buffer || needed <= buffer->committed)
            continue;
        size_t size = smaller(needed + larger(needed / 8, LEAST_GROWTH), buffer->size);
        if (gpu->runtime->largest_buffer)
            size = larger(needed, smaller(size, gpu->runtime->largest_buffer));
        if (!gpu_queue_drain(gpu->queue) || !gpu_commit(gpu, buffer, size, "the KV cache"))
            return false;
    }
    return true;
}

static bool transfer(const struct gpu *gpu, struct gpu_view view, void *data, bool inwards)
{
    const struct gpu_runtime_backend *calls = gpu->runtime->calls;
    return inwards ? calls->write(gpu->runtime, view, data) : calls->read(gpu->runtime, view, data);
}

/* A record has each chunk's scale before its codes, and no padding. */
static void move_entry(const struct entry_layout *layout, uint8_t *entry, uint8_t *record, bool inwards)
{
    size_t key_chunks = divide_up(layout->key_dim, CHUNK), chunk_bytes = CHUNK * layout->bits / 8;
    for (size_t chunk = 0; chunk < layout->chunks; chunk++) {
        size_t left = chunk < key_chunks ? layout->key_dim - chunk * CHUNK
                                         : layout->value_dim - (chunk - key_chunks) * CHUNK;
        size_t bytes = divide_up(smaller(left, CHUNK) * layout->bits, 8);
        if (layout->bits < 16) {
            move_bytes(entry + layout->chunks * chunk_bytes + chunk * SCALE_BYTES, record, SCALE_BYTES,
                       inwards);
            record += SCALE_BYTES;
        }
        move_bytes(entry + chunk * chunk_bytes, record, bytes, inwards);
        record += bytes;
    }
}

static bool move_pages(const struct cache_pools *pools, const struct gpu *gpu, const yoke_array *array,
                       size_t offset, const struct seq_chunk *seq, uint8_t *records, bool inwards)
{
    struct entry_layout layout = entry_layout_of(array, gpu->device.info.traits.cache_bits);
    size_t heads = cache_heads(array), record_bytes = device_record_bytes(&gpu->device, array);
    size_t stride = cache_stride_of(array);
    enum cache_group pool = cache_group_of(array);
    uint8_t *entries = allocate(PAGE_TOKENS, layout.bytes);
    bool ok = entries;
    for (size_t done = 0, tokens; ok && done < seq->count; done += tokens) {
        size_t position = seq->position + done, page = page_of(&seq->tables[pool], position);
        tokens = smaller(seq->count - done, PAGE_TOKENS - position % PAGE_TOKENS);
        size_t count = entries_of(array, position, tokens),
               slot = (round_up(position + 1, stride) - 1) % PAGE_TOKENS / stride;
        for (size_t head = 0; ok && count > 0 && head < heads; head++) {
            size_t start = page * pools->strides[pool] + offset +
                           (head * divide_up(PAGE_TOKENS, stride) + slot) * layout.bytes;
            struct gpu_view view = {pools->buffers[pool], start, count * layout.bytes};
            ok = inwards || transfer(gpu, view, entries, false);
            for (size_t i = 0; ok && i < count; i++)
                move_entry(&layout, entries + i * layout.bytes, records + (i * heads + head) * record_bytes,
                           inwards);
            ok = ok && (!inwards || transfer(gpu, view, entries, true));
        }
        records += count * heads * record_bytes;
    }
    free(entries);
    return ok;
}

bool cache_pools_move(struct cache_pools *pools, const struct gpu *gpu, const yoke_array *array,
                      size_t offset, const struct seq_chunk *seq, uint8_t *records, bool inwards)
{
    if (!gpu_queue_drain(gpu->queue) || !cache_pools_cover(pools, gpu, seq, 1))
        return false;
    if (array->operation == OP_KV_WRITE)
        return move_pages(pools, gpu, array, offset, seq, records, inwards);
    struct gpu_view state = {pools->buffers[POOL_STATES], seq->slot * pools->strides[POOL_STATES] + offset,
                             cache_heads(array) * device_record_bytes(&gpu->device, array)};
    return transfer(gpu, state, records, inwards);
}
