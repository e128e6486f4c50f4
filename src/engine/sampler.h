/* Chooses the next token from logits, in the order that mlx-lm does: penalties; then top-p, min-p and top-k
 * on the probabilities as they are; then the temperature. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct sampling {
    float temperature; /* 0 takes the likeliest */
    float top_p, min_p;
    size_t top_k; /* 0 for all */
    float repetition_penalty, presence_penalty, frequency_penalty;
    size_t penalty_tokens; /* how far the penalties look back */
    uint64_t seed;
};

struct sampler {
    struct sampling sampling;
    size_t vocabulary;
    float *peaks;  /* for each run of tokens: the largest logit, */
    double *reach; /* and the weights of the peaks up to it, summed */
    uint32_t *counts;
};

bool sampler_create(struct sampler *sampler, const struct sampling *sampling, size_t vocabulary);
void sampler_free(struct sampler *sampler);

/* Gives the token that follows `history`, and changes `logits`. The choice depends on the seed and the length
 * of the history, and on no earlier call. Fails if the logits are not numbers. */
bool sampler_choose(struct sampler *sampler, float *logits, const int32_t *history, size_t count,
                    int32_t *token);

/* The first of the largest, or of those that are NaN. */
size_t likeliest(const float *logits, size_t count);
