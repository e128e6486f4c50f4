/* Five operations serve the backward pass alone. Where one has several results, they lie side by side in a
 * row.
 *
 *     OP_GRAD_INPUT             y: pauses, and gives y's gradient g
 *     OP_ACCUMULATE       g, x, places: adds the products of their lines to the gradient of its weight.
 *                         For a vector it takes g alone, and adds its rows
 *     OP_ATTENTION_BACKWARD   q, k, v, y, g, sinks: the gradients of q, k, and the values, even if k has
 * those. The last two together are the gradient of the KV cache OP_CONV1D_BACKWARD    g, filter: the gradient
 * of x OP_DELTA_RULE_BACKWARD  q, k, v, decay joined to beta, g: the gradients of q, k, v, decay and beta */
#include "graph/gradient.h"

#include <stdlib.h>

#include "graph/operations.h"

/* What the walk has for one of the forward part's arrays. */
struct gradient_node {
    yoke_array *value, *gradient;
    bool needed; /* whether a gradient that is wanted passes through it */
};

struct backward_walk {
    struct graph *graph;
    const struct subgraph *forward;
    struct gradient_node *nodes; /* by index in the forward part's graph */
    /* The array whose gradient is being passed on, that gradient, its value, and those of its inputs. */
    const yoke_array *array;
    yoke_array *g, *y, *x[MOST_INPUTS];
};

static size_t width(const yoke_array *x)
{
    return shape_back(&x->shape, 1);
}

static yoke_array *record(const struct backward_walk *w, yoke_array array)
{
    return graph_record(w->graph, &array);
}

static yoke_array *zeros(const struct backward_walk *w, struct shape shape, size_t last)
{
    shape.sizes[shape.axes - 1] = last;
    return record(w, (yoke_array){.operation = OP_ZEROS, .shape = shape});
}

static yoke_array *one_minus(yoke_array *x)
{
    return yoke_shift(yoke_scale(x, -1), 1);
}

static bool needs(const struct backward_walk *w, size_t input)
{
    return w->array->inputs[input] && w->nodes[w->array->inputs[input]->index].needed;
}

/* Adds to an input's gradient, summing over the axes along which it was broadcast, but not over tokens. */
static void give(struct backward_walk *w, size_t input, yoke_array *gradient)
{
    struct gradient_node *node = &w->nodes[w->array->inputs[input]->index];
    struct shape shape = node->value->shape;
    bool varies = shape_varies(&gradient->shape);
    for (size_t place = 1; place + varies <= gradient->shape.axes; place++)
        if (shape_back(&shape, place) != shape_back(&gradient->shape, place))
            gradient = yoke_sum(gradient, place);
    if (varies && !shape_varies(&shape))
        shape = SHAPE(DIM_TOKENS, shape_items(&shape)); /* of a vector */
    if (gradient->shape.axes != shape.axes)
        gradient = yoke_reshape(gradient, shape);
    node->gradient = node->gradient ? yoke_add(node->gradient, gradient) : gradient;
}

/* Of silu, from its sigmoid and its value. */
static yoke_array *silu_slope(yoke_array *sigmoid, yoke_array *silu)
{
    return yoke_add(yoke_multiply(one_minus(sigmoid), silu), sigmoid);
}

static yoke_array *slope(const struct backward_walk *w)
{
    yoke_array *x = w->x[0], *y = w->y;
    switch (w->array->operation) {
    case OP_SILU:
        return silu_slope(yoke_apply(OP_SIGMOID, x), y);
    case OP_SIGMOID:
        return yoke_multiply(one_minus(y), y);
    case OP_TANH:
        return one_minus(yoke_multiply(y, y));
    case OP_EXP:
        return y;
    case OP_LOG:
        return yoke_divide(yoke_scalar(w->graph, 1), x);
    case OP_SOFTPLUS:
        return yoke_apply(OP_SIGMOID, x);
    case OP_SQRT:
        return yoke_divide(yoke_scalar(w->graph, 0.5f), y);
    case OP_COS:
        return yoke_scale(yoke_apply(OP_SIN, x), -1);
    default: /* OP_SIN */
        return yoke_apply(OP_COS, x);
    }
}

