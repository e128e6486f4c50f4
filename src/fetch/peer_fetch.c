/* Before the hub is asked, each rank takes what it lacks from the checked slices and whole files of the
 * others. So a new plan on the same hosts downloads nothing. */
#include <stdlib.h>

#include "fetch/internal.h"

/* The result is what this rank has of all that others lack. Rank 0 streams its whole files later. */
static bool offer_slices(void *context, struct buffer *result)
{
    struct fetch *fetch = context;
    struct byte_regions offers = {0};
    bool ok = fetch_check_room(fetch) && fetch_gather(fetch, sizeof(struct standing));
    for (const struct byte_region *region = fetch->all.items;
         ok && region && region < fetch->all.items + fetch->all.count; region++)
        if (region->tag != fetch->rank && !fetch_leader_has(fetch, region->shard))
            ok = shard_find_checked(&fetch->store->shards[region->shard], region, &offers);
    ok = ok && regions_tidy(&offers) &&
         buffer_append(result, offers.items, offers.count * sizeof *offers.items);
    free(offers.items);
    return ok;
}

struct fetching {
    struct fetch *fetch;
    struct byte_regions chosen; /* tagged with the rank to ask */
    struct byte_ranges ranges;
};

static bool choose_source(void *chosen, const struct byte_region *part, const struct byte_region *offer)
{
    struct byte_region tagged = *part;
    tagged.tag = offer ? offer->tag : 0;
    return !offer || regions_add(chosen, &tagged);
}

static bool fetch_range(void *context, size_t item, size_t thread)
{
    const struct fetching *self = context;
    struct fetch *fetch = self->fetch;
    const struct byte_range *range = &self->ranges.items[item];
    struct byte_regions parts = {0};
    bool ok = true;
    for (size_t rank = 0; ok && rank < fetch->ranks; rank++) {
        if (!(ok = range_parts(range, &self->chosen, rank, &parts)) || parts.count == 0)
            continue;
        const char *data = fetch_ask(fetch, thread, rank, &parts);
        ok = data && shard_write(&fetch->store->shards[range->shard], parts.items, parts.count, data);
        fetch->round.progress[0] += regions_size(parts.items, parts.count);
    }
    free(parts.items);
    return ok;
}

static bool fetch_offers(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    struct fetching self = {.fetch = fetch};
    bool ok = fetch_gather(fetch, 0);
    regions_sort(&fetch->all);
    for (size_t i = 0; ok && i < fetch->missing.count; i++)
        ok = regions_cover(&fetch->all, &fetch->missing.items[i], choose_source, &self.chosen);
    fetch->from_peers = regions_size(self.chosen.items, self.chosen.count);
    ok = ok && ranges_plan(&self.ranges, fetch->store, &self.chosen, 1) &&
         io_pool_try(self.ranges.count, fetch_range, &self);
    free(self.chosen.items);
    free(self.ranges.items);
    return ok;
}

static void show_progress(void *context, const uint64_t *done)
{
    if (done[0])
        fetch_show(context, 0, "slices from other ranks", done[0]);
}

bool peer_fetch_run(struct fetch *fetch)
{
    struct fetch_phase *round = &fetch->round;
    if (!phase_run(round, offer_slices))
        return false;
    for (size_t rank = 0; rank < fetch->ranks; rank++)
        fetch->totals[0] += fetch->standings[rank].fetch_stats.added;
    round->show = show_progress;
    bool ok = phase_run(round, fetch_offers);
    round->show = NULL;
    fetch->totals[0] = fetch->shown[0] = 0;
    return ok;
}
