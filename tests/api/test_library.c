/* The library with random weights, in each kind of layer that has a cache. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/model.h"
#include "base/file.h"
#include "base/random.h"
#include "unit.h"

enum { VOCABULARY = 70, LONGEST = 200, SEQUENCES = 3 };

static const char *const KINDS[] = {
    "\"model_type\": \"llama\"",
    "\"model_type\": \"muse_spark_text\", \"sliding_window\": 20, \"moe_hidden_size\": 32, "
    "\"num_local_experts\": 4",
    "\"model_type\": \"qwen3_5_text\", \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, "
    "\"linear_key_head_dim\": 9, \"linear_value_head_dim\": 16",
    "\"model_type\": \"deepseek_v3\", \"n_routed_experts\": 4, \"n_group\": 1, \"topk_group\": 1, "
    "\"q_lora_rank\": 16, "
    "\"kv_lora_rank\": 32, \"qk_nope_head_dim\": 8, \"qk_rope_head_dim\": 8, \"v_head_dim\": 8",
};

static yoke_load_settings settings_for(const char *kind)
{
    char *config = format_text(
        "{%s, \"num_hidden_layers\": 4, \"hidden_size\": 32, \"intermediate_size\": 48, \"vocab_size\": %d, "
        "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"head_dim\": 16, "
        "\"moe_intermediate_size\": 16, "
        "\"num_experts_per_tok\": 2, \"max_position_embeddings\": %d}",
        kind, VOCABULARY, LONGEST);
    assert_ok(config && file_write("config.json", config, strlen(config)));
    free(config);
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    settings.model = ".";
    settings.random_weights = true;
    settings.quantize = "nvfp4";
    settings.step_tokens = 50;
    return settings;
}

static bool keep_row(void *context, size_t position, const float *logits)
{
    return memcpy((float *)context + position * VOCABULARY, logits, VOCABULARY * sizeof *logits);
}

static size_t rows_compared;

static bool compare_row(struct sequence *sequence, size_t position, float *logits)
{
    assert_memory_equal(logits, (float *)sequence->context + position * VOCABULARY,
                        VOCABULARY * sizeof *logits);
    rows_compared++;
    return true;
}

static void neighbours_and_cache_hits_change_no_bit(void **state)
{
    (void)state;
    static float expected[SEQUENCES][LONGEST * VOCABULARY];
    for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++) {
        yoke_load_settings settings = settings_for(KINDS[kind]);
        yoke_model *alone = yoke_load(&settings), *shared = api_open(&settings, group_alone());
        assert_ok(alone && shared && api_load(shared, SEQUENCES));
        int32_t tokens[SEQUENCES][LONGEST] = {0};
        size_t wanted = rows_compared = 0;
        for (size_t round = 0; round < 8; round++) {
            for (size_t s = 0; s < SEQUENCES; s++) {
                uint64_t bits = random_bits(round, s);
                size_t count = 1 + bits % LONGEST, first = bits % 1009 % count;
                for (size_t i = bits % 1013 % LONGEST; i < LONGEST; i++)
                    tokens[s][i] = (int32_t)(random_bits(bits, i) % VOCABULARY);
                assert_ok(yoke_logits(alone, tokens[s], count, keep_row, expected[s]));
                struct sequence *sequence = &shared->scheduler.sequences[s];
                sequence->read = compare_row;
                sequence->context = expected[s];
                assert_ok(scheduler_submit(&shared->scheduler, sequence,
                                           (struct prompt){tokens[s], .count = count}, first));
                wanted += count - first;
            }
            assert_ok(scheduler_run(&shared->scheduler));
        }
        assert_int_equal(rows_compared, wanted);
        yoke_close(alone);
        yoke_close(shared);
    }
}

static bool take_three(void *context, const char *text, size_t size)
{
    (void)text;
    (void)size;
    return ++*(int *)context < 3;
}

static void a_model_goes_on_after_errors_and_interruptions(void **state)
{
    (void)state;
    yoke_load_settings settings = settings_for(KINDS[0]);
    yoke_model *model = yoke_load(&settings);
    assert_ok(model);
    yoke_generate_settings generate;
    yoke_generate_defaults(&generate, sizeof generate);
    const int32_t prompt[] = {1, 2, 3, VOCABULARY};
    assert_refused(yoke_generate(model, prompt, 4, &generate), "outside the model's vocabulary");
    assert_refused(yoke_generate(model, prompt, 0, &generate), "empty");
    assert_refused(yoke_report(model, 1), "no rank 1");
    assert_refused(yoke_follow(model), "rank 0 leads");

    int calls = 0;
    generate.on_text = take_three;
    generate.context = &calls;
    const yoke_reply *reply = yoke_generate(model, prompt, 3, &generate);
    assert_string_equal(reply->finish_reason, "interrupted");
    assert_int_equal(reply->token_count, 3);
    int32_t third = reply->tokens[2];
    generate.on_text = NULL;
    reply = yoke_generate(model, prompt, 3, &generate);
    assert_true(reply->token_count == LONGEST - 3 && reply->cached_tokens == 2 && reply->tokens[2] == third);
    yoke_close(model);
}

static void count_progress(void *context, size_t done, size_t total, double seconds_left)
{
    size_t *expected = context;
    assert_int_equal(done, smaller(*expected, total));
    assert_true(done < total || seconds_left == 0);
    *expected = done < total ? done + 50 : total;
}

/* The reply is that of a model which computes the whole prompt. */
static void assert_reply(yoke_model *model, const yoke_load_settings *settings, const int32_t *prompt,
                         size_t count, size_t cached)
{
    size_t progress = 0;
    yoke_generate_settings generate;
    yoke_generate_defaults(&generate, sizeof generate);
    generate.max_tokens = 20;
    generate.temperature = 1;
    yoke_model *fresh = yoke_load(settings);
    const yoke_reply *expected = yoke_generate(fresh, prompt, count, &generate);
    generate.on_progress = count_progress;
    generate.context = &progress;
    const yoke_reply *reply = yoke_generate(model, prompt, count, &generate);
    assert_ok(expected && reply);
    assert_string_equal(reply->text, expected->text);
    assert_int_equal(reply->cached_tokens, cached);
    assert_int_equal(progress, count - cached);
    yoke_close(fresh);
}

