/* Attention over a paged cache, one page at a time with a running softmax.
 *
 * For each shared head, a page holds its keys as a strip whose rows are the page's tokens, and its values as
 * strips whose columns are. So both products are the kernels of a matrix in floats. Pages sit at fixed
 * positions and new keys are read back from them, so how a prompt was cut into steps changes nothing. */
#include <float.h>
#include <math.h>
#include <stdalign.h>

#include "device/cpu/instruction.h"
#include "device/cpu/page.h"

enum { TILE_QUERIES = 48 };

struct geometry {
    struct page_layout page;
    size_t heads, shared_heads, width, value_width;
};

/* Queries of one run and one shared head, numbered token by token and then head by head. */
struct tile {
    const struct run *run;
    size_t row; /* the run's first in the step */
    size_t head, first, count;
};

struct work {
    const struct machine *machine;
    const struct instruction *instruction;
    struct geometry geometry;
    const struct tile *tiles;
    bool store, attend;
};

static struct geometry geometry_of(const struct machine *machine, const yoke_array *array)
{
    return (struct geometry){
        .page = page_layout_of(array, machine->cache_bits),
        .heads = array->shape.sizes[1],
        .shared_heads = array->inputs[1]->shape.sizes[1],
        .width = input_width(array, 0),
        .value_width = array->attention.value_width,
    };
}

struct needs attention_needs(const struct machine *machine, const yoke_array *array, size_t rows)
{
    struct geometry geometry = geometry_of(machine, array);
    return (struct needs){
        .shared =
            rows * (geometry.shared_heads + divide_up(geometry.heads, TILE_QUERIES)) * sizeof(struct tile),
        .own = TILE_QUERIES * round_up(geometry.value_width, STRIP) * sizeof(float),
        .cache = geometry.shared_heads * geometry.page.bytes,
        .record = page_record_bytes(&geometry.page),
    };
}

static uint8_t *page_at(const struct work *work, const struct tile *tile, size_t position)
{
    const struct page_table *table =
        &tile->run->tables[work->instruction->array->attention.window ? REACH_WINDOW : REACH_ALL];
    return work->instruction->cache +
           (page_of(table, position) * work->geometry.shared_heads + tile->head) * work->geometry.page.bytes;
}

void move_attention_cache(const struct machine *machine, const struct instruction *instruction,
                          const struct run *run, uint8_t *records, bool inwards)
{
    struct work work = {machine, instruction, .geometry = geometry_of(machine, instruction->array)};
    for (size_t position = run->position; position < run->position + run->count; position++)
        for (struct tile tile = {.run = run}; tile.head < work.geometry.shared_heads; tile.head++) {
            page_move_record(&work.geometry.page, page_at(&work, &tile, position), position % PAGE_TOKENS,
                             records, inwards);
            records += page_record_bytes(&work.geometry.page);
        }
}

static void store_run(const struct work *work, const struct tile *tile)
{
    const struct geometry *geometry = &work->geometry;
    const float *keys = work->instruction->inputs[1], *values = work->instruction->inputs[2];
    for (size_t token = 0; token < tile->run->count; token++) {
        size_t position = tile->run->position + token;
        size_t line = (tile->row + token) * geometry->shared_heads + tile->head;
        page_store(work->machine->kernels, &geometry->page, keys + line * geometry->width,
                   values ? values + line * geometry->value_width : NULL, page_at(work, tile, position),
                   position % PAGE_TOKENS);
    }
}

struct queries {
    size_t count, positions[TILE_QUERIES], lines[TILE_QUERIES];
    const float *vectors[TILE_QUERIES], *weight_rows[TILE_QUERIES];
    struct running_softmax softmaxes[TILE_QUERIES];
    alignas(LINE) float weights[TILE_QUERIES][PAGE_TOKENS];
    float *sums; /* [value strips][count][STRIP] */
};

