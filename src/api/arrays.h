/* What the files that implement array.h share. Its arrays are the graph's own, with fixed shapes. Only
 * between two reshapes, around an operation on tokens, do they have a first axis of DIM_TOKENS. */
#pragma once

#include "device/device.h"
#include "graph/operations.h"
#include "yoke/array.h"

/* What evaluation has of an array. */
struct evaluation {
    float *kv_memory; /* NULL if its values are another's */
    const float *values;
    uint64_t generation; /* in which those were computed */
    size_t rows, length; /* as in a lone_operation; 0 while it is not asked for */
};

struct yoke_graph {
    struct graph *graph;
    struct device *device;
    size_t kept;         /* the arrays of the calls that succeeded */
    uint64_t generation; /* counts the changes of variables, from 1 */
    struct evaluation *evaluations;
    size_t evaluated, capacity;
};

struct yoke_matrix {
    struct weight weight;
    struct graph *graph;
};

/* Fails, with the error as it is, if one is NULL, and else if they are of different graphs. */
bool arrays_given(yoke_array *const *arrays, size_t count);
#define GIVEN(...) arrays_given((yoke_array *[]){__VA_ARGS__}, COUNT_OF(((yoke_array *[]){__VA_ARGS__})))

/* Every call that records ends here. Gives NULL and forgets what the call recorded if the graph has failed.
 */
yoke_array *array_result(yoke_array *array);

/* Fails the call: "`name` cannot take" the shapes of `a` and `b`, which may be NULL. */
yoke_array *array_refuse(const char *name, yoke_array *a, const yoke_array *b);

bool shape_of_sizes(struct shape *shape, const size_t *sizes, size_t axes);

/* An axis as its number from the start. */
bool array_find_axis(const yoke_array *x, int axis, size_t *found);

/* How many items the axes from `first` up to `end` have together. */
size_t array_span(const yoke_array *x, size_t first, size_t end);

/* Recorded as yoke_array_variable's, but not yet a result. `values` may be NULL. */
yoke_array *array_variable(struct graph *graph, struct shape shape, float **values);

/* The shape must have `x` as a broadcast. */
yoke_array *array_broadcast(yoke_array *x, struct shape shape);

/* As yoke_array_slice and yoke_array_concatenate, for what was checked. */
yoke_array *array_narrow(yoke_array *x, size_t axis, size_t first, size_t count);
yoke_array *array_append(yoke_array *a, yoke_array *b, size_t axis);
