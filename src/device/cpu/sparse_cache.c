#include "device/cpu/sparse_cache.h"

enum { ROWS_WORTH_SHARING = 16 };

struct sparse_cache sparse_cache_of(const struct cpu_context *machine, const yoke_array *cache,
                                    const struct instruction *instruction)
{
    struct page_layout layout = page_layout_of(cache, machine->cache_bits);
    return (struct sparse_cache){layout,
                                 cache->kv_cache.stride,
                                 cache->shape.sizes[1],
                                 page_record_bytes(&layout),
                                 instruction ? instruction->cache : NULL,
                                 instruction ? instruction->cache_stride : 0};
}

size_t sparse_page_bytes(const struct sparse_cache *cache)
{
    return round_up(cache->kv_heads * divide_up(PAGE_TOKENS, cache->stride) * cache->record_bytes, LINE);
}

static void write_rows(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    struct sparse_cache cache = sparse_cache_of(job->machine, instruction->array, instruction);
    for (size_t row = first; row < end; row++) {
        size_t position;
        const struct seq_chunk *chunk = chunk_of_row(job->machine->step, row, &position);
        for (size_t head = 0; (position + 1) % cache.stride == 0 && head < cache.kv_heads; head++) {
            size_t line = row * cache.kv_heads + head;
            uint8_t *record = sparse_record(&cache, chunk, head, position / cache.stride);
            page_convert_record(job->machine->kernels, &cache.layout, false,
                                (float *)instruction->inputs[0] + line * cache.layout.width, record, false);
            if (instruction->inputs[1])
                page_convert_record(job->machine->kernels, &cache.layout, true,
                                    (float *)instruction->inputs[1] + line * cache.layout.value_dim, record,
                                    false);
        }
    }
}

void sparse_cache_write(const struct cpu_context *machine, const struct instruction *instruction)
{
    pool_run(machine->pool, machine->step->rows, ROWS_WORTH_SHARING, write_rows,
             &(struct thread_job){machine, instruction});
}

void sparse_cache_move(const struct sparse_cache *cache, const struct seq_chunk *chunk, uint8_t *records,
                       bool inwards)
{
    size_t end = (chunk->position + chunk->count) / cache->stride;
    for (size_t entry = chunk->position / cache->stride; entry < end; entry++)
        for (size_t head = 0; head < cache->kv_heads; head++, records += cache->record_bytes)
            move_bytes(sparse_record(cache, chunk, head, entry), records, cache->record_bytes, inwards);
}
