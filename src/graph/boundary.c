#include "graph/boundary.h"

#include <stdlib.h>

#include "graph/operations.h"

struct boundary_node {
    bool from_tokens; /* else any stage can compute it, as it can RoPE's angles */
    size_t last_use;
    yoke_array *copy;
};

static void find_uses(const yoke_array *last, struct boundary_node *nodes)
{
    for (size_t i = 0; i <= last->index; i++) {
        const yoke_array *array = last->graph->arrays[i];
        nodes[i].from_tokens = array->operation == OP_EMBED || array->operation == OP_TOKENS;
        for (size_t j = 0; j < MOST_INPUTS; j++)
            if (array->inputs[j]) {
                nodes[i].from_tokens |= nodes[array->inputs[j]->index].from_tokens;
                nodes[array->inputs[j]->index].last_use = i;
            }
        for (size_t j = 0; reads_kv_cache(array) && j < 2; j++)
            if (array->inputs[ATTENTION_CACHE]->inputs[j])
                nodes[array->inputs[ATTENTION_CACHE]->inputs[j]->index].last_use = i;
    }
}

/* A later stage writes a KV cache of its own, from the keys and values that cross. */
static bool is_sent(const struct boundary_node *nodes, const yoke_array *array)
{
    return nodes[array->index].from_tokens && array->type != ITEM_KV_CACHE;
}

/* The next array from `index` on that is live after `cut`, or NULL. The cut's own states come last. */
static const yoke_array *next_live(const struct boundary_node *nodes, const yoke_array *cut, size_t index)
{
    while (index < cut->index &&
           !(is_sent(nodes, cut->graph->arrays[index]) && nodes[index].last_use > cut->index))
        index++;
    return index <= cut->index ? cut->graph->arrays[index] : NULL;
}

static yoke_array *unpack(struct graph *graph, struct boundary_node *nodes, const yoke_array *cut)
{
    size_t width = 0, first = 0;
    for (const yoke_array *x = next_live(nodes, cut, 0); x; x = next_live(nodes, cut, x->index + 1))
        width += shape_items(&x->shape);
    yoke_array *row =
        graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, width)});
    for (const yoke_array *x = next_live(nodes, cut, 0); x; x = next_live(nodes, cut, x->index + 1)) {
        yoke_array *numbers = yoke_reshape(yoke_slice(row, first, shape_items(&x->shape)), x->shape);
        nodes[x->index].copy = yoke_cast(numbers, x->type, x->type == ITEM_I32 ? index_limit_of(x) : 0);
        first += shape_items(&x->shape);
    }
    return row;
}

static yoke_array *pack(const struct boundary_node *nodes, const yoke_array *cut)
{
    yoke_array *row = NULL;
    for (const yoke_array *x = next_live(nodes, cut, 0); x; x = next_live(nodes, cut, x->index + 1)) {
        yoke_array *numbers = yoke_flatten(yoke_cast(nodes[x->index].copy, ITEM_F32, 0));
        row = row ? yoke_join(row, numbers) : numbers;
    }
    return row;
}

static void copy_array(struct graph *graph, struct boundary_node *nodes, const yoke_array *array)
{
    yoke_array copy = *array;
    copy.whole = cache_heads(array) ? array : NULL;
    for (size_t i = 0; i < MOST_INPUTS; i++)
        copy.inputs[i] = array->inputs[i] ? nodes[array->inputs[i]->index].copy : NULL;
    nodes[array->index].copy = graph_record(graph, &copy);
}

static bool copy_layers(struct stage_graph *stage, struct boundary_node *nodes, size_t count, bool embeds)
{
    const yoke_array *start = stage->states[0], *last = stage->states[count - 1];
    struct graph *graph = stage->graph = graph_create();
    yoke_array **states = graph ? arena_allocate(&graph->arena, count, sizeof *states) : NULL;
    if (!states)
        return false;
    yoke_array *input = embeds ? NULL : unpack(graph, nodes, start);
    for (size_t i = 0; i <= last->index; i++)
        if (embeds || i > start->index || !nodes[i].from_tokens ||
            (last->graph->arrays[i]->type == ITEM_KV_CACHE && nodes[i].last_use > start->index))
            copy_array(graph, nodes, last->graph->arrays[i]);
    for (size_t i = 0; i < count; i++)
        states[i] = nodes[stage->states[i]->index].copy;
    states[count - 1] = pack(nodes, last);
    if (input) /* a stage without layers passes it on */
        states[0] = input;
    stage->states = states;
    return graph_check(graph);
}

bool boundary_cut(struct stage_graph *stage, yoke_array *const *states, size_t layers, size_t first,
                  size_t end, bool embeds)
{
    *stage = (struct stage_graph){.states = states + first};
    struct boundary_node *nodes = allocate(states[layers]->index + 1, sizeof *nodes);
    if (!nodes)
        return false;
    find_uses(states[layers], nodes);
    bool plain = next_live(nodes, states[first], 0) == states[first] &&
                 next_live(nodes, states[end], 0) == states[end];
    bool ok = plain || copy_layers(stage, nodes, end - first + 1, embeds);
    free(nodes);
    return ok;
}