static void a_restored_cache_serves_the_prompts_that_it_can(void **state)
{
    (void)state;
    enum { SAVED = 110 };
    int32_t prompt[LONGEST];
    for (size_t i = 0; i < LONGEST; i++)
        prompt[i] = (int32_t)(random_bits(0, i) % VOCABULARY);
    for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++) {
        yoke_load_settings settings = settings_for(KINDS[kind]);
        yoke_model *saver = yoke_load(&settings), *model = yoke_load(&settings);
        size_t progress = 0, count;
        yoke_cache_settings saving;
        yoke_cache_defaults(&saving, sizeof saving);
        assert_refused(yoke_cache_prompt(saver, prompt, SAVED, &saving), "no file");
        saving.path = "cache";
        saving.note = "a note";
        saving.on_progress = count_progress;
        saving.context = &progress;
        assert_ok(yoke_cache_prompt(saver, prompt, SAVED, &saving));
        assert_int_equal(progress, SAVED);

        yoke_prompt_cache *cache = yoke_cache_open("cache");
        assert_ok(cache);
        assert_memory_equal(yoke_cache_tokens(cache, &count), prompt, SAVED * sizeof *prompt);
        assert_int_equal(count, SAVED);
        assert_string_equal(yoke_cache_note(cache), "a note");
        bool goes_back = !model->leader.cost.window && !model->leader.cost.recurrent;
        assert_ok(yoke_cache_restore(model, cache));
        assert_reply(model, &settings, prompt, SAVED - 4, goes_back ? SAVED - 5 : 0);
        assert_ok(yoke_cache_restore(model, cache));
        assert_reply(model, &settings, prompt, SAVED + 60, SAVED);

        assert_ok(truncate("cache", 8000) == 0 && remove("cache") == 0);
        assert_refused(yoke_cache_restore(model, cache), "cut off");
        assert_reply(model, &settings, prompt, SAVED + 1, 0);
        yoke_cache_close(cache);
        yoke_close(saver);
        yoke_close(model);
    }
}

static void settings_of_an_earlier_size_get_defaults(void **state)
{
    (void)state;
    yoke_load_settings settings = settings_for(KINDS[0]);
    yoke_model *model = yoke_load(&settings);
    yoke_generate_settings generate;
    memset(&generate, 0xff, sizeof generate);
    yoke_generate_defaults(&generate, offsetof(yoke_generate_settings, top_p));
    assert_ok(model && yoke_generate(model, (int32_t[]){1}, 1, &generate));
    yoke_close(model);
    settings.size++;
    assert_refused(yoke_load(&settings), "a later yoke");
    assert_refused(yoke_load(&(yoke_load_settings){.model = "."}), "defaults function");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_and_cache_hits_change_no_bit),
        cmocka_unit_test(a_model_goes_on_after_errors_and_interruptions),
        cmocka_unit_test(a_restored_cache_serves_the_prompts_that_it_can),
        cmocka_unit_test(settings_of_an_earlier_size_get_defaults),
    };
    char folder[] = "/tmp/yoke-library-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0)
        return EXIT_FAILURE;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return remove("config.json") || rmdir(folder) || failures;
}
