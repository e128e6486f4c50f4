#include "device/ggml/executable.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/system.h"
#include "device/ggml/compiled_graph.h"
#include "device/host_collective.h"

struct ggml_program {
    struct host_program program;
    struct backend_device *unit;
    const struct subgraph *part;
    struct constants constants;
    struct cache *cache;
    bool owns_cache;
    struct region memory; /* on the host: the input, the output, and these two */
    float *exchanged, *gathered;
    struct buffer staging; /* for a feed */
    struct compiled_graph passes[1 + SMALL_GRAPHS];
    size_t clock;
    /* Of the step under way */
    const struct step *step;
    struct compiled_graph *pass;
    size_t next;
    struct outline outline;
    struct bundle bundles[];
};

static size_t bytes_of(const yoke_array *array, size_t rows)
{
    return array ? rows * shape_items(&array->shape) * sizeof(float) : 0;
}

static bool map_memory(struct ggml_program *routine, size_t rows)
{
    const struct subgraph *part = routine->part;
    size_t input = bytes_of(part->input, rows), output = bytes_of(part->output, rows), exchanged = 0,
           gathered = 0;
    for (size_t i = 0; i < part->count; i++)
        if (is_exchange(part->arrays[i])) {
            exchanged = larger(exchanged, bytes_of(part->arrays[i], rows));
            gathered = larger(gathered, exchange_scratch_bytes(part->arrays[i], rows));
        }
    if (!region_map(&routine->memory, input + output + exchanged + gathered, false))
        return false;
    float *floats = routine->memory.data;
    routine->program.input = part->input ? floats : NULL;
    routine->program.output = part->output == part->input ? floats : floats + input / sizeof *floats;
    routine->exchanged = floats + (input + output) / sizeof *floats;
    routine->gathered = routine->exchanged + exchanged / sizeof *floats;
    return true;
}

static bool choose_pass(struct ggml_program *routine)
{
    struct outline *outline = &routine->outline;
    bool few = outline->rows <= FEW_ROWS;
    struct compiled_graph *pass = routine->passes + few, *end = pass + (few ? SMALL_GRAPHS : 1), *oldest = pass;
    outline->generation = routine->cache->generation;
    for (; pass < end && !outline_equal(&pass->outline, outline); pass++)
        oldest = pass->used < oldest->used ? pass : oldest;
    if (pass == end &&
        !pass_build(pass = oldest, &(struct graph_lowering){routine->unit, routine->part, &routine->constants,
                                                      routine->cache, .outline = outline}))
        return false;
    pass->used = ++routine->clock;
    routine->pass = pass;
    return true;
}

/* Builds the largest step without running it. So a lack of memory, or of an operation, shows while loading.
 */
static bool rehearse(struct ggml_program *routine, size_t rows)
{
    size_t count = divide_up(rows, PAGE_TOKENS);
    uint32_t *pages = allocate(count, sizeof *pages);
    const struct seq_chunk run = {.count = rows, .tables = {{0, count, pages}, {0, count, pages}}};
    bool ok = pages && outline_draw(&routine->outline, routine->cache, &(struct step){rows, NULL, 1, &run}) &&
              choose_pass(routine);
    free(pages);
    return ok;
}

/* ggml runs the families that it was written for, and is not extended. */
static bool check_operations(const struct subgraph *part)
{
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        bool attends = array->operation == OP_ATTENTION;
        if (array->operation == OP_CAST)
            return failure("ggml cannot pass indices between stages; use --device cpu");
        if (attends && (array->inputs[ATTENTION_SINKS] || array->inputs[ATTENTION_INDICES] ||
                        array->attention.mask != MASK_CAUSAL || kv_cache_of(array)->transient))
            return failure("ggml runs only causal attention without sinks or indices; use --device cpu");
    }
    return true;
}

