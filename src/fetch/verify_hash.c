/* The hub has a hash for a whole file and none for a range. So for each file that new slices came from, one
 * rank has all of it pass through its memory: what the ranks hold from their disks, and the rest from the
 * hub. */
#include <stdlib.h>

#include "fetch/internal.h"
#include "models/fingerprint.h"

enum { CHUNKS_IN_RANGE = 4 };

/* Rank 0 is given the sample that identifies the model if its share is so many times as large. That spares a
 * prompt cache a request to the hub for each piece. */
enum { SAMPLES_IN_SHARE = 16 };

/* A part of a file, being put together. */
struct file_part {
    struct fetch *fetch;
    size_t thread;
    struct byte_range range;
    char *data, *spare;
    uint8_t *filled; /* 1 for each byte of `data` that is */
    bool agreed;     /* ranks that hold the same byte have the same value */
};

static void take_row(struct file_part *self, size_t offset, const char *row, size_t size)
{
    if (memchr(self->filled + offset, 1, size))
        for (size_t i = 0; i < size; i++)
            self->agreed &= !self->filled[offset + i] || self->data[offset + i] == row[i];
    memcpy(self->data + offset, row, size);
    memset(self->filled + offset, 1, size);
}

static bool collect(struct file_part *self, size_t rank, const struct byte_regions *parts)
{
    const char *data = fetch_ask(self->fetch, self->thread, rank, parts);
    for (size_t i = 0; data && i < parts->count; i++) {
        const struct byte_region *part = &parts->items[i];
        size_t offset = region_hull(part).first - self->range.extent.first, width = extent_size(part->bytes);
        for (size_t row = 0; row < extent_size(part->rows); row++, data += width)
            take_row(self, offset + row * part->stride, data, width);
    }
    return data;
}

/* The first byte from `from` on that is filled or not, or the end. */
static size_t find_byte(const struct file_part *self, size_t from, bool filled)
{
    size_t size = extent_size(self->range.extent);
    const uint8_t *found = memchr(self->filled + from, filled, size - from);
    return found ? (size_t)(found - self->filled) : size;
}

/* What no rank needs, such as a vision tower. */
static bool fill_gaps(struct file_part *self)
{
    struct fetch *fetch = self->fetch;
    const struct shard *shard = &fetch->store->shards[self->range.shard];
    size_t size = extent_size(self->range.extent), start = self->range.extent.first;
    size_t slack = range_slack(fetch->store);
    for (size_t first = find_byte(self, 0, false), next; first < size; first = next) {
        size_t end = find_byte(self, first, true);
        while ((next = find_byte(self, end, false)) < size && next - end <= slack)
            end = find_byte(self, next, true);
        if (!remote_read(&fetch->remote, self->thread, shard, (struct extent){start + first, start + end},
                         self->spare))
            return false;
        for (size_t i = first; i < end; i++)
            self->data[i] = (char)(self->filled[i] ? self->data[i] : self->spare[i - first]);
    }
    return true;
}

static bool assemble(struct file_part *self)
{
    struct fetch *fetch = self->fetch;
    struct byte_regions parts = {0};
    bool ok = !fetch->round.stopped;
    memset(self->filled, 0, extent_size(self->range.extent));
    for (size_t rank = 0; ok && rank < fetch->ranks; rank++)
        ok = range_parts(&self->range, &fetch->all, rank, &parts) &&
             (parts.count == 0 || collect(self, rank, &parts));
    free(parts.items);
    return ok && fill_gaps(self);
}

/* `next` is the first region of the sample that may lie in this part of the file or a later one. */
static bool take_sample(const struct file_part *self, size_t *next, struct retained_part *retained_part)
{
    const struct byte_regions *sample = &self->fetch->sample;
    const struct byte_range *range = &self->range;
    const struct byte_region *items = sample->items;
    while (*next < sample->count &&
           (items[*next].shard < range->shard ||
            (items[*next].shard == range->shard && region_hull(&items[*next]).end <= range->extent.first)))
        ++*next;
    struct byte_regions *parts = &retained_part->parts;
    size_t before = parts->count;
    for (size_t i = *next; i < sample->count && items[i].shard == range->shard &&
                           region_hull(&items[i]).first < range->extent.end;
         i++)
        if (!regions_add_clipped(parts, &items[i], range->extent))
            return false;
    return parts->count == before ||
           range_cut(range, self->data,
                     &(struct byte_regions){parts->items + before, parts->count - before, 0},
                     &retained_part->bytes);
}

