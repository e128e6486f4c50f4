#include "fetch/fetch.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "base/system.h"
#include "fetch/internal.h"

/* Sparing the links a byte is worth this many of imbalance between the ranks' downloads. */
enum { LOCALITY = 8 };

bool fetch_gather(struct fetch *fetch, size_t skipped)
{
    fetch->all.count = 0;
    for (size_t rank = 0; rank < fetch->ranks; rank++) {
        const struct buffer *result = &fetch->round.results[rank];
        for (size_t offset = skipped; offset + sizeof(struct byte_region) <= result->size;
             offset += sizeof(struct byte_region)) {
            struct byte_region region;
            memcpy(&region, result->data + offset, sizeof region);
            region.tag = rank;
            if (!store_check(fetch->store, &region, 1) || !regions_add(&fetch->all, &region))
                return false;
        }
    }
    return true;
}

char *fetch_scratch(struct fetch *fetch, size_t thread, size_t size)
{
    buffer_truncate(&fetch->desks[thread].bytes, 0);
    return buffer_extend(&fetch->desks[thread].bytes, size);
}

const char *fetch_ask(struct fetch *fetch, size_t thread, size_t rank, const struct byte_regions *parts)
{
    struct desk *desk = &fetch->desks[thread];
    struct weight_message reply, request = {.kind = WEIGHT_MESSAGE_ASK_BYTES,
                                            .thread = thread,
                                            .regions = parts->items,
                                            .count = parts->count};
    bool ok = write_weight_message(&desk->message, &request) &&
              phase_call(&fetch->round, (int)rank, &desk->message, &desk->answer, &reply) &&
              (reply.size == regions_size(parts->items, parts->count) ||
               failure("rank %zu sent other bytes than were asked for", rank));
    return ok ? reply.data : NULL;
}

/* Ranks on one disk fill it together. */
bool fetch_check_room(const struct fetch *fetch)
{
    const struct standing *own = &fetch->standings[fetch->rank];
    const yoke_group *job = fetch->settings->job;
    uint64_t needed = 0;
    for (size_t rank = 0; rank < fetch->ranks; rank++)
        if (fetch->standings[rank].disk == own->disk &&
            strcmp(group_host(job, (int)rank), group_host(job, (int)fetch->rank)) == 0)
            needed += fetch->standings[rank].fetch_stats.added;
    needed += needed / 256; /* for checksums and tables */
    return own->fetch_stats.added == 0 || needed <= own->room ||
           failure(
               "the slices of %s need %.3g GB more, but the disk of %s has %.3g GB free; make room, or set "
               "YOKE_CACHE to another disk",
               fetch->store->name, (double)needed / 1e9, fetch->store->folder, (double)own->room / 1e9);
}

bool fetch_leader_has(const struct fetch *fetch, size_t shard)
{
    return fetch->rank == 0 ? fetch->store->shards[shard].whole : fetch->store->shards[shard].streamed;
}

size_t fetch_assign(struct fetch *fetch, const struct byte_range *range)
{
    if (fetch_leader_has(fetch, range->shard))
        return 0;
    uint64_t own[GROUP_MOST_RANKS] = {0}, size = extent_size(range->extent), least = UINT64_MAX;
    for (size_t i = range->first; i < range->end; i++) {
        struct byte_region parts[CLIPPED_PARTS];
        const struct byte_region *region = &fetch->all.items[i];
        own[region->tag] += regions_size(parts, region_clip(region, range->extent, parts));
    }
    /* Of the ranks that may ask the hub, one that has a part in it, or else any. */
    size_t chosen = 0, worst = 0;
    for (size_t rank = 0; rank < fetch->ranks; rank++) {
        size_t handicap = 2 * (fetch->standings[rank].offline != 0) + (own[rank] == 0);
        uint64_t cost = fetch->loads[rank] + LOCALITY * (size - smaller(own[rank], size));
        if (rank == 0 || handicap < worst || (handicap == worst && cost < least))
            chosen = rank, worst = handicap, least = cost;
    }
    fetch->loads[chosen] += size;
    return chosen;
}

void fetch_show(struct fetch *fetch, size_t slot, const char *what, uint64_t done)
{
    const struct fetch_settings *settings = fetch->settings;
    if (fetch->rank == 0 && settings->progress && fetch->totals[slot] && done + 1 != fetch->shown[slot])
        settings->progress(settings->context, what, done, fetch->totals[slot]);
    fetch->shown[slot] = done + 1;
}

typedef bool array_visitor(void *context, const yoke_array *array);

static bool visit_parts(const struct subgraph *parts, size_t count, array_visitor *visit, void *context)
{
    for (const struct subgraph *part = parts; part < parts + count; part++)
        for (size_t i = 0; i < part->count; i++)
            if (part->arrays[i] != part->input && !visit(context, part->arrays[i]))
                return false;
    return true;
}

