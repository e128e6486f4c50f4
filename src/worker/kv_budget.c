#include "worker/kv_budget.h"

#include "base/memory.h"

/* Four million tokens. Evicting looks at every node. */
enum { MOST_NODES = 1 << 16 };

static struct capacity plus(struct capacity base, size_t times, struct capacity unit)
{
    base.slots += times * unit.slots;
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++)
        base.pages[cache_group] += times * unit.pages[cache_group];
    return base;
}

/* What a sequence takes however long it is. */
static struct capacity of_sequence(const struct kv_request *kv_request, const struct cache_spec *cache_spec,
                                   size_t context)
{
    return (struct capacity){
        .slots = 1, .pages[CACHE_GROUP_WINDOW] = window_pages(cache_spec->window, kv_request->rows, context)};
}

struct capacity budget_least(const struct kv_request *kv_request, const struct cache_spec *cache_spec,
                             size_t context)
{
    return plus((struct capacity){kv_request->rows, .pages[CACHE_GROUP_FULL] = cache_spec->sees_all},
                kv_request->elastic ? 1 : kv_request->sequences,
                of_sequence(kv_request, cache_spec, context));
}

/* How often `unit` fits into one of so many `parts` of what every room has beside `base`. */
static size_t fitting(const struct kv_memory *kv_memories, size_t ranks, struct capacity base,
                      struct capacity unit, size_t parts)
{
    size_t most = SIZE_MAX;
    for (const struct kv_memory *kv_memory = kv_memories; kv_memory < kv_memories + ranks; kv_memory++) {
        size_t left = kv_memory->bytes - smaller(cache_bytes(&kv_memory->footprint, &base), kv_memory->bytes),
               each = cache_bytes(&kv_memory->footprint, &unit);
        most = each ? smaller(most, left / parts / each) : most;
    }
    return most;
}

static size_t on_all_ranks(const struct kv_memory *kv_memories, size_t ranks, struct capacity unit)
{
    size_t bytes = 0;
    for (size_t rank = 0; rank < ranks; rank++)
        bytes += cache_bytes(&kv_memories[rank].footprint, &unit);
    return bytes;
}

/* Further sequences get at most half of the room, draft tokens an eighth of the rest, the prefixes' extras a
 * quarter of what then remains, and pages all that is left. Where a model needs no such pages, the extras get
 * it all. */
struct kv_budget budget_make(const struct kv_request *kv_request, const struct cache_spec *cache_spec,
                             size_t context, const struct kv_memory *kv_memories, size_t ranks)
{
    const struct capacity sequence = of_sequence(kv_request, cache_spec, context),
                          page = {.pages[CACHE_GROUP_FULL] = cache_spec->sees_all},
                          extra = {.slots = cache_spec->recurrent,
                                   .pages[CACHE_GROUP_WINDOW] = cache_spec->window > 0};
    struct capacity capacity = budget_least(kv_request, cache_spec, context);
    size_t more =
        smaller(kv_request->sequences - capacity.slots, fitting(kv_memories, ranks, capacity, sequence, 2));
    capacity = plus(capacity, more, sequence);
    struct kv_budget budget = {.sequences = capacity.slots};

    const struct capacity state = {.slots = cache_spec->recurrent},
                          promised = plus(capacity, divide_up(kv_request->context, PAGE_TOKENS), page);
    capacity =
        plus(capacity, smaller(kv_request->drafts, fitting(kv_memories, ranks, promised, state, 8)), state);

    size_t page_bytes = on_all_ranks(kv_memories, ranks, page),
           extra_bytes = on_all_ranks(kv_memories, ranks, extra);
    size_t extras = 0, allowed = kv_request->prefix_bytes;
    if (extra_bytes) {
        extras = smaller(fitting(kv_memories, ranks, capacity, extra, page_bytes ? 4 : 1), MOST_NODES);
        extras = smaller(extras, allowed / (extra_bytes + smaller(extra_bytes, 4 * page_bytes)));
    }
    size_t nodes =
        page_bytes ? smaller((allowed - extras * extra_bytes) / page_bytes, MOST_NODES) : MOST_NODES;
    budget.kept[CACHE_GROUP_FULL] = !allowed || (extra_bytes && !extras) ? 0 : nodes;
    budget.kept[CACHE_GROUP_WINDOW] = extras * extra.pages[CACHE_GROUP_WINDOW];
    budget.kept[POOL_SLOTS] = extras * extra.slots;
    capacity = plus(capacity, extras, extra);

    size_t wanted = budget.sequences * divide_up(context, PAGE_TOKENS) + budget.kept[CACHE_GROUP_FULL];
    budget.capacity =
        plus(capacity, smaller(wanted - 1, fitting(kv_memories, ranks, capacity, page, 1)), page);
    budget.context = cache_spec->sees_all
                         ? smaller(context, budget.capacity.pages[CACHE_GROUP_FULL] * PAGE_TOKENS)
                         : context;
    return budget;
}
