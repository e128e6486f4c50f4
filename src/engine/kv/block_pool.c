#include "engine/kv/block_pool.h"

#include <stdlib.h>

#include "base/memory.h"

bool block_pool_create(struct block_pool *pool, size_t limit)
{
    *pool = (struct block_pool){.limit = limit,
                                .holders = allocate(limit, sizeof *pool->holders),
                                .returned = allocate(limit, sizeof *pool->returned)};
    return pool->holders && pool->returned;
}

void block_pool_free(struct block_pool *pool)
{
    free(pool->holders);
    free(pool->returned);
}

uint32_t page_take(struct block_pool *pool)
{
    return page_share(pool, pool->returned_count ? pool->returned[--pool->returned_count] : pool->touched++);
}

uint32_t page_share(struct block_pool *pool, uint32_t page)
{
    pool->holders[page]++;
    return page;
}

void page_drop(struct block_pool *pool, uint32_t page)
{
    if (--pool->holders[page] == 0)
        pool->returned[pool->returned_count++] = page;
}

bool pages_cover(struct block_pool *pool, struct page_list *list, size_t start, size_t end)
{
    size_t first = start / PAGE_TOKENS, count = divide_up(end, PAGE_TOKENS) - first, kept = 0;
    if (!reserve(&list->pages, &list->capacity, count, sizeof *list->pages))
        return false;
    if (first == list->first && count >= list->count)
        kept = list->count;
    for (size_t i = kept; i < list->count; i++) {
        if (list->first + i >= first && list->first + i < first + count)
            list->pages[kept++] = list->pages[i];
        else
            page_drop(pool, list->pages[i]);
    }
    list->first = first;
    for (list->count = kept; list->count < count; list->count++) {
        if (pages_left(pool) == 0)
            return failure("the KV cache is full at %zu tokens; add ranks or memory, or ask for less",
                           pool->limit * PAGE_TOKENS);
        list->pages[list->count] = page_take(pool);
    }
    return true;
}

void pages_drop(struct block_pool *pool, struct page_list *list)
{
    while (list->count)
        page_drop(pool, list->pages[--list->count]);
    list->first = 0;
}
