#include "device/ggml/lowering.h"

/* Bounds on the tensors for an operation, and for each sequence group of a recurrent one. */
enum { TENSORS_EACH = 40 };

/* So many terms are added one by one, which back ends fuse. */
enum { FEW_TERMS = 16 };

void add_root(struct graph_lowering *l, tensor *node)
{
    l->roots[l->root_count++] = (struct root){node, NULL};
}

tensor *graph_input_of(struct graph_lowering *l, enum graph_input_kind kind, size_t which, size_t width,
                       size_t height)
{
    for (size_t i = 0; i < l->graph_input_count; i++)
        if (l->graph_inputs[i].kind == kind && l->graph_inputs[i].which == which)
            return l->graph_inputs[i].tensor;
    enum ggml_type type = kind == GRAPH_INPUT_STATES ? GGML_TYPE_F32
                          : kind == GRAPH_INPUT_MASK ? GGML_TYPE_F16
                                                     : GGML_TYPE_I32;
    tensor *input = ggml.new_tensor_4d(l->context, type, (int64_t)width, (int64_t)height, 1, 1);
    input->flags |= GGML_TENSOR_FLAG_INPUT;
    l->graph_inputs[l->graph_input_count++] = (struct graph_input){kind, which, input};
    return input;
}

tensor *reshaped(struct graph_lowering *l, tensor *x, size_t a, size_t b, size_t c, size_t d)
{
    int64_t sizes[] = {(int64_t)a, (int64_t)b, (int64_t)c, (int64_t)d};
    int64_t rest = ggml.nelements(x) / (int64_t)(larger(a, 1) * larger(b, 1) * larger(c, 1) * larger(d, 1));
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        sizes[i] = sizes[i] ? sizes[i] : rest;
    if (memcmp(sizes, x->ne, sizeof sizes) == 0)
        return x;
    return ggml.reshape_4d(l->context, x, sizes[0], sizes[1], sizes[2], sizes[3]);
}

tensor *viewed(struct graph_lowering *l, tensor *x, size_t axis, size_t first, size_t count)
{
    int64_t sizes[GGML_MAX_DIMS];
    memcpy(sizes, x->ne, sizeof sizes);
    sizes[axis] = (int64_t)count;
    return ggml.view_4d(l->context, x, sizes[0], sizes[1], sizes[2], sizes[3], x->nb[1], x->nb[2], x->nb[3],
                        first * x->nb[axis]);
}

/* Even a range that lies in one piece is copied: Vulkan refuses most views that are not aligned. */
tensor *narrowed(struct graph_lowering *l, tensor *x, size_t axis, size_t first, size_t count)
{
    return (int64_t)count == x->ne[axis] ? x : ggml.cont(l->context, viewed(l, x, axis, first, count));
}

tensor *padded(struct graph_lowering *l, tensor *x, size_t width)
{
    return (int64_t)width == x->ne[0] ? x
                                      : ggml.pad(l->context, x, (int)((int64_t)width - x->ne[0]), 0, 0, 0);
}

tensor *swapped(struct graph_lowering *l, tensor *x, size_t axis)
{
    return axis == 0 ? ggml.permute(l->context, x, 1, 0, 2, 3) : ggml.permute(l->context, x, 0, 2, 1, 3);
}

tensor *scaled(struct graph_lowering *l, tensor *x, float factor)
{
    return ggml.scale_bias(l->context, x, factor, 0);
}

static size_t size_at(const struct graph_lowering *l, const yoke_array *array, size_t place)
{
    size_t size = shape_back(&array->shape, place);
    return size == DIM_TOKENS ? l->graph_key->rows : size;
}

static tensor *shaped_as(struct graph_lowering *l, tensor *x, const yoke_array *array)
{
    return reshaped(l, x, size_at(l, array, 1), size_at(l, array, 2), size_at(l, array, 3),
                    size_at(l, array, 4));
}

static tensor *spread_as(struct graph_lowering *l, tensor *x, const yoke_array *array)
{
    return ggml.repeat_4d(l->context, x, (int64_t)size_at(l, array, 1), (int64_t)size_at(l, array, 2),
                          (int64_t)size_at(l, array, 3), (int64_t)size_at(l, array, 4));
}

