/* Text to tokens, for a program that puts a prompt's text together itself. */
#pragma once

#include "api/model.h"

/* Fills `model->prompt`, after api_prepare_text. A chat template's text has its special tokens already. */
bool api_encode(yoke_model *model, const char *text, size_t size, enum text_form form);

/* Then puts images in for its placeholders. They are data URLs, listed as struct chat_images has them. */
bool api_add_images(yoke_model *model, const json_t *images);

/* As chat_template_render, for a request that may have image parts. It appends those to `images`. */
bool api_render(yoke_model *model, const json_t *request, struct buffer *text, json_t *images);
