/* How the ranks that compute the same layers divide an axis among them. */
#pragma once

#include "weights/slice.h"

enum { MOST_SHARES = 128 };

struct shard_spec {
    size_t rank, ranks;
    const double *sizes; /* [ranks]: positive, in any unit */
    bool whole_experts;  /* a rank holds some experts whole, rather than a slice of each */
};

/* Every rank's range of one axis. Ranges may overlap, and an empty one is 0 to 0. Each rank knows them all,
 * so that all make the same choices, and so meet in the same collectives. */
struct partition {
    size_t place; /* of the axis, from the end */
    struct {
        uint32_t first, end;
    } ranges[MOST_SHARES];
};

/* Cuts a last axis at multiples of `fine`, or of `coarse` if that is nearly as fair. */
struct partition share_out(const struct shard_spec *share, size_t size, size_t fine, size_t coarse);

/* What covers a cut, on an axis where its index i stands at i * multiplier / divisor + offset. */
struct shard_scaling {
    size_t place, multiplier, divisor, offset;
};

struct partition partition_scaled(const struct partition *cut, struct shard_scaling scaling);

/* Whether every rank has all of an axis of this size, or nothing. */
bool partition_is_whole(const struct partition *cut, size_t size);

static inline struct range cut_range(const struct partition *cut, size_t rank)
{
    return (struct range){cut->ranges[rank].first, cut->ranges[rank].end};
}