/* 1 where the first input is the maximum, ties included, and else 0. */
static yoke_array *first_wins(const struct backward_walk *w)
{
    yoke_array *shortfall = yoke_apply(OP_FLOOR, yoke_add(yoke_scale(w->y, -1), w->x[0]));
    return yoke_shift(yoke_maximum(shortfall, yoke_scalar(w->graph, -1)), 1);
}

static yoke_array *transposed(yoke_array *x)
{
    const size_t *sizes = x->shape.sizes;
    return yoke_reshape(yoke_swap(yoke_reshape(x, SHAPE(sizes[0], sizes[1], 1, sizes[2], 1))),
                        SHAPE(sizes[0], sizes[2], sizes[1]));
}

static yoke_array *of_operand(const struct backward_walk *w, size_t input)
{
    switch (w->array->operation) {
    case OP_ADD:
        return w->g;
    case OP_MULTIPLY:
        return yoke_multiply(w->g, w->x[1 - input]);
    case OP_DIVIDE:
        return yoke_divide(input ? yoke_scale(yoke_multiply(w->g, w->y), -1) : w->g, w->x[1]);
    case OP_CONCAT:
        return yoke_slice(w->g, input * width(w->x[0]), width(w->x[input]));
    case OP_BMM:
        return input ? yoke_product(transposed(w->x[0]), w->g) : yoke_product(w->g, transposed(w->x[1]));
    default: /* OP_MAXIMUM */
        return yoke_multiply(input ? one_minus(first_wins(w)) : first_wins(w), w->g);
    }
}

static void through_swiglu(struct backward_walk *w)
{
    yoke_array *sigmoid = yoke_apply(OP_SIGMOID, w->x[0]), *silu = yoke_multiply(w->x[0], sigmoid);
    if (needs(w, 0))
        give(w, 0, yoke_multiply(yoke_multiply(w->x[1], silu_slope(sigmoid, silu)), w->g));
    if (needs(w, 1))
        give(w, 1, yoke_multiply(silu, w->g));
}

/* Puts zeros on both sides, up to the width of `whole`. */
static yoke_array *widen(const struct backward_walk *w, yoke_array *x, size_t first, const yoke_array *whole)
{
    size_t rest = width(whole) - first - width(x);
    x = first ? yoke_join(zeros(w, whole->shape, first), x) : x;
    return rest ? yoke_join(x, zeros(w, whole->shape, rest)) : x;
}

static yoke_array *mean_product(yoke_array *a, yoke_array *b)
{
    return yoke_scale(yoke_sum(yoke_multiply(a, b), 1), 1 / (float)width(a));
}

static void through_norm(struct backward_walk *w)
{
    if (needs(w, 1))
        give(w, 1, yoke_multiply(yoke_rms_norm(w->x[0], NULL, w->array->epsilon), w->g));
    if (!needs(w, 0))
        return;
    yoke_array *x = w->x[0], *g = w->x[1] ? yoke_multiply(w->g, w->x[1]) : w->g;
    yoke_array *square = yoke_shift(mean_product(x, x), w->array->epsilon);
    yoke_array *along = yoke_scale(yoke_divide(mean_product(g, x), square), -1);
    yoke_array *factor = yoke_divide(yoke_scalar(w->graph, 1), yoke_apply(OP_SQRT, square));
    give(w, 0, yoke_multiply(yoke_add(yoke_multiply(x, along), g), factor));
}

static void through_matmul(struct backward_walk *w)
{
    const struct weight *weight = w->array->weight;
    if (weight->parameter)
        record(w, (yoke_array){.operation = OP_ACCUMULATE,
                               .shape = SHAPE(DIM_TOKENS, 1),
                               .inputs = {w->g, w->x[0], w->x[1]},
                               .weight = weight});
    if (!needs(w, 0))
        return;
    yoke_array back = *w->y;
    back.inputs[0] = w->g;
    back.transposed = !back.transposed;
    back.shape.sizes[back.shape.axes - 1] = width(w->x[0]);
    yoke_array *gradient = record(w, back);
    give(w, 0, gradient->shape.axes > w->x[0]->shape.axes ? yoke_flatten(yoke_sum(gradient, 2)) : gradient);
}

