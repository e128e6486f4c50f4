/* Carries a conversation's images through its chat template.
 *
 * Each image is first replaced by a mark that no client can guess. As text, it stays in place while messages
 * are joined or change their roles. In a user's message, the template then gets an image part again.
 * Elsewhere, since many templates drop or refuse one there, the mark becomes what they write for a user's
 * image. */
#pragma once

#include "base/json.h"

enum { MOST_CHAT_IMAGES = 4096 };

/* Both lists have objects with the `name` for errors, and the `source`: a data URL, a URL or a path. A zeroed
 * one is empty. */
struct chat_images {
    json_t *taken;
    json_t *rendered; /* in the order of the latest prompt */
    char mark[48];    /* an image's number among the first follows it */
};

/* Replaces the image parts of OpenAI, Anthropic and transformers in these messages, in place. */
bool chat_images_take(struct chat_images *images, const json_t *messages);
void chat_images_free(struct chat_images *images);

/* For rendering. The first changes the template's own copies of the messages, and fills `rendered`. */
bool chat_images_restore_parts(struct chat_images *images, const json_t *messages);
bool chat_images_remain(const struct chat_images *images, const struct buffer *prompt);
bool chat_images_replace_marks(const struct chat_images *images, const char *placeholder,
                               struct buffer *prompt);

/* The text that stands for an image. */
json_t *chat_images_mark(const struct chat_images *images, size_t index);
