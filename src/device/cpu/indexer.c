/* The indexer of sparse attention: scores every entry of a sparse cache, and keeps the best blocks in a heap.
 *
 * Blocks are ordered by score and then by index, so the picks do not depend on how the work is divided. Where
 * a step has fewer lists than there are threads, each list's blocks are cut into parts, whose heaps are
 * merged. */
#include <math.h>
#include <stdalign.h>
#include <stdlib.h>

#include "device/cpu/attention_tile.h"
#include "device/cpu/sparse_cache.h"

/* The smallest of its items is the first. An item is a score's sort key, and below that the index's
 * complement. */
struct best_blocks {
    size_t count;
    uint64_t items[];
};

struct indexer_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
    const struct indexer *settings;
    struct geometry geometry;
    struct sparse_cache cache;
    size_t heads, parts; /* for each list */
};

/* One list of one token. */
struct index_list {
    const struct seq_chunk *chunk;
    size_t line, row, entries, blocks;
};

static struct indexer_job job_of(const struct cpu_context *machine, const yoke_array *array,
                                 const struct instruction *instruction)
{
    const yoke_array *cache = array->inputs[ATTENTION_CACHE];
    return (struct indexer_job){machine,
                                instruction,
                                &array->indexer,
                                geometry_of(machine, cache, 1),
                                sparse_cache_of(machine, cache, instruction),
                                array->inputs[ATTENTION_QUERIES]->shape.sizes[1] / array->indexer.lists,
                                1};
}

static size_t heap_bytes(const struct indexer_job *job)
{
    return round_up(sizeof(struct best_blocks) + job->settings->count * sizeof(uint64_t), LINE);
}

static size_t tile_count(const struct indexer_job *job)
{
    return divide_up(job->heads, MOST_QUERIES);
}

/* A thread has a heap, a gathered page, the queries, and their tiles. */
struct needs indexer_needs(const struct cpu_context *machine, const yoke_array *array)
{
    struct indexer_job job = job_of(machine, array, NULL);
    return (struct needs){
        .shared = 2 * machine->threads * heap_bytes(&job),
        .own = heap_bytes(&job) + round_up(job.geometry.page.bytes, LINE) +
               round_up(job.heads * query_bytes(&job.geometry), LINE) +
               tile_count(&job) * sizeof(struct attention_tile),
    };
}

static struct index_list list_at(const struct indexer_job *job, size_t line)
{
    struct index_list list = {.line = line, .row = line / job->settings->lists};
    size_t position;
    list.chunk = chunk_of_row(job->machine->step, list.row, &position);
    list.entries = (position + 1) / job->cache.stride;
    list.blocks = divide_up(list.entries, job->settings->block);
    return list;
}

static void heap_offer(struct best_blocks *heap, size_t capacity, uint64_t item)
{
    size_t place = 0;
    if (heap->count < capacity) {
        for (place = heap->count++; place > 0 && heap->items[(place - 1) / 2] > item; place = (place - 1) / 2)
            heap->items[place] = heap->items[(place - 1) / 2];
    } else if (item > heap->items[0]) {
        for (size_t child; (child = 2 * place + 1) < capacity; place = child) {
            child += child + 1 < capacity && heap->items[child + 1] < heap->items[child];
            if (heap->items[child] > item)
                break;
            heap->items[place] = heap->items[child];
        }
    } else {
        return;
    }
    heap->items[place] = item;
}

static uint64_t item_of(float score, size_t block)
{
    uint32_t bits = float_bits(score + 0.0f), key = bits >> 31 ? ~bits : bits | 0x80000000;
    return (uint64_t)key << 32 | ~(uint32_t)block;
}

static void prepare_queries(const struct indexer_job *job, const struct index_list *list, uint8_t *scratch,
                            struct attention_tile *tiles)
{
    const float *queries =
        job->instruction->inputs[ATTENTION_QUERIES] + list->line * job->heads * job->geometry.page.width;
    size_t each = divide_up(job->heads, tile_count(job));
    for (size_t head = 0; head < job->heads; head++) {
        if (head % each == 0)
            tiles[head / each] = (struct attention_tile){
                &job->geometry, .scratch = scratch + head * query_bytes(&job->geometry)};
        queries_add(&tiles[head / each], queries + head * job->geometry.page.width, (struct range){0});
    }
}

static void score_page(const struct indexer_job *job, const struct index_list *list,
                       const struct attention_tile *tiles, const uint8_t *page,
                       float totals[restrict PAGE_TOKENS])
{
    const float *weights = job->instruction->inputs[INDEXER_WEIGHTS];
    float floor = job->settings->relu ? 0 : -INFINITY;
    alignas(LINE) float scores[MOST_QUERIES][PAGE_TOKENS];
    memset(totals, 0, PAGE_TOKENS * sizeof *totals);
    for (size_t head = 0; head < job->heads; tiles++) {
        queries_score(tiles, page, page, scores);
        for (size_t i = 0; i < tiles->count; i++, head++) {
            float weight = weights ? weights[list->line * job->heads + head] : 1;
            for (size_t slot = 0; slot < PAGE_TOKENS; slot++)
                totals[slot] += weight * (scores[i][slot] > floor ? scores[i][slot] : floor);
        }
    }
}

