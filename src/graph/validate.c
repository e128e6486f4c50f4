#include "graph/validate.h"

static bool lists_pages(const yoke_array *cache, const struct seq_chunk *run, size_t first_position)
{
    const struct page_table *table = &run->tables[cache->kv_cache.window ? REACH_WINDOW : REACH_ALL];
    return table->first <= first_position / PAGE_TOKENS &&
           table->first + table->count >= divide_up(run->position + run->count, PAGE_TOKENS);
}

bool part_check_step(const struct subgraph *part, const struct step *step)
{
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        for (size_t r = 0; array->operation == OP_KV_WRITE && cache_heads(array) && r < step->run_count; r++)
            if (!lists_pages(array, &step->runs[r],
                             window_start(step->runs[r].position, array->kv_cache.window)))
                return failure("a rank sent a step without the pages that it needs");
    }
    return true;
}

bool part_check_cache(const struct subgraph *part, size_t place, const struct seq_chunk *run)
{
    const yoke_array *array = place < part->count ? part->arrays[place] : NULL;
    return (array && cache_heads(array) > 0 &&
            (array->operation == OP_KV_WRITE ? lists_pages(array, run, run->position) : run->count == 1)) ||
           failure("a rank asked for a part of the cache that is not here");
}
