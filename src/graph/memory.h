/* Places a part's arrays in one buffer, where those that are never alive together share room. */
#pragma once

#include "graph/graph.h"

struct placement {
    size_t *offsets; /* in floats, by an array's index in the graph. Release it with free */
    size_t size;
};

/* Arrays that do not vary keep their room, so that they are computed once. A reshaped array is its input. The
 * output may overwrite the input, and an operation that works in place may overwrite its first input. */
bool place_arrays(const struct subgraph *part, size_t rows, struct placement *placement);