/* The next result of an operation that has several. */
static yoke_array *take_result(yoke_array *results, size_t *first, struct shape shape)
{
    *first += shape_items(&shape);
    return yoke_reshape(yoke_slice(results, *first - shape_items(&shape), shape_items(&shape)), shape);
}

static size_t input_items(const struct backward_walk *w, size_t count)
{
    size_t items = 0;
    for (size_t i = 0; i < count; i++)
        items += shape_items(&w->x[i]->shape);
    return items;
}

/* Returns where the results go on. */
static size_t give_results(struct backward_walk *w, yoke_array *results, size_t count)
{
    size_t first = 0;
    for (size_t i = 0; i < count; i++) {
        yoke_array *gradient = take_result(results, &first, w->x[i]->shape);
        if (needs(w, i))
            give(w, i, gradient);
    }
    return first;
}

static void through_attention(struct backward_walk *w)
{
    const yoke_array *cache = w->x[ATTENTION_CACHE];
    if (cache->kv_cache.stride || w->array->attention.with_lse || w->array->attention.mask != MASK_CAUSAL) {
        graph_refuse(
            w->graph,
            "models with sparse attention cannot be trained: only dense causal attention has a gradient");
        return;
    }
    size_t cached = cache->shape.sizes[1] * (input_width(cache, 0) + width(w->y));
    yoke_array *results =
        record(w, (yoke_array){.operation = OP_ATTENTION_BACKWARD,
                               .shape = SHAPE(DIM_TOKENS, input_items(w, 1) + cached),
                               .inputs = {w->x[0], cache->inputs[0], cache->inputs[1], w->y, w->g,
                                          w->x[ATTENTION_SINKS]},
                               .attention_back = {w->array->attention.scale, cache->kv_cache}});
    yoke_array *gradient = yoke_slice(results, give_results(w, results, 1), cached);
    struct gradient_node *node = &w->nodes[w->array->inputs[ATTENTION_CACHE]->index];
    node->gradient = node->gradient ? yoke_add(node->gradient, gradient) : gradient;
}

static void through_kv_write(struct backward_walk *w)
{
    struct shape values = SHAPE(DIM_TOKENS, w->x[0]->shape.sizes[1], w->array->kv_cache.value_dim);
    size_t first = give_results(w, w->g, 1), holder = w->x[1] ? 1 : 0;
    if (needs(w, holder))
        give(w, holder, widen(w, take_result(w->g, &first, values), 0, w->x[holder]));
}

static void through_delta_rule(struct backward_walk *w)
{
    if (w->x[3]->shape.axes > 2) {
        graph_refuse(w->graph, "the delta rule with a decay for each key channel has no gradient");
        return;
    }
    yoke_array *gates = yoke_join(w->x[3], w->x[4]);
    give_results(w,
                 record(w, (yoke_array){.operation = OP_DELTA_RULE_BACKWARD,
                                        .shape = SHAPE(DIM_TOKENS, input_items(w, DELTA_RULE_INPUTS)),
                                        .inputs = {w->x[0], w->x[1], w->x[2], gates, w->g}}),
                 DELTA_RULE_INPUTS);
}

static void through_operands(struct backward_walk *w)
{
    for (size_t i = 0; i < 2; i++)
        if (needs(w, i))
            give(w, i, of_operand(w, i));
}

/* Gives the first input the result of another operation, on the gradient and the second input. */
static void give_reverse(struct backward_walk *w, enum operation reverse)
{
    yoke_array back = *w->array;
    back.operation = reverse;
    back.shape = w->x[0]->shape;
    back.inputs[0] = w->g;
    back.inputs[1] = w->x[1];
    give(w, 0, record(w, back));
}

