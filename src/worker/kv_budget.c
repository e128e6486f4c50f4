#include "worker/kv_budget.h"

#include "base/memory.h"

/* Four million tokens. Evicting looks at every node. */
enum { MOST_NODES = 1 << 16 };

static struct capacity plus(struct capacity base, size_t times, struct capacity unit)
{
    base.slots += times * unit.slots;
    for (size_t reach = 0; reach < REACHES; reach++)
        base.pages[reach] += times * unit.pages[reach];
    return base;
}

/* What a sequence takes however long it is. */
static struct capacity of_sequence(const struct kv_request *demand, const struct cache_spec *keeping, size_t context)
{
    return (struct capacity){.slots = 1,
                             .pages[REACH_WINDOW] = window_pages(keeping->window, demand->rows, context)};
}

struct capacity budget_least(const struct kv_request *demand, const struct cache_spec *keeping, size_t context)
{
    return plus((struct capacity){demand->rows, .pages[REACH_ALL] = keeping->sees_all},
                demand->elastic ? 1 : demand->sequences, of_sequence(demand, keeping, context));
}

/* How often `unit` fits into one of so many `parts` of what every room has beside `base`. */
static size_t fitting(const struct kv_memory *rooms, size_t ranks, struct capacity base, struct capacity unit,
                      size_t parts)
{
    size_t most = SIZE_MAX;
    for (const struct kv_memory *room = rooms; room < rooms + ranks; room++) {
        size_t left = room->bytes - smaller(cache_bytes(&room->footprint, &base), room->bytes),
               each = cache_bytes(&room->footprint, &unit);
        most = each ? smaller(most, left / parts / each) : most;
    }
    return most;
}

static size_t on_all_ranks(const struct kv_memory *rooms, size_t ranks, struct capacity unit)
{
    size_t bytes = 0;
    for (size_t rank = 0; rank < ranks; rank++)
        bytes += cache_bytes(&rooms[rank].footprint, &unit);
    return bytes;
}

/* Further sequences get at most half of the room, guesses an eighth of the rest, the prefixes' extras a
 * quarter of what then remains, and pages all that is left. Where a model needs no such pages, the extras get
 * it all. */
struct kv_budget budget_make(const struct kv_request *demand, const struct cache_spec *keeping, size_t context,
                          const struct kv_memory *rooms, size_t ranks)
{
    const struct capacity sequence = of_sequence(demand, keeping, context),
                          page = {.pages[REACH_ALL] = keeping->sees_all},
                          extra = {.slots = keeping->recurrent, .pages[REACH_WINDOW] = keeping->window > 0};
    struct capacity capacity = budget_least(demand, keeping, context);
    size_t more = smaller(demand->sequences - capacity.slots, fitting(rooms, ranks, capacity, sequence, 2));
    capacity = plus(capacity, more, sequence);
    struct kv_budget budget = {.sequences = capacity.slots};

    const struct capacity state = {.slots = keeping->recurrent},
                          promised = plus(capacity, divide_up(demand->context, PAGE_TOKENS), page);
    capacity = plus(capacity, smaller(demand->guesses, fitting(rooms, ranks, promised, state, 8)), state);

    size_t page_bytes = on_all_ranks(rooms, ranks, page), extra_bytes = on_all_ranks(rooms, ranks, extra);
    size_t extras = 0, allowed = demand->prefix_bytes;
    if (extra_bytes) {
        extras = smaller(fitting(rooms, ranks, capacity, extra, page_bytes ? 4 : 1), MOST_NODES);
        extras = smaller(extras, allowed / (extra_bytes + smaller(extra_bytes, 4 * page_bytes)));
    }
    size_t nodes =
        page_bytes ? smaller((allowed - extras * extra_bytes) / page_bytes, MOST_NODES) : MOST_NODES;
    budget.kept[REACH_ALL] = extra_bytes && !extras ? 0 : nodes;
    budget.kept[REACH_WINDOW] = extras * extra.pages[REACH_WINDOW];
    budget.kept[POOL_SLOTS] = extras * extra.slots;
    capacity = plus(capacity, extras, extra);

    size_t wanted = budget.sequences * divide_up(context, PAGE_TOKENS) + budget.kept[REACH_ALL];
    budget.capacity = plus(capacity, smaller(wanted - 1, fitting(rooms, ranks, capacity, page, 1)), page);
    budget.context =
        keeping->sees_all ? smaller(context, budget.capacity.pages[REACH_ALL] * PAGE_TOKENS) : context;
    return budget;
}
