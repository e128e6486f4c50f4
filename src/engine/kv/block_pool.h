/* The paged KV cache: the leader's account of its pages. Every rank has the same page numbers, for its own
 * layers.
 *
 * Ranks compute steps in the order that they were sent. So a page counts as filled once its step is sent, and
 * may go to another holder while earlier steps still read it. */
#pragma once

#include "worker/cache_spec.h"

/* Returned pages go out again first, so that few are ever touched. */
struct block_pool {
    size_t limit, touched;
    uint32_t *holders;  /* [limit] */
    uint32_t *returned; /* [limit] */
    size_t returned_count;
};

bool block_pool_create(struct block_pool *pool, size_t limit);
void block_pool_free(struct block_pool *pool);

static inline size_t pages_held(const struct block_pool *pool)
{
    return pool->touched - pool->returned_count;
}

static inline size_t pages_left(const struct block_pool *pool)
{
    return pool->limit - pages_held(pool);
}

/* Each gives a page one more holder, who must drop it. For the first, one must be left. */
uint32_t page_take(struct block_pool *pool);
uint32_t page_share(struct block_pool *pool, uint32_t page);
void page_drop(struct block_pool *pool, uint32_t page);

/* A page, or the slot with the state at that page's end. */
struct pool_page {
    size_t pool, index; /* the second is the page's place in its sequence */
    uint32_t number;
};

/* The pages of one sequence. A zeroed list is empty. */
struct page_list {
    size_t first, count, capacity;
    uint32_t *pages;
};

/* Makes the list hold exactly the pages for the positions from `start` up to `end`. `start` never moves back
 * while the list has pages. Fails if the pool runs out. */
bool pages_cover(struct block_pool *pool, struct page_list *list, size_t start, size_t end);

void pages_drop(struct block_pool *pool, struct page_list *list);
