#include "cli/saved_prompt.h"

#include <inttypes.h>
#include <stdio.h>

#include "api/text.h"
#include "base/json_fields.h"

/* A text's last few tokens may merge with what follows, and recurrent and sliding layers could not take them
 * back. So they are not cached. */
enum { UNSETTLED_TOKENS = 8 };

static json_t *template_of(const yoke_model *model)
{
    return json_sprintf("%016" PRIx64, chat_template_hash(model->text_processor.chat));
}

char *saved_prompt_prepare(yoke_model *model, const struct buffer *text, const json_t *images, bool plain)
{
    struct tokens *prompt = &model->prompt;
    if (!api_encode(model, text->data, text->size, plain ? TEXT_PLAIN : TEXT_RENDERED) ||
        !api_add_images(model, images) ||
        !model_check_tokens(model->leader.worker.model, prompt->ids, prompt->count))
        return NULL;
    size_t settled = model->images.count ? model->images.items[model->images.count - 1].end : 1;
    prompt->count -= smaller(UNSETTLED_TOKENS, larger(prompt->count, settled) - settled);
    json_t *note =
        json_pack("{s:s%, s:b, s:o*, s:O*}", "text", text->data, text->size, "plain", plain, "template",
                  plain ? NULL : template_of(model), "images", json_array_size(images) ? images : NULL);
    char *dumped = json_dumps(note, JSON_COMPACT);
    json_decref(note);
    if (!dumped)
        error_set("the prompt is not valid UTF-8");
    return dumped;
}

bool saved_prompt_open(struct saved_prompt *saved, const yoke_model *model, const char *path)
{
    if (!(saved->cache = yoke_cache_open(path)) ||
        !kv_file_check(&saved->cache->file, &model->settings, model->leader.worker.model))
        return false;
    const char *note = yoke_cache_note(saved->cache);
    saved->note = json_parse(path, note, strlen(note));
    saved->plain = json_is_true(json_member(saved->note, "plain"));
    json_t *then = json_member(saved->note, "template"), *now = template_of(model);
    bool changed = then && !json_equal(then, now);
    json_decref(now);
    if (changed)
        return failure(
            "%s was saved with another chat template than the model has now; save the prompt again", path);
    return json_text(saved->note, "text") ||
           failure("%s lacks its prompt's text, as another program than `yoke cache_prompt` saved it", path);
}

void saved_prompt_close(struct saved_prompt *saved)
{
    yoke_cache_close(saved->cache);
    json_decref(saved->note);
    *saved = (struct saved_prompt){0};
}

bool saved_prompt_continue(const struct saved_prompt *saved, yoke_model *model, const char *text, size_t size,
                           const json_t *images)
{
    const json_t *start = json_member(saved->note, "text"), *earlier = json_member(saved->note, "images");
    json_t *all = json_is_array(earlier) ? json_copy(earlier) : json_new_array();
    struct buffer whole = {0};
    bool ok = (!start || buffer_append(&whole, json_string_value(start), json_string_length(start))) &&
              buffer_append(&whole, text, size);
    for (size_t i = 0; ok && i < json_array_size(images); i++)
        ok = list_add(all, json_incref(json_array_get(images, i)));
    ok = ok &&
         api_encode(model, whole.data, whole.size,
                    saved->plain || !saved->cache ? TEXT_PLAIN : TEXT_RENDERED) &&
         api_add_images(model, all);
    json_decref(all);
    buffer_free(&whole);
    return ok;
}

bool saved_prompt_converse(const struct saved_prompt *saved, yoke_model *model, const json_t *request)
{
    struct buffer text = {0};
    json_t *images = json_new_array();
    bool ok = api_render(model, request, &text, images);
    const char *mark = ok && saved->cache ? strstr(text.data, SAVED_TEXT) : NULL;
    if (mark) {
        buffer_remove_front(&text, mark - text.data + strlen(SAVED_TEXT));
        ok = saved_prompt_continue(saved, model, text.data, text.size, images);
    } else if (saved->cache) {
        ok = ok && failure("the chat template drops or changes the first message, which the file continues");
    } else {
        ok = ok && api_encode(model, text.data, text.size, TEXT_RENDERED) && api_add_images(model, images);
    }
    json_decref(images);
    buffer_free(&text);
    return ok;
}

static size_t reusable_tokens(const yoke_model *model)
{
    return scheduler_reusable(&model->scheduler, model->scheduler.sequences,
                              api_prompt(model, model->prompt.ids, larger(model->prompt.count, 1) - 1));
}

bool saved_prompt_restore(const struct saved_prompt *saved, yoke_model *model)
{
    const struct kv_file *file = saved->cache ? &saved->cache->file : NULL;
    if (!file || reusable_tokens(model) >= file->token_count)
        return true;
    if (!kv_file_restore(file, &model->scheduler, model->scheduler.sequences))
        return false;
    size_t reusable = reusable_tokens(model);
    if (reusable + UNSETTLED_TOKENS < file->token_count)
        fprintf(stderr,
                "yoke: warning: the prompt has other tokens than %s, so only %zu of its %zu are of use\n",
                file->path, reusable, file->token_count);
    return true;
}
