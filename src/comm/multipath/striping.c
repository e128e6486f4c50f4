/* A small message goes whole over the quickest path. A large one goes in stripes, each cut among the paths by
 * their speed. Stripes are small enough for the other paths' buffers to fill while the reader is at one. */
#include <math.h>

#include "base/memory.h"
#include "comm/multipath/internal.h"

enum { STRIPE = 512 << 10, SMALLEST_STRIPED = 8 << 10, LARGEST_WHOLE = MULTIPATH_CREDIT / 2 };

/* A path that was not measured counts as one that was. */
static struct link_benchmark link_benchmark_of(const struct multipath *multipath, int path)
{
    const struct path_info *info = &multipath->paths[path].info;
    struct link_benchmark link_benchmark = info->link_benchmark;
    for (int i = 0; i < multipath->count && link_benchmark.speed == 0; i++)
        if (multipath->paths[i].info.kind == info->kind)
            link_benchmark = multipath->paths[i].info.link_benchmark;
    return link_benchmark.speed > 0 ? link_benchmark : (struct link_benchmark){.speed = 1};
}

static void choose_paths(const struct multipath *multipath, uint32_t working, struct split *split)
{
    for (enum path_kind kind = 0; kind < PATH_KINDS && split->count == 0; kind++) {
        for (int path = 0; path < multipath->count; path++) {
            if (!has_path(working, path) || multipath->paths[path].info.kind != kind)
                continue;
            int first = split->paths[0];
            bool quickest = split->count == 0 || link_benchmark_of(multipath, path).round_trip <
                                                     link_benchmark_of(multipath, first).round_trip;
            split->paths[split->count++] = quickest ? first : path;
            split->paths[0] = quickest ? path : first;
        }
    }
}

struct split split_among(const struct multipath *multipath, uint32_t working)
{
    struct split split = {0};
    choose_paths(multipath, working, &split);
    double speeds[MULTIPATH_MOST_PATHS + 1] = {0}, slowest_trip = 0; /* of the paths before each */
    for (int i = 0; i < split.count; i++) {
        struct link_benchmark link_benchmark = link_benchmark_of(multipath, split.paths[i]);
        speeds[i + 1] = speeds[i] + link_benchmark.speed;
        slowest_trip = fmax(slowest_trip, link_benchmark.round_trip);
    }
    /* Every path gets a share, so that no piece is empty. */
    for (int i = 1; i <= split.count; i++)
        split.cuts[i] = i + (size_t)(speeds[i] / speeds[split.count] * (WHOLE_SHARE - split.count));
    /* Striping pays once a message keeps one path busy for longer than any takes to answer. */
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
