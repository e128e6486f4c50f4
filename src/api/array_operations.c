/* Arithmetic, reductions, shapes and collectives. An operation along any axis is one of the graph's, on a
 * reshape that joins the axes before it and those after. */
#include "api/arrays.h"

/* Floats tell whole numbers apart up to here. */
enum { LONGEST_INDEXED = 1 << 24 };

bool array_find_axis(const yoke_array *x, int axis, size_t *found)
{
    *found = axis < 0 ? x->shape.axes + axis : (size_t)axis;
    return *found < x->shape.axes || failure("%s has no axis %d", shape_text(&x->shape).text, axis);
}

size_t array_span(const yoke_array *x, size_t first, size_t end)
{
    size_t items = 1;
    for (size_t axis = first; axis < end; axis++)
        items *= x->shape.sizes[axis];
    return items;
}

static size_t span_after(const yoke_array *x, size_t axis)
{
    return array_span(x, axis + 1, x->shape.axes);
}

static yoke_array *around(yoke_array *x, size_t axis)
{
    return yoke_reshape(x, SHAPE(array_span(x, 0, axis), x->shape.sizes[axis], span_after(x, axis)));
}

/* The shape with other axes in place of one. It may have too many. */
static struct shape replaced(const struct shape *shape, size_t axis, const struct shape *with)
{
    struct shape result = {0};
    for (size_t i = 0; i < shape->axes; i++)
        for (size_t j = 0; j < (i == axis ? with->axes : 1); j++)
            result.sizes[result.axes++ % MOST_AXES] = i == axis ? with->sizes[j] : shape->sizes[i];
    return result;
}

yoke_array *array_broadcast(yoke_array *x, struct shape shape)
{
    return shape_items(&shape) == shape_items(&x->shape)
               ? yoke_reshape(x, shape)
               : yoke_add(graph_record(x->graph, &(yoke_array){.operation = OP_ZEROS, .shape = shape}), x);
}

yoke_array *yoke_array_apply(yoke_array *x, yoke_function function)
{
    _Static_assert(OP_SILU + YOKE_SIN == OP_SIN, "the functions are in the same order");
    return x ? array_result(yoke_apply((enum operation)(OP_SILU + function), x)) : NULL;
}

yoke_array *yoke_array_scale(yoke_array *x, float factor)
{
    return x ? array_result(yoke_multiply(x, yoke_scalar(x->graph, factor))) : NULL;
}

yoke_array *yoke_array_add(yoke_array *a, yoke_array *b)
{
    return GIVEN(a, b) ? array_result(yoke_add(a, b)) : NULL;
}

yoke_array *yoke_array_subtract(yoke_array *a, yoke_array *b)
{
    if (!GIVEN(a, b))
        return NULL;
    yoke_array *difference = array_result(yoke_add(a, yoke_scale(b, -1)));
    return difference ? difference : array_refuse("subtract", a, b);
}

yoke_array *yoke_array_multiply(yoke_array *a, yoke_array *b)
{
    return GIVEN(a, b) ? array_result(yoke_multiply(a, b)) : NULL;
}

yoke_array *yoke_array_divide(yoke_array *a, yoke_array *b)
{
    return GIVEN(a, b) ? array_result(yoke_divide(a, b)) : NULL;
}

yoke_array *yoke_array_maximum(yoke_array *a, yoke_array *b)
{
    return GIVEN(a, b) ? array_result(yoke_maximum(a, b)) : NULL;
}

yoke_array *yoke_array_swiglu(yoke_array *gate, yoke_array *up)
{
    return GIVEN(gate, up) ? array_result(yoke_swiglu(gate, up)) : NULL;
}

enum reduction { SUM, MEAN, MAX, ARGMAX };

static yoke_array *reduce(yoke_array *x, int axis, enum reduction reduction)
{
    size_t found = 0;
    if (x && axis == YOKE_ALL_AXES)
        x = array_result(yoke_reshape(x, SHAPE(shape_items(&x->shape))));
    if (!x || (axis != YOKE_ALL_AXES && !array_find_axis(x, axis, &found)))
        return NULL;
    size_t outer = array_span(x, 0, found), size = x->shape.sizes[found], inner = span_after(x, found);
    if (reduction >= MAX && size > LONGEST_INDEXED)
        return array_refuse("a maximum over more than 2^24 items", x, NULL);
    yoke_array *lines = inner == 1 ? yoke_reshape(x, SHAPE(outer, size))
                        : reduction < MAX
                            ? around(x, found)
                            : yoke_reshape(yoke_swap(yoke_reshape(x, SHAPE(outer, size, 1, inner, 1))),
                                           SHAPE(outer * inner, size));
    yoke_array *result;
    if (reduction < MAX) {
        result = yoke_scale(yoke_sum(lines, inner > 1 ? 2 : 1), reduction == MEAN ? 1 / (float)size : 1);
    } else {
        result = yoke_choose(lines, (struct top_k){1, 1, 1});
        result = reduction == MAX ? yoke_take(lines, result) : yoke_cast(result, ITEM_F32, 0);
    }
    return array_result(yoke_reshape(result, replaced(&x->shape, found, &(struct shape){0})));
}

