/* Puts images into a tokenized prompt. It decodes them, so it runs on the thread that brings the request. */
#pragma once

#include "image/source.h"
#include "models/images.h"

struct image_prompt {
    const struct model *model;
    const struct tokenizer *tokenizer; /* or NULL */
    struct image_access access;
    size_t
        context; /* once the prompt is beyond it, the later images stay placeholders, and it is `cut_short` */
    bool cut_short;
};

/* `images` is a list as struct chat_images has it, with one for each placeholder among the tokens. Each
 * placeholder becomes all of its image's tokens, and the empty `spans` gets their places. */
bool image_prompt_expand(struct image_prompt *prompt, const json_t *images, struct tokens *tokens,
                         struct image_spans *spans);
