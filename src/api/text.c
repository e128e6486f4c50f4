#include "api/text.h"

#include "base/json_fields.h"
#include "engine/image_prompt.h"

bool api_prepare_text(yoke_model *model)
{
    return api_leads(model) && model_check_generates(model->leader.worker.model) &&
           text_processor_load(&model->text_processor, model->leader.worker.model, model->settings.random,
                               NULL);
}

bool api_encode(yoke_model *model, const char *text, size_t size, enum text_form form)
{
    struct tokens *prompt = &model->prompt;
    prompt->count = 0;
    image_spans_free(&model->images);
    return reserve(&prompt->ids, &prompt->capacity, 1, sizeof *prompt->ids) && /* NULL would mean a failure */
           text_processor_encode(&model->text_processor, text, size, form, prompt);
}

bool api_add_images(yoke_model *model, const json_t *images)
{
    struct image_prompt prompt = {model->leader.worker.model, model->text_processor.tokenizer,
                                  .context = SIZE_MAX};
    return image_prompt_expand(&prompt, images, &model->prompt, &model->images);
}

bool api_render(yoke_model *model, const json_t *request, struct buffer *text, json_t *images)
{
    const struct chat_template *chat = model->text_processor.chat;
    struct chat_images found = {0};
    json_t *marked = json_deep_copy(request), *escaped = NULL;
    bool ok = (marked || failure("out of memory")) &&
              chat_images_take(&found, json_member(marked, "messages")) &&
              (!found.taken || model_check_tower(model->leader.worker.model)) &&
              (escaped = chat_template_escape(chat, marked)) &&
              chat_template_render_escaped(chat, escaped, &found, text);
    for (size_t i = 0; ok && i < json_array_size(found.rendered); i++)
        ok = list_add(images, json_incref(json_array_get(found.rendered, i)));
    json_decref(escaped);
    json_decref(marked);
    chat_images_free(&found);
    return ok;
}

const int32_t *yoke_tokenize(yoke_model *model, const char *text, size_t size, size_t *count)
{
    bool ok = api_prepare_text(model) && api_encode(model, text, size, TEXT_PLAIN);
    *count = ok ? model->prompt.count : 0;
    return ok ? model->prompt.ids : NULL;
}

bool api_tokenize_request(yoke_model *model, const json_t *request)
{
    struct buffer text = {0};
    bool ok = api_prepare_text(model) && chat_template_render(model->text_processor.chat, request, &text) &&
              api_encode(model, text.data, text.size, TEXT_RENDERED);
    buffer_free(&text);
    return ok;
}

const int32_t *yoke_tokenize_chat(yoke_model *model, const char *json, size_t *count)
{
    json_t *request = json_parse("the chat request", json, strlen(json));
    bool ok = request && api_tokenize_request(model, request);
    json_decref(request);
    *count = ok ? model->prompt.count : 0;
    return ok ? model->prompt.ids : NULL;
}
