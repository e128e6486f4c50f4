#include "base/memory.h"
#include "base/random.h"
#include "engine/speculative/ngram.h"
#include "unit.h"

static struct ngram_match match_in(const char *text, size_t habit)
{
    int32_t tokens[64];
    for (size_t i = 0; text[i]; i++)
        tokens[i] = (unsigned char)text[i];
    return ngram_find(tokens, strlen(text), habit);
}

static void it_takes_the_longest_match_and_then_the_habit(void **state)
{
    (void)state;
    assert_int_equal(match_in("abc1 bc2 abc", 0).distance, 9);
    assert_int_equal(match_in("abc1 bc2 abc", 5).length, 3);
    assert_int_equal(match_in("ab1.ab2,ab3;ab", 0).distance, 4);
    assert_int_equal(match_in("ab1.ab2,ab3;ab", 11).distance, 12);
}

static void without_a_match_it_goes_on_by_habit(void **state)
{
    (void)state;
    assert_int_equal(match_in("abcdef", 4).distance, 4);
    assert_int_equal(match_in("abcdef", 4).length, 0);
    assert_int_equal(match_in("a", 9).distance, 1);
}

static void no_other_distance_matches_longer(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        int32_t tokens[200];
        size_t count = 1 + seed % COUNT_OF(tokens), period = 1 + seed % 23, longest = 0;
        for (size_t i = 0; i < count; i++)
            tokens[i] = (int32_t)(3 * random_unit(seed, random_unit(~seed, i) < 0.05 ? 99 + i : i % period));
        for (size_t length = 1; length <= LONGEST_MATCH; length++)
            for (size_t start = 0; start + length < count; start++)
                if (memcmp(tokens + start, tokens + count - length, length * sizeof *tokens) == 0)
                    longest = length;
        struct ngram_match match = ngram_find(tokens, count, seed % 70);
        assert_in_range(match.distance, 1, count);
        assert_int_equal(match.length, longest);
        assert_memory_equal(tokens + count - longest, tokens + count - longest - match.distance,
                            longest * sizeof *tokens);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_takes_the_longest_match_and_then_the_habit),
        cmocka_unit_test(without_a_match_it_goes_on_by_habit),
        cmocka_unit_test(no_other_distance_matches_longer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
