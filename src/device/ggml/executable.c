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
    struct graph_key graph_key;
    struct seq_group seq_groups[];
};

static size_t bytes_of(const yoke_array *array, size_t rows)
{
    return array ? rows * shape_items(&array->shape) * sizeof(float) : 0;
}

static bool map_memory(struct ggml_program *executable, size_t rows)
{
    const struct subgraph *part = executable->part;
    size_t input = bytes_of(part->input, rows), output = bytes_of(part->output, rows), exchanged = 0,
           gathered = 0;
    for (size_t i = 0; i < part->count; i++)
        if (is_exchange(part->arrays[i])) {
            exchanged = larger(exchanged, bytes_of(part->arrays[i], rows));
            gathered = larger(gathered, host_collective_scratch_bytes(part->arrays[i], rows));
        }
    if (!region_map(&executable->memory, input + output + exchanged + gathered, false))
        return false;
    float *floats = executable->memory.data;
    executable->program.input = part->input ? floats : NULL;
    executable->program.output = part->output == part->input ? floats : floats + input / sizeof *floats;
    executable->exchanged = floats + (input + output) / sizeof *floats;
    executable->gathered = executable->exchanged + exchanged / sizeof *floats;
    return true;
}

static bool choose_pass(struct ggml_program *executable)
{
    struct graph_key *graph_key = &executable->graph_key;
    bool few = graph_key->rows <= FEW_ROWS;
    struct compiled_graph *pass = executable->passes + few, *end = pass + (few ? SMALL_GRAPHS : 1),
                          *oldest = pass;
    graph_key->generation = executable->cache->generation;
    for (; pass < end && !graph_key_equal(&pass->graph_key, graph_key); pass++)
        oldest = pass->used < oldest->used ? pass : oldest;
    if (pass == end &&
        !compiled_graph_build(pass = oldest, &(struct graph_lowering){
                                                 executable->unit, executable->part, &executable->constants,
                                                 executable->cache, .graph_key = graph_key}))
        return false;
    pass->used = ++executable->clock;
    executable->pass = pass;
    return true;
}

/* Builds the largest step without running it. So a lack of memory, or of an operation, shows while loading.
 */
static bool rehearse(struct ggml_program *executable, size_t rows)
{
    size_t count = divide_up(rows, PAGE_TOKENS);
    uint32_t *pages = allocate(count, sizeof *pages);
    const struct seq_chunk chunk = {.count = rows, .tables = {{0, count, pages}, {0, count, pages}}};
    bool ok = pages &&
              graph_key_draw(&executable->graph_key, executable->cache,
                             &(struct step){rows, NULL, 1, .chunks = &chunk}) &&
              choose_pass(executable);
    free(pages);
    return ok;
}

/* ggml runs the families that it was written for, and is not extended. */
static bool can_run(const yoke_array *array)
{
    switch (array->operation) {
    case OP_ATTENTION:
        return !array->inputs[ATTENTION_SINKS] && array->attention.mask == MASK_CAUSAL &&
               !array->attention.with_lse;
    case OP_KV_WRITE:
        return !array->kv_cache.transient && !array->kv_cache.stride;
    case OP_DELTA_RULE:
        return array->inputs[3]->shape.axes == 2;
    case OP_CAST:
    case OP_TOKENS:
    case OP_NGRAM_LOOKUP:
    case OP_GATHER_ROWS:
    case OP_SINKHORN:
    case OP_TOKEN_POOL:
    case OP_TOKEN_SHIFT:
        return false;
    default:
        return true;
    }
}

static bool check_operations(const struct subgraph *part)
{
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (!can_run(array))
            return failure(
                "ggml cannot run the %s that this model has; use --device cpu, or a GPU with CUDA or Metal",
                operation_of(array)->name);
    }
    return true;
}

