/* The hub has a hash for a whole file and none for a range. So for each file that new slices came from, one
 * rank has all of it pass through its memory: what the ranks hold from their disks, and the rest from the
 * hub. */
#include <stdlib.h>

#include "fetch/internal.h"
#include "models/identity.h"

enum { CHUNKS_IN_STRETCH = 4 };

/* Rank 0 is given the sample that identifies the model if its share is so many times as large. That spares a
 * prompt cache a request to the hub for each piece. */
enum { SAMPLES_IN_SHARE = 16 };

/* A part of a file, being put together. */
struct file_part {
    struct supply *supply;
    size_t thread;
    struct byte_range stretch;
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
    const char *data = supply_ask(self->supply, self->thread, rank, parts);
    for (size_t i = 0; data && i < parts->count; i++) {
        const struct byte_region *part = &parts->items[i];
        size_t offset = patch_hull(part).first - self->stretch.extent.first, width = extent_size(part->bytes);
        for (size_t row = 0; row < extent_size(part->rows); row++, data += width)
            take_row(self, offset + row * part->stride, data, width);
    }
    return data;
}

/* The first byte from `from` on that is filled or not, or the end. */
static size_t find_byte(const struct file_part *self, size_t from, bool filled)
{
    size_t size = extent_size(self->stretch.extent);
    const uint8_t *found = memchr(self->filled + from, filled, size - from);
    return found ? (size_t)(found - self->filled) : size;
}

/* What no rank needs, such as a vision tower. */
static bool fill_gaps(struct file_part *self)
{
    struct supply *supply = self->supply;
    const struct shard *shard = &supply->store->shards[self->stretch.shard];
    size_t size = extent_size(self->stretch.extent), start = self->stretch.extent.first;
    size_t slack = stretch_slack(supply->store);
    for (size_t first = find_byte(self, 0, false), next; first < size; first = next) {
        size_t end = find_byte(self, first, true);
        while ((next = find_byte(self, end, false)) < size && next - end <= slack)
            end = find_byte(self, next, true);
        if (!upstream_read(&supply->upstream, self->thread, shard,
                           (struct extent){start + first, start + end}, self->spare))
            return false;
        for (size_t i = first; i < end; i++)
            self->data[i] = (char)(self->filled[i] ? self->data[i] : self->spare[i - first]);
    }
    return true;
}

static bool assemble(struct file_part *self)
{
    struct supply *supply = self->supply;
    struct byte_regions parts = {0};
    bool ok = !supply->round.stopped;
    memset(self->filled, 0, extent_size(self->stretch.extent));
    for (size_t rank = 0; ok && rank < supply->ranks; rank++)
        ok = stretch_parts(&self->stretch, &supply->all, rank, &parts) &&
             (parts.count == 0 || collect(self, rank, &parts));
    free(parts.items);
    return ok && fill_gaps(self);
}

/* `next` is the first patch of the sample that may lie in this part of the file or a later one. */
static bool take_sample(const struct file_part *self, size_t *next, struct keepsake *keepsake)
{
    const struct byte_regions *sample = &self->supply->sample;
    const struct byte_range *stretch = &self->stretch;
    const struct byte_region *items = sample->items;
    while (*next < sample->count &&
           (items[*next].shard < stretch->shard ||
            (items[*next].shard == stretch->shard && patch_hull(&items[*next]).end <= stretch->extent.first)))
        ++*next;
    struct byte_regions *parts = &keepsake->parts;
    size_t before = parts->count;
    for (size_t i = *next; i < sample->count && items[i].shard == stretch->shard &&
                           patch_hull(&items[i]).first < stretch->extent.end;
         i++)
        if (!patches_add_clipped(parts, &items[i], stretch->extent))
            return false;
    return parts->count == before ||
           stretch_cut(stretch, self->data,
                       &(struct byte_regions){parts->items + before, parts->count - before, 0}, &keepsake->bytes);
}

/* A round's result has one of these for each file. */
enum hash_result { VERDICT_NONE, VERDICT_DOUBTED, VERDICT_RIGHT, VERDICT_WRONG };

struct checking {
    struct supply *supply;
    char *verdicts;
};

static bool check_file(void *context, size_t item, size_t thread)
{
    const struct checking *checking = context;
    struct supply *supply = checking->supply;
    struct file_part self = {
        .supply = supply, .thread = thread, .stretch = supply->stretches.items[item], .agreed = true};
    const struct shard *shard = &supply->store->shards[self.stretch.shard];
    size_t chunk = stretch_longest(supply->store) / CHUNKS_IN_STRETCH;
    size_t sampled = 0;
    struct checksum checksum;
    checksum_start(&checksum, is_hash(shard->key, SHA256_DIGITS), shard->size);
    if (!(self.data = supply_scratch(supply, thread, 3 * chunk)))
        return false;
    self.spare = self.data + chunk;
    self.filled = (uint8_t *)self.spare + chunk;
    bool ok = true;
    for (uint64_t first = 0; ok && self.agreed && first < shard->size; first += chunk) {
        self.stretch.extent = (struct extent){first, smaller(first + chunk, shard->size)};
        if ((ok = assemble(&self) && take_sample(&self, &sampled, &supply->keepsakes[item]))) {
            checksum_add(&checksum, self.data, extent_size(self.stretch.extent));
            supply->round.progress[0] += extent_size(self.stretch.extent);
        }
    }
    checking->verdicts[shard->number] =
        self.agreed && checksum_matches(&checksum, shard->key) ? VERDICT_RIGHT : VERDICT_WRONG;
    return ok;
}

