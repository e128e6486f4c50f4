#include "engine/fake_executor.h"
#include "engine/scheduler.h"

enum { SEQUENCES = 6 };

static struct fake_executor fake;
static struct scheduler scheduler;

static struct completion {
    size_t prompt, length, taken;
    bool failed;
} completions[SEQUENCES];

/* Every sample must come once, in order, and be what the model gives for the sequence alone. */
static bool take(struct sequence *sequence, size_t position, const struct sample *sample)
{
    struct completion *completion = sequence->context;
    assert_int_equal(position + 1, completion->prompt + completion->taken);
    assert_int_equal(sample->token, fake_next_token(&fake, sequence->tokens.ids, position + 1));
    return ++completion->taken == completion->length || tokens_append(&sequence->tokens, &sample->token, 1);
}

static void note_failure(struct sequence *sequence, bool passing)
{
    assert_true(passing);
    ((struct completion *)sequence->context)->failed = true;
}

/* Prompts of one seed start alike. */
static void submit(size_t index, uint64_t seed, size_t prompt, size_t length)
{
    static const struct token_consumer consumer = {.take = take};
    struct sequence *sequence = &scheduler.sequences[index];
    int32_t tokens[FAKE_CONTEXT];
    for (size_t i = 0; i < prompt; i++)
        tokens[i] = (int32_t)(random_bits(seed, i) % FAKE_VOCABULARY);
    completions[index] = (struct completion){.prompt = prompt, .length = length};
    sequence->consumer = &consumer;
    sequence->fail = note_failure;
    sequence->context = &completions[index];
    assert_ok(scheduler_submit(&scheduler, sequence, (struct prompt){tokens, .count = prompt}, prompt - 1));
    sequence->drafts.draft_limit = (struct draft_limit){prompt + length, SIZE_MAX, NULL};
}

static void start(size_t stages, size_t cached_pages)
{
    fake_executor_open(&fake, stages, SEQUENCES, cached_pages);
    memset(completions, 0, sizeof completions);
    assert_ok(scheduler_create(&scheduler, &fake.executor));
}

static void run_to_end(void)
{
    assert_ok(scheduler_run(&scheduler));
    for (size_t i = 0; i < SEQUENCES; i++)
        assert_int_equal(completions[i].taken, completions[i].length);
}

/* No page may be left once the sequences and the prefix cache let go. */
static void finish(void)
{
    for (size_t i = 0; i < SEQUENCES; i++)
        scheduler_release(&scheduler, &scheduler.sequences[i]);
    prefix_cache_prune(&scheduler.prefix_cache, 0);
    assert_int_equal(pages_held(&scheduler.pools[CACHE_GROUP_FULL]), 0);
    scheduler_free(&scheduler);
}

static void prefill_is_chunked_and_each_token_computed_once(void **state)
{
    (void)state;
    start(1, 0);
    submit(0, 1, 2 * FAKE_ROWS + 10, 5);
    run_to_end();
    assert_int_equal(fake.submitted, 3 + 4);
    assert_int_equal(fake.rows, 2 * FAKE_ROWS + 10 + 4);
    finish();
}

static void sequences_decode_in_one_batch(void **state)
{
    (void)state;
    start(1, 0);
    for (size_t i = 0; i < SEQUENCES; i++)
        submit(i, i, 4, 20);
    run_to_end();
    assert_int_equal(fake.most_chunks, SEQUENCES);
    assert_int_equal(fake.submitted, 20);
    finish();
}

static void a_long_prefill_does_not_stall_decoding(void **state)
{
    (void)state;
    start(1, 0);
    submit(0, 1, 4, 30);
    assert_ok(scheduler_advance(&scheduler));
    submit(1, 2, 400, 1);
    for (size_t steps = 1; completions[1].taken == 0; steps++) {
        assert_int_equal(completions[0].taken, steps);
        assert_ok(scheduler_advance(&scheduler));
    }
    run_to_end();
    finish();
}

