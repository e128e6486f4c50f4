#include "graph/graph.h"

#include <stdlib.h>

#include "base/random.h"

/* Far above any model's widest array, and low enough that no size made from it overflows. */
static const size_t MOST_ITEMS = 1 << 28;

#define OPERATION_ROW(id, ...) [OP_##id] = {__VA_ARGS__},
const struct operation_info OPERATION_TABLE[] = {OPERATIONS(OPERATION_ROW)};

struct graph *graph_create(void)
{
    struct graph *graph = allocate(1, sizeof *graph);
    if (graph)
        graph->placeholder =
            (yoke_array){.graph = graph, .operation = OP_FAILED, .shape = SHAPE(DIM_TOKENS, 1)};
    return graph;
}

void graph_free(struct graph *graph)
{
    if (!graph)
        return;
    arena_free(&graph->arena);
    free(graph->arrays);
    free(graph);
}

yoke_array *graph_fail(struct graph *graph)
{
    if (!graph_failed(graph))
        error_copy(graph->error);
    return &graph->placeholder;
}

bool graph_check(const struct graph *graph)
{
    return !graph_failed(graph) || failure("%s", graph->error);
}

void graph_rewind(struct graph *graph, size_t count)
{
    graph->count = count;
    graph->error[0] = '\0';
}

yoke_array *graph_record(struct graph *graph, const yoke_array *array)
{
    if (graph_failed(graph))
        return &graph->placeholder;
    size_t items = shape_items(&array->shape);
    if (items == 0 || items > MOST_ITEMS)
        return graph_refuse(graph, "an array of shape %s is empty, or has more than the limit of %zu items",
                            shape_text(&array->shape).text, MOST_ITEMS);
    yoke_array *copy = arena_allocate(&graph->arena, 1, sizeof *copy);
    if (!copy || !reserve(&graph->arrays, &graph->capacity, graph->count + 1, sizeof *graph->arrays))
        return graph_fail(graph);
    *copy = *array;
    copy->graph = graph;
    copy->index = graph->count;
    return graph->arrays[graph->count++] = copy;
}

uint64_t array_fingerprint(uint64_t hash, const yoke_array *array)
{
    const struct format *format = array->weight ? &array->weight->format : &(struct format){0};
    uint64_t info[] = {array->operation,
                       shape_items(&array->shape),
                       format->code + format->superblocks,
                       format->bits,
                       format->group,
                       array->operation == OP_KV_WRITE ? array->kv_cache.window : 0};
    for (size_t i = 0; i < COUNT_OF(info); i++)
        hash = random_bits(hash, info[i]);
    return hash;
}

bool subgraph_trace(struct subgraph *part, const yoke_array *input, const yoke_array *output)
{
    size_t end = output->index + 1;
    *part = (struct subgraph){input, output, allocate(end, sizeof *part->arrays), 0};
    if (!part->arrays)
        return false;
    part->arrays[output->index] = output;
    for (size_t i = end; i-- > 0;) {
        if (has_flag(output->graph->arrays[i], HAS_EFFECT) && (!input || i > input->index))
            part->arrays[i] = output->graph->arrays[i];
        const yoke_array *array = part->arrays[i];
        for (size_t j = 0; array && array != input && j < MOST_INPUTS; j++)
            if (array->inputs[j])
                part->arrays[array->inputs[j]->index] = array->inputs[j];
    }
    for (size_t i = 0; i < end; i++)
        if (part->arrays[i])
            part->arrays[part->count++] = part->arrays[i];
    return true;
}

bool subgraph_trace_own(struct subgraph *part, const yoke_array *input, const yoke_array *output)
{
    if (!subgraph_trace(part, input, output))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < part->count; i++)
        if (part->arrays[i]->index >= input->index)
            part->arrays[kept++] = part->arrays[i];
    part->count = kept;
    return true;
}

void subgraph_free(struct subgraph *part)
{
    free(part->arrays);
    *part = (struct subgraph){0};
}
