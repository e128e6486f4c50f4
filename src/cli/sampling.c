#include "cli/sampling.h"

#include <math.h>
#include <string.h>

#include "engine/sampling_defaults.h"

const struct flag *sampling_flags_table(struct sampling_flags *flags)
{
    *flags = (struct sampling_flags){-1, -1, -1, NAN, NAN, NAN, NAN, NAN, .frequency_penalty = NAN};
    const struct flag table[COUNT_OF(flags->table)] = {
        {"-m, --max-tokens", "N",
         "The longest reply (default -1: to the stop token or the end of the context)",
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

struct sampling sampling_of(const struct sampling_flags *flags)
{
    size_t recent = flags->penalty_tokens < 0 ? SAMPLING_OPEN : (size_t)flags->penalty_tokens;
    return (struct sampling){
        .temperature = (float)flags->temperature,
        .top_p = (float)flags->top_p,
        .min_p = (float)flags->min_p,
        .top_k = flags->top_k < 0 ? SAMPLING_OPEN : (size_t)flags->top_k,
        .repetition_penalty = (float)flags->repetition_penalty,
        .presence_penalty = (float)flags->presence_penalty,
        .frequency_penalty = (float)flags->frequency_penalty,
        .penalty_tokens = {recent, recent, recent},
    };
}
