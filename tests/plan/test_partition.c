#include "plan/partition.h"
#include "unit.h"

enum { MOST_LAYERS = 40, RANKS = 9 };

static const double EQUAL[RANKS] = {1, 1, 1, 1, 1, 1, 1, 1, 1};

static void equal_layers_are_shared_evenly(void **state)
{
    (void)state;
    double costs[MOST_LAYERS];
    size_t bounds[RANKS + 1];
    for (size_t layers = 1; layers <= MOST_LAYERS; layers++) {
        costs[layers - 1] = 1;
        for (size_t ranks = 1; ranks <= RANKS; ranks++) {
            assert_ok(partition_balance(costs, layers, 0, EQUAL, ranks, NULL, 0, bounds));
            assert_true(bounds[0] == 0 && bounds[ranks] == layers);
            for (size_t rank = 0; rank < ranks; rank++)
                assert_in_range(bounds[rank + 1] - bounds[rank], layers / ranks, layers / ranks + 1);
        }
    }
}

static void the_head_and_heavy_layers_count(void **state)
{
    (void)state;
    size_t bounds[4];
    assert_ok(partition_balance((double[]){1, 1, 1, 1, 1, 1}, 6, 2, EQUAL, 2, NULL, 0, bounds));
    assert_int_equal(bounds[1], 2);
    assert_ok(partition_balance((double[]){1, 1, 1, 1, 4}, 5, 100, EQUAL, 3, NULL, 0, bounds));
    assert_true(bounds[1] == 0 && bounds[2] == 4);
}

static void faster_stages_get_more(void **state)
{
    (void)state;
    size_t bounds[4];
    assert_ok(partition_balance(EQUAL, 8, 0, (double[]){1, 5, 2}, 3, NULL, 0, bounds));
    assert_true(bounds[1] == 1 && bounds[2] == 6);
}

static void memory_overrules_speed(void **state)
{
    (void)state;
    /* Of 6 layers, the second stage holds only one at a time. */
    static const size_t reaches[3][7] = {{6, 6, 6, 6, 6, 6, 6}, {1, 2, 3, 4, 5, 6, 6}, {6, 6, 6, 6, 6, 6, 6}};
    size_t bounds[4];
    assert_ok(partition_balance(EQUAL, 6, 0, (double[]){3, 50, 2}, 3, (const size_t *)reaches, 0, bounds));
    assert_true(bounds[1] == 3 && bounds[2] == 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_layers_are_shared_evenly),
        cmocka_unit_test(faster_stages_get_more),
        cmocka_unit_test(memory_overrules_speed),
        cmocka_unit_test(the_head_and_heavy_layers_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
