/* Sampling as data, which any device can carry out. The order is mlx-lm's: biases and penalties; then top-p,
 * min-p, XTC and top-k on the probabilities as they are; then the temperature. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "text/tokens.h"

/* The most rows that an LM head takes at once, since each has a whole vocabulary of logits. */
enum { HEAD_ROWS = 32 };

enum { MOST_ALTERNATIVES = 20 };

enum penalty { PENALTY_REPETITION, PENALTY_PRESENCE, PENALTY_FREQUENCY, PENALTIES };

/* A token, and what goes with it: a bias or a logarithm of its probability. */
struct score {
    int32_t token;
    float value;
};

/* A zeroed one is greedy. */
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

bool sampling_check(const struct sampling *sampling, size_t vocabulary);

enum sample_mode {
    SAMPLE_DRAW,
    SAMPLE_FORCE, /* the request's token gets all the probability */
    SAMPLE_SCORE, /* only the logprobs, of the request's token and of the logits as they are */
};

/* For one row of logits. The token depends on the seed and the length of the history, and on no earlier
 * request. */
struct sample_request {
    size_t row;
    size_t vocabulary; /* a draft model may have fewer logits, or more */
    const struct sampling *sampling;
    const int32_t *history;
    size_t history_count;
    const uint8_t *allowed; /* [vocabulary], 0 for a token that is masked; or NULL */
    enum sample_mode mode;
    int32_t token;
    bool scored; /* it wants logprobs: of its token, and of so many of the likeliest */
    size_t alternatives;
};

struct sample {
    enum {
        SAMPLE_OK,
        SAMPLE_NONFINITE, /* the model's logits have a NaN or an infinity */
        SAMPLE_NO_TOKEN,  /* masks, biases and penalties leave no finite logit */
    } status;
    int32_t token;
    size_t score_count;
    struct score scores[1 + MOST_ALTERNATIVES];
};
