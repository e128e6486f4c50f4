/* Graphs, variables and evaluation. */
#include <math.h>
#include <stdlib.h>

#include "api/arrays.h"
#include "base/random.h"
#include "base/system.h"
#include "device/cpu/cpu.h"

yoke_graph *yoke_graph_create(size_t threads)
{
    yoke_graph *self = threads <= POOL_MOST_THREADS || failure("threads may be at most %d", POOL_MOST_THREADS)
                           ? allocate(1, sizeof *self)
                           : NULL;
    struct device_settings settings = {threads ? threads : smaller(system_cores(), POOL_MOST_THREADS),
                                       .precise = true};
    if (!self || !(self->graph = graph_create()) || !(self->device = device_create(&settings))) {
        yoke_graph_free(self);
        return NULL;
    }
    self->graph->owner = self;
    self->generation = 1;
    return self;
}

void yoke_graph_free(yoke_graph *graph)
{
    if (!graph)
        return;
    for (size_t i = 0; i < graph->evaluated; i++)
        free(graph->evaluations[i].kv_memory);
    free(graph->evaluations);
    device_free(graph->device);
    graph_free(graph->graph);
    free(graph);
}

bool arrays_given(yoke_array *const *arrays, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!arrays[i])
            return false;
    for (size_t i = 1; i < count; i++)
        if (arrays[i]->graph != arrays[0]->graph)
            return failure("the arrays are of different graphs");
    return true;
}

yoke_array *array_result(yoke_array *array)
{
    struct graph *graph = array->graph;
    if (graph_check(graph)) {
        graph->owner->kept = graph->count;
        return array;
    }
    graph_rewind(graph, graph->owner->kept);
    return NULL;
}

yoke_array *array_refuse(const char *name, yoke_array *a, const yoke_array *b)
{
    graph_rewind(a->graph, a->graph->owner->kept);
    error_set("%s cannot take %s%s%s", name, shape_text(&a->shape).text, b ? " and " : "",
              b ? shape_text(&b->shape).text : "");
    return NULL;
}

bool shape_of_sizes(struct shape *shape, const size_t *sizes, size_t axes)
{
    *shape = (struct shape){.axes = axes};
    if (axes > MOST_AXES)
        return failure("an array has at most %d axes, not %zu", MOST_AXES, axes);
    for (size_t axis = 0; axis < axes; axis++)
        if ((shape->sizes[axis] = sizes[axis]) == DIM_TOKENS)
            return failure("a size cannot be -1");
    return true;
}

/* The graph checks the size before any memory is taken. */
yoke_array *array_variable(struct graph *graph, struct shape shape, float **values)
{
    yoke_array *variable = graph_record(graph, &(yoke_array){.operation = OP_CONSTANT, .shape = shape});
    *values =
        graph_failed(graph) ? NULL : arena_allocate(&graph->arena, shape_items(&shape), sizeof **values);
    if (!*values)
        return graph_fail(graph);
    variable->numbers = *values;
    return variable;
}

/* `values` is NULL after a failure. */
static yoke_array *make_variable(yoke_graph *graph, const size_t *sizes, size_t axes, float **values)
{
    struct shape shape;
    *values = NULL;
    return graph && shape_of_sizes(&shape, sizes, axes)
               ? array_result(array_variable(graph->graph, shape, values))
               : NULL;
}

yoke_array *yoke_array_variable(yoke_graph *graph, const float *values, const size_t *sizes, size_t axes)
{
    float *own;
    yoke_array *variable = make_variable(graph, sizes, axes, &own);
    if (own && values)
        memcpy(own, values, yoke_array_items(variable) * sizeof *own);
    return variable;
}

yoke_array *yoke_array_scalar(yoke_graph *graph, float value)
{
    return yoke_array_variable(graph, &value, NULL, 0);
}

yoke_array *yoke_array_uniform(yoke_graph *graph, uint64_t seed, const size_t *sizes, size_t axes)
{
    float *values;
    yoke_array *variable = make_variable(graph, sizes, axes, &values);
    for (size_t i = 0, count = yoke_array_items(variable); values && i < count; i++)
        values[i] = (float)(random_bits(seed, i) >> 40) * 0x1p-24f;
    return variable;
}

