/* A request's tools and its choice among them, in the form of OpenAI's chat. */
#pragma once

#include "server/request_params.h"

enum { MOST_TOOLS = 1024 };

/* The name in a tool or in a choice of one, as chats and responses give them, or NULL. */
const char *tools_name(const json_t *tool);

/* The one parameter of a custom tool, which takes any text. */
#define CUSTOM_INPUT "input"

/* A chat's tool, from one that has its members at the top. `parameters` names the member with their schema.
 */
json_t *tools_function(const json_t *tool, const char *parameters);

/* Leaves only functions in the body's `tools`. Custom tools become functions, and hosted ones are left out.
 * If one of those was the search for deferred tools, none stays deferred. It may be called again. */
bool tools_normalize(struct params *params);

/* A copy of the list without the deferred tools, or NULL if there are no others. */
json_t *tools_for_prompt(const json_t *tools);

/* Fills the request's form. */
bool tools_read_choice(struct params *params);

/* A custom call's input, from its arguments or from a start of them. NULL if that ends within a character. */
json_t *tools_custom_input(const struct buffer *arguments);
