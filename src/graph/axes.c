#include "graph/axes.h"

size_t axis_stride(const yoke_array *array, size_t place)
{
    size_t stride = 1;
    while (--place > 0)
        stride *= shape_back(&array->shape, place);
    return stride;
}

/* The axis whose ranges are runs of a token's items. */
static size_t outermost_axis(const yoke_array *array)
{
    size_t place = array->shape.axes - 1;
    while (place > 1 && shape_back(&array->shape, place) == 1)
        place--;
    return place;
}

bool axis_divides(const yoke_array *array, size_t place)
{
    if (!shape_varies(&array->shape))
        return false;
    switch (operation_of(array)->split) {
    case SPLIT_NONE:
        break;
    case SPLIT_ANY:
    case SPLIT_BROADCAST:
        return true;
    case SPLIT_OUTERMOST:
        return place == outermost_axis(array);
    case SPLIT_OUTER:
        return place > 1;
    case SPLIT_LAST:
        return place == 1;
    case SPLIT_MATMUL:
        return place == 1 ? !array->transposed : place == 2 && array->weight->stack && !array->inputs[1];
    case SPLIT_HEADS:
        return place == 2;
    }
    return false;
}

/* Some inputs have one head for a group of the result's. Every rank has all of attention's indices. */
static struct shard_scaling heads_in_input(const yoke_array *array, const yoke_array *x)
{
    size_t place = x->type == ITEM_I32 ? 0 : x->shape.axes - shape_varies(&x->shape);
    return (struct shard_scaling){
        place, 1, .divisor = place ? array->shape.sizes[1] / shape_back(&x->shape, place) : 1};
}

struct shard_scaling axis_in_input(const yoke_array *array, size_t place, size_t input)
{
    const yoke_array *x = array->inputs[input];
    struct shard_scaling scaling = {.place = place, .multiplier = 1, .divisor = 1};
    switch (operation_of(array)->split) {
    case SPLIT_NONE:
        scaling.place = 0;
        break;
    case SPLIT_ANY: /* a convolution's filter has a row for each channel */
        scaling.place += input;
        scaling.offset = array->operation == OP_SLICE && place == 1 ? array->first : 0;
        break;
    case SPLIT_BROADCAST:
        scaling.place = shape_back(&x->shape, place) == shape_back(&array->shape, place) ? place : 0;
        break;
    case SPLIT_OUTERMOST:
        scaling.place = outermost_axis(x);
        scaling.multiplier = axis_stride(array, place);
        scaling.divisor = axis_stride(x, scaling.place);
        break;
    case SPLIT_OUTER: /* weights and angles lack the axis */
        scaling.place = x->shape.axes == array->shape.axes ? place : 0;
        break;
    case SPLIT_LAST:
        scaling.place = input == 0;
        break;
    case SPLIT_MATMUL:
        scaling.place = place == 2 ? 2 : 0;
        break;
    case SPLIT_HEADS:
        return heads_in_input(array, x);
    }
    return scaling;
}
