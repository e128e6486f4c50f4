/* What chat.h promises its callers. test_chat.py checks the prompts themselves. */
#include "unit.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "text/chat.h"

/* With no template if `source` is NULL. */
static struct chat_template *load(const char *source)
{
    char folder[] = "/tmp/yoke-chat-XXXXXX";
    assert_non_null(mkdtemp(folder));
    char *path = format_text("%s/chat_template.jinja", folder);
    assert_ok(!source || file_write(path, source, strlen(source)));
    char *config = format_text("%s/tokenizer_config.json", folder);
    static const char tokens[] = "{\"bos_token\": \"<\"}";
    assert_ok(file_write(config, tokens, strlen(tokens)));
    struct chat_template *chat = chat_template_load(folder);
    unlink(config);
    free(config);
    unlink(path);
    rmdir(folder);
    free(path);
    assert_ok(chat);
    return chat;
}

static json_t *parse(const char *text)
{
    json_t *json = json_parse("the request", text, strlen(text));
    assert_ok(json);
    return json;
}

static void a_faulty_template_is_still_present(void **state)
{
    (void)state;
    struct chat_template *absent = load(NULL), *faulty = load("{% if");
    assert_false(chat_template_present(absent));
    assert_true(chat_template_present(faulty));
    chat_template_free(absent);
    chat_template_free(faulty);
}

static void appends_all_or_nothing(void **state)
{
    (void)state;
    struct chat_template *chat = load("b{{ messages[0].content + 'd' }}");
    json_t *good = parse("[{\"content\": \"c\"}]"), *bad = parse("[{\"content\": 1}]");
    struct buffer text = {0};
    buffer_append_text(&text, "a");
    assert_refused(chat_template_render(chat, bad, &text),
                   "line 1: cannot apply '+' to an integer and a string");
    assert_ok(chat_template_render(chat, good, &text));
    assert_string_equal(text.data, "abcd");
    buffer_free(&text);
    json_decref(good);
    json_decref(bad);
    chat_template_free(chat);
}

struct shared {
    struct chat_template *chat;
    json_t *request;
};

/* Returns NULL if a prompt is wrong. */
static void *render_many(void *context)
{
    const struct shared *shared = context;
    json_t *request = json_deep_copy(shared->request);
    bool right = true;
    for (int i = 0; right && i < 2000; i++) {
        struct buffer text = {0};
        right = chat_template_render(shared->chat, request, &text) && strcmp(text.data, "<r>a") == 0;
        buffer_free(&text);
    }
    right = right && json_equal(request, shared->request);
    json_decref(request);
    return right ? context : NULL;
}

static void threads_share_a_template_and_leave_the_request_alone(void **state)
{
    (void)state;
    struct shared shared = {
        load("{{ bos_token + messages[0].thinking + '>' }}{{ messages[0].content[0].text }}."),
        parse("{\"messages\": [{\"reasoning\": \"r\", \"name\": null, \"content\": [{\"text\": \"a\"}]}],"
              " \"continue_final_message\": true}"),
    };
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, render_many, &shared), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    json_decref(shared.request);
    chat_template_free(shared.chat);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_faulty_template_is_still_present),
        cmocka_unit_test(appends_all_or_nothing),
        cmocka_unit_test(threads_share_a_template_and_leave_the_request_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
