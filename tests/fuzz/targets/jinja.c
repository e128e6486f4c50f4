/* Sections: a template, and a chat request, which also serves as plain variables. */
#include "text/jinja/jinja.h"

#include <string.h>

#include "fuzz/harness.h"
#include "text/output_parser.h"

static void check_text(bool rendered, struct buffer *text)
{
    require(rendered ? is_utf8(text) && text->size <= JINJA_OUTPUT_LIMIT : text->size == 0);
    buffer_free(text);
}

/* This studies the template first, which takes many renders. */
static void render_conversation(const char *source, const json_t *request)
{
    struct chat_template *chat;
    struct buffer text = {0};
    if (attempt(chat = chat_template_load_with(scratch_folder(), source)))
        check_text(attempt(conversation_render(chat, request, NULL, &text)), &text);
    chat_template_free(chat);
}

bool fuzz_jinja(const struct input *input)
{
    struct span source = input->sections[0];
    struct jinja_template *template;
    if (!attempt(template = jinja_parse(source.data, source.size)))
        return false;
    json_t *request = section_json(input->sections[1]);
    if (!json_is_object(request)) {
        json_decref(request);
        request = json_new_object();
    }
    json_t *before = json_deep_copy(request);
    struct buffer text = {0};
    bool rendered = attempt(jinja_render(template, request, &text));
    check_text(rendered, &text);
    if (rendered && json_member(request, "messages"))
        render_conversation(source.data, request);
    require(json_equal(request, before));
    json_decref(before);
    json_decref(request);
    jinja_free(template);
    return rendered;
}