static enum hash_result verdict_on(const struct supply *supply, size_t shard)
{
    size_t verdict = VERDICT_NONE;
    for (const struct buffer *result = supply->round.results; result < supply->round.results + supply->ranks;
         result++)
        verdict = larger(verdict, shard < result->size ? (uint8_t)result->data[shard] : 0);
    return (enum hash_result)verdict;
}

static bool tell_doubts(void *context, struct buffer *result)
{
    const struct store *store = ((struct supply *)context)->store;
    char *verdicts = buffer_extend(result, store->count);
    for (size_t i = 0; verdicts && i < store->count; i++)
        verdicts[i] = shard_in_doubt(&store->shards[i]) ? VERDICT_DOUBTED : VERDICT_NONE;
    return verdicts;
}

/* Unchecked packs are offered whole, needed or not, because the verdict will be on all of them. */
static bool offer_bytes(void *context, struct buffer *result)
{
    struct supply *supply = context;
    struct byte_regions offers = {0};
    const struct byte_regions *needs = &supply->needs;
    bool ok = true;
    supply->totals[0] = supply->shown[0] = 0;
    for (size_t i = 0, next = 0; ok && i < supply->store->count; i++) {
        const struct shard *shard = &supply->store->shards[i];
        bool doubted = verdict_on(supply, i) == VERDICT_DOUBTED;
        supply->totals[0] += doubted ? shard->size : 0;
        ok = !doubted || shard_list_unchecked(shard, &offers);
        for (; ok && next < needs->count && needs->items[next].shard == i; next++)
            ok = !doubted || patches_add(&offers, &needs->items[next]);
    }
    ok = ok && patches_tidy(&offers) &&
         buffer_append(result, offers.items, offers.count * sizeof *offers.items);
    free(offers.items);
    return ok;
}

static bool choose_files(struct supply *supply)
{
    const struct byte_regions *all = &supply->all;
    struct byte_ranges *own = &supply->stretches;
    patches_sort(&supply->all);
    memset(supply->loads, 0, sizeof supply->loads);
    own->count = 0;
    for (size_t first = 0, end; first < all->count; first = end) {
        size_t shard = all->items[first].shard;
        for (end = first; end < all->count && all->items[end].shard == shard;)
            end++;
        struct byte_range file = {shard, {0, supply->store->shards[shard].size}, first, end};
        if (!reserve(&own->items, &own->capacity, own->count + 1, sizeof file))
            return false;
        if (supply_assign(supply, &file) == supply->rank)
            own->items[own->count++] = file;
    }
    return true;
}

static bool choose_sample(struct supply *supply)
{
    struct byte_regions *sample = &supply->sample;
    if (!model_want_sample(supply->settings->model, sample) || !patches_tidy(sample))
        return false;
    if (patches_size(sample->items, sample->count) > supply->standings[0].haul.needed / SAMPLES_IN_SHARE)
        sample->count = 0;
    return (supply->keepsakes = allocate(supply->stretches.count, sizeof *supply->keepsakes));
}

static bool check_files(void *context, struct buffer *result)
{
    struct supply *supply = context;
    struct checking checking = {supply, buffer_extend(result, supply->store->count)};
    if (!checking.verdicts)
        return false;
    memset(checking.verdicts, VERDICT_NONE, supply->store->count);
    return supply_gather(supply, 0) && choose_files(supply) && choose_sample(supply) &&
           crew_try(supply->stretches.count, check_file, &checking);
}

static bool settle(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    const struct store *store = supply->store;
    const char *wrong = NULL;
    bool ok = true;
    for (size_t i = 0; i < store->count; i++) {
        enum hash_result verdict = verdict_on(supply, i);
        ok = (verdict == VERDICT_NONE || shard_settle(&store->shards[i], verdict == VERDICT_RIGHT)) && ok;
        wrong = verdict == VERDICT_WRONG ? store->shards[i].name : wrong;
    }
    if (wrong && supply->rank == 0)
        return failure(
            "the slices of %s of %s add up to another hash than the hub's, and are now deleted; run "
            "again to fetch them. If it happens again, a mirror or proxy may be altering them",
            wrong, store->name);
    return ok;
}

static bool give_samples(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    struct desk *desk = &supply->desks[0];
    bool ok = true;
    for (size_t i = 0; ok && i < supply->stretches.count; i++) {
        const struct keepsake *keepsake = &supply->keepsakes[i];
        struct weight_message reply, request = {.kind = PARCEL_KEEP_BYTES,
                                        .checked = true,
                                        .patches = keepsake->parts.items,
                                        .count = keepsake->parts.count,
                                        .data = keepsake->bytes.data,
                                        .size = keepsake->bytes.size};
        if (request.count && !supply_leader_has(supply, supply->stretches.items[i].shard))
            ok = write_parcel(&desk->message, &request) &&
                 round_call(&supply->round, 0, &desk->message, &desk->answer, &reply);
    }
    return ok;
}

static void show_checked(void *supply, const uint64_t *done)
{
    supply_show(supply, 0, "the ranks' slices to check their hashes", done[0]);
}

bool audit_run(struct supply *supply)
{
    struct fetch_phase *round = &supply->round;
    if (!round_run(round, tell_doubts) || !round_run(round, offer_bytes))
        return false;
    round->show = show_checked;
    bool ok = round_run(round, check_files);
    round->show = NULL;
    ok = ok && round_run(round, settle) && round_run(round, give_samples);
    for (size_t i = 0; supply->keepsakes && i < supply->stretches.count; i++) {
        free(supply->keepsakes[i].parts.items);
        buffer_free(&supply->keepsakes[i].bytes);
    }
    free(supply->keepsakes);
    free(supply->sample.items);
    return ok;
}
