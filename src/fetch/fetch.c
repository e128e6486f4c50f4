#include "fetch/fetch.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "base/system.h"
#include "fetch/internal.h"

/* Sparing the links a byte is worth this many of imbalance between the ranks' downloads. */
enum { LOCALITY = 8 };

bool supply_gather(struct supply *supply, size_t skipped)
{
    supply->all.count = 0;
    for (size_t rank = 0; rank < supply->ranks; rank++) {
        const struct buffer *result = &supply->round.results[rank];
        for (size_t offset = skipped; offset + sizeof(struct byte_region) <= result->size;
             offset += sizeof(struct byte_region)) {
            struct byte_region patch;
            memcpy(&patch, result->data + offset, sizeof patch);
            patch.tag = rank;
            if (!store_check(supply->store, &patch, 1) || !patches_add(&supply->all, &patch))
                return false;
        }
    }
    return true;
}

char *supply_scratch(struct supply *supply, size_t thread, size_t size)
{
    buffer_truncate(&supply->desks[thread].bytes, 0);
    return buffer_extend(&supply->desks[thread].bytes, size);
}

const char *supply_ask(struct supply *supply, size_t thread, size_t rank, const struct byte_regions *parts)
{
    struct desk *desk = &supply->desks[thread];
    struct weight_message reply,
        request = {
            .kind = PARCEL_ASK_BYTES, .thread = thread, .patches = parts->items, .count = parts->count};
    bool ok = write_parcel(&desk->message, &request) &&
              round_call(&supply->round, (int)rank, &desk->message, &desk->answer, &reply) &&
              (reply.size == patches_size(parts->items, parts->count) ||
               failure("rank %zu sent other bytes than were asked for", rank));
    return ok ? reply.data : NULL;
}

/* Ranks on one disk fill it together. */
bool supply_check_room(const struct supply *supply)
{
    const struct standing *own = &supply->standings[supply->rank];
    const yoke_group *job = supply->settings->job;
    uint64_t needed = 0;
    for (size_t rank = 0; rank < supply->ranks; rank++)
        if (supply->standings[rank].disk == own->disk &&
            strcmp(group_host(job, (int)rank), group_host(job, (int)supply->rank)) == 0)
            needed += supply->standings[rank].haul.added;
    needed += needed / 256; /* for checksums and tables */
    return own->haul.added == 0 || needed <= own->room ||
           failure(
               "the slices of %s need %.3g GB more, but the disk of %s has %.3g GB free; make room, or set "
               "YOKE_CACHE to another disk",
               supply->store->name, (double)needed / 1e9, supply->store->folder, (double)own->room / 1e9);
}

bool supply_leader_has(const struct supply *supply, size_t shard)
{
    return supply->rank == 0 ? supply->store->shards[shard].whole : supply->store->shards[shard].streamed;
}

size_t supply_assign(struct supply *supply, const struct byte_range *stretch)
{
    if (supply_leader_has(supply, stretch->shard))
        return 0;
    uint64_t own[GROUP_MOST_RANKS] = {0}, size = extent_size(stretch->extent), least = UINT64_MAX;
    for (size_t i = stretch->first; i < stretch->end; i++) {
        struct byte_region parts[CLIPPED_PARTS];
        const struct byte_region *patch = &supply->all.items[i];
        own[patch->tag] += patches_size(parts, patch_clip(patch, stretch->extent, parts));
    }
    /* Of the ranks that may ask the hub, one that has a part in it, or else any. */
    size_t chosen = 0, worst = 0;
    for (size_t rank = 0; rank < supply->ranks; rank++) {
        size_t handicap = 2 * (supply->standings[rank].offline != 0) + (own[rank] == 0);
        uint64_t cost = supply->loads[rank] + LOCALITY * (size - smaller(own[rank], size));
        if (rank == 0 || handicap < worst || (handicap == worst && cost < least))
            chosen = rank, worst = handicap, least = cost;
    }
    supply->loads[chosen] += size;
    return chosen;
}