struct host_program *routine_create(struct device *device, const struct subgraph *part,
                                    const struct capacity *capacity, const struct host_program *twin)
{
    if (!check_operations(part))
        return NULL;
    struct ggml_program *routine = allocate(1, sizeof *routine + capacity->rows * sizeof *routine->bundles);
    if (!routine)
        return NULL;
    routine->program.calls = device->calls->host_programs;
    routine->unit = (struct backend_device *)device;
    routine->part = part;
    routine->outline.bundles = routine->bundles;
    routine->owns_cache = !twin;
    routine->cache =
        twin ? ((const struct ggml_program *)twin)->cache : cache_create(routine->unit, part, capacity);
    if (routine->cache && map_memory(routine, capacity->rows) &&
        constants_create(&routine->constants, routine->unit, part) &&
        (part->output == part->input || rehearse(routine, capacity->rows)))
        return &routine->program;
    routine_free(&routine->program);
    return NULL;
}

void routine_free(struct host_program *program)
{
    struct ggml_program *routine = (struct ggml_program *)program;
    for (size_t i = 0; i < COUNT_OF(routine->passes); i++)
        pass_free(&routine->passes[i]);
    if (routine->owns_cache)
        cache_free(routine->cache);
    constants_free(&routine->constants);
    buffer_free(&routine->staging);
    region_unmap(&routine->memory);
    free(routine);
}

/* A twin's start may still replace the cache's tables, so the pass is chosen later. */
bool routine_start(struct host_program *program, const struct step *step)
{
    struct ggml_program *routine = (struct ggml_program *)program;
    routine->step = step;
    routine->pass = NULL;
    routine->next = 0;
    return outline_draw(&routine->outline, routine->cache, step);
}

static bool send_feeds(struct ggml_program *routine)
{
    for (size_t i = 0; i < routine->pass->feed_count; i++) {
        const struct graph_input *feed = &routine->pass->feeds[i];
        size_t size = ggml.nbytes(feed->tensor);
        buffer_truncate(&routine->staging, 0);
        void *data =
            feed->kind == FEED_STATES ? routine->program.input : buffer_extend(&routine->staging, size);
        if (!data)
            return false;
        if (feed->kind != FEED_STATES)
            outline_fill(&routine->outline, routine->step, feed, data);
        ggml.backend_tensor_set(feed->tensor, data, 0, size);
    }
    return true;
}

static struct pending_collective begin_exchange(struct ggml_program *routine, const struct graph_segment *piece)
{
    float *own;
    struct pending_collective exchange =
        exchange_begin(piece->exchange, routine->step->rows, routine->gathered, routine->exchanged, &own);
    if (piece->node->src[1])
        ggml.backend_tensor_get(piece->node->src[1], own, 0, ggml.nbytes(piece->node->src[1]));
    return exchange;
}

static void end_exchange(struct ggml_program *routine, const struct graph_segment *piece)
{
    exchange_end(piece->exchange, routine->step->rows, routine->gathered, routine->exchanged);
    ggml.backend_tensor_set(piece->node, routine->exchanged, 0, ggml.nbytes(piece->node));
}

static void finish(struct ggml_program *routine)
{
    const tensor *output = routine->pass->output;
    ggml.backend_tensor_get(output, routine->program.output, 0, ggml.nbytes(output));
    if (routine->cache->count && !all_finite(routine->program.output, (size_t)ggml.nelements(output)))
        cache_scrub(routine->cache, routine->step);
}

bool routine_advance(struct host_program *program, struct pending_collective *exchange)
{
    struct ggml_program *routine = (struct ggml_program *)program;
    if (routine->part->output == routine->part->input)
        return true;
    if (routine->pass)
        end_exchange(routine, &routine->pass->pieces[routine->next - 1]);
    else if (!choose_pass(routine) || !send_feeds(routine))
        return false;
    while (routine->next < routine->pass->piece_count) {
        const struct graph_segment *piece = &routine->pass->pieces[routine->next++];
        double start = clock_now();
        if (!piece_run(piece, routine->unit))
            return false;
        if (program->observer)
            program->observer(program->context,
                              &(struct program_event){EVENT_OPERATION, .start = start, .end = clock_now()});
        if (piece->exchange) {
            *exchange = begin_exchange(routine, piece);
            return true;
        }
    }
    finish(routine);
    return true;
}

bool routine_move_cache(struct host_program *program, const yoke_array *array, const struct seq_chunk *run,
                        void *records, bool inwards)
{
    return cache_move(((struct ggml_program *)program)->cache, array, run, records, inwards);
}
