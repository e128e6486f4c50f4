/* Speculative decoding: settles from the settings what proposes draft tokens, and opens that. */
#pragma once

#include "worker/worker.h"

/* With its real token, a step then has at most one page's end of a sequence. */
enum { USUAL_DRAFTS = 15, MOST_DRAFTS = PAGE_TOKENS - 1 };

/* Fails for a method that is unknown, or at odds with the draft model. */
bool speculation_check(const struct speculation_settings *settings);

/* Gives rank 0's model its draft model, draft head or MTP layer. */
bool speculator_open(struct worker *worker);

/* The most draft tokens for one sequence in a step; 0 if speculation is off. */
size_t speculator_most(const struct worker *worker);

bool speculator_uses_ngrams(const struct worker *worker);

/* How many recurrent states it would keep to go back to. */
size_t speculator_states_wanted(const struct worker *worker, size_t sequences);

/* The counts and their ratio, as commands and the server report them. */
json_t *json_of_speculation(uint64_t drafted, uint64_t accepted);
