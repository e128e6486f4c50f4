#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/kv/prefix_cache.h"
#include "unit.h"
#include "worker/kv_budget.h"

enum { LONGEST = 16, WINDOW = 100, MOST_PAGES = 64 };

/* A cache in which a page holds only a hash of all the tokens up to its end. */
struct world {
    struct block_pool pools[POOLS];
    struct prefix_cache prefix_cache;
    uint64_t contents[POOLS][MOST_PAGES];
};

static void create(struct world *world, struct cache_spec cache_spec, size_t pages, size_t nodes,
                   size_t extras)
{
    *world = (struct world){.prefix_cache = {world->pools, cache_spec, .most = {nodes, extras, extras}}};
    const size_t limits[POOLS] = {pages, extras + 4, extras + 1};
    for (size_t pool = 0; pool < POOLS; pool++)
        assert_ok(block_pool_create(&world->pools[pool], limits[pool]));
    page_take(&world->pools[POOL_SLOTS]);
}

static void destroy(struct world *world)
{
    prefix_cache_prune(&world->prefix_cache, 0);
    for (size_t pool = 0; pool < POOLS; pool++) {
        assert_int_equal(pages_held(&world->pools[pool]), pool == POOL_SLOTS);
        assert_int_equal(world->prefix_cache.held[pool], 0);
        block_pool_free(&world->pools[pool]);
    }
}

static uint64_t content(const int32_t *tokens, size_t page)
{
    return hash_bytes(0, tokens, (page + 1) * PAGE_TOKENS * sizeof *tokens);
}

static void compute_page(struct world *world, const int32_t *tokens, size_t page, struct page_list *lists,
                         bool last)
{
    struct prefix_cache *prefix_cache = &world->prefix_cache;
    size_t end = (page + 1) * PAGE_TOKENS;
    prefix_cache_spare(prefix_cache, prefix_cache->cache_spec.sees_all);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
        if (!(cache_group ? prefix_cache->cache_spec.window : prefix_cache->cache_spec.sees_all))
            continue;
        struct page_list *list = &lists[cache_group];
        assert_ok(pages_cover(&world->pools[cache_group], list,
                              cache_group ? window_start(end - PAGE_TOKENS, WINDOW) : 0, end));
        world->contents[cache_group][list->pages[list->count - 1]] = content(tokens, page);
        for (size_t i = 0; i < list->count; i++)
            assert_true(world->contents[cache_group][list->pages[i]] == content(tokens, list->first + i));
    }
    uint32_t slot = prefix_cache->cache_spec.recurrent ? prefix_cache_take_slot(prefix_cache) : 0;
    world->contents[POOL_SLOTS][slot] = content(tokens, page);
    prefix_cache_add(prefix_cache, (struct cached_sequence){tokens, end, lists, NULL},
                     &(struct page_table){page, 1, &slot}, last);
    if (slot)
        page_drop(&world->pools[POOL_SLOTS], slot);
}

/* Each letter is a page. Returns how many were cached. */
static size_t compute(struct world *world, const char *letters)
{
    int32_t tokens[LONGEST * PAGE_TOKENS];
    size_t pages = strlen(letters), position = 0;
    for (size_t i = 0; i < pages * PAGE_TOKENS; i++)
        tokens[i] = (uint8_t)letters[i / PAGE_TOKENS];
    struct page_list lists[CACHE_GROUPS] = {0};
    uint32_t snapshot = 0;
    assert_ok(prefix_cache_resume(&world->prefix_cache,
                                  (struct cached_sequence){tokens, pages * PAGE_TOKENS - 1, lists, NULL},
                                  &position, &snapshot));
    assert_int_equal(snapshot > 0, position > 0 && world->prefix_cache.cache_spec.recurrent);
    if (snapshot) {
        assert_true(world->contents[POOL_SLOTS][snapshot] == content(tokens, position / PAGE_TOKENS - 1));
        page_drop(&world->pools[POOL_SLOTS], snapshot);
    }
    for (size_t page = position / PAGE_TOKENS; page < pages; page++)
        compute_page(world, tokens, page, lists, page + 1 == pages);
    for (size_t cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
        pages_drop(&world->pools[cache_group], &lists[cache_group]);
        free(lists[cache_group].pages);
    }
    return position / PAGE_TOKENS;
}