void supply_show(struct supply *supply, size_t slot, const char *what, uint64_t done)
{
    const struct supply_settings *settings = supply->settings;
    if (supply->rank == 0 && settings->progress && supply->totals[slot] && done + 1 != supply->shown[slot])
        settings->progress(settings->context, what, done, supply->totals[slot]);
    supply->shown[slot] = done + 1;
}

typedef bool array_visitor(void *context, const yoke_array *array);

/* A draft has files of its own. */
static bool visit_portion(const struct supply_settings *settings, array_visitor *visit, void *context)
{
    const struct subgraph *parts = settings->portion->parts;
    for (const struct subgraph *part = parts;
         part < parts + (settings->model->guesser.draft ? PART_GUESS_LAYERS : PARTS); part++)
        for (size_t i = 0; i < part->count; i++)
            if (part->arrays[i] != part->input && !visit(context, part->arrays[i]))
                return false;
    return true;
}

static bool want_array(void *context, const yoke_array *array)
{
    struct supply *supply = context;
    const struct vector *vector = array->operation == OP_VECTOR ? array->vector : NULL;
    bool adapted = vector ? vector->substitute != NULL : array->weight && array->weight->adapted;
    if (supply->store->kind != (adapted ? STORE_ADAPTER : STORE_MODEL))
        return true;
    if (!vector)
        return !array->weight || weight_want(array->weight, &supply->needs);
    const struct tensor *tensor = adapted ? vector->substitute : vector->tensor;
    return tensor_want(tensor, 0, tensor->size, &supply->needs);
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
    struct supply *supply = context;
    struct store *store = supply->store;
    return visit_portion(supply->settings, want_array, supply) && patches_tidy(&supply->needs) &&
           (!supply->pulling || (store_find_missing(store, &supply->needs, &supply->missing) &&
                                 crew_try(store->count, verify_shard, store)));
}

