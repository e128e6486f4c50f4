/* The parts of a message's content, in any API, as text. A client sends its whole history again at each turn,
 * so no part of that is refused for its kind. */
#pragma once

#include "base/json_fields.h"

/* A new string. Of a part that the model cannot read, that is a line which says so, or in the assistant's own
 * message NULL. `tools` are the request's, as tools_normalize leaves them. */
json_t *content_text(const json_t *part, bool is_assistants, const json_t *tools);

/* "image", "audio" or "video", or NULL for a part of another kind. */
const char *content_medium(const json_t *part);

/* As content_text, but a medium outside the assistant's messages stays: as {"medium": part}, which
 * chat_body_simplify settles. */
json_t *content_part(const json_t *part, bool is_assistants, const json_t *tools);

/* Tells the model of a tool that a search has found. */
json_t *content_of_found_tool(const json_t *tools, const char *name);
