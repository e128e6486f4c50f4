#include "hub/remote.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A request is what an interruption loses and what a thread holds in memory, but the hub limits their number.
 */
enum { LEAST_RANGE = 256 << 10, MOST_RANGE = 32 << 20, RANGES_IN_MODEL = 64, SLACKS_IN_RANGE = 256 };

uint64_t range_longest(const struct store *store)
{
    uint64_t size = 0;
    for (size_t i = 0; i < store->count; i++)
        size += store->shards[i].size / RANGES_IN_MODEL;
    return smaller(larger(size, LEAST_RANGE), MOST_RANGE);
}

uint64_t range_slack(const struct store *store)
{
    return range_longest(store) / SLACKS_IN_RANGE;
}

struct range_fill {
    char *data;
    uint64_t first;
};

static bool fill(void *context, uint64_t offset, const void *data, size_t size)
{
    const struct range_fill *filling = context;
    memcpy(filling->data + (offset - filling->first), data, size);
    return true;
}

static pthread_mutex_t addresses_lock = PTHREAD_MUTEX_INITIALIZER;

static char *recall_address(const struct remote *remote, const struct shard *shard)
{
    pthread_mutex_lock(&addresses_lock);
    const char *address = json_text(remote->addresses, shard->name);
    char *copy = address ? format_text("%s", address) : NULL;
    pthread_mutex_unlock(&addresses_lock);
    return copy;
}

static void record_address(struct remote *remote, const struct shard *shard, const char *address)
{
    pthread_mutex_lock(&addresses_lock);
    if (!remote->addresses)
        remote->addresses = json_new_object();
    json_object_set_new(remote->addresses, shard->name, address ? json_of_text(address) : json_null());
    pthread_mutex_unlock(&addresses_lock);
}

static bool request_range(struct remote *remote, struct repository *repository, const struct shard *shard,
                          struct extent extent, char *data)
{
    const struct store *store = remote->store;
    if (!repository->listing) {
        if (!repository_open(repository, store->name))
            return false;
        repository->listing = json_new_object(); /* the model is known to exist */
    }
    if (store->offline)
        return failure("this machine lacks some of it, and %s", repository->settings.offline
                                                                    ? "HF_HUB_OFFLINE forbids downloads"
                                                                    : "the hub cannot be reached");
    char *url = repository_file_url(repository, store->commit, shard->name);
    struct http_request request = {
        .url = url,
        .timeout = repository->settings.stall_timeout,
        .patience = RETRY_PATIENCE * repository->settings.stall_timeout,
        .offset = extent.first,
        .end = extent.end,
        .size = shard->size,
        .receive = fill,
        .context = &(struct range_fill){data, extent.first},
        .cancelled = remote->cancelled,
        .address = recall_address(remote, shard),
        .keeps_address = true,
    };
    bool ok = url && repository_get(repository, &request);
    remote->downloaded += request.offset - extent.first;
    record_address(remote, shard, request.address);
    free(request.address);
    free(url);
    return ok;
}

bool remote_read(struct remote *remote, size_t thread, const struct shard *shard, struct extent extent,
                 char *data)
{
    struct byte_region region = shard_bytes(shard, extent);
    if (shard->whole || !remote->store->commit)
        return shard_read(shard, &region, data, region.stride);
    return request_range(remote, &remote->repositories[thread], shard, extent, data) ||
           failure_within("cannot download %s of %s", shard->name, remote->store->name);
}

void remote_close(struct remote *remote)
{
    for (size_t i = 0; i < COUNT_OF(remote->repositories); i++)
        repository_close(&remote->repositories[i]);
    json_decref(remote->addresses);
}

/* No two regions are equal in it, so every rank's qsort gives the same order. */
static int compare_places(const void *first, const void *second)
{
    const struct byte_region *a = first, *b = second;
    uint64_t keys[][2] = {
        {a->shard, b->shard}, {region_hull(a).first, region_hull(b).first}, {a->tag, b->tag}};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return memcmp(a, b, sizeof *a);
}

