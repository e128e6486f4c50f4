#include "engine/sampling_defaults.h"

#include <math.h>

#include "base/json.h"

enum { USUAL_PENALTY_TOKENS = 20 }; /* as in mlx-lm */

static bool read_number(const json_t *config, const char *key, float *value)
{
    const json_t *member = json_member(config, key);
    *value = member ? (float)json_number_value(member) : *value;
    return !member || json_is_number(member) || failure("%s must be a number", key);
}

/* A model's own penalties look at the whole context, as in transformers. Some files give a temperature
 * without `do_sample`, for vLLM. */
bool sampling_of_model(const struct model *model, struct sampling *sampling)
{
    const json_t *config = model->generation_config, *samples = json_member(config, "do_sample");
    float top_k = 0;
    *sampling = (struct sampling){.temperature = json_is_true(samples), .top_p = 1, .repetition_penalty = 1};
    bool ok = read_number(config, "repetition_penalty", &sampling->repetition_penalty) &&
              read_number(config, "presence_penalty", &sampling->presence_penalty) &&
              read_number(config, "frequency_penalty", &sampling->frequency_penalty) &&
              (json_is_false(samples) ||
               (read_number(config, "temperature", &sampling->temperature) &&
                read_number(config, "top_p", &sampling->top_p) &&
                read_number(config, "min_p", &sampling->min_p) && read_number(config, "top_k", &top_k)));
    sampling->top_k = (size_t)fminf(fmaxf(top_k, 0), (float)model->decoder.vocabulary);
    const bool penalises[PENALTIES] = {sampling->repetition_penalty != 1, sampling->presence_penalty != 0,
                                       sampling->frequency_penalty != 0};
    for (size_t i = 0; i < PENALTIES; i++)
        sampling->penalty_tokens[i] = penalises[i] ? SIZE_MAX : USUAL_PENALTY_TOKENS;
    return (ok && sampling_check(sampling, model->decoder.vocabulary)) ||
           failure_within("%s/generation_config.json", model->checkpoint.folder);
}

static void inherit_number(float *value, float usual)
{
    *value = isnan(*value) ? usual : *value;
}

static void inherit_count(size_t *value, size_t usual)
{
    *value = *value == SAMPLING_OPEN ? usual : *value;
}

void sampling_inherit(struct sampling *sampling, const struct sampling *usual)
{
    inherit_number(&sampling->temperature, usual->temperature);
    inherit_number(&sampling->top_p, usual->top_p);
    inherit_number(&sampling->min_p, usual->min_p);
    inherit_number(&sampling->repetition_penalty, usual->repetition_penalty);
    inherit_number(&sampling->presence_penalty, usual->presence_penalty);
    inherit_number(&sampling->frequency_penalty, usual->frequency_penalty);
    inherit_count(&sampling->top_k, usual->top_k);
    for (size_t i = 0; i < PENALTIES; i++)
        inherit_count(&sampling->penalty_tokens[i], usual->penalty_tokens[i]);
}
