/* One rank reads each range that any lacks a part of, and hands the parts out. */
#include <stdio.h>
#include <stdlib.h>

#include "fetch/internal.h"

static bool plan_ranges(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    struct byte_ranges *ranges = &fetch->ranges;
    if (!fetch_check_room(fetch))
        return false;
    /* A follower may have the same model in other files, and only the leader reads a folder for others. */
    if (fetch->rank > 0 && !fetch->store->commit)
        return true;
    if (!fetch_gather(fetch, sizeof(struct standing)) ||
        !ranges_plan(ranges, fetch->store, &fetch->all, fetch->settings->tp_size))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < ranges->count; i++)
        if (fetch_assign(fetch, &ranges->items[i]) == fetch->rank)
            ranges->items[kept++] = ranges->items[i];
    ranges->count = kept;
    return true;
}

static bool hand_over(struct fetch *fetch, size_t thread, size_t rank, const struct byte_range *range,
                      const char *data, const struct byte_regions *parts)
{
    struct desk *desk = &fetch->desks[thread];
    struct weight_message reply, request = {.kind = WEIGHT_MESSAGE_KEEP_BYTES,
                                            .thread = thread,
                                            .checked = fetch_leader_has(fetch, range->shard),
                                            .regions = parts->items,
                                            .count = parts->count};
    bool ok = write_weight_message(&desk->message, &request) &&
              range_cut(range, data, parts, &desk->message) &&
              phase_call(&fetch->round, (int)rank, &desk->message, &desk->answer, &reply);
    fetch->round.progress[rank] += ok ? regions_size(parts->items, parts->count) : 0;
    return ok;
}

static bool deliver_range(void *context, size_t item, size_t thread)
{
    struct fetch *fetch = context;
    const struct byte_range *range = &fetch->ranges.items[item];
    struct byte_regions parts = {0};
    char *data = fetch_scratch(fetch, thread, extent_size(range->extent));
    bool ok = data && !fetch->round.stopped &&
              remote_read(&fetch->remote, thread, &fetch->store->shards[range->shard], range->extent, data);
    for (size_t turn = 0; ok && turn < fetch->ranks; turn++) {
        size_t rank = (item + turn) % fetch->ranks; /* so that the threads do not queue at one rank */
        ok = range_parts(range, &fetch->all, rank, &parts) &&
             (parts.count == 0 || hand_over(fetch, thread, rank, range, data, &parts));
    }
    free(parts.items);
    return ok;
}

static bool deliver(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    return io_pool_try(fetch->ranges.count, deliver_range, fetch);
}

static void show_shares(void *context, const uint64_t *done)
{
    struct fetch *fetch = context;
    for (size_t rank = 0; rank < fetch->ranks; rank++) {
        char what[300];
        snprintf(what, sizeof what, "the shard of rank %zu on %s", rank,
                 group_host(fetch->settings->job, (int)rank));
        fetch_show(fetch, rank, what, done[rank]);
    }
}

bool delivery_run(struct fetch *fetch)
{
    if (!phase_run(&fetch->round, plan_ranges))
        return false;
    for (size_t rank = 0; rank < fetch->ranks; rank++)
        fetch->totals[rank] = fetch->standings[rank].fetch_stats.added;
    fetch->round.show = show_shares;
    bool ok = phase_run(&fetch->round, deliver);
    fetch->round.show = NULL;
    return ok;
}