/* A draft model has files of its own, which only rank 0 reads. */
static bool visit_rank_shard(const struct fetch_settings *settings, array_visitor *visit, void *context)
{
    const struct rank_shard *shard = settings->rank_shard;
    return visit_parts(shard->parts, settings->model->speculator.draft_model ? PART_DRAFT_LAYERS : PARTS,
                       visit, context) &&
           visit_parts(shard->tower, TOWER_PARTS, visit, context);
}

/* A draft head's arrays are known by their files. */
static bool is_of_store(const struct store *store, const struct vector *vector, const struct weight *weight)
{
    weight = weight && weight->whole ? weight->whole : weight;
    const struct tensor *tensor = vector                           ? vector->tensor
                                  : weight && weight->source_count ? weight->sources->codes
                                                                   : NULL;
    const struct shard *shard = tensor ? tensor->shard : NULL;
    return shard ? shard->number < store->count && shard == &store->shards[shard->number]
                 : store->kind == STORE_MODEL;
}

static bool want_array(void *context, const yoke_array *array)
{
    struct fetch *fetch = context;
    const struct vector *vector = array->operation == OP_VECTOR ? array->vector : NULL;
    bool adapted = vector ? vector->substitute != NULL : array->weight && array->weight->adapted;
    if (adapted ? fetch->store->kind != STORE_ADAPTER : !is_of_store(fetch->store, vector, array->weight))
        return true;
    if (array->operation == OP_NGRAM_LOOKUP)
        return ngram_lookup_want(&array->lookup, &fetch->needs);
    if (!vector)
        return !array->weight || weight_want(array->weight, &fetch->needs);
    const struct tensor *tensor = adapted ? vector->substitute : vector->tensor;
    return tensor_want(tensor, 0, tensor->size, &fetch->needs);
}

static bool verify_shard(void *store, size_t item, size_t thread)
{
    (void)thread;
    shard_verify(&((struct store *)store)->shards[item]);
    return true;
}

static void measure_disk(const char *folder, struct standing *standing)
{
    struct stat status;
    struct statvfs disk;
    bool measured = folder && stat(folder, &status) == 0 && statvfs(folder, &disk) == 0 && disk.f_blocks > 0;
    standing->disk = measured ? (uint64_t)status.st_dev : 0;
    standing->room = measured ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
}

static bool list_needs(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    struct store *store = fetch->store;
    return visit_rank_shard(fetch->settings, want_array, fetch) && regions_tidy(&fetch->needs) &&
           (!fetch->settings->verifies || (store_find_missing(store, &fetch->needs, &fetch->missing) &&
                                           io_pool_try(store->count, verify_shard, store)));
}

static bool take_stock(void *context, struct buffer *result)
{
    struct fetch *fetch = context;
    struct store *store = fetch->store;
    struct byte_regions *missing = &fetch->missing;
    missing->count = 0;
    if (!store_scan(store) || !store_find_missing(store, &fetch->needs, missing))
        return false;
    struct standing standing = {
        .fetch_stats = {.needed = regions_size(fetch->needs.items, fetch->needs.count),
                        .added = regions_size(missing->items, missing->count)},
        .offline = store->offline};
    for (size_t i = 0; i < store->count; i++)
        standing.doubtful |= shard_in_doubt(&store->shards[i]);
    measure_disk(store->folder, &standing);
    return buffer_append(result, &standing, sizeof standing) &&
           buffer_append(result, missing->items, missing->count * sizeof *missing->items);
}

/* Gives each weight that is quantised by its largest magnitude a place for that, all in one array. */
static _Atomic uint32_t *place_magnitudes(struct checkpoint *checkpoint, size_t *count)
{
    *count = 0;
    for (const struct weight *weight = checkpoint->weights; weight; weight = weight->next)
        *count += weight_is_measured(weight) ? weight_matrices(weight) : 0;
    _Atomic uint32_t *all = arena_allocate(&checkpoint->arena, *count, sizeof *all), *next = all;
    for (struct weight *weight = checkpoint->weights; all && weight; weight = weight->next)
        if (weight_is_measured(weight)) {
            weight->largest = next;
            next += weight_matrices(weight);
        }
    return all;
}

static bool measure_array(void *pool, const yoke_array *array)
{
    return !array->weight || !weight_is_measured(array->weight) || weight_measure(array->weight, pool);
}

/* No rank of a tensor-parallel group has a whole matrix to measure, but together their slices are all of it.
 */
static bool measure_slices(void *context, struct buffer *result)
{
    const struct fetch_settings *settings = ((struct fetch *)context)->settings;
    size_t count;
    _Atomic uint32_t *largest = place_magnitudes(&settings->model->checkpoint, &count);
    struct pool *pool = largest ? pool_create(settings->threads) : NULL;
    bool ok = pool && visit_rank_shard(settings, measure_array, pool);
    pool_free(pool);
    for (size_t i = 0; ok && i < count; i++)
        ok = buffer_append(result, &(uint32_t){largest[i]}, sizeof(uint32_t));
    return ok;
}

