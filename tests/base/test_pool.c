#include <poll.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "base/pool.h"
#include "base/random.h"
#include "base/system.h"
#include "unit.h"

enum { MOST_ITEMS = 300, MOST_THREADS = 37 };

/* Workers cannot assert, because cmocka jumps on a failure: they note what was wrong. */
struct tally {
    size_t count, least, threads;
    atomic_int visits[MOST_ITEMS], busy[MOST_THREADS];
    atomic_bool wrong;
};

static void visit(void *context, size_t first, size_t end, size_t thread)
{
    struct tally *tally = context;
    if (thread >= tally->threads || end > tally->count || end - first < smaller(tally->least, tally->count) ||
        tally->busy[thread]++ != 0) {
        tally->wrong = true;
        return;
    }
    for (size_t item = first; item < end; item++)
        tally->visits[item]++;
    tally->busy[thread]--;
}

static void each_item_is_done_once(void **state)
{
    (void)state;
    for (size_t threads = 1; threads <= MOST_THREADS; threads += threads < 5 ? 1 : 16) {
        struct pool *pool = pool_create(threads);
        assert_int_equal(pool_threads(pool), threads);
        for (uint64_t job = 0; job < 2000; job++) {
            struct tally tally = {.count = random_bits(1, job) % MOST_ITEMS,
                                  .least = random_bits(2, job) % 20,
                                  .threads = threads};
            pool_run(pool, tally.count, tally.least, visit, &tally);
            assert_false(tally.wrong);
            for (size_t item = 0; item < MOST_ITEMS; item++)
                assert_int_equal(tally.visits[item], item < tally.count);
        }
        pool_free(pool);
    }
}

/* Succeeds only if three threads are in it at once. */
static bool meet(void *context, size_t item, size_t thread)
{
    atomic_int *arrived = context;
    ++*arrived;
    for (double deadline = clock_now() + 60; *arrived < 3; poll(NULL, 0, 1))
        if (clock_now() > deadline)
            return failure("thread %zu waited in vain in item %zu", thread, item);
    return true;
}

static void sleeping_workers_wake(void **state)
{
    (void)state;
    struct pool *pool = pool_create(3);
    for (int round = 0; round < 5; round++) {
        atomic_int arrived = 0;
        poll(NULL, 0, 20);
        assert_ok(pool_try(pool, 3, meet, &arrived));
    }
    pool_free(pool);
}

static bool fail_in_worker(void *context, size_t item, size_t thread)
{
    return meet(context, item, thread) && (thread != 2 || failure("thread %zu gave up", thread));
}

static bool fail_at_seventh(void *context, size_t item, size_t thread)
{
    (void)thread;
    ++*(atomic_int *)context;
    return item != 6 || failure("item %zu is bad", item);
}

static void a_failure_reaches_the_caller_and_stops_the_rest(void **state)
{
    (void)state;
    struct pool *three = pool_create(3), *one = pool_create(1);
    atomic_int arrived = 0, tried = 0;
    assert_refused(pool_try(three, 3, fail_in_worker, &arrived), "thread 2 gave up");
    assert_refused(pool_try(one, 100, fail_at_seventh, &tried), "item 6 is bad");
    assert_int_equal(tried, 7);
    assert_ok(pool_try(three, 6, fail_at_seventh, &tried));
    pool_free(three);
    pool_free(one);
}

static void impossible_sizes_are_refused(void **state)
{
    (void)state;
    assert_refused(pool_create(0), "from 1 to");
    assert_refused(pool_create(POOL_MOST_THREADS + 1), "from 1 to");
    pool_free(NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_item_is_done_once),
        cmocka_unit_test(sleeping_workers_wake),
        cmocka_unit_test(a_failure_reaches_the_caller_and_stops_the_rest),
        cmocka_unit_test(impossible_sizes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
