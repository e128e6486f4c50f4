/* Settles from the settings what guesses a model's next tokens, and opens that. */
#pragma once

#include "worker/worker.h"

/* With its real token, a step then has at most one page's end of a sequence. */
enum { USUAL_GUESSES = 15, MOST_GUESSES = PAGE_TOKENS - 1 };

/* Fails for a method that is unknown, or at odds with the draft. */
bool speculation_check(const struct speculation_settings *settings);

/* Gives rank 0's model its draft or prediction layer. */
bool guesser_open(struct worker *stage);

/* The most guesses for one sequence in a step; 0 if speculation is off. */
size_t guesser_most(const struct worker *stage);

bool guesser_looks_up(const struct worker *stage);

/* How many recurrent states it would keep to go back to. */
size_t guesser_states_wanted(const struct worker *stage, size_t sequences);

/* The counts and their ratio, as commands and the server report them. */
json_t *json_of_guesses(uint64_t guessed, uint64_t accepted);
