/* A model's chat template, which turns a conversation into the text of a prompt. */
#pragma once

#include <stdbool.h>

#include "base/json.h"
#include "text/chat_images.h"
#include "text/tokenizer.h"

struct chat_template;

/* Finds the template and the special tokens in a model's folder, as transformers does. Succeeds when
 * there is no template, or one that does not parse, so that plain prompts still work. */
struct chat_template *chat_template_load(const char *folder);

/* The same, but the Jinja in `source` replaces the folder's templates, and must parse. NULL replaces none. */
struct chat_template *chat_template_load_with(const char *folder, const char *source);

bool chat_template_present(const struct chat_template *chat);
const char *chat_template_source(const struct chat_template *chat); /* the default one's Jinja, or NULL */
const json_t *chat_template_special_tokens(const struct chat_template *chat); /* by name, such as bos_token */
bool chat_template_mentions(const struct chat_template *chat, const char *word); /* in its Jinja */

/* Equal for two templates with the same Jinja and special tokens. */
uint64_t chat_template_hash(const struct chat_template *chat);

/* From now on a prompt is escaped text, in which only the template and the assistant make control tokens. The
 * tokenizer must outlive the template. `stops` are the tokens that end a reply. */
bool chat_template_protect(struct chat_template *chat, const struct tokenizer *tokenizer,
                           const struct tokens *stops);

/* Appends the prompt to `text`, or nothing if it fails. Any number of threads may call it at once,
 * each with a request of its own.
 *
 * `request` is an array of messages, or an object with `messages` and any of `tools`, `documents`,
 * `chat_template_kwargs`, `reasoning_effort`, `add_generation_prompt` and `continue_final_message`.
 * Its other members are for the caller to check. docs/reference/text.md describes each. */
bool chat_template_render(const struct chat_template *chat, const json_t *request, struct buffer *text);

/* Its two halves, for a caller that adds markup of its own between them, or has taken `images` out of the
 * messages. Those may be NULL. */
json_t *chat_template_escape(const struct chat_template *chat, const json_t *request);
bool chat_template_render_escaped(const struct chat_template *chat, const json_t *request,
                                  struct chat_images *images, struct buffer *text);

void chat_template_free(struct chat_template *chat);

/* A member of a request. If it is true, a message without content has `none` there, and not, as in
 * transformers, no such member. */
#define CHAT_NULL_CONTENT "null_content"