/* A round's result has one of these for each file. */
enum hash_result { VERDICT_NONE, VERDICT_DOUBTED, VERDICT_RIGHT, VERDICT_WRONG };

struct checking {
    struct fetch *fetch;
    char *verdicts;
};

static bool check_file(void *context, size_t item, size_t thread)
{
    const struct checking *checking = context;
    struct fetch *fetch = checking->fetch;
    struct file_part self = {
        .fetch = fetch, .thread = thread, .range = fetch->ranges.items[item], .agreed = true};
    const struct shard *shard = &fetch->store->shards[self.range.shard];
    size_t chunk = range_longest(fetch->store) / CHUNKS_IN_RANGE;
    size_t sampled = 0;
    if (!(self.data = fetch_scratch(fetch, thread, 3 * chunk)))
        return false;
    self.spare = self.data + chunk;
    self.filled = (uint8_t *)self.spare + chunk;
    struct checksum checksum = {0};
    bool ok = checksum_start(&checksum, is_hash(shard->key, SHA256_DIGITS), shard->size);
    for (uint64_t first = 0; ok && self.agreed && first < shard->size; first += chunk) {
        self.range.extent = (struct extent){first, smaller(first + chunk, shard->size)};
        if ((ok = assemble(&self) && take_sample(&self, &sampled, &fetch->retained_parts[item]))) {
            checksum_add(&checksum, self.data, extent_size(self.range.extent));
            fetch->round.progress[0] += extent_size(self.range.extent);
        }
    }
    checking->verdicts[shard->number] =
        ok && self.agreed && checksum_matches(&checksum, shard->key) ? VERDICT_RIGHT : VERDICT_WRONG;
    checksum_free(&checksum);
    return ok;
}

static enum hash_result verdict_on(const struct fetch *fetch, size_t shard)
{
    size_t verdict = VERDICT_NONE;
    for (const struct buffer *result = fetch->round.results; result < fetch->round.results + fetch->ranks;
         result++)
        verdict = larger(verdict, shard < result->size ? (uint8_t)result->data[shard] : 0);
    return (enum hash_result)verdict;
}

static bool tell_doubts(void *context, struct buffer *result)
{
    const struct store *store = ((struct fetch *)context)->store;
    char *verdicts = buffer_extend(result, store->count);
    for (size_t i = 0; verdicts && i < store->count; i++)
        verdicts[i] = shard_in_doubt(&store->shards[i]) ? VERDICT_DOUBTED : VERDICT_NONE;
    return verdicts;
}

/* Unchecked packs are offered whole, needed or not, because the verdict will be on all of them. */
static bool offer_bytes(void *context, struct buffer *result)
{
    struct fetch *fetch = context;
    struct byte_regions offers = {0};
    const struct byte_regions *needs = &fetch->needs;
    bool ok = true;
    fetch->totals[0] = fetch->shown[0] = 0;
    for (size_t i = 0, next = 0; ok && i < fetch->store->count; i++) {
        const struct shard *shard = &fetch->store->shards[i];
        bool doubted = verdict_on(fetch, i) == VERDICT_DOUBTED;
        fetch->totals[0] += doubted ? shard->size : 0;
        ok = !doubted || shard_list_unchecked(shard, &offers);
        for (; ok && next < needs->count && needs->items[next].shard == i; next++)
            ok = !doubted || regions_add(&offers, &needs->items[next]);
    }
    ok = ok && regions_tidy(&offers) &&
         buffer_append(result, offers.items, offers.count * sizeof *offers.items);
    free(offers.items);
    return ok;
}