static void attend_page(const struct work *work, struct queries *queries, const uint8_t *page, size_t start)
{
    const struct kernels *kernels = work->machine->kernels;
    const struct geometry *geometry = &work->geometry;
    const struct attention *settings = &work->instruction->array->attention;
    size_t count = queries->count, strips = divide_up(geometry->value_width, STRIP), seen = 0;
    memset(queries->weights, 0, count * sizeof *queries->weights);
    kernels->multiply_floats(&geometry->page.layout, page, geometry->width, queries->vectors, count,
                             queries->weights[0]);
    for (size_t i = 0; i < count; i++) {
        size_t earliest = window_start(queries->positions[i], settings->window);
        seen = smaller(larger(queries->positions[i] + 1, start) - start, PAGE_TOKENS);
        float factor = kernels->weigh(queries->weights[i], smaller(larger(earliest, start) - start, seen),
                                      seen, settings->scale, &queries->softmaxes[i]);
        for (size_t strip = 0; factor != 1 && strip < strips; strip++) {
            float *sums = queries->sums + (strip * count + i) * STRIP;
            kernels->combine(OP_MULTIPLY, sums, true, &factor, false, STRIP, sums);
        }
    }
    if (!geometry->page.value_strip_bytes)
        kernels->multiply_transposed(&geometry->page.layout, page, geometry->value_width,
                                     queries->weight_rows, count, queries->sums);
    for (size_t strip = 0; geometry->page.value_strip_bytes && strip < strips; strip++)
        kernels->multiply_floats(&geometry->page.layout,
                                 page + geometry->page.key_bytes + strip * geometry->page.value_strip_bytes,
                                 seen, queries->weight_rows, count, queries->sums + strip * count * STRIP);
}

static void attend_tile(const struct work *work, const struct tile *tile, float *sums)
{
    const struct geometry *geometry = &work->geometry;
    size_t group = geometry->heads / geometry->shared_heads, count = tile->count,
           width = geometry->value_width;
    if (count == 0)
        return;
    struct queries queries;
    queries.count = count;
    queries.sums = memset(sums, 0, count * round_up(width, STRIP) * sizeof *sums);
    for (size_t i = 0; i < count; i++) {
        size_t token = (tile->first + i) / group;
        queries.positions[i] = tile->run->position + token;
        queries.lines[i] =
            (tile->row + token) * geometry->heads + tile->head * group + (tile->first + i) % group;
        queries.vectors[i] = work->instruction->inputs[0] + queries.lines[i] * geometry->width;
        queries.weight_rows[i] = queries.weights[i];
        queries.softmaxes[i] = (struct running_softmax){-FLT_MAX, 0};
    }
    size_t earliest = window_start(queries.positions[0], work->instruction->array->attention.window);
    for (size_t start = earliest - earliest % PAGE_TOKENS; start <= queries.positions[count - 1];
         start += PAGE_TOKENS)
        attend_page(work, &queries, page_at(work, tile, start), start);
    for (size_t i = 0; i < count; i++) {
        float inverse = 1 / queries.softmaxes[i].total;
        for (size_t first = 0; first < width; first += STRIP)
            work->machine->kernels->combine(OP_MULTIPLY, sums + first * count + i * STRIP, true, &inverse,
                                            false, smaller(STRIP, width - first),
                                            work->instruction->out + queries.lines[i] * width + first);
    }
}

static void do_tiles(void *context, size_t first, size_t end, size_t thread)
{
    const struct work *work = context;
    for (const struct tile *tile = work->tiles + first; tile < work->tiles + end; tile++) {
        if (work->store && tile->first == 0)
            store_run(work, tile);
        if (work->attend)
            attend_tile(work, tile, own_scratch(work->machine, thread));
    }
}

void run_attention(const struct machine *machine, const struct instruction *instruction)
{
    const struct step *step = machine->step;
    struct tile *tiles = (struct tile *)machine->shared;
    struct work work = {machine, instruction, geometry_of(machine, instruction->array), tiles, true, false};
    size_t count = 0, group = work.geometry.heads / work.geometry.shared_heads;
    for (size_t head = 0; head < work.geometry.shared_heads; head++)
        for (size_t r = 0, row = 0; r < step->run_count; row += step->runs[r++].count)
            for (size_t first = 0, end = step->runs[r].count * group; first < end; first += TILE_QUERIES)
                tiles[count++] =
                    (struct tile){&step->runs[r], row, head, first, smaller(TILE_QUERIES, end - first)};
    /* A tile that is alone in its run and head can store the keys itself, with no wait in between. */
    if (count > step->run_count * work.geometry.shared_heads) {
        pool_run(machine->pool, count, 1, do_tiles, &work);
        work.store = false;
    }
    work.attend = true;
    pool_run(machine->pool, count, 1, do_tiles, &work);
}
