#include "engine/kv/prefix_cache.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { SAVED_EXTRAS_PAGES = 32 };

struct prefix {
    struct prefix *parent, *children, *sibling;
    size_t index;             /* of its page in a sequence */
    uint64_t used, treasured; /* on the tree's clock; the second is 0 but for a landmark */
    uint64_t filled;          /* when it last took a page */
    struct page_digest digest;
    bool has[POOLS], saved[POOLS];
    uint32_t pages[POOLS];
    struct page_key {
        int32_t tokens[PAGE_TOKENS];
        uint8_t images[IMAGE_DIGEST_BYTES];
    } key;
};

static struct page_key key_of(struct cached_sequence cached, size_t page)
{
    struct page_key key = {0};
    size_t first = page * PAGE_TOKENS;
    memcpy(key.tokens, cached.tokens + first, sizeof key.tokens);
    for (size_t i = 0; cached.images && i < cached.images->count; i++) {
        const struct image_span *span = &cached.images->items[i];
        if (span->first >= first + PAGE_TOKENS || span->end <= first)
            continue;
        uint64_t words[1 + IMAGE_DIGEST_BYTES / sizeof(uint64_t)] = {span->first};
        memcpy(words + 1, key.images, sizeof key.images);
        crypto_generichash(key.images, sizeof key.images, (const uint8_t *)words, sizeof words,
                           span->image.digest, sizeof span->image.digest);
    }
    return key;
}

static struct page_digest digest_of(const struct page_digest *before, const struct page_key *key)
{
    struct page_digest digest;
    crypto_generichash(digest.bytes, sizeof digest.bytes, (const uint8_t *)key, sizeof *key,
                       before ? before->bytes : NULL, before ? sizeof before->bytes : 0);
    return digest;
}

void prefix_digests(struct cached_sequence cached, size_t pages, struct page_digest *digests)
{
    for (size_t page = 0; page < pages; page++) {
        const struct page_key key = key_of(cached, page);
        digests[page] = digest_of(page ? &digests[page - 1] : NULL, &key);
    }
}

