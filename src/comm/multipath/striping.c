/* A small message goes whole over the quickest way. A large one goes in stripes, each cut among the ways by
 * their speed. Stripes are small enough for the other ways' buffers to fill while the reader is at one. */
#include <math.h>

#include "base/memory.h"
#include "comm/multipath/internal.h"

enum { STRIPE = 512 << 10, SMALLEST_STRIPED = 8 << 10, LARGEST_WHOLE = BOND_CREDIT / 2 };

/* A way that was not measured counts as one that was. */
static struct link_benchmark gauge_of(const struct multipath *bond, int way)
{
    const struct way_facts *facts = &bond->ways[way].facts;
    struct link_benchmark gauge = facts->gauge;
    for (int i = 0; i < bond->count && gauge.speed == 0; i++)
        if (bond->ways[i].facts.kind == facts->kind)
            gauge = bond->ways[i].facts.gauge;
    return gauge.speed > 0 ? gauge : (struct link_benchmark){.speed = 1};
}

static void choose_ways(const struct multipath *bond, uint32_t working, struct split *split)
{
    for (enum way_kind kind = 0; kind < WAY_KINDS && split->count == 0; kind++) {
        for (int way = 0; way < bond->count; way++) {
            if (!has_way(working, way) || bond->ways[way].facts.kind != kind)
                continue;
            int first = split->ways[0];
            bool quickest =
                split->count == 0 || gauge_of(bond, way).round_trip < gauge_of(bond, first).round_trip;
            split->ways[split->count++] = quickest ? first : way;
            split->ways[0] = quickest ? way : first;
        }
    }
}

struct split split_among(const struct multipath *bond, uint32_t working)
{
    struct split split = {0};
    choose_ways(bond, working, &split);
    double speeds[BOND_MOST_WAYS + 1] = {0}, slowest_trip = 0; /* of the ways before each */
    for (int i = 0; i < split.count; i++) {
        struct link_benchmark gauge = gauge_of(bond, split.ways[i]);
        speeds[i + 1] = speeds[i] + gauge.speed;
        slowest_trip = fmax(slowest_trip, gauge.round_trip);
    }
    /* Every way gets a share, so that no piece is empty. */
    for (int i = 1; i <= split.count; i++)
        split.cuts[i] = i + (size_t)(speeds[i] / speeds[split.count] * (WHOLE_SHARE - split.count));
    /* Striping pays once a message keeps one way busy for longer than any takes to answer. */
    split.smallest_striped =
        split.count == 1 ? LARGEST_WHOLE
                         : (size_t)fmin(fmax(speeds[1] * slowest_trip, SMALLEST_STRIPED), STRIPE / 4.0);
    return split;
}

size_t split_start(const struct split *split, size_t size, size_t piece)
{
    if (size < split->smallest_striped)
        return piece ? size : 0;
    size_t stripes = divide_up(size, STRIPE), stripe = piece / split->count;
    size_t start = size * stripe / stripes, end = size * (stripe + 1) / stripes;
    return start + (end - start) * split->cuts[piece % split->count] / WHOLE_SHARE;
}
