/* Keeps the text of a chat request from becoming control tokens, such as the one that ends a turn.
 *
 * Before the template sees a request, its strings are escaped: they get a TOKEN_BREAK wherever such a token
 * could start. So none does, however the template trims, joins or cuts them. */
#pragma once

#include "text/chat.h"
#include "text/tokenizer.h"

/* The tokenizer must outlive the result. `stops` are the tokens that end a reply. */
struct control_tokens *control_tokens_find(const struct tokenizer *tokenizer,
                                           const struct chat_template *chat, const struct tokens *stops);
void control_tokens_free(struct control_tokens *control); /* takes NULL too */

/* A request as chat_template_render takes it, escaped. It may share parts with the first. Without `control`,
 * it is the same. */
json_t *control_tokens_escape(const struct control_tokens *control, const json_t *request);
