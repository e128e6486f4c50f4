/* Whether a model takes images, and where a prompt has them. */
#pragma once

#include "models/model.h"

static inline bool model_has_tower_tensors(const struct model *model)
{
    return model->tower_family && tower_has_tensors(model->tower_family, &model->checkpoint);
}

/* Opens the vision tower, for images of `most_tokens` at most if that is not 0. A model whose tower is absent
 * or unusable still runs text, so this fails only for lack of memory. */
bool model_add_tower(struct model *model, size_t most_tokens);

/* From now on the model takes only text. The reason must last as long as the model. */
void model_leave_out_tower(struct model *model, const char *reason);

/* NULL if it takes only text. */
static inline const struct tower *model_tower(const struct model *model)
{
    return model->most_image_tokens ? model->tower : NULL;
}

/* Fails with the reason if it takes only text. */
bool model_check_tower(const struct model *model);

/* An image's embeddings stand in for the placeholders from `first` up to `end`, in order. Other tokens may be
 * among those. */
struct image_span {
    size_t first, end;
    struct image image;
};

/* In the prompt's order. A zeroed list is empty. */
struct image_spans {
    struct image_span *items;
    size_t count, capacity;
};

/* A copy borrows the pixels, and so is released with the second. NULL stands for an empty list. */
bool image_spans_copy(struct image_spans *copy, const struct image_spans *spans);
void image_spans_free_copy(struct image_spans *copy);
void image_spans_free(struct image_spans *spans);

/* The first position at which two prompts have other images, or SIZE_MAX. Either may be NULL. */
size_t image_spans_mismatch(const struct image_spans *a, const struct image_spans *b);

/* Fails unless the model can take these images. */
bool model_check_images(const struct model *model, const struct image_spans *spans);
