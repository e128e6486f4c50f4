#include "graph/tensor_parallel.h"

#include <stdlib.h>

#include "graph/axes.h"
#include "graph/cost.h"
#include "graph/operations.h"

/* A matrix below this part of what its layer reads costs less to repeat on every rank than to gather. */
enum { MINOR_PARTS = 32 };

/* This rank's form of a whole array. */
struct sharded_value {
    yoke_array *array;
    bool partial; /* the array is the sum of all ranks' values */
    const yoke_array
        *chosen; /* if set: each line is whole on the rank with the expert so chosen, else zero */
};

struct shard_range {
    struct partition cut;
    yoke_array *array; /* NULL if this rank's range is empty */
    struct shard_range *next;
};

/* What has been made of one of the model's arrays. */
struct forms {
    struct sharded_value value;
    struct shard_range *pieces;
    yoke_array *own_lines; /* see own_lines() */
};

/* A new array, and the model's that it was made for. */
struct made {
    size_t origin;
    yoke_array *array;
};

struct sharder {
    struct graph *graph;
    const struct shard_spec *share;
    struct arena arena;
    struct forms *forms; /* by index in the model's graph */
    struct made *made;
    size_t start, made_count, made_capacity; /* `start` is the first new index */
    size_t minor_bytes;
};

static yoke_array *whole(struct sharder *s, const yoke_array *array);
static yoke_array *piece(struct sharder *s, const yoke_array *array, const struct partition *cut);

/* Claims the latest arrays for `origin`. So a caller first asks for all its inputs, and then records. */
static void claim(struct sharder *s, const yoke_array *origin)
{
    size_t count = s->graph->count - s->start;
    if (!reserve(&s->made, &s->made_capacity, count, sizeof *s->made))
        graph_fail(s->graph);
    for (; !graph_failed(s->graph) && s->made_count < count; s->made_count++)
        s->made[s->made_count] = (struct made){origin->index, s->graph->arrays[s->start + s->made_count]};
}

static struct shape resized(struct shape shape, size_t place, size_t size)
{
    if (place <= shape.axes)
        shape.sizes[shape.axes - place] = size;
    return shape;
}

static yoke_array *zeros_like(struct sharder *s, const yoke_array *array)
{
    return graph_record(s->graph, &(yoke_array){.operation = OP_ZEROS, .shape = array->shape});
}

/* A range of any axis of an array that this rank has. */
static yoke_array *narrow(yoke_array *x, size_t place, size_t first, size_t count)
{
    size_t size = shape_back(&x->shape, place), stride = axis_stride(x, place);
    if (count == size || graph_failed(x->graph))
        return x;
    struct shape folded = resized(x->shape, place, size * stride);
    folded.axes -= place - 1;
    return yoke_reshape(yoke_slice(yoke_reshape(x, folded), first * stride, count * stride),
                        resized(x->shape, place, count));
}

static const struct weight *slice(struct sharder *s, const struct weight *weight, enum weight_axis axis,
                                  struct range range)
{
    struct weight wanted = weight_slice(weight, axis, range);
    for (size_t i = 0; i < s->start; i++) { /* a tied head or an MTP layer finds what is held */
        const struct weight *held = s->graph->arrays[i]->weight;
        if (held && held->whole == weight && held->stack == wanted.stack && held->rows == wanted.rows &&
            held->columns == wanted.columns &&
            memcmp(&held->origin, &wanted.origin, sizeof wanted.origin) == 0)
            return held;
    }
    struct weight *copy = arena_allocate(&s->graph->arena, 1, sizeof *copy);
    if (!copy) {
        graph_fail(s->graph);
        return weight;
    }
    *copy = wanted;
    return copy;
}

/* An array that every rank has anyway is cheaper to narrow than to compute again. */
static bool is_divided(const struct sharder *s, const yoke_array *array, size_t place)
{
    return !s->forms[array->index].value.array && axis_divides(array, place);
}

