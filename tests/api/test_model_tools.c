/* yoke/convert.h, plan.h and train.h. The commands' tests cover what they compute. */
#include "base/json.h"
#include "folder.h"
#include "yoke/convert.h"
#include "yoke/plan.h"
#include "yoke/train.h"

#define assert_invalid(call, words)                                                                          \
    do {                                                                                                     \
        assert_refused(call, words);                                                                         \
        assert_int_equal(yoke_error_code(), YOKE_INVALID);                                                   \
    } while (0)

static bool fits(const yoke_load_settings *model, const yoke_plan_settings *settings, size_t ranks)
{
    char *text = yoke_plan(model, settings);
    assert_ok(text);
    json_t *plan = json_parse("the plan", text, strlen(text));
    bool result = json_is_true(json_member(plan, "fits"));
    assert_int_equal(json_array_size(json_member(plan, "ranks")), ranks);
    json_decref(plan);
    yoke_free(text);
    return result;
}

static void a_plan_needs_only_a_config(void **state)
{
    (void)state;
    put_file("{\"model_type\": \"llama\", \"num_hidden_layers\": 4}", "./config.json");
    yoke_load_settings model;
    yoke_plan_settings settings;
    yoke_load_defaults(&model, sizeof model);
    yoke_plan_defaults(&settings, sizeof settings);
    model.model = ".";
    settings.machines = "2xm3-ultra-512";
    assert_true(fits(&model, &settings, 2));
    settings.memory_limits = (size_t[]){300000000, 300000000, 300000000};
    settings.memory_limit_count = 1;
    assert_false(fits(&model, &settings, 2));
    settings.memory_limit_count = 3;
    assert_invalid(yoke_plan(&model, &settings), "memory_limits has 3 values for 2 ranks");
}

static void converting_names_the_setting_at_fault(void **state)
{
    (void)state;
    yoke_convert_settings settings;
    yoke_convert_defaults(&settings, sizeof settings);
    assert_invalid(yoke_convert(&settings), "model and output");
    settings.model = settings.output = ".";
    assert_refused(yoke_convert(&settings), "exists already");
    assert_int_equal(yoke_error_code(), YOKE_EXISTS);
    settings.modelopt = true;
    assert_invalid(yoke_convert(&settings), "modelopt needs nvfp4");
}

static void training_names_the_setting_at_fault(void **state)
{
    (void)state;
    yoke_group *job = yoke_group_join(NULL);
    yoke_train_settings settings;
    yoke_train_defaults(&settings, sizeof settings);
    assert_invalid(yoke_train(job, &settings), "model, data");
    settings.model = settings.data = ".";
    settings.optimizer = "lion";
    assert_invalid(yoke_train(job, &settings), "lion");
    settings.batch_size = 0;
    assert_invalid(yoke_train(job, &settings), "batch_size must be from 1");
    yoke_group_leave(job);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        unit_test_in_folder(a_plan_needs_only_a_config),
        unit_test_in_folder(converting_names_the_setting_at_fault),
        unit_test_in_folder(training_names_the_setting_at_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
