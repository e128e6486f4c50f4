/* The choice of draft tokens, in made-up worlds whose best choice is known. */
#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/speculative/draft_policy.h"
#include "unit.h"

enum { MOST = 15, STEPS = 1500 };

/* Times are shares of a plain step's. */
struct world {
    double hits, row,
        round; /* the chance of a draft token, what checking it adds, and what making it takes */
};

static double step_time(struct world world, size_t drafts)
{
    return 1 + world.row * (double)drafts;
}

static double speed_with(struct world world, size_t drafts)
{
    double tokens = 0;
    for (size_t i = 0; i <= drafts; i++)
        tokens += pow(world.hits, (double)i);
    return tokens / (step_time(world, drafts) + world.round * (double)drafts);
}

/* The speed that the draft policy reaches over the best that is possible. Steps vary by 15%, and some stall.
 */
static double share_of_best(struct draft_policy *draft_policy, struct world world, uint64_t seed)
{
    size_t grade = world.round ? grade_of_probability(0.6) : grade_of_match(4), draws = 0;
    double sum = 0, best = 0, unit = 0.05;
    for (size_t step = 0; step < STEPS; step++) {
        double chances[MOST + 1];
        for (size_t i = 0; i <= MOST; i++)
            chances[i] = world.round ? draft_policy->speculator.value : draft_policy->hits[grade].value;
        size_t drafts = draft_policy_choose(
            draft_policy, &(struct draft_candidate){chances, world.round ? 0 : MOST, MOST, 1, 1, 1});
        double noise = (0.85 + 0.3 * random_unit(seed, draws++)) * (step % 97 == 50 ? 20 : 1);
        draft_policy_note_step(draft_policy, 1 + drafts, unit * noise * step_time(world, drafts));
        for (size_t i = 0; world.round && i < drafts; i++)
            draft_policy_note_round(draft_policy, unit * world.round);
        bool hit = true;
        for (size_t i = 0; hit && i < drafts + !world.round; i++)
            draft_policy_note_token(draft_policy, grade, hit = random_unit(seed, draws++) < world.hits);
        if (world.round && !drafts)
            draft_policy_note_token(draft_policy, grade_of_match(0), false);
        sum += speed_with(world, drafts);
    }
    for (size_t drafts = 0; drafts <= MOST; drafts++)
        best = fmax(best, speed_with(world, drafts));
    return sum / STEPS / best;
}

static const struct world WORLDS[] = {
    {0.98, 0.05, 0}, {0.02, 0.1, 0},  {0.7, 0.1, 0},   {0.6, 0.9, 0},
    {0.9, 0.5, 0},   {0.8, 0.1, 0.1}, {0.1, 0.1, 0.2}, {0.8, 0.1, 1.2},
};

static void it_comes_close_to_the_best_count(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 5 * COUNT_OF(WORLDS); seed++) {
        struct draft_policy draft_policy;
        draft_policy_start(&draft_policy);
        assert_true(share_of_best(&draft_policy, WORLDS[seed % COUNT_OF(WORLDS)], seed) > 0.95);
    }
}

static void it_takes_up_drafting_again(void **state)
{
    (void)state;
    for (size_t drafts = 0; drafts < 2; drafts++) {
        double round = drafts ? 0.1 : 0;
        struct draft_policy draft_policy;
        draft_policy_start(&draft_policy);
        assert_true(share_of_best(&draft_policy, (struct world){0, 0.1, round}, 1) > 0.95);
        assert_true(share_of_best(&draft_policy, (struct world){0.9, 0.1, round}, 2) > 0.8);
    }
}

static void only_a_likely_step_goes_ahead_and_only_on_a_pipeline(void **state)
{
    (void)state;
    struct draft_policy draft_policy;
    draft_policy_start(&draft_policy);
    draft_policy_note_step(&draft_policy, 1, 0.1);
    draft_policy_note_round(&draft_policy, 0.04);
    assert_true(draft_policy_favour_ahead(&draft_policy, 0.9, 1, 4));
    assert_false(draft_policy_favour_ahead(&draft_policy, 0.9, 2, 4));
    assert_false(draft_policy_favour_ahead(&draft_policy, 0.1, 0, 4));
    assert_false(draft_policy_favour_ahead(&draft_policy, 1, 0, 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_comes_close_to_the_best_count),
        cmocka_unit_test(it_takes_up_drafting_again),
        cmocka_unit_test(only_a_likely_step_goes_ahead_and_only_on_a_pipeline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
