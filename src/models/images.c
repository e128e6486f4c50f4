#include "models/images.h"

#include <stdlib.h>

#include "base/oom.h"
#include "models/vision/image_processor.h"

void model_leave_out_tower(struct model *model, const char *reason)
{
    model->text_only_reason = reason;
    model->most_image_tokens = 0;
}

static bool check_tokens_of(const struct model *model, const struct tower *tower)
{
    return larger(tower->placeholder, tower->embedded) < model->decoder.vocabulary ||
           failure("%s: the image token is outside the vocabulary", model->checkpoint.config_path);
}

bool model_add_tower(struct model *model, size_t most_tokens)
{
    size_t ooms = oom_count();
    if (!model->tower_family)
        return true;
    if (!model_has_tower_tensors(model)) {
        model_leave_out_tower(model, "its files lack the vision tower, as those that mlx-lm converts do");
        return true;
    }
    struct tower *tower = model->tower = tower_open(model->tower_family, &model->root, model->decoder.hidden);
    if (tower && check_tokens_of(model, tower)) {
        tower->most_tokens = smaller(tower->most_tokens, most_tokens ? most_tokens : SIZE_MAX);
        model->most_image_tokens = tower->most_tokens;
        return true;
    }
    char *text =
        oom_count() == ooms ? format_text("the vision tower is left out: %s", error_message()) : NULL;
    model_leave_out_tower(model, model_warn(model, text));
    free(text);
    return model->text_only_reason;
}

bool model_check_tower(const struct model *model)
{
    if (model_tower(model))
        return true;
    return model->tower_family
               ? failure("the model takes no images: %s", model->text_only_reason)
               : failure("the model takes no images: it has no vision tower that yoke can run");
}

bool image_spans_copy(struct image_spans *copy, const struct image_spans *spans)
{
    size_t count = spans ? spans->count : 0;
    if (!reserve(&copy->items, &copy->capacity, count, sizeof *copy->items))
        return false;
    for (copy->count = 0; copy->count < count; copy->count++)
        copy->items[copy->count] = spans->items[copy->count];
    return true;
}

void image_spans_free_copy(struct image_spans *copy)
{
    deallocate(copy->items);
    *copy = (struct image_spans){0};
}

void image_spans_free(struct image_spans *spans)
{
    for (size_t i = 0; i < spans->count; i++)
        image_free(&spans->items[i].image);
    image_spans_free_copy(spans);
}

size_t image_spans_mismatch(const struct image_spans *a, const struct image_spans *b)
{
    for (size_t i = 0;; i++) {
        const struct image_span *left = a && i < a->count ? &a->items[i] : NULL;
        const struct image_span *right = b && i < b->count ? &b->items[i] : NULL;
        if (!left || !right || left->first != right->first ||
            memcmp(left->image.digest, right->image.digest, IMAGE_DIGEST_BYTES) != 0)
            return smaller(left ? left->first : SIZE_MAX, right ? right->first : SIZE_MAX);
    }
}

bool model_check_images(const struct model *model, const struct image_spans *spans)
{
    size_t most = model->most_image_tokens;
    for (size_t i = 0; spans && i < spans->count; i++) {
        size_t tokens = image_tokens(&spans->items[i].image);
        if (!model_check_tower(model))
            return false;
        if (spans->items[i].image.pixels && tokens > larger(most, tower_frame_tokens(model->tower, most)))
            return failure(
                "image %zu has %zu tokens, but memory holds the vision tower's activations for only "
                "%zu; --max-image-tokens %zu scales it down",
                i + 1, tokens, most, most);
    }
    return true;
}
