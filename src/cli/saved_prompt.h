/* The start of a prompt, as `cache_prompt` saves it and --prompt-cache-file continues it.
 *
 * The file's note has the text, so the whole prompt is tokenized as one, and gets the tokens that it would
 * have had without a file. It is kept as the chat template rendered it, since some templates put in today's
 * date. The note has the files of any images too, since their KV cache may be lost with a rank. */
#pragma once

#include "api/prompt_cache.h"

/* Stands for the saved text in a conversation's first message from the user. */
#define SAVED_TEXT "SAVED_PROMPT_ENDS_HERE"

/* A zeroed one has no file. */
struct saved_prompt {
    yoke_prompt_cache *cache;
    json_t *note;
    bool plain; /* no chat template was applied */
};

/* Fills `model->prompt` with those of a text's tokens that can be saved, and gives the note to save with
 * them, or NULL. Release it with free. */
char *saved_prompt_prepare(yoke_model *model, const struct buffer *text, const json_t *images, bool plain);

/* The model need not be loaded. Close it after a failure too. */
bool saved_prompt_open(struct saved_prompt *saved, const yoke_model *model, const char *path);
void saved_prompt_close(struct saved_prompt *saved);

/* These fill `model->prompt`, with the saved text first if there is a file. */
bool saved_prompt_continue(const struct saved_prompt *saved, yoke_model *model, const char *text, size_t size,
                           const json_t *images);
bool saved_prompt_converse(const struct saved_prompt *saved, yoke_model *model, const json_t *request);

/* Loads the file's cache for `model->prompt`, unless there is no file or the model still holds as much. */
bool saved_prompt_restore(const struct saved_prompt *saved, yoke_model *model);
