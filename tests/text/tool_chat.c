/* Renders a JSON array of jobs from stdin, and prints an array of {text} or {error}.
 * A job is {template, variables} for the interpreter alone, or {folder, request} for a model's template. */
#include <stdio.h>

#include "base/json.h"
#include "printing.h"
#include "text/chat.h"
#include "text/jinja/jinja.h"

static bool render_template(const json_t *job, struct buffer *text)
{
    const json_t *source = json_member(job, "template");
    struct jinja_template *template = jinja_parse(json_string_value(source), json_string_length(source));
    bool ok = template && jinja_render(template, json_member(job, "variables"), text);
    jinja_free(template);
    return ok;
}

static bool render_chat(const json_t *job, struct buffer *text)
{
    struct chat_template *chat = chat_template_load(json_text(job, "folder"));
    bool ok = chat ? chat_template_render(chat, json_get(job, "request"), text) : failure_within("loading");
    chat_template_free(chat);
    return ok;
}

int main(void)
{
    json_t *jobs = json_read("-");
    if (!jobs) {
        fprintf(stderr, "%s\n", error_message());
        return 1;
    }
    json_t *results = json_new_array();
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *job = json_array_get(jobs, i);
        struct buffer text = {0};
        bool ok = json_member(job, "folder") ? render_chat(job, &text) : render_template(job, &text);
        json_array_append_new(results, ok ? json_pack("{s:s%}", "text", text.data, text.size)
                                          : json_pack("{s:s}", "error", error_message()));
        buffer_free(&text);
    }
    int status = print_value(results) != 0;
    json_decref(results);
    json_decref(jobs);
    return status;
}
