#include "text/jinja/jinja.h"

#include <stdlib.h>

#include "text/jinja/evaluate.h"
#include "text/jinja/strings.h"

struct jinja_template {
    struct arena arena;
    const struct node *statements;
};

struct render_job {
    struct value text; /* the source, or the output */
    const struct node *statements;
    const json_t *variables;
};

static void parse(struct render_state *run, void *context)
{
    struct render_job *job = context;
    if (job->text.size > JINJA_SOURCE_LIMIT)
        run_fail(run, "the template is larger than the limit of %d bytes", JINJA_SOURCE_LIMIT);
    job->statements = tree_parse(run, job->text);
}

struct jinja_template *jinja_parse(const char *source, size_t size)
{
    struct render_state run = {0};
    struct render_job job = {.text = value_string(source, size)};
    struct jinja_template *template = run_guarded(&run, parse, &job) ? allocate(1, sizeof *template) : NULL;
    if (template)
        *template = (struct jinja_template){run.arena, job.statements};
    else
        arena_free(&run.arena);
    return template;
}

static void render(struct render_state *run, void *context)
{
    struct render_job *job = context;
    run->arguments = run_allocate(run, JINJA_ARGUMENT_LIMIT, sizeof *run->arguments);
    struct jinja_scope *scope = scope_open(run, NULL);
    scope->variables = value_from_json(run, job->variables);
    node_execute(run, scope, job->statements, &job->text);
}

bool jinja_render(const struct jinja_template *template, const json_t *variables, struct buffer *text)
{
    struct render_state run = {0};
    struct render_job job = {value_text(""), template->statements, variables};
    bool ok = run_guarded(&run, render, &job) && buffer_append(text, job.text.text, job.text.size);
    arena_free(&run.arena);
    return ok;
}

void jinja_free(struct jinja_template *template)
{
    if (template)
        arena_free(&template->arena);
    deallocate(template);
}

void jinja_strip(const char **text, size_t *size, bool both_ends)
{
    struct value stripped = string_trim(value_string(*text, *size), both_ends ? BOTH : RIGHT);
    *text = stripped.text;
    *size = stripped.size;
}
