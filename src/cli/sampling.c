#include "cli/sampling.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

const struct flag *sampling_flags_table(struct sampling_flags *flags)
{
    *flags = (struct sampling_flags){-1, -1, -1, NAN, NAN, NAN, NAN, NAN, .frequency_penalty = NAN};
    const struct flag table[COUNT_OF(flags->table)] = {
        {"-m, --max-tokens", "N",
         "The most tokens in a completion (default -1: to the stop token or the end of the context)",
         .integer = &flags->max_tokens, .least = -1, .most = 0x1p53},
        {"--temp", "T",
         "Temperature; 0 takes the likeliest token. This and the next flags follow the model's "
         "generation_config.json by default",
         .real = &flags->temperature, .most = 1000},
        {"--top-p", "P", "Keep the likeliest tokens that reach this probability", .real = &flags->top_p,
         .most = 1},
        {"--top-k", "N", "Keep this many tokens", .integer = &flags->top_k, .most = 0x1p31},
        {"--min-p", "P", "Keep the tokens with at least this share of the likeliest's probability",
         .real = &flags->min_p, .most = 1},
        {"--repetition-penalty", "X", "Divide the logits of recent tokens by this",
         .real = &flags->repetition_penalty, .most = 1000},
        {"--presence-penalty", "X", "Take this from the logits of recent tokens",
         .real = &flags->presence_penalty, .least = -1000, .most = 1000},
        {"--frequency-penalty", "X", "The same, for each time that they came",
         .real = &flags->frequency_penalty, .least = -1000, .most = 1000},
        {"--repetition-context-size", "N",
         "How many tokens are recent (default 20, and all for the model's own penalties)",
         .integer = &flags->penalty_tokens, .most = 0x1p31},
    };
    return memcpy(flags->table, table, sizeof table);
}

yoke_generate_settings sampling_settings(const struct sampling_flags *flags)
{
    yoke_generate_settings settings;
    yoke_generate_defaults(&settings, sizeof settings);
    settings.max_tokens = flags->max_tokens < 0 ? SIZE_MAX : (size_t)flags->max_tokens;
    settings.temperature = (float)flags->temperature;
    settings.top_p = (float)flags->top_p;
    settings.min_p = (float)flags->min_p;
    settings.top_k = flags->top_k < 0 ? YOKE_FROM_MODEL : (size_t)flags->top_k;
    settings.repetition_penalty = (float)flags->repetition_penalty;
    settings.presence_penalty = (float)flags->presence_penalty;
    settings.frequency_penalty = (float)flags->frequency_penalty;
    settings.penalty_tokens = flags->penalty_tokens < 0 ? YOKE_FROM_MODEL : (size_t)flags->penalty_tokens;
    return settings;
}