static void pages_are_right_and_none_is_lost_whatever_is_evicted(void **state)
{
    (void)state;
    size_t cached = 0;
    for (uint64_t seed = 0, draw = 0; seed < 48; seed++) {
        struct world world;
        struct cache_spec cache_spec = {seed % 4 != 3, seed % 4 == 1, seed % 4 >= 2 ? WINDOW : 0};
        create(&world, cache_spec, LONGEST + seed, 1 + random_bits(seed, draw++) % 40, 1 + seed / 2);
        for (size_t round = 0; round < 60; round++) {
            char letters[LONGEST + 1] = "";
            for (size_t i = 1 + random_bits(seed, draw++) % LONGEST; i-- > 0;)
                letters[i] = random_bits(seed, draw++) % 5 ? 'a' : 'b';
            cached += compute(&world, letters);
            prefix_cache_prune(&world.prefix_cache, 1 + seed % 7);
            for (size_t pool = 0; pool < POOLS; pool++)
                assert_true(world.prefix_cache.held[pool] <= world.prefix_cache.most[pool]);
        }
        destroy(&world);
    }
    assert_true(cached > 48 * 60);
}

static void a_full_pool_takes_the_ends_of_the_stalest_prefix(void **state)
{
    (void)state;
    struct world world;
    create(&world, (struct cache_spec){.sees_all = true}, 10, 99, 0);
    compute(&world, "aaaa");
    compute(&world, "bbbb");
    assert_int_equal(compute(&world, "aaaaa"), 4);
    compute(&world, "ccc");
    assert_int_equal(compute(&world, "bbb"), 2);
    destroy(&world);
}

static void scarce_snapshots_stay_at_landmarks_and_spread_out(void **state)
{
    (void)state;
    struct world world;
    create(&world, (struct cache_spec){.sees_all = true, .recurrent = true}, MOST_PAGES, 99, 5);
    compute(&world, "bbb");
    compute(&world, "aaaaaaaaaaaaaaa");
    assert_int_equal(compute(&world, "aaaaaaaaac"), 8);
    assert_int_equal(compute(&world, "bbbc"), 3);
    destroy(&world);
}

static void a_budget_fits_every_rank(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t draw = 0;
        struct cache_spec cache_spec = {seed % 4 != 3, seed % 4 == 1, seed % 4 >= 2 ? WINDOW : 0};
        struct kv_request kv_request = {256, 1 + seed % 33, seed % 3,
                                        seed % 5 ? random_bits(seed, draw++) % 99999 : 0, .drafts = seed % 7};
        struct capacity least = budget_least(&kv_request, &cache_spec, 5000);
        struct kv_memory kv_memories[3];
        for (struct kv_memory *kv_memory = kv_memories; kv_memory < kv_memories + COUNT_OF(kv_memories);
             kv_memory++) {
            size_t size =
                kv_memory == kv_memories ? 1 + random_bits(seed, draw++) % 99 : random_bits(seed, draw++) % 3;
            kv_memory->footprint =
                (struct footprint){{size * cache_spec.sees_all, cache_spec.window ? 3 * size : 0},
                                   .slot = 30 * size * cache_spec.recurrent};
            kv_memory->bytes = cache_bytes(&kv_memory->footprint, &least) + random_bits(seed, draw++) % 99999;
        }
        struct kv_budget budget =
            budget_make(&kv_request, &cache_spec, 5000, kv_memories, COUNT_OF(kv_memories));
        struct capacity kept = {.slots = budget.kept[POOL_SLOTS],
                                .pages = {budget.kept[CACHE_GROUP_FULL], budget.kept[CACHE_GROUP_WINDOW]}};
        size_t kept_bytes = 0;
        for (struct kv_memory *kv_memory = kv_memories; kv_memory < kv_memories + COUNT_OF(kv_memories);
             kv_memory++) {
            assert_true(cache_bytes(&kv_memory->footprint, &budget.capacity) <= kv_memory->bytes);
            kept_bytes += cache_bytes(&kv_memory->footprint, &kept);
        }
        assert_true(kept_bytes <= kv_request.prefix_bytes);
        assert_in_range(budget.sequences, kv_request.elastic ? 1 : kv_request.sequences,
                        kv_request.sequences);
        assert_in_range(budget.context, PAGE_TOKENS, 5000);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_are_right_and_none_is_lost_whatever_is_evicted),
        cmocka_unit_test(a_full_pool_takes_the_ends_of_the_stalest_prefix),
        cmocka_unit_test(scarce_snapshots_stay_at_landmarks_and_spread_out),
        cmocka_unit_test(a_budget_fits_every_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
