/* Before the hub is asked, each rank takes what it lacks from the checked slices and whole files of the
 * others. So a new plan on the same hosts downloads nothing. */
#include <stdlib.h>

#include "fetch/internal.h"

/* The result is what this rank has of all that others lack. Rank 0 streams its whole files later. */
static bool offer_slices(void *context, struct buffer *result)
{
    struct supply *supply = context;
    struct byte_regions offers = {0};
    bool ok = supply_check_room(supply) && supply_gather(supply, sizeof(struct standing));
    for (const struct byte_region *patch = supply->all.items;
         ok && patch && patch < supply->all.items + supply->all.count; patch++)
        if (patch->tag != supply->rank && !supply_leader_has(supply, patch->shard))
            ok = shard_find_checked(&supply->store->shards[patch->shard], patch, &offers);
    ok = ok && patches_tidy(&offers) &&
         buffer_append(result, offers.items, offers.count * sizeof *offers.items);
    free(offers.items);
    return ok;
}

struct fetching {
    struct supply *supply;
    struct byte_regions chosen; /* tagged with the rank to ask */
    struct byte_ranges stretches;
};

static bool choose_source(void *chosen, const struct byte_region *part, const struct byte_region *offer)
{
    struct byte_region tagged = *part;
    tagged.tag = offer ? offer->tag : 0;
    return !offer || patches_add(chosen, &tagged);
}

static bool fetch_stretch(void *context, size_t item, size_t thread)
{
    const struct fetching *self = context;
    struct supply *supply = self->supply;
    const struct byte_range *stretch = &self->stretches.items[item];
    struct byte_regions parts = {0};
    bool ok = true;
    for (size_t rank = 0; ok && rank < supply->ranks; rank++) {
        if (!(ok = stretch_parts(stretch, &self->chosen, rank, &parts)) || parts.count == 0)
            continue;
        const char *data = supply_ask(supply, thread, rank, &parts);
        ok = data && shard_write(&supply->store->shards[stretch->shard], parts.items, parts.count, data);
        supply->round.progress[0] += patches_size(parts.items, parts.count);
    }
    free(parts.items);
    return ok;
}

static bool fetch_offers(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    struct fetching self = {.supply = supply};
    bool ok = supply_gather(supply, 0);
    patches_sort(&supply->all);
    for (size_t i = 0; ok && i < supply->missing.count; i++)
        ok = patches_cover(&supply->all, &supply->missing.items[i], choose_source, &self.chosen);
    supply->from_peers = patches_size(self.chosen.items, self.chosen.count);
    ok = ok && stretches_plan(&self.stretches, supply->store, &self.chosen, 1) &&
         crew_try(self.stretches.count, fetch_stretch, &self);
    free(self.chosen.items);
    free(self.stretches.items);
    return ok;
}

static void show_progress(void *context, const uint64_t *done)
{
    if (done[0])
        supply_show(context, 0, "slices from other ranks", done[0]);
}

bool peer_fetch_run(struct supply *supply)
{
    struct fetch_phase *round = &supply->round;
    if (!round_run(round, offer_slices))
        return false;
    for (size_t rank = 0; rank < supply->ranks; rank++)
        supply->totals[0] += supply->standings[rank].haul.added;
    round->show = show_progress;
    bool ok = round_run(round, fetch_offers);
    round->show = NULL;
    supply->totals[0] = supply->shown[0] = 0;
    return ok;
}
