#include <math.h>

#include "base/random.h"
#include "engine/prefill_eta.h"
#include "unit.h"

enum { STEP = 256, TOTAL = 65536 };

/* A prompt whose tokens take 1 ms at first, and `growth` more for each token before them. */
static double seconds_for(size_t tokens, double growth)
{
    return (double)tokens * (1e-3 + growth * (double)tokens / 2);
}

/* The ETA over the truth, after some steps that each took up to `jitter` more or less than they should.
 */
static double ratio_after(size_t steps, double growth, double jitter, uint64_t seed)
{
    struct eta eta = {0};
    double time = 100;
    for (size_t done = STEP; done <= steps * STEP; done += STEP) {
        double seconds = seconds_for(done, growth) - seconds_for(done - STEP, growth);
        time += seconds * (1 + jitter * (2 * random_unit(seed, done) - 1));
        eta_note(&eta, done, time);
    }
    return eta_seconds(&eta, TOTAL) / (seconds_for(TOTAL, growth) - seconds_for(steps * STEP, growth));
}

static void it_foresees_that_later_tokens_cost_more(void **state)
{
    (void)state;
    assert_true(fabs(ratio_after(4, 0, 0, 0) - 1) < 1e-3);
    assert_true(fabs(ratio_after(4, 1e-6, 0, 0) - 1) < 1e-3);
    for (uint64_t seed = 0; seed < 20; seed++) {
        assert_true(fabs(ratio_after(32, 1e-6, 0.1, seed) - 1) < 0.15);
        assert_true(fabs(ratio_after(128, 0, 0.1, seed) - 1) < 0.15);
    }
}

static void it_says_nothing_too_early_and_zero_at_the_end(void **state)
{
    (void)state;
    struct eta eta = {0};
    eta_note(&eta, STEP, 1);
    assert_true(eta_seconds(&eta, TOTAL) == -1);
    assert_true(eta_seconds(&eta, STEP) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_foresees_that_later_tokens_cost_more),
        cmocka_unit_test(it_says_nothing_too_early_and_zero_at_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