yoke_array *yoke_array_sum(yoke_array *x, int axis)
{
    return reduce(x, axis, SUM);
}

yoke_array *yoke_array_mean(yoke_array *x, int axis)
{
    return reduce(x, axis, MEAN);
}

yoke_array *yoke_array_max(yoke_array *x, int axis)
{
    return reduce(x, axis, MAX);
}

yoke_array *yoke_array_argmax(yoke_array *x, int axis)
{
    return reduce(x, axis, ARGMAX);
}

yoke_array *yoke_array_reshape(yoke_array *x, const size_t *sizes, size_t axes)
{
    struct shape shape;
    return x && shape_of_sizes(&shape, sizes, axes) ? array_result(yoke_reshape(x, shape)) : NULL;
}

yoke_array *yoke_array_swap_axes(yoke_array *x, int axis, int other)
{
    size_t a, b;
    if (!x || !array_find_axis(x, axis, &a) || !array_find_axis(x, other, &b))
        return NULL;
    size_t first = smaller(a, b), last = larger(a, b);
    struct shape shape = x->shape;
    shape.sizes[a] = x->shape.sizes[b];
    shape.sizes[b] = x->shape.sizes[a];
    if (a != b)
        x = yoke_swap(
            yoke_reshape(x, SHAPE(array_span(x, 0, first), shape.sizes[last], array_span(x, first + 1, last),
                                  shape.sizes[first], span_after(x, last))));
    return array_result(yoke_reshape(x, shape));
}

static yoke_array *from_axis_on(yoke_array *x, size_t axis)
{
    return yoke_reshape(x, SHAPE(array_span(x, 0, axis), array_span(x, axis, x->shape.axes)));
}

yoke_array *array_narrow(yoke_array *x, size_t axis, size_t first, size_t count)
{
    size_t inner = span_after(x, axis);
    return yoke_reshape(yoke_slice(from_axis_on(x, axis), first * inner, count * inner),
                        replaced(&x->shape, axis, &SHAPE(count)));
}

yoke_array *array_append(yoke_array *a, yoke_array *b, size_t axis)
{
    return yoke_reshape(yoke_join(from_axis_on(a, axis), from_axis_on(b, axis)),
                        replaced(&a->shape, axis, &SHAPE(a->shape.sizes[axis] + b->shape.sizes[axis])));
}

yoke_array *yoke_array_slice(yoke_array *x, int axis, size_t first, size_t count)
{
    size_t found;
    if (!x || !array_find_axis(x, axis, &found))
        return NULL;
    if (first > x->shape.sizes[found] || count > x->shape.sizes[found] - first)
        graph_refuse(x->graph, "slice cannot take %zu from %zu on along axis %d of %s", count, first, axis,
                     shape_text(&x->shape).text);
    return array_result(array_narrow(x, found, first, count));
}

yoke_array *yoke_array_concatenate(yoke_array *a, yoke_array *b, int axis)
{
    size_t found;
    if (!GIVEN(a, b) || !array_find_axis(a, axis, &found))
        return NULL;
    struct shape like = replaced(&a->shape, found, &SHAPE(b->shape.sizes[found]));
    return shape_equal(&like, &b->shape) ? array_result(array_append(a, b, found))
                                         : array_refuse("concatenate", a, b);
}

/* `x` is [a, i, c], and the indices are for each of those a, or the same for all. */
static yoke_array *pick(yoke_array *x, yoke_array *indices, size_t count)
{
    return graph_record(
        x->graph,
        &(yoke_array){
            .operation = OP_INDEX_SELECT,
            .shape = SHAPE(x->shape.sizes[0], count, x->shape.sizes[2]),
            .inputs = {x, yoke_reshape(indices, SHAPE(shape_items(&indices->shape) / count, count))}});
}

