/* Shares attention over a paged cache among the threads.
 *
 * A tile of queries goes through its context in spans, starts afresh in each, and merges them in order. So
 * where tiles are too few for the threads, those can take a span each, with the same bits. Pages and spans
 * sit at fixed positions and new keys are read back from the pages, so how a prompt was cut into steps
 * changes nothing.
 *
 * Of a sparse cache, a tile gathers each page from the entries that it sees. With indices, a tile is one
 * token's, and positions are places among the entries that the indices name. */
#include "device/cpu/attention_tile.h"
#include "device/cpu/sparse_cache.h"

enum { SPAN_TOKENS = 16 * PAGE_TOKENS, SPARSE_SPAN_ENTRIES = 4 * PAGE_TOKENS };

/* For each thread: the tiles that keep it busy, and the outcomes that there is room for when there are fewer.
 */
enum { ENOUGH_TILES = 4, SHARED_OUTCOMES = 3 * ENOUGH_TILES };

/* Queries of one chunk and one KV head, numbered token by token and then head by head. */
struct query_tile {
    const struct seq_chunk *run;
    size_t row; /* the chunk's first in the step */
    size_t head, first, count;
};

struct attention_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
    const yoke_array *cache;
    struct attention settings;
    struct geometry geometry;
    uint8_t *pages;
    size_t page_stride, span;
    struct sparse_cache sparse; /* its stride is 0 for a dense cache */
    size_t n_kv_heads, group;   /* and the heads to each */
    struct query_tile *tiles;
    size_t tile_count;
    bool stored;

    /* When threads share spans, they take so many of each tile in a round, after those that are done. */
    size_t spans, spans_done;
    size_t partial_attention_bytes; /* they are [tiles][1 + spans]: the tile's so far, and the round's */
};

static struct attention_job work_of(const struct cpu_context *machine, const yoke_array *array)
{
    bool attends = array->operation == OP_ATTENTION;
    const yoke_array *cache = attends ? array->inputs[ATTENTION_CACHE] : array;
    struct attention settings =
        attends ? array->attention : (struct attention){.kv_heads = cache->shape.sizes[1]};
    struct attention_job work = {
        .machine = machine,
        .cache = cache,
        .settings = settings,
        .geometry = geometry_of(machine, cache, settings.scale),
        .span = cache->kv_cache.stride ? SPARSE_SPAN_ENTRIES : SPAN_TOKENS,
        .sparse = sparse_cache_of(machine, cache, NULL),
        .n_kv_heads = settings.kv_heads,
        .group = array->shape.sizes[1] / settings.kv_heads,
    };
    work.geometry.with_lse = settings.with_lse;
    return work;
}

static size_t room_for_outcomes(const struct attention_job *work)
{
    return SHARED_OUTCOMES * work->machine->threads * partial_attention_bytes(&work->geometry, MOST_QUERIES);
}

static size_t page_bytes(const struct attention_job *work)
{
    return work->sparse.stride ? sparse_page_bytes(&work->sparse)
                               : work->cache->shape.sizes[1] * work->geometry.page.bytes;
}

/* A transient cache holds each token at its row in the step. */
static size_t transient_bytes(const struct attention_job *work, size_t rows)
{
    return work->cache->kv_cache.transient ? round_up(divide_up(rows, PAGE_TOKENS) * page_bytes(work), LINE)
                                           : 0;
}

static struct attention_job work_for(const struct cpu_context *machine, const struct instruction *instruction)
{
    struct attention_job work = work_of(machine, instruction->array);
    bool transient = work.cache->kv_cache.transient;
    work.instruction = instruction;
    work.sparse = sparse_cache_of(machine, work.cache, instruction);
    work.pages = transient ? machine->shared + room_for_outcomes(&work) : instruction->cache;
    work.page_stride = transient ? page_bytes(&work) : instruction->cache_stride;
    return work;
}

/* A thread has two outcomes and a tile's queries, and then any gathered page. */
static size_t own_bytes(const struct attention_job *work)
{
    return round_up(2 * partial_attention_bytes(&work->geometry, MOST_QUERIES) +
                        MOST_QUERIES * query_bytes(&work->geometry),
                    LINE);
}

struct needs attention_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    struct attention_job work = work_of(machine, array);
    size_t tiles = rows * work.n_kv_heads * divide_up(work.group, MOST_QUERIES);
    return (struct needs){
        .shared = room_for_outcomes(&work) + transient_bytes(&work, rows) + tiles * sizeof(struct query_tile),
        .own = own_bytes(&work) + (work.sparse.stride ? work.geometry.page.bytes : 0),
        .cache = cache_heads(array) ? page_bytes(&work) : 0,
    };
}

/* The position in the KV cache of a chunk's first token. */
static size_t run_start(const struct attention_job *work, const struct query_tile *tile)
{
    return work->cache->kv_cache.transient ? tile->row : tile->run->position;
}

