/* The sizes of an array's axes, outermost first. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MOST_AXES = 8 };

/* In a graph, the size of a first axis that has one entry for each token of a step. */
#define DIM_TOKENS ((size_t)-1)

struct shape {
    size_t axes, sizes[MOST_AXES];
};

#define SHAPE(...) ((struct shape){sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), {__VA_ARGS__}})

static inline bool shape_varies(const struct shape *shape)
{
    return shape->axes > 0 && shape->sizes[0] == DIM_TOKENS;
}

/* The size of an axis counted from the end, where 1 is the last. It is 1 for an axis that is not there. */
static inline size_t shape_back(const struct shape *shape, size_t place)
{
    return place <= shape->axes ? shape->sizes[shape->axes - place] : 1;
}

/* The number of items, in each row if the shape varies. It stops at 2^56, so that bytes never overflow. */
size_t shape_items(const struct shape *shape);

bool shape_equal(const struct shape *a, const struct shape *b);

/* For messages: shape_text(&shape).text is "[tokens, 8, 64]". */
struct shape_text {
    char text[MOST_AXES * 22 + 3];
};

struct shape_text shape_text(const struct shape *shape);
