#include "graph/shard.h"

#include <math.h>

/* How much longer the slowest rank may take, for the sake of whole panels and whole groups of heads. */
static const double COARSE_SLACK = 1.05;

static struct partition cut_at(const struct shard_spec *share, size_t size, size_t unit)
{
    struct partition cut = {.place = 1};
    double total = 0, so_far = 0;
    for (size_t rank = 0; rank < share->ranks; rank++)
        total += share->sizes[rank];
    for (size_t rank = 0, first = 0; rank < share->ranks; rank++) {
        so_far += share->sizes[rank];
        size_t units = (size_t)round(so_far / total * (double)divide_up(size, unit));
        size_t end = smaller(units * unit, size);
        if (end > first) {
            cut.ranges[rank].first = first;
            cut.ranges[rank].end = first = end;
        }
    }
    return cut;
}

struct partition share_out(const struct shard_spec *share, size_t size, size_t fine, size_t coarse)
{
    struct partition cuts[] = {cut_at(share, size, fine), cut_at(share, size, coarse)};
    double slowest[2] = {0};
    size_t idle[2] = {0};
    for (size_t i = 0; i < 2; i++)
        for (size_t rank = 0; rank < share->ranks; rank++) {
            struct range range = cut_range(&cuts[i], rank);
            double time = (double)range_size(range) / share->sizes[rank];
            if (time > slowest[i]) /* fmax here crashes GCC 12 on Arm */
                slowest[i] = time;
            idle[i] += range.end == 0;
        }
    return cuts[slowest[1] <= COARSE_SLACK * slowest[0] && idle[1] <= idle[0]];
}

struct partition partition_scaled(const struct partition *cut, struct shard_scaling scaling)
{
    struct partition scaled = {.place = scaling.place};
    for (size_t rank = 0; rank < MOST_SHARES; rank++) {
        struct range range = cut_range(cut, rank);
        if (range.end == 0)
            continue;
        scaled.ranges[rank].first = range.first * scaling.multiplier / scaling.divisor + scaling.offset;
        scaled.ranges[rank].end = divide_up(range.end * scaling.multiplier, scaling.divisor) + scaling.offset;
    }
    return scaled;
}

bool partition_is_whole(const struct partition *cut, size_t size)
{
    for (size_t rank = 0; rank < MOST_SHARES; rank++)
        if (cut->ranges[rank].end && cut->ranges[rank].end - cut->ranges[rank].first != size)
            return false;
    return true;
}