static uint8_t *page_at(const struct attention_job *work, const struct query_tile *tile, size_t position)
{
    size_t page = work->cache->kv_cache.transient
                      ? position / PAGE_TOKENS
                      : page_of(&tile->run->tables[cache_group_of(work->cache)], position);
    return work->pages + page * work->page_stride +
           (work->settings.first_kv_head + tile->head) * work->geometry.page.bytes;
}

void move_attention_cache(const struct cpu_context *machine, const struct instruction *instruction,
                          const struct seq_chunk *chunk, uint8_t *records, bool inwards)
{
    struct attention_job work = work_for(machine, instruction);
    if (work.sparse.stride) {
        sparse_cache_move(&work.sparse, chunk, records, inwards);
        return;
    }
    size_t size = page_record_bytes(&work.geometry.page);
    for (size_t position = chunk->position; position < chunk->position + chunk->count; position++)
        for (struct query_tile tile = {.run = chunk}; tile.head < work.n_kv_heads;
             tile.head++, records += size)
            page_move_record(&work.geometry.page, page_at(&work, &tile, position), position % PAGE_TOKENS,
                             records, inwards);
}

/* A page has one writer: the tile with the first query of its first new token. */
static void store_pages(const struct attention_job *work, const struct query_tile *tile)
{
    const struct page_layout *layout = &work->geometry.page;
    const struct seq_chunk *run = tile->run;
    const float *keys = work->instruction->written[0], *values = work->instruction->written[1];
    size_t start = run_start(work, tile), head = work->settings.first_kv_head + tile->head;
    size_t first = divide_up(tile->first, work->group),
           end = divide_up(tile->first + tile->count, work->group);
    first = first ? round_up(start + first, PAGE_TOKENS) - start : 0;
    end = smaller(round_up(start + end, PAGE_TOKENS) - start, run->count);
    for (size_t token = first; token < end; token++) {
        size_t position = start + token, line = (tile->row + token) * work->cache->shape.sizes[1] + head;
        page_store(work->machine->kernels, layout, keys + line * layout->width,
                   values ? values + line * layout->value_dim : NULL, page_at(work, tile, position),
                   position % PAGE_TOKENS);
    }
}

static bool has_indices(const struct attention_job *work)
{
    return work->instruction->array->inputs[ATTENTION_INDICES];
}

static size_t token_of(const struct attention_job *work, const struct query_tile *tile, size_t query)
{
    return (tile->first + query) / work->group;
}

/* The entries of a sparse cache that are complete at a query's token. */
static size_t entries_at(const struct attention_job *work, const struct query_tile *tile, size_t query)
{
    return (tile->run->position + token_of(work, tile, query) + 1) / work->sparse.stride;
}

static const int32_t *tile_indices(const struct attention_job *work, const struct query_tile *tile)
{
    const yoke_array *array = work->instruction->array;
    size_t list = (array->first_head + tile->head * work->group) / work->settings.list_heads;
    return indices_of(work->instruction, ATTENTION_INDICES) + list * input_width(array, ATTENTION_INDICES) +
           (tile->row + token_of(work, tile, 0)) * shape_items(&array->inputs[ATTENTION_INDICES]->shape);
}

/* Indices rise, so those that name complete entries come first. */
static size_t selected_entries(const struct attention_job *work, const struct query_tile *tile)
{
    const int32_t *indices = tile_indices(work, tile);
    size_t entries = entries_at(work, tile, 0), block = work->settings.block;
    size_t count =
        smaller(input_width(work->instruction->array, ATTENTION_INDICES), divide_up(entries, block));
    while (count > 0 && (size_t)indices[count - 1] * block >= entries)
        count--;
    return count ? (count - 1) * block + smaller(block, entries - (size_t)indices[count - 1] * block) : 0;
}

static struct range visible_to(const struct attention_job *work, const struct query_tile *tile, size_t query)
{
    if (work->sparse.stride)
        return (struct range){0, has_indices(work) ? selected_entries(work, tile)
                                                   : entries_at(work, tile, query)};
    size_t token = token_of(work, tile, query), start = run_start(work, tile);
    size_t origin = work->cache->kv_cache.transient ? start : 0;
    const struct multimodal_row *rows = work->machine->step->multimodal;
    size_t lookahead = rows && work->settings.bidirectional_images ? rows[tile->row + token].lookahead : 0;
    return (struct range){
        larger(window_start(start + token, work->cache->kv_cache.window), origin),
        start + (work->settings.mask == MASK_CAUSAL ? token + 1 + lookahead : tile->run->count)};
}

