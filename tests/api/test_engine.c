/* yoke/engine.h, with random weights. Without a tokenizer, a token's text is its id. */
#include <math.h>
#include <poll.h>
#include <pthread.h>

#include "base/json.h"
#include "folder.h"
#include "yoke/engine.h"

enum { CONTEXT = 4000, THREADS = 8, LENGTH = 24 };

static const char ENDLESS[] = "{\"prompt\": [1], \"n\": 64, \"stream\": true}";

static yoke_load_settings load;
static yoke_engine_settings settings;

static int prepare(void **state)
{
    int status = enter_folder(state);
    put_file("{\"model_type\": \"llama\", \"num_hidden_layers\": 2, \"hidden_size\": 32, "
             "\"intermediate_size\": 48, "
             "\"vocab_size\": 70, \"num_attention_heads\": 2, \"max_position_embeddings\": 4000, "
             "\"eos_token_id\": null}",
             "./config.json");
    yoke_load_defaults(&load, sizeof load);
    load.model = ".";
    load.random_weights = true;
    load.threads = 1;
    yoke_engine_defaults(&settings, sizeof settings);
    return status;
}

static yoke_engine *open_engine(void)
{
    yoke_engine *engine = yoke_engine_open(&load, &settings);
    assert_ok(engine);
    return engine;
}

static yoke_request *submit(yoke_engine *engine, const char *json)
{
    return yoke_submit(engine, YOKE_COMPLETION, json, strlen(json));
}

static const yoke_event *poll_until(yoke_request *request, yoke_event_kind kind)
{
    const yoke_event *event;
    while ((event = yoke_poll(request, INFINITY))->kind != kind)
        assert_true(event->kind < YOKE_EVENT_NONE);
    return event;
}

struct caller {
    yoke_engine *engine;
    int32_t prompt, tokens[LENGTH];
    size_t count;
    pthread_t thread;
};

/* It first leaves a request of its own unfinished. */
static void *call(void *argument)
{
    struct caller *self = argument;
    char json[128];
    snprintf(json, sizeof json, "{\"prompt\": [%d], \"max_tokens\": %d, \"temperature\": 1, \"seed\": 5}",
             self->prompt, LENGTH);
    yoke_request_free(submit(self->engine, json));
    yoke_request *request = submit(self->engine, json);
    for (const yoke_event *event; request && (event = yoke_poll(request, INFINITY))->kind < YOKE_EVENT_NONE;)
        if (event->kind == YOKE_EVENT_TOKEN && self->count < LENGTH)
            self->tokens[self->count++] = event->token;
    yoke_request_free(request);
    return NULL;
}

static void threads_get_what_yoke_generate_gives_alone(void **state)
{
    (void)state;
    struct caller callers[THREADS];
    settings.max_sequences = 3;
    yoke_engine *engine = open_engine();
    for (int i = 0; i < THREADS; i++) {
        callers[i] = (struct caller){engine, .prompt = 3 + i};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call, &callers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(callers[i].thread, NULL);
    yoke_engine_close(engine);

    yoke_model *model = yoke_load(&load);
    yoke_generate_settings generate;
    yoke_generate_defaults(&generate, sizeof generate);
    generate.max_tokens = LENGTH;
    generate.temperature = 1;
    generate.seed = 5;
    for (int i = 0; i < THREADS; i++) {
        const yoke_reply *reply = yoke_generate(model, &callers[i].prompt, 1, &generate);
        assert_ok(reply);
        assert_true(callers[i].count > 0 && callers[i].count == reply->token_count);
        assert_memory_equal(callers[i].tokens, reply->tokens, reply->token_count * sizeof *reply->tokens);
    }
    yoke_close(model);
}

static void events_carry_logprobs_stop_strings_and_usage(void **state)
{
    (void)state;
    yoke_engine *engine = open_engine();
    yoke_request *request =
        submit(engine,
               "{\"prompt\": [1, 2, 3], \"logprobs\": 2, \"logit_bias\": {\"7\": 100}, \"stop\": \"7 7 7\"}");
    assert_ok(request);
    const yoke_request_info *info = yoke_request_describe(request);
    assert_true(info->choice_count == 1 && info->prompt_tokens[0] == 3 && info->top_logprobs == 2);
    assert_int_equal(poll(&(struct pollfd){info->descriptor, POLLIN, 0}, 1, 60000), 1);
    const yoke_event *event = yoke_poll(request, 0);
    assert_true(event->kind == YOKE_EVENT_TOKEN && event->token == 7 && event->logprob_count == 3);
    assert_true(event->logprobs[0].token == 7 && event->logprobs[1].value >= event->logprobs[2].value);
    event = poll_until(request, YOKE_EVENT_FINISH);
    assert_string_equal(event->finish_reason, "stop");
    assert_string_equal(event->text, "7 7 7");
    assert_int_equal(event->completion_tokens, 3);
    yoke_cancel(request);
    for (int i = 0; i < 2; i++)
        assert_int_equal(yoke_poll(request, INFINITY)->kind, YOKE_EVENT_DONE);
    yoke_request_free(request);

    char *text = yoke_engine_status(engine);
    json_t *status = json_parse("the status", text, strlen(text));
    assert_true(json_text_is(status, "status", "ok"));
    assert_int_equal(json_integer_value(json_member(status, "context")), CONTEXT);
    json_decref(status);
    yoke_free(text);
    yoke_engine_close(engine);
}

static void assert_code(const void *result, yoke_code code, const char *words)
{
    assert_refused(result, words);
    assert_int_equal(yoke_error_code(), code);
}

static void each_failure_has_its_code(void **state)
{
    (void)state;
    settings.max_sequences = 0;
    assert_code(yoke_engine_open(&load, &settings), YOKE_INVALID, "max_sequences");
    settings.max_sequences = 1;
    settings.max_queue = 1;
    yoke_engine *engine = open_engine();
    assert_code(submit(engine, "{"), YOKE_INVALID, "the request");
    assert_code(submit(engine, "{\"prompt\": [1], \"top_p\": \"all\"}"), YOKE_INVALID, "top_p");
    char *json = format_text("{\"prompt\": \"%*s\"}", CONTEXT, "");
    assert_code(submit(engine, json), YOKE_CONTEXT_LENGTH, "too long");
    free(json);

    yoke_request *request = submit(engine, ENDLESS);
    assert_ok(request);
    poll_until(request, YOKE_EVENT_TEXT);
    assert_code(submit(engine, ENDLESS), YOKE_BUSY, "queue");
    yoke_cancel(request);
    assert_int_equal(poll_until(request, YOKE_EVENT_ERROR)->code, YOKE_CANCELLED);
    assert_int_equal(yoke_poll(request, INFINITY)->code, YOKE_CANCELLED);
    yoke_request_free(request);

    assert_ok(request = submit(engine, ENDLESS));
    yoke_engine_abort(engine);
    assert_int_equal(poll_until(request, YOKE_EVENT_ERROR)->code, YOKE_UNAVAILABLE);
    assert_code(submit(engine, ENDLESS), YOKE_UNAVAILABLE, "shutting down");
    yoke_request_free(request);
    yoke_engine_close(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(threads_get_what_yoke_generate_gives_alone, prepare, remove_folder),
        cmocka_unit_test_setup_teardown(events_carry_logprobs_stop_strings_and_usage, prepare, remove_folder),
        cmocka_unit_test_setup_teardown(each_failure_has_its_code, prepare, remove_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