static void pass_back(struct backward_walk *w)
{
    const yoke_array *array = w->array;
    yoke_array *g = w->g, *x = w->x[0];
    if ((array->operation == OP_ROPE || array->operation == OP_CAUSAL_CONV1D) &&
        (needs(w, 1) || needs(w, 2))) {
        graph_refuse(w->graph, "angles and filters have no gradient");
        return;
    }
    switch (array->operation) {
    case OP_VECTOR:
        record(w, (yoke_array){.operation = OP_ACCUMULATE,
                               .shape = SHAPE(DIM_TOKENS, 1),
                               .inputs = {g},
                               .vector = array->vector});
        break;
    case ANY_UNARY:
        give(w, 0, yoke_multiply(g, slope(w)));
        break;
    case OP_ADD:
    case OP_MULTIPLY:
    case OP_DIVIDE:
    case OP_MAXIMUM:
    case OP_CONCAT:
    case OP_BMM:
        through_operands(w);
        break;
    case OP_SWIGLU:
        through_swiglu(w);
        break;
    case OP_RESHAPE:
    case OP_ALL_REDUCE:
        give_reverse(w, array->operation);
        break;
    case OP_INPUT_EMBEDS: /* training has no images */
        give(w, 0, g);
        break;
    case OP_SLICE:
        give(w, 0, widen(w, g, array->first, x));
        break;
    case OP_SUM:
        give(w, 0, yoke_add(zeros(w, x->shape, width(x)), g));
        break;
    case OP_SOFTMAX:
        give(w, 0, yoke_multiply(yoke_add(g, yoke_scale(yoke_sum(yoke_multiply(g, w->y), 1), -1)), w->y));
        break;
    case OP_RMS_NORM:
        through_norm(w);
        break;
    case OP_ROPE:
        give(w, 0, yoke_rope(g, w->x[1], yoke_scale(w->x[2], -1), array->adjacent));
        break;
    case OP_GATHER:
        give_reverse(w, OP_SCATTER);
        break;
    case OP_SCATTER:
        give_reverse(w, OP_GATHER);
        break;
    case OP_MATMUL:
        through_matmul(w);
        break;
    case OP_KV_WRITE:
        through_kv_write(w);
        break;
    case OP_ATTENTION:
        through_attention(w);
        break;
    case OP_CAUSAL_CONV1D:
        give_reverse(w, OP_CONV1D_BACKWARD);
        break;
    case OP_DELTA_RULE:
        through_delta_rule(w);
        break;
    case OP_TRANSPOSE:
        give(w, 0, yoke_swap(g));
        break;
    case OP_INDEX_SELECT:
        give_reverse(w, OP_INDEX_ADD);
        break;
    case OP_INDEX_ADD:
        give_reverse(w, OP_INDEX_SELECT);
        break;
    case OP_SINKHORN:
    case OP_TOKEN_POOL:
    case OP_TOKEN_SHIFT:
        graph_refuse(w->graph, "this model cannot be trained: %s has no gradient", operation_of(array)->name);
        break;
    case OP_FAILED:
    case OP_TOKENS:
    case OP_GATHER_ROWS:
    case OP_INDEXER:
    case OP_NGRAM_LOOKUP:
    case OP_CONSTANT:
    case OP_ZEROS:
    case OP_POSITIONS:
    case OP_EMBED:
    case OP_CAST:
    case OP_TOP_K:
    case OP_ALL_GATHER:
    case ANY_BACKWARD:
        graph_refuse(w->graph, "a gradient cannot pass through that of attention or the delta rule");
    }
}

static bool passes_gradient(const struct backward_walk *w, const yoke_array *array)
{
    for (size_t i = 0; i < operation_of(array)->differentiable_inputs; i++)
        if (array->inputs[i] && w->nodes[array->inputs[i]->index].needed)
            return true;
    return array->operation == OP_VECTOR ? array->vector->parameter != NULL
                                         : array->weight && array->weight->parameter;
}

static void copy_array(struct backward_walk *w, const yoke_array *array)
{
    struct gradient_node *node = &w->nodes[array->index];
    yoke_array copy = *array;
    for (size_t i = 0; i < MOST_INPUTS; i++)
        copy.inputs[i] = array->inputs[i] ? w->nodes[array->inputs[i]->index].value : NULL;
    node->needed = passes_gradient(w, array);
    node->value = record(w, copy);
}