/* The page with the places from `start` up to `end`, in the thread's scratch. */
static const uint8_t *gather_page(const struct attention_job *work, const struct query_tile *tile,
                                  size_t start, size_t end, size_t thread)
{
    const int32_t *indices = has_indices(work) ? tile_indices(work, tile) : NULL;
    size_t block = work->settings.block, last = entries_at(work, tile, tile->count - 1) - 1;
    uint8_t *records[PAGE_TOKENS], *page = (uint8_t *)own_scratch(work->machine, thread) + own_bytes(work);
    for (size_t place = start; place < end; place++) {
        size_t entry =
            indices ? smaller((size_t)indices[place / block] * block + place % block, last) : place;
        records[place - start] =
            sparse_record(&work->sparse, tile->run, work->settings.first_kv_head + tile->head, entry);
    }
    page_gather(&work->geometry.page, records, end - start, page);
    return page;
}

static size_t line_of(const struct attention_job *work, const struct query_tile *tile, size_t query)
{
    size_t token = (tile->first + query) / work->group, member = (tile->first + query) % work->group;
    return ((tile->row + token) * work->n_kv_heads + tile->head) * work->group + member;
}

static size_t earliest_seen(const struct attention_job *work, const struct query_tile *tile)
{
    return visible_to(work, tile, 0).first;
}

static size_t seen_end(const struct attention_job *work, const struct query_tile *tile)
{
    return visible_to(work, tile, tile->count - 1).end;
}

/* A tile that sees nothing has one empty span. */
static size_t span_count(const struct attention_job *work, const struct query_tile *tile)
{
    return divide_up(larger(seen_end(work, tile), 1), work->span) - earliest_seen(work, tile) / work->span;
}

static uint8_t *own_outcome(const struct attention_job *work, size_t thread, size_t index)
{
    return (uint8_t *)own_scratch(work->machine, thread) +
           index * partial_attention_bytes(&work->geometry, MOST_QUERIES);
}

static void gather_queries(const struct attention_job *work, const struct query_tile *tile, size_t thread,
                           struct attention_tile *queries)
{
    *queries = (struct attention_tile){.geometry = &work->geometry, .scratch = own_outcome(work, thread, 2)};
    for (size_t i = 0; i < tile->count; i++)
        queries_add(queries,
                    work->instruction->inputs[0] + line_of(work, tile, i) * work->geometry.page.width,
                    visible_to(work, tile, i));
}

/* `span` counts from the tile's first. */
static void attend_span(const struct attention_job *work, const struct query_tile *tile,
                        const struct attention_tile *queries, size_t span,
                        const struct partial_attention *outcome, size_t thread)
{
    size_t earliest = earliest_seen(work, tile), seen = seen_end(work, tile);
    size_t first = (earliest / work->span + span) * work->span, end = smaller(first + work->span, seen);
    const struct query_tile *later = tile + (tile + 1 < work->tiles + work->tile_count);
    partial_attention_clear(outcome);
    for (size_t start = larger(first, earliest - earliest % PAGE_TOKENS); start < end; start += PAGE_TOKENS) {
        if (work->sparse.stride) {
            const uint8_t *page = gather_page(work, tile, start, smaller(start + PAGE_TOKENS, end), thread);
            partial_attention_add_page(outcome, queries, page, start, page);
            continue;
        }
        const uint8_t *next = start + PAGE_TOKENS < seen ? page_at(work, tile, start + PAGE_TOKENS)
                                                         : page_at(work, later, earliest_seen(work, later));
        partial_attention_add_page(outcome, queries, page_at(work, tile, start), start, next);
    }
}

static void write_tile(const struct attention_job *work, const struct query_tile *tile,
                       const struct partial_attention *outcome)
{
    const float *sinks = work->instruction->inputs[ATTENTION_SINKS];
    for (size_t i = 0; i < tile->count; i++) {
        size_t line = line_of(work, tile, i);
        partial_attention_write(
            &work->geometry, outcome, i, sinks ? &sinks[line % (work->n_kv_heads * work->group)] : NULL,
            work->instruction->out + line * shape_back(&work->instruction->array->shape, 1));
    }
}

static void store_tiles(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct attention_job *work = context;
    for (size_t i = first; i < end; i++)
        store_pages(work, &work->tiles[i]);
}

static void attend_tiles(void *context, size_t first, size_t end, size_t thread)
{
    const struct attention_job *work = context;
    for (const struct query_tile *tile = work->tiles + first; tile < work->tiles + end; tile++) {
        struct partial_attention whole =
            partial_attention_at(&work->geometry, tile->count, own_outcome(work, thread, 0));
        struct partial_attention part =
            partial_attention_at(&work->geometry, tile->count, own_outcome(work, thread, 1));
        struct attention_tile queries;
        if (!work->stored)
            store_pages(work, tile);
        gather_queries(work, tile, thread, &queries);
        attend_span(work, tile, &queries, 0, &whole, thread);
        for (size_t span = 1; span < span_count(work, tile); span++) {
            attend_span(work, tile, &queries, span, &part, thread);
            partial_attention_merge(&work->geometry, &whole, &part);
        }
        write_tile(work, tile, &whole);
        if (tile->count == MOST_QUERIES ||
            has_indices(work)) /* a long prompt's attention may outlast any timeout */
            watchdog_advance(work->machine->watchdog);
    }
}

