#include "device/host_collective.h"

#include "graph/shard.h"

size_t host_collective_widest_range(const struct gather *gather)
{
    size_t widest = 0;
    for (size_t rank = 0; rank < gather->ranks; rank++)
        widest = larger(widest, range_size(cut_range(gather->cut, rank)));
    return widest;
}

/* A gather's scratch is [ranks][rows * widest range], each rank's rows without gaps. */
size_t host_collective_scratch_bytes(const yoke_array *array, size_t rows)
{
    if (array->operation != OP_ALL_GATHER)
        return 0;
    return array->gather.ranks * rows * host_collective_widest_range(&array->gather) * sizeof(float);
}

struct pending_collective host_collective_begin(const yoke_array *array, size_t rows, float *scratch,
                                                float *out, float **own)
{
    if (array->operation != OP_ALL_GATHER) {
        *own = out;
        return (struct pending_collective){out, rows * shape_items(&array->shape), false};
    }
    size_t count = rows * host_collective_widest_range(&array->gather);
    *own = scratch + array->gather.rank * count;
    return (struct pending_collective){scratch, count, true};
}

void host_collective_end(const yoke_array *array, size_t rows, const float *scratch, float *out)
{
    if (array->operation != OP_ALL_GATHER)
        return;
    size_t width = shape_items(&array->shape), count = rows * host_collective_widest_range(&array->gather);
    for (size_t rank = 0; rank < array->gather.ranks; rank++) {
        struct range range = cut_range(array->gather.cut, rank);
        const float *from = scratch + rank * count;
        for (size_t row = 0; row < rows; row++, from += range_size(range))
            memcpy(out + row * width + range.first, from, range_size(range) * sizeof *from);
    }
}
