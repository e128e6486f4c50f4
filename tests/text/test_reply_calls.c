/* What output_parser.h promises of timing and threads. test_reply.py checks the syntaxes. */
#include "unit.h"

#include <pthread.h>
#include <string.h>

#include "base/memory.h"
#include "text/output_parser.h"

static struct chat_template *load(void)
{
    struct chat_template *chat = chat_template_load_with(
        "no folder", "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}");
    assert_ok(chat);
    return chat;
}

static bool keep(void *text, const struct output_delta *piece)
{
    return buffer_append(text, piece->text, piece->size);
}

static bool refuse(void *context, const struct output_delta *piece)
{
    (void)context, (void)piece;
    return failure("the client has left");
}

static void text_is_held_only_while_it_is_in_doubt(void **state)
{
    (void)state;
    static const char *const steps[][2] = {{"<thi", ""},
                                           {"nk>\na\n", "a"},
                                           {"</t", ""},
                                           {"x", "\n</tx"},
                                           {"\n</think>\n", ""},
                                           {"\nb\xf0\x9f", "b"},
                                           {"\x98\x80 E", "😀 "},
                                           {"Nx\n\n<tool_", "ENx\n"},
                                           {"call>{\"name\": \"f\"}", ""},
                                           {"</tool_call>", "{}"},
                                           {"cEN", "c"},
                                           {"Dd", ""},
                                           {"e", ""}};
    struct chat_template *chat = load();
    json_t *tools = json_pack("[{s{ss}}]", "function", "name", "f"), *stops = json_pack("[s]", "END");
    struct buffer text = {0};
    struct output_parser *parser = output_parser_create(
        &(struct reply_form){.tool_format = tool_format_of(chat), .tools = tools, .stops = stops}, keep,
        &text);
    assert_ok(parser && buffer_append_text(&text, ""));
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        assert_ok(output_parser_push(parser, steps[i][0], strlen(steps[i][0])));
        assert_string_equal(text.data, steps[i][1]);
        buffer_truncate(&text, 0);
    }
    assert_ptr_equal(output_parser_stop(parser), json_array_get(stops, 0));
    output_parser_free(parser);
    buffer_free(&text);
    json_decref(tools);
    json_decref(stops);
    chat_template_free(chat);
}

static void a_reader_can_fail(void **state)
{
    (void)state;
    struct output_parser *parser = output_parser_create(&(struct reply_form){0}, refuse, NULL);
    assert_ok(parser);
    assert_refused(output_parser_push(parser, "a", 1), "the client has left");
    output_parser_free(parser);
}

struct job {
    const struct chat_template *chat;
    const json_t *request;
    struct buffer prompt;
    pthread_t thread;
};

static void *render(void *context)
{
    struct job *job = context;
    return conversation_render(job->chat, job->request, NULL, &job->prompt) ? job : NULL;
}

static void threads_share_a_template_from_its_first_use(void **state)
{
    (void)state;
    struct chat_template *chat = load();
    json_t *request = json_pack("[{ss s[{ss}]}]", "role", "developer", "content", "text", "a");
    struct job jobs[8];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (struct job){.chat = chat, .request = request};
        assert_int_equal(pthread_create(&jobs[i].thread, NULL, render, &jobs[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        void *done;
        pthread_join(jobs[i].thread, &done);
        assert_non_null(done);
        assert_string_equal(jobs[i].prompt.data, "system: a;");
        buffer_free(&jobs[i].prompt);
    }
    json_decref(request);
    chat_template_free(chat);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(text_is_held_only_while_it_is_in_doubt),
                                       cmocka_unit_test(a_reader_can_fail),
                                       cmocka_unit_test(threads_share_a_template_from_its_first_use)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
