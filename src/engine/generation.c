#include "engine/generation.h"

bool generation_start(struct generation *generation, const struct sampling *sampling)
{
    generation->detokenizer.tokenizer = generation->text_processor->tokenizer;
    generation->sampling = *sampling;
    return sampling_check(sampling, generation->text_processor->vocabulary);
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
    return generation->text_processor->tokenizer
               ? detokenizer_push(&generation->detokenizer, generation->token, text)
               : buffer_print(text, "%s%d", generation->sampled > 1 ? " " : "", generation->token);
}

bool generation_flush(struct generation *generation, struct buffer *text)
{
    return !generation->text_processor->tokenizer || detokenizer_finish(&generation->detokenizer, text);
}
