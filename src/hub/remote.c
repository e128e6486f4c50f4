#include "hub/remote.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A request is what an interruption loses and what a thread holds in memory, but the hub limits their number.
 */
enum { LEAST_STRETCH = 256 << 10, MOST_STRETCH = 32 << 20, STRETCHES_IN_MODEL = 64, SLACKS_IN_STRETCH = 256 };

uint64_t stretch_longest(const struct store *store)
{
    uint64_t size = 0;
    for (size_t i = 0; i < store->count; i++)
        size += store->shards[i].size / STRETCHES_IN_MODEL;
    return smaller(larger(size, LEAST_STRETCH), MOST_STRETCH);
}

uint64_t stretch_slack(const struct store *store)
{
    return stretch_longest(store) / SLACKS_IN_STRETCH;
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

static char *recall_address(const struct upstream *upstream, const struct shard *shard)
{
    pthread_mutex_lock(&addresses_lock);
    const char *address = json_text(upstream->addresses, shard->name);
    char *copy = address ? format_text("%s", address) : NULL;
    pthread_mutex_unlock(&addresses_lock);
    return copy;
}

static void record_address(struct upstream *upstream, const struct shard *shard, const char *address)
{
    pthread_mutex_lock(&addresses_lock);
    if (!upstream->addresses)
        upstream->addresses = json_new_object();
    json_object_set_new(upstream->addresses, shard->name, address ? json_of_text(address) : json_null());
    pthread_mutex_unlock(&addresses_lock);
}

static bool request_range(struct upstream *upstream, struct repository *repository, const struct shard *shard,
                          struct extent extent, char *data)
{
    const struct store *store = upstream->store;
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
        .cancelled = upstream->cancelled,
        .address = recall_address(upstream, shard),
        .keeps_address = true,
    };
    bool ok = url && repository_get(repository, &request);
    upstream->downloaded += request.offset - extent.first;
    record_address(upstream, shard, request.address);
    free(request.address);
    free(url);
    return ok;
}

bool upstream_read(struct upstream *upstream, size_t thread, const struct shard *shard, struct extent extent,
                   char *data)
{
    struct byte_region patch = shard_bytes(shard, extent);
    if (shard->whole || !upstream->store->commit)
        return shard_read(shard, &patch, data, patch.stride);
    return request_range(upstream, &upstream->repositories[thread], shard, extent, data) ||
           failure_within("cannot download %s of %s", shard->name, upstream->store->name);
}

void upstream_close(struct upstream *upstream)
{
    for (size_t i = 0; i < COUNT_OF(upstream->repositories); i++)
        repository_close(&upstream->repositories[i]);
    json_decref(upstream->addresses);
}

/* No two patches are equal in it, so every rank's qsort gives the same order. */
static int compare_places(const void *first, const void *second)
{
    const struct byte_region *a = first, *b = second;
    uint64_t keys[][2] = {{a->shard, b->shard}, {patch_hull(a).first, patch_hull(b).first}, {a->tag, b->tag}};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return memcmp(a, b, sizeof *a);
}

/* Cuts a stretch of any length into equal ones. */
static bool add_stretches(struct byte_ranges *stretches, const struct byte_region *wanted, struct byte_range all,
                          uint64_t longest)
{
    size_t count = divide_up(extent_size(all.extent), longest),
           size = divide_up(extent_size(all.extent), count);
    if (!reserve(&stretches->items, &stretches->capacity, stretches->count + count, sizeof all))
        return false;
    struct byte_range one = {.shard = all.shard, .first = all.first, .end = all.first};
    for (uint64_t first = all.extent.first; first < all.extent.end; first += size) {
        one.extent = (struct extent){first, smaller(first + size, all.extent.end)};
        while (patch_hull(&wanted[one.first]).end <= first)
            one.first++;
        while (one.end < all.end && patch_hull(&wanted[one.end]).first < one.extent.end)
            one.end++;
        stretches->items[stretches->count++] = one;
    }
    return true;
}

bool stretches_plan(struct byte_ranges *stretches, const struct store *store, struct byte_regions *wanted,
                    size_t team)
{
    const struct byte_region *items = wanted->items;
    uint64_t longest = stretch_longest(store), slack = stretch_slack(store);
    if (wanted->count)
        qsort(wanted->items, wanted->count, sizeof *items, compare_places);
    for (size_t first = 0, end; first < wanted->count; first = end) {
        struct extent extent = patch_hull(&items[first]);
        for (end = first + 1; end < wanted->count && items[end].shard == items[first].shard; end++) {
            struct extent next = patch_hull(&items[end]);
            bool near = next.first <= extent.end + slack && items[end].tag / team == items[first].tag / team;
            if (next.first >= extent.end && !near)
                break;
            extent.end = larger(extent.end, next.end);
        }
        if (!add_stretches(stretches, items, (struct byte_range){items[first].shard, extent, first, end},
                           longest))
            return false;
    }
    return true;
}

bool stretch_parts(const struct byte_range *stretch, const struct byte_regions *wanted, uint64_t tag,
                   struct byte_regions *parts)
{
    parts->count = 0;
    for (size_t i = stretch->first; i < stretch->end; i++)
        if (wanted->items[i].tag == tag && !patches_add_clipped(parts, &wanted->items[i], stretch->extent))
            return false;
    return true;
}

bool stretch_cut(const struct byte_range *stretch, const char *data, const struct byte_regions *parts,
                 struct buffer *out)
{
    for (size_t i = 0; i < parts->count; i++) {
        const struct byte_region *part = &parts->items[i];
        void *target = buffer_extend(out, patch_size(part));
        if (!target)
            return false;
        patch_copy(part, target, extent_size(part->bytes),
                   data + (patch_hull(part).first - stretch->extent.first), part->stride);
    }
    return true;
}

struct supplying {
    struct upstream upstream;
    struct byte_regions wanted;
    struct byte_ranges stretches;
};

static bool supply_stretch(void *context, size_t item, size_t thread)
{
    struct supplying *self = context;
    const struct byte_range *stretch = &self->stretches.items[item];
    struct shard *shard = &self->upstream.store->shards[stretch->shard];
    struct byte_regions parts = {0};
    struct buffer bytes = {0};
    char *data = allocate(extent_size(stretch->extent), 1);
    bool ok = data && upstream_read(&self->upstream, thread, shard, stretch->extent, data) &&
              stretch_parts(stretch, &self->wanted, 0, &parts) &&
              stretch_cut(stretch, data, &parts, &bytes) &&
              (parts.count == 0 || shard_keep(shard, parts.items, parts.count, bytes.data, false));
    free(data);
    free(parts.items);
    buffer_free(&bytes);
    return ok;
}

bool upstream_supply(void *context, struct store *store, const struct byte_regions *missing)
{
    (void)context;
    struct supplying self = {.upstream.store = store};
    bool ok = true;
    for (size_t i = 0; ok && i < missing->count; i++) {
        struct byte_region patch = missing->items[i];
        patch.tag = 0;
        ok = patches_add(&self.wanted, &patch);
    }
    ok = ok && stretches_plan(&self.stretches, store, &self.wanted, 1) &&
         crew_try(self.stretches.count, supply_stretch, &self);
    upstream_close(&self.upstream);
    free(self.wanted.items);
    free(self.stretches.items);
    return ok;
}
