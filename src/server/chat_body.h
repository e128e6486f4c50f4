/* Makes what clients send into what yoke_submit takes, in place. */
#pragma once

#include "base/json.h"

/* Moves the fields of llama.cpp, vLLM and others to OpenAI's names. */
bool aliases_rename(json_t *body);

/* Makes all content text or images, and the calls of custom tools those of functions. It follows
 * tools_normalize. */
bool chat_body_simplify(json_t *body, bool takes_images);