static bool choose_files(struct fetch *fetch)
{
    const struct byte_regions *all = &fetch->all;
    struct byte_ranges *own = &fetch->ranges;
    regions_sort(&fetch->all);
    memset(fetch->loads, 0, sizeof fetch->loads);
    own->count = 0;
    for (size_t first = 0, end; first < all->count; first = end) {
        size_t shard = all->items[first].shard;
        for (end = first; end < all->count && all->items[end].shard == shard;)
            end++;
        struct byte_range file = {shard, {0, fetch->store->shards[shard].size}, first, end};
        if (!reserve(&own->items, &own->capacity, own->count + 1, sizeof file))
            return false;
        if (fetch_assign(fetch, &file) == fetch->rank)
            own->items[own->count++] = file;
    }
    return true;
}

static bool choose_sample(struct fetch *fetch)
{
    struct byte_regions *sample = &fetch->sample;
    if (!model_want_sample(fetch->settings->model, sample) || !regions_tidy(sample))
        return false;
    if (regions_size(sample->items, sample->count) >
        fetch->standings[0].fetch_stats.needed / SAMPLES_IN_SHARE)
        sample->count = 0;
    return (fetch->retained_parts = allocate(fetch->ranges.count, sizeof *fetch->retained_parts));
}

static bool check_files(void *context, struct buffer *result)
{
    struct fetch *fetch = context;
    struct checking checking = {fetch, buffer_extend(result, fetch->store->count)};
    if (!checking.verdicts)
        return false;
    memset(checking.verdicts, VERDICT_NONE, fetch->store->count);
    return fetch_gather(fetch, 0) && choose_files(fetch) && choose_sample(fetch) &&
           io_pool_try(fetch->ranges.count, check_file, &checking);
}

static bool settle(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    const struct store *store = fetch->store;
    const char *wrong = NULL;
    bool ok = true;
    for (size_t i = 0; i < store->count; i++) {
        enum hash_result verdict = verdict_on(fetch, i);
        ok = (verdict == VERDICT_NONE || shard_settle(&store->shards[i], verdict == VERDICT_RIGHT)) && ok;
        wrong = verdict == VERDICT_WRONG ? store->shards[i].name : wrong;
    }
    if (wrong && fetch->rank == 0)
        return failure(
            "the slices of %s of %s add up to another hash than the hub's, and are now deleted; run "
            "again to fetch them. If it happens again, a mirror or proxy may be altering them",
            wrong, store->name);
    return ok;
}

static bool give_samples(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    struct desk *desk = &fetch->desks[0];
    bool ok = true;
    for (size_t i = 0; ok && i < fetch->ranges.count; i++) {
        const struct retained_part *retained_part = &fetch->retained_parts[i];
        struct weight_message reply, request = {.kind = WEIGHT_MESSAGE_KEEP_BYTES,
                                                .checked = true,
                                                .regions = retained_part->parts.items,
                                                .count = retained_part->parts.count,
                                                .data = retained_part->bytes.data,
                                                .size = retained_part->bytes.size};
        if (request.count && !fetch_leader_has(fetch, fetch->ranges.items[i].shard))
            ok = write_weight_message(&desk->message, &request) &&
                 phase_call(&fetch->round, 0, &desk->message, &desk->answer, &reply);
    }
    return ok;
}

static void show_checked(void *fetch, const uint64_t *done)
{
    fetch_show(fetch, 0, "the ranks' slices to check their hashes", done[0]);
}

bool audit_run(struct fetch *fetch)
{
    struct fetch_phase *round = &fetch->round;
    if (!phase_run(round, tell_doubts) || !phase_run(round, offer_bytes))
        return false;
    round->show = show_checked;
    bool ok = phase_run(round, check_files);
    round->show = NULL;
    ok = ok && phase_run(round, settle) && phase_run(round, give_samples);
    for (size_t i = 0; fetch->retained_parts && i < fetch->ranges.count; i++) {
        free(fetch->retained_parts[i].parts.items);
        buffer_free(&fetch->retained_parts[i].bytes);
    }
    free(fetch->retained_parts);
    free(fetch->sample.items);
    return ok;
}
