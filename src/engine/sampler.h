/* Chooses the next token from logits, in the order that mlx-lm does: biases and penalties; then top-p, min-p,
 * XTC and top-k on the probabilities as they are; then the temperature. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "text/tokens.h"

enum penalty { PENALTY_REPETITION, PENALTY_PRESENCE, PENALTY_FREQUENCY, PENALTIES };

/* A token, and what goes with it: a bias or a logarithm of its probability. */
struct score {
    int32_t token;
    float value;
};

/* What it points to must outlive the sampler. */
struct sampling {
    float temperature; /* 0 takes the likeliest */
    float top_p, min_p;
    size_t top_k; /* 0 for all */
    float repetition_penalty, presence_penalty, frequency_penalty;
    size_t penalty_tokens[PENALTIES]; /* how far each looks back */
    uint64_t seed;
    const struct score *biases;
    size_t bias_count;
    /* XTC now and then rules out the tokens above a probability, but for the least likely and the spared. */
    float xtc_probability, xtc_threshold;
    struct tokens spared;
};

struct sampler {
    struct sampling sampling;
    size_t vocabulary;
    float *peaks;  /* for each run of tokens: the largest logit, */
    double *reach; /* and the weights of the peaks up to it, summed */
    uint32_t *counts;
    float *trimmed; /* [vocabulary], for XTC */
};

bool sampling_check(const struct sampling *sampling, size_t vocabulary);

bool sampler_create(struct sampler *sampler, const struct sampling *sampling, size_t vocabulary);
void sampler_free(struct sampler *sampler);

/* Gives the token that follows `history`, and adds the biases and penalties to `logits`. The choice depends
 * on the seed and the length of the history, and on no earlier call. Fails if the logits are not numbers. */
bool sampler_choose(struct sampler *sampler, float *logits, const int32_t *history, size_t count,
                    int32_t *token);

/* The first of the largest, or of those that are NaN. */
size_t likeliest(const float *logits, size_t count);

/* Gives the logarithms of probabilities: first of `token`, and then of the `most` likeliest, as far as they
 * are possible at all. Returns how many that makes. */
size_t score_tokens(const float *logits, size_t count, int32_t token, size_t most, struct score *scores);