static bool agree_on_magnitudes(void *context, struct buffer *result)
{
    (void)result;
    struct fetch *fetch = context;
    for (size_t rank = 0; rank < fetch->ranks; rank++) {
        const struct buffer *theirs = &fetch->round.results[rank];
        if (theirs->size != fetch->round.results[fetch->rank].size)
            return failure("rank %zu quantises other matrices", rank);
        const uint32_t *next = (const void *)theirs->data;
        for (struct weight *weight = fetch->settings->model->checkpoint.weights; weight;
             weight = weight->next)
            for (size_t i = 0; weight->largest && i < weight_matrices(weight); i++)
                weight->largest[i] = (uint32_t)larger(weight->largest[i], *next++);
    }
    return true;
}

static bool must_measure(const struct fetch *fetch)
{
    const struct weight *weight = fetch->settings->model->checkpoint.weights;
    while (weight && !weight_is_measured(weight))
        weight = weight->next;
    return weight && fetch->store->kind == STORE_MODEL && fetch->settings->tp_size > 1 && !fetch->pulling;
}

static bool conclude(void *context, struct buffer *result)
{
    struct fetch *fetch = context;
    struct fetch_stats fetch_stats = fetch->standings[fetch->rank].fetch_stats;
    fetch_stats.added += fetch->from_peers;
    fetch_stats.downloaded = fetch->remote.downloaded;
    return store_record(fetch->store, true) && buffer_append(result, &fetch_stats, sizeof fetch_stats);
}

static void copy_results(const struct fetch *fetch, void *items, size_t size)
{
    for (size_t rank = 0; rank < fetch->ranks; rank++)
        if (fetch->round.results[rank].size >= size)
            memcpy((char *)items + rank * size, fetch->round.results[rank].data, size);
}

static bool find_standings(struct fetch *fetch, bool *lacking, bool *doubtful)
{
    if (!phase_run(&fetch->round, take_stock))
        return false;
    copy_results(fetch, fetch->standings, sizeof *fetch->standings);
    *lacking = *doubtful = false;
    for (size_t rank = 0; rank < fetch->ranks; rank++) {
        *lacking |= fetch->standings[rank].fetch_stats.added > 0;
        *doubtful |= fetch->standings[rank].doubtful > 0;
    }
    return true;
}

static bool run_rounds(struct fetch *fetch)
{
    struct fetch_phase *round = &fetch->round;
    bool lacking, doubtful;
    if (!phase_run(round, list_needs) || !find_standings(fetch, &lacking, &doubtful))
        return false;
    if (lacking && fetch->store->commit &&
        !(peer_fetch_run(fetch) && find_standings(fetch, &lacking, &doubtful)))
        return false;
    return (!lacking || delivery_run(fetch)) &&
           (!(lacking || doubtful) || !fetch->store->commit || audit_run(fetch)) &&
           (!must_measure(fetch) ||
            (phase_run(round, measure_slices) && phase_run(round, agree_on_magnitudes))) &&
           phase_run(round, conclude);
}

static bool fetch_store(const struct fetch_settings *settings, struct store *store,
                        struct fetch_stats *fetches)
{
    struct fetch fetch = {.settings = settings,
                          .store = store,
                          .round = {.group = settings->job, .store = store, .context = &fetch},
                          .remote = {.store = store, .cancelled = &fetch.round.stopped},
                          .rank = yoke_group_rank(settings->job),
                          .ranks = yoke_group_size(settings->job),
                          .pulling = settings->pulling};
    bool ok = run_rounds(&fetch);
    if (ok)
        copy_results(&fetch, fetches, sizeof *fetches);
    fetch_phase_free(&fetch.round);
    remote_close(&fetch.remote);
    free(fetch.needs.items);
    free(fetch.missing.items);
    free(fetch.all.items);
    free(fetch.ranges.items);
    for (struct desk *desk = fetch.desks; desk < fetch.desks + IO_POOL_THREADS; desk++) {
        buffer_free(&desk->bytes);
        buffer_free(&desk->message);
        buffer_free(&desk->answer);
    }
    return ok;
}

bool fetch_run(const struct fetch_settings *settings, struct fetch_stats *fetches)
{
    size_t ranks = yoke_group_size(settings->job);
    bool ok = true;
    memset(fetches, 0, ranks * sizeof *fetches);
    for (size_t kind = STORE_KINDS; ok && kind-- > 0;) { /* the model's ends by measuring all weights */
        struct store *store = model_store(settings->model, kind);
        struct fetch_stats more[GROUP_MOST_RANKS] = {0};
        ok = !store || fetch_store(settings, store, more);
        for (size_t rank = 0; rank < ranks; rank++) {
            fetches[rank].needed += more[rank].needed;
            fetches[rank].added += more[rank].added;
            fetches[rank].downloaded += more[rank].downloaded;
        }
    }
    system_trim_heap(); /* it would keep the messages' buffers, and the weights are about to need the room */
    return ok;
}
