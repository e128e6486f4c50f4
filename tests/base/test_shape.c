#include "base/shape.h"
#include "unit.h"

static void items_are_counted_without_overflow(void **state)
{
    (void)state;
    const size_t huge = (size_t)1 << 40;
    assert_int_equal(shape_items(&(struct shape){0}), 1);
    assert_int_equal(shape_items(&SHAPE(2, 3, 5)), 30);
    assert_int_equal(shape_items(&SHAPE(DIM_TOKENS, 3, 5)), 15);
    assert_int_equal(shape_items(&SHAPE(huge, huge, huge)), (size_t)1 << 56);
    assert_int_equal(shape_items(&SHAPE(huge, huge, 0)), 0);
}

static void axes_count_from_the_end(void **state)
{
    (void)state;
    const struct shape shape = SHAPE(2, 3);
    assert_int_equal(shape_back(&shape, 1), 3);
    assert_int_equal(shape_back(&shape, 2), 2);
    assert_int_equal(shape_back(&shape, 3), 1);
}

static void only_used_axes_are_compared(void **state)
{
    (void)state;
    assert_true(shape_equal(&SHAPE(2, 3), &(struct shape){2, {2, 3, 7}}));
    assert_false(shape_equal(&SHAPE(2, 3), &SHAPE(3, 2)));
    assert_false(shape_equal(&SHAPE(2, 3), &SHAPE(2, 3, 1)));
}

static void every_shape_has_a_text(void **state)
{
    (void)state;
    struct shape_text scalar = shape_text(&(struct shape){0}), rows = shape_text(&SHAPE(DIM_TOKENS, 8, 64));
    assert_string_equal(scalar.text, "[]");
    assert_string_equal(rows.text, "[tokens, 8, 64]");
    struct shape widest = {.axes = MOST_AXES};
    memset(widest.sizes, 0xfe, sizeof widest.sizes); /* twenty digits each */
    struct shape_text longest = shape_text(&widest);
    assert_string_equal(longest.text + MOST_AXES * 22 - 21, "18374403900871474942]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(items_are_counted_without_overflow),
        cmocka_unit_test(axes_count_from_the_end),
        cmocka_unit_test(only_used_axes_are_compared),
        cmocka_unit_test(every_shape_has_a_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
