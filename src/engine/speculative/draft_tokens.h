/* What a sequence keeps for speculation. Drafted tokens stand in its list beyond the count. They are computed
 * like any others, but a consumer never sees logits that follow a wrong one. */
#pragma once

#include "base/buffer.h"
#include "device/sampling.h"
#include "engine/speculative/ngram.h"
#include "graph/step.h"

enum { MOST_UNVERIFIED = PAGE_TOKENS }; /* draft tokens of one sequence, over all steps in flight */

/* A consumer that appends tokens sets this after it has submitted them. A zeroed one allows no draft tokens.
 */
struct draft_limit {
    size_t longest; /* the consumer appends none beyond this count */
    size_t most;    /* draft tokens in a step */
    const struct sampling
        *sampling; /* its own, with which the speculator draws alike; NULL takes the likeliest */
};

struct draft_counts {
    size_t drafted, accepted; /* of the draft tokens that were sent */
};

struct draft_token {
    int32_t token;
    size_t grade;
    struct ngram_match match; /* zeroed unless it was looked up */
};

struct draft_tokens {
    struct draft_limit draft_limit;
    struct draft_counts counts;
    bool verified; /* the prompt is done */
    size_t habit;  /* as ngram_find takes it */
    size_t count;
    struct draft_token items[MOST_UNVERIFIED];
};

/* The slots for the recurrent states after single tokens, from position `first` on, or 0. Each holds the
 * model's state and the draft's. */
struct state_checkpoints {
    size_t first, count;
    uint32_t slots[MOST_UNVERIFIED + 1];
};

/* How far the speculator has come. Its cache has the same page numbers and slots as the model's. */
struct proposer {
    size_t done;       /* positions in its KV cache */
    uint32_t restored; /* as the sequence's */
    /* An MTP layer computes position i from the model's state there, and token i + 1. */
    struct buffer states; /* the model's, from `done` on */
    struct buffer link;   /* its own latest output, which stands in for a state that is not there yet */
    size_t linked;        /* the index of the token that it can propose from that, or 0 */
};
