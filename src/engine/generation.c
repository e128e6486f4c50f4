#include "engine/generation.h"

static bool gather_stops(struct language *language, const struct model *model)
{
    const struct tokenizer *tokenizer = language->tokenizer;
    const char *end_of_turn = model->family->end_of_turn;
    int32_t named[] = {tokenizer ? tokenizer_end(tokenizer) : -1,
                       tokenizer && end_of_turn ? tokenizer_find(tokenizer, end_of_turn) : -1};
    language->stops.count = 0;
    for (size_t i = 0; i < COUNT_OF(named); i++)
        if (named[i] >= 0 && !tokens_append(&language->stops, &named[i], 1))
            return false;
    return tokens_append(&language->stops, model->stops.ids, model->stops.count);
}

bool language_load(struct language *language, const struct model *model, bool random, const char *template)
{
    const char *folder = model->checkpoint.folder;
    language->vocabulary = model->decoder.vocabulary;
    if (!language->tokenizer && (!random || tokenizer_present(folder)) &&
        !(language->tokenizer = tokenizer_load(folder)))
        return false;
    return language->chat ||
           (gather_stops(language, model) && (language->chat = chat_template_load_with(folder, template)));
}

void language_free(struct language *language)
{
    tokenizer_free(language->tokenizer);
    chat_template_free(language->chat);
    tokens_free(&language->stops);
}

struct lexicon *language_lexicon(const struct language *language)
{
    if (language->tokenizer)
        return lexicon_create(language->tokenizer, language->vocabulary, &language->stops);
    error_set("structured output needs the model's tokenizer");
    return NULL;
}

bool language_encode(const struct language *language, const char *text, size_t size, bool add_special,
                     struct tokens *tokens)
{
    if (language->tokenizer)
        return tokenizer_encode(language->tokenizer, text, size, add_special, tokens);
    for (size_t i = 0; i < size; i++) {
        int32_t id = (int32_t)((uint8_t)text[i] % language->vocabulary);
        if (!tokens_append(tokens, &id, 1))
            return false;
    }
    return true;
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

bool generation_advance(struct generation *generation, const struct sample *sample, struct buffer *text)
{
    struct matcher *matcher = generation->matcher;
    if (sample->status != SAMPLE_OK)
        return failure("no token can be sampled: the mask, biases and penalties leave no finite logit");
    generation->token = sample->token;
    generation->sampled++;
    for (size_t i = 0; i < generation->stops->count; i++)
        generation->stopped |= generation->token == generation->stops->ids[i];
    if (!generation->stopped && matcher && !matcher_accept(matcher, generation->token))
        return false;
    if (generation->stopped || (matcher && matcher_ended(matcher)))
        generation->finish = "stop";
    else if (generation->sampled == generation->most)
        generation->finish = "length";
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