static tensor *broadcast(struct graph_lowering *l, const yoke_array *input, const yoke_array *array)
{
    return shape_equal(&input->shape, &array->shape) ? lower(l, input) : spread_as(l, lower(l, input), array);
}

static tensor *lower_function(struct graph_lowering *l, enum operation function, tensor *x)
{
    static const enum ggml_unary_op unary[] = {
        [OP_SILU] = GGML_UNARY_OP_SILU,         [OP_SIGMOID] = GGML_UNARY_OP_SIGMOID,
        [OP_TANH] = GGML_UNARY_OP_TANH,         [OP_EXP] = GGML_UNARY_OP_EXP,
        [OP_SOFTPLUS] = GGML_UNARY_OP_SOFTPLUS, [OP_FLOOR] = GGML_UNARY_OP_FLOOR};
    switch (function) {
    case OP_LOG:
        return ggml.log(l->context, x);
    case OP_SQRT:
        return ggml.sqrt(l->context, x);
    case OP_COS:
        return ggml.cos(l->context, x);
    case OP_SIN:
        return ggml.sin(l->context, x);
    default:
        return ggml.unary(l->context, x, unary[function]);
    }
}

/* ggml broadcasts only the second of two. */
static tensor *lower_pair(struct graph_lowering *l, const yoke_array *array)
{
    enum operation operation = array->operation;
    bool swaps = operation != OP_DIVIDE && operation != OP_SWIGLU &&
                 !shape_equal(&array->inputs[0]->shape, &array->shape);
    const yoke_array *second = array->inputs[!swaps];
    tensor *a = broadcast(l, array->inputs[swaps], array);
    if (operation == OP_SWIGLU)
        return ggml.swiglu_split(l->context, a, broadcast(l, second, array));
    if ((operation == OP_ADD || operation == OP_MULTIPLY) && !shape_varies(&second->shape) &&
        shape_items(&second->shape) == 1) {
        float number = l->constants->of[second->index].first;
        return operation == OP_ADD ? ggml.scale_bias(l->context, a, 1, number) : scaled(l, a, number);
    }
    tensor *b = lower(l, second);
    if (operation == OP_MAXIMUM)
        return ggml.add(l->context, ggml.unary(l->context, ggml.sub(l->context, a, b), GGML_UNARY_OP_RELU),
                        b);
    return (operation == OP_ADD        ? ggml.add
            : operation == OP_MULTIPLY ? ggml.mul
                                       : ggml.div)(l->context, a, b);
}

static tensor *lower_sum(struct graph_lowering *l, const yoke_array *array, tensor *x)
{
    size_t terms = (size_t)x->ne[array->place - 1], inner = x->nb[array->place - 1] / sizeof(float);
    if (array->place == 1)
        return ggml.sum_rows(l->context, x);
    x = reshaped(l, x, inner, terms, 0, 1);
    if (terms == 1 || terms > FEW_TERMS)
        return ggml.sum_rows(l->context, ggml.cont(l->context, swapped(l, x, 0)));
    tensor *sum = viewed(l, x, 1, 0, 1);
    for (size_t term = 1; term < terms; term++)
        sum = ggml.add(l->context, sum, viewed(l, x, 1, term, 1));
    return sum;
}

/* With a base of 1, each pair's angle is the position over its factor. */
static tensor *lower_rope(struct graph_lowering *l, const yoke_array *array, tensor *x)
{
    struct rope_params rope_params;
    rope_params_of(array, &rope_params);
    const struct constant *of = l->constants->of;
    return ggml.rope_ext(l->context, x, graph_input_of(l, GRAPH_INPUT_POSITIONS, 0, l->graph_key->rows, 1),
                         of[rope_params.frequencies->index].inverse, 2 * (int)input_width(array, 1),
                         array->adjacent ? GGML_ROPE_TYPE_NORMAL : GGML_ROPE_TYPE_NEOX, 0, 1, 1, 0,
                         rope_params.magnitude ? of[rope_params.magnitude->index].first : 1, 0, 0);
}

