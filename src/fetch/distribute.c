/* One rank reads each stretch that any lacks a part of, and hands the parts out. */
#include <stdio.h>
#include <stdlib.h>

#include "fetch/internal.h"

static bool plan_stretches(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    struct byte_ranges *stretches = &supply->stretches;
    if (!supply_check_room(supply))
        return false;
    /* A follower may have the same model in other files, and only the leader reads a folder for others. */
    if (supply->rank > 0 && !supply->store->commit)
        return true;
    if (!supply_gather(supply, sizeof(struct standing)) ||
        !stretches_plan(stretches, supply->store, &supply->all, supply->settings->tp_size))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < stretches->count; i++)
        if (supply_assign(supply, &stretches->items[i]) == supply->rank)
            stretches->items[kept++] = stretches->items[i];
    stretches->count = kept;
    return true;
}

static bool hand_over(struct supply *supply, size_t thread, size_t rank, const struct byte_range *stretch,
                      const char *data, const struct byte_regions *parts)
{
    struct desk *desk = &supply->desks[thread];
    struct weight_message reply, request = {.kind = PARCEL_KEEP_BYTES,
                                    .thread = thread,
                                    .checked = supply_leader_has(supply, stretch->shard),
                                    .patches = parts->items,
                                    .count = parts->count};
    bool ok = write_parcel(&desk->message, &request) && stretch_cut(stretch, data, parts, &desk->message) &&
              round_call(&supply->round, (int)rank, &desk->message, &desk->answer, &reply);
    supply->round.progress[rank] += ok ? patches_size(parts->items, parts->count) : 0;
    return ok;
}

static bool deliver_stretch(void *context, size_t item, size_t thread)
{
    struct supply *supply = context;
    const struct byte_range *stretch = &supply->stretches.items[item];
    struct byte_regions parts = {0};
    char *data = supply_scratch(supply, thread, extent_size(stretch->extent));
    bool ok = data && !supply->round.stopped &&
              upstream_read(&supply->upstream, thread, &supply->store->shards[stretch->shard],
                            stretch->extent, data);
    for (size_t turn = 0; ok && turn < supply->ranks; turn++) {
        size_t rank = (item + turn) % supply->ranks; /* so that the threads do not queue at one rank */
        ok = stretch_parts(stretch, &supply->all, rank, &parts) &&
             (parts.count == 0 || hand_over(supply, thread, rank, stretch, data, &parts));
    }
    free(parts.items);
    return ok;
}

static bool deliver(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    return crew_try(supply->stretches.count, deliver_stretch, supply);
}

static void show_shares(void *context, const uint64_t *done)
{
    struct supply *supply = context;
    for (size_t rank = 0; rank < supply->ranks; rank++) {
        char what[300];
        snprintf(what, sizeof what, "the share of rank %zu on %s", rank,
                 group_host(supply->settings->job, (int)rank));
        supply_show(supply, rank, what, done[rank]);
    }
}

bool delivery_run(struct supply *supply)
{
    if (!round_run(&supply->round, plan_stretches))
        return false;
    for (size_t rank = 0; rank < supply->ranks; rank++)
        supply->totals[rank] = supply->standings[rank].haul.added;
    supply->round.show = show_shares;
    bool ok = round_run(&supply->round, deliver);
    supply->round.show = NULL;
    return ok;
}
