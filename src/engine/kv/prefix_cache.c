#include "engine/kv/prefix_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct prefix {
    struct prefix *parent, *children, *sibling;
    size_t index;             /* of its page in a sequence */
    uint64_t used, treasured; /* on the tree's clock; the second is 0 but for a landmark */
    bool has[POOLS];
    uint32_t pages[POOLS];
    int32_t tokens[PAGE_TOKENS];
};

static struct prefix **children_of(struct prefixes *prefixes, struct prefix *parent)
{
    return parent ? &parent->children : &prefixes->roots;
}

/* Visits a node before its children. */
static struct prefix *next_node(const struct prefix *node)
{
    if (node->children)
        return node->children;
    while (node && !node->sibling)
        node = node->parent;
    return node ? node->sibling : NULL;
}

static void give_up(struct prefixes *prefixes, struct prefix *node, size_t pool)
{
    if (!node->has[pool])
        return;
    page_drop(&prefixes->pools[pool], node->pages[pool]);
    node->has[pool] = false;
    prefixes->held[pool] -= pool != REACH_ALL;
}

/* Returns its parent. */
static struct prefix *evict(struct prefixes *prefixes, struct prefix *leaf)
{
    struct prefix *parent = leaf->parent, **link = children_of(prefixes, parent);
    while (*link != leaf)
        link = &(*link)->sibling;
    *link = leaf->sibling;
    for (size_t pool = 0; pool < POOLS; pool++)
        give_up(prefixes, leaf, pool);
    prefixes->held[REACH_ALL]--;
    prefixes->leaves -= !parent || parent->children;
    free(leaf);
    return parent;
}

/* Evicting a page that a sequence still holds would free nothing. */
static uint64_t leaf_worth(const struct prefixes *prefixes, const struct prefix *leaf)
{
    bool busy = leaf->has[REACH_ALL] && prefixes->pools[REACH_ALL].holders[leaf->pages[REACH_ALL]] > 1;
    return leaf->used + (busy ? prefixes->clock : 0);
}

static struct prefix *stalest_leaf(const struct prefixes *prefixes, const struct prefix *except)
{
    struct prefix *stalest = NULL;
    for (struct prefix *node = prefixes->roots; node; node = next_node(node))
        if (!node->children && node != except &&
            (!stalest || leaf_worth(prefixes, node) < leaf_worth(prefixes, stalest)))
            stalest = node;
    return stalest;
}

void prefixes_prune(struct prefixes *prefixes, size_t leaves)
{
    while (prefixes->leaves > leaves)
        for (struct prefix *node = stalest_leaf(prefixes, NULL); node && !node->children;)
            node = evict(prefixes, node);
}

void prefixes_spare(struct prefixes *prefixes, size_t pages)
{
    while (prefixes->roots && pages_left(&prefixes->pools[REACH_ALL]) < pages)
        evict(prefixes, stalest_leaf(prefixes, NULL));
}

/* Among equals, snapshots thin out evenly along a prefix, while a window is of use only as a whole. */
static bool stays_longer(const struct prefix *a, const struct prefix *b, size_t pool)
{
    uint64_t time = a->treasured ? a->treasured : a->used, other = b->treasured ? b->treasured : b->used;
    if (time != other)
        return time > other;
    if (pool == POOL_SLOTS)
        return __builtin_ctzll(a->index + 1) > __builtin_ctzll(b->index + 1);
    return a->index > b->index;
}

/* Landmarks go only while they hold most of the room, so that old ones leave some for new prefixes. */
static void shed_extra(struct prefixes *prefixes, size_t pool)
{
    struct prefix *least[2] = {0};
    size_t landmarks = 0;
    for (struct prefix *node = prefixes->roots; node; node = next_node(node)) {
        struct prefix **kind = &least[node->treasured != 0];
        if (!node->has[pool])
            continue;
        landmarks += node->treasured != 0;
        if (!*kind || stays_longer(*kind, node, pool))
            *kind = node;
    }
    struct prefix *loser =
        least[0] && landmarks <= prefixes->most[pool] - prefixes->most[pool] / 4 ? least[0] : least[1];
    if (loser)
        give_up(prefixes, loser, pool);
}

uint32_t prefixes_take_slot(struct prefixes *prefixes)
{
    struct page_pool *pool = &prefixes->pools[POOL_SLOTS];
    if (pages_left(pool) == 0)
        shed_extra(prefixes, POOL_SLOTS);
    return pages_left(pool) ? page_take(pool) : 0;
}

static void keep_extra(struct prefixes *prefixes, struct prefix *node, size_t pool, uint32_t page)
{
    if (node->has[pool] || prefixes->most[pool] == 0)
        return;
    if (prefixes->held[pool] == prefixes->most[pool])
        shed_extra(prefixes, pool);
    node->pages[pool] = page_share(&prefixes->pools[pool], page);
    node->has[pool] = true;
    prefixes->held[pool]++;
}

