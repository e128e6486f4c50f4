/* Writes tools, calls and results as text, for templates that cannot. Each call appends, and a run of them
 * needs one check, of the buffer. */
#pragma once

#include "text/output_parser/tool_format.h"

/* As a template's tojson does. */
void tool_prompt_write_json(struct buffer *text, const json_t *value);

void tool_prompt_write_tools(struct buffer *text, const struct markup *markup, const json_t *tools);

/* `calls` are a message's, with objects as their arguments. They follow its content in `text`. */
void tool_prompt_write_calls(struct buffer *text, const struct markup *markup, const json_t *calls);

void tool_prompt_write_result(struct buffer *text, struct span result);