struct host_program *executable_create(struct device *device, const struct subgraph *part,
                                       const struct capacity *capacity, const struct host_program *twin)
{
    if (!check_operations(part))
        return NULL;
    struct ggml_program *executable =
        allocate(1, sizeof *executable + capacity->rows * sizeof *executable->seq_groups);
    if (!executable)
        return NULL;
    executable->program.calls = device->calls->host_programs;
    executable->unit = (struct backend_device *)device;
    executable->part = part;
    executable->graph_key.seq_groups = executable->seq_groups;
    executable->owns_cache = !twin;
    executable->cache =
        twin ? ((const struct ggml_program *)twin)->cache : cache_create(executable->unit, part, capacity);
    if (executable->cache && map_memory(executable, capacity->rows) &&
        constants_create(&executable->constants, executable->unit, part) &&
        (part->output == part->input || rehearse(executable, capacity->rows)))
        return &executable->program;
    executable_free(&executable->program);
    return NULL;
}

void executable_free(struct host_program *program)
{
    struct ggml_program *executable = (struct ggml_program *)program;
    for (size_t i = 0; i < COUNT_OF(executable->passes); i++)
        compiled_graph_free(&executable->passes[i]);
    if (executable->owns_cache)
        cache_free(executable->cache);
    constants_free(&executable->constants);
    buffer_free(&executable->staging);
    region_unmap(&executable->memory);
    free(executable);
}

/* A twin's start may still replace the cache's tables, so the pass is chosen later. */
bool executable_start(struct host_program *program, const struct step *step)
{
    struct ggml_program *executable = (struct ggml_program *)program;
    executable->step = step;
    executable->pass = NULL;
    executable->next = 0;
    return graph_key_draw(&executable->graph_key, executable->cache, step);
}

static bool send_graph_inputs(struct ggml_program *executable)
{
    for (size_t i = 0; i < executable->pass->graph_input_count; i++) {
        const struct graph_input *graph_input = &executable->pass->graph_inputs[i];
        size_t size = ggml.nbytes(graph_input->tensor);
        buffer_truncate(&executable->staging, 0);
        void *data = graph_input->kind == GRAPH_INPUT_STATES ? executable->program.input
                                                             : buffer_extend(&executable->staging, size);
        if (!data)
            return false;
        if (graph_input->kind != GRAPH_INPUT_STATES)
            graph_key_fill(&executable->graph_key, executable->step, graph_input, data);
        ggml.backend_tensor_set(graph_input->tensor, data, 0, size);
    }
    return true;
}

static struct pending_collective begin_exchange(struct ggml_program *executable,
                                                const struct graph_segment *piece)
{
    float *own;
    struct pending_collective exchange = host_collective_begin(
        piece->exchange, executable->step->rows, executable->gathered, executable->exchanged, &own);
    if (piece->node->src[1])
        ggml.backend_tensor_get(piece->node->src[1], own, 0, ggml.nbytes(piece->node->src[1]));
    return exchange;
}

static void end_exchange(struct ggml_program *executable, const struct graph_segment *piece)
{
    host_collective_end(piece->exchange, executable->step->rows, executable->gathered, executable->exchanged);
    ggml.backend_tensor_set(piece->node, executable->exchanged, 0, ggml.nbytes(piece->node));
}

static void finish(struct ggml_program *executable)
{
    const tensor *output = executable->pass->output;
    ggml.backend_tensor_get(output, executable->program.output, 0, ggml.nbytes(output));
    if (executable->cache->count && !all_finite(executable->program.output, (size_t)ggml.nelements(output)))
        cache_scrub(executable->cache, executable->step);
}

bool executable_advance(struct host_program *program, struct pending_collective *exchange)
{
    struct ggml_program *executable = (struct ggml_program *)program;
    if (executable->part->output == executable->part->input)
        return true;
    if (executable->pass)
        end_exchange(executable, &executable->pass->pieces[executable->next - 1]);
    else if (!choose_pass(executable) || !send_graph_inputs(executable))
        return false;
    while (executable->next < executable->pass->piece_count) {
        const struct graph_segment *piece = &executable->pass->pieces[executable->next++];
        double start = clock_now();
        if (!piece_run(piece, executable->unit))
            return false;
        if (program->observer)
            program->observer(program->context,
                              &(struct program_event){EVENT_OPERATION, .start = start, .end = clock_now()});
        if (piece->exchange) {
            *exchange = begin_exchange(executable, piece);
            return true;
        }
    }
    finish(executable);
    return true;
}

bool executable_move_cache(struct host_program *program, const yoke_array *array,
                           const struct seq_chunk *chunk, void *records, bool inwards)
{
    return cache_move(((struct ggml_program *)program)->cache, array, chunk, records, inwards);
}