static tensor *lower_along(struct graph_lowering *l, const yoke_array *array, tensor *x)
{
    const yoke_array *second = array->inputs[1];
    size_t width = shape_back(&array->shape, 1);
    switch (array->operation) {
    case OP_RESHAPE:
    case OP_INPUT_EMBEDS: /* a job with such a device takes no images */
        return x;
    case OP_SLICE:
        return narrowed(l, x, 0, array->first, width);
    case OP_CONCAT:
        return ggml.concat(l->context, x, lower(l, second), 0);
    case OP_SUM:
        return lower_sum(l, array, x);
    case OP_SOFTMAX:
        return ggml.soft_max(l->context, x);
    case OP_RMS_NORM:
        x = ggml.rms_norm(l->context, x, array->epsilon);
        return second ? ggml.mul(l->context, x, lower(l, second)) : x;
    case OP_ROPE:
        return lower_rope(l, array, x);
    case OP_GATHER:
        return ggml.get_rows(l->context, reshaped(l, x, 1, input_width(array, 0), 0, 1),
                             reshaped(l, lower(l, second), width, 0, 1, 1));
    default:
        return lower_function(l, array->operation, x);
    }
}

static tensor *lower_exchange(struct graph_lowering *l, const yoke_array *array)
{
    tensor *own = array->inputs[0] ? lower(l, array->inputs[0]) : NULL;
    tensor *node = spread_as(l, l->constants->zero, array);
    node->src[1] = own;
    l->roots[l->root_count++] = (struct root){node, array};
    return node;
}

static tensor *lower_operation(struct graph_lowering *l, const yoke_array *array)
{
    if (array == l->part->input)
        return graph_input_of(l, GRAPH_INPUT_STATES, 0, shape_items(&array->shape), l->graph_key->rows);
    switch (array->operation) {
    case ANY_BINARY:
        return lower_pair(l, array);
    case OP_KV_WRITE:
        return lower_kv_write(l, array);
    case OP_ZEROS:
        return spread_as(l, l->constants->zero, array);
    case OP_POSITIONS:
        return ggml.cast(l->context, graph_input_of(l, GRAPH_INPUT_POSITIONS, 0, l->graph_key->rows, 1),
                         GGML_TYPE_F32);
    case OP_EMBED:
        return lower_embedding(l, array);
    case OP_MATMUL:
        return lower_matmul(l, array);
    case OP_TOP_K:
        return lower_choice(l, array);
    case OP_ATTENTION:
        return lower_attention(l, array);
    case OP_CAUSAL_CONV1D:
    case OP_DELTA_RULE:
        return lower_recurrent(l, array);
    case OP_ALL_REDUCE:
    case OP_ALL_GATHER:
        return lower_exchange(l, array);
    default:
        return lower_along(l, array, lower(l, array->inputs[0]));
    }
}

tensor *lower(struct graph_lowering *l, const yoke_array *array)
{
    if (!shape_varies(&array->shape))
        return l->constants->of[array->index].tensor;
    if (!l->tensors[array->index]) {
        tensor *result = lower_operation(l, array);
        l->tensors[array->index] = array->type == ITEM_KV_CACHE ? result : shaped_as(l, result, array);
    }
    return l->tensors[array->index];
}

/* Exchanges keep their order, which all ranks share. The rest is lowered when something needs it. */
bool lower_subgraph(struct graph_lowering *l, struct tensor_context *tensor_context)
{
    const struct subgraph *part = l->part;
    size_t most = part->count + l->cache->count * l->graph_key->seq_group_count;
    l->tensors = arena_allocate(l->arena, part->output->index + 1, sizeof *l->tensors);
    l->values = arena_allocate(l->arena, part->output->index + 1, sizeof *l->values);
    l->roots = arena_allocate(l->arena, part->count + 1, sizeof *l->roots);
    l->graph_inputs = arena_allocate(
        l->arena, GRAPH_INPUT_FROM + CACHE_GROUPS + l->cache->count + 3 * l->graph_key->seq_group_count,
        sizeof *l->graph_inputs);
    if (!l->tensors || !l->values || !l->roots || !l->graph_inputs ||
        !tensor_context_open(tensor_context, TENSORS_EACH * most, 0))
        return false;
    l->context = tensor_context->context;
    for (size_t i = 0; i < part->count; i++)
        if (is_exchange(part->arrays[i]) || cache_heads(part->arrays[i]) ||
            part->arrays[i]->operation == OP_ATTENTION)
            lower(l, part->arrays[i]);
    add_root(l, lower(l, part->output));
    return true;
}
