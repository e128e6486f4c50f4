#include "graph/validate.h"

static bool lists_pages(const yoke_array *cache, const struct seq_chunk *chunk, size_t first_position)
{
    const struct page_table *table =
        &chunk->tables[cache->kv_cache.window ? CACHE_GROUP_WINDOW : CACHE_GROUP_FULL];
    return table->first <= first_position / PAGE_TOKENS &&
           table->first + table->count >= divide_up(chunk->position + chunk->count, PAGE_TOKENS);
}

static bool has_embeddings(const yoke_array *array, const struct step *step)
{
    for (size_t row = 0; step->multimodal && row < step->rows; row++)
        if (step->multimodal[row].embedding > step->embeddings.count)
            return false;
    return step->embeddings.count == 0 || step->embeddings.width == shape_items(&array->shape);
}

static bool looks_within_chunks(const struct step *step)
{
    const struct multimodal_row *row = step->multimodal;
    for (size_t i = 0; row && i < step->chunk_count; i++)
        for (size_t left = step->chunks[i].count; left > 0; left--, row++)
            if (row->lookahead >= left || (row->lookahead && row[1].lookahead != row->lookahead - 1))
                return false;
    return true;
}

bool subgraph_check_step(const struct subgraph *part, const struct step *step)
{
    if (!looks_within_chunks(step))
        return failure("a rank sent a step with part of an image that must be whole");
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array->operation == OP_INPUT_EMBEDS && array != part->input && !has_embeddings(array, step))
            return failure("a rank sent a step without its images' embeddings");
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