/* The copies that nothing uses are never computed. */
static void compute_again(struct backward_walk *w, const yoke_array *after, const yoke_array *last)
{
    for (size_t i = 0; i < w->forward->count; i++) {
        const yoke_array *array = w->forward->arrays[i];
        if (array->index > after->index && array->index <= last->index && shape_varies(&array->shape))
            copy_array(w, array);
    }
}

static void walk_back(struct backward_walk *w, const struct differentiation *settings)
{
    size_t landmarks = settings->landmark_count;
    for (size_t i = w->forward->count; i-- > 0 && !graph_failed(w->graph);) {
        const yoke_array *array = w->array = w->forward->arrays[i];
        const struct gradient_node *node = &w->nodes[array->index];
        if (landmarks > 1 && array == settings->landmarks[landmarks - 1]) {
            landmarks--;
            compute_again(w, settings->landmarks[landmarks - 1], array);
        }
        if (!node->gradient || array == w->forward->input || !passes_gradient(w, array) ||
            graph_failed(w->graph))
            continue;
        w->g = node->gradient;
        w->y = node->value;
        for (size_t j = 0; j < MOST_INPUTS; j++)
            w->x[j] = array->inputs[j] ? w->nodes[array->inputs[j]->index].value : NULL;
        pass_back(w);
    }
}

bool gradient_trace(struct graph *graph, const struct subgraph *forward,
                    const struct differentiation *settings, struct subgraph *part)
{
    struct backward_walk w = {
        graph, forward, .nodes = arena_allocate(&graph->arena, forward->output->index + 1, sizeof *w.nodes)};
    if (!w.nodes)
        return false;
    struct gradient_node *input =
                             forward->input ? &w.nodes[forward->input->index] : &(struct gradient_node){0},
                         *output = &w.nodes[forward->output->index];
    if (forward->input)
        *input = (struct gradient_node){zeros(&w, forward->input->shape, width(forward->input)), NULL,
                                        settings->of_input};
    for (size_t i = 0; i < forward->count; i++)
        if (forward->arrays[i] != forward->input)
            copy_array(&w, forward->arrays[i]);
    yoke_array *shown = settings->probabilities ? yoke_softmax(output->value) : output->value;
    output->gradient =
        record(&w, (yoke_array){.operation = OP_GRAD_INPUT, .shape = shown->shape, .inputs = {shown}});
    walk_back(&w, settings);
    /* A part ends with its output. */
    const yoke_array *end = input->gradient ? yoke_reshape(input->gradient, input->value->shape)
                                            : zeros(&w, SHAPE(DIM_TOKENS, 1), 1);
    return graph_check(graph) &&
           (input->gradient || !settings->of_input || failure("the input has no effect")) &&
           subgraph_trace(part, input->value, end);
}

bool gradient_record(yoke_array *result, yoke_array *const *arrays, size_t count, yoke_array **gradients)
{
    struct graph *graph = result->graph;
    struct subgraph forward = {0};
    struct backward_walk w = {graph, &forward, .nodes = allocate(graph->count, sizeof *w.nodes)};
    bool ok = w.nodes && subgraph_trace(&forward, NULL, result);
    for (size_t i = 0; ok && i < count; i++)
        w.nodes[arrays[i]->index].needed = true;
    for (size_t i = 0; ok && i < forward.count; i++) {
        struct gradient_node *node = &w.nodes[forward.arrays[i]->index];
        node->value = graph->arrays[forward.arrays[i]->index];
        node->needed |= passes_gradient(&w, node->value);
    }
    if (ok) {
        w.nodes[result->index].gradient =
            yoke_shift(record(&w, (yoke_array){.operation = OP_ZEROS, .shape = result->shape}), 1);
        walk_back(&w, &(struct differentiation){0});
    }
    for (size_t i = 0; ok && i < count; i++) {
        yoke_array *found = w.nodes[arrays[i]->index].gradient;
        gradients[i] =
            found ? found : record(&w, (yoke_array){.operation = OP_ZEROS, .shape = arrays[i]->shape});
    }
    subgraph_free(&forward);
    free(w.nodes);
    return ok && graph_check(graph);
}
