#include "engine/pooler.h"

#include <math.h>

/* PyTorch's, for a vector of zeros. */
static const double LEAST_NORM = 1e-12;

struct range pooler_positions(const struct pooling *pooling, size_t tokens)
{
    return (struct range){pooling->mode == POOLING_LAST_TOKEN ? tokens - 1 : 0,
                          pooling->mode == POOLING_CLS ? 1 : tokens};
}

static float score_of(const struct pooling *pooling, const float *row)
{
    if (pooling->score == SCORE_CLASSIFIER)
        return row[0];
    return row[pooling->true_token] - (pooling->false_token == SIZE_MAX ? 0 : row[pooling->false_token]);
}

bool pooler_add(struct pooler *pooler, const struct model *model, size_t position, const float *row)
{
    const struct pooling *pooling = &model->pooling;
    size_t width = pooling->score ? 1 : model->decoder.hidden;
    bool first = !pooler->values;
    if (first && !(pooler->values = allocate(width, sizeof *pooler->values)))
        return false;
    float *values = pooler->values, weight = pooling->mode == POOLING_WEIGHTED_MEAN ? (float)position + 1 : 1;
    if (pooling->score)
        *values = score_of(pooling, row);
    else if (pooling->mode == POOLING_MAX && !first)
        for (size_t i = 0; i < width; i++)
            values[i] = fmaxf(values[i], row[i]);
    else
        for (size_t i = 0; i < width; i++)
            values[i] += weight * row[i];
    return true;
}

static double divisor_of(enum pooling_mode mode, double tokens)
{
    return mode == POOLING_MEAN            ? tokens
           : mode == POOLING_MEAN_SQRT_LEN ? sqrt(tokens)
           : mode == POOLING_WEIGHTED_MEAN ? tokens * (tokens + 1) / 2
                                           : 1;
}

void pooler_finish(struct pooler *pooler, const struct pooling *pooling, size_t tokens, size_t dimensions,
                   bool normalizes)
{
    float *values = pooler->values;
    if (pooling->score) {
        *values = pooling->sigmoid ? 1 / (1 + expf(-*values)) : *values;
        return;
    }
    double squares = 0;
    for (size_t i = 0; i < dimensions; i++)
        squares += (double)values[i] * values[i];
    double divisor = normalizes ? fmax(sqrt(squares), LEAST_NORM) : divisor_of(pooling->mode, (double)tokens);
    for (size_t i = 0; i < dimensions; i++)
        values[i] = (float)(values[i] / divisor);
}

void pooler_free(struct pooler *pooler)
{
    deallocate(pooler->values);
    pooler->values = NULL;
}
