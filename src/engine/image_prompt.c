#include "engine/image_prompt.h"

#include "image/decode.h"
#include "models/vision/image_processor.h"

static bool load_image(const struct image_prompt *prompt, const json_t *described, struct image *image)
{
    const char *source = json_text(described, "source");
    size_t most_tokens = prompt->model->most_image_tokens;
    struct buffer file = {0};
    struct bitmap bitmap;
    bool ok = model_check_tower(prompt->model) && (source || failure("it has neither data nor a URL")) &&
              image_source_read(source, &prompt->access, &file) &&
              image_decode((const uint8_t *)file.data, file.size, &bitmap);
    buffer_free(&file);
    return (ok && image_preprocess(prompt->model->tower, &bitmap, most_tokens, image)) ||
           failure_within("%s", json_text(described, "name") ? json_text(described, "name") : "an image");
}

static bool add_image(const struct image_prompt *prompt, const json_t *described, struct tokens *tokens,
                      struct image_spans *spans)
{
    const struct tower *tower = prompt->model->tower;
    struct image image;
    size_t first = tokens->count;
    if (!reserve(&spans->items, &spans->capacity, spans->count + 1, sizeof *spans->items) ||
        !load_image(prompt, described, &image))
        return false;
    struct image_span *span = &spans->items[spans->count++];
    span->image = image;
    if (!tower->family->write_tokens(&(struct image_markup){tower, prompt->tokenizer, tokens}, &image))
        return false;
    for (span->first = first; tokens->ids[span->first] != tower->placeholder;)
        span->first++;
    for (span->end = tokens->count; tokens->ids[span->end - 1] != tower->placeholder;)
        span->end--;
    size_t found = 0;
    for (size_t i = span->first; i < span->end; i++)
        found += tokens->ids[i] == tower->placeholder;
    return found == image_tokens(&image) || failure("the tokenizer gives the image token for other text too");
}

static bool check_placeholders(const struct tower *tower, const struct tokens *tokens, size_t images)
{
    size_t found = 0;
    for (size_t i = 0; i < tokens->count; i++)
        found += tokens->ids[i] == tower->placeholder;
    return found == images ||
           failure(
               "there are %zu images, but the prompt has the image token, %d, %zu times; the chat template "
               "must write it once for each",
               images, tower->placeholder, found);
}

bool image_prompt_expand(struct image_prompt *prompt, const json_t *images, struct tokens *tokens,
                         struct image_spans *spans)
{
    if (json_array_size(images) == 0)
        return true;
    const struct tower *tower = prompt->model->tower;
    struct tokens expanded = {0};
    bool ok = model_check_tower(prompt->model) && check_placeholders(tower, tokens, json_array_size(images));
    for (size_t i = 0; ok && i < tokens->count; i++) {
        bool is_image = tokens->ids[i] == tower->placeholder;
        prompt->cut_short |= is_image && expanded.count > prompt->context;
        ok = is_image && !prompt->cut_short
                 ? add_image(prompt, json_array_get(images, spans->count), &expanded, spans)
                 : tokens_append(&expanded, &tokens->ids[i], 1);
    }
    tokens_free(tokens);
    *tokens = expanded;
    /* The scheduler takes a last token for one of text, which it decodes. */
    return ok && (spans->count == 0 || spans->items[spans->count - 1].end < tokens->count ||
                  failure("the prompt cannot end with an image's token"));
}
