/* Sampling on the host. */
#pragma once

#include "device/sampling.h"

struct sampler {
    struct sampling sampling;
    size_t vocabulary;
    float *peaks;       /* for each chunk of tokens: the largest logit, */
    double *cumulative; /* and the weights of the peaks up to it, summed */
    uint32_t *counts;
    float *logits, *trimmed; /* [vocabulary]: for a request, and for XTC */
};

bool sampler_create(struct sampler *sampler, const struct sampling *sampling, size_t vocabulary);
void sampler_free(struct sampler *sampler);

/* Gives the token that follows `history`, and adds the biases and penalties to `logits`. The choice depends
 * on the seed and the length of the history, and on no earlier call. Fails if the logits are NaN or Inf. */
bool sampler_choose(struct sampler *sampler, float *logits, const int32_t *history, size_t count,
                    int32_t *token);

/* Carries out a request on a row of `width` logits. The sampler may be zeroed, or have served another
 * request. It fails only for lack of memory. */
bool sampler_serve(struct sampler *sampler, const struct sample_request *request, const float *logits,
                   size_t width, struct sample *sample);

/* The first of the largest, or of those that are NaN. */
size_t likeliest(const float *logits, size_t count);

/* Gives the logarithms of probabilities: first of `token`, and then of the `most` likeliest, as far as they
 * are possible at all. Returns how many that makes. */
size_t score_tokens(const float *logits, size_t count, int32_t token, size_t most, struct score *scores);