yoke_array *yoke_array_take(yoke_array *x, yoke_array *indices, int axis)
{
    size_t found;
    if (!GIVEN(x, indices) || !array_find_axis(x, axis, &found))
        return NULL;
    struct shape shape = replaced(&x->shape, found, &indices->shape);
    if (shape.axes > MOST_AXES || x->shape.sizes[found] > LONGEST_INDEXED)
        return array_refuse("take", x, indices);
    return array_result(yoke_reshape(pick(around(x, found), indices, shape_items(&indices->shape)), shape));
}

/* The largest logit is taken out first, so that no exponential overflows. */
yoke_array *yoke_array_cross_entropy(yoke_array *logits, yoke_array *targets)
{
    if (!GIVEN(logits, targets))
        return NULL;
    size_t last = logits->shape.axes - 1, classes = shape_back(&logits->shape, 1);
    struct shape shape = replaced(&logits->shape, last, &(struct shape){0});
    if (!logits->shape.axes || !shape_equal(&shape, &targets->shape) || classes > LONGEST_INDEXED)
        return array_refuse("cross_entropy", logits, targets);
    yoke_array *lowered =
        yoke_add(logits, yoke_scale(yoke_take(logits, yoke_choose(logits, (struct top_k){1, 1, 1})), -1));
    yoke_array *total = yoke_apply(OP_LOG, yoke_sum(yoke_apply(OP_EXP, lowered), 1));
    yoke_array *chosen = pick(around(lowered, last), targets, 1);
    return array_result(yoke_add(yoke_reshape(total, shape), yoke_scale(yoke_reshape(chosen, shape), -1)));
}

/* A lone matrix on the right takes all the left's rows at once. */
yoke_array *yoke_array_matmul(yoke_array *a, yoke_array *b)
{
    if (!GIVEN(a, b))
        return NULL;
    size_t rows = shape_back(&a->shape, 2), depth = shape_back(&a->shape, 1),
           columns = shape_back(&b->shape, 1);
    struct shape shape = {.axes = larger(a->shape.axes, b->shape.axes)};
    bool fit = smaller(a->shape.axes, b->shape.axes) >= 2 && shape_back(&b->shape, 2) == depth;
    for (size_t place = 1; place <= shape.axes; place++) {
        size_t left = shape_back(&a->shape, place), right = shape_back(&b->shape, place);
        shape.sizes[shape.axes - place] = place == 1 ? columns : place == 2 ? rows : larger(left, right);
        fit &= place <= 2 || left == right || left == 1 || right == 1;
    }
    if (!fit)
        return array_refuse("matmul", a, b);
    size_t count = shape_items(&shape) / rows / columns;
    bool lone = shape_items(&b->shape) == depth * columns;
    a = array_broadcast(a, replaced(&shape, shape.axes - 1, &SHAPE(depth)));
    b = lone ? b : array_broadcast(b, replaced(&shape, shape.axes - 2, &SHAPE(depth)));
    a = yoke_reshape(a, lone ? SHAPE(1, count * rows, depth) : SHAPE(count, rows, depth));
    return array_result(
        yoke_reshape(yoke_product(a, yoke_reshape(b, SHAPE(lone ? 1 : count, depth, columns))), shape));
}

yoke_array *yoke_array_all_sum(yoke_array *x, yoke_group *group)
{
    return x && group ? array_result(graph_record(x->graph, &(yoke_array){.operation = OP_ALL_REDUCE,
                                                                          .shape = x->shape,
                                                                          .inputs = {x},
                                                                          .group = group}))
                      : NULL;
}

/* A sum, in which each rank has zeros in the others' places. */
yoke_array *yoke_array_all_gather(yoke_array *x, yoke_group *group)
{
    if (!x || !group)
        return NULL;
    size_t rank = yoke_group_rank(group), ranks = yoke_group_size(group), items = shape_items(&x->shape);
    if (x->shape.axes == MOST_AXES)
        return array_refuse("all_gather", x, NULL);
    struct shape shape = {1 + x->shape.axes, {ranks}};
    memcpy(shape.sizes + 1, x->shape.sizes, x->shape.axes * sizeof *shape.sizes);
    yoke_array *place = yoke_numbers(x->graph, SHAPE(1, 1), &(float){(float)rank});
    yoke_array spread = {.operation = OP_INDEX_ADD,
                         .shape = SHAPE(1, ranks, items),
                         .inputs = {yoke_reshape(x, SHAPE(1, 1, items)), place}};
    return yoke_array_all_sum(array_result(yoke_reshape(graph_record(x->graph, &spread), shape)), group);
}
