#include "engine/generation.h"

#include "engine/sampling_defaults.h"

bool language_stops(const struct tokenizer *tokenizer, const struct model *model, struct tokens *stops)
{
    const char *end_of_turn = model ? model->family->end_of_turn : NULL;
    int32_t named[] = {tokenizer ? tokenizer_end(tokenizer) : -1,
                       tokenizer && end_of_turn ? tokenizer_find(tokenizer, end_of_turn) : -1};
    stops->count = 0;
    for (size_t i = 0; i < COUNT_OF(named); i++)
        if (named[i] >= 0 && !tokens_append(stops, &named[i], 1))
            return false;
    return !model || tokens_append(stops, model->stops.ids, model->stops.count);
}

bool language_load(struct text_processor *language, const struct model *model, bool random, const char *template)
{
    const char *folder = model->checkpoint.folder;
    language->vocabulary = model->decoder.vocabulary;
    if (!language->tokenizer && (!random || tokenizer_present(folder)) &&
        !(language->tokenizer = tokenizer_load(folder)))
        return false;
    if (!language->chat && !(language_stops(language->tokenizer, model, &language->stops) &&
                             sampling_of_model(model, &language->sampling) &&
                             (language->chat = chat_template_load_with(folder, template))))
        return false;
    return !language->tokenizer ||
           chat_template_protect(language->chat, language->tokenizer, &language->stops);
}

bool language_spare_endings(const struct text_processor *language, struct sampling *sampling)
{
    return sampling->xtc_probability == 0 ||
           (language_encode(language, "\n", 1, TEXT_FRAGMENT, &sampling->spared) &&
            tokens_append(&sampling->spared, language->stops.ids, language->stops.count));
}

void language_free(struct text_processor *language)
{
    tokenizer_free(language->tokenizer);
    chat_template_free(language->chat);
    tokens_free(&language->stops);
}

struct lexicon *language_lexicon(const struct text_processor *language)
{
    if (language->tokenizer)
        return lexicon_create(language->tokenizer, language->vocabulary, &language->stops);
    error_set("structured output needs the model's tokenizer");
    return NULL;
}

bool language_encode(const struct text_processor *language, const char *text, size_t size, enum text_form form,
                     struct tokens *tokens)
{
    if (language->tokenizer)
        return form == TEXT_RENDERED
                   ? tokenizer_encode_escaped(language->tokenizer, text, size, tokens)
                   : tokenizer_encode(language->tokenizer, text, size, form == TEXT_PLAIN, tokens);
    for (size_t i = 0; i < size; i++) {
        int32_t id = (int32_t)((uint8_t)text[i] % language->vocabulary);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return true;
}

/* A text's start has the tokens of the whole, but for the last few. */
bool language_encode_prompt(const struct text_processor *language, const char *text, size_t size,
                            enum text_form form, size_t context, struct tokens *tokens, bool *whole)
{
    enum { UNSETTLED_TOKENS = 4096, USUAL_TOKEN_BYTES = 4 };
    size_t enough = context + UNSETTLED_TOKENS, first = tokens->count;
    *whole = false;
    for (size_t end = enough * USUAL_TOKEN_BYTES; end < size / 2; end *= 2) {
        while ((text[end] & 0xc0) == 0x80 && end < size - 1)
            end++;
        if (!language_encode(language, text, end, form, tokens))
            return false;
        if (tokens->count - first > enough)
            return true;
        tokens->count = first;
    }
    *whole = true;
    return language_encode(language, text, size, form, tokens);
}

bool generation_start(struct generation *generation, const struct sampling *sampling)
{
    generation->detokenizer.tokenizer = generation->language->tokenizer;
    generation->sampling = *sampling;
    return sampling_check(sampling, generation->language->vocabulary);
}

void generation_free(struct generation *generation)
{
    matcher_free(generation->matcher);
}

bool generation_describe(struct generation *generation, struct sample_request *request)
{
    request->sampling = &generation->sampling;
    return !generation->matcher || (request->allowed = matcher_allowed(generation->matcher));
}

static bool is_stop(const struct generation *generation, int32_t token)
{
    for (size_t i = 0; i < generation->stops->count; i++)
        if (token == generation->stops->ids[i])
            return true;
    return false;
}

bool generation_match(const struct generation *generation, const struct sample *sample)
{
    return !generation->matcher || sample->status != SAMPLE_OK || is_stop(generation, sample->token) ||
           matcher_accept(generation->matcher, sample->token);
}

const char *generation_finish_after(const struct generation *generation, const struct sample *sample)
{
    if (is_stop(generation, sample->token) || (generation->matcher && matcher_ended(generation->matcher)))
        return "stop";
    return generation->sampled + 1 >= generation->most ? "length" : NULL;
}

bool generation_advance(struct generation *generation, const struct sample *sample, struct buffer *text)
{
    if (sample->status != SAMPLE_OK)
        return failure("no token can be sampled: the mask, biases and penalties leave no finite logit");
    generation->finish = generation_finish_after(generation, sample);
    generation->token = sample->token;
    generation->sampled++;
    generation->stopped = is_stop(generation, sample->token);
    if (generation->stopped)
        return true;
    return generation->language->tokenizer
               ? detokenizer_push(&generation->detokenizer, generation->token, text)
               : buffer_print(text, "%s%d", generation->sampled > 1 ? " " : "", generation->token);
}

bool generation_flush(struct generation *generation, struct buffer *text)
{
    return !generation->language->tokenizer || detokenizer_finish(&generation->detokenizer, text);
}
