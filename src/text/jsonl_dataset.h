/* Data sets in JSONL, with the three forms of row that mlx-lm takes. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "base/json.h"

/* The names of a row's members, or NULL for the usual ones. */
struct sample_columns {
    const char *prompt, *completion, *messages, *text;
};

/* The row has "text", or else is a chat request without a generation prompt. It may set `enough`. */
typedef bool sample_visitor(void *context, json_t *row, bool *enough);

/* Passes over blank lines. Errors start with `name` and the line's number. */
bool samples_visit(const char *name, const struct buffer *text, const struct sample_columns *columns,
                   sample_visitor *visit, void *context);