yoke_array *yoke_array_normal(yoke_graph *graph, uint64_t seed, float deviation, const size_t *sizes,
                              size_t axes)
{
    float *values;
    yoke_array *variable = make_variable(graph, sizes, axes, &values);
    for (size_t i = 0, count = yoke_array_items(variable); values && i < count; i++)
        values[i] = (float)(deviation * sqrt(-2 * log(1 - random_unit(seed, 2 * i))) *
                            cos(2 * M_PI * random_unit(seed, 2 * i + 1)));
    return variable;
}

bool yoke_array_set(yoke_array *variable, const float *values)
{
    if (!variable || !values)
        return false;
    if (variable->operation != OP_CONSTANT)
        return failure("only a variable can be set");
    memmove((float *)variable->numbers, values, shape_items(&variable->shape) * sizeof *values);
    variable->graph->owner->generation++;
    return true;
}

/* From the last array back, since a reshape that ends a range of tokens is what tells how many they are. */
static void ask_for(yoke_graph *self, const yoke_array *last)
{
    struct evaluation *evaluations = self->evaluations;
    evaluations[last->index].rows = evaluations[last->index].length = 1;
    for (size_t i = last->index + 1; i-- > 0;) {
        const yoke_array *array = self->graph->arrays[i];
        const struct evaluation *own = &evaluations[i];
        for (size_t j = 0; own->rows && own->generation != self->generation && j < MOST_INPUTS; j++) {
            const yoke_array *input = array->inputs[j];
            if (!input)
                continue;
            struct evaluation *asked = &evaluations[input->index];
            bool varies = shape_varies(&input->shape), ends = varies && !shape_varies(&array->shape);
            asked->rows = ends     ? shape_items(&array->shape) / shape_items(&input->shape)
                          : varies ? own->rows
                                   : 1;
            asked->length = ends ? array->length : varies ? own->length : 1;
        }
    }
}

static bool compute(yoke_graph *self, const yoke_array *array)
{
    struct evaluation *own = &self->evaluations[array->index];
    struct lone_operation operation = {array, .rows = own->rows, .length = own->length};
    size_t items = own->rows * shape_items(&array->shape);
    for (size_t i = 0; i < MOST_INPUTS; i++)
        operation.inputs[i] = array->inputs[i] ? self->evaluations[array->inputs[i]->index].values : NULL;
    if (array->operation == OP_KV_WRITE) /* attention stores the keys and values */
        return true;
    for (size_t i = 0; array->operation == OP_ATTENTION && i < COUNT_OF(operation.written); i++) {
        const yoke_array *written = array->inputs[ATTENTION_CACHE]->inputs[i];
        operation.written[i] = written ? self->evaluations[written->index].values : NULL;
    }
    if (array->operation == OP_CONSTANT || array->operation == OP_RESHAPE) {
        own->values = array->operation == OP_CONSTANT ? array->numbers : operation.inputs[0];
        return true;
    }
    if (!own->kv_memory && !(own->kv_memory = allocate(items, sizeof(float))))
        return false;
    own->values = operation.out = own->kv_memory;
    return array->operation == OP_ALL_REDUCE
               ? yoke_group_all_sum(array->group, operation.inputs[0], own->kv_memory, items, YOKE_F32)
               : cpu_compute(self->device, &operation);
}

const float *yoke_array_values(yoke_array *array)
{
    yoke_graph *self = array ? array->graph->owner : NULL;
    if (!self || !reserve(&self->evaluations, &self->capacity, self->kept, sizeof *self->evaluations))
        return NULL;
    for (; self->evaluated < self->kept; self->evaluated++)
        self->evaluations[self->evaluated] = (struct evaluation){0};
    ask_for(self, array);
    bool ok = true;
    for (size_t i = 0; i <= array->index; i++) {
        struct evaluation *own = &self->evaluations[i];
        if (ok && own->rows && own->generation != self->generation &&
            (ok = compute(self, self->graph->arrays[i])))
            own->generation = self->generation;
        own->rows = 0;
    }
    return ok ? self->evaluations[array->index].values : NULL;
}

size_t yoke_array_axes(const yoke_array *array)
{
    return array ? array->shape.axes : 0;
}

size_t yoke_array_size(const yoke_array *array, int axis)
{
    size_t found;
    return array && array_find_axis(array, axis, &found) ? array->shape.sizes[found] : 0;
}

size_t yoke_array_items(const yoke_array *array)
{
    return array ? shape_items(&array->shape) : 0;
}
