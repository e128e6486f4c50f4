#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/kv/prefix_cache.h"
#include "unit.h"
#include "worker/kv_budget.h"

enum { LONGEST = 16, WINDOW = 100, MOST_PAGES = 64 };

/* A cache in which a page holds only a hash of all the tokens up to its end. */
struct world {
    struct page_pool pools[POOLS];
    struct prefixes prefixes;
    uint64_t contents[POOLS][MOST_PAGES];
};

static void create(struct world *world, struct cache_spec keeping, size_t pages, size_t nodes, size_t extras)
{
    *world = (struct world){.prefixes = {world->pools, keeping, .most = {nodes, extras, extras}}};
    const size_t limits[POOLS] = {pages, extras + 4, extras + 1};
    for (size_t pool = 0; pool < POOLS; pool++)
        assert_ok(page_pool_create(&world->pools[pool], limits[pool]));
    page_take(&world->pools[POOL_SLOTS]);
}

static void destroy(struct world *world)
{
    prefixes_prune(&world->prefixes, 0);
    for (size_t pool = 0; pool < POOLS; pool++) {
        assert_int_equal(pages_held(&world->pools[pool]), pool == POOL_SLOTS);
        assert_int_equal(world->prefixes.held[pool], 0);
        page_pool_free(&world->pools[pool]);
    }
}

static uint64_t content(const int32_t *tokens, size_t page)
{
    return hash_bytes(0, tokens, (page + 1) * PAGE_TOKENS * sizeof *tokens);
}

static void compute_page(struct world *world, const int32_t *tokens, size_t page, struct page_list *lists,
                         bool last)
{
    struct prefixes *prefixes = &world->prefixes;
    size_t end = (page + 1) * PAGE_TOKENS;
    prefixes_spare(prefixes, prefixes->keeping.sees_all);
    for (size_t reach = 0; reach < REACHES; reach++) {
        if (!(reach ? prefixes->keeping.window : prefixes->keeping.sees_all))
            continue;
        struct page_list *list = &lists[reach];
        assert_ok(pages_cover(&world->pools[reach], list, reach ? window_start(end - PAGE_TOKENS, WINDOW) : 0,
                              end));
        world->contents[reach][list->pages[list->count - 1]] = content(tokens, page);
        for (size_t i = 0; i < list->count; i++)
            assert_true(world->contents[reach][list->pages[i]] == content(tokens, list->first + i));
    }
    uint32_t slot = prefixes->keeping.recurrent ? prefixes_take_slot(prefixes) : 0;
    world->contents[POOL_SLOTS][slot] = content(tokens, page);
    prefixes_add(prefixes, (struct cached_sequence){tokens, end, lists}, &(struct page_table){page, 1, &slot}, last);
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
    struct page_list lists[REACHES] = {0};
    uint32_t snapshot = 0;
    assert_ok(prefixes_resume(&world->prefixes, (struct cached_sequence){tokens, pages * PAGE_TOKENS - 1, lists},
                              &position, &snapshot));
    assert_int_equal(snapshot > 0, position > 0 && world->prefixes.keeping.recurrent);
    if (snapshot) {
        assert_true(world->contents[POOL_SLOTS][snapshot] == content(tokens, position / PAGE_TOKENS - 1));
        page_drop(&world->pools[POOL_SLOTS], snapshot);
    }
    for (size_t page = position / PAGE_TOKENS; page < pages; page++)
        compute_page(world, tokens, page, lists, page + 1 == pages);
    for (size_t reach = 0; reach < REACHES; reach++) {
        pages_drop(&world->pools[reach], &lists[reach]);
        free(lists[reach].pages);
    }
    return position / PAGE_TOKENS;
}

static void pages_are_right_and_none_is_lost_whatever_is_evicted(void **state)
{
    (void)state;
    size_t cached = 0;
    for (uint64_t seed = 0, draw = 0; seed < 48; seed++) {
        struct world world;
        struct cache_spec keeping = {seed % 4 != 3, seed % 4 == 1, seed % 4 >= 2 ? WINDOW : 0};
        create(&world, keeping, LONGEST + seed, 1 + random_bits(seed, draw++) % 40, 1 + seed / 2);
        for (size_t round = 0; round < 60; round++) {
            char letters[LONGEST + 1] = "";
            for (size_t i = 1 + random_bits(seed, draw++) % LONGEST; i-- > 0;)
                letters[i] = random_bits(seed, draw++) % 5 ? 'a' : 'b';
            cached += compute(&world, letters);
            prefixes_prune(&world.prefixes, 1 + seed % 7);
            for (size_t pool = 0; pool < POOLS; pool++)
                assert_true(world.prefixes.held[pool] <= world.prefixes.most[pool]);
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
        struct cache_spec keeping = {seed % 4 != 3, seed % 4 == 1, seed % 4 >= 2 ? WINDOW : 0};
        struct kv_request demand = {256, 1 + seed % 33, seed % 3,
                                seed % 5 ? random_bits(seed, draw++) % 99999 : 0, .guesses = seed % 7};
        struct capacity least = budget_least(&demand, &keeping, 5000);
        struct kv_memory rooms[3];
        for (struct kv_memory *room = rooms; room < rooms + COUNT_OF(rooms); room++) {
            size_t size = room == rooms ? 1 + random_bits(seed, draw++) % 99 : random_bits(seed, draw++) % 3;
            room->footprint = (struct footprint){{size * keeping.sees_all, keeping.window ? 3 * size : 0},
                                                 .slot = 30 * size * keeping.recurrent};
            room->bytes = cache_bytes(&room->footprint, &least) + random_bits(seed, draw++) % 99999;
        }
        struct kv_budget budget = budget_make(&demand, &keeping, 5000, rooms, COUNT_OF(rooms));
        struct capacity kept = {.slots = budget.kept[POOL_SLOTS],
                                .pages = {budget.kept[REACH_ALL], budget.kept[REACH_WINDOW]}};
        size_t kept_bytes = 0;
        for (struct kv_memory *room = rooms; room < rooms + COUNT_OF(rooms); room++) {
            assert_true(cache_bytes(&room->footprint, &budget.capacity) <= room->bytes);
            kept_bytes += cache_bytes(&room->footprint, &kept);
        }
        assert_true(kept_bytes <= demand.prefix_bytes);
        assert_in_range(budget.sequences, demand.elastic ? 1 : demand.sequences, demand.sequences);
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