static void a_pipeline_has_a_step_in_flight_for_each_stage(void **state)
{
    (void)state;
    start(3, 0);
    for (size_t i = 0; i < SEQUENCES; i++)
        submit(i, i, 1, 10);
    run_to_end();
    assert_int_equal(fake.most_in_flight, 3);
    assert_int_equal(fake.most_chunks, SEQUENCES / 3);
    finish();
}

static void the_prefix_cache_spares_whole_pages(void **state)
{
    (void)state;
    start(1, 16);
    submit(0, 1, 2 * PAGE_TOKENS + 30, 1);
    run_to_end();
    scheduler_release(&scheduler, &scheduler.sequences[0]);
    fake.rows = 0;
    submit(1, 1, 2 * PAGE_TOKENS + 50, 1);
    run_to_end();
    assert_int_equal(fake.rows, 50);
    finish();
}

static void accepted_draft_tokens_save_steps(void **state)
{
    (void)state;
    start(1, 0);
    fake.repeats = fake.executor.info.uses_ngrams = fake.executor.info.always_speculates = true;
    fake.executor.info.max_draft_tokens = 7;
    submit(0, 1, 10, 200);
    run_to_end();
    const struct draft_counts *counts = &scheduler.sequences[0].drafts.counts;
    assert_true(counts->accepted > 100 && counts->drafted > counts->accepted);
    assert_int_equal(fake.submitted, 200 - counts->accepted);
    finish();
}

static void a_sequence_that_keeps_losing_ranks_fails(void **state)
{
    (void)state;
    start(2, 0);
    fake.always_fails = true;
    submit(0, 1, 10, 5);
    assert_ok(scheduler_run(&scheduler));
    assert_true(completions[0].failed);
    assert_int_equal(fake.recoveries, fake.executor.info.max_restarts + 1);
    assert_refused(false, "ranks were lost 3 times before the next token; last, lost rank 1");
    finish();
}

static void any_mix_of_arrivals_cancellations_and_faults_gives_the_right_tokens(void **state)
{
    (void)state;
    size_t recoveries = 0;
    for (uint64_t seed = 0; seed < 60; seed++) {
        start(1 + seed % 4, seed % 3 * 8);
        fake.repeats = fake.executor.info.uses_ngrams = fake.executor.info.always_speculates = seed % 5 < 2;
        fake.executor.info.max_draft_tokens = fake.repeats ? 5 : 0;
        fake.executor.info.max_restarts = SIZE_MAX;
        scheduler.kv_epoch = fake.executor.info.kv_epoch = seed % 7 > 1;
        for (size_t turn = 0; turn < 150; turn++) {
            uint64_t bits = random_bits(seed, turn);
            size_t index = bits % SEQUENCES;
            if ((bits >> 8) % 6 == 0) {
                scheduler_release(&scheduler, &scheduler.sequences[index]);
                submit(index, (bits >> 16) % 2, 1 + (bits >> 24) % 300, 1 + (bits >> 40) % 60);
            }
            if ((bits >> 48) % 50 == 0)
                fake.failing_step = 1;
            assert_ok(scheduler_advance(&scheduler));
        }
        run_to_end();
        recoveries += fake.recoveries;
        finish();
    }
    assert_true(recoveries > 60);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prefill_is_chunked_and_each_token_computed_once),
        cmocka_unit_test(sequences_decode_in_one_batch),
        cmocka_unit_test(a_long_prefill_does_not_stall_decoding),
        cmocka_unit_test(a_pipeline_has_a_step_in_flight_for_each_stage),
        cmocka_unit_test(the_prefix_cache_spares_whole_pages),
        cmocka_unit_test(accepted_draft_tokens_save_steps),
        cmocka_unit_test(a_sequence_that_keeps_losing_ranks_fails),
        cmocka_unit_test(any_mix_of_arrivals_cancellations_and_faults_gives_the_right_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
