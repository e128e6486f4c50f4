/* Brings a client's messages into one form. */
#pragma once

#include "text/output_parser/tool_format.h"

/* Appends a copy of each message to the array `tidied`. In the copies:
 * - `role` is system, user, assistant or tool, and `content` is a string;
 * - reasoning is the string `reasoning_content`, or absent;
 * - `tool_calls` is absent or has calls, each with a `function` whose `arguments` are an object.
 * The copies, their calls and their functions are new, for the caller to change. */
bool messages_tidy(json_t *tidied, const json_t *messages);

/* Both take over `value`, which is NULL if it could not be made. */
bool message_put(json_t *object, const char *key, json_t *value);
bool messages_push(json_t *array, json_t *value);

/* Frees `text`, and gives it as a string unless it has failed. */
json_t *string_from(struct buffer *text);
