#include "cli/saved_prompt.h"

#include <inttypes.h>
#include <stdio.h>

#include "api/text.h"
#include "base/json.h"

/* A text's last few tokens may merge with what follows, and recurrent and sliding layers could not take them
 * back. So they are not cached. */
enum { UNSETTLED_TOKENS = 8 };

static json_t *template_of(const yoke_model *model)
{
    return json_sprintf("%016" PRIx64, chat_template_hash(model->text_processor.chat));
}

char *saved_prompt_prepare(yoke_model *model, const struct buffer *text, bool plain)
{
    struct tokens *prompt = &model->prompt;
    if (!api_encode(model, text->data, text->size, plain ? TEXT_PLAIN : TEXT_RENDERED) ||
        !model_check_tokens(model->leader.worker.model, prompt->ids, prompt->count))
        return NULL;
    prompt->count -= smaller(UNSETTLED_TOKENS, larger(prompt->count, 1) - 1);
    json_t *note = json_pack("{s:s%, s:b, s:o*}", "text", text->data, text->size, "plain", plain, "template",
                             plain ? NULL : template_of(model));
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

bool saved_prompt_continue(const struct saved_prompt *saved, yoke_model *model, const char *text, size_t size)
{
    if (!saved->cache)
        return api_encode(model, text, size, TEXT_PLAIN);
    const json_t *start = json_member(saved->note, "text");
    struct buffer whole = {0};
    bool ok = buffer_append(&whole, json_string_value(start), json_string_length(start)) &&
              buffer_append(&whole, text, size) &&
              api_encode(model, whole.data, whole.size, saved->plain ? TEXT_PLAIN : TEXT_RENDERED);
    buffer_free(&whole);
    return ok;
}

bool saved_prompt_converse(const struct saved_prompt *saved, yoke_model *model, const json_t *request)
{
    if (!saved->cache)
        return api_tokenize_request(model, request);
    struct buffer text = {0};
    const char *mark;
    bool ok = chat_template_render(model->text_processor.chat, request, &text) &&
              ((mark = strstr(text.data, SAVED_TEXT)) ||
               failure("the chat template drops or changes the first message, which the file continues"));
    if (ok)
        buffer_remove_front(&text, mark - text.data + strlen(SAVED_TEXT));
    ok = ok && saved_prompt_continue(saved, model, text.data, text.size);
    buffer_free(&text);
    return ok;
}

static size_t reusable_tokens(const yoke_model *model)
{
    return scheduler_reusable(&model->scheduler, model->scheduler.sequences, model->prompt.ids,
                              larger(model->prompt.count, 1) - 1);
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
