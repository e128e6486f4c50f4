#include "api/text.h"

#include "base/json.h"

bool api_prepare_text(yoke_model *model)
{
    if (!api_leads(model))
        return false;
    const char *folder = model->leader.stage.model->checkpoint.folder;
    if (!model->tokenizer && (!model->settings.random || tokenizer_present(folder)) &&
        !(model->tokenizer = tokenizer_load(folder)))
        return false;
    return model->chat || (model->chat = chat_template_load(folder));
}

bool api_encode(yoke_model *model, const char *text, size_t size, bool add_special)
{
    struct tokens *prompt = &model->prompt;
    prompt->count = 0;
    if (!reserve(&prompt->ids, &prompt->capacity, 1, sizeof *prompt->ids)) /* NULL would mean a failure */
        return false;
    if (model->tokenizer)
        return tokenizer_encode(model->tokenizer, text, size, add_special, prompt);
    for (size_t i = 0; i < size; i++) {
        int32_t id = (int32_t)((uint8_t)text[i] % yoke_vocabulary(model));
        if (!tokens_append(prompt, &id, 1))
            return false;
    }
    return true;
}

const int32_t *yoke_tokenize(yoke_model *model, const char *text, size_t size, size_t *count)
{
    bool ok = api_prepare_text(model) && api_encode(model, text, size, true);
    *count = ok ? model->prompt.count : 0;
    return ok ? model->prompt.ids : NULL;
}

bool api_tokenize_request(yoke_model *model, const json_t *request)
{
    struct buffer text = {0};
    bool ok = api_prepare_text(model) && chat_template_render(model->chat, request, &text) &&
              api_encode(model, text.data, text.size, false);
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