static struct prefix **children_of(struct prefix_cache *prefix_cache, struct prefix *parent)
{
    return parent ? &parent->children : &prefix_cache->roots;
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

static void give_up(struct prefix_cache *prefix_cache, struct prefix *node, size_t pool)
{
    if (!node->has[pool])
        return;
    page_drop(&prefix_cache->pools[pool], node->pages[pool]);
    node->has[pool] = false;
    prefix_cache->held[pool] -= pool != CACHE_GROUP_FULL;
}

/* Returns its parent. */
static struct prefix *evict(struct prefix_cache *prefix_cache, struct prefix *leaf)
{
    struct prefix *parent = leaf->parent, **link = children_of(prefix_cache, parent);
    while (*link != leaf)
        link = &(*link)->sibling;
    *link = leaf->sibling;
    for (size_t pool = 0; pool < POOLS; pool++)
        give_up(prefix_cache, leaf, pool);
    prefix_cache->held[CACHE_GROUP_FULL]--;
    prefix_cache->leaves -= !parent || parent->children;
    free(leaf);
    return parent;
}

/* Evicting a page that a sequence still holds would free nothing. */
static uint64_t leaf_worth(const struct prefix_cache *prefix_cache, const struct prefix *leaf)
{
    bool busy = leaf->has[CACHE_GROUP_FULL] &&
                prefix_cache->pools[CACHE_GROUP_FULL].holders[leaf->pages[CACHE_GROUP_FULL]] > 1;
    return leaf->used + (busy ? prefix_cache->clock : 0);
}

static struct prefix *stalest_leaf(const struct prefix_cache *prefix_cache, const struct prefix *except)
{
    struct prefix *stalest = NULL;
    for (struct prefix *node = prefix_cache->roots; node; node = next_node(node))
        if (!node->children && node != except &&
            (!stalest || leaf_worth(prefix_cache, node) < leaf_worth(prefix_cache, stalest)))
            stalest = node;
    return stalest;
}

void prefix_cache_prune(struct prefix_cache *prefix_cache, size_t leaves)
{
    while (prefix_cache->leaves > leaves)
        for (struct prefix *node = stalest_leaf(prefix_cache, NULL); node && !node->children;)
            node = evict(prefix_cache, node);
}

void prefix_cache_roll_back(struct prefix_cache *prefix_cache, uint64_t clock)
{
    for (struct prefix *node = prefix_cache->roots; node; node = next_node(node))
        if (node->parent && node->parent->filled > clock)
            node->filled = node->parent->filled;
    for (struct prefix *node = prefix_cache->roots, *next; node; node = next) {
        next = next_node(node);
        while (node && !node->children && node->filled > clock)
            node = evict(prefix_cache, node);
    }
}

void prefix_cache_spare(struct prefix_cache *prefix_cache, size_t pages)
{
    while (prefix_cache->roots && pages_left(&prefix_cache->pools[CACHE_GROUP_FULL]) < pages)
        evict(prefix_cache, stalest_leaf(prefix_cache, NULL));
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
static void shed_extra(struct prefix_cache *prefix_cache, size_t pool)
{
    struct prefix *least[2] = {0};
    size_t landmarks = 0;
    for (struct prefix *node = prefix_cache->roots; node; node = next_node(node)) {
        struct prefix **kind = &least[node->treasured != 0];
        if (!node->has[pool])
            continue;
        landmarks += node->treasured != 0;
        if (!*kind || stays_longer(*kind, node, pool))
            *kind = node;
    }
    struct prefix *loser = least[0] && landmarks <= prefix_cache->most[pool] - prefix_cache->most[pool] / 4
                               ? least[0]
                               : least[1];
    if (loser)
        give_up(prefix_cache, loser, pool);
}

uint32_t prefix_cache_take_slot(struct prefix_cache *prefix_cache)
{
    struct block_pool *pool = &prefix_cache->pools[POOL_SLOTS];
    if (pages_left(pool) == 0)
        shed_extra(prefix_cache, POOL_SLOTS);
    return pages_left(pool) ? page_take(pool) : 0;
}

static void keep_extra(struct prefix_cache *prefix_cache, struct prefix *node, size_t pool, uint32_t page)
{
    if (node->has[pool] || prefix_cache->most[pool] == 0)
        return;
    if (prefix_cache->held[pool] == prefix_cache->most[pool])
        shed_extra(prefix_cache, pool);
    node->pages[pool] = page_share(&prefix_cache->pools[pool], page);
    node->has[pool] = true;
    node->filled = prefix_cache->clock;
    prefix_cache->held[pool]++;
}

/* The child with the sequence's page that follows `parent`, which is NULL at the start. */
static struct prefix *follow(struct prefix_cache *prefix_cache, struct prefix *parent,
                             struct cached_sequence cached)
{
    struct prefix *node = *children_of(prefix_cache, parent);
    const struct page_key key = key_of(cached, parent ? parent->index + 1 : 0);
    while (node && memcmp(&node->key, &key, sizeof key) != 0)
        node = node->sibling;
    if (node)
        node->used = prefix_cache->clock;
    return node;
}

/* The first page that sliding layers need, to go on from the end of a node. */
static size_t window_first(const struct prefix_cache *prefix_cache, const struct prefix *node)
{
    size_t window = prefix_cache->cache_spec.window;
    return window ? window_start((node->index + 1) * PAGE_TOKENS, window) / PAGE_TOKENS : node->index + 1;
}

static void treasure(const struct prefix_cache *prefix_cache, struct prefix *node)
{
    for (size_t first = smaller(window_first(prefix_cache, node), node->index); node && node->index >= first;
         node = node->parent)
        node->treasured = prefix_cache->clock;
}

static struct prefix *sprout(struct prefix_cache *prefix_cache, struct prefix *parent,
                             struct cached_sequence cached)
{
    if (prefix_cache->held[CACHE_GROUP_FULL] == prefix_cache->most[CACHE_GROUP_FULL]) {
        struct prefix *stalest = stalest_leaf(prefix_cache, parent);
        if (!stalest)
            return NULL;
        evict(prefix_cache, stalest);
    }
    struct prefix *node = allocate(1, sizeof *node), **siblings = children_of(prefix_cache, parent);
    if (!node)
        return NULL;
    *node = (struct prefix){parent,
                            .sibling = *siblings,
                            .index = parent ? parent->index + 1 : 0,
                            .used = prefix_cache->clock,
                            .filled = prefix_cache->clock,
                            .has[CACHE_GROUP_FULL] = prefix_cache->cache_spec.sees_all};
    node->key = key_of(cached, node->index);
    node->digest = digest_of(parent ? &parent->digest : NULL, &node->key);
    if (node->has[CACHE_GROUP_FULL])
        node->pages[CACHE_GROUP_FULL] = page_share(&prefix_cache->pools[CACHE_GROUP_FULL],
                                                   cached.lists[CACHE_GROUP_FULL].pages[node->index]);
    if (parent && node->sibling)
        treasure(prefix_cache, parent);
    prefix_cache->leaves += !parent || node->sibling;
    prefix_cache->held[CACHE_GROUP_FULL]++;
    return *siblings = node;
}

void prefix_cache_add(struct prefix_cache *prefix_cache, struct cached_sequence cached,
                      const struct page_table *snapshots, bool landmark)
{
    const struct page_list *window = &cached.lists[CACHE_GROUP_WINDOW];
    struct prefix *node = NULL;
    prefix_cache->clock++;
    for (size_t i = 0; i < cached.count / PAGE_TOKENS; i++) {
        struct prefix *known = follow(prefix_cache, node, cached);
        if (!(node = known ? known : sprout(prefix_cache, node, cached)))
            return;
        if (i - window->first < window->count)
            keep_extra(prefix_cache, node, CACHE_GROUP_WINDOW, window->pages[i - window->first]);
        if (i - snapshots->first < snapshots->count && snapshots->pages[i - snapshots->first])
            keep_extra(prefix_cache, node, POOL_SLOTS, snapshots->pages[i - snapshots->first]);
    }
    if (node && landmark)
        treasure(prefix_cache, node);
}

/* The furthest node of these tokens that has all that it takes to go on. */
static struct prefix *find(struct prefix_cache *prefix_cache, struct cached_sequence wanted)
{
    struct prefix *node = NULL, *best = NULL;
    size_t unbroken = 0; /* every node from this index on has its window's page */
    prefix_cache->clock++;
    for (size_t i = 0; i < wanted.count / PAGE_TOKENS && (node = follow(prefix_cache, node, wanted)); i++) {
        unbroken = node->has[CACHE_GROUP_WINDOW] ? unbroken : i + 1;
        if (unbroken <= window_first(prefix_cache, node) &&
            (node->has[POOL_SLOTS] || !prefix_cache->cache_spec.recurrent))
            best = node;
    }
    return best;
}

static bool share_pages(struct prefix_cache *prefix_cache, const struct prefix *node,
                        enum cache_group cache_group, size_t first, struct page_list *list)
{
    size_t count = node->index + 1 - first;
    if (!reserve(&list->pages, &list->capacity, count, sizeof *list->pages))
        return false;
    pages_drop(&prefix_cache->pools[cache_group], list);
    list->first = first;
    list->count = count;
    for (; count-- > 0; node = node->parent)
        list->pages[count] = page_share(&prefix_cache->pools[cache_group], node->pages[cache_group]);
    return true;
}

bool prefix_cache_resume(struct prefix_cache *prefix_cache, struct cached_sequence wanted, size_t *position,
                         uint32_t *snapshot)
{
    const struct cache_spec *cache_spec = &prefix_cache->cache_spec;
    struct prefix *node = find(prefix_cache, wanted);
    if (!node || (node->index + 1) * PAGE_TOKENS <= *position)
        return true;
    if ((cache_spec->sees_all &&
         !share_pages(prefix_cache, node, CACHE_GROUP_FULL, 0, &wanted.lists[CACHE_GROUP_FULL])) ||
        (cache_spec->window &&
         !share_pages(prefix_cache, node, CACHE_GROUP_WINDOW, window_first(prefix_cache, node),
                      &wanted.lists[CACHE_GROUP_WINDOW])))
        return false;
    treasure(prefix_cache, node);
    *position = (node->index + 1) * PAGE_TOKENS;
    if (cache_spec->recurrent)
        *snapshot = page_share(&prefix_cache->pools[POOL_SLOTS], node->pages[POOL_SLOTS]);
    return true;
}

static bool is_worth_saving(const struct prefix_cache *prefix_cache, const struct prefix *node, size_t pool)
{
    size_t end = round_up(node->index + 1, SAVED_EXTRAS_PAGES);
    size_t first = pool == POOL_SLOTS
                       ? end - 1
                       : window_start(end * PAGE_TOKENS, prefix_cache->cache_spec.window) / PAGE_TOKENS;
    return node->has[pool] && !node->saved[pool] &&
           (pool == CACHE_GROUP_FULL || node->treasured || node->index >= first);
}

size_t prefix_cache_take_unsaved(struct prefix_cache *prefix_cache, struct unsaved_page *pages, size_t most,
                                 bool peeks)
{
    size_t count = 0;
    for (struct prefix *node = prefix_cache->roots; node && count < most; node = next_node(node))
        for (size_t pool = 0; pool < POOLS && count < most; pool++)
            if (is_worth_saving(prefix_cache, node, pool)) {
                pages[count++] = (struct unsaved_page){{pool, node->index, node->pages[pool]}, node->digest};
                node->saved[pool] = !peeks;
            }
    return count;
}

void prefix_cache_mark_saved(struct prefix_cache *prefix_cache, struct cached_sequence cached,
                             size_t first_page)
{
    struct prefix *node = NULL;
    for (size_t i = 0; i < cached.count / PAGE_TOKENS && (node = follow(prefix_cache, node, cached)); i++)
        for (size_t pool = 0; i >= first_page && pool < CACHE_GROUPS; pool++)
            node->saved[pool] |= node->has[pool];
}
