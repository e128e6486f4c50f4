#include <poll.h>
#include <stdatomic.h>

#include "base/random.h"
#include "base/system.h"
#include "unit.h"
#include "weights/weight.h"

enum { THREADS = 3, COLUMNS = 32 };

/* A sum over the batches of where each belongs and what it holds. */
static bool add_to_digest(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    size_t size = rows->count * format_code_bytes(&rows->format, rows->columns);
    *(_Atomic uint64_t *)context += hash_bytes(random_bits(matrix, first_row), rows->codes, size);
    return true;
}

static void a_list_gives_what_its_weights_give_alone(void **state)
{
    (void)state;
    struct format format = format_of_floats(DTYPE_BF16);
    const struct weight weights[] = {
        {"small", 0, 5, COLUMNS, .format = format},
        {"experts", 100, 130, 2 * COLUMNS, .format = format},
        {"tall", 0, 9000, COLUMNS, .format = format},
        {"last", 2, 64, 3 * COLUMNS, .format = format},
    };
    struct pool *one = pool_create(1), *several = pool_create(THREADS);
    struct weight_stream streams[COUNT_OF(weights)];
    _Atomic uint64_t alone[COUNT_OF(weights)] = {0}, together[COUNT_OF(weights)] = {0};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        assert_ok(weight_stream(&weights[i], one, add_to_digest, &alone[i]));
        streams[i] = (struct weight_stream){&weights[i], add_to_digest, &together[i]};
    }
    assert_ok(weights_stream(streams, COUNT_OF(streams), several));
    for (size_t i = 0; i < COUNT_OF(weights); i++)
        assert_true(alone[i] && together[i] == alone[i]);
    pool_free(one);
    pool_free(several);
}

static bool await_all_threads(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    (void)matrix, (void)first_row, (void)rows;
    atomic_int *arrived = context;
    ++*arrived;
    for (double deadline = clock_now() + 60; *arrived < THREADS && clock_now() < deadline;)
        poll(NULL, 0, 1);
    return *arrived == THREADS || failure("only %d threads had work", *arrived);
}

static void weights_of_one_batch_are_read_at_once(void **state)
{
    (void)state;
    struct weight small = {"small", 0, BATCH_ROWS, COLUMNS, .format = format_of_floats(DTYPE_BF16)};
    struct weight_stream streams[THREADS];
    struct pool *pool = pool_create(THREADS);
    atomic_int arrived = 0;
    for (size_t i = 0; i < THREADS; i++)
        streams[i] = (struct weight_stream){&small, await_all_threads, &arrived};
    assert_ok(weights_stream(streams, THREADS, pool));
    pool_free(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_list_gives_what_its_weights_give_alone),
        cmocka_unit_test(weights_of_one_batch_are_read_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