static struct partial_attention shared_outcome(const struct attention_job *work, size_t tile, size_t index)
{
    return partial_attention_at(&work->geometry, work->tiles[tile].count,
                                work->machine->shared +
                                    (tile * (1 + work->spans) + index) * work->partial_attention_bytes);
}

static void attend_spans(void *context, size_t first, size_t end, size_t thread)
{
    const struct attention_job *work = context;
    for (size_t item = first; item < end; item++) {
        const struct query_tile *tile = &work->tiles[item / work->spans];
        size_t span = work->spans_done + item % work->spans;
        if (span >= span_count(work, tile))
            continue;
        struct partial_attention part =
            shared_outcome(work, item / work->spans, span ? 1 + item % work->spans : 0);
        struct attention_tile queries;
        gather_queries(work, tile, thread, &queries);
        attend_span(work, tile, &queries, span, &part, thread);
    }
}

static void merge_spans(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct attention_job *work = context;
    for (size_t i = first; i < end; i++) {
        size_t spans = span_count(work, &work->tiles[i]), done = work->spans_done;
        struct partial_attention whole = shared_outcome(work, i, 0);
        for (size_t span = larger(done, 1); span < smaller(spans, done + work->spans); span++) {
            struct partial_attention part = shared_outcome(work, i, 1 + span - done);
            partial_attention_merge(&work->geometry, &whole, &part);
        }
        if (done < spans && spans <= done + work->spans)
            write_tile(work, &work->tiles[i], &whole);
    }
}

/* With indices, a token's heads make tiles of equal size. */
static size_t tile_size(const struct attention_job *work, size_t first, size_t end)
{
    size_t left = work->group - first % work->group;
    return has_indices(work) ? divide_up(left, divide_up(left, MOST_QUERIES))
                             : smaller(MOST_QUERIES, end - first);
}

/* Returns the most spans that a tile has. */
static size_t make_tiles(struct attention_job *work)
{
    const struct step *step = work->machine->step;
    size_t most_spans = 0;
    work->tiles = (struct query_tile *)(work->machine->shared + room_for_outcomes(work) +
                                        transient_bytes(work, step->rows));
    for (size_t head = 0; head < work->n_kv_heads; head++)
        for (size_t r = 0, row = 0; r < step->chunk_count; row += step->chunks[r++].count)
            for (size_t first = 0, end = step->chunks[r].count * work->group, count; first < end;
                 first += count) {
                count = tile_size(work, first, end);
                struct query_tile *tile = &work->tiles[work->tile_count++];
                *tile = (struct query_tile){&step->chunks[r], row, head, first, count};
                most_spans = larger(most_spans, span_count(work, tile));
                work->partial_attention_bytes = larger(work->partial_attention_bytes,
                                                       partial_attention_bytes(&work->geometry, tile->count));
            }
    return most_spans;
}

void run_attention(const struct cpu_context *machine, const struct instruction *instruction)
{
    struct attention_job work = work_for(machine, instruction);
    if (work.sparse.stride && instruction->array == work.cache) {
        sparse_cache_write(machine, instruction);
        return;
    }
    size_t spans = make_tiles(&work), tiles = work.tile_count, threads = machine->threads;
    bool by_spans = spans > 1 && threads > 1 && tiles < ENOUGH_TILES * threads;
    bool attends = instruction->array->operation == OP_ATTENTION, transient = work.cache->kv_cache.transient;
    /* A tile that is alone in its chunk and head can store the keys itself, with no wait in between. */
    bool alone = attends && !by_spans && !transient && tiles == machine->step->chunk_count * work.n_kv_heads;
    memset(work.pages, 0, transient_bytes(&work, machine->step->rows));
    if (instruction->written[0] && !alone) /* in a transient cache, runs share pages */
        pool_run(machine->pool, tiles, transient ? tiles : 1, store_tiles, &work);
    work.stored = !instruction->written[0] || !alone;
    if (!attends)
        return;
    if (!by_spans) {
        pool_run(machine->pool, tiles, 1, attend_tiles, &work);
        return;
    }
    work.spans = smaller(spans, room_for_outcomes(&work) / work.partial_attention_bytes / tiles - 1);
    for (; work.spans_done < spans; work.spans_done += work.spans) {
        pool_run(machine->pool, tiles * work.spans, 1, attend_spans, &work);
        pool_run(machine->pool, tiles, 1, merge_spans, &work);
    }
}
