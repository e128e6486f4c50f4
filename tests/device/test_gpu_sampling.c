/* The conformance suite, for sampling. What is certain must equal the host's, and draws must have its
 * probabilities.
 */
#include "device/pair.h"

enum { WIDE = 1531, NARROW = 43 };

/* The program's logits are its input. */
static void load_logits(struct pair *pair, size_t vocabulary)
{
    *pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair->graph, vocabulary);
    load_pair(pair, x, yoke_apply(OP_FLOOR, x),
              (struct program_settings){.capacity.rows = HEAD_ROWS, .vocabulary = vocabulary});
}

static void sample_all(struct program *program, const float *logits, const struct sample_request *requests,
                       size_t rows, struct sample *samples)
{
    run_program(program, &(struct step){.rows = rows}, logits);
    for (size_t first = 0, count; first < rows; first += count) {
        count = rows - first;
        assert_ok(program_sample(program, requests + first, &count) && finish(program));
        memcpy(samples + first, program_samples(program), count * sizeof *samples);
    }
}

static void assert_same_sample(const struct sample *expected, const struct sample *found)
{
    assert_int_equal(expected->status, found->status);
    assert_int_equal(expected->token, found->token);
    assert_int_equal(expected->score_count, found->score_count);
    for (size_t i = 0; i < expected->score_count; i++) {
        assert_int_equal(expected->scores[i].token, found->scores[i].token);
        assert_below(fabsf(expected->scores[i].value - found->scores[i].value), 2e-5, "a logprob");
    }
}

/* Whole numbers make many ties. Long histories are more than the device takes at once. */
static void greedy_choices_masks_penalties_and_logprobs(void **state)
{
    (void)state;
    static int32_t history[4 * WIDE];
    static uint8_t masks[3][WIDE];
    struct pair pair;
    load_logits(&pair, WIDE);
    for (size_t i = 0; i < COUNT_OF(history); i++)
        history[i] = (int32_t)(random_bits(1, i) % WIDE);
    for (size_t i = 0; i < WIDE; i++) {
        masks[0][i] = random_bits(2, i) % 3 == 0;
        masks[1][i] = i == WIDE - 1 || i == 40;
    }
    const struct score biases[] = {{5, 3.5f}, {history[99], 6}, {5, 4}};
    const struct sampling plain = {0}, biased = {.biases = biases, .bias_count = COUNT_OF(biases)};
    const struct sampling penalised = {.repetition_penalty = 1.5f,
                                       .presence_penalty = 0.25f,
                                       .frequency_penalty = -0.5f,
                                       .penalty_tokens = {300, 20, SIZE_MAX},
                                       .biases = biases,
                                       .bias_count = 2};
    const struct sampling only_the_best = {.temperature = 2, .top_k = 1};
    const struct sample_request cases[] = {
        {.sampling = &plain},
        {.sampling = &biased},
        {.sampling = &only_the_best},
        {.sampling = &plain, .allowed = masks[0]},
        {.sampling = &biased, .allowed = masks[1]},
        {.sampling = &plain, .allowed = masks[2]},
        {.sampling = &plain, .mode = SAMPLE_FORCE, .token = 77},
        {.sampling = &biased, .mode = SAMPLE_SCORE, .token = WIDE - 1},
        {.sampling = &plain, .vocabulary = WIDE + 9},
        {.sampling = &plain, .vocabulary = 100},
        {.sampling = &plain},
    };
    struct sample_request requests[HEAD_ROWS];
    struct sample samples[SIDES][HEAD_ROWS];
    for (size_t round = 0; round < 2; round++) {
        for (size_t row = 0; row < HEAD_ROWS; row++) {
            struct sample_request *request = &requests[row];
            *request = round == 0 && row < COUNT_OF(cases) ? cases[row]
                                                           : (struct sample_request){.sampling = &penalised};
            request->row = row;
            request->vocabulary = request->vocabulary ? request->vocabulary : WIDE;
            request->history = history;
            request->history_count = round ? COUNT_OF(history) - row : 100 + row;
            request->scored = round == 0 && row != 20;
            request->alternatives = row % 3 ? row % 4 : MOST_ALTERNATIVES;
        }
        float *logits = random_input(&pair.part, HEAD_ROWS, round, 6);
        logits[10 * WIDE + 700] = round ? 0 : NAN;
        for (size_t side = 0; side < SIDES; side++)
            sample_all(pair.programs[side], logits, requests, HEAD_ROWS, samples[side]);
        for (size_t row = 0; row < HEAD_ROWS; row++)
            assert_same_sample(&samples[ORACLE][row], &samples[TESTED][row]);
        free(logits);
    }
    close_pair(&pair);
}

static void count_draws(struct program *program, const float *logits, const struct sampling *sampling,
                        size_t draws, double *counts)
{
    static const int32_t history[1 << 16];
    struct sample_request requests[HEAD_ROWS];
    struct sample samples[HEAD_ROWS];
    for (size_t first = 0; first < draws; first += HEAD_ROWS) {
        for (size_t row = 0; row < HEAD_ROWS; row++)
            requests[row] =
                (struct sample_request){row, NARROW, sampling, history, .history_count = first + row};
        sample_all(program, logits, requests, HEAD_ROWS, samples);
        for (size_t row = 0; row < HEAD_ROWS; row++)
            counts[samples[row].token]++;
    }
}

/* The host's probabilities come from many more draws. Each count must be within four deviations. */
static void draws_have_the_draft_policy_of_the_hosts(void **state)
{
    (void)state;
    enum { DRAWS = 1024, HOST_DRAWS = 1 << 16 };
    int32_t spared[] = {11};
    const struct sampling cases[] = {
        {.temperature = 1},
        {.temperature = 2.5f, .top_k = 5, .seed = 1},
        {.temperature = 1.5f, .top_p = 0.8f},
        {.temperature = 3, .min_p = 0.1f},
        {.temperature = 2,
         .top_p = 0.9f,
         .top_k = 6,
         .xtc_probability = 0.7f,
         .xtc_threshold = 0.08f,
         .spared = {spared, 1, 1}},
    };
    struct pair pair;
    float logits[HEAD_ROWS * NARROW];
    load_logits(&pair, NARROW);
    for (size_t i = 0; i < COUNT_OF(logits); i++)
        logits[i] = -floorf(1.7f * sqrtf((float)(i % NARROW * 4 % NARROW)));
    for (const struct sampling *sampling = cases; sampling < cases + COUNT_OF(cases); sampling++) {
        double expected[NARROW] = {0}, found[NARROW] = {0};
        count_draws(pair.programs[ORACLE], logits, sampling, HOST_DRAWS, expected);
        count_draws(pair.programs[TESTED], logits, sampling, DRAWS, found);
        for (size_t token = 0; token < NARROW; token++) {
            double mean = expected[token] * DRAWS / HOST_DRAWS, slack = sampling == cases || mean > 0 ? 1 : 0;
            assert_below(fabs(found[token] - mean), 4 * sqrt(mean) + slack, "a token's count");
        }
    }
    close_pair(&pair);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(greedy_choices_masks_penalties_and_logprobs),
        cmocka_unit_test(draws_have_the_draft_policy_of_the_hosts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
