#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "device/sampler.h"
#include "unit.h"

enum { VOCABULARY = 5, MANY = 333, DRAWS = 20000 };

static const float CHANCES[VOCABULARY] = {0.1f, 0.4f, 0.05f, 0.3f, 0.15f};

/* Adds to `counts`, and turns `weights` into the counts that they promise. */
static void count_draws(struct sampling sampling, float *logits, size_t vocabulary, size_t *counts,
                        double *weights)
{
    struct sampler sampler;
    double total = 0;
    assert_ok(sampler_create(&sampler, &sampling, vocabulary));
    for (size_t draw = 0; draw < DRAWS; draw++) {
        static const int32_t history[DRAWS];
        int32_t token;
        assert_ok(sampler_choose(&sampler, logits, history, draw, &token));
        assert_in_range(token, 0, vocabulary - 1);
        counts[token]++;
    }
    sampler_free(&sampler);
    for (size_t i = 0; i < vocabulary; i++)
        total += weights[i];
    for (size_t i = 0; i < vocabulary; i++)
        weights[i] *= DRAWS / total;
}

/* Tokens must come in these proportions, and those with none never. */
static void assert_draws(struct sampling sampling, double weights[VOCABULARY])
{
    float logits[VOCABULARY];
    size_t counts[VOCABULARY] = {0};
    for (size_t i = 0; i < VOCABULARY; i++)
        logits[i] = logf(CHANCES[i]) + 7;
    count_draws(sampling, logits, VOCABULARY, counts, weights);
    for (size_t i = 0; i < VOCABULARY; i++)
        assert_true(fabs((double)counts[i] - weights[i]) <= 4 * sqrt(weights[i]));
}

static void tokens_come_with_their_probabilities(void **state)
{
    (void)state;
    assert_draws((struct sampling){.temperature = 0}, (double[]){0, 1, 0, 0, 0});
    assert_draws((struct sampling){.temperature = 1}, (double[]){10, 40, 5, 30, 15});
    assert_draws((struct sampling){.temperature = 0.5f}, (double[]){100, 1600, 25, 900, 225});
}

static void filters_come_before_the_temperature(void **state)
{
    (void)state;
    assert_draws((struct sampling){.temperature = 1, .top_k = 2}, (double[]){0, 40, 0, 30, 0});
    assert_draws((struct sampling){.temperature = 1, .top_k = 99}, (double[]){10, 40, 5, 30, 15});
    assert_draws((struct sampling){.temperature = 0.5f, .top_p = 0.75f}, (double[]){0, 1600, 0, 900, 225});
    assert_draws((struct sampling){.temperature = 0.5f, .min_p = 0.2f}, (double[]){100, 1600, 0, 900, 225});
    assert_draws((struct sampling){.temperature = 1, .top_p = 0.75f, .min_p = 0.5f},
                 (double[]){0, 40, 0, 30, 0});
}

/* The filters by their definitions. */
static double plain_weight(struct sampling sampling, const float *logits, size_t count, size_t token)
{
    double largest = logits[likeliest(logits, count)], total = 0, before = 0;
    size_t place = 0;
    for (size_t i = 0; i < count; i++) {
        bool earlier = logits[i] > logits[token] || (logits[i] == logits[token] && i < token);
        total += exp(logits[i] - largest);
        before += earlier ? exp(logits[i] - largest) : 0;
        place += earlier;
    }
    bool allowed = (!sampling.top_k || place < sampling.top_k) &&
                   (!sampling.top_p || before < sampling.top_p * total) &&
                   exp(logits[token] - largest) >= sampling.min_p;
    return allowed ? exp((logits[token] - largest) / sampling.temperature) : 0;
}

/* Just the allowed tokens come, and their counts pass a chi-squared test at four deviations. */
static void assert_plain_draft_policy(struct sampling sampling, float logits[MANY])
{
    double means[MANY], squares = 0, allowed = 0;
    size_t counts[MANY] = {0};
    for (size_t i = 0; i < MANY; i++)
        means[i] = plain_weight(sampling, logits, MANY, i);
    count_draws(sampling, logits, MANY, counts, means);
    for (size_t i = 0; i < MANY; i++) {
        assert_int_equal(counts[i] > 0, means[i] > 0);
        allowed += means[i] > 0;
        squares += means[i] > 0 ? pow((double)counts[i] - means[i], 2) / means[i] : 0;
    }
    assert_true(squares <= allowed + 4 * sqrt(2 * allowed));
}

static void many_tokens_with_ties_keep_their_draft_policy(void **state)
{
    (void)state;
    static const struct sampling cases[] = {
        {.temperature = 2},
        {.temperature = 1e-42f},
        {.temperature = 0.8f, .top_k = 1},
        {.temperature = 1.5f, .top_k = 4},
        {.temperature = 1.5f, .top_k = 100},
        {.temperature = 1, .top_p = 0.02f},
        {.temperature = 3, .top_p = 0.55f},
        {.temperature = 2, .top_p = 0.9f, .top_k = 200, .min_p = 0.1f},
    };
    for (size_t levels = 1; levels <= 100; levels *= 10) { /* of logits; the last runs have only low ones */
        float logits[MANY];
        for (size_t i = 0; i < MANY; i++)
            logits[i] = i % 50 == 7
                            ? -INFINITY
                            : (float)(random_bits(5, i) % levels) * (i < 200 ? 3.0f : 1.0f) / (float)levels;
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            assert_plain_draft_policy(cases[i], logits);
    }
}

