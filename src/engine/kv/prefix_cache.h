/* The prefix cache: KV cache that is kept for later sequences, as a radix tree with a node for each full page
 * of tokens. Images have the same tokens, so a node's key also has the digests of those that reach into it.
 *
 * A node holds its page for the layers that see every token. To go on from the node's end, sliding layers
 * also need the pages of its window, and recurrent layers a snapshot of their state. Those extras are large,
 * so nodes lose them first, and only then are leaves evicted, the least recently used first.
 *
 * Sequences hold pages, but never nodes. So anything may be evicted at any time. */
#pragma once

#include "engine/kv/block_pool.h"
#include "models/images.h"

/* Set the first three members and zero the rest. */
struct prefix_cache {
    struct block_pool *pools; /* [POOLS] */
    struct cache_spec cache_spec;
    size_t most[POOLS]; /* nodes, and how many of them may have each extra. No nodes turn the tree off */
    size_t held[POOLS], leaves;
    uint64_t clock;
    struct prefix *roots;
};

/* A sequence's KV cache, or a part of it. */
struct cached_sequence {
    const int32_t *tokens;
    size_t count;
    struct page_list *lists; /* [CACHE_GROUPS] */
    const struct image_spans *images;
};

/* Keeps those full pages of a sequence that are new. `snapshots` are as in a chunk, and stay the caller's
 * too. A `landmark` is a likely place to go on from, so its extras stay longer. */
void prefix_cache_add(struct prefix_cache *prefix_cache, struct cached_sequence cached,
                      const struct page_table *snapshots, bool landmark);

/* Looks for a way to go on from further than `*position`, and at most from `wanted.count`. If there is one,
 * it replaces the lists' pages, moves `*position`, and gives the caller a hold on `*snapshot` if layers
 * recur. */
bool prefix_cache_resume(struct prefix_cache *prefix_cache, struct cached_sequence wanted, size_t *position,
                         uint32_t *snapshot);

/* Evicts until so many pages of CACHE_GROUP_FULL are left, or the tree is empty. */
void prefix_cache_spare(struct prefix_cache *prefix_cache, size_t pages);

/* A slot for a new snapshot, for the caller to drop, or 0. */
uint32_t prefix_cache_take_slot(struct prefix_cache *prefix_cache);

/* Evicts branches until so many are left. Leaving none frees the tree. */
void prefix_cache_prune(struct prefix_cache *prefix_cache, size_t leaves);

/* Evicts the nodes that took a page after that time on its clock, and all that follow them. */
void prefix_cache_roll_back(struct prefix_cache *prefix_cache, uint64_t clock);

/* For the disk. A page's digest covers its tokens and images, and all before them. */
struct page_digest {
    uint8_t bytes[32];
};

/* Gives those of a sequence's first pages. */
void prefix_digests(struct cached_sequence cached, size_t pages, struct page_digest *digests);

struct unsaved_page {
    struct pool_page page;
    struct page_digest digest;
};

/* Gives up to `most` pages that are worth saving, earlier ones first, and their count. Unless `peeks`, they
 * then count as saved. Extras are large, so only those of landmarks are, and those for every so many pages.
 */
size_t prefix_cache_take_unsaved(struct prefix_cache *prefix_cache, struct unsaved_page *pages, size_t most,
                                 bool peeks);
void prefix_cache_mark_saved(struct prefix_cache *prefix_cache, struct cached_sequence cached,
                             size_t first_page);
