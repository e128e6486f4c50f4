#include "graph/validate.h"

static bool lists_pages(const yoke_array *cache, const struct seq_chunk *chunk, size_t first_position)
{
    const struct page_table *table =
        &chunk->tables[cache->kv_cache.window ? CACHE_GROUP_WINDOW : CACHE_GROUP_FULL];
    return table->first <= first_position / PAGE_TOKENS &&
           table->first + table->count >= divide_up(chunk->position + chunk->count, PAGE_TOKENS);
}

bool subgraph_check_step(const struct subgraph *part, const struct step *step)
{
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        for (size_t r = 0; array->operation == OP_KV_WRITE && cache_heads(array) && r < step->chunk_count;
             r++)
            if (!lists_pages(array, &step->chunks[r],
                             window_start(step->chunks[r].position, array->kv_cache.window)))
                return failure("a rank sent a step without the pages that it needs");
    }
    return true;
}

bool subgraph_check_cache(const struct subgraph *part, size_t place, const struct seq_chunk *chunk)
{
    const yoke_array *array = place < part->count ? part->arrays[place] : NULL;
    return (array && cache_heads(array) > 0 &&
            (array->operation == OP_KV_WRITE ? lists_pages(array, chunk, chunk->position)
                                             : chunk->count == 1)) ||
           failure("a rank asked for a part of the KV cache that is not here");
}
