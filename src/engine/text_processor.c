#include "engine/text_processor.h"

#include "engine/sampling_defaults.h"

bool text_processor_stops(const struct tokenizer *tokenizer, const struct model *model, struct tokens *stops)
{
    int32_t named[1 + COUNT_OF(model->family->stop_tokens)] = {tokenizer ? tokenizer_end(tokenizer) : -1};
    for (size_t i = 1; i < COUNT_OF(named); i++) {
        const char *token = model ? model->family->stop_tokens[i - 1] : NULL;
        named[i] = tokenizer && token ? tokenizer_find(tokenizer, token) : -1;
    }
    stops->count = 0;
    for (size_t i = 0; i < COUNT_OF(named); i++)
        if (named[i] >= 0 && !tokens_append(stops, &named[i], 1))
            return false;
    return !model || tokens_append(stops, model->stops.ids, model->stops.count);
}

/* Even the assistant's messages cannot hold an image's placeholder. */
static bool protect_template(const struct text_processor *text_processor, const struct model *model)
{
    struct tokens reserved = {0};
    bool ok = tokens_append(&reserved, text_processor->stops.ids, text_processor->stops.count) &&
              (!model->tower || tokens_append(&reserved, &model->tower->placeholder, 1)) &&
              chat_template_protect(text_processor->chat, text_processor->tokenizer, &reserved);
    tokens_free(&reserved);
    return ok;
}

bool text_processor_load(struct text_processor *text_processor, const struct model *model, bool random,
                         const char *template)
{
    const char *folder = model->checkpoint.folder;
    text_processor->vocabulary = model->decoder.vocabulary;
    if (!text_processor->tokenizer && (!random || tokenizer_present(folder)) &&
        !(text_processor->tokenizer = tokenizer_load(folder)))
        return false;
    if (!text_processor->chat &&
        !(text_processor_stops(text_processor->tokenizer, model, &text_processor->stops) &&
          sampling_of_model(model, &text_processor->sampling) &&
          (text_processor->chat = chat_template_load_with(folder, template))))
        return false;
    return !text_processor->tokenizer || protect_template(text_processor, model);
}

bool text_processor_spare_endings(const struct text_processor *text_processor, struct sampling *sampling)
{
    return sampling->xtc_probability == 0 ||
           (text_processor_encode(text_processor, "\n", 1, TEXT_FRAGMENT, &sampling->spared) &&
            tokens_append(&sampling->spared, text_processor->stops.ids, text_processor->stops.count));
}

void text_processor_free(struct text_processor *text_processor)
{
    tokenizer_free(text_processor->tokenizer);
    chat_template_free(text_processor->chat);
    tokens_free(&text_processor->stops);
}

struct token_trie *text_processor_token_trie(const struct text_processor *text_processor)
{
    if (text_processor->tokenizer)
        return token_trie_create(text_processor->tokenizer, text_processor->vocabulary,
                                 &text_processor->stops);
    error_set("structured output needs the model's tokenizer");
    return NULL;
}

bool text_processor_encode(const struct text_processor *text_processor, const char *text, size_t size,
                           enum text_form form, struct tokens *tokens)
{
    if (text_processor->tokenizer)
        return form == TEXT_RENDERED
                   ? tokenizer_encode_escaped(text_processor->tokenizer, text, size, tokens)
                   : tokenizer_encode(text_processor->tokenizer, text, size, form == TEXT_PLAIN, tokens);
    for (size_t i = 0; i < size; i++) {
        int32_t id = (int32_t)((uint8_t)text[i] % text_processor->vocabulary);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return true;
}

/* A text's start has the tokens of the whole, but for the last few. */
bool text_processor_encode_prompt(const struct text_processor *text_processor, const char *text, size_t size,
                                  enum text_form form, size_t context, struct tokens *tokens, bool *whole)
{
    enum { UNSETTLED_TOKENS = 4096, USUAL_TOKEN_BYTES = 4 };
    size_t enough = context + UNSETTLED_TOKENS, first = tokens->count;
    *whole = false;
    for (size_t end = enough * USUAL_TOKEN_BYTES; end < size / 2; end *= 2) {
        while ((text[end] & 0xc0) == 0x80 && end < size - 1)
            end++;
        if (!text_processor_encode(text_processor, text, end, form, tokens))
            return false;
        if (tokens->count - first > enough)
            return true;
        tokens->count = first;
    }
    *whole = true;
    return text_processor_encode(text_processor, text, size, form, tokens);
}

bool text_processor_decode(const struct text_processor *text_processor, const int32_t *ids, size_t count,
                           struct buffer *text)
{
    struct detokenizer detokenizer = {.tokenizer = text_processor->tokenizer};
    bool ok = buffer_append(text, "", 0);
    if (!text_processor->tokenizer)
        return ok;
    for (size_t i = 0; ok && i < count; i++)
        ok = detokenizer_push(&detokenizer, ids[i], text);
    return ok && detokenizer_finish(&detokenizer, text);
}