static void penalties_touch_recent_tokens_once(void **state)
{
    (void)state;
    struct sampler sampler;
    struct sampling sampling = {.repetition_penalty = 2,
                                .presence_penalty = 1,
                                .frequency_penalty = 0.25f,
                                .penalty_tokens = {3, 3, 3}};
    float logits[VOCABULARY] = {3, 8, -2, 1, 1};
    int32_t token;
    assert_ok(sampler_create(&sampler, &sampling, VOCABULARY));
    assert_ok(sampler_choose(&sampler, logits, (int32_t[]){0, 1, 2, 1}, 4, &token));
    assert_true(token == 0 && logits[0] == 3 && logits[1] == 2.5f && logits[2] == -5.25f);
    sampler_free(&sampler);
}

static void biases_come_first_and_each_penalty_has_its_reach(void **state)
{
    (void)state;
    struct sampler sampler;
    struct sampling sampling = {.repetition_penalty = 2,
                                .presence_penalty = 1,
                                .frequency_penalty = 0.25f,
                                .penalty_tokens = {1, 2, 4},
                                .biases = &(struct score){1, 4},
                                .bias_count = 1};
    float logits[VOCABULARY] = {3, 8, -2, 1, 1};
    int32_t token;
    assert_ok(sampler_create(&sampler, &sampling, VOCABULARY));
    assert_ok(sampler_choose(&sampler, logits, (int32_t[]){0, 1, 2, 1}, 4, &token));
    assert_true(token == 1 && logits[0] == 2.75f && logits[1] == 4.5f && logits[2] == -3.25f);
    sampler_free(&sampler);
    assert_refused(sampling_check(&sampling, 1), "logit_bias");
}

static void xtc_leaves_the_least_of_the_top_choices(void **state)
{
    (void)state;
    struct sampling xtc = {.temperature = 1, .xtc_probability = 1, .xtc_threshold = 0.16f}, other = xtc;
    assert_draws(xtc, (double[]){10, 0, 5, 30, 15});
    other.top_p = 0.75f; /* which lifts 15% over the threshold */
    assert_draws(other, (double[]){0, 0, 0, 0, 15});
    other.spared = (struct tokens){&(int32_t){1}, 1, 1};
    assert_draws(other, (double[]){0, 40, 0, 0, 15});
    other = xtc;
    other.top_k = 2;
    assert_draws(other, (double[]){0, 0, 0, 30, 15});
    xtc.xtc_probability = 0.5f;
    assert_draws(xtc, (double[]){10 + 10 / 0.6, 40, 5 + 5 / 0.6, 30 + 30 / 0.6, 15 + 15 / 0.6});
}

static void scores_are_of_the_likeliest_possible_tokens(void **state)
{
    (void)state;
    const float logits[VOCABULARY] = {1, -INFINITY, 1 + logf(2), -INFINITY, 1};
    struct score scores[1 + VOCABULARY];
    assert_int_equal(score_tokens(logits, VOCABULARY, 4, 0, scores), 1);
    assert_int_equal(score_tokens(logits, VOCABULARY, 4, VOCABULARY, scores), 4);
    for (size_t i = 0; i < 4; i++) {
        assert_int_equal(scores[i].token, ((int[]){4, 2, 0, 4})[i]);
        assert_true(fabsf(scores[i].value - logf(i == 1 ? 0.5f : 0.25f)) < 1e-6);
    }
}

static void one_logit_that_is_no_number_is_a_failure(void **state)
{
    (void)state;
    struct sampler sampler;
    int32_t token = 0;
    assert_ok(sampler_create(&sampler, &(struct sampling){0}, VOCABULARY));
    for (size_t i = 0; i < VOCABULARY; i++) {
        float logits[VOCABULARY] = {1, 2, 3, 4, 5};
        logits[i] = NAN;
        assert_refused(sampler_choose(&sampler, logits, &token, 0, &token), "NaN or Inf");
    }
    sampler_free(&sampler);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_come_with_their_probabilities),
        cmocka_unit_test(filters_come_before_the_temperature),
        cmocka_unit_test(many_tokens_with_ties_keep_their_draft_policy),
        cmocka_unit_test(penalties_touch_recent_tokens_once),
        cmocka_unit_test(biases_come_first_and_each_penalty_has_its_reach),
        cmocka_unit_test(xtc_leaves_the_least_of_the_top_choices),
        cmocka_unit_test(scores_are_of_the_likeliest_possible_tokens),
        cmocka_unit_test(one_logit_that_is_no_number_is_a_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