static int compare_indices(const void *a, const void *b)
{
    return (*(const int32_t *)a > *(const int32_t *)b) - (*(const int32_t *)a < *(const int32_t *)b);
}

static bool is_candidate(const struct indexer_job *job, const struct index_list *list, size_t entry)
{
    const yoke_array *array = job->instruction->array;
    if (!array->inputs[INDEXER_CANDIDATES])
        return true;
    size_t count = input_width(array, INDEXER_CANDIDATES);
    int32_t wanted = (int32_t)(entry / job->settings->candidate_block);
    return bsearch(&wanted, indices_of(job->instruction, INDEXER_CANDIDATES) + list->row * count, count,
                   sizeof wanted, compare_indices);
}

static void scan_blocks(const struct indexer_job *job, const struct index_list *list, struct range blocks,
                        struct best_blocks *heap, size_t thread)
{
    const struct indexer *settings = job->settings;
    uint8_t *page = (uint8_t *)own_scratch(job->machine, thread) + heap_bytes(job);
    uint8_t *queries = page + round_up(job->geometry.page.bytes, LINE);
    struct attention_tile *tiles =
        (struct attention_tile *)(queries + round_up(job->heads * query_bytes(&job->geometry), LINE));
    prepare_queries(job, list, queries, tiles);
    size_t end = smaller(blocks.end * settings->block, list->entries), block = blocks.first;
    float best = -INFINITY, totals[PAGE_TOKENS];
    for (size_t start = blocks.first * settings->block; start < end; start += PAGE_TOKENS) {
        size_t count = smaller(PAGE_TOKENS, end - start);
        uint8_t *records[PAGE_TOKENS];
        for (size_t slot = 0; slot < count; slot++)
            records[slot] = sparse_record(&job->cache, list->chunk, 0, start + slot);
        page_gather(&job->geometry.page, records, count, page);
        score_page(job, list, tiles, page, totals);
        for (size_t entry = start; entry < start + count; entry++) {
            if (totals[entry - start] > best && is_candidate(job, list, entry))
                best = totals[entry - start];
            if (entry + 1 < smaller((block + 1) * settings->block, end))
                continue;
            heap_offer(heap, settings->count,
                       item_of(block + settings->local >= list->blocks ? INFINITY : best, block));
            best = -INFINITY;
            block++;
        }
    }
    watchdog_advance(job->machine->watchdog);
}

static void write_list(const struct indexer_job *job, const struct index_list *list,
                       const struct best_blocks *heap)
{
    size_t count = job->settings->count;
    int32_t *out = (int32_t *)job->instruction->out + list->line * (count + job->settings->with_tail);
    for (size_t i = 0; i < count; i++)
        out[i] = list->blocks > count ? (int32_t) ~(uint32_t)heap->items[i] : (int32_t)i;
    if (list->blocks > count)
        qsort(out, count, sizeof *out, compare_indices);
    if (job->settings->with_tail)
        out[count] = (int32_t)larger(list->blocks, count);
}

static struct best_blocks *shared_heap(const struct indexer_job *job, size_t item)
{
    return (struct best_blocks *)(job->machine->shared + item * heap_bytes(job));
}

static void scan_parts(void *context, size_t first, size_t end, size_t thread)
{
    const struct indexer_job *job = context;
    for (size_t item = first; item < end; item++) {
        struct index_list list = list_at(job, item / job->parts);
        struct best_blocks *heap =
            job->parts > 1 ? shared_heap(job, item) : own_scratch(job->machine, thread);
        size_t part = item % job->parts;
        heap->count = 0;
        if (list.blocks > job->settings->count)
            scan_blocks(
                job, &list,
                (struct range){list.blocks * part / job->parts, list.blocks * (part + 1) / job->parts}, heap,
                thread);
        if (job->parts == 1)
            write_list(job, &list, heap);
    }
}

static void merge_parts(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct indexer_job *job = context;
    for (size_t line = first; line < end; line++) {
        struct best_blocks *heap = shared_heap(job, line * job->parts);
        for (size_t part = 1; part < job->parts; part++) {
            const struct best_blocks *other = shared_heap(job, line * job->parts + part);
            for (size_t i = 0; i < other->count; i++)
                heap_offer(heap, job->settings->count, other->items[i]);
        }
        struct index_list list = list_at(job, line);
        write_list(job, &list, heap);
    }
}

void run_indexer(const struct cpu_context *machine, const struct instruction *instruction)
{
    struct indexer_job job = job_of(machine, instruction->array, instruction);
    size_t lines = machine->step->rows * job.settings->lists;
    job.parts = divide_up(machine->threads, lines);
    pool_run(machine->pool, lines * job.parts, 1, scan_parts, &job);
    if (job.parts > 1)
        pool_run(machine->pool, lines, 1, merge_parts, &job);
}