/* Cuts a range of any length into equal ones. */
static bool add_ranges(struct byte_ranges *ranges, const struct byte_region *wanted, struct byte_range all,
                       uint64_t longest)
{
    size_t count = divide_up(extent_size(all.extent), longest),
           size = divide_up(extent_size(all.extent), count);
    if (!reserve(&ranges->items, &ranges->capacity, ranges->count + count, sizeof all))
        return false;
    struct byte_range one = {.shard = all.shard, .first = all.first, .end = all.first};
    for (uint64_t first = all.extent.first; first < all.extent.end; first += size) {
        one.extent = (struct extent){first, smaller(first + size, all.extent.end)};
        while (region_hull(&wanted[one.first]).end <= first)
            one.first++;
        while (one.end < all.end && region_hull(&wanted[one.end]).first < one.extent.end)
            one.end++;
        ranges->items[ranges->count++] = one;
    }
    return true;
}

bool ranges_plan(struct byte_ranges *ranges, const struct store *store, struct byte_regions *wanted,
                 size_t team)
{
    const struct byte_region *items = wanted->items;
    uint64_t longest = range_longest(store), slack = range_slack(store);
    if (wanted->count)
        qsort(wanted->items, wanted->count, sizeof *items, compare_places);
    for (size_t first = 0, end; first < wanted->count; first = end) {
        struct extent extent = region_hull(&items[first]);
        for (end = first + 1; end < wanted->count && items[end].shard == items[first].shard; end++) {
            struct extent next = region_hull(&items[end]);
            bool near = next.first <= extent.end + slack && items[end].tag / team == items[first].tag / team;
            if (next.first >= extent.end && !near)
                break;
            extent.end = larger(extent.end, next.end);
        }
        if (!add_ranges(ranges, items, (struct byte_range){items[first].shard, extent, first, end}, longest))
            return false;
    }
    return true;
}

bool range_parts(const struct byte_range *range, const struct byte_regions *wanted, uint64_t tag,
                 struct byte_regions *parts)
{
    parts->count = 0;
    for (size_t i = range->first; i < range->end; i++)
        if (wanted->items[i].tag == tag && !regions_add_clipped(parts, &wanted->items[i], range->extent))
            return false;
    return true;
}

bool range_cut(const struct byte_range *range, const char *data, const struct byte_regions *parts,
               struct buffer *out)
{
    for (size_t i = 0; i < parts->count; i++) {
        const struct byte_region *part = &parts->items[i];
        void *target = buffer_extend(out, region_size(part));
        if (!target)
            return false;
        region_copy(part, target, extent_size(part->bytes),
                    data + (region_hull(part).first - range->extent.first), part->stride);
    }
    return true;
}

struct supplying {
    struct remote remote;
    struct byte_regions wanted;
    struct byte_ranges ranges;
};

static bool supply_range(void *context, size_t item, size_t thread)
{
    struct supplying *self = context;
    const struct byte_range *range = &self->ranges.items[item];
    struct shard *shard = &self->remote.store->shards[range->shard];
    struct byte_regions parts = {0};
    struct buffer bytes = {0};
    char *data = allocate(extent_size(range->extent), 1);
    bool ok = data && remote_read(&self->remote, thread, shard, range->extent, data) &&
              range_parts(range, &self->wanted, 0, &parts) && range_cut(range, data, &parts, &bytes) &&
              (parts.count == 0 || shard_keep(shard, parts.items, parts.count, bytes.data, false));
    free(data);
    free(parts.items);
    buffer_free(&bytes);
    return ok;
}

bool remote_provide(void *context, struct store *store, const struct byte_regions *missing)
{
    (void)context;
    struct supplying self = {.remote.store = store};
    bool ok = true;
    for (size_t i = 0; ok && i < missing->count; i++) {
        struct byte_region region = missing->items[i];
        region.tag = 0;
        ok = regions_add(&self.wanted, &region);
    }
    ok = ok && ranges_plan(&self.ranges, store, &self.wanted, 1) &&
         io_pool_try(self.ranges.count, supply_range, &self);
    remote_close(&self.remote);
    free(self.wanted.items);
    free(self.ranges.items);
    return ok;
}