/* The child with the page of `tokens` that follows `parent`, which is NULL at the start. */
static struct prefix *follow(struct prefixes *prefixes, struct prefix *parent, const int32_t *tokens)
{
    struct prefix *node = *children_of(prefixes, parent);
    tokens += parent ? (parent->index + 1) * PAGE_TOKENS : 0;
    while (node && memcmp(node->tokens, tokens, sizeof node->tokens) != 0)
        node = node->sibling;
    if (node)
        node->used = prefixes->clock;
    return node;
}

/* The first page that sliding layers need, to go on from the end of a node. */
static size_t window_first(const struct prefixes *prefixes, const struct prefix *node)
{
    size_t window = prefixes->keeping.window;
    return window ? window_start((node->index + 1) * PAGE_TOKENS, window) / PAGE_TOKENS : node->index + 1;
}

static void treasure(const struct prefixes *prefixes, struct prefix *node)
{
    for (size_t first = smaller(window_first(prefixes, node), node->index); node && node->index >= first;
         node = node->parent)
        node->treasured = prefixes->clock;
}

static struct prefix *sprout(struct prefixes *prefixes, struct prefix *parent, struct cached_sequence cached)
{
    if (prefixes->held[REACH_ALL] == prefixes->most[REACH_ALL]) {
        struct prefix *stalest = stalest_leaf(prefixes, parent);
        if (!stalest)
            return NULL;
        evict(prefixes, stalest);
    }
    struct prefix *node = allocate(1, sizeof *node), **siblings = children_of(prefixes, parent);
    if (!node)
        return NULL;
    *node = (struct prefix){parent, .sibling = *siblings, .index = parent ? parent->index + 1 : 0,
                            .used = prefixes->clock, .has[REACH_ALL] = prefixes->keeping.sees_all};
    memcpy(node->tokens, cached.tokens + node->index * PAGE_TOKENS, sizeof node->tokens);
    if (node->has[REACH_ALL])
        node->pages[REACH_ALL] =
            page_share(&prefixes->pools[REACH_ALL], cached.lists[REACH_ALL].pages[node->index]);
    if (parent && node->sibling)
        treasure(prefixes, parent);
    prefixes->leaves += !parent || node->sibling;
    prefixes->held[REACH_ALL]++;
    return *siblings = node;
}

void prefixes_add(struct prefixes *prefixes, struct cached_sequence cached, const struct page_table *snapshots,
                  bool landmark)
{
    const struct page_list *window = &cached.lists[REACH_WINDOW];
    struct prefix *node = NULL;
    prefixes->clock++;
    for (size_t i = 0; i < cached.count / PAGE_TOKENS; i++) {
        struct prefix *known = follow(prefixes, node, cached.tokens);
        if (!(node = known ? known : sprout(prefixes, node, cached)))
            return;
        if (i - window->first < window->count)
            keep_extra(prefixes, node, REACH_WINDOW, window->pages[i - window->first]);
        if (i - snapshots->first < snapshots->count && snapshots->pages[i - snapshots->first])
            keep_extra(prefixes, node, POOL_SLOTS, snapshots->pages[i - snapshots->first]);
    }
    if (node && landmark)
        treasure(prefixes, node);
}

/* The furthest node of these tokens that has all that it takes to go on. */
static struct prefix *find(struct prefixes *prefixes, struct cached_sequence wanted)
{
    struct prefix *node = NULL, *best = NULL;
    size_t unbroken = 0; /* every node from this index on has its window's page */
    prefixes->clock++;
    for (size_t i = 0; i < wanted.count / PAGE_TOKENS && (node = follow(prefixes, node, wanted.tokens));
         i++) {
        unbroken = node->has[REACH_WINDOW] ? unbroken : i + 1;
        if (unbroken <= window_first(prefixes, node) &&
            (node->has[POOL_SLOTS] || !prefixes->keeping.recurrent))
            best = node;
    }
    return best;
}

static bool share_pages(struct prefixes *prefixes, const struct prefix *node, enum reach reach, size_t first,
                        struct page_list *list)
{
    size_t count = node->index + 1 - first;
    if (!reserve(&list->pages, &list->capacity, count, sizeof *list->pages))
        return false;
    pages_drop(&prefixes->pools[reach], list);
    list->first = first;
    list->count = count;
    for (; count-- > 0; node = node->parent)
        list->pages[count] = page_share(&prefixes->pools[reach], node->pages[reach]);
    return true;
}

bool prefixes_resume(struct prefixes *prefixes, struct cached_sequence wanted, size_t *position, uint32_t *snapshot)
{
    const struct cache_spec *keeping = &prefixes->keeping;
    struct prefix *node = find(prefixes, wanted);
    if (!node || (node->index + 1) * PAGE_TOKENS <= *position)
        return true;
    if ((keeping->sees_all && !share_pages(prefixes, node, REACH_ALL, 0, &wanted.lists[REACH_ALL])) ||
        (keeping->window && !share_pages(prefixes, node, REACH_WINDOW, window_first(prefixes, node),
                                         &wanted.lists[REACH_WINDOW])))
        return false;
    treasure(prefixes, node);
    *position = (node->index + 1) * PAGE_TOKENS;
    if (keeping->recurrent)
        *snapshot = page_share(&prefixes->pools[POOL_SLOTS], node->pages[POOL_SLOTS]);
    return true;
}
