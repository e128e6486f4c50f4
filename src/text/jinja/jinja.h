/* Jinja, in the sandboxed environment that transformers gives to chat templates. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/json.h"

enum {
    JINJA_SOURCE_LIMIT = 1 << 20,  /* bytes of a template */
    JINJA_OUTPUT_LIMIT = 64 << 20, /* bytes written */
    JINJA_MEMORY_LIMIT = 512 << 20,
    JINJA_STEP_LIMIT = 100000000,
    JINJA_DEPTH_LIMIT = 400,     /* statements, expressions and values inside each other */
    JINJA_ARGUMENT_LIMIT = 2048, /* values held by the calls in progress */
    JINJA_RANGE_LIMIT = 100000,  /* the sandbox's own */
};

struct jinja_template;

/* Errors of both calls start with the template's line. */
struct jinja_template *jinja_parse(const char *source, size_t size);

/* Appends to `text`, or nothing if it fails. `variables` is an object. Threads may share a template. */
bool jinja_render(const struct jinja_template *template, const json_t *variables, struct buffer *text);

void jinja_free(struct jinja_template *template);

/* Narrows UTF-8 text as Python's str.strip does, or as rstrip does unless `both_ends`. */
void jinja_strip(const char **text, size_t *size, bool both_ends);