static bool take_stock(void *context, struct buffer *result)
{
    struct supply *supply = context;
    struct store *store = supply->store;
    struct byte_regions *missing = &supply->missing;
    missing->count = 0;
    if (!store_scan(store) || !store_find_missing(store, &supply->needs, missing))
        return false;
    struct standing standing = {.haul = {.needed = patches_size(supply->needs.items, supply->needs.count),
                                         .added = patches_size(missing->items, missing->count)},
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

/* No rank of a tensor split has a whole matrix to measure, but together their slices are all of it. */
static bool measure_slices(void *context, struct buffer *result)
{
    const struct supply_settings *settings = ((struct supply *)context)->settings;
    size_t count;
    _Atomic uint32_t *largest = place_magnitudes(&settings->model->checkpoint, &count);
    struct pool *pool = largest ? pool_create(settings->threads) : NULL;
    bool ok = pool && visit_portion(settings, measure_array, pool);
    pool_free(pool);
    for (size_t i = 0; ok && i < count; i++)
        ok = buffer_append(result, &(uint32_t){largest[i]}, sizeof(uint32_t));
    return ok;
}

static bool agree_on_magnitudes(void *context, struct buffer *result)
{
    (void)result;
    struct supply *supply = context;
    for (size_t rank = 0; rank < supply->ranks; rank++) {
        const struct buffer *theirs = &supply->round.results[rank];
        if (theirs->size != supply->round.results[supply->rank].size)
            return failure("rank %zu quantises other matrices", rank);
        const uint32_t *next = (const void *)theirs->data;
        for (struct weight *weight = supply->settings->model->checkpoint.weights; weight;
             weight = weight->next)
            for (size_t i = 0; weight->largest && i < weight_matrices(weight); i++)
                weight->largest[i] = (uint32_t)larger(weight->largest[i], *next++);
    }
    return true;
}

static bool must_measure(const struct supply *supply)
{
    const struct weight *weight = supply->settings->model->checkpoint.weights;
    while (weight && !weight_is_measured(weight))
        weight = weight->next;
    return weight && supply->store->kind == STORE_MODEL && supply->settings->tp_size > 1 && !supply->pulling;
}

static bool conclude(void *context, struct buffer *result)
{
    struct supply *supply = context;
    struct haul haul = supply->standings[supply->rank].haul;
    haul.added += supply->from_peers;
    haul.downloaded = supply->upstream.downloaded;
    return store_record(supply->store, true) && buffer_append(result, &haul, sizeof haul);
}

static void copy_results(const struct supply *supply, void *items, size_t size)
{
    for (size_t rank = 0; rank < supply->ranks; rank++)
        if (supply->round.results[rank].size >= size)
            memcpy((char *)items + rank * size, supply->round.results[rank].data, size);
}

static bool find_standings(struct supply *supply, bool *lacking, bool *doubtful)
{
    if (!round_run(&supply->round, take_stock))
        return false;
    copy_results(supply, supply->standings, sizeof *supply->standings);
    *lacking = *doubtful = false;
    for (size_t rank = 0; rank < supply->ranks; rank++) {
        *lacking |= supply->standings[rank].haul.added > 0;
        *doubtful |= supply->standings[rank].doubtful > 0;
    }
    return true;
}

static bool run_rounds(struct supply *supply)
{
    struct fetch_phase *round = &supply->round;
    bool lacking, doubtful;
    if (!round_run(round, list_needs) || !find_standings(supply, &lacking, &doubtful))
        return false;
    if (lacking && supply->store->commit &&
        !(peer_fetch_run(supply) && find_standings(supply, &lacking, &doubtful)))
        return false;
    return (!lacking || delivery_run(supply)) &&
           (!(lacking || doubtful) || !supply->store->commit || audit_run(supply)) &&
           (!must_measure(supply) ||
            (round_run(round, measure_slices) && round_run(round, agree_on_magnitudes))) &&
           round_run(round, conclude);
}

static bool supply_store(const struct supply_settings *settings, struct store *store, struct haul *hauls)
{
    struct supply supply = {.settings = settings,
                            .store = store,
                            .round = {.group = settings->job, .store = store, .context = &supply},
                            .upstream = {.store = store, .cancelled = &supply.round.stopped},
                            .rank = yoke_group_rank(settings->job),
                            .ranks = yoke_group_size(settings->job),
                            .pulling = settings->pulling};
    bool ok = run_rounds(&supply);
    if (ok)
        copy_results(&supply, hauls, sizeof *hauls);
    round_free(&supply.round);
    upstream_close(&supply.upstream);
    free(supply.needs.items);
    free(supply.missing.items);
    free(supply.all.items);
    free(supply.stretches.items);
    for (struct desk *desk = supply.desks; desk < supply.desks + CREW_THREADS; desk++) {
        buffer_free(&desk->bytes);
        buffer_free(&desk->message);
        buffer_free(&desk->answer);
    }
    return ok;
}

bool supply_run(const struct supply_settings *settings, struct haul *hauls)
{
    size_t ranks = yoke_group_size(settings->job);
    bool ok = true;
    memset(hauls, 0, ranks * sizeof *hauls);
    for (size_t kind = STORE_KINDS; ok && kind-- > 0;) { /* the model's ends by measuring all weights */
        struct store *store = model_store(settings->model, kind);
        struct haul more[GROUP_MOST_RANKS] = {0};
        ok = !store || supply_store(settings, store, more);
        for (size_t rank = 0; rank < ranks; rank++) {
            hauls[rank].needed += more[rank].needed;
            hauls[rank].added += more[rank].added;
            hauls[rank].downloaded += more[rank].downloaded;
        }
    }
    system_trim_heap(); /* it would keep the messages' buffers, and the weights are about to need the room */
    return ok;
}