static size_t common_multiple(size_t a, size_t b)
{
    size_t divisor = a;
    for (size_t rest = b; rest;) {
        size_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return smaller(a / larger(divisor, 1) * b, UINT32_MAX);
}

/* The step at which to cut an axis so that no two ranks compute the same head. A `coarse` step also keeps
 * together the heads that share keys, and the rows of a batch. */
static size_t grain(const struct sharder *s, const yoke_array *array, size_t place, bool coarse)
{
    if (!is_divided(s, array, place))
        return 1;
    size_t step = coarse && array->operation == OP_MATMUL && place == 1 ? BATCH_ROWS : 1;
    for (size_t i = 0; i < MOST_INPUTS; i++) {
        struct shard_scaling in =
            array->inputs[i] ? axis_in_input(array, place, i) : (struct shard_scaling){0};
        if (!in.place || (!coarse && in.divisor > 1 && array->operation != OP_RESHAPE))
            continue;
        size_t below = grain(s, array->inputs[i], in.place, coarse) * in.divisor;
        step = common_multiple(step, common_multiple(below, in.multiplier) / in.multiplier);
    }
    return step;
}

/* Shares out an array's last axis, at multiples of `unit`. */
static struct partition cut_of(const struct sharder *s, const yoke_array *array, size_t unit)
{
    return share_out(s->share, shape_back(&array->shape, 1), common_multiple(unit, grain(s, array, 1, false)),
                     common_multiple(unit, grain(s, array, 1, true)));
}

static struct range own(const struct sharder *s, const struct partition *cut)
{
    return cut_range(cut, s->share->rank);
}

/* A device wants equally many heads for each shared one. A range that starts or ends inside a group is
 * therefore up to three operations: part of a group, whole groups, and part of a group. */
static yoke_array *record_heads(struct sharder *s, const yoke_array *array, const yoke_array *copy,
                                struct range range)
{
    size_t group = 1, width = shape_back(&array->shape, 1);
    for (size_t i = 0; i < MOST_INPUTS; i++)
        group = array->inputs[i] ? larger(group, axis_in_input(array, 2, i).divisor) : group;
    yoke_array *all = NULL;
    for (size_t first = range.first, end; first < range.end; first = end) {
        end = first % group || range.end - first < group ? smaller(round_up(first + 1, group), range.end)
                                                         : range.end - range.end % group;
        yoke_array some = *copy;
        some.shape.sizes[1] = end - first;
        some.first_head = first;
        for (size_t i = 0; i < MOST_INPUTS; i++) {
            if (!array->inputs[i])
                continue;
            struct shard_scaling in = axis_in_input(array, 2, i);
            bool all_heads = shape_equal(&copy->inputs[i]->shape, &array->inputs[i]->shape);
            size_t offset = first / in.divisor - (all_heads ? 0 : range.first / in.divisor);
            size_t count = divide_up(end, in.divisor) - first / in.divisor;
            if (array->inputs[i]->type == ITEM_KV_CACHE) {
                some.attention.first_kv_head = offset;
                some.attention.kv_heads = count;
            } else if (in.place) {
                some.inputs[i] = narrow(copy->inputs[i], in.place, offset, count);
            }
        }
        yoke_array *next = yoke_flatten(graph_record(s->graph, &some));
        all = all ? yoke_join(all, next) : next;
    }
    return yoke_reshape(all, SHAPE(DIM_TOKENS, range_size(range), width));
}

static yoke_array *compute_piece(struct sharder *s, const yoke_array *array, const struct partition *cut)
{
    yoke_array copy = *array;
    for (size_t i = 0; i < MOST_INPUTS; i++) {
        if (!array->inputs[i])
            continue;
        struct partition below = partition_scaled(cut, axis_in_input(array, cut->place, i));
        copy.inputs[i] = below.place ? piece(s, array->inputs[i], &below) : whole(s, array->inputs[i]);
    }
    struct range range = own(s, cut);
    if (range.end == 0)
        return NULL;
    copy.shape = resized(array->shape, cut->place, range_size(range));
    if (cache_heads(array)) {
        copy.whole = cache_owner(array);
        copy.first_head = range.first;
    }
    if (array->operation == OP_ATTENTION || array->operation == OP_DELTA_RULE)
        return record_heads(s, array, &copy, range);
    if (array->operation == OP_SLICE && cut->place == 1)
        return copy.inputs[0];
    if (array->operation == OP_RESHAPE) { /* the input's range may reach beyond this one */
        struct shard_scaling in = axis_in_input(array, cut->place, 0);
        return yoke_reshape(narrow(yoke_flatten(copy.inputs[0]), 1, range.first * in.multiplier % in.divisor,
                                   shape_items(&copy.shape)),
                            copy.shape);
    }
    if (array->operation == OP_MATMUL)
        copy.weight = slice(s, array->weight, cut->place == 1 ? WEIGHT_ROWS : WEIGHT_MATRICES, range);
    return graph_record(s->graph, &copy);
}

/* This rank's range of an array. A rank whose range is empty gets NULL, but still goes all the way back,
 * for the others may need it in a collective there. */
static yoke_array *piece(struct sharder *s, const yoke_array *array, const struct partition *cut)
{
    struct forms *forms = &s->forms[array->index];
    for (const struct shard_range *known = forms->pieces; known; known = known->next)
        if (memcmp(&known->cut, cut, sizeof *cut) == 0)
            return known->array;
    struct shard_range *made = arena_allocate(&s->arena, 1, sizeof *made);
    if (!made)
        return graph_fail(s->graph);
    if (is_divided(s, array, cut->place) && !partition_is_whole(cut, shape_back(&array->shape, cut->place))) {
        made->array = compute_piece(s, array, cut);
    } else {
        yoke_array *all = whole(s, array);
        struct range range = own(s, cut);
        if (range.end)
            made->array =
                array->type == ITEM_KV_CACHE ? all : narrow(all, cut->place, range.first, range_size(range));
    }
    claim(s, array);
    made->cut = *cut;
    made->next = forms->pieces;
    forms->pieces = made;
    return made->array;
}

/* The operation on this rank's range of its weight, which gives zeros for what lies outside. */
static yoke_array *on_slice(struct sharder *s, yoke_array *copy, enum weight_axis axis,
                            const struct partition *cut)
{
    if (own(s, cut).end == 0)
        return zeros_like(s, copy);
    copy->weight = slice(s, copy->weight, axis, own(s, cut));
    return graph_record(s->graph, copy);
}

static struct sharded_value value_of(struct sharder *s, const yoke_array *array);

/* An array between two matmuls of experts, which is right only in the lines of this rank's experts. The
 * second matmul reads no others, so an activation function needs no collective. */
static yoke_array *own_lines(struct sharder *s, const yoke_array *array, const yoke_array *places)
{
    struct forms *forms = &s->forms[array->index];
    if (forms->own_lines)
        return forms->own_lines;
    if (!has_flag(array, ROWWISE) || !has_flag(array, IN_PLACE) || array->shape.axes != 3) {
        struct sharded_value value = value_of(s, array);
        return value.chosen == places ? value.array : whole(s, array);
    }
    yoke_array copy = *array;
    for (size_t i = 0; i < MOST_INPUTS; i++)
        copy.inputs[i] = array->inputs[i] ? own_lines(s, array->inputs[i], places) : NULL;
    forms->own_lines = graph_record(s->graph, &copy);
    claim(s, array);
    return forms->own_lines;
}

static struct sharded_value by_experts(struct sharder *s, const yoke_array *array)
{
    yoke_array copy = *array;
    copy.inputs[0] = own_lines(s, array->inputs[0], array->inputs[1]);
    copy.inputs[1] = whole(s, array->inputs[1]);
    struct partition cut = share_out(s->share, array->weight->stack, 1, 1);
    return (struct sharded_value){on_slice(s, &copy, WEIGHT_MATRICES, &cut), true, array->inputs[1]};
}

static struct sharded_value by_columns(struct sharder *s, const yoke_array *array)
{
    yoke_array copy = *array;
    struct partition cut = cut_of(s, array->inputs[0], weight_column_unit(array->weight));
    copy.inputs[0] = piece(s, array->inputs[0], &cut);
    copy.inputs[1] = array->inputs[1] ? whole(s, array->inputs[1]) : NULL;
    return (struct sharded_value){.array = on_slice(s, &copy, WEIGHT_COLUMNS, &cut), .partial = true};
}

static struct sharded_value by_rows(struct sharder *s, const yoke_array *array)
{
    struct partition *cut = arena_allocate(&s->graph->arena, 1, sizeof *cut);
    if (!cut)
        return (struct sharded_value){.array = graph_fail(s->graph)};
    *cut = cut_of(s, array, 1);
    yoke_array gather = {.operation = OP_ALL_GATHER,
                         .shape = array->shape,
                         .inputs = {compute_piece(s, array, cut)},
                         .gather = {cut, s->share->rank, s->share->ranks}};
    return (struct sharded_value){.array = graph_record(s->graph, &gather)};
}

/* Whether a rank that wants only a range of this axis needs only a part of some matrix. */
static bool saves_weights(const struct sharder *s, const yoke_array *array, size_t place)
{
    if (!place || !is_divided(s, array, place))
        return false;
    bool saves = array->operation == OP_MATMUL;
    for (size_t i = 0; !saves && i < MOST_INPUTS; i++)
        saves = array->inputs[i] && saves_weights(s, array->inputs[i], axis_in_input(array, place, i).place);
    return saves;
}

static struct sharded_value by_inputs(struct sharder *s, const yoke_array *array);

static struct sharded_value product(struct sharder *s, const yoke_array *array)
{
    const struct weight *weight = array->weight;
    if (array->inputs[1] && s->share->whole_experts)
        return by_experts(s, array);
    if (weight->adapted && weight->adapted->low_rank.down == weight && saves_weights(s, array->inputs[0], 1))
        return by_columns(s, array);
    if (array->transposed || weight->sensitive)
        return by_inputs(s, array);
    if (array->shape.axes > 2 || saves_weights(s, array->inputs[0], 1))
        return by_columns(s, array);
    return weight_matrix_bytes(weight) < s->minor_bytes ? by_inputs(s, array) : by_rows(s, array);
}

/* How many of the first inputs may stay partial: the operation is linear in them, or keeps zero lines zero.
 */
static size_t partial_inputs(const yoke_array *array, const struct sharded_value *in)
{
    switch (array->operation) {
    case OP_RESHAPE:
    case OP_SLICE:
    case OP_SUM:
        return in[0].partial;
    case OP_MULTIPLY: /* broadcasting would make the sum larger */
        return in[0].partial && shape_items(&array->shape) == shape_items(&array->inputs[0]->shape);
    case OP_MATMUL: /* an adapter's matmul then shares the sum of its matrix's */
        return in[0].partial && array->weight->adapted &&
               array->weight->adapted->low_rank.up == array->weight;
    case OP_ADD:
        return in[0].partial && in[1].partial ? 2 : 0;
    case OP_RMS_NORM:
        return in[0].chosen && array->epsilon > 0;
    default:
        return 0;
    }
}

static struct sharded_value by_inputs(struct sharder *s, const yoke_array *array)
{
    struct sharded_value in[MOST_INPUTS] = {0};
    for (size_t i = 0; i < MOST_INPUTS; i++)
        if (array->inputs[i])
            in[i] = value_of(s, array->inputs[i]);
    size_t partial = partial_inputs(array, in);
    yoke_array copy = *array;
    copy.whole = cache_heads(array) ? cache_owner(array) : NULL;
    for (size_t i = 0; i < MOST_INPUTS; i++)
        if (array->inputs[i])
            copy.inputs[i] = i < partial ? in[i].array : whole(s, array->inputs[i]);
    bool keeps_lines = partial && (array->operation != OP_ADD || in[0].chosen == in[1].chosen) &&
                       shape_equal(&array->shape, &array->inputs[0]->shape);
    return (struct sharded_value){graph_record(s->graph, &copy), partial > 0,
                                  keeps_lines ? in[0].chosen : NULL};
}

/* Each rank's disk holds the rows of its own heads. */
static struct sharded_value by_table_heads(struct sharder *s, const yoke_array *array)
{
    yoke_array copy = *array;
    struct partition cut = share_out(s->share, array->lookup.table->heads, 1, 1);
    copy.inputs[0] = whole(s, array->inputs[0]);
    copy.lookup.heads = own(s, &cut);
    return (struct sharded_value){.array = graph_record(s->graph, &copy), .partial = true};
}

static struct sharded_value value_of(struct sharder *s, const yoke_array *array)
{
    struct sharded_value *value = &s->forms[array->index].value;
    if (value->array)
        return *value;
    if (array->operation == OP_EMBED) {
        yoke_array copy = *array;
        struct partition cut = share_out(s->share, array->weight->rows, 1, BATCH_ROWS);
        *value = (struct sharded_value){.array = on_slice(s, &copy, WEIGHT_ROWS, &cut), .partial = true};
    } else if (array->operation == OP_NGRAM_LOOKUP) {
        *value = by_table_heads(s, array);
    } else {
        *value = array->operation == OP_MATMUL ? product(s, array) : by_inputs(s, array);
    }
    claim(s, array);
    return *value;
}

static yoke_array *whole(struct sharder *s, const yoke_array *array)
{
    struct sharded_value value = value_of(s, array);
    if (!value.partial)
        return value.array;
    yoke_array *sum = graph_record(
        s->graph, &(yoke_array){.operation = OP_ALL_REDUCE, .shape = array->shape, .inputs = {value.array}});
    claim(s, array);
    s->forms[array->index].value = (struct sharded_value){.array = sum};
    return sum;
}

/* Returns the new input, if there is one. */
static yoke_array *begin(struct sharder *s, struct graph *graph, const struct shard_spec *share,
                         const yoke_array *input, const yoke_array *output)
{
    *s = (struct sharder){.graph = graph, .share = share, .start = graph->count};
    if (!(s->forms = arena_allocate(&s->arena, output->index + 1, sizeof *s->forms)))
        return graph_fail(graph);
    if (!input)
        return NULL;
    s->forms[input->index].value.array = zeros_like(s, input);
    claim(s, input);
    return s->forms[input->index].value.array;
}

static int compare_made(const void *left, const void *right)
{
    const struct made *a = left, *b = right;
    return (a->origin != b->origin ? a->origin < b->origin : a->array->index < b->array->index) ? -1 : 1;
}

/* Restores the model's order, in which matmuls of one input are neighbours. */
static bool finish(struct sharder *s, const yoke_array *input, const yoke_array *output,
                   struct subgraph *part)
{
    bool ok = graph_check(s->graph);
    if (ok)
        qsort(s->made, s->made_count, sizeof *s->made, compare_made);
    for (size_t i = 0; ok && i < s->made_count; i++) {
        s->made[i].array->index = s->start + i;
        s->graph->arrays[s->start + i] = s->made[i].array;
    }
    free(s->made);
    arena_free(&s->arena);
    return ok && subgraph_trace(part, input, output);
}

bool tensor_parallel_layers(struct graph *graph, const struct shard_spec *share, bool embeds,
                            yoke_array *const *states, size_t count, struct subgraph *part)
{
    struct sharder s;
    const yoke_array *input = begin(&s, graph, share, embeds ? NULL : states[0], states[count - 1]),
                     *output = NULL;
    for (size_t i = 0; i < count && !graph_failed(graph); i++) {
        struct subgraph layer = {0};
        if (i > 0 && !subgraph_trace_own(&layer, states[i - 1], states[i]))
            graph_fail(graph);
        s.minor_bytes = subgraphs_cost(&layer, 1).read_bytes / MINOR_PARTS;
        subgraph_free(&layer);
        output = whole(&s, states[i]);
    }
    return finish(&s, input, output, part);
}

bool tensor_parallel_head(struct graph *graph, const struct shard_spec *share, const yoke_array *input,
                          const yoke_array *logits, struct subgraph *part)
{
    struct sharder s;
    const yoke_array *given = begin(&s, graph, share, input, logits), *output = NULL;
    if (!graph_failed(graph)) {
        struct partition cut = cut_of(&s, logits, 1);
        if (!(output = piece(&s, logits, &cut)))
            output = graph_refuse(graph, "its shard is too small for one of the vocabulary's %zu tokens",
                                  shape_back(&logits->shape, 1));
    }
    return finish(&s, given, output, part);
}
