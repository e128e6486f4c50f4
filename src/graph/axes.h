/* Which part of its inputs each operation needs for a part of its result. Axes are counted from the end. */
#pragma once

#include "graph/graph.h"
#include "graph/shard.h"

/* Whether a range of this axis can be computed apart from the rest. */
bool axis_divides(const yoke_array *array, size_t place);

/* For an axis that divides: where it runs in an input. The place is 0 if all of that input is needed. */
struct shard_scaling axis_in_input(const yoke_array *array, size_t place, size_t input);

/* The items in one step along an axis. */
size_t axis_stride(const yoke_array *array, size_t place);
