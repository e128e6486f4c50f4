/* A request's tools and its choice among them, in the form of OpenAI's chat. */
#pragma once

#include "base/json.h"

/* The object with a function's name and parameters, which chats nest and responses do not. */
const json_t *tools_definition(const json_t *tool);

/* The name in a tool or in a choice of one, as chats and responses give them, or NULL. */
const char *tools_name(const json_t *tool);

/* The one parameter of a custom tool, which takes any text. */
#define CUSTOM_INPUT "input"

/* A chat's tool, from one that has its members at the top. `parameters` names the member with their schema.
 */
json_t *tools_function(const json_t *tool, const char *parameters);

/* Makes functions of the custom tools in the body's `tools` and `tool_choice`, and adds their names to the
 * keys of `custom_tools`. If the search for deferred tools is a hosted one, no tool stays deferred. */
bool tools_normalize(json_t *body, json_t *custom_tools);

/* A custom call's input, from its arguments or from a start of them. NULL if that ends within a character. */
json_t *tools_custom_input(const struct buffer *arguments);
